//! The single comparisons that a step's test comes to, for one family of packets.

use std::ops::RangeInclusive;
use std::sync::Arc;

use super::registers::word;
use crate::filter::formula::Formula;
use crate::filter::step::{
    Comparison, FlowEnd, HeaderField, StepTest, TestSubject, found, summary,
};
use crate::filter::{Layer, LookupSet};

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
        match self {
            Self::Ipv4 => 20,
            Self::Ipv6 => 40,
            Self::Arp => 28,
            Self::Other => 0,
        }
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
    pub(super) fn address(self, end: FlowEnd) -> (i16, u8) {
        match (self, end) {
            (Self::Ipv4, FlowEnd::Source) => (12, 4),
            (Self::Ipv4, FlowEnd::Destination) => (16, 4),
            (Self::Ipv6, FlowEnd::Source) => (8, 16),
            (Self::Ipv6, FlowEnd::Destination) => (24, 16),
            (Self::Arp, FlowEnd::Source) => (14, 4),
            (Self::Arp, FlowEnd::Destination) => (24, 4),
            (Self::Other, _) => (0, 0),
        }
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
pub(super) enum ValuePlace {
    /// From the start of the packet.
    Link { at: i16, bytes: u8 },
    /// From the start of the network header.
    Network { at: i16, bytes: u8 },
    /// In the register `FOUND`.
    Found { shift: u8 },
}

/// The bits under `mask` of the number at `place`.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub(super) struct MaskedValue {
    pub(super) place: ValuePlace,
    pub(super) mask: u32,
}

impl MaskedValue {
    pub(super) const PROTOCOL: Self = Self::found(word::PROTOCOL, 0xff);

    const fn found(shift: u8, mask: u32) -> Self {
        Self { place: ValuePlace::Found { shift }, mask }
    }

    pub(super) fn port(end: FlowEnd) -> Self {
        match end {
            FlowEnd::Source => Self::found(word::SOURCE_PORT, 0xffff),
            FlowEnd::Destination => Self::found(word::DESTINATION_PORT, 0xffff),
        }
    }
}

/// One comparison, at which the compiled program branches.
#[derive(Clone, Debug, Eq, Hash, PartialEq)]
pub(super) enum BranchCheck {
    /// This bit of the register `FOUND` is set.
    Flag(u32),
    Within(MaskedValue, RangeInclusive<u32>),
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
        end: FlowEnd,
    },
    /// The formula is true. Without IP options, its transport header is `header_len` behind the network's.
    Holds {
        formula: Formula,
        header_len: i16,
    },
}

/// A check, and whether it holds.
pub(super) type Fact = (BranchCheck, bool);

const TAG_FLAGS: u32 = ((found::TAG | found::SECOND_TAG) as u32) << word::FLAGS;

impl BranchCheck {
    pub(super) fn equal(value: MaskedValue, number: u32) -> Self {
        Self::Within(value, number..=number)
    }

    pub(super) fn needs(&self) -> u8 {
        match self {
            Self::Flag(bit) if bit & TAG_FLAGS != 0 => needs::TAGS,
            Self::Within(MaskedValue::PROTOCOL, _) => needs::PROTOCOL,
            Self::Within(MaskedValue { place: ValuePlace::Link { .. }, .. }, _)
            | Self::MacIn { .. } => 0,
            Self::Within(MaskedValue { place: ValuePlace::Network { .. }, .. }, _)
            | Self::AddressIn { .. } => needs::NETWORK,
            Self::Holds { formula, .. } => {
                let mut needed = 0;
                if formula.reads(Layer::Network) {
                    needed |= needs::NETWORK | needs::TAGS;
                }
                if formula.reads(Layer::Transport) {
                    needed |= needs::NETWORK | needs::TRANSPORT | needs::OFFSET;
                }
                needed
            }
            Self::Flag(_) | Self::Within(..) | Self::PortIn { .. } => needs::TRANSPORT,
        }
    }

    /// Whether it holds, if that follows from one of `facts`.
    pub(super) fn given(&self, facts: &[Fact]) -> Option<bool> {
        for (known, holds) in facts {
            if self == known {
                return Some(*holds);
            }
            if let Self::Within(value, ours) = self
                && let Self::Within(known_value, theirs) = known
                && value == known_value
                && *holds
            {
                if ours.contains(theirs.start()) && ours.contains(theirs.end()) {
                    return Some(true);
                }
                if ours.end() < theirs.start() || theirs.end() < ours.start() {
                    return Some(false);
                }
            }
        }
        None
    }
}

/// For each bit of `mask`, the fact that it is in `FOUND` as it is in `bits`.
pub(super) fn flag_facts(mask: u32, bits: u32) -> Vec<Fact> {
    let mut facts = Vec::new();
    for shift in 0..u32::BITS {
        let bit = 1 << shift;
        if mask & bit != 0 {
            facts.push((BranchCheck::Flag(bit), bits & bit != 0));
        }
    }
    facts
}

/// What must be so for a packet of `family` to pass `test`, cheapest first. `None` if none passes.
pub(super) fn demands(
    test: &StepTest,
    family: Family,
    set_id: &dyn Fn(&Arc<LookupSet>) -> u32,
) -> Option<Vec<Fact>> {
    let mut demands = flag_demands(test, family)?;
    let mut checks = header_checks(test, family)?;
    match &test.subject {
        None => {}
        Some(TestSubject::Formula(formula)) => {
            let header_len = if formula.reads(Layer::Transport) { family.header_len() } else { 0 };
            checks.push(BranchCheck::Holds { formula: formula.clone(), header_len });
        }
        Some(TestSubject::Field(field, end, Comparison::In(set))) => {
            checks.push(set_check(*field, *end, family, set_id(set)));
        }
        Some(TestSubject::Field(field, end, Comparison::Masked { mask, value })) => {
            checks.extend(masked_checks(*field, *end, family, *mask, *value));
        }
    }
    for check in checks {
        demands.push((check, true));
    }
    Some(demands)
}

/// The mask and the value that `test` has for the `width` bits of the [`summary`] from `shift` on.
fn summary_part(test: &StepTest, shift: u32, width: u32) -> (u32, u32) {
    let cut = |whole: u64| (whole >> shift) as u32 & ((1 << width) - 1);
    (cut(test.summary_mask), cut(test.summary))
}

/// What a load gives for a 16-bit `number` that lies in the packet.
fn in_packet(number: u32) -> u32 {
    u32::from((number as u16).to_be())
}

/// The flags of `FOUND` that `test` demands, apart from those that `family` settles. `None` if the family
/// contradicts the test.
fn flag_demands(test: &StepTest, family: Family) -> Option<Vec<Fact>> {
    let (flag_mask, flags) = summary_part(test, summary::FLAGS, 8);
    let (option_mask, options) = summary_part(test, summary::OPTIONS, 1);
    let mask = (flag_mask << word::FLAGS) | (option_mask << word::OPTIONS);
    let bits = (flags << word::FLAGS) | (options << word::OPTIONS);
    // The family settles its own flags. Without IP it settles all but those of the tags.
    let settled = if family.is_ip() {
        u32::from(found::IP | found::IPV4_ADDRESSES | found::IPV6_ADDRESSES) << word::FLAGS
    } else {
        !TAG_FLAGS
    };
    let family_bits = u32::from(family.flags()) << word::FLAGS;
    if (bits ^ family_bits) & mask & settled != 0 {
        return None;
    }
    Some(flag_facts(mask & !settled, bits))
}

/// The checks of the EtherType, the IP protocol, the VLAN ids and the ports. `None` if `family` has
/// another EtherType.
fn header_checks(test: &StepTest, family: Family) -> Option<Vec<BranchCheck>> {
    let mut checks = Vec::new();
    let (mask, ether_type) = summary_part(test, summary::ETHER_TYPE, 16);
    if mask != 0 {
        if family != Family::Other && !family.ether_types().contains(&(ether_type as u16)) {
            return None;
        }
        // Each version of IP has just one EtherType, which the parser has compared.
        if !family.is_ip() {
            let value =
                MaskedValue { place: ValuePlace::Network { at: -2, bytes: 2 }, mask: 0xffff };
            checks.push(BranchCheck::equal(value, in_packet(ether_type)));
        }
    }
    let (mask, protocol) = summary_part(test, summary::PROTOCOL, 8);
    if mask != 0 {
        checks.push(BranchCheck::equal(MaskedValue::PROTOCOL, protocol));
    }
    for (shift, at) in summary::VLANS.into_iter().zip([14, 18]) {
        let (mask, id) = summary_part(test, shift, 12);
        if mask != 0 {
            let value =
                MaskedValue { place: ValuePlace::Link { at, bytes: 2 }, mask: in_packet(mask) };
            checks.push(BranchCheck::equal(value, in_packet(id)));
        }
    }
    for end in [FlowEnd::Destination, FlowEnd::Source] {
        let ports = &test.ports[end as usize];
        if *ports != (0..=u16::MAX) {
            let range = u32::from(*ports.start())..=u32::from(*ports.end());
            checks.push(BranchCheck::Within(MaskedValue::port(end), range));
        }
    }
    Some(checks)
}

/// Where `field` is in its header, and how long. A port has no fixed place, and is read from `FOUND`.
fn locate(field: HeaderField, end: FlowEnd, family: Family) -> (i16, u8) {
    match field {
        HeaderField::Mac if end == FlowEnd::Source => (6, 6),
        HeaderField::Mac => (0, 6),
        HeaderField::Address | HeaderField::Port => family.address(end),
    }
}

/// The check that `field` is in the set with the id `set`.
fn set_check(field: HeaderField, end: FlowEnd, family: Family, set: u32) -> BranchCheck {
    let (at, bytes) = locate(field, end, family);
    match field {
        HeaderField::Port => BranchCheck::PortIn { set, end },
        HeaderField::Mac => BranchCheck::MacIn { set, at },
        // A set's IPv6 members go under the next id.
        _ if family == Family::Ipv6 => BranchCheck::AddressIn { set: set + 1, at, bytes },
        _ => BranchCheck::AddressIn { set, at, bytes },
    }
}

/// The checks that the bits of `field` under `mask` equal `value`, one for every four bytes.
fn masked_checks(
    field: HeaderField,
    end: FlowEnd,
    family: Family,
    mask: u128,
    value: u128,
) -> Vec<BranchCheck> {
    let (field_at, len) = locate(field, end, family);
    let mut checks = Vec::new();
    // Last word first: that is where the addresses of one network differ.
    for start in (0..len).step_by(4).rev() {
        let at = field_at + i16::from(start);
        let bytes = (len - start).min(4);
        let part_of = |whole: u128| {
            let word = (whole >> (96 - 8 * start)) as u32;
            if bytes == 4 { word.to_be() } else { in_packet(word >> 16) }
        };
        let place = match field {
            HeaderField::Mac => ValuePlace::Link { at, bytes },
            _ => ValuePlace::Network { at, bytes },
        };
        let mask = part_of(mask);
        if mask != 0 {
            checks.push(BranchCheck::equal(MaskedValue { place, mask }, part_of(value)));
        }
    }
    checks
}
