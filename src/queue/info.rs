//! One bound socket: what its queues share, and what can be asked about it.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock, Weak};

use super::counters::{OpenCounters, SocketCounters};
use super::device_queue::{DeviceQueue, QueueMode, Sending};
use super::flags::{SocketFlag, SocketFlags};
use super::xskmap::MapEntry;
use crate::device::Device;
use crate::diagnostics::counters::Counters;
use crate::diagnostics::tap::{Tap, TrafficDirection};
use crate::error::Error;
use crate::ring::{RawSocket, RingMemory};
use crate::sys::sock;
use crate::umem::{Batch, Framing, Region, TxOffloads, TxTimestamp};
use crate::want::Fallback;

/// Any value above zero switches busy polling on; a call that does not block polls once regardless.
const BUSY_POLL_MICROSECONDS: u32 = 20;

/// One bound socket, as its queues share it. Their `info` methods lead here, to its file descriptor, facts
/// and counters.
///
/// The socket closes when the last of its queues is dropped, with two exceptions. The first socket of a
/// device queue stays open until the sockets that joined it are gone too. A socket that joined stays open
/// until its unsent packets have left.
///
/// ```
/// use xskit::{SocketOptions, Umem, testing::MemoryKernel};
///
/// let umem = Umem::builder().frames(64).build()?;
/// let (mut kernel, (_fill, _comp, rx, _tx)) = MemoryKernel::new(&umem, &SocketOptions::new())?;
/// kernel.deliver(b"ping");
/// assert_eq!(rx.info().occupancy().rx, 1);
/// assert_eq!(rx.info().counters().read().drops.rx_dropped, 0);
/// # Ok::<(), xskit::Error>(())
/// ```
#[derive(Debug)]
pub struct SocketInfo {
    pub(super) socket: Arc<RawSocket>,
    /// The socket whose TX ring this one sends through: itself, or the first on its device queue.
    pub(super) sender: Arc<RawSocket>,
    pub(crate) region: Arc<Region>,
    pub(super) sending: Sending,
    shares_registration: bool,
    pub(crate) flags: SocketFlags,
    counters: OpenCounters,
    /// Set if its packets may be dumped.
    pub(crate) tap: OnceLock<Arc<Tap>>,
    /// Set if the user has chosen a core for its worker.
    pub(crate) chosen_core: OnceLock<usize>,
    /// Set if it gets copies: the tcx link on the interface that they come from.
    pub(crate) copy_hook: OnceLock<Weak<OwnedFd>>,
    /// The XSKMAP entries that xskit has put the socket in.
    pub(super) map_entries: Mutex<Vec<Arc<MapEntry>>>,
    /// Whether its `RxQueue` has been dropped.
    pub(super) rx_is_closed: AtomicBool,
    /// Whether system calls on the socket run the driver's NAPI loop instead of waking it.
    pub(super) prefers_busy_poll: AtomicBool,
    /// Last, so that it is dropped after the references above.
    device_queue: ReclaimOnDrop,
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

/// A device queue closes a socket when it finds that nothing else refers to it. Dropping this has the
/// device queue look for such sockets.
#[derive(Debug)]
struct ReclaimOnDrop(Arc<DeviceQueue>);

impl Drop for ReclaimOnDrop {
    fn drop(&mut self) {
        if !self.0.region().is_inherited() {
            self.0.reclaim_from_closed();
        }
    }
}

impl SocketInfo {
    /// `socket` is bound to `device_queue`, as its first socket or by joining.
    pub(crate) fn new(
        device_queue: Arc<DeviceQueue>,
        socket: Arc<RawSocket>,
        sending: Sending,
        shares_registration: bool,
        fallbacks: Vec<Fallback>,
    ) -> Self {
        let first = &device_queue.registration().socket;
        if !Arc::ptr_eq(first, &socket) {
            device_queue.add_socket(&socket);
        }
        let uses_first = socket.tx.is_some() && device_queue.shared_tx.is_some();
        Self {
            counters: OpenCounters::new(&socket, &device_queue, fallbacks),
            sender: Arc::clone(if uses_first { first } else { &socket }),
            socket,
            region: Arc::clone(device_queue.region()),
            sending,
            shares_registration,
            flags: SocketFlags::default(),
            tap: OnceLock::new(),
            chosen_core: OnceLock::new(),
            copy_hook: OnceLock::new(),
            map_entries: Mutex::default(),
            rx_is_closed: false.into(),
            prefers_busy_poll: false.into(),
            device_queue: ReclaimOnDrop(device_queue),
        }
    }

    #[inline]
    pub(crate) fn device_queue(&self) -> &Arc<DeviceQueue> {
        &self.device_queue.0
    }

    /// Whether this socket bound its device queue, and did not join it.
    pub(crate) fn is_first(&self) -> bool {
        Arc::ptr_eq(&self.socket, &self.device_queue().registration().socket)
    }

    /// The interface's name when the socket was bound. On a bond it can be a member's.
    pub fn interface(&self) -> &str {
        &self.device_queue().location.interface
    }

    pub(crate) fn ifindex(&self) -> u32 {
        self.device_queue().location.ifindex
    }

    /// The device queue that the socket is bound to.
    pub fn queue(&self) -> u32 {
        self.device_queue().location.queue
    }

    /// Whether the kernel confirmed zero-copy mode.
    #[inline]
    pub fn is_zero_copy(&self) -> bool {
        self.device_queue().mode == QueueMode::ZeroCopy
    }

    /// Whether it was bound with `XDP_SHARED_UMEM`, so that its memory is pinned and counted once.
    /// Sockets of different modes register the same memory again instead.
    #[doc(hidden)]
    pub fn shares_registration(&self) -> bool {
        self.shares_registration
    }

    /// The requests that this socket passes to the kernel.
    pub fn tx_offloads(&self) -> TxOffloads {
        self.sending.offloads
    }

    /// The most pieces that a packet sent on this socket may have.
    pub fn max_tx_pieces(&self) -> usize {
        if self.region.layout.multi_buffer { self.sending.max_pieces } else { 1 }
    }

    /// Takes the oldest timestamp whose packet has been reaped, on any socket of this device queue.
    /// As many are kept as the completion ring has slots; after that the oldest are lost.
    pub fn next_timestamp(&self) -> Option<TxTimestamp> {
        if self.region.is_inherited() {
            return None;
        }
        self.device_queue().timestamps.as_ref()?.pop()
    }

    /// The preferred features that this socket does without.
    pub fn fallbacks(&self) -> Vec<Fallback> {
        self.own_counters().fallbacks.clone()
    }

    /// A handle on its counters, for any thread. Packets, bytes and wake-ups count from the first call on,
    /// which costs a few instructions for each packet.
    ///
    /// ```
    /// use xskit::{SocketOptions, Umem, testing::MemoryKernel};
    ///
    /// let umem = Umem::builder().frames(64).build()?;
    /// let (mut kernel, (_fill, _comp, mut rx, _tx)) = MemoryKernel::new(&umem, &SocketOptions::new())?;
    /// let counters = rx.info().counters();
    /// kernel.deliver(b"ping");
    /// rx.recv(&mut umem.batch(8))?;
    /// assert_eq!(counters.read().rx_bytes, 4);
    /// # Ok::<(), xskit::Error>(())
    /// ```
    pub fn counters(&self) -> Counters {
        self.flags.set(SocketFlag::Count, true);
        Counters::of(Arc::<SocketCounters>::clone(self.own_counters()))
    }

    #[inline]
    pub(crate) fn own_counters(&self) -> &Arc<SocketCounters> {
        &self.counters.counters
    }

    /// Counts and copies the packets in the first `pieces` of `batch`, as far as anyone has asked.
    pub(super) fn observe<F: Framing>(
        &self,
        batch: &Batch<F>,
        pieces: usize,
        direction: TrafficDirection,
    ) {
        let packets = batch.packets_in(pieces);
        if packets == 0 {
            return;
        }
        if self.flags.has(SocketFlag::Count) {
            let traffic = match direction {
                TrafficDirection::Incoming => &self.own_counters().received,
                TrafficDirection::Outgoing => &self.own_counters().sent,
            };
            let bytes = batch.descs()[..pieces].iter().map(|desc| desc.len as usize).sum();
            traffic.add(packets, bytes);
        }
        if self.flags.has(SocketFlag::Copy)
            && let Some(tap) = self.tap.get()
        {
            tap.copy(self.queue(), direction, || batch.packets().take(packets));
        }
    }

    /// How full the rings are. In a forked child they count as empty.
    pub fn occupancy(&self) -> Occupancy {
        if self.region.is_inherited() {
            return Occupancy { fill: 0, rx: 0, tx: 0, comp: 0 };
        }
        Occupancy {
            fill: self.device_queue().fill().occupied() as usize,
            rx: self.socket.rx.as_ref().map_or(0, RingMemory::occupied) as usize,
            tx: self.sender.unsent() as usize,
            comp: self.device_queue().completions(),
        }
    }

    /// How many descriptors have been taken from the RX ring. It wraps around.
    pub(crate) fn rx_position(&self) -> u32 {
        if self.region.is_inherited() {
            return 0;
        }
        self.socket.rx.as_ref().map_or(0, RingMemory::consumed)
    }

    /// How many descriptors the kernel has put in the RX ring. It wraps around.
    #[cfg(feature = "udp")]
    pub(crate) fn rx_produced(&self) -> u32 {
        self.socket.rx.as_ref().map_or(0, RingMemory::produced)
    }

    /// How many descriptors can wait before the kernel drops packets.
    pub(crate) fn rx_room(&self) -> u32 {
        let slots = self.socket.rx.as_ref().map_or(0, RingMemory::size);
        slots.min(self.device_queue().receiving.fill_frames as u32)
    }

    /// How many more packets the TX ring takes.
    #[inline]
    #[cfg(feature = "udp")]
    pub(crate) fn tx_room(&self) -> usize {
        let Some(ring) = &self.sender.tx else { return 0 };
        ring.size().saturating_sub(ring.occupied()) as usize
    }

    /// Adds the interface and the queue to `error`.
    pub(crate) fn locate(&self, error: Error) -> Error {
        error.on_queue(self.interface(), self.queue())
    }

    /// Whether it has an RX ring that can still be read.
    pub(crate) fn receives(&self) -> bool {
        self.socket.rx.is_some() && !self.rx_is_closed.load(Ordering::Relaxed)
    }

    /// Whether `device` is this socket's, and not one with the same index in another namespace.
    pub(crate) fn is_bound_to(&self, device: &Device) -> bool {
        self.device_queue().location.is_on(device)
    }

    /// Its interface as it is now, if that is in this thread's network namespace and has kept its name.
    pub(crate) fn device(&self) -> Option<Device> {
        if self.is_in_memory() {
            return None;
        }
        Device::query(self.interface()).ok().filter(|device| self.is_bound_to(device))
    }

    /// Whether closing the socket now could lose packets that were sent.
    pub(crate) fn is_sending(&self) -> bool {
        if self.region.is_inherited() || self.device_queue().kernel_path().is_some() {
            return false;
        }
        match self.device_queue().mode {
            QueueMode::Copy => self.occupancy().tx > 0,
            QueueMode::ZeroCopy => self.device_queue().tx_in_flight() > self.occupancy().comp,
            QueueMode::Memory => false,
        }
    }

    /// Whether a received packet waits.
    #[inline]
    pub(crate) fn is_readable(&self) -> bool {
        !self.region.is_inherited() && self.socket.rx.as_ref().is_some_and(|rx| rx.occupied() > 0)
    }

    /// Whether the rings have no kernel behind them, so that the descriptor never becomes ready.
    pub(crate) fn is_in_memory(&self) -> bool {
        self.device_queue().simulated_kernel().is_some()
    }

    #[cfg(feature = "testing")]
    pub(crate) fn is(&self, socket: &std::sync::Weak<RawSocket>) -> bool {
        Arc::as_ptr(&self.socket) == socket.as_ptr()
    }

    /// Whether nothing that this socket sent is waiting. Where a device queue has several senders,
    /// their completions cannot be told apart, and it is enough that the kernel has taken the packets.
    pub(crate) fn is_flushed(&self) -> bool {
        if self.device_queue().kernel_path().is_some() {
            // What it had in its ring at a failover is as good as lost.
            true
        } else if self.device_queue().has_joined_senders.load(Ordering::Relaxed) {
            self.occupancy().tx == 0
        } else {
            self.device_queue().tx_in_flight() == 0
        }
    }

    /// Stops packets from reaching the socket, and returns its unread ones to the pool.
    ///
    /// # Safety
    ///
    /// Nothing consumes from its RX ring any more.
    pub(super) unsafe fn close_rx(&self) {
        self.rx_is_closed.store(true, Ordering::Relaxed);
        self.leave_maps_if_closed();
        // SAFETY: passed on to the caller.
        unsafe { self.device_queue().close_rx(&self.socket) };
    }

    /// Has each system call on the socket run the driver's NAPI loop for up to `budget` packets.
    pub(crate) fn prefer_busy_poll(&self, budget: u16) -> nix::Result<()> {
        let set = |name, value: u32| sock::set_option(self.as_fd(), libc::SOL_SOCKET, name, value);
        set(libc::SO_PREFER_BUSY_POLL, 1)?;
        self.prefers_busy_poll.store(true, Ordering::Relaxed);
        set(libc::SO_BUSY_POLL_BUDGET, budget.into())?;
        set(libc::SO_BUSY_POLL, BUSY_POLL_MICROSECONDS)
    }

    /// The NAPI instance that feeds the socket. Until the kernel knows it, it accepts the options for busy
    /// polling and ignores them.
    pub(crate) fn napi_id(&self) -> Option<u32> {
        let id = sock::option::<u32>(self.as_fd(), libc::SOL_SOCKET, libc::SO_INCOMING_NAPI_ID);
        id.ok().filter(|&id| id != 0)
    }
}

impl AsRef<Self> for SocketInfo {
    fn as_ref(&self) -> &Self {
        self
    }
}

/// The socket's descriptor, for an event loop or another program's `XSKMAP`. Whoever is given it
/// can map the rings, and is trusted not to.
impl AsFd for SocketInfo {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
