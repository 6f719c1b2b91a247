//! The socket itself, and what can be asked of it.

use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::Arc;

use crate::diagnostics::counters::{CounterSource, Counters, Counts};
use crate::lock::Lock;
use crate::net::udp::counters::{EndpointCounts, SocketCounts};
use crate::net::udp::datagrams::{Datagrams, MAX_BATCH};
use crate::net::udp::demux::{CONNECTION_ID_LEN, DrainingProcess};
use crate::net::udp::endpoint::Handle;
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
/// Share it between tasks or threads with an `Arc`; they take a short lock for each call, and never hold it for a
/// system call that sends. It receives on every queue of the NIC. It sends replies in place on the queue that they
/// came on, and the rest on a queue that depends on the calling thread. To receive on several cores, see
/// [`bind_each_queue`](crate::net::UdpBuilder::bind_each_queue).
///
/// A socket takes one descriptor, and a process can have [many thousands](crate::manual::how_to::udp#many-sockets).
/// Dropping one never blocks. An interface closes in the background, a quarter of a second after its last socket.
#[derive(Debug)]
pub struct Udp<W> {
    /// How it waits for its kernel socket. It comes first, so that it has let go of that when the handle closes.
    pub(super) waiting: Lock<W>,
    pub(super) budget: Budget,
    pub(in crate::net) handle: Handle,
}

pub(in crate::net::udp) fn no_address() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, "the name has no address")
}

impl<W> Udp<W> {
    pub(in crate::net::udp) fn new(handle: Handle) -> Self
    where
        W: Default,
    {
        Self { waiting: Lock::default(), budget: Budget::new(CALLS_PER_TURN), handle }
    }

    pub(super) fn connect_to(&self, addresses: &[SocketAddr]) -> io::Result<()> {
        self.handle.endpoint.change(|socket, settings| {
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

    /// The address and port that it is bound to. Of a range of ports, it has the first.
    ///
    /// # Errors
    ///
    /// None. It returns a `Result` because other sockets do.
    pub fn local_addr(&self) -> io::Result<SocketAddr> {
        self.handle.kernel.first().local_addr()
    }

    /// The peer that it is connected to.
    ///
    /// # Errors
    ///
    /// `NotConnected` if there is none.
    pub fn peer_addr(&self) -> io::Result<SocketAddr> {
        self.handle.kernel.first().peer_addr()
    }

    /// The slowest mode among the interfaces on which it has a fast path now, or [`Mode::Kernel`] if
    /// there is none or the host's policy rules it out.
    pub fn mode(&self) -> Mode {
        self.handle.endpoint.mode()
    }

    /// The preferred features that it does without now, and why.
    pub fn fallbacks(&self) -> Vec<Fallback> {
        self.handle.endpoint.fallbacks().unwrap_or_default()
    }

    /// Reads the counters, with a system call for each queue and each port. Each socket of
    /// [`bind_each_queue`](crate::net::UdpBuilder::bind_each_queue) has its own, and the first of them
    /// also counts what their kernel socket drops, and what is forwarded to older processes.
    ///
    /// The sockets of an interface share its rings, and each repeats what the kernel counts for those: the kicks,
    /// and the drops of a ring that is full or lacks frames. [`counters`](Self::counters) that are added up count
    /// them once.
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
        let Handle { socket, endpoint, index, .. } = &self.handle;
        let mut all = Counts::default();
        // A forked child cannot take a lock, and so leaves the rings out.
        if endpoint.is_inherited() {
            socket.counts.add_to(&mut all);
        } else {
            all = Counters::of(Arc::<SocketCounts>::clone(&socket.counts)).read();
        }
        if *index == 0 {
            all.drops.kernel_socket += self.handle.kernel.drops()?;
        }
        Ok(all)
    }

    /// A handle on its counters, for any thread. They run from the bind. Collect those of
    /// [`bind_each_queue`](crate::net::UdpBuilder::bind_each_queue) to add them up.
    pub fn counters(&self) -> Counters {
        let own = Counters::of(Arc::<SocketCounts>::clone(&self.handle.socket.counts));
        let of_endpoint = Counters::of(Arc::<EndpointCounts>::clone(&self.handle.endpoint.counts));
        Counters::from_iter([own, of_endpoint])
    }

    /// Ends receiving without losing what has come, as for SIGTERM. This socket, and the others of its
    /// [`bind_each_queue`](crate::net::UdpBuilder::bind_each_queue), give the datagrams that they hold, and
    /// then fail with `ConnectionAborted`. They can still send, through the kernel.
    ///
    /// It blocks for some tens of milliseconds. Other threads can receive meanwhile.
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
        self.handle.endpoint.drain();
    }

    /// Completes once another process has [taken over](crate::manual::how_to::restarts), and at once from then on.
    /// It works on any runtime.
    ///
    /// # Examples
    ///
    /// ```no_run
    /// # async fn example(socket: xskit::net::UdpSocket) {
    /// socket.replaced().await;
    /// println!("new peers go to the new process now");
    /// # }
    /// ```
    pub async fn replaced(&self) {
        self.handle.endpoint.replaced.wait().await;
    }

    /// Whether [`replaced`](Self::replaced) would complete now.
    pub fn is_replaced(&self) -> bool {
        let endpoint = &self.handle.endpoint;
        !endpoint.is_inherited() && endpoint.replaced.is_set()
    }

    /// The older processes that still [serve their own peers](crate::manual::how_to::restarts#keeping-state) at this
    /// address, oldest first.
    pub fn draining_processes(&self) -> Vec<DrainingProcess> {
        let endpoint = &self.handle.endpoint;
        match &endpoint.demux {
            Some(demux) if !endpoint.is_inherited() => demux.draining_processes(),
            _ => Vec::new(),
        }
    }

    /// A QUIC connection id that leads to this socket of this process, for a QUIC library to issue. To anyone but
    /// the processes of this address it is random bytes. `None` unless the socket
    /// [steers by such ids](crate::net::SteerBy::QuicConnectionId).
    pub fn new_connection_id(&self) -> Option<[u8; CONNECTION_ID_LEN]> {
        self.handle.endpoint.demux.as_ref()?.new_connection_id(self.handle.index)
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
        Datagrams::new(self.handle.endpoint.namespace.placeholder.batch(capacity.min(MAX_BATCH)))
    }
}

/// The ordinary socket behind this one, for setting options. They hold on the fast path from the next
/// send or receive on, which costs some 30 system calls. An option that is set only after that call,
/// as when you keep the descriptor or another thread uses the socket, holds within a second.
///
/// Do not read from it or wait on it: it gets few of the datagrams. Of a range of ports it is the first
/// one's, and the others' kernel sockets keep their options.
impl<W> AsFd for Udp<W> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.handle.endpoint.lend();
        self.handle.kernel.first().as_fd()
    }
}

/// The descriptor that [`AsFd`] gives.
impl<W> AsRawFd for Udp<W> {
    fn as_raw_fd(&self) -> RawFd {
        self.as_fd().as_raw_fd()
    }
}
