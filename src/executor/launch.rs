//! Starting workers, supervising them, and collecting what becomes of them.

use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::Instant;
use std::{mem, panic, thread};

use super::builder::{Executor, Wait};
use super::busy_poll::{self, DriverControl};
use super::handle::Handle;
use super::worker::{Worker, WorkerContext};
use crate::diagnostics::trace;
use crate::error::{Error, ErrorKind, Result};
use crate::placement::{self, Place, Survey, Work};
use crate::queue::SocketInfo;
use crate::socket::{Direction, Socket, close_together};
use crate::umem::Framing;
use crate::wait::HEALTH_INTERVAL;

pub(super) const OPERATION: &str = "run the executor";

/// What the workers run, which decides what the supervisor does for them.
#[derive(PartialEq)]
pub(super) enum RunKind {
    /// A deleted device wakes no socket, and a loop that is busy or spins reads no clock. So the
    /// supervisor checks the devices.
    Batches,
    /// An async socket checks its own device. But a future may drop its socket before the run ends,
    /// and the supervisor then closes that socket.
    Futures,
}

/// Runs `work` on the calling thread.
pub(super) fn on_this_thread<T>(
    executor: &Executor,
    work: impl FnOnce(WorkerContext) -> Result<T>,
) -> Result<T> {
    let context = WorkerContext::new(executor, Worker { index: 0, core: None })?;
    let supervisor = Supervisor::new(executor, vec![context.clone()], Vec::new(), RunKind::Futures);
    supervisor.supervise(|| work(context))?
}

/// Deals `sockets` out to workers, and runs `work` on each.
pub(super) fn on_workers<D: Direction, F: Framing>(
    executor: &Executor,
    sockets: impl IntoIterator<Item = Socket<D, F>>,
    kind: RunKind,
    work: impl Fn(WorkerContext, Vec<Socket<D, F>>) -> Result<()> + Sync,
) -> Result<()> {
    let sockets: Vec<_> = sockets.into_iter().collect();
    // A worker drops its sockets before it finishes sending, so the port's resources are held here. Some
    // zero-copy drivers send only while a program is attached, and a process that takes over is not to
    // bind before the sockets have closed.
    let _port_resources: Vec<_> = sockets.iter().filter_map(Socket::port_resources).collect();
    let infos: Vec<_> = sockets.iter().map(|socket| Arc::clone(&socket.info)).collect();

    let places = place(executor, &sockets)?;
    let mut contexts = Vec::new();
    let mut shares = Vec::new();
    for (socket, place) in sockets.into_iter().zip(&places) {
        // Workers are numbered in the order of their first sockets.
        if place.worker == contexts.len() {
            let worker = Worker { index: place.worker, core: place.core };
            contexts.push(WorkerContext::new(executor, worker)?);
            shares.push(Vec::new());
        }
        shares[place.worker].push(socket);
        trace::info("placement", &place.interface, format_args!("{place}"));
    }
    executor.handle.0.lock().places = places;

    let supervisor = Supervisor::new(executor, contexts, infos, kind);
    supervisor.supervise(|| run_workers(&supervisor, shares, &work))?;
    supervisor.finish()
}

/// A place for each socket.
fn place<D: Direction, F: Framing>(
    executor: &Executor,
    sockets: &[Socket<D, F>],
) -> Result<Vec<Place>> {
    if sockets.is_empty() {
        return Err(Error::invalid(OPERATION, "there are no sockets", "pass at least one"));
    }
    let work = |socket: &Socket<D, F>| {
        let polls = executor.wait == Wait::BusyPoll
            && busy_poll::works_at_once(socket.info(), executor.batch_size);
        if polls && socket.receives() { Work::BusyPoll } else { socket.work() }
    };
    let survey = Survey::of_sockets(sockets.iter().map(|socket| (socket.info(), work(socket))));
    match executor.cores.as_deref() {
        None => survey.plan(),
        Some([]) => {
            Err(Error::invalid(OPERATION, "the list of cores is empty", "name at least one"))
        }
        Some(cores) => survey.deal_to(cores),
    }
}

/// Starts a thread for each share of the sockets, and waits for them all.
fn run_workers<D: Direction, F: Framing>(
    supervisor: &Supervisor<'_>,
    shares: Vec<Vec<Socket<D, F>>>,
    work: &(impl Fn(WorkerContext, Vec<Socket<D, F>>) -> Result<()> + Sync),
) {
    let run_worker = |context: &WorkerContext, share: Vec<Socket<D, F>>| {
        let _guard = StopOnPanic(&context.handle);
        let infos: Vec<_> = share.iter().map(|socket| Arc::downgrade(&socket.info)).collect();
        let pinned = context.worker.core.map_or(Ok(()), placement::pin_this_thread);
        supervisor.record(pinned.and_then(|()| work(context.clone(), share)));
        for socket in infos.iter().filter_map(Weak::upgrade) {
            context.finish_sending(&socket, supervisor.executor.drain);
        }
    };
    thread::scope(|scope| {
        let mut threads = Vec::new();
        for (context, share) in supervisor.contexts.iter().zip(shares) {
            let name = format!("xskit-worker-{}", context.worker.index);
            let builder = thread::Builder::new().name(name);
            match builder.spawn_scoped(scope, move || run_worker(context, share)) {
                Ok(thread) => threads.push(thread),
                Err(error) => supervisor.record(Err(Error::io(OPERATION, &error))),
            }
        }
        for thread in threads {
            if let Err(payload) = thread.join() {
                panic::resume_unwind(payload);
            }
        }
    });
}

/// Turns a `Stopped` error into success, since that is how a worker normally ends.
pub(super) fn unless_stopped(result: Result<()>) -> Result<()> {
    match result {
        Err(error) if error.kind() == ErrorKind::Stopped => Ok(()),
        result => result,
    }
}

/// Stops the other workers if this one panics, so that the panic can reach the caller.
struct StopOnPanic<'a>(&'a Handle);

impl Drop for StopOnPanic<'_> {
    fn drop(&mut self) {
        if thread::panicking() {
            self.0.stop();
        }
    }
}

/// Ends the supervisor's thread, also when the work panics.
struct FinishOnDrop<'a>(&'a Handle);

impl Drop for FinishOnDrop<'_> {
    fn drop(&mut self) {
        self.0.0.update_state(|state| state.finished = true);
    }
}

/// A thread that mostly sleeps, and does what needs a clock so that busy workers read none. It checks
/// for deleted devices, closes dropped sockets, follows busy polling, defers interrupts, and times the
/// drain after a stop.
struct Supervisor<'a> {
    executor: &'a Executor,
    contexts: Vec<WorkerContext>,
    /// Keeps the run's sockets open after their workers have dropped them, until they have sent all.
    sockets: Mutex<Vec<Arc<SocketInfo>>>,
    kind: RunKind,
    first_error: Mutex<Option<Error>>,
}

impl<'a> Supervisor<'a> {
    fn new(
        executor: &'a Executor,
        contexts: Vec<WorkerContext>,
        sockets: Vec<Arc<SocketInfo>>,
        kind: RunKind,
    ) -> Self {
        let sockets = Mutex::new(sockets);
        Self { executor, contexts, sockets, kind, first_error: Mutex::new(None) }
    }

    fn sockets(&self) -> MutexGuard<'_, Vec<Arc<SocketInfo>>> {
        self.sockets.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Keeps the first error of the run, and stops the run with it.
    fn record(&self, result: Result<()>) {
        if let Err(error) = unless_stopped(result) {
            self.first_error.lock().unwrap_or_else(PoisonError::into_inner).get_or_insert(error);
            self.executor.handle.stop();
        }
    }

    /// Closes the sockets that are left, and gives the run's first error.
    fn finish(self) -> Result<()> {
        let sockets = mem::take(&mut *self.sockets());
        for socket in &sockets {
            let unsent = socket.occupancy().tx as u64;
            socket.own_counters().tx_unsent.fetch_add(unsent, Ordering::Relaxed);
        }
        close_together(sockets);
        match self.first_error.into_inner().unwrap_or_else(PoisonError::into_inner) {
            Some(error) => Err(error),
            None => Ok(()),
        }
    }

    /// Supervises for as long as `work` runs on the calling thread.
    fn supervise<T>(&self, work: impl FnOnce() -> T) -> Result<T> {
        thread::scope(|scope| {
            let _finish = FinishOnDrop(&self.executor.handle);
            let builder = thread::Builder::new().name("xskit-supervisor".to_owned());
            let spawned = builder.spawn_scoped(scope, || self.run());
            spawned.map_err(|error| Error::io(OPERATION, &error))?;
            Ok(work())
        })
    }

    fn run(&self) {
        let Executor { handle, drain, .. } = self.executor;
        let pinned = self.contexts.iter().filter_map(|context| context.worker.core);
        let mut drivers = DriverControl::new(self.executor, pinned.collect());
        let mut stopped_at = None;
        let mut pause = HEALTH_INTERVAL;
        loop {
            let is_finished = handle.0.wait_for_change(pause);
            drivers.follow(&handle.0);
            if is_finished {
                return;
            }

            if handle.is_stopping() {
                let stopped_at = stopped_at.get_or_insert_with(Instant::now);
                let left = drain.saturating_sub(stopped_at.elapsed());
                handle.0.aborting.store(left.is_zero(), Ordering::Relaxed);
                pause = if left.is_zero() { HEALTH_INTERVAL } else { left.min(HEALTH_INTERVAL) };
                for context in &self.contexts {
                    context.waker.notify();
                }
            } else if self.kind == RunKind::Batches {
                for socket in self.sockets().iter() {
                    self.record(socket.check_device());
                }
            } else {
                self.close_dropped_sockets();
            }
        }
    }

    /// Closes the sockets that futures have dropped and that have nothing left to send. Until it closes,
    /// a socket goes on taking the packets of its queue, which nobody reads.
    fn close_dropped_sockets(&self) {
        let is_done = |socket: &mut Arc<SocketInfo>| {
            if Arc::strong_count(socket) > 1 {
                return false;
            }
            if socket.is_sending() {
                // After an error the socket stays, and its packets are counted when the run ends.
                let _ = socket.kick_tx();
            }
            !socket.is_sending()
        };
        let done = self.sockets().extract_if(.., is_done).collect();
        close_together(done);
    }
}
