//! Finding the parts of a UDP packet, and turning the packet around.

use std::net::SocketAddr;
use std::ops::Range;

use etherparse::{IpNumber, IpSlice, UdpSlice};

use super::{CHECKSUM_OFFSET, HOP_LIMIT, UDP_LEN};
use crate::checksum::Checksum;
use crate::error::{ErrorKind, Fixed, Result};
use crate::packet::ethernet::{self, swap_macs};
use crate::umem::Packet;

const IPV6_LEN: usize = 40;
/// Where the length is in the UDP header.
const LENGTH_OFFSET: usize = 4;

const NOT_UDP: Fixed = Fixed {
    kind: ErrorKind::Malformed,
    operation: "parse a UDP packet",
    reason: "it is not one whole UDP datagram in IPv4 or IPv6",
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

/// Where the parts of a UDP packet lie.
pub(super) struct UdpLayout {
    /// It is 0 if there is no Ethernet header.
    ip_start: usize,
    /// The source address, then the destination address.
    addresses: Range<usize>,
    /// The UDP header and payload.
    pub(super) udp: Range<usize>,
    pub(super) source: SocketAddr,
    pub(super) destination: SocketAddr,
}

impl UdpLayout {
    /// For an Ethernet frame.
    #[inline]
    pub(super) fn of(packet: &[u8]) -> Result<Self> {
        let ip_start = ethernet::find_ip(packet).ok_or_else(|| NOT_UDP.error())?;
        Self::find(packet, ip_start).ok_or_else(|| NOT_UDP.error())
    }

    #[inline]
    pub(super) fn of_bare(packet: &[u8]) -> Result<Self> {
        Self::find(packet, 0).ok_or_else(|| NOT_UDP.error())
    }

    #[inline]
    fn find(packet: &[u8], ip_start: usize) -> Option<Self> {
        let ip = IpSlice::from_slice(packet.get(ip_start..)?).ok()?;
        let addresses = match &ip {
            IpSlice::Ipv4(_) => ip_start + 12..ip_start + 20,
            IpSlice::Ipv6(_) => ip_start + 8..ip_start + IPV6_LEN,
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
            ip_start,
            addresses,
            udp: start..start + udp.slice().len(),
            source: (ip.source_addr(), udp.source_port()).into(),
            destination: (ip.destination_addr(), udp.destination_port()).into(),
        })
    }

    pub(super) fn payload(&self) -> Range<usize> {
        self.udp.start + UDP_LEN..self.udp.end
    }

    #[inline]
    pub(super) fn pseudo_header(&self, packet: &[u8]) -> Checksum {
        Checksum::pseudo_header(&packet[self.addresses.clone()], IpNumber::UDP.0, self.udp.len())
    }

    #[inline]
    fn ipv4_header(&self, packet: &[u8]) -> Range<usize> {
        self.ip_start..self.ip_start + usize::from(packet[self.ip_start] & 0x0f) * 4
    }

    /// Fails if a checksum shows that the packet is damaged.
    #[inline]
    pub(super) fn verify(&self, packet: &[u8]) -> Result<UdpChecksum> {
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

    #[inline]
    pub(super) fn reflect(&self, packet: &mut [u8]) -> Result<()> {
        let checksum = self.verify(packet)?;
        self.reverse(packet)?;
        self.write_ipv4_checksum(packet);
        // Swapping the addresses and the ports leaves their sum as it was.
        if checksum == UdpChecksum::Missing {
            self.write_udp_checksum(packet);
        }
        Ok(())
    }

    #[inline]
    pub(super) fn reflect_unchecked(&self, packet: &mut [u8]) -> Result<()> {
        self.reverse(packet)?;
        self.write_ipv4_checksum(packet);
        self.write_udp_checksum(packet);
        Ok(())
    }

    #[inline]
    pub(super) fn reply(
        mut self,
        packet: &mut Packet<'_>,
        payload_len: usize,
        write: impl FnOnce(&mut [u8]),
    ) -> Result<()> {
        let old_len = packet.len();
        let old_end = self.udp.end;
        let end = self.payload().start.saturating_add(payload_len);
        let ip_len = u16::try_from(end - self.ip_start).map_err(|_| TOO_LONG.error())?;
        // Growing and `reverse` can both fail, so nothing is cut off until both have succeeded.
        packet.resize(end.max(old_len))?;
        if let Err(error) = self.reverse(packet) {
            packet.resize(old_len)?;
            return Err(error);
        }
        // Ethernet padding must not show up in a longer payload.
        packet[old_end..old_len].fill(0);
        packet.resize(end)?;

        self.udp.end = end;
        let udp_len = self.udp.len() as u16;
        // The length in an IPv4 header counts that header, and the length in an IPv6 header does not.
        let (offset, len) = if self.source.is_ipv4() { (2, ip_len) } else { (4, udp_len) };
        packet[self.ip_start + offset..][..2].copy_from_slice(&len.to_be_bytes());
        packet[self.udp.start + LENGTH_OFFSET..][..2].copy_from_slice(&udp_len.to_be_bytes());
        write(&mut packet[self.payload()]);
        self.write_ipv4_checksum(packet);
        self.write_udp_checksum(packet);
        Ok(())
    }

    /// Swaps both ends' addresses and ports, and resets the hop limit. An error changes nothing.
    #[inline]
    fn reverse(&self, packet: &mut [u8]) -> Result<()> {
        let has_macs = self.ip_start > 0;
        let has_group_mac = has_macs && ethernet::has_group_address(packet);
        let has_group_ip = self.source.ip().is_multicast() || self.destination.ip().is_multicast();
        let has_options = self.addresses.end != self.udp.start;
        if has_group_mac || has_group_ip || has_options {
            return Err(UNANSWERABLE.error());
        }
        let swap_halves = |pair: &mut [u8]| {
            let (first, second) = pair.split_at_mut(pair.len() / 2);
            first.swap_with_slice(second);
        };
        if has_macs {
            swap_macs(packet);
        }
        swap_halves(&mut packet[self.addresses.clone()]);
        swap_halves(&mut packet[self.udp.start..][..4]);
        let hop_limit_offset = if self.source.is_ipv4() { 8 } else { 7 };
        packet[self.ip_start + hop_limit_offset] = HOP_LIMIT;
        Ok(())
    }
}

/// What the checksum field of an intact datagram holds.
#[derive(PartialEq)]
pub(super) enum UdpChecksum {
    Right,
    /// The sender gave none, or left it for a NIC to finish, as it does on veth and virtio-net.
    Missing,
}
