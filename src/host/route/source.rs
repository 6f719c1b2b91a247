//! Choosing the source address of a packet that has none.

use std::cmp::Reverse;
use std::net::{IpAddr, Ipv6Addr};

use super::config::{HostConfig, LinkAddress, LinkConfig};

/// How good an IPv6 source is. Each field is one rule of RFC 6724, as the kernel applies it. The first
/// field that differs decides, and the higher value wins.
#[derive(Clone, Copy, Eq, Ord, PartialEq, PartialOrd)]
struct Ipv6Score {
    /// The narrowest scope that reaches the destination is best. Failing that, the widest is.
    scope: i32,
    is_preferred: bool,
    is_home_address: bool,
    is_on_output_link: bool,
    has_same_label: bool,
    suits_privacy_setting: bool,
    common_bits: u32,
    is_confirmed: bool,
}

impl HostConfig {
    /// Every address outside a VRF, with its link.
    fn all_addresses(&self) -> impl Iterator<Item = (&LinkConfig, &LinkAddress)> {
        let links = self.links_with_addresses.iter().filter_map(|&index| self.link(index));
        let links = links.filter(|link| !link.is_in_vrf);
        links.flat_map(|link| link.addresses.iter().map(move |address| (link, address)))
    }

    /// As the kernel's `inet_select_addr` does, for a route of `scope` out of `link`. A higher
    /// `RT_SCOPE_` value is a narrower scope.
    #[inline]
    pub(super) fn ipv4_source(
        &self,
        link: &LinkConfig,
        gateway: Option<IpAddr>,
        scope: u8,
    ) -> Option<IpAddr> {
        let narrowest = if link.route_localnet { libc::RT_SCOPE_LINK } else { libc::RT_SCOPE_HOST };
        let mut first_usable = None;
        for address in &link.addresses {
            if !is_primary_ipv4(address) || address.scope.min(narrowest) > scope {
                continue;
            }
            if gateway.is_none_or(|gateway| gateway.is_ipv6() || address.network.contains(gateway))
            {
                return Some(address.own);
            }
            first_usable = first_usable.or(Some(address));
        }
        if let Some(address) = first_usable {
            return Some(address.own);
        }
        for (_, address) in self.all_addresses() {
            let reaches = address.scope != libc::RT_SCOPE_LINK && address.scope <= scope;
            if is_primary_ipv4(address) && reaches {
                return Some(address.own);
            }
        }
        None
    }

    /// As the kernel's `ipv6_dev_get_saddr` does, for a packet out of `link`, whose index is `index`.
    pub(super) fn ipv6_source(
        &self,
        index: u32,
        link: &LinkConfig,
        destination: Ipv6Addr,
    ) -> Option<IpAddr> {
        let label = self.label(destination.into(), index);
        let needed_scope = ipv6_scope(destination);
        let score = |(owner, address): (&LinkConfig, &LinkAddress)| {
            let IpAddr::V6(own) = address.own else { return None };
            let settings = owner.ipv6?;
            let scope = ipv6_scope(own);
            let is_optimistic = address.has(libc::IFA_F_OPTIMISTIC);
            let common_bits = (own.to_bits() ^ destination.to_bits()).leading_zeros();
            let score = Ipv6Score {
                scope: if scope >= needed_scope { -scope } else { scope - 128 },
                is_preferred: !address.has(libc::IFA_F_DEPRECATED)
                    && (settings.uses_optimistic || !is_optimistic),
                is_home_address: address.has(libc::IFA_F_HOMEADDRESS),
                is_on_output_link: std::ptr::eq(owner, link),
                has_same_label: address.label == label,
                suits_privacy_setting: address.has(libc::IFA_F_TEMPORARY)
                    == settings.prefers_temporary,
                common_bits: common_bits.min(address.network.bits().into()),
                is_confirmed: !is_optimistic,
            };
            Some((score, address.own))
        };

        let on_link = link.addresses.iter().map(|address| (link, address));
        let mut best = first_best(on_link.filter_map(score));
        // Other links are searched only if one of their addresses could win by the first two rules.
        let is_settled =
            best.is_some_and(|(score, _)| score.scope == -needed_scope && score.is_preferred);
        if !is_settled && !link.ipv6?.uses_own_addresses_only {
            best = first_best(self.all_addresses().filter_map(score));
        }
        best.map(|(_, address)| address)
    }
}

#[inline]
fn is_primary_ipv4(address: &LinkAddress) -> bool {
    address.own.is_ipv4() && !address.has(libc::IFA_F_SECONDARY)
}

/// Of equally good addresses the kernel takes the first, where `max_by_key` would take the last.
#[inline]
fn first_best(scored: impl Iterator<Item = (Ipv6Score, IpAddr)>) -> Option<(Ipv6Score, IpAddr)> {
    scored.min_by_key(|&(score, _)| Reverse(score))
}

/// How far an address reaches, in the numbers of RFC 4291.
fn ipv6_scope(address: Ipv6Addr) -> i32 {
    const LINK: i32 = 2;
    const SITE: i32 = 5;
    const GLOBAL: i32 = 14;
    if address.is_loopback() {
        return LINK;
    }
    match address.segments()[0] & 0xffc0 {
        0xfe80 => LINK,
        0xfec0 => SITE,
        _ => GLOBAL,
    }
}
