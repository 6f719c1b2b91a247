//! A packet as one line of text.

use std::fmt::{self, Display, Formatter};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use etherparse::{ArpOperation, ArpPacketSlice, LaxNetSlice, LaxSlicedPacket, TransportSlice};

use super::{PacketDirection, Reception};

pub struct Line<'a> {
    pub reception: Reception,
    pub bytes: &'a [u8],
}

impl Display for Line<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Reception { time, len, direction, .. } = self.reception;
        let seconds = time.as_secs();
        let hour = seconds / 3600 % 24;
        let minute = seconds / 60 % 60;
        let second = seconds % 60;
        write!(f, "{hour:02}:{minute:02}:{second:02}.{:09} ", time.subsec_nanos())?;
        f.write_str(match direction {
            Some(PacketDirection::In) => "in  ",
            Some(PacketDirection::Out) => "out ",
            None => "",
        })?;
        describe(f, self.bytes)?;
        write!(f, ", {len} bytes")
    }
}

fn describe(f: &mut Formatter<'_>, bytes: &[u8]) -> fmt::Result {
    let Ok(packet) = LaxSlicedPacket::from_ethernet(bytes) else {
        return f.write_str("no Ethernet header");
    };
    for id in packet.vlan_ids() {
        write!(f, "vlan {} ", id.value())?;
    }
    let (from, to, payload): (IpAddr, IpAddr, _) = match &packet.net {
        Some(LaxNetSlice::Ipv4(ip)) => {
            (ip.header().source_addr().into(), ip.header().destination_addr().into(), ip.payload())
        }
        Some(LaxNetSlice::Ipv6(ip)) => {
            (ip.header().source_addr().into(), ip.header().destination_addr().into(), ip.payload())
        }
        other => {
            write!(f, "{} > {} ", Mac(&bytes[6..12]), Mac(&bytes[..6]))?;
            return match (other, packet.ether_payload()) {
                (Some(LaxNetSlice::Arp(arp)), _) => describe_arp(f, arp),
                (_, Some(payload)) => write!(f, "EtherType {:#06x}", payload.ether_type.0),
                (_, None) => f.write_str("Ethernet"),
            };
        }
    };
    let ports = match &packet.transport {
        Some(TransportSlice::Udp(udp)) => Some((udp.source_port(), udp.destination_port())),
        Some(TransportSlice::Tcp(tcp)) => Some((tcp.source_port(), tcp.destination_port())),
        _ => None,
    };
    match ports {
        Some((a, b)) => write!(f, "{} > {} ", SocketAddr::new(from, a), SocketAddr::new(to, b))?,
        None => write!(f, "{from} > {to} ")?,
    }
    match payload.ip_number.keyword_str() {
        Some(name) => f.write_str(name)?,
        None => write!(f, "protocol {}", payload.ip_number.0)?,
    }
    match &packet.transport {
        Some(TransportSlice::Tcp(tcp)) => {
            let flags = [
                ("SYN", tcp.syn()),
                ("FIN", tcp.fin()),
                ("RST", tcp.rst()),
                ("PSH", tcp.psh()),
                ("ACK", tcp.ack()),
            ];
            for (name, is_set) in flags {
                if is_set {
                    write!(f, " {name}")?;
                }
            }
            Ok(())
        }
        Some(TransportSlice::Icmpv4(icmp)) => write!(f, " type {}", icmp.type_u8()),
        Some(TransportSlice::Icmpv6(icmp)) => write!(f, " type {}", icmp.type_u8()),
        _ if payload.fragmented => f.write_str(" fragment"),
        _ => Ok(()),
    }
}

fn describe_arp(f: &mut Formatter<'_>, arp: &ArpPacketSlice<'_>) -> fmt::Result {
    let ipv4 = |bytes: &[u8]| <[u8; 4]>::try_from(bytes).ok().map(Ipv4Addr::from);
    match (arp.operation(), ipv4(arp.sender_protocol_addr()), ipv4(arp.target_protocol_addr())) {
        (ArpOperation::REQUEST, _, Some(target)) => write!(f, "ARP request for {target}"),
        (ArpOperation::REPLY, Some(sender), _) => write!(f, "ARP reply from {sender}"),
        _ => f.write_str("ARP"),
    }
}

struct Mac<'a>(&'a [u8]);

impl Display for Mac<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        for (at, byte) in self.0.iter().enumerate() {
            let separator = if at == 0 { "" } else { ":" };
            write!(f, "{separator}{byte:02x}")?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use etherparse::{PacketBuilder, VlanId};

    use super::*;

    fn line(bytes: &[u8]) -> String {
        let reception = Reception {
            taken: std::time::Instant::now(),
            time: Duration::new(86_400 + 3723, 45),
            len: 99,
            direction: None,
        };
        Line { reception, bytes }.to_string()
    }

    #[test]
    fn each_kind_of_packet_is_described_however_it_is_cut() {
        let ethernet = || PacketBuilder::ethernet2([2; 6], [0xab; 6]);
        let ipv4 = || ethernet().ipv4([10, 0, 0, 1], [10, 0, 0, 2], 64);
        let mut udp = Vec::new();
        let mut tcp = Vec::new();
        let mut icmp = Vec::new();
        ipv4().udp(1, 2).write(&mut udp, b"x").unwrap();
        ipv4().icmpv4_echo_request(1, 1).write(&mut icmp, b"").unwrap();
        let tagged = ethernet().single_vlan(VlanId::try_new(5).unwrap());
        tagged.ipv6([0; 16], [0; 16], 64).tcp(3, 4, 0, 0).syn().write(&mut tcp, b"").unwrap();
        let arp = [&udp[..12], &[8, 6, 0, 1, 8, 0, 6, 4, 0, 1], &[9; 20]].concat();
        for (packet, words) in [
            (&udp, "10.0.0.1:1 > 10.0.0.2:2 UDP"),
            (&tcp, "vlan 5 [::]:3 > [::]:4 TCP SYN"),
            (&icmp, "10.0.0.1 > 10.0.0.2 ICMP type 8"),
            (&arp, "02:02:02:02:02:02 > ab:ab:ab:ab:ab:ab ARP request for 9.9.9.9"),
            (&vec![0x11; 14], "11:11:11:11:11:11 > 11:11:11:11:11:11 EtherType 0x1111"),
        ] {
            assert_eq!(line(packet), format!("01:02:03.000000045 {words}, 99 bytes"));
            assert!((0..packet.len()).all(|len| line(&packet[..len]).ends_with(", 99 bytes")));
        }
    }
}
