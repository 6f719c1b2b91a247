//! One kernel socket for each port.

use std::io;
use std::net::{SocketAddr, UdpSocket};
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use nix::poll::PollFlags;
use nix::sys::socket::{getsockopt, setsockopt, sockopt};
use rustix::net::{AddressFamily, SocketFlags, SocketType, bind, socket_with};

use crate::sys::xsk;

const SO_MEMINFO: i32 = 55;
/// The kernel doubles it. That is room for some thousands of datagrams, as the rings have.
const BRIDGE_BUFFER: usize = 2 << 20;
/// The kernel charges at least this much of the receive buffer for a datagram.
const LEAST_CHARGE: usize = 256;

#[derive(Debug)]
pub(crate) struct Kernel {
    /// In the order of their ports, which have no gap. There is at least one, and none blocks.
    pub(crate) sockets: Vec<UdpSocket>,
    pub(super) first_port: u16,
    /// The address of the first, as it was before any `connect`.
    pub(crate) bound_to: SocketAddr,
    /// False for sockets that were passed in, or taken over.
    pub(crate) is_made_here: bool,
    /// Set when an ICMP error may have come since the last look.
    pub(crate) may_have_error: AtomicBool,
    /// What the sockets had dropped before they were ours.
    earlier_drops: Vec<u32>,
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
            let socket = socket_with(family, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
            if let Some(only_v6) = only_v6.filter(|_| address.is_ipv6()) {
                setsockopt(&socket, sockopt::Ipv6V6Only, &only_v6)?;
            }
            let mut address = address;
            address.set_port(port);
            bind(&socket, &address)?;
            Ok(socket.into())
        };
        let sockets = (address.port()..=last_port).map(bind_one).collect::<io::Result<_>>()?;
        Ok(Self { is_made_here: true, ..Self::new(sockets)? })
    }

    /// Has bound sockets report all that an `Arrival` has.
    pub(crate) fn new(sockets: Vec<UdpSocket>) -> io::Result<Self> {
        let local = sockets[0].local_addr()?;
        for socket in &sockets {
            socket.set_nonblocking(true)?;
            // It would merge datagrams, and no call here could tell where they part.
            setsockopt(socket, sockopt::UdpGroSegment, &false)?;
            // An IPv6 socket takes these too, for its IPv4 traffic.
            setsockopt(socket, sockopt::Ipv4PacketInfo, &true)?;
            setsockopt(socket, sockopt::IpRecvTos, &true)?;
            setsockopt(socket, sockopt::Ipv4RecvTtl, &true)?;
            if local.is_ipv6() {
                setsockopt(socket, sockopt::Ipv6RecvPacketInfo, &true)?;
                setsockopt(socket, sockopt::Ipv6RecvTClass, &true)?;
                setsockopt(socket, sockopt::Ipv6RecvHopLimit, &true)?;
            }
        }
        let (first_port, may_have_error) = (local.port(), false.into());
        let earlier_drops = sockets.iter().map(drops_of).collect::<io::Result<_>>()?;
        Ok(Self {
            sockets,
            first_port,
            bound_to: local,
            is_made_here: false,
            may_have_error,
            earlier_drops,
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
        let has = xsk::poll(self.first().as_fd(), PollFlags::POLLERR, Duration::ZERO) == Ok(true);
        flag.fetch_or(has, Relaxed);
        has
    }

    /// How many datagrams the kernel has dropped on their way into these sockets.
    pub(crate) fn drops(&self) -> io::Result<u64> {
        let since = |(socket, &earlier)| Ok(u64::from(drops_of(socket)?.wrapping_sub(earlier)));
        self.sockets.iter().zip(&self.earlier_drops).map(since).sum()
    }

    /// For sockets that carry everything at times, as during a take-over or behind a firewall. Under an XDP
    /// program a datagram can take a whole page, so the default would hold some 45. Without `CAP_NET_ADMIN` they get `rmem_max`.
    pub(crate) fn enlarge(&self) {
        for socket in &self.sockets {
            if getsockopt(socket, sockopt::RcvBuf).is_ok_and(|bytes| bytes < 2 * BRIDGE_BUFFER) {
                let _ = setsockopt(socket, sockopt::RcvBufForce, &BRIDGE_BUFFER)
                    .or_else(|_| setsockopt(socket, sockopt::RcvBuf, &BRIDGE_BUFFER));
            }
        }
    }

    /// No fewer than the datagrams that wait.
    pub(crate) fn most_waiting(&self) -> usize {
        let of = |socket| getsockopt(socket, sockopt::RcvBuf).unwrap_or(0) / LEAST_CHARGE + 1;
        self.sockets.iter().map(of).sum()
    }
}

fn drops_of(socket: &UdpSocket) -> io::Result<u32> {
    let [.., drops] = xsk::get::<[u32; 9]>(socket.as_fd(), libc::SOL_SOCKET, SO_MEMINFO)?;
    Ok(drops)
}
