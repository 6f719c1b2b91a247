//! The calls that never wait. Every other way to drive a socket is a loop around these.

use std::time::{Duration, Instant};

use super::coalesce::Nap;
use super::direction::{Direction, Receives, Sends};
use super::retry::{ALERT_INTERVAL, HEALTH_INTERVAL, Retry};
use super::shareable::Shareable;
use super::state::{Inbound, Socket};
use crate::error::Result;
use crate::queue::{CompQueue, Duty, Kick};
use crate::umem::{Batch, Contents, Framing};

/// What one try at sending achieved.
pub(crate) struct Sent {
    pub(crate) packets: usize,
    /// Whether the TX ring has packets that will not leave without another call.
    pub(crate) needs_kick: bool,
}

impl<D: Direction, F: Framing> Socket<D, F> {
    /// Pushes out what is left in the TX ring, and reaps what has completed.
    #[inline(never)]
    pub(crate) fn kick_and_reap(&mut self) -> Result<()> {
        self.info.region.check_process()?;
        if self.info.device_queue().tx_in_flight() > 0 {
            self.info.kick_tx()?;
            if let Some(inbound) = &mut self.inbound {
                inbound.refill.top_up(&mut self.completions, &inbound.rx)?;
            }
            self.completions.count_if_unlocked(CompQueue::reap)?;
        }
        Ok(())
    }

    /// Whether there is work that no event will announce, so that a waiter must set a timer.
    pub(crate) fn needs_timer(&self) -> bool {
        self.lacks_frames()
            || self.info.device_queue().tx_in_flight() > 0
            || self.info.is_in_memory()
    }

    /// Whether it owes the fill ring frames.
    #[inline]
    pub(crate) fn lacks_frames(&self) -> bool {
        self.inbound.as_ref().is_some_and(|inbound| inbound.refill.is_short())
    }

    #[inline]
    fn has_fill_shortfall(&self) -> bool {
        self.inbound.as_ref().is_some_and(|inbound| inbound.refill.shortfall > 0)
    }

    /// For a receiver that found no packet: whether to wait without watching the socket.
    pub(crate) fn nap(&mut self) -> Option<Nap> {
        self.inbound.as_mut()?.coalescer.as_mut()?.nap(self.info.rx_position(), Instant::now())
    }

    /// How long a receiver may sleep without an event.
    pub(crate) fn idle_pause(&self, retry: &mut Retry) -> Duration {
        let pause = if self.needs_timer() { retry.next_pause() } else { HEALTH_INTERVAL };
        if self.info.duties.has(Duty::StayAlert) { pause.min(ALERT_INTERVAL) } else { pause }
    }
}

impl<D: Receives, F: Framing> Socket<D, F> {
    /// Moves waiting packets into the empty `batch`, and says how many.
    ///
    /// It first gives the kernel new frames for those received earlier. If no packet waits, it
    /// also kicks and reaps what earlier sends left behind.
    ///
    /// ```
    /// # use xskit::{Socket, SocketOptions, Umem, testing::MemoryKernel};
    /// # let umem = Umem::builder().frames(64).build()?;
    /// # let (mut kernel, queues) = MemoryKernel::new(&umem, &SocketOptions::new())?;
    /// # let mut socket = Socket::new(queues)?;
    /// # kernel.deliver(b"ping");
    /// let mut batch = socket.batch(64);
    /// while socket.try_recv(&mut batch)? > 0 {
    ///     batch.iter().for_each(|packet| println!("{} bytes", packet.len()));
    ///     socket.recycle(&mut batch)?;
    /// }
    /// # Ok::<(), xskit::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`BatchNotEmpty`](crate::ErrorKind::BatchNotEmpty) or
    /// [`ForeignUmem`](crate::ErrorKind::ForeignUmem), which lose no packet.
    /// [`DeviceGone`](crate::ErrorKind::DeviceGone) comes within 65,536 calls of a deletion.
    /// [`Stopped`](crate::ErrorKind::Stopped) once its port is [taken over](crate::PortBuilder::replaceable).
    #[inline(always)]
    pub fn try_recv(&mut self, batch: &mut Batch<F>) -> Result<usize> {
        let Some(inbound) = &mut self.inbound else { return Ok(0) };
        inbound.refill.top_up(&mut self.completions, &inbound.rx)?;
        let count = inbound.rx.recv(batch)?;
        inbound.refill.shortfall += batch.frames();
        if !batch.is_full() {
            // Closed sockets may have left a shortfall. Looking costs a little, so full batches skip it.
            inbound.refill.shortfall += self.info.device_queue().take_fill_shortfall();
        }
        if count == 0 {
            inbound.empty_polls = inbound.empty_polls.wrapping_add(1);
            if inbound.empty_polls == 0 {
                self.info.check_device()?;
            }
            self.kick_and_reap()?;
        }
        Ok(count)
    }

    /// Discards the packets of `batch`. This is [`Batch::clear`] made cheaper: the frames go
    /// straight back to the kernel for receiving, as far as it is short of them.
    ///
    /// ```
    /// # use xskit::{Socket, SocketOptions, Umem, testing::MemoryKernel};
    /// # let umem = Umem::builder().frames(64).build()?;
    /// # let (mut kernel, queues) = MemoryKernel::new(&umem, &SocketOptions::new())?;
    /// # let mut socket = Socket::new(queues)?;
    /// # kernel.deliver(b"ping");
    /// let mut batch = socket.batch(64);
    /// socket.recv(&mut batch)?;
    /// socket.recycle(&mut batch)?;
    /// assert!(batch.is_empty());
    /// # Ok::<(), xskit::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`ForeignUmem`](crate::ErrorKind::ForeignUmem). The batch is unchanged.
    #[inline(always)]
    pub fn recycle(&mut self, batch: &mut Batch<F>) -> Result<()> {
        if let Some(Inbound { refill, .. }) = &mut self.inbound {
            let (wanted, batch) = (refill.shortfall.saturating_sub(refill.advance), &mut *batch);
            refill.shortfall -= refill.fill.count_if_unlocked(
                #[inline(always)]
                move |fill| fill.recycle_up_to(batch, wanted),
            )?;
        }
        if !batch.is_empty() {
            self.info.region.check_same(batch.region())?;
            batch.clear();
        }
        Ok(())
    }
}

impl<D: Sends, F: Framing> Socket<D, F> {
    /// Sends packets from the front of `batch`, and says how many. Those that find no room in the
    /// ring stay in the batch.
    ///
    /// If the device is busy or down, packets counted as sent wait in the ring for the next call
    /// on this socket. [`flush`](Self::flush) waits for them.
    ///
    /// ```
    /// # use xskit::{Socket, SocketOptions, Umem, testing::MemoryKernel};
    /// # let umem = Umem::builder().frames(64).build()?;
    /// # let (mut kernel, queues) = MemoryKernel::new(&umem, &SocketOptions::new())?;
    /// # let mut socket = Socket::new(queues)?;
    /// let mut batch = socket.batch(64);
    /// batch.push(&[0xff; 60])?;
    /// socket.try_send(&mut batch)?;
    /// batch.clear(); // Drop what found no room, as a router would.
    /// # Ok::<(), xskit::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`ForeignUmem`](crate::ErrorKind::ForeignUmem), which leaves the batch unchanged, or as for
    /// [`TxQueue::kick`](crate::TxQueue::kick).
    #[inline]
    pub fn try_send(&mut self, batch: &mut Batch<F>) -> Result<usize> {
        self.send_some(batch).map(|sent| sent.packets)
    }

    /// [`try_send`](Self::try_send), for callers that go on until all is sent.
    #[inline(always)]
    pub(crate) fn send_some(&mut self, batch: &mut Batch<F>) -> Result<Sent> {
        // The next `alloc` or `recv` takes completed frames straight from their ring, which is cheaper
        // than a trip through the pool. So if one is coming, reap only when the completion ring lacks
        // room for this batch, or the pool is running low.
        let next_call_takes_completions =
            std::mem::take(&mut self.allocated_since_send) || self.has_fill_shortfall();
        if let (true, Some(tx), Shareable::Own(comp)) =
            (next_call_takes_completions, &mut self.tx, &self.completions)
            && tx.need_not_reap(comp, batch.frames())
        {
            return Ok(Sent {
                packets: tx.send_up_to(batch, usize::MAX)?,
                needs_kick: tx.kick()? != Kick::Done,
            });
        }
        self.reap_and_send(batch, next_call_takes_completions)
    }

    /// The same for any socket, also one that shares its rings.
    #[inline(never)]
    fn reap_and_send(
        &mut self,
        batch: &mut Batch<F>,
        next_call_takes_completions: bool,
    ) -> Result<Sent> {
        self.info.region.check_process()?;
        let (in_flight, mut room) = self.info.device_queue().tx_load();
        if !next_call_takes_completions
            || room < batch.descs().len()
            || self.info.region.free_frames() < in_flight
        {
            room = self.reap_for_room()?;
        }
        let Some(tx) = &mut self.tx else { return Ok(Sent { packets: 0, needs_kick: false }) };
        // With room for every completion, the kernel never has to wait for us to reap.
        let packets = tx.send_up_to(batch, room)?;
        let needs_kick = tx.kick()? != Kick::Done;
        if !next_call_takes_completions {
            self.reap_for_room()?;
        }
        Ok(Sent { packets, needs_kick })
    }

    fn reap_for_room(&mut self) -> Result<usize> {
        self.completions.count_if_unlocked(CompQueue::reap)?;
        Ok(self.info.device_queue().tx_load().1)
    }

    /// Kicks and reaps, and says whether every packet sent so far has completed. Among
    /// [joined](Self::join) sockets it is enough that the kernel has taken them.
    ///
    /// # Errors
    ///
    /// As for [`TxQueue::kick`](crate::TxQueue::kick).
    pub fn try_flush(&mut self) -> Result<bool> {
        self.kick_and_reap()?;
        Ok(self.info.is_flushed())
    }

    /// Adds up to `count` packets of `len` zero bytes to `batch`, and says how many. Frames that
    /// were sent a moment ago, and are likely still in the CPU's cache, come first.
    ///
    /// # Errors
    ///
    /// [`ForeignUmem`](crate::ErrorKind::ForeignUmem), or as for [`Batch::alloc`].
    #[inline]
    pub fn try_alloc(&mut self, batch: &mut Batch<F>, count: usize, len: usize) -> Result<usize> {
        self.alloc_some(batch, count, len, Contents::Zeroed)
    }

    /// Like [`try_alloc`](Self::try_alloc), but the packets keep **whatever their frames held
    /// before**: the [template](crate::UmemBuilder::template), or an earlier packet.
    ///
    /// # Errors
    ///
    /// As for [`try_alloc`](Self::try_alloc).
    #[inline]
    pub fn try_alloc_unzeroed(
        &mut self,
        batch: &mut Batch<F>,
        count: usize,
        len: usize,
    ) -> Result<usize> {
        self.alloc_some(batch, count, len, Contents::Unzeroed)
    }

    #[inline(always)]
    pub(crate) fn alloc_some(
        &mut self,
        batch: &mut Batch<F>,
        count: usize,
        len: usize,
        contents: Contents,
    ) -> Result<usize> {
        self.allocated_since_send = true;
        let filled = &mut *batch;
        let added = self.completions.count_if_unlocked(
            #[inline(always)]
            move |comp| comp.alloc_with(filled, count, len, contents),
        )?;
        if added > 0 {
            return Ok(added);
        }
        // The other half has the completion queue, or every frame is still on its way out.
        self.info.region.check_same(batch.region())?;
        self.kick_and_reap()?;
        batch.alloc_with(count, len, contents)
    }
}
