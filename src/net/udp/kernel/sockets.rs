//! One kernel socket for each port.

use std::io;
use std::net::{SocketAddr, UdpSocket};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use crossbeam_utils::atomic::AtomicCell;
use nix::poll::PollFlags;
use nix::sys::socket::{setsockopt, sockopt};
use rustix::net::{AddressFamily, SocketFlags, SocketType, bind, socket_with};
use socket2::SockRef;

use crate::error::{Error, ErrorKind};
use crate::net::udp::OPERATION;
use crate::sys::{poll, sock};

/// The kernel doubles it, and without `CAP_NET_ADMIN` gives at most `rmem_max`. Under an XDP program a datagram
/// can take a whole page, so the usual buffer would hold some 45.
const RECEIVE_BUFFER: usize = 2 << 20;
/// The kernel charges at least this much of the receive buffer for a datagram.
const LEAST_CHARGE: usize = 256;

#[derive(Debug)]
pub(crate) struct Kernel {
    /// In the order of their ports, which have no gap. There is at least one, and none blocks.
    pub(crate) sockets: Vec<Arc<UdpSocket>>,
    pub(super) first_port: u16,
    /// The address of the first, as it was before any `connect`.
    pub(crate) bound_to: SocketAddr,
    /// False for sockets that were passed in, or taken over.
    pub(crate) is_made_here: bool,
    /// Set when an ICMP error may have come since the last look.
    pub(crate) may_have_error: AtomicBool,
    /// What the sockets had dropped before they were ours. Empty for those that were made here.
    earlier_drops: Vec<u32>,
    /// Their drops when they were offered to another process, which counts the later ones.
    drops_at_offer: AtomicCell<Option<u64>>,
}

impl Kernel {
    /// Binds a socket to each port from that of `address` to `last_port`.
    pub(crate) fn bind(
        address: SocketAddr,
        last_port: u16,
        only_v6: Option<bool>,
    ) -> io::Result<Self> {
        let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
        let bind_one = |port| {
            let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
            let socket = socket_with(family, SocketType::DGRAM, flags, None)?;
            if let Some(only_v6) = only_v6
                && address.is_ipv6()
            {
                SockRef::from(&socket).set_only_v6(only_v6)?;
            }
            let mut address = address;
            address.set_port(port);
            bind(&socket, &address)?;
            sock::enlarge_receive_buffer(socket.as_fd(), RECEIVE_BUFFER);
            io::Result::Ok(socket.into())
        };
        let mut sockets = Vec::new();
        for port in address.port()..=last_port {
            match bind_one(port) {
                Ok(socket) => sockets.push(socket),
                Err(error) if address.port() == last_port => return Err(error),
                Err(error) => return Err(name_port(&error, port)),
            }
        }
        Self::new(sockets, true, Vec::new())
    }

    /// For sockets that are bound already.
    pub(crate) fn adopt(sockets: Vec<UdpSocket>) -> io::Result<Self> {
        let mut earlier_drops = Vec::new();
        for socket in &sockets {
            socket.set_nonblocking(true)?;
            // It would merge datagrams, and no call here could tell where they part.
            setsockopt(socket, sockopt::UdpGroSegment, &false)?;
            earlier_drops.push(drops_of(socket)?);
        }
        Self::new(sockets, false, earlier_drops)
    }

    /// Has the sockets report all that an `Arrival` has.
    fn new(
        sockets: Vec<UdpSocket>,
        is_made_here: bool,
        earlier_drops: Vec<u32>,
    ) -> io::Result<Self> {
        let local = sockets[0].local_addr()?;
        for socket in &sockets {
            // nix has the options that socket2 lacks.
            let options = SockRef::from(socket);
            // An IPv6 socket takes these too, for its IPv4 traffic.
            setsockopt(socket, sockopt::Ipv4PacketInfo, &true)?;
            options.set_recv_tos_v4(true)?;
            setsockopt(socket, sockopt::Ipv4RecvTtl, &true)?;
            if local.is_ipv6() {
                setsockopt(socket, sockopt::Ipv6RecvPacketInfo, &true)?;
                options.set_recv_tclass_v6(true)?;
                options.set_recv_hoplimit_v6(true)?;
            }
        }
        Ok(Self {
            sockets: sockets.into_iter().map(Arc::new).collect(),
            first_port: local.port(),
            bound_to: local,
            is_made_here,
            may_have_error: AtomicBool::new(false),
            earlier_drops,
            drops_at_offer: AtomicCell::new(None),
        })
    }

    /// The one whose options count for the fast path.
    pub(crate) fn first(&self) -> &UdpSocket {
        &self.sockets[0]
    }

    pub(crate) fn last_port(&self) -> u16 {
        self.first_port + (self.sockets.len() - 1) as u16
    }

    /// Whether an ICMP error waits, which the next send is to report.
    #[inline]
    pub(crate) fn has_error(&self) -> bool {
        let flag = &self.may_have_error;
        if !flag.load(Relaxed) || !flag.swap(false, Relaxed) {
            return false;
        }
        // A send that fails for another reason leaves it there.
        let has = poll::one(self.first().as_fd(), PollFlags::POLLERR, Duration::ZERO) == Ok(true);
        if has {
            flag.store(true, Relaxed);
        }
        has
    }

    /// How many datagrams the kernel has dropped on their way into these sockets.
    pub(crate) fn drops(&self) -> io::Result<u64> {
        if let Some(drops) = self.drops_at_offer.load() {
            return Ok(drops);
        }
        let mut total = 0;
        for (index, socket) in self.sockets.iter().enumerate() {
            let earlier = self.earlier_drops.get(index).copied().unwrap_or(0);
            total += u64::from(drops_of(socket)?.wrapping_sub(earlier));
        }
        Ok(total)
    }

    /// Leaves later drops to the process that takes the sockets over, or counts them all here again.
    pub(crate) fn set_offered(&self, is_offered: bool) {
        let drops = if is_offered { self.drops().ok() } else { None };
        self.drops_at_offer.store(drops);
    }

    /// No fewer than the datagrams that wait.
    pub(crate) fn most_waiting(&self) -> usize {
        let mut total = 0;
        for socket in &self.sockets {
            let bytes = SockRef::from(socket).recv_buffer_size().unwrap_or(0);
            total += bytes / LEAST_CHARGE + 1;
        }
        total
    }
}

/// The error of a range of ports, with the same kind.
fn name_port(error: &io::Error, port: u16) -> io::Error {
    let named = if error.kind() == io::ErrorKind::AddrInUse {
        let remedy = "choose a range without it; `ss -ulpn` names its owner";
        Error::new(ErrorKind::Busy, OPERATION, format!("port {port} is in use"), remedy)
    } else if error.raw_os_error() == Some(libc::EMFILE) {
        Error::io(OPERATION, error)
    } else {
        Error::invalid(
            OPERATION,
            format!("port {port}: {error}"),
            "choose another address or range",
        )
    };
    io::Error::new(error.kind(), named)
}

fn drops_of(socket: &UdpSocket) -> io::Result<u32> {
    Ok(sock::memory_info(socket.as_fd())?.drops)
}
