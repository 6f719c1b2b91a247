//! Waiting by putting the thread to sleep.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, Wake, Waker};
use std::time::{Duration, Instant};
use std::{mem, thread};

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
/// `poll` skips a negative descriptor.
const UNUSED: libc::pollfd = libc::pollfd { fd: -1, events: 0, revents: 0 };
/// How often a sleeper that cannot be woken looks for a notification.
const SLEEP_WITHOUT_EVENTFD: Duration = Duration::from_millis(1);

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
}

impl Thread {
    #[inline]
    pub(crate) fn new(timeout: Duration) -> Self {
        Self { timeout, start: None }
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

    /// What is left of the timeout, which starts at the first call.
    pub(crate) fn time_left(&mut self) -> Duration {
        let start = *self.start.get_or_insert_with(Instant::now);
        self.timeout.saturating_sub(start.elapsed()).min(LONGEST_SLEEP)
    }

    /// Sleeps once, on a set of one descriptor. False means that the timeout was already over.
    pub(crate) fn sleep(&mut self, set: &WaitSet, until: Until) -> Result<bool> {
        let left = self.time_left();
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
        } else if until.wants_packets() {
            debug_assert_eq!(set.descriptors().count(), 1);
            let only = set.descriptors().next().expect("a set is not empty");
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

/// Puts a thread to sleep on any number of descriptors. The executor's workers sleep in one too.
#[derive(Debug)]
pub(crate) struct Sleeper {
    pub(crate) waker: Arc<ThreadWaker>,
    /// For the next sleep: the waker's eventfd, the one other descriptor, and then the AF_XDP sockets.
    descriptors: Vec<libc::pollfd>,
}

impl Sleeper {
    pub(crate) fn new(waker: Arc<ThreadWaker>) -> Self {
        let mut descriptors = Vec::with_capacity(USUAL_DESCRIPTORS);
        descriptors.push(waker.event.as_ref().map_or(UNUSED, |event| for_reading(event.as_fd())));
        descriptors.push(UNUSED);
        Self { waker, descriptors }
    }

    /// Adds the AF_XDP sockets of `set` to the next sleep. The caller keeps the set alive until then.
    pub(crate) fn watch_sockets(&mut self, set: &WaitSet) {
        for socket in &set.sockets {
            self.descriptors.push(for_reading(socket.as_fd()));
        }
    }

    /// Adds the one descriptor whose events [`sleep`](Self::sleep) reports.
    pub(crate) fn watch_other(&mut self, descriptor: BorrowedFd<'_>) {
        self.descriptors[1] = for_reading(descriptor);
    }

    /// Sleeps until a watched descriptor is readable, the waker is woken, or `limit` is over. It gives the
    /// events of the other descriptor, and forgets what was watched.
    pub(crate) fn sleep(&mut self, mut limit: Duration) -> Result<PollFlags> {
        if self.waker.event.is_none() {
            limit = limit.min(SLEEP_WITHOUT_EVENTFD);
        }
        // `ThreadWaker::notify` says why this order loses no wake-up.
        self.waker.is_asleep.store(true, Ordering::SeqCst);
        let mut slept = Ok(());
        if !self.waker.is_notified.load(Ordering::SeqCst) && !limit.is_zero() {
            slept = poll::many(&mut self.descriptors, limit);
        }
        self.waker.is_asleep.store(false, Ordering::Relaxed);

        if mem::take(&mut self.descriptors[0].revents) != 0
            && let Some(event) = &self.waker.event
        {
            // This only empties the eventfd.
            let _ = event.read();
        }
        let other = mem::replace(&mut self.descriptors[1], UNUSED);
        self.descriptors.truncate(2);
        slept.map_err(failed)?;
        Ok(PollFlags::from_bits_truncate(other.revents))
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
    event: Option<EventFd>,
}

impl ThreadWaker {
    pub(crate) fn new() -> nix::Result<Arc<Self>> {
        let event = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?;
        Ok(Arc::new(Self {
            is_notified: false.into(),
            is_asleep: false.into(),
            event: Some(event),
        }))
    }

    /// For a process that has no descriptor left. Its sleeper wakes by itself now and then.
    #[cfg(feature = "udp")]
    pub(crate) fn without_eventfd() -> Arc<Self> {
        Arc::new(Self { is_notified: false.into(), is_asleep: false.into(), event: None })
    }

    #[cfg(feature = "udp")]
    pub(crate) fn has_eventfd(&self) -> bool {
        self.event.is_some()
    }

    pub(crate) fn notify(&self) {
        // This sets `is_notified` and then reads `is_asleep`; `Sleeper::sleep` does the reverse. With
        // `SeqCst` at least one of the two sees the other's store, so no wake-up is lost.
        self.is_notified.store(true, Ordering::SeqCst);
        if self.is_asleep.load(Ordering::SeqCst)
            && let Some(event) = &self.event
        {
            // It fails only if the eventfd's counter is full, and then the sleeper wakes anyway.
            let _ = event.write(1);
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
