//! Writing and changing headers, with etherparse's builder as the oracle.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use etherparse::PacketBuilder;
use fastrand::Rng;
use xskit::packet::ip::{self, Editor};
use xskit::packet::{self, udp};
use xskit::{ErrorKind, Umem};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Transport {
    Udp,
    Tcp,
    Ping,
}

fn end(rng: &mut Rng, is_ipv6: bool) -> SocketAddr {
    // All ones and all zeros are where incremental sums go wrong.
    let bits = [0, u128::MAX, rng.u128(..), rng.u128(..)][rng.usize(..4)];
    let address = if is_ipv6 {
        IpAddr::from(Ipv6Addr::from(bits))
    } else {
        Ipv4Addr::from(bits as u32).into()
    };
    (address, (bits >> 64) as u16).into()
}

/// A source and a destination.
fn ends(rng: &mut Rng, is_ipv6: bool) -> [SocketAddr; 2] {
    [end(rng, is_ipv6), end(rng, is_ipv6)]
}

pub fn build(
    [from, to]: [SocketAddr; 2],
    ttl: u8,
    transport: Transport,
    payload: &[u8],
) -> Vec<u8> {
    let link = PacketBuilder::ethernet2([2; 6], [4; 6]);
    let ip = match (from.ip(), to.ip()) {
        (IpAddr::V4(from), IpAddr::V4(to)) => link.ipv4(from.octets(), to.octets(), ttl),
        (IpAddr::V6(from), IpAddr::V6(to)) => link.ipv6(from.octets(), to.octets(), ttl),
        _ => unreachable!(),
    };
    let mut packet = Vec::new();
    match transport {
        Transport::Udp => ip.udp(from.port(), to.port()).write(&mut packet, payload),
        Transport::Tcp => ip.tcp(from.port(), to.port(), 7, 9).write(&mut packet, payload),
        Transport::Ping if from.is_ipv4() => {
            ip.icmpv4_echo_request(1, 2).write(&mut packet, payload)
        }
        Transport::Ping => ip.icmpv6_echo_request(1, 2).write(&mut packet, payload),
    }
    .unwrap();
    packet
}

#[test]
fn written_headers_equal_those_of_etherparse() {
    let rng = &mut Rng::with_seed(1);
    let mut batch = Umem::builder().frames(1).build().unwrap().batch(1);
    for _ in 0..5000 {
        let is_ipv6 = rng.bool();
        let ttl = rng.u8(..);
        let ends = ends(rng, is_ipv6);
        let payload = vec![rng.u8(..); rng.usize(1..100)];
        batch.clear();
        batch.push(&payload).unwrap();
        let mut packet = batch.get_mut(0).unwrap();
        let header = ip::Header::new(ends[0].ip(), ends[1].ip(), ip::UDP).unwrap().ttl(ttl);
        udp::prepend(&mut packet, ends[0], ends[1]).unwrap();
        header.prepend(&mut packet).unwrap();
        packet::prepend_ethernet(&mut packet, [2; 6], [4; 6], header.ether_type()).unwrap();
        assert_eq!(packet[..], build(ends, ttl, Transport::Udp, &payload));
    }
}

#[test]
fn changed_packets_equal_those_built_afresh() {
    let rng = &mut Rng::with_seed(2);
    for _ in 0..20_000 {
        let is_ipv6 = rng.bool();
        let ttl = rng.u8(..);
        let transport = [Transport::Udp, Transport::Tcp, Transport::Ping][rng.usize(..3)];
        let old = ends(rng, is_ipv6);
        let new = ends(rng, is_ipv6);
        let payload = vec![rng.u8(..); rng.usize(..40)];
        let mut packet = build(old, rng.u8(..), transport, &payload);
        let mut editor = Editor::new(&mut packet).unwrap();
        editor.set_source(new[0].ip()).unwrap();
        editor.set_destination(new[1].ip()).unwrap();
        editor.set_ttl(ttl);
        let has_ports = transport != Transport::Ping;
        assert_eq!(editor.set_source_port(new[0].port()).is_ok(), has_ports);
        assert_eq!(editor.set_destination_port(new[1].port()).is_ok(), has_ports);
        assert!(editor.has_valid_checksums());
        let expected = build(new, ttl, transport, &payload);
        assert_eq!(packet, expected);

        if !payload.is_empty() {
            *packet.last_mut().unwrap() ^= 1;
            let mut editor = Editor::new(&mut packet).unwrap();
            assert!(!editor.has_valid_checksums());
            editor.write_checksums();
            let payload = [&payload[1..], &[payload[0] ^ 1]].concat();
            assert_eq!(packet, build(new, ttl, transport, &payload));
        }
    }
}

#[test]
fn a_damaged_packet_is_refused_or_can_be_mended() {
    let rng = &mut Rng::with_seed(3);
    let mut accepted = 0;
    for _ in 0..50_000 {
        let is_ipv6 = rng.bool();
        let transport = [Transport::Udp, Transport::Tcp][rng.usize(..2)];
        let mut packet = build(ends(rng, is_ipv6), 9, transport, &[0; 40]);
        for _ in 0..rng.u8(1..4) {
            packet[rng.usize(12..60)] = [0, 6, 17, 43, 44, 0x4f, 255][rng.usize(..7)];
        }
        let is_whole = rng.bool();
        if !is_whole {
            packet.truncate(rng.usize(..100));
        }
        let before = packet.clone();
        let new = end(rng, is_ipv6);
        match Editor::new(&mut packet) {
            Ok(mut editor) => {
                let _ = editor.set_destination(new.ip());
                let _ = editor.set_source_port(new.port());
                editor.write_checksums();
                assert!(
                    editor.has_valid_checksums() && editor.total_len() < before.len(),
                    "{before:02x?}"
                );
                accepted += 1;
            }
            Err(error) => assert_eq!((error.kind(), &packet), (ErrorKind::Malformed, &before)),
        }
    }
    assert!((5000..45_000).contains(&accepted), "{accepted}");
}

#[test]
fn a_header_that_cannot_be_written_leaves_the_packet_alone() {
    let v4 = SocketAddr::from(([192, 0, 2, 1], 1));
    let v6 = SocketAddr::from(([1; 8], 1));
    let mut batch = Umem::builder().frames(1).build().unwrap().batch(1);
    batch.push(b"payload").unwrap();
    let mut packet = batch.get_mut(0).unwrap();
    assert_eq!(udp::prepend(&mut packet, v4, v6).unwrap_err().kind(), ErrorKind::InvalidInput);
    assert_eq!(
        ip::Header::new(v4.ip(), v6.ip(), ip::UDP).unwrap_err().kind(),
        ErrorKind::InvalidInput
    );
    let header = ip::Header::new(v6.ip(), v6.ip(), 41).unwrap();
    let mut fitting = 0;
    while header.prepend(&mut packet).is_ok() {
        fitting += 1;
    }
    assert_eq!(fitting, 6);
    assert_eq!(packet.len(), 6 * 40 + 7);
}

/// A TCP or UDP packet, and the same as a sender on veth leaves it.
fn finished_and_unfinished(rng: &mut Rng) -> (Vec<u8>, Vec<u8>) {
    let is_ipv6 = rng.bool();
    let ends = ends(rng, is_ipv6);
    let mut payload = vec![0; rng.usize(..300)];
    rng.fill(&mut payload);
    let (transport, protocol, field) =
        if rng.bool() { (Transport::Tcp, ip::TCP, 16) } else { (Transport::Udp, ip::UDP, 6) };
    let finished = build(ends, 64, transport, &payload);
    let addresses = if is_ipv6 { 22..54 } else { 26..34 };
    let segment_len = (finished.len() - addresses.end) as u16;
    let pseudo_header =
        [&finished[addresses.clone()], &[0, protocol], &segment_len.to_be_bytes()].concat();
    let mut unfinished = finished.clone();
    unfinished[addresses.end + field..][..2]
        .copy_from_slice(&packet::checksum(&pseudo_header).map(|byte| !byte));
    (finished, unfinished)
}

#[test]
fn an_unfinished_checksum_is_finished_and_a_wrong_one_stays() {
    let rng = &mut Rng::with_seed(3);
    for _ in 0..2000 {
        let (finished, mut unfinished) = finished_and_unfinished(rng);
        assert!(Editor::new(&mut unfinished).unwrap().finish_checksum());
        assert_eq!(unfinished, finished);

        // The source address is in the pseudo-header.
        let mut damaged = finished;
        damaged[27] ^= 0x10;
        let before = damaged.clone();
        assert!(!Editor::new(&mut damaged).unwrap().finish_checksum());
        assert_eq!(damaged, before);
    }
}

/// `frame` behind tags, or in one of the tunnels, and with Ethernet's padding.
fn wrapped(frame: &[u8], wrapping: usize) -> Vec<u8> {
    let outer = || PacketBuilder::ethernet2([2; 6], [4; 6]).ipv4([1; 4], [2; 4], 64);
    let over_ip = |protocol: u8, carried: &[u8]| {
        let mut packet = Vec::new();
        outer().write(&mut packet, protocol.into(), carried).unwrap();
        packet
    };
    let over_udp = |port, header: &[u8]| {
        let mut packet = Vec::new();
        outer().udp(9, port).write(&mut packet, &[header, frame].concat()).unwrap();
        packet[40..42].fill(0);
        packet
    };
    let is_ipv4 = frame[12] == 8;
    let mut packet = match wrapping {
        0 => frame.to_vec(),
        1 => [&frame[..12], &[0x88, 0xa8, 0, 5, 0x81, 0, 0, 7], &frame[12..]].concat(),
        2 => over_ip(if is_ipv4 { 4 } else { 41 }, &frame[14..]),
        3 => over_ip(47, &[&[0x20, 0], &frame[12..14], &[7; 4], &frame[14..]].concat()),
        4 => over_ip(47, &[&[0, 0, 0x65, 0x58], frame].concat()),
        5 => over_udp(4789, &[8, 0, 0, 0, 0, 0, 1, 0]),
        _ => over_udp(6081, &[1, 0, 0x65, 0x58, 0, 0, 1, 0, 9, 9, 9, 0]),
    };
    packet.extend([0xee; 5]);
    packet
}

#[test]
fn checksums_are_finished_behind_tags_in_tunnels_and_across_pieces() {
    const LONGEST_HEADERS: usize = 130;
    let rng = &mut Rng::with_seed(4);
    for wrapping in (0..7).cycle().take(1400) {
        let (finished, unfinished) = finished_and_unfinished(rng);
        let mut packet = wrapped(&unfinished, wrapping);

        let mut cut_short = packet[..rng.usize(..packet.len() - 5)].to_vec();
        assert!(!packet::finish_checksum([&mut cut_short[..]]));

        let first_len = rng.usize(LONGEST_HEADERS..2 * LONGEST_HEADERS).min(packet.len());
        let (first, rest) = packet.split_at_mut(first_len);
        let pieces = std::iter::once(first).chain(rest.chunks_mut(rng.usize(1..100)));
        assert!(packet::finish_checksum(pieces), "wrapping {wrapping}");
        assert_eq!(packet, wrapped(&finished, wrapping), "wrapping {wrapping}");
    }
}
