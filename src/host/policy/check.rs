//! The packets that a socket's fast path depends on, and the hooks that each of them meets.

use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::sync::Arc;

use super::interfaces::{FastPathInterface, LinkLayout};
use super::obstacle::{CLIENT_PORTS, Finding, TrafficKind};
use super::packet::{PacketEnd, PacketField, PartialPacket, octets, state};
use super::rules::{Effect, HookPlace, PolicyDirection, PolicyHook, PolicyRule, Ruleset};
use super::trace::{CheckTrace, cost};
use super::walk::{Certainty, EffectFilter, ReachedEffect, walk};
use crate::host::ip_version::IpVersion;
use crate::packet::ip::UDP;

const LINK_FIELDS: [PacketField; 4] = [
    PacketField::InputIndex,
    PacketField::InputName,
    PacketField::OutputIndex,
    PacketField::OutputName,
];

/// One of a socket's addresses on one interface, with one block of its ports.
pub(super) struct SocketCheck<'a> {
    pub(super) links: &'a LinkLayout,
    pub(super) interface: &'a FastPathInterface,
    pub(super) version: IpVersion,
    /// `None` stands for any address of `version`.
    pub(super) address: Option<IpAddr>,
    pub(super) ports: RangeInclusive<u16>,
    pub(super) mark: u32,
    pub(super) trace: &'a CheckTrace,
}

/// What came of taking one packet through every hook on its way.
struct Traversal<'a> {
    is_untracked: bool,
    /// For each hook, the first effect that the packet may reach there.
    effects: Vec<(&'a PolicyHook, ReachedEffect<'a>)>,
}

impl SocketCheck<'_> {
    /// Adds the rules of `rulesets` that may act on the socket's packets to `found`.
    pub(super) fn firewall(&self, rulesets: &[Arc<Ruleset>], found: &mut Vec<Finding>) {
        let mut packets = Vec::new();
        let mut is_untracked = true;
        for traffic in [TrafficKind::Incoming, TrafficKind::Outgoing] {
            let datagram = self.datagram(traffic.direction());
            let traversal = self.traverse(rulesets, traffic, datagram.clone(), &every_effect);
            if !traversal.is_untracked {
                is_untracked = false;
            }
            self.add_findings(traffic, traversal, found);
            packets.push((traffic, datagram));
        }
        self.check_nat(rulesets, TrafficKind::Redirected, found);
        // The rest needs conntrack, and so fares alike on both paths if the port is untracked.
        if is_untracked {
            return;
        }
        self.check_nat(rulesets, TrafficKind::Masqueraded, found);
        let (protocol, types) = TrafficKind::icmp_errors(self.version);
        for &icmp_type in types {
            let mut error = self.packet(PolicyDirection::In, protocol);
            error.set(PacketField::TransportHeader, 0, &[icmp_type]);
            let traversal =
                self.traverse(rulesets, TrafficKind::IcmpErrors, error.clone(), &every_effect);
            self.add_findings(TrafficKind::IcmpErrors, traversal, found);
            packets.push((TrafficKind::IcmpErrors, error));
        }
        if self.links.has_other_routed_link(self.interface) {
            for (traffic, packet) in packets {
                self.check_other_links(rulesets, traffic, packet, found);
            }
        }
    }

    /// A flow may come in by the fast path and go out by another link, or the reverse. This finds rules that
    /// let its packets pass there only if conntrack has seen the flow.
    fn check_other_links(
        &self,
        rulesets: &[Arc<Ruleset>],
        traffic: TrafficKind,
        mut packet: PartialPacket,
        found: &mut Vec<Finding>,
    ) {
        // No rule names this link, so those that are meant for a particular one do not count.
        set_link(&mut packet, traffic.direction(), u32::MAX, b"/");
        let (seen, unseen) = match traffic {
            TrafficKind::IcmpErrors => (state::RELATED, state::INVALID),
            _ => (state::ESTABLISHED, state::NEW),
        };
        for ruleset in rulesets {
            for hook in &ruleset.hooks {
                if hook.place != HookPlace::AfterConntrack || !self.meets(hook, traffic) {
                    continue;
                }
                if !self.trace.spend(cost::WALK) {
                    return;
                }
                let mut walk_as = |state: u32| {
                    packet.set(PacketField::State, 0, &state.to_ne_bytes());
                    walk(&hook.rules, &ruleset.chains, &packet, &every_effect, self.trace)
                };
                if let Err(reached) = walk_as(unseen)
                    && walk_as(seen).is_ok()
                {
                    self.finding(hook, &reached, traffic).add_for_other_links(found);
                }
            }
        }
    }

    /// Finds NAT rules that give other flows the socket's address and port. The replies in those flows
    /// must be translated back, and the fast path cannot tell them from the socket's own datagrams.
    fn check_nat(&self, rulesets: &[Arc<Ruleset>], traffic: TrafficKind, found: &mut Vec<Finding>) {
        let direction = traffic.direction();
        for (has_our_port, is_on_our_link) in
            [(true, true), (false, true), (true, false), (false, false)]
        {
            let mut datagram = PartialPacket::new(self.version, UDP);
            if is_on_our_link {
                set_link(
                    &mut datagram,
                    direction,
                    self.interface.link.index,
                    &self.interface.link.name,
                );
            }
            if traffic == TrafficKind::Masqueraded {
                datagram.forget(PacketField::InputIndex);
                datagram.forget(PacketField::InputName);
            }
            if has_our_port {
                set_ports(&mut datagram, own_end(direction), &self.ports);
            }
            let leads_here = |rule: &PolicyRule, effect: &Effect| {
                let translation = match (effect, traffic) {
                    (Effect::Dnat(translation), TrafficKind::Redirected) => translation,
                    (Effect::Snat(translation), TrafficKind::Masqueraded) => translation,
                    _ => return is_on_our_link && *effect == Effect::Unknown,
                };
                let has_address = match (&translation.addresses, self.address) {
                    (_, None) => true,
                    (Some(addresses), Some(own)) => addresses.contains(&octets(own)),
                    (None, Some(own)) => {
                        self.trace.spend(self.links.address_count() * cost::ADDRESS);
                        is_on_our_link || self.links.is_on_other_link(own)
                    }
                };
                // Masquerading keeps a flow's port if it can, and few flows have one outside `CLIENT_PORTS`.
                let is_likely_port = traffic == TrafficKind::Redirected
                    || self.has_port_in(&CLIENT_PORTS)
                    || rule.tests_source_port();
                let has_port = match &translation.ports {
                    Some(new_ports) => self.has_port_in(new_ports),
                    None => has_our_port && is_likely_port,
                };
                has_address && has_port
            };
            let mut traversal = self.traverse(rulesets, traffic, datagram, &leads_here);
            traversal.effects.retain(|(hook, _)| hook.place == HookPlace::Nat);
            self.add_findings(traffic, traversal, found);
        }
    }

    /// Adds the IPsec policies that may act on the socket's datagrams to `found`. `bypassed` has the rules
    /// that the socket skips.
    pub(super) fn ipsec(
        &self,
        ipsec: &Arc<Ruleset>,
        bypassed: &[Arc<Ruleset>],
        found: &mut Vec<Finding>,
    ) {
        if ipsec.len() == 0 {
            return;
        }
        let may_change = |_: &PolicyRule, effect: &Effect| {
            !matches!(effect, Effect::Drop | Effect::Record | Effect::Delay)
        };
        for traffic in [TrafficKind::Incoming, TrafficKind::Outgoing] {
            let mut datagram = self.datagram(traffic.direction());
            // IPsec chooses by the mark and the addresses that the bypassed rules would have given.
            let changes = self.traverse(bypassed, traffic, datagram.clone(), &may_change).effects;
            if !changes.is_empty() {
                datagram = PartialPacket::new(self.version, UDP);
            }
            let traversal =
                self.traverse(std::slice::from_ref(ipsec), traffic, datagram, &every_effect);
            for (hook, reached) in traversal.effects {
                Finding::of_ipsec(hook, &reached, traffic).add_to(found);
            }
        }
    }

    fn add_findings(
        &self,
        traffic: TrafficKind,
        traversal: Traversal<'_>,
        found: &mut Vec<Finding>,
    ) {
        for (hook, reached) in traversal.effects {
            if self.trace.has_run_out() {
                return;
            }
            self.finding(hook, &reached, traffic).add_to(found);
        }
    }

    fn finding(
        &self,
        hook: &PolicyHook,
        reached: &ReachedEffect<'_>,
        traffic: TrafficKind,
    ) -> Finding {
        self.trace.spend(cost::FINDING);
        let interface = self.interface.link.display_name();
        Finding::of_firewall(hook, reached, traffic, &interface, self.version)
    }

    fn has_port_in(&self, range: &RangeInclusive<u16>) -> bool {
        self.trace.note_range(range);
        range.start() <= self.ports.end() && self.ports.start() <= range.end()
    }

    /// Takes `packet` through each hook on its way, in each state that conntrack may give it.
    fn traverse<'r>(
        &self,
        rulesets: &'r [Arc<Ruleset>],
        traffic: TrafficKind,
        packet: PartialPacket,
        matters: &EffectFilter<'_>,
    ) -> Traversal<'r> {
        let mut hooks = Vec::new();
        for ruleset in rulesets {
            if !self.trace.spend(ruleset.hooks.len() * cost::HOOK) {
                break;
            }
            for hook in &ruleset.hooks {
                if self.meets(hook, traffic) {
                    hooks.push((hook, &ruleset.chains));
                }
            }
        }
        // A `notrack` decides what the later hooks see, so the hooks without conntrack's state go first.
        let has_state =
            |hook: &PolicyHook| matches!(hook.place, HookPlace::AfterConntrack | HookPlace::Nat);
        hooks.sort_by_key(|(hook, _)| has_state(hook));

        let mut notrack = Certainty::No;
        let mut effects = Vec::new();
        for (hook, chains) in hooks {
            if !self.trace.spend(cost::WALK) {
                break;
            }
            for packet in self.as_seen_at(hook, &packet, traffic, notrack) {
                match walk(&hook.rules, chains, &packet, matters, self.trace) {
                    Ok(answer) if self.can_untrack(hook) => notrack = notrack.max(answer),
                    // Conntrack may come before this hook, or the packet may not meet it.
                    Ok(answer) if !has_state(hook) => {
                        notrack = notrack.max(answer.min(Certainty::Maybe));
                    }
                    Ok(_) => {}
                    Err(reached) => {
                        effects.push((hook, reached));
                        break;
                    }
                }
            }
        }
        Traversal { is_untracked: notrack == Certainty::Yes, effects }
    }

    /// Whether packets of `traffic` come to `hook`.
    fn meets(&self, hook: &PolicyHook, traffic: TrafficKind) -> bool {
        let is_on_the_way = match &hook.place {
            // Masqueraded datagrams are forwarded, so the rules for the host's own packets do not untrack them.
            place if traffic == TrafficKind::Masqueraded => *place == HookPlace::Nat,
            HookPlace::Devices(names) => {
                self.interface.all_links().any(|link| link.is_among(names))
            }
            HookPlace::Bridge => self.interface.crosses_bridge(),
            HookPlace::BeforeConntrack | HookPlace::BesideConntrack => true,
            HookPlace::AfterConntrack => traffic != TrafficKind::Redirected,
            HookPlace::Nat => traffic != TrafficKind::IcmpErrors,
        };
        is_on_the_way
            && hook.direction == traffic.direction()
            && hook.version.is_none_or(|version| version == self.version)
    }

    /// Whether every packet meets `hook` before conntrack. One of a bond's members sees only some.
    fn can_untrack(&self, hook: &PolicyHook) -> bool {
        match &hook.place {
            HookPlace::Devices(names) => {
                hook.direction == PolicyDirection::In && self.interface.link.is_among(names)
            }
            HookPlace::BeforeConntrack => true,
            _ => false,
        }
    }

    /// The forms in which `packet` may come to `hook`.
    fn as_seen_at(
        &self,
        hook: &PolicyHook,
        packet: &PartialPacket,
        traffic: TrafficKind,
        notrack: Certainty,
    ) -> Vec<PartialPacket> {
        let mut packet = packet.clone();
        if !self.interface.is_named_at(&hook.place) {
            for field in LINK_FIELDS {
                packet.forget(field);
            }
        }
        let mut states = match hook.place {
            HookPlace::Nat if notrack == Certainty::Yes => return Vec::new(),
            HookPlace::Nat => vec![state::NEW, state::RELATED],
            HookPlace::AfterConntrack if notrack == Certainty::Yes => Vec::new(),
            // An error is invalid if conntrack never saw the flow, as with the fast path.
            HookPlace::AfterConntrack if traffic == TrafficKind::IcmpErrors => {
                vec![state::INVALID, state::RELATED]
            }
            HookPlace::AfterConntrack => vec![state::NEW, state::ESTABLISHED, state::RELATED],
            _ => return vec![packet],
        };
        if notrack != Certainty::No && hook.place == HookPlace::AfterConntrack {
            states.push(state::UNTRACKED);
        }
        let mut forms = Vec::new();
        for state in states {
            packet.set(PacketField::State, 0, &state.to_ne_bytes());
            forms.push(packet.clone());
        }
        forms
    }

    /// A datagram on the fast path, to or from any peer.
    fn datagram(&self, direction: PolicyDirection) -> PartialPacket {
        let mut datagram = self.packet(direction, UDP);
        set_ports(&mut datagram, own_end(direction), &self.ports);
        if self.version == IpVersion::V4 {
            // It has no options and is no fragment, but may have Don't Fragment.
            datagram.set(PacketField::NetworkHeader, 0, &[0x45]);
            datagram.set_bounds(PacketField::NetworkHeader, 6, &[0, 0], &[0xc0, 0]);
        }
        datagram
    }

    /// A unicast packet between the socket's address and another host.
    fn packet(&self, direction: PolicyDirection, protocol: u8) -> PartialPacket {
        let mut packet = PartialPacket::new(self.version, protocol);
        set_link(&mut packet, direction, self.interface.link.index, &self.interface.link.name);
        if let Some(address) = self.address {
            let offset = self.version.address_offset(own_end(direction));
            packet.set(PacketField::NetworkHeader, offset, &octets(address));
        }
        let (route_type, mark) = match direction {
            PolicyDirection::In => (libc::RTN_LOCAL, 0),
            PolicyDirection::Out => (libc::RTN_UNICAST, self.mark),
        };
        packet.set(PacketField::DestinationType, 0, &u32::from(route_type).to_ne_bytes());
        packet.set(PacketField::Mark, 0, &mark.to_ne_bytes());
        packet.set(PacketField::PacketType, 0, &[libc::PACKET_HOST]);
        packet
    }
}

fn every_effect(_: &PolicyRule, _: &Effect) -> bool {
    true
}

/// Says which link the packet comes in by, or goes out by.
fn set_link(packet: &mut PartialPacket, direction: PolicyDirection, index: u32, name: &[u8]) {
    // An interface that a packet does not have reads as zeros.
    for field in LINK_FIELDS {
        packet.set(field, 0, &[0; libc::IFNAMSIZ]);
    }
    let (index_field, name_field) = match direction {
        PolicyDirection::In => (PacketField::InputIndex, PacketField::InputName),
        PolicyDirection::Out => (PacketField::OutputIndex, PacketField::OutputName),
    };
    packet.set(index_field, 0, &index.to_ne_bytes());
    packet.set(name_field, 0, name);
}

/// The end of a packet that has the socket's address and port.
fn own_end(direction: PolicyDirection) -> PacketEnd {
    if direction == PolicyDirection::In { PacketEnd::Destination } else { PacketEnd::Source }
}

fn set_ports(packet: &mut PartialPacket, end: PacketEnd, block: &RangeInclusive<u16>) {
    let first = block.start().to_be_bytes();
    let last = block.end().to_be_bytes();
    packet.set_bounds(PacketField::TransportHeader, end.port_offset(), &first, &last);
    packet.own_port_offset = Some(end.port_offset());
}
