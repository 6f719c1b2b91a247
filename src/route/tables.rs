//! The copy of the kernel's tables, and the lookups in it.

use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;

use foldhash::HashMap;
use left_right::Absorb;

use super::fib::{Doubt, Fib, RouteChange, Target};
use super::flow::{Answer, Flow, Hop, NoRoute, Route};
use super::host::{Host, is_link_local};
use super::neighbours::{Neighbour, Neighbours, NextHop};
use super::rules::{self, Action, Rule, Rules};

/// What the kernel has learnt of one destination from ICMP.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Exception {
    Mtu(u32),
    /// A redirect, say. The kernel is asked.
    Other,
}

#[derive(Clone, Default)]
pub(crate) struct Tables {
    pub(crate) host: Arc<Host>,
    pub(super) rules: Rules,
    /// A change of an address, a rule or a setting has been announced, and has not been read yet.
    pub(super) is_host_in_doubt: bool,
    /// For IPv4, then IPv6.
    pub(super) fibs: [Fib; 2],
    neighbours: Neighbours,
    pub(super) exceptions: HashMap<IpAddr, Exception>,
    /// Changes whenever an answer that the kernel gave may have become wrong.
    pub(super) epoch: u32,
    /// Changes once a second.
    pub(super) second: u32,
}

#[derive(Clone)]
pub(super) enum Change {
    Host(Arc<Host>),
    Rules(Rules),
    HostDoubt(bool),
    Route(RouteChange),
    /// This and the next have an index of [`Tables::fibs`].
    Routes(usize, Box<Fib>),
    Doubt(usize, Doubt),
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
        let is_of_routes = match &change {
            // The failure of an IPv6 gateway makes the kernel choose another route.
            Change::Neighbour((_, address), None) => self.fibs[1].has_ipv6_gateway(*address),
            Change::Neighbour(..) | Change::Neighbours(_) => false,
            _ => true,
        };
        self.epoch = self.epoch.wrapping_add(is_of_routes.into());
        match change {
            Change::Host(host) => self.host = host,
            Change::Rules(rules) => self.rules = rules,
            Change::HostDoubt(is_in_doubt) => self.is_host_in_doubt = is_in_doubt,
            Change::Route(change) => self.fibs[change.family()].apply(&change),
            Change::Routes(family, fib) => self.fibs[family] = *fib,
            Change::Doubt(family, doubt) => self.fibs[family].add_doubt(doubt),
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

impl Tables {
    #[inline]
    pub(super) fn rules_for(&self, address: IpAddr) -> &[Rule] {
        &self.rules[usize::from(address.is_ipv6())]
    }

    #[inline]
    pub(super) fn fib(&self, address: IpAddr) -> &Fib {
        &self.fibs[usize::from(address.is_ipv6())]
    }

    /// The route that the rules lead to, whatever the doubts. `None` if only the kernel can tell.
    #[inline]
    pub(super) fn walk(&self, flow: &Flow) -> Option<&Target> {
        const UNREACHABLE: &Target = &Target::Nowhere(NoRoute::Unreachable);
        let fib = self.fib(flow.destination);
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
            let Some((bits, target)) = fib.lookup(table, flow.destination) else { continue };
            if table == rules::LOCAL && self.main_may_outrank(bits, flow.destination) {
                return None;
            }
            let is_suppressed = rule.suppressed_bits.is_some_and(|most| bits <= most);
            match target {
                // A flow that is bound to an interface may pass over it.
                Target::Throw if flow.output != 0 => return None,
                Target::Throw => {}
                // IPv4 and IPv6 differ in whether they suppress a route that refuses.
                Target::Nowhere(NoRoute::Unreachable) if is_suppressed => return None,
                Target::Unknown(_) => return None,
                _ if is_suppressed => {}
                _ => return Some(target),
            }
        }
        Some(UNREACHABLE)
    }

    /// Whether a route of the main table may win over one of `bits` in the local table. For IPv4 the two are
    /// one trie until the first rule is added or deleted, and no dump tells whether that has happened.
    fn main_may_outrank(&self, bits: u8, to: IpAddr) -> bool {
        to.is_ipv4()
            && self.rules[0].iter().all(Rule::is_standard)
            && self.fibs[0].lookup(rules::MAIN, to).is_some_and(|(longest, _)| longest > bits)
    }

    /// `None` if only the kernel can tell.
    #[inline]
    pub(super) fn lookup(&self, flow: &Flow) -> Option<Answer> {
        let fib = self.fib(flow.destination);
        if self.is_host_in_doubt || (fib.has_doubts() && fib.doubts_about(self.walk(flow))) {
            // The kernel's answer would not say that the source is not the host's, for one.
            return self.check(flow).err().map(Err);
        }
        let mut answer = self.lookup_in_routes(flow)?;
        if let (Ok(hop), false) = (&mut answer, self.exceptions.is_empty()) {
            match self.exceptions.get(&flow.destination) {
                Some(&Exception::Mtu(mtu)) => hop.metrics.mtu = Some(mtu),
                Some(Exception::Other) => return None,
                None => {}
            }
        }
        Some(answer)
    }

    /// What the copy's routes say, whatever the doubts and the exceptions.
    #[inline]
    pub(super) fn lookup_in_routes(&self, flow: &Flow) -> Option<Answer> {
        if let Err(refusal) = self.check(flow) {
            return Some(Err(refusal));
        }
        let is_in_vrf = |index| index != 0 && self.host.link(index).is_none_or(|it| it.is_in_vrf);
        if is_link_local(flow.destination) || is_in_vrf(flow.input) || is_in_vrf(flow.output) {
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
    pub(super) fn obstacles(&self) -> Vec<&'static str> {
        let mut all: Vec<_> = self.fibs.iter().flat_map(Fib::obstacles).collect();
        all.sort_unstable();
        all.dedup();
        if !self.fibs.iter().all(Fib::is_whole) {
            all.push("the routes have changed faster than they could be read");
        }
        if self.rules.iter().flatten().any(|rule| !rule.is_understood) {
            all.push("a rule has a `tos`, or a rarer selector");
        }
        if self.host.links.values().any(|link| link.is_in_vrf) {
            all.push("an interface is in a VRF");
        }
        all
    }
}
