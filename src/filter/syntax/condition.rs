//! A part of an expression, whose lists can still grow.
//!
//! `host A or tcp or host B` has one list, of A and B. So has `not host A and tcp and not host B`,
//! which is the negation of an `or`. No test has a side effect, so their order does not matter.

use std::ops::{Not, RangeInclusive};
use std::sync::Arc;

use super::qualifier::DirectionQualifier;
use super::scope::Scope;
use crate::filter::prefix::mask;
use crate::filter::step::{Comparison, HeaderField, StepTest, found};
use crate::filter::{LookupSet, Match, Prefix};

/// Up to this many members get their own tests, which a compiled program runs faster than a lookup.
const LONGEST_SCAN: usize = 16;

/// How a condition's lists are joined to each other, and to its other tests.
#[derive(Clone, Copy, PartialEq)]
enum Join {
    /// `others or list or list`
    Or,
    /// `others and not list and not list`
    AndNot,
}

/// A part of an expression. It has lists, or other tests, or both.
pub(super) struct Condition {
    others: Option<Match>,
    join: Join,
    lists: Vec<List>,
}

impl Condition {
    pub(super) fn or(self, other: Self) -> Self {
        self.joined(Join::Or, other)
    }

    pub(super) fn and(self, other: Self) -> Self {
        self.joined(Join::AndNot, other)
    }

    fn joined(self, join: Join, other: Self) -> Self {
        let mut left = self.with_join(join);
        let right = other.with_join(join);
        if let Some(others) = right.others {
            left.add_tests(others);
        }
        for list in right.lists {
            left.add_list(list);
        }
        left
    }

    fn add_list(&mut self, mut list: List) {
        for known in &mut self.lists {
            if known.absorb(&mut list) {
                return;
            }
        }
        self.lists.push(list);
    }

    /// The same condition, ready for more terms of `join`. Lists of the other join cannot grow further.
    fn with_join(self, join: Join) -> Self {
        if self.join == join {
            return self;
        }
        Self { others: Some(self.into_match()), join, lists: Vec::new() }
    }

    fn add_tests(&mut self, tests: Match) {
        self.others = Some(match (self.others.take(), self.join) {
            (None, _) => tests,
            (Some(others), Join::Or) => others.or(tests),
            (Some(others), Join::AndNot) => others.and(tests),
        });
    }

    /// Whether it already has more tests than a filter may, whatever its lists will add.
    pub(super) fn is_too_long(&self) -> bool {
        self.others.as_ref().is_some_and(|others| others.invalid.is_some())
    }

    pub(super) fn into_match(mut self) -> Match {
        for list in std::mem::take(&mut self.lists) {
            let listed = list.into_match();
            self.add_tests(if self.join == Join::Or { listed } else { !listed });
        }
        self.others.expect("it had other tests or a list")
    }
}

impl From<Match> for Condition {
    fn from(matching: Match) -> Self {
        Self { others: Some(matching), join: Join::Or, lists: Vec::new() }
    }
}

impl From<List> for Condition {
    fn from(list: List) -> Self {
        Self { others: None, join: Join::Or, lists: vec![list] }
    }
}

impl Not for Condition {
    type Output = Self;

    fn not(self) -> Self {
        let join = if self.join == Join::Or { Join::AndNot } else { Join::Or };
        Self { others: self.others.map(Match::not), join, lists: self.lists }
    }
}

/// Primitives that differ only in their address, network or port. A long list becomes a set.
///
/// It holds for a packet that has any of its members. It is never empty, and reads no header inside a tunnel.
pub(super) struct List {
    scope: Scope,
    direction: DirectionQualifier,
    members: Members,
}

enum Members {
    /// All of one IP version. `within` has the packets of the protocol that qualifies them.
    Prefixes {
        within: Match,
        is_ipv6: bool,
        prefixes: Vec<Prefix>,
    },
    Macs(Vec<[u8; 6]>),
    /// Of one IP protocol, or of any that has ports.
    Ports {
        protocol: Option<u8>,
        ranges: Vec<RangeInclusive<u16>>,
    },
}

impl List {
    pub(super) fn of_prefix(
        scope: Scope,
        direction: DirectionQualifier,
        within: Match,
        prefix: Prefix,
    ) -> Self {
        let is_ipv6 = prefix.address().is_ipv6();
        let members = Members::Prefixes { within, is_ipv6, prefixes: vec![prefix] };
        Self { scope, direction, members }
    }

    pub(super) fn of_mac(direction: DirectionQualifier, mac: [u8; 6]) -> Self {
        Self { scope: Scope::default(), direction, members: Members::Macs(vec![mac]) }
    }

    pub(super) fn of_ports(
        scope: Scope,
        direction: DirectionQualifier,
        protocol: Option<u8>,
        range: RangeInclusive<u16>,
    ) -> Self {
        Self { scope, direction, members: Members::Ports { protocol, ranges: vec![range] } }
    }

    /// Moves the members of `other` to this list if the two differ in nothing else, and says whether it did.
    fn absorb(&mut self, other: &mut Self) -> bool {
        if self.scope != other.scope || self.direction != other.direction {
            return false;
        }
        match (&mut self.members, &mut other.members) {
            (
                Members::Prefixes { within, is_ipv6, prefixes },
                Members::Prefixes { within: other_within, is_ipv6: other_is_ipv6, prefixes: more },
            ) if within == other_within && is_ipv6 == other_is_ipv6 => prefixes.append(more),
            (
                Members::Ports { protocol, ranges },
                Members::Ports { protocol: other_protocol, ranges: more },
            ) if protocol == other_protocol => ranges.append(more),
            (Members::Macs(macs), Members::Macs(more)) => macs.append(more),
            _ => return false,
        }
        true
    }

    fn into_match(self) -> Match {
        let Self { scope, direction, members } = self;
        let look_up = |within: Match, field, flags, set| {
            let set = Arc::new(set);
            direction.over(|end| {
                let test = StepTest::subject(field, end, Comparison::In(Arc::clone(&set)));
                within.clone().and(Match::of(test.requiring(flags)))
            })
        };
        match members {
            Members::Prefixes { within, prefixes, .. } if prefixes.len() <= LONGEST_SCAN => {
                any_of(&prefixes, |prefix| {
                    let compare = |end| scope.address(end, prefix.address(), mask(prefix.bits()));
                    direction.over(|end| within.clone().and(compare(end)))
                })
            }
            Members::Prefixes { within, is_ipv6, mut prefixes } => {
                prefixes.sort_unstable();
                prefixes.dedup();
                // As with a single host, ARP's addresses count too.
                let flags = if is_ipv6 { found::IPV6_ADDRESSES } else { found::IPV4_ADDRESSES };
                look_up(
                    within.and(scope.all()),
                    HeaderField::Address,
                    flags,
                    LookupSet::of_prefixes(&prefixes),
                )
            }
            Members::Macs(macs) if macs.len() <= LONGEST_SCAN => {
                any_of(&macs, |&mac| direction.over(|end| Match::mac(end, mac)))
            }
            Members::Macs(mut macs) => {
                macs.sort_unstable();
                macs.dedup();
                look_up(Match::all(), HeaderField::Mac, 0, LookupSet::of_macs(&macs))
            }
            Members::Ports { protocol, ranges } if ranges.len() <= LONGEST_SCAN => {
                any_of(&ranges, |range| {
                    direction.over(|end| scope.ports(protocol, end, range.clone()))
                })
            }
            Members::Ports { protocol, ranges } => {
                let within = scope.carrying(protocol);
                look_up(
                    within,
                    HeaderField::Port,
                    found::PORTS,
                    LookupSet::of_ports(&merge_ranges(ranges)),
                )
            }
        }
    }
}

fn any_of<T>(members: &[T], matching: impl Fn(&T) -> Match) -> Match {
    members.iter().map(matching).reduce(Match::or).expect("a list is never empty")
}

/// The same ports, in ranges that neither overlap nor touch.
fn merge_ranges(mut ranges: Vec<RangeInclusive<u16>>) -> Vec<RangeInclusive<u16>> {
    ranges.sort_unstable_by_key(|range| *range.start());
    let mut merged: Vec<RangeInclusive<u16>> = Vec::new();
    for range in ranges {
        match merged.last_mut() {
            Some(last) if *range.start() <= last.end().saturating_add(1) => {
                *last = *last.start()..=*last.end().max(range.end());
            }
            _ => merged.push(range),
        }
    }
    merged
}
