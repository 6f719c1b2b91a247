//! How a receiving call waits.
//!
//! A call that finds nothing enters the socket's list of waiters. The leader of that list watches the kernel socket,
//! and enters the list of each group of rings. The leader of a group's list watches those rings for all sockets.

use std::io;
use std::sync::Arc;
use std::task::{Poll, Waker, ready};

use super::{Receiver, Rings, Taker};
use crate::error::Result;
use crate::lock::Guard;
use crate::net::udp::counters::count;
use crate::net::udp::endpoint::{Endpoint, Handle};
use crate::net::udp::inbox::Inbox;
use crate::net::udp::stack::{Backends, QueueGroup};
use crate::net::udp::waiters::{Ticket, Waiters};
use crate::wait::{self, Until, WaitSet};

/// Carries out the waits of one call. Each method is ready if the call is to look again at once.
pub(in crate::net::udp) trait Watcher {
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
pub(in crate::net::udp) struct Wait<'a> {
    handle: &'a Handle,
    /// `None` for a `poll_` call. That uses the inbox's ticket, which stays while the call is pending.
    ticket: Option<Ticket>,
    has_entered: bool,
}

impl Handle {
    /// For a future, or a blocking call.
    #[inline]
    pub(in crate::net::udp) fn wait(&self) -> Wait<'_> {
        Wait { handle: self, ticket: Some(Ticket::default()), has_entered: false }
    }

    #[inline]
    pub(in crate::net::udp) fn wait_for_poll(&self) -> Wait<'_> {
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
    pub(in crate::net::udp) fn poll<T: Taker>(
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
    pub(super) fn leave(&mut self) {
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
    pub(super) fn leave_lists(&mut self, endpoint: &Endpoint) {
        for rings in &mut self.rings {
            rings.leave();
        }
        if let Some(siblings) = endpoint.siblings.as_ref().filter(|_| self.sibling_ticket.is_held())
        {
            siblings.lock().leave(&mut self.sibling_ticket);
        }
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
        if !self.is_fed_by_rings && !self.leaves_kernel_alone {
            return siblings.lock().enter(&mut self.sibling_ticket, waker);
        }
        if self.sibling_ticket.is_held() {
            siblings.lock().leave(&mut self.sibling_ticket);
        }
        true
    }

    fn watch_kernel(&mut self, watcher: &mut impl Watcher, is_leader: bool) -> Poll<Result<()>> {
        let Some(kernel) = &mut self.kernel else { return Poll::Pending };
        let until =
            if is_leader && !self.leaves_kernel_alone { kernel.until() } else { Until::Woken };
        watcher.watch_kernel(&kernel.set, until)
    }
}
