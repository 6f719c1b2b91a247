//! A map from the prefixes of one IP version, and the search for the longest that has an address.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use prefix_trie::{AsView, PrefixMap, TrieView};

use super::reach::{Reach, ReachFinder, number_of};
use crate::filter::Prefix;

/// A map with more prefixes has no spans, since they are made anew after each change.
const MOST_PREFIXES_FOR_SPANS: usize = 256;
/// How many bits one node of the trie covers. Only the speed depends on this being right.
const STRIDE: u8 = 5;

/// A range of addresses that have the same longest prefix.
#[derive(Clone)]
struct Span<T> {
    range: Reach,
    /// The length of that prefix, and its value.
    longest: Option<(u8, T)>,
}

/// A key of a trie is an address and the length of the prefix. One of the two tries is empty.
#[derive(Clone, Default)]
pub(super) struct PrefixTable<T> {
    v4: PrefixMap<(u32, u8), T>,
    v6: PrefixMap<(u128, u8), T>,
    /// All addresses in order, or nothing. They are quicker to search than a trie, and give wider reaches.
    spans: Vec<Span<T>>,
}

impl<T: Clone> PrefixTable<T> {
    pub(super) fn len(&self) -> usize {
        self.v4.len() + self.v6.len()
    }

    pub(super) fn prefixes(&self) -> impl Iterator<Item = Prefix> {
        let v4 = self.v4.keys().map(|(address, bits)| (Ipv4Addr::from(address).into(), bits));
        let v6 = self.v6.keys().map(|(address, bits)| (Ipv6Addr::from(address).into(), bits));
        v4.chain(v6).filter_map(|(address, bits)| Prefix::new(address, bits).ok())
    }

    pub(super) fn insert(&mut self, prefix: Prefix, value: T) {
        self.spans.clear();
        match prefix.address() {
            IpAddr::V4(v4) => self.v4.insert((v4.to_bits(), prefix.bits()), value),
            IpAddr::V6(v6) => self.v6.insert((v6.to_bits(), prefix.bits()), value),
        };
    }

    pub(super) fn remove(&mut self, prefix: Prefix) -> Option<T> {
        self.spans.clear();
        match prefix.address() {
            IpAddr::V4(v4) => self.v4.remove(&(v4.to_bits(), prefix.bits())),
            IpAddr::V6(v6) => self.v6.remove(&(v6.to_bits(), prefix.bits())),
        }
    }

    /// The length of the longest prefix that has `address`, and its value.
    #[inline]
    pub(super) fn longest(&self, address: IpAddr, reach: &mut ReachFinder) -> Option<(u8, &T)> {
        let number = number_of(address);
        let position = self.spans.partition_point(|span| span.range.last < number);
        let Some(span) = self.spans.get(position) else {
            return self.longest_in_trie(address, reach);
        };
        reach.keep_within(span.range);
        let (bits, value) = span.longest.as_ref()?;
        Some((*bits, value))
    }

    fn longest_in_trie(&self, address: IpAddr, reach: &mut ReachFinder) -> Option<(u8, &T)> {
        let (found, block_bits) = match address {
            IpAddr::V4(v4) => search(&self.v4, v4.to_bits(), 32, reach.is_active()),
            IpAddr::V6(v6) => search(&self.v6, v6.to_bits(), 128, reach.is_active()),
        };
        if let Some(bits) = block_bits {
            reach.keep_within(Reach::block(address, bits));
        }
        found
    }

    /// Makes the spans of a small map, if a change has removed them.
    pub(super) fn make_spans(&mut self) {
        if !self.spans.is_empty() || self.len() > MOST_PREFIXES_FOR_SPANS {
            return;
        }
        let is_ipv4 = self.v6.is_empty();
        let mut ends = vec![u128::MAX];
        for prefix in self.prefixes() {
            let block = Reach::block(prefix.address(), prefix.bits());
            ends.extend(block.first.checked_sub(1));
            ends.push(block.last);
        }
        ends.sort_unstable();
        ends.dedup();

        let mut first = 0;
        for last in ends {
            // The last span of IPv4 may lie beyond every address, where no search goes.
            let address = match u32::try_from(first) {
                Ok(number) if is_ipv4 => Ipv4Addr::from(number).into(),
                _ => Ipv6Addr::from(first).into(),
            };
            let longest = self.longest_in_trie(address, &mut ReachFinder::idle());
            let longest = longest.map(|(bits, value)| (bits, value.clone()));
            self.spans.push(Span { range: Reach { first, last }, longest });
            first = last.wrapping_add(1);
        }
    }
}

/// The longest prefix that has `address`, which is `width` bits long. If `wants_block`, also the length
/// of a block around `address` that has no longer prefix within it.
#[inline]
fn search<A: Copy, T>(
    trie: &PrefixMap<(A, u8), T>,
    address: A,
    width: u8,
    wants_block: bool,
) -> (Option<(u8, &T)>, Option<u8>)
where
    (A, u8): prefix_trie::Prefix,
{
    let found = trie.get_lpm(&(address, width)).map(|((_, bits), value)| (bits, value));
    if !wants_block {
        return (found, None);
    }
    // The search has just brought these nodes into the cache.
    let mut bits = found.map_or(0, |(bits, _)| bits);
    let Some(mut subtrie) = trie.view().find(&(address, bits)) else { return (found, Some(bits)) };
    let has_only_itself = subtrie.child_bitmap() == 0 && subtrie.data_bitmap().is_power_of_two();
    if found.is_some() && has_only_itself {
        return (found, Some(bits));
    }
    for step in [STRIDE, 1] {
        while bits + step <= width
            && let Some(deeper) = subtrie.find(&(address, bits + step))
        {
            subtrie = deeper;
            bits += step;
        }
    }
    (found, Some(width.min(bits + 1)))
}
