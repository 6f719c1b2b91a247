//! A datagram's way out: through a stack's queue where that can be done, and through the kernel socket otherwise.

#[cfg(feature = "quinn-0_11")]
mod segments;

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Instant;

#[cfg(feature = "quinn-0_11")]
pub(in crate::net) use self::segments::RecentBursts;
use super::addressing::Departure;
use super::counters::{SocketCounts, count};
use super::datagrams::Datagrams;
use super::endpoint::Handle;
use super::settings::Settings;
use super::stack::{Enqueue, Rest, Stack};
use crate::diagnostics::tap::Tap;
use crate::lock::Lock;
use crate::wait::Backoff;

/// All that sending depends on. It never changes; another takes its place.
#[derive(Debug)]
pub(super) struct SendSettings {
    /// No two have the same.
    pub(super) version: u64,
    pub(super) settings: Settings,
    /// Those that it may send through, each with the tap of a socket that may be dumped.
    stacks: Vec<(Arc<Stack>, Option<Arc<Tap>>)>,
    /// The socket's own queue, if there is a socket for each.
    queue: Option<usize>,
    pub(super) counts: Arc<SocketCounts>,
}

/// No event announces room in a TX ring, so after a refusal there is a growing pause.
#[derive(Debug, Default)]
pub(super) struct SendPause {
    /// Whether the last call was refused.
    is_set: AtomicBool,
    /// With the end of the pause.
    backoff: Lock<(Backoff, Option<Instant>)>,
}

pub(super) fn would_block<T>(result: &io::Result<T>) -> bool {
    result.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock)
}

impl SendSettings {
    pub(super) fn new(
        settings: &Settings,
        stacks: Vec<(Arc<Stack>, Option<Arc<Tap>>)>,
        queue: Option<usize>,
        counts: &Arc<SocketCounts>,
    ) -> Arc<Self> {
        static VERSIONS: AtomicU64 = AtomicU64::new(0);
        let version = VERSIONS.fetch_add(1, Relaxed);
        Arc::new(Self {
            version,
            settings: settings.clone(),
            stacks,
            queue,
            counts: Arc::clone(counts),
        })
    }

    #[inline]
    pub(super) fn stack_on(&self, interface: u32) -> Option<&Stack> {
        self.stacks.iter().map(|(stack, _)| &**stack).find(|stack| stack.index() == interface)
    }

    /// There is one only while somebody listens.
    #[inline]
    pub(super) fn tap_on(&self, interface: u32) -> Option<&Tap> {
        let (_, tap) =
            self.stacks.iter().find(|(stack, tap)| tap.is_some() && stack.index() == interface)?;
        tap.as_deref().filter(|tap| tap.has_listener())
    }
}

impl SendPause {
    /// When another try is worth it, unless that is now.
    pub(super) fn end(&self) -> Option<Instant> {
        if !self.is_set.load(Relaxed) {
            return None;
        }
        self.backoff.lock().1.filter(|&end| Instant::now() < end)
    }

    /// Takes note of how a call has ended.
    #[inline]
    fn follow<T>(&self, has_sent: bool, result: &io::Result<T>) {
        if has_sent && self.is_set.load(Relaxed) {
            self.is_set.store(false, Relaxed);
            *self.backoff.lock() = Default::default();
        }
        // Each of many waiting tasks comes here, and the pause is to grow only once.
        if would_block(result) && self.end().is_none() {
            let (backoff, end) = &mut *self.backoff.lock();
            *end = Some(Instant::now() + backoff.next_pause());
            self.is_set.store(true, Relaxed);
        }
    }
}

impl Handle {
    #[inline]
    fn sending(&self) -> io::Result<Arc<SendSettings>> {
        self.endpoint.catch_up()?;
        Ok(Arc::clone(&self.socket.sending.lock()))
    }

    #[inline]
    pub(super) fn to_peer(&self) -> io::Result<Departure> {
        self.endpoint.catch_up()?;
        let peer =
            self.socket.sending.lock().settings.listener.peer.ok_or(io::ErrorKind::NotConnected)?;
        let mut departure = Departure::to(peer);
        departure.is_to_peer = true;
        Ok(departure)
    }

    /// Where to try a datagram of which nothing is known.
    #[inline]
    fn first_choice(&self, sending: &SendSettings) -> Rest {
        match sending.stacks.first() {
            None => Rest::ForKernel(usize::MAX),
            // The kernel socket is to report the error.
            Some(_) if self.kernel.has_error() => Rest::ForKernel(1),
            Some((stack, _)) => Rest::On(stack.index()),
        }
    }

    /// Copies and sends the first `count` datagrams, and starts as `rest` says. It says how many have gone, and
    /// why the next has not.
    #[inline(always)]
    fn send_each<'a>(
        &self,
        sending: &SendSettings,
        mut rest: Rest,
        count: usize,
        datagram: impl Fn(usize) -> (Departure, &'a [u8]),
    ) -> (usize, io::Result<()>) {
        let mut done = 0;
        while done < count {
            let further = |index| datagram(done + index);
            let step = match rest {
                Rest::On(interface) => match sending.stack_on(interface) {
                    Some(stack) => stack.queue_for(sending.queue).send_copies(
                        stack,
                        sending,
                        count - done,
                        Enqueue::AsManyAsFit,
                        further,
                    ),
                    None => Ok((0, Rest::ForKernel(1))),
                },
                Rest::ForKernel(most) => {
                    let sent = self.send_via_kernel(sending, most.min(count - done), further, None);
                    sent.map(|sent| (sent, Rest::None))
                }
                Rest::None => Ok((0, self.first_choice(sending))),
                Rest::Blocked => Err(io::ErrorKind::WouldBlock.into()),
            };
            match step {
                // The kick may have made room.
                Ok((sent @ 1.., Rest::Blocked)) => done += sent,
                Ok((sent, next)) => {
                    done += sent;
                    rest = next;
                }
                Err(error) => return (done, Err(error)),
            }
        }
        (done, Ok(()))
    }

    /// With a `segment`, the kernel cuts each payload into datagrams that long.
    #[inline]
    fn send_via_kernel<'a>(
        &self,
        sending: &SendSettings,
        most: usize,
        datagram: impl Fn(usize) -> (Departure, &'a [u8]),
        segment: Option<u16>,
    ) -> io::Result<usize> {
        let (sent, bytes) = self.kernel.send(&sending.settings, most, datagram, segment)?;
        let datagrams = segment.map_or(sent, |segment| bytes.div_ceil(segment.into()));
        count(&sending.counts.sent_via_kernel, datagrams);
        sending.counts.add_sent(datagrams, bytes);
        // A refusal from this host itself has come already.
        if sending.settings.listener.peer.is_some() {
            self.kernel.may_have_error.store(true, Relaxed);
        }
        Ok(sent)
    }

    /// Copies and sends datagrams from the front, and says how many. As with `sendmmsg`, an error shows only if it
    /// is about the first.
    #[inline]
    pub(super) fn send<'a>(
        &self,
        total: usize,
        datagram: impl Fn(usize) -> (Departure, &'a [u8]),
    ) -> io::Result<usize> {
        let sending = self.sending()?;
        let (sent, result) = self.send_each(&sending, self.first_choice(&sending), total, datagram);
        self.socket.pause.follow(sent > 0, &result);
        if sent > 0 {
            return Ok(sent);
        }
        if is_refusal(&result) {
            count(&sending.counts.send_failed, 1);
        }
        result.map(|()| 0)
    }

    /// Sends the marked datagrams, and discards the others. With `WouldBlock`, some are left.
    #[inline]
    pub(super) fn send_batch(&self, batch: &mut Datagrams) -> io::Result<()> {
        let sending = self.sending()?;
        batch.discard_unmarked();
        let total = batch.len();
        let mut result = Ok(());
        while !batch.is_empty() && result.is_ok() {
            let mut rest = self.first_choice(&sending);
            let home =
                sending.stacks.iter().find_map(|(stack, _)| Some((stack, stack.queue_of(batch)?)));
            if let (Rest::On(_), Some((stack, queue))) = (rest, home) {
                match queue.send_in_place(stack, &sending, batch)? {
                    (_, Rest::None) | (1.., Rest::Blocked) => continue,
                    (_, next) => rest = next,
                }
            }
            result = self.send_copies_of(batch, &sending, rest);
        }
        self.socket.pause.follow(batch.len() < total, &result);
        result
    }

    /// Sends some datagrams from the front of `batch`. One that the kernel refuses is only counted.
    #[inline(never)]
    fn send_copies_of(
        &self,
        batch: &mut Datagrams,
        sending: &SendSettings,
        rest: Rest,
    ) -> io::Result<()> {
        let most =
            if let Rest::ForKernel(most) = rest { most.min(batch.len()) } else { batch.len() };
        let (sent, result) = self.send_each(sending, rest, most, |index| {
            (batch.notes[index].departure(), batch.payload(index))
        });
        if is_refusal(&result) {
            count(&sending.counts.send_failed, 1);
            batch.discard_first(sent + 1);
            return Ok(());
        }
        batch.discard_first(sent);
        if result.is_err() && !would_block(&result) {
            batch.clear();
        }
        result
    }
}

/// Whether the kernel socket has refused one datagram for good.
fn is_refusal(result: &io::Result<()>) -> bool {
    !would_block(result) && result.as_ref().is_err_and(|error| error.raw_os_error().is_some())
}
