//! Generating a host's settings, a socket's options, and the traffic to try them with.

use std::net::{IpAddr, SocketAddr};

use fastrand::Rng;
use libc::{IPPROTO_IP, IPPROTO_IPV6, SOL_SOCKET};

use crate::rig::PORT;

/// Every world has these. `near0` has 198.18.0.1 and 2001:2::1 already.
const BASE: &str = "\
address add 198.18.0.9/24 dev near0
address add 2001:2::9/64 dev near0 nodad
address add fe80::9/64 dev near0 nodad
address add 198.19.0.1/24 dev near1
address add 2001:3::1/64 dev near1 nodad
address add 192.0.2.53/32 dev lo
address add 2001:db8:53::53/128 dev lo
neighbour replace 198.19.0.2 lladdr 02:00:00:00:04:04 dev near1
neighbour replace 2001:3::2 lladdr 02:00:00:00:04:06 dev near1
route add default via 198.18.0.3 table 7
route add default via 2001:2::3 table 7";

/// Each has `{net}`, `{second}` and the three gateways filled in for either IP version.
const ROUTES: [&str; 12] = [
    "{net} via {other}",
    "{net} via {beyond}",
    "{net} via {gateway} mtu lock 1400",
    "{net} via {gateway} mtu 1300",
    "{net} via {gateway} hoplimit 9",
    "{net} via {gateway} src {second}",
    "{net} nexthop via {gateway} nexthop via {other}",
    "{net} nexthop via {gateway} weight 2 nexthop via {beyond}",
    "blackhole {net}",
    "unreachable {net}",
    "prohibit {net}",
    "throw {net} table 7",
];

const RULES: [&str; 14] = [
    "dport 40000 table 7",
    "sport 7777 dport 1-1023 table 7",
    "from {second} table 7",
    "to {net} table 7",
    "not to {net} table 7",
    "to {net} prohibit",
    "fwmark 5 table 7",
    "tos 0x10 table 7",
    "ipproto tcp table 7",
    "uidrange 0-0 to {net} table 7",
    "oif near0 table 7",
    "iif lo dport 53 table 7",
    "table main suppress_prefixlength 0",
    "to {net} goto 32766",
];

/// Addresses that the host has but may not use, and the like.
const ODDITIES: [&str; 6] = [
    "address add 2001:2::7/64 dev near0",
    "address change 2001:2::9/64 dev near0 nodad preferred_lft 0",
    "route del local 192.0.2.53 table local",
    "route add 10.3.0.0/16 via inet6 fe80::3 dev near0 metric 1",
    "route add local 10.2.0.0/24 dev lo",
    "link set near0 address 02:00:00:00:09:09",
];

const SYSCTLS: [(&str, &[&str]); 14] = [
    ("ipv4/conf/near0/route_localnet", &["1"]),
    ("ipv4/ip_no_pmtu_disc", &["1"]),
    ("ipv4/ip_default_ttl", &["77"]),
    ("ipv4/fib_multipath_hash_policy", &["1"]),
    ("ipv4/conf/all/rp_filter", &["1", "2"]),
    ("ipv4/conf/near0/rp_filter", &["1", "2"]),
    ("ipv4/conf/near0/accept_local", &["1"]),
    ("ipv6/fib_multipath_hash_policy", &["1"]),
    ("ipv6/conf/near0/hop_limit", &["33"]),
    ("ipv6/conf/near0/mtu", &["1300"]),
    ("ipv6/auto_flowlabels", &["0", "2", "3"]),
    ("ipv6/flowlabel_state_ranges", &["1"]),
    ("ipv6/bindv6only", &["1"]),
    ("ipv6/conf/near1/disable_ipv6", &["1"]),
];

const SO_BINDTOIFINDEX: i32 = 62;
/// The level, the name, the values, and one in how many sockets has it.
const OPTIONS: [(i32, i32, &[i32], u8); 11] = [
    (IPPROTO_IP, libc::IP_TTL, &[1, 64, 200], 4),
    (IPPROTO_IP, libc::IP_TOS, &[0x10, 0xb9], 3),
    (IPPROTO_IP, libc::IP_MTU_DISCOVER, &[0, 1, 2, 3, 4, 5], 2),
    (IPPROTO_IPV6, libc::IPV6_UNICAST_HOPS, &[0, 64, 200], 4),
    (IPPROTO_IPV6, libc::IPV6_TCLASS, &[0x10, 0xb9], 3),
    (IPPROTO_IPV6, libc::IPV6_MTU_DISCOVER, &[0, 2, 3, 5], 4),
    (IPPROTO_IPV6, libc::IPV6_AUTOFLOWLABEL, &[0, 1], 4),
    (SOL_SOCKET, libc::SO_MARK, &[5], 4),
    (SOL_SOCKET, SO_BINDTOIFINDEX, &[2, 3], 8),
    (SOL_SOCKET, libc::SO_BROADCAST, &[1], 4),
    (SOL_SOCKET, libc::SO_NO_CHECK, &[1], 20),
];

const OWN: [&str; 12] = [
    "198.18.0.1",
    "198.18.0.1",
    "198.18.0.9",
    "198.19.0.1",
    "192.0.2.53",
    "10.2.0.7",
    "2001:2::1",
    "2001:2::1",
    "2001:2::9",
    "2001:2::7",
    "2001:db8:53::53",
    "fe80::9",
];
/// What the socket is bound to.
const BOUND: [&str; 8] =
    ["::", "::", "::", "0.0.0.0", "198.18.0.9", "::ffff:198.18.0.1", "2001:2::1", "192.0.2.53"];
/// Lengths of payloads, many of them at the edge of an MTU.
const LENGTHS: [usize; 13] = [2, 2, 60, 60, 600, 1252, 1272, 1372, 1452, 1472, 1473, 3790, 5000];
const TWISTS: [Twist; 6] = [
    Twist::OtherMac,
    Twist::Vlan(0),
    Twist::Vlan(5),
    Twist::NoChecksum,
    Twist::BadChecksum,
    Twist::Padded,
];
const NEAR: [&str; 6] =
    ["198.18.0.2", "198.18.0.3", "198.19.0.2", "2001:2::2", "2001:3::2", "fe80::3"];
const ODD: [&str; 10] = [
    "0.0.0.0",
    "0.1.2.3",
    "127.0.0.1",
    "224.0.0.9",
    "240.0.0.1",
    "198.18.0.255",
    "::",
    "::1",
    "ff02::9",
    "::ffff:10.1.0.1",
];

#[derive(Debug)]
pub struct Outgoing {
    /// `None` for the connected peer.
    pub to: Option<SocketAddr>,
    pub len: usize,
    pub source: Option<IpAddr>,
    pub ttl: Option<u8>,
    pub class: Option<u8>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Twist {
    None,
    OtherMac,
    Vlan(u8),
    NoChecksum,
    BadChecksum,
    Padded,
}

#[derive(Debug)]
pub struct Incoming {
    pub link: usize,
    pub from: SocketAddr,
    pub to: SocketAddr,
    pub len: usize,
    pub twist: Twist,
}

#[derive(Debug)]
pub struct World {
    pub mtu: u32,
    pub is_native: bool,
    /// Arguments of `ip`.
    pub commands: Vec<String>,
    /// Shell commands that set up a firewall or IPsec.
    pub policy: Vec<String>,
    pub sysctls: Vec<(&'static str, &'static str)>,
    pub address: SocketAddr,
    pub options: Vec<(i32, i32, i32)>,
    pub peer: Option<SocketAddr>,
    pub outgoing: Vec<Outgoing>,
    pub incoming: Vec<Incoming>,
}

pub fn pick<T: Copy>(rng: &mut Rng, all: &[T]) -> T {
    all[rng.usize(..all.len())]
}

pub fn one_in(rng: &mut Rng, count: u8) -> bool {
    rng.u8(..count) == 0
}

fn address_of(rng: &mut Rng, all: &[&str], is_ipv6: bool) -> IpAddr {
    let mut addresses: Vec<IpAddr> = all.iter().map(|text| text.parse().unwrap()).collect();
    addresses.retain(|address| address.is_ipv6() == is_ipv6);
    pick(rng, &addresses)
}

fn remote(rng: &mut Rng, is_ipv6: bool) -> SocketAddr {
    let net = rng.u8(1..6);
    let host = rng.u8(1..);
    let address = match rng.u8(..12) {
        0 => address_of(rng, &ODD, is_ipv6),
        1 => address_of(rng, &OWN, is_ipv6),
        2..5 => address_of(rng, &NEAR, is_ipv6),
        _ if is_ipv6 => [0x2001, 0xdb8, net.into(), 0, 0, 0, 0, host.into()].into(),
        _ => [10, net, 1, host].into(),
    };
    let port = if one_in(rng, 20) { 0 } else { pick(rng, &[53, 40_000, 50_000]) };
    (address, port).into()
}

fn fill(template: &str, is_ipv6: bool, net: u8) -> String {
    let networks = [format!("10.{net}.0.0/16"), format!("2001:db8:{net}::/48")];
    let values = match is_ipv6 {
        false => [&networks[0], "198.18.0.9", "198.18.0.2", "198.18.0.3", "198.19.0.2"],
        true => [&networks[1], "2001:2::9", "2001:2::2", "2001:2::3", "2001:3::2"],
    };
    let names = ["{net}", "{second}", "{gateway}", "{other}", "{beyond}"];
    let mut text = template.to_owned();
    for (name, value) in names.into_iter().zip(values) {
        text = text.replace(name, value);
    }
    text
}

/// The arguments of the `ip` commands that set the host up.
fn ip_commands(rng: &mut Rng) -> Vec<String> {
    let mut commands: Vec<_> = BASE.lines().map(str::to_owned).collect();
    for (is_ipv6, flag) in [(false, "-4"), (true, "-6")] {
        let mut add = |kind: &str, template, net| {
            commands.push(format!("{flag} {kind} {}", fill(template, is_ipv6, net)));
        };
        if !one_in(rng, 8) {
            add("route add", "default via {gateway}", 0);
        }
        for net in 1..5 {
            add("route add", pick(rng, &ROUTES), net);
        }
        for number in 1..=rng.usize(..3) {
            let kind = format!("rule add priority {}", 100 * number);
            add(&kind, pick(rng, &RULES), rng.u8(1..6));
        }
    }
    for oddity in ODDITIES {
        if one_in(rng, 4) {
            commands.push(oddity.to_owned());
        }
    }
    commands
}

/// Mostly the IP version that a socket on `bound` has.
fn chooses_ipv6(rng: &mut Rng, bound: IpAddr) -> bool {
    match bound.to_canonical() {
        IpAddr::V6(any) if any.is_unspecified() => rng.bool(),
        own => own.is_ipv6() != one_in(rng, 16),
    }
}

/// An address for a socket on `bound` to send to.
fn destination(rng: &mut Rng, bound: IpAddr) -> SocketAddr {
    let is_ipv6 = chooses_ipv6(rng, bound);
    match remote(rng, is_ipv6) {
        SocketAddr::V4(v4) if bound.is_ipv6() && !one_in(rng, 4) => {
            (v4.ip().to_ipv6_mapped(), v4.port()).into()
        }
        SocketAddr::V6(mut v6) if v6.ip().is_unicast_link_local() => {
            v6.set_scope_id(pick(rng, &[0, 2, 2]));
            v6.into()
        }
        other => other,
    }
}

fn outgoing(rng: &mut Rng, bound: IpAddr, peer: Option<SocketAddr>) -> Outgoing {
    if peer.is_some() && !rng.bool() {
        return Outgoing {
            to: None,
            len: pick(rng, &LENGTHS),
            source: None,
            ttl: None,
            class: None,
        };
    }
    let to = destination(rng, bound);
    let has_source = one_in(rng, 6);
    let ttl = if one_in(rng, 6) { Some(7) } else { None };
    let class = if one_in(rng, 6) { Some(0x12) } else { None };
    let is_ipv6 = to.ip().to_canonical().is_ipv6();
    let source = if has_source { Some(address_of(rng, &OWN, is_ipv6)) } else { None };
    Outgoing { to: Some(to), len: pick(rng, &LENGTHS), source, ttl, class }
}

fn incoming(rng: &mut Rng, bound: IpAddr, peer: Option<SocketAddr>, mtu: u32) -> Incoming {
    let is_from_peer = peer.is_some() && rng.bool();
    let is_ipv6 = chooses_ipv6(rng, bound);
    let from = match peer {
        Some(peer) if is_from_peer => SocketAddr::new(peer.ip().to_canonical(), peer.port().max(1)),
        _ => remote(rng, is_ipv6),
    };
    let own = bound.to_canonical();
    let is_to_own = !own.is_unspecified() && own.is_ipv6() == from.is_ipv6() && !one_in(rng, 4);
    let others = if one_in(rng, 12) { &ODD[..] } else { &OWN };
    let to = if is_to_own { own } else { address_of(rng, others, from.is_ipv6()) };
    let twist = if one_in(rng, 4) { pick(rng, &TWISTS) } else { Twist::None };
    // It must fit the link, with the headers of IPv6 and UDP. Half the time it fits one frame too.
    let mut len = pick(rng, &LENGTHS).min(mtu as usize - 48);
    if !rng.bool() {
        len = len.min(3700);
    }
    let link = if one_in(rng, 5) { 1 } else { 0 };
    Incoming { link, from, to: (to, PORT).into(), len, twist }
}

impl World {
    pub fn new(seed: u64) -> Self {
        let rng = &mut Rng::with_seed(seed);
        let commands = ip_commands(rng);
        let mut sysctls = Vec::new();
        for (name, values) in SYSCTLS {
            if one_in(rng, 5) {
                sysctls.push((name, pick(rng, values)));
            }
        }
        let mut options = Vec::new();
        for (level, name, values, rarity) in OPTIONS {
            if one_in(rng, rarity) {
                options.push((level, name, pick(rng, values)));
            }
        }
        let bound: IpAddr = pick(rng, &BOUND).parse().unwrap();
        let mtu = pick(rng, &[1500, 1500, 9001]);
        let peer = if one_in(rng, 5) { Some(destination(rng, bound)) } else { None };
        let outgoing = (0..60).map(|_| outgoing(rng, bound, peer)).collect();
        let incoming = (0..60).map(|_| incoming(rng, bound, peer, mtu)).collect();
        Self {
            mtu,
            is_native: rng.bool(),
            commands,
            policy: Vec::new(),
            sysctls,
            address: (bound, PORT).into(),
            options,
            peer,
            outgoing,
            incoming,
        }
    }

    /// All but the traffic and what every world has, for the message of a failure.
    pub fn settings(&self) -> String {
        let Self { mtu, is_native, policy, sysctls, address, options, peer, .. } = self;
        let commands = &self.commands[BASE.lines().count()..];
        format!("{:?}", (mtu, is_native, commands, policy, sysctls, address, options, peer))
    }

    /// With a policy too, and with some datagrams for a port that it may redirect.
    pub fn with_policy(seed: u64) -> Self {
        let mut world = Self::new(seed);
        let rng = &mut Rng::with_seed(!seed);
        world.policy = super::policy::generate(rng);
        for incoming in world.incoming.iter_mut().step_by(6) {
            incoming.to.set_port(53);
        }
        world
    }
}
