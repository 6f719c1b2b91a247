//! What a worker does when it has nothing to do.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use super::context::WorkerContext;
use super::wait::Wait;
use crate::error::{Error, Result};
use crate::queue::SocketInfo;
use crate::sys::xsk;

/// How long [`Wait::Adaptive`] spins: about the latency that sleeping and waking again would add.
const ADAPTIVE_SPIN: Duration = Duration::from_micros(50);

/// Carries out one worker's [`Wait`].
#[derive(Debug)]
pub(super) struct Idler<'a> {
    context: &'a WorkerContext,
    /// When the worker first found nothing to do. `None` until then, so that a busy one reads no
    /// clock.
    idle_since: Option<Instant>,
    /// A task waits for room to send. A fast NIC could run dry during even the shortest sleep.
    pub(super) awaits_sending: bool,
    /// Set by a sleep that one of the other descriptors ended.
    pub(super) has_event: bool,
    /// The waker's eventfd, the other descriptors, and then the sockets. Kept so that sleeping does not allocate.
    fds: Vec<libc::pollfd>,
}

impl<'a> Idler<'a> {
    pub(super) fn new(context: &'a WorkerContext, sockets: usize) -> Self {
        Self {
            context,
            idle_since: None,
            awaits_sending: false,
            has_event: false,
            fds: Vec::with_capacity(sockets + 1),
        }
    }

    #[inline]
    pub(super) fn note_work(&mut self) {
        self.idle_since = None;
    }

    /// Spins once, or sleeps until one of `sockets` or `others` is readable, the worker is notified, or the time
    /// that `limit` gives is over.
    pub(super) fn wait<'s>(
        &mut self,
        sockets: impl Iterator<Item = &'s SocketInfo>,
        others: impl ExactSizeIterator<Item = BorrowedFd<'s>>,
        limit: impl FnOnce() -> Duration,
    ) -> Result<()> {
        self.context.counters.idle_polls.add(1);
        let wait = self.context.wait;
        match wait {
            // `wake_rx` is a receive call, in which the kernel runs the driver's NAPI poll. Its error
            // is dropped: the supervisor, or the socket's own future, reports a deleted device.
            Wait::BusyPoll => sockets.for_each(|socket| drop(socket.wake_rx())),
            Wait::Sleep => self.sleep(sockets, others, limit())?,
            Wait::Coalesce if !self.awaits_sending => self.sleep(sockets, others, limit())?,
            Wait::Adaptive | Wait::Coalesce if self.has_spun_enough() => {
                self.sleep(sockets, others, limit())?
            }
            Wait::Spin | Wait::Adaptive | Wait::Coalesce => std::hint::spin_loop(),
        }
        Ok(())
    }

    fn has_spun_enough(&mut self) -> bool {
        self.idle_since.get_or_insert_with(Instant::now).elapsed() >= ADAPTIVE_SPIN
    }

    fn sleep<'s>(
        &mut self,
        sockets: impl Iterator<Item = &'s SocketInfo>,
        others: impl ExactSizeIterator<Item = BorrowedFd<'s>>,
        limit: Duration,
    ) -> Result<()> {
        let (waker, other_count) = (&self.context.waker, others.len());
        let fds = others.chain(sockets.map(AsFd::as_fd)).map(|fd| fd.as_raw_fd());
        let fds = std::iter::once(waker.event.as_raw_fd()).chain(fds);
        self.fds.clear();
        self.fds.extend(fds.map(|fd| libc::pollfd { fd, events: libc::POLLIN, revents: 0 }));

        // `WorkerWaker::notify` says why this order loses no wake-up.
        waker.sleeping.store(true, Ordering::SeqCst);
        let mut slept = Ok(());
        if !waker.notified.load(Ordering::SeqCst) && !limit.is_zero() {
            self.context.counters.sleeps.add(1);
            slept = xsk::poll_many(&mut self.fds, limit);
        }
        waker.sleeping.store(false, Ordering::Relaxed);
        if self.fds[0].revents != 0 {
            let _ = waker.event.read();
        }
        self.has_event = self.fds[1..=other_count].iter().any(|fd| fd.revents != 0);
        slept.map_err(|errno| Error::os("wait for packets", errno))
    }
}
