//! The single comparisons that a step's test comes to, for one family of packets.

use std::ops::RangeInclusive;
use std::sync::Arc;

use super::registers::word;
use crate::filter::formula::Formula;
use crate::filter::step::{Comparison, End, Field, Subject, Test, found, summary};
use crate::filter::{Layer, Set};

/// Which header follows the tags, whole. Each family has its addresses in another place.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub(super) enum Family {
    Ipv4,
    Ipv6,
    Arp,
    /// Any other header, or one of those cut short.
    Other,
}

impl Family {
    pub(super) const ALL: [Self; 4] = [Self::Ipv4, Self::Ipv6, Self::Arp, Self::Other];

    pub(super) fn ether_types(self) -> &'static [u16] {
        match self {
            Self::Ipv4 => &[0x0800],
            Self::Ipv6 => &[0x86dd],
            Self::Arp => &[0x0806, 0x8035],
            Self::Other => &[],
        }
    }

    pub(super) fn header_len(self) -> i16 {
        [20, 40, 28, 0][self as usize]
    }

    /// The [`found`] flags that all of its packets have.
    pub(super) fn flags(self) -> u8 {
        match self {
            Self::Ipv4 => found::IP | found::IPV4_ADDRESSES,
            Self::Ipv6 => found::IP | found::IPV6_ADDRESSES,
            Self::Arp => found::IPV4_ADDRESSES,
            Self::Other => 0,
        }
    }

    pub(super) fn is_ip(self) -> bool {
        self.flags() & found::IP != 0
    }

    /// Where an address is in its header, and how long.
    pub(super) fn address(self, end: End) -> (i16, u8) {
        let (places, len) =
            [([12, 16], 4), ([8, 24], 16), ([14, 24], 4), ([0, 0], 0)][self as usize];
        (places[end as usize], len)
    }
}

/// How much the parser must have done before a node can run. These are bits.
pub(super) mod needs {
    /// It has found the network header.
    pub const NETWORK: u8 = 1;
    /// It has counted the tags.
    pub const TAGS: u8 = 2;
    /// It has found the IP protocol, which for IPv6 lies behind the extension headers.
    pub const PROTOCOL: u8 = 4;
    /// It has looked for options, fragments and ports.
    pub const TRANSPORT: u8 = 8;
    /// It has noted where the transport header starts. This goes with `TRANSPORT`.
    pub const OFFSET: u8 = 16;
    /// Any of these is in the register `FOUND`.
    pub const FOUND: u8 = TAGS | PROTOCOL | TRANSPORT;
}

/// Where a number comes from. Those in the packet are compared as they lie there, in network order.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub(super) enum Place {
    /// From the start of the packet.
    Link { at: i16, bytes: u8 },
    /// From the start of the network header.
    Network { at: i16, bytes: u8 },
    /// In the register `FOUND`.
    Found { shift: u8 },
}

/// The bits under `mask` of the number at `place`.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub(super) struct Value {
    pub(super) place: Place,
    pub(super) mask: u32,
}

impl Value {
    pub(super) const PROTOCOL: Self = Self::found(word::PROTOCOL, 0xff);

    const fn found(shift: u8, mask: u32) -> Self {
        Self { place: Place::Found { shift }, mask }
    }

    pub(super) fn port(end: End) -> Self {
        Self::found([word::SOURCE_PORT, word::DESTINATION_PORT][end as usize], 0xffff)
    }
}

#[derive(Clone, Debug, Eq, Hash, PartialEq)]
pub(super) enum Check {
    /// This bit of the register `FOUND` is set.
    Flag(u32),
    Within(Value, RangeInclusive<u32>),
    /// The address of `bytes` bytes, `at` this place in the network header, is in a set.
    AddressIn {
        set: u32,
        at: i16,
        bytes: u8,
    },
    /// The Ethernet address `at` this place in the packet is in a set.
    MacIn {
        set: u32,
        at: i16,
    },
    PortIn {
        set: u32,
        end: End,
    },
    /// The formula is true. Without IP options, its transport header is `header_len` behind the network's.
    Holds {
        formula: Formula,
        header_len: i16,
    },
}

/// A check, and whether it holds.
pub(super) type Fact = (Check, bool);

const TAG_FLAGS: u32 = ((found::TAG | found::SECOND_TAG) as u32) << word::FLAGS;

impl Check {
    pub(super) fn equal(value: Value, number: u32) -> Self {
        Self::Within(value, number..=number)
    }

    pub(super) fn needs(&self) -> u8 {
        match self {
            Self::Flag(bit) if bit & TAG_FLAGS != 0 => needs::TAGS,
            Self::Within(Value::PROTOCOL, _) => needs::PROTOCOL,
            Self::Within(Value { place: Place::Link { .. }, .. }, _) | Self::MacIn { .. } => 0,
            Self::Within(Value { place: Place::Network { .. }, .. }, _)
            | Self::AddressIn { .. } => needs::NETWORK,
            Self::Holds { formula, .. } => {
                let of =
                    |layer, needs| if formula.reads(layer) { needs::NETWORK | needs } else { 0 };
                of(Layer::Network, needs::TAGS)
                    | of(Layer::Transport, needs::TRANSPORT | needs::OFFSET)
            }
            Self::Flag(_) | Self::Within(..) | Self::PortIn { .. } => needs::TRANSPORT,
        }
    }

    /// Whether it holds, if that follows from one of `facts`.
    pub(super) fn given(&self, facts: &[Fact]) -> Option<bool> {
        facts.iter().find_map(|(known, holds)| match (self, known) {
            (Self::Within(value, ours), Self::Within(other, theirs))
                if value == other && *holds =>
            {
                let inside = ours.contains(theirs.start()) && ours.contains(theirs.end());
                let apart = ours.end() < theirs.start() || theirs.end() < ours.start();
                (inside || apart).then_some(inside)
            }
            _ => (self == known).then_some(*holds),
        })
    }
}

/// For each bit of `mask`, the fact that it is in `FOUND` as it is in `bits`.
pub(super) fn flag_facts(mask: u32, bits: u32) -> impl Iterator<Item = Fact> {
    let each = (0..u32::BITS).map(|shift| 1 << shift).filter(move |bit| mask & bit != 0);
    each.map(move |bit| (Check::Flag(bit), bits & bit != 0))
}

/// What must be so for a packet of `family` to pass `test`, cheapest first. `None` if none passes.
pub(super) fn demands(
    test: &Test,
    family: Family,
    set_id: &dyn Fn(&Arc<Set>) -> u32,
) -> Option<Vec<Fact>> {
    let part = |shift: u32, width: u32| {
        let cut = |all: u64| (all >> shift) as u32 & ((1 << width) - 1);
        (cut(test.summary_mask), cut(test.summary))
    };
    let ((flag_mask, flags), (option_mask, options)) =
        (part(summary::FLAGS, 8), part(summary::OPTIONS, 1));
    let [mask, bits] = [(flag_mask, option_mask), (flags, options)]
        .map(|(flags, options)| flags << word::FLAGS | options << word::OPTIONS);
    // The family settles its own flags. Without IP it settles all but those of the tags.
    let settled = if family.is_ip() {
        u32::from(found::IP | found::IPV4_ADDRESSES | found::IPV6_ADDRESSES) << word::FLAGS
    } else {
        !TAG_FLAGS
    };
    if (bits ^ u32::from(family.flags()) << word::FLAGS) & mask & settled != 0 {
        return None;
    }
    let mut demands: Vec<Fact> = flag_facts(mask & !settled, bits).collect();
    let mut demand = |check| demands.push((check, true));
    let in_packet = |number: u32| u32::from((number as u16).to_be());

    if let (1.., ether_type) = part(summary::ETHER_TYPE, 16) {
        if !family.is_ip() {
            let value = Value { place: Place::Network { at: -2, bytes: 2 }, mask: 0xffff };
            demand(Check::equal(value, in_packet(ether_type)));
        }
        if family != Family::Other && !family.ether_types().contains(&(ether_type as u16)) {
            return None;
        }
    }
    if let (1.., protocol) = part(summary::PROTOCOL, 8) {
        demand(Check::equal(Value::PROTOCOL, protocol));
    }
    for (shift, at) in summary::VLANS.into_iter().zip([14, 18]) {
        if let (mask @ 1.., id) = part(shift, 12) {
            let value = Value { place: Place::Link { at, bytes: 2 }, mask: in_packet(mask) };
            demand(Check::equal(value, in_packet(id)));
        }
    }
    for end in [End::Destination, End::Source] {
        let (first, last) = test.ports[end as usize].clone().into_inner();
        if (first, last) != (0, u16::MAX) {
            demand(Check::Within(Value::port(end), first.into()..=last.into()));
        }
    }
    let (field, end, comparison) = match &test.subject {
        None => return Some(demands),
        Some(Subject::Formula(formula)) => {
            let header_len = if formula.reads(Layer::Transport) { family.header_len() } else { 0 };
            demand(Check::Holds { formula: formula.clone(), header_len });
            return Some(demands);
        }
        Some(Subject::Field(field, end, comparison)) => (field, end, comparison),
    };
    let (at, len) = match field {
        Field::Mac => ([6, 0][*end as usize], 6),
        Field::IpLength => (if family == Family::Ipv4 { 2 } else { 4 }, 2),
        _ => family.address(*end),
    };
    match comparison {
        Comparison::In(set) if *field == Field::Port => {
            demand(Check::PortIn { set: set_id(set), end: *end });
        }
        Comparison::In(set) if *field == Field::Mac => {
            demand(Check::MacIn { set: set_id(set), at })
        }
        Comparison::In(set) => {
            let set = set_id(set) + u32::from(family == Family::Ipv6);
            demand(Check::AddressIn { set, at, bytes: len });
        }
        Comparison::Masked { mask, value } => {
            // Last word first: that is where the addresses of one network differ.
            for start in (0..len).step_by(4).rev() {
                let (at, bytes) = (at + i16::from(start), (len - start).min(4));
                let [mask, number] = [mask, value].map(|all| {
                    let word = (all >> (96 - 8 * start)) as u32;
                    if bytes == 4 { word.to_be() } else { in_packet(word >> 16) }
                });
                let place = match field {
                    Field::Mac => Place::Link { at, bytes },
                    _ => Place::Network { at, bytes },
                };
                if mask != 0 {
                    demand(Check::equal(Value { place, mask }, number));
                }
            }
        }
    }
    Some(demands)
}
