//! The matches and targets of iptables, which both of its back ends use.
//!
//! Each comes with a struct of its own. The offsets here are those of the kernel's headers.

use std::ops::RangeInclusive;

use super::packet::{PacketEnd, PacketField, state};
use super::rules::{Effect, RuleStep, RuleTest, Translation};
use crate::host::fields::{u16_at, u32_at};
use crate::host::ip_version::IpVersion;

/// A match or a target in a rule.
pub(super) struct Extension<'a> {
    pub(super) name: &'a [u8],
    pub(super) revision: u8,
    pub(super) data: &'a [u8],
}

impl Extension<'_> {
    pub(super) fn match_steps(&self) -> Vec<RuleStep> {
        let tests = match (self.name, self.revision) {
            (b"comment", _) => Some(Vec::new()),
            (b"udp", 0) => udp(self.data),
            (b"multiport", 1) => multiport(self.data),
            (b"icmp" | b"icmp6", 0) => icmp(self.data, self.name == b"icmp"),
            (b"addrtype", 1) => addrtype(self.data),
            (b"conntrack", 2 | 3) => conntrack(self.data),
            (b"state", 0) => u32_at(self.data, 0).map(|states| vec![in_states(states)]),
            (b"mark", 1) => mark(self.data),
            // It keeps lists of addresses, by which other rules ban.
            (b"recent", _) => return vec![RuleStep::Act(Effect::Record), RuleStep::UnknownTest],
            _ => None,
        };
        match tests {
            Some(tests) => tests.into_iter().map(RuleStep::Test).collect(),
            None => vec![RuleStep::UnknownTest],
        }
    }

    pub(super) fn target_step(&self, version: IpVersion) -> RuleStep {
        const XT_CT_NOTRACK: u16 = 1;
        let effect = match self.name {
            b"NOTRACK" => return RuleStep::Notrack,
            b"CT" if u16_at(self.data, 0).is_some_and(|flags| flags & XT_CT_NOTRACK != 0) => {
                return RuleStep::Notrack;
            }
            b"REJECT" => Effect::Drop,
            b"LOG" | b"NFLOG" | b"SET" | b"AUDIT" => Effect::Record,
            b"DNAT" | b"REDIRECT" | b"SNAT" | b"MASQUERADE" => {
                self.nat(version).unwrap_or(Effect::Unknown)
            }
            b"MARK" | b"CONNMARK" | b"CT" => Effect::Change,
            _ => Effect::Unknown,
        };
        RuleStep::Act(effect)
    }

    fn nat(&self, version: IpVersion) -> Option<Effect> {
        const NF_NAT_RANGE_MAP_IPS: u32 = 1;
        const NF_NAT_RANGE_PROTO_SPECIFIED: u32 = 2;
        // IPv4's first revision has a count before its range, and no room for IPv6 addresses.
        let (range, address_room) = match (version, self.revision) {
            (IpVersion::V4, 0) => (self.data.get(4..)?, 4),
            _ => (self.data, 16),
        };
        let flags = u32_at(range, 0)?;
        let address =
            |offset: usize| Some(range.get(offset..)?.get(..version.address_len())?.to_vec());
        let port = |offset| u16_at(range, 4 + 2 * address_room + offset).map(u16::from_be);
        let mut translation = Translation::default();
        if matches!(self.name, b"DNAT" | b"SNAT") {
            translation.addresses = Some(match flags & NF_NAT_RANGE_MAP_IPS {
                0 => Translation::any_address(),
                _ => address(4)?..=address(4 + address_room)?,
            });
        }
        if flags & NF_NAT_RANGE_PROTO_SPECIFIED != 0 {
            translation.ports = Some(port(0)?..=port(2)?);
        }
        let is_dnat = matches!(self.name, b"DNAT" | b"REDIRECT");
        Some(if is_dnat { Effect::Dnat(translation) } else { translation.of_source(flags) })
    }
}

fn range_at(data: &[u8], offset: usize) -> Option<RangeInclusive<u16>> {
    Some(u16_at(data, offset)?..=u16_at(data, offset + 2)?)
}

/// `struct xt_udp`.
fn udp(data: &[u8]) -> Option<Vec<RuleTest>> {
    let inversions = *data.get(8)?;
    Some(vec![
        RuleTest::ports(PacketEnd::Source, &[range_at(data, 0)?]).inverted_if(inversions & 1 != 0),
        RuleTest::ports(PacketEnd::Destination, &[range_at(data, 4)?])
            .inverted_if(inversions & 2 != 0),
    ])
}

/// `struct xt_multiport_v1`.
fn multiport(data: &[u8]) -> Option<Vec<RuleTest>> {
    // The offsets of the struct's fields.
    const COUNT: usize = 1;
    const PORTS: usize = 2;
    const STARTS_RANGE: usize = 32;
    const INVERT: usize = 47;
    let end = match data.first()? {
        0 => PacketEnd::Source,
        1 => PacketEnd::Destination,
        _ => return None,
    };
    let mut ranges = Vec::new();
    let mut index = 0;
    while index < usize::from(*data.get(COUNT)?) {
        let first = u16_at(data, PORTS + 2 * index)?;
        if *data.get(STARTS_RANGE + index)? != 0 {
            index += 1;
        }
        ranges.push(first..=u16_at(data, PORTS + 2 * index)?);
        index += 1;
    }
    Some(vec![RuleTest::ports(end, &ranges).inverted_if(*data.get(INVERT)? != 0)])
}

/// `struct ipt_icmp` and `ip6t_icmp`.
fn icmp(data: &[u8], is_ipv4: bool) -> Option<Vec<RuleTest>> {
    let &[icmp_type, first_code, last_code, inversions] = data.first_chunk()?;
    let types_and_codes = if is_ipv4 && icmp_type == u8::MAX {
        0..=u16::MAX
    } else {
        u16::from_be_bytes([icmp_type, first_code])..=u16::from_be_bytes([icmp_type, last_code])
    };
    Some(vec![RuleTest::transport(0, &[types_and_codes]).inverted_if(inversions & 1 != 0)])
}

/// `struct xt_addrtype_info_v1`, where it only asks whether the destination is local.
fn addrtype(data: &[u8]) -> Option<Vec<RuleTest>> {
    const INVERT_DEST: u32 = 2;
    let flags = u32_at(data, 4)?;
    let source_types = u16_at(data, 0)?;
    let destination_types = u16_at(data, 2)?;
    if source_types != 0 || destination_types != 1 << libc::RTN_LOCAL || flags & !INVERT_DEST != 0 {
        return None;
    }
    let is_local =
        RuleTest::equals(PacketField::DestinationType, &u32::from(libc::RTN_LOCAL).to_ne_bytes());
    Some(vec![is_local.inverted_if(flags == INVERT_DEST)])
}

/// `struct xt_conntrack_mtinfo2` and `3`, where they only ask for the state.
fn conntrack(data: &[u8]) -> Option<Vec<RuleTest>> {
    const XT_CONNTRACK_STATE: u16 = 1;
    const STATE_ALIAS: u16 = 1 << 13;
    const STATES_OF_NAT: u32 = 0xc0;
    const STATE_UNTRACKED: u32 = 0x100;
    let match_flags = u16_at(data, 146)?;
    let invert_flags = u16_at(data, 148)?;
    let mut states = u32::from(u16_at(data, 150)?);
    if match_flags & !STATE_ALIAS != XT_CONNTRACK_STATE || states & STATES_OF_NAT != 0 {
        return None;
    }
    if states & STATE_UNTRACKED != 0 {
        states = states & !STATE_UNTRACKED | state::UNTRACKED;
    }
    Some(vec![in_states(states).inverted_if(invert_flags & XT_CONNTRACK_STATE != 0)])
}

fn in_states(states: u32) -> RuleTest {
    RuleTest::masked(PacketField::State, 0, &states.to_ne_bytes(), &[0; 4]).inverted_if(true)
}

/// `struct xt_mark_mtinfo1`.
fn mark(data: &[u8]) -> Option<Vec<RuleTest>> {
    let value = u32_at(data, 0)?;
    let mask = u32_at(data, 4)?;
    if value & !mask != 0 {
        return None;
    }
    let test = RuleTest::masked(PacketField::Mark, 0, &mask.to_ne_bytes(), &value.to_ne_bytes());
    Some(vec![test.inverted_if(*data.get(8)? != 0)])
}
