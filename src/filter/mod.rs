//! Rules that say where each packet goes.
//!
//! A [`Filter`] is a list of rules, each a [`Match`] and an [`Action`]. A [`Classifier`] applies a filter
//! to a packet in this process. An [`AddressSet`] or a [`PortSet`] can change while filters use it.

// Start with `rules.rs`, and then `matching.rs`.
//
// - A `Match` is built by its methods, or parsed by `syntax/`. It is a flat list of the steps of `step.rs`.
// - A step may hold a `formula.rs` on the packet's bytes, or a `set/` of many addresses or ports.
// - `compile/` turns a filter into an XDP program of its own, which `classifier.rs` interprets.
// - `table.rs` turns a filter into the bytes that the general program in `bpf/` reads.

mod classifier;
mod compile;
mod formula;
mod matching;
mod prefix;
mod rules;
mod set;
mod step;
mod syntax;
mod table;

pub use classifier::{Classifier, Verdict};
pub(crate) use compile::{CompileTarget, HintSources, by_queue};
pub use formula::{Bits, Layer};
pub use matching::Match;
pub use prefix::Prefix;
pub use rules::{Action, Filter};
pub use set::{AddressSet, PortSet};
pub(crate) use set::{LookupSet, SetCopy, SetMember};
pub(crate) use table::{MAX_VERDICTS, ResolvedAction, actions_in};
