//! A datagram's way in: from the socket's inbox, or else from the rings and the kernel socket in turn.
//!
//! A call that finds nothing enters the socket's list of waiters. The leader of that list watches the kernel socket,
//! and enters the list of each group of rings. The leader of a group's list watches those rings for all sockets.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Poll, Waker, ready};

use super::counters::count;
use super::datagrams::Datagrams;
use super::endpoint::{Endpoint, Handle};
use super::inbox::Inbox;
use super::kernel::KernelReader;
use super::stack::{Backends, QueueGroup, Reader, Stack};
use super::waiters::{Ticket, Waiters};
use crate::error::{ErrorKind, Fixed, Result};
use crate::lock::{Guard, Lock};
use crate::sys::messages::{MOST_MESSAGES, ReceiveBuffer};
use crate::wait::{self, Until, WaitSet};

/// A receiver that never waits hears of no event. So it reads the kernel socket once in this many fetches, or after
/// this many datagrams from an inbox that never runs empty.
const FETCHES_PER_KERNEL_READ: u32 = 32;
const TAKEN_PER_KERNEL_READ: u32 = 1024;
/// After this many packets for other sockets, a call that can wait lets their tasks run.
const MOST_FOR_OTHERS: usize = 192;
/// One that cannot goes on, since its own datagram may be behind them.
const MOST_FOR_OTHERS_AT_ONCE: usize = 1 << 14;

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

/// What a receiving call does with datagrams: a closure on the inbox, or a batch.
pub(in crate::net) trait Taker {
    type Output;

    /// It gives something whenever the inbox [is ready](Inbox::is_ready).
    fn take(&mut self, inbox: &mut Inbox) -> io::Result<Option<Self::Output>>;

    /// Comes before each try.
    #[inline]
    fn prepare(&mut self) -> io::Result<()> {
        Ok(())
    }

    /// The batch to lend datagrams to in place.
    #[inline]
    fn batch(&mut self) -> Option<&mut Datagrams> {
        None
    }

    /// The output, if that batch has any.
    #[inline]
    fn lent(&self) -> Option<Self::Output> {
        None
    }
}

/// Carries out the waits of one call. Each method is ready if the call is to look again at once.
pub(super) trait Watcher {
    fn waker(&self) -> &Waker;

    fn is_stopping(&self) -> bool {
        false
    }

    fn watch_rings(
        &mut self,
        group: &QueueGroup,
        backends: &mut Backends,
        until: Until,
    ) -> Poll<Result<()>>;

    fn watch_kernel(&mut self, set: &Arc<WaitSet>, until: Until) -> Poll<Result<()>>;
}

/// One call's place among the socket's waiters, which it leaves when this is dropped.
#[derive(Debug)]
pub(super) struct Wait<'a> {
    handle: &'a Handle,
    /// `None` for a `poll_` call. That uses the inbox's ticket, which stays while the call is pending.
    ticket: Option<Ticket>,
    has_entered: bool,
}

/// Where one socket's datagrams come from.
#[derive(Debug, Default)]
pub(super) struct Receiver {
    rings: Vec<Rings>,
    /// `None` once the socket has closed.
    pub(super) kernel: Option<KernelReader>,
    /// Its place among the endpoint's `siblings`.
    sibling_ticket: Ticket,
    /// Whether the rings have given it a datagram since the kernel socket last had an event.
    is_fed_by_rings: bool,
    /// The source to ask first: an index into `rings`, or their number for the kernel socket. Beyond that it means 0.
    next_source: usize,
    /// Since the kernel socket was last read.
    fetches: u32,
    /// Set once a socket that requires its fast path has lost it.
    is_dead: bool,
    /// Set once receiving is to end: how many more datagrams may come from the kernel sockets.
    allowance: Option<usize>,
}

/// The queues that a socket hears on one stack.
#[derive(Debug)]
struct Rings {
    group: Arc<QueueGroup>,
    stack: Arc<Stack>,
    ticket: Ticket,
}

impl<T, F: FnMut(&mut Inbox) -> io::Result<Option<T>>> Taker for F {
    type Output = T;

    #[inline(always)]
    fn take(&mut self, inbox: &mut Inbox) -> io::Result<Option<T>> {
        self(inbox)
    }
}

/// Fills a batch, and gives its length.
pub(super) struct IntoBatch<'a>(pub(super) &'a mut Datagrams);

impl Taker for IntoBatch<'_> {
    type Output = usize;

    #[inline]
    fn take(&mut self, inbox: &mut Inbox) -> io::Result<Option<usize>> {
        self.0.fill_from(inbox)?;
        Ok(self.lent())
    }

    #[inline]
    fn prepare(&mut self) -> io::Result<()> {
        if self.0.has_unsent() {
            return Err(UNSENT.error().into());
        }
        self.0.clear();
        Ok(())
    }

    #[inline]
    fn batch(&mut self) -> Option<&mut Datagrams> {
        Some(self.0)
    }

    #[inline]
    fn lent(&self) -> Option<usize> {
        Some(self.0.len()).filter(|&len| len > 0)
    }
}

impl Handle {
    /// Takes what is there, and never waits. Unless it `may_rest`, `None` means that nothing waits anywhere.
    #[inline]
    pub(super) fn receive_now<T: Taker>(
        &self,
        taker: &mut T,
        may_rest: bool,
    ) -> io::Result<Option<T::Output>> {
        self.endpoint.catch_up()?;
        taker.prepare()?;
        loop {
            if let Some(output) = self.take_from_inbox(taker, |_| {})? {
                return Ok(Some(output));
            }
            let mut receiver = self.socket.receiver.lock();
            if !receiver.fetch(self, taker.batch(), may_rest) {
                if may_rest {
                    return Ok(None);
                }
                // With no wait, nothing else tells of the kernel socket's datagrams.
                receiver.read_kernel_anyway(self, taker.batch());
                // Another reader may also have moved one from a ring meanwhile.
                if !self.socket.inbox.lock().is_ready() {
                    return Ok(None);
                }
            }
            if let Some(output) = taker.lent() {
                return Ok(Some(output));
            }
        }
    }

    #[inline(always)]
    fn take_from_inbox<T: Taker>(
        &self,
        taker: &mut T,
        prepare: impl FnOnce(&mut Inbox),
    ) -> io::Result<Option<T::Output>> {
        let mut inbox = self.socket.inbox.lock();
        prepare(&mut inbox);
        if !inbox.is_ready() {
            return Ok(None);
        }
        // Another reader may have brought only the start of a burst. A long rest is better lent in place.
        if let Some(batch) = taker.batch()
            && let Some(len) = inbox.len_after_ring()
            && len < batch.frames.capacity()
        {
            drop(inbox);
            for Rings { group, stack, .. } in &self.socket.receiver.lock().rings {
                group.empty_if_few(stack, batch.frames.capacity() - len);
            }
            inbox = self.socket.inbox.lock();
        }
        let output = taker.take(&mut inbox);
        if inbox.taken.wrapping_sub(inbox.taken_at_last_read) >= TAKEN_PER_KERNEL_READ {
            inbox.taken_at_last_read = inbox.taken;
            drop(inbox);
            self.socket.receiver.lock().read_kernel_anyway(self, None);
        }
        output
    }

    /// For a future, or a blocking call.
    #[inline]
    pub(super) fn wait(&self) -> Wait<'_> {
        Wait { handle: self, ticket: Some(Ticket::default()), has_entered: false }
    }

    #[inline]
    pub(super) fn wait_for_poll(&self) -> Wait<'_> {
        Wait { handle: self, ticket: None, has_entered: false }
    }
}

/// The socket's waiters, and the ticket that a call has among them.
#[inline]
fn place_of<'a>(
    inbox: &'a mut Inbox,
    own: &'a mut Option<Ticket>,
) -> (&'a mut Waiters, &'a mut Ticket) {
    (&mut inbox.waiters, own.as_mut().unwrap_or(&mut inbox.poll_ticket))
}

impl Wait<'_> {
    #[inline]
    pub(super) fn poll<T: Taker>(
        &mut self,
        watcher: &mut impl Watcher,
        taker: &mut T,
    ) -> Poll<io::Result<T::Output>> {
        let result = ready!(self.poll_in_place(watcher, taker));
        if self.has_entered {
            count(&self.handle.socket.counts.wakeups, 1);
            self.leave();
        }
        Poll::Ready(result)
    }

    #[inline(always)]
    fn poll_in_place<T: Taker>(
        &mut self,
        watcher: &mut impl Watcher,
        taker: &mut T,
    ) -> Poll<io::Result<T::Output>> {
        let handle = self.handle;
        handle.endpoint.catch_up()?;
        taker.prepare()?;
        loop {
            let note_awake = |inbox: &mut Inbox| {
                let (waiters, ticket) = place_of(inbox, &mut self.ticket);
                self.has_entered = ticket.is_held();
                waiters.note_awake(ticket, watcher.waker());
            };
            if let Some(output) = handle.take_from_inbox(taker, note_awake)? {
                return Poll::Ready(Ok(output));
            }
            let mut receiver = handle.socket.receiver.lock();
            if receiver.fetch(handle, taker.batch(), true) {
                if let Some(output) = taker.lent() {
                    return Poll::Ready(Ok(output));
                }
            } else if watcher.is_stopping() {
                return Poll::Ready(Err(wait::STOPPED.error().into()));
            } else {
                ready!(self.enter(receiver, watcher))?;
            }
        }
    }

    /// Goes to sleep, unless something has come meanwhile.
    fn enter(
        &mut self,
        mut receiver: Guard<'_, Receiver>,
        watcher: &mut impl Watcher,
    ) -> Poll<Result<()>> {
        let Handle { socket, endpoint, kernel, .. } = self.handle;
        let mut inbox = socket.inbox.lock();
        if std::mem::take(&mut inbox.must_read_kernel) {
            drop(inbox);
            receiver.read_kernel_anyway(self.handle, None);
            return Poll::Ready(Ok(()));
        }
        if inbox.is_ready() {
            return Poll::Ready(Ok(()));
        }
        let (waiters, ticket) = place_of(&mut inbox, &mut self.ticket);
        let mut is_leader = waiters.enter(ticket, watcher.waker());
        self.has_entered = true;
        drop(inbox);
        if is_leader {
            if receiver.watch_rings(watcher)?.is_ready() {
                return Poll::Ready(Ok(()));
            }
            is_leader = receiver.leads_siblings(endpoint, watcher.waker());
            if receiver.watch_kernel(watcher, is_leader)?.is_ready() {
                return Poll::Ready(Ok(()));
            }
        }
        drop(receiver);
        if !is_leader {
            endpoint.namespace.watchdog.watch_followers(endpoint, kernel);
        }
        Poll::Pending
    }

    /// If the call leads, another takes its place. If none sleeps now, the socket leaves its other lists too.
    fn leave(&mut self) {
        self.has_entered = false;
        let Handle { socket, endpoint, .. } = self.handle;
        if endpoint.is_inherited() {
            return;
        }
        // No call enters while this is locked.
        let mut receiver = socket.receiver.lock();
        let mut inbox = socket.inbox.lock();
        // Another task may be waiting with the ticket of the `poll_` calls.
        if self.ticket.is_none() && inbox.waiters.is_asleep(&inbox.poll_ticket) {
            return;
        }
        let (waiters, ticket) = place_of(&mut inbox, &mut self.ticket);
        waiters.leave(ticket);
        // A call that is awake may never come back, and enters the lists again if it does.
        if !waiters.has_sleepers() {
            drop(inbox);
            receiver.leave_lists(endpoint);
        }
    }
}

impl Drop for Wait<'_> {
    #[inline]
    fn drop(&mut self) {
        if self.has_entered && self.ticket.is_some() {
            self.leave();
        }
    }
}

impl Rings {
    fn leave(&mut self) {
        if self.ticket.is_held() {
            let mut state = self.group.state.lock();
            state.waiters.leave(&mut self.ticket);
            // A worker that went on watching would keep the rings open.
            if state.waiters.is_empty() {
                state.backends.local.cancel();
            }
        }
    }
}

impl Receiver {
    pub(super) fn new(kernel: KernelReader) -> Self {
        Self { kernel: Some(kernel), ..Self::default() }
    }

    /// Has it read these rings from now on.
    pub(super) fn set_rings(
        &mut self,
        rings: Vec<(Arc<Stack>, Arc<QueueGroup>)>,
        inbox: &Lock<Inbox>,
    ) {
        let new = rings.iter().map(|(_, group)| Arc::as_ptr(group));
        if new.eq(self.rings.iter().map(|rings| Arc::as_ptr(&rings.group))) {
            return;
        }
        for rings in &mut self.rings {
            rings.leave();
        }
        self.rings = rings
            .into_iter()
            .map(|(stack, group)| Rings { group, stack, ticket: Ticket::default() })
            .collect();
        inbox.lock().waiters.wake_leader();
    }

    /// Has receiving fail once the kernel sockets are empty, or have given `allowance` more datagrams.
    pub(super) fn end(&mut self, allowance: usize, inbox: &Lock<Inbox>) {
        self.allowance.get_or_insert(allowance);
        inbox.lock().waiters.wake_all();
    }

    /// Has receiving fail whenever nothing waits.
    pub(super) fn lose_interface(&mut self, inbox: &Lock<Inbox>) {
        self.is_dead = true;
        inbox.lock().waiters.wake_all();
    }

    pub(super) fn close(&mut self, endpoint: &Endpoint) {
        self.leave_lists(endpoint);
        *self = Self::default();
    }

    fn leave_lists(&mut self, endpoint: &Endpoint) {
        for rings in &mut self.rings {
            rings.leave();
        }
        if let Some(siblings) = endpoint.siblings.as_ref().filter(|_| self.sibling_ticket.is_held())
        {
            siblings.lock().leave(&mut self.sibling_ticket);
        }
    }

    /// Reads the first source, in turn, that has something. It says whether `batch` or the inbox has something now.
    fn fetch(&mut self, handle: &Handle, batch: Option<&mut Datagrams>, may_rest: bool) -> bool {
        let may_rest = may_rest && self.allowance.is_none();
        let most = if may_rest { MOST_FOR_OTHERS } else { MOST_FOR_OTHERS_AT_ONCE };
        let mut reader = Reader { socket: &handle.socket, batch };
        self.fetches += 1;
        for _ in 0..=self.rings.len() {
            let source = if self.next_source > self.rings.len() { 0 } else { self.next_source };
            self.next_source = source + 1;
            let has_found = match self.rings.get(source) {
                Some(Rings { group, stack, .. }) => {
                    !(may_rest && group.is_resting()) && group.read(stack, &mut reader, most)
                }
                None => {
                    let has_event =
                        self.kernel.as_mut().is_some_and(|kernel| kernel.take_event(may_rest));
                    self.is_fed_by_rings &= !has_event;
                    let is_due = self.allowance.is_some()
                        || self.is_dead
                        || self.fetches >= FETCHES_PER_KERNEL_READ;
                    (has_event || is_due)
                        && self.read_kernel_anyway(handle, reader.batch.as_deref_mut())
                }
            };
            if has_found {
                self.is_fed_by_rings = source < self.rings.len();
                return true;
            }
        }
        let end = match &mut self.allowance {
            Some(allowance) => {
                *allowance = 0;
                &STOPPED
            }
            None if self.is_dead => &GONE,
            None => return false,
        };
        let mut inbox = handle.socket.inbox.lock();
        if !inbox.is_ready() {
            inbox.fail(end.error().into());
        }
        true
    }

    /// Reads the kernel socket whether or not it has had an event, and says whether the inbox has something now.
    fn read_kernel_anyway(&mut self, handle: &Handle, batch: Option<&mut Datagrams>) -> bool {
        self.fetches = 0;
        let Endpoint { namespace, siblings, has_followers, .. } = &*handle.endpoint;
        let wanted = match batch {
            Some(batch) => batch.frames.capacity(),
            // What it read ahead would be out of the reach of the endpoint's other sockets.
            None if siblings.is_some() => 1,
            None => MOST_MESSAGES,
        };
        let wanted = wanted.min(self.allowance.unwrap_or(usize::MAX));
        let Some(kernel) = self.kernel.as_mut().filter(|_| wanted > 0) else { return false };
        let spare = namespace.receive_buffers.lock().pop();
        let mut buffer = spare.unwrap_or_else(ReceiveBuffer::new);
        let count = kernel.read(&mut buffer, wanted, &handle.socket.inbox);
        namespace.receive_buffers.lock().push(buffer);
        if let Some(allowance) = &mut self.allowance {
            *allowance -= count;
        }
        if count > 0 && has_followers.load(Relaxed) {
            namespace.watchdog.alarm.ring();
        }
        count > 0
    }

    fn watch_rings(&mut self, watcher: &mut impl Watcher) -> Poll<Result<()>> {
        for Rings { group, ticket, .. } in &mut self.rings {
            let mut state = group.state.lock();
            if state.waiters.enter(ticket, watcher.waker()) {
                let until = group.until(&mut state);
                if watcher.watch_rings(group, &mut state.backends, until)?.is_ready() {
                    return Poll::Ready(Ok(()));
                }
            }
        }
        Poll::Pending
    }

    /// Whether it is to watch the kernel socket. Of the endpoint's sockets, those that their rings keep busy all do,
    /// so that they share no lock across cores.
    fn leads_siblings(&mut self, endpoint: &Endpoint, waker: &Waker) -> bool {
        let Some(siblings) = &endpoint.siblings else { return true };
        if !self.is_fed_by_rings {
            return siblings.lock().enter(&mut self.sibling_ticket, waker);
        }
        if self.sibling_ticket.is_held() {
            siblings.lock().leave(&mut self.sibling_ticket);
        }
        true
    }

    fn watch_kernel(&mut self, watcher: &mut impl Watcher, is_leader: bool) -> Poll<Result<()>> {
        let Some(kernel) = &mut self.kernel else { return Poll::Pending };
        let until = if is_leader { kernel.until() } else { Until::Woken };
        watcher.watch_kernel(&kernel.set, until)
    }
}
