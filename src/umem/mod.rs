//! Packet memory, and the values that own parts of it.
//!
//! The rule that every `unsafe` block here leans on: a frame has one owner, which is the pool, one
//! [`Batch`] or [`Frame`], or the kernel; and an owned descriptor is not empty and lies within its
//! frame.

#![allow(unsafe_code)]

mod account;
mod batch;
mod builder;
mod census;
mod framing;
mod layout;
mod memory;
pub mod metadata;
mod pool;
mod region;
mod sync;
mod teardown;

use std::marker::PhantomData;
use std::sync::Arc;

pub(crate) use account::{AccountId, Registration};
pub(crate) use batch::Contents;
pub use batch::{Batch, Drain, Frame, Iter, IterMut, Packet};
pub use builder::UmemBuilder;
pub use census::Census;
pub use framing::{Framing, MultiBuffer, SingleBuffer};
pub(crate) use layout::Layout;
pub use memory::Pages;
pub(crate) use metadata::hints::{HAS_PROTOCOL, HINTS_MARKER};
pub use metadata::hints::{Hint, Hints, VlanTag};
pub use metadata::requests::{TxOffloads, TxTimestamp};
pub(crate) use region::Region;
pub(crate) use teardown::{RELEASE_WAIT, RingPeer};

use crate::want::Fallback;

/// Packet memory shared with the kernel, cut into frames of equal size.
///
/// Clones refer to the same memory. It lives until the last clone, queue, [`Batch`] and [`Frame`]
/// is gone, in any order.
///
/// ```
/// let umem = xskit::Umem::builder().frames(64).build()?;
/// let mut batch = umem.batch(8);
/// batch.push(b"any bytes")?;
/// assert_eq!(umem.census().user, 1);
/// drop(batch);
/// assert_eq!(umem.census().pool, 64);
/// # Ok::<(), xskit::Error>(())
/// ```
#[derive(Debug)]
pub struct Umem<F: Framing = SingleBuffer> {
    pub(crate) region: Arc<Region>,
    framing: PhantomData<F>,
}

impl<F: Framing> Umem<F> {
    pub(crate) fn from_region(region: Arc<Region>) -> Self {
        assert_eq!(region.layout.multi_buffer, F::MULTI);
        Self { region, framing: PhantomData }
    }

    /// An empty batch with room for `capacity` packets: at least one, and no more than there are
    /// frames. This allocates, so make batches once and reuse them.
    pub fn batch(&self, capacity: usize) -> Batch<F> {
        Batch::new(Arc::clone(&self.region), capacity.clamp(1, self.frames()))
    }

    /// A batch for the calls that move one packet, with room for 64 KiB in frames of any size.
    pub(crate) fn batch_for_one(&self) -> Batch<F> {
        let mut batch =
            self.batch(if F::MULTI { (1 << 16) / self.max_packet_len() + 2 } else { 1 });
        batch.is_for_one = true;
        batch
    }

    /// The number of frames.
    pub fn frames(&self) -> usize {
        self.region.frames
    }

    /// The size of each frame in bytes.
    pub fn frame_size(&self) -> usize {
        self.region.layout.frame_size as usize
    }

    /// The longest packet that a frame receives or starts out with: its size, less the headroom
    /// and the 256 bytes that XDP reserves.
    pub fn max_packet_len(&self) -> usize {
        self.region.layout.max_packet_len()
    }

    /// The kind of pages that it got.
    pub fn pages(&self) -> Pages {
        self.region.memory.pages
    }

    /// The NUMA node of its first page, if the kernel tells.
    pub fn numa_node(&self) -> Option<u32> {
        self.region.memory.mapping.node().ok()
    }

    /// The preferred kinds of pages that it does without, and why.
    pub fn fallbacks(&self) -> &[Fallback] {
        &self.region.memory.fallbacks
    }

    /// Counts the frames in each place. This takes a lock; the data path pays nothing for it.
    ///
    /// Like every bind, it first takes back the frames of closed device queues that the kernel has
    /// released. It finds that out by binding a socket there for a moment, which needs `CAP_NET_RAW`
    /// and a thread in the interface's network namespace. Just after a close it waits for the release:
    /// usually some tens of milliseconds, and under a second.
    pub fn census(&self) -> Census {
        self.region.census()
    }
}

impl<F: Framing> Clone for Umem<F> {
    fn clone(&self) -> Self {
        Self::from_region(Arc::clone(&self.region))
    }
}
