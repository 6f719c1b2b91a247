//! Checksums that a sender on the same machine left for a NIC to finish.
//!
//! Such a checksum field holds just the sum of the pseudo-header. Nothing else marks it for XDP.

use std::ops::{DerefMut, Range};

use etherparse::{IpNumber, LaxIpSlice, UdpHeader};

use super::ethernet::{ETHERNET_LEN, MACS_LEN, find_ip_at, number_at};
use crate::checksum::Checksum;

/// What GRE and Geneve call an Ethernet frame.
const BRIDGED_ETHERNET: u16 = 0x6558;
/// The assigned port, and the one that Linux uses by default.
const VXLAN_PORTS: [u16; 2] = [4789, 8472];
const GENEVE_PORT: u16 = 6081;

/// Where an unfinished checksum is, from the start of the packet.
struct Unfinished {
    /// The TCP or UDP header and its payload.
    segment: Range<usize>,
    field: usize,
}

/// Finishes a TCP or UDP checksum that its sender left for a NIC, and says whether there was one. Any
/// other checksum stays as it is, so a damaged packet stays damaged.
///
/// Call it on each packet that you forward from an interface with
/// [unfinished checksums](crate::Device::has_unfinished_checksums), or the next host discards the
/// packet. `pieces` are those of one Ethernet frame, with all headers in the first. It looks behind
/// VLAN tags, and into IP in IP, GRE, and VXLAN and Geneve on their usual ports.
///
/// # Examples
///
/// ```
/// # let mut batch = xskit::Umem::builder().frames(8).build()?.batch(8);
/// for pieces in batch.packets_mut() {
///     xskit::packet::finish_checksum(pieces);
/// }
///
/// // A packet in one piece:
/// let mut arp = [&[0xff; 12][..], &[0x08, 0x06], &[0; 28]].concat();
/// assert!(!xskit::packet::finish_checksum([&mut arp[..]]));
/// # Ok::<(), xskit::Error>(())
/// ```
pub fn finish_checksum(pieces: impl IntoIterator<Item: DerefMut<Target = [u8]>>) -> bool {
    let mut pieces = pieces.into_iter();
    let Some(mut first) = pieces.next() else { return false };
    let Some(ip_start) = find_ip(&first, BRIDGED_ETHERNET, 0) else { return false };
    finish_from_ip(&mut first[ip_start..], pieces)
}

/// `first` starts at the IP header, and `later` are the packet's other pieces.
pub(super) fn finish_from_ip(
    first: &mut [u8],
    later: impl Iterator<Item: DerefMut<Target = [u8]>>,
) -> bool {
    let Some(Unfinished { segment, field }) = find_unfinished(first) else { return false };
    let mut summed_to = segment.end.min(first.len());
    let mut sum = Checksum::default().add(&first[segment.start..summed_to]);
    for piece in later {
        let len = piece.len().min(segment.end - summed_to);
        sum = sum.add_at(summed_to - segment.start, &piece[..len]);
        summed_to += len;
    }
    if summed_to < segment.end {
        return false;
    }
    first[field..][..2].copy_from_slice(&sum.finish_nonzero());
    true
}

/// The kernel leaves one checksum of a packet unfinished. In a tunnel that is the innermost, and
/// those around it are already what they must be once it is finished.
fn find_unfinished(packet: &[u8]) -> Option<Unfinished> {
    let mut innermost = None;
    let mut next_ip = Some(0);
    while let Some(layer) = next_ip.and_then(|start| IpLayer::read(packet, start)) {
        next_ip = find_tunnelled_ip(packet, layer.protocol, layer.payload.start);
        innermost = layer.unfinished(packet).or(innermost);
    }
    innermost
}

/// One IP header of a packet, which a tunnel has several of.
struct IpLayer<'a> {
    /// The source, then the destination.
    addresses: &'a [u8],
    protocol: IpNumber,
    /// It may reach into later pieces.
    payload: Range<usize>,
}

impl<'a> IpLayer<'a> {
    /// `None` for a fragment too, whose checksum is finished before it is cut up.
    fn read(packet: &'a [u8], start: usize) -> Option<Self> {
        let header = packet.get(start..)?;
        let (ip, None) = LaxIpSlice::from_slice(header).ok()? else { return None };
        let carried = ip.payload();
        if carried.fragmented {
            return None;
        }
        let (addresses, len) = match &ip {
            LaxIpSlice::Ipv4(v4) => (&header[12..20], usize::from(v4.header().total_len())),
            LaxIpSlice::Ipv6(v6) => {
                (&header[8..40], 40 + usize::from(v6.header().payload_length()))
            }
        };
        let payload_start = carried.payload.as_ptr().addr() - packet.as_ptr().addr();
        Some(Self { addresses, protocol: carried.ip_number, payload: payload_start..start + len })
    }

    /// The checksum of what it carries, if that holds just the sum of the pseudo-header.
    fn unfinished(self, packet: &[u8]) -> Option<Unfinished> {
        let field = match self.protocol {
            IpNumber::TCP => self.payload.start + 16,
            IpNumber::UDP => self.payload.start + 6,
            _ => return None,
        };
        let seed = Checksum::pseudo_header(self.addresses, self.protocol.0, self.payload.len());
        if field + 2 > self.payload.end || packet.get(field..field + 2)? != seed.folded() {
            return None;
        }
        Some(Unfinished { segment: self.payload, field })
    }
}

/// Where the inner IP header is, if the header of `protocol` at `start` is a tunnel's.
fn find_tunnelled_ip(packet: &[u8], protocol: IpNumber, start: usize) -> Option<usize> {
    match protocol {
        IpNumber::IPV4 | IpNumber::IPV6 => Some(start),
        IpNumber::GRE => {
            // A checksum, a key and a sequence number take four bytes each.
            let optional_fields = (packet.get(start)? & 0xb0).count_ones() as usize;
            find_ip(packet, number_at(packet, start + 2)?, start + 4 + 4 * optional_fields)
        }
        IpNumber::UDP => {
            let port = number_at(packet, start + 2)?;
            let tunnel = start + UdpHeader::LEN;
            if VXLAN_PORTS.contains(&port) {
                find_ip(packet, BRIDGED_ETHERNET, tunnel + 8)
            } else if port == GENEVE_PORT {
                let options_len = 4 * usize::from(packet.get(tunnel)? & 0x3f);
                find_ip(packet, number_at(packet, tunnel + 2)?, tunnel + 8 + options_len)
            } else {
                None
            }
        }
        _ => None,
    }
}

/// Skips any Ethernet header and VLAN tags. `ether_type` says what is at `start`.
fn find_ip(packet: &[u8], ether_type: u16, start: usize) -> Option<usize> {
    if ether_type == BRIDGED_ETHERNET {
        return find_ip_at(packet, number_at(packet, start + MACS_LEN)?, start + ETHERNET_LEN);
    }
    find_ip_at(packet, ether_type, start)
}
