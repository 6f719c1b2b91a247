//! The calls that put the thread to sleep.

use std::os::fd::AsFd;
use std::sync::atomic::Ordering;
use std::thread;
use std::time::{Duration, Instant};

use nix::poll::PollFlags;

use super::direction::{Direction, Receives, Sends};
use super::retry::Retry;
use super::state::Socket;
use crate::error::{Error, ErrorKind, Fixed, Result};
use crate::sys::xsk;
use crate::umem::{Batch, Contents, Frame, Framing};

const FOREVER: Duration = Duration::MAX;

pub(crate) const STOPPED: Fixed = Fixed {
    kind: ErrorKind::Stopped,
    operation: "go on waiting",
    reason: "the executor is stopping",
    remedy: "pass this error up, and the worker ends normally",
};

/// The state of one blocking call. It reads the clock only once the call has to wait.
struct Waiter {
    timeout: Duration,
    start: Option<Instant>,
    retry: Retry,
}

impl Waiter {
    #[inline]
    fn new(timeout: Duration) -> Self {
        Self { timeout, start: None, retry: Retry::default() }
    }

    fn time_left(&mut self) -> Duration {
        self.timeout.saturating_sub(self.start.get_or_insert_with(Instant::now).elapsed())
    }
}

impl<D: Direction, F: Framing> Socket<D, F> {
    /// Sleeps until packets may have come. False means that the time is up.
    fn await_packets(&mut self, waiter: &mut Waiter) -> Result<bool> {
        self.check_abort()?;
        let left = waiter.time_left();
        if let Some(nap) = self.nap() {
            thread::sleep(nap.less_slack().min(left));
            return Ok(!left.is_zero());
        }
        let pause = self.idle_pause(&mut waiter.retry);
        let readable = xsk::poll(self.as_fd(), PollFlags::POLLIN, pause.min(left))
            .map_err(|errno| self.info.locate(Error::os("wait for packets", errno)))?;
        if !readable {
            self.info.check_device()?;
        }
        Ok(!left.is_zero())
    }

    /// Sleeps a little, for sending to move on. False means that the time is up.
    ///
    /// The descriptor is of no use here: it is writable whenever the ring is half empty.
    fn await_progress(&self, waiter: &mut Waiter) -> Result<bool> {
        self.check_abort()?;
        let left = waiter.time_left();
        match waiter.retry.next_pause().min(left) {
            Duration::ZERO => thread::yield_now(),
            pause => {
                thread::sleep(pause);
                self.info.check_device()?;
            }
        }
        Ok(!left.is_zero())
    }

    fn check_abort(&self) -> Result<()> {
        let aborted = self.abort.as_ref().is_some_and(|flag| flag.load(Ordering::Relaxed));
        if aborted { Err(STOPPED.error()) } else { Ok(()) }
    }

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
    /// Waits for at least one packet, moves what waits into the empty `batch`, and says how many.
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
        let mut waiter = Waiter::new(timeout);
        loop {
            let count = self.try_recv(batch)?;
            if count > 0 || !self.await_packets(&mut waiter)? {
                return Ok(count);
            }
        }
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
            socket.recv_timeout(single, timeout).map(|_| single.pop())
        })
    }
}

impl<D: Sends, F: Framing> Socket<D, F> {
    /// Puts every packet of `batch` in the TX ring, and kicks until the kernel or the driver is taking
    /// them. Call [`flush`](Self::flush) before dropping the socket, or the last ones may be lost.
    ///
    /// It waits for as long as the interface is down. With no carrier, a copy-mode device drops
    /// the packets, and [`Statistics::tx_dropped`](crate::Statistics::tx_dropped) counts them. A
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
    /// batch.iter_mut().for_each(|mut packet| xskit::packet::swap_macs(&mut packet));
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
        let sent = self.send_some(batch)?;
        if !sent.needs_kick && batch.is_empty() { Ok(true) } else { self.send_rest(batch, timeout) }
    }

    #[cold]
    fn send_rest(&mut self, batch: &mut Batch<F>, timeout: Duration) -> Result<bool> {
        let mut waiter = Waiter::new(timeout);
        while self.await_progress(&mut waiter)? {
            let sent = self.send_some(batch)?;
            if !sent.needs_kick && batch.is_empty() {
                return Ok(true);
            }
            if sent.packets > 0 {
                waiter.retry = Retry::default();
            }
        }
        Ok(false)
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
        let mut waiter = Waiter::new(timeout);
        while !self.try_flush()? {
            if !self.await_progress(&mut waiter)? {
                return Ok(false);
            }
        }
        Ok(true)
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
        let mut waiter = Waiter::new(FOREVER);
        loop {
            let added = self.alloc_some(batch, count, len, contents)?;
            if added > 0 || count == 0 || batch.room() < batch.frames_for(len) {
                return Ok(added);
            }
            self.await_progress(&mut waiter)?;
        }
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
