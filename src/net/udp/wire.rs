//! Reading and writing the headers of a plain datagram. The filter leaves VLAN tags, IP options and
//! fragments to the kernel, so every field has a fixed place.

use std::ops::Range;

use super::addressing::Mapped;
use crate::checksum::Checksum;
use crate::packet::ip::{self, UDP};
use crate::packet::udp::UDP_LEN;
use crate::packet::{ETHERNET_LEN, ethernet_header};

const IPV4_LEN: usize = 20;
const IPV6_LEN: usize = 40;
const IPV4_HEADERS: usize = ETHERNET_LEN + IPV4_LEN + UDP_LEN;
const IPV6_HEADERS: usize = ETHERNET_LEN + IPV6_LEN + UDP_LEN;

/// Why a packet is dropped.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum BadPacket {
    Malformed,
    BadChecksum,
}

#[inline(always)]
fn array<const LEN: usize>(bytes: &[u8], at: usize) -> [u8; LEN] {
    let mut array = [0; LEN];
    array.copy_from_slice(&bytes[at..at + LEN]);
    array
}

#[inline(always)]
fn number(bytes: &[u8], at: usize) -> u16 {
    u16::from_be_bytes(array(bytes, at))
}

/// What the headers of a packet say, whether or not it is intact.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Headers {
    pub(super) is_ipv4: bool,
    pub(super) source: Mapped,
    pub(super) destination: Mapped,
    pub(super) source_port: u16,
    pub(super) destination_port: u16,
    /// The type of service or the traffic class.
    pub(super) class: u8,
    pub(super) ttl: u8,
}

impl Headers {
    /// `None` if the packet is too short, or is not IP.
    #[inline(always)]
    pub(super) fn read(packet: &[u8]) -> Option<Self> {
        let front = packet.first_chunk::<IPV4_HEADERS>()?;
        let ip = &front[ETHERNET_LEN..];
        match number(front, 12) {
            0x0800 => Some(Self {
                is_ipv4: true,
                source: Mapped::of_ipv4(u32::from_be_bytes(array(ip, 12))),
                destination: Mapped::of_ipv4(u32::from_be_bytes(array(ip, 16))),
                source_port: number(ip, IPV4_LEN),
                destination_port: number(ip, IPV4_LEN + 2),
                class: ip[1],
                ttl: ip[8],
            }),
            0x86dd => {
                let ip = &packet.first_chunk::<IPV6_HEADERS>()?[ETHERNET_LEN..];
                Some(Self {
                    is_ipv4: false,
                    source: Mapped(u128::from_be_bytes(array(ip, 8))),
                    destination: Mapped(u128::from_be_bytes(array(ip, 24))),
                    source_port: number(ip, IPV6_LEN),
                    destination_port: number(ip, IPV6_LEN + 2),
                    class: (number(ip, 0) >> 4) as u8,
                    ttl: ip[7],
                })
            }
            _ => None,
        }
    }

    /// Checks their `packet` as the kernel would, and says where its payload lies.
    ///
    /// With `unfinished`, a checksum may also be just the sum of the pseudo-header, as a sender leaves it
    /// for a NIC to complete.
    #[inline(always)]
    pub(super) fn check(&self, packet: &[u8], unfinished: bool) -> Result<Range<usize>, BadPacket> {
        let ip = &packet[ETHERNET_LEN..];
        if self.is_ipv4 {
            let header = ip.first_chunk::<IPV4_LEN>().ok_or(BadPacket::Malformed)?;
            let is_fragment = number(header, 6) & 0x3fff != 0;
            // 0x45 is version 4 with no options.
            if header[0] != 0x45 || header[9] != UDP || is_fragment {
                return Err(BadPacket::Malformed);
            }
            if !Checksum::default().add(header).is_valid() {
                return Err(BadPacket::BadChecksum);
            }
            let source = self.source.ipv4();
            if source.is_unspecified()
                || source.is_loopback()
                || source.is_multicast()
                || source.is_broadcast()
            {
                return Err(BadPacket::Malformed);
            }
            let udp = ip.get(IPV4_LEN..number(header, 2).into());
            let len = check_udp(udp, &header[12..], true, unfinished)?;
            Ok(IPV4_HEADERS..IPV4_HEADERS + len)
        } else {
            let header = ip.first_chunk::<IPV6_LEN>().ok_or(BadPacket::Malformed)?;
            // A multicast address, or the loopback.
            let is_martian = self.source.0 >> 120 == 0xff || self.source.0 == 1;
            if header[0] >> 4 != 6 || header[6] != UDP || is_martian {
                return Err(BadPacket::Malformed);
            }
            let udp = ip.get(IPV6_LEN..IPV6_LEN + usize::from(number(header, 4)));
            let len = check_udp(udp, &header[8..], false, unfinished)?;
            Ok(IPV6_HEADERS..IPV6_HEADERS + len)
        }
    }
}

/// Gives the length of the payload. `addresses` are both of them, as the checksum covers them.
#[inline(always)]
fn check_udp(
    ip_payload: Option<&[u8]>,
    addresses: &[u8],
    is_ipv4: bool,
    unfinished: bool,
) -> Result<usize, BadPacket> {
    let ip_payload = ip_payload.ok_or(BadPacket::Malformed)?;
    let header = ip_payload.first_chunk::<UDP_LEN>().ok_or(BadPacket::Malformed)?;
    let udp = ip_payload.get(..number(header, 4).into()).ok_or(BadPacket::Malformed)?;
    let len = udp.len().checked_sub(UDP_LEN).ok_or(BadPacket::Malformed)?;
    let pseudo = Checksum::pseudo_header(addresses, UDP, udp.len());
    let is_intact = match array(header, 6) {
        // Zero means no checksum, which only IPv4 allows.
        [0, 0] => is_ipv4,
        field => (unfinished && field == pseudo.folded()) || pseudo.add(udp).is_valid(),
    };
    if is_intact { Ok(len) } else { Err(BadPacket::BadChecksum) }
}

/// All that goes before a payload, but for what depends on its destination and its length.
#[derive(Clone, Copy, Debug)]
pub(super) struct HeaderTemplate {
    pub(super) is_ipv4: bool,
    /// The fields that are left open are zero.
    bytes: [u8; IPV6_HEADERS],
    /// The sums of what the two checksums cover of `bytes`.
    ip_sum: Checksum,
    udp_sum: Checksum,
}

impl HeaderTemplate {
    /// The source comes first in `macs`. The destination and the id in `ip` play no part.
    pub(super) fn new(macs: [[u8; 6]; 2], ip: ip::Header, source_port: u16) -> Self {
        let is_ipv4 = ip.addresses[0].is_ipv4();
        let mut bytes = [0; IPV6_HEADERS];
        let (ethernet, rest) = bytes.split_at_mut(ETHERNET_LEN);
        ethernet.copy_from_slice(&ethernet_header(macs[0], macs[1], ip.ether_type()));
        let (header, udp) = rest.split_at_mut(ip.len());
        ip.write(header);
        udp[..2].copy_from_slice(&source_port.to_be_bytes());
        let source = if is_ipv4 {
            // The length and the id, the checksum, and the destination.
            for open in [2..6, 10..12, 16..20] {
                header[open].fill(0);
            }
            &header[12..16]
        } else {
            header[24..].fill(0);
            &header[8..24]
        };
        let udp_sum = Checksum::pseudo_header(source, UDP, 0).add_number(source_port);
        let ip_sum = Checksum::default().add(header);
        Self { is_ipv4, bytes, ip_sum, udp_sum }
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        if self.is_ipv4 { IPV4_HEADERS } else { IPV6_HEADERS }
    }

    /// Fills the front of `packet`, which has its payload in place. `tag` is the IPv4 id or the flow label.
    #[inline(always)]
    pub(super) fn write(&self, packet: &mut [u8], to: Mapped, port: u16, tag: u32) {
        let (udp, payload, sum) = if self.is_ipv4 {
            let to = to.ipv4().octets();
            let (front, payload) = packet.split_at_mut(IPV4_HEADERS);
            front.copy_from_slice(&self.bytes[..IPV4_HEADERS]);
            let (ip, udp) = front[ETHERNET_LEN..].split_at_mut(IPV4_LEN);
            let len = (IPV4_LEN + UDP_LEN + payload.len()) as u16;
            let sum = self.ip_sum.add_number(len).add_number(tag as u16).add(&to);
            ip[2..4].copy_from_slice(&len.to_be_bytes());
            ip[4..6].copy_from_slice(&(tag as u16).to_be_bytes());
            ip[10..12].copy_from_slice(&sum.finish());
            ip[16..].copy_from_slice(&to);
            (udp, payload, self.udp_sum.add(&to))
        } else {
            let to = to.ipv6().octets();
            let (front, payload) = packet.split_at_mut(IPV6_HEADERS);
            front.copy_from_slice(&self.bytes);
            let (ip, udp) = front[ETHERNET_LEN..].split_at_mut(IPV6_LEN);
            let first = u32::from_be_bytes(array(&self.bytes, ETHERNET_LEN)) | tag & 0xf_ffff;
            ip[..4].copy_from_slice(&first.to_be_bytes());
            ip[4..6].copy_from_slice(&((UDP_LEN + payload.len()) as u16).to_be_bytes());
            ip[24..].copy_from_slice(&to);
            (udp, payload, self.udp_sum.add(&to))
        };
        // The length counts twice: in the pseudo-header, and in the UDP header.
        let len = (UDP_LEN + payload.len()) as u16;
        let sum = sum.add_number(port).add_number(len).add_number(len).add(payload);
        let fields = [port.to_be_bytes(), len.to_be_bytes(), sum.finish_nonzero()];
        udp[2..UDP_LEN].copy_from_slice(fields.as_flattened());
    }
}

#[cfg(test)]
mod tests {
    use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

    use etherparse::checksum::Sum16BitWords;
    use etherparse::{NetSlice, SlicedPacket, TransportSlice};
    use fastrand::Rng;

    use super::*;

    /// With the length of its headers.
    fn sample(rng: &mut Rng) -> (Headers, usize, Vec<u8>) {
        let [source, destination] = match rng.bool() {
            true => [(); 2].map(|()| Ipv4Addr::from(rng.u32(1 << 24..127 << 24)).into()),
            false => [(); 2].map(|()| Ipv6Addr::from(rng.u128(1 << 125..1 << 126)).into()),
        };
        let ip = ip::Header::new(source, destination, UDP).unwrap();
        let headers = Headers {
            is_ipv4: source.is_ipv4(),
            source: Mapped::of(source),
            destination: Mapped::of(destination),
            source_port: rng.u16(..),
            destination_port: rng.u16(..),
            class: rng.u8(..),
            ttl: rng.u8(..),
        };
        let ip = ip.traffic_class(headers.class).ttl(headers.ttl);
        let template = HeaderTemplate::new([[2; 6], [4; 6]], ip, headers.source_port);
        let longest = if rng.bool() { 9 } else { 1500 };
        let mut packet = vec![0; template.len() + rng.usize(..longest)];
        rng.fill(&mut packet);
        template.write(&mut packet, headers.destination, headers.destination_port, rng.u32(..));
        (headers, template.len(), packet)
    }

    fn read(packet: &[u8], unfinished: bool) -> Result<&[u8], BadPacket> {
        let headers = Headers::read(packet).ok_or(BadPacket::Malformed)?;
        Ok(&packet[headers.check(packet, unfinished)?])
    }

    fn is_martian(source: IpAddr) -> bool {
        let is_for_all = source == Ipv4Addr::BROADCAST || source == Ipv4Addr::UNSPECIFIED;
        is_for_all || source.is_loopback() || source.is_multicast()
    }

    /// The payload, if etherparse finds a plain, intact datagram.
    fn second_opinion(packet: &[u8]) -> Option<&[u8]> {
        let sliced = SlicedPacket::from_ethernet(packet).ok()?;
        let Some(TransportSlice::Udp(udp)) = sliced.transport else { return None };
        let header = udp.to_header();
        let payload = udp.payload();
        let (source, is_plain, sum) = match sliced.net? {
            NetSlice::Ipv4(ip) => {
                let own = ip.header().to_header();
                let is_intact =
                    Sum16BitWords::new().add_slice(ip.header().slice()).ones_complement() == 0;
                let is_plain = is_intact && own.options.is_empty() && ip.extensions().is_empty();
                let sum = header.calc_checksum_ipv4(&own, payload).ok()?;
                (own.source.into(), is_plain, if header.checksum == 0 { 0 } else { sum })
            }
            NetSlice::Ipv6(ip) => {
                let own = ip.header().to_header();
                let sum = header.calc_checksum_ipv6(&own, payload).ok()?;
                (own.source.into(), ip.extensions().is_empty() && own.payload_length > 0, sum)
            }
            _ => return None,
        };
        let is_plain = is_plain && sliced.link_exts.is_empty() && header.length > 0;
        (is_plain && sum == header.checksum && !is_martian(source)).then_some(payload)
    }

    #[test]
    fn what_is_written_reads_back_here_and_in_etherparse() {
        let mut rng = Rng::with_seed(7);
        for _ in 0..5000 {
            let (headers, len, packet) = sample(&mut rng);
            assert_eq!(second_opinion(&packet), Some(&packet[len..]));
            assert_eq!(read(&packet, false), Ok(&packet[len..]));
            assert_eq!(Headers::read(&packet), Some(headers));
        }
    }

    #[test]
    fn mangled_packets_are_judged_as_etherparse_judges_them() {
        let mut rng = Rng::with_seed(8);
        let mut accepted = 0;
        for _ in 0..100_000 {
            let (headers, len, mut packet) = sample(&mut rng);
            for _ in 0..rng.u8(1..4) {
                let at = rng.usize(..packet.len().min(len + 4));
                match rng.u8(..6) {
                    0 => packet.truncate(at + 1),
                    1 => packet.extend([0; 7]),
                    2 => packet[at] = [0, 8, 17, 0x45, 0xff][rng.usize(..5)],
                    3 if packet.len() >= len => packet[len - 2..][..2].fill(0),
                    _ => packet[at] ^= 1 << rng.u8(..8),
                }
            }
            // Half of them get past the IPv4 header's checksum, to reach the checks behind it.
            if rng.bool() && headers.is_ipv4 && packet.len() >= 34 {
                packet[24..26].fill(0);
                let sum = Checksum::default().add(&packet[14..34]).finish();
                packet[24..26].copy_from_slice(&sum);
            }
            let ours = read(&packet, false).ok();
            assert_eq!(ours, second_opinion(&packet), "{packet:02x?}");
            accepted += u32::from(ours.is_some());
        }
        assert!((10_000..90_000).contains(&accepted), "{accepted}");
    }

    #[test]
    fn an_unfinished_checksum_passes_only_where_allowed_and_only_if_exact() {
        let mut rng = Rng::with_seed(9);
        for _ in 0..100 {
            let (headers, len, mut packet) = sample(&mut rng);
            let udp = len - UDP_LEN;
            let addresses = if headers.is_ipv4 { 26..udp } else { 22..udp };
            let seed =
                Checksum::pseudo_header(&packet[addresses], UDP, packet.len() - udp).folded();
            packet[udp + 6..][..2].copy_from_slice(&seed);
            assert!(read(&packet, true).is_ok());
            assert_eq!(read(&packet, false), Err(BadPacket::BadChecksum));
            packet[udp + 6] ^= 1;
            assert_eq!(read(&packet, true), Err(BadPacket::BadChecksum));
        }
    }
}
