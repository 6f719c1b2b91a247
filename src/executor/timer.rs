//! Timers for the futures of one worker.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use slab::Slab;

use super::reactor::Reactor;

/// Setting a timer is constant time and reuses its slot. An expiry scans them all, which suits the
/// few timers of a packet loop.
#[derive(Default)]
pub(super) struct Timers {
    slots: RefCell<Slab<Option<(Instant, Waker)>>>,
    /// No timer is due before this.
    earliest: Cell<Option<Instant>>,
}

impl Timers {
    pub(super) fn time_to_next(&self) -> Option<Duration> {
        self.earliest.get().map(|deadline| deadline.saturating_duration_since(Instant::now()))
    }

    pub(super) fn wake_due(&self) {
        if self.time_to_next() != Some(Duration::ZERO) {
            return;
        }
        let now = Instant::now();
        self.earliest.set(None);
        for (_, slot) in self.slots.borrow_mut().iter_mut() {
            match slot.take_if(|(deadline, _)| *deadline <= now) {
                Some((_, waker)) => waker.wake(),
                None => slot.iter().for_each(|(deadline, _)| self.expect(*deadline)),
            }
        }
    }

    fn expect(&self, deadline: Instant) {
        self.earliest.set(Some(self.earliest.get().map_or(deadline, |known| known.min(deadline))));
    }
}

/// A slot among a worker's timers.
pub(super) struct Timer {
    reactor: Rc<Reactor>,
    key: usize,
    deadline: Option<Instant>,
}

impl Timer {
    pub(super) fn new(reactor: Rc<Reactor>) -> Self {
        let key = reactor.timers.slots.borrow_mut().insert(None);
        Self { reactor, key, deadline: None }
    }

    /// Ready at the latest `pause` from now; a sooner deadline from an earlier call stays.
    pub(super) fn poll(&mut self, cx: &mut Context<'_>, pause: Duration) -> Poll<()> {
        let now = Instant::now();
        let deadline = self.deadline.take().into_iter().chain(now.checked_add(pause)).min();
        let Some(deadline) = deadline else { return Poll::Pending };
        let timers = &self.reactor.timers;
        if deadline <= now {
            timers.slots.borrow_mut()[self.key] = None;
            return Poll::Ready(());
        }
        self.deadline = Some(deadline);
        timers.slots.borrow_mut()[self.key] = Some((deadline, cx.waker().clone()));
        timers.expect(deadline);
        Poll::Pending
    }
}

impl Drop for Timer {
    fn drop(&mut self) {
        self.reactor.timers.slots.borrow_mut().remove(self.key);
    }
}

/// Completes `duration` after it is first polled. Dropping it does nothing more.
///
/// # Panics
///
/// If it is polled outside [`Executor::block_on`](super::Executor::block_on) and
/// [`Executor::run_async`](super::Executor::run_async).
pub async fn sleep(duration: Duration) {
    let reactor =
        Reactor::current().expect("`sleep` works only inside `Executor::block_on` or `run_async`");
    let mut timer = Timer::new(reactor);
    poll_fn(|cx| timer.poll(cx, duration)).await;
}
