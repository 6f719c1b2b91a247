//! What all sockets on one queue of one device share.

use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError, Weak};

use crossbeam_queue::ArrayQueue;

use super::kernel_send::BondMember;
use super::miscount::Miscount;
use crate::device::Device;
use crate::ring::{Producer, RawSocket, RingMemory, SimulatedKernel};
use crate::sys::abi::Desc;
use crate::sys::packet_socket::PacketSocket;
use crate::umem::{AccountId, Region, Registration, RingPeer, TxOffloads, TxTimestamp};

/// How the rings are served.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum QueueMode {
    Copy,
    ZeroCopy,
    /// By the in-memory kernel with no driver, which needs no kick.
    Memory,
}

/// Which queue of which interface.
#[derive(Debug)]
pub(crate) struct Location {
    /// The name at the time of the bind.
    pub(crate) interface: String,
    pub(crate) ifindex: u32,
    /// As [`Device::namespace`] gives it.
    pub(crate) namespace: Option<u64>,
    pub(crate) queue: u32,
    /// Present if the interface was bound in the place of its bond.
    pub(crate) bond_member: Option<Arc<BondMember>>,
    /// Sends in the place of the TX ring. Present if the interface has no TX queue of this number.
    pub(crate) tx_packet_socket: Option<Arc<PacketSocket>>,
}

impl Location {
    /// Whether `device` is this one, and not one with the same index in another namespace.
    pub(crate) fn is_on(&self, device: &Device) -> bool {
        self.ifindex == device.index() && self.namespace == device.namespace()
    }
}

/// How a device queue receives.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Receiving {
    /// How many frames a `Socket` keeps with the kernel.
    pub(crate) fill_frames: usize,
    /// How many of those the driver must be left with, for the host's own traffic to go on. At most
    /// `fill_frames`, and 0 in copy mode.
    pub(crate) driver_frames: usize,
    /// Whether the driver may keep its list of a packet's pieces in the end of the first one's frame.
    pub(crate) overwrites_tail: bool,
}

/// What a socket's sending side can do. The default is that of a socket with no TX ring.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Sending {
    /// The most packets that one copy-mode kick sends.
    pub(crate) budget: u32,
    pub(crate) offloads: TxOffloads,
    pub(crate) max_pieces: usize,
    /// Whether the driver would lose a packet below Ethernet's minimum length.
    pub(crate) needs_padding: bool,
    /// Whether the driver can leave packets in the TX ring until it is kicked again.
    pub(crate) needs_more_kicks: bool,
    /// Whether the driver's `ENETDOWN` can mean that it has no XDP program.
    pub(crate) is_down_without_program: bool,
    /// Whether all senders of the device queue use the first one's TX ring. Linux 6.6 to 6.16 mix up
    /// the completions of two rings in copy mode, and can then return a frame twice.
    pub(crate) shares_tx_ring: bool,
}

/// A device queue's entry in the accounts of its UMEM. Dropping it closes the entry.
#[derive(Debug)]
pub(crate) struct Account {
    /// The UMEM that every frame in the rings is of.
    region: Arc<Region>,
    /// Open in the region's accounts for as long as this value lives.
    id: AccountId,
    registration: Registration,
    /// The first socket's. Only its `FillQueue` produces into it; here it is for reading the indices.
    fill: RingMemory<u64>,
    /// The first socket's. Only its `CompQueue` consumes from it.
    comp: RingMemory<u64>,
    /// How far the producer index of `comp` is ahead of the truth. Always 0 in copy mode.
    miscount: Miscount,
}

impl Account {
    /// # Safety
    ///
    /// The rings are those of the socket in `registration`, which is bound to `region`. They hold no
    /// frames but those that the fill ring got from its pool, and no queue uses them yet. In
    /// zero-copy mode each slot of `comp` is [`UNWRITTEN`](super::UNWRITTEN).
    pub(crate) unsafe fn open(
        region: Arc<Region>,
        registration: Registration,
        fill: RingMemory<u64>,
        comp: RingMemory<u64>,
    ) -> Self {
        // SAFETY: by the contract; and `SocketInfo::new` adds each socket that joins.
        let id =
            unsafe { region.accounts().open(registration.clone(), fill.clone(), comp.clone()) };
        Self { region, id, registration, fill, comp, miscount: Miscount::default() }
    }

    fn completions(&self) -> u32 {
        self.miscount.claimed(&self.comp).min(self.comp.size())
    }
}

impl Drop for Account {
    fn drop(&mut self) {
        if self.region.is_inherited() {
            self.region.forget_account(self.id);
            return;
        }
        let umem_outlives_queue = Arc::strong_count(&self.region) > 1;
        // SAFETY: each queue keeps its `DeviceQueue` alive, and so this; they are all gone.
        unsafe { self.region.accounts().close(self.id, self.completions(), umem_outlives_queue) };
    }
}

/// One queue of one device, bound to a UMEM: the kernel's `xsk_buff_pool`.
///
/// It has one fill ring and one completion ring however many sockets it has, and it stays bound until
/// the last of them is gone. The first socket made those rings, so the kernel keeps that one open.
#[derive(Debug)]
pub(crate) struct DeviceQueue {
    account: Account,
    pub(crate) location: Location,
    pub(super) mode: QueueMode,
    pub(crate) receiving: Receiving,
    /// How many frames closed sockets have left the kernel short of `fill_frames`.
    fill_shortfall: AtomicUsize,
    /// That of the first socket. One that joins can do no more where they share a ring.
    pub(crate) sending: Sending,
    /// The first socket's TX ring, here so that the data path follows one pointer fewer.
    first_tx: Option<RingMemory<Desc>>,
    /// Our end of that ring, if [all senders use it](Sending::shares_tx_ring).
    pub(super) shared_tx: Option<Mutex<Producer<Desc>>>,
    /// Frames that went into any other TX ring, modulo 2^32.
    pub(super) sent_by_joined: AtomicU32,
    /// Whether a sender has ever joined. The completion ring then mixes the frames of several.
    pub(super) has_joined_senders: AtomicBool,
    /// Whether a program keeps it bound. Its first socket then stays open after it has been dropped.
    pub(crate) is_held: AtomicBool,
    /// Sockets whose `TxQueue` was dropped with packets in its ring. Every kick on the device queue
    /// kicks these too, so that their frames come back as completions like any others.
    pub(super) closed_senders: Mutex<Vec<Weak<RawSocket>>>,
    /// Whether that list has any, so that a kick need not lock it to know.
    pub(super) has_closed_senders: AtomicBool,
    /// Read from completed frames, oldest first. Absent if the sockets cannot ask for them.
    pub(super) timestamps: Option<ArrayQueue<TxTimestamp>>,
}

impl DeviceQueue {
    /// `sending` is that of the socket that `account` was opened with.
    pub(crate) fn new(
        account: Account,
        location: Location,
        receiving: Receiving,
        sending: Sending,
    ) -> Arc<Self> {
        debug_assert!(receiving.driver_frames <= receiving.fill_frames);
        let Registration { socket, peer, zero_copy, .. } = &account.registration;
        let mode = match peer {
            _ if *zero_copy => QueueMode::ZeroCopy,
            RingPeer::Memory(_) => QueueMode::Memory,
            RingPeer::Kernel(_) => QueueMode::Copy,
        };
        let mut shared_tx = None;
        if sending.shares_tx_ring
            && let Some(ring) = &socket.tx
        {
            // SAFETY: where the ring is shared, no `TxQueue` gets a producer of its own.
            let producer = unsafe { Producer::new(ring.clone()) };
            shared_tx = Some(Mutex::new(producer));
        }
        let mut timestamps = None;
        if sending.offloads.timestamp {
            timestamps = Some(ArrayQueue::new(account.comp.size() as usize));
        }
        Arc::new(Self {
            location,
            mode,
            receiving,
            fill_shortfall: 0.into(),
            sending,
            first_tx: socket.tx.clone(),
            shared_tx,
            sent_by_joined: 0.into(),
            has_joined_senders: false.into(),
            is_held: false.into(),
            closed_senders: Mutex::default(),
            has_closed_senders: false.into(),
            timestamps,
            account,
        })
    }

    pub(crate) fn region(&self) -> &Arc<Region> {
        &self.account.region
    }

    /// The first socket, and what those that join it inherit.
    #[inline]
    pub(crate) fn registration(&self) -> &Registration {
        &self.account.registration
    }

    #[inline]
    pub(crate) fn fill(&self) -> &RingMemory<u64> {
        &self.account.fill
    }

    #[inline]
    pub(crate) fn comp(&self) -> &RingMemory<u64> {
        &self.account.comp
    }

    /// The in-memory kernel, if that is at the other end of the rings.
    #[inline]
    pub(crate) fn simulated_kernel(&self) -> Option<&dyn SimulatedKernel> {
        if let RingPeer::Memory(kernel) = &self.registration().peer {
            Some(&**kernel)
        } else {
            None
        }
    }

    /// The interface, if it is a bond's member that the bond does not use just now.
    #[inline]
    pub(crate) fn idle_member(&self) -> Option<&BondMember> {
        self.location.bond_member.as_deref().filter(|member| member.is_idle())
    }

    /// The packet socket that [sends](super::kernel_send) in the place of the TX ring just now, if one does.
    #[inline]
    pub(crate) fn kernel_path(&self) -> Option<&PacketSocket> {
        match self.idle_member() {
            Some(member) => Some(&member.bond),
            None => self.location.tx_packet_socket.as_deref(),
        }
    }

    /// How many completions wait.
    pub(super) fn completions(&self) -> usize {
        self.account.completions() as usize
    }

    /// How many of a driver's completions, up to `max`, can be taken.
    ///
    /// # Safety
    ///
    /// The caller is the completion ring's consumer.
    #[inline]
    pub(super) unsafe fn verified_completions(&self, max: usize) -> usize {
        // SAFETY: passed on to the caller.
        unsafe { self.account.miscount.verified(self.comp(), &self.region().layout, max) }
    }

    pub(super) fn spurious_completions(&self) -> u64 {
        self.account.miscount.caught().into()
    }

    pub(super) fn add_socket(&self, socket: &Arc<RawSocket>) {
        self.region().accounts().add_socket(self.account.id, Arc::clone(socket));
        if socket.tx.is_some() {
            self.has_joined_senders.store(true, Relaxed);
        }
        self.reclaim_from_closed();
    }

    /// How many of its sockets have a TX ring.
    pub(crate) fn senders(&self) -> usize {
        self.region().accounts().senders(self.account.id)
    }

    /// Whether more than one socket has received from the fill ring.
    pub(super) fn shares_fill_ring(&self) -> bool {
        self.region().accounts().shares_fill_ring(self.account.id)
    }

    /// The frames that the kernel has for receiving.
    pub(crate) fn rx_frames(&self) -> usize {
        self.region().accounts().rx_frames(self.account.id)
    }

    /// Returns the unread packets of `socket` to the pool, now and whenever more turn up.
    ///
    /// # Safety
    ///
    /// Nothing consumes from its RX ring any more.
    pub(super) unsafe fn close_rx(&self, socket: &RawSocket) {
        // SAFETY: passed on to the caller.
        unsafe { self.region().accounts().close_rx(self.account.id, socket) };
        self.reclaim_from_closed();
    }

    /// Notes that a socket which nobody reads may still be in an XSKMAP.
    pub(super) fn expect_missed_rx(&self) {
        self.region().accounts().expect_missed_rx(self.account.id);
    }

    /// Leaves the packets in the TX ring of `socket` to the kicks of the other sockets.
    pub(super) fn close_tx(&self, socket: &Arc<RawSocket>) {
        if socket.unsent() > 0 {
            let mut closed = self.closed_senders.lock().unwrap_or_else(PoisonError::into_inner);
            closed.push(Arc::downgrade(socket));
            self.has_closed_senders.store(true, Relaxed);
        }
    }

    /// Takes back what closed sockets still hold, and closes those that are done.
    pub(super) fn reclaim_from_closed(&self) {
        let reclaimed = self.region().accounts().reclaim_from_closed(self.account.id);
        // Closing a socket takes milliseconds, so the accounts are unlocked meanwhile.
        drop(reclaimed.sockets);
        let missed = self.region().accounts().count_missed_rx(self.account.id);
        self.add_fill_shortfall(reclaimed.rx + missed);
        self.sent_by_joined.fetch_sub(reclaimed.tx, Relaxed);
    }

    /// Leaves it to any socket that receives to give the fill ring `frames` more.
    pub(crate) fn add_fill_shortfall(&self, frames: usize) {
        self.fill_shortfall.fetch_add(frames, Relaxed);
    }

    /// Makes the shortfall the caller's to make up.
    #[inline]
    pub(crate) fn take_fill_shortfall(&self) -> usize {
        // There is usually none, and a load costs less than a swap.
        if self.fill_shortfall.load(Relaxed) == 0 {
            0
        } else {
            self.fill_shortfall.swap(0, Relaxed)
        }
    }

    /// Frames that were sent and not yet reaped. This takes no lock, and only tells the data path
    /// when to kick and reap; who owns a frame never depends on it.
    #[inline]
    pub(crate) fn tx_in_flight(&self) -> usize {
        let Some(tx) = &self.first_tx else { return 0 };
        // Read first, so that a packet that completes meanwhile has been counted as sent.
        let reaped = self.comp().consumed();
        let sent = tx.produced().wrapping_add(self.sent_by_joined.load(Relaxed));
        sent.wrapping_sub(reaped).cast_signed().max(0) as usize
    }

    /// The [frames in flight](Self::tx_in_flight), and how many more can be sent before their
    /// completions could overflow their ring.
    #[inline]
    pub(crate) fn tx_load(&self) -> (usize, usize) {
        // Packets that wait in one socket's ring must not hold the others up.
        if self.has_joined_senders.load(Relaxed) {
            return (self.tx_in_flight(), usize::MAX);
        }
        let comp = self.comp();
        let in_flight =
            self.first_tx.as_ref().map_or(0, |tx| tx.produced().wrapping_sub(comp.consumed()));
        (in_flight as usize, comp.size().saturating_sub(in_flight) as usize)
    }
}
