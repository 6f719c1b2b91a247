//! Sorting a batch's packets into several other batches.

use crate::error::{ErrorKind, Fixed, Result};
use crate::umem::{Batch, Framing, IterMut, MultiBuffer, Packet};

const OPERATION: &str = "sort packets";

const NO_ROOM: Fixed = Fixed {
    kind: ErrorKind::BatchFull,
    operation: OPERATION,
    reason: "one of the batches to sort into lacks room for all of the packets",
    remedy: "send or clear those batches first, and make each as large as the batch to sort",
};

const NO_SUCH_BATCH: Fixed = Fixed {
    kind: ErrorKind::InvalidInput,
    operation: OPERATION,
    reason: "the closure gave an index past the last batch",
    remedy: "give `None` for a packet that goes to none of them",
};

/// Closes the gap `kept..seen` that moved packets leave in a batch, also during a panic.
pub(super) struct Gap<'a, F: Framing> {
    pub(super) batch: &'a mut Batch<F>,
    pub(super) kept: usize,
    pub(super) seen: usize,
}

impl<F: Framing> Drop for Gap<'_, F> {
    fn drop(&mut self) {
        self.batch.descs.copy_within(self.seen..self.batch.len, self.kept);
        self.batch.len -= self.seen - self.kept;
    }
}

impl Batch {
    /// Moves each packet to the end of the one of `others` whose index `choose` gives, without copying. A packet
    /// for which it gives `None` stays here. Every batch keeps its order.
    ///
    /// An empty one of `others` may be of any UMEM, and becomes a batch of this one. So a handler needs only one
    /// set of them, whichever sockets it serves.
    ///
    /// If `choose` panics, each packet is in one of the batches.
    ///
    /// ```
    /// # let umem = xskit::Umem::builder().frames(64).build()?;
    /// let mut batch = umem.batch(8);
    /// for packet in [&b"left"[..], b"right", b"neither", b"left again"] {
    ///     batch.push(packet)?;
    /// }
    /// let mut sides = [umem.batch(8), umem.batch(8)];
    /// batch.sort_into(&mut sides, |packet| match packet[0] {
    ///     b'l' => Some(0),
    ///     b'r' => Some(1),
    ///     _ => None,
    /// })?;
    /// assert_eq!([sides[0].len(), sides[1].len(), batch.len()], [2, 1, 1]);
    /// # Ok::<(), xskit::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// Nothing moves after [`ErrorKind::BatchFull`], if any of `others` lacks room for all of the packets, or after
    /// [`ErrorKind::ForeignUmem`], if one has packets of another UMEM. [`ErrorKind::InvalidInput`] if `choose`
    /// gives too high an index; that packet and the later ones stay here.
    #[inline]
    pub fn sort_into(
        &mut self,
        others: &mut [Self],
        mut choose: impl FnMut(&mut Packet<'_>) -> Option<usize>,
    ) -> Result<()> {
        self.sort_packets(others, |mut pieces| choose(&mut pieces.next()?))
    }
}

impl Batch<MultiBuffer> {
    /// Like [`sort_into`](Batch::sort_into) for single buffers, where a packet is an iterator over its pieces.
    ///
    /// # Errors
    ///
    /// As for single buffers.
    pub fn sort_into(
        &mut self,
        others: &mut [Self],
        choose: impl FnMut(IterMut<'_>) -> Option<usize>,
    ) -> Result<()> {
        self.sort_packets(others, choose)
    }
}

impl<F: Framing> Batch<F> {
    #[inline]
    fn sort_packets(
        &mut self,
        others: &mut [Self],
        mut choose: impl FnMut(IterMut<'_>) -> Option<usize>,
    ) -> Result<()> {
        self.region.check_process()?;
        for other in &mut *others {
            if other.is_empty() {
                other.clear_for(&self.region);
            }
            other.region.check_same(&self.region)?;
            // Checked first, since `choose` may change a packet in a way that suits only its batch.
            if other.room() < self.len {
                return Err(NO_ROOM.error());
            }
        }
        let base = self.base();
        base.prefetch_first(self.descs());
        let mut gap = Gap { batch: self, kept: 0, seen: 0 };
        while gap.seen < gap.batch.len {
            base.prefetch_ahead(&gap.batch.descs()[gap.seen..]);
            let packet = gap.batch.pieces_of_packet_at(gap.seen);
            if let Some(index) = choose(gap.batch.view(packet.clone())) {
                let other = others.get_mut(index).ok_or_else(|| NO_SUCH_BATCH.error())?;
                // SAFETY: the frames are of the same UMEM, and the gap now grows over them, so this batch no
                // longer owns them.
                unsafe { other.adopt(&gap.batch.descs[packet.clone()]) };
            } else {
                gap.batch.descs.copy_within(packet.clone(), gap.kept);
                gap.kept += packet.len();
            }
            gap.seen = packet.end;
        }
        Ok(())
    }
}
