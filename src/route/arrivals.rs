//! What the copy says of packets that come in for the host.

use std::net::IpAddr;

use super::fib::Target;
use super::flow::{Flow, NoRoute};
use super::host::{Link, is_link_local};
use super::rules::{self, Action, Rule};
use super::tables::Tables;
use crate::filter::Prefix;

impl Tables {
    /// The addresses for which the kernel takes any datagram that comes in on `link`, in order. An
    /// error says why there is no telling.
    pub(crate) fn local_addresses(
        &self,
        index: u32,
        link: &Link,
    ) -> Result<Vec<IpAddr>, &'static str> {
        let before_local = self.rules.iter().flat_map(|rules| {
            let is_local =
                |rule: &Rule| rule.is_standard() && rule.action == Action::Table(rules::LOCAL);
            rules.iter().take_while(move |rule| !is_local(rule))
        });
        if link.is_in_vrf {
            return Err("the interface is in a VRF");
        } else if before_local.into_iter().any(Rule::looks_at_sender) {
            return Err("a rule for sources or ports comes before that of the local table");
        }
        let is_local = |&address: &IpAddr| {
            let found = self.walk(&Flow::to(address).arrived_on(index));
            (address.is_ipv4() || link.ipv6.is_some())
                && (is_link_local(address) || found == Some(&Target::Nowhere(NoRoute::Local)))
        };
        let link_local =
            link.addresses.iter().map(|address| address.own).filter(|&own| is_link_local(own));
        let all = self.host.addresses.iter().copied().chain(link_local);
        let mut local: Vec<_> = all.filter(is_local).collect();
        local.sort_unstable();
        Ok(local)
    }

    /// What a route makes the host's own without an address on any link, in order.
    pub(super) fn local_prefixes(&self) -> Vec<Prefix> {
        let mut all = Vec::new();
        for &(table, prefix) in self.fibs.iter().flat_map(|fib| &fib.local_prefixes) {
            let is_address = prefix == prefix.address().into()
                && self.host.addresses.contains(&prefix.address());
            // Other tables are for the packets that a rule picks, as a transparent proxy has them.
            if [rules::LOCAL, rules::MAIN].contains(&table) && !is_address {
                all.push(prefix);
            }
        }
        all.sort_unstable();
        all
    }

    /// The IPv4 sources that the kernel may refuse whatever `rp_filter` is, in order: the host's own,
    /// and those of broadcasts. If the copy cannot do the work of `rp_filter` on `link`, it says why.
    pub(crate) fn suspect_sources(&self, link: &Link) -> Result<Vec<Prefix>, &'static str> {
        let fib = &self.fibs[0];
        let has_odd_rule = self.rules[0].iter().any(|rule| !rule.is_understood);
        // Even with `rp_filter` off, the kernel refuses a source to which the route back is local.
        let has_local_by_rule = fib.local_prefixes.iter().any(|&(table, _)| table != rules::LOCAL);
        let mark_matters = link.src_valid_mark
            && self.rules[0].iter().any(Rule::looks_at_mark)
            && (link.rp_filter != 0 || has_local_by_rule);
        if mark_matters {
            return Err(
                "`src_valid_mark` is on and a rule has an `fwmark`, which the firewall may set",
            );
        } else if link.rp_filter != 0 && has_odd_rule {
            return Err("`rp_filter` is on and a rule has a `tos`, or a rarer selector");
        } else if link.rp_filter != 0 && !fib.is_whole() {
            return Err("`rp_filter` is on and the routes must be read again");
        } else if link.is_strict() && fib.obstacles().next().is_some() {
            return Err("`rp_filter` is strict and a route has several next hops, or the like");
        }
        let own = self.host.addresses.iter().filter(|own| own.is_ipv4()).map(|&own| own.into());
        let mut all: Vec<Prefix> = fib.ipv4_prefixes(rules::LOCAL).chain(own).collect();
        all.sort_unstable_by_key(|prefix| (prefix.address(), prefix.bits()));
        all.dedup();
        Ok(all)
    }

    /// The link with this index, if the kernel might refuse a packet that a filter made from the copy
    /// has let in there.
    #[inline]
    pub(crate) fn link_that_may_refuse(&self, index: u32) -> Option<&Link> {
        let link = self.host.link(index)?;
        // What waits on a link that is down came while the link still had its routes.
        (link.is_running && (link.rp_filter != 0 || self.is_host_in_doubt)).then_some(link)
    }

    /// Whether the kernel would refuse such a packet of `arrival` on `link`. `None` if only it can tell.
    #[inline]
    pub(super) fn refuses(&self, link: &Link, arrival: &Flow) -> Option<bool> {
        if self.is_host_in_doubt {
            return None;
        }
        let Some(source @ IpAddr::V4(_)) = arrival.source else { return Some(false) };
        let mut answer = Flow::to(source).source(arrival.destination).dscp(arrival.dscp);
        answer = if self.rules[0].iter().any(Rule::has_packets_dissected) {
            answer.transport(arrival.protocol, arrival.ports[1], arrival.ports[0])
        } else {
            answer.transport(0, 0, 0)
        };
        let fib = &self.fibs[0];
        match self.walk(&answer) {
            found if fib.doubts_about(found) => None,
            Some(Target::Unicast(route)) => {
                Some(route.interface != arrival.input && link.is_strict())
            }
            Some(Target::Nowhere(reason)) => Some(*reason == NoRoute::Unreachable),
            // There is a route back, as with several next hops, and that is all that loose mode wants.
            _ if !link.is_strict() => Some(false),
            _ => None,
        }
    }
}
