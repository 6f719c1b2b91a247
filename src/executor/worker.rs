//! One worker: its core, what it has of its executor, and what it does when it has nothing to do.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;

use super::builder::{Executor, Wait};
use super::busy_poll::BusyPolled;
use super::handle::Handle;
use super::launch::OPERATION;
use crate::device::{Device, DeviceFiles};
use crate::error::{Error, Result};
use crate::queue::SocketInfo;
use crate::retry;
use crate::wait::{ThreadWaker, WaitSet};

/// How long [`Wait::Adaptive`] spins: about the latency that sleeping and waking again would add.
const ADAPTIVE_SPIN: Duration = Duration::from_micros(50);
const THIS_THREAD: Pid = Pid::from_raw(0);

/// Which worker this is.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub struct Worker {
    /// Its number, from 0.
    pub index: usize,
    /// The core that it is pinned to. `None` under [`block_on`](super::Executor::block_on).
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
        for socket in &set.sockets {
            if self.wait == Wait::BusyPoll {
                self.handle.0.update_state(|state| {
                    if !state.busy_polled.iter().any(|known| known.is_of(socket)) {
                        state.busy_polled.push(BusyPolled::start(socket, self.batch_size));
                    }
                });
            } else if self.wait == Wait::Coalesce && self.defers_interrupts {
                self.handle.0.update_state(|state| state.to_defer.push(Arc::downgrade(socket)));
            }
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
            Wait::Spin => IdleStep::Spin,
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

pub(crate) fn allowed_cores() -> Result<Vec<usize>> {
    let set = sched_getaffinity(THIS_THREAD).map_err(|errno| Error::os(OPERATION, errno))?;
    Ok((0..CpuSet::count()).filter(|&core| set.is_set(core) == Ok(true)).collect())
}

/// The cores that this thread may use, best first for `socket`.
pub(super) fn default_cores(socket: &SocketInfo) -> Result<Vec<usize>> {
    let mut near = Vec::new();
    if let Ok(device) = Device::query(socket.interface())
        && socket.is_bound_to(&device)
        && let Ok(files) = DeviceFiles::open(&device)
    {
        near = files.local_cores();
    }
    Ok(rank(allowed_cores()?, &near))
}

/// Puts the cores in `near` first. Core 0 comes last in its group, since the kernel does much of its
/// housekeeping there.
fn rank(mut allowed: Vec<usize>, near: &[usize]) -> Vec<usize> {
    allowed.sort_by_key(|core| (!near.contains(core), *core == 0));
    allowed
}

/// `core` need not be in the thread's current affinity mask, since one set aside with `isolcpus` is
/// not.
pub(crate) fn pin_this_thread(core: usize) -> Result<()> {
    let mut set = CpuSet::new();
    set.set(core).and_then(|()| sched_setaffinity(THIS_THREAD, &set)).map_err(|errno| {
        let reason = format!("core {core} does not exist, or is outside this process's cpuset");
        let remedy = format!("choose among {:?}", allowed_cores().unwrap_or_default());
        Error::invalid(OPERATION, reason, remedy).errno(errno)
    })
}

#[cfg(test)]
mod tests {
    #[test]
    fn near_cores_come_first() {
        assert_eq!(super::rank(vec![0, 1, 4, 5], &[4, 5, 6]), [4, 5, 1, 0]);
        assert_eq!(super::rank(vec![0, 1, 4, 5], &[0, 1, 2]), [1, 0, 4, 5]);
        assert_eq!(super::rank(vec![0, 1, 4], &[]), [1, 4, 0]);
    }
}
