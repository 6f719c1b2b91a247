//! When a receiver rests, so that packets gather into batches.

use std::sync::atomic::AtomicBool;
use std::time::{Duration, Instant};

use crate::wait::{Coalescer, Nap};

/// A shorter sleep costs more than it gathers.
const SHORTEST_REST: Duration = Duration::from_micros(10);

/// Lets the replies to a burst that is read one by one leave with one system call.
#[derive(Debug, Default)]
pub(super) struct Burst {
    /// Set by the receiver while traffic is dense and its inbox has more.
    pub(super) goes_on: AtomicBool,
    /// Set by the sender while it holds replies back for that reason.
    pub(super) has_held_replies: AtomicBool,
}

/// If the next datagram comes while a server answers the last, its ring is never empty, and it would
/// never nap. So it rests, which is a nap that begins once every ring has given less than a full batch.
#[derive(Debug)]
pub(super) struct RxPacer {
    delay: Duration,
    /// `None` with no delay, or no ring.
    coalescer: Option<Coalescer>,
    /// It wraps around.
    packets: u32,
    rings: usize,
    /// How many rings in a row have been emptied.
    emptied: usize,
    rests_until: Option<Instant>,
    pub(super) is_dense: bool,
}

impl RxPacer {
    /// Each of `rings` has `room` for that many packets.
    pub(super) fn new(delay: Duration, rings: usize, room: u32) -> Self {
        let coalescer = Coalescer::new(delay, room, 0, Instant::now()).filter(|_| rings > 0);
        Self { delay, coalescer, packets: 0, rings, emptied: 0, rests_until: None, is_dense: false }
    }

    pub(super) fn delay(&self) -> Duration {
        self.delay
    }

    /// Called for each ring in its turn, with what it gave.
    #[inline]
    pub(super) fn note(&mut self, packets: usize, may_have_more: bool) {
        let Some(coalescer) = &mut self.coalescer else { return };
        self.packets = self.packets.wrapping_add(packets as u32);
        self.emptied = if may_have_more { 0 } else { self.emptied + 1 };
        self.is_dense |= may_have_more;
        if packets > 0 && self.emptied >= self.rings {
            let now = Instant::now();
            let nap = coalescer.nap(self.packets, now);
            self.rests_until = if let Some(Nap::For(time)) = nap { Some(now + time) } else { None };
            (self.emptied, self.is_dense) = (0, nap.is_some());
        }
    }

    /// Whether the rings are to be left alone for now.
    #[inline]
    pub(super) fn is_resting(&mut self) -> bool {
        self.rests_until.take_if(|end| *end < Instant::now() + SHORTEST_REST);
        self.rests_until.is_some()
    }

    pub(super) fn end_rest(&mut self) {
        self.rests_until = None;
    }

    /// For a receiver that has found nothing. A rest is slept once, however that ends.
    pub(super) fn nap(&mut self) -> Option<Nap> {
        let now = Instant::now();
        match self.rests_until.take() {
            Some(end) => Some(Nap::For(end.saturating_duration_since(now).max(SHORTEST_REST))),
            None => self.coalescer.as_mut()?.nap(self.packets, now),
        }
    }
}
