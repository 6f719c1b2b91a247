//! The routing tables: a prefix trie for each, and the changes that netlink announces.
//!
//! Where the copy cannot be sure which route the kernel takes, it says so, and the kernel is asked.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use prefix_trie::PrefixMap;

use super::flow::{Metrics, NoRoute};
use super::host::is_link_local;
use super::parse::{self, FAMILIES, HEADER, word};
use crate::filter::Prefix;
use crate::sys::netlink::{Message, attribute, attribute_u32};

const RTA_NH_ID: u16 = 30;
/// A full table has a million prefixes, and few different lists of routes.
const MOST_SHARED: usize = 1 << 14;
const MOST_DOUBTS: usize = 16;

/// A kind of route that the copy cannot follow.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub(super) enum Obstacle {
    Multipath,
    /// Another route has the same prefix and metric, or the notifications did not add up.
    Tied,
    Selective,
    HiddenNextHop,
}

/// Indexed by [`Obstacle`].
const OBSTACLES: [&str; 4] = [
    "a route has several next hops",
    "two routes have the same prefix and metric",
    "a route has a `tos` or a `from`",
    "`nexthop_compat_mode` is off",
];

#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub(super) enum Target {
    Unicast(Unicast),
    /// The search goes on with the next rule.
    Throw,
    Nowhere(NoRoute),
    Unknown(Obstacle),
}

#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub(super) struct Unicast {
    pub(super) interface: u32,
    pub(super) gateway: Option<IpAddr>,
    pub(super) source: Option<IpAddr>,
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
    /// The same, because notifications were lost.
    Missed,
}

impl Unicast {
    fn dependencies(&self) -> impl Iterator<Item = Dependency> + use<> {
        dependencies(Some(self.interface), self.next_hop_id)
            .chain(self.source.map(Dependency::Source))
    }
}

fn dependencies(
    interface: Option<u32>,
    next_hop_id: Option<u32>,
) -> impl Iterator<Item = Dependency> {
    let carrier = interface.filter(|_| next_hop_id.is_some()).map(Dependency::Carrier);
    [interface.map(Dependency::Link), next_hop_id.map(Dependency::NextHop), carrier]
        .into_iter()
        .flatten()
}

/// The routes of one prefix, best first. Selective ones rank above every metric.
type Routes = Arc<Vec<(Rank, Target)>>;
type Rank = (bool, u32);

/// A route that was added, replaced or deleted.
#[derive(Clone, Copy, Debug)]
pub(super) struct RouteChange {
    pub(super) table: u32,
    pub(super) prefix: Prefix,
    rank: Rank,
    target: Target,
    interface: Option<u32>,
    next_hop_id: Option<u32>,
    /// It is of the type `local`, and is not the route that comes with one of the host's addresses.
    is_local_prefix: bool,
    pub(super) is_deletion: bool,
    replaces: bool,
}

impl RouteChange {
    /// `None` for what plays no part in a lookup.
    pub(super) fn parse(Message { kind, flags, body }: Message<'_>) -> Option<Self> {
        let (header, list) = body.split_first_chunk::<HEADER>()?;
        let &[family, bits, source_bits, tos, table, origin, scope, route_type, ..] = header;
        let any: IpAddr = match FAMILIES.iter().position(|&known| known == family)? {
            0 => Ipv4Addr::UNSPECIFIED.into(),
            _ => Ipv6Addr::UNSPECIFIED.into(),
        };
        let address = attribute(list, libc::RTA_DST).map_or(Some(any), parse::address)?;
        let is_deletion = kind == libc::RTM_DELROUTE;
        // The third word of `struct rta_cacheinfo` is the time that the route has left.
        let left = attribute(list, libc::RTA_CACHEINFO).and_then(|info| word(info, 2));
        let has_expired = !is_deletion && left.is_some_and(|left| left.cast_signed() < 0);
        let is_exception = word(header, 2)? & libc::RTM_F_CLONED != 0;
        // Every link has these same prefixes, and no lookup for them comes here.
        let is_per_link = is_link_local(address) || (address.is_multicast() && address.is_ipv6());
        if has_expired || is_exception || is_per_link {
            return None;
        }
        let has = |kind| attribute(list, kind).is_some();
        let is_selective = source_bits != 0 || tos != 0;
        let interface = attribute_u32(list, libc::RTA_OIF);
        let next_hop_id = attribute_u32(list, RTA_NH_ID);
        let target = match (route_type, interface) {
            _ if is_selective => Target::Unknown(Obstacle::Selective),
            (libc::RTN_THROW, _) => Target::Throw,
            (libc::RTN_UNICAST, _) if has(libc::RTA_MULTIPATH) => {
                Target::Unknown(Obstacle::Multipath)
            }
            (libc::RTN_UNICAST, None) => Target::Unknown(Obstacle::HiddenNextHop),
            (libc::RTN_UNICAST, Some(interface)) if !has(libc::RTA_ENCAP) => {
                Target::Unicast(Unicast {
                    interface,
                    gateway: parse::gateway(list),
                    source: attribute(list, libc::RTA_PREFSRC).and_then(parse::address),
                    scope,
                    metrics: parse::metrics(list),
                    next_hop_id,
                })
            }
            _ => Target::Nowhere(no_route(route_type)),
        };
        let prefix = Prefix::new(address, bits).ok()?;
        let is_of_address = origin == libc::RTPROT_KERNEL && prefix == address.into();
        Some(Self {
            table: attribute_u32(list, libc::RTA_TABLE).unwrap_or(table.into()),
            prefix,
            rank: (!is_selective, attribute_u32(list, libc::RTA_PRIORITY).unwrap_or(0)),
            target,
            interface,
            next_hop_id,
            is_local_prefix: route_type == libc::RTN_LOCAL
                && !is_of_address
                && !address.is_loopback(),
            is_deletion,
            replaces: flags & libc::NLM_F_REPLACE as u16 != 0,
        })
    }

    /// 0 for IPv4, and 1 for IPv6.
    pub(super) fn family(&self) -> usize {
        usize::from(self.prefix.address().is_ipv6())
    }
}

/// Why a route of this `RTN_` type gives no next hop.
pub(super) fn no_route(route_type: u8) -> NoRoute {
    match route_type {
        libc::RTN_LOCAL | libc::RTN_ANYCAST => NoRoute::Local,
        libc::RTN_BLACKHOLE | libc::RTN_UNREACHABLE | libc::RTN_PROHIBIT => NoRoute::Unreachable,
        _ => NoRoute::NeedsKernel,
    }
}

#[derive(Clone, Default)]
struct Table {
    v4: PrefixMap<(u32, u8), Routes>,
    v6: PrefixMap<(u128, u8), Routes>,
}

/// The routes of one IP version.
#[derive(Clone, Default)]
pub(super) struct Fib {
    tables: HashMap<u32, Table>,
    /// Lists of routes that further prefixes can point to as well.
    shared: HashSet<Routes>,
    /// Those of every route that it has had.
    dependencies: HashSet<Dependency>,
    /// The gateways of every IPv6 route that it has had.
    ipv6_gateways: HashSet<IpAddr>,
    /// Those that a route makes the host's own, each with its table.
    pub(super) local_prefixes: HashSet<(u32, Prefix)>,
    doubts: Vec<Doubt>,
    /// How many prefixes have each [`Obstacle`].
    obstacles: [usize; OBSTACLES.len()],
    /// Whether a change left a prefix tied that a new dump may resolve.
    pub(super) is_tangled: bool,
}

impl Fib {
    /// The best route of the longest prefix, and the length of that.
    #[inline]
    pub(super) fn lookup(&self, table: u32, address: IpAddr) -> Option<(u8, &Target)> {
        let table = self.tables.get(&table)?;
        let (bits, routes) = match address {
            IpAddr::V4(v4) => table.v4.get_lpm(&(v4.to_bits(), 32)).map(|(at, it)| (at.1, it)),
            IpAddr::V6(v6) => table.v6.get_lpm(&(v6.to_bits(), 128)).map(|(at, it)| (at.1, it)),
        }?;
        Some((bits, &routes.first()?.1))
    }

    pub(super) fn ipv4_prefixes(&self, table: u32) -> impl Iterator<Item = Prefix> {
        let keys = self.tables.get(&table).into_iter().flat_map(|table| table.v4.keys());
        keys.filter_map(|(address, bits)| {
            Prefix::new(Ipv4Addr::from_bits(address).into(), bits).ok()
        })
    }

    pub(super) fn len(&self) -> usize {
        self.tables.values().map(|table| table.v4.len() + table.v6.len()).sum()
    }

    /// Whether routes may have gone with `ended`. The dependencies of obstacles are not known.
    pub(super) fn may_depend_on(&self, ended: &Dependency) -> bool {
        self.dependencies.contains(ended) || self.obstacles().next().is_some()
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
            self.doubts =
                vec![if self.has_missed_changes() { Doubt::Missed } else { Doubt::Incomplete }];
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

    /// Whether it is known to have every route that the kernel has.
    pub(super) fn is_whole(&self) -> bool {
        self.doubts.iter().all(|doubt| matches!(doubt, Doubt::Ended(_)))
    }

    /// Whether the kernel may find something else, where a lookup has `found` this.
    #[inline]
    pub(super) fn doubts_about(&self, found: Option<&Target>) -> bool {
        if !self.has_doubts() {
            return false;
        }
        match found {
            Some(Target::Unicast(route)) if self.is_whole() => {
                route.dependencies().any(|ended| self.doubts.contains(&Doubt::Ended(ended)))
            }
            // Other targets do not say what they depend on.
            _ => true,
        }
    }

    pub(super) fn obstacles(&self) -> impl Iterator<Item = &'static str> {
        OBSTACLES.into_iter().zip(self.obstacles).filter(|it| it.1 > 0).map(|it| it.0)
    }

    /// A change that a dump already shows does no harm.
    pub(super) fn apply(&mut self, change: &RouteChange) {
        let &RouteChange { prefix, rank, target, is_deletion, replaces, .. } = change;
        if !is_deletion && matches!(target, Target::Nowhere(_)) {
            self.dependencies.extend(dependencies(change.interface, change.next_hop_id));
        }
        if change.is_local_prefix && !is_deletion {
            self.local_prefixes.insert((change.table, prefix));
        } else if !self.local_prefixes.is_empty() && (change.is_local_prefix || replaces) {
            self.local_prefixes.remove(&(change.table, prefix));
        }
        let old = self.put(change.table, prefix, None);
        let mut routes = old.as_deref().cloned().unwrap_or_default();
        match routes.binary_search_by_key(&rank, |&(rank, _)| rank) {
            Err(_) if is_deletion => {}
            Err(at) => routes.insert(at, (rank, target)),
            Ok(at) => match routes[at].1 {
                // The copy does not tell these apart, so one entry may stand for several.
                Target::Unknown(Obstacle::Tied | Obstacle::Selective) => self.is_tangled = true,
                known if is_deletion && known == target => _ = routes.remove(at),
                _ if !is_deletion && replaces => routes[at].1 = target,
                Target::Unicast(_) if routes[at].1 == target => {}
                _ => (routes[at].1, self.is_tangled) = (Target::Unknown(Obstacle::Tied), true),
            },
        }
        if !routes.is_empty() {
            let routes = self.share(routes);
            self.put(change.table, prefix, Some(routes));
        }
    }

    fn share(&mut self, routes: Vec<(Rank, Target)>) -> Routes {
        if let Some(known) = self.shared.get(&routes) {
            return Arc::clone(known);
        }
        if self.shared.len() == MOST_SHARED {
            self.shared.clear();
        }
        for (_, target) in &routes {
            if let Target::Unicast(unicast) = target {
                self.dependencies.extend(unicast.dependencies());
                self.ipv6_gateways.extend(unicast.gateway.filter(IpAddr::is_ipv6));
            }
        }
        let routes = Arc::new(routes);
        self.shared.insert(Arc::clone(&routes));
        routes
    }

    /// Gives what the prefix had before.
    fn put(&mut self, table: u32, prefix: Prefix, routes: Option<Routes>) -> Option<Routes> {
        let obstacle = |routes: &Option<Routes>| match routes.as_ref()?.first()? {
            (_, Target::Unknown(obstacle)) => Some(*obstacle as usize),
            _ => None,
        };
        obstacle(&routes).inspect(|&new| self.obstacles[new] += 1);
        let (table, bits) = (self.tables.entry(table).or_default(), prefix.bits());
        let old = match (prefix.address(), routes) {
            (IpAddr::V4(v4), Some(routes)) => table.v4.insert((v4.to_bits(), bits), routes),
            (IpAddr::V6(v6), Some(routes)) => table.v6.insert((v6.to_bits(), bits), routes),
            (IpAddr::V4(v4), None) => table.v4.remove(&(v4.to_bits(), bits)),
            (IpAddr::V6(v6), None) => table.v6.remove(&(v6.to_bits(), bits)),
        };
        obstacle(&old).inspect(|&old| self.obstacles[old] -= 1);
        old
    }
}
