//! A set of ports that begins with them all, and only loses some.

use std::ops::RangeInclusive;

const WORD_BITS: usize = u64::BITS as usize;
const WORDS: usize = (1 << u16::BITS) / WORD_BITS;

/// The ports from `first` to `last` that have `bits` under `mask`, and are not in `removed`.
#[derive(Debug)]
pub(super) struct PortSet {
    first: u16,
    last: u16,
    mask: u16,
    bits: u16,
    /// A bit for each port, without the first `skipped_words` words. Missing words are zero.
    removed: Vec<u64>,
    skipped_words: usize,
}

impl PortSet {
    pub(super) fn all() -> Self {
        Self { first: 0, last: u16::MAX, mask: 0, bits: 0, removed: Vec::new(), skipped_words: 0 }
    }

    pub(super) fn contains(&self, port: u16) -> bool {
        if port < self.first || port > self.last || port & self.mask != self.bits {
            return false;
        }
        let port = usize::from(port);
        let word = self.removed.get(port / WORD_BITS - self.skipped_words);
        word.is_none_or(|word| word >> (port % WORD_BITS) & 1 == 0)
    }

    pub(super) fn keep_range(&mut self, range: &RangeInclusive<u16>) {
        self.first = self.first.max(*range.start());
        self.last = self.last.min(*range.end());
    }

    /// Keeps the ports that agree with `port`, which is in the set, in the bits of `mask`.
    pub(super) fn keep_bits_of(&mut self, port: u16, mask: u16) {
        self.mask |= mask;
        self.bits = port & self.mask;
    }

    /// It must come before [`shrink`](Self::shrink).
    pub(super) fn remove_range(&mut self, range: &RangeInclusive<u16>) {
        let first = usize::from(self.first.max(*range.start()));
        let last = usize::from(self.last.min(*range.end()));
        if first > last {
            return;
        }
        self.removed.resize(WORDS, 0);
        let from_first = u64::MAX << (first % WORD_BITS);
        let up_to_last = u64::MAX >> (WORD_BITS - 1 - last % WORD_BITS);
        match &mut self.removed[first / WORD_BITS..=last / WORD_BITS] {
            [only] => *only |= from_first & up_to_last,
            [head, between @ .., tail] => {
                *head |= from_first;
                between.fill(u64::MAX);
                *tail |= up_to_last;
            }
            [] => unreachable!("the range has a port"),
        }
    }

    /// Frees the words that say nothing of the set, which must not be empty.
    pub(super) fn shrink(&mut self) {
        if self.removed.is_empty() {
            return;
        }
        self.skipped_words = usize::from(self.first) / WORD_BITS;
        let words = &self.removed[self.skipped_words..=usize::from(self.last) / WORD_BITS];
        let len = words.iter().rposition(|&word| word != 0).map_or(0, |last| last + 1);
        self.removed = words[..len].to_vec();
    }

    /// How many bytes it points to.
    pub(super) fn size(&self) -> usize {
        size_of_val(self.removed.as_slice())
    }
}
