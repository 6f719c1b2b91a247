//! Receiving from a socket's queues and from its kernel socket, in turns.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;
use std::{io, mem};

use super::addressing::Arrival;
use super::counters::{LaneCounts, count};
use super::datagrams::{Datagrams, Note};
use super::kernel::{Kernel, ReadySockets};
use super::pace::{Burst, RxPacer};
use super::rx_half::RxHalf;
use super::settings::Listening;
use super::waiters::Waiters;
use crate::error::{ErrorKind, Fixed};
use crate::host::route::RouteReader;
use crate::umem::Packet;
use crate::wait::Backoff;
use crate::wait::{Until, WaitSet};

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
    rx_halves: Vec<RxHalf>,
    /// There is one once there has been an RX half.
    pub(super) routes: Option<RouteReader>,
    /// The sockets of `rx_halves`, and the events of `ready`.
    pub(super) wait_set: Arc<WaitSet>,
    listener: Listening,
    /// The source to ask first: an index into `rx_halves`, or their number for the kernel sockets.
    /// Beyond that it means 0.
    next_source: usize,
    ready: ReadySockets,
    /// It wraps around.
    batches: u32,
    pub(super) pace: RxPacer,
    backoff: Backoff,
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
        listener: Listening,
        inbox: Datagrams,
        (delay, burst): (Duration, Arc<Burst>),
        kernel: Arc<Kernel>,
        waiters: Arc<Waiters>,
        counters: Arc<LaneCounts>,
    ) -> io::Result<Self> {
        let ready = ReadySockets::new(&kernel)?;
        let sources = Sources {
            rx_halves: Vec::new(),
            routes: None,
            wait_set: WaitSet::new(Vec::new(), Some(Arc::clone(&ready.events))),
            listener,
            next_source: 0,
            ready,
            batches: 0,
            pace: RxPacer::new(delay, 0, 0),
            backoff: Backoff::default(),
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

    /// Removes the RX halves on the interfaces for which `is_lost` holds, and keeps their datagrams.
    pub(super) fn take_rx_halves(&mut self, is_lost: impl Fn(u32) -> bool) -> Vec<RxHalf> {
        let remove =
            |all: &mut Vec<RxHalf>| all.extract_if(.., |half| is_lost(half.interface)).collect();
        let mut rx_halves: Vec<_> = self.sources.change_rx_halves(remove);
        let Sources { routes: Some(routes), listener, counters, .. } = &self.sources else {
            return rx_halves;
        };
        for rx_half in &mut rx_halves {
            // Only what waits now, in case packets still come.
            let capacity = self.inbox.frames.capacity();
            for _ in 0..rx_half.socket.info.occupancy().rx.div_ceil(capacity) {
                let mut batch = Datagrams::new(rx_half.socket.batch(capacity));
                rx_half.recv(&mut batch, listener, routes, counters);
                self.leftovers.extend(Some(batch).filter(|batch| !batch.is_empty()));
            }
        }
        rx_halves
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
    /// Has `change` add or remove RX halves, and those who wait start again.
    pub(super) fn change_rx_halves<T>(&mut self, change: impl FnOnce(&mut Vec<RxHalf>) -> T) -> T {
        let result = change(&mut self.rx_halves);
        let sockets: Vec<_> =
            self.rx_halves.iter().map(|half| Arc::clone(&half.socket.info)).collect();
        let room = sockets.iter().map(|socket| socket.rx_room()).min();
        self.pace = RxPacer::new(self.pace.delay(), sockets.len(), room.unwrap_or(0));
        self.wait_set = WaitSet::new(sockets, Some(Arc::clone(&self.ready.events)));
        self.waiters.wake_any();
        result
    }

    /// Has receiving fail once the kernel sockets are empty, or have given `allowance` more datagrams.
    pub(super) fn end(&mut self, allowance: usize) {
        self.allowance.get_or_insert(allowance);
        self.change_rx_halves(|_| {});
    }

    pub(super) fn set_listener(&mut self, listener: Listening) {
        // The kernel too keeps what it had queued.
        if mem::replace(&mut self.listener, listener).peer != self.listener.peer {
            for half in self.rx_halves.iter_mut() {
                half.admitted = half.socket.info.occupancy().rx;
            }
        }
    }

    /// Discards what `batch` has, and fills it from the first source, in turn, that has something.
    #[inline]
    fn fetch(&mut self, batch: &mut Datagrams) -> io::Result<()> {
        // The source before `next_source` gave the last packets, so its fill ring is short of frames.
        if let Some(rx_half) = self.rx_halves.get_mut(self.next_source.wrapping_sub(1)) {
            rx_half.recycle(batch);
        }
        batch.clear();
        if let Some(error) = self.error.take() {
            return Err(error);
        }
        self.batches = self.batches.wrapping_add(1);
        if self.wait_set.take_event() || self.batches.is_multiple_of(BATCHES_PER_LOOK) {
            self.ready.look();
        }
        if self.pace.is_resting() {
            return self.fetch_from_kernel(batch);
        }
        let mut empty = 0;
        let mut dropped = 0;
        while empty <= self.rx_halves.len() && dropped < MOST_DROPS {
            let source = if self.next_source > self.rx_halves.len() { 0 } else { self.next_source };
            self.next_source = source + 1;
            let packets = match (self.rx_halves.get_mut(source), &self.routes) {
                (Some(rx_half), Some(routes)) if rx_half.is_due() => {
                    rx_half.recv(batch, &self.listener, routes, &self.counters)
                }
                (Some(_), _) => 0,
                (None, _) => self.fetch_from_kernel(batch).map(|()| 0)?,
            };
            if source < self.rx_halves.len() {
                self.pace.note(packets, packets == batch.frames.capacity());
            }
            if !batch.is_empty() {
                self.backoff = Backoff::default();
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
                self.ready.look();
            }
            None => {}
        }
        let received = self.ready.recv(&self.kernel, &mut batch.spill.buffer);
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
        } else if self.rx_halves.iter().any(|rx_half| rx_half.socket.info.is_readable()) {
            // An event may not come again for packets that were left behind bad ones.
            Until::Packet(Some(Duration::ZERO))
        } else {
            let is_starved = self.rx_halves.iter().any(|rx_half| rx_half.socket.lacks_frames());
            Until::Packet(is_starved.then(|| self.backoff.next_pause().max(SHORTEST_PAUSE)))
        }
    }
}
