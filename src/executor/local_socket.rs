//! The async socket under the executor.

use std::fmt;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use super::reactor::{Reactor, Reader};
use super::timer::Timer;
use crate::async_socket::{Driver, Napping, Registration, Runtime, Side};
use crate::error::{Error, ErrorKind, Fixed, Result};
use crate::queue::SocketInfo;
use crate::socket::{Duplex, STOPPED};
use crate::umem::SingleBuffer;

/// Calls on one socket that may complete in a row before the worker's other tasks get a turn.
const CALLS_PER_TURN: u8 = 8;

const OTHER_RUN: Fixed = Fixed {
    kind: ErrorKind::InvalidInput,
    operation: "wait on an async socket",
    reason: "it was made in another run of the executor, which cannot wake it here",
    remedy: "take the socket out with `into_inner`, and make a new async socket of it",
};

/// An [`AsyncSocket`](crate::AsyncSocket) that the executor wakes. It stays on its worker.
///
/// [`Executor::run_async`](super::Executor::run_async) makes one for each socket, and has an example.
pub type AsyncSocket<D = Duplex, F = SingleBuffer> = crate::async_socket::AsyncSocket<Local, D, F>;

/// The [`Runtime`] of a socket under the executor.
pub struct Local {
    reactor: Rc<Reactor>,
    socket: Arc<SocketInfo>,
    /// Its key in the reactor's `readers`, for as long as it lives.
    reader: usize,
    /// By [`Side`].
    timers: [Timer; 2],
    /// Calls since the task last yielded or waited for packets: at most [`CALLS_PER_TURN`].
    calls: u8,
    /// After a stop, how many packets may still be received.
    left_to_drain: Option<usize>,
}

impl Local {
    fn new(reactor: Rc<Reactor>, socket: Arc<SocketInfo>) -> Self {
        let reader = reactor.readers.borrow_mut().insert(Reader {
            socket: Arc::clone(&socket),
            waker: None,
            naps: false,
        });
        let timers = [(); 2].map(|()| Timer::new(Rc::clone(&reactor)));
        Self { reactor, socket, reader, timers, calls: 0, left_to_drain: None }
    }

    /// Has the reactor wake the task at a stop, and unless it `naps` for a packet too.
    fn park(&mut self, cx: &Context<'_>, naps: bool) -> Result<()> {
        if self.left_to_drain.is_some() {
            return Err(STOPPED.error());
        }
        self.calls = 0;
        let reader = &mut self.reactor.readers.borrow_mut()[self.reader];
        (reader.waker, reader.naps) = (Some(cx.waker().clone()), naps);
        Ok(())
    }
}

impl Runtime for Local {}

impl Driver for Local {
    fn register(socket: &Registration<'_>) -> Result<Self> {
        let reactor = Reactor::current().ok_or_else(|| {
            let remedy = "call this inside `Executor::block_on` or `Executor::run_async`";
            socket.info.locate(Error::invalid(
                "make an async socket",
                "no executor runs here",
                remedy,
            ))
        })?;
        reactor.context.set_up_waiting(socket.info);
        Ok(Self::new(reactor, Arc::clone(socket.info)))
    }

    #[inline]
    fn poll_proceed(&mut self, cx: &mut Context<'_>, side: Side) -> Poll<Result<()>> {
        // Yielding comes before any error. Otherwise a task that ignores errors would never yield,
        // and the worker could not stop.
        if self.calls == CALLS_PER_TURN {
            self.calls = 0;
            cx.waker().wake_by_ref();
            return Poll::Pending;
        }
        self.calls += 1;
        if !self.reactor.is_current() {
            return Poll::Ready(Err(OTHER_RUN.error()));
        }
        let drained = side == Side::Recv
            && self.reactor.context.handle.is_stopping()
            && *self.left_to_drain.get_or_insert_with(|| self.socket.occupancy().rx) == 0;
        Poll::Ready(if drained { Err(STOPPED.error()) } else { Ok(()) })
    }

    fn poll_readable(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        self.park(cx, false)?;
        Poll::Pending
    }

    fn poll_nap(&mut self, cx: &mut Context<'_>, Napping(nap): Napping) -> Poll<Result<()>> {
        self.park(cx, true)?;
        // Never ready at once, so that other tasks run while this one spins.
        let timer = &mut self.timers[Side::Recv as usize];
        timer.cancel();
        if timer.poll(cx, nap.less_slack()).is_ready() {
            cx.waker().wake_by_ref();
        }
        Poll::Pending
    }

    fn delay(&self) -> Option<Duration> {
        Some(self.reactor.context.delay)
    }

    fn poll_timer(&mut self, cx: &mut Context<'_>, side: Side, pause: Duration) -> Poll<()> {
        if side == Side::Send {
            self.reactor.awaits_sending.set(true);
        }
        self.timers[side as usize].poll(cx, pause)
    }

    #[inline]
    fn note_received(&mut self, packets: usize) {
        self.reactor.context.counters.add_batch(packets);
        self.left_to_drain = self.left_to_drain.map(|left| left.saturating_sub(packets));
    }

    fn for_sending_half(&self) -> Self {
        Self::new(Rc::clone(&self.reactor), Arc::clone(&self.socket))
    }
}

impl Drop for Local {
    fn drop(&mut self) {
        self.reactor.readers.borrow_mut().remove(self.reader);
    }
}

impl fmt::Debug for Local {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Local")
            .field("worker", &self.reactor.context.worker)
            .finish_non_exhaustive()
    }
}
