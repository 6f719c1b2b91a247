//! UDP datagrams in Ethernet frames, with or without VLAN tags. [`bare`] has the same calls for packets
//! that have no Ethernet header.

pub mod bare;
mod layout;

use std::net::{IpAddr, SocketAddr};

use etherparse::PacketBuilder;

use self::layout::UdpLayout;
use super::ip;
use crate::checksum::Checksum;
#[cfg(doc)]
use crate::error::ErrorKind;
use crate::error::{Error, Result};
use crate::umem::Packet;

pub(crate) const UDP_LEN: usize = 8;
/// Where the checksum is in the UDP header.
const CHECKSUM_OFFSET: usize = 6;
const HOP_LIMIT: u8 = 64;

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
/// gives it the right checksums. Its VLAN tags stay.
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
    UdpLayout::of(packet)?.reflect(packet)
}

/// Like [`reflect`], without verifying the old checksums. It is for a packet that you have verified or
/// changed yourself: a damaged one would go back with good checksums.
///
/// # Errors
///
/// As for [`reflect`], except for wrong checksums.
#[inline]
pub fn reflect_unchecked(packet: &mut [u8]) -> Result<()> {
    UdpLayout::of(packet)?.reflect_unchecked(packet)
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
    layout.reply(packet, payload_len, write)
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
    UdpLayout::of(packet)?.reply(packet, payload_len, write)
}
