//! The host's links and addresses, and the sysctls that shape its packets.

use std::net::IpAddr;
use std::{fs, io};

use foldhash::{HashMap, HashSet};

use super::message::{self, HEADER};
use super::multipath::HashSettings;
use super::reach::ReachFinder;
use crate::filter::Prefix;
use crate::host::fields::u32_at;
use crate::host::ip_version::{IpVersion, PerVersion};
use crate::host::links::{self, AddressMessage, LinkMessage, is_link_local, parse_prefix};
use crate::sys::netlink::{attribute, attribute_u32};

const RTM_GETADDRLABEL: u16 = 74;

/// The positions of a link's IPv4 sysctls. Each is one less than its `IPV4_DEVCONF_` number.
mod ipv4_conf {
    pub const FORWARDING: usize = 0;
    pub const RP_FILTER: usize = 7;
    pub const SRC_VALID_MARK: usize = 23;
    pub const ROUTE_LOCALNET: usize = 25;
}

/// The positions of a link's IPv6 sysctls, which are their `DEVCONF_` numbers.
mod ipv6_conf {
    pub const FORWARDING: usize = 0;
    pub const HOP_LIMIT: usize = 1;
    pub const MTU: usize = 2;
    pub const USE_TEMPADDR: usize = 10;
    pub const DISABLE_IPV6: usize = 26;
    pub const USE_OPTIMISTIC: usize = 34;
    pub const USE_OIF_ADDRS_ONLY: usize = 37;
}

/// What routing needs to know of a link.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct LinkConfig {
    pub(super) name: Vec<u8>,
    /// `None` unless it is Ethernet.
    pub(crate) mac: Option<[u8; 6]>,
    pub(crate) mtu: u32,
    /// It is up, and has a carrier.
    pub(super) is_running: bool,
    /// It is a VRF, or belongs to one.
    pub(super) is_in_vrf: bool,
    pub(super) forwards: PerVersion<bool>,
    /// The setting in force: 0 is off, 1 strict and 2 loose.
    pub(crate) rp_filter: u32,
    /// Whether the check of the reverse path uses a packet's mark.
    pub(super) src_valid_mark: bool,
    pub(super) route_localnet: bool,
    /// `None` if it has IPv6 off.
    pub(super) ipv6: Option<Ipv6Config>,
    /// In the kernel's order, which decides between equally good sources.
    pub(super) addresses: Vec<LinkAddress>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Ipv6Config {
    pub(super) hop_limit: u8,
    /// A sysctl or a router advertisement can set it below the link's MTU.
    pub(super) mtu: u32,
    pub(super) prefers_temporary: bool,
    pub(super) uses_optimistic: bool,
    pub(super) uses_own_addresses_only: bool,
}

/// An address that has passed duplicate address detection, or need not.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct LinkAddress {
    pub(super) own: IpAddr,
    /// On a point-to-point link it is the peer's network.
    pub(super) network: Prefix,
    /// An `RT_SCOPE_` value.
    pub(super) scope: u8,
    /// `IFA_F_` bits.
    flags: u32,
    pub(super) label: Option<u32>,
}

/// An entry of `ip addrlabel`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct AddressLabel {
    pub(super) prefix: Prefix,
    /// 0 for any.
    pub(super) interface: u32,
    pub(super) label: u32,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct HostConfig {
    pub(super) links: HashMap<u32, LinkConfig>,
    /// The indices of the links that have an address, lowest first.
    pub(super) links_with_addresses: Vec<u32>,
    /// What a packet on any link may have as its source: no loopback or link-local address, and
    /// no address of a VRF.
    pub(super) addresses: HashSet<IpAddr>,
    /// Longest prefix first.
    pub(super) labels: Vec<AddressLabel>,
    /// The TTL that a socket reports when it has none of its own: for IPv4, then IPv6.
    pub(crate) default_ttl: [u8; 2],
    pub(crate) auto_flowlabels: u32,
    pub(crate) flowlabel_state_ranges: bool,
    pub(super) multipath_hash: PerVersion<Option<HashSettings>>,
    all_rp_filter: u32,
    all_src_valid_mark: bool,
}

impl Default for HostConfig {
    fn default() -> Self {
        Self {
            links: HashMap::default(),
            links_with_addresses: Vec::new(),
            addresses: HashSet::default(),
            labels: Vec::new(),
            default_ttl: [64; 2],
            auto_flowlabels: 1,
            flowlabel_state_ranges: false,
            multipath_hash: PerVersion::default(),
            all_rp_filter: 0,
            all_src_valid_mark: false,
        }
    }
}

impl HostConfig {
    /// Reads everything anew. A sysctl that is out of reach, as after a `chroot`, keeps its value.
    pub(super) fn read_again(&self) -> io::Result<Self> {
        let mut host = Self {
            default_ttl: [
                sysctl("ipv4/ip_default_ttl").unwrap_or(self.default_ttl[0]),
                sysctl("ipv6/conf/all/hop_limit").unwrap_or(self.default_ttl[1]),
            ],
            auto_flowlabels: sysctl("ipv6/auto_flowlabels").unwrap_or(self.auto_flowlabels),
            flowlabel_state_ranges: sysctl_is_on("ipv6/flowlabel_state_ranges")
                .unwrap_or(self.flowlabel_state_ranges),
            all_rp_filter: sysctl("ipv4/conf/all/rp_filter").unwrap_or(self.all_rp_filter),
            all_src_valid_mark: sysctl_is_on("ipv4/conf/all/src_valid_mark")
                .unwrap_or(self.all_src_valid_mark),
            ..Self::default()
        };
        for version in IpVersion::BOTH {
            host.multipath_hash[version] =
                HashSettings::read(version).or(self.multipath_hash[version]);
        }
        links::dump_links(|link| {
            host.update_link(link);
        })?;
        message::start_dump(RTM_GETADDRLABEL, IpVersion::V6)?
            .read_all(|message| host.labels.extend(AddressLabel::parse(message.body)))?;
        for address in links::dump_addresses()? {
            host.add_address(address);
        }
        host.links_with_addresses.sort_unstable();
        Ok(host)
    }

    #[inline]
    pub(crate) fn link(&self, index: u32) -> Option<&LinkConfig> {
        self.links.get(&index)
    }

    /// The label that `ip addrlabel` gives `address` on `interface`.
    pub(super) fn label(
        &self,
        address: IpAddr,
        interface: u32,
        reach: &mut ReachFinder,
    ) -> Option<u32> {
        for entry in &self.labels {
            if entry.interface != 0 && entry.interface != interface {
                continue;
            }
            reach.split_at_prefix(entry.prefix);
            if entry.prefix.contains(address) {
                return Some(entry.label);
            }
        }
        None
    }

    /// Adds or replaces a link, which keeps its addresses. True means that the link has another name or
    /// VRF, so that the rules or the host's addresses may have changed with it.
    pub(super) fn update_link(&mut self, message: LinkMessage<'_>) -> bool {
        let mut link = self.link_config(message);
        let mut changes_more = false;
        if let Some(old) = self.links.remove(&message.index) {
            changes_more = old.name != link.name || old.is_in_vrf != link.is_in_vrf;
            link.addresses = old.addresses;
        }
        self.links.insert(message.index, link);
        changes_more
    }

    fn link_config(&self, message: LinkMessage<'_>) -> LinkConfig {
        let v4 = |position| message.setting(IpVersion::V4, position).unwrap_or(0);
        let v6 = |position| message.setting(IpVersion::V6, position).unwrap_or(0);
        let mut ipv6 = None;
        if message.setting(IpVersion::V6, ipv6_conf::DISABLE_IPV6) == Some(0) {
            ipv6 = Some(Ipv6Config {
                hop_limit: v6(ipv6_conf::HOP_LIMIT) as u8,
                mtu: v6(ipv6_conf::MTU),
                prefers_temporary: v6(ipv6_conf::USE_TEMPADDR).cast_signed() >= 2,
                uses_optimistic: v6(ipv6_conf::USE_OPTIMISTIC) != 0,
                uses_own_addresses_only: v6(ipv6_conf::USE_OIF_ADDRS_ONLY) != 0,
            });
        }
        LinkConfig {
            name: message.name.to_vec(),
            mac: message.mac(),
            mtu: message.mtu,
            is_running: message.is_up() && message.has_carrier(),
            is_in_vrf: message.kind() == b"vrf" || message.master_kind() == b"vrf",
            forwards: PerVersion::new(
                v4(ipv4_conf::FORWARDING) != 0,
                v6(ipv6_conf::FORWARDING) != 0,
            ),
            rp_filter: v4(ipv4_conf::RP_FILTER).max(self.all_rp_filter),
            src_valid_mark: v4(ipv4_conf::SRC_VALID_MARK) != 0 || self.all_src_valid_mark,
            route_localnet: v4(ipv4_conf::ROUTE_LOCALNET) != 0,
            ipv6,
            addresses: Vec::new(),
        }
    }

    pub(super) fn add_address(&mut self, message: AddressMessage) {
        let AddressMessage { link: index, address: own, network, scope, flags } = message;
        let Some(network) = network else { return };
        let label = self.label(own, index, &mut ReachFinder::idle());
        let address = LinkAddress { own, network, scope, flags, label };
        if address.has(libc::IFA_F_TENTATIVE) && !address.has(libc::IFA_F_OPTIMISTIC) {
            return;
        }
        let Some(link) = self.links.get_mut(&index) else { return };
        if link.addresses.is_empty() {
            self.links_with_addresses.push(index);
        }
        link.addresses.push(address);
        if !link.is_in_vrf && !own.is_loopback() && !is_link_local(own) {
            self.addresses.insert(own);
        }
    }
}

impl LinkAddress {
    /// Whether it has this `IFA_F_` bit.
    #[inline]
    pub(super) fn has(&self, flag: u32) -> bool {
        self.flags & flag != 0
    }
}

impl AddressLabel {
    fn parse(body: &[u8]) -> Option<Self> {
        const IFAL_ADDRESS: u16 = 1;
        const IFAL_LABEL: u16 = 2;
        let (header, attributes) = body.split_first_chunk::<HEADER>()?;
        let bits = header[2];
        Some(Self {
            prefix: parse_prefix(attribute(attributes, IFAL_ADDRESS)?, bits)?,
            interface: u32_at(header, 4)?,
            label: attribute_u32(attributes, IFAL_LABEL)?,
        })
    }
}

pub(super) fn sysctl<T: std::str::FromStr>(name: &str) -> Option<T> {
    let text = fs::read_to_string(format!("/proc/sys/net/{name}")).ok()?;
    text.trim().parse().ok()
}

fn sysctl_is_on(name: &str) -> Option<bool> {
    sysctl::<i64>(name).map(|value| value != 0)
}
