//! A filter in the form that bpf/rules.h reads.

use std::sync::Arc;

use super::matching::{Invalid, MAX_VLAN};
use super::step::{Comparison, MAX_STEPS, Next, Step, Subject, Test};
use super::{Action, Filter, Match, Set};
use crate::error::{Error, Result};

const OPERATION: &str = "load a filter";
// These limits and sizes are those of bpf/rules.h.
pub(crate) const MAX_VERDICTS: usize = 1024;
const MAX_PREFIXES: usize = 1_000_000;
const STEP_BYTES: usize = 64;
const OPERATION_SUBJECT: u16 = 8;
const VERDICT_BYTES: usize = 8;
const USE_LISTS: &str =
    "give many addresses to one `Match::source` or `destination`, and many ports to one `*_ports`";

/// An [`Action`], with its interface found.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Verdict {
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
                Some(Invalid::TooLong) => return too_many("tests", MAX_STEPS),
                Some(Invalid::Vlan(id)) => {
                    let reason = format!("rule {number} has the VLAN id {id}");
                    return Err(Error::invalid(OPERATION, reason, format!("use 0 to {MAX_VLAN}")));
                }
                None => {}
            }
        }
        if self.cost() > MAX_STEPS {
            return too_many("tests", MAX_STEPS);
        }
        let prefixes: usize = self.sets().iter().map(|set| set.len()).sum();
        if prefixes > MAX_PREFIXES {
            let reason =
                format!("its lists have {prefixes} prefixes, and the limit is {MAX_PREFIXES}");
            return Err(Error::invalid(OPERATION, reason, "merge neighbouring prefixes"));
        }
        Ok(())
    }

    fn steps(&self) -> impl Iterator<Item = &Step> {
        self.rules.iter().flat_map(|(matching, _)| &matching.steps)
    }

    fn cost(&self) -> usize {
        self.rules.iter().map(|(matching, _)| matching.cost()).sum()
    }

    /// Whether it reads bytes by their offset, or lengths.
    pub(crate) fn has_formula(&self) -> bool {
        self.steps().any(|step| matches!(step.test.subject, Some(Subject::Formula(_))))
    }

    /// Each different set, once.
    pub(crate) fn sets(&self) -> Vec<&Arc<Set>> {
        let mut sets = Vec::new();
        for step in self.steps() {
            if let Some(Subject::Field(_, _, Comparison::In(set))) = &step.test.subject
                && !sets.contains(&set)
            {
                sets.push(set);
            }
        }
        sets
    }

    /// One for each rule, and a last one for packets that match none. Each queue has `slots`.
    pub(crate) fn verdicts(
        &self,
        slots: u32,
        ifindex: impl Fn(&str) -> Result<u32>,
    ) -> Result<Vec<Verdict>> {
        let verdict = |action: &Action| match *action {
            Action::Pass => Ok(Verdict::Pass),
            Action::Socket => Ok(Verdict::Socket { slot: None }),
            Action::Slot(slot) if slot < slots => Ok(Verdict::Socket { slot: Some(slot) }),
            Action::Slot(_) => {
                let reason =
                    format!("it has the action {action:?}, and each queue has {slots} slots");
                Err(Error::invalid(OPERATION, reason, "raise `sockets_per_queue`"))
            }
            Action::Drop => Ok(Verdict::Drop),
            Action::Reflect => Ok(Verdict::Reflect),
            Action::Redirect(ref name) => Ok(Verdict::Redirect { ifindex: ifindex(name)? }),
        };
        self.actions().map(verdict).collect()
    }

    /// The `struct table` of a filter that has passed its [`check`](Self::check).
    pub(crate) fn table(&self, verdicts: &[Verdict], set_id: impl Fn(&Arc<Set>) -> u32) -> Vec<u8> {
        // A jump to `MAX_STEPS` or beyond ends the walk, and names a verdict: one for each rule,
        // and a last one for packets that match none.
        let decided = |verdict| MAX_STEPS + verdict;
        let (mut table, total) = (Vec::new(), self.cost());
        // Past the last step, no rule has matched.
        let step_at = |at| if at < total { at } else { decided(self.rules.len()) };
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
                Verdict::Pass => [0, 0],
                Verdict::Socket { slot } => [1, slot.map_or(0, |slot| slot + 1)],
                Verdict::Drop => [2, 0],
                Verdict::Reflect => [3, 0],
                Verdict::Redirect { ifindex } => [4, ifindex],
            };
            table.extend(verdict.map(u32::to_ne_bytes).as_flattened());
        }
        table.resize(MAX_STEPS * STEP_BYTES + MAX_VERDICTS * VERDICT_BYTES, 0);
        // Next comes `start`. If that is a verdict, the program does not parse packets at all.
        let takes_all = self.rules.first().is_some_and(|(first, _)| *first == Match::all());
        let start = if takes_all { decided(0) } else { step_at(0) };
        table.extend([start, verdicts.len()].map(|it| (it as u32).to_ne_bytes()).as_flattened());
        table
    }
}

/// The action of each rule in a `struct table`, and last the default one. Empty if it does not say.
pub(crate) fn actions_in(table: &[u8], interface: impl Fn(u32) -> String) -> Vec<Action> {
    let (words, _) = table.get(MAX_STEPS * STEP_BYTES..).unwrap_or_default().as_chunks();
    let words: Vec<_> = words.iter().copied().map(u32::from_ne_bytes).collect();
    let Some((verdicts, &[_, used])) = words.split_at_checked(2 * MAX_VERDICTS) else {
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

/// Appends the steps of a test. `targets` are where they jump if it holds, and if it does not.
fn write_test(
    table: &mut Vec<u8>,
    test: &Test,
    targets: [usize; 2],
    set_id: impl Fn(&Arc<Set>) -> u32,
) {
    let bytes = |words: [u32; 4]| std::array::from_fn(|at| words[at / 4].to_ne_bytes()[at % 4]);
    match &test.subject {
        None => write_step(table, test, targets, (0, false, [0; 16], [0; 16])),
        Some(Subject::Field(field, end, comparison)) => {
            let subject = *field as u16 + *end as u16;
            let subject = match comparison {
                Comparison::Masked { mask, value } => {
                    (subject, false, mask.to_be_bytes(), value.to_be_bytes())
                }
                Comparison::In(set) => (subject, true, [0; 16], bytes([set_id(set), 0, 0, 0])),
            };
            write_step(table, test, targets, subject);
        }
        Some(Subject::Formula(formula)) => {
            for (later, operation) in (0..test.cost()).rev().zip(formula.operations()) {
                let next = if later == 0 { targets[0] } else { table.len() / STEP_BYTES + 1 };
                let subject = (OPERATION_SUBJECT, false, [0; 16], bytes(operation.words()));
                write_step(table, test, [next, targets[1]], subject);
            }
        }
    }
}

/// Appends one `struct step`.
fn write_step(
    table: &mut Vec<u8>,
    test: &Test,
    targets: [usize; 2],
    (subject, in_set, mask, value): (u16, bool, [u8; 16], [u8; 16]),
) {
    let ports = test.ports.iter().flat_map(|range| [*range.start(), range.end() - range.start()]);
    let numbers = ports.chain(targets.map(|at| at as u16)).chain([subject, in_set.into()]);
    table.extend([test.summary_mask, test.summary].map(u64::to_ne_bytes).as_flattened());
    table.extend(numbers.flat_map(u16::to_ne_bytes).chain(mask).chain(value));
}
