//! A filter in the form that bpf/rules.h reads.

use std::sync::Arc;

use super::matching::{InvalidMatch, MAX_VLAN};
use super::step::{Comparison, MAX_STEPS, MatchStep, Next, StepTest, TestSubject};
use super::{Action, Filter, LookupSet, Match};
use crate::error::{Error, Result};

const OPERATION: &str = "load a filter";
const MAX_PREFIXES: usize = 1_000_000;
// These limits and sizes are those of bpf/rules.h.
pub(crate) const MAX_VERDICTS: usize = 1024;
const STEP_BYTES: usize = 64;
const OPERATION_SUBJECT: u16 = 7;
const VERDICT_BYTES: usize = 8;
const USE_LISTS: &str =
    "give many addresses to one `Match::source` or `destination`, and many ports to one `*_ports`";

/// An [`Action`] whose slot is checked and whose interface is found: a `struct verdict` of bpf/rules.h.
#[derive(Clone, Copy, Debug)]
pub(crate) enum ResolvedAction {
    Pass,
    /// With no slot, the flow's hash chooses.
    Socket {
        slot: Option<u32>,
    },
    Drop,
    Reflect,
    Redirect {
        ifindex: u32,
    },
}

impl Filter {
    /// Fails if the filter is invalid, or too large for the program's tables.
    pub(crate) fn check(&self) -> Result<()> {
        let too_many = |what, limit| {
            Err(Error::invalid(OPERATION, format!("it has more than {limit} {what}"), USE_LISTS))
        };
        if self.rules.len() >= MAX_VERDICTS {
            return too_many("rules", MAX_VERDICTS - 1);
        }
        for (number, (matching, _)) in self.rules.iter().enumerate() {
            match matching.invalid {
                Some(InvalidMatch::TooLong) => return too_many("tests", MAX_STEPS),
                Some(InvalidMatch::Vlan(id)) => {
                    let reason = format!("rule {number} has the VLAN id {id}");
                    return Err(Error::invalid(OPERATION, reason, format!("use 0 to {MAX_VLAN}")));
                }
                None => {}
            }
        }
        if self.cost() > MAX_STEPS {
            return too_many("tests", MAX_STEPS);
        }
        let prefixes: usize = self.sets().iter().map(|set| set.fixed_len()).sum();
        if prefixes > MAX_PREFIXES {
            let reason =
                format!("its lists have {prefixes} prefixes, and the limit is {MAX_PREFIXES}");
            return Err(Error::invalid(OPERATION, reason, "merge neighbouring prefixes"));
        }
        Ok(())
    }

    fn steps(&self) -> impl Iterator<Item = &MatchStep> {
        self.rules.iter().flat_map(|(matching, _)| &matching.steps)
    }

    fn cost(&self) -> usize {
        self.rules.iter().map(|(matching, _)| matching.cost()).sum()
    }

    /// Whether it reads bytes by their offset, or lengths.
    pub(crate) fn has_formula(&self) -> bool {
        self.steps().any(|step| matches!(step.test.subject, Some(TestSubject::Formula(_))))
    }

    /// Each different set, once.
    pub(crate) fn sets(&self) -> Vec<&Arc<LookupSet>> {
        let mut sets = Vec::new();
        for step in self.steps() {
            if let Some(TestSubject::Field(_, _, Comparison::In(set))) = &step.test.subject
                && !sets.contains(&set)
            {
                sets.push(set);
            }
        }
        sets
    }

    /// The action of each rule, and last the one for packets that match none. Each queue has `slots`
    /// sockets, and `ifindex` finds an interface by its name.
    pub(crate) fn resolve_actions(
        &self,
        slots: u32,
        ifindex: impl Fn(&str) -> Result<u32>,
    ) -> Result<Vec<ResolvedAction>> {
        let resolve = |action: &Action| match *action {
            Action::Pass => Ok(ResolvedAction::Pass),
            Action::Socket => Ok(ResolvedAction::Socket { slot: None }),
            Action::Slot(slot) if slot < slots => Ok(ResolvedAction::Socket { slot: Some(slot) }),
            Action::Slot(_) => {
                let reason =
                    format!("it has the action {action:?}, and each queue has {slots} slots");
                Err(Error::invalid(OPERATION, reason, "raise `sockets_per_queue`"))
            }
            Action::Drop => Ok(ResolvedAction::Drop),
            Action::Reflect => Ok(ResolvedAction::Reflect),
            Action::Redirect(ref name) => Ok(ResolvedAction::Redirect { ifindex: ifindex(name)? }),
        };
        self.actions().map(resolve).collect()
    }

    /// The `struct table` of a filter that has passed its [`check`](Self::check).
    pub(crate) fn table(
        &self,
        verdicts: &[ResolvedAction],
        set_id: impl Fn(&Arc<LookupSet>) -> u32,
    ) -> Vec<u8> {
        // A jump to `MAX_STEPS` or beyond ends the walk, and names a verdict: one for each rule,
        // and a last one for packets that match none.
        let decided = |verdict| MAX_STEPS + verdict;
        let total = self.cost();
        // Past the last step, no rule has matched.
        let step_at = |at| if at < total { at } else { decided(self.rules.len()) };
        let mut table = Vec::new();
        for (number, (matching, _)) in self.rules.iter().enumerate() {
            // Where each of its steps starts in the table, and last where the next rule does.
            let mut starts = vec![table.len() / STEP_BYTES];
            for (index, step) in matching.steps.iter().enumerate() {
                starts.push(starts[index] + step.test.cost());
            }
            for (index, step) in matching.steps.iter().enumerate() {
                let targets = [step.if_true, step.if_false].map(|next| match next {
                    Next::Ahead(places) => starts[index + places],
                    Next::Answer(true) => decided(number),
                    Next::Answer(false) => step_at(starts[matching.steps.len()]),
                });
                write_test(&mut table, &step.test, targets, &set_id);
            }
        }
        table.resize(MAX_STEPS * STEP_BYTES, 0);
        for verdict in verdicts {
            // `struct verdict`: the action's number, and its argument.
            let verdict: [u32; 2] = match *verdict {
                ResolvedAction::Pass => [0, 0],
                ResolvedAction::Socket { slot } => [1, slot.map_or(0, |slot| slot + 1)],
                ResolvedAction::Drop => [2, 0],
                ResolvedAction::Reflect => [3, 0],
                ResolvedAction::Redirect { ifindex } => [4, ifindex],
            };
            table.extend(verdict.map(u32::to_ne_bytes).as_flattened());
        }
        table.resize(MAX_STEPS * STEP_BYTES + MAX_VERDICTS * VERDICT_BYTES, 0);
        // Next comes `start`. If that is a verdict, the program does not parse packets at all.
        let takes_all = self.rules.first().is_some_and(|(first, _)| *first == Match::all());
        let start = if takes_all { decided(0) } else { step_at(0) };
        table.extend((start as u32).to_ne_bytes());
        table.extend((verdicts.len() as u32).to_ne_bytes());
        table
    }
}

/// The action of each rule in a `struct table`, and last the default one. It is empty if the
/// table does not say how many rules it has. `interface` gives the name for an index.
pub(crate) fn actions_in(table: &[u8], interface: impl Fn(u32) -> String) -> Vec<Action> {
    let (words, _) = table.get(MAX_STEPS * STEP_BYTES..).unwrap_or_default().as_chunks();
    let words: Vec<_> = words.iter().copied().map(u32::from_ne_bytes).collect();
    let Some((verdicts, &[_start, used])) = words.split_at_checked(2 * MAX_VERDICTS) else {
        return Vec::new();
    };
    let action = |verdict: &[u32; 2]| match *verdict {
        [1, 0] => Action::Socket,
        [1, slot] => Action::Slot(slot - 1),
        [2, _] => Action::Drop,
        [3, _] => Action::Reflect,
        [4, ifindex] => Action::Redirect(interface(ifindex)),
        _ => Action::Pass,
    };
    verdicts.as_chunks().0.iter().take(used as usize).map(action).collect()
}

/// The fields of a `struct step` that describe its subject. All zeros mean that it has none.
#[derive(Default)]
struct SubjectFields {
    subject: u16,
    in_set: bool,
    mask: [u8; 16],
    value: [u8; 16],
}

fn words_to_bytes(words: [u32; 4]) -> [u8; 16] {
    let mut bytes = [0; 16];
    bytes.copy_from_slice(words.map(u32::to_ne_bytes).as_flattened());
    bytes
}

/// Appends the steps of a test. `targets` are where they jump if it holds, and if it does not.
fn write_test(
    table: &mut Vec<u8>,
    test: &StepTest,
    targets: [usize; 2],
    set_id: impl Fn(&Arc<LookupSet>) -> u32,
) {
    let mut fields = SubjectFields::default();
    match &test.subject {
        None => write_step(table, test, targets, &fields),
        Some(TestSubject::Field(field, end, comparison)) => {
            fields.subject = *field as u16 + *end as u16;
            match comparison {
                Comparison::Masked { mask, value } => {
                    fields.mask = mask.to_be_bytes();
                    fields.value = value.to_be_bytes();
                }
                Comparison::In(set) => {
                    fields.in_set = true;
                    fields.value = words_to_bytes([set_id(set), 0, 0, 0]);
                }
            }
            write_step(table, test, targets, &fields);
        }
        // Each operation is a step, which leads to the next unless it makes the formula false.
        Some(TestSubject::Formula(formula)) => {
            let [if_true, if_false] = targets;
            let operations = formula.operations();
            fields.subject = OPERATION_SUBJECT;
            for (index, operation) in operations.iter().enumerate() {
                let is_last = index + 1 == operations.len();
                let next = if is_last { if_true } else { table.len() / STEP_BYTES + 1 };
                fields.value = words_to_bytes(operation.words());
                write_step(table, test, [next, if_false], &fields);
            }
        }
    }
}

/// Appends one `struct step`.
fn write_step(table: &mut Vec<u8>, test: &StepTest, targets: [usize; 2], fields: &SubjectFields) {
    table.extend(test.summary_mask.to_ne_bytes());
    table.extend(test.summary.to_ne_bytes());
    for range in &test.ports {
        let span = range.end() - range.start();
        table.extend(range.start().to_ne_bytes());
        table.extend(span.to_ne_bytes());
    }
    for target in targets {
        table.extend((target as u16).to_ne_bytes());
    }
    table.extend(fields.subject.to_ne_bytes());
    table.extend(u16::from(fields.in_set).to_ne_bytes());
    table.extend(fields.mask);
    table.extend(fields.value);
}
