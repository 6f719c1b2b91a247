//! Reading the tables of legacy iptables. The kernel announces no change to them.

use std::collections::BTreeMap;
use std::path::Path;
use std::{fs, io};

use super::packet::{End, Field, Version};
use super::rules::{Effect, Hook, MOST_RULES, Place, Remedy, Rule, Ruleset, Step, Test};
use super::xtables::Extension;
use crate::sys::iptables::{self, Table};
use crate::sys::netlink::{u16_at, u32_at, until_zero};

pub(super) const SOURCE: &str = "the rules of legacy iptables";

/// Each table, and the priority of its chains.
const TABLES: [(&str, i32); 5] =
    [("raw", -300), ("mangle", -150), ("nat", -100), ("filter", 0), ("security", 50)];
/// By the number of the hook.
pub(super) const BUILT_IN_CHAINS: [&str; 5] =
    ["PREROUTING", "INPUT", "FORWARD", "OUTPUT", "POSTROUTING"];
/// The length of `struct xt_entry_match` and `xt_entry_target`, before their data.
const EXTENSION_HEADER: usize = 32;
const COUNTERS_LEN: usize = 16;

pub(super) type TableName = (Version, &'static str);

pub(super) fn is_table(name: &str) -> bool {
    TABLES.iter().any(|&(known, _)| known == name)
}

pub(super) fn command(version: Version) -> &'static str {
    if version == Version::Ipv4 { "iptables" } else { "ip6tables" }
}

/// The tables that may be in use. Asking the kernel for any other would load its module.
pub(super) fn table_names() -> io::Result<Vec<TableName>> {
    let mut names = Vec::new();
    for (version, prefix) in [(Version::Ipv4, "ip"), (Version::Ipv6, "ip6")] {
        let is_module = |name: String| Path::new(&format!("/sys/module/{name}/initstate")).exists();
        let listed = fs::read_to_string(format!("/proc/thread-self/net/{prefix}_tables_names"));
        for (table, _) in TABLES {
            let may_be_in_use = match &listed {
                Ok(listed) => listed.lines().any(|line| line == table),
                Err(error) if error.kind() == io::ErrorKind::NotFound => {
                    // Either the module is not loaded, or `/proc` is out of reach.
                    fs::metadata("/proc/thread-self/net")?;
                    break;
                }
                // Only user 0 may read the list.
                Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
                    !is_module(format!("{prefix}_tables"))
                        || is_module(format!("{prefix}table_{table}"))
                }
                Err(error) => return Err(io::Error::new(error.kind(), error.to_string())),
            };
            if may_be_in_use {
                names.push((version, table));
            }
        }
    }
    Ok(names)
}

/// The tables as the kernel has them. Their counters are zeroed, so that only a change makes two differ.
pub(super) fn read(names: &[TableName]) -> io::Result<Vec<(TableName, Table)>> {
    let mut tables = Vec::new();
    for &(version, name) in names {
        let Some(mut table) = iptables::read(version == Version::Ipv6, name)? else { continue };
        let mut offset = 0;
        while let Some(len @ 1..) = u16_at(&table.entries, offset + header_len(version) + 6) {
            let counters =
                table.entries.iter_mut().skip(offset + first_match(version) - COUNTERS_LEN);
            for byte in counters.take(COUNTERS_LEN) {
                *byte = 0;
            }
            offset += usize::from(len);
        }
        tables.push(((version, name), table));
    }
    Ok(tables)
}

/// Chains with no rules and no drop policy are left out.
pub(super) fn translate(tables: &[(TableName, Table)]) -> Ruleset {
    if tables.iter().map(|(_, table)| table.entry_count).sum::<usize>() > MOST_RULES {
        return Ruleset::too_large(SOURCE);
    }
    let mut ruleset = Ruleset::default();
    for ((version, name), table) in tables {
        if add_table(&mut ruleset, *version, name, table).is_none() {
            let cause = format!("the table `{name}` has an unknown layout");
            return Ruleset::unknown(SOURCE, cause, "use iptables-nft");
        }
    }
    ruleset
}

/// The length of `struct ipt_ip` or `ip6t_ip6`, with which an entry begins.
fn header_len(version: Version) -> usize {
    if version == Version::Ipv4 { 84 } else { 136 }
}

/// In an entry, three words follow the header, and then the counters.
fn first_match(version: Version) -> usize {
    (header_len(version) + 12).next_multiple_of(align_of::<u64>()) + COUNTERS_LEN
}

/// A `struct ipt_entry` or `ip6t_entry`, with what follows it.
struct Entry<'a> {
    /// In the table.
    offset: usize,
    next_offset: usize,
    /// `struct ipt_ip` or `ip6t_ip6`.
    header: &'a [u8],
    matches: Vec<Extension<'a>>,
    target: Extension<'a>,
}

fn entries(version: Version, table: &[u8]) -> Option<Vec<Entry<'_>>> {
    let header_len = header_len(version);
    let mut entries = Vec::new();
    let mut offset = 0;
    while offset < table.len() {
        let rest = &table[offset..];
        let target_offset = usize::from(u16_at(rest, header_len + 4)?);
        let len = usize::from(u16_at(rest, header_len + 6)?);
        let mut match_bytes = rest.get(first_match(version)..target_offset)?;
        let mut matches = Vec::new();
        while !match_bytes.is_empty() {
            matches.push(take_extension(&mut match_bytes)?);
        }
        let target = take_extension(&mut rest.get(target_offset..len)?)?;
        let header = &rest[..header_len];
        entries.push(Entry { offset, next_offset: offset + len, header, matches, target });
        offset += len;
    }
    Some(entries)
}

fn take_extension<'a>(bytes: &mut &'a [u8]) -> Option<Extension<'a>> {
    let whole = bytes.split_off(..usize::from(u16_at(bytes, 0)?))?;
    let (header, data) = whole.split_first_chunk::<EXTENSION_HEADER>()?;
    Some(Extension { name: until_zero(&header[2..31]), revision: header[31], data })
}

fn add_table(ruleset: &mut Ruleset, version: Version, name: &str, table: &Table) -> Option<()> {
    let entries = entries(version, &table.entries)?;
    // The name of each chain, by the offset of its first rule.
    let mut chain_names = BTreeMap::new();
    for &(hook, offset) in &table.hooks {
        chain_names.insert(offset, BUILT_IN_CHAINS[hook].into());
    }
    // An error target comes before each of the user's chains, and ends the table.
    for entry in entries.iter().filter(|entry| entry.target.name == b"ERROR") {
        chain_names
            .insert(entry.next_offset, String::from_utf8_lossy(until_zero(entry.target.data)));
    }
    let indices =
        chain_names.keys().copied().zip(ruleset.chains.len()..).collect::<BTreeMap<_, _>>();
    ruleset.chains.resize(ruleset.chains.len() + indices.len(), Vec::new());

    let command = command(version);
    let describe =
        |chain: &str| format!("the chain `{chain}` of {command}-legacy's table `{name}`");
    for entry in entries.iter().filter(|entry| entry.target.name != b"ERROR") {
        let (start, chain_name) = chain_names.range(..=entry.offset).next_back()?;
        let rules = &mut ruleset.chains[indices[start]];
        let name = format!("rule {} in {}", rules.len() + 1, describe(chain_name));
        rules.push(Rule { name, steps: steps(entry, version, &indices)? });
    }

    let (_, priority) = TABLES.into_iter().find(|&(known, _)| known == name)?;
    for &(hook, offset) in &table.hooks {
        let chain = indices[&offset];
        // The last rule of a built-in chain is its policy, which also follows a return.
        let mut policy = ruleset.chains[chain].pop()?;
        policy.name = format!("the policy of {}", describe(BUILT_IN_CHAINS[hook]));
        let is_empty = ruleset.chains[chain].is_empty() && policy.steps == [Step::Accept];
        let place = Place::in_ip_layer(hook as i32, priority, name == "nat");
        let Some((direction, place)) = place.filter(|_| !is_empty) else { continue };
        let jump = Rule { name: String::new(), steps: vec![Step::Jump(chain)] };
        let insert = format!("{command}-legacy -t {name} -I {}", BUILT_IN_CHAINS[hook]);
        ruleset.hooks.push(Hook {
            direction,
            place,
            version: Some(version),
            rules: vec![jump, policy],
            remedy: Remedy::Iptables(insert),
        });
    }
    Some(())
}

fn steps(
    entry: &Entry<'_>,
    version: Version,
    chains: &BTreeMap<usize, usize>,
) -> Option<Vec<Step>> {
    const DROP: i32 = -1;
    const ACCEPT: i32 = -2;
    const RETURN: i32 = -5;
    let (mut steps, is_goto) = header_steps(entry.header, version)?;
    steps.extend(entry.matches.iter().flat_map(Extension::match_steps));
    if !entry.target.name.is_empty() {
        steps.push(entry.target.target_step(version));
        return Some(steps);
    }
    // The standard target has a verdict, or else the offset to go on at.
    let verdict = u32_at(entry.target.data, 0)?;
    steps.push(match (verdict.cast_signed(), chains.get(&(verdict as usize))) {
        (DROP, _) => Step::Touch(Effect::Drop),
        (ACCEPT, _) => Step::Accept,
        (RETURN, _) => Step::Return,
        _ if verdict as usize == entry.next_offset => return Some(steps),
        (_, Some(&chain)) if is_goto => Step::Goto(chain),
        (_, Some(&chain)) => Step::Jump(chain),
        (_, None) => Step::Touch(Effect::Unknown),
    });
    Some(steps)
}

/// The tests of a `struct ipt_ip` or `ip6t_ip6`, and whether the rule is a goto.
fn header_steps(mut header: &[u8], version: Version) -> Option<(Vec<Step>, bool)> {
    let len = version.address_len();
    let addresses = header.split_off(..2 * len)?;
    let address_masks = header.split_off(..2 * len)?;
    let names = header.split_off(..2 * libc::IFNAMSIZ)?;
    let name_masks = header.split_off(..2 * libc::IFNAMSIZ)?;
    let protocol = u16_at(header, 0)? as u8;
    let (flags, inversions) = match version {
        Version::Ipv4 => (header[2], header[3]),
        Version::Ipv6 => (header[3], header[4]),
    };

    let mut steps = Vec::new();
    let mut add = |test: Test, is_used: bool, inversion: u8| {
        let is_inverted = inversions & inversion != 0;
        if is_used || is_inverted {
            steps.push(Step::Test(test.inverted_if(is_inverted)));
        }
    };
    let is_used = |mask: &[u8]| mask.iter().any(|&byte| byte != 0);
    for (index, end, inversion) in [(0, End::Source, 0x08), (1, End::Destination, 0x10)] {
        let mask = &address_masks[index * len..][..len];
        let offset = version.address_offset(end);
        let test = Test::masked(Field::NetworkHeader, offset, mask, &addresses[index * len..]);
        add(test, is_used(mask), inversion);
    }
    for (index, field, inversion) in [(0, Field::InputName, 0x01), (1, Field::OutputName, 0x02)] {
        let mask = &name_masks[index * libc::IFNAMSIZ..][..libc::IFNAMSIZ];
        add(
            Test::masked(field, 0, mask, &names[index * libc::IFNAMSIZ..]),
            is_used(mask),
            inversion,
        );
    }
    add(Test::equals(Field::Protocol, &[protocol]), protocol != 0, 0x40);
    if version == Version::Ipv6 {
        return Some((steps, flags & 0x04 != 0));
    }
    let is_first_fragment = Test::masked(Field::NetworkHeader, 6, &[0x1f, 0xff], &[0, 0]);
    add(is_first_fragment.inverted_if(true), flags & 0x01 != 0, 0x20);
    Some((steps, flags & 0x02 != 0))
}
