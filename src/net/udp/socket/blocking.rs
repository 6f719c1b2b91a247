//! The socket on plain threads.

use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::Arc;
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};
use std::{io, mem};

use nix::poll::PollFlags;

use super::base::{Udp, no_address};
use super::nonblocking::source_of;
use crate::error::Result;
use crate::net::udp::addressing::{Arrival, Departure};
use crate::net::udp::datagrams::Datagrams;
use crate::net::udp::inbox::Inbox;
use crate::net::udp::receiver::{IntoBatch, Taker, Watcher};
use crate::net::udp::sender::would_block;
use crate::net::udp::stack::{Backends, QueueGroup};
use crate::wait::{Sleeper, Thread, ThreadWaker, Until, WaitSet};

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
/// Of the threads that wait on one socket, one is woken at a time. A signal does not end a wait.
pub type BlockingUdpSocket = Udp<OnThreads>;

/// How a [`BlockingUdpSocket`] waits.
#[derive(Debug, Default)]
pub struct OnThreads {
    read_timeout: Option<Duration>,
    write_timeout: Option<Duration>,
}

/// Gathers the waits of a blocking call, and then sleeps.
#[derive(Debug)]
pub(crate) struct ThreadWatcher {
    sleeper: Sleeper,
    waker: Waker,
    /// Those of the next sleep, so that their descriptors stay open.
    rings: Vec<Arc<WaitSet>>,
    kernel: Option<Arc<WaitSet>>,
    limit: Duration,
}

impl ThreadWatcher {
    pub(crate) fn new() -> io::Result<Self> {
        Ok(Self::woken_by(ThreadWaker::new()?))
    }

    fn woken_by(waker: Arc<ThreadWaker>) -> Self {
        let sleeper = Sleeper::new(Arc::clone(&waker));
        Self {
            sleeper,
            waker: waker.into(),
            rings: Vec::with_capacity(4),
            kernel: None,
            limit: Duration::MAX,
        }
    }

    /// Sleeps for up to `time`, and says whether the kernel socket has an error.
    fn sleep(&mut self, time: Duration) -> Result<bool> {
        let events = self.sleeper.sleep(mem::replace(&mut self.limit, Duration::MAX).min(time));
        self.sleeper.waker.take_notification();
        self.rings.clear();
        let kernel = self.kernel.take();
        let events = events?;
        if let Some(kernel) = kernel.filter(|_| !events.is_empty()) {
            kernel.note_event();
        }
        Ok(events.contains(PollFlags::POLLERR))
    }
}

impl Watcher for ThreadWatcher {
    fn waker(&self) -> &Waker {
        &self.waker
    }

    fn watch_rings(
        &mut self,
        group: &QueueGroup,
        _: &mut Backends,
        until: Until,
    ) -> Poll<Result<()>> {
        self.limit = self.limit.min(until.limit().unwrap_or(Duration::MAX));
        if until.wants_packets() {
            self.sleeper.watch_sockets(&group.set);
            self.rings.push(Arc::clone(&group.set));
        }
        Poll::Pending
    }

    fn watch_kernel(&mut self, set: &Arc<WaitSet>, until: Until) -> Poll<Result<()>> {
        self.limit = self.limit.min(until.limit().unwrap_or(Duration::MAX));
        if let Some(descriptor) = set.other.as_ref().filter(|_| until.wants_packets()) {
            self.sleeper.watch_other(descriptor.as_fd());
            self.kernel = Some(Arc::clone(set));
        }
        Poll::Pending
    }
}

fn check_timeout(timeout: Option<Duration>) -> io::Result<Option<Duration>> {
    if timeout == Some(Duration::ZERO) {
        let reason = "a timeout of zero; use a `try_` call";
        return Err(io::Error::new(io::ErrorKind::InvalidInput, reason));
    }
    Ok(timeout)
}

/// Each fails as on `std::net::UdpSocket`, and so with `WouldBlock` when its timeout is over. If the
/// socket requires its fast path, a receive fails with `NotConnected` once the interface is deleted.
#[allow(clippy::missing_errors_doc, reason = "the block says it for all")]
impl BlockingUdpSocket {
    #[inline]
    fn wait_for<T: Taker>(&self, mut taker: T) -> io::Result<T::Output> {
        if let Some(output) = self.handle.receive_now(&mut taker, true)? {
            return Ok(output);
        }
        let spares = &self.handle.endpoint.namespace.thread_watchers;
        let spare = spares.lock().pop();
        let mut watcher = match spare {
            Some(watcher) => watcher,
            None => ThreadWatcher::new()
                .unwrap_or_else(|_| ThreadWatcher::woken_by(ThreadWaker::without_eventfd())),
        };
        let result = self.sleep_until_taken(&mut watcher, &mut taker);
        if watcher.sleeper.waker.has_eventfd() {
            spares.lock().push(watcher);
        }
        result
    }

    fn sleep_until_taken<T: Taker>(
        &self,
        watcher: &mut ThreadWatcher,
        taker: &mut T,
    ) -> io::Result<T::Output> {
        let mut thread = Thread::new(self.waiting.lock().read_timeout.unwrap_or(Duration::MAX));
        let mut wait = self.handle.wait();
        loop {
            if let Poll::Ready(result) = wait.poll(watcher, taker) {
                return result;
            }
            let left = thread.time_left();
            let has_error = watcher.sleep(left)?;
            if left.is_zero() {
                return Err(io::ErrorKind::WouldBlock.into());
            }
            // Only a user can switch the error queue on, which keeps a socket ready for as long as nobody reads it.
            if has_error && self.handle.endpoint.was_lent() {
                let mut receiver = self.handle.socket.receiver.lock();
                let has_failed =
                    receiver.kernel.as_mut().is_some_and(|kernel| kernel.wait_for_edges().is_err());
                drop(receiver);
                if has_failed {
                    std::thread::sleep(Duration::from_millis(1));
                }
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
            let start = || Thread::new(self.waiting.lock().write_timeout.unwrap_or(Duration::MAX));
            let left = thread.get_or_insert_with(start).time_left();
            if left.is_zero() {
                return result;
            }
            match self.handle.socket.pause.end() {
                Some(end) => {
                    std::thread::sleep(end.saturating_duration_since(Instant::now()).min(left))
                }
                None => std::thread::yield_now(),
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
    pub fn connect(&self, addresses: impl ToSocketAddrs) -> io::Result<()> {
        self.connect_to(&addresses.to_socket_addrs()?.collect::<Vec<_>>())
    }

    /// How long a receive waits. The default, `None`, is for ever.
    pub fn read_timeout(&self) -> io::Result<Option<Duration>> {
        Ok(self.waiting.lock().read_timeout)
    }

    /// Sets the [`read_timeout`](Self::read_timeout), which cannot be zero.
    pub fn set_read_timeout(&self, timeout: Option<Duration>) -> io::Result<()> {
        self.waiting.lock().read_timeout = check_timeout(timeout)?;
        Ok(())
    }

    /// How long a send waits. The default, `None`, is for ever.
    pub fn write_timeout(&self) -> io::Result<Option<Duration>> {
        Ok(self.waiting.lock().write_timeout)
    }

    /// Sets the [`write_timeout`](Self::write_timeout), which cannot be zero.
    pub fn set_write_timeout(&self, timeout: Option<Duration>) -> io::Result<()> {
        self.waiting.lock().write_timeout = check_timeout(timeout)?;
        Ok(())
    }

    /// Waits for a datagram, copies as much of it as fits, and says how much and how it came.
    pub fn recv_with(&self, buffer: &mut [u8]) -> io::Result<(usize, Arrival)> {
        self.wait_for(|inbox: &mut Inbox| inbox.copy(buffer, true, Arrival::clone))
    }

    /// Waits for a datagram, copies as much of it as fits, and says how much and who sent it.
    pub fn recv_from(&self, buffer: &mut [u8]) -> io::Result<(usize, SocketAddr)> {
        self.wait_for(|inbox: &mut Inbox| inbox.copy(buffer, true, source_of))
    }

    /// Waits for a datagram, copies as much of it as fits, and says how much.
    pub fn recv(&self, buffer: &mut [u8]) -> io::Result<usize> {
        self.wait_for(|inbox: &mut Inbox| inbox.copy(buffer, true, |_| ())).map(|(len, ())| len)
    }

    /// Like [`recv_from`](Self::recv_from), but the datagram stays for the next call.
    pub fn peek_from(&self, buffer: &mut [u8]) -> io::Result<(usize, SocketAddr)> {
        self.wait_for(|inbox: &mut Inbox| inbox.copy(buffer, false, source_of))
    }

    /// Like [`recv`](Self::recv), but the datagram stays for the next call.
    pub fn peek(&self, buffer: &mut [u8]) -> io::Result<usize> {
        self.peek_from(buffer).map(|(len, _)| len)
    }

    /// Discards what `batch` held, waits for at least one datagram, and says how many it now has. It
    /// refuses a batch with replies that were not sent.
    pub fn recv_batch(&self, batch: &mut Datagrams) -> io::Result<usize> {
        self.wait_for(IntoBatch(batch))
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
        self.send_with(payload, self.handle.to_peer()?)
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
