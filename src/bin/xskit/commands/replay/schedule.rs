//! When each packet is due.

use std::time::{Duration, Instant};

use super::ReplayArgs;
use super::source::PacketInfo;
use super::timeline::{Stamp, Timeline, WITNESSES};
use crate::support::backlog::Consumer;
use crate::support::pace::Pacer;

pub enum Schedule {
    /// As fast as possible.
    Unpaced,
    /// `--pps`. The clock is read again only once `allowed` packets have gone in all.
    Rate { pacer: Pacer, allowed: u64 },
    /// `--timing`. The clock starts at the first packet, which a pipe may be slow to give.
    Recorded { start: Option<Instant>, timeline: Timeline, next: Vec<Stamp> },
}

impl Schedule {
    pub fn new(args: &ReplayArgs) -> Self {
        match args.pps {
            Some(pps) => Self::Rate { pacer: Pacer::new(pps), allowed: 0 },
            None if args.keeps_gaps() => Self::Recorded {
                start: None,
                timeline: Timeline::new(args.speed.unwrap_or(1.0), args.max_gap),
                next: Vec::with_capacity(1 + WITNESSES),
            },
            None => Self::Unpaced,
        }
    }

    /// How long to pause before asking again, or `None` if the first packet of `backlog` must go now.
    pub fn pause(&mut self, sent: u64, backlog: &mut Consumer<PacketInfo>) -> Option<Duration> {
        match self {
            Self::Unpaced => None,
            Self::Rate { pacer, allowed } => {
                if sent >= *allowed {
                    *allowed = sent.saturating_add(pacer.due(sent));
                }
                (sent >= *allowed).then(|| pacer.pause(sent))
            }
            Self::Recorded { start, timeline, next } => {
                // Worked out afresh at each call, since more witnesses may have been read.
                next.clear();
                let is_all = backlog.peek_many(1 + WITNESSES, |info| next.push(info.stamp));
                let (&stamp, later) = next.split_first()?;
                let moved_on = timeline.with(stamp, later, is_all);
                let pause =
                    moved_on.due.checked_sub(start.get_or_insert_with(Instant::now).elapsed());
                if pause.is_none() {
                    *timeline = moved_on;
                }
                pause
            }
        }
    }

    /// How many stamps were not believed.
    pub fn strays(&self) -> u64 {
        match self {
            Self::Recorded { timeline, .. } => timeline.strays,
            _ => 0,
        }
    }
}
