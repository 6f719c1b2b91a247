//! Taking a partly known packet through the rules of one hook. It makes no system call.
//!
//! A test has three answers. Where it may go either way, the walk follows both ways.

use std::collections::HashMap;

use super::packet::{Bounds, PartialPacket};
use super::rules::{Byte, Effect, Interval, PolicyRule, RuleStep, RuleTest};
use super::trace::{CheckTrace, cost};

/// nftables allows 16 nested jumps, and legacy iptables any number.
const MOST_NESTED_JUMPS: usize = 64;

#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub(super) enum Certainty {
    No,
    Maybe,
    Yes,
}

/// A rule that the packet may reach, and what it would do.
#[derive(Debug)]
pub(super) struct ReachedEffect<'a> {
    pub(super) rule: &'a PolicyRule,
    pub(super) effect: &'a Effect,
}

/// Says whether an effect of a rule is one that the walk looks for.
pub(super) type EffectFilter<'a> = dyn Fn(&PolicyRule, &Effect) -> bool + 'a;

/// Finds the first effect that `matters`. If there is none, it says whether the packet
/// meets a `notrack`. The result means nothing if `trace` has run out of work.
pub(super) fn walk<'a>(
    rules: &'a [PolicyRule],
    chains: &'a [Vec<PolicyRule>],
    packet: &PartialPacket,
    matters: &EffectFilter<'_>,
    trace: &CheckTrace,
) -> Result<Certainty, ReachedEffect<'a>> {
    let mut walk =
        Walk { chains, packet, matters, trace, visited: HashMap::new(), notrack: Certainty::No };
    walk.chain(rules, Certainty::Yes, 0)?;
    Ok(walk.notrack)
}

/// The ways in which a packet may leave a chain.
#[derive(Clone, Copy, Default)]
struct Exits {
    accepts: bool,
    returns: bool,
}

struct Walk<'a, 'b> {
    chains: &'a [Vec<PolicyRule>],
    packet: &'b PartialPacket,
    matters: &'b EffectFilter<'b>,
    trace: &'b CheckTrace,
    /// Many rules may jump to one chain, which is walked only once.
    visited: HashMap<(usize, Certainty), Exits>,
    notrack: Certainty,
}

impl<'a> Walk<'a, '_> {
    /// `reached` says whether the packet is sure to come here.
    fn chain(
        &mut self,
        rules: &'a [PolicyRule],
        mut reached: Certainty,
        depth: usize,
    ) -> Result<Exits, ReachedEffect<'a>> {
        let mut exits = Exits::default();
        for rule in rules {
            if !self.trace.spend(cost::RULE) {
                break;
            }
            let (matched, Some(verdict)) = self.rule(rule, reached)? else { continue };
            let taken = reached.min(matched);
            // How the verdict may take the packet out of this chain, and whether it may come to the next rule.
            let (leaves, goes_on) = match *verdict {
                RuleStep::Jump(chain) => {
                    let called = self.call(rule, chain, taken, depth)?;
                    (Exits { returns: false, ..called }, called.returns)
                }
                RuleStep::Goto(chain) => (self.call(rule, chain, taken, depth)?, false),
                RuleStep::Return => (Exits { accepts: false, returns: true }, false),
                _ => (Exits { accepts: true, returns: false }, false),
            };
            exits.accepts = exits.accepts || leaves.accepts;
            exits.returns = exits.returns || leaves.returns;
            if matched == Certainty::Yes && !goes_on {
                return Ok(exits);
            }
            if leaves.accepts || leaves.returns {
                reached = Certainty::Maybe;
            }
        }
        Ok(Exits { returns: true, ..exits })
    }

    /// Whether the rule matches, and its verdict if it may come to one.
    fn rule(
        &mut self,
        rule: &'a PolicyRule,
        reached: Certainty,
    ) -> Result<(Certainty, Option<&'a RuleStep>), ReachedEffect<'a>> {
        let mut matched = Certainty::Yes;
        for step in &rule.steps {
            match step {
                RuleStep::Test(test) => matched = matched.min(self.test(test)),
                RuleStep::UnknownTest => matched = Certainty::Maybe,
                RuleStep::Act(effect) if (self.matters)(rule, effect) => {
                    return Err(ReachedEffect { rule, effect });
                }
                RuleStep::Act(_) => {}
                RuleStep::Notrack => self.notrack = self.notrack.max(reached.min(matched)),
                verdict => return Ok((matched, Some(verdict))),
            }
            if matched == Certainty::No {
                break;
            }
        }
        Ok((matched, None))
    }

    fn test(&self, test: &RuleTest) -> Certainty {
        if !self.trace.spend(cost::TEST + test.intervals.len() * cost::INTERVAL) {
            return Certainty::No;
        }
        if let Some(offset) = self.packet.own_port_offset {
            self.trace.note_test(test, offset);
        }
        holds(test, self.packet)
    }

    fn call(
        &mut self,
        rule: &'a PolicyRule,
        chain: usize,
        reached: Certainty,
        depth: usize,
    ) -> Result<Exits, ReachedEffect<'a>> {
        if depth == MOST_NESTED_JUMPS {
            return Err(ReachedEffect { rule, effect: &Effect::Unknown });
        }
        if let Some(&exits) = self.visited.get(&(chain, reached)) {
            return Ok(exits);
        }
        self.trace.spend(cost::CHAIN);
        let exits = self.chain(&self.chains[chain], reached, depth + 1)?;
        self.visited.insert((chain, reached), exits);
        Ok(exits)
    }
}

/// Whether `test` holds for the packets that `packet` stands for.
fn holds(test: &RuleTest, packet: &PartialPacket) -> Certainty {
    let bounds = |byte: &Byte| match *byte {
        Byte::Constant(value) => Bounds { low: value, high: value },
        Byte::Masked { field, offset, mask } => {
            let Bounds { low, high } = packet.get(field, offset);
            Bounds { low: low & mask, high: high & mask }
        }
    };
    let value = test.bytes.iter().map(bounds);
    let answers = test.intervals.iter().map(|interval| contains(interval, value.clone()));
    match (answers.max().unwrap_or(Certainty::No), test.is_inverted) {
        (Certainty::Yes, true) => Certainty::No,
        (Certainty::No, true) => Certainty::Yes,
        (answer, _) => answer,
    }
}

fn contains(interval: &Interval, value: impl Iterator<Item = Bounds> + Clone) -> Certainty {
    let start = interval.start().iter().copied();
    let end = interval.end().iter().copied();
    let low = value.clone().map(|byte| byte.low);
    let high = value.clone().map(|byte| byte.high);
    if low.clone().ge(start.clone()) && high.clone().le(end.clone()) {
        return Certainty::Yes;
    }
    if high.lt(start.clone()) || low.gt(end) {
        return Certainty::No;
    }
    // A single value can lie between the bounds, and still differ in a bit that is known.
    let differs =
        |(byte, wanted): (Bounds, u8)| byte.low & !wanted != 0 || wanted & !byte.high != 0;
    if interval.start() == interval.end() && value.zip(start).any(differs) {
        return Certainty::No;
    }
    Certainty::Maybe
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;

    use super::*;
    use crate::host::ip_version::IpVersion;
    use crate::host::policy::packet::PacketField;

    /// Tests read the low three bits of each of the mark's first two bytes.
    const BITS: u8 = 7;

    fn random_step(rng: &mut Rng, later_chains: std::ops::Range<usize>) -> RuleStep {
        match rng.u8(..12) {
            0 => RuleStep::Act(Effect::Drop),
            1 => RuleStep::Notrack,
            2 => RuleStep::Accept,
            3 => RuleStep::Return,
            4 if !later_chains.is_empty() => RuleStep::Jump(rng.usize(later_chains)),
            5 if !later_chains.is_empty() => RuleStep::Goto(rng.usize(later_chains)),
            _ => {
                let mut test =
                    RuleTest::masked(PacketField::Mark, 0, &[rng.u8(..) & BITS, BITS], &[0, 0]);
                let start = vec![rng.u8(..=BITS), rng.u8(..=BITS)];
                let end = vec![start[0] + rng.u8(..3), start[1] + rng.u8(..3)];
                test.intervals = [start..=end].into();
                RuleStep::Test(test.inverted_if(rng.bool()))
            }
        }
    }

    #[derive(Debug, PartialEq)]
    enum Fate {
        Dropped,
        Accepted,
        Returned,
    }

    /// Runs a chain on one mark, as the kernel would.
    fn run(
        chains: &[Vec<PolicyRule>],
        chain: usize,
        mark: [u8; 2],
        is_untracked: &mut bool,
    ) -> Fate {
        for rule in &chains[chain] {
            for step in &rule.steps {
                match step {
                    RuleStep::Test(test) => {
                        let Byte::Masked { mask, .. } = test.bytes[0] else { unreachable!() };
                        let value = vec![mark[0] & mask, mark[1]];
                        if test.intervals[0].contains(&value) == test.is_inverted {
                            break;
                        }
                    }
                    RuleStep::Notrack => *is_untracked = true,
                    RuleStep::Accept => return Fate::Accepted,
                    RuleStep::Return => return Fate::Returned,
                    RuleStep::Goto(next) => return run(chains, *next, mark, is_untracked),
                    RuleStep::Jump(next) => match run(chains, *next, mark, is_untracked) {
                        Fate::Returned => break,
                        fate => return fate,
                    },
                    _ => return Fate::Dropped,
                }
            }
        }
        Fate::Returned
    }

    #[test]
    fn what_the_walk_is_sure_of_holds_for_every_packet_and_a_known_packet_is_judged_exactly() {
        let mut rng = Rng::with_seed(1);
        let mut outcomes = HashMap::new();
        for _ in 0..5000 {
            let mut chains = vec![Vec::new(); 4];
            for (index, chain) in chains.iter_mut().enumerate() {
                for _ in 0..rng.u8(..5) {
                    let steps = (0..3).map(|_| random_step(&mut rng, index + 1..4)).collect();
                    chain.push(PolicyRule { name: String::new(), steps });
                }
            }
            let known = [rng.u8(..=BITS), rng.u8(..=BITS)];
            let unknown = if rng.bool() { [0; 2] } else { [rng.u8(..=BITS), rng.u8(..=BITS)] };
            let mut packet = PartialPacket::new(IpVersion::V4, 17);
            let flipped = [known[0] ^ unknown[0], known[1] ^ unknown[1]];
            packet.set_bounds(PacketField::Mark, 0, &known, &flipped);
            let trace = CheckTrace::new(0, None);
            let outcome = walk(&chains[0], &chains, &packet, &|_, _| true, &trace).ok();
            *outcomes.entry(outcome).or_insert(0) += 1;

            for bits in 0..64 {
                let mark = [known[0] ^ (bits & unknown[0]), known[1] ^ (bits >> 3 & unknown[1])];
                let mut is_untracked = false;
                let fate = run(&chains, 0, mark, &mut is_untracked);
                let exact = match fate {
                    Fate::Dropped => None,
                    _ if is_untracked => Some(Certainty::Yes),
                    _ => Some(Certainty::No),
                };
                match outcome {
                    _ if unknown == [0; 2] => assert_eq!(outcome, exact, "{chains:?}"),
                    Some(Certainty::Maybe) => assert!(exact.is_some(), "{chains:?}"),
                    Some(_) => assert_eq!(outcome, exact, "{chains:?}"),
                    None => {}
                }
            }
        }
        assert!(outcomes.len() == 4 && outcomes.values().all(|&count| count > 20), "{outcomes:?}");
    }

    #[test]
    fn chains_that_each_jump_twice_to_the_next_are_walked_once_and_to_a_limited_depth() {
        let nested = |depth: usize| {
            let jump = |next| PolicyRule { name: String::new(), steps: vec![RuleStep::Jump(next)] };
            let mut chains: Vec<_> = (1..=depth).map(|next| vec![jump(next), jump(next)]).collect();
            chains.push(Vec::new());
            let packet = PartialPacket::new(IpVersion::V4, 17);
            let trace = CheckTrace::new(0, None);
            walk(&chains[0], &chains, &packet, &|_, _| true, &trace).is_ok()
        };
        assert!(nested(MOST_NESTED_JUMPS));
        assert!(!nested(100_000));
    }
}
