//! What the journal knows of one interface's settings, and its text.
//!
//! ```text
//! xskit-journal 1
//! boot 6f1d0c52-3d0e-4f57-a6a1-0a4c1b7e9d11
//! channels before=0,0,8 expected=0,0,4 tune=0,0,4
//! napi/513/gro_flush_timeout before=0 expected=20000|200000 run1=20000 run2=200000
//! ```

use std::collections::BTreeMap;
use std::fmt::{self, Write};

use super::setting::{Setting, Value};

const MAGIC: &str = "xskit-journal";
const VERSION: &str = "1";

/// Who wants a change.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub(super) enum Owner {
    /// It lasts until it is undone.
    Tune,
    /// It lasts for as long as the run with this number.
    Run(u32),
}

/// The values that a setting can have if nobody else has changed it.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Expected {
    /// There are two while a change is under way.
    OneOf(Vec<Value>),
    /// A change of another setting is under way, after which the driver chooses this one.
    Anything,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Entry {
    /// The value to go back to when no owner is left.
    pub(super) before: Value,
    pub(super) expected: Expected,
    /// What each owner wants. The last has its way.
    pub(super) wishes: Vec<(Owner, Value)>,
}

pub(super) type Record = BTreeMap<Setting, Entry>;

impl Entry {
    pub(super) fn new(current: Value) -> Self {
        let expected = Expected::OneOf(vec![current.clone()]);
        Self { before: current, expected, wishes: Vec::new() }
    }

    pub(super) fn is_owned_by(&self, owner: Owner) -> bool {
        self.wishes.iter().any(|(other, _)| *other == owner)
    }

    pub(super) fn forget(&mut self, owner: Owner) {
        self.wishes.retain(|(other, _)| *other != owner);
    }

    pub(super) fn wish(&mut self, owner: Owner, value: Value) {
        self.forget(owner);
        self.wishes.push((owner, value));
    }

    /// The value that it is to have once `owner` has left.
    pub(super) fn without(&self, owner: Owner) -> &Value {
        let last = self.wishes.iter().rfind(|(other, _)| *other != owner);
        last.map_or(&self.before, |(_, value)| value)
    }

    /// Allows for `value`, which is about to be written.
    pub(super) fn expect_also(&mut self, value: Value) {
        if let Expected::OneOf(values) = &mut self.expected
            && !values.contains(&value)
        {
            values.push(value);
        }
    }

    /// Makes whatever someone else has changed the value to go back to, and says whether there was any.
    pub(super) fn accept_others_change(&mut self, setting: Setting, current: &Value) -> bool {
        let Expected::OneOf(expected) = &self.expected else { return false };
        if expected.contains(current) {
            return false;
        }
        let wished = self.wishes.iter_mut().map(|(_, value)| value);
        for value in wished.chain([&mut self.before]) {
            if !setting.has_fields() || value.len() != current.len() {
                value.clone_from(current);
                continue;
            }
            for (index, number) in current.iter().enumerate() {
                if !expected.iter().any(|ours| ours.get(index) == Some(number)) {
                    value[index] = *number;
                }
            }
        }
        self.expected = Expected::OneOf(vec![current.clone()]);
        true
    }
}

impl fmt::Display for Owner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tune => f.write_str("tune"),
            Self::Run(number) => write!(f, "run{number}"),
        }
    }
}

pub(super) fn to_text(record: &Record, boot: &str) -> String {
    let list = |value: &Value| value.iter().map(u64::to_string).collect::<Vec<_>>().join(",");
    let mut text = format!("{MAGIC} {VERSION}\nboot {boot}\n");
    for (setting, Entry { before, expected, wishes }) in record {
        let expected = match expected {
            Expected::OneOf(values) => values.iter().map(list).collect::<Vec<_>>().join("|"),
            Expected::Anything => "*".to_owned(),
        };
        // Writing to a `String` cannot fail.
        let _ = write!(text, "{setting} before={} expected={expected}", list(before));
        for (owner, value) in wishes {
            let _ = write!(text, " {owner}={}", list(value));
        }
        text.push('\n');
    }
    text
}

/// A journal from before the machine's start is empty, for a `/run` that is on disk. The error says what
/// is wrong with the text.
pub(super) fn from_text(text: &str, boot: &str) -> Result<Record, String> {
    let mut lines = text.lines();
    match lines.next().and_then(|line| line.split_once(' ')) {
        Some((MAGIC, VERSION)) => {}
        Some((MAGIC, version)) => {
            return Err(format!("has version {version}, and this xskit knows version {VERSION}"));
        }
        _ => return Err("is not a journal".to_owned()),
    }
    let Some(written_in) = lines.next().and_then(|line| line.strip_prefix("boot ")) else {
        return Err("is damaged in line 2".to_owned());
    };
    let mut record = Record::new();
    if written_in != boot {
        return Ok(record);
    }
    for (line, number) in lines.zip(3..) {
        let (setting, entry) = parse_line(line).ok_or(format!("is damaged in line {number}"))?;
        record.insert(setting, entry);
    }
    Ok(record)
}

fn parse_line(line: &str) -> Option<(Setting, Entry)> {
    let mut words = line.split(' ');
    let setting = Setting::parse(words.next()?)?;
    let before = parse_value(words.next()?.strip_prefix("before=")?)?;
    let expected = match words.next()?.strip_prefix("expected=")? {
        "*" => Expected::Anything,
        values => Expected::OneOf(values.split('|').map(parse_value).collect::<Option<_>>()?),
    };
    let mut wishes = Vec::new();
    for word in words {
        let (owner, value) = word.split_once('=')?;
        let owner = match owner {
            "tune" => Owner::Tune,
            run => Owner::Run(run.strip_prefix("run")?.parse().ok()?),
        };
        wishes.push((owner, parse_value(value)?));
    }
    Some((setting, Entry { before, expected, wishes }))
}

fn parse_value(text: &str) -> Option<Value> {
    text.split_terminator(',').map(|number| number.parse().ok()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Later releases must go on reading this.
    const VERSION_1: &str = "\
xskit-journal 1
boot b
napi_defer_hard_irqs before=0 expected=2 tune=2
napi/513/gro_flush_timeout before=0 expected=20000|200000 run1=20000 run2=200000
napi/513/threaded before=0 expected=2 run2=2
channels before=0,0,8 expected=0,0,4 tune=0,0,4
rings before=256,256 expected=1024,1024 tune=1024,1024
hash/udp4 before=48 expected=240 tune=240
hash/udp6 before=48 expected=240 tune=240
rss before=0,0,0,0 expected=* tune=0,1,2,3
interrupt/rx/7 before=0,1,2,3 expected= tune=
interrupt/tx/0 before= expected=1 tune=1
";

    #[test]
    fn a_journal_of_version_1_is_read_whole() {
        let record = from_text(VERSION_1, "b").unwrap();
        assert_eq!(record[&Setting::Channels].before, [0, 0, 8]);
        assert_eq!(record[&Setting::RssTable].expected, Expected::Anything);
        assert_eq!(to_text(&record, "b"), VERSION_1);
    }

    #[test]
    fn another_boot_is_forgotten_and_another_version_or_damage_is_refused() {
        assert_eq!(from_text(VERSION_1, "c"), Ok(Record::new()));
        let refusal = |from, to| from_text(&VERSION_1.replace(from, to), "b").unwrap_err();
        assert!(refusal("journal 1", "journal 2").starts_with("has version 2"));
        assert_eq!(refusal("before=256,", "before=x,"), "is damaged in line 7");
        assert_eq!(from_text("", "b").unwrap_err(), "is not a journal");
    }

    #[test]
    fn only_the_fields_that_someone_else_changed_are_theirs() {
        let record = from_text(VERSION_1, "b").unwrap();
        let goes_back_to = |setting, current: &[u64]| {
            let mut entry = record[&setting].clone();
            entry.accept_others_change(setting, &current.to_vec());
            entry.without(Owner::Tune).clone()
        };
        assert_eq!(goes_back_to(Setting::Rings, &[1024, 1024]), [256, 256]);
        assert_eq!(goes_back_to(Setting::Rings, &[1024, 512]), [256, 512]);
        assert_eq!(goes_back_to(Setting::UdpHash(4), &[16]), [16]);
        assert_eq!(goes_back_to(Setting::RssTable, &[1, 1, 1, 1]), [0, 0, 0, 0]);
    }
}
