//! Lists of prefixes, ports or Ethernet addresses, which the XDP program looks up in a trie.
//!
//! `members` is what a set holds. `live` changes a set and its copies in the kernel together, and `addresses` and
//! `ports` are the user's handles on such a set.

mod addresses;
mod live;
mod members;
mod ports;
#[cfg(test)]
mod tests;

use std::fmt;
use std::ops::RangeInclusive;
use std::sync::Arc;

pub use self::addresses::AddressSet;
use self::live::LiveSet;
pub(crate) use self::live::SetCopy;
use self::members::Members;
pub(crate) use self::members::SetMember;
pub use self::ports::PortSet;
use super::Prefix;
use crate::error::Result;

/// A list that costs one lookup, however long it is.
#[derive(Eq, PartialEq)]
pub(crate) enum LookupSet {
    /// It equals any set with the same members.
    Fixed(Members),
    /// It equals only itself.
    Live(Arc<LiveSet>),
}

impl LookupSet {
    pub(super) fn of_prefixes(prefixes: &[Prefix]) -> Self {
        Self::Fixed(prefixes.iter().copied().map(SetMember::of_prefix).collect())
    }

    /// The general program looks up any address of an IPv6 packet among the IPv6 members, so each is
    /// there too.
    pub(super) fn of_macs(macs: &[[u8; 6]]) -> Self {
        let mut members = Vec::new();
        for mac in macs {
            let mut value = [0; 16];
            value[..6].copy_from_slice(mac);
            members.push(SetMember { is_ipv6: false, bits: 48, value });
            members.push(SetMember { is_ipv6: true, bits: 48, value });
        }
        Self::Fixed(members.into_iter().collect())
    }

    /// The trie holds only prefixes, so each range is cut into the fewest aligned powers of two.
    pub(super) fn of_ports(ranges: &[RangeInclusive<u16>]) -> Self {
        let mut members = Vec::new();
        for range in ranges {
            let mut first = u32::from(*range.start());
            let end = u32::from(*range.end()) + 1;
            while first < end {
                let free_bits = first.trailing_zeros().min((end - first).ilog2());
                members.push(SetMember::of_port(first as u16).cut_to(16 - free_bits as u8));
                first += 1 << free_bits;
            }
        }
        Self::Fixed(members.into_iter().collect())
    }

    /// How many members count towards a filter's limit. A live set has a limit of its own.
    pub(super) fn fixed_len(&self) -> usize {
        match self {
            Self::Fixed(members) => members.len(),
            Self::Live(_) => 0,
        }
    }

    /// Whether all of `wanted` lies within some member.
    pub(super) fn covers(&self, wanted: SetMember) -> bool {
        match self {
            Self::Fixed(members) => members.covers(wanted),
            Self::Live(live) => live.covers(wanted),
        }
    }

    /// Writes the members to `copy`, and each later change too for as long as `copy` lives. After an error
    /// `copy` is empty again.
    pub(crate) fn copy_to(&self, copy: &Arc<dyn SetCopy>) -> Result<()> {
        match self {
            Self::Fixed(members) => live::fill(&**copy, members),
            Self::Live(live) => live.copy_to(copy),
        }
    }

    /// Writes no further change to `copy`, and gives all that it may hold.
    pub(crate) fn stop_copying_to(&self, copy: &Arc<dyn SetCopy>) -> Vec<SetMember> {
        match self {
            Self::Fixed(members) => members.iter().collect(),
            Self::Live(live) => live.stop_copying_to(copy),
        }
    }
}

impl fmt::Debug for LookupSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Fixed(members) => write!(f, "Set of {}", members.len()),
            Self::Live(live) => live.fmt(f),
        }
    }
}
