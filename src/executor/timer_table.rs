//! The deadlines that the futures of one worker wait for.

use std::cell::{Cell, RefCell};
use std::task::Waker;
use std::time::{Duration, Instant};

use slab::Slab;

/// Setting a timer is constant time and reuses its slot. An expiry scans them all, which suits the
/// few timers of a packet loop.
#[derive(Default)]
pub(super) struct TimerTable {
    /// One for each `Timer`, which is `Some` while that is set.
    pub(super) slots: RefCell<Slab<Option<(Instant, Waker)>>>,
    /// No timer is due before this. It may be too early, if that timer was dropped or moved.
    earliest: Cell<Option<Instant>>,
}

impl TimerTable {
    pub(super) fn time_to_next(&self) -> Option<Duration> {
        self.earliest.get().map(|deadline| deadline.saturating_duration_since(Instant::now()))
    }

    pub(super) fn wake_due(&self) {
        if self.time_to_next() != Some(Duration::ZERO) {
            return;
        }
        let now = Instant::now();
        self.earliest.set(None);
        let keys = 0..self.slots.borrow().capacity();
        for key in keys {
            let mut slots = self.slots.borrow_mut();
            let Some(slot) = slots.get_mut(key) else { continue };
            if let Some((_, waker)) = slot.take_if(|(deadline, _)| *deadline <= now) {
                // A waker may set or drop a timer.
                drop(slots);
                waker.wake();
            } else if let Some((deadline, _)) = slot {
                self.note_deadline(*deadline);
            }
        }
    }

    /// Must be called for each deadline that is put in a slot.
    pub(super) fn note_deadline(&self, deadline: Instant) {
        self.earliest.set(Some(self.earliest.get().map_or(deadline, |known| known.min(deadline))));
    }
}
