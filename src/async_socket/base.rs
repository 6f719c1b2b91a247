//! `AsyncSocket` itself: making one, splitting it and taking it apart.

use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use super::runtime::{Registration, Runtime};
use crate::error::Result;
use crate::queue::SocketInfo;
use crate::socket::{Direction, Duplex, RecvOnly, Retry, SendOnly, Socket};
use crate::umem::{Batch, Framing, SingleBuffer, Umem};

/// How many frames the `Sink` gathers before it sends them unasked.
const OUTBOX: usize = 64;

/// A [`Socket`] whose waiting calls are futures.
///
/// Name it as [`executor::AsyncSocket`](crate::executor::AsyncSocket), or as `tokio::AsyncSocket`
/// with the `tokio` feature. That feature also makes it a `Stream` and a `Sink` of
/// [`Frame`](crate::Frame)s.
///
/// Dropping a future never loses a frame, and each call says what else it means. All of them give
/// other tasks a turn under a flood, wait out a link that is down, and report a deleted device
/// within a second. While a receive waits, it also finishes earlier sends and reaps their
/// completions.
///
/// # Examples
///
/// Code that is generic over the [`Runtime`] runs under both. Here the executor gives it each of the
/// interface's queues:
///
/// ```no_run
/// use xskit::{AsyncSocket, Filter, Port, Runtime, executor::Executor, packet::udp};
///
/// async fn echo<R: Runtime>(mut socket: AsyncSocket<R>) -> xskit::Result<()> {
///     let mut batch = socket.batch(64);
///     loop {
///         socket.recv(&mut batch).await?;
///         batch.retain_mut(|packet| udp::reflect(packet).is_ok());
///         socket.send_all(&mut batch).await?;
///     }
/// }
///
/// let port = Port::builder("eth0", Filter::udp_port(7777)).open()?;
/// Executor::new().run_async(port, echo)?;
/// # Ok::<(), xskit::Error>(())
/// ```
///
/// The examples of its methods use a `socket` on in-memory rings, whose `kernel` is a
/// `testing::MemoryKernel`. The one of [`new`](Self::new) shows how they are made.
#[derive(Debug)]
pub struct AsyncSocket<R: Runtime, D: Direction = Duplex, F: Framing = SingleBuffer> {
    pub(super) driver: R,
    pub(super) socket: Socket<D, F>,
    /// The growing pauses of a receive that waits. They start again when packets come.
    pub(super) recv_retry: Retry,
    /// The growing pauses of a sending call that waits. They start again with any progress.
    pub(super) send_retry: Retry,
    /// Frames that the `Sink` has accepted and not yet sent. They go before any later packet.
    pub(super) outbox: Batch<F>,
}

impl<R: Runtime, D: Direction, F: Framing> AsyncSocket<R, D, F> {
    /// Hands `socket` to the tokio runtime, or the executor's worker, that runs the caller.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::InvalidInput`](crate::ErrorKind::InvalidInput) if there is none, or what the
    /// kernel says to registering the descriptor.
    ///
    /// # Panics
    ///
    /// tokio panics if its runtime was built without I/O or timers; `enable_all` gives both.
    ///
    /// # Examples
    ///
    /// ```
    /// use xskit::executor::{AsyncSocket, Executor};
    /// use xskit::{Socket, SocketOptions, Umem, testing::MemoryKernel};
    ///
    /// let umem = Umem::builder().frames(64).build()?;
    /// let (mut kernel, queues) = MemoryKernel::new(&umem, &SocketOptions::new())?;
    /// let socket = Socket::new(queues)?;
    /// kernel.deliver(b"ping");
    /// let frame = Executor::new().block_on(async { AsyncSocket::new(socket)?.recv_one().await })??;
    /// assert_eq!(&frame[..], b"ping");
    /// # Ok::<(), xskit::Error>(())
    /// ```
    pub fn new(socket: Socket<D, F>) -> Result<Self> {
        Self::register(&socket).map(|driver| Self::with_driver(socket, driver))
    }

    /// The part of [`new`](Self::new) that can fail, for a caller that then wants to keep the socket.
    pub(crate) fn register(socket: &Socket<D, F>) -> Result<R> {
        let (receives, coalesces) = (socket.receives(), socket.coalesces());
        R::register(&Registration { info: &socket.info, receives, coalesces })
    }

    pub(crate) fn with_driver(mut socket: Socket<D, F>, driver: R) -> Self {
        driver.delay().into_iter().for_each(|delay| socket.coalesce(delay));
        let outbox = socket.batch(OUTBOX);
        Self { driver, socket, recv_retry: Retry::default(), send_retry: Retry::default(), outbox }
    }

    /// Leaves the runtime. Frames given to the `Sink` and not flushed are dropped.
    pub fn into_inner(mut self) -> Socket<D, F> {
        if self.driver.delay().is_some() {
            self.socket.coalesce(Duration::ZERO);
        }
        self.socket
    }

    /// The socket's packet memory.
    pub fn umem(&self) -> Umem<F> {
        self.socket.umem()
    }

    /// An empty batch for this socket; see [`Umem::batch`].
    pub fn batch(&self, capacity: usize) -> Batch<F> {
        self.socket.batch(capacity)
    }

    /// Facts and counters of the socket.
    pub fn info(&self) -> &SocketInfo {
        self.socket.info()
    }
}

impl<R: Runtime, F: Framing> AsyncSocket<R, Duplex, F> {
    /// Splits the socket into owned halves for two tasks; see [`Socket::split`].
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
    /// let (mut receiver, mut sender) = socket.split();
    /// let sending = xskit::executor::spawn_local(async move { sender.send_one(b"ping").await });
    /// kernel.deliver(b"pong");
    /// assert_eq!(&receiver.recv_one().await?[..], b"pong");
    /// sending.await?;
    /// # Ok::<(), xskit::Error>(()) })??;
    /// # Ok::<(), xskit::Error>(())
    /// ```
    pub fn split(self) -> (AsyncSocket<R, RecvOnly, F>, AsyncSocket<R, SendOnly, F>) {
        let (receiver, sender) = self.socket.split();
        let mut sender = AsyncSocket::with_driver(sender, self.driver.for_sending_half());
        sender.outbox = self.outbox;
        (AsyncSocket::with_driver(receiver, self.driver), sender)
    }
}

impl<R: Runtime, D: Direction, F: Framing> AsRef<SocketInfo> for AsyncSocket<R, D, F> {
    fn as_ref(&self) -> &SocketInfo {
        self.info()
    }
}

impl<R: Runtime, D: Direction, F: Framing> AsFd for AsyncSocket<R, D, F> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
