//! Receiving.

use std::future::poll_fn;
use std::task::{Context, Poll, ready};

use super::AsyncSocket;
use crate::error::Result;
use crate::socket::{Receives, Socket};
use crate::umem::{Batch, Frame, Framing};
use crate::wait::{Runtime, STOPPED};

/// Receives until `R` is stopping, and then only the packets that waited at that time, so that a flood
/// cannot hold up the stop.
#[inline(always)]
fn poll_recv_or_drain<R: Runtime, D: Receives, F: Framing>(
    socket: &mut Socket<D, F>,
    runtime: &mut R,
    left_to_drain: &mut Option<usize>,
    cx: &mut Context<'_>,
    batch: &mut Batch<F>,
) -> Poll<Result<usize>> {
    if R::is_stopping() {
        return Poll::Ready(drain(socket, left_to_drain, batch));
    }
    *left_to_drain = None;
    socket.poll_recv(runtime, cx, batch)
}

#[cold]
fn drain<D: Receives, F: Framing>(
    socket: &mut Socket<D, F>,
    left_to_drain: &mut Option<usize>,
    batch: &mut Batch<F>,
) -> Result<usize> {
    let left = left_to_drain.get_or_insert_with(|| socket.info.occupancy().rx);
    if *left == 0 {
        return Err(STOPPED.error());
    }
    let count = socket.try_recv(batch)?;
    if count == 0 {
        return Err(STOPPED.error());
    }
    // The ring counts pieces, and a packet may have several.
    *left = left.saturating_sub(batch.frames());
    Ok(count)
}

impl<R: Runtime, D: Receives, F: Framing> AsyncSocket<R, D, F> {
    /// Waits for at least one packet, moves what waits into the empty `batch`, and says how many.
    ///
    /// # Cancel safety
    ///
    /// Packets leave the ring only in the poll that completes the future. If it is dropped, `batch`
    /// is still empty and the next call gets them.
    ///
    /// # Errors
    ///
    /// As for [`Socket::recv`]. Under the executor, [`Stopped`](crate::ErrorKind::Stopped) once it
    /// is stopping and the packets that waited then have been received.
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
    /// kernel.deliver(b"one");
    /// kernel.deliver(b"two");
    /// let mut batch = socket.batch(64);
    /// assert_eq!(socket.recv(&mut batch).await?, 2);
    /// assert_eq!(batch.get(1).unwrap(), b"two");
    /// socket.recycle(&mut batch)?;
    /// # Ok::<(), xskit::Error>(()) })??;
    /// # Ok::<(), xskit::Error>(())
    /// ```
    pub async fn recv(&mut self, batch: &mut Batch<F>) -> Result<usize> {
        poll_fn(|cx| self.poll_recv(cx, batch)).await
    }

    /// The poll form of [`recv`](Self::recv). Only the latest waker is woken.
    pub fn poll_recv(&mut self, cx: &mut Context<'_>, batch: &mut Batch<F>) -> Poll<Result<usize>> {
        let Self { socket, receiving, left_to_drain, budget, .. } = self;
        R::in_turn(
            budget,
            cx,
            #[inline(always)]
            |cx| poll_recv_or_drain(socket, receiving, left_to_drain, cx, batch),
        )
    }

    /// Moves waiting packets into the empty `batch` without waiting, and says how many; see
    /// [`Socket::try_recv`]. It does not arrange for the task to be woken.
    ///
    /// # Errors
    ///
    /// [`BatchNotEmpty`](crate::ErrorKind::BatchNotEmpty) or
    /// [`ForeignUmem`](crate::ErrorKind::ForeignUmem), which lose no packet, and
    /// [`DeviceGone`](crate::ErrorKind::DeviceGone) some time after the interface is deleted.
    pub fn try_recv(&mut self, batch: &mut Batch<F>) -> Result<usize> {
        self.socket.try_recv(batch)
    }

    /// Discards the packets of `batch`, and gives their frames back to the kernel for receiving; see
    /// [`Socket::recycle`].
    ///
    /// # Errors
    ///
    /// [`ForeignUmem`](crate::ErrorKind::ForeignUmem) for a batch of another UMEM, which is then
    /// unchanged.
    pub fn recycle(&mut self, batch: &mut Batch<F>) -> Result<()> {
        self.socket.recycle(batch)
    }

    /// Hands the packets of `batch` to the kernel's stack, without waiting; see [`Socket::give_back`].
    ///
    /// # Errors
    ///
    /// As for [`Socket::give_back`].
    pub fn give_back(&mut self, batch: &mut Batch<F>) -> Result<()> {
        self.socket.give_back(batch)
    }

    /// Waits for one packet. Simple, and much slower than a batch.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, no packet has been taken.
    ///
    /// # Errors
    ///
    /// As for [`recv`](Self::recv).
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
    /// kernel.deliver(b"ping");
    /// let frame = socket.recv_one().await?;
    /// assert_eq!(&frame[..], b"ping");
    /// # Ok::<(), xskit::Error>(()) })??;
    /// # Ok::<(), xskit::Error>(())
    /// ```
    pub async fn recv_one(&mut self) -> Result<Frame<F>> {
        poll_fn(|cx| self.poll_recv_one(cx)).await
    }

    pub(super) fn poll_recv_one(&mut self, cx: &mut Context<'_>) -> Poll<Result<Frame<F>>> {
        let Self { socket, receiving, left_to_drain, budget, .. } = self;
        R::in_turn(budget, cx, |cx| {
            socket.with_single(|socket, single| {
                loop {
                    ready!(poll_recv_or_drain(socket, receiving, left_to_drain, cx, single))?;
                    if let Some(frame) = single.pop() {
                        return Poll::Ready(Ok(frame));
                    }
                }
            })
        })
    }
}
