//! A datagram's way in: from the socket's inbox, or else from the rings and the kernel socket in turn.

mod taker;
mod wait;

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

pub(super) use self::taker::IntoBatch;
pub(in crate::net) use self::taker::Taker;
pub(super) use self::wait::{Wait, Watcher};
use super::datagrams::Datagrams;
use super::demux::Demux;
use super::endpoint::{Endpoint, Handle, SocketState};
use super::inbox::Inbox;
use super::kernel::KernelReader;
use super::stack::{QueueGroup, Reader, Stack};
use super::waiters::Ticket;
use crate::error::{ErrorKind, Fixed};
use crate::lock::Lock;
use crate::sys::messages::{MOST_MESSAGES, ReceiveBuffer};

/// A receiver that never waits hears of no event. So it reads the kernel socket once in this many fetches, or after
/// this many datagrams from an inbox that never runs empty.
const FETCHES_PER_KERNEL_READ: u32 = 32;
const TAKEN_PER_KERNEL_READ: u32 = 1024;
/// After this many packets for other sockets, a call that can wait lets their tasks run.
const MOST_FOR_OTHERS: usize = 192;
/// One that cannot goes on, since its own datagram may be behind them.
const MOST_FOR_OTHERS_AT_ONCE: usize = 1 << 14;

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

/// Where one socket's datagrams come from.
#[derive(Debug, Default)]
pub(super) struct Receiver {
    rings: Vec<Rings>,
    /// `None` once the socket has closed.
    pub(super) kernel: Option<KernelReader>,
    /// Set while the kernel socket's datagrams are for a later process to read.
    leaves_kernel_alone: bool,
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
                receiver.read_kernel_until_own(self, taker.batch(), MOST_FOR_OTHERS_AT_ONCE);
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

    pub(super) fn set_reads_kernel(&mut self, reads: bool, inbox: &Lock<Inbox>) {
        self.leaves_kernel_alone = !reads;
        let mut inbox = inbox.lock();
        inbox.must_read_kernel = reads;
        inbox.waiters.wake_leader();
    }

    /// Gives up to `allowance` of the kernel sockets' datagrams to their recipients, and then reads no more.
    pub(super) fn empty_kernel(
        &mut self,
        socket: &SocketState,
        demux: &Demux,
        allowance: &mut usize,
    ) {
        if std::mem::replace(&mut self.leaves_kernel_alone, true) {
            return;
        }
        let Some(kernel) = &mut self.kernel else { return };
        let mut buffer = ReceiveBuffer::new();
        while *allowance > 0 {
            let read = kernel.read(&mut buffer, *allowance, socket, Some(demux));
            *allowance = if read.may_have_more { *allowance - read.count } else { 0 };
        }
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
        // A socket that is ending must not miss what waits behind banned datagrams.
        self.read_kernel_until_own(handle, batch, self.allowance.unwrap_or(MOST_FOR_OTHERS))
    }

    /// The same, but it gives up only after `most_for_others` datagrams that were banned or steered elsewhere.
    fn read_kernel_until_own(
        &mut self,
        handle: &Handle,
        batch: Option<&mut Datagrams>,
        most_for_others: usize,
    ) -> bool {
        self.fetches = 0;
        let Endpoint { namespace, siblings, has_followers, demux, .. } = &*handle.endpoint;
        let wanted = match batch {
            Some(batch) => batch.frames.capacity(),
            // What it read ahead would be out of the reach of the endpoint's other sockets.
            None if siblings.is_some() && demux.is_none() => 1,
            None => MOST_MESSAGES,
        };
        let wanted = wanted.min(self.allowance.unwrap_or(usize::MAX));
        let may_read = wanted > 0 && !self.leaves_kernel_alone;
        let Some(kernel) = self.kernel.as_mut().filter(|_| may_read) else { return false };
        let spare = namespace.receive_buffers.lock().pop();
        let mut buffer = spare.unwrap_or_else(ReceiveBuffer::new);
        let mut count = 0;
        let has_own = loop {
            let read = kernel.read(&mut buffer, wanted, &handle.socket, demux.as_deref());
            count += read.count;
            if read.has_own || !read.may_have_more || count >= most_for_others {
                break read.has_own;
            }
        };
        namespace.receive_buffers.lock().push(buffer);
        if let Some(allowance) = &mut self.allowance {
            *allowance = allowance.saturating_sub(count);
        }
        if count > 0 && has_followers.load(Relaxed) {
            namespace.watchdog.alarm.ring();
        }
        has_own
    }
}
