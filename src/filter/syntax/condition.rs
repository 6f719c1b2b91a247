//! A part of an expression, whose lists can still grow.
//!
//! `host A or tcp or host B` has one list, of A and B. So has `not host A and tcp and not host B`,
//! which is the negation of an `or`. No test has a side effect, so their order does not matter.

use std::ops::Not;

use super::list::List;
use crate::filter::Match;

/// How a condition's lists are joined to each other, and to its other tests.
#[derive(Clone, Copy, PartialEq)]
enum Join {
    /// `others or list or list`
    Or,
    /// `others and not list and not list`
    AndNot,
}

/// It has other tests, or a list, or both.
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
        for mut list in right.lists {
            if !left.lists.iter_mut().any(|known| known.absorb(&mut list)) {
                left.lists.push(list);
            }
        }
        left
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
