//! Which packets a socket has, and whether the host's policy leaves all of them untouched.

use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::sync::Arc;

use super::links::{Interface, Links};
use super::obstacle::{Obstacle, Traffic};
use super::packet::{End, Field, Packet, Version, octets, state};
use super::rules::{Direction, Effect, Hook, Place, Ruleset};
use super::walk::{Answer, Touch, walk};
use crate::packet::ip::UDP;

/// The source ports that Linux gives clients by default, as in a container. Masquerading keeps a flow's
/// port if it can, so flows with others are rare.
const CLIENT_PORTS: RangeInclusive<u16> = 32_768..=60_999;

/// The host's policy at one moment.
#[derive(Clone, Debug, Default)]
pub(crate) struct Policy {
    pub(super) links: Arc<Links>,
    /// Every source that a socket may choose to bypass.
    pub(super) firewall: Vec<Arc<Ruleset>>,
    pub(super) ipsec: Arc<Ruleset>,
}

/// What rules can tell of a socket.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Subject {
    /// Not IPv4-mapped. It is unspecified for a socket that has every address.
    pub(crate) address: IpAddr,
    /// Whether a socket on `::` has the IPv4 addresses too.
    pub(crate) is_dual_stack: bool,
    pub(crate) ports: RangeInclusive<u16>,
    pub(crate) mark: u32,
    pub(crate) bypasses_firewall: bool,
}

/// The socket's own addresses whose datagrams may take the fast path.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Cleared {
    All,
    /// In order. Those of other links can be missing, such as one that Docker masquerades.
    Only(Arc<[IpAddr]>),
    Nothing,
}

#[derive(Clone, Debug)]
pub(crate) struct Verdict {
    pub(crate) cleared: Cleared,
    /// Why nothing is cleared.
    pub(crate) obstacles: Vec<Obstacle>,
    /// Whether the socket is cleared only because it bypasses the firewall.
    pub(crate) is_bypassing: bool,
}

impl Cleared {
    #[inline]
    pub(crate) fn contains(&self, address: IpAddr) -> bool {
        match self {
            Self::All => true,
            Self::Only(addresses) => addresses.binary_search(&address).is_ok(),
            Self::Nothing => false,
        }
    }
}

impl Subject {
    fn versions(&self) -> Vec<Version> {
        match self.address {
            IpAddr::V6(v6) if v6.is_unspecified() && self.is_dual_stack => {
                vec![Version::Ipv4, Version::Ipv6]
            }
            address => vec![Version::of(address)],
        }
    }
}

impl Policy {
    pub(crate) fn check(&self, subject: &Subject) -> Verdict {
        let mut verdict = self.check_addresses(subject);
        if subject.bypasses_firewall {
            let obedient = Subject { bypasses_firewall: false, ..subject.clone() };
            verdict.is_bypassing = self.check_addresses(&obedient).cleared == Cleared::Nothing;
        }
        verdict
    }

    fn check_addresses(&self, subject: &Subject) -> Verdict {
        let verdict = |cleared, obstacles| Verdict { cleared, obstacles, is_bypassing: false };
        let versions = subject.versions();
        // On most hosts the answer does not depend on the address.
        if versions.iter().all(|&version| self.obstacles(subject, version, None).is_empty()) {
            return verdict(Cleared::All, Vec::new());
        }
        let (mut own, mut others) = match subject.address.is_unspecified() {
            true => self.links.addresses(),
            false => (vec![subject.address], Vec::new()),
        };
        own.retain(|&address| versions.contains(&Version::of(address)));
        others.retain(|&address| versions.contains(&Version::of(address)));
        let obstacles_of = |address| self.obstacles(subject, Version::of(address), Some(address));

        let mut obstacles = Vec::new();
        for &address in &own {
            for obstacle in obstacles_of(address) {
                obstacle.add_to(&mut obstacles);
            }
        }
        if !obstacles.is_empty() {
            return verdict(Cleared::Nothing, obstacles);
        }
        own.extend(others.into_iter().filter(|&address| obstacles_of(address).is_empty()));
        own.sort_unstable();
        verdict(Cleared::Only(own.into()), Vec::new())
    }

    /// Those of one of the socket's addresses, or of any address of this version.
    fn obstacles(
        &self,
        subject: &Subject,
        version: Version,
        address: Option<IpAddr>,
    ) -> Vec<Obstacle> {
        let mut obstacles = Vec::new();
        for interface in &self.links.interfaces {
            let mut check = Check { subject, interface, version, address, found: Vec::new() };
            for ports in aligned_blocks(&subject.ports) {
                check.ipsec(self, &ports);
                if !subject.bypasses_firewall {
                    check.firewall(&self.firewall, &ports);
                }
            }
            obstacles.append(&mut check.found);
        }
        obstacles
    }
}

/// Splits a range into blocks whose ports differ only in their lowest bits, as a [`Packet`] needs.
fn aligned_blocks(ports: &RangeInclusive<u16>) -> Vec<RangeInclusive<u16>> {
    let mut blocks = Vec::new();
    let mut first = u32::from(*ports.start());
    let end = u32::from(*ports.end()) + 1;
    while first < end {
        let size = 1 << first.trailing_zeros().min((end - first).ilog2());
        blocks.push(first as u16..=(first + size - 1) as u16);
        first += size;
    }
    blocks
}

/// The check of one address on one interface.
struct Check<'a> {
    subject: &'a Subject,
    interface: &'a Interface,
    version: Version,
    address: Option<IpAddr>,
    found: Vec<Obstacle>,
}

/// What came of taking one packet through every hook on its way.
struct Passage<'a> {
    is_untracked: bool,
    touches: Vec<(&'a Hook, Touch<'a>)>,
}

impl Check<'_> {
    fn firewall(&mut self, rulesets: &[Arc<Ruleset>], ports: &RangeInclusive<u16>) {
        let mut is_untracked = true;
        for traffic in [Traffic::Incoming, Traffic::Outgoing] {
            let datagram = self.datagram(traffic.direction(), ports);
            let passage = self.pass(rulesets, traffic, datagram, &|_| true);
            is_untracked &= passage.is_untracked;
            self.note(traffic, passage);
        }
        self.translations(rulesets, Traffic::Redirected, ports);
        // The rest needs conntrack, and so fares alike on both paths if the port is untracked.
        if is_untracked {
            return;
        }
        self.translations(rulesets, Traffic::Masqueraded, ports);
        let (protocol, types) = Traffic::icmp_errors(self.version);
        for &icmp_type in types {
            let mut error = self.packet(Direction::In, protocol);
            error.set(Field::TransportHeader, 0, &[icmp_type]);
            let passage = self.pass(rulesets, Traffic::IcmpErrors, error, &|_| true);
            self.note(Traffic::IcmpErrors, passage);
        }
    }

    /// Finds NAT rules that give other flows the socket's address and port. The replies in those flows
    /// must be translated back, and the fast path cannot tell them from the socket's own datagrams.
    fn translations(
        &mut self,
        rulesets: &[Arc<Ruleset>],
        traffic: Traffic,
        ports: &RangeInclusive<u16>,
    ) {
        let own_address = self.address.map(octets);
        let is_redirect = traffic == Traffic::Redirected;
        for has_our_port in [true, false] {
            let mut datagram = Packet::new(self.version, UDP);
            self.set_interfaces(&mut datagram, traffic.direction());
            if !is_redirect {
                datagram.forget(Field::InputIndex);
                datagram.forget(Field::InputName);
            }
            if has_our_port {
                set_ports(&mut datagram, own_end(traffic.direction()), ports);
            }
            let leads_here = |effect: &Effect| {
                let translation = match effect {
                    Effect::Dnat(translation) if is_redirect => translation,
                    Effect::Snat(translation) if !is_redirect => translation,
                    _ => return *effect == Effect::Unknown,
                };
                let has_address = match (&translation.addresses, &own_address) {
                    (Some(addresses), Some(own)) => addresses.contains(own),
                    _ => true,
                };
                let has_port = match &translation.ports {
                    Some(new_ports) => overlap(new_ports, ports),
                    None => has_our_port && (is_redirect || overlap(&CLIENT_PORTS, ports)),
                };
                has_address && has_port
            };
            let mut passage = self.pass(rulesets, traffic, datagram, &leads_here);
            passage.touches.retain(|(hook, _)| hook.place == Place::Nat);
            self.note(traffic, passage);
        }
    }

    fn ipsec(&mut self, policy: &Policy, ports: &RangeInclusive<u16>) {
        let ipsec = std::slice::from_ref(&policy.ipsec);
        let is_change = |effect: &Effect| {
            matches!(effect, Effect::Change | Effect::Dnat(_) | Effect::Snat(_) | Effect::Unknown)
        };
        for traffic in [Traffic::Incoming, Traffic::Outgoing] {
            let mut datagram = self.datagram(traffic.direction(), ports);
            // IPsec chooses by the mark and the addresses that the bypassed rules would have given.
            if self.subject.bypasses_firewall
                && !self
                    .pass(&policy.firewall, traffic, datagram.clone(), &is_change)
                    .touches
                    .is_empty()
            {
                datagram = Packet::new(self.version, UDP);
            }
            for (hook, touch) in self.pass(ipsec, traffic, datagram, &|_| true).touches {
                Obstacle::of_ipsec(hook, &touch, traffic).add_to(&mut self.found);
            }
        }
    }

    fn note(&mut self, traffic: Traffic, passage: Passage<'_>) {
        for (hook, touch) in passage.touches {
            let ports = &self.subject.ports;
            Obstacle::of_firewall(hook, &touch, traffic, self.interface, self.version, ports)
                .add_to(&mut self.found);
        }
    }

    /// Takes `packet` through each hook on its way, in each state that conntrack may give it.
    fn pass<'r>(
        &self,
        rulesets: &'r [Arc<Ruleset>],
        traffic: Traffic,
        packet: Packet,
        matters: &dyn Fn(&Effect) -> bool,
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
            Place::BeforeConntrack | Place::AfterConntrack => true,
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
    fn datagram(&self, direction: Direction, ports: &RangeInclusive<u16>) -> Packet {
        let mut datagram = self.packet(direction, UDP);
        set_ports(&mut datagram, own_end(direction), ports);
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
        self.set_interfaces(&mut packet, direction);
        if let Some(address) = self.address {
            let offset = self.version.address_offset(own_end(direction));
            packet.set(Field::NetworkHeader, offset, &octets(address));
        }
        let (route_type, mark) = match direction {
            Direction::In => (libc::RTN_LOCAL, 0),
            Direction::Out => (libc::RTN_UNICAST, self.subject.mark),
        };
        packet.set(Field::DestinationType, 0, &u32::from(route_type).to_ne_bytes());
        packet.set(Field::Mark, 0, &mark.to_ne_bytes());
        packet.set(Field::PacketType, 0, &[libc::PACKET_HOST]);
        packet
    }

    fn set_interfaces(&self, packet: &mut Packet, direction: Direction) {
        // An interface that a packet does not have reads as zeros.
        for field in [Field::InputIndex, Field::InputName, Field::OutputIndex, Field::OutputName] {
            packet.set(field, 0, &[0; libc::IFNAMSIZ]);
        }
        let (index, name) = match direction {
            Direction::In => (Field::InputIndex, Field::InputName),
            Direction::Out => (Field::OutputIndex, Field::OutputName),
        };
        packet.set(index, 0, &self.interface.link.index.to_ne_bytes());
        packet.set(name, 0, &self.interface.link.name);
    }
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_range_of_ports_is_covered_exactly_by_few_aligned_blocks() {
        assert_eq!(aligned_blocks(&(7777..=7777)), [7777..=7777]);
        assert_eq!(aligned_blocks(&(3..=12)), [3..=3, 4..=7, 8..=11, 12..=12]);
        assert_eq!(aligned_blocks(&(0..=u16::MAX)), [0..=u16::MAX]);
        assert_eq!(aligned_blocks(&(1..=65_534)).len(), 30);
    }
}
