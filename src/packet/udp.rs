//! UDP datagrams in Ethernet frames.

use std::net::{IpAddr, SocketAddr};
use std::ops::Range;

use etherparse::{EtherType, IpNumber, IpSlice, PacketBuilder, UdpSlice};

use super::ethernet::{ETHERNET_LEN, swap_macs};
use super::ip;
use crate::checksum::Checksum;
use crate::error::{Error, ErrorKind, Fixed, Result};
use crate::umem::Packet;

const IPV6_LEN: usize = 40;
pub(crate) const UDP_LEN: usize = 8;
/// Where two fields of the UDP header are.
const LENGTH_OFFSET: usize = 4;
const CHECKSUM_OFFSET: usize = 6;
const HOP_LIMIT: u8 = 64;

const NOT_UDP: Fixed = Fixed {
    kind: ErrorKind::Malformed,
    operation: "parse a UDP packet",
    reason: "it is not one whole UDP datagram in untagged Ethernet and IPv4 or IPv6",
    remedy: "drop it",
};

const UNANSWERABLE: Fixed = Fixed {
    kind: ErrorKind::Malformed,
    operation: "reflect a UDP packet",
    reason: "it has a group address, IPv4 options or IPv6 extension headers, which do not reverse",
    remedy: "drop it, or build the answer anew",
};

const DAMAGED: Fixed = Fixed {
    kind: ErrorKind::Malformed,
    operation: "reflect a UDP packet",
    reason: "its IPv4 or UDP checksum is wrong",
    remedy: "drop it; if you changed the packet yourself, use `reflect_unchecked` or `reply_unchecked`",
};

const TOO_LONG: Fixed = Fixed {
    kind: ErrorKind::InvalidLength,
    operation: "resize a UDP payload",
    reason: "the packet would pass 65,535 bytes",
    remedy: "use a shorter payload",
};

/// One end of a UDP flow.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub struct Endpoint {
    /// The Ethernet address: the host's own, or that of the router towards it.
    pub mac: [u8; 6],
    /// The IP address and port.
    pub address: SocketAddr,
}

/// Builds a whole Ethernet frame that carries `payload`, with its checksums. This allocates: it is
/// for [templates](crate::umem::UmemBuilder::template) and tests.
///
/// # Errors
///
/// [`ErrorKind::InvalidInput`] if the two addresses are of
/// different families, or the payload does not fit a datagram.
///
/// # Examples
///
/// ```
/// use xskit::packet::udp::{self, Endpoint};
///
/// let client = Endpoint { mac: [2, 0, 0, 0, 0, 1], address: "192.0.2.1:5000".parse()? };
/// let server = Endpoint { mac: [2, 0, 0, 0, 0, 2], address: "192.0.2.2:7".parse()? };
/// let packet = udp::build(client, server, b"ping")?;
/// assert_eq!(packet.len(), 14 + 20 + 8 + 4);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn build(from: Endpoint, to: Endpoint, payload: &[u8]) -> Result<Vec<u8>> {
    const OPERATION: &str = "build a UDP packet";
    let ethernet = PacketBuilder::ethernet2(from.mac, to.mac);
    let ip = match (from.address, to.address) {
        (SocketAddr::V4(source), SocketAddr::V4(destination)) => {
            ethernet.ipv4(source.ip().octets(), destination.ip().octets(), HOP_LIMIT)
        }
        (SocketAddr::V6(source), SocketAddr::V6(destination)) => {
            ethernet.ipv6(source.ip().octets(), destination.ip().octets(), HOP_LIMIT)
        }
        (source, destination) => {
            let reason = format!("{source} and {destination} are of different families");
            return Err(Error::invalid(OPERATION, reason, "use IPv4 or IPv6 for both"));
        }
    };
    let mut packet = Vec::new();
    ip.udp(from.address.port(), to.address.port())
        .write(&mut packet, payload)
        .map_err(|error| Error::invalid(OPERATION, error.to_string(), "use a shorter payload"))?;
    Ok(packet)
}

/// Puts a UDP header before the payload in `packet`, with the checksum for these two addresses. The
/// [module above](super) has an example.
///
/// # Errors
///
/// [`ErrorKind::InvalidInput`] if the addresses are of different families, or
/// [`ErrorKind::InvalidLength`] if the packet lacks the headroom or is too long. It is then unchanged.
#[inline]
pub fn prepend(packet: &mut Packet<'_>, source: SocketAddr, destination: SocketAddr) -> Result<()> {
    if source.is_ipv4() != destination.is_ipv4() {
        return Err(ip::MIXED_FAMILIES.error());
    }
    if packet.len() + UDP_LEN > u16::MAX.into() {
        return Err(ip::TOO_LONG.error());
    }
    packet.grow_front(UDP_LEN)?;
    write_header(packet, [source.ip(), destination.ip()], [source.port(), destination.port()]);
    Ok(())
}

/// Fills the front of `datagram`, which has its payload in place. Each pair has the source first.
#[inline]
pub(crate) fn write_header(datagram: &mut [u8], addresses: [IpAddr; 2], [from, to]: [u16; 2]) {
    let len = datagram.len() as u16;
    let (header, payload) = datagram.split_at_mut(UDP_LEN);
    let pseudo = Checksum::between(addresses, ip::UDP, len.into());
    let sum = pseudo.add_number(from).add_number(to).add_number(len).add(payload);
    let fields = [from.to_be_bytes(), to.to_be_bytes(), len.to_be_bytes(), sum.finish_nonzero()];
    header.copy_from_slice(fields.as_flattened());
}

/// The addresses and payload of a UDP packet.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub struct Parsed<'a> {
    /// Who sent it.
    pub source: Endpoint,
    /// Whom it is for.
    pub destination: Endpoint,
    /// What it carries, without any Ethernet padding.
    pub payload: &'a [u8],
}

/// Where the parts of a UDP packet lie.
struct UdpLayout {
    /// The source address, then the destination address.
    addresses: Range<usize>,
    /// The UDP header and payload.
    udp: Range<usize>,
    source: SocketAddr,
    destination: SocketAddr,
}

impl UdpLayout {
    #[inline]
    fn of(packet: &[u8]) -> Result<Self> {
        Self::find(packet).ok_or_else(|| NOT_UDP.error())
    }

    #[inline]
    fn find(packet: &[u8]) -> Option<Self> {
        let (ethernet, rest) = packet.split_first_chunk::<ETHERNET_LEN>()?;
        let ip = IpSlice::from_slice(rest).ok()?;
        let ether_type = EtherType(u16::from_be_bytes([ethernet[12], ethernet[13]]));
        let addresses = match (ether_type, &ip) {
            (EtherType::IPV4, IpSlice::Ipv4(_)) => ETHERNET_LEN + 12..ETHERNET_LEN + 20,
            (EtherType::IPV6, IpSlice::Ipv6(_)) => ETHERNET_LEN + 8..ETHERNET_LEN + IPV6_LEN,
            _ => return None,
        };
        let carried = ip.payload();
        if carried.ip_number != IpNumber::UDP || carried.fragmented {
            return None;
        }
        let udp = UdpSlice::from_slice(carried.payload).ok()?;
        let start = carried.payload.as_ptr().addr() - packet.as_ptr().addr();
        if usize::from(udp.length()) < UDP_LEN {
            return None;
        }
        Some(Self {
            addresses,
            udp: start..start + udp.slice().len(),
            source: (ip.source_addr(), udp.source_port()).into(),
            destination: (ip.destination_addr(), udp.destination_port()).into(),
        })
    }

    fn payload(&self) -> Range<usize> {
        self.udp.start + UDP_LEN..self.udp.end
    }

    #[inline]
    fn pseudo_header(&self, packet: &[u8]) -> Checksum {
        Checksum::pseudo_header(&packet[self.addresses.clone()], IpNumber::UDP.0, self.udp.len())
    }

    #[inline]
    fn ipv4_header(&self, packet: &[u8]) -> Range<usize> {
        ETHERNET_LEN..ETHERNET_LEN + usize::from(packet[ETHERNET_LEN] & 0x0f) * 4
    }

    /// Fails if a checksum shows that the packet is damaged.
    #[inline]
    fn verify(&self, packet: &[u8]) -> Result<UdpChecksum> {
        let is_ipv4 = self.source.is_ipv4();
        if is_ipv4 && !Checksum::default().add(&packet[self.ipv4_header(packet)]).is_valid() {
            return Err(DAMAGED.error());
        }
        let field = &packet[self.udp.start + CHECKSUM_OFFSET..][..2];
        let pseudo_header = self.pseudo_header(packet);
        if field == [0, 0] {
            // Only IPv4 allows a datagram without a checksum.
            if is_ipv4 { Ok(UdpChecksum::Missing) } else { Err(DAMAGED.error()) }
        } else if field == pseudo_header.folded() {
            // The sender left it for a NIC to finish.
            Ok(UdpChecksum::Missing)
        } else if pseudo_header.add(&packet[self.udp.clone()]).is_valid() {
            Ok(UdpChecksum::Right)
        } else {
            Err(DAMAGED.error())
        }
    }

    #[inline]
    fn write_ipv4_checksum(&self, packet: &mut [u8]) {
        if self.source.is_ipv4() {
            let header = self.ipv4_header(packet);
            let header = &mut packet[header];
            header[10..12].fill(0);
            let sum = Checksum::default().add(header).finish();
            header[10..12].copy_from_slice(&sum);
        }
    }

    #[inline]
    fn write_udp_checksum(&self, packet: &mut [u8]) {
        packet[self.udp.start + CHECKSUM_OFFSET..][..2].fill(0);
        let sum = self.pseudo_header(packet).add(&packet[self.udp.clone()]).finish_nonzero();
        packet[self.udp.start + CHECKSUM_OFFSET..][..2].copy_from_slice(&sum);
    }
}

/// What the checksum field of an intact datagram holds.
#[derive(PartialEq)]
enum UdpChecksum {
    Right,
    /// The sender gave none, or left it for a NIC to finish, as it does on veth and virtio-net.
    Missing,
}

/// Reads the headers of a UDP packet. It does not verify checksums.
///
/// # Errors
///
/// [`ErrorKind::Malformed`] for anything else, and for a fragment or a packet cut short.
///
/// # Examples
///
/// ```
/// use xskit::packet::udp::{self, Endpoint};
///
/// # let client = Endpoint { mac: [2, 0, 0, 0, 0, 1], address: "192.0.2.1:5000".parse()? };
/// # let server = Endpoint { mac: [2, 0, 0, 0, 0, 2], address: "192.0.2.2:7".parse()? };
/// let packet = udp::build(client, server, b"ping")?;
/// let parsed = udp::parse(&packet)?;
/// assert_eq!((parsed.source, parsed.payload), (client, &b"ping"[..]));
/// assert!(udp::parse(&packet[..30]).is_err());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[inline]
pub fn parse(packet: &[u8]) -> Result<Parsed<'_>> {
    let layout = UdpLayout::of(packet)?;
    let mac = |at: usize| std::array::from_fn(|index| packet[at + index]);
    Ok(Parsed {
        source: Endpoint { mac: mac(6), address: layout.source },
        destination: Endpoint { mac: mac(0), address: layout.destination },
        payload: &packet[layout.payload()],
    })
}

/// Has the UDP checksum of `packet` filled in when it is sent; see [`Packet::request_checksum`]. The
/// addresses and the length must be final, and the payload may still change.
///
/// # Errors
///
/// As for [`parse`] and [`Packet::request_checksum`]. The packet is unchanged.
///
/// # Examples
///
/// ```
/// use xskit::packet::udp::{self, Endpoint};
///
/// # let client = Endpoint { mac: [2, 0, 0, 0, 0, 1], address: "192.0.2.1:5000".parse()? };
/// # let server = Endpoint { mac: [2, 0, 0, 0, 0, 2], address: "192.0.2.2:7".parse()? };
/// let mut batch = xskit::Umem::builder().frames(8).tx_metadata(true).build()?.batch(8);
/// batch.push(&udp::build(client, server, b"count 0")?)?;
/// for mut packet in &mut batch {
///     udp::request_checksum(&mut packet)?;
///     // The checksum will cover this change too.
///     *packet.last_mut().unwrap() = b'1';
/// }
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn request_checksum(packet: &mut Packet<'_>) -> Result<()> {
    let layout = UdpLayout::of(packet)?;
    packet.request_checksum(layout.udp.start, CHECKSUM_OFFSET)?;
    let seed = layout.pseudo_header(packet).folded();
    packet[layout.udp.start + CHECKSUM_OFFSET..][..2].copy_from_slice(&seed);
    Ok(())
}

/// Turns a UDP packet into its own answer: swaps the addresses and ports, resets the hop limit, and
/// gives it the right checksums.
///
/// It refuses a damaged packet, as the kernel would. A checksum that a sender on veth or virtio-net
/// left unfinished is no damage. It answers for any destination, so use a filter that takes only the
/// host's own addresses, such as [`Filter::udp_to`](crate::Filter::udp_to).
///
/// # Errors
///
/// [`ErrorKind::Malformed`] as for [`parse`], and for a packet with a wrong checksum, to or from a
/// multicast or broadcast address, or with IPv4 options or IPv6 extension headers. The packet is
/// unchanged.
///
/// # Examples
///
/// ```
/// use xskit::packet::udp::{self, Endpoint};
///
/// # let client = Endpoint { mac: [2, 0, 0, 0, 0, 1], address: "192.0.2.1:5000".parse()? };
/// # let server = Endpoint { mac: [2, 0, 0, 0, 0, 2], address: "192.0.2.2:7".parse()? };
/// let mut packet = udp::build(client, server, b"ping")?;
/// udp::reflect(&mut packet)?;
/// assert_eq!(packet, udp::build(server, client, b"ping")?);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[inline]
pub fn reflect(packet: &mut [u8]) -> Result<()> {
    let layout = UdpLayout::of(packet)?;
    let checksum = layout.verify(packet)?;
    reverse(&layout, packet)?;
    layout.write_ipv4_checksum(packet);
    // Swapping the addresses and the ports leaves their sum as it was.
    if checksum == UdpChecksum::Missing {
        layout.write_udp_checksum(packet);
    }
    Ok(())
}

/// Like [`reflect`], without verifying the old checksums. It is for a packet that you have verified or
/// changed yourself: a damaged one would go back with good checksums.
///
/// # Errors
///
/// As for [`reflect`], except for wrong checksums.
#[inline]
pub fn reflect_unchecked(packet: &mut [u8]) -> Result<()> {
    let layout = UdpLayout::of(packet)?;
    reverse(&layout, packet)?;
    layout.write_ipv4_checksum(packet);
    layout.write_udp_checksum(packet);
    Ok(())
}

/// Like [`reflect`], with another payload: `write` gets `payload_len` bytes, which start with the
/// old payload as far as it fits and are zero after it.
///
/// # Errors
///
/// As for [`reflect`], or [`ErrorKind::InvalidLength`] if the answer does not fit the frame. The
/// packet is unchanged.
///
/// # Examples
///
/// ```
/// use xskit::packet::udp::{self, Endpoint};
///
/// # let client = Endpoint { mac: [2, 0, 0, 0, 0, 1], address: "192.0.2.1:5000".parse()? };
/// # let server = Endpoint { mac: [2, 0, 0, 0, 0, 2], address: "192.0.2.2:7".parse()? };
/// let mut batch = xskit::Umem::builder().frames(8).build()?.batch(8);
/// batch.push(&udp::build(client, server, b"time?")?)?;
/// // Answers each packet in its own frame, and drops those that are not UDP.
/// batch.retain_mut(|packet| udp::reply(packet, 4, |payload| payload.copy_from_slice(b"noon")).is_ok());
/// assert_eq!(batch.get(0).unwrap(), udp::build(server, client, b"noon")?);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[inline]
pub fn reply(
    packet: &mut Packet<'_>,
    payload_len: usize,
    write: impl FnOnce(&mut [u8]),
) -> Result<()> {
    let layout = UdpLayout::of(packet)?;
    layout.verify(packet)?;
    write_reply(layout, packet, payload_len, write)
}

/// Like [`reply`], without verifying the old checksums, which saves reading the old payload. It is for
/// a packet that you have verified or changed yourself.
///
/// # Errors
///
/// As for [`reply`], except for wrong checksums.
#[inline]
pub fn reply_unchecked(
    packet: &mut Packet<'_>,
    payload_len: usize,
    write: impl FnOnce(&mut [u8]),
) -> Result<()> {
    write_reply(UdpLayout::of(packet)?, packet, payload_len, write)
}

#[inline]
fn write_reply(
    mut layout: UdpLayout,
    packet: &mut Packet<'_>,
    payload_len: usize,
    write: impl FnOnce(&mut [u8]),
) -> Result<()> {
    let old_len = packet.len();
    let old_end = layout.udp.end;
    let end = layout.payload().start.saturating_add(payload_len);
    let ip_len = u16::try_from(end - ETHERNET_LEN).map_err(|_| TOO_LONG.error())?;
    // Growing and `reverse` can both fail, so nothing is cut off until both have succeeded.
    packet.resize(end.max(old_len))?;
    if let Err(error) = reverse(&layout, packet) {
        packet.resize(old_len)?;
        return Err(error);
    }
    // Ethernet padding must not show up in a longer payload.
    packet[old_end..old_len].fill(0);
    packet.resize(end)?;

    layout.udp.end = end;
    let udp_len = layout.udp.len() as u16;
    // The length in an IPv4 header counts that header, and the length in an IPv6 header does not.
    let (offset, len) = if layout.source.is_ipv4() { (2, ip_len) } else { (4, udp_len) };
    packet[ETHERNET_LEN + offset..][..2].copy_from_slice(&len.to_be_bytes());
    packet[layout.udp.start + LENGTH_OFFSET..][..2].copy_from_slice(&udp_len.to_be_bytes());
    write(&mut packet[layout.payload()]);
    layout.write_ipv4_checksum(packet);
    layout.write_udp_checksum(packet);
    Ok(())
}

/// Swaps both ends' addresses and ports, and resets the hop limit. An error changes nothing.
#[inline]
fn reverse(layout: &UdpLayout, packet: &mut [u8]) -> Result<()> {
    let has_group_mac = (packet[0] | packet[6]) & 1 == 1;
    let has_group_ip = layout.source.ip().is_multicast() || layout.destination.ip().is_multicast();
    let has_options = layout.addresses.end != layout.udp.start;
    if has_group_mac || has_group_ip || has_options {
        return Err(UNANSWERABLE.error());
    }
    let swap_halves = |pair: &mut [u8]| {
        let (first, second) = pair.split_at_mut(pair.len() / 2);
        first.swap_with_slice(second);
    };
    swap_macs(packet);
    swap_halves(&mut packet[layout.addresses.clone()]);
    swap_halves(&mut packet[layout.udp.start..][..4]);
    let hop_limit_offset = if layout.source.is_ipv4() { 8 } else { 7 };
    packet[ETHERNET_LEN + hop_limit_offset] = HOP_LIMIT;
    Ok(())
}
