//! Stopping and watching a run.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock, PoisonError, Weak};
use std::time::Duration;

use crossbeam_utils::CachePadded;

use super::busy_poll::BusyPolled;
use crate::queue::{SocketInfo, Statistics};
use crate::want::Fallback;

/// Stops and watches an [`Executor`](super::Executor). Clones refer to the same run.
///
/// # Examples
///
/// ```no_run
/// use std::{thread, time::Duration};
/// use xskit::{Filter, Port, executor::Executor};
///
/// let port = Port::builder("eth0", Filter::udp_port(7777)).open()?;
/// let executor = Executor::new();
/// let handle = executor.handle();
/// thread::spawn(move || {
///     for _ in 0..10 {
///         thread::sleep(Duration::from_secs(1));
///         let packets: u64 = handle.statistics().iter().map(|worker| worker.packets).sum();
///         println!("{packets} packets so far");
///     }
///     handle.stop();
/// });
/// let report = executor.run(port, |_worker| |_batch, _socket| Ok(()))?;
/// println!("{:?}", report.sockets);
/// # Ok::<(), xskit::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Handle(pub(super) Arc<Shared>);

#[derive(Debug, Default)]
pub(super) struct Shared {
    /// A stop was asked for. It is never cleared.
    pub(super) stopping: AtomicBool,
    /// The drain time after the stop is over. Sockets share this flag, to end their blocking calls.
    pub(super) aborting: Arc<AtomicBool>,
    /// Each worker's, from the start of the run.
    pub(super) counters: OnceLock<Vec<Arc<CachePadded<Counters>>>>,
    state: Mutex<State>,
    changed: Condvar,
}

/// What the supervisor waits on.
#[derive(Debug, Default)]
pub(super) struct State {
    /// The workers have ended, so the supervisor should.
    pub(super) finished: bool,
    pub(super) busy_polled: Vec<BusyPolled>,
    /// Coalescing sockets whose interrupts the supervisor has yet to defer.
    pub(super) to_defer: Vec<Weak<SocketInfo>>,
    /// Where that failed.
    pub(super) not_deferred: Vec<Fallback>,
    /// Set by each change, and cleared when the supervisor has woken for it.
    is_changed: bool,
}

/// Which worker this is.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub struct Worker {
    /// Its number, from 0.
    pub index: usize,
    /// The core that it is pinned to. `None` under [`block_on`](super::Executor::block_on).
    pub core: Option<usize>,
}

/// What one worker has done so far.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub struct WorkerStatistics {
    /// Whose counters these are.
    pub worker: Worker,
    /// Packets received.
    pub packets: u64,
    /// Batches that they came in.
    pub batches: u64,
    /// Times that it looked and found nothing to do.
    pub idle_polls: u64,
    /// Times that it slept in the kernel.
    pub sleeps: u64,
}

/// How a run ended.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Report {
    /// Each worker's final counters.
    pub workers: Vec<WorkerStatistics>,
    /// The kernel's counters for each socket, in the order that they were given.
    pub sockets: Vec<Statistics>,
    /// Packets, or with multi-buffer pieces, still in a TX ring when the drain time ran out.
    pub unsent: usize,
    /// See [`Handle::fallbacks`].
    pub fallbacks: Vec<Fallback>,
}

/// A count with one writer, so that adding needs no atomic read-modify-write.
#[derive(Debug, Default)]
pub(super) struct Count(AtomicU64);

impl Count {
    #[inline]
    pub(super) fn add(&self, more: usize) {
        self.0.store(self.get() + more as u64, Ordering::Relaxed);
    }

    #[inline]
    fn get(&self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }
}

/// One worker's live counters. Only that worker writes them, and they have a cache line of their own.
#[derive(Debug)]
pub(super) struct Counters {
    worker: Worker,
    packets: Count,
    batches: Count,
    pub(super) idle_polls: Count,
    pub(super) sleeps: Count,
}

impl Counters {
    pub(super) fn new(worker: Worker) -> Arc<CachePadded<Counters>> {
        let [packets, batches, idle_polls, sleeps] = Default::default();
        Arc::new(CachePadded::new(Self { worker, packets, batches, idle_polls, sleeps }))
    }

    #[inline]
    pub(super) fn add_batch(&self, packets: usize) {
        self.packets.add(packets);
        self.batches.add(1);
    }

    fn read(&self) -> WorkerStatistics {
        WorkerStatistics {
            worker: self.worker,
            packets: self.packets.get(),
            batches: self.batches.get(),
            idle_polls: self.idle_polls.get(),
            sleeps: self.sleeps.get(),
        }
    }
}

impl Handle {
    pub(super) fn new() -> Self {
        Self(Arc::default())
    }

    /// Tells the workers to drain and end, and returns at once. It also works before the run starts.
    /// It takes a lock, so do not call it from a signal handler.
    pub fn stop(&self) {
        self.0.stopping.store(true, Ordering::Relaxed);
        self.0.update_state(|_| {});
    }

    /// Whether a stop was asked for, or a worker has failed.
    #[inline]
    pub fn is_stopping(&self) -> bool {
        self.0.stopping.load(Ordering::Relaxed)
    }

    /// Each worker's counters now. Empty until the run starts.
    pub fn statistics(&self) -> Vec<WorkerStatistics> {
        self.0.counters.get().into_iter().flatten().map(|counters| counters.read()).collect()
    }

    /// Whether every socket is really being [busy-polled](super::Wait::BusyPoll). The kernel accepts
    /// the request even where it does nothing, and some drivers start only after the first packet.
    /// This is brought up to date four times a second.
    pub fn is_busy_polling(&self) -> bool {
        let sockets = &self.0.lock().busy_polled;
        !sockets.is_empty() && sockets.iter().all(BusyPolled::is_in_effect)
    }

    /// Why busy polling or the deferral of interrupts was asked for and is not in effect.
    pub fn fallbacks(&self) -> Vec<Fallback> {
        let state = self.0.lock();
        let of_polling = state.busy_polled.iter().filter_map(BusyPolled::fallback);
        of_polling.chain(state.not_deferred.iter().cloned()).collect()
    }
}

impl Shared {
    pub(super) fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Makes a change and wakes the supervisor.
    pub(super) fn update_state(&self, change: impl FnOnce(&mut State)) {
        let mut state = self.lock();
        change(&mut state);
        state.is_changed = true;
        self.changed.notify_all();
    }

    pub(super) fn wait_for_change(&self, timeout: Duration) -> MutexGuard<'_, State> {
        let waited =
            self.changed.wait_timeout_while(self.lock(), timeout, |state| !state.is_changed);
        let (mut state, _) = waited.unwrap_or_else(PoisonError::into_inner);
        state.is_changed = false;
        state
    }
}
