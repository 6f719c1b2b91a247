//! Long lists of prefixes, ports or Ethernet addresses, which the XDP program looks up in a trie.

use std::fmt;
use std::ops::RangeInclusive;

use super::Prefix;
use super::prefix::left_aligned;

/// A prefix: the first `bits` of `value`. A block of ports is a prefix of a 16-bit number.
#[derive(Eq, Ord, PartialEq, PartialOrd)]
struct SetMember {
    is_ipv6: bool,
    bits: u8,
    value: [u8; 16],
}

/// A list that costs one lookup, however long it is.
#[derive(Eq, PartialEq)]
pub(crate) struct LookupSet(Vec<SetMember>);

impl LookupSet {
    pub(super) fn of_prefixes(prefixes: &[Prefix]) -> Self {
        let member = |prefix: &Prefix| SetMember {
            is_ipv6: prefix.address().is_ipv6(),
            bits: prefix.bits(),
            value: left_aligned(prefix.address()).to_be_bytes(),
        };
        Self(prefixes.iter().map(member).collect())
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
        Self(members)
    }

    /// The trie holds only prefixes, so each range is cut into the fewest aligned powers of two.
    pub(super) fn of_ports(ranges: &[RangeInclusive<u16>]) -> Self {
        let mut members = Vec::new();
        for range in ranges {
            let mut first = u32::from(*range.start());
            let end = u32::from(*range.end()) + 1;
            while first < end {
                let free_bits = first.trailing_zeros().min((end - first).ilog2());
                let value = (u128::from(first) << 112).to_be_bytes();
                members.push(SetMember { is_ipv6: false, bits: 16 - free_bits as u8, value });
                first += 1 << free_bits;
            }
        }
        Self(members)
    }

    pub(super) fn len(&self) -> usize {
        self.0.len()
    }

    /// The set's keys in the trie, each a `struct member` of bpf/rules.h.
    ///
    /// All sets share one trie, so a key begins with its set's `id`, which counts towards the
    /// prefix's length. `id` is even, and IPv6 members go under the odd number after it.
    pub(crate) fn keys(&self, id: u32) -> impl Iterator<Item = [u8; 24]> {
        self.0.iter().map(move |member| {
            let mut key = [0; 24];
            key[..4].copy_from_slice(&(u32::BITS + u32::from(member.bits)).to_ne_bytes());
            key[4..8].copy_from_slice(&(id + u32::from(member.is_ipv6)).to_ne_bytes());
            key[8..].copy_from_slice(&member.value);
            key
        })
    }
}

impl fmt::Debug for LookupSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Set of {}", self.len())
    }
}
