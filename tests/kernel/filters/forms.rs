//! A filter's own program does what the general one does, and is there whenever it can be.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv6Addr};

use fastrand::Rng;
use xskit::filter::{Bits, Layer, Prefix};
use xskit::program::DryRun;
use xskit::{Action, Filter, Match, Mode};

use super::oracle::{MACS, PORTS, V4, V6, packet, pick};
use super::packets::{Sample, TCP, UDP};
use super::{dropping, is_compiled, set_general, with_dry_run};
use crate::rig::{PORT, Rig, scaled, wait_until};

fn some<T>(rng: &mut Rng, mut one: impl FnMut(&mut Rng) -> T) -> Vec<T> {
    // Past four, a list becomes a set in a map.
    (0..pick(rng, &[1, 1, 1, 2, 4, 9])).map(|_| one(rng)).collect()
}

fn prefix(rng: &mut Rng) -> Prefix {
    let address: IpAddr = pick(rng, &[&V4[..], &V6].concat()).parse().unwrap();
    let most = if address.is_ipv4() { 32 } else { 128 };
    Prefix::new(address, if rng.bool() { most } else { rng.u8(..=most) }).unwrap()
}

fn ports(rng: &mut Rng) -> Vec<u16> {
    let range = |rng: &mut Rng| {
        let first = pick(rng, &PORTS).saturating_sub(rng.u16(..2));
        first..=first.saturating_add(pick(rng, &[0, 0, 1, 40]))
    };
    some(rng, range).into_iter().flatten().collect()
}

fn matching(rng: &mut Rng, depth: u8) -> Match {
    match rng.u8(..if depth == 0 { 20 } else { 44 }) {
        0 => Match::ether_type(pick(rng, &[0x0800, 0x86dd, 0x0806, 0x8035, 0x8100, 0x88b5])),
        1 => Match::source_mac(pick(rng, &MACS)),
        2 => Match::destination_mac(pick(rng, &MACS)),
        3 => Match::untagged(),
        4 => Match::vlan(pick(rng, &[0, 5, 100])),
        5 => Match::inner_vlan(pick(rng, &[0, 5, 100])),
        6 | 7 => Match::protocol(pick(rng, &[UDP, UDP, TCP, 132, 0, 1, 43, 44, 47, 58, 60])),
        8 => Match::fragment(),
        9 => Match::ip_options(),
        10 => Match::source(some(rng, prefix)),
        11 => Match::destination(some(rng, prefix)),
        12 => Match::source_ports(ports(rng)),
        13 | 14 => Match::destination_ports(ports(rng)),
        15 => Match::icmp_types(some(rng, |rng| pick(rng, &[0, 2, 4, 6, 8, 53, 255]))),
        16 => Match::length(..pick(rng, &[60, 140, 160])),
        17..20 => {
            let layer = pick(rng, &[Layer::Ethernet, Layer::Network, Layer::Transport]);
            let at = pick(rng, &[0, 9, 13, 103]);
            let widths: [fn(_, _) -> Bits; 3] = [Bits::u8, Bits::u16, Bits::u32];
            let bits = pick(rng, &widths)(layer, at).masked(pick(rng, &[0xc0, !0]));
            Match::within(bits, pick(rng, &[0, 2])..=pick(rng, &[2, 0x50, 0x0900_0000]))
        }
        20..24 => !matching(rng, depth - 1),
        24..29 => matching(rng, depth - 1).or(matching(rng, depth - 1)),
        _ => matching(rng, depth - 1).and(matching(rng, depth - 1)),
    }
}

/// Also with extension headers, a wrong byte or a missing end, of which libpcap has another view.
fn odd_packet(rng: &mut Rng) -> Vec<u8> {
    let mut bytes = match rng.u8(..4) {
        0 => Sample::udp(pick(rng, &V6), pick(rng, &V6), [53, pick(rng, &PORTS)]).but(|sample| {
            sample.extensions =
                some(rng, |rng| (pick(rng, &[0, 43, 60]), pick(rng, &[8, 24, 120])));
            if rng.u8(..4) == 0 {
                sample.fragment = Some((0, true));
            }
            sample.protocol = pick(rng, &[UDP, TCP, 58, 47]);
        }),
        _ => packet(rng),
    };
    match rng.u8(..8) {
        0 => bytes.truncate(rng.usize(14..=bytes.len() - 90)),
        1 => bytes[rng.usize(12..24)] = rng.u8(..),
        _ => {}
    }
    bytes
}

#[test]
fn random_filters_decide_alike_in_both_forms() {
    with_dry_run(|both| {
        let mut rng = Rng::with_seed(14);
        let rounds = scaled(500);
        // A filter that treats all packets alike shows little.
        let mut telling = 0;
        for _ in 0..rounds {
            let mut filter = Filter::none();
            for _ in 0..pick(&mut rng, &[1, 1, 2, 4, 12]) {
                let actions = [Action::Socket, Action::Slot(3), Action::Drop, Action::Reflect];
                filter = filter.rule(matching(&mut rng, 2), rng.choice(actions).unwrap());
            }
            both.set_filter(&filter).unwrap();
            let mut rules_hit = BTreeSet::new();
            for _ in 0..100 {
                rules_hit.insert(both.verdict(&odd_packet(&mut rng)).unwrap().rule);
            }
            if rules_hit.len() > 1 {
                telling += 1;
            }
        }
        assert!(telling > rounds / 2, "only {telling} filters split their packets");
    });
}

fn host(number: u16) -> Ipv6Addr {
    Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, number)
}

/// Lists are searched by halves, and the rules that share a port or a host still go in order.
#[test]
fn a_thousand_rules_of_hosts_and_ports_are_compiled() {
    for [hosts, ports] in [[1, 1023], [1023, 1], [1023, 1023], [33, 31]] {
        let pair = |number: u16| (host(number % hosts), number % ports * 3);
        let rule = |(host, port)| {
            Match::udp().and(Match::destination_ports([port])).and(Match::destination([host]))
        };
        with_dry_run(|both| {
            both.set_filter(&dropping((0..1023).map(pair).map(rule))).unwrap();
            let mut rule_of = |host: Ipv6Addr, port| {
                let packet = Sample::v6(port).but(|sample| sample.destination = host.into());
                both.verdict(&packet).unwrap().rule
            };
            for number in (0..1023).step_by(1023 / scaled(1023) as usize) {
                let (host, port) = pair(number);
                assert_eq!(rule_of(host, port), Some(number.into()));
                assert_eq!(rule_of(host, port + 1), None);
            }
        });
    }
}

#[test]
fn a_filter_too_large_to_compile_says_so_and_still_works() {
    let rule = |number: u16| {
        let ports = Match::source_ports(number..number + 9).and(Match::destination_ports(1..99));
        let tags = Match::vlan(number).and(Match::inner_vlan(number));
        tags.and(ports).and(Match::source_mac([2, 0, 0, 0, (number >> 8) as u8, number as u8]))
    };
    with_dry_run(|_| {
        let mut dry_run = DryRun::new(&dropping((0..1023).map(rule))).unwrap();
        assert!(dry_run.fallbacks()[0].reason().contains("too large"));
        let packet = Sample::v4(53).but(|sample| {
            sample.tags = vec![[0x8100, 1022]; 2];
            sample.macs[1] = [2, 0, 0, 0, 3, 254];
        });
        assert_eq!(dry_run.verdict(&packet).unwrap().rule, Some(1022));
        dry_run.set_filter(&Filter::all()).unwrap();
        assert_eq!(dry_run.fallbacks(), []);
    });
}

#[test]
fn a_flow_keeps_its_socket_when_the_form_changes() {
    Rig::with(Mode::Native, |rig| {
        let filter = Filter::none().rule(Match::source_mac(MACS[1]), Action::Socket);
        let mut port = rig.port(filter.clone()).sockets_per_queue(7).open().unwrap();
        let mut rng = Rng::with_seed(3);
        let flows = (0..200).map(|_| {
            let addresses: &[&str] = if rng.bool() { &V4 } else { &V6 };
            let source = pick(&mut rng, addresses);
            let destination = pick(&mut rng, addresses);
            Sample::udp(source, destination, [rng.u16(..), PORT]).but(|sample| {
                sample.protocol = pick(&mut rng, &[UDP, TCP, 1, 58, 47]);
                if rng.u8(..8) == 0 {
                    sample.fragment = Some((0, true));
                }
                if rng.u8(..16) == 0 {
                    sample.ether_type = Some(0x0806);
                }
            })
        });
        let flows: Vec<_> = flows.collect();
        let slots_of_flows = |port: &mut xskit::Port| -> Vec<usize> {
            let slot_of = |flow: &Vec<u8>| {
                rig.inject(std::slice::from_ref(flow));
                let mut slot = None;
                wait_until("the packet arrives", || {
                    slot = port.sockets_mut().iter_mut().position(|socket| {
                        socket.recv_one_timeout(std::time::Duration::ZERO).unwrap().is_some()
                    });
                    slot.is_some()
                });
                slot.unwrap()
            };
            flows.iter().take(scaled(200).max(30) as usize).map(slot_of).collect()
        };
        assert!(is_compiled(&port.fallbacks()));
        let compiled = slots_of_flows(&mut port);
        set_general(port.program().unwrap(), &filter);
        assert!(!is_compiled(&port.fallbacks()));
        assert_eq!(slots_of_flows(&mut port), compiled);
        assert!(compiled.iter().collect::<BTreeSet<_>>().len() > 4);
        port.program().unwrap().set_filter(&filter).unwrap();
        assert!(is_compiled(&port.fallbacks()));
    });
}
