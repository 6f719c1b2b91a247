//! The socket itself, and what can be asked of it.

use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::Arc;

use crate::diagnostics::counters::{Counters, Counts};
use crate::ipc::channel::Server;
use crate::lock::{Guard, Lock};
use crate::net::udp::addressing::Departure;
use crate::net::udp::counters::{EndpointCounts, LaneCounts};
use crate::net::udp::datagrams::Datagrams;
use crate::net::udp::endpoint::LocalEndpoint;
use crate::net::udp::interface::MAX_BATCH;
use crate::net::udp::lane::Lane;
use crate::net::udp::receiver::Receiver;
use crate::net::udp::sender::Sender;
use crate::net::udp::take_over;
use crate::net::udp::watcher::Watcher;
use crate::port::Mode;
use crate::wait::Budget;
use crate::want::Fallback;

/// Calls that may complete in a row before an executor's other tasks get a turn.
const CALLS_PER_TURN: u32 = 128;

/// A UDP socket whose datagrams bypass the kernel's network stack on the interfaces that you name.
///
/// Name it by how it waits: `UdpSocket` on tokio, with the `net` feature;
/// [`BlockingUdpSocket`](crate::net::BlockingUdpSocket) on plain threads; or
/// [`LocalUdpSocket`](crate::net::LocalUdpSocket) on the executor.
///
/// An ordinary socket behind it reserves the port, and carries whatever the fast path does not. It
/// carries everything while [the host's firewall, NAT, IPsec or traffic control](crate::manual::how_to::firewall)
/// may touch the socket's datagrams.
///
/// Share it between tasks or threads with an `Arc`; they take a short lock for each call. It receives
/// on every queue of the NIC. It sends replies in place on the queue that they came on, and the rest
/// on queue 0. To use several cores, see [`bind_each_queue`](crate::net::UdpBuilder::bind_each_queue).
///
/// Dropping the socket blocks: for up to 100 ms while datagrams are still leaving, for some
/// milliseconds for each queue, and for longer if it is the last on its interface, which then closes.
#[derive(Debug)]
pub struct Udp<W> {
    pub(super) receiving: Lock<W>,
    pub(super) sending: Lock<W>,
    pub(super) budget: Budget,
    /// These two come before `endpoint`, so that their threads have ended when that closes.
    _take_over_server: Option<Arc<Server>>,
    _watcher: Arc<Watcher>,
    pub(super) endpoint: Arc<LocalEndpoint>,
    /// An index into the endpoint's lanes.
    lane: usize,
}

pub(in crate::net::udp) fn no_address() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, "the name has no address")
}

impl<W> Udp<W> {
    /// One for each lane of `endpoint`.
    pub(in crate::net::udp) fn all_of(endpoint: LocalEndpoint) -> io::Result<Vec<Self>>
    where
        W: Default,
    {
        let endpoint = Arc::new(endpoint);
        let watcher = Arc::new(Watcher::start(&endpoint)?);
        let mut take_over_server = None;
        if endpoint.config.is_replaceable {
            take_over_server = Some(Arc::new(take_over::offer(&endpoint)?));
        }
        let socket = |lane| Self {
            _take_over_server: take_over_server.clone(),
            receiving: Lock::default(),
            sending: Lock::default(),
            budget: Budget::new(CALLS_PER_TURN),
            _watcher: watcher.clone(),
            endpoint: endpoint.clone(),
            lane,
        };
        Ok((0..endpoint.lanes.len()).map(socket).collect())
    }

    #[inline]
    pub(super) fn lane(&self) -> &Lane {
        &self.endpoint.lanes[self.lane]
    }

    #[inline]
    pub(super) fn receiver(&self) -> io::Result<Guard<'_, Receiver>> {
        self.endpoint.catch_up()?;
        Ok(self.lane().receiver())
    }

    #[inline]
    pub(in crate::net) fn sender(&self) -> io::Result<Guard<'_, Sender>> {
        self.endpoint.catch_up()?;
        Ok(self.lane().sender())
    }

    pub(super) fn connect_to(&self, addresses: &[SocketAddr]) -> io::Result<()> {
        self.endpoint.change(|socket, settings| {
            let mut last_error = no_address();
            for &address in addresses {
                match socket.connect(address) {
                    Ok(()) => {
                        settings.listener.peer = Some(address);
                        return Ok(());
                    }
                    Err(error) => last_error = error,
                }
            }
            Err(last_error)
        })
    }

    #[inline]
    pub(super) fn to_peer(&self) -> io::Result<Departure> {
        let peer = self.sender()?.settings.listener.peer.ok_or(io::ErrorKind::NotConnected)?;
        let mut departure = Departure::to(peer);
        departure.is_to_peer = true;
        Ok(departure)
    }

    /// The address and port that it is bound to. Of a range of ports, it has the first.
    ///
    /// # Errors
    ///
    /// None. It returns a `Result` because other sockets do.
    pub fn local_addr(&self) -> io::Result<SocketAddr> {
        self.endpoint.kernel.first().local_addr()
    }

    /// The peer that it is connected to.
    ///
    /// # Errors
    ///
    /// `NotConnected` if there is none.
    pub fn peer_addr(&self) -> io::Result<SocketAddr> {
        self.endpoint.kernel.first().peer_addr()
    }

    /// The slowest mode among the interfaces on which it has a fast path now, or [`Mode::Kernel`] if
    /// there is none or the host's policy rules it out.
    pub fn mode(&self) -> Mode {
        self.endpoint.mode()
    }

    /// The preferred features that it does without now, and why.
    pub fn fallbacks(&self) -> Vec<Fallback> {
        self.endpoint.fallbacks()
    }

    /// Reads the counters, with a system call for each queue and each port. Each socket of
    /// [`bind_each_queue`](crate::net::UdpBuilder::bind_each_queue) has its own, and the first of them
    /// also counts what their kernel socket drops.
    ///
    /// # Errors
    ///
    /// If the kernel refuses the call.
    ///
    /// # Examples
    ///
    /// ```no_run
    /// # fn example(socket: xskit::net::UdpSocket) -> Result<(), Box<dyn std::error::Error>> {
    /// for (cause, count) in socket.statistics()?.drops.by_cause() {
    ///     eprintln!("{count} datagrams dropped: {cause}");
    /// }
    /// # Ok(()) }
    /// ```
    pub fn statistics(&self) -> io::Result<Counts> {
        let mut all = self.lane().counters.statistics(self.endpoint.is_inherited());
        if self.lane == 0 {
            all.drops.kernel_socket += self.endpoint.kernel.drops()?;
        }
        Ok(all)
    }

    /// A handle on its counters, for any thread. They run from the bind. Collect those of
    /// [`bind_each_queue`](crate::net::UdpBuilder::bind_each_queue) to add them up.
    pub fn counters(&self) -> Counters {
        let own = Counters::of(Arc::<LaneCounts>::clone(&self.lane().counters));
        let of_endpoint = Counters::of(Arc::<EndpointCounts>::clone(&self.endpoint.counts));
        Counters::from_iter([own, of_endpoint])
    }

    /// Ends receiving without losing what has come, as for SIGTERM. This socket, and the others of its
    /// [`bind_each_queue`](crate::net::UdpBuilder::bind_each_queue), give the datagrams that they hold, and
    /// then fail with `ConnectionAborted`. They can still send, through the kernel.
    ///
    /// It blocks for some tens of milliseconds for each queue. Other threads can receive meanwhile.
    ///
    /// # Examples
    ///
    /// ```no_run
    /// # fn example(socket: xskit::net::BlockingUdpSocket) -> std::io::Result<()> {
    /// socket.drain();
    /// let mut buffer = [0; 1500];
    /// while let Ok((len, peer)) = socket.recv_from(&mut buffer) {
    ///     socket.send_to(&buffer[..len], peer)?;
    /// }
    /// # Ok(()) }
    /// ```
    pub fn drain(&self) {
        self.endpoint.drain();
    }

    /// Room for `capacity` datagrams, from 1 to 256, for any socket. This allocates.
    ///
    /// # Examples
    ///
    /// Many datagrams at a time cost less for each.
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
    pub fn batch(&self, capacity: usize) -> Datagrams {
        Datagrams::new(self.endpoint.home.batch(capacity.min(MAX_BATCH as usize)))
    }
}

impl<W> Drop for Udp<W> {
    fn drop(&mut self) {
        self.endpoint.close(self.lane);
    }
}

/// The ordinary socket behind this one, for setting options. They hold on the fast path from the next
/// call on, or within a second if you keep the descriptor and set them later. That next call costs
/// some 30 system calls.
///
/// Do not read from it or wait on it: it gets few of the datagrams. Of a range of ports it is the first
/// one's, and the others' kernel sockets keep their options.
impl<W> AsFd for Udp<W> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.endpoint.lend().as_fd()
    }
}

/// The descriptor that [`AsFd`] gives.
impl<W> AsRawFd for Udp<W> {
    fn as_raw_fd(&self) -> RawFd {
        self.as_fd().as_raw_fd()
    }
}
