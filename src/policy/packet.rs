//! A packet of which only some bits are known. It stands for every packet that has those bits.

use std::net::IpAddr;

/// The values of `Field::State`, as nftables numbers them.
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
pub(super) enum Field {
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

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Version {
    Ipv4,
    Ipv6,
}

/// One end of a packet's journey.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum End {
    Source,
    Destination,
}

impl Version {
    pub(super) fn of(address: IpAddr) -> Self {
        if address.is_ipv4() { Self::Ipv4 } else { Self::Ipv6 }
    }

    /// Where the address of `end` lies in the network header.
    pub(super) fn address_offset(self, end: End) -> usize {
        match (self, end) {
            (Self::Ipv4, End::Source) => 12,
            (Self::Ipv4, End::Destination) => 16,
            (Self::Ipv6, End::Source) => 8,
            (Self::Ipv6, End::Destination) => 24,
        }
    }

    /// The value of `Field::Family`.
    pub(super) fn family(self) -> u8 {
        if self == Self::Ipv4 { libc::NFPROTO_IPV4 as u8 } else { libc::NFPROTO_IPV6 as u8 }
    }

    pub(super) fn address_len(self) -> usize {
        if self == Self::Ipv4 { 4 } else { 16 }
    }
}

impl End {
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
pub(super) struct Packet {
    fields: [[Bounds; FIELD_LEN]; Field::Unknown as usize],
}

impl Packet {
    /// Any IP packet of this version and protocol.
    pub(super) fn new(version: Version, protocol: u8) -> Self {
        let mut packet = Self { fields: [[UNKNOWN; FIELD_LEN]; _] };
        let (ether_type, protocol_offset) = match version {
            Version::Ipv4 => (libc::ETH_P_IP, 9),
            Version::Ipv6 => (libc::ETH_P_IPV6, 6),
        };
        packet.set(Field::Family, 0, &[version.family()]);
        packet.set(Field::EtherType, 0, &(ether_type as u16).to_be_bytes());
        packet.set(Field::Protocol, 0, &[protocol]);
        packet.set(Field::NetworkHeader, protocol_offset, &[protocol]);
        packet
    }

    pub(super) fn get(&self, field: Field, offset: usize) -> Bounds {
        let bytes = self.fields.get(field as usize);
        bytes.and_then(|bytes| bytes.get(offset)).copied().unwrap_or(UNKNOWN)
    }

    pub(super) fn set(&mut self, field: Field, offset: usize, bytes: &[u8]) {
        self.set_bounds(field, offset, bytes, bytes);
    }

    /// The bits in which `low` and `high` differ become unknown.
    pub(super) fn set_bounds(&mut self, field: Field, offset: usize, low: &[u8], high: &[u8]) {
        let bytes = &mut self.fields[field as usize][offset..];
        for (index, (&low, &high)) in low.iter().zip(high).enumerate() {
            bytes[index] = Bounds { low: low & high, high: low | high };
        }
    }

    pub(super) fn forget(&mut self, field: Field) {
        self.fields[field as usize] = [UNKNOWN; FIELD_LEN];
    }
}
