//! The queue of received packets.

use std::marker::PhantomData;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use super::flags::SocketFlag;
use super::info::SocketInfo;
use super::kernel_send;
use crate::diagnostics::tap::TrafficDirection;
use crate::error::{ErrorKind, Fixed, Result};
use crate::ring::Consumer;
use crate::sys::abi::{Desc, FRAGMENT_LIST, XDP_PKT_CONTD};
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

const OVERWRITTEN: Fixed = Fixed {
    kind: ErrorKind::Unsupported,
    operation: "receive",
    reason: "this kernel lets the driver overwrite part of a packet that spans frames, so it was dropped",
    remedy: "use copy mode, or a kernel with \"xsk: respect tailroom for ZC setups\"",
};

const REPLACED: Fixed = Fixed {
    kind: ErrorKind::Stopped,
    operation: "receive",
    reason: "another process is taking over the port",
    remedy: "flush and drop all of its sockets, which that process waits for",
};

/// Yields the packets that an XDP program redirected to this socket.
///
/// Its file descriptor is readable while packets wait. Dropping it returns the unread ones to the pool.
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
    /// The ring's one consumer, until dropping the queue hands the ring to the accounts. Taking a
    /// descriptor makes its frame ours.
    ring: Consumer<Desc>,
    pub(crate) info: Arc<SocketInfo>,
    framing: PhantomData<F>,
}

impl<F: Framing> RxQueue<F> {
    pub(super) fn new(ring: Consumer<Desc>, info: Arc<SocketInfo>) -> Self {
        let device_queue = info.device_queue();
        let is_plain = info.region.rx_format().is_none()
            && !device_queue.receiving.overwrites_tail
            && device_queue.location.bond_member.is_none();
        info.flags.set(SocketFlag::Inspect, !is_plain);
        Self { ring, info, framing: PhantomData }
    }

    /// Moves waiting packets into the empty `batch`, and says how many. It never blocks.
    ///
    /// If there are none and a zero-copy driver has asked to be woken, this wakes it.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::BatchNotEmpty`], [`ErrorKind::ForeignUmem`], or [`ErrorKind::BatchFull`] for a
    /// packet with more pieces than the batch has slots. No packet is lost. [`ErrorKind::Unsupported`]
    /// if the driver has [damaged](crate::manual::reference::kernels#driver-quirks) a packet that
    /// spans frames; it is dropped, and the batch has the others.
    #[inline(always)]
    pub fn recv(&mut self, batch: &mut Batch<F>) -> Result<usize> {
        self.info.region.check_same(batch.region())?;
        if !batch.is_empty() {
            return Err(NOT_EMPTY.error());
        }
        let wanted = if F::MULTI { self.whole_packets_for(batch)? } else { batch.room() };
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
        if self.info.flags.any_on_receiving() {
            self.act_on_flags(batch)?;
        }
        Ok(batch.len())
    }

    /// Does what the socket's flags ask for after a receive. It is out of line, since most sockets have none.
    #[inline(never)]
    fn act_on_flags(&self, batch: &mut Batch<F>) -> Result<()> {
        let flags = &self.info.flags;
        if flags.has(SocketFlag::End) && batch.is_empty() && !self.info.is_readable() {
            return Err(REPLACED.error());
        }
        if flags.has(SocketFlag::Count) {
            self.info.own_counters().note_receive(batch.is_empty());
        }
        let inspected = if flags.has(SocketFlag::Inspect) { self.inspect(batch) } else { Ok(()) };
        self.info.observe(batch, batch.frames(), TrafficDirection::Incoming);
        inspected
    }

    /// Keeps the metadata of new packets, and drops those that the user must not get.
    fn inspect(&self, batch: &mut Batch<F>) -> Result<()> {
        let device_queue = self.info.device_queue();
        if self.info.region.rx_format().is_some() {
            batch.save_metadata();
        }
        if device_queue.idle_member().is_some() {
            let dropped = kernel_send::drop_repeats(batch);
            device_queue.add_fill_shortfall(dropped);
        }
        if device_queue.receiving.overwrites_tail {
            self.drop_overwritten(batch)?;
        }
        Ok(())
    }

    /// Drops the packets whose first piece reaches into the end of its frame, where the driver has put its
    /// list of the other pieces. It fails if there were any.
    fn drop_overwritten(&self, batch: &mut Batch<F>) -> Result<()> {
        let layout = self.info.region.layout;
        let is_overwritten = |first: &Desc| {
            let end = first.addr - layout.base_of(first.addr) + u64::from(first.len);
            first.options & XDP_PKT_CONTD != 0 && end + FRAGMENT_LIST > layout.frame_size.into()
        };
        let before = batch.frames();
        let mut at = 0;
        while at < batch.frames() {
            let packet = batch.pieces_of_packet_at(at);
            if is_overwritten(&batch.descs()[at]) {
                batch.drop_pieces(packet);
            } else {
                at = packet.end;
            }
        }
        if batch.frames() == before {
            return Ok(());
        }
        // A `Socket` does not count the frames of a receive that fails.
        self.info.device_queue().add_fill_shortfall(before);
        Err(OVERWRITTEN.error())
    }

    /// The most waiting descriptors that fit `batch` and make whole packets.
    fn whole_packets_for(&mut self, batch: &Batch<F>) -> Result<usize> {
        let room = batch.room();
        let ready = self.ring.ready(room);
        let ends_packet = |&index: &usize| {
            self.ring.peek(index).is_some_and(|desc| desc.options & XDP_PKT_CONTD == 0)
        };
        let last_piece = if batch.is_for_one {
            (0..ready).find(ends_packet)
        } else {
            (0..ready).rfind(ends_packet)
        };
        match last_piece {
            Some(index) => Ok(index + 1),
            None if ready == room => Err(TOO_SMALL.error()),
            None => Ok(0),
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
