//! Timers for the futures of one worker.

use std::future::poll_fn;
use std::rc::Rc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use super::reactor::Reactor;

/// A slot among a worker's timers.
pub(super) struct Timer {
    reactor: Rc<Reactor>,
    /// Its slot in the reactor's table, for as long as it lives.
    key: usize,
    /// `Some` from a poll that is pending until one that is ready.
    deadline: Option<Instant>,
}

impl Timer {
    pub(super) fn new(reactor: Rc<Reactor>) -> Self {
        let key = reactor.timers.slots.borrow_mut().insert(None);
        Self { reactor, key, deadline: None }
    }

    /// Has the next poll start afresh.
    pub(super) fn cancel(&mut self) {
        self.deadline = None;
    }

    /// Ready at the latest `pause` from now; a sooner deadline from an earlier call stays.
    pub(super) fn poll(&mut self, cx: &mut Context<'_>, pause: Duration) -> Poll<()> {
        let now = Instant::now();
        let deadline = self.deadline.take().into_iter().chain(now.checked_add(pause)).min();
        // A pause too long for an `Instant` never ends.
        let Some(deadline) = deadline else { return Poll::Pending };
        let timers = &self.reactor.timers;
        if deadline <= now {
            timers.slots.borrow_mut()[self.key] = None;
            return Poll::Ready(());
        }
        self.deadline = Some(deadline);
        timers.slots.borrow_mut()[self.key] = Some((deadline, cx.waker().clone()));
        timers.note_deadline(deadline);
        Poll::Pending
    }
}

impl Drop for Timer {
    fn drop(&mut self) {
        self.reactor.timers.slots.borrow_mut().remove(self.key);
    }
}

/// Completes `duration` after it is first polled.
///
/// # Cancel safety
///
/// Dropping the future cancels its timer. A new call waits for the whole of `duration` again.
///
/// # Panics
///
/// If it is polled outside [`Executor::block_on`](super::Executor::block_on) and
/// [`Executor::run_async`](super::Executor::run_async).
///
/// # Examples
///
/// ```
/// use std::time::Duration;
/// use xskit::executor::{Executor, sleep};
///
/// Executor::new().block_on(sleep(Duration::from_millis(1)))?;
/// # Ok::<(), xskit::Error>(())
/// ```
pub async fn sleep(duration: Duration) {
    let reactor =
        Reactor::current().expect("`sleep` works only inside `Executor::block_on` or `run_async`");
    let mut timer = Timer::new(reactor);
    poll_fn(|cx| timer.poll(cx, duration)).await;
}
