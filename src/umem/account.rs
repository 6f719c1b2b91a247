//! The account of the frames that the kernel holds, and taking them back when sockets close.
//!
//! Nothing here runs for a packet. The rings' own indices tell how many frames a device queue has:
//! what was produced into the fill and TX rings, less what was consumed from the RX and completion
//! rings. Which frames those are is worked out only when something closes.
//!
//! The kernel hands nothing back on a close, and a ring cannot be read after it, because the mapping
//! keeps the socket open. So the rings are read just before, and a frame then returns in one of
//! three ways:
//!
//! 1. At once, if it lay in an RX or completion ring.
//! 2. Once the kernel has released the device queue, if it lay in the fill ring or a TX ring.
//! 3. Otherwise no ring of ours names it, as when a driver had it. It is found by elimination: after the
//!    release, at a moment when every other frame is in the pool.
//!
//! Safe code can join a socket to the UMEM without xskit, and that socket takes frames from the fill ring
//! unseen. So a difference between the fill ring's count and the RX rings' may delay a frame's return, and
//! never says which frame it is.

use std::collections::BTreeSet;
use std::mem;
use std::os::fd::AsFd;
use std::sync::atomic::{Ordering, fence};
use std::sync::{Arc, MutexGuard};

use super::Census;
use super::layout::Layout;
use super::pool::Pool;
use super::teardown::{RELEASE_WAIT, RingPeer, Teardown};
use crate::retry;
use crate::ring::{RawSocket, RingMemory};
use crate::sys::abi::Desc;
use crate::sys::mapping::HUGE_PAGE;
use crate::sys::xsk::{self, QueueAddress};

/// How many closed sockets a device queue keeps for the sake of their unsent packets. Each holds a
/// descriptor, so beyond this the oldest is given up.
const MAX_CLOSED_SENDERS: usize = 64;

/// A bound socket, whose registration of the UMEM others can share with `XDP_SHARED_UMEM`.
#[derive(Clone, Debug)]
pub(crate) struct Registration {
    /// The first socket of its device queue, which made the fill and completion rings.
    pub(crate) socket: Arc<RawSocket>,
    /// The real kernel with the device queue's address, or the in-memory one.
    pub(crate) peer: RingPeer,
    /// The mode that the kernel confirmed. A socket that shares the registration inherits this and the
    /// next two.
    pub(crate) zero_copy: bool,
    /// Whether it was bound with `XDP_USE_NEED_WAKEUP`, so that the rings' flags say when to kick.
    pub(crate) need_wakeup: bool,
    /// Whether the kernel took the UMEM with room for TX requests.
    pub(crate) has_metadata: bool,
}

/// Names one open device queue among those of a UMEM.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct AccountId(u64);

/// Every device queue of one UMEM that holds frames, open or closed.
#[derive(Default)]
pub(super) struct Accounts {
    /// The highest id given out. It only grows, so no id names two device queues.
    last_id: u64,
    /// One for each live `DeviceQueue` of the UMEM.
    open: Vec<OpenQueue>,
    /// Those that closed with frames left in the kernel, until the kernel is known to have released them.
    closed: Vec<ClosedQueue>,
    /// Frames that the kernel has let go of, and that no ring named. Never more than the frames
    /// that have no owner, or elimination would take a frame from one.
    released_unnamed: usize,
    /// Frames that a driver took during a bind that failed. It may keep them for good, so they never
    /// return to the pool, not even by elimination.
    written_off: BTreeSet<u32>,
}

impl Accounts {
    /// Lets go of a device queue's descriptors without reading its rings, as a forked child must.
    pub(super) fn forget(&mut self, id: AccountId) {
        self.open.retain(|queue| queue.id != id);
    }
}

/// A device queue that is bound.
///
/// The `u32` counts are modulo 2^32, like the ring indices that they are compared with.
struct OpenQueue {
    id: AccountId,
    registration: Registration,
    /// Only the indices of this ring and the next are read while the device queue is open. Their slots
    /// are read as it closes, and are never written from here.
    fill: RingMemory<u64>,
    comp: RingMemory<u64>,
    /// Oldest first. A socket that only this list refers to has been closed by the user. Each socket that
    /// xskit bound here is either in this list, or in the next two counts.
    sockets: Vec<AccountedSocket>,
    /// The descriptors that were taken from the RX rings of sockets no longer listed.
    gone_rx: u32,
    /// The descriptors that were put in the TX rings of sockets no longer listed.
    gone_tx: u32,
    /// How many sockets with an RX ring were ever listed. It never shrinks.
    rx_rings_ever: usize,
    /// Whether a socket stopped receiving while it may have been in an XSKMAP still. It is never unset.
    may_miss_rx: bool,
    /// Fill frames that were delivered to sockets after the last look at their rings. It never shrinks,
    /// and they still count among the [`rx_frames`](Self::rx_frames).
    missed_rx: usize,
    /// Frames in the TX rings of closed sockets that were given up. They never complete, and still count
    /// among the [`tx_frames`](Self::tx_frames).
    abandoned_tx: usize,
    /// Whether a socket left the list while the kernel still had frames that it sent. It is never unset,
    /// since the count of completions then proves nothing about the TX rings that are left.
    left_while_sending: bool,
}

/// A socket on an open device queue.
struct AccountedSocket {
    /// Keeps the socket open, so that its rings can be read after the user has dropped it.
    socket: Arc<RawSocket>,
    /// How far its RX ring has been emptied, once its `RxQueue` is gone. The ring's own consumer
    /// index then stays put, so that a socket that still gets packets soon has no room for more.
    /// The frames before this index have been taken, each once.
    rx_emptied_to: Option<u32>,
}

/// A device queue whose sockets have closed. The kernel may still use the frames counted here.
struct ClosedQueue {
    id: AccountId,
    /// `None` if nothing could show that the kernel is done with the frames.
    teardown: Option<Teardown>,
    /// The indices of the frames that lay in its fill and TX rings. None of them has another owner.
    named: BTreeSet<u32>,
    /// How many more frames it had. Too low a count only loses frames, and it is never too high.
    unnamed: usize,
}

/// What [`LockedAccounts::reclaim_from_closed`] took from the kernel's side of a device queue.
#[derive(Default)]
pub(crate) struct Reclaimed {
    /// Receive frames, which the fill ring is now short of.
    pub(crate) rx: usize,
    /// Unsent frames, whose completions will never come.
    pub(crate) tx: u32,
    /// Dropping these closes them. That takes milliseconds, so do it after unlocking.
    pub(crate) sockets: Vec<RawSocket>,
}

/// The accounts of one UMEM, locked.
pub(crate) struct LockedAccounts<'a> {
    pub(super) accounts: MutexGuard<'a, Accounts>,
    /// The pool of the same UMEM. Other threads go on using it, since the lock does not cover it.
    pub(super) pool: &'a Pool,
    pub(super) layout: &'a Layout,
    /// How many of the layout's frames are in use.
    pub(super) frames: usize,
}

/// `ahead - behind` for two indices that were read at different moments, and so may have crossed.
fn distance(ahead: u32, behind: u32) -> usize {
    ahead.wrapping_sub(behind).cast_signed().max(0) as usize
}

impl AccountedSocket {
    /// Whether the user has dropped the socket, so that only the account keeps it open.
    fn is_closed(&self) -> bool {
        Arc::strong_count(&self.socket) == 1
    }

    /// How many descriptors have been taken from its RX ring, by the user or by the account.
    fn rx_taken(&self) -> u32 {
        match self.rx_emptied_to {
            Some(index) => index,
            None => self.socket.rx.as_ref().map_or(0, RingMemory::consumed),
        }
    }

    /// Takes the frames that wait in an RX ring whose `RxQueue` is gone.
    fn take_unread(&mut self, layout: &Layout) -> Vec<u32> {
        let Some(rx) = &self.socket.rx else { return Vec::new() };
        let Some(from) = self.rx_emptied_to else { return Vec::new() };
        let to = rx.produced();
        self.rx_emptied_to = Some(to);
        // SAFETY: the kernel leaves produced slots alone until the consumer index passes them.
        let descs = unsafe { rx.copy_slots(from, to) };
        descs.iter().map(|desc| layout.index_of(Layout::flatten(desc.addr))).collect()
    }
}

impl OpenQueue {
    fn tx_rings(&self) -> impl Iterator<Item = &RingMemory<Desc>> {
        self.sockets.iter().filter_map(|entry| entry.socket.tx.as_ref())
    }

    /// The descriptors that were ever taken from its RX rings.
    fn rx_taken(&self) -> u32 {
        self.sockets.iter().map(AccountedSocket::rx_taken).fold(self.gone_rx, u32::wrapping_add)
    }

    /// The descriptors that the kernel ever put in its RX rings, as far as those were seen.
    fn rx_delivered(&self) -> u32 {
        let rings = self.sockets.iter().filter_map(|entry| entry.socket.rx.as_ref());
        rings.map(RingMemory::produced).fold(self.gone_rx, u32::wrapping_add)
    }

    /// Frames given for receiving, and not taken back.
    fn rx_frames(&self) -> usize {
        let taken = self.rx_taken();
        distance(self.fill.produced(), taken)
    }

    /// Frames given for sending, and not taken back.
    fn tx_frames(&self) -> usize {
        let reaped = self.comp.consumed();
        let sent = self.tx_rings().map(RingMemory::produced).fold(self.gone_tx, u32::wrapping_add);
        distance(sent, reaped)
    }

    fn is_sending(&self, socket: &RawSocket) -> bool {
        matches!(self.registration.peer, RingPeer::Kernel(_))
            && xsk::has_skbs_in_flight(socket.as_fd())
    }

    fn has_skbs_in_flight(&self) -> bool {
        self.sockets.iter().any(|entry| self.is_sending(&entry.socket))
    }

    /// Waits a while for the packets that the kernel has taken to complete, and says whether they did.
    fn await_completions(&self) -> bool {
        let are_done = || {
            let taken =
                self.tx_rings().map(RingMemory::consumed).fold(self.gone_tx, u32::wrapping_add);
            distance(taken, self.comp.produced()) == 0 && !self.has_skbs_in_flight()
        };
        retry::until(RELEASE_WAIT, are_done, |&done| done)
    }

    /// Moves the sockets that the user has closed to `reclaimed`, unless they have packets left to send.
    fn remove_closed_sockets(&mut self, reclaimed: &mut Reclaimed) {
        let mut closed = self.sockets.iter().filter(|entry| entry.is_closed()).count();
        for mut entry in mem::take(&mut self.sockets) {
            let was_closed = entry.is_closed();
            // What the last holder of the socket put in its TX ring is seen from here on.
            fence(Ordering::Acquire);
            let unsent = entry.socket.unsent();
            let rx_taken = entry.rx_taken();
            if was_closed && (unsent == 0 || closed > MAX_CLOSED_SENDERS) {
                match Arc::try_unwrap(entry.socket) {
                    Ok(socket) => {
                        let sent = socket.tx.as_ref().map_or(0, RingMemory::produced);
                        self.gone_rx = self.gone_rx.wrapping_add(rx_taken);
                        self.gone_tx = self.gone_tx.wrapping_add(sent);
                        if unsent > 0 || self.is_sending(&socket) {
                            self.left_while_sending = true;
                        }
                        self.abandoned_tx += unsent as usize;
                        reclaimed.tx += unsent;
                        reclaimed.sockets.push(socket);
                        closed = closed.saturating_sub(1);
                        continue;
                    }
                    // Another socket is kicking it just now.
                    Err(socket) => entry.socket = socket,
                }
            }
            self.sockets.push(entry);
        }
    }

    /// Counts the frames that left the fill ring and reached no RX ring that is listed, and says how
    /// many are new. In zero-copy mode they cannot be told from those that the driver has posted.
    fn count_missed_rx(&mut self) -> usize {
        if !self.may_miss_rx || self.registration.zero_copy {
            return 0;
        }
        // After an RX ring overflows, the kernel keeps one frame for the next packet.
        let sample = || distance(self.fill.consumed(), self.rx_delivered()).saturating_sub(1);
        let first = sample();
        if first <= self.missed_rx {
            return 0;
        }
        // Packets on their way between the two rings look missing too, but not for long.
        xsk::await_packets_in_progress();
        let missed = first.min(sample()).max(self.missed_rx);
        let newly_missed = missed - self.missed_rx;
        self.missed_rx = missed;
        newly_missed
    }

    /// An index of the fill ring from which on no frame has come back to us, if one is known.
    ///
    /// The kernel publishes an RX descriptor before the consumer index of the fill slot that it came
    /// from. So a frame that the user already has can still seem to lie in the fill ring.
    fn first_unused_fill_slot(&self) -> Option<u32> {
        let is_current = match self.registration.peer {
            // That the consumer index has caught up with our RX rings proves nothing, since a socket
            // that xskit does not know may have moved it.
            RingPeer::Kernel(_) => xsk::await_packets_in_progress(),
            // The in-memory kernel has no descriptor that such a socket could join.
            RingPeer::Memory(_) => {
                let has_caught_up =
                    self.fill.consumed().wrapping_sub(self.rx_taken()).cast_signed() >= 0;
                !self.registration.zero_copy && self.rx_rings_ever == 1 && has_caught_up
            }
        };
        if is_current { Some(self.fill.consumed()) } else { None }
    }

    /// The frames that wait in the fill ring. The socket may go on receiving into them.
    fn unused_fill_frames(&self) -> Vec<u64> {
        if self.rx_frames() == 0 {
            return Vec::new();
        }
        let Some(from) = self.first_unused_fill_slot() else { return Vec::new() };
        let to = self.fill.produced();
        if !self.registration.zero_copy && distance(from, self.rx_delivered()) > 0 {
            // This lets the frames just before `from` reach an RX ring, where they are found.
            xsk::await_packets_in_progress();
        }
        // SAFETY: the `FillQueue` is gone, and the kernel only reads this ring.
        unsafe { self.fill.copy_slots(from, to) }
    }

    /// The frames that wait in the TX rings, if it is certain that none of them has completed.
    ///
    /// A TX ring's consumer index can lag behind the completions. It does not if every packet before
    /// it has completed, and there are just that many completions.
    fn unsent_frames(&self) -> Vec<u64> {
        // The consumer indices are read first, and only once, so the checks are about these very values.
        let starts: Vec<u32> = self.tx_rings().map(RingMemory::consumed).collect();
        let is_idle = !self.left_while_sending && !self.has_skbs_in_flight();
        let taken = starts.iter().copied().fold(self.gone_tx, u32::wrapping_add);
        if !is_idle || self.comp.produced() != taken {
            return Vec::new();
        }
        let mut addrs = Vec::new();
        for (tx, from) in self.tx_rings().zip(starts) {
            // SAFETY: every `TxQueue` is gone, and the kernel only reads these rings.
            let descs = unsafe { tx.copy_slots(from, tx.produced()) };
            addrs.extend(descs.iter().map(|desc| desc.addr));
        }
        addrs
    }
}

impl ClosedQueue {
    fn is_at(&self, address: &QueueAddress) -> bool {
        self.teardown.as_ref().is_some_and(|teardown| teardown.is_at(address))
    }
}

impl LockedAccounts<'_> {
    fn position(&self, id: AccountId) -> usize {
        self.accounts.open.iter().position(|queue| queue.id == id).expect("the account is open")
    }

    fn get(&mut self, id: AccountId) -> &mut OpenQueue {
        let position = self.position(id);
        &mut self.accounts.open[position]
    }

    /// The registrations that a new socket could share.
    pub(crate) fn registrations(&self) -> impl Iterator<Item = &Registration> {
        self.accounts.open.iter().map(|queue| &queue.registration)
    }

    /// Starts the account of a device queue whose first socket has just been bound.
    ///
    /// # Safety
    ///
    /// The rings are that socket's, and have been given only frames of this UMEM. Every socket that
    /// joins it is [added](Self::add_socket) before it is used.
    pub(crate) unsafe fn open(
        &mut self,
        registration: Registration,
        fill: RingMemory<u64>,
        comp: RingMemory<u64>,
    ) -> AccountId {
        if let RingPeer::Kernel(address) = &registration.peer {
            // The bind shows as much as a probe would, and a process with no capability cannot probe.
            self.take_back(|closed| closed.is_at(address));
        }
        self.accounts.last_id += 1;
        let id = AccountId(self.accounts.last_id);
        let first = Arc::clone(&registration.socket);
        self.accounts.open.push(OpenQueue {
            id,
            registration,
            fill,
            comp,
            sockets: Vec::new(),
            gone_rx: 0,
            gone_tx: 0,
            rx_rings_ever: 0,
            may_miss_rx: false,
            missed_rx: 0,
            abandoned_tx: 0,
            left_while_sending: false,
        });
        self.add_socket(id, first);
        id
    }

    /// Adds a socket that has joined the device queue. It stays open until
    /// [`reclaim_from_closed`](Self::reclaim_from_closed) finds no other reference to it.
    pub(crate) fn add_socket(&mut self, id: AccountId, socket: Arc<RawSocket>) {
        let queue = self.get(id);
        if socket.rx.is_some() {
            queue.rx_rings_ever += 1;
        }
        queue.sockets.push(AccountedSocket { socket, rx_emptied_to: None });
    }

    /// How many of the device queue's sockets have a TX ring.
    pub(crate) fn senders(&mut self, id: AccountId) -> usize {
        self.get(id).tx_rings().count()
    }

    /// Whether the device queue has had more than one socket with an RX ring.
    pub(crate) fn shares_fill_ring(&mut self, id: AccountId) -> bool {
        self.get(id).rx_rings_ever > 1
    }

    /// The frames that the device queue has for receiving, in its rings or with its driver.
    pub(crate) fn rx_frames(&mut self, id: AccountId) -> usize {
        let queue = self.get(id);
        queue.rx_frames().saturating_sub(queue.missed_rx)
    }

    /// Has [`reclaim_from_closed`](Self::reclaim_from_closed) empty the RX ring of `socket` from now on.
    ///
    /// # Safety
    ///
    /// Nothing else consumes from the ring any more.
    pub(crate) unsafe fn close_rx(&mut self, id: AccountId, socket: &RawSocket) {
        for entry in &mut self.get(id).sockets {
            if std::ptr::eq(&*entry.socket, socket) {
                entry.rx_emptied_to = Some(entry.rx_taken());
            }
        }
    }

    /// Has [`count_missed_rx`](Self::count_missed_rx) look for lost frames from now on.
    pub(crate) fn expect_missed_rx(&mut self, id: AccountId) {
        self.get(id).may_miss_rx = true;
    }

    /// Returns the unread packets of closed RX rings to the pool, and hands over the closed sockets
    /// that have nothing left to send.
    pub(crate) fn reclaim_from_closed(&mut self, id: AccountId) -> Reclaimed {
        let Self { pool, layout, .. } = *self;
        let queue = self.get(id);
        let mut reclaimed = Reclaimed::default();
        for entry in &mut queue.sockets {
            let unread = entry.take_unread(layout);
            reclaimed.rx += unread.len();
            pool.put(unread.into_iter());
        }
        queue.remove_closed_sockets(&mut reclaimed);
        reclaimed
    }

    /// Says how many more receive frames have turned out to be lost in closed sockets.
    pub(crate) fn count_missed_rx(&mut self, id: AccountId) -> usize {
        self.get(id).count_missed_rx()
    }

    /// Ends the account of a device queue, just before its sockets close. Naming the frames can take
    /// some milliseconds, which is worth it only if `umem_outlives_queue`. In zero-copy mode only
    /// the first `completions` in the ring count, since a driver can claim too many.
    ///
    /// # Safety
    ///
    /// Nothing on our side uses any of the device queue's rings any more.
    pub(crate) unsafe fn close(
        &mut self,
        id: AccountId,
        completions: u32,
        umem_outlives_queue: bool,
    ) {
        let layout = self.layout;
        let position = self.position(id);
        let mut queue = self.accounts.open.remove(position);
        let held = queue.rx_frames() + queue.tx_frames();
        // A copy-mode skb writes its TX timestamp into its frame as it is freed. Deleting the device
        // releases the queue without waiting for that, so with such an skb left no probe can be trusted.
        let has_timestamps = layout.has_tx_metadata() && !queue.registration.zero_copy;
        let can_be_released = umem_outlives_queue && (!has_timestamps || queue.await_completions());

        // The frames that wait for the kernel can be named now, and return after the release.
        let mut named = BTreeSet::new();
        if umem_outlives_queue {
            let addrs = queue.unused_fill_frames().into_iter().chain(queue.unsent_frames());
            named.extend(addrs.map(|addr| layout.index_of(addr)));
        }

        // The frames that wait for us return at once.
        let from = queue.comp.consumed();
        let claimed =
            if queue.registration.zero_copy { completions } else { queue.comp.occupied() };
        // SAFETY: the `CompQueue` is gone. A driver may have published slots that were never written,
        // and the kernel leaves the others alone until the consumer index passes them.
        let completed = unsafe {
            let written = queue.comp.count_below(from, claimed, layout.address_limit());
            queue.comp.copy_slots(from, from.wrapping_add(written))
        };
        let mut returned: Vec<_> =
            completed.into_iter().map(|addr| layout.index_of(addr)).collect();
        for entry in &mut queue.sockets {
            entry.rx_emptied_to = Some(entry.rx_taken());
            returned.extend(entry.take_unread(layout));
        }
        // A frame can have moved on from the fill or a TX ring since those were read.
        for frame in &returned {
            named.remove(frame);
        }
        let left = held.saturating_sub(returned.len());
        self.pool.put(returned.into_iter());
        if left > 0 {
            let Registration { peer, zero_copy, .. } = queue.registration;
            let teardown = if can_be_released { Some(Teardown::of(peer, zero_copy)) } else { None };
            let unnamed = left.saturating_sub(named.len());
            self.accounts.closed.push(ClosedQueue { id, teardown, named, unnamed });
        }
    }

    /// Gives up the frames at `addrs`, which a driver took during a bind that failed.
    pub(crate) fn write_off(&mut self, addrs: Vec<u64>) {
        self.accounts.written_off.extend(addrs.into_iter().map(|addr| self.layout.index_of(addr)));
    }

    /// How many lost frames a successful bind to `address` would put in the pool.
    pub(crate) fn freed_by_bind(&self, address: &QueueAddress) -> usize {
        let there = self.accounts.closed.iter().filter(|queue| queue.is_at(address));
        there.map(|queue| queue.named.len()).sum()
    }

    /// The releases that closed device queues wait for. Checking one can be slow, so unlock first.
    pub(super) fn awaited(&mut self) -> Vec<(AccountId, Teardown)> {
        let mut awaited = Vec::new();
        for queue in &mut self.accounts.closed {
            if let Some(teardown) = &mut queue.teardown {
                // All start together, so that many queues take no longer than one.
                teardown.start_waiting();
                awaited.push((queue.id, teardown.clone()));
            }
        }
        awaited
    }

    /// Takes back the frames of the closed device queues that are released.
    fn take_back(&mut self, mut is_released: impl FnMut(&ClosedQueue) -> bool) {
        let Accounts { closed, released_unnamed, .. } = &mut *self.accounts;
        for queue in closed.extract_if(.., |queue| is_released(queue)) {
            *released_unnamed += queue.unnamed;
            self.pool.put(queue.named.into_iter());
        }
    }

    /// If the pool has all frames but the unnamed ones, then those are the frames that it lacks.
    fn find_unnamed(&mut self) {
        let Self { pool, layout, frames, .. } = *self;
        let Accounts { released_unnamed, written_off, .. } = &mut *self.accounts;
        let others = frames - written_off.len() - *released_unnamed;
        if *released_unnamed == 0 || pool.free() != others {
            return;
        }
        // Only what is in our hands counts, since another thread may take frames at any moment.
        let taken = pool.take_up_to(frames);
        if taken.len() != others {
            pool.put(taken.into_iter());
            return;
        }
        // No frame has an owner but us, so all of them go to the pool.
        *released_unnamed = 0;
        // A layout has frames that are not in use only where they straddle two huge pages.
        let uses_all = frames == layout.frames as usize;
        let in_use =
            (0..layout.frames).filter(|&frame| uses_all || !layout.straddles(frame, HUGE_PAGE));
        pool.put(in_use.rev().filter(|frame| !written_off.contains(frame)));
    }

    /// Takes back the frames of the device queues that are `released`, and counts those in each place.
    pub(super) fn census(&mut self, released: &[AccountId]) -> Census {
        self.take_back(|closed| released.contains(&closed.id));
        self.find_unnamed();
        let Accounts { open, closed, released_unnamed, written_off, .. } = &*self.accounts;
        let mut kernel = 0;
        let mut lost = released_unnamed + written_off.len();
        for queue in open {
            let held = queue.rx_frames() + queue.tx_frames();
            let out_of_reach = held.min(queue.missed_rx + queue.abandoned_tx);
            kernel += held - out_of_reach;
            lost += out_of_reach;
        }
        for queue in closed {
            lost += queue.named.len() + queue.unnamed;
        }
        let pool = self.pool.free();
        Census { pool, user: self.frames.saturating_sub(pool + kernel + lost), kernel, lost }
    }
}
