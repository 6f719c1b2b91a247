//! One bound socket: what its queues share, and what can be asked about it.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::time::Duration;
use std::{mem, thread};

use super::device_queue::{Backend, DeviceQueue, Sending};
use super::duties::{Duties, Duty};
use super::map_entry::MapEntry;
use super::statistics::{Occupancy, Statistics};
use super::tally::{OpenTally, Tally};
use super::tap::Tap;
use crate::counters::Counters;
use crate::device::Device;
use crate::error::{Error, Result};
use crate::retry;
use crate::ring::{RawSocket, RingMemory};
use crate::sys::bpf_map::FdMap;
use crate::sys::xsk;
use crate::umem::{Batch, Framing, Region, TxOffloads, TxTimestamp};
use crate::want::Fallback;

/// Far longer than a NAPI poll takes. It stands in where the kernel will not wait for one to end.
const NAPI_POLL_WAIT: Duration = Duration::from_millis(20);

/// One bound socket, as its queues share it. Their `info` methods lead here, to its descriptor, facts
/// and counters.
///
/// The socket closes when the last of its queues is dropped. Its device queue stays bound until the
/// sockets that joined it are gone too.
///
/// ```
/// use xskit::{SocketOptions, Umem, testing::MemoryKernel};
///
/// let umem = Umem::builder().frames(64).build()?;
/// let (mut kernel, (_fill, _comp, rx, _tx)) = MemoryKernel::new(&umem, &SocketOptions::new())?;
/// kernel.deliver(b"ping");
/// assert_eq!(rx.info().occupancy().rx, 1);
/// assert_eq!(rx.info().statistics()?.rx_dropped, 0);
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
    pub(crate) duties: Duties,
    tally: OpenTally,
    /// Set if its packets may be dumped.
    pub(crate) tap: OnceLock<Arc<Tap>>,
    /// The XSKMAP entries that xskit has put the socket in.
    map_entries: Mutex<Vec<Arc<MapEntry>>>,
    /// Whether its `RxQueue` has been dropped.
    rx_is_closed: AtomicBool,
    /// Whether it has been [withdrawn](Self::withdraw).
    is_withdrawn: AtomicBool,
    /// Whether system calls on the socket run the driver's NAPI loop instead of waking it.
    pub(super) prefers_busy_poll: AtomicBool,
    /// Last, so that it is dropped after the references above.
    device_queue: ReclaimOnDrop,
}

/// A device queue closes a socket when it finds that nothing else refers to it. This has it look.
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
        let of_kernel = device_queue.stand_in().is_none().then(|| Arc::clone(&socket));
        Self {
            tally: OpenTally::new(of_kernel, Arc::clone(device_queue.region()), fallbacks),
            sender: Arc::clone(if uses_first { first } else { &socket }),
            socket,
            region: Arc::clone(device_queue.region()),
            sending,
            shares_registration,
            duties: Duties::default(),
            tap: OnceLock::new(),
            map_entries: Mutex::default(),
            rx_is_closed: false.into(),
            is_withdrawn: false.into(),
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
        self.device_queue().backend == Backend::ZeroCopy
    }

    /// Whether it was bound with `XDP_SHARED_UMEM`, so that its memory is pinned and counted once.
    /// Sockets of different modes register the same memory again instead.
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
        self.device_queue().timestamps.as_ref().filter(|_| !self.region.is_inherited())?.pop()
    }

    /// The preferred features that this socket does without.
    pub fn fallbacks(&self) -> &[Fallback] {
        &self.tally().fallbacks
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
        self.duties.set(Duty::Count, true);
        Counters::of(Arc::<Tally>::clone(self.tally()))
    }

    #[inline]
    pub(crate) fn tally(&self) -> &Arc<Tally> {
        &self.tally.0
    }

    /// Counts and copies the packets in the first `pieces` of `batch`, as far as anyone has asked.
    pub(super) fn observe<F: Framing>(&self, batch: &Batch<F>, pieces: usize, is_outgoing: bool) {
        let packets = batch.packets_in(pieces);
        if packets > 0 && self.duties.has(Duty::Count) {
            let traffic = if is_outgoing { &self.tally().sent } else { &self.tally().received };
            traffic.add(packets, batch.descs()[..pieces].iter().map(|it| it.len as usize).sum());
        }
        if let Some(tap) = self.tap.get().filter(|_| packets > 0 && self.duties.has(Duty::Copy)) {
            tap.copy(self.queue(), is_outgoing, || batch.packets().take(packets));
        }
    }

    /// Reads the counters, with one system call.
    ///
    /// # Errors
    ///
    /// If the kernel refuses the call.
    pub fn statistics(&self) -> Result<Statistics> {
        let spurious_completions =
            if self.is_first() { self.device_queue().spurious_completions() } else { 0 };
        if self.is_in_memory() {
            return Ok(Statistics { spurious_completions, ..Statistics::default() });
        }
        let kernel = xsk::statistics(self.as_fd())
            .map_err(|errno| self.locate(Error::os("read statistics", errno)))?;
        let tx_dropped = self.tally().tx_dropped.load(Ordering::Relaxed);
        Ok(Statistics { tx_dropped, spurious_completions, ..Statistics::of_kernel(&kernel) })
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
        let ring = self.socket.rx.as_ref().filter(|_| !self.region.is_inherited());
        ring.map_or(0, RingMemory::consumed)
    }

    /// How many descriptors can wait before the kernel drops packets.
    pub(crate) fn rx_room(&self) -> u32 {
        let slots = self.socket.rx.as_ref().map_or(0, RingMemory::size);
        slots.min(self.device_queue().receiving.fill_frames as u32)
    }

    /// How many more packets the TX ring takes.
    #[inline]
    #[allow(dead_code, reason = "only the UDP socket asks")]
    pub(crate) fn tx_room(&self) -> usize {
        self.sender.tx.as_ref().map_or(0, |ring| ring.size().saturating_sub(ring.occupied()))
            as usize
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

    /// Whether closing the socket now could lose packets that were sent.
    pub(crate) fn is_sending(&self) -> bool {
        match self.device_queue().backend {
            _ if self.region.is_inherited() || self.device_queue().detour().is_some() => false,
            Backend::Copy => self.occupancy().tx > 0,
            Backend::ZeroCopy => self.device_queue().tx_in_flight() > self.occupancy().comp,
            Backend::Memory => false,
        }
    }

    /// Whether a received packet waits.
    #[inline]
    pub(crate) fn is_readable(&self) -> bool {
        !self.region.is_inherited() && self.socket.rx.as_ref().is_some_and(|rx| rx.occupied() > 0)
    }

    /// Whether the rings have no kernel behind them, so that the descriptor never becomes ready.
    pub(crate) fn is_in_memory(&self) -> bool {
        self.device_queue().stand_in().is_some()
    }

    #[cfg(feature = "testing")]
    pub(crate) fn is(&self, socket: &std::sync::Weak<RawSocket>) -> bool {
        Arc::as_ptr(&self.socket) == socket.as_ptr()
    }

    /// Whether nothing that this socket sent is waiting. Where a device queue has several senders,
    /// their completions cannot be told apart, and it is enough that the kernel has taken the packets.
    pub(crate) fn is_flushed(&self) -> bool {
        if self.device_queue().detour().is_some() {
            // What it had in its ring at a failover is as good as lost.
            true
        } else if self.device_queue().has_joined_senders.load(Ordering::Relaxed) {
            self.occupancy().tx == 0
        } else {
            self.device_queue().tx_in_flight() == 0
        }
    }

    /// Puts the socket in `map`, and remembers that for when it closes.
    pub(crate) fn enter_map(
        &self,
        map: &Arc<FdMap>,
        key: u32,
        is_own_map: bool,
    ) -> nix::Result<()> {
        let mut entries = self.map_entries.lock().unwrap_or_else(PoisonError::into_inner);
        let entry = MapEntry::insert(map, key, is_own_map, self.as_fd())?;
        entries.retain(|earlier| earlier.is_current());
        entries.push(entry);
        Ok(())
    }

    fn take_map_entries(&self) -> Vec<Arc<MapEntry>> {
        mem::take(&mut *self.map_entries.lock().unwrap_or_else(PoisonError::into_inner))
    }

    /// Takes it out of its XSKMAPs, and says whether the kernel agreed. A last packet may still come.
    pub(crate) fn leave_maps(&self) -> bool {
        self.take_map_entries().iter().fold(true, |all, entry| all & entry.delete())
    }

    /// Takes `sockets` out of their XSKMAPs for good, and returns when no further packet can reach them.
    #[allow(dead_code, reason = "only the UDP socket asks")]
    pub(crate) fn withdraw(sockets: &[Arc<Self>]) {
        let left: Vec<_> = sockets.iter().filter(|socket| socket.leave_maps()).collect();
        await_packets_in_progress();
        left.iter().for_each(|socket| socket.is_withdrawn.store(true, Ordering::Relaxed));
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

    /// Takes a socket that nobody reads out of its XSKMAPs, so that it uses up no frames that others
    /// need. A lone receiver has no others, and is left for the kernel to remove.
    pub(crate) fn leave_maps_if_closed(&self) {
        if !self.rx_is_closed.load(Ordering::Relaxed)
            || self.is_withdrawn.load(Ordering::Relaxed)
            || !self.device_queue().shares_fill_ring()
        {
            return;
        }
        let entries = self.take_map_entries();
        let mut has_left = !entries.is_empty();
        for entry in &entries {
            // Only packets that keep coming show that a key of someone else's map is still ours.
            let is_ours = entry.is_own_map || (entries.len() == 1 && self.is_getting_packets());
            has_left &= is_ours && entry.delete();
        }
        await_packets_in_progress();
        if !has_left {
            self.device_queue().expect_missed_rx();
        }
    }

    /// Whether a program still redirects to the socket, though the kernel may have to drop the packets.
    fn is_getting_packets(&self) -> bool {
        let counts = || {
            let dropped = self.statistics().ok().map(|it| (it.rx_dropped, it.rx_ring_full));
            (self.socket.rx.as_ref().map(RingMemory::produced), dropped)
        };
        await_packets_in_progress();
        let before = counts();
        retry::until(NAPI_POLL_WAIT, || counts() != before, |&changed| changed)
    }
}

fn await_packets_in_progress() {
    if !xsk::await_packets_in_progress() {
        thread::sleep(NAPI_POLL_WAIT);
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
