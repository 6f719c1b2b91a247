//! What a socket's queues must do besides moving descriptors. It is all in one byte, so that a batch
//! costs one load while there is nothing.

use std::sync::atomic::{AtomicU8, Ordering};

#[derive(Clone, Copy, Debug)]
pub(crate) enum Duty {
    /// Received packets cannot go to the user as they are.
    Inspect = 1,
    /// Packets cannot go into the TX ring as they are.
    Prepare = 2,
    /// Someone has taken the counters.
    Count = 4,
    /// Someone listens on the tap.
    Copy = 8,
    /// Another process may soon take over, so a receiver must not sleep long.
    StayAlert = 16,
    /// It has, and receiving ends once the RX ring is empty.
    End = 32,
}

#[derive(Debug, Default)]
pub(crate) struct Duties(AtomicU8);

impl Duties {
    const OBSERVING: u8 = Duty::Count as u8 | Duty::Copy as u8;

    pub(crate) fn set(&self, duty: Duty, on: bool) {
        if on {
            self.0.fetch_or(duty as u8, Ordering::Relaxed);
        } else {
            self.0.fetch_and(!(duty as u8), Ordering::Relaxed);
        }
    }

    #[inline(always)]
    fn any_of(&self, bits: u8) -> bool {
        self.0.load(Ordering::Relaxed) & bits != 0
    }

    #[inline]
    pub(crate) fn has(&self, duty: Duty) -> bool {
        self.any_of(duty as u8)
    }

    #[inline(always)]
    pub(super) fn any_on_receiving(&self) -> bool {
        self.any_of(Duty::Inspect as u8 | Duty::End as u8 | Self::OBSERVING)
    }

    #[inline(always)]
    pub(super) fn any_on_sending(&self) -> bool {
        self.any_of(Duty::Prepare as u8 | Self::OBSERVING)
    }
}
