//! The host's links and addresses, and the settings that shape its packets.

use std::net::IpAddr;
use std::{fs, io};

use foldhash::{HashMap, HashSet};

use super::parse::{self, FAMILIES, HEADER, request, word};
use crate::filter::Prefix;
use crate::sys::netlink::{Dump, LINK_HEADER, attribute, attribute_u32};

/// The length of `struct ifaddrmsg`.
const ADDRESS_HEADER: usize = 8;
const RTM_GETADDRLABEL: u16 = 74;

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Link {
    pub(super) name: Vec<u8>,
    /// `None` unless it is Ethernet.
    pub(crate) mac: Option<[u8; 6]>,
    pub(crate) mtu: u32,
    /// It is up, and has a carrier.
    pub(super) is_running: bool,
    /// It is a VRF, or belongs to one.
    pub(crate) is_in_vrf: bool,
    /// For IPv4, then IPv6.
    pub(super) forwards: [bool; 2],
    /// The setting in force: 0 is off, 1 strict and 2 loose.
    pub(crate) rp_filter: u32,
    /// Whether the check of the reverse path uses a packet's mark.
    pub(super) src_valid_mark: bool,
    pub(super) route_localnet: bool,
    /// `None` if it has IPv6 off.
    pub(super) ipv6: Option<Ipv6>,
    /// In the kernel's order, which decides between equally good sources.
    pub(super) addresses: Vec<Address>,
}

impl Link {
    /// Whether `rp_filter` wants the route back to lead out of this very link.
    #[inline]
    pub(super) fn is_strict(&self) -> bool {
        self.rp_filter == 1
            || self.rp_filter != 0 && !self.addresses.iter().any(|it| it.own.is_ipv4())
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Ipv6 {
    pub(super) hop_limit: u8,
    /// A sysctl or a router advertisement can set it below that of the link.
    pub(super) mtu: u32,
    pub(super) prefers_temporary: bool,
    pub(super) uses_optimistic: bool,
    pub(super) uses_own_addresses_only: bool,
}

/// One that has passed duplicate address detection, or need not.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Address {
    pub(super) own: IpAddr,
    /// That of the peer, on a point-to-point link.
    pub(super) network: Prefix,
    /// An `RT_SCOPE_` value.
    pub(super) scope: u8,
    /// `IFA_F_` bits.
    pub(super) flags: u32,
    pub(super) label: Option<u32>,
}

/// An entry of `ip addrlabel`.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Label {
    prefix: Prefix,
    /// 0 for any.
    interface: u32,
    label: u32,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Host {
    pub(super) links: HashMap<u32, Link>,
    /// The indices of the links that have an address, lowest first.
    pub(super) with_addresses: Vec<u32>,
    /// What a packet on any link may have as its source: no loopback or link-local address, and
    /// none of a VRF.
    pub(super) addresses: HashSet<IpAddr>,
    /// Longest prefix first.
    labels: Vec<Label>,
    /// What a socket reports when it has none of its own: for IPv4, then IPv6.
    pub(crate) default_ttl: [u8; 2],
    pub(crate) auto_flowlabels: u32,
    pub(crate) flowlabel_state_ranges: bool,
    all_rp_filter: u32,
    all_src_valid_mark: bool,
}

impl Default for Host {
    fn default() -> Self {
        Self {
            links: HashMap::default(),
            with_addresses: Vec::new(),
            addresses: HashSet::default(),
            labels: Vec::new(),
            default_ttl: [64; 2],
            auto_flowlabels: 1,
            flowlabel_state_ranges: false,
            all_rp_filter: 0,
            all_src_valid_mark: false,
        }
    }
}

fn sysctl<T: std::str::FromStr>(name: &str) -> Option<T> {
    fs::read_to_string(format!("/proc/sys/net/{name}")).ok()?.trim().parse().ok()
}

impl Host {
    /// Reads it all anew. A sysctl that is out of reach, as after a `chroot`, keeps its value.
    pub(super) fn read_again(&self) -> io::Result<Self> {
        let mut host = Self {
            default_ttl: [
                sysctl("ipv4/ip_default_ttl").unwrap_or(self.default_ttl[0]),
                sysctl("ipv6/conf/all/hop_limit").unwrap_or(self.default_ttl[1]),
            ],
            auto_flowlabels: sysctl("ipv6/auto_flowlabels").unwrap_or(self.auto_flowlabels),
            flowlabel_state_ranges: sysctl("ipv6/flowlabel_state_ranges")
                .map_or(self.flowlabel_state_ranges, |on: u32| on != 0),
            all_rp_filter: sysctl("ipv4/conf/all/rp_filter").unwrap_or(self.all_rp_filter),
            all_src_valid_mark: sysctl("ipv4/conf/all/src_valid_mark")
                .map_or(self.all_src_valid_mark, |on: i32| on != 0),
            ..Self::default()
        };
        Dump::start(libc::RTM_GETLINK, &[0; LINK_HEADER])?
            .read_all(|message| _ = host.update_link(message.body))?;
        Dump::start(RTM_GETADDRLABEL, &request::<HEADER>(FAMILIES[1]))?
            .read_all(|message| host.labels.extend(Label::parse(message.body)))?;
        Dump::start(libc::RTM_GETADDR, &[0; ADDRESS_HEADER])?
            .read_all(|message| _ = host.add_address(message.body))?;
        host.with_addresses.sort_unstable();
        Ok(host)
    }

    #[inline]
    pub(crate) fn link(&self, index: u32) -> Option<&Link> {
        self.links.get(&index)
    }

    pub(super) fn label(&self, address: IpAddr, interface: u32) -> Option<u32> {
        let applies =
            |it: &&Label| [0, interface].contains(&it.interface) && it.prefix.contains(address);
        self.labels.iter().find(applies).map(|it| it.label)
    }

    /// Takes a link in from the body of an `RTM_NEWLINK`. True means that the rules or the host's
    /// addresses may have changed with it, since it has another name or VRF.
    pub(super) fn update_link(&mut self, body: &[u8]) -> bool {
        let Some((index, mut link)) = self.parse_link(body) else { return false };
        let mut changes_more = false;
        if let Some(old) = self.links.remove(&index) {
            changes_more = old.name != link.name || old.is_in_vrf != link.is_in_vrf;
            link.addresses = old.addresses;
        }
        self.links.insert(index, link);
        changes_more
    }

    fn parse_link(&self, body: &[u8]) -> Option<(u32, Link)> {
        const RUNNING: u32 = (libc::IFF_UP | libc::IFF_LOWER_UP) as u32;
        let (header, list) = body.split_first_chunk::<LINK_HEADER>()?;
        // Each family has an array of its settings, which `linux/ip.h` and `linux/ipv6.h` number.
        let setting = |family: i32, array, number| {
            let of_family = attribute(attribute(list, libc::IFLA_AF_SPEC)?, family as u16)?;
            word(attribute(of_family, array)?, number)
        };
        let (v4, v6) = (|at| setting(libc::AF_INET, 1, at), |at| setting(libc::AF_INET6, 2, at));
        let [forwarding, rp_filter, src_valid_mark, route_localnet] =
            [0, 7, 23, 25].map(|at| v4(at).unwrap_or(0));
        let [forwarding6, hop_limit, mtu, use_tempaddr, use_optimistic, use_oif_addrs_only] =
            [0, 1, 2, 10, 34, 37].map(|at| v6(at).unwrap_or(0));
        let disable_ipv6 = v6(26);
        let is_vrf = |kind| {
            attribute(list, libc::IFLA_LINKINFO).and_then(|it| attribute(it, kind))
                == Some(b"vrf\0")
        };
        let is_ethernet = header[2..4] == libc::ARPHRD_ETHER.to_ne_bytes();
        let mac = attribute(list, libc::IFLA_ADDRESS).filter(|_| is_ethernet);
        let link = Link {
            name: attribute(list, libc::IFLA_IFNAME)?.to_vec(),
            mac: mac.and_then(|mac| mac.try_into().ok()),
            mtu: attribute_u32(list, libc::IFLA_MTU)?,
            is_running: word(header, 2)? & RUNNING == RUNNING,
            is_in_vrf: is_vrf(libc::IFLA_INFO_KIND) || is_vrf(libc::IFLA_INFO_SLAVE_KIND),
            forwards: [forwarding != 0, forwarding6 != 0],
            rp_filter: rp_filter.max(self.all_rp_filter),
            src_valid_mark: src_valid_mark != 0 || self.all_src_valid_mark,
            route_localnet: route_localnet != 0,
            ipv6: (disable_ipv6 == Some(0)).then_some(Ipv6 {
                hop_limit: hop_limit as u8,
                mtu,
                prefers_temporary: use_tempaddr.cast_signed() >= 2,
                uses_optimistic: use_optimistic != 0,
                uses_own_addresses_only: use_oif_addrs_only != 0,
            }),
            addresses: Vec::new(),
        };
        Some((word(header, 1)?, link))
    }

    fn add_address(&mut self, body: &[u8]) -> Option<()> {
        let (header, list) = body.split_first_chunk::<ADDRESS_HEADER>()?;
        let (&[family, bits, flags, scope, ..], index) = (header, word(header, 1)?);
        let (flags, peer) = (u32::from(flags), attribute(list, libc::IFA_ADDRESS)?);
        let is_tentative = flags & (libc::IFA_F_TENTATIVE | libc::IFA_F_OPTIMISTIC);
        if !FAMILIES.contains(&family) || is_tentative == libc::IFA_F_TENTATIVE {
            return None;
        }
        let own = parse::address(attribute(list, libc::IFA_LOCAL).unwrap_or(peer))?;
        let (network, label) = (parse::prefix(peer, bits)?, self.label(own, index));
        let link = self.links.get_mut(&index)?;
        if link.addresses.is_empty() {
            self.with_addresses.push(index);
        }
        link.addresses.push(Address { own, network, scope, flags, label });
        if !link.is_in_vrf && !own.is_loopback() && !is_link_local(own) {
            self.addresses.insert(own);
        }
        Some(())
    }
}

/// Whether it means nothing without an interface. IPv4's 169.254.0.0/16 is routed like any other.
#[inline]
pub(crate) fn is_link_local(address: IpAddr) -> bool {
    matches!(address, IpAddr::V6(v6) if v6.is_unicast_link_local())
}

impl Label {
    fn parse(body: &[u8]) -> Option<Self> {
        const IFAL_ADDRESS: u16 = 1;
        const IFAL_LABEL: u16 = 2;
        let (header, list) = body.split_first_chunk::<HEADER>()?;
        Some(Self {
            prefix: parse::prefix(attribute(list, IFAL_ADDRESS)?, header[2])?,
            interface: word(header, 1)?,
            label: attribute_u32(list, IFAL_LABEL)?,
        })
    }
}
