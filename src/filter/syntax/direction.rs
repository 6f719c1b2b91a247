//! Which end of a packet a primitive looks at.

use super::words::Word;
use crate::filter::Match;
use crate::filter::step::End;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Direction {
    Source,
    Destination,
    Either,
    Both,
}

impl Direction {
    pub(super) fn named(word: Word<'_>) -> Option<Self> {
        word.look_up(&[("src", Self::Source), ("dst", Self::Destination)])
    }

    /// Applies the condition `at` to the end or ends that this direction names.
    pub(super) fn over(self, at: impl Fn(End) -> Match) -> Match {
        match self {
            Self::Source => at(End::Source),
            Self::Destination => at(End::Destination),
            Self::Either => at(End::Source).or(at(End::Destination)),
            Self::Both => at(End::Source).and(at(End::Destination)),
        }
    }
}
