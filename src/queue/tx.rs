//! The queue of packets to send.

use std::marker::PhantomData;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::comp::CompQueue;
use super::device_queue::Sending;
use super::flags::SocketFlag;
use super::info::SocketInfo;
use super::kernel_send;
use super::kick::Kick;
use crate::diagnostics::tap::TrafficDirection;
use crate::error::{ErrorKind, Fixed, Result};
use crate::ring::Producer;
use crate::simd;
use crate::sys::abi::{Desc, XDP_PKT_CONTD};
use crate::umem::{Batch, Framing, SingleBuffer};

const TOO_MANY_PIECES: Fixed = Fixed {
    kind: ErrorKind::InvalidLength,
    operation: "send a packet",
    reason: "it has more pieces than the device or the rings take",
    remedy: "stay within `SocketInfo::max_tx_pieces` by using larger frames, or drop the packet",
};

impl SocketInfo {
    /// Refuses a packet of more `pieces` than the socket can send.
    #[inline]
    pub(crate) fn check_pieces(&self, pieces: usize) -> Result<()> {
        if pieces > self.sending.max_pieces { Err(TOO_MANY_PIECES.error()) } else { Ok(()) }
    }
}

/// The shortest Ethernet frame, without its checksum.
const MIN_ETHERNET_LEN: usize = 60;

/// Hands packets to the kernel for sending. Their frames come back through the
/// [`CompQueue`](super::CompQueue).
///
/// NICs pad a short packet to Ethernet's minimum. Intel's in zero-copy mode may not, so there this queue
/// adds the zeros.
///
/// ```
/// use xskit::{SocketOptions, Umem, testing::MemoryKernel};
///
/// let umem = Umem::builder().frames(64).build()?;
/// let (mut kernel, (_fill, _comp, _rx, mut tx)) = MemoryKernel::new(&umem, &SocketOptions::new())?;
/// let mut batch = umem.batch(8);
/// batch.push(b"pong")?;
/// assert_eq!(tx.send(&mut batch)?, 1);
/// tx.kick()?;
/// assert_eq!(kernel.transmit(8, |packet| assert_eq!(packet, b"pong")), 1);
/// # Ok::<(), xskit::Error>(())
/// ```
#[derive(Debug)]
pub struct TxQueue<F: Framing = SingleBuffer> {
    /// The ring's one producer, or `None` if the senders of the device queue share a ring. A published
    /// descriptor is one that the kernel accepts, and its frame is the kernel's until it completes.
    ring: Option<Producer<Desc>>,
    pub(crate) info: Arc<SocketInfo>,
    framing: PhantomData<F>,
}

impl<F: Framing> TxQueue<F> {
    pub(super) fn new(ring: Option<Producer<Desc>>, info: Arc<SocketInfo>) -> Self {
        let is_plain = !info.sending.needs_padding
            && info.region.layout.reserved == 0
            && info.region.rx_format().is_none()
            && info.device_queue().location.bond_member.is_none()
            && info.device_queue().kernel_path().is_none()
            && info.is_first();
        info.flags.set(SocketFlag::Prepare, !is_plain);
        Self { ring, info, framing: PhantomData }
    }

    /// Moves packets from the front of `batch` into the ring, and says how many. If the ring fills
    /// up, the rest stay in the batch. They leave after a [`kick`](Self::kick).
    ///
    /// # Errors
    ///
    /// [`ErrorKind::ForeignUmem`]; or, for the first packet in the batch, [`ErrorKind::InvalidLength`]
    /// if it has too many pieces, and [`ErrorKind::InvalidInput`] or [`ErrorKind::Unsupported`] if it
    /// has a TX offload request that cannot be met. The batch is unchanged.
    #[inline]
    pub fn send(&mut self, batch: &mut Batch<F>) -> Result<usize> {
        self.send_up_to(batch, usize::MAX)
    }

    #[inline(always)]
    pub(crate) fn send_up_to(&mut self, batch: &mut Batch<F>, max: usize) -> Result<usize> {
        self.info.region.check_same(batch.region())?;
        match &mut self.ring {
            Some(ring) => Self::put(ring, &self.info, batch, max),
            None => self.put_in_shared_ring(batch, max),
        }
    }

    /// Whether `comp` can be left unreaped while `frames` more are sent: it has room for all their
    /// completions, and the pool is not running low. This reads no shared memory but the pool's count.
    #[inline(always)]
    pub(crate) fn can_defer_reaping(&self, comp: &CompQueue<F>, frames: usize) -> bool {
        let Some(ring) = &self.ring else { return false };
        let in_flight = ring.position().wrapping_sub(comp.ring.position()) as usize;
        in_flight + frames <= comp.ring.size() as usize
            && in_flight <= self.info.region.free_frames()
    }

    /// A ring that another thread has just now counts as full.
    #[cold]
    #[inline(never)]
    fn put_in_shared_ring(&self, batch: &mut Batch<F>, max: usize) -> Result<usize> {
        let Some(shared) = &self.info.device_queue().shared_tx else { return Ok(0) };
        let Ok(mut ring) = shared.try_lock() else { return Ok(0) };
        Self::put(&mut ring, &self.info, batch, max)
    }

    #[inline(always)]
    fn put(
        ring: &mut Producer<Desc>,
        info: &SocketInfo,
        batch: &mut Batch<F>,
        max: usize,
    ) -> Result<usize> {
        let wanted = batch.descs().len().min(max);
        // A copy-mode kick can stop halfway through a packet, and show its first slots as consumed. If
        // the device is then busy, the kernel reads them again, so they are not free yet.
        let free = if F::MULTI {
            ring.free_by_groups(wanted, |desc| desc.options & XDP_PKT_CONTD != 0)
        } else {
            ring.free(wanted)
        };
        let mut fitting = batch.whole_packets_within(free);
        if F::MULTI || info.flags.any_on_sending() {
            if let Some(via) = info.device_queue().kernel_path() {
                Self::check_first_packet(info, batch)?;
                let observe = |batch: &Batch<F>, pieces| {
                    info.observe(batch, pieces, TrafficDirection::Outgoing)
                };
                let (sent, dropped) = kernel_send::send(via, batch, info.max_tx_pieces(), observe)?;
                info.own_counters().tx_dropped.fetch_add(dropped, Ordering::Relaxed);
                return Ok(sent);
            }
            fitting = Self::prepare(info, batch, fitting)?;
        }
        // A batch holds valid descriptors only, so there is nothing to check for each packet.
        let descs = batch.descs();
        ring.produce(fitting, |done, slots| simd::copy_descs(slots, &descs[done..]));
        let packets = batch.packets_in(fitting);
        batch.disown_front(fitting);
        Ok(packets)
    }

    /// Makes the first `pieces` descriptors ready for the ring, and says how many may enter it. A
    /// packet that the kernel would reject ends the run, and is an error once it comes first.
    #[inline(never)]
    fn prepare(info: &SocketInfo, batch: &mut Batch<F>, pieces: usize) -> Result<usize> {
        let Sending { offloads, max_pieces, needs_padding, .. } = info.sending;
        let has_requests = info.region.layout.has_tx_metadata();
        // Checked even when `pieces` is 0, or a packet too large for the ring would wait for ever.
        Self::check_first_packet(info, batch)?;
        // With single buffers and no requests, no packet needs a look of its own.
        let mut ready = if F::MULTI || has_requests { 0 } else { pieces };
        while ready < pieces {
            let packet = batch.pieces_of_packet_at(ready);
            if packet.len() > max_pieces {
                break;
            }
            if has_requests && let Err(error) = batch.write_request(packet.clone(), offloads) {
                if ready == 0 {
                    return Err(error);
                }
                break;
            }
            ready = packet.end;
        }
        if info.region.rx_format().is_some() {
            batch.forget_metadata(ready);
        }
        if needs_padding {
            batch.pad_front_to(ready, MIN_ETHERNET_LEN);
        }
        if !info.is_first() && info.device_queue().shared_tx.is_none() {
            info.device_queue().sent_by_joined.fetch_add(ready as u32, Ordering::Relaxed);
        }
        info.observe(batch, ready, TrafficDirection::Outgoing);
        Ok(ready)
    }

    fn check_first_packet(info: &SocketInfo, batch: &Batch<F>) -> Result<()> {
        if batch.is_empty() {
            Ok(())
        } else {
            info.check_pieces(batch.pieces_of_packet_at(0).len())
        }
    }

    /// Has the kernel send what is in the ring. It never blocks.
    ///
    /// In copy mode the packets are sent inside this call, which repeats the system call for as
    /// long as that makes progress. In zero-copy mode it makes one only if the driver is asleep.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::DeviceGone`], or
    /// [`ErrorKind::Unsupported`] from a zero-copy driver that
    /// needs a program attached.
    #[inline]
    pub fn kick(&mut self) -> Result<Kick> {
        self.info.kick_tx()
    }

    /// Facts and counters of the socket.
    pub fn info(&self) -> &SocketInfo {
        &self.info
    }
}

impl<F: Framing> Drop for TxQueue<F> {
    fn drop(&mut self) {
        // A shared ring is kicked by the other senders anyway.
        if self.ring.is_some() && !self.info.region.is_inherited() {
            self.info.device_queue().close_tx(&self.info.socket);
        }
    }
}

impl<F: Framing> AsFd for TxQueue<F> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.info.as_fd()
    }
}
