//! Packet memory, and the values that own parts of it.
//!
//! The rule that every `unsafe` block here leans on: a frame has one owner, which is the pool, one
//! [`Batch`] or [`Frame`], or the kernel; and an owned descriptor is not empty and lies within its
//! frame.

// Start with `region.rs`, which is what a `Umem` is a handle on. Then:
//
// - The three owners: `pool.rs` has the free frames, `batch/` the user's, and `account.rs` counts the
//   kernel's. `teardown.rs` finds out when the kernel has let go of a closed device queue's.
// - `layout.rs` maps an address to its frame.
// - `builder.rs` checks the settings, and `memory.rs` maps the pages.
// - `metadata/` keeps what travels in front of a packet: RX hints and TX offload requests.

#![allow(unsafe_code)]

mod account;
mod batch;
mod builder;
mod layout;
mod memory;
pub mod metadata;
mod pool;
mod region;
mod teardown;

use std::fmt::Debug;
use std::marker::PhantomData;
use std::sync::Arc;
// `pool.rs` takes these and `ArrayQueue` from its parent, so that `tests/loom` can supply its own.
use std::sync::atomic::{AtomicU32, AtomicUsize};

use crossbeam_queue::ArrayQueue;

pub(crate) use account::{AccountId, Registration};
pub(crate) use batch::Contents;
pub use batch::{Batch, Drain, Frame, Iter, IterMut, Packet};
pub use builder::UmemBuilder;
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
        let capacity = if F::MULTI { (1 << 16) / self.max_packet_len() + 2 } else { 1 };
        let mut batch = self.batch(capacity);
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
    pub fn fallbacks(&self) -> Vec<Fallback> {
        self.region.memory.fallbacks.clone()
    }

    /// Counts the frames in each place. This takes a lock; the data path pays nothing for it.
    ///
    /// Like every bind, it first takes back the frames of closed device queues that the kernel has
    /// released. It finds that out by binding a socket there for a moment, which needs `CAP_NET_RAW`
    /// and a thread in the interface's network namespace. The first call after a close waits for the
    /// release: usually some tens of milliseconds, and under a second.
    pub fn census(&self) -> Census {
        self.region.census()
    }
}

impl<F: Framing> Clone for Umem<F> {
    fn clone(&self) -> Self {
        Self::from_region(Arc::clone(&self.region))
    }
}

/// Where the frames of a [`Umem`] are.
///
/// The four add up to [`Umem::frames`] when nothing is moving. Under traffic
/// they are read one after another, and may be off by the frames that moved meanwhile.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub struct Census {
    /// Free.
    pub pool: usize,
    /// In a [`Batch`] or [`Frame`], including those passed to
    /// `mem::forget`.
    pub user: usize,
    /// In a ring of a device queue that has an open socket, or with its driver.
    pub kernel: usize,
    /// Left with the kernel by closed sockets. They return to the pool when it is certain that the
    /// kernel has let go of them, and which frames they are.
    pub lost: usize,
}

/// How many frames a packet may span. Every socket of a [`Umem`] shares the answer,
/// so it is part of their types.
///
/// Code that serves both kinds adds packets with [`Batch::push`], and reads
/// them with [`Batch::packets`] and
/// [`packets_mut`](Batch::packets_mut).
///
/// ```
/// use xskit::umem::Framing;
/// use xskit::{Batch, Umem};
///
/// fn total_bytes<F: Framing>(batch: &Batch<F>) -> usize {
///     batch.packets().flatten().map(<[u8]>::len).sum()
/// }
///
/// let mut plain = Umem::builder().frames(64).build()?.batch(8);
/// let mut jumbo = Umem::builder().frames(64).build_multi_buffer()?.batch(8);
/// plain.push(&[0; 60])?;
/// jumbo.push(&[0; 9000])?;
/// assert_eq!((total_bytes(&plain), total_bytes(&jumbo)), (60, 9000));
/// # Ok::<(), xskit::Error>(())
/// ```
pub trait Framing: sealed::Sealed + Debug + Send + Sync + Unpin + 'static {}

/// Each packet lies in one frame. This is the default [`Framing`].
#[derive(Debug)]
pub enum SingleBuffer {}

impl Framing for SingleBuffer {}

/// A packet may span several frames, as jumbo frames must. Needs Linux 6.6.
#[derive(Debug)]
pub enum MultiBuffer {}

impl Framing for MultiBuffer {}

mod sealed {
    pub trait Sealed {
        #[doc(hidden)]
        const MULTI: bool;
    }
    impl Sealed for super::SingleBuffer {
        const MULTI: bool = false;
    }
    impl Sealed for super::MultiBuffer {
        const MULTI: bool = true;
    }
}
