//! The socket on the executor.

use std::io;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicU32, Ordering};
use std::task::{Context, Poll};

use super::base::Udp;
use crate::error::Result;
use crate::executor::current;
use crate::net::udp::envelope::Departure;
use crate::net::udp::waiting::{Asynchronous, Driver, Expected, Pause, Sealed, Waiting};

/// Calls that may complete in a row before the worker's other tasks get a turn.
const CALLS_PER_TURN: u32 = 128;

/// A [`Udp`] socket that the [executor](crate::executor) wakes, in whichever way that waits.
///
/// ```no_run
/// use xskit::{executor::Executor, net::LocalUdpSocket};
///
/// async fn echo(socket: &LocalUdpSocket) -> std::io::Result<()> {
///     let mut buffer = [0; 1500];
///     loop {
///         let (len, peer) = socket.recv_from(&mut buffer).await?;
///         socket.send_to(&buffer[..len], peer).await?;
///     }
/// }
///
/// let socket = LocalUdpSocket::builder("eth0").bind("[::]:7777".parse()?)?;
/// Executor::new().block_on(echo(&socket))??;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// It can be bound anywhere, and moved to a worker. Only one worker at a time may wait on it.
pub type LocalUdpSocket = Udp<OnExecutor>;

/// How a [`LocalUdpSocket`] waits.
#[derive(Debug, Default)]
pub struct OnExecutor {
    /// Since the last that was pending.
    calls: AtomicU32,
}

impl Sealed for OnExecutor {}
impl Waiting for OnExecutor {}
impl Asynchronous for OnExecutor {}

impl Driver for OnExecutor {
    #[inline]
    fn in_turn<T>(
        &self,
        cx: &mut Context<'_>,
        call: impl FnOnce(&mut Context<'_>) -> Poll<T>,
    ) -> Poll<T> {
        let calls = self.calls.load(Ordering::Relaxed);
        let output = if calls < CALLS_PER_TURN {
            call(cx)
        } else {
            cx.waker().wake_by_ref();
            Poll::Pending
        };
        self.calls.store(if output.is_ready() { calls + 1 } else { 0 }, Ordering::Relaxed);
        output
    }

    fn poll_receiving(
        &self,
        cx: &mut Context<'_>,
        Expected(list, until): Expected<'_>,
    ) -> Poll<Result<()>> {
        current::watch(list, until, cx.waker())?;
        Poll::Pending
    }

    fn poll_sending(&self, cx: &mut Context<'_>, Pause(pause): Pause) -> Poll<Result<()>> {
        current::wake_sender(pause, cx.waker())?;
        Poll::Pending
    }
}

impl LocalUdpSocket {
    /// Makes `peer` the socket's peer. [`send`](Self::send) goes to it, and from now on only its
    /// datagrams come in. Those that wait already stay.
    ///
    /// The first call blocks for some milliseconds, to load a program for the new
    /// filter.
    ///
    /// # Errors
    ///
    /// What `connect(2)` gives, such as `NetworkUnreachable`.
    pub fn connect(&self, peer: SocketAddr) -> io::Result<()> {
        self.connect_to(&[peer])
    }

    /// Sends `payload` as one datagram to `target`, and gives its length.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, the datagram has not been sent.
    ///
    /// # Errors
    ///
    /// As for [`send_with`](Self::send_with).
    pub async fn send_to(&self, payload: &[u8], target: SocketAddr) -> io::Result<usize> {
        self.send_with(payload, Departure::to(target)).await
    }
}
