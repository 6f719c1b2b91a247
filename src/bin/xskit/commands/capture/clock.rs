//! Where a packet's time comes from.

use std::time::Duration;

use clap::ValueEnum;
use nix::time::ClockId;
use xskit::umem::{Hint, Hints};

use crate::support::recording::now;

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Timestamps {
    /// The program's if the kernel allows it, else the batch's
    Auto,
    /// The NIC's own clock, which need not show the time of day
    Nic,
    /// The system clock, read in the XDP program
    Program,
    /// The system clock, read when a batch is taken from the socket
    Batch,
}

impl Timestamps {
    pub fn hint(self) -> Option<Hint> {
        match self {
            Self::Auto | Self::Program => Some(Hint::Arrival),
            Self::Nic => Some(Hint::Timestamp),
            Self::Batch => None,
        }
    }

    pub fn describe(self) -> &'static str {
        match self {
            Self::Auto | Self::Program => "the XDP program stamps each packet on arrival",
            Self::Nic => "the NIC stamps each packet, by its own clock",
            Self::Batch => "the packets of a batch share a timestamp",
        }
    }
}

/// The system clock without the steps that it may take during a capture, so that it never goes back.
#[derive(Clone, Copy)]
pub struct Clock {
    /// When `CLOCK_MONOTONIC` was 0.
    origin: Duration,
}

fn monotonic() -> Duration {
    ClockId::CLOCK_MONOTONIC.now().map(Duration::from).unwrap_or_default()
}

impl Clock {
    pub fn new() -> Self {
        let running = monotonic();
        Self { origin: now().saturating_sub(running) }
    }

    pub fn now(self) -> Duration {
        self.origin + monotonic()
    }

    /// The time in `hints`, if there is one.
    pub fn read(self, hints: Hints) -> Option<Duration> {
        let by_program = hints.arrival.map(|nanos| self.origin + Duration::from_nanos(nanos));
        hints.timestamp.map(Duration::from_nanos).or(by_program)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_programs_time_becomes_the_systems_and_the_nics_stays() {
        let clock = Clock { origin: Duration::from_secs(9) };
        let mut hints = Hints::default();
        assert_eq!(clock.read(hints), None);
        hints.arrival = Some(5);
        assert_eq!(clock.read(hints), Some(Duration::new(9, 5)));
        hints.arrival = None;
        hints.timestamp = Some(7);
        assert_eq!(clock.read(hints), Some(Duration::new(0, 7)));
    }
}
