//! Waiting by putting the thread to sleep.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, Wake, Waker};
use std::thread;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::poll::PollFlags;
use nix::sys::eventfd::{EfdFlags, EventFd};

use super::runtime::Backend;
use super::set::{Until, WaitSet};
use crate::error::{Error, Result};
use crate::sys::poll;

/// A `timespec` cannot hold every `Duration`.
const LONGEST_SLEEP: Duration = Duration::from_secs(1 << 30);
/// A sleeper for up to this many file descriptors never allocates.
const USUAL_DESCRIPTORS: usize = 16;

fn failed(errno: Errno) -> Error {
    Error::os("wait for packets", errno)
}

/// The back end of one blocking call. Its `poll_wait` sleeps, and is pending only once the call's timeout
/// is over.
#[derive(Debug)]
pub(crate) struct Thread {
    timeout: Duration,
    /// When the call first had to wait. A call that never waits reads no clock.
    start: Option<Instant>,
    /// Needed for a set of several file descriptors, and for a sleep that another thread can end.
    pub(crate) sleeper: Option<Sleeper>,
}

impl Thread {
    #[inline]
    pub(crate) fn new(timeout: Duration) -> Self {
        Self { timeout, start: None, sleeper: None }
    }

    /// Runs a `poll_` function as a blocking call. `None` means that the timeout is over.
    #[inline(always)]
    pub(crate) fn block_on<T>(
        &mut self,
        call: impl FnOnce(&mut Self, &mut Context<'_>) -> Poll<Result<T>>,
    ) -> Result<Option<T>> {
        match call(self, &mut Context::from_waker(Waker::noop())) {
            Poll::Ready(result) => result.map(Some),
            Poll::Pending => Ok(None),
        }
    }

    /// Sleeps once. False means that the timeout was already over.
    pub(crate) fn sleep(&mut self, set: &WaitSet, until: Until) -> Result<bool> {
        let start = *self.start.get_or_insert_with(Instant::now);
        let left = self.timeout.saturating_sub(start.elapsed());
        if left.is_zero() {
            return Ok(false);
        }
        let limit = until.limit().unwrap_or(LONGEST_SLEEP).min(left);
        if let Until::Retry(_) = until {
            if limit.is_zero() {
                thread::yield_now();
            } else {
                thread::sleep(limit);
            }
        } else if let Some(sleeper) = &mut self.sleeper {
            sleeper.watch(set, until.wants_packets());
            if sleeper.sleep(limit)? {
                set.note_event();
            }
            sleeper.waker.take_notification();
        } else if until.wants_packets() {
            // With no sleeper, the set is either one socket or only other file descriptors.
            debug_assert_eq!(set.sockets.len(), if set.others().is_some() { 0 } else { 1 });
            let only = set.others().unwrap_or_else(|| set.sockets[0].as_fd());
            poll::one(only, PollFlags::POLLIN, limit).map_err(failed)?;
        } else {
            thread::sleep(limit);
        }
        Ok(true)
    }
}

impl Backend for Thread {
    fn poll_wait(
        &mut self,
        _: &mut Context<'_>,
        set: &Arc<WaitSet>,
        until: Until,
    ) -> Poll<Result<()>> {
        if self.sleep(set, until)? { Poll::Ready(Ok(())) } else { Poll::Pending }
    }
}

/// Puts a thread to sleep on any number of sets. The executor's workers sleep in one too.
#[derive(Debug)]
pub(crate) struct Sleeper {
    pub(crate) waker: Arc<ThreadWaker>,
    /// For the next sleep: the waker's eventfd, and then what was watched.
    descriptors: Vec<libc::pollfd>,
    /// Where in `descriptors` the sets' other file descriptors are.
    others: Vec<usize>,
}

impl Sleeper {
    pub(crate) fn new(waker: Arc<ThreadWaker>) -> Self {
        let mut descriptors = Vec::with_capacity(USUAL_DESCRIPTORS);
        descriptors.push(for_reading(waker.event.as_fd()));
        Self { waker, descriptors, others: Vec::with_capacity(USUAL_DESCRIPTORS) }
    }

    /// Adds `set` to the next sleep. The caller keeps the set alive until then.
    pub(crate) fn watch(&mut self, set: &WaitSet, wants_packets: bool) {
        if let Some(others) = set.others() {
            self.others.push(self.descriptors.len());
            self.descriptors.push(for_reading(others));
        }
        if wants_packets {
            for socket in &set.sockets {
                self.descriptors.push(for_reading(socket.as_fd()));
            }
        }
    }

    /// Sleeps until a watched file descriptor is readable, the waker is woken, or `limit` is over. It says
    /// whether any set's other file descriptors were readable, and forgets what was watched.
    pub(crate) fn sleep(&mut self, limit: Duration) -> Result<bool> {
        // `ThreadWaker::notify` says why this order loses no wake-up.
        self.waker.is_asleep.store(true, Ordering::SeqCst);
        let mut slept = Ok(());
        if !self.waker.is_notified.load(Ordering::SeqCst) && !limit.is_zero() {
            slept = poll::many(&mut self.descriptors, limit);
        }
        self.waker.is_asleep.store(false, Ordering::Relaxed);

        if self.descriptors[0].revents != 0 {
            self.descriptors[0].revents = 0;
            // This only empties the eventfd.
            let _ = self.waker.event.read();
        }
        let has_event = self.others.iter().any(|&index| self.descriptors[index].revents != 0);
        self.descriptors.truncate(1);
        self.others.clear();
        slept.map_err(failed)?;
        Ok(has_event)
    }
}

fn for_reading(descriptor: BorrowedFd<'_>) -> libc::pollfd {
    libc::pollfd { fd: descriptor.as_raw_fd(), events: libc::POLLIN, revents: 0 }
}

/// Wakes one [`Sleeper`] from any thread. It costs a system call only while that sleeps.
#[derive(Debug)]
pub(crate) struct ThreadWaker {
    /// Set by any thread, and cleared only by the sleeper's own.
    is_notified: AtomicBool,
    /// Set by the sleeper from just before its `poll` until just after.
    is_asleep: AtomicBool,
    /// Among the descriptors of that `poll`.
    event: EventFd,
}

impl ThreadWaker {
    pub(crate) fn new() -> nix::Result<Arc<Self>> {
        let event = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?;
        Ok(Arc::new(Self { is_notified: false.into(), is_asleep: false.into(), event }))
    }

    pub(crate) fn notify(&self) {
        // This sets `is_notified` and then reads `is_asleep`; `Sleeper::sleep` does the reverse. With
        // `SeqCst` at least one of the two sees the other's store, so no wake-up is lost.
        self.is_notified.store(true, Ordering::SeqCst);
        if self.is_asleep.load(Ordering::SeqCst) {
            // It fails only if the eventfd's counter is full, and then the sleeper wakes anyway.
            let _ = self.event.write(1);
        }
    }

    /// Whether it was notified since the last call.
    #[inline]
    pub(crate) fn take_notification(&self) -> bool {
        self.is_notified.load(Ordering::Relaxed) && self.is_notified.swap(false, Ordering::SeqCst)
    }
}

impl Wake for ThreadWaker {
    fn wake(self: Arc<Self>) {
        self.notify();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.notify();
    }
}
