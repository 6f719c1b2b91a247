//! The worker loop for per-batch closures.

use std::hint;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use super::handle::RunState;
use super::worker::{self, IdlePolicy, IdleStep, WorkerContext};
use crate::error::{Error, ErrorKind, Result};
use crate::queue::SocketFlag;
use crate::socket::{Receives, Socket};
use crate::umem::{Batch, Framing};
use crate::wait::{HEALTH_INTERVAL, Sleeper};

/// What a worker does with its batches.
pub(super) trait BatchHandler<D: Receives, F: Framing> {
    /// `socket` is the worker's socket number `index`.
    fn handle(
        &mut self,
        index: usize,
        batch: &mut Batch<F>,
        socket: &mut Socket<D, F>,
    ) -> Result<()>;

    /// Called when no socket has a batch. It says how long the worker may sleep.
    #[inline]
    fn idle(&mut self) -> Result<Duration> {
        Ok(HEALTH_INTERVAL)
    }

    /// Called when another process has taken over the port of one of the worker's sockets.
    fn taken_over(&mut self) {}
}

impl<D: Receives, F: Framing, H> BatchHandler<D, F> for H
where
    H: FnMut(&mut Batch<F>, &mut Socket<D, F>) -> Result<()>,
{
    #[inline(always)]
    fn handle(&mut self, _: usize, batch: &mut Batch<F>, socket: &mut Socket<D, F>) -> Result<()> {
        self(batch, socket)
    }
}

/// A socket with a batch of its own, since each socket may have its own UMEM.
struct ServedSocket<D: Receives, F: Framing> {
    index: usize,
    socket: Socket<D, F>,
    batch: Batch<F>,
}

impl<D: Receives, F: Framing> ServedSocket<D, F> {
    fn new(context: &WorkerContext, index: usize, mut socket: Socket<D, F>) -> Self {
        context.set_up_waiting(socket.wait_set());
        socket.abort_on(Arc::clone(&context.handle.0.aborting));
        socket.coalesce(context.delay);
        Self { index, batch: socket.batch(context.batch_size), socket }
    }

    /// Whether `error` only says that another process has taken the port over.
    fn is_taken_over(&self, error: &Error) -> bool {
        error.kind() == ErrorKind::Stopped && self.socket.info.flags.has(SocketFlag::End)
    }

    /// Handles batches until none waits, they come to `limit` packets, or `stop` is set. It says whether
    /// there was a batch. It is not inlined, so that `handler` has one call site and is inlined there.
    #[inline(never)]
    fn handle_batches(
        &mut self,
        limit: isize,
        stop: &AtomicBool,
        handler: &mut impl BatchHandler<D, F>,
    ) -> Result<bool> {
        let mut left = limit;
        while !stop.load(Ordering::Relaxed) {
            let count = self.socket.try_recv(&mut self.batch)?;
            if count == 0 {
                break;
            }
            handler.handle(self.index, &mut self.batch, &mut self.socket)?;
            if !self.batch.is_empty() {
                self.socket.recycle(&mut self.batch)?;
            }
            left -= count as isize;
            if left <= 0 {
                break;
            }
        }
        Ok(left < limit)
    }
}

/// Sleeps until the first socket's wait is over, or for `limit`.
fn sleep<D: Receives, F: Framing>(
    sleeper: &mut Sleeper,
    sockets: &mut [ServedSocket<D, F>],
    mut limit: Duration,
) -> Result<()> {
    for ServedSocket { socket, .. } in sockets {
        let until = socket.until_packets()?;
        if until.wants_packets() {
            sleeper.watch_sockets(socket.wait_set());
        }
        limit = limit.min(until.limit().unwrap_or(limit));
    }
    sleeper.sleep(limit)?;
    Ok(())
}

/// Gives `handler` one batch of each socket in turn until a stop, and then the packets that wait.
pub(super) fn serve<D: Receives, F: Framing>(
    context: &WorkerContext,
    sockets: Vec<Socket<D, F>>,
    handler: &mut impl BatchHandler<D, F>,
) -> Result<()> {
    let mut sockets: Vec<_> = sockets
        .into_iter()
        .enumerate()
        .map(|(index, socket)| ServedSocket::new(context, index, socket))
        .collect();
    let mut idle = IdlePolicy::new(context);
    let mut sleeper = Sleeper::new(Arc::clone(&context.waker));
    let RunState { stopping, aborting, .. } = &*context.handle.0;
    // A lone socket has none to take turns with.
    let packets_per_turn = if sockets.len() == 1 { isize::MAX } else { 1 };

    'serving: while !context.handle.is_stopping() {
        let mut had_work = false;
        for served in &mut sockets {
            match served.handle_batches(packets_per_turn, stopping, handler) {
                Ok(true) => had_work = true,
                Ok(false) => {}
                // The other sockets may still hold packets.
                Err(error) if served.is_taken_over(&error) => {
                    handler.taken_over();
                    break 'serving;
                }
                Err(error) => return Err(error),
            }
        }
        if had_work {
            idle.note_work();
            continue;
        }
        let longest_sleep = handler.idle()?;
        match idle.next_step(false) {
            IdleStep::Spin => hint::spin_loop(),
            IdleStep::BusyPoll => {
                for served in &sockets {
                    worker::busy_poll(served.socket.wait_set());
                }
            }
            IdleStep::Sleep => sleep(&mut sleeper, &mut sockets, longest_sleep)?,
        }
    }

    // Only what waits now is drained, so that a flood cannot hold up the stop.
    for served in &mut sockets {
        let waiting = served.socket.info().occupancy().rx as isize;
        if waiting > 0
            && let Err(error) = served.handle_batches(waiting, aborting, handler)
            && !served.is_taken_over(&error)
        {
            return Err(error);
        }
    }
    Ok(())
}
