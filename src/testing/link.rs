//! One interface in a private namespace.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use netlink_packet_core::{NLM_F_CREATE, NLM_F_REPLACE};
use netlink_packet_route::address::{AddressAttribute, AddressHeaderFlags, AddressMessage};
use netlink_packet_route::link::{LinkAttribute, LinkFlags, LinkMessage};
use netlink_packet_route::neighbour::{
    NeighbourAddress, NeighbourAttribute, NeighbourMessage, NeighbourState,
};
use netlink_packet_route::{AddressFamily, RouteNetlinkMessage};

use super::Namespace;
use crate::device::Device;
use crate::error::{Error, Result};
use crate::packet::udp::Endpoint;
use crate::retry;
use crate::sys::ethtool::Ethtool;
use crate::sys::netlink::{self, LINK_HEADER};

const OPERATION: &str = "configure a test interface";
/// How long the kernel gets for what it does in the background.
pub(super) const LINK_WAIT: Duration = Duration::from_secs(5);

/// One end of a test link: of a [`VethPair`](super::VethPair), or a NIC set aside for tests. Its
/// methods work from any namespace.
///
/// ```no_run
/// let veth = xskit::testing::VethPair::builder().build()?;
/// veth.far().set_up(false)?; // Pulls the cable.
/// assert!(!veth.near().device()?.has_carrier());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
pub struct Link {
    pub(super) namespace: Namespace,
    name: String,
    mac: [u8; 6],
    ipv4: Ipv4Addr,
    ipv6: Ipv6Addr,
}

impl Link {
    /// An interface yet to be made, with addresses that end in `host` and come from the ranges
    /// reserved for benchmarks.
    pub(super) fn planned(namespace: Namespace, name: &str, host: u8) -> Self {
        Self {
            namespace,
            name: name.to_owned(),
            mac: [0x02, 0, 0, 0, 0, host],
            ipv4: Ipv4Addr::new(198, 18, 0, host),
            ipv6: Ipv6Addr::new(0x2001, 2, 0, 0, 0, 0, 0, host.into()),
        }
    }

    /// An interface that is already in `namespace`, with the first addresses that it has. One that
    /// it lacks reads as all zeros.
    ///
    /// # Errors
    ///
    /// As for [`Device::query`].
    pub fn existing(namespace: Namespace, name: &str) -> Result<Self> {
        let device = namespace.run(|| Device::query(name))??;
        let mut ipv4 = Ipv4Addr::UNSPECIFIED;
        let mut ipv6 = Ipv6Addr::UNSPECIFIED;
        // Backwards, so that the first of each family is the one that stays.
        for address in namespace.run(|| device.addresses())??.into_iter().rev() {
            match address {
                IpAddr::V4(address) => ipv4 = address,
                IpAddr::V6(address) => ipv6 = address,
            }
        }
        Ok(Self {
            namespace,
            name: name.to_owned(),
            mac: device.mac().unwrap_or_default(),
            ipv4,
            ipv6,
        })
    }

    /// The namespace that the interface is in.
    pub fn namespace(&self) -> &Namespace {
        &self.namespace
    }

    /// The interface's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its Ethernet address.
    pub fn mac(&self) -> [u8; 6] {
        self.mac
    }

    /// Its IPv4 address.
    pub fn ipv4(&self) -> Ipv4Addr {
        self.ipv4
    }

    /// Its IPv6 address. On a veth pair it is assigned only if that was built
    /// [with IPv6](super::VethBuilder::ipv6).
    pub fn ipv6(&self) -> Ipv6Addr {
        self.ipv6
    }

    /// This end of an IPv4 flow on `port`, for [`udp::build`](crate::packet::udp::build).
    pub fn endpoint(&self, port: u16) -> Endpoint {
        Endpoint { mac: self.mac(), address: SocketAddr::new(self.ipv4().into(), port) }
    }

    /// Switches the interface on or off. Off takes the carrier from the other end, and makes the
    /// kernel forget this end's neighbour, which it then learns by ARP.
    ///
    /// # Errors
    ///
    /// If the kernel refuses, for example because the interface was deleted.
    pub fn set_up(&self, up: bool) -> Result<()> {
        let mut message = self.message();
        message.header.change_mask = LinkFlags::Up;
        message.header.flags.set(LinkFlags::Up, up);
        self.request(RouteNetlinkMessage::SetLink(message), 0)
    }

    /// Changes the MTU.
    ///
    /// # Errors
    ///
    /// As for [`set_up`](Self::set_up).
    pub fn set_mtu(&self, mtu: u32) -> Result<()> {
        let mut message = self.message();
        message.attributes.push(LinkAttribute::Mtu(mtu));
        self.request(RouteNetlinkMessage::SetLink(message), 0)
    }

    /// Deletes the interface, and with it the other end.
    ///
    /// # Errors
    ///
    /// As for [`set_up`](Self::set_up).
    pub fn delete(&self) -> Result<()> {
        self.request(RouteNetlinkMessage::DelLink(self.message()), 0)
    }

    /// The interface's facts now.
    ///
    /// # Errors
    ///
    /// As for [`Device::query`].
    pub fn device(&self) -> Result<Device> {
        self.namespace.run(|| Device::query(&self.name))?
    }

    /// How many packets the interface has received. On veth, what XDP takes is counted too.
    ///
    /// # Errors
    ///
    /// As for [`set_up`](Self::set_up).
    pub fn received_packets(&self) -> Result<u64> {
        let answer = self.query("count packets")?;
        let counters =
            answer.get(LINK_HEADER..).and_then(|list| netlink::attribute(list, libc::IFLA_STATS64));
        // `rx_packets` is the first field of `struct rtnl_link_stats64`.
        Ok(counters.and_then(<[u8]>::first_chunk).map_or(0, |&first| u64::from_ne_bytes(first)))
    }

    /// Whether the kernel has noticed the carrier, and sends its own traffic over the link.
    pub(super) fn is_running(&self) -> Result<bool> {
        // The third word of `struct ifinfomsg` has the flags.
        let answer = self.query(OPERATION)?;
        let (words, _) = answer.as_chunks::<4>();
        let flags = words.get(2).copied().map(u32::from_ne_bytes);
        Ok(flags.is_some_and(|flags| flags & libc::IFF_RUNNING as u32 != 0))
    }

    /// The kernel's `struct ifinfomsg` for the interface, and then its attributes.
    fn query(&self, operation: &'static str) -> Result<Vec<u8>> {
        let request = RouteNetlinkMessage::GetLink(self.message());
        let answer = self.namespace.run(|| netlink::route(request, 0))?;
        answer.map_err(|error| Error::io(operation, &error).on(&self.name))
    }

    pub(super) fn message(&self) -> LinkMessage {
        let mut message = LinkMessage::default();
        message.attributes.push(LinkAttribute::IfName(self.name.clone()));
        message
    }

    pub(super) fn request(&self, message: RouteNetlinkMessage, flags: u16) -> Result<()> {
        let answer = self.namespace.run(|| netlink::route(message, flags))?;
        answer.map(drop).map_err(|error| Error::io(OPERATION, &error).on(&self.name))
    }

    pub(super) fn finish_checksums(&self) -> Result<()> {
        let done = self.namespace.run(|| Ethtool::open(&self.name)?.disable_tx_checksums())?;
        done.map_err(|errno| Error::os(OPERATION, errno).on(&self.name))
    }

    /// Switching it off keeps the kernel's own IPv6 chatter out of packet counts.
    pub(super) fn set_ipv6(&self, on: bool) -> Result<()> {
        let setting = format!("/proc/sys/net/ipv6/conf/{}/disable_ipv6", self.name);
        match self.namespace.run(|| std::fs::write(setting, if on { "0" } else { "1" }))? {
            Err(error) if error.kind() != std::io::ErrorKind::NotFound => {
                Err(Error::io(OPERATION, &error).on(&self.name))
            }
            _ => Ok(()),
        }
    }

    /// Assigns an address, in a network of 24 or 64 bits. It can receive once this returns.
    ///
    /// # Errors
    ///
    /// As for [`set_up`](Self::set_up).
    pub fn add_address(&self, own: IpAddr) -> Result<()> {
        self.add_address_in(own, if own.is_ipv4() { 24 } else { 64 })
    }

    fn add_address_in(&self, own: IpAddr, network_bits: u8) -> Result<()> {
        let mut address = AddressMessage::default();
        address.header.family = family_of(own);
        address.header.prefix_len = network_bits;
        address.header.flags = AddressHeaderFlags::Nodad;
        address.header.index = self.device()?.index();
        address.attributes = vec![AddressAttribute::Local(own), AddressAttribute::Address(own)];
        self.request(RouteNetlinkMessage::NewAddress(address), NLM_F_CREATE)?;
        match own {
            IpAddr::V4(_) => Ok(()),
            IpAddr::V6(own) => self.wait_for_local_route(own),
        }
    }

    /// The kernel adds the route to an IPv6 address from a work queue, and drops what arrives before that.
    fn wait_for_local_route(&self, own: Ipv6Addr) -> Result<()> {
        // A line begins with the destination and the length of its prefix, both in hexadecimal.
        let start = format!("{:032x} 80", own.to_bits());
        let has_route = || {
            let routes = std::fs::read_to_string("/proc/thread-self/net/ipv6_route")?;
            Ok(routes.lines().any(|line| line.starts_with(&start)))
        };
        let wait = || retry::until(LINK_WAIT, has_route, |found| !matches!(found, Ok(false)));
        let found: std::io::Result<bool> = self.namespace.run(wait)?;
        found.map(drop).map_err(|error| Error::io(OPERATION, &error).on(&self.name))
    }

    /// Tells the kernel that `peer` is at `mac`, so that it sends no ARP or neighbour solicitation
    /// for it.
    ///
    /// # Errors
    ///
    /// As for [`set_up`](Self::set_up).
    pub fn set_neighbour(&self, peer: IpAddr, mac: [u8; 6]) -> Result<()> {
        let (family, peer) = match peer {
            IpAddr::V4(peer) => (AddressFamily::Inet, NeighbourAddress::Inet(peer)),
            IpAddr::V6(peer) => (AddressFamily::Inet6, NeighbourAddress::Inet6(peer)),
        };
        let mut neighbour = NeighbourMessage::default();
        neighbour.header.family = family;
        neighbour.header.ifindex = self.device()?.index();
        neighbour.header.state = NeighbourState::Permanent;
        neighbour.attributes = vec![
            NeighbourAttribute::Destination(peer),
            NeighbourAttribute::LinkLayerAddress(mac.to_vec()),
        ];
        self.request(RouteNetlinkMessage::NewNeighbour(neighbour), NLM_F_CREATE | NLM_F_REPLACE)
    }
}

/// What makes the host of a bench.
#[cfg(feature = "criterion-0_8")]
impl Link {
    /// This value, and its clones, go on giving the earlier address.
    pub(super) fn set_mac(&self, mac: [u8; 6]) -> Result<()> {
        let mut message = self.message();
        message.attributes.push(LinkAttribute::Address(mac.to_vec()));
        self.request(RouteNetlinkMessage::SetLink(message), 0)
    }

    /// Assigns an address that has no network around it.
    pub(super) fn add_lone_address(&self, own: IpAddr) -> Result<()> {
        self.add_address_in(own, if own.is_ipv4() { 32 } else { 128 })
    }

    /// `gateway` need not be in a network of this link.
    pub(super) fn add_default_route(&self, gateway: IpAddr) -> Result<()> {
        use netlink_packet_route::route::{RouteAttribute, RouteFlags, RouteMessage, RouteType};

        let mut route = RouteMessage::default();
        route.header.address_family = family_of(gateway);
        route.header.table = libc::RT_TABLE_MAIN;
        route.header.kind = RouteType::Unicast;
        route.header.flags = RouteFlags::Onlink;
        route.attributes.push(RouteAttribute::Oif(self.device()?.index()));
        route.attributes.push(RouteAttribute::Gateway(gateway.into()));
        self.request(RouteNetlinkMessage::NewRoute(route), NLM_F_CREATE)
    }
}

fn family_of(address: IpAddr) -> AddressFamily {
    if address.is_ipv4() { AddressFamily::Inet } else { AddressFamily::Inet6 }
}
