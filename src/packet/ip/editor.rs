//! Changing an IP packet in place.

use std::net::IpAddr;
use std::ops::Range;

use etherparse::{IpSlice, Ipv6ExtensionSlice};

use super::header::{MIXED_FAMILIES, TCP, UDP};
use crate::checksum::Checksum;
use crate::error::{ErrorKind, Fixed, Result};
use crate::packet::ethernet::ETHERNET_LEN;
use crate::packet::unfinished;

const ICMP: u8 = 1;
const ICMPV6: u8 = 58;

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
        let is_first = match (&ethernet[12..], &ip) {
            ([0x08, 0x00], IpSlice::Ipv4(v4)) => v4.header().fragments_offset().value() == 0,
            ([0x86, 0xdd], IpSlice::Ipv6(v6)) => {
                v6.extensions().clone().into_iter().try_fold(true, |is_first, header| {
                    match header {
                        // The checksum covers the last address of the route, not that of the header.
                        Ipv6ExtensionSlice::Routing(_) => None,
                        Ipv6ExtensionSlice::Fragment(it) => Some(it.fragment_offset().value() == 0),
                        _ => Some(is_first),
                    }
                })?
            }
            _ => return None,
        };
        let (addresses, carried) = ([ip.source_addr(), ip.destination_addr()], ip.payload());
        let start = carried.payload.as_ptr().addr() - bytes.as_ptr().addr();
        let (payload, protocol) = (start..start + carried.payload.len(), carried.ip_number.0);
        let checksum_at = match (protocol, addresses[0].is_ipv4()) {
            _ if !is_first => None,
            (TCP, _) => Some(start + 16),
            (UDP, _) => Some(start + 6),
            (ICMP, true) | (ICMPV6, false) => Some(start + 2),
            _ => None,
        };
        let is_fragment = carried.fragmented;
        let is_whole = checksum_at.is_none_or(|at| at + 2 <= payload.end);
        is_whole.then_some(Self { bytes, addresses, protocol, payload, checksum_at, is_fragment })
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
        self.checksum_at.filter(|_| matches!(self.protocol, TCP | UDP))?;
        let port = |at| u16::from_be_bytes(self.pair(self.payload.start + at));
        Some((port(0), port(2)))
    }

    /// Its TTL or hop limit.
    #[inline]
    pub fn ttl(&self) -> u8 {
        self.bytes[if self.is_ipv4() { 8 } else { 7 }]
    }

    /// Changes the TTL or hop limit.
    #[inline]
    pub fn set_ttl(&mut self, ttl: u8) {
        if self.is_ipv4() {
            let change = self.replace(8, [ttl, self.bytes[9]]);
            self.adjust_header(change);
        } else {
            self.bytes[7] = ttl;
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
            self.put(10, [0; 2]);
            self.put(10, self.header_sum().finish());
        }
        if let Some(at) = self.checksum_at.filter(|_| !self.is_fragment) {
            self.put(at, [0; 2]);
            self.put_payload_sum(at, self.payload_sum());
        }
    }

    /// Whether the checksums that [`write_checksums`](Self::write_checksums) writes are right. UDP over
    /// IPv4 may have none.
    #[inline]
    pub fn has_valid_checksums(&self) -> bool {
        let is_valid = |at| match self.lacks_checksum(at) {
            true => self.is_ipv4(),
            false => self.payload_sum().is_valid(),
        };
        (!self.is_ipv4() || self.header_sum().is_valid())
            && (self.is_fragment || self.checksum_at.is_none_or(is_valid))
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
        Checksum::default().add(&self.bytes[..usize::from(self.bytes[0] & 0x0f) * 4])
    }

    fn payload_sum(&self) -> Checksum {
        let mut payload = &self.bytes[self.payload.clone()];
        if let (UDP, [_, _, _, _, high, low, ..]) = (self.protocol, payload) {
            // UDP has a length of its own, which may be the shorter.
            let own = payload.get(..u16::from_be_bytes([*high, *low]).into());
            payload = own.filter(|own| own.len() >= 8).unwrap_or(payload);
        }
        let pseudo = Checksum::between(self.addresses, self.protocol, payload.len());
        if self.protocol == ICMP { Checksum::default() } else { pseudo }.add(payload)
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
        self.put(10, change.add(&self.pair(10).map(|byte| !byte)).finish());
    }

    #[inline]
    fn adjust_payload(&mut self, change: Checksum) {
        if let Some(at) = self.checksum_at.filter(|&at| !self.lacks_checksum(at)) {
            self.put_payload_sum(at, change.add(&self.pair(at).map(|byte| !byte)));
        }
    }

    #[inline]
    fn put_payload_sum(&mut self, at: usize, sum: Checksum) {
        self.put(at, if self.protocol == UDP { sum.finish_nonzero() } else { sum.finish() });
    }

    #[inline]
    fn set_address(&mut self, end: usize, address: IpAddr) -> Result<()> {
        let change = match (address, self.is_ipv4()) {
            (IpAddr::V4(v4), true) => self.replace(12 + 4 * end, v4.octets()),
            (IpAddr::V6(v6), false) => self.replace(8 + 16 * end, v6.octets()),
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
        self.ports().ok_or_else(|| NO_PORTS.error())?;
        let change = self.replace(self.payload.start + at, port.to_be_bytes());
        self.adjust_payload(change);
        Ok(())
    }
}
