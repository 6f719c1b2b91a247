//! A thread that mostly sleeps, and does what needs a clock so that the workers' loops read none: it
//! checks for deleted devices, follows busy polling, defers interrupts, and times the drain after a stop.

use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};
use std::thread;
use std::time::{Duration, Instant};

use super::builder::Executor;
use super::context::WorkerContext;
use super::deferral::Deferrals;
use super::failure::{FirstError, OPERATION};
use super::handle::Handle;
use crate::error::{Error, Result};
use crate::queue::SocketInfo;
use crate::socket::HEALTH_INTERVAL;
use crate::want::Fallback;

/// How long packets may wait in the driver, when workers coalesce and interrupts are deferred.
const DEFERRAL: Duration = Duration::from_micros(50);

pub(super) struct Supervisor<'a> {
    pub(super) executor: &'a Executor,
    pub(super) contexts: &'a [WorkerContext],
    /// Sockets whose deleted device ends the run.
    pub(super) checked: &'a [Arc<SocketInfo>],
    pub(super) first_error: &'a FirstError<'a>,
}

/// Ends the supervisor, also when the work panics.
struct Finish<'a>(&'a Handle);

impl Drop for Finish<'_> {
    fn drop(&mut self) {
        self.0.0.update_state(|state| state.finished = true);
    }
}

impl Supervisor<'_> {
    /// Supervises for as long as `work` runs on the calling thread.
    pub(super) fn supervise<T>(&self, work: impl FnOnce() -> T) -> Result<T> {
        thread::scope(|scope| {
            let _finish = Finish(&self.executor.handle);
            let builder = thread::Builder::new().name("xskit-supervisor".to_owned());
            builder
                .spawn_scoped(scope, || self.run())
                .map_err(|error| Error::io(OPERATION, &error))?;
            Ok(work())
        })
    }

    fn run(&self) {
        let Executor { handle, drain, defer_interrupts, .. } = self.executor;
        let mut deferrals = defer_interrupts.then(Deferrals::default);
        let mut stopped_at = None;
        let mut pause = HEALTH_INTERVAL;
        loop {
            let mut state = handle.0.wait_for_change(pause);
            state.busy_polled.iter_mut().for_each(|socket| socket.update(deferrals.as_mut()));
            for socket in std::mem::take(&mut state.to_defer).iter().filter_map(Weak::upgrade) {
                let failed = deferrals.as_mut().and_then(|all| all.apply(&socket, DEFERRAL));
                let is_news = |failed: &Fallback| !state.not_deferred.contains(failed);
                let failed = failed.filter(is_news);
                state.not_deferred.extend(failed);
            }
            if state.finished {
                return;
            }
            drop(state);
            if handle.is_stopping() {
                let left =
                    drain.saturating_sub(stopped_at.get_or_insert_with(Instant::now).elapsed());
                handle.0.aborting.store(left.is_zero(), Ordering::Relaxed);
                pause = if left.is_zero() { HEALTH_INTERVAL } else { left.min(HEALTH_INTERVAL) };
                self.contexts.iter().for_each(|context| context.waker.notify());
            } else {
                self.checked
                    .iter()
                    .for_each(|socket| self.first_error.record(socket.check_device()));
            }
        }
    }
}
