//! The calls that are futures, on any runtime.

use std::future::poll_fn;
use std::io;
use std::net::SocketAddr;

use bytes::BufMut;

use super::base::Udp;
use super::nonblocking::{append, source_of};
use crate::net::udp::addressing::{Arrival, Departure};
use crate::net::udp::datagrams::Datagrams;
use crate::net::udp::inbox::Inbox;
use crate::net::udp::receiver::IntoBatch;
use crate::wait::Runtime;

/// Dropping one of these futures loses no datagram, and each says what else it means.
impl<R: Runtime> Udp<R> {
    /// Waits for a datagram, copies as much of it as fits, and says how much and how it came.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, no datagram has been taken, and `buffer` is unchanged.
    ///
    /// # Errors
    ///
    /// On a connected socket, what an ICMP message reported, such as `ConnectionRefused`. If it
    /// requires its fast path, `NotConnected` once the interface is deleted. On the executor, an
    /// [`Error`](crate::Error) of the kind [`Stopped`](crate::ErrorKind::Stopped) once that stops.
    ///
    /// # Examples
    ///
    /// ```no_run
    /// # async fn example(socket: xskit::net::UdpSocket) -> Result<(), Box<dyn std::error::Error>> {
    /// let mut buffer = [0; 1500];
    /// let (len, arrival) = socket.recv_with(&mut buffer).await?;
    /// // On a host with several addresses, the answer comes from the one that the peer wrote to.
    /// socket.send_with(&buffer[..len], arrival.reply()).await?;
    /// # Ok(()) }
    /// ```
    pub async fn recv_with(&self, buffer: &mut [u8]) -> io::Result<(usize, Arrival)> {
        self.receive(|inbox: &mut Inbox| inbox.copy(buffer, true, Arrival::clone)).await
    }

    /// Waits for a datagram, copies as much of it as fits, and says how much and who sent it.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, no datagram has been taken, and `buffer` is unchanged.
    ///
    /// # Errors
    ///
    /// As for [`recv_with`](Self::recv_with).
    ///
    /// # Examples
    ///
    /// ```no_run
    /// # async fn example(socket: xskit::net::UdpSocket) -> Result<(), Box<dyn std::error::Error>> {
    /// let mut buffer = [0; 1500];
    /// let (len, peer) = socket.recv_from(&mut buffer).await?;
    /// println!("{len} bytes from {peer}");
    /// # Ok(()) }
    /// ```
    pub async fn recv_from(&self, buffer: &mut [u8]) -> io::Result<(usize, SocketAddr)> {
        self.receive(|inbox: &mut Inbox| inbox.copy(buffer, true, source_of)).await
    }

    /// Waits for a datagram, copies as much of it as fits, and says how much.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, no datagram has been taken, and `buffer` is unchanged.
    ///
    /// # Errors
    ///
    /// As for [`recv_with`](Self::recv_with).
    ///
    /// # Examples
    ///
    /// ```no_run
    /// # async fn example(socket: xskit::net::UdpSocket) -> Result<(), Box<dyn std::error::Error>> {
    /// let mut buffer = [0; 1500];
    /// let len = socket.recv(&mut buffer).await?;
    /// println!("{:?}", &buffer[..len]);
    /// # Ok(()) }
    /// ```
    pub async fn recv(&self, buffer: &mut [u8]) -> io::Result<usize> {
        self.receive(|inbox: &mut Inbox| inbox.copy(buffer, true, |_| ()))
            .await
            .map(|(len, ())| len)
    }

    /// Discards what `batch` held, waits for at least one datagram, and says how many it now has.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, no datagram has been taken. What `batch` held before may already be
    /// discarded.
    ///
    /// # Errors
    ///
    /// As for [`recv_with`](Self::recv_with). `InvalidInput` if the batch has replies that were not
    /// sent.
    ///
    /// # Examples
    ///
    /// ```no_run
    /// # async fn example(socket: xskit::net::UdpSocket) -> Result<(), Box<dyn std::error::Error>> {
    /// let mut batch = socket.batch(64);
    /// socket.recv_batch(&mut batch).await?;
    /// for datagram in batch.iter_mut() {
    ///     println!("{} bytes from {}", datagram.len(), datagram.arrival().source);
    /// }
    /// # Ok(()) }
    /// ```
    pub async fn recv_batch(&self, batch: &mut Datagrams) -> io::Result<usize> {
        self.receive(IntoBatch(batch)).await
    }

    /// Sends `payload` as one datagram, and gives its length.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, the datagram has not been sent.
    ///
    /// # Errors
    ///
    /// What an ordinary socket gives: for no route, a payload that is too long, and so on.
    ///
    /// # Examples
    ///
    /// ```no_run
    /// # async fn example(socket: xskit::net::UdpSocket) -> Result<(), Box<dyn std::error::Error>> {
    /// use xskit::net::{Departure, Ecn};
    ///
    /// let departure = Departure::to("192.0.2.7:7777".parse()?).ecn(Ecn::Ect0).ttl(8);
    /// socket.send_with(b"ping", departure).await?;
    /// # Ok(()) }
    /// ```
    pub async fn send_with(&self, payload: &[u8], departure: Departure) -> io::Result<usize> {
        self.retry_send(|| self.try_send_with(payload, departure)).await
    }

    /// Sends `payload` as one datagram to the connected peer, and gives its length.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, the datagram has not been sent.
    ///
    /// # Errors
    ///
    /// `NotConnected` if there is no peer, and what an ordinary socket gives: for no route, a payload
    /// that is too long, and so on.
    ///
    /// # Examples
    ///
    /// ```no_run
    /// # async fn example(socket: xskit::net::UdpSocket) -> Result<(), Box<dyn std::error::Error>> {
    /// socket.connect("192.0.2.7:7777").await?;
    /// socket.send(b"ping").await?;
    /// # Ok(()) }
    /// ```
    pub async fn send(&self, payload: &[u8]) -> io::Result<usize> {
        self.send_with(payload, self.handle.to_peer()?).await
    }

    /// Sends the datagrams that were [marked](crate::net::Datagram::reply), and discards the others. One
    /// that cannot be sent, for lack of a route say, is only [counted](crate::diagnostics::Drops::tx_dropped).
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, some of the datagrams may have been sent. The rest stay in `batch`,
    /// and a second call sends each of them once. Until then, or until
    /// it is [cleared](Datagrams::clear), [`recv_batch`](Self::recv_batch) refuses the batch.
    ///
    /// # Errors
    ///
    /// `NotConnected` in a forked child, or if the interface was deleted a moment ago. Later, the
    /// datagrams just lack a route.
    ///
    /// # Examples
    ///
    /// ```no_run
    /// # async fn example(socket: xskit::net::UdpSocket) -> Result<(), Box<dyn std::error::Error>> {
    /// let mut batch = socket.batch(64);
    /// socket.recv_batch(&mut batch).await?;
    /// for mut datagram in batch.iter_mut() {
    ///     datagram.reply();
    /// }
    /// socket.send_batch(&mut batch).await?;
    /// # Ok(()) }
    /// ```
    pub async fn send_batch(&self, batch: &mut Datagrams) -> io::Result<()> {
        self.retry_send(|| self.try_send_batch(batch)).await
    }

    /// Copies and sends datagrams from the front of `datagrams`, and says how many: usually
    /// all, and at least one unless there are none.
    ///
    /// # Cancel safety
    ///
    /// It completes as soon as any datagram has gone. If the future is dropped, none has been sent.
    ///
    /// # Errors
    ///
    /// As for [`send_with`](Self::send_with), if the first one cannot be sent.
    ///
    /// # Examples
    ///
    /// ```no_run
    /// # async fn example(socket: xskit::net::UdpSocket) -> Result<(), Box<dyn std::error::Error>> {
    /// let peer = xskit::net::Departure::to("192.0.2.7:7777".parse()?);
    /// let datagrams = [(&b"one"[..], peer), (&b"two"[..], peer)];
    /// let mut sent = 0;
    /// while sent < datagrams.len() {
    ///     sent += socket.send_many(&datagrams[sent..]).await?;
    /// }
    /// # Ok(()) }
    /// ```
    pub async fn send_many(&self, datagrams: &[(&[u8], Departure)]) -> io::Result<usize> {
        self.retry_send(|| self.try_send_many(datagrams)).await
    }
}

/// Dropping one of these futures changes nothing, and each fails as [`recv_with`](Self::recv_with)
/// does.
#[allow(clippy::missing_errors_doc, reason = "the block says it for all")]
impl<R: Runtime> Udp<R> {
    /// Waits for a datagram, appends as much of it as fits, and says how much and who sent it.
    pub async fn recv_buf_from<B: BufMut>(
        &self,
        buffer: &mut B,
    ) -> io::Result<(usize, SocketAddr)> {
        self.receive(|inbox: &mut Inbox| append(inbox, buffer)).await
    }

    /// Waits for a datagram, appends as much of it as fits, and says how much.
    pub async fn recv_buf<B: BufMut>(&self, buffer: &mut B) -> io::Result<usize> {
        self.recv_buf_from(buffer).await.map(|(len, _)| len)
    }

    /// Like [`recv_from`](Self::recv_from), but the datagram stays for the next call.
    pub async fn peek_from(&self, buffer: &mut [u8]) -> io::Result<(usize, SocketAddr)> {
        self.receive(|inbox: &mut Inbox| inbox.copy(buffer, false, source_of)).await
    }

    /// Like [`recv`](Self::recv), but the datagram stays for the next call.
    pub async fn peek(&self, buffer: &mut [u8]) -> io::Result<usize> {
        self.peek_from(buffer).await.map(|(len, _)| len)
    }

    /// Waits for a datagram, and says who sent it. It stays for the next call.
    pub async fn peek_sender(&self) -> io::Result<SocketAddr> {
        self.peek_from(&mut []).await.map(|(_, source)| source)
    }

    /// Waits until [`try_recv`](Self::try_recv) has a datagram or an error, unless another task takes it.
    pub async fn readable(&self) -> io::Result<()> {
        self.receive(|inbox: &mut Inbox| Ok(inbox.is_ready().then_some(()))).await
    }

    /// Waits until [`try_send`](Self::try_send) is worth another try, which may still fail. That is at
    /// once, unless the last one would have blocked.
    pub async fn writable(&self) -> io::Result<()> {
        poll_fn(|cx| self.poll_send_ready(cx)).await
    }
}
