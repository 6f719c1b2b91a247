//! The queue of frames that the kernel has finished sending from.

use std::marker::PhantomData;
use std::sync::Arc;

use crossbeam_queue::ArrayQueue;

use super::fill::FillQueue;
use super::info::SocketInfo;
use super::miscount::UNWRITTEN;
use crate::error::Result;
use crate::ring::Consumer;
use crate::umem::{Batch, Contents, Framing, Region, SingleBuffer, TxTimestamp};

/// Returns the frames of sent packets. Sending stops when it is full.
///
/// Completions come in any order, and a packet that the device dropped completes too.
///
/// ```
/// use xskit::{SocketOptions, Umem, testing::MemoryKernel};
///
/// let umem = Umem::builder().frames(64).build()?;
/// let (mut kernel, (_fill, mut comp, _rx, mut tx)) = MemoryKernel::new(&umem, &SocketOptions::new())?;
/// let mut batch = umem.batch(8);
/// batch.push(b"sent")?;
/// tx.send(&mut batch)?;
/// kernel.complete_all();
/// assert_eq!(comp.reap()?, 1);
/// # Ok::<(), xskit::Error>(())
/// ```
#[derive(Debug)]
pub struct CompQueue<F: Framing = SingleBuffer> {
    /// The device queue's one consumer. Taking a slot makes its frame ours, unless a driver has
    /// [miscounted](super::miscount), so only [`take`] consumes from it.
    pub(super) ring: Consumer<u64>,
    /// The first socket of the device queue.
    pub(crate) info: Arc<SocketInfo>,
    framing: PhantomData<F>,
}

/// Moves the TX timestamps in the completed frames at `addrs` to `kept`.
///
/// # Safety
///
/// As for [`Region::timestamp_of`], for each of `addrs`.
#[inline(never)]
unsafe fn keep_timestamps(region: &Region, addrs: &[u64], kept: &ArrayQueue<TxTimestamp>) {
    for &addr in addrs {
        // SAFETY: passed on to the caller.
        if let Some(timestamp) = unsafe { region.timestamp_of(addr) } {
            kept.force_push(timestamp);
        }
    }
}

/// Consumes up to `max` completions. `own` gets those that are real, once their timestamps are read.
#[inline(always)]
fn take(
    ring: &mut Consumer<u64>,
    info: &SocketInfo,
    max: usize,
    mut own: impl FnMut(&[u64]),
) -> usize {
    let device_queue = info.device_queue();
    let is_from_driver = info.is_zero_copy();
    // SAFETY: `ring` is the one consumer, the kernel only writes to a completion ring, and the frames
    // whose timestamps are read have just come from it.
    unsafe {
        let max = if is_from_driver { device_queue.verified_completions(max) } else { max };
        ring.consume_mut(
            max,
            #[inline(always)]
            |addrs| {
                if let Some(timestamps) = &device_queue.timestamps {
                    keep_timestamps(&info.region, addrs, timestamps);
                }
                own(addrs);
                if is_from_driver {
                    addrs.fill(UNWRITTEN);
                }
            },
        )
    }
}

impl<F: Framing> CompQueue<F> {
    pub(super) fn new(ring: Consumer<u64>, info: Arc<SocketInfo>) -> Self {
        Self { ring, info, framing: PhantomData }
    }

    /// Returns every completed frame to the pool, and says how many.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Forked`](crate::ErrorKind::Forked) in a child process.
    #[inline]
    pub fn reap(&mut self) -> Result<usize> {
        let region = &*self.info.region;
        region.check_process()?;
        // SAFETY: what is taken from the completion ring is ours.
        let free = |addrs: &[u64]| unsafe { region.return_to_pool(addrs.iter().copied()) };
        Ok(take(&mut self.ring, &self.info, usize::MAX, free))
    }

    /// Passes every completed frame straight to `fill`, and says how many there were. Those that
    /// do not fit go to the pool.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::ForeignUmem`](crate::ErrorKind::ForeignUmem). Nothing is reaped.
    #[inline]
    pub fn reap_into(&mut self, fill: &mut FillQueue<F>) -> Result<usize> {
        let mut reaped = self.reap_into_up_to(fill, usize::MAX)?;
        // Frames go to the pool only if the fill ring is full. Those that completed just now are left
        // for the next call, or a forwarder's fill ring would slowly drain into the pool.
        if fill.ring.free(1) == 0 {
            reaped += self.reap()?;
        }
        Ok(reaped)
    }

    /// Passes up to `max` completed frames to `fill`, and says how many.
    #[inline(always)]
    pub(crate) fn reap_into_up_to(&mut self, fill: &mut FillQueue<F>, max: usize) -> Result<usize> {
        let region = &*self.info.region;
        region.check_same(&fill.info.region)?;
        // No more than the fill ring has room for, so that `produce` takes every one.
        let count = fill.ring.free(self.ring.ready(max));
        let moved = take(
            &mut self.ring,
            &self.info,
            count,
            #[inline(always)]
            |addrs| {
                fill.ring.produce(
                    addrs.len(),
                    #[inline(always)]
                    |done, slots| {
                        region.layout.bases_of_addrs(slots, &addrs[done..]);
                        // SAFETY: the frames have just completed, and the kernel does not see them yet.
                        unsafe { region.clear_rx_metadata_markers(slots) };
                    },
                );
            },
        );
        Ok(moved)
    }

    /// Facts and counters of the socket.
    pub fn info(&self) -> &SocketInfo {
        &self.info
    }

    /// Like [`Batch::alloc`], but takes completed frames, which are likely still in the CPU's
    /// cache, before those of the pool.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::ForeignUmem`](crate::ErrorKind::ForeignUmem), or as for [`Batch::alloc`].
    #[inline]
    pub fn alloc(&mut self, batch: &mut Batch<F>, count: usize, len: usize) -> Result<usize> {
        self.alloc_with(batch, count, len, Contents::Zeroed)
    }

    /// Like [`alloc`](Self::alloc), but the packets keep **whatever their frames held before**.
    ///
    /// # Errors
    ///
    /// As for [`alloc`](Self::alloc).
    #[inline]
    pub fn alloc_unzeroed(
        &mut self,
        batch: &mut Batch<F>,
        count: usize,
        len: usize,
    ) -> Result<usize> {
        self.alloc_with(batch, count, len, Contents::Unzeroed)
    }

    #[inline(always)]
    pub(crate) fn alloc_with(
        &mut self,
        batch: &mut Batch<F>,
        count: usize,
        len: usize,
        contents: Contents,
    ) -> Result<usize> {
        self.info.region.check_same(batch.region())?;
        if batch.frames_for(len) > 1 {
            self.reap()?;
            return batch.alloc_with(count, len, contents);
        }
        let checked_len = batch.check_new_len(len)?;
        let wanted = count.min(batch.room());
        let reused = take(
            &mut self.ring,
            &self.info,
            wanted,
            #[inline(always)]
            |addrs| {
                // SAFETY: what is taken from the completion ring is ours, and of the UMEM just compared.
                unsafe { batch.adopt_frames(addrs, checked_len, contents) }
            },
        );
        if reused == wanted {
            return Ok(reused);
        }
        let from_pool = batch.alloc_with(wanted - reused, len, contents)?;
        Ok(reused + from_pool)
    }
}
