//! How a datagram came, and how one is to go: its addresses and the fields of its IP header.

use std::net::{IpAddr, SocketAddr};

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
    pub(in crate::net) fn of(byte: u8) -> Self {
        [Self::NotEct, Self::Ect1, Self::Ect0, Self::Ce][usize::from(byte & 3)]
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
    #[inline]
    pub(super) fn new(source: SocketAddr, destination: SocketAddr, class: u8, ttl: u8) -> Self {
        Self {
            source,
            destination,
            dscp: class >> 2,
            ecn: Ecn::of(class),
            ttl,
            to_group: false,
            is_of_range: false,
        }
    }

    pub(super) fn set_class(&mut self, class: u8) {
        self.dscp = class >> 2;
        self.ecn = Ecn::of(class);
    }

    #[inline]
    pub(in crate::net) fn reply_source(&self) -> Option<IpAddr> {
        if self.to_group { None } else { Some(self.destination.ip()) }
    }

    /// Back to the sender, from the address and port that it wrote to.
    #[inline]
    pub fn reply(&self) -> Departure {
        let source = self.reply_source();
        let source_port = if self.is_of_range { Some(self.destination.port()) } else { None };
        let fields = Fields { source, source_port, ..Fields::default() };
        Departure { fields, ..Departure::to(self.source) }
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
    pub(super) destination: SocketAddr,
    pub(super) fields: Fields,
    /// It is from `send`, which names no address to the kernel.
    pub(super) is_to_peer: bool,
}

/// What a departure chooses besides its destination.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub(super) struct Fields {
    pub(super) source: Option<IpAddr>,
    pub(super) source_port: Option<u16>,
    dscp: Option<u8>,
    ecn: Ecn,
    pub(super) ttl: Option<u8>,
}

impl Departure {
    /// To `destination`, as the socket would send by itself.
    #[inline]
    pub fn to(destination: SocketAddr) -> Self {
        Self { destination, fields: Fields::default(), is_to_peer: false }
    }

    /// From this one of the host's addresses.
    pub fn source(mut self, address: IpAddr) -> Self {
        self.fields.source = Some(address);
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
    /// The type of service or traffic class, where that of the socket is `own`.
    #[inline]
    pub(super) fn class(&self, own: u8) -> u8 {
        let ecn = if self.ecn == Ecn::NotEct { own & 3 } else { self.ecn as u8 };
        self.dscp.unwrap_or(own >> 2) << 2 | ecn
    }
}
