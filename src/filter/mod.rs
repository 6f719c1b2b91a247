//! Rules that say where each packet goes.
//!
//! A [`Filter`] is a list of rules, each a [`Match`] and an [`Action`]. A `Match` is built by its
//! methods or parsed by `syntax`, and is a flat list of the steps of `step`, some with a `formula`.
//! `compile` turns all of it into an XDP program, and `table` into the bytes that the general program
//! reads. Nothing here makes a system call, except to look up the name of a port or a protocol.

mod action;
mod bits;
mod compile;
mod formula;
mod matching;
mod prefix;
mod rules;
mod set;
mod step;
mod syntax;
mod table;

pub use action::Action;
pub use bits::{Bits, Layer};
pub(crate) use compile::{Hints, Interpreter, Target, by_queue};
pub use matching::Match;
pub use prefix::Prefix;
pub use rules::Filter;
pub(crate) use set::Set;
pub(crate) use table::{MAX_VERDICTS, Verdict, actions_in};
