//! The packets that a socket's fast path depends on, and the hooks that each of them meets.

use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::sync::Arc;

use super::links::{Interface, Links};
use super::obstacle::{CLIENT_PORTS, Obstacle, Traffic};
use super::packet::{End, Field, Packet, Version, octets, state};
use super::rules::{Direction, Effect, Hook, Place, Rule, Ruleset};
use super::walk::{Answer, Matters, Touch, walk};
use crate::packet::ip::UDP;

/// One of a socket's addresses on one interface, with one block of its ports.
pub(super) struct Check<'a> {
    pub(super) links: &'a Links,
    pub(super) interface: &'a Interface,
    pub(super) version: Version,
    /// `None` stands for any.
    pub(super) address: Option<IpAddr>,
    pub(super) ports: RangeInclusive<u16>,
    /// Those of the socket, which a remedy must cover.
    pub(super) all_ports: &'a RangeInclusive<u16>,
    pub(super) mark: u32,
}

/// What came of taking one packet through every hook on its way.
struct Passage<'a> {
    is_untracked: bool,
    touches: Vec<(&'a Hook, Touch<'a>)>,
}

impl Check<'_> {
    pub(super) fn firewall(&self, rulesets: &[Arc<Ruleset>], found: &mut Vec<Obstacle>) {
        let mut packets = Vec::new();
        let mut is_untracked = true;
        for traffic in [Traffic::Incoming, Traffic::Outgoing] {
            let datagram = self.datagram(traffic.direction());
            let passage = self.pass(rulesets, traffic, datagram.clone(), &|_, _| true);
            is_untracked &= passage.is_untracked;
            self.note(traffic, passage, found);
            packets.push((traffic, datagram));
        }
        self.translations(rulesets, Traffic::Redirected, found);
        // The rest needs conntrack, and so fares alike on both paths if the port is untracked.
        if is_untracked {
            return;
        }
        self.translations(rulesets, Traffic::Masqueraded, found);
        let (protocol, types) = Traffic::icmp_errors(self.version);
        for &icmp_type in types {
            let mut error = self.packet(Direction::In, protocol);
            error.set(Field::TransportHeader, 0, &[icmp_type]);
            let passage = self.pass(rulesets, Traffic::IcmpErrors, error.clone(), &|_, _| true);
            self.note(Traffic::IcmpErrors, passage, found);
            packets.push((Traffic::IcmpErrors, error));
        }
        if self.links.has_other_routed_link(self.interface) {
            for (traffic, packet) in packets {
                self.other_links(rulesets, traffic, packet, found);
            }
        }
    }

    /// A flow may come in by the fast path and go out by another link, or the reverse. This finds rules that
    /// let its packets pass there only if conntrack has seen the flow.
    fn other_links(
        &self,
        rulesets: &[Arc<Ruleset>],
        traffic: Traffic,
        mut packet: Packet,
        found: &mut Vec<Obstacle>,
    ) {
        // No rule names this link, so those that are meant for a particular one do not count.
        set_link(&mut packet, traffic.direction(), u32::MAX, b"/");
        let (seen, unseen) = match traffic {
            Traffic::IcmpErrors => (state::RELATED, state::INVALID),
            _ => (state::ESTABLISHED, state::NEW),
        };
        for ruleset in rulesets {
            let on_the_way = ruleset.hooks.iter().filter(|hook| self.meets(hook, traffic));
            for hook in on_the_way.filter(|hook| hook.place == Place::AfterConntrack) {
                let mut walk_as = |state: u32| {
                    packet.set(Field::State, 0, &state.to_ne_bytes());
                    walk(&hook.rules, &ruleset.chains, &packet, &|_, _| true)
                };
                if let Err(touch) = walk_as(unseen)
                    && walk_as(seen).is_ok()
                {
                    self.obstacle(hook, &touch, traffic).add_for_other_links(found);
                }
            }
        }
    }

    /// Finds NAT rules that give other flows the socket's address and port. The replies in those flows
    /// must be translated back, and the fast path cannot tell them from the socket's own datagrams.
    fn translations(&self, rulesets: &[Arc<Ruleset>], traffic: Traffic, found: &mut Vec<Obstacle>) {
        let direction = traffic.direction();
        for (has_our_port, is_on_our_link) in
            [(true, true), (false, true), (true, false), (false, false)]
        {
            let mut datagram = Packet::new(self.version, UDP);
            if is_on_our_link {
                set_link(
                    &mut datagram,
                    direction,
                    self.interface.link.index,
                    &self.interface.link.name,
                );
            }
            if traffic == Traffic::Masqueraded {
                datagram.forget(Field::InputIndex);
                datagram.forget(Field::InputName);
            }
            if has_our_port {
                set_ports(&mut datagram, own_end(direction), &self.ports);
            }
            let leads_here = |rule: &Rule, effect: &Effect| {
                let translation = match (effect, traffic) {
                    (Effect::Dnat(translation), Traffic::Redirected) => translation,
                    (Effect::Snat(translation), Traffic::Masqueraded) => translation,
                    _ => return is_on_our_link && *effect == Effect::Unknown,
                };
                let has_address = match (&translation.addresses, self.address) {
                    (_, None) => true,
                    (Some(addresses), Some(own)) => addresses.contains(&octets(own)),
                    (None, Some(own)) => is_on_our_link || self.links.is_on_other_link(own),
                };
                let is_likely_port = traffic == Traffic::Redirected
                    || overlap(&CLIENT_PORTS, &self.ports)
                    || rule.tests_source_port();
                let has_port = match &translation.ports {
                    Some(new_ports) => overlap(new_ports, &self.ports),
                    None => has_our_port && is_likely_port,
                };
                has_address && has_port
            };
            let mut passage = self.pass(rulesets, traffic, datagram, &leads_here);
            passage.touches.retain(|(hook, _)| hook.place == Place::Nat);
            self.note(traffic, passage, found);
        }
    }

    /// `bypassed` has the rules that the socket skips.
    pub(super) fn ipsec(
        &self,
        ipsec: &Arc<Ruleset>,
        bypassed: &[Arc<Ruleset>],
        found: &mut Vec<Obstacle>,
    ) {
        if ipsec.len() == 0 {
            return;
        }
        let may_change = |_: &Rule, effect: &Effect| {
            !matches!(effect, Effect::Drop | Effect::Record | Effect::Delay)
        };
        for traffic in [Traffic::Incoming, Traffic::Outgoing] {
            let mut datagram = self.datagram(traffic.direction());
            // IPsec chooses by the mark and the addresses that the bypassed rules would have given.
            if !self.pass(bypassed, traffic, datagram.clone(), &may_change).touches.is_empty() {
                datagram = Packet::new(self.version, UDP);
            }
            let passage = self.pass(std::slice::from_ref(ipsec), traffic, datagram, &|_, _| true);
            for (hook, touch) in passage.touches {
                Obstacle::of_ipsec(hook, &touch, traffic).add_to(found);
            }
        }
    }

    fn note(&self, traffic: Traffic, passage: Passage<'_>, found: &mut Vec<Obstacle>) {
        for (hook, touch) in passage.touches {
            self.obstacle(hook, &touch, traffic).add_to(found);
        }
    }

    fn obstacle(&self, hook: &Hook, touch: &Touch<'_>, traffic: Traffic) -> Obstacle {
        let interface = self.interface.link.display_name();
        Obstacle::of_firewall(hook, touch, traffic, &interface, self.version, self.all_ports)
    }

    /// Takes `packet` through each hook on its way, in each state that conntrack may give it.
    fn pass<'r>(
        &self,
        rulesets: &'r [Arc<Ruleset>],
        traffic: Traffic,
        packet: Packet,
        matters: &Matters<'_>,
    ) -> Passage<'r> {
        let mut hooks = Vec::new();
        for ruleset in rulesets {
            let on_the_way = ruleset.hooks.iter().filter(|hook| self.meets(hook, traffic));
            hooks.extend(on_the_way.map(|hook| (hook, &ruleset.chains)));
        }
        let has_state = |hook: &Hook| matches!(hook.place, Place::AfterConntrack | Place::Nat);
        hooks.sort_by_key(|(hook, _)| has_state(hook));

        let mut notrack = Answer::No;
        let mut touches = Vec::new();
        for (hook, chains) in hooks {
            for packet in self.as_seen_at(hook, &packet, traffic, notrack) {
                match walk(&hook.rules, chains, &packet, matters) {
                    Ok(answer) if self.can_untrack(hook) => notrack = notrack.max(answer),
                    Ok(answer) if !has_state(hook) => {
                        notrack = notrack.max(answer.min(Answer::Maybe));
                    }
                    Ok(_) => {}
                    Err(touch) => {
                        touches.push((hook, touch));
                        break;
                    }
                }
            }
        }
        Passage { is_untracked: notrack == Answer::Yes, touches }
    }

    fn meets(&self, hook: &Hook, traffic: Traffic) -> bool {
        let is_on_the_way = match &hook.place {
            // Those are forwarded, so the rules for the host's own packets do not untrack them.
            place if traffic == Traffic::Masqueraded => *place == Place::Nat,
            Place::Devices(names) => self.interface.all_links().any(|link| link.is_among(names)),
            Place::Bridge => self.interface.crosses_bridge(),
            Place::BeforeConntrack | Place::BesideConntrack => true,
            Place::AfterConntrack => traffic != Traffic::Redirected,
            Place::Nat => traffic != Traffic::IcmpErrors,
        };
        is_on_the_way
            && hook.direction == traffic.direction()
            && hook.version.is_none_or(|version| version == self.version)
    }

    /// Whether every packet meets `hook` before conntrack. One of a bond's members sees only some.
    fn can_untrack(&self, hook: &Hook) -> bool {
        match &hook.place {
            Place::Devices(names) => {
                hook.direction == Direction::In && self.interface.link.is_among(names)
            }
            Place::BeforeConntrack => true,
            _ => false,
        }
    }

    /// The forms in which `packet` may come to `hook`.
    fn as_seen_at(
        &self,
        hook: &Hook,
        packet: &Packet,
        traffic: Traffic,
        notrack: Answer,
    ) -> Vec<Packet> {
        let mut packet = packet.clone();
        if !self.interface.is_named_at(&hook.place) {
            for field in
                [Field::InputIndex, Field::InputName, Field::OutputIndex, Field::OutputName]
            {
                packet.forget(field);
            }
        }
        let mut states = match hook.place {
            _ if notrack == Answer::Yes && hook.place == Place::Nat => return Vec::new(),
            Place::Nat => vec![state::NEW, state::RELATED],
            Place::AfterConntrack if notrack == Answer::Yes => Vec::new(),
            // An error is invalid if conntrack never saw the flow, as with the fast path.
            Place::AfterConntrack if traffic == Traffic::IcmpErrors => {
                vec![state::INVALID, state::RELATED]
            }
            Place::AfterConntrack => vec![state::NEW, state::ESTABLISHED, state::RELATED],
            _ => return vec![packet],
        };
        if notrack != Answer::No && hook.place == Place::AfterConntrack {
            states.push(state::UNTRACKED);
        }
        let in_state = |state: u32| {
            packet.set(Field::State, 0, &state.to_ne_bytes());
            packet.clone()
        };
        states.into_iter().map(in_state).collect()
    }

    /// A datagram on the fast path, to or from any peer.
    fn datagram(&self, direction: Direction) -> Packet {
        let mut datagram = self.packet(direction, UDP);
        set_ports(&mut datagram, own_end(direction), &self.ports);
        if self.version == Version::Ipv4 {
            // It has no options and is no fragment, but may have Don't Fragment.
            datagram.set(Field::NetworkHeader, 0, &[0x45]);
            datagram.set_bounds(Field::NetworkHeader, 6, &[0, 0], &[0xc0, 0]);
        }
        datagram
    }

    /// A unicast packet between the socket's address and another host.
    fn packet(&self, direction: Direction, protocol: u8) -> Packet {
        let mut packet = Packet::new(self.version, protocol);
        set_link(&mut packet, direction, self.interface.link.index, &self.interface.link.name);
        if let Some(address) = self.address {
            let offset = self.version.address_offset(own_end(direction));
            packet.set(Field::NetworkHeader, offset, &octets(address));
        }
        let (route_type, mark) = match direction {
            Direction::In => (libc::RTN_LOCAL, 0),
            Direction::Out => (libc::RTN_UNICAST, self.mark),
        };
        packet.set(Field::DestinationType, 0, &u32::from(route_type).to_ne_bytes());
        packet.set(Field::Mark, 0, &mark.to_ne_bytes());
        packet.set(Field::PacketType, 0, &[libc::PACKET_HOST]);
        packet
    }
}

/// Says which link the packet comes in by, or goes out by.
fn set_link(packet: &mut Packet, direction: Direction, index: u32, name: &[u8]) {
    // An interface that a packet does not have reads as zeros.
    for field in [Field::InputIndex, Field::InputName, Field::OutputIndex, Field::OutputName] {
        packet.set(field, 0, &[0; libc::IFNAMSIZ]);
    }
    let (index_field, name_field) = match direction {
        Direction::In => (Field::InputIndex, Field::InputName),
        Direction::Out => (Field::OutputIndex, Field::OutputName),
    };
    packet.set(index_field, 0, &index.to_ne_bytes());
    packet.set(name_field, 0, name);
}

fn overlap(one: &RangeInclusive<u16>, other: &RangeInclusive<u16>) -> bool {
    one.start() <= other.end() && other.start() <= one.end()
}

fn own_end(direction: Direction) -> End {
    if direction == Direction::In { End::Destination } else { End::Source }
}

fn set_ports(packet: &mut Packet, end: End, block: &RangeInclusive<u16>) {
    let first = block.start().to_be_bytes();
    let last = block.end().to_be_bytes();
    packet.set_bounds(Field::TransportHeader, end.port_offset(), &first, &last);
}
