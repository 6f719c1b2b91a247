//! What only the UDP socket asks of the copy: which datagrams the kernel would deliver to the host, and
//! the route of a datagram that the kernel socket could send instead.

use std::net::IpAddr;
use std::sync::{Arc, PoisonError};

use nix::sys::eventfd::EventFd;

use super::config::LinkConfig;
use super::fib::RouteTarget;
use super::flow::{Flow, NoRoute, Route};
use super::reader::RouteReader;
use super::router::{ANSWER_CACHE_SIZE, Resolver};
use super::rules::{FibAction, FibRule, LOCAL_TABLE, MAIN_TABLE, Selector};
use super::tables::RoutingTables;
use crate::filter::Prefix;
use crate::host::ip_version::IpVersion;
use crate::host::links::{LOOPBACK, is_link_local};
use crate::want::{Fallback, FallbackKind};

/// What the kernel's check of the reverse path makes of a packet.
enum ReversePath {
    Accepted,
    Refused,
    AskKernel,
}

impl Resolver {
    /// For a caller that has a kernel socket to send through otherwise. That socket resolves neighbours,
    /// and is quicker than asking about more flows than the cache holds.
    #[inline]
    pub(crate) fn route_if_cheap(&mut self, tables: &RoutingTables, flow: &Flow) -> Option<Route> {
        // Even the links and the neighbours may be out of date then.
        if tables.fib_for(flow.destination).has_missed_changes() {
            return None;
        }
        let (_, resolved) = self.find(tables, flow, ANSWER_CACHE_SIZE).ok()?;
        let (route, neighbour) = resolved.ok()?;
        if neighbour.claim_check() { None } else { Some(route) }
    }
}

impl RouteReader {
    /// Has `event` written whenever links, addresses, rules or the local table have changed.
    pub(crate) fn subscribe(&self, event: &Arc<EventFd>) {
        let subscribers = &self.shared.requests.subscribers;
        let mut subscribers = subscribers.lock().unwrap_or_else(PoisonError::into_inner);
        subscribers
            .retain(|other| other.strong_count() > 0 && other.as_ptr() != Arc::as_ptr(event));
        subscribers.push(Arc::downgrade(event));
    }

    /// Whether the kernel would refuse a packet of `arrival`, which a filter made from the copy has let in
    /// on `link`. That link is from [`RoutingTables::link_that_may_refuse`].
    #[inline]
    pub(crate) fn refuses(
        &self,
        tables: &RoutingTables,
        link: &LinkConfig,
        arrival: &Flow,
    ) -> bool {
        match tables.check_reverse_path(link, arrival) {
            ReversePath::Accepted => false,
            ReversePath::Refused => true,
            ReversePath::AskKernel => self.kernel_refuses(tables, arrival),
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
            let target = self.follow_rules(&Flow::to(address).arrived_on(index));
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
            return Err("`rp_filter` is strict and a route has several next hops, or the like");
        }

        let mut sources = fib.ipv4_prefixes(LOCAL_TABLE);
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
    fn check_reverse_path(&self, link: &LinkConfig, arrival: &Flow) -> ReversePath {
        if self.is_host_in_doubt {
            return ReversePath::AskKernel;
        }
        let Some(source @ IpAddr::V4(_)) = arrival.source else { return ReversePath::Accepted };
        let reply = Flow::to(source).source(arrival.destination).dscp(arrival.dscp);
        let reply = if self.rules[IpVersion::V4].iter().any(FibRule::has_packets_dissected) {
            reply.transport(arrival.protocol, arrival.destination_port, arrival.source_port)
        } else {
            reply.transport(0, 0, 0)
        };
        let target = self.follow_rules(&reply);
        if self.fibs[IpVersion::V4].doubts_about(target) {
            return ReversePath::AskKernel;
        }
        let is_refused = match target {
            Some(RouteTarget::Unicast(route)) => {
                route.interface != arrival.input && link.has_strict_rp_filter()
            }
            Some(RouteTarget::Nowhere(reason)) => *reason == NoRoute::Unreachable,
            _ if link.has_strict_rp_filter() => return ReversePath::AskKernel,
            // There is a route back, as with several next hops, and that is all that loose mode wants.
            _ => false,
        };
        if is_refused { ReversePath::Refused } else { ReversePath::Accepted }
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
