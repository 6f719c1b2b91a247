//! Naming a number in a packet.

/// Where the offset of [`Bits`] counts from.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
#[non_exhaustive]
pub enum Layer {
    /// The start of the packet.
    Ethernet,
    /// What follows any VLAN tags, such as the IP header.
    Network,
    /// What IPv4 or IPv6 carries, behind any options or extension headers. UDP's payload is at 8. A
    /// fragment has no such layer.
    Transport,
}

/// An unsigned number in a packet, in network order, for [`Match::equals`](super::Match::equals) and
/// [`within`](super::Match::within).
///
/// ```
/// use xskit::{Bits, Layer, Match};
///
/// let response_bit = Bits::u16(Layer::Transport, 10).masked(0x8000);
/// let dns_query = Match::udp().and(Match::destination_ports([53])).and(Match::equals(response_bit, 0));
/// ```
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
#[must_use]
pub struct Bits {
    pub(super) layer: Layer,
    pub(super) offset: u16,
    pub(super) bytes: u8,
    pub(super) mask: u32,
}

impl Bits {
    /// The byte at `offset`.
    pub const fn u8(layer: Layer, offset: u16) -> Self {
        Self { layer, offset, bytes: 1, mask: u32::MAX }
    }

    /// The two bytes from `offset` on.
    pub const fn u16(layer: Layer, offset: u16) -> Self {
        Self { bytes: 2, ..Self::u8(layer, offset) }
    }

    /// The four bytes from `offset` on.
    pub const fn u32(layer: Layer, offset: u16) -> Self {
        Self { bytes: 4, ..Self::u8(layer, offset) }
    }

    /// The same number with only the bits of `mask`, which stay in their places.
    pub const fn masked(self, mask: u32) -> Self {
        Self { mask: self.mask & mask, ..self }
    }
}
