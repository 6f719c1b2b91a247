//! How a datagram came, and how one is to go: its addresses and the fields of its IP header.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};

/// An address as one number, with IPv4 mapped. The compiler keeps that in registers, where it would move the
/// standard library's addresses byte by byte.
#[derive(Clone, Copy, Default, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub(super) struct Mapped(pub(super) u128);

impl Mapped {
    pub(super) const UNSPECIFIED: Self = Self(0);

    #[inline(always)]
    pub(super) fn of_ipv4(bits: u32) -> Self {
        Self(0xffff << 32 | u128::from(bits))
    }

    #[inline(always)]
    pub(super) fn of(address: IpAddr) -> Self {
        match address {
            IpAddr::V4(v4) => Self::of_ipv4(v4.to_bits()),
            IpAddr::V6(v6) => Self(v6.to_bits()),
        }
    }

    #[inline(always)]
    fn of_socket(address: &SocketAddr) -> Self {
        match address {
            SocketAddr::V4(v4) => Self::of_ipv4(v4.ip().to_bits()),
            SocketAddr::V6(v6) => Self(v6.ip().to_bits()),
        }
    }

    /// For one that is known to be IPv4.
    #[inline(always)]
    pub(super) fn ipv4(self) -> Ipv4Addr {
        Ipv4Addr::from_bits(self.0 as u32)
    }

    #[inline(always)]
    pub(super) fn ipv6(self) -> Ipv6Addr {
        Ipv6Addr::from_bits(self.0)
    }

    #[inline(always)]
    pub(super) fn canonical(self) -> IpAddr {
        if self.0 >> 32 == 0xffff { self.ipv4().into() } else { self.ipv6().into() }
    }
}

impl fmt::Debug for Mapped {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.canonical().fmt(f)
    }
}

/// The ECN bits of an IP header.
#[derive(Clone, Copy, Debug, Default, Eq, Hash, PartialEq)]
pub enum Ecn {
    /// The transport does not use ECN.
    #[default]
    NotEct = 0,
    /// ECT(1).
    Ect1 = 1,
    /// ECT(0).
    Ect0 = 2,
    /// Congestion was met on the way.
    Ce = 3,
}

impl Ecn {
    /// From the type of service or the traffic class.
    #[inline]
    pub(in crate::net) fn of(byte: u8) -> Self {
        match byte & 3 {
            0 => Self::NotEct,
            1 => Self::Ect1,
            2 => Self::Ect0,
            _ => Self::Ce,
        }
    }
}

/// How a datagram came. On an IPv6 socket, IPv4 addresses are in their mapped form.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct Arrival {
    /// Who sent it.
    pub source: SocketAddr,
    /// The address and port that it was sent to.
    pub destination: SocketAddr,
    /// Its DSCP, from 0 to 63.
    pub dscp: u8,
    /// Its ECN bits.
    pub ecn: Ecn,
    /// What was left of its TTL or hop limit.
    pub ttl: u8,
    /// It went to a multicast or broadcast address, which no reply can come from.
    pub(super) to_group: bool,
    /// Its socket has several ports. Otherwise a reply names none, so that any socket can send it.
    pub(super) is_of_range: bool,
}

impl Arrival {
    /// One to write into. Building an arrival elsewhere and moving it costs more than reading the packet.
    pub(super) const BLANK: Self = Self {
        source: SocketAddr::new(IpAddr::V4(Ipv4Addr::UNSPECIFIED), 0),
        destination: SocketAddr::new(IpAddr::V4(Ipv4Addr::UNSPECIFIED), 0),
        dscp: 0,
        ecn: Ecn::NotEct,
        ttl: 0,
        to_group: false,
        is_of_range: false,
    };

    #[inline(always)]
    pub(super) fn set_class(&mut self, class: u8) {
        self.dscp = class >> 2;
        self.ecn = Ecn::of(class);
    }

    #[cfg(feature = "quinn-0_11")]
    pub(in crate::net) fn reply_source(&self) -> Option<IpAddr> {
        if self.to_group { None } else { Some(self.destination.ip()) }
    }

    /// Back to the sender, from the address and port that it wrote to.
    #[inline(always)]
    pub fn reply(&self) -> Departure {
        let mut departure = Departure::to_address(&self.source);
        if !self.to_group {
            departure.fields.source = Mapped::of_socket(&self.destination);
        }
        if self.is_of_range {
            departure.fields.source_port = Some(self.destination.port());
        }
        departure
    }
}

/// How a datagram is to go.
///
/// # Examples
///
/// ```
/// use xskit::net::{Departure, Ecn};
///
/// let plain = Departure::to("192.0.2.7:7777".parse()?);
/// let marked = plain.source("192.0.2.1".parse()?).ecn(Ecn::Ect0).ttl(8);
/// assert_ne!(plain, marked);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[must_use]
pub struct Departure {
    pub(super) address: Mapped,
    pub(super) port: u16,
    flow_info: u32,
    pub(super) fields: Fields,
    /// It is from `send`, which names no address to the kernel.
    pub(super) is_to_peer: bool,
}

/// What a departure chooses besides the address and the port that it goes to.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub(super) struct Fields {
    /// The destination's scope, or `None` if it is given as IPv4.
    scope: Option<u32>,
    source: Mapped,
    pub(super) source_port: Option<u16>,
    dscp: Option<u8>,
    ecn: Ecn,
    pub(super) ttl: Option<u8>,
}

impl Departure {
    /// To `destination`, as the socket would send by itself.
    #[inline(always)]
    pub fn to(destination: SocketAddr) -> Self {
        Self::to_address(&destination)
    }

    #[inline(always)]
    fn to_address(destination: &SocketAddr) -> Self {
        let (scope, flow_info) = match destination {
            SocketAddr::V4(_) => (None, 0),
            SocketAddr::V6(v6) => (Some(v6.scope_id()), v6.flowinfo()),
        };
        Self {
            address: Mapped::of_socket(destination),
            port: destination.port(),
            flow_info,
            fields: Fields { scope, ..Fields::default() },
            is_to_peer: false,
        }
    }

    /// As it was given.
    #[inline(always)]
    pub(super) fn destination(&self) -> SocketAddr {
        let Some(scope) = self.fields.scope else { return (self.address.ipv4(), self.port).into() };
        SocketAddrV6::new(self.address.ipv6(), self.port, self.flow_info, scope).into()
    }

    /// From this one of the host's addresses.
    pub fn source(mut self, address: IpAddr) -> Self {
        self.fields.source = Mapped::of(address);
        self
    }

    /// From this one of the socket's [ports](super::UdpBuilder::last_port), and not its first. With a
    /// port that the socket lacks, sending fails with `AddrNotAvailable`.
    pub fn source_port(mut self, port: u16) -> Self {
        self.fields.source_port = Some(port);
        self
    }

    /// With the low six bits of `dscp` as its DSCP.
    pub fn dscp(mut self, dscp: u8) -> Self {
        self.fields.dscp = Some(dscp & 0x3f);
        self
    }

    /// With these ECN bits. `NotEct` leaves those of the socket's type of service, which usually are 0.
    pub fn ecn(mut self, ecn: Ecn) -> Self {
        self.fields.ecn = ecn;
        self
    }

    /// With this TTL or hop limit.
    pub fn ttl(mut self, hops: u8) -> Self {
        self.fields.ttl = Some(hops);
        self
    }
}

impl Fields {
    /// `None` leaves the choice to the socket.
    #[inline(always)]
    pub(super) fn source(&self) -> Option<IpAddr> {
        let is_any = self.source == Mapped::UNSPECIFIED || self.source == Mapped::of_ipv4(0);
        if is_any { None } else { Some(self.source.canonical()) }
    }

    /// The type of service or traffic class, where that of the socket is `own`.
    #[inline]
    pub(super) fn class(&self, own: u8) -> u8 {
        let ecn = if self.ecn == Ecn::NotEct { own & 3 } else { self.ecn as u8 };
        self.dscp.unwrap_or(own >> 2) << 2 | ecn
    }
}
