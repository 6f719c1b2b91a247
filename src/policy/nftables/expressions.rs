//! Turning the expressions of one nftables rule into steps.
//!
//! A rule is a small program, which loads parts of the packet into registers and compares them. This
//! follows which byte of the packet each byte of a register holds. The numbers of the attributes are
//! those of `linux/netfilter/nf_tables.h`.

use std::collections::HashMap;

use super::message::{Attributes, Path};
use super::sets::Sets;
use crate::policy::packet::{Field, Version};
use crate::policy::rules::{Byte, Effect, Interval, Step, Test, Translation};
use crate::policy::xtables::Extension;

const NFTA_EXPR_NAME: u16 = 1;
const NFTA_EXPR_DATA: u16 = 2;
const NFTA_DATA_VERDICT: u16 = 2;
const NFTA_VERDICT_CODE: u16 = 1;
const NFTA_VERDICT_CHAIN: u16 = 2;
const VERDICT_REGISTER: u32 = 0;
/// In bytes. The verdict has the first 16.
const REGISTER_FILE: usize = 80;

/// What a rule can refer to.
pub(super) struct Context<'a> {
    pub(super) chain: &'a Path,
    /// The index of each chain.
    pub(super) chains: &'a HashMap<Path, usize>,
    pub(super) sets: &'a mut Sets,
}

pub(super) fn version_of(family: u8) -> Option<Version> {
    match i32::from(family) {
        libc::NFPROTO_IPV4 => Some(Version::Ipv4),
        libc::NFPROTO_IPV6 => Some(Version::Ipv6),
        _ => None,
    }
}

/// The name of the set that `expression` adds packets to, if it does.
pub(super) fn set_added_to(expression: Attributes<'_>) -> Option<&[u8]> {
    const NFTA_DYNSET_SET_NAME: u16 = 1;
    let data = expression.nested(NFTA_EXPR_DATA)?;
    data.name(NFTA_DYNSET_SET_NAME).filter(|_| expression.name(NFTA_EXPR_NAME) == Some(b"dynset"))
}

/// The steps of one rule. One with a verdict map becomes a rule for each element.
pub(super) fn translate<'a>(
    expressions: impl Iterator<Item = Attributes<'a>>,
    context: Context<'_>,
) -> Vec<Vec<Step>> {
    let registers = [Byte::UNKNOWN; REGISTER_FILE];
    let mut translator = Translator { context, registers, steps: Vec::new(), rules: Vec::new() };
    for expression in expressions {
        let name = expression.name(NFTA_EXPR_NAME).unwrap_or_default();
        let data = expression.nested(NFTA_EXPR_DATA).unwrap_or_default();
        if translator.add(name, data).is_none() {
            translator.steps.push(Step::Touch(Effect::Unknown));
            translator.registers.fill(Byte::UNKNOWN);
        }
    }
    translator.rules.push(translator.steps);
    translator.rules
}

struct Translator<'a> {
    context: Context<'a>,
    registers: [Byte; REGISTER_FILE],
    steps: Vec<Step>,
    /// Those that a verdict map has made, which come first.
    rules: Vec<Vec<Step>>,
}

impl Translator<'_> {
    /// `None` if the expression is not understood.
    fn add(&mut self, name: &[u8], data: Attributes<'_>) -> Option<()> {
        const NFT_OBJECT_COUNTER: u32 = 1;
        const NFT_OBJECT_QUOTA: u32 = 2;
        const NFT_OBJECT_LIMIT: u32 = 4;
        let step = match name {
            b"counter" | b"last" => return Some(()),
            b"immediate" => return self.immediate(data),
            b"payload" if data.bytes(1).is_some() => return self.payload(data),
            b"meta" if data.bytes(1).is_some() => return self.meta(data),
            b"ct" if data.bytes(1).is_some() => return self.ct(data),
            b"fib" => return self.fib(data),
            b"exthdr" | b"rt" | b"numgen" | b"osf" | b"xfrm" if data.bytes(1).is_some() => {
                return self.load_unknown(data.number(1)?);
            }
            b"socket" | b"hash" | b"tunnel" => return self.load_unknown(data.number(2)?),
            b"bitwise" => return self.bitwise(data),
            b"byteorder" => return self.byteorder(data),
            b"lookup" => return self.lookup(data),
            b"match" => {
                self.steps.extend(extension(data)?.match_steps());
                return Some(());
            }
            b"cmp" => Step::Test(self.cmp(data)?),
            b"range" => Step::Test(self.range(data)?),
            b"limit" | b"quota" | b"connlimit" => Step::UnknownTest,
            b"objref" => match data.number(1)? {
                NFT_OBJECT_COUNTER => return Some(()),
                NFT_OBJECT_QUOTA | NFT_OBJECT_LIMIT => Step::UnknownTest,
                _ => return None,
            },
            b"notrack" => Step::Notrack,
            b"target" => extension(data)?.target_step(version_of(self.context.chain.family)?),
            b"reject" => Step::Touch(Effect::Drop),
            b"log" | b"dynset" => Step::Touch(Effect::Record),
            b"nat" if data.number(1)? == libc::NFT_NAT_DNAT.cast_unsigned() => {
                Step::Touch(Effect::Dnat(self.nat(data)))
            }
            b"nat" => Step::Touch(self.nat(data).of_source(data.number(7).unwrap_or(0))),
            b"masq" => {
                let translation = Translation { addresses: None, ports: self.ports(data, 2) };
                Step::Touch(translation.of_source(data.number(1).unwrap_or(0)))
            }
            b"redir" => Step::Touch(Effect::Dnat(Translation {
                addresses: None,
                ports: self.ports(data, 1),
            })),
            // With no register to load into, these write to the packet or its flow.
            b"payload" | b"meta" | b"ct" | b"exthdr" => Step::Touch(Effect::Change),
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

    fn load(&mut self, register: u32, field: Field, offset: u32, len: u32) -> Option<()> {
        let offsets = (offset as usize..).take(len as usize);
        self.write(register, offsets.map(|offset| Byte::of(field, offset)).collect())
    }

    /// For a load of any length, which may also end the rule.
    fn load_unknown(&mut self, register: u32) -> Option<()> {
        self.registers_from(register)?.fill(Byte::UNKNOWN);
        self.steps.push(Step::UnknownTest);
        Some(())
    }

    fn immediate(&mut self, data: Attributes<'_>) -> Option<()> {
        let register = data.number(1)?;
        if register == VERDICT_REGISTER {
            let verdict = self.verdict(data.nested(2)?)?;
            self.steps.extend(verdict);
            return Some(());
        }
        self.write(register, data.value(2)?.iter().copied().map(Byte::Constant).collect())
    }

    /// The step of a verdict, of which `continue` has none.
    fn verdict(&self, data: Attributes<'_>) -> Option<Option<Step>> {
        let verdict = data.nested(NFTA_DATA_VERDICT)?;
        let target = || {
            let path = self.context.chain.sibling(verdict.name(NFTA_VERDICT_CHAIN)?);
            self.context.chains.get(&path).copied()
        };
        Some(Some(match verdict.number(NFTA_VERDICT_CODE)?.cast_signed() {
            libc::NFT_CONTINUE => return Some(None),
            libc::NF_ACCEPT => Step::Accept,
            libc::NF_DROP => Step::Touch(Effect::Drop),
            libc::NFT_RETURN => Step::Return,
            libc::NFT_JUMP => Step::Jump(target()?),
            libc::NFT_GOTO => Step::Goto(target()?),
            _ => return None,
        }))
    }

    fn payload(&mut self, data: Attributes<'_>) -> Option<()> {
        let register = data.number(1)?;
        let (field, header_len) = match data.number(2)?.cast_signed() {
            libc::NFT_PAYLOAD_NETWORK_HEADER => (Field::NetworkHeader, 40),
            libc::NFT_PAYLOAD_TRANSPORT_HEADER => (Field::TransportHeader, 8),
            _ => return self.load_unknown(register),
        };
        let offset = data.number(3)?;
        let len = data.number(4)?;
        // The rule ends for a packet that is too short.
        if offset.saturating_add(len) > header_len {
            self.steps.push(Step::UnknownTest);
        }
        self.load(register, field, offset, len)
    }

    fn meta(&mut self, data: Attributes<'_>) -> Option<()> {
        let register = data.number(1)?;
        let (field, len) = match data.number(2)?.cast_signed() {
            libc::NFT_META_PROTOCOL => (Field::EtherType, 2),
            libc::NFT_META_MARK => (Field::Mark, 4),
            libc::NFT_META_IIF => (Field::InputIndex, 4),
            libc::NFT_META_OIF => (Field::OutputIndex, 4),
            libc::NFT_META_IIFNAME => (Field::InputName, 16),
            libc::NFT_META_OIFNAME => (Field::OutputName, 16),
            libc::NFT_META_NFPROTO => (Field::Family, 1),
            libc::NFT_META_L4PROTO => (Field::Protocol, 1),
            libc::NFT_META_PKTTYPE => (Field::PacketType, 1),
            _ => return self.load_unknown(register),
        };
        self.load(register, field, 0, len)
    }

    fn ct(&mut self, data: Attributes<'_>) -> Option<()> {
        let register = data.number(1)?;
        if data.number(2)?.cast_signed() == libc::NFT_CT_STATE {
            return self.load(register, Field::State, 0, 4);
        }
        self.load_unknown(register)
    }

    fn fib(&mut self, data: Attributes<'_>) -> Option<()> {
        const NFT_FIB_RESULT_ADDRTYPE: u32 = 3;
        const NFTA_FIB_F_DADDR: u32 = 2;
        let register = data.number(1)?;
        if data.number(2)? == NFT_FIB_RESULT_ADDRTYPE && data.number(3)? == NFTA_FIB_F_DADDR {
            return self.load(register, Field::DestinationType, 0, 4);
        }
        self.load_unknown(register)
    }

    fn bitwise(&mut self, data: Attributes<'_>) -> Option<()> {
        let register = data.number(2)?;
        // A shift, or an operation on two registers, has no mask.
        let (Some(masks), Some(xors)) = (data.value(4), data.value(5)) else {
            return self.load_unknown(register);
        };
        let mut bytes = self.read(data.number(1)?, masks.len())?;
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

    fn byteorder(&mut self, data: Attributes<'_>) -> Option<()> {
        let mut bytes = self.read(data.number(1)?, data.number(4)? as usize)?;
        if cfg!(target_endian = "little") {
            for number in bytes.chunks_exact_mut(data.number(5)?.max(1) as usize) {
                number.reverse();
            }
        }
        self.write(data.number(2)?, bytes)
    }

    fn test(&mut self, register: u32, interval: Interval, is_inverted: bool) -> Option<Test> {
        let bytes = self.read(register, interval.start().len())?;
        Some(Test { bytes, intervals: [interval].into(), is_inverted })
    }

    fn cmp(&mut self, data: Attributes<'_>) -> Option<Test> {
        let value = data.value(3)?.to_vec();
        let least = vec![0; value.len()];
        let greatest = vec![u8::MAX; value.len()];
        let (interval, is_inverted) = match data.number(2)?.cast_signed() {
            libc::NFT_CMP_EQ => (value.clone()..=value, false),
            libc::NFT_CMP_NEQ => (value.clone()..=value, true),
            libc::NFT_CMP_LTE => (least..=value, false),
            libc::NFT_CMP_GT => (least..=value, true),
            libc::NFT_CMP_GTE => (value..=greatest, false),
            libc::NFT_CMP_LT => (value..=greatest, true),
            _ => return None,
        };
        self.test(data.number(1)?, interval, is_inverted)
    }

    fn range(&mut self, data: Attributes<'_>) -> Option<Test> {
        let interval = data.value(3)?.to_vec()..=data.value(4)?.to_vec();
        let is_inverted = data.number(2)?.cast_signed() == libc::NFT_RANGE_NEQ;
        self.test(data.number(1)?, interval, is_inverted)
    }

    fn lookup(&mut self, data: Attributes<'_>) -> Option<()> {
        let set = self.context.sets.get(&self.context.chain.sibling(data.name(1)?));
        let mut has_key = Step::UnknownTest;
        if let Some(set) = &set {
            let bytes = self.read(data.number(2)?, set.key_len)?;
            let is_inverted =
                data.number(5).unwrap_or(0).cast_signed() & libc::NFT_LOOKUP_F_INV != 0;
            has_key = Step::Test(Test { bytes, intervals: set.intervals.clone(), is_inverted });
        }
        let result_register = data.number(3);
        if result_register != Some(VERDICT_REGISTER) {
            self.steps.push(has_key);
            if let Some(register) = result_register {
                self.registers_from(register)?.fill(Byte::UNKNOWN);
            }
            return Some(());
        }

        let set = set?;
        let bytes = self.read(data.number(2)?, set.key_len)?;
        let mut continuing = Vec::new();
        for (interval, element) in set.intervals.iter().zip(&set.data) {
            let Some(verdict) = self.verdict(Attributes(element))? else {
                continuing.push(interval.clone());
                continue;
            };
            let intervals = [interval.clone()].into();
            let is_this_key = Test { bytes: bytes.clone(), intervals, is_inverted: false };
            self.rules.push([&self.steps[..], &[Step::Test(is_this_key), verdict]].concat());
        }
        // Only a key whose verdict is `continue` comes to the rest of the rule.
        self.steps.push(Step::Test(Test {
            bytes,
            intervals: continuing.into(),
            is_inverted: false,
        }));
        Some(())
    }

    fn nat(&mut self, data: Attributes<'_>) -> Translation {
        let version = data.number(2).and_then(|family| version_of(family as u8));
        let addresses = version.and_then(|version| self.constants(data, 3, version.address_len()));
        let addresses = Some(addresses.unwrap_or_else(Translation::any_address));
        Translation { addresses, ports: self.ports(data, 5) }
    }

    /// The ports in the registers that the attribute `first` and the next one name.
    fn ports(&mut self, data: Attributes<'_>, first: u16) -> Option<std::ops::RangeInclusive<u16>> {
        data.bytes(first)?;
        let Some(ports) = self.constants(data, first, 2) else { return Some(0..=u16::MAX) };
        let port = |bytes: &[u8]| u16::from_be_bytes([bytes[0], bytes[1]]);
        Some(port(ports.start())..=port(ports.end()))
    }

    /// The values in the registers that the attribute `first` and the next one name, if they are fixed.
    fn constants(&mut self, data: Attributes<'_>, first: u16, len: usize) -> Option<Interval> {
        let mut constant = |register| {
            let value = |byte| if let Byte::Constant(value) = byte { Some(value) } else { None };
            self.read(register, len)?.into_iter().map(value).collect::<Option<Vec<_>>>()
        };
        let start = data.number(first)?;
        Some(constant(start)?..=constant(data.number(first + 1).unwrap_or(start))?)
    }
}

/// A match or a target of iptables.
fn extension(data: Attributes<'_>) -> Option<Extension<'_>> {
    let revision = data.number(2)? as u8;
    Some(Extension { name: data.name(1)?, revision, data: data.bytes(3).unwrap_or_default() })
}
