//! What a socket's queues must do besides moving descriptors. It is all in one byte, so that a batch
//! costs one load while there is nothing.

use std::sync::atomic::{AtomicU8, Ordering};

#[derive(Clone, Copy, Debug)]
pub(crate) enum SocketFlag {
    /// Received packets cannot go to the user as they are: they have metadata to save, or some must
    /// be dropped.
    Inspect = 1,
    /// Packets cannot go into the TX ring as they are: they need padding or offload requests, for example.
    Prepare = 2,
    /// Someone has taken the counters.
    Count = 4,
    /// Someone listens on the tap.
    Copy = 8,
    /// Another process may soon take over, so a receiver must not sleep long.
    StayAlert = 16,
    /// The take-over has happened, and receiving ends once the RX ring is empty.
    End = 32,
}

#[derive(Debug, Default)]
pub(crate) struct SocketFlags(AtomicU8);

impl SocketFlags {
    const OBSERVING: u8 = SocketFlag::Count as u8 | SocketFlag::Copy as u8;

    pub(crate) fn set(&self, flag: SocketFlag, on: bool) {
        if on {
            self.0.fetch_or(flag as u8, Ordering::Relaxed);
        } else {
            self.0.fetch_and(!(flag as u8), Ordering::Relaxed);
        }
    }

    #[inline(always)]
    fn any_of(&self, bits: u8) -> bool {
        self.0.load(Ordering::Relaxed) & bits != 0
    }

    #[inline]
    pub(crate) fn has(&self, flag: SocketFlag) -> bool {
        self.any_of(flag as u8)
    }

    #[inline(always)]
    pub(super) fn any_on_receiving(&self) -> bool {
        self.any_of(SocketFlag::Inspect as u8 | SocketFlag::End as u8 | Self::OBSERVING)
    }

    #[inline(always)]
    pub(super) fn any_on_sending(&self) -> bool {
        self.any_of(SocketFlag::Prepare as u8 | Self::OBSERVING)
    }
}
