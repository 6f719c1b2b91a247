//! Keeping a zero-copy driver that miscounts its completions from giving a frame two owners.
//!
//! The kernel writes a frame's address into the completion ring when the driver takes its descriptor.
//! The driver later publishes only a count. If that is too high, it uncovers slots that still hold an
//! address of the last lap, or none. So each slot is marked as it is read, and a marked slot is no
//! completion. The excess stays in the ring's producer index for good, and is taken off from then on.

use std::sync::atomic::{AtomicU32, Ordering};

use crate::ring::RingMemory;
use crate::umem::Layout;

/// In a slot that the kernel has not written since it was last read.
pub(crate) const UNWRITTEN: u64 = u64::MAX;

/// How far a completion ring's producer index is known to be ahead of the truth, modulo 2^32. Only the
/// ring's consumer adds to it, and it never shrinks.
#[derive(Debug, Default)]
pub(super) struct Miscount(AtomicU32);

impl Miscount {
    pub(super) fn caught(&self) -> u32 {
        self.0.load(Ordering::Acquire)
    }

    /// How many completions wait, as far as is known without reading them.
    pub(super) fn claimed(&self, ring: &RingMemory<u64>) -> u32 {
        // The producer index last, so that the difference cannot be negative.
        let consumed = ring.consumed();
        let caught = self.caught();
        ring.produced().wrapping_sub(caught).wrapping_sub(consumed)
    }

    /// How many completions, up to `max`, are real.
    ///
    /// # Safety
    ///
    /// The caller is the ring's consumer.
    #[inline(never)]
    pub(super) unsafe fn verified(
        &self,
        ring: &RingMemory<u64>,
        layout: &Layout,
        max: usize,
    ) -> usize {
        let claimed = self.claimed(ring);
        let wanted = (claimed.min(ring.size()) as usize).min(max) as u32;
        // SAFETY: by the contract, and the slots were published.
        let written = unsafe { ring.count_below(ring.consumed(), wanted, layout.address_limit()) };
        if written < wanted {
            // Nothing from here on was even taken when the index was read, let alone sent.
            self.0.fetch_add(claimed - written, Ordering::Release);
        }
        written as usize
    }
}
