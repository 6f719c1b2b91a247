//! When the readers of some rings, or of a kernel socket, rest so that datagrams gather into batches.

use std::time::{Duration, Instant};

use crate::wait::{Coalescer, Nap};

/// A shorter sleep costs more than it gathers.
const SHORTEST_REST: Duration = Duration::from_micros(10);
/// Whether packets are sparse is judged over this many.
const WINDOW: u32 = 256;

/// If the next datagram comes while a server answers the last, its ring is never empty, and it would
/// never nap. So it rests, which is a nap that begins once every ring has given less than a full batch.
#[derive(Debug)]
pub(super) struct Pacer {
    /// `None` with no delay.
    coalescer: Option<Coalescer>,
    /// It wraps around.
    packets: u32,
    /// That number and the time when the present [`WINDOW`] began.
    window_start: (u32, Instant),
    /// Whether the last window had under two packets for each `delay`. The coalescer would then nap for each
    /// chance burst, which gathers little and makes the runtime's later waits dearer.
    is_sparse: bool,
    delay: Duration,
    rings: usize,
    /// How many rings in a row have been emptied.
    emptied: usize,
    rests_until: Option<Instant>,
    /// The end of the latest nap, which may be over.
    pub(super) naps_until: Option<Instant>,
}

impl Pacer {
    /// Each of `rings` has `room` for that many packets.
    pub(super) fn new(delay: Duration, rings: usize, room: u32) -> Self {
        let now = Instant::now();
        Self {
            coalescer: Coalescer::new(delay, room, 0, now),
            packets: 0,
            window_start: (0, now),
            is_sparse: false,
            delay,
            rings,
            emptied: 0,
            rests_until: None,
            naps_until: None,
        }
    }

    pub(super) fn set_room(&mut self, room: u32) {
        if let Some(coalescer) = &mut self.coalescer {
            coalescer.room = room;
        }
    }

    /// Called when `rings` in their turn have given `packets`, of which there are some. It says whether a
    /// rest begins.
    #[inline]
    pub(super) fn note(&mut self, rings: usize, packets: usize, may_have_more: bool) -> bool {
        let Some(coalescer) = &mut self.coalescer else { return false };
        self.packets = self.packets.wrapping_add(packets as u32);
        self.emptied = if may_have_more { 0 } else { self.emptied + rings };
        self.rests_until = None;
        let in_window = self.packets.wrapping_sub(self.window_start.0);
        if in_window >= WINDOW {
            let now = Instant::now();
            self.is_sparse = (now - self.window_start.1) / in_window > self.delay / 2;
            self.window_start = (self.packets, now);
        }
        if self.is_sparse {
            self.emptied = 0;
        } else if self.emptied >= self.rings {
            self.emptied = 0;
            let now = Instant::now();
            if let Some(Nap::For(time)) = coalescer.nap(self.packets, now) {
                self.rests_until = Some(now + time);
            }
        }
        self.rests_until.is_some()
    }

    /// Whether the rings are to be left alone for now.
    #[inline]
    pub(super) fn is_resting(&mut self) -> bool {
        self.rests_until.take_if(|end| *end < Instant::now() + SHORTEST_REST);
        self.rests_until.is_some()
    }

    /// For a reader that has found nothing. A rest is slept once, however that ends.
    pub(super) fn nap(&mut self) -> Option<Nap> {
        let coalescer = self.coalescer.as_mut().filter(|_| !self.is_sparse)?;
        let now = Instant::now();
        let nap = match self.rests_until.take() {
            Some(end) => Nap::For(end.saturating_duration_since(now).max(SHORTEST_REST)),
            None => coalescer.nap(self.packets, now)?,
        };
        if let Nap::For(time) = nap {
            self.naps_until = Some(now + time);
        }
        Some(nap)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const DELAY: Duration = Duration::from_millis(100);

    /// Whether a burst begins a rest, after a window of packets that took `time`.
    fn rests_after_window(pacer: &mut Pacer, time: Duration) -> bool {
        pacer.window_start = (pacer.packets, Instant::now() - time);
        // The coalescer judges by the time since it was made, and needs a little of it.
        let earlier = Instant::now() - Duration::from_millis(1);
        pacer.coalescer = Coalescer::new(DELAY, 1 << 20, pacer.packets, earlier);
        pacer.note(1, WINDOW as usize, false)
    }

    #[test]
    fn a_burst_begins_a_rest_only_while_packets_are_dense() {
        let mut pacer = Pacer::new(DELAY, 1, 1 << 20);
        assert!(!rests_after_window(&mut pacer, DELAY * WINDOW));
        assert_eq!(pacer.nap(), None);
        assert!(rests_after_window(&mut pacer, DELAY));
        assert!(matches!(pacer.nap(), Some(Nap::For(_))));
    }
}
