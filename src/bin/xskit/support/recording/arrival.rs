//! When a packet came, and how long it was.

use std::time::{Duration, Instant, SystemTime};

/// What is known of a packet besides the bytes that were kept.
#[derive(Clone, Copy, Debug)]
pub struct Arrival {
    /// Since the Unix epoch.
    pub time: Duration,
    /// When it went into its backlog. `time` may be of another clock.
    pub taken: Instant,
    /// On the wire, before `--snaplen` cut it.
    pub len: u32,
    /// Known where packets go both ways.
    pub direction: Option<Direction>,
}

/// The numbers are those of pcapng's `epb_flags`.
#[derive(Clone, Copy, Debug)]
pub enum Direction {
    In = 1,
    Out = 2,
}

/// The time since the Unix epoch.
pub fn now() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}
