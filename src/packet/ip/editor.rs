//! Changing an IP packet in place.

use std::net::IpAddr;
use std::ops::Range;

use etherparse::{IpSlice, Ipv6ExtensionSlice};

use super::header::{MIXED_FAMILIES, TCP, UDP};
use crate::checksum::Checksum;
use crate::error::{ErrorKind, Fixed, Result};
use crate::packet::ethernet::ETHERNET_LEN;
use crate::packet::udp::UDP_LEN;
use crate::packet::unfinished;

const ICMP: u8 = 1;
const ICMPV6: u8 = 58;

// The offsets of fields in the IP headers. The destination follows the source.
const IPV4_TTL: usize = 8;
const IPV4_CHECKSUM: usize = 10;
const IPV4_SOURCE: usize = 12;
const IPV6_HOP_LIMIT: usize = 7;
const IPV6_SOURCE: usize = 8;

const NOT_IP: Fixed = Fixed {
    kind: ErrorKind::Malformed,
    operation: "edit a packet",
    reason: "it is not IPv4 or IPv6 in untagged Ethernet, is cut short, or has a routing header",
    remedy: "drop it",
};

const NO_PORTS: Fixed = Fixed {
    kind: ErrorKind::Malformed,
    operation: "change a port",
    reason: "the packet has no TCP or UDP header",
    remedy: "ask `ports` first",
};

/// An IP packet in an Ethernet frame, to read and change. Each change adjusts the checksums of IPv4,
/// TCP, UDP and ICMPv6 without reading the payload, so a wrong one stays wrong. That works on
/// fragments too. The packet that an ICMP error quotes is left as it is.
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
    /// The source, then the destination.
    addresses: [IpAddr; 2],
    protocol: u8,
    /// What the IP headers carry.
    payload: Range<usize>,
    /// Where the payload's own checksum is. `None` for other protocols, and in later fragments.
    checksum_at: Option<usize>,
    is_fragment: bool,
}

impl<'a> Editor<'a> {
    /// Finds the headers. It verifies no checksum.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Malformed`] unless it is a whole IP packet with no VLAN tag and no IPv6 routing
    /// header, whose TCP, UDP or ICMP header reaches as far as the checksum.
    #[inline]
    pub fn new(packet: &'a mut [u8]) -> Result<Self> {
        Self::find(packet).ok_or_else(|| NOT_IP.error())
    }

    #[inline]
    fn find(packet: &'a mut [u8]) -> Option<Self> {
        let (ethernet, bytes) = packet.split_first_chunk_mut::<ETHERNET_LEN>()?;
        let ip = IpSlice::from_slice(bytes).ok()?;
        // Of a packet in fragments, only the first has the header of what it carries.
        let is_first = match (&ethernet[12..], &ip) {
            ([0x08, 0x00], IpSlice::Ipv4(v4)) => v4.header().fragments_offset().value() == 0,
            ([0x86, 0xdd], IpSlice::Ipv6(v6)) => {
                let mut is_first = true;
                for extension in v6.extensions().clone() {
                    match extension {
                        // The checksum covers the last address of the route, not that of the header.
                        Ipv6ExtensionSlice::Routing(_) => return None,
                        Ipv6ExtensionSlice::Fragment(fragment) => {
                            is_first = fragment.fragment_offset().value() == 0;
                        }
                        _ => {}
                    }
                }
                is_first
            }
            _ => return None,
        };
        let addresses = [ip.source_addr(), ip.destination_addr()];
        let carried = ip.payload();
        let start = carried.payload.as_ptr().addr() - bytes.as_ptr().addr();
        let payload = start..start + carried.payload.len();
        let protocol = carried.ip_number.0;
        let checksum_at = match (protocol, addresses[0].is_ipv4()) {
            _ if !is_first => None,
            (TCP, _) => Some(start + 16),
            (UDP, _) => Some(start + 6),
            (ICMP, true) | (ICMPV6, false) => Some(start + 2),
            _ => None,
        };
        let is_fragment = carried.fragmented;
        if checksum_at.is_some_and(|at| at + 2 > payload.end) {
            return None;
        }
        Some(Self { bytes, addresses, protocol, payload, checksum_at, is_fragment })
    }

    /// The address that it is from.
    #[inline]
    pub fn source(&self) -> IpAddr {
        self.addresses[0]
    }

    /// The address that it is for.
    #[inline]
    pub fn destination(&self) -> IpAddr {
        self.addresses[1]
    }

    /// The protocol that it carries, behind any extension headers.
    #[inline]
    pub fn protocol(&self) -> u8 {
        self.protocol
    }

    /// Its length from the IP header on, without Ethernet's padding: what an MTU limits.
    #[inline]
    pub fn total_len(&self) -> usize {
        self.payload.end
    }

    /// The source port and the destination port, if it has a TCP or UDP header.
    #[inline]
    pub fn ports(&self) -> Option<(u16, u16)> {
        if self.checksum_at.is_none() || !matches!(self.protocol, TCP | UDP) {
            return None;
        }
        let port = |at| u16::from_be_bytes(self.pair(self.payload.start + at));
        Some((port(0), port(2)))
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
    /// [`packet::finish_checksum`](crate::packet::finish_checksum) also takes tagged and multi-buffer packets.
    #[inline]
    pub fn finish_checksum(&mut self) -> bool {
        unfinished::finish_from_ip(self.bytes, std::iter::empty::<&mut [u8]>())
    }

    /// Computes the checksums from scratch. Of a fragment, only that of its IPv4 header.
    #[inline]
    pub fn write_checksums(&mut self) {
        if self.is_ipv4() {
            self.put(IPV4_CHECKSUM, [0; 2]);
            self.put(IPV4_CHECKSUM, self.header_sum().finish());
        }
        if let Some(at) = self.checksum_at
            && !self.is_fragment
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
        if self.is_fragment {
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
        self.addresses[0].is_ipv4()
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
        self.protocol == UDP && self.pair(at) == [0; 2]
    }

    fn header_sum(&self) -> Checksum {
        let header_len = usize::from(self.bytes[0] & 0x0f) * 4;
        Checksum::default().add(&self.bytes[..header_len])
    }

    fn payload_sum(&self) -> Checksum {
        let mut payload = &self.bytes[self.payload.clone()];
        if self.protocol == ICMP {
            // ICMP for IPv4 has no pseudo-header.
            return Checksum::default().add(payload);
        }
        if self.protocol == UDP
            && let &[_, _, _, _, high, low, ..] = payload
        {
            // UDP has a length of its own, which may be the shorter.
            let udp_len = usize::from(u16::from_be_bytes([high, low]));
            if (UDP_LEN..=payload.len()).contains(&udp_len) {
                payload = &payload[..udp_len];
            }
        }
        Checksum::between(self.addresses, self.protocol, payload.len()).add(payload)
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
        let checksum = if self.protocol == UDP { sum.finish_nonzero() } else { sum.finish() };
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
        self.addresses[end] = address;
        if self.is_ipv4() {
            self.adjust_header(change);
        }
        // ICMP for IPv4 has no pseudo-header.
        if self.protocol != ICMP {
            self.adjust_payload(change);
        }
        Ok(())
    }

    #[inline]
    fn set_port(&mut self, at: usize, port: u16) -> Result<()> {
        if self.ports().is_none() {
            return Err(NO_PORTS.error());
        }
        let change = self.replace(self.payload.start + at, port.to_be_bytes());
        self.adjust_payload(change);
        Ok(())
    }
}
