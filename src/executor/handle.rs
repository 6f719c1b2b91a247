//! Stopping and watching a run.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use super::busy_poll::PolledSocket;
use crate::placement::Place;
use crate::want::Fallback;

/// Stops an [`Executor`](super::Executor), and tells how it waits. Clones refer to the same run.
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
///     thread::sleep(Duration::from_secs(10));
///     handle.stop();
/// });
/// executor.run(port, |_worker| |_batch, _socket| Ok(()))?;
/// # Ok::<(), xskit::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Handle(pub(super) Arc<RunState>);

/// What the workers, the supervisor and the handles of one run share.
#[derive(Debug, Default)]
pub(super) struct RunState {
    /// A stop was asked for. It is never cleared.
    pub(super) stopping: AtomicBool,
    /// The drain time after the stop is over. Sockets share this flag, to end their blocking calls.
    pub(super) aborting: Arc<AtomicBool>,
    state: Mutex<SupervisorState>,
    changed: Condvar,
}

/// What the supervisor waits on.
#[derive(Debug, Default)]
pub(super) struct SupervisorState {
    /// The workers have ended, so the supervisor should.
    pub(super) finished: bool,
    pub(super) places: Vec<Place>,
    pub(super) polled: Vec<PolledSocket>,
    /// Why the settings of their interfaces could not be changed.
    pub(super) napi_fallbacks: Vec<Fallback>,
    /// Set by each change, and cleared when the supervisor has woken for it.
    is_changed: bool,
}

impl Handle {
    pub(super) fn new() -> Self {
        Self(Arc::default())
    }

    /// Tells the workers to drain and end, and returns at once. It also works before the run starts.
    /// It takes a lock, so do not call it from a signal handler.
    pub fn stop(&self) {
        self.0.stopping.store(true, Ordering::Relaxed);
        self.0.wake_supervisor();
    }

    /// Whether a stop was asked for, or a worker has failed.
    #[inline]
    pub fn is_stopping(&self) -> bool {
        self.0.stopping.load(Ordering::Relaxed)
    }

    /// Where the worker of each socket runs, and why, in the order of the sockets. It is empty until the run
    /// starts, and under [`block_on`](super::Executor::block_on).
    pub fn placement(&self) -> Vec<Place> {
        self.0.lock().places.clone()
    }

    /// Whether every socket is really being busy-polled, by [its worker](super::Wait::BusyPoll) or by
    /// [a kernel thread](super::Wait::ThreadedBusyPoll). The kernel accepts
    /// the request even where it does nothing, and some drivers start only after the first packet.
    /// This is brought up to date four times a second.
    pub fn is_busy_polling(&self) -> bool {
        let sockets = &self.0.lock().polled;
        !sockets.is_empty() && sockets.iter().all(PolledSocket::is_in_effect)
    }

    /// Why busy polling or the deferral of interrupts was asked for and is not in effect.
    pub fn fallbacks(&self) -> Vec<Fallback> {
        let state = self.0.lock();
        let mut fallbacks: Vec<_> =
            state.polled.iter().filter_map(PolledSocket::fallback).collect();
        fallbacks.extend_from_slice(&state.napi_fallbacks);
        fallbacks
    }
}

impl RunState {
    pub(super) fn lock(&self) -> MutexGuard<'_, SupervisorState> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Makes a change and wakes the supervisor.
    pub(super) fn update_state(&self, change: impl FnOnce(&mut SupervisorState)) {
        let mut state = self.lock();
        change(&mut state);
        state.is_changed = true;
        self.changed.notify_all();
    }

    pub(super) fn wake_supervisor(&self) {
        self.update_state(|_| {});
    }

    /// Says whether the workers have ended.
    pub(super) fn wait_for_change(&self, timeout: Duration) -> bool {
        let waited =
            self.changed.wait_timeout_while(self.lock(), timeout, |state| !state.is_changed);
        let (mut state, _) = waited.unwrap_or_else(PoisonError::into_inner);
        state.is_changed = false;
        state.finished
    }
}
