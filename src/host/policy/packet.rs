//! A packet of which only some bits are known. It stands for every packet that has those bits.

use std::net::IpAddr;

use crate::host::ip_version::IpVersion;

/// The values of `PacketField::State`, as nftables numbers them.
pub(super) mod state {
    pub const INVALID: u32 = 1;
    pub const ESTABLISHED: u32 = 2;
    pub const RELATED: u32 = 4;
    pub const NEW: u32 = 8;
    pub const UNTRACKED: u32 = 64;
}

/// The length of the longest field, an IPv6 header.
const FIELD_LEN: usize = 40;

/// Something that a rule can read. Each has the size and byte order that nftables gives it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum PacketField {
    NetworkHeader,
    TransportHeader,
    /// An `NFPROTO_` value.
    Family,
    EtherType,
    Protocol,
    /// A `PACKET_` value, such as that of a broadcast.
    PacketType,
    Mark,
    InputIndex,
    OutputIndex,
    InputName,
    OutputName,
    /// What conntrack takes the packet for.
    State,
    /// The `RTN_` type of the route to the destination.
    DestinationType,
    /// Whatever is not modelled. No bit of it is ever known.
    Unknown,
}

/// Where a packet is from, or where it goes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum PacketEnd {
    Source,
    Destination,
}

impl IpVersion {
    /// Where the address of `end` lies in the network header.
    pub(super) fn address_offset(self, end: PacketEnd) -> usize {
        match (self, end) {
            (Self::V4, PacketEnd::Source) => 12,
            (Self::V4, PacketEnd::Destination) => 16,
            (Self::V6, PacketEnd::Source) => 8,
            (Self::V6, PacketEnd::Destination) => 24,
        }
    }

    pub(super) fn address_len(self) -> usize {
        if self == Self::V4 { 4 } else { 16 }
    }
}

impl PacketEnd {
    /// Where the port of this end lies in the transport header.
    pub(super) fn port_offset(self) -> usize {
        if self == Self::Source { 0 } else { 2 }
    }
}

pub(super) fn octets(address: IpAddr) -> Vec<u8> {
    match address {
        IpAddr::V4(v4) => v4.octets().to_vec(),
        IpAddr::V6(v6) => v6.octets().to_vec(),
    }
}

/// The least and the greatest value of one byte. They differ in just the bits that are unknown.
#[derive(Clone, Copy, Debug)]
pub(super) struct Bounds {
    pub(super) low: u8,
    pub(super) high: u8,
}

const UNKNOWN: Bounds = Bounds { low: 0, high: u8::MAX };

#[derive(Clone, Debug)]
pub(super) struct PartialPacket {
    fields: [[Bounds; FIELD_LEN]; PacketField::Unknown as usize],
    /// Where the transport header has the socket's port, if the packet is known to have that port.
    pub(super) own_port_offset: Option<usize>,
}

impl PartialPacket {
    /// Any IP packet of this version and protocol.
    pub(super) fn new(version: IpVersion, protocol: u8) -> Self {
        let mut packet = Self { fields: [[UNKNOWN; FIELD_LEN]; _], own_port_offset: None };
        let (ether_type, protocol_offset) = match version {
            IpVersion::V4 => (libc::ETH_P_IP, 9),
            IpVersion::V6 => (libc::ETH_P_IPV6, 6),
        };
        packet.set(PacketField::Family, 0, &[version.family()]);
        packet.set(PacketField::EtherType, 0, &(ether_type as u16).to_be_bytes());
        packet.set(PacketField::Protocol, 0, &[protocol]);
        packet.set(PacketField::NetworkHeader, protocol_offset, &[protocol]);
        packet
    }

    pub(super) fn get(&self, field: PacketField, offset: usize) -> Bounds {
        let Some(bytes) = self.fields.get(field as usize) else { return UNKNOWN };
        bytes.get(offset).copied().unwrap_or(UNKNOWN)
    }

    pub(super) fn set(&mut self, field: PacketField, offset: usize, bytes: &[u8]) {
        self.set_bounds(field, offset, bytes, bytes);
    }

    /// The bits in which `low` and `high` differ become unknown.
    pub(super) fn set_bounds(
        &mut self,
        field: PacketField,
        offset: usize,
        low: &[u8],
        high: &[u8],
    ) {
        let bytes = &mut self.fields[field as usize][offset..];
        for (index, (&low, &high)) in low.iter().zip(high).enumerate() {
            bytes[index] = Bounds { low: low & high, high: low | high };
        }
    }

    /// Makes every bit of `field` unknown.
    pub(super) fn forget(&mut self, field: PacketField) {
        self.fields[field as usize] = [UNKNOWN; FIELD_LEN];
    }
}
