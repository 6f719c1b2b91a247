//! The calls that never wait. Every other way to drive a socket is a loop around these.

use super::direction::{Direction, Receives, Sends};
use super::shareable::Shareable;
use super::state::{Inbound, Socket};
use crate::error::Result;
use crate::queue::{CompQueue, Kick};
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

    /// Whether the fill ring has fewer frames than it should.
    #[inline]
    pub(crate) fn lacks_frames(&self) -> bool {
        self.inbound.as_ref().is_some_and(|inbound| inbound.refill.is_short())
    }

    /// Whether packets were received since the last top-up, even if an advance has covered them.
    #[inline]
    fn has_received_since_top_up(&self) -> bool {
        self.inbound.as_ref().is_some_and(|inbound| inbound.refill.to_replace > 0)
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
    ///     for packet in &batch {
    ///         println!("{} bytes", packet.len());
    ///     }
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
        inbound.refill.to_replace += batch.frames();
        if !batch.is_full() {
            // Closed sockets may have left a shortfall. Looking costs a little, so full batches skip it.
            inbound.refill.to_replace += self.info.device_queue().take_fill_shortfall();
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
            let wanted = refill.to_replace.saturating_sub(refill.advance);
            let batch = &mut *batch;
            refill.to_replace -= refill.fill.count_if_unlocked(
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
            std::mem::take(&mut self.allocated_since_send) || self.has_received_since_top_up();
        if next_call_takes_completions
            && let Some(tx) = &mut self.tx
            && let Shareable::Own(comp) = &self.completions
            && tx.can_defer_reaping(comp, batch.frames())
        {
            let packets = tx.send_up_to(batch, usize::MAX)?;
            let needs_kick = tx.kick()? != Kick::Done;
            return Ok(Sent { packets, needs_kick });
        }
        self.reap_and_send(batch, next_call_takes_completions)
    }

    /// Puts packets in the TX ring, and leaves the [kick](crate::queue::SocketInfo::kick_tx) to the caller. The
    /// completion ring must have a slot for every frame, since nothing is reaped here.
    #[cfg(feature = "udp")]
    #[inline]
    pub(crate) fn enqueue(&mut self, batch: &mut Batch<F>) -> Result<usize> {
        match &mut self.tx {
            Some(tx) => tx.send(batch),
            None => Ok(0),
        }
    }

    /// The slower way of [`send_some`](Self::send_some), which suits any socket, also one that shares its rings.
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
        // A lone sender leaves room for every completion, so the kernel never waits for it to reap.
        let packets = tx.send_up_to(batch, room)?;
        let needs_kick = tx.kick()? != Kick::Done;
        // Joined senders can fill the completion ring, which stops the kernel until one of them reaps.
        if !next_call_takes_completions || needs_kick {
            self.reap_for_room()?;
        }
        Ok(Sent { packets, needs_kick })
    }

    fn reap_for_room(&mut self) -> Result<usize> {
        self.completions.count_if_unlocked(CompQueue::reap)?;
        let (_, room) = self.info.device_queue().tx_load();
        Ok(room)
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
    /// before**: the [template](crate::umem::UmemBuilder::template), or an earlier packet.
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
