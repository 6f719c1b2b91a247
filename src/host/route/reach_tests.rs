//! What a reach promises, against plain lookups in random tables.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::Arc;

use fastrand::Rng;
use left_right::Absorb;

use super::config::{AddressLabel, HostConfig, Ipv6Config, LinkConfig};
use super::fib::RouteChange;
use super::flow::{Flow, NoRoute, Route};
use super::neighbours::Neighbour;
use super::reach::{Reach, ReachFinder, number_of};
use super::rules::{FibAction, FibRule, LOCAL_TABLE, MAIN_TABLE, Selector};
use super::tables::{Exception, RoutingTables, TableChange};
use super::udp::ReversePath;
use crate::filter::Prefix;
use crate::host::ip_version::IpVersion;
use crate::host::links::AddressMessage;
use crate::packet::ip::UDP;
use crate::sys::netlink::Message;

const LINKS: [u32; 2] = [2, 3];
const OTHER_TABLE: u32 = 7;

/// Tables of one IP version.
struct World {
    version: IpVersion,
    tables: RoutingTables,
    host: HostConfig,
    /// Every address that the tables name. A reach that is too wide takes in one of these, or the next.
    landmarks: Vec<u128>,
}

impl World {
    /// Two links, and the kernel's own rules.
    fn new(version: IpVersion) -> Self {
        let mut host = HostConfig::default();
        for index in LINKS {
            let ipv6 = Ipv6Config {
                hop_limit: 64,
                mtu: 1500,
                prefers_temporary: false,
                uses_optimistic: false,
                uses_own_addresses_only: false,
            };
            let link = LinkConfig {
                mac: Some([index as u8; 6]),
                mtu: 1500,
                is_running: true,
                rp_filter: index - 1,
                ipv6: Some(ipv6),
                ..LinkConfig::default()
            };
            host.links.insert(index, link);
        }
        let mut tables = RoutingTables::default();
        tables.rules[version] = vec![FibRule::for_all(LOCAL_TABLE), FibRule::for_all(MAIN_TABLE)];
        let landmarks = match version {
            IpVersion::V4 => vec![0, 127 << 24, 128 << 24, 224 << 24, 240 << 24, u32::MAX.into()],
            IpVersion::V6 => vec![0, 1, 0xfe80 << 112, 0xfec0 << 112, 0xff00 << 112],
        };
        Self { version, tables, host, landmarks }
    }

    fn random(rng: &mut Rng, version: IpVersion) -> Self {
        let mut world = Self::new(version);
        for label in 0..rng.u32(..4) {
            let prefix = world.random_prefix(rng);
            world.host.labels.push(AddressLabel { prefix, interface: 0, label });
        }
        for _ in 0..rng.u8(1..6) {
            let own = world.random_address(rng);
            let bits = rng.u8(3..=Prefix::from(own).bits());
            world.add_address(LINKS[rng.usize(..2)], own, bits);
        }
        let gateways = [world.random_address(rng), world.random_address(rng)];
        // The larger tables have no spans.
        let routes = [2, 10, 40, 900][rng.usize(..4)];
        for _ in 0..routes {
            let prefix = world.random_prefix(rng);
            let table = [MAIN_TABLE, MAIN_TABLE, OTHER_TABLE][rng.usize(..3)];
            let gateway = gateways.get(rng.usize(..3)).copied();
            let route_type = match rng.u8(..10) {
                0 => libc::RTN_THROW,
                1 => libc::RTN_BLACKHOLE,
                _ => libc::RTN_UNICAST,
            };
            world.add_route(table, prefix, route_type, LINKS[rng.usize(..2)], gateway);
        }
        let everything = Prefix::new(gateways[0], 0).unwrap();
        world.add_route(MAIN_TABLE, everything, libc::RTN_UNICAST, LINKS[0], Some(gateways[0]));
        for _ in 0..rng.u8(..4) {
            let rule = world.random_rule(rng);
            world.tables.rules[version].insert(rng.usize(..2), rule);
        }
        for _ in 0..rng.u8(..4) {
            let destination = world.random_address(rng);
            let exception = if rng.bool() { Exception::Mtu(1300) } else { Exception::Other };
            world.landmarks.push(number_of(destination));
            world.apply(TableChange::Exception(destination, Some(exception)));
        }
        for _ in 0..20 {
            let address = world.random_address(rng);
            world.add_neighbour(LINKS[rng.usize(..2)], address);
        }
        world
    }

    fn address(&self, number: u128) -> IpAddr {
        match self.version {
            IpVersion::V4 => Ipv4Addr::from_bits(number as u32).into(),
            IpVersion::V6 => Ipv6Addr::from_bits(number).into(),
        }
    }

    /// Mostly one that shares some leading bits with a landmark, so that prefixes nest.
    fn random_address(&self, rng: &mut Rng) -> IpAddr {
        let width = if self.version == IpVersion::V4 { 32 } else { 128 };
        let landmark = self.landmarks[rng.usize(..self.landmarks.len())];
        let changed_bits = if rng.u8(..4) == 0 { width } else { rng.u32(..=width) };
        self.address(landmark ^ rng.u128(..).unbounded_shr(128 - changed_bits))
    }

    fn random_prefix(&mut self, rng: &mut Rng) -> Prefix {
        let address = self.random_address(rng);
        let bits = rng.u8(1..=Prefix::from(address).bits());
        let block = Reach::block(address, bits);
        self.landmarks.extend([block.first, block.last]);
        Prefix::new(address, bits).unwrap()
    }

    fn random_rule(&mut self, rng: &mut Rng) -> FibRule {
        let mut rule = FibRule::for_all(OTHER_TABLE);
        if rng.bool() {
            rule.selectors.push(Selector::Destination(self.random_prefix(rng)));
        }
        match rng.u8(..6) {
            0 => rule.selectors.push(Selector::DestinationPorts(1..=2)),
            1 => rule.selectors.push(Selector::SourcePorts(1..=2)),
            2 => rule.selectors.push(Selector::Mark { value: 1, mask: 1 }),
            3 => rule.suppressed_bits = Some(rng.u8(..16)),
            _ => {}
        }
        rule.is_inverted = rng.u8(..5) == 0;
        if rng.u8(..8) == 0 {
            rule.action = FibAction::Refuse;
        }
        rule
    }

    fn apply(&mut self, change: TableChange) {
        self.tables.absorb_second(change, &RoutingTables::default());
    }

    fn add_address(&mut self, link: u32, own: IpAddr, bits: u8) {
        let network = Prefix::new(own, bits).unwrap();
        let message =
            AddressMessage { link, address: own, network: Some(network), scope: 0, flags: 0 };
        self.host.add_address(message);
        self.apply(TableChange::Host(Arc::new(self.host.clone())));
        self.add_route(LOCAL_TABLE, own.into(), libc::RTN_LOCAL, link, None);
        self.add_route(MAIN_TABLE, network, libc::RTN_UNICAST, link, None);
        let block = Reach::block(own, bits);
        self.landmarks.extend([block.first, number_of(own), block.last]);
    }

    fn add_neighbour(&mut self, link: u32, address: IpAddr) {
        let neighbour = Neighbour { mac: [number_of(address) as u8; 6], needs_check: None };
        self.landmarks.push(number_of(address));
        self.apply(TableChange::Neighbour((link, address), Some(neighbour)));
    }

    fn add_route(
        &mut self,
        table: u32,
        prefix: Prefix,
        route_type: u8,
        link: u32,
        gateway: Option<IpAddr>,
    ) {
        let mut body =
            vec![self.version.family(), prefix.bits(), 0, 0, table as u8, 0, 0, route_type];
        body.extend([0; 4]);
        push_attribute(&mut body, libc::RTA_DST, &octets(prefix.address()));
        push_attribute(&mut body, libc::RTA_OIF, &link.to_ne_bytes());
        if let Some(gateway) = gateway {
            push_attribute(&mut body, libc::RTA_GATEWAY, &octets(gateway));
            self.add_neighbour(link, gateway);
        }
        let message =
            Message { kind: libc::RTM_NEWROUTE, flags: libc::NLM_F_REPLACE as u16, body: &body };
        if let Some(change) = RouteChange::parse(message) {
            self.apply(TableChange::Route(change));
        }
    }

    /// The ends of `reach`, some addresses between them, and those at and beside each landmark in it.
    fn probes(&self, rng: &mut Rng, reach: Reach) -> Vec<IpAddr> {
        let mut numbers = vec![reach.first, reach.last];
        for _ in 0..4 {
            numbers.push(rng.u128(reach.first..=reach.last));
        }
        for &landmark in &self.landmarks {
            numbers.extend([landmark.wrapping_sub(1), landmark, landmark.wrapping_add(1)]);
        }
        numbers.retain(|number| (reach.first..=reach.last).contains(number));
        numbers.into_iter().map(|number| self.address(number)).collect()
    }
}

fn octets(address: IpAddr) -> Vec<u8> {
    match address {
        IpAddr::V4(v4) => v4.octets().to_vec(),
        IpAddr::V6(v6) => v6.octets().to_vec(),
    }
}

fn push_attribute(body: &mut Vec<u8>, kind: u16, value: &[u8]) {
    body.extend((value.len() as u16 + 4).to_ne_bytes());
    body.extend(kind.to_ne_bytes());
    body.extend(value);
}

fn route(
    tables: &RoutingTables,
    flow: &Flow,
    reach: &mut ReachFinder,
) -> Option<Result<Route, NoRoute>> {
    let hop = tables.lookup(flow, reach)?;
    Some(hop.and_then(|hop| Ok(tables.resolve(&hop)?.0)))
}

fn route_and_reach(tables: &RoutingTables, flow: &Flow) -> Option<(Route, Reach)> {
    let mut reach = ReachFinder::around(flow.destination);
    let route = route(tables, flow, &mut reach)?.ok()?;
    Some((route, reach.finish()?))
}

#[test]
fn every_flow_within_a_reach_has_the_same_route() {
    let mut reaches = 0;
    for seed in 0..300 {
        let rng = &mut Rng::with_seed(seed);
        let mut world = World::random(rng, IpVersion::BOTH[seed as usize % 2]);
        // This copy has no spans, so it checks them against the trie.
        let plain = world.tables.clone();
        world.apply(TableChange::EndOfRoutes);
        for _ in 0..40 {
            let flow = Flow::to(world.random_address(rng)).mark(rng.u32(..2));
            let flow = flow.transport(UDP, rng.u16(1..5), rng.u16(1..5));
            let Some((found, reach)) = route_and_reach(&world.tables, &flow) else { continue };
            assert!((reach.first..=reach.last).contains(&number_of(flow.destination)));
            reaches += 1;
            for destination in world.probes(rng, reach) {
                let other = Flow { destination, destination_port: rng.u16(1..5), ..flow };
                let expected = route(&plain, &other, &mut ReachFinder::idle());
                assert_eq!(expected, Some(Ok(found)), "seed {seed}: {flow:?} and {other:?}");
            }
        }
    }
    assert!(reaches > 2000, "{reaches}");
}

#[test]
fn every_source_within_a_reach_is_accepted() {
    let mut reaches = 0;
    for seed in 0..200 {
        let rng = &mut Rng::with_seed(seed);
        let mut world = World::random(rng, IpVersion::V4);
        let plain = world.tables.clone();
        world.apply(TableChange::EndOfRoutes);
        let own = world.random_address(rng);
        for _ in 0..40 {
            let index = LINKS[rng.usize(..2)];
            let link = &world.host.links[&index];
            let arrival = |rng: &mut Rng, source| {
                let flow = Flow::to(own).source(source).arrived_on(index).dscp(rng.u8(..));
                flow.transport(UDP, rng.u16(1..5), rng.u16(1..5))
            };
            let source = world.random_address(rng);
            let verdict = world.tables.check_reverse_path(link, &arrival(rng, source));
            let ReversePath::Accepted(Some(reach)) = verdict else { continue };
            reaches += 1;
            for other in world.probes(rng, reach) {
                let verdict = plain.check_reverse_path(link, &arrival(rng, other));
                assert!(
                    matches!(verdict, ReversePath::Accepted(_)),
                    "seed {seed}: {source} and {other}"
                );
            }
        }
    }
    assert!(reaches > 2000, "{reaches}");
}

#[test]
fn a_block_of_clients_behind_the_gateway_shares_one_reach() {
    for [own, gateway, first, last] in [
        ["198.18.0.1", "198.18.0.2", "16.0.0.1", "31.66.63.1"],
        ["2001:2::1", "2001:2::2", "2001:db8::1", "2001:db8:f42:3f00::1"],
    ] {
        let [own, gateway, first, last] =
            [own, gateway, first, last].map(|text| text.parse().unwrap());
        let mut world = World::new(IpVersion::of(own));
        world.add_address(LINKS[0], own, if own.is_ipv4() { 24 } else { 64 });
        let everything = Prefix::new(own, 0).unwrap();
        world.add_route(MAIN_TABLE, everything, libc::RTN_UNICAST, LINKS[0], Some(gateway));
        let without_spans = world.tables.clone();
        world.apply(TableChange::EndOfRoutes);
        for tables in [&without_spans, &world.tables] {
            let (_, reach) = route_and_reach(tables, &Flow::to(first)).unwrap();
            assert!(reach.last >= number_of(last), "{reach:x?}");
        }
    }
}

#[test]
fn news_of_a_neighbour_changes_the_generation_unless_it_is_old() {
    let mut world = World::new(IpVersion::V4);
    let address = world.address(1 << 24);
    world.add_neighbour(LINKS[0], address);
    let generation = world.tables.generation();
    world.add_neighbour(LINKS[0], address);
    assert_eq!(world.tables.generation(), generation);

    let stale = Neighbour { mac: [0; 6], needs_check: Some(Arc::new(true.into())) };
    world.apply(TableChange::Neighbour((LINKS[0], address), Some(stale)));
    assert_ne!(world.tables.generation(), generation);
}
