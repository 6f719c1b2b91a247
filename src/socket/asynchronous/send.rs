//! Sending, flushing, and waiting for free frames.

use std::future::poll_fn;
use std::task::{Context, Poll, ready};

use super::AsyncSocket;
use crate::error::Result;
use crate::socket::waiting::Outcome;
use crate::socket::{Sends, Socket};
use crate::umem::{Batch, Contents, Framing};
use crate::wait::Runtime;

impl<R: Runtime, D: Sends, F: Framing> AsyncSocket<R, D, F> {
    /// Repeats `step`, which also gets the outbox, until it is done.
    #[inline(always)]
    fn poll_steps<T>(
        &mut self,
        cx: &mut Context<'_>,
        mut step: impl FnMut(&mut Socket<D, F>, &mut Batch<F>) -> Result<Outcome<T>>,
    ) -> Poll<Result<T>> {
        let Self { socket, sending, outbox, budget, .. } = self;
        R::in_turn(
            budget,
            cx,
            #[inline(always)]
            |cx| socket.poll_steps(sending, cx, |socket| step(socket, outbox)),
        )
    }

    /// Sends every packet of `batch`. When it completes they leave with no further call.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, each packet is either still in `batch`, in order, or in the TX
    /// ring. Calling again with the same batch sends each exactly once; any later send, flush or
    /// idle receive pushes out those in the ring.
    ///
    /// # Errors
    ///
    /// As for [`Socket::send_all`].
    ///
    /// # Examples
    ///
    /// ```
    /// # use xskit::executor::{AsyncSocket, Executor};
    /// # use xskit::{Socket, SocketOptions, Umem, testing::MemoryKernel};
    /// # let umem = Umem::builder().frames(64).build()?;
    /// # let (mut kernel, queues) = MemoryKernel::new(&umem, &SocketOptions::new())?;
    /// # Executor::new().block_on(async {
    /// # let mut socket = AsyncSocket::new(Socket::new(queues)?)?;
    /// let mut batch = socket.batch(64);
    /// batch.push(b"one")?;
    /// batch.push(b"two")?;
    /// socket.send_all(&mut batch).await?;
    /// assert!(batch.is_empty());
    /// assert_eq!(kernel.transmit(64, |_| {}), 2);
    /// # Ok::<(), xskit::Error>(()) })??;
    /// # Ok::<(), xskit::Error>(())
    /// ```
    pub async fn send_all(&mut self, batch: &mut Batch<F>) -> Result<()> {
        poll_fn(|cx| self.poll_send_all(cx, batch)).await
    }

    /// The poll form of [`send_all`](Self::send_all). Only the latest waker of any sending call is
    /// woken.
    pub fn poll_send_all(
        &mut self,
        cx: &mut Context<'_>,
        batch: &mut Batch<F>,
    ) -> Poll<Result<()>> {
        ready!(self.poll_empty_outbox(cx))?;
        self.poll_steps(cx, |socket, _| socket.send_step(batch))
    }

    /// What the `Sink` accepted earlier goes out before anything newer.
    #[inline]
    pub(super) fn poll_empty_outbox(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        if self.outbox.is_empty() { Poll::Ready(Ok(())) } else { self.poll_send_outbox(cx) }
    }

    pub(super) fn poll_send_outbox(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        self.poll_steps(cx, Socket::send_step)
    }

    /// Sends packets from the front of `batch` without waiting, and says how many; see
    /// [`Socket::try_send`]. It gives 0 while frames that the `Sink` accepted still find no room.
    ///
    /// # Errors
    ///
    /// [`ForeignUmem`](crate::ErrorKind::ForeignUmem), which leaves the batch unchanged,
    /// [`DeviceGone`](crate::ErrorKind::DeviceGone), or
    /// [`Unsupported`](crate::ErrorKind::Unsupported) from a zero-copy driver that needs a program
    /// attached.
    pub fn try_send(&mut self, batch: &mut Batch<F>) -> Result<usize> {
        if self.try_empty_outbox()? { self.socket.try_send(batch) } else { Ok(0) }
    }

    fn try_empty_outbox(&mut self) -> Result<bool> {
        if !self.outbox.is_empty() {
            self.socket.try_send(&mut self.outbox)?;
        }
        Ok(self.outbox.is_empty())
    }

    /// Waits until every packet sent so far has completed. Closing a socket may discard what is still
    /// in its TX ring, so flush first.
    ///
    /// # Cancel safety
    ///
    /// The future holds no packet. If it is dropped, the next call carries on.
    ///
    /// # Errors
    ///
    /// As for [`Socket::flush`].
    ///
    /// # Examples
    ///
    /// ```
    /// # use xskit::executor::{AsyncSocket, Executor};
    /// # use xskit::{Socket, SocketOptions, Umem, testing::MemoryKernel};
    /// # let umem = Umem::builder().frames(64).build()?;
    /// # let (mut kernel, queues) = MemoryKernel::new(&umem, &SocketOptions::new())?;
    /// # Executor::new().block_on(async {
    /// # let mut socket = AsyncSocket::new(Socket::new(queues)?)?;
    /// socket.send_one(b"goodbye").await?;
    /// assert!(!socket.try_flush()?);
    /// kernel.complete_all();
    /// socket.flush().await?;
    /// # Ok::<(), xskit::Error>(()) })??;
    /// # Ok::<(), xskit::Error>(())
    /// ```
    pub async fn flush(&mut self) -> Result<()> {
        poll_fn(|cx| self.poll_flush(cx)).await
    }

    /// The poll form of [`flush`](Self::flush).
    pub fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        ready!(self.poll_empty_outbox(cx))?;
        self.poll_steps(cx, |socket, _| socket.flush_step())
    }

    /// Kicks and reaps without waiting, and says whether every packet sent so far has completed,
    /// those that the `Sink` accepted too; see [`Socket::try_flush`].
    ///
    /// # Errors
    ///
    /// [`DeviceGone`](crate::ErrorKind::DeviceGone), or
    /// [`Unsupported`](crate::ErrorKind::Unsupported) from a zero-copy driver that needs a program
    /// attached.
    pub fn try_flush(&mut self) -> Result<bool> {
        let is_outbox_empty = self.try_empty_outbox()?;
        let is_flushed = self.socket.try_flush()?;
        Ok(is_outbox_empty && is_flushed)
    }

    /// Copies `packet`, from its Ethernet header on, into a frame and sends it, after any that the
    /// `Sink` has accepted. It waits for a free frame and for room, and when it completes the packet
    /// leaves with no further call. Simple, and much slower than a batch.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, the packet is sent **at most once**, and no frame is lost. If it
    /// was waiting for a frame or for room, the packet is not sent. If it was waiting for a device
    /// that is busy or down, the packet is in the TX ring, and any later send, flush or idle
    /// receive pushes it out.
    ///
    /// So calling again can send it twice. Where that matters, use [`send_all`](Self::send_all),
    /// whose batch shows what is left.
    ///
    /// # Errors
    ///
    /// [`InvalidLength`](crate::ErrorKind::InvalidLength) if `packet` is empty or over
    /// [`Umem::max_packet_len`](crate::Umem::max_packet_len),
    /// [`DeviceGone`](crate::ErrorKind::DeviceGone), or
    /// [`Unsupported`](crate::ErrorKind::Unsupported) from a zero-copy driver that needs a program
    /// attached.
    ///
    /// # Examples
    ///
    /// ```
    /// # use xskit::executor::{AsyncSocket, Executor};
    /// # use xskit::{Socket, SocketOptions, Umem, testing::MemoryKernel};
    /// # let umem = Umem::builder().frames(64).build()?;
    /// # let (mut kernel, queues) = MemoryKernel::new(&umem, &SocketOptions::new())?;
    /// # Executor::new().block_on(async {
    /// # let mut socket = AsyncSocket::new(Socket::new(queues)?)?;
    /// socket.send_one(b"ping").await?;
    /// assert_eq!(kernel.transmit(1, |packet| assert_eq!(packet, b"ping")), 1);
    /// # Ok::<(), xskit::Error>(()) })??;
    /// # Ok::<(), xskit::Error>(())
    /// ```
    pub async fn send_one(&mut self, packet: &[u8]) -> Result<()> {
        let mut is_in_ring = false;
        // A try that finds the ring full gives its frame back, so none is held while this waits.
        let mut step = |socket: &mut Socket<D, F>, single: &mut Batch<F>| {
            if !is_in_ring {
                if socket.alloc_some(single, 1, packet.len(), Contents::Unzeroed)? == 0 {
                    return Ok(Outcome::Stuck);
                }
                single.overwrite(packet);
            }
            let outcome = socket.send_step(single)?;
            is_in_ring = single.is_empty();
            Ok(outcome)
        };
        poll_fn(|cx| {
            ready!(self.poll_empty_outbox(cx))?;
            self.poll_steps(cx, |socket, _| socket.with_single(&mut step))
        })
        .await
    }

    /// Waits for a free frame, adds up to `count` packets of `len` zero bytes to `batch`, and says
    /// how many. It gives 0 only if `count` is 0 or the batch has no room for one.
    ///
    /// # Cancel safety
    ///
    /// Packets are added only in the poll that completes the future. If it is dropped, `batch` is
    /// unchanged.
    ///
    /// # Errors
    ///
    /// As for [`Socket::alloc`].
    ///
    /// # Examples
    ///
    /// ```
    /// # use xskit::executor::{AsyncSocket, Executor};
    /// # use xskit::{Socket, SocketOptions, Umem, testing::MemoryKernel};
    /// # let umem = Umem::builder().frames(64).build()?;
    /// # let (mut kernel, queues) = MemoryKernel::new(&umem, &SocketOptions::new())?;
    /// # Executor::new().block_on(async {
    /// # let mut socket = AsyncSocket::new(Socket::new(queues)?)?;
    /// let mut batch = socket.batch(64);
    /// socket.alloc(&mut batch, 8, 60).await?;
    /// for mut packet in &mut batch {
    ///     // To the broadcast address.
    ///     packet[..6].fill(0xff);
    /// }
    /// socket.send_all(&mut batch).await?;
    /// # Ok::<(), xskit::Error>(()) })??;
    /// # Ok::<(), xskit::Error>(())
    /// ```
    pub async fn alloc(&mut self, batch: &mut Batch<F>, count: usize, len: usize) -> Result<usize> {
        poll_fn(|cx| self.poll_alloc(cx, batch, count, len)).await
    }

    /// Like [`alloc`](Self::alloc), but the packets keep **whatever their frames held before**.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, `batch` is unchanged.
    ///
    /// # Errors
    ///
    /// [`InvalidLength`](crate::ErrorKind::InvalidLength) if `len` is zero or over
    /// [`Umem::max_packet_len`](crate::Umem::max_packet_len),
    /// [`ForeignUmem`](crate::ErrorKind::ForeignUmem) for a batch of another UMEM, or
    /// [`DeviceGone`](crate::ErrorKind::DeviceGone).
    pub async fn alloc_unzeroed(
        &mut self,
        batch: &mut Batch<F>,
        count: usize,
        len: usize,
    ) -> Result<usize> {
        poll_fn(|cx| self.poll_alloc_with(cx, batch, count, len, Contents::Unzeroed)).await
    }

    /// The poll form of [`alloc`](Self::alloc).
    pub fn poll_alloc(
        &mut self,
        cx: &mut Context<'_>,
        batch: &mut Batch<F>,
        count: usize,
        len: usize,
    ) -> Poll<Result<usize>> {
        self.poll_alloc_with(cx, batch, count, len, Contents::Zeroed)
    }

    #[inline]
    fn poll_alloc_with(
        &mut self,
        cx: &mut Context<'_>,
        batch: &mut Batch<F>,
        count: usize,
        len: usize,
        contents: Contents,
    ) -> Poll<Result<usize>> {
        self.poll_steps(cx, |socket, outbox| {
            let outcome = socket.alloc_step(batch, count, len, contents)?;
            if let Outcome::Stuck = outcome {
                // The outbox may hold the only frames that there are.
                socket.try_send(outbox)?;
            }
            Ok(outcome)
        })
    }

    /// Adds up to `count` packets of `len` zero bytes to `batch` without waiting, and says how
    /// many; see [`Socket::try_alloc`].
    ///
    /// # Errors
    ///
    /// [`InvalidLength`](crate::ErrorKind::InvalidLength) if `len` is zero or over
    /// [`Umem::max_packet_len`](crate::Umem::max_packet_len),
    /// [`ForeignUmem`](crate::ErrorKind::ForeignUmem) for a batch of another UMEM, or
    /// [`DeviceGone`](crate::ErrorKind::DeviceGone).
    pub fn try_alloc(&mut self, batch: &mut Batch<F>, count: usize, len: usize) -> Result<usize> {
        self.socket.try_alloc(batch, count, len)
    }

    /// Like [`try_alloc`](Self::try_alloc), but the packets keep **whatever their frames held
    /// before**.
    ///
    /// # Errors
    ///
    /// [`InvalidLength`](crate::ErrorKind::InvalidLength) if `len` is zero or over
    /// [`Umem::max_packet_len`](crate::Umem::max_packet_len),
    /// [`ForeignUmem`](crate::ErrorKind::ForeignUmem) for a batch of another UMEM, or
    /// [`DeviceGone`](crate::ErrorKind::DeviceGone).
    pub fn try_alloc_unzeroed(
        &mut self,
        batch: &mut Batch<F>,
        count: usize,
        len: usize,
    ) -> Result<usize> {
        self.socket.try_alloc_unzeroed(batch, count, len)
    }
}
