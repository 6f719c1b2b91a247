//! The queue of free frames that the kernel receives into.

use std::marker::PhantomData;
use std::sync::Arc;

use super::info::SocketInfo;
use crate::error::Result;
use crate::ring::Producer;
use crate::umem::{Batch, Framing, Region, SingleBuffer};

/// Gives the kernel free frames to receive into.
///
/// It is filled before the bind. Every received packet uses up one frame, and when none is left
/// the kernel drops packets.
///
/// ```
/// use xskit::{SocketOptions, Umem, testing::MemoryKernel};
///
/// let umem = Umem::builder().frames(64).build()?;
/// let (mut kernel, (mut fill, _comp, mut rx, _tx)) = MemoryKernel::new(&umem, &SocketOptions::new())?;
/// let mut batch = umem.batch(8);
/// kernel.deliver(b"first");
/// rx.recv(&mut batch)?;
/// assert_eq!(fill.recycle(&mut batch)?, 1); // The frame goes straight back.
///
/// kernel.deliver(b"second");
/// rx.recv(&mut batch)?;
/// let kept = batch.pop();
/// assert_eq!(fill.refill(1)?, 1); // A frame from the pool takes its place.
/// # Ok::<(), xskit::Error>(())
/// ```
#[derive(Debug)]
pub struct FillQueue<F: Framing = SingleBuffer> {
    /// The device queue's one producer. A published slot has the base of a frame of this UMEM, which is the
    /// kernel's from then on.
    pub(super) ring: Producer<u64>,
    /// The first socket of the device queue.
    pub(crate) info: Arc<SocketInfo>,
    framing: PhantomData<F>,
}

/// Moves up to `max` frames from the pool to `ring`, and says how many.
#[inline(never)]
pub(crate) fn fill_from_pool(ring: &mut Producer<u64>, region: &Region, max: usize) -> usize {
    region.acquire(ring.free(max), |count, bases| {
        ring.produce(count, |_, slots| {
            for (slot, base) in slots.iter_mut().zip(&mut *bases) {
                *slot = base;
            }
            // SAFETY: the frames have just left the pool, and the kernel does not see them yet.
            unsafe { region.clear_rx_metadata_markers(slots) };
        });
    })
}

impl<F: Framing> FillQueue<F> {
    pub(super) fn new(ring: Producer<u64>, info: Arc<SocketInfo>) -> Self {
        Self { ring, info, framing: PhantomData }
    }

    /// Discards the packets of `batch`, gives their frames to the kernel, and counts those. If
    /// the ring fills up, the rest stay in the batch.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::ForeignUmem`](crate::ErrorKind::ForeignUmem). The batch is unchanged.
    #[inline]
    pub fn recycle(&mut self, batch: &mut Batch<F>) -> Result<usize> {
        self.recycle_up_to(batch, usize::MAX)
    }

    #[inline(always)]
    pub(crate) fn recycle_up_to(&mut self, batch: &mut Batch<F>, max: usize) -> Result<usize> {
        let region = &*self.info.region;
        region.check_same(batch.region())?;
        let descs = batch.descs();
        let free = self.ring.free(descs.len().min(max));
        let fitting = batch.whole_packets_within(free);
        let count = self.ring.produce(
            fitting,
            #[inline(always)]
            |done, slots| {
                region.layout.bases_of_descs(slots, &descs[done..]);
                // SAFETY: the batch still owns the frames, and the kernel does not see them yet.
                unsafe { region.clear_rx_metadata_markers(slots) };
            },
        );
        batch.disown_front(count);
        Ok(count)
    }

    /// Gives the kernel up to `max` frames from the pool, and says how many.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Forked`](crate::ErrorKind::Forked) in a child process.
    #[inline]
    pub fn refill(&mut self, max: usize) -> Result<usize> {
        self.info.region.check_process()?;
        Ok(fill_from_pool(&mut self.ring, &self.info.region, max))
    }

    /// Facts and counters of the socket.
    pub fn info(&self) -> &SocketInfo {
        &self.info
    }
}
