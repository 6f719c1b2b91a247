//! What only the UDP socket asks of the copy: which datagrams the kernel would deliver to the host, and
//! the route of a datagram that the kernel socket could send instead.

use std::net::IpAddr;
use std::sync::{Arc, PoisonError};

use nix::sys::eventfd::EventFd;

use super::config::LinkConfig;
use super::fib::RouteTarget;
use super::flow::{Flow, NoRoute, Route};
use super::multipath::NextHopGroup;
use super::reach::{Reach, ReachFinder};
use super::reader::RouteReader;
use super::router::{ANSWER_CACHE_SIZE, ResolvedHop};
use super::rules::{FibAction, FibRule, LOCAL_TABLE, MAIN_TABLE, Selector};
use super::tables::RoutingTables;
use crate::filter::Prefix;
use crate::host::ip_version::IpVersion;
use crate::host::links::{LOOPBACK, is_link_local};
use crate::want::{Fallback, FallbackKind};

/// Whether the kernel would take a datagram from its source.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum SourceCheck {
    Refused,
    /// While the tables' generation lasts, so is every arrival on that link for the same address from a
    /// source within the reach, whatever its ports and DSCP.
    Accepted(Option<Reach>),
}

/// What the kernel's check of the reverse path makes of a packet.
pub(super) enum ReversePath {
    Accepted(Option<Reach>),
    Refused,
    AskKernel,
}

impl RouteReader {
    /// The route of a datagram. `None` leaves it to the kernel socket, which also resolves and confirms
    /// neighbours. The firewall may drop a datagram before that, so the follower's thread has it done for
    /// a socket that bypasses the firewall.
    ///
    /// While the tables' generation lasts, a flow that differs only in its destination port, and in a
    /// destination within the reach, has the same route and needs no call. With no reach, that holds for
    /// this flow alone.
    #[inline]
    pub(crate) fn route_for_socket(
        &self,
        tables: &RoutingTables,
        flow: &Flow,
        bypasses_firewall: bool,
    ) -> Option<(Route, Option<Reach>)> {
        // Even the links and the neighbours may be out of date then.
        if !bypasses_firewall && tables.fib_for(flow.destination).has_missed_changes() {
            return None;
        }
        let mut reach = ReachFinder::around(flow.destination);
        let mut found = None;
        if let Some(result) = tables.lookup(flow, &mut reach) {
            let hop = result.ok()?;
            let resolved = tables.resolve(&hop);
            if resolved.is_ok() || !hop.is_ipv6_gateway_of(flow) {
                found = Some((hop, resolved));
            }
        }
        let (found, reach) = match found {
            Some(found) => (found, reach.finish()),
            None => self.ask_for_socket(tables, flow, bypasses_firewall)?,
        };
        if bypasses_firewall {
            let route = self.solicit_if_due(flow, found).ok()?;
            return Some((route, reach));
        }
        let (_, resolved) = found;
        let (route, neighbour) = resolved.ok()?;
        if neighbour.claim_check() { None } else { Some((route, reach)) }
    }

    #[cold]
    fn ask_for_socket<'a>(
        &self,
        tables: &'a RoutingTables,
        flow: &Flow,
        bypasses_firewall: bool,
    ) -> Option<(ResolvedHop<'a>, Option<Reach>)> {
        // In a forked child, a thread that is gone may hold the lock.
        if self.shared.is_inherited() {
            return None;
        }
        if !bypasses_firewall && tables.answer_may_differ_from_socket(flow) {
            return None;
        }
        // The kernel socket is quicker than asking about more flows than the cache holds, but it does
        // not get past the firewall.
        let most_questions = if bypasses_firewall { usize::MAX } else { ANSWER_CACHE_SIZE };
        let resolver = &self.shared.departure_resolver;
        let mut resolver = resolver.lock().unwrap_or_else(PoisonError::into_inner);
        let found = resolver.find(tables, flow, most_questions).ok()?;
        if tables.answers_hold_for_all_ports(flow.destination) {
            Some((found, Some(Reach::only(flow.destination))))
        } else {
            Some((found, None))
        }
    }

    /// Has `event` written whenever links, addresses, rules or the local table have changed.
    pub(crate) fn subscribe(&self, event: &Arc<EventFd>) {
        let subscribers = &self.shared.requests.subscribers;
        let mut subscribers = subscribers.lock().unwrap_or_else(PoisonError::into_inner);
        subscribers
            .retain(|other| other.strong_count() > 0 && other.as_ptr() != Arc::as_ptr(event));
        subscribers.push(Arc::downgrade(event));
    }

    /// Whether the kernel would take a packet of `arrival`, which a filter made from the copy has let in
    /// on `link`. That link is from [`RoutingTables::link_that_may_refuse`].
    #[inline]
    pub(crate) fn check_source(
        &self,
        tables: &RoutingTables,
        link: &LinkConfig,
        arrival: &Flow,
    ) -> SourceCheck {
        match tables.check_reverse_path(link, arrival) {
            ReversePath::Accepted(reach) => SourceCheck::Accepted(reach),
            ReversePath::Refused => SourceCheck::Refused,
            ReversePath::AskKernel if self.kernel_refuses(tables, arrival) => SourceCheck::Refused,
            ReversePath::AskKernel => SourceCheck::Accepted(None),
        }
    }

    #[cold]
    fn kernel_refuses(&self, tables: &RoutingTables, arrival: &Flow) -> bool {
        if self.shared.is_inherited() {
            return false;
        }
        let resolver = &self.shared.arrival_resolver;
        let mut resolver = resolver.lock().unwrap_or_else(PoisonError::into_inner);
        // A next hop means that the packet is not for this host.
        matches!(resolver.ask(tables, arrival, usize::MAX), Ok(_) | Err(NoRoute::Unreachable))
    }

    /// The fallbacks of a UDP socket, which receives as well as routes.
    pub(crate) fn fallbacks(&self) -> Vec<Fallback> {
        let mut fallbacks = self.routing_fallbacks();
        let prefixes = self.tables().local_prefixes();
        if let [first, others @ ..] = &prefixes[..] {
            let more = match others.len() {
                0 => String::new(),
                count => format!(" (and {count} more)"),
            };
            let reason = format!(
                "{first}{more} is routed as local, so the kernel socket receives the datagrams for \
                 it; an address from `ip address add` has the fast path"
            );
            fallbacks.push(Fallback::new(FallbackKind::FastPath, reason));
        }
        fallbacks
    }
}

impl RoutingTables {
    /// Whether the kernel, when asked, may name another next hop than it gives a socket's datagram.
    fn answer_may_differ_from_socket(&self, flow: &Flow) -> bool {
        let version = IpVersion::of(flow.destination);
        let settings = self.host.multipath_hash[version];
        if flow.output != 0
            || !settings.is_some_and(|settings| settings.answers_differ_from_sockets)
        {
            return false;
        }
        let fib = &self.fibs[version];
        let target = self.target_of(flow);
        let is_sure = !self.is_host_in_doubt && !fib.doubts_about(target);
        let has_one_next_hop = is_sure && matches!(target, Some(RouteTarget::Unicast(_)));
        !has_one_next_hop && (fib.has_groups() || fib.has_unsupported_routes())
    }

    /// The addresses for which the kernel takes any datagram that comes in on `link`, in order. An
    /// error says why there is no telling.
    pub(crate) fn local_addresses(
        &self,
        index: u32,
        link: &LinkConfig,
    ) -> Result<Vec<IpAddr>, &'static str> {
        if link.is_in_vrf {
            return Err("the interface is in a VRF");
        }
        for rules in self.rules.iter() {
            let mut before_local = rules.iter().take_while(|rule| !rule.is_standard_local());
            if before_local.any(FibRule::looks_at_sender) {
                return Err("a rule for sources or ports comes before that of the local table");
            }
        }

        let mut local = Vec::new();
        for &address in &self.host.addresses {
            let target = self.target_of(&Flow::to(address).arrived_on(index));
            if target == Some(&RouteTarget::Nowhere(NoRoute::Local)) {
                local.push(address);
            }
        }
        for address in &link.addresses {
            if is_link_local(address.own) {
                local.push(address.own);
            }
        }
        if link.ipv6.is_none() {
            local.retain(IpAddr::is_ipv4);
        }
        local.sort_unstable();
        Ok(local)
    }

    /// The prefixes that a route makes the host's own without an address on any link, in order.
    fn local_prefixes(&self) -> Vec<Prefix> {
        let mut prefixes = Vec::new();
        for &(table, prefix) in self.fibs.iter().flat_map(|fib| &fib.local_prefixes) {
            let address = prefix.address();
            let is_own_address = prefix == address.into() && self.host.addresses.contains(&address);
            // Other tables are for the packets that a rule picks, as a transparent proxy has them.
            if matches!(table, LOCAL_TABLE | MAIN_TABLE) && !is_own_address {
                prefixes.push(prefix);
            }
        }
        prefixes.sort_unstable();
        prefixes
    }

    /// The IPv4 sources that the kernel may refuse whatever `rp_filter` is, in order: the host's own
    /// addresses, and broadcast addresses. An error says why the copy cannot do the work of `rp_filter`
    /// on `link`.
    pub(crate) fn suspect_sources(&self, link: &LinkConfig) -> Result<Vec<Prefix>, &'static str> {
        let fib = &self.fibs[IpVersion::V4];
        let rules = &self.rules[IpVersion::V4];
        let has_rp_filter = link.rp_filter != 0;
        // Even with `rp_filter` off, the kernel refuses a source to which the route back is local.
        let has_local_by_rule = fib.local_prefixes.iter().any(|&(table, _)| table != LOCAL_TABLE);
        let mark_matters = link.src_valid_mark && rules.iter().any(FibRule::looks_at_mark);
        if mark_matters && (has_rp_filter || has_local_by_rule) {
            return Err(
                "`src_valid_mark` is on and a rule has an `fwmark`, which the firewall may set",
            );
        }
        if has_rp_filter && rules.iter().any(|rule| !rule.is_understood) {
            return Err("`rp_filter` is on and a rule has a `tos`, or a rarer selector");
        }
        if has_rp_filter && !fib.is_complete() {
            return Err("`rp_filter` is on and the routes must be read again");
        }
        if link.has_strict_rp_filter() && fib.has_unsupported_routes() {
            return Err(
                "`rp_filter` is strict and a route has a `tos`, or the same prefix and metric as another, or the like",
            );
        }

        let mut sources = fib.prefixes(LOCAL_TABLE);
        for &own in &self.host.addresses {
            if own.is_ipv4() {
                sources.push(own.into());
            }
        }
        sources.sort_unstable_by_key(|prefix| (prefix.address(), prefix.bits()));
        sources.dedup();
        Ok(sources)
    }

    /// The link with this index, if the kernel might refuse a packet that a filter made from the copy
    /// has let in there.
    #[inline]
    pub(crate) fn link_that_may_refuse(&self, index: u32) -> Option<&LinkConfig> {
        let link = self.host.link(index)?;
        // A packet that waits on a link that is down came while the link still had its routes.
        let may_refuse = link.is_running && (link.rp_filter != 0 || self.is_host_in_doubt);
        if may_refuse { Some(link) } else { None }
    }

    /// Does the work of `rp_filter`, which looks up the route of a reply to `arrival`.
    #[inline]
    pub(super) fn check_reverse_path(&self, link: &LinkConfig, arrival: &Flow) -> ReversePath {
        if self.is_host_in_doubt {
            return ReversePath::AskKernel;
        }
        let Some(source) = arrival.source else { return ReversePath::Accepted(None) };
        let mut reach = ReachFinder::around(source);
        reach.spans_source_ports = true;
        if source.is_ipv6() || link.rp_filter == 0 {
            return ReversePath::Accepted(reach.finish());
        }
        let reply = Flow::to(source).source(arrival.destination).dscp(arrival.dscp);
        let reply = if self.rules[IpVersion::V4].iter().any(FibRule::has_packets_dissected) {
            reply.transport(arrival.protocol, arrival.destination_port, arrival.source_port)
        } else {
            reply.transport(0, 0, 0)
        };
        let target = self.follow_rules(&reply, &mut reach);
        if self.fibs[IpVersion::V4].doubts_about(target) {
            return ReversePath::AskKernel;
        }
        let is_refused = match target {
            Some(RouteTarget::Unicast(route)) => {
                route.interface != arrival.input && link.has_strict_rp_filter()
            }
            Some(RouteTarget::Multipath(group)) => {
                if !self.has_working_member(group) {
                    return ReversePath::AskKernel;
                }
                // Any member will do, even a dead one.
                let leads_back =
                    group.members.iter().any(|member| member.route.interface == arrival.input);
                !leads_back && link.has_strict_rp_filter()
            }
            Some(RouteTarget::Nowhere(reason)) => *reason == NoRoute::Unreachable,
            _ if link.has_strict_rp_filter() => return ReversePath::AskKernel,
            // There is a route back, and that is all that loose mode wants.
            _ => return ReversePath::Accepted(None),
        };
        if is_refused { ReversePath::Refused } else { ReversePath::Accepted(reach.finish()) }
    }

    /// If not, the kernel may pass over the route.
    fn has_working_member(&self, group: &NextHopGroup) -> bool {
        group.members.iter().any(|member| {
            let link = self.host.link(member.route.interface);
            !member.is_dead && link.is_some_and(|link| link.is_running)
        })
    }
}

impl LinkConfig {
    /// Whether `rp_filter` wants the route back to lead out of this very link. Loose mode wants that too
    /// on a link with no IPv4 address.
    #[inline]
    fn has_strict_rp_filter(&self) -> bool {
        match self.rp_filter {
            0 => false,
            1 => true,
            _ => !self.addresses.iter().any(|address| address.own.is_ipv4()),
        }
    }
}

impl FibRule {
    /// Whether it is the rule for the local table that the kernel starts with.
    fn is_standard_local(&self) -> bool {
        self.is_standard() && self.action == FibAction::Table(LOCAL_TABLE)
    }

    /// Whether it can tell two datagrams apart that arrive for one address.
    fn looks_at_sender(&self) -> bool {
        let is_of_sender =
            |selector: &Selector| matches!(selector, Selector::Source(_)) || selector.is_of_ports();
        !self.is_understood || self.selectors.iter().any(is_of_sender)
    }

    fn looks_at_mark(&self) -> bool {
        self.selectors.iter().any(|selector| matches!(selector, Selector::Mark { .. }))
    }

    /// Whether it makes the kernel read the protocol and the ports of packets that come in.
    #[inline]
    fn has_packets_dissected(&self) -> bool {
        let is_of_transport = |selector: &Selector| {
            matches!(selector, Selector::Protocol(_)) || selector.is_of_ports()
        };
        self.selectors.iter().any(is_of_transport)
            && !self.selectors.contains(&Selector::Input(LOOPBACK))
    }
}
