//! `AsyncSocket`. This file makes one, splits it and takes it apart. `recv` and `send` have its calls, which
//! run the loops of `socket::waiting`.

mod recv;
mod send;
#[cfg(feature = "tokio")]
mod stream;

use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use super::direction::{Direction, Duplex, RecvOnly, SendOnly};
use super::state::Socket;
use crate::error::{Error, Result};
use crate::queue::SocketInfo;
use crate::umem::{Batch, Framing, SingleBuffer, Umem};
use crate::wait::{Budget, Role, Runtime};

/// Calls on one socket that may complete in a row before an executor's other tasks get a turn.
const CALLS_PER_TURN: u32 = 8;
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
/// use xskit::socket::{AsyncSocket, Runtime};
/// use xskit::{Filter, Port, executor::Executor, packet::udp};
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
    /// These two come before `socket`, so that they have left the runtime when it closes.
    receiving: R,
    sending: R,
    socket: Socket<D, F>,
    budget: Budget,
    /// Once the runtime is stopping, how many packets may still be received.
    left_to_drain: Option<usize>,
    /// The socket's own coalescing delay, while it has the runtime's.
    own_delay: Option<Duration>,
    /// Frames that the `Sink` has accepted and not yet sent. They go before any later packet.
    outbox: Batch<F>,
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
    pub fn new(mut socket: Socket<D, F>) -> Result<Self> {
        socket.info.region.check_process()?;
        let mut own_delay = None;
        if let Some(delay) = R::coalescing_delay() {
            own_delay = Some(socket.coalescing_delay());
            socket.coalesce(delay);
        }
        let bind = |role| {
            let mut runtime = R::default();
            runtime
                .bind_to_runtime(socket.wait_set(), role)
                .map_err(|error| socket.info.locate(error))?;
            Ok::<R, Error>(runtime)
        };
        let sending = bind(Role::Sender)?;
        let receiving = if socket.receives() { bind(Role::Receiver)? } else { R::default() };
        Ok(Self::assemble(socket, receiving, sending, own_delay))
    }

    fn assemble(
        socket: Socket<D, F>,
        receiving: R,
        sending: R,
        own_delay: Option<Duration>,
    ) -> Self {
        Self {
            receiving,
            sending,
            budget: Budget::new(CALLS_PER_TURN),
            left_to_drain: None,
            own_delay,
            outbox: socket.batch(OUTBOX),
            socket,
        }
    }

    /// Leaves the runtime. Frames given to the `Sink` and not flushed are dropped.
    pub fn into_inner(mut self) -> Socket<D, F> {
        if let Some(delay) = self.own_delay {
            self.socket.coalesce(delay);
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
        let mut receiver =
            AsyncSocket::assemble(receiver, self.receiving, R::default(), self.own_delay);
        receiver.left_to_drain = self.left_to_drain;
        let mut sender = AsyncSocket::assemble(sender, R::default(), self.sending, None);
        sender.outbox = self.outbox;
        (receiver, sender)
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
