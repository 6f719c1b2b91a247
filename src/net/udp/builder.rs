//! Binding a UDP socket.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{io, thread};

use ::tokio::net::{ToSocketAddrs, lookup_host};
use crossbeam_utils::atomic::AtomicCell;

use super::endpoint::Endpoint;
use super::interface::{Interface, InterfaceOptions, OPERATION};
use super::kernel;
use super::netlink::LinkLayer;
use super::socket::{UdpSocket, no_address};
use crate::device::{Device, Quirk};
use crate::error::{Error, Result};
use crate::program::Fallbacks;
use crate::socket::Socket;
use crate::want::{Fallback, FallbackKind, Want};

impl UdpSocket {
    /// Starts from the default settings, for a socket whose fast path is on `interface`. For a member of
    /// a bond or a bridge it is on that, as a fallback says.
    pub fn builder(interface: &str) -> UdpSocketBuilder {
        UdpSocketBuilder::new(interface)
    }

    /// Binds to the first of `addresses` that works, with the default settings.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, the bind may go on in the background. It holds the port until it
    /// finishes, and then closes the socket.
    ///
    /// # Errors
    ///
    /// If the name does not resolve, or what [`UdpSocketBuilder::bind`] gives for the last address.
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
        let addresses: Vec<_> = lookup_host(addresses).await?.collect();
        let (builder, (done, bound)) =
            (Self::builder(interface), ::tokio::sync::oneshot::channel());
        // Not `spawn_blocking`: a new thread inherits the caller's network namespace, while one from
        // tokio's pool may be in another.
        thread::Builder::new().spawn(move || {
            let next =
                |earlier: io::Result<Self>, address| earlier.or_else(|_| builder.bind(address));
            let _ = done.send(addresses.into_iter().fold(Err(no_address()), next));
        })?;
        bound.await.map_err(io::Error::other)?
    }
}

/// Settings for a [`UdpSocket`].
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
/// socket.fallbacks().iter().for_each(|fallback| eprintln!("{fallback}"));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct UdpSocketBuilder {
    interface: String,
    options: InterfaceOptions,
    queue_depth: Option<u32>,
    delay: Duration,
    unfinished_checksums: Option<bool>,
}

impl UdpSocketBuilder {
    fn new(interface: &str) -> Self {
        Self {
            interface: interface.to_owned(),
            options: InterfaceOptions {
                native: Want::Preferred,
                zero_copy: Want::Preferred,
                frames_per_queue: None,
            },
            queue_depth: None,
            delay: Duration::ZERO,
            unfinished_checksums: None,
        }
    }

    /// Whether the XDP program runs in the driver. Preferred by default.
    pub fn native(mut self, want: Want) -> Self {
        self.options.native = want;
        self
    }

    /// Whether the NIC reads and writes the frames itself. Preferred by default.
    pub fn zero_copy(mut self, want: Want) -> Self {
        self.options.zero_copy = want;
        self
    }

    /// How many frames of 4096 bytes the interface gets for each of its queues. Three quarters are
    /// for receiving. The default is 8192, or what fits the memlock limit.
    pub fn frames_per_queue(mut self, frames: u32) -> Self {
        self.options.frames_per_queue = Some(frames);
        self
    }

    /// How many unread datagrams the socket holds on each queue: a power of two. The default is 512,
    /// or less with few frames. The depths of an interface's sockets must fit its frames together.
    pub fn queue_depth(mut self, datagrams: u32) -> Self {
        self.queue_depth = Some(datagrams);
        self
    }

    /// Lets datagrams wait for up to `delay` when many come, so that one wake-up serves them all; see
    /// [`Socket::coalesce`]. Off by default. The [queue's depth](Self::queue_depth) is its RX ring.
    pub fn coalesce(mut self, delay: Duration) -> Self {
        self.delay = delay;
        self
    }

    /// Whether to accept a datagram whose checksum is just the sum of its pseudo-header, as a sender
    /// on the same machine leaves it. Its payload is then unchecked. By default, only on virtio-net
    /// and on software interfaces such as veth, a bridge or a bond.
    pub fn unfinished_checksums(mut self, accept: bool) -> Self {
        self.unfinished_checksums = Some(accept);
        self
    }

    /// Binds one socket that hears every queue. It needs no runtime yet, and may block for as long
    /// as [`PortBuilder::open`](crate::PortBuilder::open).
    ///
    /// # Errors
    ///
    /// What binding an ordinary socket gives, such as `AddrInUse`. Otherwise an [`Error`] inside the
    /// `io::Error`: one of [`PortBuilder::open`](crate::PortBuilder::open), or
    /// [`ResourceLimit`](crate::ErrorKind::ResourceLimit) if the interface has no room for it.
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
    pub fn bind(&self, address: SocketAddr) -> io::Result<UdpSocket> {
        let (endpoint, queues) = self.open(address)?;
        Ok(UdpSocket::new(endpoint, queues)?)
    }

    /// Binds a socket for each queue, to run on a core each. The NIC spreads flows over them.
    ///
    /// They share the address, the port and the kernel socket, whose datagrams go to whichever asks.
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
    pub fn bind_each_queue(&self, address: SocketAddr) -> io::Result<Vec<UdpSocket>> {
        let (endpoint, queues) = self.open(address)?;
        let sockets =
            queues.into_iter().map(|queue| UdpSocket::new(Arc::clone(&endpoint), vec![queue]));
        Ok(sockets.collect::<Result<_>>()?)
    }

    fn open(&self, address: SocketAddr) -> io::Result<(Arc<Endpoint>, Vec<Socket>)> {
        // Datagrams are addressed and routed to the bond or the bridge, and never to its member.
        let mut device = Device::query(&self.interface)?;
        let mut instead = None;
        while let Some(master) = device.master()? {
            let reason =
                format!("{} belongs to {}, which is bound instead", self.interface, master.name());
            (device, instead) = (master, Some(Fallback::new(FallbackKind::NamedInterface, reason)));
        }
        let locate = |error: Error| {
            if error.interface().is_some() { error } else { error.on(device.name()) }
        };
        if !LinkLayer::query(device.index()).map_err(locate)?.is_ethernet {
            let remedy = "name the NIC; datagrams on other interfaces are delivered too";
            return Err(locate(Error::invalid(
                OPERATION,
                "it is not an Ethernet interface",
                remedy,
            ))
            .into());
        }
        let (kernel, settings) = kernel::bind(address)?;
        let claimed = Interface::get(&device, &self.options)
            .and_then(|open| open.claim_slot(settings, self.queue_depth));
        let (slot, mut queues) = claimed.map_err(locate)?;
        queues.iter_mut().for_each(|queue| queue.coalesce(self.delay));
        let fallbacks = instead.into_iter().chain(slot.interface.fallbacks.iter().cloned());
        let endpoint = Endpoint {
            fallbacks: Fallbacks::new(&fallbacks.collect::<Vec<_>>()),
            kernel,
            settings: AtomicCell::new(settings),
            changing: Mutex::default(),
            unfinished_checksums: self
                .unfinished_checksums
                .unwrap_or(device.has(Quirk::LeavesChecksums)),
            slot,
        };
        Ok((Arc::new(endpoint), queues))
    }
}
