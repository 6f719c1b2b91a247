//! The queue of received packets.

use std::marker::PhantomData;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use super::info::SocketInfo;
use crate::error::{ErrorKind, Fixed, Result};
use crate::ring::Consumer;
use crate::sys::abi::{Desc, XDP_PKT_CONTD};
use crate::umem::{Batch, Framing, SingleBuffer};

const NOT_EMPTY: Fixed = Fixed {
    kind: ErrorKind::BatchNotEmpty,
    operation: "receive",
    reason: "the batch still holds packets, which would be handled twice",
    remedy: "send, recycle or clear them first",
};

const TOO_SMALL: Fixed = Fixed {
    kind: ErrorKind::BatchFull,
    operation: "receive",
    reason: "the next packet has more pieces than the batch has slots",
    remedy: "receive into a batch with a larger capacity",
};

/// Yields the packets that an XDP program redirected to this socket.
///
/// Its descriptor is readable while packets wait. Dropping it returns the unread ones to the pool.
///
/// ```
/// use xskit::{SocketOptions, Umem, testing::MemoryKernel};
///
/// let umem = Umem::builder().frames(64).build()?;
/// let (mut kernel, (_fill, _comp, mut rx, _tx)) = MemoryKernel::new(&umem, &SocketOptions::new())?;
/// let mut batch = umem.batch(8);
/// kernel.deliver(b"ping");
/// assert_eq!(rx.recv(&mut batch)?, 1);
/// assert_eq!(batch.get(0).unwrap(), b"ping");
/// # Ok::<(), xskit::Error>(())
/// ```
#[derive(Debug)]
pub struct RxQueue<F: Framing = SingleBuffer> {
    ring: Consumer<Desc>,
    pub(crate) info: Arc<SocketInfo>,
    framing: PhantomData<F>,
}

impl<F: Framing> RxQueue<F> {
    pub(super) fn new(ring: Consumer<Desc>, info: Arc<SocketInfo>) -> Self {
        Self { ring, info, framing: PhantomData }
    }

    /// Moves waiting packets into the empty `batch`, and says how many. It never blocks.
    ///
    /// If there are none and a zero-copy driver has asked to be woken, this wakes it.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::BatchNotEmpty`], [`ErrorKind::ForeignUmem`], or [`ErrorKind::BatchFull`] for a
    /// packet with more pieces than the batch has slots. No packet is lost.
    #[inline(always)]
    pub fn recv(&mut self, batch: &mut Batch<F>) -> Result<usize> {
        self.info.region.check_same(batch.region())?;
        if !batch.is_empty() {
            return Err(NOT_EMPTY.error());
        }
        let wanted = if F::MULTI { self.whole_packets_within(batch.room())? } else { batch.room() };
        let count = self.ring.consume(
            wanted,
            #[inline(always)]
            |_, descs| {
                // SAFETY: what is taken from the RX ring is ours, and of the UMEM just compared.
                unsafe { batch.adopt_received(descs) }
            },
        );
        if count == 0 {
            self.info.kick_fill()?;
        }
        if batch.region().rx_format().is_some() {
            batch.save_metadata();
        }
        Ok(batch.len())
    }

    /// The most waiting descriptors, up to `room`, that make whole packets.
    fn whole_packets_within(&mut self, room: usize) -> Result<usize> {
        let ready = self.ring.ready(room);
        let ends_packet = |&index: &usize| {
            self.ring.ready_slot_is(index, |desc| desc.options & XDP_PKT_CONTD == 0)
        };
        match (0..ready).rfind(ends_packet) {
            None if ready == room => Err(TOO_SMALL.error()),
            last => Ok(last.map_or(0, |last| last + 1)),
        }
    }

    /// How many descriptors waited at the last look, which was no later than the last receive.
    #[inline]
    pub(crate) fn seen_waiting(&self) -> usize {
        self.ring.seen_ready()
    }

    /// Facts and counters of the socket.
    pub fn info(&self) -> &SocketInfo {
        &self.info
    }
}

impl<F: Framing> Drop for RxQueue<F> {
    fn drop(&mut self) {
        if !self.info.region.is_inherited() {
            // SAFETY: this was the ring's one consumer, and it is ending.
            unsafe { self.info.close_rx() };
        }
    }
}

impl<F: Framing> AsRef<SocketInfo> for RxQueue<F> {
    fn as_ref(&self) -> &SocketInfo {
        &self.info
    }
}

impl<F: Framing> AsFd for RxQueue<F> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.info.as_fd()
    }
}
