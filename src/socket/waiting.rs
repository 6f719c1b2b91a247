//! What a socket waits for, and the two loops that its blocking and its async calls share.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, ready};
use std::time::Instant;

use super::direction::{Direction, Receives, Sends};
use super::state::Socket;
use crate::error::Result;
use crate::queue::SocketInfo;
use crate::umem::{Batch, Contents, Framing};
use crate::wait::{Backend, Coalescer, IdleTimer, STOPPED, Until, WaitSet};

/// What a socket remembers between waits.
#[derive(Debug)]
pub(super) struct WaitState {
    /// The socket alone. Both halves of a split socket have the same set.
    pub(super) set: Arc<WaitSet>,
    pub(super) coalescer: Option<Coalescer>,
    pub(super) receiving: IdleTimer,
    /// The RX ring's consumer index at the last wait, which tells whether packets have come since.
    rx_position: u32,
    pub(super) sending: IdleTimer,
    /// Once this is set, waiting calls give up.
    pub(super) abort: Option<Arc<AtomicBool>>,
}

impl WaitState {
    pub(super) fn new(socket: &Arc<SocketInfo>) -> Self {
        Self {
            set: WaitSet::of_sockets(vec![Arc::clone(socket)]),
            coalescer: None,
            receiving: IdleTimer::default(),
            rx_position: 0,
            sending: IdleTimer::default(),
            abort: None,
        }
    }

    fn check_abort(&self) -> Result<()> {
        match &self.abort {
            Some(abort) if abort.load(Ordering::Relaxed) => Err(STOPPED.error()),
            _ => Ok(()),
        }
    }
}

/// What one try at a sending call achieved.
pub(super) enum Outcome<T> {
    Done(T),
    /// Some packets moved, so it is worth trying again at once.
    Progress,
    /// Nothing moved, so the next try comes after a pause.
    Stuck,
}

impl<D: Direction, F: Framing> Socket<D, F> {
    pub(crate) fn wait_set(&self) -> &Arc<WaitSet> {
        &self.waits.set
    }

    /// Whether there is work that no event will announce, so that a wait needs a short limit.
    pub(crate) fn needs_timer(&self) -> bool {
        self.lacks_frames()
            || self.info.device_queue().tx_in_flight() > 0
            || self.info.is_in_memory()
    }

    /// What to wait for, after a receive that found no packet.
    pub(crate) fn until_packets(&mut self) -> Result<Until> {
        self.waits.check_abort()?;
        let now = Instant::now();
        let position = self.info.rx_position();
        if position != self.waits.rx_position {
            self.waits.rx_position = position;
            self.waits.receiving.reset();
        }
        if let Some(coalescer) = &mut self.waits.coalescer
            && let Some(nap) = coalescer.nap(position, now)
        {
            return Ok(Until::Nap(nap));
        }
        let has_work = self.needs_timer();
        let limit = self.waits.receiving.limit(&self.info, has_work, now)?;
        Ok(Until::Packet(Some(limit)))
    }

    /// What to wait for, after a sending call was stuck.
    fn until_progress(&mut self) -> Result<Until> {
        self.waits.check_abort()?;
        let pause = self.waits.sending.limit(&self.info, true, Instant::now())?;
        Ok(Until::Retry(pause))
    }

    /// Asks `until` what to wait for, and has `backend` wait. It stays out of the callers' hot loops.
    #[inline(never)]
    fn poll_wait(
        &mut self,
        backend: &mut impl Backend,
        cx: &mut Context<'_>,
        until: fn(&mut Self) -> Result<Until>,
    ) -> Poll<Result<()>> {
        let until = until(self)?;
        backend.poll_wait(cx, &self.waits.set, until).map_err(|error| self.info.locate(error))
    }
}

impl<D: Receives, F: Framing> Socket<D, F> {
    /// Receives, and waits through `backend` for as long as there is no packet.
    #[inline(always)]
    pub(super) fn poll_recv(
        &mut self,
        backend: &mut impl Backend,
        cx: &mut Context<'_>,
        batch: &mut Batch<F>,
    ) -> Poll<Result<usize>> {
        loop {
            let count = self.try_recv(batch)?;
            if count > 0 {
                backend.note_received(count);
                return Poll::Ready(Ok(count));
            }
            ready!(self.poll_wait(backend, cx, Self::until_packets))?;
        }
    }
}

impl<D: Sends, F: Framing> Socket<D, F> {
    /// A bench on in-memory rings has one thread, which must play the kernel where it would wait for it.
    #[cold]
    fn has_played_simulator(&self) -> Result<bool> {
        match self.info.device_queue().simulated_kernel() {
            Some(kernel) => kernel.play_for_waiter(),
            None => Ok(false),
        }
    }

    /// Repeats `step` until it is done, and waits through `backend` whenever it is stuck.
    #[inline(always)]
    pub(super) fn poll_steps<T>(
        &mut self,
        backend: &mut impl Backend,
        cx: &mut Context<'_>,
        mut step: impl FnMut(&mut Self) -> Result<Outcome<T>>,
    ) -> Poll<Result<T>> {
        loop {
            match step(self)? {
                Outcome::Done(value) => {
                    self.waits.sending.reset();
                    return Poll::Ready(Ok(value));
                }
                Outcome::Progress => self.waits.sending.reset(),
                Outcome::Stuck if self.has_played_simulator()? => {}
                Outcome::Stuck => ready!(self.poll_wait(backend, cx, Self::until_progress))?,
            }
        }
    }

    /// Sends what it can of `batch`. It is done once all are in the ring and need no further kick.
    #[inline(always)]
    pub(super) fn send_step(&mut self, batch: &mut Batch<F>) -> Result<Outcome<()>> {
        let sent = self.send_some(batch)?;
        if !sent.needs_kick && batch.is_empty() {
            Ok(Outcome::Done(()))
        } else if sent.packets > 0 {
            Ok(Outcome::Progress)
        } else {
            Ok(Outcome::Stuck)
        }
    }

    pub(super) fn flush_step(&mut self) -> Result<Outcome<()>> {
        if self.try_flush()? { Ok(Outcome::Done(())) } else { Ok(Outcome::Stuck) }
    }

    /// Adds packets to `batch`. It is stuck only if a free frame is all that it lacks.
    #[inline(always)]
    pub(super) fn alloc_step(
        &mut self,
        batch: &mut Batch<F>,
        count: usize,
        len: usize,
        contents: Contents,
    ) -> Result<Outcome<usize>> {
        let added = self.alloc_some(batch, count, len, contents)?;
        if added > 0 || count == 0 || batch.room() < batch.frames_for(len) {
            Ok(Outcome::Done(added))
        } else {
            Ok(Outcome::Stuck)
        }
    }
}

#[cfg(feature = "testing")]
#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::bind::SocketOptions;
    use crate::executor::{AsyncSocket, Executor, Wait};
    use crate::testing::MemoryKernel;
    use crate::umem::Umem;

    #[test]
    fn a_socket_coalesces_by_default_and_after_an_executor_that_does_not() {
        let umem = Umem::builder().frames(64).build().unwrap();
        let (_kernel, queues) = MemoryKernel::new(&umem, &SocketOptions::new()).unwrap();
        let (receiver, _sender) = Socket::new(queues).unwrap().split();
        assert_eq!(receiver.coalescing_delay(), Duration::from_micros(200));
        let there_and_back = async { AsyncSocket::new(receiver).unwrap().into_inner() };
        let receiver = Executor::new().wait(Wait::Spin).block_on(there_and_back).unwrap();
        assert_eq!(receiver.coalescing_delay(), Duration::from_micros(200));
    }
}
