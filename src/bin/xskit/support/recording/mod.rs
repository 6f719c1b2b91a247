//! Packets into a file or as lines of text, for `capture` and `dump`.
//!
//! A command copies packets into backlogs. The thread in `output` takes them from there, has `encode` turn
//! them into records, and gives those to `sink`.

mod args;
mod arrival;
mod encode;
mod line;
mod output;
mod sink;

pub use args::RecordArgs;
pub use arrival::{Arrival, Direction, now};
pub use encode::Summary;
pub use output::{BACKLOG_BYTES, Target};
