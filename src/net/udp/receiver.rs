//! Receiving from a socket's queues and from its kernel socket, in turns.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;
use std::{io, mem};

use super::datagrams::{Datagrams, Note};
use super::envelope::Arrival;
use super::inlet::Inlet;
use super::kernel::{Kernel, Turns};
use super::pace::{Burst, Pace};
use super::settings::Listener;
use super::statistics::{LaneCounts, count};
use super::waiters::Waiters;
use crate::async_socket::{Until, Watchlist};
use crate::error::{ErrorKind, Fixed};
use crate::route::Reader;
use crate::socket::Retry;
use crate::umem::Packet;

/// A receiver that never waits looks at the kernel sockets once in this many batches.
const BATCHES_PER_LOOK: u32 = 32;
/// After this many bad packets in a row, other tasks get a turn.
const MOST_DROPS: usize = 4096;
/// The first pause of a receiver that has no frames to give the kernel.
const SHORTEST_PAUSE: Duration = Duration::from_micros(20);

const UNSENT: Fixed = Fixed {
    kind: ErrorKind::BatchNotEmpty,
    operation: "receive",
    reason: "the batch has replies that were not sent",
    remedy: "call `send_batch` or `clear` first",
};

const GONE: Fixed = Fixed {
    kind: ErrorKind::DeviceGone,
    operation: "receive",
    reason: "the interface was deleted, or moved to another network namespace",
    remedy: "bind again when it is back, or bind with `fast_path(Want::Preferred)`",
};

const STOPPED: Fixed = Fixed {
    kind: ErrorKind::Stopped,
    operation: "receive",
    reason: "the socket was drained or taken over, and has given all that it held",
    remedy: "send the last answers, and drop it",
};

#[derive(Debug)]
pub(in crate::net) struct Receiver {
    pub(super) sources: Sources,
    /// A received batch, for the calls that take one datagram at a time.
    inbox: Datagrams,
    /// How many datagrams at the front of the inbox were given out.
    read: usize,
    /// What was in the rings of sockets that have closed. Each becomes the inbox in turn.
    leftovers: VecDeque<Datagrams>,
    burst: Arc<Burst>,
}

/// Where datagrams come from: an AF_XDP socket on each queue, and the kernel sockets.
#[derive(Debug)]
pub(super) struct Sources {
    inlets: Vec<Inlet>,
    /// There is one once there has been an inlet.
    pub(super) routes: Option<Reader>,
    /// The sockets of `inlets`, and the events of `turns`.
    pub(super) watchlist: Arc<Watchlist>,
    listener: Listener,
    /// The source to ask first: an index into `inlets`, or their number for the kernel sockets.
    /// Beyond that it means 0.
    next_source: usize,
    turns: Turns,
    /// It wraps around.
    batches: u32,
    pub(super) pace: Pace,
    retry: Retry,
    /// One that was met while only looking whether there is something to receive.
    pub(super) error: Option<io::Error>,
    /// Set once a socket that requires its fast path has lost it.
    pub(super) is_dead: bool,
    /// Set once receiving is to end: how many more datagrams may come from the kernel sockets.
    allowance: Option<usize>,
    /// Whether it has waited since it last got a datagram.
    has_waited: bool,
    kernel: Arc<Kernel>,
    waiters: Arc<Waiters>,
    counters: Arc<LaneCounts>,
}

impl Receiver {
    pub(super) fn new(
        listener: Listener,
        inbox: Datagrams,
        (delay, burst): (Duration, Arc<Burst>),
        kernel: Arc<Kernel>,
        waiters: Arc<Waiters>,
        counters: Arc<LaneCounts>,
    ) -> io::Result<Self> {
        let turns = Turns::new(&kernel)?;
        let sources = Sources {
            inlets: Vec::new(),
            routes: None,
            watchlist: Watchlist::new(Vec::new(), Arc::clone(&turns.events)),
            listener,
            next_source: 0,
            turns,
            batches: 0,
            pace: Pace::new(delay, 0, 0),
            retry: Retry::default(),
            error: None,
            is_dead: false,
            allowance: None,
            has_waited: false,
            kernel,
            waiters,
            counters,
        };
        Ok(Self { sources, inbox, read: 0, leftovers: VecDeque::new(), burst })
    }

    /// Whether the inbox has a datagram, if need be from the leftovers.
    #[inline]
    fn has_unread(&mut self) -> bool {
        if self.read == self.inbox.len() {
            let Some(next) = self.leftovers.pop_front() else { return false };
            (self.inbox, self.read) = (next, 0);
        }
        true
    }

    /// Removes the inlets on the interfaces for which `is_lost` holds, and keeps their datagrams.
    pub(super) fn take_inlets(&mut self, is_lost: impl Fn(u32) -> bool) -> Vec<Inlet> {
        let remove =
            |all: &mut Vec<Inlet>| all.extract_if(.., |it| is_lost(it.interface)).collect();
        let mut inlets: Vec<_> = self.sources.change_inlets(remove);
        let Sources { routes: Some(routes), listener, counters, .. } = &self.sources else {
            return inlets;
        };
        for inlet in &mut inlets {
            // Only what waits now, in case packets still come.
            let capacity = self.inbox.frames.capacity();
            for _ in 0..inlet.socket.info.occupancy().rx.div_ceil(capacity) {
                let mut batch = Datagrams::new(inlet.socket.batch(capacity));
                inlet.recv(&mut batch, listener, routes, counters);
                self.leftovers.extend(Some(batch).filter(|batch| !batch.is_empty()));
            }
        }
        inlets
    }

    /// The next datagram, which stays until [`advance`](Self::advance).
    #[inline]
    pub(in crate::net) fn peek(&mut self) -> io::Result<Option<(&[u8], &Arrival)>> {
        if !self.has_unread() {
            self.read = 0;
            self.sources.fetch(&mut self.inbox)?;
        }
        Ok(self.inbox.get(self.read))
    }

    #[inline]
    pub(in crate::net) fn advance(&mut self) {
        self.read += 1;
        let goes_on = self.sources.pace.is_dense && self.read < self.inbox.len();
        self.burst.goes_on.store(goes_on, Ordering::Relaxed);
    }

    /// Whether [`peek`](Self::peek) has a datagram at hand.
    #[cfg(feature = "quinn-0_11")]
    pub(in crate::net) fn has_more(&self) -> bool {
        self.read < self.inbox.len()
    }

    /// Copies as much of the next datagram as fits, and says how much.
    #[inline]
    pub(super) fn copy(
        &mut self,
        buffer: &mut [u8],
        takes: bool,
    ) -> io::Result<Option<(usize, Arrival)>> {
        let Some((payload, &arrival)) = self.peek()? else { return Ok(None) };
        let len = payload.len().min(buffer.len());
        buffer[..len].copy_from_slice(&payload[..len]);
        if takes {
            self.advance();
        }
        Ok(Some((len, arrival)))
    }

    /// `Some` if the next call will give a datagram or an error.
    pub(super) fn readiness(&mut self) -> Option<()> {
        match self.peek() {
            Ok(found) => found.map(drop),
            Err(error) => {
                self.sources.error = Some(error);
                Some(())
            }
        }
    }

    #[inline]
    pub(super) fn recv_batch(&mut self, batch: &mut Datagrams) -> io::Result<Option<usize>> {
        if batch.has_unsent() {
            return Err(UNSENT.error().into());
        }
        if !self.has_unread() {
            self.sources.fetch(batch)?;
        } else {
            self.move_inbox(batch)?;
        }
        Ok(Some(batch.len()).filter(|&len| len > 0))
    }

    #[cold]
    fn move_inbox(&mut self, batch: &mut Datagrams) -> io::Result<()> {
        self.burst.goes_on.store(false, Ordering::Relaxed);
        batch.notes.clear();
        batch.frames.clear_for(self.inbox.frames.region());
        let moved = if self.inbox.frames.is_empty() {
            mem::swap(&mut self.inbox.spill, &mut batch.spill);
            1
        } else {
            let mut places = 0..;
            let is_unread = |_: &mut Packet<'_>| places.next() >= Some(self.read);
            self.inbox.frames.move_if(&mut batch.frames, is_unread)?
        };
        batch.notes.extend(self.inbox.notes.drain(self.read..self.read + moved));
        Ok(())
    }

    /// Gives the inbox's frames back, read or not.
    pub(super) fn discard_inbox(&mut self) {
        self.leftovers.clear();
        self.inbox.clear();
        self.read = 0;
    }
}

impl Sources {
    /// Has `change` add or remove inlets, and those who wait start again.
    pub(super) fn change_inlets<T>(&mut self, change: impl FnOnce(&mut Vec<Inlet>) -> T) -> T {
        let result = change(&mut self.inlets);
        let sockets: Vec<_> = self.inlets.iter().map(|it| Arc::clone(&it.socket.info)).collect();
        let room = sockets.iter().map(|socket| socket.rx_room()).min();
        self.pace = Pace::new(self.pace.delay(), sockets.len(), room.unwrap_or(0));
        self.watchlist = Watchlist::new(sockets, Arc::clone(&self.turns.events));
        self.waiters.wake_any();
        result
    }

    /// Has receiving fail once the kernel sockets are empty, or have given `allowance` more datagrams.
    pub(super) fn end(&mut self, allowance: usize) {
        self.allowance.get_or_insert(allowance);
        self.change_inlets(|_| {});
    }

    pub(super) fn set_listener(&mut self, listener: Listener) {
        // The kernel too keeps what it had queued.
        if mem::replace(&mut self.listener, listener).peer != self.listener.peer {
            self.inlets.iter_mut().for_each(|it| it.admitted = it.socket.info.occupancy().rx);
        }
    }

    /// Discards what `batch` has, and fills it from the first source, in turn, that has something.
    #[inline]
    fn fetch(&mut self, batch: &mut Datagrams) -> io::Result<()> {
        // The source before `next_source` gave the last packets, so its fill ring is short of frames.
        if let Some(inlet) = self.inlets.get_mut(self.next_source.wrapping_sub(1)) {
            inlet.recycle(batch);
        }
        batch.clear();
        if let Some(error) = self.error.take() {
            return Err(error);
        }
        self.batches = self.batches.wrapping_add(1);
        if self.watchlist.take_event() || self.batches.is_multiple_of(BATCHES_PER_LOOK) {
            self.turns.look();
        }
        if self.pace.is_resting() {
            return self.fetch_from_kernel(batch);
        }
        let (mut empty, mut dropped) = (0, 0);
        while empty <= self.inlets.len() && dropped < MOST_DROPS {
            let source = if self.next_source > self.inlets.len() { 0 } else { self.next_source };
            self.next_source = source + 1;
            let packets = match (self.inlets.get_mut(source), &self.routes) {
                (Some(inlet), Some(routes)) if inlet.is_due() => {
                    inlet.recv(batch, &self.listener, routes, &self.counters)
                }
                (Some(_), _) => 0,
                (None, _) => self.fetch_from_kernel(batch).map(|()| 0)?,
            };
            if source < self.inlets.len() {
                self.pace.note(packets, packets == batch.frames.capacity());
            }
            if !batch.is_empty() {
                self.retry = Retry::default();
                if mem::take(&mut self.has_waited) {
                    count(&self.counters.wakeups, 1);
                }
                // No event will tell them of the rest of the batch.
                self.waiters.wake_any();
                return Ok(());
            }
            (empty, dropped) = (if packets == 0 { empty + 1 } else { 0 }, dropped + packets);
        }
        match &mut self.allowance {
            Some(allowance) => {
                *allowance = 0;
                self.waiters.wake_any();
                Err(STOPPED.error().into())
            }
            None if self.is_dead => Err(GONE.error().into()),
            None => Ok(()),
        }
    }

    #[inline]
    fn fetch_from_kernel(&mut self, batch: &mut Datagrams) -> io::Result<()> {
        match &mut self.allowance {
            Some(0) => return Ok(()),
            Some(allowance) => {
                *allowance -= 1;
                self.turns.look();
            }
            None => {}
        }
        let received = self.turns.recv(&self.kernel, &mut batch.spill.buffer);
        if !matches!(received, Ok(None)) {
            // No event will tell them of the next datagram.
            self.waiters.wake_any();
        }
        if let Some((len, arrival)) = received? {
            count(&self.counters.received_via_kernel, 1);
            self.counters.received.add(1, len);
            batch.spill.len = len;
            batch.notes.push(Note { arrival, departure: None });
        }
        Ok(())
    }

    /// How to wait, now that nothing was found.
    pub(super) fn until(&mut self) -> Until {
        self.has_waited = true;
        if let Some(nap) = self.pace.nap() {
            Until::Nap(nap)
        } else if self.inlets.iter().any(|inlet| inlet.socket.info.is_readable()) {
            // An event may not come again for packets that were left behind bad ones.
            Until::Packet(Some(Duration::from_nanos(1)))
        } else {
            let is_starved = self.inlets.iter().any(|inlet| inlet.socket.lacks_frames());
            Until::Packet(is_starved.then(|| self.retry.next_pause().max(SHORTEST_PAUSE)))
        }
    }
}
