//! The datagrams that wait for one socket, and the calls that wait for them.
//!
//! An inbox holds copies and never a frame, so a socket that nobody reads costs the others nothing.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{io, mem};

use super::addressing::Arrival;
use super::counters::SocketCounts;
use super::waiters::{Ticket, Waiters};

/// What an idle inbox has room for. It grows with a backlog.
const USUAL_DATAGRAMS: usize = 64;
const USUAL_BYTES: usize = 4096;
/// What a datagram counts besides its payload. The kernel charges more, so an inbox keeps at least as many.
const OVERHEAD: usize = 512;
/// While all the inboxes of the process take more than this, none grows beyond [`ASSURED_BYTES`]. It is
/// to them what `udp_mem` is to the kernel's sockets.
const MOST_BYTES_OF_ALL: usize = 1 << 30;
const ASSURED_BYTES: usize = 256 << 10;

/// What the inboxes take beyond their usual size.
static BYTES_OF_ALL: AtomicUsize = AtomicUsize::new(0);

/// How much an inbox may hold.
#[derive(Clone, Copy, Debug)]
pub(super) enum Limit {
    /// `SO_RCVBUF`.
    Bytes(usize),
    Datagrams(usize),
}

#[derive(Debug)]
struct Entry {
    arrival: Arrival,
    len: u16,
    is_via_kernel: bool,
}

#[derive(Debug)]
pub(in crate::net) struct Inbox {
    entries: VecDeque<Entry>,
    /// Their payloads, one after the other from `start` on.
    bytes: Vec<u8>,
    start: usize,
    pub(super) limit: Limit,
    /// Its share of [`BYTES_OF_ALL`].
    grown_by: usize,
    /// It comes before the datagrams, as in the kernel.
    pub(super) error: Option<io::Error>,
    /// Set by a thread that knows of something in the kernel socket, which no event may announce.
    pub(super) must_read_kernel: bool,
    pub(super) waiters: Waiters,
    /// A `poll_` call has nowhere to keep a ticket, so those share one, as in tokio.
    pub(super) poll_ticket: Ticket,
    /// How many datagrams were ever taken. It wraps around.
    pub(super) taken: u32,
    /// That number when the inbox was last empty, or the kernel socket was last read.
    pub(super) taken_at_last_read: u32,
    /// That number at the last call of `trim`.
    taken_at_last_trim: u32,
    /// That number at the last call of `wake_if_stuck`, if there was something to take.
    taken_while_ready: Option<u32>,
    counts: Arc<SocketCounts>,
}

impl Inbox {
    pub(super) fn new(counts: Arc<SocketCounts>) -> Self {
        Self {
            entries: VecDeque::with_capacity(USUAL_DATAGRAMS),
            bytes: Vec::with_capacity(USUAL_BYTES),
            start: 0,
            limit: Limit::Bytes(0),
            grown_by: 0,
            error: None,
            must_read_kernel: false,
            waiters: Waiters::with_capacity(2),
            poll_ticket: Ticket::default(),
            taken: 0,
            taken_at_last_read: 0,
            taken_at_last_trim: 0,
            taken_while_ready: None,
            counts,
        }
    }

    #[inline]
    pub(in crate::net) fn has_datagrams(&self) -> bool {
        !self.entries.is_empty()
    }

    /// How many datagrams it has, if the latest came from a ring. That ring may have further ones.
    #[inline]
    pub(super) fn len_after_ring(&self) -> Option<usize> {
        self.entries.back().filter(|entry| !entry.is_via_kernel).map(|_| self.entries.len())
    }

    /// Whether [`peek`](Self::peek) will give a datagram or an error.
    #[inline]
    pub(super) fn is_ready(&self) -> bool {
        self.has_datagrams() || self.error.is_some()
    }

    /// Whether it is within its limit.
    #[inline(always)]
    pub(super) fn admits(&self, payload: &[u8]) -> bool {
        let unread = self.bytes.len() - self.start;
        let is_full = match self.limit {
            Limit::Bytes(most) => unread + OVERHEAD * self.entries.len() > most,
            Limit::Datagrams(most) => self.entries.len() >= most,
        };
        let is_memory_short =
            self.grown_by >= ASSURED_BYTES && !self.has_room(payload) && is_memory_short();
        !is_full && !is_memory_short
    }

    pub(super) fn fail(&mut self, error: io::Error) {
        self.error = Some(error);
        self.waiters.wake_leader();
    }

    #[inline]
    fn has_room(&self, payload: &[u8]) -> bool {
        self.bytes.len() + payload.len() <= self.bytes.capacity()
            && self.entries.len() < self.entries.capacity()
    }

    /// Adds a datagram whatever the limit is, and gives its blank arrival.
    #[inline(always)]
    pub(super) fn push(&mut self, payload: &[u8], is_via_kernel: bool) -> &mut Arrival {
        if !self.has_room(payload) {
            self.make_room(payload.len());
        }
        self.bytes.extend_from_slice(payload);
        let index = self.entries.len();
        let len = payload.len() as u16;
        self.entries.push_back(Entry { arrival: Arrival::BLANK, len, is_via_kernel });
        if index == 0 {
            self.waiters.wake_leader();
        }
        &mut self.entries[index].arrival
    }

    #[cold]
    fn make_room(&mut self, len: usize) {
        // Moving no more than has been read keeps the cost for each byte constant.
        if self.start >= self.bytes.len() / 2 {
            self.bytes.drain(..mem::take(&mut self.start));
        }
        self.bytes.reserve(len);
        self.entries.reserve(1);
        self.note_size();
    }

    fn note_size(&mut self) {
        let more_entries = self.entries.capacity().saturating_sub(USUAL_DATAGRAMS);
        let more_bytes = self.bytes.capacity().saturating_sub(USUAL_BYTES);
        let grown_by = more_bytes + more_entries * size_of::<Entry>();
        let earlier = mem::replace(&mut self.grown_by, grown_by);
        BYTES_OF_ALL.fetch_add(grown_by.wrapping_sub(earlier), Ordering::Relaxed);
    }

    /// The next datagram, which stays until [`advance`](Self::advance).
    #[inline]
    pub(in crate::net) fn peek(&mut self) -> io::Result<Option<(&[u8], &Arrival)>> {
        if let Some(error) = self.error.take() {
            return Err(error);
        }
        let Some(entry) = self.entries.front() else { return Ok(None) };
        Ok(Some((&self.bytes[self.start..][..entry.len.into()], &entry.arrival)))
    }

    #[inline]
    pub(in crate::net) fn advance(&mut self) {
        let Some(entry) = self.entries.pop_front() else { return };
        self.start += usize::from(entry.len);
        self.taken = self.taken.wrapping_add(1);
        self.counts.add_taken(entry.len.into(), entry.is_via_kernel);
        if self.entries.is_empty() {
            self.bytes.clear();
            self.start = 0;
            self.taken_at_last_read = self.taken;
        }
    }

    /// Copies as much of the next datagram as fits. It says how much, and gives a `part` of its arrival.
    #[inline(always)]
    pub(super) fn copy<T>(
        &mut self,
        buffer: &mut [u8],
        takes: bool,
        part: impl FnOnce(&Arrival) -> T,
    ) -> io::Result<Option<(usize, T)>> {
        let Some((payload, arrival)) = self.peek()? else { return Ok(None) };
        let part = part(arrival);
        let len = payload.len().min(buffer.len());
        buffer[..len].copy_from_slice(&payload[..len]);
        if takes {
            self.advance();
        }
        Ok(Some((len, part)))
    }

    /// Gives memory back if the inbox is empty, and nothing was taken since the last call.
    pub(super) fn trim(&mut self) {
        let is_idle = mem::replace(&mut self.taken_at_last_trim, self.taken) == self.taken;
        if is_idle && self.grown_by > 0 && self.entries.is_empty() {
            self.bytes.shrink_to(USUAL_BYTES);
            self.entries.shrink_to(USUAL_DATAGRAMS);
            self.note_size();
        }
    }

    /// Wakes every waiter if there was something to take at this call and the last, and nothing was taken in
    /// between. The leader's future may not be polled any more. It says whether it woke them.
    pub(super) fn wake_if_stuck(&mut self, is_kernel_readable: bool) -> bool {
        let is_ready = is_kernel_readable || self.is_ready();
        let earlier = mem::replace(&mut self.taken_while_ready, is_ready.then_some(self.taken));
        let is_stuck = is_ready && earlier == Some(self.taken);
        if is_stuck {
            self.must_read_kernel |= is_kernel_readable;
            self.waiters.wake_all();
        }
        is_stuck
    }
}

impl Drop for Inbox {
    fn drop(&mut self) {
        BYTES_OF_ALL.fetch_sub(self.grown_by, Ordering::Relaxed);
    }
}

#[cold]
fn is_memory_short() -> bool {
    BYTES_OF_ALL.load(Ordering::Relaxed) > MOST_BYTES_OF_ALL
}
