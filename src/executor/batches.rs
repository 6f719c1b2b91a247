//! The worker loop for per-batch closures.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use super::context::WorkerContext;
use super::handle::Shared;
use super::idle::Idler;
use crate::error::{Error, ErrorKind, Result};
use crate::queue::Duty;
use crate::socket::{HEALTH_INTERVAL, Nap, Receives, Retry, Socket};
use crate::umem::{Batch, Framing};

/// A socket with a batch of its own, since each socket may have its own UMEM.
struct Receiver<D: Receives, F: Framing> {
    socket: Socket<D, F>,
    batch: Batch<F>,
    /// The socket's latest, while the worker is idle.
    nap: Option<Nap>,
}

impl<D: Receives, F: Framing> Receiver<D, F> {
    fn is_replaced(&self, error: &Error) -> bool {
        error.kind() == ErrorKind::Stopped && self.socket.info.duties.has(Duty::End)
    }

    /// Handles batches until none waits, they come to `limit` packets, or `stop` is set. It says
    /// whether there was one. Not inlined, so that `handler` has one call site and is.
    #[inline(never)]
    fn handle_batches(
        &mut self,
        context: &WorkerContext,
        (mut limit, stop): (isize, &AtomicBool),
        handler: &mut impl FnMut(&mut Batch<F>, &mut Socket<D, F>) -> Result<()>,
    ) -> Result<bool> {
        let (counters, first_limit) = (&**context.counters, limit);
        while !stop.load(Ordering::Relaxed) {
            let count = self.socket.try_recv(&mut self.batch)?;
            if count == 0 {
                break;
            }
            counters.add_batch(count);
            handler(&mut self.batch, &mut self.socket)?;
            if !self.batch.is_empty() {
                self.socket.recycle(&mut self.batch)?;
            }
            limit -= count as isize;
            if limit <= 0 {
                break;
            }
        }
        Ok(limit < first_limit)
    }
}

/// Waits for the packets of the sockets that do not nap, or for the first nap to end.
fn wait<D: Receives, F: Framing>(
    idler: &mut Idler<'_>,
    receivers: &mut [Receiver<D, F>],
    retry: &mut Retry,
) -> Result<()> {
    receivers.iter_mut().for_each(|receiver| receiver.nap = receiver.socket.nap());
    let pause =
        |it: &Receiver<D, F>| it.nap.map_or_else(|| it.socket.idle_pause(retry), Nap::less_slack);
    let limit = || receivers.iter().map(pause).fold(HEALTH_INTERVAL, Duration::min);
    let awake = receivers.iter().filter(|receiver| receiver.nap.is_none());
    idler.wait(awake.map(|receiver| receiver.socket.info()), std::iter::empty(), limit)
}

/// Gives `handler` one batch of each socket in turn until a stop, and then the packets that wait.
pub(super) fn serve<D: Receives, F: Framing>(
    context: &WorkerContext,
    sockets: Vec<Socket<D, F>>,
    mut handler: impl FnMut(&mut Batch<F>, &mut Socket<D, F>) -> Result<()>,
) -> Result<()> {
    let receiver = |mut socket: Socket<D, F>| {
        context.set_up_waiting(&socket.info);
        socket.abort_on(Arc::clone(&context.handle.0.aborting));
        socket.coalesce(context.delay);
        Receiver { batch: socket.batch(context.batch_size), socket, nap: None }
    };
    let mut receivers: Vec<_> = sockets.into_iter().map(receiver).collect();
    let (mut idler, mut retry) = (Idler::new(context, receivers.len()), Retry::default());
    let Shared { stopping, aborting, .. } = &*context.handle.0;
    // A lone socket has none to take turns with.
    let turn = if receivers.len() == 1 { isize::MAX } else { 1 };

    'serving: while !context.handle.is_stopping() {
        let mut had_work = false;
        for receiver in &mut receivers {
            match receiver.handle_batches(context, (turn, stopping), &mut handler) {
                // Its port is being taken over, and the other sockets may still hold packets.
                Err(error) if receiver.is_replaced(&error) => break 'serving,
                result => had_work |= result?,
            }
        }
        if had_work {
            idler.note_work();
            retry = Retry::default();
        } else {
            wait(&mut idler, &mut receivers, &mut retry)?;
        }
    }

    // Only what waits now is drained, so that a flood cannot hold up the stop.
    for receiver in &mut receivers {
        if let waiting @ 1.. = receiver.socket.info().occupancy().rx as isize {
            let drained = receiver.handle_batches(context, (waiting, aborting), &mut handler);
            drained.or_else(
                |error| if receiver.is_replaced(&error) { Ok(false) } else { Err(error) },
            )?;
        }
    }
    Ok(())
}
