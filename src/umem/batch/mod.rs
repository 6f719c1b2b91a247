//! The values that own frames, and the views of their packets.
//!
//! Start with [`Batch`] in this file: an array of descriptors that owns their frames, and the ways in
//! which frames enter and leave it.
//!
//! - `alloc.rs` makes new packets in a batch.
//! - `single.rs` reads and sorts packets that lie in one frame each.
//! - `pieces.rs` does the same for packets that may span frames.
//! - `sort.rs` sorts the packets of either kind into several batches.
//! - `frame.rs` has [`Frame`], which owns one packet apart from any batch.
//! - `packet.rs` has the borrowed views: [`Packet`], and the iterators.
//! - `prefetch.rs` has those iterators fetch packets ahead.

mod alloc;
mod frame;
mod packet;
mod pieces;
mod prefetch;
mod single;
mod sort;

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

pub use frame::{Drain, Frame};
pub(super) use packet::UmemStart;
pub use packet::{Iter, IterMut, Packet};

use crate::error::{ErrorKind, Fixed, Result};
use crate::simd;
use crate::sys::abi::Desc;
use crate::umem::pool::Chain;
use crate::umem::{Framing, Layout, Region, SingleBuffer};

const FULL: Fixed = Fixed {
    kind: ErrorKind::BatchFull,
    operation: "add a packet",
    reason: "the batch is full",
    remedy: "send or clear it first, or make it with a larger capacity",
};

/// What the bytes of a newly allocated packet are.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Contents {
    Zeroed,
    Unzeroed,
}

/// An ordered set of packets, and the owner of their frames.
///
/// Make one with [`Umem::batch`](crate::Umem::batch) and reuse it. Receiving fills it, sending
/// empties it, and dropping it returns its frames to the pool. No method allocates or locks.
///
/// ```
/// let umem = xskit::Umem::builder().frames(64).build()?;
/// let mut all = umem.batch(8);
/// let mut short = umem.batch(8);
/// all.push(&[1; 60])?;
/// all.push(&[2; 1500])?;
/// for mut packet in &mut all {
///     packet.grow_front(4)?.copy_from_slice(b"tag!");
/// }
/// all.move_if(&mut short, |packet| packet.len() < 100)?;
/// assert_eq!((all.len(), short.len()), (1, 1));
/// # Ok::<(), xskit::Error>(())
/// ```
pub struct Batch<F: Framing = SingleBuffer> {
    /// The UMEM that every descriptor and the reserve are of.
    pub(super) region: Arc<Region>,
    /// The batch owns the frames of the first `len`. Each of those is not empty, lies within its
    /// frame, and has a plain address, with no offset in its upper bits. The rest are stale.
    pub(super) descs: Box<[Desc]>,
    /// Counts descriptors, of which a multi-buffer packet has several. It never ends mid-packet, and is
    /// at most the capacity.
    pub(super) len: usize,
    /// Free frames that the batch owns, so that `push` does not go to the shared pool for each packet.
    reserve: Chain,
    /// Whether a receive stops after one packet, however much room is left.
    pub(crate) is_for_one: bool,
    framing: PhantomData<F>,
}

impl<F: Framing> Batch<F> {
    pub(super) fn new(region: Arc<Region>, capacity: usize) -> Self {
        let descs = vec![Desc::default(); capacity].into();
        Self {
            region,
            descs,
            len: 0,
            reserve: Chain::default(),
            is_for_one: false,
            framing: PhantomData,
        }
    }

    /// Empties the batch, and makes it one of `region`. This does not allocate.
    #[inline]
    pub(crate) fn clear_for(&mut self, region: &Arc<Region>) {
        self.clear();
        if !Arc::ptr_eq(&self.region, region) {
            self.release_reserve();
            self.region = Arc::clone(region);
            // A forked child has kept its reserve, which is of the old region.
            self.reserve = Chain::default();
        }
    }

    /// The number of packets.
    #[inline]
    pub fn len(&self) -> usize {
        self.packets_in(self.len)
    }

    /// Whether there is no packet.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The most packets that the batch can hold. With [`MultiBuffer`](crate::umem::MultiBuffer) it counts
    /// their pieces instead.
    #[inline]
    pub fn capacity(&self) -> usize {
        self.descs.len()
    }

    /// Whether there is no room for another packet.
    #[inline]
    pub fn is_full(&self) -> bool {
        self.room() == 0
    }

    /// Drops every packet, returning the frames to the pool.
    #[inline]
    pub fn clear(&mut self) {
        self.truncate_pieces(0);
    }

    /// Drops all but the first `len` packets.
    #[inline]
    pub fn truncate(&mut self, len: usize) {
        self.truncate_pieces(self.pieces_of(len));
    }

    #[inline]
    fn truncate_pieces(&mut self, len: usize) {
        if len < self.len {
            let dropped = &self.descs[len..self.len];
            self.len = len;
            // SAFETY: the batch owned these, and no longer counts them.
            unsafe { self.region.return_to_pool(dropped.iter().map(|desc| desc.addr)) }
        }
        self.release_reserve();
    }

    /// Moves packets from the front of `other` to the end of this batch, as many as fit, and says
    /// how many.
    ///
    /// ```
    /// # let umem = xskit::Umem::builder().frames(64).build()?;
    /// let mut backlog = umem.batch(2);
    /// let mut new = umem.batch(8);
    /// new.alloc(3, 60)?;
    /// assert_eq!(backlog.append(&mut new)?, 2);
    /// assert_eq!(new.len(), 1);
    /// # Ok::<(), xskit::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`ErrorKind::ForeignUmem`] if the batches are of different UMEMs. Nothing moves.
    pub fn append(&mut self, other: &mut Self) -> Result<usize> {
        self.append_up_to(other, usize::MAX)
    }

    /// Like [`append`](Self::append), for no more than `frames`.
    #[inline]
    pub(crate) fn append_up_to(&mut self, other: &mut Self, frames: usize) -> Result<usize> {
        self.region.check_same(&other.region)?;
        let count = other.whole_packets_within(self.room().min(frames));
        let packets = other.packets_in(count);
        // SAFETY: the frames are of this UMEM, and `other` gives them up at once.
        unsafe { self.adopt(&other.descs[..count]) };
        other.disown_front(count);
        Ok(packets)
    }

    #[inline]
    pub(crate) fn region(&self) -> &Arc<Region> {
        &self.region
    }

    /// How many more descriptors fit.
    #[inline]
    pub(crate) fn room(&self) -> usize {
        self.descs.len() - self.len
    }

    /// How many frames it holds, which for single buffers is how many packets.
    #[inline]
    pub(crate) fn frames(&self) -> usize {
        self.len
    }

    #[inline]
    pub(crate) fn descs(&self) -> &[Desc] {
        &self.descs[..self.len]
    }

    /// Appends `descs`, for which there must be room.
    ///
    /// # Safety
    ///
    /// The caller owns these descriptors, which are of this UMEM, and gives them up.
    #[inline]
    pub(crate) unsafe fn adopt(&mut self, descs: &[Desc]) {
        self.descs[self.len..][..descs.len()].copy_from_slice(descs);
        self.len += descs.len();
    }

    /// Appends descriptors from an RX ring, for which there must be room.
    ///
    /// # Safety
    ///
    /// The caller owns these descriptors, which are of this UMEM, and gives them up.
    #[inline(always)]
    pub(crate) unsafe fn adopt_received(&mut self, descs: &[Desc]) {
        let first = self.len;
        simd::copy_descs(&mut self.descs[first..][..descs.len()], descs);
        self.len += descs.len();
        if !self.region.layout.is_aligned() {
            self.flatten_from(first);
        }
    }

    /// In unaligned mode the kernel splits an RX address into a base and an offset. This adds them
    /// up, out of line so that the aligned mode's code stays small.
    #[inline(never)]
    fn flatten_from(&mut self, first: usize) {
        for desc in &mut self.descs[first..self.len] {
            desc.addr = Layout::flatten(desc.addr);
        }
    }

    /// Zero-fills each packet in the first `count` pieces up to `len`, or as far as its last frame allows.
    pub(crate) fn pad_front_to(&mut self, count: usize, len: usize) {
        let mut packet = 0..0;
        while packet.end < count {
            packet = self.pieces_of_packet_at(packet.end);
            let has: usize = self.descs[packet.clone()].iter().map(|desc| desc.len as usize).sum();
            if has < len
                && let Some(mut last) = self.view(packet.clone()).last()
            {
                let padding = last.tailroom().min(len - has);
                // Cannot fail: the length is neither zero nor beyond the frame.
                let _ = last.resize(last.len() + padding);
            }
        }
    }

    /// Stops owning the first `count` descriptors, which have passed to another owner.
    #[inline]
    pub(crate) fn disown_front(&mut self, count: usize) {
        if count < self.len {
            self.descs.copy_within(count..self.len, 0);
        }
        self.len -= count;
        self.release_reserve();
    }

    /// Returns the frames kept for `push` to the pool. A forked child leaves the pool alone.
    #[inline]
    fn release_reserve(&mut self) {
        if self.reserve.len() > 0 && !self.region.is_inherited() {
            self.region.pool.put_chain(&mut self.reserve);
        }
    }

    /// Appends a descriptor of `len` bytes in a free frame, or says false if there is none. The
    /// caller has checked that `len` fits a frame and that the batch has room.
    #[inline]
    fn take_frame(&mut self, len: u32) -> bool {
        let region = &*self.region;
        region.pool.replenish(&mut self.reserve);
        let Some(index) = region.pool.unlink(&mut self.reserve) else { return false };
        self.descs[self.len] = region.packet_at(region.layout.base_of_index(index), len);
        self.len += 1;
        true
    }

    #[inline]
    fn base(&self) -> UmemStart {
        UmemStart(self.region.base())
    }
}

impl<F: Framing> Drop for Batch<F> {
    fn drop(&mut self) {
        self.clear();
    }
}

impl<F: Framing> fmt::Debug for Batch<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Batch")
            .field("len", &self.len)
            .field("capacity", &self.capacity())
            .finish_non_exhaustive()
    }
}
