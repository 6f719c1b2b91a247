//! One kernel socket for each port.

use std::io;
use std::net::{SocketAddr, UdpSocket};
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use nix::poll::PollFlags;
use nix::sys::socket::{setsockopt, sockopt};
use rustix::net::{AddressFamily, SocketFlags, SocketType, bind, socket_with};
use socket2::SockRef;

use crate::sys::{poll, sock};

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
            if let Some(only_v6) = only_v6
                && address.is_ipv6()
            {
                SockRef::from(&socket).set_only_v6(only_v6)?;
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
            // nix has the options that socket2 lacks.
            let options = SockRef::from(socket);
            // It would merge datagrams, and no call here could tell where they part.
            setsockopt(socket, sockopt::UdpGroSegment, &false)?;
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
        let earlier_drops = sockets.iter().map(drops_of).collect::<io::Result<_>>()?;
        Ok(Self {
            sockets,
            first_port: local.port(),
            bound_to: local,
            is_made_here: false,
            may_have_error: AtomicBool::new(false),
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
        let has = poll::one(self.first().as_fd(), PollFlags::POLLERR, Duration::ZERO) == Ok(true);
        if has {
            flag.store(true, Relaxed);
        }
        has
    }

    /// How many datagrams the kernel has dropped on their way into these sockets.
    pub(crate) fn drops(&self) -> io::Result<u64> {
        let mut total = 0;
        for (socket, &earlier) in self.sockets.iter().zip(&self.earlier_drops) {
            total += u64::from(drops_of(socket)?.wrapping_sub(earlier));
        }
        Ok(total)
    }

    /// For sockets that carry everything at times, as during a take-over or behind a firewall. Under an XDP
    /// program a datagram can take a whole page, so the default would hold some 45. Without `CAP_NET_ADMIN` they get `rmem_max`.
    pub(crate) fn enlarge(&self) {
        for socket in &self.sockets {
            let present = SockRef::from(socket).recv_buffer_size();
            if present.is_ok_and(|bytes| bytes < 2 * BRIDGE_BUFFER) {
                sock::enlarge_receive_buffer(socket.as_fd(), BRIDGE_BUFFER);
            }
        }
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

fn drops_of(socket: &UdpSocket) -> io::Result<u32> {
    let [.., drops] = sock::option::<[u32; 9]>(socket.as_fd(), libc::SOL_SOCKET, libc::SO_MEMINFO)?;
    Ok(drops)
}
