//! The routing tables: a prefix trie for each, and the changes that netlink announces.
//!
//! Where the copy cannot be sure which route the kernel takes, it says so, and the kernel is asked.

use std::net::IpAddr;
use std::sync::Arc;

use foldhash::{HashMap, HashSet};

use super::flow::{Metrics, NoRoute};
use super::message::{RTA_ENCAP, RTA_NH_ID, RouteMessage};
use super::multipath::NextHopGroup;
use super::prefixes::PrefixTable;
use super::reach::ReachFinder;
use crate::filter::Prefix;
use crate::host::ip_version::IpVersion;
use crate::host::links::is_link_local;
use crate::sys::netlink::Message;

/// A full table has a million prefixes, and few different lists of routes.
const MOST_INTERNED_LISTS: usize = 1 << 14;
const MOST_DOUBTS: usize = 16;

/// A kind of route that the copy cannot follow.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub(super) enum UnsupportedRoute {
    MultipathTunnel,
    /// Another route has the same prefix and metric, or the notifications did not add up.
    Tied,
    Selective,
    HiddenNextHop,
}

impl UnsupportedRoute {
    const ALL: [Self; 4] =
        [Self::MultipathTunnel, Self::Tied, Self::Selective, Self::HiddenNextHop];

    fn reason(self) -> &'static str {
        match self {
            Self::MultipathTunnel => "a route has several next hops, and one has an `encap`",
            Self::Tied => "two routes have the same prefix and metric",
            Self::Selective => "a route has a `tos` or a `from`",
            Self::HiddenNextHop => "`nexthop_compat_mode` is off",
        }
    }
}

/// What a route does with a packet.
#[derive(Clone, Debug, Eq, Hash, PartialEq)]
pub(super) enum RouteTarget {
    Unicast(Unicast),
    Multipath(Arc<NextHopGroup>),
    /// The search goes on with the next rule.
    Throw,
    Nowhere(NoRoute),
    Unsupported(UnsupportedRoute),
}

#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub(super) struct Unicast {
    pub(super) interface: u32,
    pub(super) gateway: Option<IpAddr>,
    pub(super) source: Option<IpAddr>,
    /// The link whose IPv6 addresses are preferred as a source. Mostly it is `interface`.
    pub(super) source_interface: u32,
    pub(super) scope: u8,
    pub(super) metrics: Metrics,
    next_hop_id: Option<u32>,
}

/// Something whose end makes the kernel remove or change routes with no notification.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub(super) enum Dependency {
    Link(u32),
    /// The carrier of this link. Only nexthop objects go with it.
    Carrier(u32),
    NextHop(u32),
    Source(IpAddr),
}

/// Why the routes in the copy may differ from the kernel's, until they have been dumped again.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Doubt {
    Ended(Dependency),
    /// Any route may be missing, or gone.
    Incomplete,
    /// Notifications were lost, so even the links and the neighbours may be out of date.
    Missed,
}

impl RouteTarget {
    fn of(route: &RouteMessage<'_>) -> Self {
        if route.is_selective {
            return Self::Unsupported(UnsupportedRoute::Selective);
        }
        if route.route_type == libc::RTN_THROW {
            return Self::Throw;
        }
        if route.route_type != libc::RTN_UNICAST {
            return Self::Nowhere(route.why_no_next_hop());
        }
        if route.has(libc::RTA_MULTIPATH) {
            return match NextHopGroup::parse(route) {
                Some(group) => Self::Multipath(Arc::new(group)),
                None => Self::Unsupported(UnsupportedRoute::MultipathTunnel),
            };
        }
        let Some(interface) = route.number(libc::RTA_OIF) else {
            return Self::Unsupported(UnsupportedRoute::HiddenNextHop);
        };
        if route.has(RTA_ENCAP) {
            return Self::Nowhere(NoRoute::NeedsKernel);
        }
        Self::Unicast(Unicast::of(route, interface, route.gateway()))
    }
}

impl Unicast {
    /// One next hop of `route`.
    pub(super) fn of(route: &RouteMessage<'_>, interface: u32, gateway: Option<IpAddr>) -> Self {
        Self {
            interface,
            gateway,
            source: route.address(libc::RTA_PREFSRC),
            source_interface: interface,
            scope: route.scope,
            metrics: route.metrics(),
            next_hop_id: route.number(RTA_NH_ID),
        }
    }

    /// A route of a [`RouteTable`](super::RouteTable).
    pub(super) fn written(interface: u32, gateway: Option<IpAddr>, source: Option<IpAddr>) -> Self {
        Self {
            interface,
            gateway,
            source,
            source_interface: interface,
            scope: if gateway.is_some() { libc::RT_SCOPE_UNIVERSE } else { libc::RT_SCOPE_LINK },
            metrics: Metrics::default(),
            next_hop_id: None,
        }
    }

    fn dependencies(&self) -> impl Iterator<Item = Dependency> + use<> {
        let of_next_hop = next_hop_dependencies(Some(self.interface), self.next_hop_id);
        of_next_hop.chain(self.source.map(Dependency::Source))
    }
}

fn next_hop_dependencies(
    interface: Option<u32>,
    next_hop_id: Option<u32>,
) -> impl Iterator<Item = Dependency> {
    let link = interface.map(Dependency::Link);
    let next_hop = next_hop_id.map(Dependency::NextHop);
    let carrier = if next_hop_id.is_some() { interface.map(Dependency::Carrier) } else { None };
    [link, next_hop, carrier].into_iter().flatten()
}

/// The order of the routes of one prefix. The lowest is the best.
#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
struct Rank {
    /// False for a selective route, which comes first whatever its metric.
    is_for_all: bool,
    metric: u32,
}

/// The routes of one prefix, best first.
type RouteList = Vec<(Rank, RouteTarget)>;

/// A route that was added, replaced or deleted.
#[derive(Clone, Debug)]
pub(super) struct RouteChange {
    pub(super) table: u32,
    pub(super) prefix: Prefix,
    rank: Rank,
    target: RouteTarget,
    interface: Option<u32>,
    next_hop_id: Option<u32>,
    /// It is of the type `local`, and is not the route that comes with one of the host's addresses.
    is_local_prefix: bool,
    pub(super) is_deletion: bool,
    replaces: bool,
}

impl RouteChange {
    /// `None` for a route that plays no part in a lookup.
    pub(super) fn parse(message: Message<'_>) -> Option<Self> {
        let route = RouteMessage::parse(message.body)?;
        // A default route has no destination.
        let address = route.address(libc::RTA_DST).unwrap_or(route.version.unspecified_address());
        let is_deletion = message.kind == libc::RTM_DELROUTE;
        let has_expired = !is_deletion && route.has_expired();
        // Every link has these same prefixes, and no lookup for them comes here.
        let is_per_link = is_link_local(address) || (address.is_multicast() && address.is_ipv6());
        if has_expired || route.is_exception || is_per_link {
            return None;
        }
        let prefix = Prefix::new(address, route.destination_bits).ok()?;
        let is_of_address = route.origin == libc::RTPROT_KERNEL && prefix == address.into();
        let metric = route.number(libc::RTA_PRIORITY).unwrap_or(0);
        Some(Self {
            table: route.table(),
            prefix,
            rank: Rank { is_for_all: !route.is_selective, metric },
            target: RouteTarget::of(&route),
            interface: route.number(libc::RTA_OIF),
            next_hop_id: route.number(RTA_NH_ID),
            is_local_prefix: route.route_type == libc::RTN_LOCAL
                && !is_of_address
                && !address.is_loopback(),
            is_deletion,
            replaces: message.flags & libc::NLM_F_REPLACE as u16 != 0,
        })
    }

    /// Adds a route of a [`RouteTable`](super::RouteTable), in place of any other for `prefix`.
    pub(super) fn written(table: u32, prefix: Prefix, target: RouteTarget) -> Self {
        Self {
            table,
            prefix,
            rank: Rank { is_for_all: true, metric: 0 },
            target,
            interface: None,
            next_hop_id: None,
            is_local_prefix: false,
            is_deletion: false,
            replaces: true,
        }
    }

    pub(super) fn version(&self) -> IpVersion {
        IpVersion::of(self.prefix.address())
    }
}

/// The prefixes whose best route has one group of next hops.
#[derive(Clone, Default)]
pub(super) struct GroupUsage {
    prefixes: usize,
    /// Where to find flows that take the group. `None` if that prefix has gone.
    pub(super) widest: Option<Prefix>,
}

/// The routes of one IP version, in all tables.
#[derive(Clone, Default)]
pub(super) struct Fib {
    tables: HashMap<u32, PrefixTable<Arc<RouteList>>>,
    /// Lists of routes that further prefixes can point to as well.
    interned: HashSet<Arc<RouteList>>,
    /// The dependencies of every route that it has had.
    dependencies: HashSet<Dependency>,
    /// The IPv6 gateways of every route that it has had.
    ipv6_gateways: HashSet<IpAddr>,
    /// The prefixes that a route makes the host's own, each with its table.
    pub(super) local_prefixes: HashSet<(u32, Prefix)>,
    pub(super) groups: HashMap<Arc<NextHopGroup>, GroupUsage>,
    doubts: Vec<Doubt>,
    /// For each [`UnsupportedRoute`], how many prefixes have one as their best route.
    unsupported_counts: [usize; UnsupportedRoute::ALL.len()],
    /// Whether a change left a prefix tied that a new dump may resolve.
    pub(super) has_unresolved_tie: bool,
}

impl Fib {
    /// The length of the longest prefix that has `address`, and its best route.
    #[inline]
    pub(super) fn lookup(
        &self,
        table: u32,
        address: IpAddr,
        reach: &mut ReachFinder,
    ) -> Option<(u8, &RouteTarget)> {
        let (bits, routes) = self.tables.get(&table)?.longest(address, reach)?;
        let (_, target) = routes.first()?;
        Some((bits, target))
    }

    #[cfg(feature = "udp")]
    pub(super) fn prefixes(&self, table: u32) -> Vec<Prefix> {
        let Some(table) = self.tables.get(&table) else { return Vec::new() };
        table.prefixes().collect()
    }

    /// Makes lookups quick again after a run of changes.
    pub(super) fn make_spans(&mut self) {
        for table in self.tables.values_mut() {
            table.make_spans();
        }
    }

    /// How many prefixes it has.
    pub(super) fn len(&self) -> usize {
        self.tables.values().map(PrefixTable::len).sum()
    }

    /// Whether routes may have gone with `ended`. What an unsupported route depends on is not known,
    /// and the members of a group die and revive with their links.
    pub(super) fn may_depend_on(&self, ended: &Dependency) -> bool {
        self.dependencies.contains(ended) || self.has_unsupported_routes() || self.has_groups()
    }

    pub(super) fn has_groups(&self) -> bool {
        !self.groups.is_empty()
    }

    pub(super) fn has_ipv6_gateway(&self, address: IpAddr) -> bool {
        self.ipv6_gateways.contains(&address)
    }

    pub(super) fn add_doubt(&mut self, doubt: Doubt) {
        if self.doubts.contains(&doubt) {
            return;
        }
        self.doubts.push(doubt);
        // The list stays short, since each lookup reads it.
        if self.doubts.len() > MOST_DOUBTS {
            let summary = if self.has_missed_changes() { Doubt::Missed } else { Doubt::Incomplete };
            self.doubts = vec![summary];
        }
    }

    #[inline]
    pub(super) fn has_doubts(&self) -> bool {
        !self.doubts.is_empty()
    }

    #[inline]
    pub(super) fn has_missed_changes(&self) -> bool {
        self.doubts.contains(&Doubt::Missed)
    }

    /// Whether a new dump would settle something.
    pub(super) fn needs_dump(&self) -> bool {
        let lacks_sample_prefix = self.groups.values().any(|usage| usage.widest.is_none());
        self.has_doubts() || self.has_unresolved_tie || lacks_sample_prefix
    }

    /// Whether it is known to have every route that the kernel has.
    pub(super) fn is_complete(&self) -> bool {
        self.doubts.iter().all(|doubt| matches!(doubt, Doubt::Ended(_)))
    }

    /// Whether the kernel may find another route than the one that a lookup has `found`.
    #[inline]
    pub(super) fn doubts_about(&self, found: Option<&RouteTarget>) -> bool {
        if !self.has_doubts() {
            return false;
        }
        match found {
            Some(RouteTarget::Unicast(route)) if self.is_complete() => {
                route.dependencies().any(|ended| self.doubts.contains(&Doubt::Ended(ended)))
            }
            // Other targets do not say what they depend on.
            _ => true,
        }
    }

    pub(super) fn has_unsupported_routes(&self) -> bool {
        self.unsupported_counts.iter().any(|&count| count > 0)
    }

    /// The kinds of unsupported route that it has, in words.
    pub(super) fn unsupported_reasons(&self) -> Vec<&'static str> {
        let mut reasons = Vec::new();
        for kind in UnsupportedRoute::ALL {
            if self.unsupported_counts[kind as usize] > 0 {
                reasons.push(kind.reason());
            }
        }
        reasons
    }

    /// Applying a change that a dump already shows does no harm.
    pub(super) fn apply(&mut self, change: &RouteChange) {
        let &RouteChange { table, prefix, ref target, is_deletion, .. } = change;
        if !is_deletion && matches!(target, RouteTarget::Nowhere(_)) {
            self.dependencies.extend(next_hop_dependencies(change.interface, change.next_hop_id));
        }
        if change.is_local_prefix && !is_deletion {
            self.local_prefixes.insert((table, prefix));
        } else if !self.local_prefixes.is_empty() && (change.is_local_prefix || change.replaces) {
            self.local_prefixes.remove(&(table, prefix));
        }
        let mut routes = self.remove(table, prefix);
        self.apply_to_list(&mut routes, change);
        if !routes.is_empty() {
            self.insert(table, prefix, routes);
        }
    }

    fn apply_to_list(&mut self, routes: &mut RouteList, change: &RouteChange) {
        let position = match routes.binary_search_by_key(&change.rank, |&(rank, _)| rank) {
            Ok(position) => position,
            Err(position) => {
                if !change.is_deletion {
                    routes.insert(position, (change.rank, change.target.clone()));
                }
                return;
            }
        };
        let (_, known) = &mut routes[position];
        let is_same = *known == change.target;
        match known {
            // The copy does not tell such routes apart, so one entry may stand for several.
            RouteTarget::Unsupported(UnsupportedRoute::Tied | UnsupportedRoute::Selective) => {
                self.has_unresolved_tie = true;
            }
            _ if change.is_deletion && is_same => {
                routes.remove(position);
            }
            _ if !change.is_deletion && change.replaces => *known = change.target.clone(),
            RouteTarget::Unicast(_) | RouteTarget::Multipath(_) if is_same => {}
            _ => {
                *known = RouteTarget::Unsupported(UnsupportedRoute::Tied);
                self.has_unresolved_tie = true;
            }
        }
    }

    /// Takes the routes of `prefix` out of the table.
    fn remove(&mut self, table: u32, prefix: Prefix) -> RouteList {
        let table = self.tables.entry(table).or_default();
        let Some(routes) = table.remove(prefix) else { return RouteList::new() };
        if let Some(&(_, RouteTarget::Unsupported(kind))) = routes.first() {
            self.unsupported_counts[kind as usize] -= 1;
        }
        if let Some((_, RouteTarget::Multipath(group))) = routes.first()
            && let Some(usage) = self.groups.get_mut(group)
        {
            usage.prefixes -= 1;
            if usage.prefixes == 0 {
                self.groups.remove(group);
            } else if usage.widest == Some(prefix) {
                usage.widest = None;
            }
        }
        Arc::unwrap_or_clone(routes)
    }

    /// The table must have no routes for `prefix`.
    fn insert(&mut self, table: u32, prefix: Prefix, routes: RouteList) {
        if let Some(&(_, RouteTarget::Unsupported(kind))) = routes.first() {
            self.unsupported_counts[kind as usize] += 1;
        }
        if let Some((_, RouteTarget::Multipath(group))) = routes.first() {
            let usage = self.groups.entry(Arc::clone(group)).or_default();
            usage.prefixes += 1;
            if usage.widest.is_none_or(|widest| prefix.bits() < widest.bits()) {
                usage.widest = Some(prefix);
            }
        }
        let routes = self.intern(routes);
        self.tables.entry(table).or_default().insert(prefix, routes);
    }

    /// Gives an equal list that other prefixes use already, if there is one.
    fn intern(&mut self, routes: RouteList) -> Arc<RouteList> {
        if let Some(known) = self.interned.get(&routes) {
            return Arc::clone(known);
        }
        if self.interned.len() == MOST_INTERNED_LISTS {
            self.interned.clear();
        }
        for (_, target) in &routes {
            let RouteTarget::Unicast(unicast) = target else { continue };
            self.dependencies.extend(unicast.dependencies());
            if let Some(gateway @ IpAddr::V6(_)) = unicast.gateway {
                self.ipv6_gateways.insert(gateway);
            }
        }
        let routes = Arc::new(routes);
        self.interned.insert(Arc::clone(&routes));
        routes
    }
}
