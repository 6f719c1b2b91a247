//! Choosing the source address of a packet that has none.

use std::cmp::Reverse;
use std::net::{IpAddr, Ipv6Addr};

use super::host::{Address, Host, Link};

impl Host {
    /// Every address outside a VRF, with its link.
    fn all_addresses(&self) -> impl Iterator<Item = (&Link, &Address)> {
        let links = self.with_addresses.iter().filter_map(|&index| self.link(index));
        let links = links.filter(|link| !link.is_in_vrf);
        links.flat_map(|link| link.addresses.iter().map(move |address| (link, address)))
    }

    /// As the kernel's `inet_select_addr` does, for a route of `scope` out of `link`.
    #[inline]
    pub(super) fn ipv4_source(
        &self,
        link: &Link,
        gateway: Option<IpAddr>,
        scope: u8,
    ) -> Option<IpAddr> {
        let is_primary = |it: &Address| it.own.is_ipv4() && it.flags & libc::IFA_F_SECONDARY == 0;
        let narrowest = if link.route_localnet { libc::RT_SCOPE_LINK } else { libc::RT_SCOPE_HOST };
        let own = link.addresses.iter();
        let mut own = own.filter(|it| is_primary(it) && it.scope.min(narrowest) <= scope);
        let is_near =
            |it: &&Address| gateway.is_none_or(|at| at.is_ipv6() || it.network.contains(at));
        let elsewhere = || {
            let mut all = self.all_addresses().map(|(_, address)| address);
            all.find(|it| is_primary(it) && it.scope != libc::RT_SCOPE_LINK && it.scope <= scope)
        };
        own.clone().find(is_near).or_else(|| own.next()).or_else(elsewhere).map(|it| it.own)
    }

    /// As `ipv6_dev_get_saddr` does, by the rules of RFC 6724, for a packet out of `link`.
    pub(super) fn ipv6_source(&self, index: u32, link: &Link, to: Ipv6Addr) -> Option<IpAddr> {
        let label = self.label(to.into(), index);
        // Each field is one rule, and the highest wins.
        let score = |(on, address): (&Link, &Address)| {
            let (IpAddr::V6(own), Some(settings)) = (address.own, on.ipv6) else { return None };
            let has = |flag| address.flags & flag != 0;
            let (reach, is_optimistic) = (scope(own), has(libc::IFA_F_OPTIMISTIC));
            let common_bits = (own.to_bits() ^ to.to_bits()).leading_zeros();
            let rules = (
                if reach >= scope(to) { -reach } else { reach - 128 },
                !has(libc::IFA_F_DEPRECATED) && (settings.uses_optimistic || !is_optimistic),
                has(libc::IFA_F_HOMEADDRESS),
                std::ptr::eq(on, link),
                address.label == label,
                has(libc::IFA_F_TEMPORARY) == settings.prefers_temporary,
                common_bits.min(address.network.bits().into()),
                !is_optimistic,
            );
            Some((rules, address.own))
        };
        // Of equals, `min_by_key` takes the first, as the kernel does.
        let own = link.addresses.iter().map(|address| (link, address));
        let best = own.filter_map(score).min_by_key(|&(rules, _)| Reverse(rules));
        let is_settled = best.is_some_and(|(rules, _)| (rules.0, rules.1) == (-scope(to), true));
        if is_settled || link.ipv6?.uses_own_addresses_only {
            return best.map(|(_, address)| address);
        }
        let best = self.all_addresses().filter_map(score).min_by_key(|&(rules, _)| Reverse(rules));
        best.map(|(_, address)| address)
    }
}

/// How far an address reaches, in the numbers of RFC 4291.
fn scope(address: Ipv6Addr) -> i32 {
    match address.segments()[0] >> 6 {
        _ if address.is_loopback() => 2,
        0x3fa => 2,
        0x3fb => 5,
        _ => 14,
    }
}
