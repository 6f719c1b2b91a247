//! The classic format: one header, then packets.

use std::time::Duration;

use super::error::ReadFault;
use super::input::{ByteOrder, Input};
use super::{LinkLayer, PacketRecord};

#[derive(Clone, Copy)]
struct Variant {
    magic: u32,
    nanos_per_tick: u64,
    /// Further bytes between each record's header and its packet.
    extra: usize,
}

const VARIANTS: [Variant; 3] = [
    Variant { magic: 0xa1b2_c3d4, nanos_per_tick: 1000, extra: 0 },
    Variant { magic: 0xa1b2_3c4d, nanos_per_tick: 1, extra: 0 },
    // That of a patched tcpdump, which some routers still write.
    Variant { magic: 0xa1b2_cd34, nanos_per_tick: 1000, extra: 8 },
];
/// A flag in the link type's field. If it is set, the top four bits are the length of the frame
/// check sequence, in pairs of bytes.
const HAS_FCS: u32 = 1 << 26;

pub struct FileHeader {
    order: ByteOrder,
    variant: Variant,
    pub link: LinkLayer,
}

impl FileHeader {
    pub fn read(magic: [u8; 4], input: &mut Input) -> Result<Self, ReadFault> {
        for variant in VARIANTS {
            if let Some(order) = ByteOrder::of(magic, variant.magic) {
                return Self::read_fields(order, variant, input);
            }
        }
        Err(ReadFault::NotACapture)
    }

    fn read_fields(
        order: ByteOrder,
        variant: Variant,
        input: &mut Input,
    ) -> Result<Self, ReadFault> {
        // The snap length is ignored, since writers overstep it.
        let fields = input.array::<20>()?;
        let major = order.u16(&fields, 0)?;
        let link = order.u32(&fields, 16)?;
        if major != 2 {
            return Err(ReadFault::Version(major));
        }
        let fcs = if link & HAS_FCS == 0 { 0 } else { 2 * (link >> 28) as usize };
        Ok(Self { order, variant, link: LinkLayer { kind: link as u16, fcs } })
    }

    pub fn next(&self, input: &mut Input) -> Result<Option<PacketRecord>, ReadFault> {
        let Some(first) = input.first_word()? else { return Ok(None) };
        let fields = input.array::<12>()?;
        let seconds = self.order.u32(&first, 0)?;
        let ticks = self.order.u32(&fields, 0)?;
        let captured = self.order.u32(&fields, 4)? as usize;
        let len = self.order.u32(&fields, 8)? as usize;

        let Variant { nanos_per_tick, extra, .. } = self.variant;
        let time = Duration::from_secs(seconds.into())
            + Duration::from_nanos(u64::from(ticks) * nanos_per_tick);
        input.fill(captured.saturating_add(extra))?;
        Ok(Some(PacketRecord { link: self.link, time: Some(time), len, start: extra, captured }))
    }
}
