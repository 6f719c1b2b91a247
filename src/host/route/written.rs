//! Routing tables that a test writes, in place of the kernel's.

use std::net::IpAddr;
use std::sync::Arc;

use left_right::Absorb;

use super::config::{HostConfig, Ipv6Config, LinkConfig};
use super::fib::{RouteChange, RouteTarget, Unicast};
use super::flow::NoRoute;
use super::neighbours::Neighbour;
use super::router::Router;
use super::rules::{FibRule, LOCAL_TABLE, MAIN_TABLE};
use super::tables::{RoutingTables, TableChange};
use crate::error::{Error, Result};
use crate::filter::Prefix;
use crate::host::ip_version::{IpVersion, PerVersion};
use crate::host::links::{AddressMessage, is_link_local};

const OPERATION: &str = "make a router of a table";

/// The links, addresses, routes and neighbours of a made-up host, for a test or a bench of a forwarder. Its
/// routers run the same lookups as those of a real host, and need no privileges.
///
/// The host forwards on every link. An address brings the route to its network, as it does in Linux.
///
/// ```
/// use xskit::route::{Flow, NoRoute, RouteTable};
///
/// let gateway = [192, 0, 2, 254];
/// let mut router = RouteTable::new()
///     .link(2, [2, 0, 0, 0, 0, 1], 1500)
///     .address(2, [192, 0, 2, 1], 24)
///     .neighbour(2, gateway, [2, 0, 0, 0, 0, 9])
///     .route(2, "10.0.0.0/8".parse()?, gateway)
///     .router()?;
/// let route = router.route(&Flow::to([10, 1, 2, 3].into()))?;
/// assert_eq!(route.next_hop_mac, [2, 0, 0, 0, 0, 9]);
/// assert_eq!(router.route(&Flow::to([8, 8, 8, 8].into())), Err(NoRoute::Unreachable));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct RouteTable {
    /// Each entry starts with the index of its link.
    links: Vec<(u32, [u8; 6], u32)>,
    addresses: Vec<(u32, IpAddr, u8)>,
    neighbours: Vec<(u32, IpAddr, [u8; 6])>,
    routes: Vec<(u32, Prefix, IpAddr)>,
}

impl RouteTable {
    /// A host with no link.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds an Ethernet link. Its index, which is above 0, is the `interface` of the other calls and of a
    /// [`Route`](super::Route).
    pub fn link(mut self, interface: u32, mac: [u8; 6], mtu: u32) -> Self {
        self.links.push((interface, mac, mtu));
        self
    }

    /// Gives the host an address, in a network of `bits`.
    pub fn address(mut self, interface: u32, address: impl Into<IpAddr>, bits: u8) -> Self {
        self.addresses.push((interface, address.into(), bits));
        self
    }

    /// Says where a gateway or another host on the link is. Any other next hop stays
    /// [unresolved](NoRoute::Unresolved).
    pub fn neighbour(mut self, interface: u32, address: impl Into<IpAddr>, mac: [u8; 6]) -> Self {
        self.neighbours.push((interface, address.into(), mac));
        self
    }

    /// Sends `prefix` through `gateway`, in place of any earlier route for that prefix.
    pub fn route(mut self, interface: u32, prefix: Prefix, gateway: impl Into<IpAddr>) -> Self {
        self.routes.push((interface, prefix, gateway.into()));
        self
    }

    /// Makes a router with a copy of the table. It has no thread, and never asks the kernel.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::InvalidInput`](crate::ErrorKind::InvalidInput) if an entry names a link that is missing,
    /// or if a route has a gateway that is no neighbour, or leads from a link with no address of its version.
    pub fn router(&self) -> Result<Router> {
        let host = self.host()?;
        let mut tables = RoutingTables::default();
        for version in IpVersion::BOTH {
            tables.rules[version] =
                vec![FibRule::for_all(LOCAL_TABLE), FibRule::for_all(MAIN_TABLE)];
        }
        let unused = RoutingTables::default();
        let apply = |tables: &mut RoutingTables, change| tables.absorb_second(change, &unused);
        let add_route = |tables: &mut RoutingTables, table, prefix, target| {
            apply(tables, TableChange::Route(RouteChange::written(table, prefix, target)));
        };

        for &(interface, address, mac) in &self.neighbours {
            check_link(&host, interface)?;
            let neighbour = Neighbour { mac, needs_check: None };
            apply(&mut tables, TableChange::Neighbour((interface, address), Some(neighbour)));
        }
        for &(interface, own, bits) in &self.addresses {
            add_route(&mut tables, LOCAL_TABLE, own.into(), RouteTarget::Nowhere(NoRoute::Local));
            // For IPv4 the kernel names the source in this route, and for IPv6 it chooses one each time.
            let source = if own.is_ipv4() { Some(own) } else { None };
            let direct = RouteTarget::Unicast(Unicast::written(interface, None, source));
            add_route(&mut tables, MAIN_TABLE, Prefix::new(own, bits)?, direct);
        }
        for &(interface, prefix, gateway) in &self.routes {
            let link = check_link(&host, interface)?;
            // Such a route would only ever lead to a forwarder's drop path.
            if !tables.has_neighbour((interface, gateway)) {
                let reason = format!("the gateway {gateway} is no neighbour on link {interface}");
                return Err(Error::invalid(OPERATION, reason, "add it with `neighbour`"));
            }
            let is_ipv4 = prefix.address().is_ipv4();
            if !link.addresses.iter().any(|address| address.own.is_ipv4() == is_ipv4) {
                let reason =
                    format!("link {interface} has no address from which to reach {prefix}");
                return Err(Error::invalid(OPERATION, reason, "add one with `address`"));
            }
            let target = RouteTarget::Unicast(Unicast::written(interface, Some(gateway), None));
            add_route(&mut tables, MAIN_TABLE, prefix, target);
        }
        apply(&mut tables, TableChange::EndOfRoutes);
        apply(&mut tables, TableChange::Host(Arc::new(host)));
        Ok(Router::of_written(tables))
    }

    fn host(&self) -> Result<HostConfig> {
        let mut host = HostConfig::default();
        for &(interface, mac, mtu) in &self.links {
            if interface == 0 {
                return Err(Error::invalid(OPERATION, "a link has the index 0", "count from 1"));
            }
            let ipv6 = Ipv6Config {
                hop_limit: host.default_ttl[1],
                mtu,
                prefers_temporary: false,
                uses_optimistic: false,
                uses_own_addresses_only: false,
            };
            let link = LinkConfig {
                mac: Some(mac),
                mtu,
                is_running: true,
                forwards: PerVersion::new(true, true),
                ipv6: Some(ipv6),
                ..LinkConfig::default()
            };
            host.links.insert(interface, link);
        }
        for &(link, address, bits) in &self.addresses {
            check_link(&host, link)?;
            let network = Some(Prefix::new(address, bits)?);
            let scope =
                if is_link_local(address) { libc::RT_SCOPE_LINK } else { libc::RT_SCOPE_UNIVERSE };
            host.add_address(AddressMessage { link, address, network, scope, flags: 0 });
        }
        host.links_with_addresses.sort_unstable();
        Ok(host)
    }
}

fn check_link(host: &HostConfig, interface: u32) -> Result<&LinkConfig> {
    host.link(interface).ok_or_else(|| {
        Error::invalid(OPERATION, format!("there is no link {interface}"), "add it with `link`")
    })
}
