//! The socket on tokio.

use std::future::poll_fn;
use std::net::SocketAddr;
use std::pin::pin;
use std::task::{Context, Poll};
use std::{io, thread};

use ::tokio::io::{Interest, ReadBuf, Ready};
use ::tokio::net::{ToSocketAddrs, lookup_host};

use super::base::{Udp, no_address};
use crate::net::udp::addressing::Departure;
use crate::net::udp::inbox::Inbox;
use crate::net::udp::prepared::PreparedBind;
use crate::tokio::Tokio;

/// A [`Udp`] socket that stands in for tokio's. Needs the `net` feature.
///
/// ```no_run
/// # async fn serve() -> std::io::Result<()> {
/// let socket = xskit::net::UdpSocket::bind("eth0", "[::]:7777").await?;
/// let mut buffer = [0; 1500];
/// loop {
///     let (len, peer) = socket.recv_from(&mut buffer).await?;
///     socket.send_to(&buffer[..len], peer).await?;
/// }
/// # }
/// ```
///
/// It joins whichever runtime waits on it, which must have I/O.
pub type UdpSocket = Udp<Tokio>;

/// Not `spawn_blocking`: a new thread inherits the caller's network namespace, while one from tokio's pool may
/// be in another.
async fn finish_on_thread(bind: PreparedBind) -> io::Result<UdpSocket> {
    let (done, bound) = ::tokio::sync::oneshot::channel();
    thread::Builder::new().spawn(move || {
        // If the future was dropped, the socket closes here.
        let _ = done.send(bind.finish());
    })?;
    bound.await.map_err(io::Error::other)?
}

impl UdpSocket {
    /// Binds to the first of `addresses` that works, with the default settings.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, the bind may go on in the background. It holds the port until it
    /// finishes, and then closes the socket.
    ///
    /// # Errors
    ///
    /// If the name does not resolve, or what [`UdpBuilder::bind`](crate::net::UdpBuilder::bind) gives for the last address.
    ///
    /// # Examples
    ///
    /// ```no_run
    /// # async fn example() -> Result<(), Box<dyn std::error::Error>> {
    /// let socket = xskit::net::UdpSocket::bind("eth0", "0.0.0.0:0").await?;
    /// println!("on {}, in {} mode", socket.local_addr()?, socket.mode());
    /// # Ok(()) }
    /// ```
    pub async fn bind(interface: &str, addresses: impl ToSocketAddrs) -> io::Result<Self> {
        let builder = Self::builder(interface);
        let mut last_error = no_address();
        for address in lookup_host(addresses).await? {
            let bound = match builder.prepare(address) {
                Ok(bind) if bind.may_block() => finish_on_thread(bind).await,
                Ok(bind) => bind.finish(),
                Err(error) => Err(error),
            };
            match bound {
                Ok(socket) => return Ok(socket),
                Err(error) => last_error = error,
            }
        }
        Err(last_error)
    }

    /// Makes the first of `addresses` that works the socket's peer. [`send`](Self::send) goes to it,
    /// and from now on only its datagrams come in. Those that wait already stay, as in the kernel.
    ///
    /// # Cancel safety
    ///
    /// Only the lookup of a name waits. If the future is dropped, the socket is unchanged.
    ///
    /// # Errors
    ///
    /// If the name does not resolve, or what `connect(2)` gives for the last address, such as
    /// `NetworkUnreachable`.
    ///
    /// # Examples
    ///
    /// ```no_run
    /// # async fn example(socket: xskit::net::UdpSocket) -> Result<(), Box<dyn std::error::Error>> {
    /// socket.connect("192.0.2.7:7777").await?;
    /// socket.send(b"ping").await?;
    /// let mut answer = [0; 1500];
    /// let len = socket.recv(&mut answer).await?;
    /// println!("{:?}", &answer[..len]);
    /// # Ok(()) }
    /// ```
    pub async fn connect(&self, addresses: impl ToSocketAddrs) -> io::Result<()> {
        self.connect_to(&lookup_host(addresses).await?.collect::<Vec<_>>())
    }

    /// Sends `payload` as one datagram to the first of `addresses`, and gives its length.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, the datagram has not been sent.
    ///
    /// # Errors
    ///
    /// If the name does not resolve, and what an ordinary socket gives: for no route, a payload that
    /// is too long, and so on.
    ///
    /// # Examples
    ///
    /// ```no_run
    /// # async fn example(socket: xskit::net::UdpSocket) -> Result<(), Box<dyn std::error::Error>> {
    /// socket.send_to(b"ping", "192.0.2.7:7777").await?;
    /// # Ok(()) }
    /// ```
    pub async fn send_to(
        &self,
        payload: &[u8],
        addresses: impl ToSocketAddrs,
    ) -> io::Result<usize> {
        let target = lookup_host(addresses).await?.next().ok_or_else(no_address)?;
        self.send_with(payload, Departure::to(target)).await
    }

    /// Waits until it is [readable](Self::readable) or [writable](Self::writable), as far as `interest`
    /// has those, and says which.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future changes nothing.
    ///
    /// # Errors
    ///
    /// If there is no runtime, or that has no descriptors left.
    pub async fn ready(&self, interest: Interest) -> io::Result<Ready> {
        let mut readable = pin!(self.readable());
        let mut writable = pin!(self.writable());
        poll_fn(|cx| {
            let mut found = Ready::EMPTY;
            if interest.is_readable() && readable.as_mut().poll(cx)?.is_ready() {
                found |= Ready::READABLE;
            }
            if interest.is_writable() && writable.as_mut().poll(cx)?.is_ready() {
                found |= Ready::WRITABLE;
            }
            if found.is_empty() { Poll::Pending } else { Poll::Ready(Ok(found)) }
        })
        .await
    }
}

/// Of the tasks that make these calls, only the latest is woken. Each fails as its future does.
#[allow(clippy::missing_errors_doc, reason = "the block says it for all")]
impl UdpSocket {
    fn poll_into(
        &self,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
        takes: bool,
    ) -> Poll<io::Result<SocketAddr>> {
        self.poll_receive(cx, |inbox: &mut Inbox| {
            let Some((payload, &arrival)) = inbox.peek()? else { return Ok(None) };
            buffer.put_slice(&payload[..payload.len().min(buffer.remaining())]);
            if takes {
                inbox.advance();
            }
            Ok(Some(arrival.source))
        })
    }

    /// The poll form of [`recv_from`](Self::recv_from).
    pub fn poll_recv_from(
        &self,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<SocketAddr>> {
        self.poll_into(cx, buffer, true)
    }

    /// The poll form of [`recv`](Self::recv).
    pub fn poll_recv(
        &self,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.poll_into(cx, buffer, true).map_ok(drop)
    }

    /// The poll form of [`peek_from`](Self::peek_from).
    pub fn poll_peek_from(
        &self,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<SocketAddr>> {
        self.poll_into(cx, buffer, false)
    }

    /// The poll form of [`peek`](Self::peek).
    pub fn poll_peek(
        &self,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.poll_into(cx, buffer, false).map_ok(drop)
    }
}
