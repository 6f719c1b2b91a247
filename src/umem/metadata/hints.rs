//! What the NIC and the bundled program know about a received packet.

use super::custom::Metadata;
use super::format::RxFormat;
use crate::error::{ErrorKind, Fixed, Result};

/// Something that the bundled program can report in a packet's [`Hints`].
///
/// All but [`Headers`](Self::Headers) and [`Arrival`](Self::Arrival) come from the driver, and need
/// native mode.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
#[non_exhaustive]
pub enum Hint {
    /// [`Hints::hash`]. Needs Linux 6.3.
    Hash,
    /// [`Hints::timestamp`]. Needs Linux 6.3.
    Timestamp,
    /// [`Hints::vlan`]. Needs Linux 6.8.
    Vlan,
    /// [`Hints::ether_type`], [`Hints::protocol`] and the two offsets.
    Headers,
    /// [`Hints::arrival`].
    Arrival,
}

impl Hint {
    /// Its bit in what the program is asked for, and in [`RawHints::present`].
    pub(crate) const fn bit(self) -> u8 {
        match self {
            Self::Hash => 1,
            Self::Timestamp => 2,
            Self::Vlan => 4,
            Self::Headers => 8,
            Self::Arrival => 32,
        }
    }
}

/// The bit in [`RawHints::present`] that says the packet is IP, so that `protocol` is valid.
pub(crate) const HAS_PROTOCOL: u8 = 16;
/// What follows the hints in a frame, and tells them from leftover bytes.
pub(crate) const HINTS_MARKER: u32 = 0x5ac3_0000 | RawHints::SIZE as u32;

/// What came with a received packet. Whatever was not asked for or not delivered is `None`.
///
/// The offsets count from the packet's present front, so they follow it as it grows and shrinks.
/// One that no longer lies in the packet is `None`. Nothing here changes when you rewrite bytes.
///
/// ```no_run
/// use xskit::umem::Hint;
/// use xskit::{Filter, Port, executor::Executor};
///
/// let port = Port::builder("eth0", Filter::udp_port(7777)).hints([Hint::Hash]).open()?;
/// Executor::new().run(port, |_worker| {
///     |batch, _socket| {
///         for hints in batch.hints() {
///             println!("hash {:?}", hints.hash);
///         }
///         Ok(())
///     }
/// })?;
/// # Ok::<(), xskit::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
#[non_exhaustive]
pub struct Hints {
    /// The hash by which the NIC chose the queue. What it covers is the NIC's setting.
    pub hash: Option<u32>,
    /// When the packet arrived, in nanoseconds of the NIC's clock.
    pub timestamp: Option<u64>,
    /// The tag that the NIC took out of the packet.
    pub vlan: Option<VlanTag>,
    /// The type of what follows the Ethernet header and any tags, such as `0x0800` for IPv4.
    pub ether_type: Option<u16>,
    /// Where the network header starts.
    pub network_offset: Option<usize>,
    /// What an IP packet carries after any extension headers, such as 17 for UDP.
    pub protocol: Option<u8>,
    /// Where the transport header starts. `None` in a fragment.
    pub transport_offset: Option<usize>,
    /// When the program saw the packet, in nanoseconds of `CLOCK_MONOTONIC`. There is room for one
    /// time, so this is `None` in a packet that has a [`timestamp`](Self::timestamp).
    pub arrival: Option<u64>,
}

/// An IEEE 802.1Q tag, in the host's byte order.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub struct VlanTag {
    /// The kind of tag: `0x8100`, or `0x88a8` for a provider's outer one.
    pub tpid: u16,
    /// The priority, the drop-eligible bit and the id.
    pub tci: u16,
}

impl VlanTag {
    /// An 802.1Q tag for the VLAN with this number, with a priority of 0.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::InvalidInput`] if `id` is above 4095.
    pub fn new(id: u16) -> Result<Self> {
        const TOO_HIGH: Fixed = Fixed {
            kind: ErrorKind::InvalidInput,
            operation: "make a VLAN tag",
            reason: "the id has more than 12 bits",
            remedy: "use 0 to 4095",
        };
        if id > 0x0fff {
            return Err(TOO_HIGH.error());
        }
        Ok(Self { tpid: 0x8100, tci: id })
    }

    /// As it is in a packet.
    #[inline]
    pub(crate) fn to_bytes(self) -> [u8; 4] {
        (u32::from(self.tpid) << 16 | u32::from(self.tci)).to_be_bytes()
    }

    /// The VLAN's number, up to 4095.
    pub fn id(self) -> u16 {
        self.tci & 0x0fff
    }

    /// The priority, up to 7.
    pub fn priority(self) -> u8 {
        (self.tci >> 13) as u8
    }
}

crate::rx_metadata! {
    /// The struct that the bundled program writes, as `bpf/hints.h` declares it.
    ///
    /// The offsets count from where the packet started when it was received, and 0 means none.
    /// `present` has a bit for each valid hint.
    pub(super) struct RawHints = "xskit_hints" {
        timestamp: u64,
        hash: u32,
        vlan_tpid: u16,
        vlan_tci: u16,
        ether_type: u16,
        network_offset: u16,
        transport_offset: u16,
        protocol: u8,
        present: u8,
    }
}

impl Hints {
    /// The bytes that the program would write.
    #[cfg(feature = "testing")]
    pub(crate) fn to_ne_bytes(self) -> [u8; RawHints::SIZE] {
        let offset = |at: Option<usize>| at.and_then(|at| u16::try_from(at).ok()).unwrap_or(0);
        let bit = |is_there: bool, bit: u8| if is_there { bit } else { 0 };
        let present = bit(self.hash.is_some(), Hint::Hash.bit())
            | bit(self.timestamp.is_some(), Hint::Timestamp.bit())
            | bit(self.timestamp.is_none() && self.arrival.is_some(), Hint::Arrival.bit())
            | bit(self.vlan.is_some(), Hint::Vlan.bit())
            | bit(self.ether_type.is_some(), Hint::Headers.bit())
            | bit(self.protocol.is_some(), HAS_PROTOCOL);
        let values: [&[u8]; 9] = [
            &self.timestamp.or(self.arrival).unwrap_or(0).to_ne_bytes(),
            &self.hash.unwrap_or(0).to_ne_bytes(),
            &self.vlan.map_or(0, |tag| tag.tpid).to_ne_bytes(),
            &self.vlan.map_or(0, |tag| tag.tci).to_ne_bytes(),
            &self.ether_type.unwrap_or(0).to_ne_bytes(),
            &offset(self.network_offset).to_ne_bytes(),
            &offset(self.transport_offset).to_ne_bytes(),
            &[self.protocol.unwrap_or(0)],
            &[present],
        ];
        let mut bytes = [0; RawHints::SIZE];
        for (field, value) in RawHints::FIELDS.iter().zip(values) {
            bytes[field.offset..][..value.len()].copy_from_slice(value);
        }
        bytes
    }
}

impl RxFormat {
    /// The bundled program's marker differs from a user's, so that a user's struct of the same
    /// size is not read as hints.
    pub(in crate::umem) fn hints() -> Self {
        Self { marker: HINTS_MARKER, ..Self::of::<RawHints>() }
    }

    pub(crate) fn is_hints(&self) -> bool {
        self.is::<RawHints>()
    }
}

impl RawHints {
    /// `origin` is where in its frame the packet started when it was received, `front` where it
    /// starts now, and `len` its present length.
    #[inline]
    pub(super) fn decode(&self, origin: usize, front: usize, len: usize) -> Hints {
        let has = |bit| self.present & bit != 0;
        let follow = |offset: u16| {
            // An offset that `shrink_front` has cut off wraps around, and so is not below `len`.
            let moved = (origin + usize::from(offset)).wrapping_sub(front);
            (offset != 0 && moved < len).then_some(moved)
        };
        let tag = VlanTag { tpid: self.vlan_tpid, tci: self.vlan_tci };
        Hints {
            hash: has(Hint::Hash.bit()).then_some(self.hash),
            timestamp: has(Hint::Timestamp.bit()).then_some(self.timestamp),
            vlan: has(Hint::Vlan.bit()).then_some(tag),
            ether_type: has(Hint::Headers.bit()).then_some(self.ether_type),
            network_offset: follow(self.network_offset),
            protocol: has(HAS_PROTOCOL).then_some(self.protocol),
            transport_offset: follow(self.transport_offset),
            arrival: has(Hint::Arrival.bit()).then_some(self.timestamp),
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_struct_is_the_bundled_programs() {
        let object = include_bytes!(concat!(env!("OUT_DIR"), "/hints.bpf.o"));
        super::RxFormat::hints().check(object).unwrap();
    }
}
