//! The socket on the executor.

use std::io;
use std::net::SocketAddr;

use super::base::Udp;
use crate::executor::Local;
use crate::net::udp::addressing::Departure;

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
/// It can be bound anywhere, and moved to a worker.
pub type LocalUdpSocket = Udp<Local>;

impl LocalUdpSocket {
    /// Makes `peer` the socket's peer. [`send`](Self::send) goes to it, and from now on only its
    /// datagrams come in. Those that wait already stay.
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
