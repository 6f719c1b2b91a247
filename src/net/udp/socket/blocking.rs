//! The socket on plain threads.

use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{io, thread};

use crossbeam_utils::atomic::AtomicCell;

use super::base::{Udp, no_address};
use super::nonblocking::with_source;
use super::sleeper::Sleeper;
use crate::lock::Lock;
use crate::net::udp::datagrams::Datagrams;
use crate::net::udp::envelope::{Arrival, Departure};
use crate::net::udp::receiver::Receiver;
use crate::net::udp::sender::would_block;
use crate::net::udp::waiting::{Sealed, Waiting};

/// A [`Udp`] socket that stands in for `std::net::UdpSocket`.
///
/// ```no_run
/// let socket = xskit::net::BlockingUdpSocket::bind("eth0", "[::]:7777")?;
/// let mut buffer = [0; 1500];
/// loop {
///     let (len, peer) = socket.recv_from(&mut buffer)?;
///     socket.send_to(&buffer[..len], peer)?;
/// }
/// # Ok::<(), std::io::Error>(())
/// ```
///
/// Every thread that waits on one socket wakes for each burst, so give each
/// [a socket of its own](crate::net::UdpBuilder::bind_each_queue). A signal does not end a wait.
pub type BlockingUdpSocket = Udp<OnThreads>;

/// How a [`BlockingUdpSocket`] waits.
#[derive(Debug, Default)]
pub struct OnThreads {
    /// As many as threads have ever waited at once, less those that do now.
    sleepers: Lock<Vec<Sleeper>>,
    read_timeout: AtomicCell<Option<Duration>>,
    write_timeout: AtomicCell<Option<Duration>>,
}

impl Sealed for OnThreads {}
impl Waiting for OnThreads {}

/// How long a call may still wait. `start` is when it first had to.
fn time_left(timeout: Option<Duration>, start: &mut Option<Instant>) -> io::Result<Duration> {
    let Some(timeout) = timeout else { return Ok(Duration::MAX) };
    let left = timeout.checked_sub(start.get_or_insert_with(Instant::now).elapsed());
    left.ok_or_else(|| io::ErrorKind::WouldBlock.into())
}

fn check_timeout(timeout: Option<Duration>) -> io::Result<Option<Duration>> {
    let refusal =
        || io::Error::new(io::ErrorKind::InvalidInput, "a timeout of zero; use a `try_` call");
    if timeout == Some(Duration::ZERO) { Err(refusal()) } else { Ok(timeout) }
}

/// Each fails as on `std::net::UdpSocket`, and so with `WouldBlock` when its timeout is over. If the
/// socket requires its fast path, a receive fails with `NotConnected` once the interface is deleted.
#[allow(clippy::missing_errors_doc, reason = "the block says it for all")]
impl BlockingUdpSocket {
    /// Repeats `take` until it gives something.
    #[inline]
    fn wait_for<T>(
        &self,
        mut take: impl FnMut(&mut Receiver) -> io::Result<Option<T>>,
    ) -> io::Result<T> {
        let mut start = None;
        loop {
            let mut receiver = self.receiver()?;
            if let Some(taken) = take(&mut receiver)? {
                return Ok(taken);
            }
            let left = time_left(self.read_timeout()?, &mut start)?;
            let (until, list) = (receiver.sources.until(), Arc::clone(&receiver.sources.watchlist));
            let spare = self.driver.sleepers.lock().pop();
            let mut sleeper = spare.map_or_else(Sleeper::new, Ok)?;
            let mut ticket = self.lane().readers.ticket();
            ticket.enter(&sleeper.waker);
            drop(receiver);
            let slept = sleeper.sleep(&list, until, left);
            drop(ticket);
            self.driver.sleepers.lock().push(sleeper);
            slept?;
        }
    }

    /// Repeats `attempt` while it would block.
    #[inline]
    fn insist<T>(&self, mut attempt: impl FnMut() -> io::Result<T>) -> io::Result<T> {
        let mut start = None;
        loop {
            let result = attempt();
            if !would_block(&result) {
                return result;
            }
            let (left, pause) =
                (time_left(self.write_timeout()?, &mut start)?, self.sender()?.pause());
            pause.map_or_else(thread::yield_now, |pause| thread::sleep(pause.min(left)));
        }
    }

    /// Binds to the first of `addresses` that works, with the default settings; see
    /// [`UdpBuilder::bind`](crate::net::UdpBuilder::bind).
    pub fn bind(interface: &str, addresses: impl ToSocketAddrs) -> io::Result<Self> {
        Self::builder(interface).bind_first(addresses.to_socket_addrs()?)
    }

    /// Makes the first of `addresses` that works the socket's peer. [`send`](Self::send) goes to it,
    /// and from now on only its datagrams come in. Those that wait already stay.
    ///
    /// The first call takes some milliseconds.
    pub fn connect(&self, addresses: impl ToSocketAddrs) -> io::Result<()> {
        self.connect_to(&addresses.to_socket_addrs()?.collect::<Vec<_>>())
    }

    /// How long a receive waits. The default, `None`, is for ever.
    pub fn read_timeout(&self) -> io::Result<Option<Duration>> {
        Ok(self.driver.read_timeout.load())
    }

    /// Sets the [`read_timeout`](Self::read_timeout), which cannot be zero.
    pub fn set_read_timeout(&self, timeout: Option<Duration>) -> io::Result<()> {
        check_timeout(timeout).map(|timeout| self.driver.read_timeout.store(timeout))
    }

    /// How long a send waits. The default, `None`, is for ever.
    pub fn write_timeout(&self) -> io::Result<Option<Duration>> {
        Ok(self.driver.write_timeout.load())
    }

    /// Sets the [`write_timeout`](Self::write_timeout), which cannot be zero.
    pub fn set_write_timeout(&self, timeout: Option<Duration>) -> io::Result<()> {
        check_timeout(timeout).map(|timeout| self.driver.write_timeout.store(timeout))
    }

    /// Waits for a datagram, copies as much of it as fits, and says how much and how it came.
    pub fn recv_with(&self, buffer: &mut [u8]) -> io::Result<(usize, Arrival)> {
        self.wait_for(|receiver| receiver.copy(buffer, true))
    }

    /// Waits for a datagram, copies as much of it as fits, and says how much and who sent it.
    pub fn recv_from(&self, buffer: &mut [u8]) -> io::Result<(usize, SocketAddr)> {
        self.recv_with(buffer).map(with_source)
    }

    /// Waits for a datagram, copies as much of it as fits, and says how much.
    pub fn recv(&self, buffer: &mut [u8]) -> io::Result<usize> {
        self.recv_with(buffer).map(|(len, _)| len)
    }

    /// Like [`recv_from`](Self::recv_from), but the datagram stays for the next call.
    pub fn peek_from(&self, buffer: &mut [u8]) -> io::Result<(usize, SocketAddr)> {
        self.wait_for(|receiver| receiver.copy(buffer, false)).map(with_source)
    }

    /// Like [`recv`](Self::recv), but the datagram stays for the next call.
    pub fn peek(&self, buffer: &mut [u8]) -> io::Result<usize> {
        self.peek_from(buffer).map(|(len, _)| len)
    }

    /// Discards what `batch` held, waits for at least one datagram, and says how many it now has. It
    /// refuses a batch with replies that were not sent.
    pub fn recv_batch(&self, batch: &mut Datagrams) -> io::Result<usize> {
        self.wait_for(|receiver| receiver.recv_batch(batch))
    }

    /// Sends `payload` as one datagram, and gives its length.
    pub fn send_with(&self, payload: &[u8], departure: Departure) -> io::Result<usize> {
        self.insist(|| self.try_send_with(payload, departure))
    }

    /// Sends `payload` as one datagram to the first of `addresses`, and gives its length.
    pub fn send_to(&self, payload: &[u8], addresses: impl ToSocketAddrs) -> io::Result<usize> {
        let target = addresses.to_socket_addrs()?.next().ok_or_else(no_address)?;
        self.send_with(payload, Departure::to(target))
    }

    /// Sends `payload` as one datagram to the [connected](Self::connect) peer, and gives its length.
    pub fn send(&self, payload: &[u8]) -> io::Result<usize> {
        self.send_with(payload, self.to_peer()?)
    }

    /// Copies and sends datagrams from the front of `datagrams`, and says how many: usually all, and
    /// at least one unless there are none.
    pub fn send_many(&self, datagrams: &[(&[u8], Departure)]) -> io::Result<usize> {
        self.insist(|| self.try_send_many(datagrams))
    }

    /// Sends the datagrams that were [marked](crate::net::Datagram::reply), and discards the others.
    /// One that cannot be sent is only [counted](crate::net::UdpStatistics::send_failed). After a
    /// timeout, the rest stay in `batch` for the next call.
    pub fn send_batch(&self, batch: &mut Datagrams) -> io::Result<()> {
        self.insist(|| self.try_send_batch(batch))
    }
}
