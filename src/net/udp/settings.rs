//! The state of the kernel socket, as far as the fast path must follow it.

use std::io;
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::ops::RangeInclusive;
use std::os::fd::AsFd;

use libc::{IPPROTO_IP, IPPROTO_IPV6, IPPROTO_UDP, SOL_SOCKET};
use nix::sys::stat::fstat;

use crate::host::policy::{CheckedSocket, Cleared};
use crate::sys::sock;

const SO_BINDTOIFINDEX: i32 = 62;
/// `IPV6_PREFER_SRC_PUBTMP_DEFAULT | IPV6_PREFER_SRC_HOME`.
const USUAL_PREFERENCES: u32 = 0x500;

/// Options that the fast path cannot follow: the level, the number, the usual value, and the name.
const RARE: [(i32, i32, u32, &str); 16] = [
    (SOL_SOCKET, libc::SO_MAX_PACING_RATE, u32::MAX, "SO_MAX_PACING_RATE"),
    (SOL_SOCKET, libc::SO_DONTROUTE, 0, "SO_DONTROUTE"),
    (SOL_SOCKET, libc::SO_NO_CHECK, 0, "SO_NO_CHECK"),
    (IPPROTO_IP, libc::IP_OPTIONS, 0, "IP_OPTIONS"),
    (IPPROTO_IP, libc::IP_UNICAST_IF, 0, "IP_UNICAST_IF"),
    (IPPROTO_IPV6, libc::IPV6_HOPOPTS, 0, "IPV6_HOPOPTS"),
    (IPPROTO_IPV6, libc::IPV6_DSTOPTS, 0, "IPV6_DSTOPTS"),
    (IPPROTO_IPV6, libc::IPV6_RTHDR, 0, "IPV6_RTHDR"),
    (IPPROTO_IPV6, libc::IPV6_UNICAST_IF, 0, "IPV6_UNICAST_IF"),
    (IPPROTO_IPV6, libc::IPV6_FLOWINFO_SEND, 0, "IPV6_FLOWINFO_SEND"),
    (IPPROTO_IPV6, libc::IPV6_ADDR_PREFERENCES, USUAL_PREFERENCES, "IPV6_ADDR_PREFERENCES"),
    (IPPROTO_UDP, 1, 0, "UDP_CORK"),
    (IPPROTO_UDP, 100, 0, "UDP_ENCAP"),
    (IPPROTO_UDP, 101, 0, "UDP_NO_CHECK6_TX"),
    (IPPROTO_UDP, 102, 0, "UDP_NO_CHECK6_RX"),
    (IPPROTO_UDP, 103, 0, "UDP_SEGMENT"),
];

/// What decides which datagrams are the socket's.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Listening {
    /// As `getsockname` gives it: the port is never 0, and an IPv6 socket may have a mapped address.
    pub(super) local: SocketAddr,
    /// The end of its range of ports, which begins with that of `local`.
    pub(super) last_port: u16,
    pub(super) peer: Option<SocketAddr>,
    /// `IPV6_V6ONLY`, and false on an IPv4 socket.
    pub(super) only_v6: bool,
    /// The index of the interface that it is bound to, or 0.
    pub(super) device: u32,
    pub(super) reuse: Reuse,
    /// That of the first kernel socket.
    pub(super) inode: u64,
    /// What it has that keeps it off the fast path.
    pub(super) obstacle: Option<&'static str>,
    /// The addresses whose datagrams the host's policy lets take the fast path.
    pub(super) cleared: Cleared,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Ttl {
    OfRoute,
    Own(u8),
    /// The kernel reports the host's default both if that was set and if nothing was. For a
    /// connected IPv6 socket, that of its route takes the default's place.
    Either(u8),
}

/// A copy of what is set on the kernel socket, so that reading it takes no system call. Each pair
/// is for IPv4, then IPv6.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Settings {
    pub(super) listener: Listening,
    pub(super) ttl: [Ttl; 2],
    /// The type of service, and the traffic class.
    pub(super) class: [u8; 2],
    /// An `IP_PMTUDISC_` value.
    pub(super) mtu_discovery: i32,
    pub(super) has_flow_labels: bool,
    pub(super) mark: u32,
    pub(super) user: u32,
    /// Whether the firewall has rules for its datagrams, which it has chosen to bypass.
    pub(super) is_bypassing: bool,
    /// `SO_RCVBUF`.
    pub(super) receive_buffer: u32,
}

/// Whether other sockets may have the same port.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Reuse {
    None,
    /// `SO_REUSEADDR` alone.
    Address,
    /// `SO_REUSEPORT`.
    Port,
}

/// Who may have set options on a socket.
#[derive(Clone, Copy, Debug)]
pub(super) enum Setters {
    /// Only xskit has had the descriptor, so most options need not be read.
    OnlyXskit,
    /// The host's default TTLs are given if they are known.
    Anyone { default_ttl: Option<[u8; 2]> },
}

impl Listening {
    /// Whether the socket can use the IP version of `address`, which must not be IPv4-mapped.
    #[inline]
    pub(super) fn has_family_of(&self, address: IpAddr) -> bool {
        match self.local.ip().to_canonical() {
            IpAddr::V6(v6) if v6.is_unspecified() => address.is_ipv6() || !self.only_v6,
            own => own.is_ipv4() == address.is_ipv4(),
        }
    }

    /// Whether datagrams to `address`, one of the host's and not IPv4-mapped, are for this socket.
    #[inline]
    pub(super) fn listens_on(&self, address: IpAddr) -> bool {
        let own = self.local.ip().to_canonical();
        own == address || (own.is_unspecified() && self.has_family_of(address))
    }

    /// Whether its options and the host's policy let any of its datagrams take the fast path.
    pub(super) fn may_be_fast(&self) -> bool {
        self.obstacle.is_none() && self.cleared != Cleared::Nothing
    }

    pub(super) fn ports(&self) -> RangeInclusive<u16> {
        self.local.port()..=self.last_port
    }

    pub(super) fn has_range(&self) -> bool {
        self.last_port != self.local.port()
    }
}

impl Settings {
    /// Those of a socket on which nothing was set, until they are [read](Self::read).
    pub(super) fn new(local: SocketAddr, last_port: u16) -> Self {
        Self {
            listener: Listening {
                local,
                last_port,
                peer: None,
                only_v6: false,
                device: 0,
                reuse: Reuse::None,
                inode: 0,
                obstacle: None,
                cleared: Cleared::Nothing,
            },
            ttl: [Ttl::OfRoute; 2],
            class: [0; 2],
            mtu_discovery: libc::IP_PMTUDISC_WANT,
            has_flow_labels: false,
            mark: 0,
            user: 0,
            is_bypassing: false,
            receive_buffer: 0,
        }
    }

    /// What the host's policy can tell of the socket.
    pub(super) fn subject(&self, bypasses_firewall: bool) -> CheckedSocket {
        let Listening { local, last_port, only_v6, .. } = self.listener;
        CheckedSocket {
            address: local.ip().to_canonical(),
            is_dual_stack: !only_v6,
            ports: local.port()..=last_port,
            mark: self.mark,
            bypasses_firewall,
        }
    }

    /// Reads them anew. What the kernel cannot tell stays as it is.
    pub(super) fn read(&self, socket: &UdpSocket, setters: Setters) -> io::Result<Self> {
        let (was_lent, default_ttl) = match setters {
            Setters::OnlyXskit => (false, None),
            Setters::Anyone { default_ttl } => (true, default_ttl),
        };
        // An IPv4 socket refuses those of IPv6.
        let get = |level, name| sock::option::<u32>(socket.as_fd(), level, name).ok();
        let number = |level, name| get(level, name).unwrap_or(0);
        // `getpeername` denies a peer whose port is 0.
        let portless = self.listener.peer.filter(|peer| peer.port() == 0);
        let peer = socket.peer_addr().ok().or(portless);
        let rare = if was_lent { &RARE[..] } else { &[] };
        let rare = rare
            .iter()
            .find(|&&(level, name, usual, _)| get(level, name).is_some_and(|value| value != usual));
        let obstacle = if let Some(&(.., option)) = rare {
            Some(option)
        } else if was_lent && sock::has_filter(socket.as_fd()) {
            Some("a socket filter")
        } else if peer.is_some_and(|peer| peer.port() == 0) {
            Some("a peer with port 0")
        } else {
            None
        };
        let reuse = if was_lent && number(SOL_SOCKET, libc::SO_REUSEPORT) != 0 {
            Reuse::Port
        } else if was_lent && number(SOL_SOCKET, libc::SO_REUSEADDR) != 0 {
            Reuse::Address
        } else {
            Reuse::None
        };
        let file = fstat(socket)?;
        let listener = Listening {
            local: socket.local_addr()?,
            last_port: self.listener.last_port,
            peer,
            only_v6: number(IPPROTO_IPV6, libc::IPV6_V6ONLY) != 0,
            device: number(SOL_SOCKET, SO_BINDTOIFINDEX),
            reuse,
            inode: sock::inode(&file),
            obstacle,
            cleared: self.listener.cleared.clone(),
        };
        let ttl = |family: usize| {
            let Some(default) = default_ttl else { return self.ttl[family] };
            let (level, name) =
                [(IPPROTO_IP, libc::IP_TTL), (IPPROTO_IPV6, libc::IPV6_UNICAST_HOPS)][family];
            let hops = number(level, name) as u8;
            let may_be_unset = hops == default[family] || (family == 1 && peer.is_some());
            if may_be_unset && self.ttl[family] != Ttl::Own(hops) {
                Ttl::Either(hops)
            } else {
                Ttl::Own(hops)
            }
        };
        let class = [number(IPPROTO_IP, libc::IP_TOS), number(IPPROTO_IPV6, libc::IPV6_TCLASS)];
        Ok(Self {
            listener,
            ttl: [0, 1].map(ttl),
            class: class.map(|class| class as u8),
            mtu_discovery: number(IPPROTO_IP, libc::IP_MTU_DISCOVER).cast_signed(),
            has_flow_labels: number(IPPROTO_IPV6, libc::IPV6_AUTOFLOWLABEL) != 0,
            mark: number(SOL_SOCKET, libc::SO_MARK),
            user: file.st_uid,
            is_bypassing: self.is_bypassing,
            receive_buffer: number(SOL_SOCKET, libc::SO_RCVBUF),
        })
    }
}
