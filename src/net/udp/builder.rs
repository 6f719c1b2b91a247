//! Binding a UDP socket.

use std::io;
use std::marker::PhantomData;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use super::OPERATION;
use super::config::{SocketCount, UdpConfig};
use super::demux::SteerBy;
use super::endpoint::{Inheritance, WantedOffer, find_offer, take_or_bind};
use super::kernel::Kernel;
use super::prepared::PreparedBind;
use super::socket::base::{Udp, no_address};
use crate::error::Error;
use crate::filter::AddressSet;
use crate::ipc::generations::MOST_PEERS;
use crate::port::{PortConfig, ProgramSource};
use crate::program::SocketMap;
#[cfg(doc)]
use crate::socket::Socket;
use crate::want::Want;

/// About what a NIC's own interrupt moderation adds.
const DEFAULT_DELAY: Duration = Duration::from_micros(100);
const DEFAULT_MOST_PEERS: usize = 1 << 18;
const DEFAULT_DRAIN_DEADLINE: Duration = Duration::from_secs(3600);
/// The longest time for which a silent peer may be kept.
const LONGEST_IDLE_TIME: Duration = Duration::from_secs(30 * 24 * 3600);
/// The most of one address.
const MOST_SOCKETS: usize = 1024;

impl<W: Default> Udp<W> {
    /// Starts from the default settings, for a socket whose fast path is on `interface`. For a member of
    /// a bond or a bridge it is on that, as a fallback says.
    pub fn builder(interface: &str) -> UdpBuilder<W> {
        let config = UdpConfig {
            interfaces: vec![interface.to_owned()],
            fast_path: None,
            port: PortConfig::new(ProgramSource::Udp),
            frames_per_queue: None,
            queue_depth: None,
            delay: DEFAULT_DELAY,
            unfinished_checksums: None,
            is_replaceable: false,
            is_dumpable: false,
            bypasses_firewall: false,
            bans: None,
            steer_by: SteerBy::default(),
            peer_idle_time: None,
            most_peers: DEFAULT_MOST_PEERS,
            drain_deadline: DEFAULT_DRAIN_DEADLINE,
            secret: None,
        };
        UdpBuilder {
            config,
            only_v6: None,
            last_port: None,
            takes_over: false,
            other_user: None,
            waiting: PhantomData,
        }
    }

    /// Gives an ordinary socket a fast path on `interface`, with the default settings.
    ///
    /// # Errors
    ///
    /// As for [`UdpBuilder::adopt`].
    pub fn from_std(interface: &str, socket: std::net::UdpSocket) -> io::Result<Self> {
        Self::builder(interface).adopt(socket)
    }
}

/// Settings for a [`Udp`] socket.
///
/// The first socket on an interface opens it, and chooses its mode and memory for those that follow.
///
/// # Examples
///
/// ```no_run
/// use xskit::{Want, net::UdpSocket};
///
/// let builder = UdpSocket::builder("eth0").native(Want::Required).queue_depth(1024);
/// let socket = builder.bind("[::]:7777".parse()?)?;
/// for fallback in socket.fallbacks() {
///     eprintln!("{fallback}");
/// }
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
#[must_use]
pub struct UdpBuilder<W> {
    config: UdpConfig,
    only_v6: Option<bool>,
    last_port: Option<u16>,
    takes_over: bool,
    /// The user besides this process's own whose offer is taken.
    other_user: Option<u32>,
    waiting: PhantomData<fn() -> W>,
}

impl<W> Clone for UdpBuilder<W> {
    fn clone(&self) -> Self {
        Self { config: self.config.clone(), ..*self }
    }
}

impl<W: Default> UdpBuilder<W> {
    /// Whether it uses AF_XDP at all. By default that is required, except that the socket works through the
    /// kernel for as long as another process has the queues, or [the host's policy](crate::manual::how_to::firewall)
    /// may touch its datagrams. With [`Want::Required`] the bind fails in those cases too.
    ///
    /// Generic mode [switches GRO off](crate::manual::how_to::udp#generic-mode) for the host's own traffic. So
    /// on a NIC without native mode the socket goes through the kernel, unless this is `Want::Required`.
    ///
    /// Where a preferred fast path cannot be had, the socket works through the kernel, and its
    /// [fallbacks](Udp::fallbacks) say why. The socket keeps trying, and has
    /// its fast path within seconds once the cause is gone. For that a thread of xskit keeps all the caller's capabilities, until
    /// [`drop_capabilities`](crate::privilege::drop_capabilities).
    pub fn fast_path(mut self, want: Want) -> Self {
        self.config.fast_path = Some(want);
        self
    }

    /// Keeps the fast path whatever the host's firewall, NAT, traffic control and cgroup programs would do
    /// to its datagrams. IPsec still holds, and the few datagrams that go through the kernel socket still
    /// meet every rule. Off by default.
    pub fn bypass_firewall(mut self, on: bool) -> Self {
        self.config.bypasses_firewall = on;
        self
    }

    /// Has the socket receive nothing from the addresses that `banned` has at the time. Keep a handle on the set,
    /// and [change it](crate::manual::how_to::udp#banning-sources) from any thread. No other socket is affected.
    ///
    /// On the fast path the XDP program drops such datagrams. The socket drops those that come any other way, and
    /// [`Drops::filtered`](crate::diagnostics::Drops::filtered) counts both. The first bind with a set on an
    /// interface takes a system call for each entry.
    ///
    /// # Examples
    ///
    /// ```no_run
    /// use xskit::{filter::AddressSet, net::BlockingUdpSocket};
    ///
    /// let banned = AddressSet::new();
    /// let socket = BlockingUdpSocket::builder("eth0").ban_list(&banned).bind("[::]:7777".parse()?)?;
    /// let (_, peer) = socket.recv_from(&mut [0; 1500])?;
    /// banned.insert(peer.ip())?;
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn ban_list(mut self, banned: &AddressSet) -> Self {
        self.config.bans = Some(banned.clone());
        self
    }

    /// Lets a process of the same user, or of root with `CAP_NET_ADMIN`, [take over](Self::take_over). The socket then gives the
    /// datagrams that it holds, and fails with `ConnectionAborted`, as after [`drain`](Udp::drain), unless it
    /// [keeps its peers](Self::keep_peers) or [its QUIC connections](SteerBy::QuicConnectionId). Off by default.
    ///
    /// A thread of xskit keeps the caller's capabilities until
    /// [`drop_capabilities`](crate::privilege::drop_capabilities), to take the fast path back if that process fails.
    pub fn replaceable(mut self, on: bool) -> Self {
        self.config.is_replaceable = on;
        self
    }

    /// If a [replaceable](Self::replaceable) socket of the same user has the address, the bind
    /// [takes its place](crate::manual::how_to::restarts) and loses no datagram. The old socket goes on serving
    /// until this one first receives or sends, and goes on for good if this one is dropped before that. Off by default.
    ///
    /// While the old process has other sockets on the interface, this one works through the kernel, even if
    /// its fast path is required.
    pub fn take_over(mut self, on: bool) -> Self {
        self.takes_over = on;
        self
    }

    /// Switches [`take_over`](Self::take_over) on, and also accepts a socket of the user with this id. The
    /// caller must be root, with `CAP_NET_ADMIN`.
    ///
    /// Name only a user whom you trust: the old process can keep a copy of the kernel socket, and go on
    /// receiving and sending on it.
    pub fn take_over_from(mut self, user: u32) -> Self {
        self.takes_over = true;
        self.other_user = Some(user);
        self
    }

    /// Has the socket remember whom it has heard from, until a peer has been silent for `idle`. After a take-over
    /// it [goes on serving those peers](crate::manual::how_to::restarts#keeping-peers), and the new process gets all
    /// others. Both processes must set this. Receiving fails with `ConnectionAborted` when no peer is left, or at the
    /// [deadline](Self::drain_deadline).
    ///
    /// A peer is an address and a port, and in a [range](Self::last_port) also the port that it writes to. It may be
    /// kept for a second longer than `idle`, and its silence counts afresh after a take-over. Among several sockets a
    /// peer stays with the one that heard it first, unless [its payload](SteerBy::Payload) names another.
    pub fn keep_peers(mut self, idle: Duration) -> Self {
        self.config.peer_idle_time = Some(idle);
        self
    }

    /// How many peers are [kept](Self::keep_peers) at most, with those of older processes. The default is 262,144,
    /// which take up to 36 MiB. A further peer is served but not kept, so a take-over moves it to the new process.
    /// [`Counts::rx_from_unkept_peers`](crate::diagnostics::Counts::rx_from_unkept_peers) counts its datagrams.
    pub fn most_peers(mut self, peers: usize) -> Self {
        self.config.most_peers = peers;
        self
    }

    /// How long a socket that [keeps its peers](Self::keep_peers) serves them after a take-over. Its peers then
    /// go to the newest process. The default is an hour.
    pub fn drain_deadline(mut self, deadline: Duration) -> Self {
        self.config.drain_deadline = deadline;
        self
    }

    /// What decides which socket of [`bind_each_queue`](Self::bind_each_queue) or
    /// [`bind_several`](Self::bind_several) gets a datagram. By default its queue does.
    pub fn steer_by(mut self, steer_by: SteerBy) -> Self {
        self.config.steer_by = steer_by;
        self
    }

    /// For a socket that takes over from no process which has one.
    #[cfg(feature = "quinn-0_11")]
    pub(in crate::net) fn secret(mut self, secret: crate::ipc::generations::Secret) -> Self {
        self.config.secret = Some(secret);
        self
    }

    /// Lets processes of the same user, or of root with `CAP_NET_RAW`, see the packets of its fast path with `xskit dump`. That
    /// costs nothing until one does. Off by default.
    pub fn dumpable(mut self, on: bool) -> Self {
        self.config.is_dumpable = on;
        self
    }

    /// Has the fast path on these queues alone, and leaves the others to
    /// [further processes](crate::manual::how_to::sharing#queues-of-their-own) that name theirs too. Its
    /// datagrams on those come through the kernel.
    pub fn queues(mut self, queues: impl IntoIterator<Item = u32>) -> Self {
        self.config.port.set_queues(queues);
        self
    }

    /// Attaches no program, and gets what [another loader's](crate::manual::how_to::sharing#under-another-loaders-program)
    /// redirects to `map`, where each queue's key is its number. This is for one socket on one interface.
    pub fn socket_map(mut self, map: SocketMap) -> Self {
        self.config.port.program = ProgramSource::Map(Arc::new(map));
        self
    }

    /// As [`PortBuilder::start_chain`](crate::PortBuilder::start_chain).
    pub fn start_chain(mut self, on: bool) -> Self {
        self.config.port.sharing.starts_chain = on;
        self
    }

    /// Gives it a fast path on this interface too. Each datagram leaves by the one that its route names.
    pub fn also_on(mut self, interface: &str) -> Self {
        if !self.config.interfaces.iter().any(|known| known == interface) {
            self.config.interfaces.push(interface.to_owned());
        }
        self
    }

    /// Binds every port from that of the address up to this one, each with a descriptor. An
    /// [`Arrival`](crate::net::Arrival) says which a datagram was for, and its reply comes from there.
    pub fn last_port(mut self, port: u16) -> Self {
        self.last_port = Some(port);
        self
    }

    /// Whether an IPv6 socket leaves IPv4 alone. The default is the host's `net.ipv6.bindv6only`.
    pub fn only_v6(mut self, on: bool) -> Self {
        self.only_v6 = Some(on);
        self
    }

    /// Whether the XDP program runs in the driver. Preferred by default.
    pub fn native(mut self, want: Want) -> Self {
        self.config.port.native = want;
        self
    }

    /// Whether the NIC reads and writes the frames itself. Preferred by default.
    pub fn zero_copy(mut self, want: Want) -> Self {
        self.config.port.set_zero_copy(want);
        self
    }

    /// How many frames of 4096 bytes the interface gets for each of its queues. Three quarters are
    /// for receiving. The default is 8192, or what fits the memlock limit. With more than 8 queues and
    /// no [`queue_depth`](Self::queue_depth), it is 2560 and room for the driver's own ring.
    pub fn frames_per_queue(mut self, frames: u32) -> Self {
        self.config.frames_per_queue = Some(frames);
        self
    }

    /// The socket holds this many unread datagrams from the fast path, times the queues that it hears. It is a
    /// power of two. By default `SO_RCVBUF` bounds them, as on an ordinary socket.
    pub fn queue_depth(mut self, datagrams: u32) -> Self {
        self.config.queue_depth = Some(datagrams);
        self
    }

    /// Lets datagrams wait for up to `delay` when many come, so that one wake-up serves them all; see
    /// [`Socket::coalesce`]. The default is 100 µs, which starts to hold at 20,000 datagrams a second,
    /// and zero switches it off. It holds on both paths, and never delays what is sent.
    pub fn coalesce(mut self, delay: Duration) -> Self {
        self.config.delay = delay;
        self
    }

    /// As [`PortBuilder::defer_interrupts`](crate::PortBuilder::defer_interrupts), for as long as the process
    /// has a socket on the interface. The first socket there must ask for it.
    pub fn defer_interrupts(mut self, on: bool) -> Self {
        self.config.port.defers_interrupts = on;
        self
    }

    /// As [`PortBuilder::deferral_timeout`](crate::PortBuilder::deferral_timeout).
    pub fn deferral_timeout(mut self, timeout: Duration) -> Self {
        self.config.port.deferral_timeout = timeout;
        self.defer_interrupts(true)
    }

    /// Whether to accept a datagram whose checksum is just the sum of its pseudo-header, as a sender
    /// on the same machine leaves it. Its payload is then unchecked. By default, only on virtio-net
    /// and on software interfaces such as veth, a bridge or a bond.
    pub fn unfinished_checksums(mut self, accept: bool) -> Self {
        self.config.unfinished_checksums = Some(accept);
        self
    }

    /// Binds one socket that hears every queue. It needs no runtime yet. On an interface that other sockets
    /// have open it takes microseconds and no capability. Otherwise it may block for as long as
    /// [`PortBuilder::open`](crate::PortBuilder::open).
    ///
    /// # Errors
    ///
    /// What binding an ordinary socket gives, such as `AddrInUse`. Otherwise an [`Error`] inside the
    /// `io::Error`: one of [`PortBuilder::open`](crate::PortBuilder::open). Taking over
    /// from another user gives `PermissionDenied`, unless [`take_over_from`](Self::take_over_from) names that user.
    ///
    /// # Examples
    ///
    /// ```no_run
    /// let socket = xskit::net::UdpSocket::builder("eth0").bind("[::]:7777".parse()?)?;
    /// // The runtime comes last, so that its threads never have a capability.
    /// xskit::privilege::drop_capabilities()?;
    /// let mut buffer = [0; 1500];
    /// let (len, peer) = tokio::runtime::Runtime::new()?.block_on(socket.recv_from(&mut buffer))?;
    /// println!("{len} bytes from {peer}");
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn bind(&self, address: SocketAddr) -> io::Result<Udp<W>> {
        self.prepare(address)?.finish()
    }

    pub(super) fn bind_first(
        &self,
        addresses: impl IntoIterator<Item = SocketAddr>,
    ) -> io::Result<Udp<W>> {
        let mut last_error = no_address();
        for address in addresses {
            match self.bind(address) {
                Ok(socket) => return Ok(socket),
                Err(error) => last_error = error,
            }
        }
        Err(last_error)
    }

    /// Like [`bind`](Self::bind), for an ordinary socket that is bound already. It keeps its options,
    /// its peer and its waiting datagrams, and is made non-blocking. [`last_port`](Self::last_port) and
    /// [`only_v6`](Self::only_v6) play no part.
    ///
    /// If other sockets [share its port](crate::manual::how_to::udp#sockets-that-share-a-port), each gets the
    /// datagrams that the kernel would give it.
    ///
    /// # Errors
    ///
    /// `InvalidInput` if it is not bound, and otherwise as for [`bind`](Self::bind).
    ///
    /// # Examples
    ///
    /// ```no_run
    /// let ordinary = std::net::UdpSocket::bind("[::]:7777")?;
    /// let socket = xskit::net::UdpSocket::builder("eth0").adopt(ordinary)?;
    /// # Ok::<(), std::io::Error>(())
    /// ```
    pub fn adopt(&self, socket: std::net::UdpSocket) -> io::Result<Udp<W>> {
        self.prepare_adopted(socket)?.finish()
    }

    /// Like [`adopt`](Self::adopt), with a socket for each queue as from [`bind_each_queue`](Self::bind_each_queue).
    ///
    /// # Errors
    ///
    /// As for [`adopt`](Self::adopt).
    pub fn adopt_each_queue(&self, socket: std::net::UdpSocket) -> io::Result<Vec<Udp<W>>> {
        self.prepare_adopted(socket)?.finish_for(SocketCount::EachQueue)
    }

    /// Like [`adopt`](Self::adopt), with `count` sockets as from [`bind_several`](Self::bind_several).
    ///
    /// # Errors
    ///
    /// As for [`adopt`](Self::adopt) and [`bind_several`](Self::bind_several).
    pub fn adopt_several(
        &self,
        socket: std::net::UdpSocket,
        count: usize,
    ) -> io::Result<Vec<Udp<W>>> {
        let count = exactly(count)?;
        self.prepare_adopted(socket)?.finish_for(count)
    }

    fn prepare_adopted(&self, socket: std::net::UdpSocket) -> io::Result<PreparedBind> {
        self.validate()?;
        let address = socket.local_addr()?;
        if address.port() == 0 {
            return Err(Error::invalid(OPERATION, "the socket has no port", "bind it first").into());
        }
        let mut inheritance = Inheritance::default();
        if self.takes_over {
            inheritance = find_offer(&socket, self.wanted_offer())?;
        }
        PreparedBind::new(Kernel::adopt(vec![socket])?, self.config.clone(), inheritance)
    }

    fn wanted_offer(&self) -> WantedOffer {
        WantedOffer { other_user: self.other_user, drain_by: self.config.drain_by() }
    }

    fn validate(&self) -> crate::error::Result<()> {
        if self.config.port.foreign_map().is_some() && self.config.interfaces.len() > 1 {
            let reason = "a socket map serves one interface";
            return Err(Error::invalid(OPERATION, reason, "do without `also_on`"));
        }
        self.config.steer_by.validate()?;
        self.validate_peers()?;
        self.config.validate()
    }

    fn validate_peers(&self) -> crate::error::Result<()> {
        let UdpConfig { steer_by, peer_idle_time: Some(idle), most_peers, .. } = &self.config
        else {
            return Ok(());
        };
        if *steer_by == SteerBy::QuicConnectionId {
            let reason = "it is to keep peers, and to steer by QUIC's connection ids";
            let remedy = "do without `keep_peers`; the ids keep the connections";
            return Err(Error::invalid(OPERATION, reason, remedy));
        }
        if idle.is_zero() || *idle > LONGEST_IDLE_TIME {
            let reason = format!("keep_peers is {idle:?}");
            return Err(Error::invalid(
                OPERATION,
                reason,
                "choose a time above zero, of up to 30 days",
            ));
        }
        if !(1..=MOST_PEERS).contains(most_peers) {
            let remedy = format!("choose 1 to {MOST_PEERS}");
            return Err(Error::invalid(OPERATION, format!("most_peers is {most_peers}"), remedy));
        }
        Ok(())
    }

    /// Binds a socket for each queue, to run on a core each. The NIC spreads flows over them.
    ///
    /// They share the address, the port and the kernel socket, whose datagrams go to whichever asks.
    /// [`steer_by`](Self::steer_by) chooses the socket by something in the datagram instead.
    /// With several interfaces, each socket has one queue of each. While a preferred interface is
    /// missing, it counts as having one queue.
    ///
    /// # Errors
    ///
    /// As for [`bind`](Self::bind).
    ///
    /// # Examples
    ///
    /// ```no_run
    /// # async fn example() -> Result<(), Box<dyn std::error::Error>> {
    /// let builder = xskit::net::UdpSocket::builder("eth0");
    /// let mut tasks = tokio::task::JoinSet::<std::io::Result<()>>::new();
    /// // Every socket must be read: each is the only one to hear its queue.
    /// for socket in builder.bind_each_queue("[::]:7777".parse()?)? {
    ///     tasks.spawn(async move {
    ///         let mut buffer = [0; 1500];
    ///         loop {
    ///             let (len, peer) = socket.recv_from(&mut buffer).await?;
    ///             socket.send_to(&buffer[..len], peer).await?;
    ///         }
    ///     });
    /// }
    /// while let Some(ended) = tasks.join_next().await {
    ///     ended??;
    /// }
    /// # Ok(()) }
    /// ```
    pub fn bind_each_queue(&self, address: SocketAddr) -> io::Result<Vec<Udp<W>>> {
        self.prepare(address)?.finish_for(SocketCount::EachQueue)
    }

    /// Like [`bind_each_queue`](Self::bind_each_queue), with `count` sockets however many queues there are.
    /// [`steer_by`](Self::steer_by) says which of them gets a datagram.
    ///
    /// # Errors
    ///
    /// `InvalidInput` unless `count` is from 1 to 1024, and otherwise as for [`bind`](Self::bind).
    pub fn bind_several(&self, address: SocketAddr, count: usize) -> io::Result<Vec<Udp<W>>> {
        let count = exactly(count)?;
        self.prepare(address)?.finish_for(count)
    }

    pub(super) fn prepare(&self, address: SocketAddr) -> io::Result<PreparedBind> {
        let first = address.port();
        let last = self.last_port.unwrap_or(first);
        if last < first || (first == 0 && last != 0) {
            let reason = format!("the ports would be from {first} to {last}");
            let remedy = "give the address a port from 1 to `last_port`";
            return Err(Error::invalid(OPERATION, reason, remedy).into());
        }
        self.validate()?;
        let (kernel, inheritance) = if self.takes_over {
            take_or_bind(address, last, self.only_v6, self.wanted_offer())?
        } else {
            (Kernel::bind(address, last, self.only_v6)?, Inheritance::default())
        };
        PreparedBind::new(kernel, self.config.clone(), inheritance)
    }
}

fn exactly(count: usize) -> crate::error::Result<SocketCount> {
    if !(1..=MOST_SOCKETS).contains(&count) {
        let remedy = format!("choose 1 to {MOST_SOCKETS}");
        return Err(Error::invalid(OPERATION, format!("it is to have {count} sockets"), remedy));
    }
    Ok(SocketCount::Exactly(count))
}
