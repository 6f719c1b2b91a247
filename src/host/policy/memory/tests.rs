//! Remembered verdicts against fresh ones.

use std::ops::{Range, RangeInclusive};
use std::sync::Arc;

use fastrand::Rng;

use super::*;
use crate::host::policy::interfaces::LinkLayout;
use crate::host::policy::packet::{PacketEnd, PacketField, state};
use crate::host::policy::rules::{
    Byte, Effect, HookPlace, PolicyDirection, PolicyHook, PolicyRule, Remedy, RuleStep, RuleTest,
    Ruleset, Translation,
};
use crate::host::policy::{Cleared, Obstacle};

const ADDRESSES: [&str; 6] = ["0.0.0.0", "::", "10.0.0.1", "10.0.0.2", "10.0.0.3", "2001:db8::1"];

fn links(interfaces: &[u32]) -> Arc<LinkLayout> {
    let address = |index: usize| ADDRESSES[index].parse().unwrap();
    let addresses = [(2, address(2)), (3, address(3)), (4, address(4)), (2, address(5))];
    Arc::new(LinkLayout::made_up(interfaces, &addresses))
}

/// Rules and sockets keep to the ports around a few edges, so that they often meet.
fn random_port(rng: &mut Rng) -> u16 {
    let edge: u16 = rng.choice([0, 64, 256, 32_768, 61_000]).unwrap();
    edge.wrapping_add_signed(rng.i16(-3..3))
}

fn random_ports(rng: &mut Rng) -> RangeInclusive<u16> {
    let one = random_port(rng);
    let other = if rng.bool() { one } else { random_port(rng) };
    one.min(other)..=one.max(other)
}

/// Some bytes for a test to read, and two values for them.
fn random_field(rng: &mut Rng) -> (Vec<Byte>, [Vec<u8>; 2]) {
    let bytes_of = |field, offsets: Range<usize>| -> Vec<_> {
        offsets.map(|offset| Byte::of(field, offset)).collect()
    };
    let port_offset = rng.choice([0, 2]).unwrap();
    let ports = random_ports(rng);
    let ports = [ports.start(), ports.end()].map(|port| port.to_be_bytes().to_vec());
    match rng.u8(..12) {
        0 => {
            let offset = rng.choice([12, 16]).unwrap();
            let addresses = [rng.u8(1..3), rng.u8(2..4)].map(|last| vec![10, 0, 0, last]);
            (bytes_of(PacketField::NetworkHeader, offset..offset + 4), addresses)
        }
        1 => (
            bytes_of(PacketField::Protocol, 0..1),
            [vec![rng.choice([1, 6, 17]).unwrap()], vec![17]],
        ),
        2 => (bytes_of(PacketField::Mark, 0..1), [vec![rng.u8(..2)], vec![1]]),
        3 => {
            let half = rng.usize(..2);
            let offset = port_offset + half;
            let halves = ports.map(|port| vec![port[half]]);
            (bytes_of(PacketField::TransportHeader, offset..offset + 1), halves)
        }
        4 => {
            let masks = [rng.u8(..), rng.u8(..)];
            let test =
                RuleTest::masked(PacketField::TransportHeader, port_offset, &masks, &ports[0]);
            (test.bytes, ports.map(|port| vec![port[0] & masks[0], port[1] & masks[1]]))
        }
        _ => (bytes_of(PacketField::TransportHeader, port_offset..port_offset + 2), ports),
    }
}

/// It reads one field or several, and has one interval or several.
fn random_test(rng: &mut Rng) -> RuleTest {
    let fields: Vec<_> = (0..rng.choice([1, 1, 2]).unwrap()).map(|_| random_field(rng)).collect();
    let bytes: Vec<_> = fields.iter().flat_map(|(bytes, _)| bytes.clone()).collect();
    let mut intervals = Vec::new();
    for _ in 0..rng.u8(1..4) {
        let mut bound = || -> Vec<u8> {
            fields.iter().flat_map(|(_, values)| values[rng.usize(..2)].clone()).collect()
        };
        intervals.push(bound()..=bound());
    }
    RuleTest { bytes, intervals: intervals.into(), is_inverted: rng.u8(..5) == 0 }
}

fn random_rule(rng: &mut Rng, later_chains: Range<usize>) -> PolicyRule {
    let mut steps = Vec::new();
    if rng.u8(..6) == 0 {
        let established = state::ESTABLISHED.to_ne_bytes();
        steps.push(RuleStep::Test(RuleTest::equals(PacketField::State, &established)));
    }
    if rng.bool() {
        steps.push(RuleStep::Test(RuleTest::equals(PacketField::Protocol, &[17])));
    }
    for _ in 0..rng.u8(..4) {
        steps.push(RuleStep::Test(random_test(rng)));
    }
    let translation = Translation {
        addresses: if rng.bool() { Some(vec![10, 0, 0, 2]..=vec![10, 0, 0, 3]) } else { None },
        ports: if rng.bool() { Some(random_ports(rng)) } else { None },
    };
    steps.push(match rng.u8(..12) {
        0 | 1 => RuleStep::Act(Effect::Drop),
        2 => RuleStep::Act(Effect::Dnat(translation)),
        3 | 4 => RuleStep::Act(Effect::Snat(translation)),
        5 => RuleStep::Notrack,
        6 => RuleStep::Return,
        7 | 8 if !later_chains.is_empty() => RuleStep::Jump(rng.usize(later_chains)),
        _ => RuleStep::Accept,
    });
    PolicyRule { name: format!("rule {}", rng.u32(..)), steps }
}

fn random_ruleset(rng: &mut Rng, remedy: &Remedy) -> Arc<Ruleset> {
    const CHAINS: usize = 3;
    let random_rules = |rng: &mut Rng, first_chain: usize| -> Vec<_> {
        (0..rng.u8(..4)).map(|_| random_rule(rng, first_chain..CHAINS)).collect()
    };
    let chains = (1..=CHAINS).map(|next| random_rules(rng, next)).collect();
    let mut hooks = Vec::new();
    for _ in 0..rng.u8(..3) {
        let places = [HookPlace::BeforeConntrack, HookPlace::AfterConntrack, HookPlace::Nat];
        hooks.push(PolicyHook {
            direction: rng.choice([PolicyDirection::In, PolicyDirection::Out]).unwrap(),
            place: rng.choice(places).unwrap(),
            version: rng.choice([None, Some(IpVersion::V4)]).unwrap(),
            rules: random_rules(rng, 0),
            remedy: remedy.clone(),
        });
    }
    Arc::new(Ruleset { hooks, chains })
}

fn random_policy(rng: &mut Rng) -> Policy {
    let remedies = [Remedy::Nftables("inet t c".into()), Remedy::Iptables("iptables -I C".into())];
    let firewall = remedies.iter().map(|remedy| random_ruleset(rng, remedy)).collect();
    let mut ipsec = Arc::default();
    if rng.u8(..4) == 0 {
        ipsec = random_ruleset(rng, &Remedy::Advice("narrow it".into()));
    }
    Policy { links: links(if rng.bool() { &[2] } else { &[2, 3] }), firewall, ipsec }
}

fn random_socket(rng: &mut Rng) -> CheckedSocket {
    let first = if rng.u8(..10) == 0 { rng.u16(..) } else { random_port(rng) };
    let last = if rng.u8(..20) == 0 { first.saturating_add(rng.u16(..4)) } else { first };
    CheckedSocket {
        address: rng.choice(ADDRESSES).unwrap().parse().unwrap(),
        is_dual_stack: rng.bool(),
        ports: first..=last,
        mark: u32::from_ne_bytes([u8::from(rng.u8(..10) == 0), 0, 0, 0]),
        bypasses_firewall: rng.u8(..10) == 0,
    }
}

fn parts(verdict: &PolicyVerdict) -> (Cleared, bool, Vec<Obstacle>) {
    let obstacles = verdict.obstacles.to_vec();
    assert_eq!(verdict.obstacles.first(), obstacles.first());
    (verdict.cleared.clone(), verdict.is_bypassing, obstacles)
}

#[test]
fn a_remembered_verdict_is_the_one_that_a_fresh_check_gives() {
    // How many verdicts were remembered, by whether they clear all, some or no addresses.
    let mut recalled = [0; 3];
    for seed in 0..200 {
        let mut rng = Rng::with_seed(seed);
        let policy = RememberingPolicy::new(random_policy(&mut rng));
        for _ in 0..100 {
            let socket = random_socket(&mut rng);
            let fresh = policy.policy.check(&socket, &CheckTrace::new(0, None));
            let fresh = fresh.into_verdict(&socket);
            if policy.memory.lock().recall(&socket).is_some() {
                match fresh.cleared {
                    Cleared::All => recalled[0] += 1,
                    Cleared::Only(_) => recalled[1] += 1,
                    Cleared::Nothing => recalled[2] += 1,
                }
            }
            // A check that gives up, wherever it does, must leave nothing wrong behind.
            let limited = policy.check_within(&socket, Some(rng.usize(..50_000)));
            let verdict = limited.unwrap_or_else(|| policy.check(&socket));
            assert_eq!(parts(&verdict), parts(&fresh), "seed {seed}, {socket:?}");
        }
    }
    assert!(recalled.iter().all(|&count| count > 100), "{recalled:?}");
}

/// An input chain that accepts each of `ports` by a rule of its own, and drops the rest.
fn accepting(ports: impl Iterator<Item = u16>) -> RememberingPolicy {
    let mut rules = Vec::new();
    for port in ports {
        let test = RuleTest::ports(PacketEnd::Destination, &[port..=port]);
        let steps = vec![RuleStep::Test(test), RuleStep::Accept];
        rules.push(PolicyRule { name: String::new(), steps });
    }
    rules.push(PolicyRule { name: "the policy".into(), steps: vec![RuleStep::Act(Effect::Drop)] });
    let hook = PolicyHook {
        direction: PolicyDirection::In,
        place: HookPlace::AfterConntrack,
        version: None,
        rules,
        remedy: Remedy::Nftables("inet t c".into()),
    };
    let firewall = vec![Arc::new(Ruleset { hooks: vec![hook], chains: Vec::new() })];
    RememberingPolicy::new(Policy { links: links(&[2]), firewall, ipsec: Arc::default() })
}

fn socket_on(port: u16) -> CheckedSocket {
    CheckedSocket {
        address: [0; 4].into(),
        is_dual_stack: false,
        ports: port..=port,
        mark: 0,
        bypasses_firewall: false,
    }
}

#[test]
fn one_walk_serves_every_port_between_thousands_of_rules() {
    let policy = accepting((30_000..40_000).step_by(2));
    assert!(policy.check_quickly(&socket_on(30_001)).is_none());
    policy.check(&socket_on(30_001));
    for port in (30_001..50_000).step_by(2) {
        let verdict = policy.check_quickly(&socket_on(port)).unwrap();
        let command = format!("nft 'insert rule inet t c udp dport {port} accept'");
        assert_eq!(verdict.obstacles.first().unwrap().commands, [command]);
    }
    assert_eq!(policy.memory.lock().order.len(), 1);
}

#[test]
fn the_oldest_verdicts_make_room() {
    let policy = accepting([u16::MAX].into_iter());
    let marked = |mark| CheckedSocket { mark, ..socket_on(7) };
    for mark in 0..2000 {
        policy.check_quickly(&marked(mark)).unwrap();
    }
    let memory = policy.memory.lock();
    assert!(memory.bytes <= MOST_BYTES);
    assert_eq!(memory.entries.len(), memory.order.len());
    assert!(memory.recall(&marked(0)).is_none());
    assert!(memory.recall(&marked(1999)).is_some());
}
