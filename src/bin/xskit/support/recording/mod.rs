//! Packets into a file or as lines of text, for `capture` and `dump`.
//!
//! A command copies packets into backlogs. On the thread of `output`, `writer` takes them through `merge`, has
//! `encode` turn them into records, and gives those to `sink`. `rotation` says when to start another file.

mod args;
mod arrival;
mod encode;
mod line;
mod merge;
mod output;
mod rotation;
mod sink;
mod writer;

pub use args::RecordArgs;
pub use arrival::{Arrival, Direction, now};
pub use encode::Summary;
pub use merge::Merge;
pub use output::{BACKLOG_BYTES, Target};
