//! The copy of the kernel's tables, and the lookups in it.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;

use left_right::Absorb;

use super::config::{HostConfig, LinkConfig};
use super::fib::{Doubt, Fib, RouteChange, RouteTarget};
use super::flow::{Exit, Flow, Hop, HopResult, NoRoute, Route};
use super::multipath::{HopChoosers, NextHopGroup};
use super::neighbours::{Neighbour, Neighbours, NextHop};
use super::reach::{Reach, ReachFinder};
use super::rules::{FibAction, FibRule, FibRules, LOCAL_TABLE, MAIN_TABLE, RuleMatch};
use crate::host::ip_version::{IpVersion, PerVersion};
use crate::host::links::is_link_local;

/// What the kernel has learnt of one destination from ICMP.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Exception {
    Mtu(u32),
    /// A redirect, say. The kernel is asked.
    Other,
}

#[derive(Clone, Default)]
pub(crate) struct RoutingTables {
    pub(crate) host: Arc<HostConfig>,
    pub(super) rules: FibRules,
    /// A change of an address, a rule or a setting has been announced, and has not been read yet.
    pub(super) is_host_in_doubt: bool,
    pub(super) fibs: PerVersion<Fib>,
    pub(super) hop_choosers: Arc<HopChoosers>,
    neighbours: Neighbours,
    pub(super) exceptions: BTreeMap<IpAddr, Exception>,
    /// Changes whenever the result of a lookup may have.
    generation: u64,
    /// Changes whenever an answer that the kernel gave may have become wrong.
    pub(super) epoch: u32,
    /// Changes once a second, so that a lookup needs no clock.
    pub(super) second: u32,
}

#[derive(Clone)]
pub(super) enum TableChange {
    Host(Arc<HostConfig>),
    Rules(FibRules),
    HostDoubt(bool),
    Route(RouteChange),
    /// Follows a run of `Route`s.
    EndOfRoutes,
    Routes(IpVersion, Box<Fib>),
    Doubt(IpVersion, Doubt),
    HopChoosers(Arc<HopChoosers>),
    /// `None` removes the entry, here and in `Exception`.
    Neighbour(NextHop, Option<Neighbour>),
    Neighbours(Neighbours),
    Exception(IpAddr, Option<Exception>),
    NextSecond,
}

// There are two copies. Readers use one while the other takes the changes, and then they swap.
impl Absorb<TableChange> for RoutingTables {
    fn absorb_first(&mut self, change: &mut TableChange, other: &Self) {
        self.absorb_second(change.clone(), other);
    }

    fn absorb_second(&mut self, change: TableChange, _: &Self) {
        let outdates_answers = match &change {
            // The failure of an IPv6 gateway makes the kernel choose another route.
            TableChange::Neighbour((_, address), None) => {
                self.fibs[IpVersion::V6].has_ipv6_gateway(*address)
            }
            TableChange::Neighbour(..) | TableChange::Neighbours(_) => false,
            _ => true,
        };
        if outdates_answers {
            self.epoch = self.epoch.wrapping_add(1);
        }
        if !self.is_repeated_by(&change) {
            self.generation += 1;
        }
        match change {
            TableChange::Host(host) => self.host = host,
            TableChange::HopChoosers(choosers) => self.hop_choosers = choosers,
            TableChange::Rules(rules) => self.rules = rules,
            TableChange::HostDoubt(is_in_doubt) => self.is_host_in_doubt = is_in_doubt,
            TableChange::Route(change) => self.fibs[change.version()].apply(&change),
            TableChange::EndOfRoutes => {
                for version in IpVersion::BOTH {
                    self.fibs[version].make_spans();
                }
            }
            TableChange::Routes(version, fib) => self.fibs[version] = *fib,
            TableChange::Doubt(version, doubt) => self.fibs[version].add_doubt(doubt),
            TableChange::Neighbour(next_hop, Some(neighbour)) => {
                self.neighbours.insert(next_hop, neighbour);
            }
            TableChange::Neighbour(next_hop, None) => {
                self.neighbours.remove(&next_hop);
            }
            TableChange::Neighbours(neighbours) => self.neighbours = neighbours,
            TableChange::Exception(destination, Some(exception)) => {
                self.exceptions.insert(destination, exception);
            }
            TableChange::Exception(destination, None) => {
                self.exceptions.remove(&destination);
            }
            TableChange::NextSecond => self.second = self.second.wrapping_add(1),
        }
    }

    fn sync_with(&mut self, first: &Self) {
        self.clone_from(first);
    }
}

impl RoutingTables {
    /// Another number whenever a route, its link, its neighbour or a setting of the host may have changed.
    /// It also changes about once a second, when the tables are read again.
    #[cfg(feature = "udp")]
    #[inline]
    pub(crate) fn generation(&self) -> u64 {
        self.generation
    }

    /// Whether `change` only says of neighbours what is known, as most news of them does.
    fn is_repeated_by(&self, change: &TableChange) -> bool {
        let is_known = |(next_hop, new): (&NextHop, &Neighbour)| {
            self.neighbours.get(next_hop).is_some_and(|old| new.repeats(old))
        };
        match change {
            TableChange::Neighbour(next_hop, Some(new)) => is_known((next_hop, new)),
            TableChange::Neighbours(all) => {
                all.len() == self.neighbours.len() && all.iter().all(is_known)
            }
            _ => false,
        }
    }

    #[inline]
    pub(super) fn rules_for(&self, address: IpAddr) -> &[FibRule] {
        &self.rules[IpVersion::of(address)]
    }

    #[inline]
    pub(super) fn fib_for(&self, address: IpAddr) -> &Fib {
        &self.fibs[IpVersion::of(address)]
    }

    /// The next hop of `flow`, or why it has none. `None` if only the kernel can tell.
    #[inline]
    pub(super) fn lookup(&self, flow: &Flow, reach: &mut ReachFinder) -> Option<HopResult> {
        let fib = self.fib_for(flow.destination);
        if self.is_host_in_doubt || (fib.has_doubts() && fib.doubts_about(self.target_of(flow))) {
            // The kernel's answer would not say that the source is not the host's, for one.
            return match self.validate(flow) {
                Ok(()) => None,
                Err(refusal) => Some(Err(refusal)),
            };
        }
        let mut result = self.lookup_in_routes(flow, reach)?;
        if let Ok(hop) = &mut result
            && !self.exceptions.is_empty()
        {
            self.split_at_exceptions(flow.destination, reach);
            match self.exceptions.get(&flow.destination) {
                Some(&Exception::Mtu(mtu)) => hop.metrics.mtu = Some(mtu),
                Some(Exception::Other) => return None,
                None => {}
            }
        }
        Some(result)
    }

    fn split_at_exceptions(&self, destination: IpAddr, reach: &mut ReachFinder) {
        if !reach.is_active() {
            return;
        }
        let below = self.exceptions.range(..destination).next_back();
        let from_here = self.exceptions.range(destination..).next();
        for (&address, _) in below.into_iter().chain(from_here) {
            if address.is_ipv4() == destination.is_ipv4() {
                reach.split_at(Reach::only(address));
            }
        }
    }

    /// Like [`lookup`](Self::lookup), whatever the doubts and the exceptions.
    #[inline]
    pub(super) fn lookup_in_routes(
        &self,
        flow: &Flow,
        reach: &mut ReachFinder,
    ) -> Option<HopResult> {
        if let Err(refusal) = self.validate(flow) {
            return Some(Err(refusal));
        }
        if is_link_local(flow.destination)
            || self.may_be_in_vrf(flow.input)
            || self.may_be_in_vrf(flow.output)
        {
            return None;
        }
        reach.split_at_special_addresses(flow.destination);
        // A flow that is bound to an interface passes over routes on others, and may need none.
        let is_unbound = flow.output == 0;
        let route = match self.follow_rules(flow, reach)? {
            RouteTarget::Unicast(route) if is_unbound || flow.output == route.interface => route,
            RouteTarget::Multipath(group) => return self.choose_hop(group, flow, reach).map(Ok),
            RouteTarget::Nowhere(reason) if is_unbound => return Some(Err(*reason)),
            _ => return None,
        };
        self.host.hop_by(route, flow, reach).map(Ok)
    }

    /// The next hops of the route of `flow`, if that has several.
    pub(super) fn group_of(&self, flow: &Flow) -> Option<&NextHopGroup> {
        if self.validate(flow).is_err() || is_link_local(flow.destination) {
            return None;
        }
        match self.target_of(flow)? {
            RouteTarget::Multipath(group) => Some(group),
            _ => None,
        }
    }

    #[inline]
    pub(super) fn has_neighbour(&self, next_hop: NextHop) -> bool {
        self.neighbours.contains_key(&next_hop)
    }

    /// An `interface` of 0 is none.
    #[inline]
    fn may_be_in_vrf(&self, interface: u32) -> bool {
        interface != 0 && self.host.link(interface).is_none_or(|link| link.is_in_vrf)
    }

    /// Refuses a flow that no route could take.
    #[inline]
    fn validate(&self, flow: &Flow) -> Result<(), NoRoute> {
        let destination = flow.destination;
        if destination.is_unspecified() || destination.is_loopback() {
            return Err(NoRoute::Local);
        }
        if destination.is_multicast() || destination == Ipv4Addr::BROADCAST {
            return Err(NoRoute::NeedsKernel);
        }
        if flow.source.is_some_and(|source| source.is_ipv4() != destination.is_ipv4()) {
            return Err(NoRoute::Unreachable);
        }
        if flow.input != 0 {
            self.host.link(flow.input).ok_or(NoRoute::Unreachable)?;
        } else if let Some(source) = flow.source
            && !self.is_own_source(source, flow.output)
        {
            return Err(NoRoute::Unreachable);
        }
        Ok(())
    }

    /// The flow to ask the kernel about, for the route of `flow`. The kernel routes no IPv4 packet from an
    /// interface that has forwarding off. But the host's own packet has the same route, unless a rule tells
    /// the two apart.
    pub(super) fn flow_to_ask_about(&self, flow: &Flow) -> Result<Flow, NoRoute> {
        let Some(link) = self.host.link(flow.input) else { return Ok(*flow) };
        if flow.destination.is_ipv6() || link.forwards[IpVersion::V4] {
            return Ok(*flow);
        }
        let own = Flow { source: None, input: 0, ..*flow };
        if self.routes_alike(flow, &own) { Ok(own) } else { Err(NoRoute::ForwardingOff) }
    }

    /// Whether `flow` is sure to have the route of the host's `own` flow to the same destination.
    pub(super) fn routes_alike(&self, flow: &Flow, own: &Flow) -> bool {
        let mut rules = self.rules_for(flow.destination).iter();
        !self.may_be_in_vrf(flow.input) && !rules.any(|rule| rule.tells_apart(flow, own))
    }

    /// An address that is link-local, or in a VRF, counts only on its own link.
    #[inline]
    fn is_own_source(&self, source: IpAddr, output: u32) -> bool {
        if self.host.addresses.contains(&source) {
            return true;
        }
        let Some(link) = self.host.link(output) else { return false };
        link.addresses.iter().any(|address| address.own == source)
    }

    /// The route that the rules lead to, whatever the doubts. `None` if only the kernel can tell.
    #[inline]
    pub(super) fn target_of(&self, flow: &Flow) -> Option<&RouteTarget> {
        self.follow_rules(flow, &mut ReachFinder::idle())
    }

    /// Like [`target_of`](Self::target_of), and narrows `reach` to the destinations with that route.
    #[inline]
    pub(super) fn follow_rules(
        &self,
        flow: &Flow,
        reach: &mut ReachFinder,
    ) -> Option<&RouteTarget> {
        const UNREACHABLE: &RouteTarget = &RouteTarget::Nowhere(NoRoute::Unreachable);
        let fib = self.fib_for(flow.destination);
        let mut rules = self.rules_for(flow.destination);
        while let Some(rule) = rules.split_off_first() {
            rule.narrow(flow, reach);
            match rule.matches(flow) {
                RuleMatch::Yes => {}
                RuleMatch::No => continue,
                RuleMatch::AskKernel => return None,
            }
            let table = match rule.action {
                FibAction::Table(table) => table,
                FibAction::Goto(priority) => {
                    let position = rules.iter().position(|rule| rule.priority == priority);
                    rules = &rules[position.unwrap_or(0)..];
                    continue;
                }
                FibAction::Nothing => continue,
                FibAction::Refuse => return Some(UNREACHABLE),
            };
            let Some((bits, target)) = fib.lookup(table, flow.destination, reach) else { continue };
            if table == LOCAL_TABLE && self.main_may_outrank(bits, flow.destination, reach) {
                return None;
            }
            let is_suppressed = rule.suppressed_bits.is_some_and(|most| bits <= most);
            match target {
                // A flow that is bound to an interface may pass over the route that throws.
                RouteTarget::Throw if flow.output != 0 => return None,
                RouteTarget::Throw => {}
                // IPv4 and IPv6 differ in whether they suppress a route that refuses.
                RouteTarget::Nowhere(NoRoute::Unreachable) if is_suppressed => return None,
                RouteTarget::Unsupported(_) => return None,
                _ if is_suppressed => {}
                _ => return Some(target),
            }
        }
        Some(UNREACHABLE)
    }

    /// Whether a route of the main table may win over one of `bits` in the local table. For IPv4 the two are
    /// one trie until the first rule is added or deleted, and no dump tells whether that has happened.
    fn main_may_outrank(&self, bits: u8, destination: IpAddr, reach: &mut ReachFinder) -> bool {
        if destination.is_ipv6() || !self.rules[IpVersion::V4].iter().all(FibRule::is_standard) {
            return false;
        }
        let in_main = self.fibs[IpVersion::V4].lookup(MAIN_TABLE, destination, reach);
        in_main.is_some_and(|(main_bits, _)| main_bits > bits)
    }

    /// The part of [`resolve`](Self::resolve) that needs no neighbour and no Ethernet.
    pub(super) fn exit_of(&self, hop: &Hop) -> Result<Exit, NoRoute> {
        let link = self.host.link(hop.interface).ok_or(NoRoute::Unreachable)?;
        let (mtu, _) = self.mtu_and_ttl(link, hop)?;
        Ok(Exit { interface: hop.interface, mtu })
    }

    #[inline]
    fn mtu_and_ttl(&self, link: &LinkConfig, hop: &Hop) -> Result<(u32, u8), NoRoute> {
        let (mtu, ttl) = match (hop.source, link.ipv6) {
            (IpAddr::V4(_), _) => (link.mtu, self.host.default_ttl[0]),
            (IpAddr::V6(_), Some(settings)) => (settings.mtu, settings.hop_limit),
            (IpAddr::V6(_), None) => return Err(NoRoute::Unreachable),
        };
        Ok((hop.metrics.mtu.unwrap_or(mtu).min(link.mtu), hop.metrics.ttl.unwrap_or(ttl)))
    }

    /// Makes a route of `hop`, with what its link and the neighbour table say.
    #[inline]
    pub(super) fn resolve(&self, hop: &Hop) -> Result<(Route, &Neighbour), NoRoute> {
        let &Hop { interface, next_hop, source, metrics } = hop;
        let link = self.host.link(interface).ok_or(NoRoute::Unreachable)?;
        let source_mac = link.mac.ok_or(NoRoute::NeedsKernel)?;
        let (mtu, ttl) = self.mtu_and_ttl(link, hop)?;
        let neighbour = self.neighbours.get(&(interface, next_hop)).ok_or(NoRoute::Unresolved)?;
        let route = Route {
            interface,
            source_mac,
            next_hop,
            next_hop_mac: neighbour.mac,
            source,
            mtu,
            is_mtu_locked: metrics.is_mtu_locked,
            ttl,
        };
        Ok((route, neighbour))
    }

    /// What makes lookups ask the kernel just now, in words.
    pub(super) fn reasons_to_ask_kernel(&self) -> Vec<&'static str> {
        let mut reasons: Vec<_> = self.fibs.iter().flat_map(Fib::unsupported_reasons).collect();
        reasons.extend(self.reasons_not_to_choose());
        reasons.sort_unstable();
        reasons.dedup();
        if !self.fibs.iter().all(Fib::is_complete) {
            reasons.push("the routes have changed faster than they could be read");
        }
        if self.rules.iter().flatten().any(|rule| !rule.is_understood) {
            reasons.push("a rule has a `tos`, or a rarer selector");
        }
        if self.host.links.values().any(|link| link.is_in_vrf) {
            reasons.push("an interface is in a VRF");
        }
        reasons
    }
}
