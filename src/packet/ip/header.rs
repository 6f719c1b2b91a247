//! Writing an IP header.

use std::net::IpAddr;

use crate::checksum::Checksum;
use crate::error::{ErrorKind, Fixed, Result};
use crate::umem::Packet;

/// The protocol number of ICMP for IPv4.
pub const ICMP: u8 = 1;
/// The protocol number of ICMP for IPv6.
pub const ICMPV6: u8 = 58;
/// The protocol number of TCP.
pub const TCP: u8 = 6;
/// The protocol number of UDP.
pub const UDP: u8 = 17;

pub(in crate::packet) const MIXED_FAMILIES: Fixed = Fixed {
    kind: ErrorKind::InvalidInput,
    operation: "write a header",
    reason: "one address is IPv4 and the other IPv6",
    remedy: "use one version for both; `to_canonical` unmaps an IPv4 address",
};

pub(in crate::packet) const TOO_LONG: Fixed = Fixed {
    kind: ErrorKind::InvalidLength,
    operation: "write a header",
    reason: "its length would pass 65,535 bytes",
    remedy: "use a shorter payload",
};

/// An IPv4 header with no options, or an IPv6 header with no extensions.
///
/// # Examples
///
/// A tunnel that carries IPv4 in IPv6:
///
/// ```
/// use xskit::packet::{self, ip};
///
/// # let mut batch = xskit::Umem::builder().frames(8).build()?.batch(8);
/// # batch.push(&[0; 60])?;
/// let outer = ip::Header::new("2001:db8::1".parse()?, "2001:db8::2".parse()?, 4)?;
/// for mut packet in &mut batch {
///     packet.shrink_front(14)?;
///     outer.prepend(&mut packet)?;
///     packet::prepend_ethernet(&mut packet, [2; 6], [4; 6], outer.ether_type())?;
/// }
/// # assert_eq!(batch.get(0).unwrap().len(), 100);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[must_use]
pub struct Header {
    /// The source, then the destination. They are of one family.
    pub(crate) addresses: [IpAddr; 2],
    protocol: u8,
    ttl: u8,
    traffic_class: u8,
    dont_fragment: bool,
    id: u16,
    flow_label: u32,
}

impl Header {
    /// With a TTL of 64, Don't Fragment set, and zero in the other fields.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::InvalidInput`] if the addresses are of different families.
    #[inline]
    pub fn new(source: IpAddr, destination: IpAddr, protocol: u8) -> Result<Self> {
        if source.is_ipv4() != destination.is_ipv4() {
            return Err(MIXED_FAMILIES.error());
        }
        Ok(Self {
            addresses: [source, destination],
            protocol,
            ttl: 64,
            traffic_class: 0,
            dont_fragment: true,
            id: 0,
            flow_label: 0,
        })
    }

    /// With this TTL or hop limit.
    #[inline]
    pub fn ttl(self, ttl: u8) -> Self {
        Self { ttl, ..self }
    }

    /// With this type of service or traffic class: the DSCP in the upper six bits, and ECN below.
    #[inline]
    pub fn traffic_class(self, traffic_class: u8) -> Self {
        Self { traffic_class, ..self }
    }

    /// Whether routers must not fragment it. If they may, each packet needs an [`id`](Self::id) of its
    /// own. IPv6 has neither field.
    #[inline]
    pub fn dont_fragment(self, dont_fragment: bool) -> Self {
        Self { dont_fragment, ..self }
    }

    /// With this IPv4 identification.
    #[inline]
    pub fn id(self, id: u16) -> Self {
        Self { id, ..self }
    }

    /// With the low 20 bits of `label` as its IPv6 flow label.
    #[inline]
    pub fn flow_label(self, label: u32) -> Self {
        Self { flow_label: label & 0xf_ffff, ..self }
    }

    /// The EtherType that announces it.
    #[inline]
    pub fn ether_type(&self) -> u16 {
        if self.addresses[0].is_ipv4() { 0x0800 } else { 0x86dd }
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        if self.addresses[0].is_ipv4() { 20 } else { 40 }
    }

    /// Puts the header before what `packet` has, with its length and checksum.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::InvalidLength`] if the packet lacks the headroom, or would be too long for IP. It
    /// is then unchanged.
    #[inline]
    pub fn prepend(&self, packet: &mut Packet<'_>) -> Result<()> {
        if packet.len() + self.len() > u16::MAX.into() {
            return Err(TOO_LONG.error());
        }
        packet.grow_front(self.len())?;
        self.write(packet);
        Ok(())
    }

    /// Fills the front of `packet`, which has its payload in place and is short enough for IP.
    #[inline]
    pub(crate) fn write(&self, packet: &mut [u8]) {
        let Self { protocol, ttl, traffic_class, .. } = *self;
        match self.addresses {
            [IpAddr::V4(from), IpAddr::V4(to)] => {
                let mut words = [
                    // Version 4, and a header of five words.
                    0x4500_0000 | u32::from(traffic_class) << 16 | packet.len() as u32,
                    u32::from(self.id) << 16 | u32::from(self.dont_fragment) << 14,
                    u32::from_be_bytes([ttl, protocol, 0, 0]),
                    from.to_bits(),
                    to.to_bits(),
                ]
                .map(u32::to_be_bytes);
                let sum = Checksum::default().add(words.as_flattened()).finish();
                words[2][2..].copy_from_slice(&sum);
                packet[..20].copy_from_slice(words.as_flattened());
            }
            [IpAddr::V6(from), IpAddr::V6(to)] => {
                let first = 6 << 28 | u32::from(traffic_class) << 20 | self.flow_label;
                let [high, low] = (packet.len() as u16 - 40).to_be_bytes();
                packet[..4].copy_from_slice(&first.to_be_bytes());
                packet[4..8].copy_from_slice(&[high, low, protocol, ttl]);
                packet[8..24].copy_from_slice(&from.octets());
                packet[24..40].copy_from_slice(&to.octets());
            }
            _ => unreachable!("`new` takes one family"),
        }
    }
}
