//! Dumping the host's links and addresses, and parsing netlink's messages about them.
//!
//! The router and the policy each keep only the facts that they need, so that a change to any other
//! fact is no change to them.

use std::io;
use std::net::IpAddr;

use super::fields::{u32_at, until_zero};
use super::ip_version::IpVersion;
use crate::filter::Prefix;
use crate::sys::netlink::{Dump, LINK_HEADER, attribute, attribute_u32};

/// The index of `lo`.
pub(super) const LOOPBACK: u32 = 1;
/// The length of `struct ifaddrmsg`.
const ADDRESS_HEADER: usize = 8;

/// Shows `each` every link of this thread's network namespace.
pub(super) fn dump_links(mut each: impl FnMut(LinkMessage<'_>)) -> io::Result<()> {
    Dump::start(libc::RTM_GETLINK, &[0; LINK_HEADER])?.read_all(|message| {
        if let Some(link) = LinkMessage::parse(message.body) {
            each(link);
        }
    })
}

/// Every IP address of this thread's network namespace, in the kernel's order.
pub(super) fn dump_addresses() -> io::Result<Vec<AddressMessage>> {
    let mut addresses = Vec::new();
    Dump::start(libc::RTM_GETADDR, &[0; ADDRESS_HEADER])?
        .read_all(|message| addresses.extend(AddressMessage::parse(message.body)))?;
    Ok(addresses)
}

/// The body of an `RTM_NEWLINK` or `RTM_DELLINK`.
#[derive(Clone, Copy)]
pub(super) struct LinkMessage<'a> {
    pub(super) index: u32,
    pub(super) name: &'a [u8],
    pub(super) mtu: u32,
    is_ethernet: bool,
    /// `IFF_` bits.
    flags: u32,
    attributes: &'a [u8],
}

impl<'a> LinkMessage<'a> {
    /// `None` unless the message describes the link itself. A bridge tells of its ports in a family of
    /// its own, and Wi-Fi events have no MTU.
    pub(super) fn parse(body: &'a [u8]) -> Option<Self> {
        let (header, attributes) = body.split_first_chunk::<LINK_HEADER>()?;
        if header[0] != libc::AF_UNSPEC as u8 {
            return None;
        }
        Some(Self {
            index: u32_at(header, 4)?,
            name: until_zero(attribute(attributes, libc::IFLA_IFNAME)?),
            mtu: attribute_u32(attributes, libc::IFLA_MTU)?,
            is_ethernet: header[2..4] == libc::ARPHRD_ETHER.to_ne_bytes(),
            flags: u32_at(header, 8)?,
            attributes,
        })
    }

    pub(super) fn is_up(&self) -> bool {
        self.flags & libc::IFF_UP as u32 != 0
    }

    pub(super) fn has_carrier(&self) -> bool {
        self.flags & libc::IFF_LOWER_UP as u32 != 0
    }

    #[cfg(feature = "udp")]
    pub(super) fn alias(&self) -> Option<&'a [u8]> {
        attribute(self.attributes, libc::IFLA_IFALIAS).map(until_zero)
    }

    /// How often the carrier has come or gone.
    pub(super) fn carrier_changes(&self) -> Option<u32> {
        attribute_u32(self.attributes, libc::IFLA_CARRIER_CHANGES)
    }

    /// `None` unless the link is Ethernet.
    pub(super) fn mac(&self) -> Option<[u8; 6]> {
        if !self.is_ethernet {
            return None;
        }
        attribute(self.attributes, libc::IFLA_ADDRESS)?.try_into().ok()
    }

    /// Such as `bridge` or `vrf`. It is empty for a NIC.
    pub(super) fn kind(&self) -> &'a [u8] {
        self.link_info(libc::IFLA_INFO_KIND)
    }

    /// The kind of the link's master. It is empty if there is no master.
    pub(super) fn master_kind(&self) -> &'a [u8] {
        self.link_info(libc::IFLA_INFO_SLAVE_KIND)
    }

    fn link_info(&self, kind: u16) -> &'a [u8] {
        let info = attribute(self.attributes, libc::IFLA_LINKINFO).unwrap_or_default();
        until_zero(attribute(info, kind).unwrap_or_default())
    }

    /// The index of the bond, bridge or VRF that the link belongs to.
    #[cfg(feature = "udp")]
    pub(super) fn master(&self) -> Option<u32> {
        attribute_u32(self.attributes, libc::IFLA_MASTER)
    }

    /// The index of the link that a VLAN or macvlan device sits on.
    #[cfg(feature = "udp")]
    pub(super) fn parent(&self) -> Option<u32> {
        // In these two cases `IFLA_LINK` names a peer, or an index in another namespace.
        let has_peer = matches!(self.kind(), b"veth" | b"netkit");
        if has_peer || attribute(self.attributes, libc::IFLA_LINK_NETNSID).is_some() {
            return None;
        }
        attribute_u32(self.attributes, libc::IFLA_LINK)
    }

    /// One of the link's sysctls, by its position in the array that `linux/ip.h` or `linux/ipv6.h` numbers.
    pub(super) fn setting(&self, version: IpVersion, position: usize) -> Option<u32> {
        const IFLA_INET_CONF: u16 = 1;
        const IFLA_INET6_CONF: u16 = 2;
        let by_family = attribute(self.attributes, libc::IFLA_AF_SPEC)?;
        let of_family = attribute(by_family, version.family().into())?;
        let settings = match version {
            IpVersion::V4 => attribute(of_family, IFLA_INET_CONF)?,
            IpVersion::V6 => attribute(of_family, IFLA_INET6_CONF)?,
        };
        u32_at(settings, 4 * position)
    }
}

/// The body of an `RTM_NEWADDR` or `RTM_DELADDR`.
#[derive(Clone, Copy)]
pub(super) struct AddressMessage {
    /// The index of the link that has the address.
    pub(super) link: u32,
    pub(super) address: IpAddr,
    /// The network of the address, or on a point-to-point link that of the peer.
    pub(super) network: Option<Prefix>,
    /// An `RT_SCOPE_` value.
    pub(super) scope: u8,
    /// `IFA_F_` bits.
    pub(super) flags: u32,
}

impl AddressMessage {
    /// `None` unless it is about an IP address.
    pub(super) fn parse(body: &[u8]) -> Option<Self> {
        let (header, attributes) = body.split_first_chunk::<ADDRESS_HEADER>()?;
        let &[family, bits, flags, scope, ..] = header;
        IpVersion::of_family(family)?;
        // Where there is an `IFA_LOCAL`, `IFA_ADDRESS` may be the peer's.
        let peer = attribute(attributes, libc::IFA_ADDRESS);
        let own = attribute(attributes, libc::IFA_LOCAL).or(peer)?;
        Some(Self {
            link: u32_at(header, 4)?,
            address: parse_address(own)?,
            network: peer.and_then(|peer| parse_prefix(peer, bits)),
            scope,
            flags: flags.into(),
        })
    }
}

/// The IP address in an attribute of 4 or 16 bytes.
pub(super) fn parse_address(bytes: &[u8]) -> Option<IpAddr> {
    if let Ok(octets) = <[u8; 4]>::try_from(bytes) {
        return Some(octets.into());
    }
    let octets = <[u8; 16]>::try_from(bytes).ok()?;
    Some(octets.into())
}

pub(super) fn parse_prefix(bytes: &[u8], bits: u8) -> Option<Prefix> {
    Prefix::new(parse_address(bytes)?, bits).ok()
}

/// Whether `address` means nothing without an interface. IPv4's 169.254.0.0/16 is routed like any other.
#[inline]
pub(super) fn is_link_local(address: IpAddr) -> bool {
    matches!(address, IpAddr::V6(v6) if v6.is_unicast_link_local())
}
