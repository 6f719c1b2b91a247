//! Packets into a file or as lines of text, for `capture` and `dump`.
//!
//! A command copies packets into backlogs. The thread in `output` takes them through `merge`, has `encode` or
//! `line` turn them into records, and gives those to `sink`. `rotation` says when to start another file.

mod args;
mod encode;
mod line;
mod merge;
mod output;
mod rotation;
mod sink;

use std::time::{Duration, Instant, SystemTime};

pub use args::RecordArgs;
pub use encode::FileStatistics;
pub use merge::Merge;
pub use output::{BACKLOG_BYTES, UnstartedOutput};

/// What is known of a packet besides the bytes that were kept.
#[derive(Clone, Copy, Debug)]
pub struct Reception {
    /// Since the Unix epoch.
    pub time: Duration,
    /// When it went into its backlog. `time` may be of another clock.
    pub taken: Instant,
    /// On the wire, before `--snaplen` cut it.
    pub len: u32,
    /// Known where packets go both ways.
    pub direction: Option<PacketDirection>,
}

/// The numbers are those of pcapng's `epb_flags`.
#[derive(Clone, Copy, Debug)]
pub enum PacketDirection {
    In = 1,
    Out = 2,
}

/// The time since the Unix epoch.
pub fn now() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}
