//! Changing an IP packet in place.

mod icmp;

use std::net::IpAddr;

use super::header::{ICMP, ICMPV6, MIXED_FAMILIES, TCP, UDP};
use super::layout::{IpLayout, PlaceInDatagram};
use crate::checksum::Checksum;
use crate::error::{ErrorKind, Fixed, Result};
use crate::packet::udp::UDP_LEN;
use crate::packet::{ethernet, unfinished};

// The offsets of fields in the IP headers. The destination follows the source.
const IPV4_FLAGS: usize = 6;
const IPV4_TTL: usize = 8;
const IPV4_CHECKSUM: usize = 10;
const IPV4_SOURCE: usize = 12;
const IPV6_HOP_LIMIT: usize = 7;
const IPV6_SOURCE: usize = 8;

const NOT_IP: Fixed = Fixed {
    kind: ErrorKind::Malformed,
    operation: "edit a packet",
    reason: "it is not IPv4 or IPv6, is cut short, or has a routing header",
    remedy: "drop it",
};

const NO_PORTS: Fixed = Fixed {
    kind: ErrorKind::Malformed,
    operation: "change a port",
    reason: "the packet has no TCP or UDP header",
    remedy: "ask `ports` first",
};

/// An IP packet, to read and change. Each change adjusts the checksums of IPv4, TCP, UDP and ICMP
/// without reading the payload, so a wrong one stays wrong. That works on fragments too. The packet
/// that an ICMP error quotes has [an editor of its own](Self::edit_quoted).
///
/// A sender on veth or virtio-net leaves its checksum unfinished. Where packets can come from one, call
/// [`finish_checksum`](Self::finish_checksum) before any change.
///
/// # Examples
///
/// ```
/// use xskit::packet::{ip::Editor, udp::{self, Endpoint}};
///
/// # let client = Endpoint { mac: [2; 6], address: "10.0.0.7:5000".parse()? };
/// # let server = Endpoint { mac: [4; 6], address: "192.0.2.2:53".parse()? };
/// let mut packet = udp::build(client, server, b"question")?;
/// let mut editor = Editor::new(&mut packet)?;
/// editor.set_source("198.51.100.1".parse()?)?;
/// editor.set_source_port(40000)?;
/// editor.set_ttl(editor.ttl() - 1);
/// assert!(editor.has_valid_checksums());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
pub struct Editor<'a> {
    /// From the IP header on.
    bytes: &'a mut [u8],
    /// Where `bytes` start in the packet.
    network_offset: usize,
    layout: IpLayout,
    /// Where the payload's own checksum is. `None` for other protocols, and where that is not there.
    checksum_at: Option<usize>,
    /// Whether all that this checksum covers is there.
    has_whole_payload: bool,
}

/// Where the checksum of the packet's transport protocol would be, from the IP header on.
#[inline]
fn checksum_place(layout: &IpLayout) -> Option<usize> {
    let offset = match (layout.protocol, layout.is_ipv4()) {
        _ if !layout.has_transport_header() => return None,
        (TCP, _) => 16,
        (UDP, _) => 6,
        (ICMP, true) | (ICMPV6, false) => 2,
        _ => return None,
    };
    Some(layout.payload.start + offset)
}

impl<'a> Editor<'a> {
    /// Finds the headers of an Ethernet frame, behind any VLAN tags. It verifies no checksum.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Malformed`] unless it is a whole IP packet with no IPv6 routing header, whose TCP,
    /// UDP or ICMP header reaches as far as the checksum.
    #[inline]
    pub fn new(packet: &'a mut [u8]) -> Result<Self> {
        let network_offset = ethernet::find_ip(packet).ok_or_else(|| NOT_IP.error())?;
        Self::find(packet, network_offset).ok_or_else(|| NOT_IP.error())
    }

    /// Like [`new`](Self::new), for a packet that starts with its IP header, as one from a tunnel does.
    ///
    /// # Errors
    ///
    /// As for [`new`](Self::new).
    #[inline]
    pub fn bare(packet: &'a mut [u8]) -> Result<Self> {
        Self::find(packet, 0).ok_or_else(|| NOT_IP.error())
    }

    #[inline]
    fn find(packet: &'a mut [u8], network_offset: usize) -> Option<Self> {
        let bytes = packet.get_mut(network_offset..)?;
        let layout = IpLayout::of_whole(bytes)?;
        let is_cut_short = checksum_place(&layout).is_some_and(|at| at + 2 > layout.payload.end);
        if is_cut_short || layout.has_routing_header {
            return None;
        }
        Some(Self::of(bytes, network_offset, layout))
    }

    #[inline]
    fn of(bytes: &'a mut [u8], network_offset: usize, layout: IpLayout) -> Self {
        let checksum_at = checksum_place(&layout).filter(|at| at + 2 <= layout.payload.end);
        let has_whole_payload = layout.place == PlaceInDatagram::Whole;
        Self { bytes, network_offset, layout, checksum_at, has_whole_payload }
    }

    /// The address that it is from.
    #[inline]
    pub fn source(&self) -> IpAddr {
        self.layout.addresses[0]
    }

    /// The address that it is for.
    #[inline]
    pub fn destination(&self) -> IpAddr {
        self.layout.addresses[1]
    }

    /// The protocol that it carries, behind any extension headers.
    #[inline]
    pub fn protocol(&self) -> u8 {
        self.layout.protocol
    }

    /// Its length from the IP header on, without Ethernet's padding: what an MTU limits.
    #[inline]
    pub fn total_len(&self) -> usize {
        self.layout.payload.end
    }

    /// The source port and the destination port, if it has a TCP or UDP header.
    #[inline]
    pub fn ports(&self) -> Option<(u16, u16)> {
        if !matches!(self.layout.protocol, TCP | UDP) {
            return None;
        }
        let header = self.transport();
        Some((ethernet::number_at(header, 0)?, ethernet::number_at(header, 2)?))
    }

    /// Where its IP header starts in the packet, behind the Ethernet header and any tags.
    #[inline]
    pub fn network_offset(&self) -> usize {
        self.network_offset
    }

    /// Where the header of its [protocol](Self::protocol) starts in the packet, behind any options or
    /// extension headers. Of a datagram's fragments, only the first has that header.
    #[inline]
    pub fn transport_offset(&self) -> Option<usize> {
        if !self.layout.has_transport_header() {
            return None;
        }
        Some(self.network_offset + self.layout.payload.start)
    }

    /// The bytes from [`transport_offset`](Self::transport_offset) on, or none.
    #[inline]
    fn transport(&self) -> &[u8] {
        if self.layout.has_transport_header() {
            &self.bytes[self.layout.payload.clone()]
        } else {
            &[]
        }
    }

    /// Whether it is any fragment of a datagram, from the first to the last.
    #[inline]
    pub fn is_fragment(&self) -> bool {
        self.layout.place != PlaceInDatagram::Whole
    }

    /// The number that the fragments of one datagram share, if it is a fragment.
    #[inline]
    pub fn fragment_id(&self) -> Option<u32> {
        match self.layout.place {
            PlaceInDatagram::Whole => None,
            PlaceInDatagram::FirstFragment(id) | PlaceInDatagram::LaterFragment(id) => Some(id),
        }
    }

    /// Whether a router must not fragment it. That is IPv4's Don't Fragment flag, and always so in IPv6.
    #[inline]
    pub fn dont_fragment(&self) -> bool {
        !self.is_ipv4() || self.bytes[IPV4_FLAGS] & 0x40 != 0
    }

    /// Its DSCP: the upper six bits of the type of service or traffic class.
    #[inline]
    pub fn dscp(&self) -> u8 {
        self.traffic_class() >> 2
    }

    /// Makes the low six bits of `dscp` its DSCP.
    #[inline]
    pub fn set_dscp(&mut self, dscp: u8) {
        self.set_traffic_class(dscp << 2 | self.ecn());
    }

    /// Its two ECN bits: 0 if the sender does not use ECN, 1 or 2 if it does, and 3 once the packet has
    /// met congestion.
    #[inline]
    pub fn ecn(&self) -> u8 {
        self.traffic_class() & 3
    }

    /// Makes the low two bits of `ecn` its ECN bits.
    #[inline]
    pub fn set_ecn(&mut self, ecn: u8) {
        self.set_traffic_class(self.dscp() << 2 | ecn & 3);
    }

    #[inline]
    fn traffic_class(&self) -> u8 {
        // In IPv6 it follows the four bits of the version.
        let shift = if self.is_ipv4() { 0 } else { 4 };
        (u16::from_be_bytes(self.pair(0)) >> shift) as u8
    }

    #[inline]
    fn set_traffic_class(&mut self, class: u8) {
        let [first, second] = self.pair(0);
        if self.is_ipv4() {
            let change = self.replace(0, [first, class]);
            self.adjust_header(change);
        } else {
            self.put(0, [first & 0xf0 | class >> 4, class << 4 | second & 0x0f]);
        }
    }

    /// Its TTL or hop limit.
    #[inline]
    pub fn ttl(&self) -> u8 {
        let offset = if self.is_ipv4() { IPV4_TTL } else { IPV6_HOP_LIMIT };
        self.bytes[offset]
    }

    /// Changes the TTL or hop limit.
    #[inline]
    pub fn set_ttl(&mut self, ttl: u8) {
        if self.is_ipv4() {
            // The checksum sums pairs of bytes.
            let change = self.replace(IPV4_TTL, [ttl, self.bytes[IPV4_TTL + 1]]);
            self.adjust_header(change);
        } else {
            self.bytes[IPV6_HOP_LIMIT] = ttl;
        }
    }

    /// Changes the source address.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::InvalidInput`] if `address` is of the other family.
    #[inline]
    pub fn set_source(&mut self, address: IpAddr) -> Result<()> {
        self.set_address(0, address)
    }

    /// Changes the destination address.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::InvalidInput`] if `address` is of the other family.
    #[inline]
    pub fn set_destination(&mut self, address: IpAddr) -> Result<()> {
        self.set_address(1, address)
    }

    /// Changes the source port.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Malformed`] if it has no [`ports`](Self::ports).
    #[inline]
    pub fn set_source_port(&mut self, port: u16) -> Result<()> {
        self.set_port(0, port)
    }

    /// Changes the destination port.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Malformed`] if it has no [`ports`](Self::ports).
    #[inline]
    pub fn set_destination_port(&mut self, port: u16) -> Result<()> {
        self.set_port(2, port)
    }

    /// Finishes a TCP or UDP checksum that its sender left for a NIC, and says whether there was one.
    /// Unlike [`write_checksums`](Self::write_checksums) it leaves a wrong checksum wrong. Call it before
    /// changing an address or a port, since it knows an unfinished checksum by the addresses.
    ///
    /// [`packet::finish_checksum`](crate::packet::finish_checksum) also takes multi-buffer packets.
    #[inline]
    pub fn finish_checksum(&mut self) -> bool {
        unfinished::finish_from_ip(self.bytes, std::iter::empty::<&mut [u8]>())
    }

    /// Computes the checksums from scratch. Of a fragment or a quoted packet, only that of its IPv4 header.
    #[inline]
    pub fn write_checksums(&mut self) {
        if self.is_ipv4() {
            self.put(IPV4_CHECKSUM, [0; 2]);
            self.put(IPV4_CHECKSUM, self.header_sum().finish());
        }
        if let Some(at) = self.checksum_at
            && self.has_whole_payload
        {
            self.put(at, [0; 2]);
            self.put_payload_sum(at, self.payload_sum());
        }
    }

    /// Whether the checksums that [`write_checksums`](Self::write_checksums) writes are right. UDP over
    /// IPv4 may have none.
    #[inline]
    pub fn has_valid_checksums(&self) -> bool {
        if self.is_ipv4() && !self.header_sum().is_valid() {
            return false;
        }
        if !self.has_whole_payload {
            return true;
        }
        match self.checksum_at {
            Some(at) if self.lacks_checksum(at) => self.is_ipv4(),
            Some(_) => self.payload_sum().is_valid(),
            None => true,
        }
    }

    #[inline]
    fn is_ipv4(&self) -> bool {
        self.layout.is_ipv4()
    }

    #[inline]
    fn pair(&self, at: usize) -> [u8; 2] {
        [self.bytes[at], self.bytes[at + 1]]
    }

    #[inline]
    fn put<const LEN: usize>(&mut self, at: usize, new: [u8; LEN]) {
        self.bytes[at..][..LEN].copy_from_slice(&new);
    }

    #[inline]
    fn lacks_checksum(&self, at: usize) -> bool {
        self.layout.protocol == UDP && self.pair(at) == [0; 2]
    }

    fn header_sum(&self) -> Checksum {
        let header_len = usize::from(self.bytes[0] & 0x0f) * 4;
        Checksum::default().add(&self.bytes[..header_len])
    }

    fn payload_sum(&self) -> Checksum {
        let mut payload = &self.bytes[self.layout.payload.clone()];
        if self.layout.protocol == ICMP {
            // ICMP for IPv4 has no pseudo-header.
            return Checksum::default().add(payload);
        }
        if self.layout.protocol == UDP
            && let &[_, _, _, _, high, low, ..] = payload
        {
            // UDP has a length of its own, which may be the shorter.
            let udp_len = usize::from(u16::from_be_bytes([high, low]));
            if (UDP_LEN..=payload.len()).contains(&udp_len) {
                payload = &payload[..udp_len];
            }
        }
        Checksum::between(self.layout.addresses, self.layout.protocol, payload.len()).add(payload)
    }

    /// Writes `new`, and gives what that adds to a sum over it (RFC 1624).
    #[inline]
    fn replace<const LEN: usize>(&mut self, at: usize, new: [u8; LEN]) -> Checksum {
        let negated: [u8; LEN] = std::array::from_fn(|index| !self.bytes[at + index]);
        self.put(at, new);
        Checksum::default().add(&negated).add(&new)
    }

    #[inline]
    fn adjust_header(&mut self, change: Checksum) {
        let old_sum = self.pair(IPV4_CHECKSUM).map(|byte| !byte);
        self.put(IPV4_CHECKSUM, change.add(&old_sum).finish());
    }

    #[inline]
    fn adjust_payload(&mut self, change: Checksum) {
        if let Some(at) = self.checksum_at
            && !self.lacks_checksum(at)
        {
            let old_sum = self.pair(at).map(|byte| !byte);
            self.put_payload_sum(at, change.add(&old_sum));
        }
    }

    #[inline]
    fn put_payload_sum(&mut self, at: usize, sum: Checksum) {
        // For UDP, zero means that there is no checksum.
        let checksum =
            if self.layout.protocol == UDP { sum.finish_nonzero() } else { sum.finish() };
        self.put(at, checksum);
    }

    /// `end` is 0 for the source, and 1 for the destination.
    #[inline]
    fn set_address(&mut self, end: usize, address: IpAddr) -> Result<()> {
        let change = match (address, self.is_ipv4()) {
            (IpAddr::V4(v4), true) => self.replace(IPV4_SOURCE + 4 * end, v4.octets()),
            (IpAddr::V6(v6), false) => self.replace(IPV6_SOURCE + 16 * end, v6.octets()),
            _ => return Err(MIXED_FAMILIES.error()),
        };
        self.layout.addresses[end] = address;
        if self.is_ipv4() {
            self.adjust_header(change);
        }
        // ICMP for IPv4 has no pseudo-header.
        if self.layout.protocol != ICMP {
            self.adjust_payload(change);
        }
        Ok(())
    }

    #[inline]
    fn set_port(&mut self, at: usize, port: u16) -> Result<()> {
        if self.ports().is_none() {
            return Err(NO_PORTS.error());
        }
        let change = self.replace(self.layout.payload.start + at, port.to_be_bytes());
        self.adjust_payload(change);
        Ok(())
    }
}
