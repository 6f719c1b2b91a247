//! Starting workers and collecting what becomes of them.

use std::sync::Arc;
use std::time::Duration;
use std::{panic, thread};

use super::builder::Executor;
use super::context::WorkerContext;
use super::cores;
use super::failure::{FirstError, OPERATION};
use super::handle::{Counters, Handle, Report, Worker};
use super::supervisor::Supervisor;
use super::wait::Wait;
use super::waker::WorkerWaker;
use crate::error::{Error, Result};
use crate::socket::{Direction, Socket, close_together};
use crate::umem::Framing;

/// Who finds out that a device was deleted, which wakes no socket.
#[derive(PartialEq)]
pub(super) enum DeviceCheck {
    /// The loop for batches reads no clock, so the supervisor asks on its behalf.
    BySupervisor,
    /// An async socket asks whenever its timer fires.
    ByFutures,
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

/// A context for each of `cores`. The executor's handle shows their counters from then on.
fn make_contexts(
    executor: &Executor,
    cores: impl Iterator<Item = Option<usize>>,
) -> Result<Vec<WorkerContext>> {
    let context = |(index, core)| {
        let worker = Worker { index, core };
        let (wait, batch_size, handle) = (executor.wait, executor.batch_size, executor.handle());
        Ok(WorkerContext {
            worker,
            wait,
            delay: if wait == Wait::Coalesce { executor.delay } else { Duration::ZERO },
            batch_size,
            handle,
            counters: Counters::new(worker),
            waker: WorkerWaker::new()?,
        })
    };
    let contexts = cores.enumerate().map(context).collect::<Result<Vec<_>>>()?;
    executor
        .handle
        .0
        .counters
        .get_or_init(|| contexts.iter().map(|context| Arc::clone(&context.counters)).collect());
    Ok(contexts)
}

/// Runs `work` on the calling thread.
pub(super) fn on_this_thread<T>(
    executor: &Executor,
    work: impl FnOnce(WorkerContext) -> Result<T>,
) -> Result<T> {
    let contexts = make_contexts(executor, std::iter::once(None))?;
    let first_error = FirstError::new(&executor.handle);
    Supervisor { executor, contexts: &contexts, checked: &[], first_error: &first_error }
        .supervise(|| work(contexts[0].clone()))?
}

/// Deals `sockets` out to pinned threads, and runs `work` on each.
pub(super) fn on_pinned_threads<D: Direction, F: Framing>(
    executor: &Executor,
    sockets: impl IntoIterator<Item = Socket<D, F>>,
    device_check: DeviceCheck,
    work: impl Fn(WorkerContext, Vec<Socket<D, F>>) -> Result<()> + Sync,
) -> Result<Report> {
    let sockets: Vec<_> = sockets.into_iter().collect();
    let infos: Vec<_> = sockets.iter().map(|socket| Arc::clone(&socket.info)).collect();
    // A worker drops its sockets before it finishes sending. Some zero-copy drivers send only while a
    // program is attached, and a process that takes over is not to bind before these have closed.
    let _kept: Vec<_> = sockets.iter().filter_map(Socket::kept).collect();
    let cores = match (&executor.cores, infos.first()) {
        (_, None) => {
            return Err(Error::invalid(OPERATION, "there are no sockets", "pass at least one"));
        }
        (Some(cores), _) if cores.is_empty() => {
            return Err(Error::invalid(
                OPERATION,
                "the list of cores is empty",
                "name at least one",
            ));
        }
        (Some(cores), _) => cores.clone(),
        (None, Some(first)) => cores::default_for(first)?,
    };
    let contexts = make_contexts(executor, cores.into_iter().take(sockets.len()).map(Some))?;
    let mut shares: Vec<Vec<_>> = contexts.iter().map(|_| Vec::new()).collect();
    for (index, socket) in sockets.into_iter().enumerate() {
        shares[index % contexts.len()].push(socket);
    }

    let first_error = FirstError::new(&executor.handle);
    let run_worker = |context: &WorkerContext, share: Vec<Socket<D, F>>| {
        let _guard = StopOnPanic(&executor.handle);
        let own: Vec<_> = share.iter().map(|socket| Arc::clone(&socket.info)).collect();
        let pinned = context.worker.core.map_or(Ok(()), cores::pin_this_thread);
        first_error.record(pinned.and_then(|()| work(context.clone(), share)));
        own.iter().for_each(|socket| context.finish_sending(socket, executor.drain));
    };
    let checked = if device_check == DeviceCheck::BySupervisor { &infos[..] } else { &[] };
    Supervisor { executor, contexts: &contexts, checked, first_error: &first_error }.supervise(
        || {
            thread::scope(|scope| {
                let mut threads = Vec::new();
                for (context, share) in contexts.iter().zip(shares) {
                    let builder = thread::Builder::new()
                        .name(format!("xskit-worker-{}", context.worker.index));
                    match builder.spawn_scoped(scope, move || run_worker(context, share)) {
                        Ok(thread) => threads.push(thread),
                        Err(error) => first_error.record(Err(Error::io(OPERATION, &error))),
                    }
                }
                for thread in threads {
                    thread.join().unwrap_or_else(|payload| panic::resume_unwind(payload));
                }
            });
        },
    )?;

    first_error.into_result()?;
    let report = Report {
        workers: executor.handle.statistics(),
        sockets: infos.iter().map(|socket| socket.statistics()).collect::<Result<_>>()?,
        unsent: infos.iter().map(|socket| socket.occupancy().tx).sum(),
        fallbacks: executor.handle.fallbacks(),
    };
    close_together(infos);
    Ok(report)
}
