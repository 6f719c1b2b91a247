//! Receiving from a socket's queues and from its kernel socket, in turns.

use std::future::poll_fn;
use std::io;
use std::net::{IpAddr, SocketAddr, SocketAddrV6};
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};

use ::tokio::io::Interest;
use ::tokio::task::coop;

use super::datagrams::{Datagrams, Note};
use super::endpoint::Endpoint;
use super::envelope::Arrival;
use super::kernel;
use super::statistics::{Counters, count};
use super::waiters::Waiters;
use super::wire::{self, Fault};
use crate::error::{ErrorKind, Fixed};
use crate::socket::{RecvOnly, Socket};
use crate::tokio::AsyncSocket;
use crate::umem::Packet;

const INBOX: usize = 64;

const UNSENT: Fixed = Fixed {
    kind: ErrorKind::BatchNotEmpty,
    operation: "receive",
    reason: "the batch has replies that were not sent",
    remedy: "call `send_batch` or `clear` first",
};

#[derive(Debug)]
pub(in crate::net) struct Receiver {
    sources: Sources,
    /// A received batch, for the calls that take one datagram at a time.
    inbox: Datagrams,
    /// How many datagrams at the front of the inbox were given out.
    read: usize,
}

/// Where datagrams come from: an AF_XDP socket on each queue, and the kernel socket.
#[derive(Debug)]
struct Sources {
    /// Binding needs no runtime, so the sockets wait here. The first receive moves them to `queues`.
    unregistered: Vec<Socket<RecvOnly>>,
    queues: Vec<AsyncSocket<RecvOnly>>,
    /// `None` until every socket is registered with the runtime.
    kernel: Option<::tokio::net::UdpSocket>,
    /// The source to ask first: an index into `queues`, or their number for the kernel socket. Beyond
    /// that it means 0.
    next_source: usize,
    waiters: Arc<Waiters>,
    /// `waiters` as a waker.
    wake_all: Waker,
    endpoint: Arc<Endpoint>,
    counters: Arc<Counters>,
}

impl Receiver {
    pub(super) fn new(
        queues: Vec<Socket<RecvOnly>>,
        endpoint: Arc<Endpoint>,
        counters: Arc<Counters>,
    ) -> Self {
        let inbox = Datagrams::new(endpoint.interface().umem.batch(INBOX));
        let waiters = Arc::<Waiters>::default();
        let sources = Sources {
            unregistered: queues,
            queues: Vec::new(),
            kernel: None,
            next_source: 0,
            wake_all: Arc::clone(&waiters).into(),
            waiters,
            endpoint,
            counters,
        };
        Self { sources, inbox, read: 0 }
    }

    /// Shows the next datagram to `take`.
    #[inline]
    pub(in crate::net) fn poll_one<T>(
        &mut self,
        cx: &mut Context<'_>,
        take: impl FnOnce(&[u8], &Arrival) -> T,
    ) -> Poll<io::Result<T>> {
        self.inbox.frames.region().check_process()?;
        let budget = ready!(coop::poll_proceed(cx));
        loop {
            if let Some((payload, arrival)) = self.inbox.get(self.read) {
                self.read += 1;
                budget.made_progress();
                return Poll::Ready(Ok(take(payload, arrival)));
            }
            self.sources.recycle(&mut self.inbox)?;
            self.read = 0;
            ready!(self.sources.poll_next_batch(cx, &mut self.inbox))?;
            // The rest of the batch has left the ring, so no event will tell other waiting tasks of
            // it.
            if self.inbox.len() > 1 {
                self.sources.wake_all.wake_by_ref();
            }
        }
    }

    /// Whether [`poll_one`](Self::poll_one) has a datagram at hand.
    #[cfg(feature = "quinn-0_11")]
    pub(in crate::net) fn has_more(&self) -> bool {
        self.read < self.inbox.len()
    }

    pub(super) fn poll_batch(
        &mut self,
        cx: &mut Context<'_>,
        batch: &mut Datagrams,
    ) -> Poll<io::Result<usize>> {
        self.inbox.frames.region().check_same(batch.frames.region())?;
        if batch.has_unsent() {
            return Poll::Ready(Err(UNSENT.error().into()));
        }
        let budget = ready!(coop::poll_proceed(cx));
        self.sources.recycle(batch)?;
        if self.read < self.inbox.len() {
            let mut places = 0..;
            let is_unread = |_: &mut Packet<'_>| places.next() >= Some(self.read);
            let moved = self.inbox.frames.move_if(&mut batch.frames, is_unread)?;
            batch.notes.extend(self.inbox.notes.drain(self.read..self.read + moved));
        } else {
            ready!(self.sources.poll_next_batch(cx, batch))?;
        }
        budget.made_progress();
        Poll::Ready(Ok(batch.len()))
    }
}

impl Sources {
    fn recycle(&mut self, batch: &mut Datagrams) -> io::Result<()> {
        batch.notes.clear();
        // The source before `next_source` gave the last packets, so its fill ring is short of frames.
        match self.queues.get_mut(self.next_source.wrapping_sub(1)) {
            Some(queue) if !batch.frames.is_empty() => queue.recycle(&mut batch.frames)?,
            _ => batch.frames.clear(),
        }
        Ok(())
    }

    #[cold]
    fn register(&mut self) -> io::Result<()> {
        // The kernel socket's registration would panic without one.
        crate::tokio::current_runtime()?;
        while let Some(socket) = self.unregistered.last() {
            let driver = AsyncSocket::register(socket)?;
            self.queues
                .extend(self.unregistered.pop().map(|it| AsyncSocket::with_driver(it, driver)));
        }
        self.kernel = Some(::tokio::net::UdpSocket::from_std(self.endpoint.kernel.try_clone()?)?);
        Ok(())
    }

    /// Ready once the empty `batch` has a datagram.
    fn poll_next_batch(
        &mut self,
        cx: &mut Context<'_>,
        batch: &mut Datagrams,
    ) -> Poll<io::Result<()>> {
        if self.kernel.is_none() {
            self.register()?;
        }
        loop {
            ready!(self.take_waiting(cx, batch))?;
            if !batch.is_empty() {
                return Poll::Ready(Ok(()));
            }
            ready!(self.poll_all_sources(cx, batch))?;
            if !batch.is_empty() {
                return Poll::Ready(Ok(()));
            }
        }
    }

    /// Takes from the first source, in turn, that has something. It skips empty RX rings, since
    /// polling one would set its timer.
    fn take_waiting(
        &mut self,
        cx: &mut Context<'_>,
        batch: &mut Datagrams,
    ) -> Poll<io::Result<()>> {
        for _ in 0..=self.queues.len() {
            let source = if self.next_source > self.queues.len() { 0 } else { self.next_source };
            self.next_source = source + 1;
            match self.queues.get_mut(source) {
                None => self.take_from_kernel(batch)?,
                Some(queue) if queue.info().is_readable() => {
                    ready!(queue.poll_recv(cx, &mut batch.frames))?;
                    self.parse(batch);
                }
                Some(_) => {}
            }
            if !batch.is_empty() {
                break;
            }
        }
        Poll::Ready(Ok(()))
    }

    /// Has the task woken by any source. It is ready if one has packets already, and `batch` may then
    /// still be empty: they were all bad, or are in the kernel socket.
    fn poll_all_sources(
        &mut self,
        cx: &mut Context<'_>,
        batch: &mut Datagrams,
    ) -> Poll<io::Result<()>> {
        self.waiters.add(cx.waker());
        let mut for_all = Context::from_waker(&self.wake_all);
        for (index, queue) in self.queues.iter_mut().enumerate() {
            // Polling an empty queue must not use up tokio's budget. With more queues than budget,
            // the task would be made to yield every time, and never sleep.
            let receiving =
                coop::unconstrained(poll_fn(|cx| queue.poll_recv(cx, &mut batch.frames)));
            if pin!(receiving).poll(&mut for_all)?.is_ready() {
                self.next_source = index + 1;
                self.parse(batch);
                return Poll::Ready(Ok(()));
            }
        }
        self.kernel.as_ref().map_or(Poll::Pending, |kernel| kernel.poll_recv_ready(&mut for_all))
    }

    fn take_from_kernel(&self, batch: &mut Datagrams) -> io::Result<()> {
        let Some(socket) = &self.kernel else { return Ok(()) };
        // An ICMP error does not make the socket readable, so it wakes no task. The queues' timers do
        // within 250 ms, and the second read then finds it.
        let mut read =
            |interest| socket.try_io(interest, || kernel::recv(socket, &mut batch.spill.buffer));
        match read(Interest::READABLE).or_else(|error| match error.kind() {
            io::ErrorKind::WouldBlock => read(Interest::ERROR),
            _ => Err(error),
        }) {
            Ok((len, arrival)) => {
                count(&self.counters.received_via_kernel);
                batch.spill.len = len;
                batch.notes.push(Note { arrival, departure: None });
                Ok(())
            }
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(()),
            Err(error) => Err(error),
        }
    }

    /// Turns the packets of `batch` into datagrams, and drops those that the kernel would.
    #[inline]
    fn parse(&self, batch: &mut Datagrams) {
        let (settings, ifindex) = (self.endpoint.settings.load(), self.endpoint.link().ifindex);
        let as_ipv6 = |address| match address {
            IpAddr::V4(v4) => v4.to_ipv6_mapped(),
            IpAddr::V6(v6) => v6,
        };
        let name = |address: SocketAddr| (address.ip().to_canonical(), address.port());
        batch.frames.retain_mut(|packet| {
            let (mut arrival, udp) = match wire::read(packet, self.endpoint.unfinished_checksums) {
                Ok(found) => found,
                Err(fault) => {
                    count(match fault {
                        Fault::Malformed => &self.counters.malformed,
                        Fault::BadChecksum => &self.counters.bad_checksum,
                    });
                    return false;
                }
            };
            if settings.local.is_ipv6() {
                let from = as_ipv6(arrival.source.ip());
                let scope = if from.is_unicast_link_local() { ifindex } else { 0 };
                arrival.source = SocketAddrV6::new(from, arrival.source.port(), 0, scope).into();
                arrival.destination = as_ipv6(arrival.destination).into();
            }
            // The filter takes a moment to follow a `connect`, so other peers' packets can still
            // come.
            let is_kept =
                settings.peer.is_none_or(|peer| {
                    name(peer) == name(arrival.source)
                        && settings.listens_on(arrival.destination.to_canonical())
                }) && packet.resize_unzeroed(udp.end).and(packet.shrink_front(udp.start)).is_ok();
            if is_kept {
                batch.notes.push(Note { arrival, departure: None });
            }
            is_kept
        });
    }
}
