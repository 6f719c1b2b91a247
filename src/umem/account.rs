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
use std::os::fd::AsFd;
use std::sync::atomic::{Ordering, fence};
use std::sync::{Arc, MutexGuard};
use std::{iter, mem};

use super::census::Census;
use super::layout::Layout;
use super::pool::{Chain, Pool};
use super::teardown::{RELEASE_WAIT, RingPeer, Teardown};
use crate::retry;
use crate::ring::{RawSocket, RingMemory};
use crate::sys::mapping::HUGE_PAGE;
use crate::sys::xsk::{self, QueueAddress};

/// How many closed sockets a device queue keeps for the sake of their unsent packets. Each holds a
/// descriptor, so beyond this the oldest is given up.
const MAX_CLOSED_SENDERS: usize = 64;

/// A bound socket, whose registration of the UMEM others can share with `XDP_SHARED_UMEM`.
#[derive(Clone, Debug)]
pub(crate) struct Registration {
    pub(crate) socket: Arc<RawSocket>,
    pub(crate) peer: RingPeer,
    /// A socket that shares the registration inherits this and the next two.
    pub(crate) zero_copy: bool,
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
    next_id: u64,
    open: Vec<OpenQueue>,
    closed: Vec<ClosedQueue>,
    /// Frames that the kernel has let go of, and that no ring named. Never more than the frames
    /// that have no owner, or elimination would take a frame from one.
    released_unnamed: usize,
    /// Frames that a driver took during a bind that failed. It may keep them for good.
    written_off: BTreeSet<u32>,
}

impl Accounts {
    /// Lets go of a device queue's descriptors without reading its rings, as a forked child must.
    pub(super) fn forget(&mut self, id: AccountId) {
        self.open.retain(|queue| queue.id != id);
    }
}

/// All counts of slots here are modulo 2^32, like the ring indices that they are compared with.
struct OpenQueue {
    id: AccountId,
    registration: Registration,
    fill: RingMemory<u64>,
    comp: RingMemory<u64>,
    /// Oldest first. A socket that only this list refers to has been closed by the user.
    sockets: Vec<Member>,
    /// What was taken from the RX rings, and put in the TX rings, of sockets no longer listed.
    gone_rx: u32,
    gone_tx: u32,
    rx_rings_ever: usize,
    /// Whether a socket stopped receiving while it may have been in an XSKMAP still.
    may_miss_rx: bool,
    /// Fill frames that were delivered to sockets after the last look at their rings.
    missed_rx: usize,
    /// Frames in the TX rings of closed sockets that were given up.
    abandoned_tx: usize,
    /// Whether a socket left the list while the kernel still had frames that it sent.
    left_while_sending: bool,
}

struct Member {
    socket: Arc<RawSocket>,
    /// How far its RX ring has been emptied, once its `RxQueue` is gone. The ring's own consumer
    /// index then stays put, so that a socket that still gets packets soon has no room for more.
    rx_emptied_to: Option<u32>,
}

struct ClosedQueue {
    id: AccountId,
    /// `None` if nothing could show that the kernel is done with the frames.
    teardown: Option<Teardown>,
    /// The indices of the frames that lay in its fill and TX rings.
    named: BTreeSet<u32>,
    /// How many more frames it had.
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
    pub(super) queues: MutexGuard<'a, Accounts>,
    pub(super) pool: &'a Pool,
    pub(super) layout: &'a Layout,
    /// How many of the layout's frames are in use.
    pub(super) frames: usize,
}

/// `ahead - behind` for two indices that were read at different moments, and so may have crossed.
fn distance(ahead: u32, behind: u32) -> usize {
    ahead.wrapping_sub(behind).cast_signed().max(0) as usize
}

impl Member {
    fn rx_taken(&self) -> u32 {
        self.rx_emptied_to.or(self.socket.rx.as_ref().map(RingMemory::consumed)).unwrap_or(0)
    }

    /// Takes the frames that wait in an RX ring whose `RxQueue` is gone.
    fn take_unread(&mut self, layout: &Layout) -> Vec<u32> {
        let (Some(rx), Some(from)) = (&self.socket.rx, &mut self.rx_emptied_to) else {
            return Vec::new();
        };
        let to = rx.produced();
        // SAFETY: the kernel leaves produced slots alone until the consumer index passes them.
        let descs = unsafe { rx.copy_slots(mem::replace(from, to), to) };
        descs.iter().map(|desc| layout.index_of(Layout::flatten(desc.addr))).collect()
    }
}

impl OpenQueue {
    fn sum(&self, start: u32, index: impl Fn(&Member) -> Option<u32>) -> u32 {
        self.sockets.iter().filter_map(index).fold(start, u32::wrapping_add)
    }

    fn rx_taken(&self) -> u32 {
        self.sum(self.gone_rx, |member| Some(member.rx_taken()))
    }

    fn rx_delivered(&self) -> u32 {
        self.sum(self.gone_rx, |member| member.socket.rx.as_ref().map(RingMemory::produced))
    }

    /// Frames given for receiving, and not taken back.
    fn rx_frames(&self) -> usize {
        let taken = self.rx_taken();
        distance(self.fill.produced(), taken)
    }

    /// Frames given for sending, and not taken back.
    fn tx_frames(&self) -> usize {
        let reaped = self.comp.consumed();
        let produced = |member: &Member| member.socket.tx.as_ref().map(RingMemory::produced);
        distance(self.sum(self.gone_tx, produced), reaped)
    }

    fn is_sending(&self, socket: &RawSocket) -> bool {
        matches!(self.registration.peer, RingPeer::Kernel(_))
            && xsk::has_skbs_in_flight(socket.as_fd())
    }

    fn has_skbs_in_flight(&self) -> bool {
        self.sockets.iter().any(|member| self.is_sending(&member.socket))
    }

    /// Waits a while for the packets that the kernel has taken to complete, and says whether they did.
    fn await_completions(&self) -> bool {
        let consumed = |member: &Member| member.socket.tx.as_ref().map(RingMemory::consumed);
        let are_done = || {
            distance(self.sum(self.gone_tx, consumed), self.comp.produced()) == 0
                && !self.has_skbs_in_flight()
        };
        retry::until(RELEASE_WAIT, are_done, |&done| done)
    }

    /// Moves the sockets that the user has closed to `reclaimed`, unless they have packets left to send.
    fn remove_closed_sockets(&mut self, reclaimed: &mut Reclaimed) {
        let is_closed = |member: &Member| Arc::strong_count(&member.socket) == 1;
        let mut closed = self.sockets.iter().filter(|member| is_closed(member)).count();
        for mut member in mem::take(&mut self.sockets) {
            let was_closed = is_closed(&member);
            // What the last holder of the socket put in its TX ring is seen from here on.
            fence(Ordering::Acquire);
            let (unsent, rx_taken) = (member.socket.unsent(), member.rx_taken());
            if was_closed && (unsent == 0 || closed > MAX_CLOSED_SENDERS) {
                match Arc::try_unwrap(member.socket) {
                    Ok(socket) => {
                        let sent = socket.tx.as_ref().map_or(0, RingMemory::produced);
                        self.gone_rx = self.gone_rx.wrapping_add(rx_taken);
                        self.gone_tx = self.gone_tx.wrapping_add(sent);
                        self.left_while_sending |= unsent > 0 || self.is_sending(&socket);
                        self.abandoned_tx += unsent as usize;
                        reclaimed.tx += unsent;
                        reclaimed.sockets.push(socket);
                        closed = closed.saturating_sub(1);
                        continue;
                    }
                    // Another socket is kicking it just now.
                    Err(socket) => member.socket = socket,
                }
            }
            self.sockets.push(member);
        }
    }

    /// Counts the frames that left the fill ring and reached no RX ring that is listed, and says how
    /// many are new. In zero-copy mode they cannot be told from those that the driver has posted.
    fn count_missed_rx(&mut self) -> usize {
        // After an RX ring overflows, the kernel keeps one frame for the next packet.
        let sample = || distance(self.fill.consumed(), self.rx_delivered()).saturating_sub(1);
        let first = if self.may_miss_rx && !self.registration.zero_copy { sample() } else { 0 };
        if first <= self.missed_rx {
            return 0;
        }
        // Packets on their way between the two rings look missing too, but not for long.
        xsk::await_packets_in_progress();
        let missed = first.min(sample()).max(self.missed_rx);
        missed - mem::replace(&mut self.missed_rx, missed)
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
        is_current.then(|| self.fill.consumed())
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
        let rings = || self.sockets.iter().filter_map(|member| member.socket.tx.as_ref());
        let starts: Vec<u32> = rings().map(RingMemory::consumed).collect();
        let is_idle = !self.left_while_sending && !self.has_skbs_in_flight();
        let taken = starts.iter().copied().fold(self.gone_tx, u32::wrapping_add);
        if !is_idle || self.comp.produced() != taken {
            return Vec::new();
        }
        // SAFETY: every `TxQueue` is gone, and the kernel only reads these rings.
        let descs = rings()
            .zip(starts)
            .flat_map(|(tx, from)| unsafe { tx.copy_slots(from, tx.produced()) });
        descs.map(|desc| desc.addr).collect()
    }
}

impl ClosedQueue {
    fn is_at(&self, address: &QueueAddress) -> bool {
        self.teardown.as_ref().is_some_and(|teardown| teardown.is_at(address))
    }
}

impl LockedAccounts<'_> {
    fn position(&self, id: AccountId) -> usize {
        self.queues.open.iter().position(|queue| queue.id == id).expect("the account is open")
    }

    fn get(&mut self, id: AccountId) -> &mut OpenQueue {
        let position = self.position(id);
        &mut self.queues.open[position]
    }

    /// The registrations that a new socket could share.
    pub(crate) fn registrations(&self) -> impl Iterator<Item = &Registration> {
        self.queues.open.iter().map(|queue| &queue.registration)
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
        self.queues.next_id += 1;
        let (id, first) = (AccountId(self.queues.next_id), Arc::clone(&registration.socket));
        self.queues.open.push(OpenQueue {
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

    /// Adds a socket that has joined the device queue. It stays open until a [`reclaim_from_closed`](Self::reclaim_from_closed)
    /// finds no other reference to it.
    pub(crate) fn add_socket(&mut self, id: AccountId, socket: Arc<RawSocket>) {
        let queue = self.get(id);
        queue.rx_rings_ever += usize::from(socket.rx.is_some());
        queue.sockets.push(Member { socket, rx_emptied_to: None });
    }

    /// How many of the device queue's sockets have a TX ring.
    pub(crate) fn senders(&mut self, id: AccountId) -> usize {
        self.get(id).sockets.iter().filter(|member| member.socket.tx.is_some()).count()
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

    /// Takes over the RX ring of `socket`, which [`reclaim_from_closed`](Self::reclaim_from_closed) empties from now on.
    ///
    /// # Safety
    ///
    /// Nothing else consumes from the ring any more.
    pub(crate) unsafe fn close_rx(&mut self, id: AccountId, socket: &RawSocket) {
        let queue = self.get(id);
        for member in queue.sockets.iter_mut().filter(|it| std::ptr::eq(&*it.socket, socket)) {
            member.rx_emptied_to = Some(member.rx_taken());
        }
    }

    /// Has [`count_missed_rx`](Self::count_missed_rx) look for lost frames from now on.
    pub(crate) fn expect_missed_rx(&mut self, id: AccountId) {
        self.get(id).may_miss_rx = true;
    }

    /// Returns the unread packets of closed RX rings to the pool, and hands over the closed sockets
    /// that have nothing left to send.
    pub(crate) fn reclaim_from_closed(&mut self, id: AccountId) -> Reclaimed {
        let (pool, layout) = (self.pool, self.layout);
        let (queue, mut reclaimed) = (self.get(id), Reclaimed::default());
        for member in &mut queue.sockets {
            pool.put(member.take_unread(layout).into_iter().inspect(|_| reclaimed.rx += 1));
        }
        queue.remove_closed_sockets(&mut reclaimed);
        reclaimed
    }

    /// Says how many more receive frames have turned out to be lost in closed sockets.
    pub(crate) fn count_missed_rx(&mut self, id: AccountId) -> usize {
        self.get(id).count_missed_rx()
    }

    /// Ends the account of a device queue, just before its sockets close. Naming the frames can take
    /// some milliseconds, which is worth it only if the UMEM `umem_outlives_queue`. In zero-copy mode only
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
        let (position, layout) = (self.position(id), self.layout);
        let mut queue = self.queues.open.remove(position);
        let held = queue.rx_frames() + queue.tx_frames();
        // A copy-mode skb writes its TX timestamp into its frame as it is freed. Deleting the device
        // releases the queue without waiting for that, so with such an skb left no probe can be trusted.
        let has_timestamps = layout.has_tx_metadata() && !queue.registration.zero_copy;
        let can_be_released = umem_outlives_queue && (!has_timestamps || queue.await_completions());
        let mut named = BTreeSet::new();
        if umem_outlives_queue {
            let addrs = queue.unused_fill_frames().into_iter().chain(queue.unsent_frames());
            named.extend(addrs.map(|addr| layout.index_of(addr)));
        }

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
        for member in &mut queue.sockets {
            member.rx_emptied_to = Some(member.rx_taken());
            returned.extend(member.take_unread(layout));
        }
        // A frame can have moved on from the fill or a TX ring since those were read.
        returned.iter().for_each(|frame| _ = named.remove(frame));
        let left = held.saturating_sub(returned.len());
        self.pool.put(returned.into_iter());
        if left > 0 {
            let Registration { peer, zero_copy, .. } = queue.registration;
            let teardown = can_be_released.then(|| Teardown::of(peer, zero_copy));
            let unnamed = left.saturating_sub(named.len());
            self.queues.closed.push(ClosedQueue { id, teardown, named, unnamed });
        }
    }

    /// Gives up the frames at `addrs`, which a driver took during a bind that failed.
    pub(crate) fn write_off(&mut self, addrs: Vec<u64>) {
        self.queues.written_off.extend(addrs.into_iter().map(|addr| self.layout.index_of(addr)));
    }

    /// How many lost frames a successful bind to `address` would put in the pool.
    pub(crate) fn freed_by_bind(&self, address: &QueueAddress) -> usize {
        let there = self.queues.closed.iter().filter(|queue| queue.is_at(address));
        there.map(|queue| queue.named.len()).sum()
    }

    /// The releases that closed device queues wait for. Checking one can be slow, so unlock first.
    pub(super) fn awaited(&self) -> Vec<(AccountId, Teardown)> {
        let closed = self.queues.closed.iter();
        closed.filter_map(|queue| Some((queue.id, queue.teardown.clone()?))).collect()
    }

    /// Takes back the frames of the closed device queues that are released.
    fn take_back(&mut self, mut is_released: impl FnMut(&ClosedQueue) -> bool) {
        let Accounts { closed, released_unnamed, .. } = &mut *self.queues;
        for queue in closed.extract_if(.., |queue| is_released(queue)) {
            *released_unnamed += queue.unnamed;
            self.pool.put(queue.named.into_iter());
        }
    }

    /// If the pool has all frames but the unnamed ones, then those are the frames that it lacks.
    fn find_unnamed(&mut self) {
        let Self { pool, layout, frames, .. } = *self;
        let Accounts { released_unnamed, written_off, .. } = &mut *self.queues;
        let others = frames - written_off.len() - *released_unnamed;
        if *released_unnamed == 0 || pool.free() != others {
            return;
        }
        // Only what is in our hands counts, since another thread may take frames at any moment.
        let mut chain = Chain::default();
        let taken: Vec<_> = iter::from_fn(|| {
            pool.replenish(&mut chain);
            pool.unlink(&mut chain)
        })
        .take(frames)
        .collect();
        if taken.len() != others {
            return pool.put(taken.into_iter());
        }
        *released_unnamed = 0;
        // A layout has frames that are not in use only where they straddle two huge pages.
        let uses_all = frames == layout.frames as usize;
        let in_use = (0..layout.frames).filter(|&it| uses_all || !layout.straddles(it, HUGE_PAGE));
        pool.put(in_use.rev().filter(|frame| !written_off.contains(frame)));
    }

    /// Takes back the frames of the device queues that are `released`, and counts those in each place.
    pub(super) fn census(&mut self, released: &[AccountId]) -> Census {
        self.take_back(|closed| released.contains(&closed.id));
        self.find_unnamed();
        let Accounts { open, closed, released_unnamed, written_off, .. } = &*self.queues;
        let (mut kernel, mut lost) = (0, released_unnamed + written_off.len());
        for queue in open {
            let held = queue.rx_frames() + queue.tx_frames();
            let out_of_reach = held.min(queue.missed_rx + queue.abandoned_tx);
            (kernel, lost) = (kernel + held - out_of_reach, lost + out_of_reach);
        }
        lost += closed.iter().map(|queue| queue.named.len() + queue.unnamed).sum::<usize>();
        let pool = self.pool.free();
        Census { pool, user: self.frames.saturating_sub(pool + kernel + lost), kernel, lost }
    }
}
