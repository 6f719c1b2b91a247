//! The worker loop for per-batch closures.

use std::sync::Arc;
use std::time::Duration;

use super::context::WorkerContext;
use super::idle::Idler;
use crate::error::Result;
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
    /// Handles at most one batch, and says how many packets it had.
    #[inline(always)]
    fn handle_batch(
        &mut self,
        context: &WorkerContext,
        handler: &mut impl FnMut(&mut Batch<F>, &mut Socket<D, F>) -> Result<()>,
    ) -> Result<usize> {
        let count = self.socket.try_recv(&mut self.batch)?;
        if count > 0 {
            context.counters.add_batch(count);
            handler(&mut self.batch, &mut self.socket)?;
            if !self.batch.is_empty() {
                self.socket.recycle(&mut self.batch)?;
            }
        }
        Ok(count)
    }
}

/// Waits for the packets of the sockets that do not nap, or for the first nap to end.
#[inline(never)]
fn wait<D: Receives, F: Framing>(
    idler: &mut Idler<'_>,
    receivers: &mut [Receiver<D, F>],
    retry: &mut Retry,
) -> Result<()> {
    receivers.iter_mut().for_each(|receiver| receiver.nap = receiver.socket.nap());
    let pause = |it: &Receiver<D, F>| it.nap.map_or_else(|| it.socket.idle_pause(retry), Nap::less_slack);
    let limit = || receivers.iter().map(pause).fold(HEALTH_INTERVAL, Duration::min);
    let awake = receivers.iter().filter(|receiver| receiver.nap.is_none());
    idler.wait(awake.map(|receiver| receiver.socket.info()), limit)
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
        context.delay.into_iter().for_each(|delay| socket.coalesce(delay));
        Receiver { batch: socket.batch(context.batch_size), socket, nap: None }
    };
    let mut receivers: Vec<_> = sockets.into_iter().map(receiver).collect();
    let (mut idler, mut retry) = (Idler::new(context, receivers.len()), Retry::default());

    while !context.handle.is_stopping() {
        let mut packets = 0;
        for receiver in &mut receivers {
            packets += receiver.handle_batch(context, &mut handler)?;
        }
        if packets > 0 {
            idler.note_work();
            retry = Retry::default();
        } else {
            wait(&mut idler, &mut receivers, &mut retry)?;
        }
    }

    // Only what waits now is drained, so that a flood cannot hold up the stop.
    for receiver in &mut receivers {
        let mut waiting = receiver.socket.info().occupancy().rx;
        while waiting > 0 && !context.is_aborting() {
            waiting = waiting.saturating_sub(receiver.handle_batch(context, &mut handler)?.max(1));
        }
    }
    Ok(())
}
