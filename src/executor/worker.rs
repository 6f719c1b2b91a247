//! One worker: its core, what it has of its executor, and what it does when it has nothing to do.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use super::builder::{Executor, Wait};
use super::busy_poll::PolledSocket;
use super::handle::Handle;
use super::launch::OPERATION;
use crate::error::{Error, Result};
use crate::queue::SocketInfo;
use crate::retry;
use crate::wait::{ThreadWaker, WaitSet};

/// How long [`Wait::Adaptive`] spins: about the latency that sleeping and waking again would add.
const ADAPTIVE_SPIN: Duration = Duration::from_micros(50);

/// Which worker this is.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub struct Worker {
    /// Its number, from 0.
    pub index: usize,
    /// The core that it is pinned to. `None` if it is [left to the scheduler](crate::placement), and under
    /// [`block_on`](super::Executor::block_on).
    pub core: Option<usize>,
}

/// One worker's settings and waker. A clone refers to the same worker.
#[derive(Clone, Debug)]
pub(super) struct WorkerContext {
    pub(super) worker: Worker,
    wait: Wait,
    /// The coalescing delay that each socket is given. It is zero unless `wait` is [`Wait::Coalesce`].
    pub(super) delay: Duration,
    defers_interrupts: bool,
    pub(super) batch_size: usize,
    pub(super) handle: Handle,
    pub(super) waker: Arc<ThreadWaker>,
}

impl WorkerContext {
    pub(super) fn new(executor: &Executor, worker: Worker) -> Result<Self> {
        let delay = if executor.wait == Wait::Coalesce { executor.delay } else { Duration::ZERO };
        Ok(Self {
            worker,
            wait: executor.wait,
            delay,
            defers_interrupts: executor.defer_interrupts,
            batch_size: executor.batch_size,
            handle: executor.handle(),
            waker: ThreadWaker::new().map_err(|errno| Error::os(OPERATION, errno))?,
        })
    }

    /// Whether the drain time after a stop is over.
    pub(super) fn is_aborting(&self) -> bool {
        self.handle.0.aborting.load(Ordering::Relaxed)
    }

    /// Sets sockets up for this worker's way of waiting. A socket may come here more than once.
    pub(super) fn set_up_waiting(&self, set: &WaitSet) {
        let is_deferred = self.wait == Wait::Coalesce && self.defers_interrupts;
        if !is_deferred && !matches!(self.wait, Wait::BusyPoll | Wait::ThreadedBusyPoll) {
            return;
        }
        for socket in &set.sockets {
            self.handle.0.update_state(|state| {
                if !state.polled.iter().any(|known| known.is_of(socket)) {
                    state.polled.push(PolledSocket::start(socket, self.wait, self.batch_size));
                }
            });
        }
    }

    /// Kicks until the TX ring is empty and, in zero-copy mode, the driver has completed the packets.
    /// It gives up on an error, after `limit`, or when the drain time is over.
    pub(super) fn finish_sending(&self, socket: &SocketInfo, limit: Duration) {
        let kick = || {
            if self.is_aborting() || !socket.is_sending() {
                return true;
            }
            socket.kick_tx().is_err() || !socket.is_sending()
        };
        retry::until(limit, kick, |&is_over| is_over);
    }
}

/// What a worker does once, when it has found nothing to do.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum IdleStep {
    Spin,
    /// Call [`busy_poll`] on each set whose packets are awaited.
    BusyPoll,
    Sleep,
}

/// Turns a worker's [`Wait`] into steps. The sources say until when to wait, and this says how.
#[derive(Debug)]
pub(super) struct IdlePolicy {
    wait: Wait,
    /// When the worker first found nothing to do. `None` until then, so that a busy one reads no clock.
    idle_since: Option<Instant>,
}

impl IdlePolicy {
    pub(super) fn new(context: &WorkerContext) -> Self {
        Self { wait: context.wait, idle_since: None }
    }

    #[inline]
    pub(super) fn note_work(&mut self) {
        self.idle_since = None;
    }

    /// While a task `awaits_sending`, a fast NIC could run dry during even the shortest sleep. So a
    /// coalescing worker then spins first, as an adaptive one does.
    pub(super) fn next_step(&mut self, awaits_sending: bool) -> IdleStep {
        match self.wait {
            Wait::Spin | Wait::ThreadedBusyPoll => IdleStep::Spin,
            Wait::BusyPoll => IdleStep::BusyPoll,
            Wait::Sleep => IdleStep::Sleep,
            Wait::Coalesce if !awaits_sending => IdleStep::Sleep,
            Wait::Adaptive | Wait::Coalesce => {
                let idle_since = self.idle_since.get_or_insert_with(Instant::now);
                if idle_since.elapsed() < ADAPTIVE_SPIN { IdleStep::Spin } else { IdleStep::Sleep }
            }
        }
    }
}

/// Makes a receive call on each socket, in which the kernel runs the driver's NAPI poll.
pub(super) fn busy_poll(set: &WaitSet) {
    for socket in &set.sockets {
        // The supervisor, or the socket's own future, reports a deleted device.
        let _ = socket.kick_rx();
    }
}
