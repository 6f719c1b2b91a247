//! Making a flow's next hop of its route, which is mostly choosing a source address if it has none.

use std::cmp::Reverse;
use std::net::{IpAddr, Ipv6Addr};

use super::config::{HostConfig, Ipv6Config, LinkAddress, LinkConfig};
use super::fib::Unicast;
use super::flow::{Flow, Hop};
use super::reach::{Reach, ReachFinder};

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

type ScoredAddress = (Ipv6Score, LinkAddress);

impl Ipv6Score {
    /// Whether the rules before that of the common bits leave the two equal.
    fn is_level_with(self, other: Self) -> bool {
        other == Self { common_bits: other.common_bits, is_confirmed: other.is_confirmed, ..self }
    }
}

impl HostConfig {
    /// The next hop of `flow` if it takes `route`. `None` if only the kernel can tell.
    #[inline]
    pub(super) fn hop_by(
        &self,
        route: &Unicast,
        flow: &Flow,
        reach: &mut ReachFinder,
    ) -> Option<Hop> {
        let link = self.link(route.interface)?;
        // Whether a route without a carrier counts is a sysctl's to say.
        if !link.is_running || link.is_in_vrf {
            return None;
        }
        let source = match flow.source.or(route.source) {
            Some(source) => source,
            None => match flow.destination {
                IpAddr::V4(_) => self.ipv4_source(link, route.gateway, route.scope)?,
                IpAddr::V6(v6) => self.ipv6_source(route.source_interface, v6, reach)?,
            },
        };
        let next_hop = route.gateway.unwrap_or(flow.destination);
        if next_hop == flow.destination {
            reach.keep_within(Reach::only(next_hop));
        }
        Some(Hop { interface: route.interface, next_hop, source, metrics: route.metrics })
    }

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

    /// As the kernel's `ipv6_dev_get_saddr` does, for a packet out of the link with this index.
    fn ipv6_source(
        &self,
        index: u32,
        destination: Ipv6Addr,
        reach: &mut ReachFinder,
    ) -> Option<IpAddr> {
        let link = self.link(index)?;
        let needed_scope = ipv6_scope(destination);
        if let Some(source) = sole_fitting_ipv6_source(link, needed_scope) {
            return Some(source);
        }
        let label = self.label(destination.into(), index, reach);
        let score = |(owner, address): (&LinkConfig, &LinkAddress)| {
            let IpAddr::V6(own) = address.own else { return None };
            let settings = owner.ipv6?;
            let scope = ipv6_scope(own);
            let is_optimistic = address.has(libc::IFA_F_OPTIMISTIC);
            let common_bits = (own.to_bits() ^ destination.to_bits()).leading_zeros();
            let score = Ipv6Score {
                scope: if scope >= needed_scope { -scope } else { scope - 128 },
                is_preferred: is_preferred(address, settings),
                is_home_address: address.has(libc::IFA_F_HOMEADDRESS),
                is_on_output_link: std::ptr::eq(owner, link),
                has_same_label: address.label == label,
                suits_privacy_setting: address.has(libc::IFA_F_TEMPORARY)
                    == settings.prefers_temporary,
                common_bits: common_bits.min(address.network.bits().into()),
                is_confirmed: !is_optimistic,
            };
            Some((score, *address))
        };

        let on_link = link.addresses.iter().map(|address| (link, address));
        let mut best = first_best(on_link.clone().filter_map(score));
        // Other links are searched only if one of their addresses could win by the first two rules.
        let is_settled =
            best.is_some_and(|(score, _)| score.scope == -needed_scope && score.is_preferred);
        let searches_all_links = !is_settled && !link.ipv6?.uses_own_addresses_only;
        if searches_all_links {
            best = first_best(self.all_addresses().filter_map(score));
        }
        let best = best?;
        if reach.is_active() {
            if searches_all_links {
                keep_winner(best, self.all_addresses().filter_map(score), destination, reach);
            } else {
                keep_winner(best, on_link.filter_map(score), destination, reach);
            }
        }
        Some(best.1.own)
    }
}

/// The address of `link` that wins by the first two rules alone, as most servers have one.
#[inline]
fn sole_fitting_ipv6_source(link: &LinkConfig, needed_scope: i32) -> Option<IpAddr> {
    let settings = link.ipv6?;
    let mut fitting = link.addresses.iter().filter(|address| {
        let IpAddr::V6(own) = address.own else { return false };
        ipv6_scope(own) == needed_scope && is_preferred(address, settings)
    });
    let first = fitting.next()?;
    if fitting.next().is_none() { Some(first.own) } else { None }
}

/// Narrows `reach` to the destinations for which no rival beats the winner by its common bits.
fn keep_winner(
    (best, winner): ScoredAddress,
    rivals: impl Iterator<Item = ScoredAddress>,
    destination: Ipv6Addr,
    reach: &mut ReachFinder,
) {
    for (score, rival) in rivals {
        // Two addresses of one network have equally many bits in common with any destination.
        let is_of_same_network = rival.network == winner.network
            && rival.network.contains(rival.own)
            && winner.network.contains(winner.own);
        if score.is_level_with(best) && rival.own != winner.own && !is_of_same_network {
            // The winner has at least as many, and the next bit is the one where the rival differs.
            let deciding_bits = best.common_bits.max(score.common_bits + 1).min(128);
            reach.keep_within(Reach::block(destination.into(), deciding_bits as u8));
        }
    }
}

#[inline]
fn is_preferred(address: &LinkAddress, settings: Ipv6Config) -> bool {
    let is_usable = settings.uses_optimistic || !address.has(libc::IFA_F_OPTIMISTIC);
    is_usable && !address.has(libc::IFA_F_DEPRECATED)
}

#[inline]
fn is_primary_ipv4(address: &LinkAddress) -> bool {
    address.own.is_ipv4() && !address.has(libc::IFA_F_SECONDARY)
}

/// Of equally good addresses the kernel takes the first, where `max_by_key` would take the last.
#[inline]
fn first_best(scored: impl Iterator<Item = ScoredAddress>) -> Option<ScoredAddress> {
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
