//! What futures can ask of their worker: to spawn, to yield and to sleep.

use std::cell::Cell;
use std::fmt;
use std::future::poll_fn;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use super::reactor::Reactor;
use super::wait_table::{WaitEntry, WaitKey};
use crate::wait::yield_to_others;

/// Awaits the output of a [spawned](spawn_local) task. Dropping it lets the task run on.
///
/// # Cancel safety
///
/// The output is taken only in the poll that completes. After a wait on `&mut handle` is given up,
/// awaiting the handle again still gives it.
pub struct JoinHandle<T>(Rc<TaskOutput<T>>);

/// Shared by a task and its `JoinHandle`.
struct TaskOutput<T> {
    output: Cell<Option<T>>,
    waiter: Cell<Option<Waker>>,
}

/// Runs `future` beside the others on this worker. It is dropped when the worker ends, and a panic
/// in it is a panic of the worker.
///
/// # Panics
///
/// Outside [`Executor::block_on`](super::Executor::block_on) and
/// [`Executor::run_async`](super::Executor::run_async).
///
/// # Examples
///
/// ```
/// use std::rc::Rc;
/// use xskit::executor::{Executor, spawn_local};
///
/// // It need not be `Send`.
/// let numbers = Rc::new([1, 2, 3]);
/// let sum = Executor::new().block_on(async {
///     spawn_local(async move { numbers.iter().sum::<u32>() }).await
/// })?;
/// assert_eq!(sum, 6);
/// # Ok::<(), xskit::Error>(())
/// ```
pub fn spawn_local<T: 'static>(future: impl Future<Output = T> + 'static) -> JoinHandle<T> {
    let reactor = Reactor::current()
        .expect("`spawn_local` works only inside `Executor::block_on` or `run_async`");
    let shared = Rc::new(TaskOutput { output: Cell::new(None), waiter: Cell::new(None) });
    let handle = JoinHandle(Rc::clone(&shared));
    reactor.spawned.borrow_mut().push(Box::pin(async move {
        shared.output.set(Some(future.await));
        if let Some(waiter) = shared.waiter.take() {
            waiter.wake();
        }
    }));
    reactor.context.waker.notify();
    handle
}

/// Lets the worker's other tasks run.
///
/// # Cancel safety
///
/// The future holds nothing, so dropping it has no effect.
///
/// # Examples
///
/// ```
/// use std::{cell::Cell, rc::Rc};
/// use xskit::executor::{Executor, spawn_local, yield_now};
///
/// Executor::new().block_on(async {
///     let is_done = Rc::new(Cell::new(false));
///     let flag = Rc::clone(&is_done);
///     spawn_local(async move { flag.set(true) });
///     while !is_done.get() {
///         yield_now().await;
///     }
/// })?;
/// # Ok::<(), xskit::Error>(())
/// ```
pub async fn yield_now() {
    let mut yielded = false;
    poll_fn(|cx| {
        if yielded {
            return Poll::Ready(());
        }
        yielded = true;
        yield_to_others(cx)
    })
    .await;
}

impl<T> Future for JoinHandle<T> {
    type Output = T;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<T> {
        if let Some(output) = self.0.output.take() {
            return Poll::Ready(output);
        }
        self.0.waiter.set(Some(cx.waker().clone()));
        Poll::Pending
    }
}

impl<T> fmt::Debug for JoinHandle<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("JoinHandle").finish_non_exhaustive()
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
    // A time too long for an `Instant` never ends.
    let deadline = Instant::now().checked_add(duration);
    let mut timer = Timer { reactor, key: None };
    poll_fn(|cx| {
        if deadline.is_some_and(|deadline| deadline <= Instant::now()) {
            return Poll::Ready(());
        }
        let entry = WaitEntry { source: None, deadline, waker: cx.waker().clone() };
        timer.reactor.waits.replace(&mut timer.key, entry);
        Poll::Pending
    })
    .await;
}

/// Takes a sleep out of its worker's table when the future ends or is dropped.
struct Timer {
    reactor: Rc<Reactor>,
    key: Option<WaitKey>,
}

impl Drop for Timer {
    fn drop(&mut self) {
        self.reactor.waits.cancel(self.key.take());
    }
}
