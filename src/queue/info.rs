//! What the queues of one socket share, and what can be asked about it.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use crate::device::Device;
use crate::error::{Error, Result};
use crate::ring::{Consumer, RingMemory};
use crate::sys::abi::{self, Desc};
use crate::sys::xsk;
use crate::umem::{Borrower, Layout, Region};
use crate::want::Fallback;

/// Who is at the other end of the rings.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Backend {
    /// The kernel, which sends at most `tx_budget` packets in each kick.
    Copy { tx_budget: u32 },
    /// The driver.
    ZeroCopy { need_wakeup: bool },
    #[cfg(feature = "testing")]
    Memory,
}

#[derive(Debug)]
pub(super) struct Rings {
    pub(super) fill: RingMemory<u64>,
    pub(super) comp: RingMemory<u64>,
    pub(super) rx: Option<RingMemory<Desc>>,
    pub(super) tx: Option<RingMemory<Desc>>,
}

/// Facts and counters of one bound socket, reached through the `info` method of any of its queues.
///
/// The socket closes when the last of its queues is dropped.
#[derive(Debug)]
pub struct SocketInfo {
    pub(super) rings: Rings,
    pub(super) fd: OwnedFd,
    pub(crate) region: Arc<Region>,
    pub(super) backend: Backend,
    /// Whether the driver would lose a packet below Ethernet's minimum length.
    pub(super) needs_padding: bool,
    pub(super) interface: String,
    pub(crate) ifindex: u32,
    pub(super) namespace: Option<u64>,
    pub(super) queue: u32,
    pub(crate) fill_frames: usize,
    pub(super) fallbacks: Vec<Fallback>,
    pub(super) tx_dropped: AtomicU64,
    /// Whether system calls on the socket run the driver's NAPI loop instead of waking it.
    pub(super) prefers_busy_poll: AtomicBool,
}

/// A socket's counters since it was bound.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
#[non_exhaustive]
pub struct Statistics {
    /// Packets dropped because the fill ring was empty or they did not fit a frame. In zero-copy
    /// mode the NIC drops and counts these itself.
    pub rx_dropped: u64,
    /// Packets dropped because the RX ring was full.
    pub rx_ring_full: u64,
    /// Times that the kernel found the fill ring empty.
    pub rx_fill_empty: u64,
    /// Fill addresses that the kernel rejected.
    pub rx_invalid: u64,
    /// Packets that the device refused during a copy-mode kick: it had no carrier, they were
    /// shorter than a header or over the MTU, or a veth peer was full. The kernel also sends while
    /// a thread waits on the socket, and does not report refusals then.
    pub tx_dropped: u64,
    /// TX descriptors that the kernel rejected.
    pub tx_invalid: u64,
    /// Times that the kernel found the TX ring empty.
    pub tx_ring_empty: u64,
}

/// How many entries wait in each ring. A ring that the socket lacks counts as empty.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub struct Occupancy {
    /// Free frames that the kernel has yet to take.
    pub fill: usize,
    /// Received packets that have yet to be read.
    pub rx: usize,
    /// Packets that the kernel has yet to take.
    pub tx: usize,
    /// Completions that have yet to be reaped.
    pub comp: usize,
}

impl SocketInfo {
    /// Enters the socket in its UMEM's ledger.
    pub(super) fn share(self) -> Arc<Self> {
        let this = Arc::new(self);
        this.region.add_borrower(Arc::<Self>::downgrade(&this));
        this
    }

    /// The interface's name when the socket was bound.
    pub fn interface(&self) -> &str {
        &self.interface
    }

    /// The device queue that the socket is bound to.
    pub fn queue(&self) -> u32 {
        self.queue
    }

    /// Whether the kernel confirmed zero-copy mode.
    pub fn is_zero_copy(&self) -> bool {
        matches!(self.backend, Backend::ZeroCopy { .. })
    }

    /// The preferred features that this socket does without.
    pub fn fallbacks(&self) -> &[Fallback] {
        &self.fallbacks
    }

    /// Reads the counters, with one system call.
    ///
    /// # Errors
    ///
    /// If the kernel refuses the call.
    pub fn statistics(&self) -> Result<Statistics> {
        if self.is_in_memory() {
            return Ok(Statistics::default());
        }
        let kernel: abi::Statistics = xsk::get(self.as_fd(), libc::SOL_XDP, abi::XDP_STATISTICS)
            .map_err(|errno| self.locate(Error::os("read statistics", errno)))?;
        Ok(Statistics {
            rx_dropped: kernel.rx_dropped,
            rx_ring_full: kernel.rx_ring_full,
            rx_fill_empty: kernel.rx_fill_ring_empty_descs,
            rx_invalid: kernel.rx_invalid_descs,
            tx_dropped: self.tx_dropped.load(Ordering::Relaxed),
            tx_invalid: kernel.tx_invalid_descs,
            tx_ring_empty: kernel.tx_ring_empty_descs,
        })
    }

    /// How full the rings are. In a forked child they count as empty.
    pub fn occupancy(&self) -> Occupancy {
        if self.region.is_inherited() {
            return Occupancy { fill: 0, rx: 0, tx: 0, comp: 0 };
        }
        let Rings { fill, comp, rx, tx } = &self.rings;
        Occupancy {
            fill: fill.occupied() as usize,
            rx: rx.as_ref().map_or(0, RingMemory::occupied) as usize,
            tx: tx.as_ref().map_or(0, RingMemory::occupied) as usize,
            comp: comp.occupied() as usize,
        }
    }

    pub(crate) fn locate(&self, error: Error) -> Error {
        error.on_queue(&self.interface, self.queue)
    }

    pub(crate) fn receives(&self) -> bool {
        self.rings.rx.is_some()
    }

    /// Whether `device` is this socket's, and not one with the same index in another namespace.
    pub(crate) fn is_bound_to(&self, device: &Device) -> bool {
        self.ifindex == device.index() && self.namespace == device.namespace()
    }

    /// Whether closing the socket now could lose packets that were sent.
    pub(crate) fn is_sending(&self) -> bool {
        match self.backend {
            _ if self.region.is_inherited() => false,
            Backend::Copy { .. } => self.occupancy().tx > 0,
            Backend::ZeroCopy { .. } => self.tx_in_flight() > self.occupancy().comp,
            #[cfg(feature = "testing")]
            Backend::Memory => false,
        }
    }

    /// Whether a received packet waits.
    #[inline]
    pub(crate) fn is_readable(&self) -> bool {
        !self.region.is_inherited() && self.rings.rx.as_ref().is_some_and(|rx| rx.occupied() > 0)
    }

    /// Whether the rings have no kernel behind them, so that the descriptor never becomes ready.
    pub(crate) fn is_in_memory(&self) -> bool {
        !matches!(self.backend, Backend::Copy { .. } | Backend::ZeroCopy { .. })
    }

    /// Frames given for receiving, and not yet read back.
    pub(crate) fn rx_in_flight(&self) -> usize {
        let returned = self.rings.rx.as_ref().map_or(0, RingMemory::consumed);
        self.rings.fill.produced().wrapping_sub(returned) as usize
    }

    /// Packets given for sending, and not yet reaped.
    #[inline]
    pub(crate) fn tx_in_flight(&self) -> usize {
        let Some(tx) = &self.rings.tx else { return 0 };
        let returned = self.rings.comp.consumed();
        tx.produced().wrapping_sub(returned) as usize
    }

    /// How many more packets can be sent before their completions could overflow their ring.
    #[inline]
    pub(crate) fn completion_room(&self) -> usize {
        (self.rings.comp.size() as usize).saturating_sub(self.tx_in_flight())
    }
}

impl Borrower for SocketInfo {
    fn frames_with_kernel(&self) -> usize {
        self.rx_in_flight() + self.tx_in_flight()
    }
}

impl Drop for SocketInfo {
    fn drop(&mut self) {
        if self.region.is_inherited() {
            return;
        }
        // SAFETY: each queue keeps `self` alive, so none is left to consume from these rings; and
        // what is taken from them is ours.
        unsafe {
            Consumer::new(self.rings.comp.clone())
                .consume(usize::MAX, |_, addrs| self.region.release(addrs.iter().copied()));
            if let Some(rx) = self.rings.rx.clone() {
                Consumer::new(rx).consume(usize::MAX, |_, descs| {
                    self.region.release(descs.iter().map(|desc| Layout::flatten(desc.addr)));
                });
            }
        }
        self.region.write_off(self.frames_with_kernel());
    }
}

/// The socket's descriptor, for an event loop or another program's `XSKMAP`. Whoever is given it
/// can map the rings, and is trusted not to.
impl AsFd for SocketInfo {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}
