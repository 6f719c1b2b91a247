//! Reading and writing the headers of a plain datagram. The filter leaves VLAN tags, IP options and
//! fragments to the kernel, so every field has a fixed place.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::ops::Range;

use super::addressing::Arrival;
use crate::checksum::Checksum;
use crate::packet::ip::{self, UDP};
use crate::packet::udp::{self, UDP_LEN};
use crate::packet::{ETHERNET_LEN, ethernet_header};

const IPV4_LEN: usize = 20;
const IPV6_LEN: usize = 40;

/// Why a packet is dropped.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum BadPacket {
    Malformed,
    BadChecksum,
}

#[inline]
fn array<const LEN: usize>(bytes: &[u8], at: usize) -> [u8; LEN] {
    std::array::from_fn(|index| bytes[at + index])
}

#[inline]
fn number(bytes: &[u8], at: usize) -> u16 {
    u16::from_be_bytes(array(bytes, at))
}

/// Whether `source` is one that the kernel refuses in a packet from the wire.
#[inline]
fn is_martian(source: IpAddr) -> bool {
    match source {
        IpAddr::V4(v4) => {
            v4.is_unspecified() || v4.is_loopback() || v4.is_multicast() || v4.is_broadcast()
        }
        IpAddr::V6(v6) => v6.is_multicast() || v6.is_loopback(),
    }
}

/// What a datagram needs of its IP header.
struct IpFields<'a> {
    source: IpAddr,
    destination: IpAddr,
    /// The type of service or the traffic class.
    class: u8,
    ttl: u8,
    /// Both addresses, as the UDP checksum covers them.
    address_bytes: &'a [u8],
    /// Where the header says that its payload lies, counted from its own start.
    payload: Range<usize>,
}

#[inline(always)]
fn read_ipv4(packet: &[u8]) -> Result<IpFields<'_>, BadPacket> {
    let header = packet.first_chunk::<IPV4_LEN>().ok_or(BadPacket::Malformed)?;
    let is_fragment = number(header, 6) & 0x3fff != 0;
    // 0x45 is version 4 with no options.
    if header[0] != 0x45 || header[9] != UDP || is_fragment {
        return Err(BadPacket::Malformed);
    }
    if !Checksum::default().add(header).is_valid() {
        return Err(BadPacket::BadChecksum);
    }
    Ok(IpFields {
        source: Ipv4Addr::from(array(header, 12)).into(),
        destination: Ipv4Addr::from(array(header, 16)).into(),
        class: header[1],
        ttl: header[8],
        address_bytes: &header[12..],
        payload: IPV4_LEN..number(header, 2).into(),
    })
}

#[inline(always)]
fn read_ipv6(packet: &[u8]) -> Result<IpFields<'_>, BadPacket> {
    let header = packet.first_chunk::<IPV6_LEN>().ok_or(BadPacket::Malformed)?;
    if header[0] >> 4 != 6 || header[6] != UDP {
        return Err(BadPacket::Malformed);
    }
    Ok(IpFields {
        source: Ipv6Addr::from(array::<16>(header, 8)).into(),
        destination: Ipv6Addr::from(array::<16>(header, 24)).into(),
        class: (number(header, 0) >> 4) as u8,
        ttl: header[7],
        address_bytes: &header[8..],
        payload: IPV6_LEN..IPV6_LEN + usize::from(number(header, 4)),
    })
}

/// Checks a packet as the kernel would, and says where its UDP header and payload lie.
///
/// With `unfinished`, a checksum may also be just the sum of the pseudo-header, as a sender leaves it
/// for a NIC to complete.
#[inline]
pub(super) fn read(packet: &[u8], unfinished: bool) -> Result<(Arrival, Range<usize>), BadPacket> {
    let (ethernet, rest) =
        packet.split_first_chunk::<ETHERNET_LEN>().ok_or(BadPacket::Malformed)?;
    let ip = match number(ethernet, 12) {
        0x0800 => read_ipv4(rest)?,
        0x86dd => read_ipv6(rest)?,
        _ => return Err(BadPacket::Malformed),
    };
    let start = ETHERNET_LEN + ip.payload.start;
    let ip_payload = rest.get(ip.payload).ok_or(BadPacket::Malformed)?;
    let header = ip_payload.first_chunk::<UDP_LEN>().ok_or(BadPacket::Malformed)?;
    let udp = ip_payload.get(..number(header, 4).into()).ok_or(BadPacket::Malformed)?;
    if udp.len() < UDP_LEN || is_martian(ip.source) {
        return Err(BadPacket::Malformed);
    }

    let pseudo = Checksum::pseudo_header(ip.address_bytes, UDP, udp.len());
    let is_intact = match array(header, 6) {
        // Zero means no checksum, which only IPv4 allows.
        [0, 0] => ip.source.is_ipv4(),
        field => (unfinished && field == pseudo.folded()) || pseudo.add(udp).is_valid(),
    };
    if !is_intact {
        return Err(BadPacket::BadChecksum);
    }
    let source = SocketAddr::new(ip.source, number(header, 0));
    let destination = SocketAddr::new(ip.destination, number(header, 2));
    Ok((Arrival::new(source, destination, ip.class, ip.ttl), start..start + udp.len()))
}

/// All that goes before a payload.
#[derive(Clone, Copy, Debug)]
pub(super) struct Headers {
    /// Each pair has the source first, then the destination.
    pub(super) macs: [[u8; 6]; 2],
    pub(super) ip: ip::Header,
    pub(super) ports: [u16; 2],
}

impl Headers {
    #[inline]
    pub(super) fn len(&self) -> usize {
        ETHERNET_LEN + self.ip.len() + UDP_LEN
    }

    /// Fills the front of `packet`, which has its payload in place.
    #[inline]
    pub(super) fn write(&self, packet: &mut [u8]) {
        let (ethernet, ip) = packet.split_at_mut(ETHERNET_LEN);
        ethernet.copy_from_slice(&ethernet_header(
            self.macs[0],
            self.macs[1],
            self.ip.ether_type(),
        ));
        self.ip.write(ip);
        udp::write_header(&mut ip[self.ip.len()..], self.ip.addresses, self.ports);
    }
}

#[cfg(test)]
mod tests {
    use etherparse::checksum::Sum16BitWords;
    use etherparse::{NetSlice, SlicedPacket, TransportSlice};
    use fastrand::Rng;

    use super::*;

    fn sample(rng: &mut Rng) -> (Headers, Vec<u8>) {
        let addresses = match rng.bool() {
            true => [(); 2].map(|()| Ipv4Addr::from(rng.u32(1 << 24..127 << 24)).into()),
            false => [(); 2].map(|()| Ipv6Addr::from(rng.u128(1 << 125..1 << 126)).into()),
        };
        let ip = ip::Header::new(addresses[0], addresses[1], UDP).unwrap();
        let ip = ip.traffic_class(rng.u8(..)).ttl(rng.u8(..));
        let headers = Headers { macs: [[2; 6], [4; 6]], ip, ports: [rng.u16(..), rng.u16(..)] };
        let longest = if rng.bool() { 9 } else { 1500 };
        let mut packet = vec![0; headers.len() + rng.usize(..longest)];
        rng.fill(&mut packet);
        headers.write(&mut packet);
        (headers, packet)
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
            let (headers, packet) = sample(&mut rng);
            assert_eq!(second_opinion(&packet), Some(&packet[headers.len()..]));
            let (arrival, udp) = read(&packet, false).unwrap();
            assert_eq!(udp, headers.len() - UDP_LEN..packet.len());
            let ip = ip::Header::new(arrival.source.ip(), arrival.destination.ip(), UDP).unwrap();
            let ip = ip.traffic_class(arrival.dscp << 2 | arrival.ecn as u8).ttl(arrival.ttl);
            assert_eq!(
                (ip, [arrival.source.port(), arrival.destination.port()]),
                (headers.ip, headers.ports)
            );
        }
    }

    #[test]
    fn mangled_packets_are_judged_as_etherparse_judges_them() {
        let mut rng = Rng::with_seed(8);
        let mut accepted = 0;
        for _ in 0..100_000 {
            let (headers, mut packet) = sample(&mut rng);
            for _ in 0..rng.u8(1..4) {
                let at = rng.usize(..packet.len().min(headers.len() + 4));
                match rng.u8(..6) {
                    0 => packet.truncate(at + 1),
                    1 => packet.extend([0; 7]),
                    2 => packet[at] = [0, 8, 17, 0x45, 0xff][rng.usize(..5)],
                    3 if packet.len() >= headers.len() => packet[headers.len() - 2..][..2].fill(0),
                    _ => packet[at] ^= 1 << rng.u8(..8),
                }
            }
            // Half of them get past the IPv4 header's checksum, to reach the checks behind it.
            if rng.bool() && headers.ip.addresses[0].is_ipv4() && packet.len() >= 34 {
                packet[24..26].fill(0);
                let sum = Checksum::default().add(&packet[14..34]).finish();
                packet[24..26].copy_from_slice(&sum);
            }
            let ours = read(&packet, false).ok().map(|(_, udp)| &packet[udp][UDP_LEN..]);
            assert_eq!(ours, second_opinion(&packet), "{packet:02x?}");
            accepted += u32::from(ours.is_some());
        }
        assert!((10_000..90_000).contains(&accepted), "{accepted}");
    }

    #[test]
    fn an_unfinished_checksum_passes_only_where_allowed_and_only_if_exact() {
        let mut rng = Rng::with_seed(9);
        for _ in 0..100 {
            let (headers, mut packet) = sample(&mut rng);
            let udp = headers.len() - UDP_LEN;
            let addresses = if headers.ip.addresses[0].is_ipv4() { 26..udp } else { 22..udp };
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
