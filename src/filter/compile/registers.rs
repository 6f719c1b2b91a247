//! What a compiled program keeps where.

use super::assembler::Register;

pub(super) const R0: Register = Register(0);
pub(super) const R1: Register = Register(1);
pub(super) const R2: Register = Register(2);
pub(super) const R3: Register = Register(3);
pub(super) const R4: Register = Register(4);
pub(super) const R5: Register = Register(5);
/// The `struct xdp_md`.
pub(super) const CONTEXT: Register = Register(6);
/// This CPU's `struct hits`.
pub(super) const HITS: Register = Register(7);
/// Points just past the last EtherType, where the IP or ARP header starts.
pub(super) const NETWORK: Register = Register(8);
/// What the parser found that has no fixed place in the packet; see [`word`].
pub(super) const FOUND: Register = Register(9);
pub(super) const STACK: Register = Register(10);

/// The bit at which each part of [`FOUND`] starts. What was not found is zero.
pub(super) mod word {
    pub const PROTOCOL: u8 = 0;
    /// The flags of `step::found`.
    pub const FLAGS: u8 = 8;
    /// One bit: there are IP options, or it is a fragment.
    pub const OPTIONS: u8 = 16;
    /// Nine bits, counted from the start of the packet. Only if the hints or a formula need it.
    pub const TRANSPORT_OFFSET: u8 = 17;
    pub const DESTINATION_PORT: u8 = 32;
    /// Or the ICMP type.
    pub const SOURCE_PORT: u8 = 48;
}

/// Offsets in `struct xdp_md`.
pub(super) mod context {
    pub const DATA: i16 = 0;
    pub const DATA_END: i16 = 4;
    pub const DATA_META: i16 = 8;
    pub const RX_QUEUE_INDEX: i16 = 16;
}
