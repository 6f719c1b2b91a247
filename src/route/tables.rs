//! The copy of the kernel's tables, and the lookups in it.

use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;

use foldhash::HashMap;
use left_right::Absorb;

use super::fib::{Dependency, Fib, RouteChange, Target};
use super::flow::{Answer, Flow, Hop, NoRoute, Route};
use super::host::{Host, Link, is_link_local};
use super::neighbours::{Neighbour, Neighbours, NextHop};
use super::rules::{self, Action, Rule, Rules};
use crate::filter::Prefix;

/// What the kernel has learnt of one destination from ICMP.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Exception {
    Mtu(u32),
    /// A redirect, say. The kernel is asked.
    Other,
}

/// Why routes in the copy may be gone from the kernel, until they have been dumped again.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Doubt {
    Ended(Dependency),
    /// Notifications were lost.
    Everything,
}

#[derive(Clone, Default)]
pub(crate) struct Tables {
    pub(crate) host: Arc<Host>,
    pub(super) rules: Rules,
    pub(super) fib: Fib,
    pub(super) doubts: Vec<Doubt>,
    neighbours: Neighbours,
    pub(super) exceptions: HashMap<IpAddr, Exception>,
    /// Changes whenever an answer that the kernel gave may have become wrong.
    pub(super) epoch: u32,
    /// Changes once a second.
    pub(super) second: u32,
}

#[derive(Clone)]
pub(super) enum Change {
    Host(Arc<Host>, Rules),
    Route(RouteChange),
    /// A new dump, and the doubts that came up while it ran.
    Routes(Box<Fib>, Vec<Doubt>),
    Doubt(Doubt),
    Neighbour(NextHop, Option<Neighbour>),
    Neighbours(Neighbours),
    Exception(IpAddr, Option<Exception>),
    Second,
}

// There are two copies. Readers use one while the other takes the changes, and then they swap.
impl Absorb<Change> for Tables {
    fn absorb_first(&mut self, change: &mut Change, other: &Self) {
        self.absorb_second(change.clone(), other);
    }

    fn absorb_second(&mut self, change: Change, _: &Self) {
        let is_of_routes = !matches!(change, Change::Neighbour(..) | Change::Neighbours(_));
        self.epoch = self.epoch.wrapping_add(is_of_routes.into());
        match change {
            Change::Host(host, rules) => (self.host, self.rules) = (host, rules),
            Change::Route(change) => self.fib.apply(&change),
            Change::Routes(fib, doubts) => (self.fib, self.doubts) = (*fib, doubts),
            Change::Doubt(doubt) => doubt.add_to(&mut self.doubts),
            Change::Neighbour(at, Some(neighbour)) => _ = self.neighbours.insert(at, neighbour),
            Change::Neighbour(at, None) => _ = self.neighbours.remove(&at),
            Change::Neighbours(all) => self.neighbours = all,
            Change::Exception(to, Some(exception)) => _ = self.exceptions.insert(to, exception),
            Change::Exception(to, None) => _ = self.exceptions.remove(&to),
            Change::Second => self.second = self.second.wrapping_add(1),
        }
    }

    fn sync_with(&mut self, first: &Self) {
        self.clone_from(first);
    }
}

impl Doubt {
    /// The list stays short, since each lookup reads it.
    pub(super) fn add_to(self, doubts: &mut Vec<Self>) {
        if doubts.len() == 16 {
            *doubts = vec![Self::Everything];
        } else if !doubts.contains(&self) {
            doubts.push(self);
        }
    }
}

impl Tables {
    fn rules_for(&self, address: IpAddr) -> &[Rule] {
        &self.rules[usize::from(address.is_ipv6())]
    }

    /// The route that the rules lead to. `None` if only the kernel can tell.
    #[inline]
    fn walk(&self, flow: &Flow) -> Option<&Target> {
        const UNREACHABLE: &Target = &Target::Nowhere(NoRoute::Unreachable);
        let mut rules = self.rules_for(flow.destination);
        while let Some(rule) = rules.split_off_first() {
            let table = match rule.action {
                _ if !rule.matches(flow)? => continue,
                Action::Table(table) => table,
                Action::Goto(priority) => {
                    let target = rules.iter().position(|rule| rule.priority == priority);
                    rules = &rules[target.unwrap_or(0)..];
                    continue;
                }
                Action::Nothing => continue,
                Action::Refuse => return Some(UNREACHABLE),
            };
            let Some((bits, target)) = self.fib.lookup(table, flow.destination) else { continue };
            let is_suppressed = rule.suppressed_bits.is_some_and(|most| bits <= most);
            match target {
                // A flow that is bound to an interface may pass over it.
                Target::Throw if flow.output != 0 => return None,
                Target::Throw => {}
                // IPv4 and IPv6 differ in whether they suppress a route that refuses.
                Target::Nowhere(NoRoute::Unreachable) if is_suppressed => return None,
                Target::Unknown(_) => return None,
                _ if is_suppressed => {}
                Target::Unicast(route) if !self.doubts.is_empty() => {
                    let is_doubted = |it| self.doubts.contains(&Doubt::Ended(it));
                    return (!route.dependencies().any(is_doubted)).then_some(target);
                }
                _ => return Some(target),
            }
        }
        Some(UNREACHABLE)
    }

    /// `None` if only the kernel can tell.
    #[inline]
    pub(super) fn lookup(&self, flow: &Flow) -> Option<Answer> {
        let mut answer = self.lookup_without_exceptions(flow)?;
        if let (Ok(hop), false) = (&mut answer, self.exceptions.is_empty()) {
            match self.exceptions.get(&flow.destination) {
                Some(&Exception::Mtu(mtu)) => hop.metrics.mtu = Some(mtu),
                Some(Exception::Other) => return None,
                None => {}
            }
        }
        Some(answer)
    }

    #[inline]
    pub(super) fn lookup_without_exceptions(&self, flow: &Flow) -> Option<Answer> {
        if let Err(refusal) = self.check(flow) {
            return Some(Err(refusal));
        }
        let is_in_vrf = |index| index != 0 && self.host.link(index).is_none_or(|it| it.is_in_vrf);
        if is_link_local(flow.destination)
            || is_in_vrf(flow.input)
            || is_in_vrf(flow.output)
            || self.doubts.contains(&Doubt::Everything)
        {
            return None;
        }
        // A flow that is bound to an interface passes over routes on others, and may need none.
        let route = match self.walk(flow)? {
            Target::Unicast(route) if [0, route.interface].contains(&flow.output) => route,
            Target::Nowhere(reason) if flow.output == 0 => return Some(Err(*reason)),
            _ => return None,
        };
        // Whether a route without a carrier counts is a sysctl's to say.
        let link = self.host.link(route.interface).filter(|it| it.is_running && !it.is_in_vrf)?;
        let source = flow.source.or(route.source).or_else(|| match flow.destination {
            IpAddr::V4(_) => self.host.ipv4_source(link, route.gateway, route.scope),
            IpAddr::V6(to) => self.host.ipv6_source(route.interface, link, to),
        })?;
        let next_hop = route.gateway.unwrap_or(flow.destination);
        Some(Ok(Hop { interface: route.interface, next_hop, source, metrics: route.metrics }))
    }

    /// Refuses a flow that no route could take.
    #[inline]
    fn check(&self, flow: &Flow) -> Result<(), NoRoute> {
        let to = flow.destination;
        if to.is_unspecified() || to.is_loopback() {
            return Err(NoRoute::Local);
        } else if to.is_multicast() || to == Ipv4Addr::BROADCAST {
            return Err(NoRoute::NeedsKernel);
        } else if flow.source.is_some_and(|from| from.is_ipv4() != to.is_ipv4()) {
            return Err(NoRoute::Unreachable);
        } else if flow.input != 0 {
            let link = self.host.link(flow.input).ok_or(NoRoute::Unreachable)?;
            let forwards = link.forwards[usize::from(to.is_ipv6())];
            return if forwards { Ok(()) } else { Err(NoRoute::ForwardingOff) };
        }
        let is_on_output = |from| {
            let mut addresses =
                self.host.link(flow.output).into_iter().flat_map(|it| &it.addresses);
            addresses.any(|address| address.own == from)
        };
        let is_own = |from| self.host.addresses.contains(&from) || is_on_output(from);
        if flow.source.is_none_or(is_own) { Ok(()) } else { Err(NoRoute::Unreachable) }
    }

    /// Adds what the link and the neighbour table say.
    #[inline]
    pub(super) fn complete(&self, hop: &Hop) -> Result<(Route, &Neighbour), NoRoute> {
        let &Hop { interface, next_hop, source, metrics } = hop;
        let link = self.host.link(interface).ok_or(NoRoute::Unreachable)?;
        let source_mac = link.mac.ok_or(NoRoute::NeedsKernel)?;
        let (mtu, ttl) = match (source, link.ipv6) {
            (IpAddr::V4(_), _) => (link.mtu, self.host.default_ttl[0]),
            (IpAddr::V6(_), Some(settings)) => (settings.mtu, settings.hop_limit),
            (IpAddr::V6(_), None) => return Err(NoRoute::Unreachable),
        };
        let neighbour = self.neighbours.get(&(interface, next_hop)).ok_or(NoRoute::Unresolved)?;
        let route = Route {
            interface,
            source_mac,
            next_hop,
            next_hop_mac: neighbour.mac,
            source,
            mtu: metrics.mtu.unwrap_or(mtu).min(link.mtu),
            is_mtu_locked: metrics.is_mtu_locked,
            ttl: metrics.ttl.unwrap_or(ttl),
        };
        Ok((route, neighbour))
    }

    /// What there is that makes lookups ask the kernel.
    pub(crate) fn obstacles(&self) -> impl Iterator<Item = &'static str> {
        let has_odd_rule = self.rules.iter().flatten().any(|rule| !rule.is_understood);
        let has_vrf = self.host.links.values().any(|link| link.is_in_vrf);
        (self.fib.obstacles())
            .chain(has_odd_rule.then_some("a rule has a `tos`, or a rarer selector"))
            .chain(has_vrf.then_some("an interface is in a VRF"))
    }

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
        let link_local = link.addresses.iter().map(|it| it.own).filter(|&it| is_link_local(it));
        let all = self.host.addresses.iter().copied().chain(link_local);
        let mut local: Vec<_> = all.filter(is_local).collect();
        local.sort_unstable();
        Ok(local)
    }

    /// The IPv4 sources that the kernel may refuse whatever `rp_filter` is, in order: the host's own,
    /// and those of broadcasts. If the copy cannot do the work of `rp_filter` on `link`, it says why.
    pub(crate) fn suspect_sources(&self, link: &Link) -> Result<Vec<Prefix>, &'static str> {
        let has_odd_rule = self.rules[0].iter().any(|rule| !rule.is_understood);
        if link.rp_filter != 0 && has_odd_rule {
            return Err("`rp_filter` is on and a rule has a `tos`, or a rarer selector");
        } else if link.is_strict() && self.fib.obstacles().next().is_some() {
            return Err("`rp_filter` is strict and a route has several next hops, or the like");
        }
        let own = self.host.addresses.iter().filter(|it| it.is_ipv4()).map(|&it| it.into());
        let mut all: Vec<Prefix> = self.fib.ipv4_prefixes(rules::LOCAL).chain(own).collect();
        all.sort_unstable_by_key(|prefix| (prefix.address(), prefix.bits()));
        all.dedup();
        Ok(all)
    }

    /// Whether `rp_filter` would drop an IPv4 packet that came in on the link `index`, given the flow
    /// of an answer to it. While the copy is in doubt, it passes.
    #[inline]
    pub(crate) fn fails_rp_filter(&self, index: u32, link: &Link, mut answer: Flow) -> bool {
        if !self.rules[0].iter().any(Rule::has_packets_dissected) {
            answer = answer.transport(0, 0, 0);
        }
        match self.walk(&answer).filter(|_| self.doubts.is_empty()) {
            Some(Target::Unicast(route)) => route.interface != index && link.is_strict(),
            Some(Target::Nowhere(reason)) => *reason == NoRoute::Unreachable,
            _ => false,
        }
    }
}
