//! The calls that put the thread to sleep.

use std::time::Duration;

use super::direction::{Direction, Receives, Sends};
use super::state::Socket;
use super::waiting::Outcome;
use crate::error::Result;
use crate::umem::{Batch, Contents, Frame, Framing};
use crate::wait::Thread;

const FOREVER: Duration = Duration::MAX;

impl<D: Direction, F: Framing> Socket<D, F> {
    /// Lends out the one-packet batch, and empties it afterwards.
    pub(crate) fn with_single<T>(&mut self, call: impl FnOnce(&mut Self, &mut Batch<F>) -> T) -> T {
        let mut single = self.single.take().unwrap_or_else(|| self.umem().batch_for_one());
        let result = call(self, &mut single);
        single.clear();
        self.single = Some(single);
        result
    }
}

impl<D: Receives, F: Framing> Socket<D, F> {
    /// Waits for at least one packet, moves what waits into the empty `batch`, and says how many. While
    /// packets come quickly, it [lets them gather](Self::coalesce).
    ///
    /// ```
    /// # use xskit::{Socket, SocketOptions, Umem, testing::MemoryKernel};
    /// # let umem = Umem::builder().frames(64).build()?;
    /// # let (mut kernel, queues) = MemoryKernel::new(&umem, &SocketOptions::new())?;
    /// # let mut socket = Socket::new(queues)?;
    /// # kernel.deliver(b"ping");
    /// let mut batch = socket.batch(64);
    /// socket.recv(&mut batch)?;
    /// for packet in &batch {
    ///     println!("{} bytes", packet.len());
    /// }
    /// socket.recycle(&mut batch)?;
    /// # Ok::<(), xskit::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// As for [`try_recv`](Self::try_recv). A deleted device is reported within a second; one that
    /// is only down is waited for.
    #[inline]
    pub fn recv(&mut self, batch: &mut Batch<F>) -> Result<usize> {
        self.recv_timeout(batch, FOREVER)
    }

    /// Like [`recv`](Self::recv), but gives 0 if no packet comes in time.
    ///
    /// ```
    /// # use xskit::{Socket, SocketOptions, Umem, testing::MemoryKernel};
    /// # let umem = Umem::builder().frames(64).build()?;
    /// # let (mut kernel, queues) = MemoryKernel::new(&umem, &SocketOptions::new())?;
    /// # let mut socket = Socket::new(queues)?;
    /// let mut batch = socket.batch(64);
    /// if socket.recv_timeout(&mut batch, std::time::Duration::from_millis(1))? == 0 {
    ///     println!("idle");
    /// }
    /// # Ok::<(), xskit::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// As for [`recv`](Self::recv).
    #[inline]
    pub fn recv_timeout(&mut self, batch: &mut Batch<F>, timeout: Duration) -> Result<usize> {
        let received = Thread::new(timeout).block_on(
            #[inline(always)]
            |thread, cx| self.poll_recv(thread, cx, batch),
        )?;
        if received.is_none() {
            // The caller may free frames or send before its next call, which is then to look soon.
            self.waits.receiving.restart_pauses();
        }
        Ok(received.unwrap_or(0))
    }

    /// Waits for one packet. Simple, and much slower than a batch.
    ///
    /// ```
    /// # use xskit::{Socket, SocketOptions, Umem, testing::MemoryKernel};
    /// # let umem = Umem::builder().frames(64).build()?;
    /// # let (mut kernel, queues) = MemoryKernel::new(&umem, &SocketOptions::new())?;
    /// # let mut socket = Socket::new(queues)?;
    /// # kernel.deliver(b"ping");
    /// let frame = socket.recv_one()?;
    /// assert_eq!(&frame[..], b"ping");
    /// # Ok::<(), xskit::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// As for [`recv`](Self::recv).
    pub fn recv_one(&mut self) -> Result<Frame<F>> {
        loop {
            if let Some(frame) = self.recv_one_timeout(FOREVER)? {
                return Ok(frame);
            }
        }
    }

    /// Like [`recv_one`](Self::recv_one), but gives `None` if no packet comes in time.
    ///
    /// # Errors
    ///
    /// As for [`recv`](Self::recv).
    pub fn recv_one_timeout(&mut self, timeout: Duration) -> Result<Option<Frame<F>>> {
        self.with_single(|socket, single| {
            socket.recv_timeout(single, timeout)?;
            Ok(single.pop())
        })
    }
}

impl<D: Sends, F: Framing> Socket<D, F> {
    /// Puts every packet of `batch` in the TX ring, and kicks until the kernel or the driver is taking
    /// them. Call [`flush`](Self::flush) before dropping the socket, or the last ones may be lost.
    ///
    /// It waits for as long as the interface is down. With no carrier, a copy-mode device drops
    /// the packets, and [`Drops::tx_dropped`](crate::diagnostics::Drops::tx_dropped) counts them. A
    /// zero-copy driver may then leave them in the ring, which [`flush`](Self::flush) waits out.
    ///
    /// ```
    /// # use xskit::{Socket, SocketOptions, Umem, testing::MemoryKernel};
    /// # let umem = Umem::builder().frames(64).build()?;
    /// # let (mut kernel, queues) = MemoryKernel::new(&umem, &SocketOptions::new())?;
    /// # let mut socket = Socket::new(queues)?;
    /// # kernel.deliver(&[0; 60]);
    /// let mut batch = socket.batch(64);
    /// socket.recv(&mut batch)?;
    /// for mut packet in &mut batch {
    ///     xskit::packet::swap_macs(&mut packet);
    /// }
    /// socket.send_all(&mut batch)?;
    /// assert!(batch.is_empty());
    /// # Ok::<(), xskit::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// As for [`try_send`](Self::try_send). Unsent packets stay in the batch.
    #[inline]
    pub fn send_all(&mut self, batch: &mut Batch<F>) -> Result<()> {
        self.send_all_timeout(batch, FOREVER).map(drop)
    }

    /// Like [`send_all`](Self::send_all), and says whether it finished in time. If not, packets
    /// are left in the batch, or in the ring as after [`try_send`](Self::try_send).
    ///
    /// # Errors
    ///
    /// As for [`send_all`](Self::send_all).
    #[inline]
    pub fn send_all_timeout(&mut self, batch: &mut Batch<F>, timeout: Duration) -> Result<bool> {
        if let Outcome::Done(()) = self.send_step(batch)? {
            return Ok(true);
        }
        let sent = self.repeat(timeout, |socket| socket.send_step(batch))?;
        Ok(sent.is_some())
    }

    /// Repeats `step` until it is done, or gives `None` when the time is up. Callers that are usually done
    /// at the first try make that try themselves, so that this stays out of their loops.
    #[cold]
    fn repeat<T>(
        &mut self,
        timeout: Duration,
        step: impl FnMut(&mut Self) -> Result<Outcome<T>>,
    ) -> Result<Option<T>> {
        self.waits.sending.reset();
        Thread::new(timeout).block_on(|thread, cx| self.poll_steps(thread, cx, step))
    }

    /// Keeps kicking and reaping until every packet sent so far has completed. Closing the last
    /// socket of a device queue discards what is still in its TX ring, so flush first.
    ///
    /// ```
    /// # use xskit::{Socket, SocketOptions, Umem, testing::MemoryKernel};
    /// # let umem = Umem::builder().frames(64).build()?;
    /// # let (mut kernel, queues) = MemoryKernel::new(&umem, &SocketOptions::new())?;
    /// # let mut socket = Socket::new(queues)?;
    /// socket.send_one(&[0xff; 60])?;
    /// # kernel.complete_all();
    /// socket.flush()?;
    /// drop(socket);
    /// # Ok::<(), xskit::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// As for [`try_flush`](Self::try_flush).
    pub fn flush(&mut self) -> Result<()> {
        self.flush_timeout(FOREVER).map(drop)
    }

    /// Like [`flush`](Self::flush), and says whether it finished in time.
    ///
    /// # Errors
    ///
    /// As for [`try_flush`](Self::try_flush).
    pub fn flush_timeout(&mut self, timeout: Duration) -> Result<bool> {
        let flushed = self.repeat(timeout, Self::flush_step)?;
        Ok(flushed.is_some())
    }

    /// Like [`try_alloc`](Self::try_alloc), but waits until it can add at least one packet. It
    /// gives 0 only if `count` is 0 or the batch has no room for one.
    ///
    /// ```
    /// # use xskit::{Socket, SocketOptions, Umem, testing::MemoryKernel};
    /// # let umem = Umem::builder().frames(64).build()?;
    /// # let (mut kernel, queues) = MemoryKernel::new(&umem, &SocketOptions::new())?;
    /// # let mut socket = Socket::new(queues)?;
    /// let mut batch = socket.batch(8);
    /// socket.alloc(&mut batch, 8, 60)?;
    /// for mut packet in &mut batch {
    ///     packet[..6].fill(0xff);
    /// }
    /// socket.send_all(&mut batch)?;
    /// # Ok::<(), xskit::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// As for [`try_alloc`](Self::try_alloc) and [`try_flush`](Self::try_flush).
    pub fn alloc(&mut self, batch: &mut Batch<F>, count: usize, len: usize) -> Result<usize> {
        self.alloc_waiting(batch, count, len, Contents::Zeroed)
    }

    /// Like [`alloc`](Self::alloc), but the packets keep **whatever their frames held before**.
    ///
    /// # Errors
    ///
    /// As for [`alloc`](Self::alloc).
    pub fn alloc_unzeroed(
        &mut self,
        batch: &mut Batch<F>,
        count: usize,
        len: usize,
    ) -> Result<usize> {
        self.alloc_waiting(batch, count, len, Contents::Unzeroed)
    }

    #[inline]
    fn alloc_waiting(
        &mut self,
        batch: &mut Batch<F>,
        count: usize,
        len: usize,
        contents: Contents,
    ) -> Result<usize> {
        if let Outcome::Done(added) = self.alloc_step(batch, count, len, contents)? {
            return Ok(added);
        }
        let added =
            self.repeat(FOREVER, |socket| socket.alloc_step(batch, count, len, contents))?;
        Ok(added.unwrap_or(0))
    }

    /// Copies `packet`, from its Ethernet header on, into a frame and sends it. It waits for a free
    /// frame and for room. Simple, and much slower than a batch.
    ///
    /// ```
    /// # use xskit::{Socket, SocketOptions, Umem, testing::MemoryKernel};
    /// # let umem = Umem::builder().frames(64).build()?;
    /// # let (mut kernel, queues) = MemoryKernel::new(&umem, &SocketOptions::new())?;
    /// # let mut socket = Socket::new(queues)?;
    /// let mut packet = [0; 60];
    /// packet[..6].fill(0xff); // To the broadcast address.
    /// socket.send_one(&packet)?;
    /// # Ok::<(), xskit::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// As for [`alloc`](Self::alloc) and [`send_all`](Self::send_all).
    pub fn send_one(&mut self, packet: &[u8]) -> Result<()> {
        self.with_single(|socket, single| {
            socket.alloc_waiting(single, 1, packet.len(), Contents::Unzeroed)?;
            single.overwrite(packet);
            socket.send_all(single)
        })
    }
}
