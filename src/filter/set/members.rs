//! What a set holds, and finding a packet's address or port in it as the kernel's trie does.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::ops::Range;

use crate::filter::Prefix;
use crate::filter::prefix::{left_aligned, mask};

/// A prefix: the first `bits` of `value`, whose other bits are zero. A block of ports is a prefix of a 16-bit
/// number.
///
/// In their order, a member is followed directly by those that lie within it.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub(crate) struct SetMember {
    pub(super) is_ipv6: bool,
    pub(super) value: [u8; 16],
    pub(super) bits: u8,
}

impl SetMember {
    pub(super) fn of_prefix(prefix: Prefix) -> Self {
        let value = left_aligned(prefix.address()).to_be_bytes();
        Self { is_ipv6: prefix.address().is_ipv6(), value, bits: prefix.bits() }
    }

    pub(super) fn of_port(port: u16) -> Self {
        Self { is_ipv6: false, value: (u128::from(port) << 112).to_be_bytes(), bits: 16 }
    }

    /// For a member that was made of a prefix.
    pub(super) fn to_prefix(self) -> Prefix {
        let [a, b, c, d, ..] = self.value;
        let address: IpAddr = if self.is_ipv6 {
            Ipv6Addr::from(self.value).into()
        } else {
            Ipv4Addr::new(a, b, c, d).into()
        };
        Prefix::new(address, self.bits).expect("its length fits its address")
    }

    /// For a member that was made of a port.
    pub(super) fn to_port(self) -> u16 {
        u16::from_be_bytes([self.value[0], self.value[1]])
    }

    /// Its key in the trie, a `struct member` of bpf/rules.h.
    ///
    /// All sets share one trie, so a key begins with its set's `id`, which counts towards the
    /// prefix's length. `id` is even, and IPv6 members go under the odd number after it.
    pub(crate) fn key(self, id: u32) -> [u8; 24] {
        let mut key = [0; 24];
        key[..4].copy_from_slice(&(u32::BITS + u32::from(self.bits)).to_ne_bytes());
        key[4..8].copy_from_slice(&(id + u32::from(self.is_ipv6)).to_ne_bytes());
        key[8..].copy_from_slice(&self.value);
        key
    }

    /// The set's id and the member in a [key](Self::key).
    pub(in crate::filter) fn of_key(key: &[u8; 24]) -> (u32, Self) {
        let [l0, l1, l2, l3, s0, s1, s2, s3, value @ ..] = *key;
        let bits = (u32::from_ne_bytes([l0, l1, l2, l3]) - u32::BITS) as u8;
        let number = u32::from_ne_bytes([s0, s1, s2, s3]);
        (number & !1, Self { is_ipv6: number & 1 == 1, value, bits })
    }

    /// The prefix of this length that it lies within.
    pub(super) fn cut_to(self, bits: u8) -> Self {
        let value = (u128::from_be_bytes(self.value) & mask(bits)).to_be_bytes();
        Self { value, bits, ..self }
    }

    pub(super) fn lies_within(self, outer: Self) -> bool {
        outer.bits <= self.bits && self.cut_to(outer.bits) == outer
    }
}

#[derive(Default, Eq, PartialEq)]
pub(crate) struct Members {
    /// A tree never stops to rehash, as a hash table would while a packet waits for it.
    all: BTreeSet<SetMember>,
    /// How many there are of each IP version and length, so that a lookup tries only those lengths.
    lengths: BTreeMap<(bool, u8), usize>,
}

impl Members {
    pub(super) fn len(&self) -> usize {
        self.all.len()
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = SetMember> {
        self.all.iter().copied()
    }

    pub(super) fn has(&self, member: SetMember) -> bool {
        self.all.contains(&member)
    }

    /// Whether all of `wanted` lies within some member.
    pub(super) fn covers(&self, wanted: SetMember) -> bool {
        self.covers_with(wanted, 0..wanted.bits + 1)
    }

    /// The same, for the members whose length is among `lengths`.
    pub(super) fn covers_with(&self, wanted: SetMember, lengths: Range<u8>) -> bool {
        let shortest = (wanted.is_ipv6, lengths.start);
        let too_long = (wanted.is_ipv6, lengths.end);
        self.lengths.range(shortest..too_long).any(|(&(_, bits), _)| self.has(wanted.cut_to(bits)))
    }

    pub(super) fn insert(&mut self, member: SetMember) {
        if self.all.insert(member) {
            *self.lengths.entry((member.is_ipv6, member.bits)).or_default() += 1;
        }
    }

    pub(super) fn remove(&mut self, member: SetMember) {
        let length = (member.is_ipv6, member.bits);
        if self.all.remove(&member)
            && let Some(count) = self.lengths.get_mut(&length)
        {
            *count -= 1;
            if *count == 0 {
                self.lengths.remove(&length);
            }
        }
    }
}

impl FromIterator<SetMember> for Members {
    fn from_iter<I: IntoIterator<Item = SetMember>>(members: I) -> Self {
        let all = BTreeSet::from_iter(members);
        let mut lengths = BTreeMap::new();
        for member in &all {
            *lengths.entry((member.is_ipv6, member.bits)).or_default() += 1;
        }
        Self { all, lengths }
    }
}
