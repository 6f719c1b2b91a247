//! The interfaces that a socket's packets cross, and the host's addresses.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::IpAddr;
use std::sync::Arc;

use super::rules::HookPlace;
use crate::host::links::{self, LOOPBACK, LinkMessage, is_link_local};
use crate::sys::netlink;

/// A link that a socket's packets cross, or may.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct CrossedLink {
    pub(super) index: u32,
    pub(super) name: Vec<u8>,
    kind: Vec<u8>,
    master: Option<u32>,
    /// What a VLAN or macvlan device sits on.
    parent: Option<u32>,
}

/// An interface with a fast path.
#[derive(Debug, PartialEq)]
pub(super) struct FastPathInterface {
    pub(super) link: CrossedLink,
    /// Its members or ports, the devices below it, and its VRF.
    pub(super) related: Vec<CrossedLink>,
}

/// A socket's interfaces, and where the host's addresses are.
#[derive(Debug, Default, PartialEq)]
pub(super) struct LinkLayout {
    pub(super) interfaces: Vec<FastPathInterface>,
    /// The host's addresses, each with the index of its link.
    addresses: Arc<[(u32, IpAddr)]>,
}

/// Every link and address of the host, from which each [`LinkLayout`] is made.
#[derive(Debug)]
pub(super) struct HostLinks {
    all: BTreeMap<u32, CrossedLink>,
    addresses: Arc<[(u32, IpAddr)]>,
}

impl FastPathInterface {
    pub(super) fn all_links(&self) -> impl Iterator<Item = &CrossedLink> {
        std::iter::once(&self.link).chain(&self.related)
    }

    pub(super) fn crosses_bridge(&self) -> bool {
        self.all_links().any(|link| link.kind == b"bridge")
    }

    /// Whether the rules at `place` see this interface as that of the packet, and never a related one.
    pub(super) fn is_named_at(&self, place: &HookPlace) -> bool {
        match place {
            HookPlace::Devices(names) => !self.related.iter().any(|link| link.is_among(names)),
            HookPlace::Bridge => false,
            // In a VRF the rules run a second time, with the name of the VRF.
            _ => self.link.master.is_none(),
        }
    }
}

impl HostLinks {
    pub(super) fn read() -> io::Result<Self> {
        let mut all = BTreeMap::new();
        links::dump_links(|message| {
            all.insert(message.index, CrossedLink::of(message));
        })?;
        let addresses = links::dump_addresses()?;
        let addresses = addresses.iter().map(|message| (message.link, message.address)).collect();
        Ok(Self { all, addresses })
    }
}

impl LinkLayout {
    /// For the interfaces with these indices. One that is gone is left out.
    pub(super) fn read(host: &HostLinks, indices: &[u32]) -> io::Result<Self> {
        let mut interfaces = Vec::new();
        for &index in indices {
            // A dump passes over some links while others come and go, so each is asked for by itself.
            let body = match netlink::link(index, None) {
                Ok(body) => body,
                Err(error) if error.raw_os_error() == Some(libc::ENODEV) => continue,
                Err(error) => return Err(error),
            };
            if let Some(message) = LinkMessage::parse(&body) {
                interfaces.push(with_related_links(&CrossedLink::of(message), &host.all));
            }
        }
        Ok(Self { interfaces, addresses: Arc::clone(&host.addresses) })
    }

    pub(super) fn address_count(&self) -> usize {
        self.addresses.len()
    }

    /// Whether the host has an address on another link than `interface` and `lo`, by which it may route.
    pub(super) fn has_other_routed_link(&self, interface: &FastPathInterface) -> bool {
        let is_other = |index| index != LOOPBACK && index != interface.link.index;
        self.addresses.iter().any(|&(index, address)| is_other(index) && !is_link_local(address))
    }

    /// Whether `address` belongs to a link that is neither `lo` nor one of the interfaces.
    pub(super) fn is_on_other_link(&self, address: IpAddr) -> bool {
        let mut entries = self.addresses.iter().filter(|&&(_, own)| own == address);
        entries.any(|&(index, _)| index != LOOPBACK && !self.is_interface(index))
    }

    fn is_interface(&self, index: u32) -> bool {
        self.interfaces.iter().any(|interface| interface.link.index == index)
    }

    /// The addresses that datagrams on the fast path can have. The first list has those of the
    /// interfaces and of `lo`, and the second those of other links.
    pub(super) fn addresses(&self) -> (Vec<IpAddr>, Vec<IpAddr>) {
        let mut own = Vec::new();
        let mut others = Vec::new();
        for &(index, address) in self.addresses.iter() {
            if self.is_interface(index) {
                own.push(address);
            } else if !address.is_loopback() && !is_link_local(address) {
                if index == LOOPBACK { own.push(address) } else { others.push(address) }
            }
        }
        (own, others)
    }
}

#[cfg(test)]
impl LinkLayout {
    /// Plain interfaces with these indices, each named `eth` and its index.
    pub(super) fn made_up(indices: &[u32], addresses: &[(u32, IpAddr)]) -> Self {
        let mut interfaces = Vec::new();
        for &index in indices {
            let name = format!("eth{index}").into_bytes();
            let link = CrossedLink { index, name, kind: Vec::new(), master: None, parent: None };
            interfaces.push(FastPathInterface { link, related: Vec::new() });
        }
        Self { interfaces, addresses: addresses.into() }
    }
}

/// Finds the master of `top`, and every link below `top`.
fn with_related_links(top: &CrossedLink, all: &BTreeMap<u32, CrossedLink>) -> FastPathInterface {
    let mut related = Vec::new();
    if let Some(master) = top.master.and_then(|index| all.get(&index)) {
        related.push(master.clone());
    }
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
    FastPathInterface { link: top.clone(), related }
}

impl CrossedLink {
    fn of(message: LinkMessage<'_>) -> Self {
        Self {
            index: message.index,
            name: message.name.to_vec(),
            kind: message.kind().to_vec(),
            master: message.master(),
            parent: message.parent(),
        }
    }

    /// Whether the link has one of `names`, which are from a [`HookPlace::Devices`].
    pub(super) fn is_among(&self, names: &[Vec<u8>]) -> bool {
        let own = [&self.name[..], &[0]].concat();
        names.iter().any(|name| own.starts_with(name))
    }

    pub(super) fn display_name(&self) -> std::borrow::Cow<'_, str> {
        String::from_utf8_lossy(&self.name)
    }
}
