//! Primitives that differ only in their address, network or port. A long list of them becomes a set.

use std::ops::RangeInclusive;
use std::sync::Arc;

use super::direction::Direction;
use super::scope::Scope;
use crate::filter::prefix::mask;
use crate::filter::step::{Comparison, Field, Test, found};
use crate::filter::{Match, Prefix, Set};

/// Up to this many members get their own tests, which a compiled program runs faster than a lookup.
const LONGEST_SCAN: usize = 16;

/// It holds for a packet that has any of its members. It is never empty, and reads no
/// header inside a tunnel.
pub(super) struct List {
    scope: Scope,
    direction: Direction,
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
        direction: Direction,
        within: Match,
        prefix: Prefix,
    ) -> Self {
        let is_ipv6 = prefix.address().is_ipv6();
        let members = Members::Prefixes { within, is_ipv6, prefixes: vec![prefix] };
        Self { scope, direction, members }
    }

    pub(super) fn of_mac(direction: Direction, mac: [u8; 6]) -> Self {
        Self { scope: Scope::default(), direction, members: Members::Macs(vec![mac]) }
    }

    pub(super) fn of_ports(
        scope: Scope,
        direction: Direction,
        protocol: Option<u8>,
        range: RangeInclusive<u16>,
    ) -> Self {
        Self { scope, direction, members: Members::Ports { protocol, ranges: vec![range] } }
    }

    /// Moves the members of `other` to this list if the two differ in nothing else, and says whether it did.
    pub(super) fn absorb(&mut self, other: &mut Self) -> bool {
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

    pub(super) fn into_match(self) -> Match {
        let Self { scope, direction, members } = self;
        let look_up = |within: Match, field, flags, set| {
            let set = Arc::new(set);
            direction.over(|end| {
                let test = Test::subject(field, end, Comparison::In(Arc::clone(&set)));
                within.clone().and(Match::of(test.requiring(flags)))
            })
        };
        match members {
            Members::Prefixes { within, prefixes, .. } if prefixes.len() <= LONGEST_SCAN => {
                any_of(prefixes.iter().map(|prefix| {
                    let compare = |end| scope.address(end, prefix.address(), mask(prefix.bits()));
                    direction.over(|end| within.clone().and(compare(end)))
                }))
            }
            Members::Prefixes { within, is_ipv6, mut prefixes } => {
                prefixes.sort_unstable();
                prefixes.dedup();
                // As with a single host, ARP's addresses count too.
                let flags = if is_ipv6 { found::IPV6_ADDRESSES } else { found::IPV4_ADDRESSES };
                look_up(within.and(scope.all()), Field::Address, flags, Set::of_prefixes(&prefixes))
            }
            Members::Macs(macs) if macs.len() <= LONGEST_SCAN => {
                any_of(macs.iter().map(|&mac| direction.over(|end| Match::mac(end, mac))))
            }
            Members::Macs(mut macs) => {
                macs.sort_unstable();
                macs.dedup();
                look_up(Match::all(), Field::Mac, 0, Set::of_macs(&macs))
            }
            Members::Ports { protocol, ranges } if ranges.len() <= LONGEST_SCAN => any_of(
                ranges
                    .iter()
                    .map(|range| direction.over(|end| scope.ports(protocol, end, range.clone()))),
            ),
            Members::Ports { protocol, ranges } => {
                let within = protocol.map_or(scope.all(), |number| scope.protocol(None, number));
                look_up(within, Field::Port, found::PORTS, Set::of_ports(&joined(ranges)))
            }
        }
    }
}

fn any_of(members: impl Iterator<Item = Match>) -> Match {
    members.reduce(Match::or).expect("a list is never empty")
}

/// The same ports, in ranges that neither overlap nor touch.
fn joined(mut ranges: Vec<RangeInclusive<u16>>) -> Vec<RangeInclusive<u16>> {
    ranges.sort_unstable_by_key(|range| *range.start());
    let mut joined: Vec<RangeInclusive<u16>> = Vec::new();
    for range in ranges {
        match joined.last_mut() {
            Some(last) if *range.start() <= last.end().saturating_add(1) => {
                *last = *last.start()..=*last.end().max(range.end());
            }
            _ => joined.push(range),
        }
    }
    joined
}
