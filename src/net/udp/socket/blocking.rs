//! The socket on plain threads.

use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use super::base::{Udp, no_address};
use super::nonblocking::with_source;
use crate::net::udp::addressing::{Arrival, Departure};
use crate::net::udp::datagrams::Datagrams;
use crate::net::udp::receiver::Receiver;
use crate::net::udp::sender::would_block;
use crate::wait::{Sleeper, Thread, ThreadWaker, Until};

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

/// How a [`BlockingUdpSocket`] waits, in one direction.
#[derive(Debug, Default)]
pub struct OnThreads {
    timeout: Option<Duration>,
    /// As many as threads have ever waited at once, less those that do now.
    sleepers: Vec<Sleeper>,
}

impl OnThreads {
    fn start_call(&self) -> Thread {
        Thread::new(self.timeout.unwrap_or(Duration::MAX))
    }

    fn take_sleeper(&mut self) -> io::Result<Sleeper> {
        match self.sleepers.pop() {
            Some(sleeper) => Ok(sleeper),
            None => Ok(Sleeper::new(ThreadWaker::new()?)),
        }
    }

    fn set_timeout(&mut self, timeout: Option<Duration>) -> io::Result<()> {
        if timeout == Some(Duration::ZERO) {
            let reason = "a timeout of zero; use a `try_` call";
            return Err(io::Error::new(io::ErrorKind::InvalidInput, reason));
        }
        self.timeout = timeout;
        Ok(())
    }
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
        let mut thread = None;
        loop {
            let mut receiver = self.receiver()?;
            if let Some(taken) = take(&mut receiver)? {
                return Ok(taken);
            }
            let thread = thread.get_or_insert_with(|| self.receiving.lock().start_call());
            let until = receiver.sources.until();
            let set = Arc::clone(&receiver.sources.wait_set);
            let sleeper = self.receiving.lock().take_sleeper()?;
            // Another thread that takes packets, or changes the set, ends the sleep through this ticket.
            let mut ticket = self.lane().readers.ticket();
            ticket.enter(&Waker::from(Arc::clone(&sleeper.waker)));
            drop(receiver);

            thread.sleeper = Some(sleeper);
            let has_slept = thread.sleep(&set, until);
            drop(ticket);
            self.receiving.lock().sleepers.extend(thread.sleeper.take());
            if !has_slept? {
                return Err(io::ErrorKind::WouldBlock.into());
            }
        }
    }

    /// Repeats `attempt` while it would block.
    #[inline]
    fn insist<T>(&self, mut attempt: impl FnMut() -> io::Result<T>) -> io::Result<T> {
        let mut thread = None;
        loop {
            let result = attempt();
            if !would_block(&result) {
                return result;
            }
            let thread = thread.get_or_insert_with(|| self.sending.lock().start_call());
            let mut sender = self.sender()?;
            let pause = sender.pause().unwrap_or(Duration::ZERO);
            let set = Arc::clone(&sender.wait_set);
            drop(sender);
            if !thread.sleep(&set, Until::Retry(pause))? {
                return result;
            }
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
        Ok(self.receiving.lock().timeout)
    }

    /// Sets the [`read_timeout`](Self::read_timeout), which cannot be zero.
    pub fn set_read_timeout(&self, timeout: Option<Duration>) -> io::Result<()> {
        self.receiving.lock().set_timeout(timeout)
    }

    /// How long a send waits. The default, `None`, is for ever.
    pub fn write_timeout(&self) -> io::Result<Option<Duration>> {
        Ok(self.sending.lock().timeout)
    }

    /// Sets the [`write_timeout`](Self::write_timeout), which cannot be zero.
    pub fn set_write_timeout(&self, timeout: Option<Duration>) -> io::Result<()> {
        self.sending.lock().set_timeout(timeout)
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
    /// One that cannot be sent is only [counted](crate::diagnostics::Drops::tx_dropped). After a
    /// timeout, the rest stay in `batch` for the next call.
    pub fn send_batch(&self, batch: &mut Datagrams) -> io::Result<()> {
        self.insist(|| self.try_send_batch(batch))
    }
}
