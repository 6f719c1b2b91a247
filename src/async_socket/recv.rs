//! Receiving.

use std::future::poll_fn;
use std::task::{Context, Poll, ready};

use super::base::AsyncSocket;
use super::runtime::{Napping, Runtime, Side};
use crate::error::Result;
use crate::socket::{Receives, Retry, Socket};
use crate::umem::{Batch, Frame, Framing};

/// Not a method, so that `poll_recv_one` can call it while it has borrowed the socket alone.
fn poll_recv<D: Receives, F: Framing>(
    socket: &mut Socket<D, F>,
    driver: &mut impl Runtime,
    retry: &mut Retry,
    cx: &mut Context<'_>,
    batch: &mut Batch<F>,
) -> Poll<Result<usize>> {
    ready!(driver.poll_proceed(cx, Side::Recv))?;
    loop {
        let count = socket.try_recv(batch)?;
        if count > 0 {
            *retry = Retry::default();
            driver.note_received(count);
            return Poll::Ready(Ok(count));
        }
        if let Some(nap) = socket.nap() {
            ready!(driver.poll_nap(cx, Napping(nap)))?;
            continue;
        }
        if driver.poll_readable(cx)?.is_ready() {
            continue;
        }
        let pause = socket.idle_pause(retry);
        if pause.is_zero() {
            cx.waker().wake_by_ref();
            return Poll::Pending;
        }
        ready!(driver.poll_timer(cx, Side::Recv, pause));
        socket.info().check_device()?;
    }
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
        poll_recv(&mut self.socket, &mut self.driver, &mut self.recv_retry, cx, batch)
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
        self.socket.with_single(|socket, single| {
            loop {
                ready!(poll_recv(socket, &mut self.driver, &mut self.recv_retry, cx, single))?;
                if let Some(frame) = single.pop() {
                    return Poll::Ready(Ok(frame));
                }
            }
        })
    }
}
