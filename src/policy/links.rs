//! The interfaces that a socket's packets cross, and the host's addresses.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::IpAddr;

use super::rules::Place;
use crate::route::{is_link_local, parse_ip};
use crate::sys::netlink::{self, Dump, LINK_HEADER, attribute, attribute_u32, u32_at};

/// The length of `struct ifaddrmsg`.
const ADDRESS_HEADER: usize = 8;
/// The index of `lo`.
const LOOPBACK: u32 = 1;

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Link {
    pub(super) index: u32,
    pub(super) name: Vec<u8>,
    kind: Vec<u8>,
    master: Option<u32>,
    /// What a VLAN or macvlan device sits on.
    parent: Option<u32>,
}

/// An interface with a fast path.
#[derive(Debug, PartialEq)]
pub(super) struct Interface {
    pub(super) link: Link,
    /// Its members or ports, the devices below it, and its VRF.
    pub(super) related: Vec<Link>,
}

#[derive(Debug, Default, PartialEq)]
pub(super) struct Links {
    pub(super) interfaces: Vec<Interface>,
    /// Each with the index of its link.
    addresses: Vec<(u32, IpAddr)>,
}

impl Interface {
    pub(super) fn all_links(&self) -> impl Iterator<Item = &Link> {
        std::iter::once(&self.link).chain(&self.related)
    }

    pub(super) fn crosses_bridge(&self) -> bool {
        self.all_links().any(|link| link.kind == b"bridge")
    }

    /// Whether the rules at `place` see this interface as that of the packet, and never a related one.
    pub(super) fn is_named_at(&self, place: &Place) -> bool {
        match place {
            Place::Devices(names) => !self.related.iter().any(|link| link.is_among(names)),
            Place::Bridge => false,
            // In a VRF they run a second time, with the name of the VRF.
            _ => self.link.master.is_none(),
        }
    }
}

impl Links {
    /// For the interfaces with these indices. One that is gone is left out.
    pub(super) fn read(indices: &BTreeSet<u32>) -> io::Result<Self> {
        let mut all = BTreeMap::new();
        Dump::start(libc::RTM_GETLINK, &[0; LINK_HEADER])?.read_all(|message| {
            all.extend(Link::parse(message.body).map(|link| (link.index, link)));
        })?;
        let mut links = Self::default();
        for &index in indices {
            // A dump passes over some links while others come and go, so each is asked for by itself.
            match netlink::link(index, None) {
                Ok(body) => {
                    links.interfaces.extend(Link::parse(&body).map(|link| stack_of(&link, &all)))
                }
                Err(error) if error.raw_os_error() == Some(libc::ENODEV) => {}
                Err(error) => return Err(error),
            }
        }
        Dump::start(libc::RTM_GETADDR, &[0; ADDRESS_HEADER])?
            .read_all(|message| links.addresses.extend(parse_address(message.body)))?;
        Ok(links)
    }

    /// Whether the host has an address on another link than `interface` and `lo`, by which it may route.
    pub(super) fn has_other_routed_link(&self, interface: &Interface) -> bool {
        let is_other = |index| index != LOOPBACK && index != interface.link.index;
        self.addresses.iter().any(|&(index, address)| is_other(index) && !is_link_local(address))
    }

    /// Whether `address` belongs to a link that is neither `lo` nor one of the interfaces.
    pub(super) fn is_on_other_link(&self, address: IpAddr) -> bool {
        let mut holders = self.addresses.iter().filter(|&&(_, own)| own == address);
        holders.any(|&(index, _)| index != LOOPBACK && !self.is_interface(index))
    }

    fn is_interface(&self, index: u32) -> bool {
        self.interfaces.iter().any(|interface| interface.link.index == index)
    }

    /// The addresses that datagrams on the fast path can have. The first list has those of the
    /// interfaces and of `lo`, and the second those of other links.
    pub(super) fn addresses(&self) -> (Vec<IpAddr>, Vec<IpAddr>) {
        let mut own = Vec::new();
        let mut others = Vec::new();
        for &(index, address) in &self.addresses {
            if self.is_interface(index) {
                own.push(address);
            } else if !address.is_loopback() && !is_link_local(address) {
                if index == LOOPBACK { own.push(address) } else { others.push(address) }
            }
        }
        (own, others)
    }
}

fn stack_of(top: &Link, all: &BTreeMap<u32, Link>) -> Interface {
    let mut related = Vec::from_iter(top.master.and_then(|master| all.get(&master)).cloned());
    let mut seen = BTreeSet::from([top.index]);
    let mut uppers = vec![top];
    while let Some(upper) = uppers.pop() {
        for link in all.values() {
            let is_below = link.master == Some(upper.index) || upper.parent == Some(link.index);
            if is_below && seen.insert(link.index) {
                related.push(link.clone());
                uppers.push(link);
            }
        }
    }
    Interface { link: top.clone(), related }
}

impl Link {
    fn parse(body: &[u8]) -> Option<Self> {
        let list = body.get(LINK_HEADER..)?;
        let info = attribute(list, libc::IFLA_LINKINFO).unwrap_or_default();
        let kind = netlink::until_zero(attribute(info, libc::IFLA_INFO_KIND).unwrap_or_default());
        // For these `IFLA_LINK` names a peer, or an index in another namespace.
        let has_no_parent = matches!(kind, b"veth" | b"netkit")
            || attribute(list, libc::IFLA_LINK_NETNSID).is_some();
        Some(Self {
            index: u32_at(body, 4)?,
            name: netlink::until_zero(attribute(list, libc::IFLA_IFNAME)?).to_vec(),
            kind: kind.to_vec(),
            master: attribute_u32(list, libc::IFLA_MASTER),
            parent: attribute_u32(list, libc::IFLA_LINK).filter(|_| !has_no_parent),
        })
    }

    /// `names` are those of a [`Place::Devices`].
    pub(super) fn is_among(&self, names: &[Vec<u8>]) -> bool {
        let own = [&self.name[..], &[0]].concat();
        names.iter().any(|name| own.starts_with(name))
    }

    pub(super) fn display_name(&self) -> std::borrow::Cow<'_, str> {
        String::from_utf8_lossy(&self.name)
    }
}

fn parse_address(body: &[u8]) -> Option<(u32, IpAddr)> {
    let list = body.get(ADDRESS_HEADER..)?;
    let bytes = attribute(list, libc::IFA_LOCAL).or(attribute(list, libc::IFA_ADDRESS))?;
    if !matches!(i32::from(body[0]), libc::AF_INET | libc::AF_INET6) {
        return None;
    }
    Some((u32_at(body, 4)?, parse_ip(bytes)?))
}
