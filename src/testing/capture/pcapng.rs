//! The block format: sections, each with a byte order and interfaces of its own.

use std::time::Duration;

use super::error::ReadFault;
use super::input::{ByteOrder, Input};
use super::{LinkLayer, PacketRecord};

pub const SECTION: u32 = 0x0a0d_0d0a;
const INTERFACE: u32 = 1;
const OBSOLETE_PACKET: u32 = 2;
const SIMPLE_PACKET: u32 = 3;
const ENHANCED_PACKET: u32 = 6;
const BYTE_ORDER_MAGIC: u32 = 0x1a2b_3c4d;

const END_OF_OPTIONS: u16 = 0;
/// `epb_flags`, or `pack_flags` in the obsolete block.
const PACKET_FLAGS: u16 = 2;
const IF_TSRESOL: u16 = 9;
const IF_FCSLEN: u16 = 13;
const IF_TSOFFSET: u16 = 14;

/// A block's type, and its length at both ends.
const FRAMING: usize = 12;
/// Blocks that are skipped need no memory, and those with TLS secrets can be large.
const MAX_BLOCK: usize = 128 << 20;
const MAX_INTERFACES: usize = 1 << 16;

pub struct Section {
    order: ByteOrder,
    interfaces: Vec<InterfaceDescription>,
}

struct InterfaceDescription {
    link: LinkLayer,
    snaplen: usize,
    ticks_per_second: u128,
    offset_seconds: i64,
}

impl Section {
    /// Reads a section's header block, from after its type.
    pub fn read(input: &mut Input) -> Result<Self, ReadFault> {
        let len = input.array()?;
        let magic = input.array()?;
        let version = input.array::<4>()?;
        let order = ByteOrder::of(magic, BYTE_ORDER_MAGIC)
            .ok_or(ReadFault::Damaged("a section has no byte order mark"))?;
        let major = order.u16(&version, 0)?;
        if major != 1 {
            return Err(ReadFault::Version(major));
        }
        let rest = body_len(order, len)?.checked_sub(magic.len() + version.len());
        input.skip(rest.ok_or(ReadFault::Damaged("a section's header is too short"))?)?;
        check_end(input, len)?;
        Ok(Self { order, interfaces: Vec::new() })
    }

    pub fn next(&mut self, input: &mut Input) -> Result<Option<PacketRecord>, ReadFault> {
        while let Some(kind) = input.first_word()? {
            let kind = self.order.u32(&kind, 0)?;
            if kind == SECTION {
                *self = Self::read(input)?;
                continue;
            }
            let len = input.array()?;
            let body_len = body_len(self.order, len)?;
            match kind {
                OBSOLETE_PACKET | SIMPLE_PACKET | ENHANCED_PACKET => {
                    input.fill(body_len)?;
                    check_end(input, len)?;
                    return self.packet(kind, input.buffer()).map(Some);
                }
                INTERFACE => {
                    input.fill(body_len)?;
                    check_end(input, len)?;
                    if self.interfaces.len() == MAX_INTERFACES {
                        return Err(ReadFault::Damaged("a section has over 65536 interfaces"));
                    }
                    self.interfaces.push(InterfaceDescription::parse(self.order, input.buffer())?);
                }
                _ => {
                    input.skip(body_len)?;
                    check_end(input, len)?;
                }
            }
        }
        Ok(None)
    }

    fn packet(&self, kind: u32, body: &[u8]) -> Result<PacketRecord, ReadFault> {
        let word = |at| self.order.u32(body, at);
        let id = match kind {
            SIMPLE_PACKET => 0,
            OBSOLETE_PACKET => self.order.u16(body, 0)?.into(),
            _ => word(0)?,
        };
        let interface = self.interfaces.get(id as usize);
        let interface = interface.ok_or(ReadFault::Damaged("its interface is not described"))?;
        let link = interface.link;
        let mut record = if kind == SIMPLE_PACKET {
            let len = word(0)? as usize;
            PacketRecord { link, time: None, len, start: 4, captured: len.min(interface.snaplen) }
        } else {
            let time = interface.time(u64::from(word(4)?) << 32 | u64::from(word(8)?));
            let captured = word(12)? as usize;
            let len = word(16)? as usize;
            PacketRecord { link, time: Some(time), len, start: 20, captured }
        };
        if record.captured > body.len() - record.start {
            return Err(ReadFault::Damaged("the packet is longer than its block"));
        }
        if kind != SIMPLE_PACKET {
            let options_start = record.start + record.captured.next_multiple_of(4);
            if let Some(fcs) = self.packet_fcs(body, options_start) {
                record.link.fcs = fcs;
            }
        }
        Ok(record)
    }

    /// The bytes of frame check sequence, if a packet's own options give them. A damaged option is no
    /// reason to refuse the packet.
    fn packet_fcs(&self, body: &[u8], mut at: usize) -> Option<usize> {
        while let Some((code, value)) = next_option(self.order, body, &mut at).ok()? {
            if code == PACKET_FLAGS {
                // Bits 5 to 8, which are 0 if the interface's count stands.
                let fcs = self.order.u32(value, 0).ok()? >> 5 & 0xf;
                return if fcs == 0 { None } else { Some(fcs as usize) };
            }
        }
        None
    }
}

impl InterfaceDescription {
    fn parse(order: ByteOrder, body: &[u8]) -> Result<Self, ReadFault> {
        let mut interface = Self {
            link: LinkLayer { kind: order.u16(body, 0)?, fcs: 0 },
            snaplen: match order.u32(body, 4)? {
                0 => usize::MAX,
                snaplen => snaplen as usize,
            },
            ticks_per_second: 1_000_000,
            offset_seconds: 0,
        };
        let mut at = 8;
        while let Some(option) = next_option(order, body, &mut at)? {
            match option {
                (IF_TSRESOL, &[power]) => {
                    let base: u128 = if power & 0x80 == 0 { 10 } else { 2 };
                    interface.ticks_per_second = base.saturating_pow((power & 0x7f).into());
                }
                // Writers disagree on whether this counts bytes or bits.
                (IF_FCSLEN, &[bits @ 8..=u8::MAX]) => interface.link.fcs = usize::from(bits / 8),
                (IF_FCSLEN, &[bytes]) => interface.link.fcs = bytes.into(),
                (IF_TSOFFSET, value) => {
                    interface.offset_seconds = i64::from_le_bytes(order.field(value, 0)?);
                }
                _ => {}
            }
        }
        Ok(interface)
    }

    fn time(&self, ticks: u64) -> Duration {
        const NANOS: u128 = 1_000_000_000;
        let nanos = u128::from(ticks) * NANOS / self.ticks_per_second;
        let time = Duration::new((nanos / NANOS) as u64, (nanos % NANOS) as u32);
        let offset = Duration::from_secs(self.offset_seconds.unsigned_abs());
        if self.offset_seconds < 0 {
            time.saturating_sub(offset)
        } else {
            time.saturating_add(offset)
        }
    }
}

/// The code and the value of the option at `at`, which is moved past it. `None` after the last.
fn next_option<'a>(
    order: ByteOrder,
    body: &'a [u8],
    at: &mut usize,
) -> Result<Option<(u16, &'a [u8])>, ReadFault> {
    if *at >= body.len() {
        return Ok(None);
    }
    let option = &body[*at..];
    let code = order.u16(option, 0)?;
    let len = usize::from(order.u16(option, 2)?);
    let value =
        option[4..].get(..len).ok_or(ReadFault::Damaged("an option is longer than its block"))?;
    *at += 4 + len.next_multiple_of(4);
    if code == END_OF_OPTIONS { Ok(None) } else { Ok(Some((code, value))) }
}

fn body_len(order: ByteOrder, len: [u8; 4]) -> Result<usize, ReadFault> {
    match order.u32(&len, 0)? as usize {
        len if len > MAX_BLOCK => Err(ReadFault::Absurd(len)),
        len if len < FRAMING || len % 4 != 0 => {
            Err(ReadFault::Damaged("a block's length is invalid"))
        }
        len => Ok(len - FRAMING),
    }
}

fn check_end(input: &mut Input, len: [u8; 4]) -> Result<(), ReadFault> {
    if input.array()? == len {
        Ok(())
    } else {
        Err(ReadFault::Damaged("a block's two lengths differ"))
    }
}
