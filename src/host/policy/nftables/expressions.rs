//! Turning the expressions of one nftables rule into steps.
//!
//! A rule is a small program, which loads parts of the packet into registers and compares them. This
//! follows which byte of the packet each byte of a register holds. The names of the attributes are
//! from `linux/netfilter/nf_tables.h`.

use std::collections::HashMap;

use super::message::{NftAttributes, NftPath};
use super::sets::NftSets;
use crate::host::ip_version::IpVersion;
use crate::host::policy::packet::PacketField;
use crate::host::policy::rules::{Byte, Effect, Interval, RuleStep, RuleTest, Translation};
use crate::host::policy::xtables::Extension;

pub(super) const NFTA_EXPR_NAME: u16 = 1;
const NFTA_EXPR_DATA: u16 = 2;
const NFTA_DATA_VERDICT: u16 = 2;
const NFTA_VERDICT_CODE: u16 = 1;
const NFTA_VERDICT_CHAIN: u16 = 2;
const VERDICT_REGISTER: u32 = 0;
/// In bytes. The verdict has the first 16.
const REGISTER_FILE: usize = 80;

/// What a rule can refer to.
pub(super) struct RuleContext<'a> {
    pub(super) chain: &'a NftPath,
    /// The index of each chain.
    pub(super) chains: &'a HashMap<NftPath, usize>,
    pub(super) sets: &'a mut NftSets,
}

/// The name of the set that `expression` adds packets to, if it does.
pub(super) fn set_added_to(expression: NftAttributes<'_>) -> Option<&[u8]> {
    const NFTA_DYNSET_SET_NAME: u16 = 1;
    if expression.name(NFTA_EXPR_NAME)? != b"dynset" {
        return None;
    }
    expression.nested(NFTA_EXPR_DATA)?.name(NFTA_DYNSET_SET_NAME)
}

/// The steps of one rule. One with a verdict map becomes a rule for each element.
pub(super) fn translate<'a>(
    expressions: impl Iterator<Item = NftAttributes<'a>>,
    context: RuleContext<'_>,
) -> Vec<Vec<RuleStep>> {
    let registers = [Byte::UNKNOWN; REGISTER_FILE];
    let mut translator = Translator { context, registers, steps: Vec::new(), rules: Vec::new() };
    for expression in expressions {
        let name = expression.name(NFTA_EXPR_NAME).unwrap_or_default();
        let data = expression.nested(NFTA_EXPR_DATA).unwrap_or_default();
        if translator.add(name, data).is_none() {
            translator.steps.push(RuleStep::Act(Effect::Unknown));
            translator.registers.fill(Byte::UNKNOWN);
        }
    }
    translator.rules.push(translator.steps);
    translator.rules
}

enum NftVerdict {
    /// The rule goes on.
    Continue,
    Step(RuleStep),
}

struct Translator<'a> {
    context: RuleContext<'a>,
    registers: [Byte; REGISTER_FILE],
    steps: Vec<RuleStep>,
    /// The rules that a verdict map has made, which come first.
    rules: Vec<Vec<RuleStep>>,
}

impl Translator<'_> {
    /// `None` if the expression is not understood.
    fn add(&mut self, name: &[u8], data: NftAttributes<'_>) -> Option<()> {
        /// Most expressions that load have the register in their first attribute, and three in their second.
        const DREG: u16 = 1;
        const SECOND_DREG: u16 = 2;
        const NFTA_OBJREF_IMM_TYPE: u16 = 1;
        const NFTA_MASQ_FLAGS: u16 = 1;
        const NFTA_MASQ_REG_PROTO_MIN: u16 = 2;
        const NFTA_REDIR_REG_PROTO_MIN: u16 = 1;
        const NFT_OBJECT_COUNTER: u32 = 1;
        const NFT_OBJECT_QUOTA: u32 = 2;
        const NFT_OBJECT_LIMIT: u32 = 4;
        let is_load = data.bytes(DREG).is_some();
        let step = match name {
            b"counter" | b"last" => return Some(()),
            b"immediate" => return self.immediate(data),
            b"payload" if is_load => return self.payload(data),
            b"meta" if is_load => return self.meta(data),
            b"ct" if is_load => return self.ct(data),
            b"fib" => return self.fib(data),
            b"exthdr" | b"rt" | b"numgen" | b"osf" | b"xfrm" if is_load => {
                return self.load_unknown(data.number(DREG)?);
            }
            b"socket" | b"hash" | b"tunnel" => return self.load_unknown(data.number(SECOND_DREG)?),
            b"bitwise" => return self.bitwise(data),
            b"byteorder" => return self.byteorder(data),
            b"lookup" => return self.lookup(data),
            b"match" => {
                self.steps.extend(extension(data)?.match_steps());
                return Some(());
            }
            b"cmp" => RuleStep::Test(self.cmp(data)?),
            b"range" => RuleStep::Test(self.range(data)?),
            b"limit" | b"quota" | b"connlimit" => RuleStep::UnknownTest,
            b"objref" => match data.number(NFTA_OBJREF_IMM_TYPE)? {
                NFT_OBJECT_COUNTER => return Some(()),
                NFT_OBJECT_QUOTA | NFT_OBJECT_LIMIT => RuleStep::UnknownTest,
                _ => return None,
            },
            b"notrack" => RuleStep::Notrack,
            b"target" => {
                extension(data)?.target_step(IpVersion::of_family(self.context.chain.family)?)
            }
            b"reject" => RuleStep::Act(Effect::Drop),
            b"log" | b"dynset" => RuleStep::Act(Effect::Record),
            b"nat" => RuleStep::Act(self.nat(data)?),
            b"masq" => {
                let ports = self.ports(data, NFTA_MASQ_REG_PROTO_MIN);
                let flags = data.number(NFTA_MASQ_FLAGS).unwrap_or(0);
                RuleStep::Act(Translation { addresses: None, ports }.of_source(flags))
            }
            b"redir" => {
                let ports = self.ports(data, NFTA_REDIR_REG_PROTO_MIN);
                RuleStep::Act(Effect::Dnat(Translation { addresses: None, ports }))
            }
            // With no register to load into, these write to the packet or its flow.
            b"payload" | b"meta" | b"ct" | b"exthdr" => RuleStep::Act(Effect::Change),
            _ => return None,
        };
        self.steps.push(step);
        Some(())
    }

    /// The register file from this register on. Registers have 16 bytes, or by their newer numbers 4.
    fn registers_from(&mut self, register: u32) -> Option<&mut [Byte]> {
        let offset = if register <= 4 { 16 * register } else { register.checked_mul(4)? - 16 };
        self.registers.get_mut(offset as usize..)
    }

    fn read(&mut self, register: u32, len: usize) -> Option<Vec<Byte>> {
        Some(self.registers_from(register)?.get(..len)?.to_vec())
    }

    fn write(&mut self, register: u32, mut bytes: Vec<Byte>) -> Option<()> {
        bytes.resize(bytes.len().next_multiple_of(4), Byte::Constant(0));
        self.registers_from(register)?.get_mut(..bytes.len())?.copy_from_slice(&bytes);
        Some(())
    }

    fn load(&mut self, register: u32, field: PacketField, offset: u32, len: u32) -> Option<()> {
        let offsets = (offset as usize..).take(len as usize);
        self.write(register, offsets.map(|offset| Byte::of(field, offset)).collect())
    }

    /// For a load of any length, which may also end the rule.
    fn load_unknown(&mut self, register: u32) -> Option<()> {
        self.registers_from(register)?.fill(Byte::UNKNOWN);
        self.steps.push(RuleStep::UnknownTest);
        Some(())
    }

    fn immediate(&mut self, data: NftAttributes<'_>) -> Option<()> {
        const NFTA_IMMEDIATE_DREG: u16 = 1;
        const NFTA_IMMEDIATE_DATA: u16 = 2;
        let register = data.number(NFTA_IMMEDIATE_DREG)?;
        if register == VERDICT_REGISTER {
            if let NftVerdict::Step(step) = self.verdict(data.nested(NFTA_IMMEDIATE_DATA)?)? {
                self.steps.push(step);
            }
            return Some(());
        }
        let constant = data.value(NFTA_IMMEDIATE_DATA)?;
        self.write(register, constant.iter().copied().map(Byte::Constant).collect())
    }

    /// `None` if the verdict is not understood.
    fn verdict(&self, data: NftAttributes<'_>) -> Option<NftVerdict> {
        let verdict = data.nested(NFTA_DATA_VERDICT)?;
        let target = || {
            let path = self.context.chain.sibling(verdict.name(NFTA_VERDICT_CHAIN)?);
            self.context.chains.get(&path).copied()
        };
        let step = match verdict.number(NFTA_VERDICT_CODE)?.cast_signed() {
            libc::NFT_CONTINUE => return Some(NftVerdict::Continue),
            libc::NF_ACCEPT => RuleStep::Accept,
            libc::NF_DROP => RuleStep::Act(Effect::Drop),
            libc::NFT_RETURN => RuleStep::Return,
            libc::NFT_JUMP => RuleStep::Jump(target()?),
            libc::NFT_GOTO => RuleStep::Goto(target()?),
            _ => return None,
        };
        Some(NftVerdict::Step(step))
    }

    fn payload(&mut self, data: NftAttributes<'_>) -> Option<()> {
        const NFTA_PAYLOAD_DREG: u16 = 1;
        const NFTA_PAYLOAD_BASE: u16 = 2;
        const NFTA_PAYLOAD_OFFSET: u16 = 3;
        const NFTA_PAYLOAD_LEN: u16 = 4;
        let register = data.number(NFTA_PAYLOAD_DREG)?;
        let (field, header_len) = match data.number(NFTA_PAYLOAD_BASE)?.cast_signed() {
            libc::NFT_PAYLOAD_NETWORK_HEADER => (PacketField::NetworkHeader, 40),
            libc::NFT_PAYLOAD_TRANSPORT_HEADER => (PacketField::TransportHeader, 8),
            _ => return self.load_unknown(register),
        };
        let offset = data.number(NFTA_PAYLOAD_OFFSET)?;
        let len = data.number(NFTA_PAYLOAD_LEN)?;
        // The rule ends for a packet that is too short.
        if offset.saturating_add(len) > header_len {
            self.steps.push(RuleStep::UnknownTest);
        }
        self.load(register, field, offset, len)
    }

    fn meta(&mut self, data: NftAttributes<'_>) -> Option<()> {
        const NFTA_META_DREG: u16 = 1;
        const NFTA_META_KEY: u16 = 2;
        let register = data.number(NFTA_META_DREG)?;
        let (field, len) = match data.number(NFTA_META_KEY)?.cast_signed() {
            libc::NFT_META_PROTOCOL => (PacketField::EtherType, 2),
            libc::NFT_META_MARK => (PacketField::Mark, 4),
            libc::NFT_META_IIF => (PacketField::InputIndex, 4),
            libc::NFT_META_OIF => (PacketField::OutputIndex, 4),
            libc::NFT_META_IIFNAME => (PacketField::InputName, 16),
            libc::NFT_META_OIFNAME => (PacketField::OutputName, 16),
            libc::NFT_META_NFPROTO => (PacketField::Family, 1),
            libc::NFT_META_L4PROTO => (PacketField::Protocol, 1),
            libc::NFT_META_PKTTYPE => (PacketField::PacketType, 1),
            _ => return self.load_unknown(register),
        };
        self.load(register, field, 0, len)
    }

    fn ct(&mut self, data: NftAttributes<'_>) -> Option<()> {
        const NFTA_CT_DREG: u16 = 1;
        const NFTA_CT_KEY: u16 = 2;
        let register = data.number(NFTA_CT_DREG)?;
        if data.number(NFTA_CT_KEY)?.cast_signed() == libc::NFT_CT_STATE {
            return self.load(register, PacketField::State, 0, 4);
        }
        self.load_unknown(register)
    }

    fn fib(&mut self, data: NftAttributes<'_>) -> Option<()> {
        const NFTA_FIB_DREG: u16 = 1;
        const NFTA_FIB_RESULT: u16 = 2;
        const NFTA_FIB_FLAGS: u16 = 3;
        const NFT_FIB_RESULT_ADDRTYPE: u32 = 3;
        const NFTA_FIB_F_DADDR: u32 = 2;
        let register = data.number(NFTA_FIB_DREG)?;
        if data.number(NFTA_FIB_RESULT)? == NFT_FIB_RESULT_ADDRTYPE
            && data.number(NFTA_FIB_FLAGS)? == NFTA_FIB_F_DADDR
        {
            return self.load(register, PacketField::DestinationType, 0, 4);
        }
        self.load_unknown(register)
    }

    fn bitwise(&mut self, data: NftAttributes<'_>) -> Option<()> {
        const NFTA_BITWISE_SREG: u16 = 1;
        const NFTA_BITWISE_DREG: u16 = 2;
        const NFTA_BITWISE_MASK: u16 = 4;
        const NFTA_BITWISE_XOR: u16 = 5;
        let register = data.number(NFTA_BITWISE_DREG)?;
        // A shift, or an operation on two registers, has no mask.
        let (Some(masks), Some(xors)) =
            (data.value(NFTA_BITWISE_MASK), data.value(NFTA_BITWISE_XOR))
        else {
            return self.load_unknown(register);
        };
        let mut bytes = self.read(data.number(NFTA_BITWISE_SREG)?, masks.len())?;
        for ((byte, &and), &xor) in bytes.iter_mut().zip(masks).zip(xors) {
            *byte = match *byte {
                Byte::Constant(value) => Byte::Constant(value & and ^ xor),
                Byte::Masked { field, offset, mask } if xor == 0 => {
                    Byte::Masked { field, offset, mask: mask & and }
                }
                Byte::Masked { .. } => Byte::UNKNOWN,
            };
        }
        self.write(register, bytes)
    }

    fn byteorder(&mut self, data: NftAttributes<'_>) -> Option<()> {
        const NFTA_BYTEORDER_SREG: u16 = 1;
        const NFTA_BYTEORDER_DREG: u16 = 2;
        const NFTA_BYTEORDER_LEN: u16 = 4;
        const NFTA_BYTEORDER_SIZE: u16 = 5;
        let mut bytes = self
            .read(data.number(NFTA_BYTEORDER_SREG)?, data.number(NFTA_BYTEORDER_LEN)? as usize)?;
        if cfg!(target_endian = "little") {
            for number in bytes.chunks_exact_mut(data.number(NFTA_BYTEORDER_SIZE)?.max(1) as usize)
            {
                number.reverse();
            }
        }
        self.write(data.number(NFTA_BYTEORDER_DREG)?, bytes)
    }

    fn test(&mut self, register: u32, interval: Interval, is_inverted: bool) -> Option<RuleTest> {
        let bytes = self.read(register, interval.start().len())?;
        Some(RuleTest { bytes, intervals: [interval].into(), is_inverted })
    }

    fn cmp(&mut self, data: NftAttributes<'_>) -> Option<RuleTest> {
        const NFTA_CMP_SREG: u16 = 1;
        const NFTA_CMP_OP: u16 = 2;
        const NFTA_CMP_DATA: u16 = 3;
        let value = data.value(NFTA_CMP_DATA)?.to_vec();
        let least = vec![0; value.len()];
        let greatest = vec![u8::MAX; value.len()];
        let (interval, is_inverted) = match data.number(NFTA_CMP_OP)?.cast_signed() {
            libc::NFT_CMP_EQ => (value.clone()..=value, false),
            libc::NFT_CMP_NEQ => (value.clone()..=value, true),
            libc::NFT_CMP_LTE => (least..=value, false),
            libc::NFT_CMP_GT => (least..=value, true),
            libc::NFT_CMP_GTE => (value..=greatest, false),
            libc::NFT_CMP_LT => (value..=greatest, true),
            _ => return None,
        };
        self.test(data.number(NFTA_CMP_SREG)?, interval, is_inverted)
    }

    fn range(&mut self, data: NftAttributes<'_>) -> Option<RuleTest> {
        const NFTA_RANGE_SREG: u16 = 1;
        const NFTA_RANGE_OP: u16 = 2;
        const NFTA_RANGE_FROM_DATA: u16 = 3;
        const NFTA_RANGE_TO_DATA: u16 = 4;
        let interval =
            data.value(NFTA_RANGE_FROM_DATA)?.to_vec()..=data.value(NFTA_RANGE_TO_DATA)?.to_vec();
        let is_inverted = data.number(NFTA_RANGE_OP)?.cast_signed() == libc::NFT_RANGE_NEQ;
        self.test(data.number(NFTA_RANGE_SREG)?, interval, is_inverted)
    }

    fn lookup(&mut self, data: NftAttributes<'_>) -> Option<()> {
        const NFTA_LOOKUP_SET: u16 = 1;
        const NFTA_LOOKUP_SREG: u16 = 2;
        const NFTA_LOOKUP_DREG: u16 = 3;
        const NFTA_LOOKUP_FLAGS: u16 = 5;
        let path = self.context.chain.sibling(data.name(NFTA_LOOKUP_SET)?);
        let set = self.context.sets.get(&path);
        let mut has_key = RuleStep::UnknownTest;
        if let Some(set) = &set {
            let bytes = self.read(data.number(NFTA_LOOKUP_SREG)?, set.key_len)?;
            let flags = data.number(NFTA_LOOKUP_FLAGS).unwrap_or(0).cast_signed();
            let is_inverted = flags & libc::NFT_LOOKUP_F_INV != 0;
            has_key =
                RuleStep::Test(RuleTest { bytes, intervals: set.intervals.clone(), is_inverted });
        }
        let result_register = data.number(NFTA_LOOKUP_DREG);
        if result_register != Some(VERDICT_REGISTER) {
            self.steps.push(has_key);
            if let Some(register) = result_register {
                self.registers_from(register)?.fill(Byte::UNKNOWN);
            }
            return Some(());
        }

        // It is a verdict map.
        let set = set?;
        let bytes = self.read(data.number(NFTA_LOOKUP_SREG)?, set.key_len)?;
        let mut continuing = Vec::new();
        for (interval, element) in set.intervals.iter().zip(&set.data) {
            let NftVerdict::Step(verdict) = self.verdict(NftAttributes(element))? else {
                continuing.push(interval.clone());
                continue;
            };
            let intervals = [interval.clone()].into();
            let is_this_key = RuleTest { bytes: bytes.clone(), intervals, is_inverted: false };
            self.rules.push([&self.steps[..], &[RuleStep::Test(is_this_key), verdict]].concat());
        }
        // Only a key whose verdict is `continue` comes to the rest of the rule.
        self.steps.push(RuleStep::Test(RuleTest {
            bytes,
            intervals: continuing.into(),
            is_inverted: false,
        }));
        Some(())
    }

    fn nat(&mut self, data: NftAttributes<'_>) -> Option<Effect> {
        const NFTA_NAT_TYPE: u16 = 1;
        const NFTA_NAT_FAMILY: u16 = 2;
        const NFTA_NAT_REG_ADDR_MIN: u16 = 3;
        const NFTA_NAT_REG_PROTO_MIN: u16 = 5;
        const NFTA_NAT_FLAGS: u16 = 7;
        let mut addresses = Translation::any_address();
        if let Some(family) = data.number(NFTA_NAT_FAMILY)
            && let Some(version) = IpVersion::of_family(family as u8)
            && let Some(fixed) = self.constants(data, NFTA_NAT_REG_ADDR_MIN, version.address_len())
        {
            addresses = fixed;
        }
        let ports = self.ports(data, NFTA_NAT_REG_PROTO_MIN);
        let translation = Translation { addresses: Some(addresses), ports };
        if data.number(NFTA_NAT_TYPE)?.cast_signed() == libc::NFT_NAT_DNAT {
            return Some(Effect::Dnat(translation));
        }
        Some(translation.of_source(data.number(NFTA_NAT_FLAGS).unwrap_or(0)))
    }

    /// The ports in the registers that the attribute `first` and the next one name.
    fn ports(
        &mut self,
        data: NftAttributes<'_>,
        first: u16,
    ) -> Option<std::ops::RangeInclusive<u16>> {
        data.bytes(first)?;
        let Some(ports) = self.constants(data, first, 2) else { return Some(0..=u16::MAX) };
        let port = |bytes: &[u8]| u16::from_be_bytes([bytes[0], bytes[1]]);
        Some(port(ports.start())..=port(ports.end()))
    }

    /// The values in the registers that the attribute `first` and the next one name, if they are fixed.
    fn constants(&mut self, data: NftAttributes<'_>, first: u16, len: usize) -> Option<Interval> {
        let start_register = data.number(first)?;
        let end_register = data.number(first + 1).unwrap_or(start_register);
        Some(self.constant(start_register, len)?..=self.constant(end_register, len)?)
    }

    fn constant(&mut self, register: u32, len: usize) -> Option<Vec<u8>> {
        let mut values = Vec::new();
        for byte in self.read(register, len)? {
            let Byte::Constant(value) = byte else { return None };
            values.push(value);
        }
        Some(values)
    }
}

/// A match or a target of iptables. The attributes of both have the same numbers.
fn extension(data: NftAttributes<'_>) -> Option<Extension<'_>> {
    const NFTA_MATCH_NAME: u16 = 1;
    const NFTA_MATCH_REV: u16 = 2;
    const NFTA_MATCH_INFO: u16 = 3;
    Some(Extension {
        name: data.name(NFTA_MATCH_NAME)?,
        revision: data.number(NFTA_MATCH_REV)? as u8,
        data: data.bytes(NFTA_MATCH_INFO).unwrap_or_default(),
    })
}
