//! The socket that applications use.

use std::future::poll_fn;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex, MutexGuard};
use std::{io, iter};

use ::tokio::net::{ToSocketAddrs, lookup_host};
use ::tokio::task::coop;

use super::datagrams::Datagrams;
use super::endpoint::Endpoint;
use super::envelope::{Arrival, Departure};
use super::interface::MAX_BATCH;
use super::kernel;
use super::lock::unpoisoned;
use super::receiver::Receiver;
use super::sender::Sender;
use super::statistics::{Counters, UdpStatistics};
use crate::error::Result;
use crate::port::Mode;
use crate::queue::SocketInfo;
use crate::socket::{Retry, Socket};
use crate::want::Fallback;

/// A UDP socket like tokio's, whose datagrams bypass the kernel's network stack on one interface.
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
/// An ordinary socket behind it reserves the port, and carries whatever the fast path does not. **The
/// fast path skips the firewall, IPsec and traffic control.**
///
/// Share it between tasks with an `Arc`; they take a short lock for each call. It joins the runtime
/// that first receives on it, which must have I/O and timers. Dropping a future loses no datagram,
/// and each call says what else it means.
///
/// It receives on every queue of the NIC and sends on queue 0. To spread sending too, use
/// [`bind_each_queue`](crate::net::UdpSocketBuilder::bind_each_queue).
///
/// Dropping the socket blocks: for up to 100 ms while datagrams are still leaving, for some
/// milliseconds for each queue, and for longer if it is the last on its interface, which then closes.
#[derive(Debug)]
pub struct UdpSocket {
    receiver: Mutex<Receiver>,
    sender: Mutex<Sender>,
    /// The AF_XDP socket on each queue, so that reading its counters takes neither lock.
    queues: Vec<Arc<SocketInfo>>,
    counters: Arc<Counters>,
    /// Last, so that the slot is freed only once the AF_XDP sockets in it have closed.
    endpoint: Arc<Endpoint>,
}

async fn first_address(addresses: impl ToSocketAddrs) -> io::Result<SocketAddr> {
    lookup_host(addresses).await?.next().ok_or_else(no_address)
}

pub(super) fn no_address() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, "the name has no address")
}

impl UdpSocket {
    /// It receives on all of `queues`, and sends on the first alone so that datagrams stay in order.
    pub(super) fn new(endpoint: Arc<Endpoint>, queues: Vec<Socket>) -> Result<Self> {
        let counters = Arc::<Counters>::default();
        let infos = queues.iter().map(|queue| Arc::clone(&queue.info)).collect();
        let (receiving, sending): (Vec<_>, Vec<_>) = queues.into_iter().map(Socket::split).unzip();
        let sender = Sender::new(sending, Arc::clone(&endpoint), Arc::clone(&counters))?;
        let receiver = Receiver::new(receiving, Arc::clone(&endpoint), Arc::clone(&counters));
        Ok(Self {
            receiver: receiver.into(),
            sender: sender.into(),
            queues: infos,
            counters,
            endpoint,
        })
    }

    /// Makes the first of `addresses` that works the socket's peer. [`send`](Self::send) goes to it,
    /// and from now on only its datagrams are received.
    ///
    /// The first call blocks for some milliseconds, like a bind, to load a program for the new filter.
    /// Later ones do not, and leave the slower general program as a [fallback](Self::fallbacks).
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
        let addresses: Vec<_> = lookup_host(addresses).await?.collect();
        self.endpoint.change(|socket, settings| {
            let is_first = settings.peer.is_none();
            socket.connect(&addresses[..])?;
            (settings.local, settings.peer) = (socket.local_addr()?, Some(socket.peer_addr()?));
            self.endpoint.slot.steer(*settings, is_first);
            Ok(())
        })
    }

    /// The address and port that it is bound to.
    ///
    /// # Errors
    ///
    /// None. It returns a `Result` because tokio's does.
    pub fn local_addr(&self) -> io::Result<SocketAddr> {
        Ok(self.endpoint.settings.load().local)
    }

    /// The peer that it is [connected](Self::connect) to.
    ///
    /// # Errors
    ///
    /// `NotConnected` if there is none.
    pub fn peer_addr(&self) -> io::Result<SocketAddr> {
        self.endpoint.settings.load().peer.ok_or_else(|| io::ErrorKind::NotConnected.into())
    }

    /// The TTL or hop limit of datagrams that have none [of their own](Departure::ttl).
    ///
    /// # Errors
    ///
    /// None. It returns a `Result` because tokio's does.
    pub fn ttl(&self) -> io::Result<u32> {
        let settings = self.endpoint.settings.load();
        Ok(settings
            .ttl
            .unwrap_or(settings.default_ttl[usize::from(settings.local.is_ipv6())])
            .into())
    }

    /// Sets the [`ttl`](Self::ttl), for IPv4 and IPv6 alike.
    ///
    /// # Errors
    ///
    /// `InvalidInput` unless it is from 1 to 255.
    pub fn set_ttl(&self, hops: u32) -> io::Result<()> {
        self.endpoint.change(|socket, settings| kernel::set_ttl(socket, settings, hops))
    }

    /// The mode that the interface was opened in.
    pub fn mode(&self) -> Mode {
        self.endpoint.interface().mode
    }

    /// The preferred features that the interface does without, and why.
    pub fn fallbacks(&self) -> &[Fallback] {
        self.endpoint.fallbacks.of(self.endpoint.link().program.form())
    }

    /// Reads the counters, with a system call for each queue.
    ///
    /// # Errors
    ///
    /// If the kernel refuses the call.
    ///
    /// # Examples
    ///
    /// ```no_run
    /// # async fn example(socket: xskit::net::UdpSocket) -> Result<(), Box<dyn std::error::Error>> {
    /// let statistics = socket.statistics()?;
    /// if statistics.overflowed > 0 {
    ///     eprintln!("{} datagrams were not read in time", statistics.overflowed);
    /// }
    /// # Ok(()) }
    /// ```
    pub fn statistics(&self) -> io::Result<UdpStatistics> {
        let own = &*self.counters;
        let mut all = UdpStatistics {
            malformed: own.malformed.load(Ordering::Relaxed),
            bad_checksum: own.bad_checksum.load(Ordering::Relaxed),
            overflowed: 0,
            received_via_kernel: own.received_via_kernel.load(Ordering::Relaxed),
            sent_via_kernel: own.sent_via_kernel.load(Ordering::Relaxed),
            send_failed: own.send_failed.load(Ordering::Relaxed),
        };
        for queue in &self.queues {
            let statistics = queue.statistics()?;
            all.overflowed += statistics.rx_ring_full + statistics.rx_dropped;
            all.send_failed += statistics.tx_dropped;
        }
        Ok(all)
    }

    pub(in crate::net) fn receiver(&self) -> MutexGuard<'_, Receiver> {
        unpoisoned(self.receiver.lock())
    }

    pub(in crate::net) fn sender(&self) -> MutexGuard<'_, Sender> {
        unpoisoned(self.sender.lock())
    }

    /// Repeats `attempt` while it would block. No event announces room in the TX ring, so this waits
    /// on a timer. The lock is never held across an `await`.
    async fn retry_send<T>(
        &self,
        mut attempt: impl FnMut(&mut Sender) -> io::Result<T>,
    ) -> io::Result<T> {
        let mut retry = Retry::default();
        coop::consume_budget().await;
        loop {
            match attempt(&mut self.sender()) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                result => return result,
            }
            match retry.next_pause() {
                pause if pause.is_zero() => ::tokio::task::yield_now().await,
                pause => ::tokio::time::sleep(pause).await,
            }
        }
    }
}

/// One datagram at a time, copied.
impl UdpSocket {
    /// Waits for a datagram, copies as much of it as fits, and says how much and how it came.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, no datagram has been taken, and `buffer` is unchanged.
    ///
    /// # Errors
    ///
    /// `NotConnected` once the interface is deleted. On a connected socket, also what an ICMP
    /// message reported, such as `ConnectionRefused`.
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
        let mut copy = |payload: &[u8], arrival: &Arrival| {
            let len = payload.len().min(buffer.len());
            buffer[..len].copy_from_slice(&payload[..len]);
            (len, *arrival)
        };
        poll_fn(|cx| self.receiver().poll_one(cx, &mut copy)).await
    }

    /// Waits for a datagram, copies as much of it as fits, and says how much and who sent it.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, no datagram has been taken, and `buffer` is unchanged.
    ///
    /// # Errors
    ///
    /// `NotConnected` once the interface is deleted. On a connected socket, also what an ICMP
    /// message reported, such as `ConnectionRefused`.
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
        self.recv_with(buffer).await.map(|(len, arrival)| (len, arrival.source))
    }

    /// Waits for a datagram, copies as much of it as fits, and says how much.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, no datagram has been taken, and `buffer` is unchanged.
    ///
    /// # Errors
    ///
    /// `NotConnected` once the interface is deleted. On a connected socket, also what an ICMP
    /// message reported, such as `ConnectionRefused`.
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
        self.recv_with(buffer).await.map(|(len, _)| len)
    }

    /// Sends `payload` as one datagram, and gives its length.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, the datagram has not been sent.
    ///
    /// # Errors
    ///
    /// What an ordinary socket gives: for no route, a payload that is too long, and so on. But an
    /// ICMP error is reported only by a receive, or by a send that goes through the kernel socket.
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
        self.retry_send(|sender| sender.try_send(iter::once((departure, payload)))).await?;
        Ok(payload.len())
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
    /// is too long, and so on. See [`send_with`](Self::send_with) about ICMP errors.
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
        self.send_with(payload, Departure::to(first_address(addresses).await?)).await
    }

    /// Sends `payload` as one datagram to the [connected](Self::connect) peer, and gives its length.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, the datagram has not been sent.
    ///
    /// # Errors
    ///
    /// `NotConnected` if there is no peer, and what an ordinary socket gives: for no route, a payload
    /// that is too long, and so on. See [`send_with`](Self::send_with) about ICMP errors.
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
        self.send_with(payload, Departure::to(self.peer_addr()?)).await
    }
}

/// Many datagrams at a time, which costs less for each.
///
/// ```no_run
/// # async fn serve(socket: xskit::net::UdpSocket) -> std::io::Result<()> {
/// let mut batch = socket.batch(64);
/// loop {
///     socket.recv_batch(&mut batch).await?;
///     for mut datagram in batch.iter_mut() {
///         datagram.make_ascii_uppercase();
///         datagram.reply();
///     }
///     socket.send_batch(&mut batch).await?;
/// }
/// # }
/// ```
impl UdpSocket {
    /// Room for `capacity` datagrams, from 1 to 256, for any socket on this interface. This
    /// allocates.
    pub fn batch(&self, capacity: usize) -> Datagrams {
        Datagrams::new(self.endpoint.interface().umem.batch(capacity.min(MAX_BATCH as usize)))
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
    /// sent, or is of another interface.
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
        poll_fn(|cx| self.receiver().poll_batch(cx, batch)).await
    }

    /// Sends the datagrams that were [marked](super::Datagram::reply), and discards the others. One
    /// that cannot be sent, for lack of a route say, is only [counted](UdpStatistics::send_failed).
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, some of the datagrams may have been sent. The rest stay in `batch`,
    /// though it may count as empty, and a second call sends each of them once. Until then, or until
    /// it is [cleared](Datagrams::clear), [`recv_batch`](Self::recv_batch) refuses the batch.
    ///
    /// # Errors
    ///
    /// `InvalidInput` for a batch of another interface. `NotConnected` if this one was deleted a
    /// moment ago; later, the datagrams just lack a route.
    ///
    /// # Examples
    ///
    /// ```no_run
    /// # async fn example(socket: xskit::net::UdpSocket) -> Result<(), Box<dyn std::error::Error>> {
    /// let mut batch = socket.batch(64);
    /// socket.recv_batch(&mut batch).await?;
    /// batch.iter_mut().for_each(|mut datagram| datagram.reply());
    /// socket.send_batch(&mut batch).await?;
    /// # Ok(()) }
    /// ```
    pub async fn send_batch(&self, batch: &mut Datagrams) -> io::Result<()> {
        self.retry_send(|sender| {
            sender.add_headers(batch)?;
            sender.transmit(&mut batch.frames)
        })
        .await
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
        let each = || datagrams.iter().map(|&(payload, departure)| (departure, payload));
        self.retry_send(|sender| sender.try_send(each())).await
    }
}

/// The ordinary socket behind this one, for joining multicast groups or allowing broadcasts. Options
/// set on it do not reach the fast path.
impl AsFd for UdpSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.endpoint.kernel.as_fd()
    }
}
