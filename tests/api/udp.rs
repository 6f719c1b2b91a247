//! The UDP helpers, with etherparse's builder as the oracle.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use xskit::packet::udp::{self, Endpoint};
use xskit::{ErrorKind, Umem};

fn endpoint(ipv6: bool, host: u8, port: u16) -> Endpoint {
    let v4 = IpAddr::from(Ipv4Addr::new(198, 18, 7, host));
    let v6 = IpAddr::from(Ipv6Addr::new(0x2001, 2, 0, 0, 0, 0, 0xfedc, host.into()));
    Endpoint { mac: [2, 0, 0, 0, 0, host], address: (if ipv6 { v6 } else { v4 }, port).into() }
}

/// The checksum as veth leaves it: the sum of the pseudo-header.
fn unfinished(from: Endpoint, to: Endpoint, payload_len: usize) -> [u8; 2] {
    let mut pseudo_header = Vec::new();
    for end in [from, to] {
        match end.address.ip() {
            IpAddr::V4(v4) => pseudo_header.extend(v4.octets()),
            IpAddr::V6(v6) => pseudo_header.extend(v6.octets()),
        }
    }
    pseudo_header.extend([0, 17]);
    pseudo_header.extend((8 + payload_len as u16).to_be_bytes());
    xskit::packet::checksum(&pseudo_header).map(|byte| !byte)
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, cases: 500, ..Default::default() })]

    #[test]
    fn answers_equal_packets_built_afresh(
        ipv6: bool, ports: (u16, u16), padding in 0..20_usize, checksum in 0..3,
        question in vec(any::<u8>(), 0..200), answer_len in 0..200_usize,
    ) {
        let client = endpoint(ipv6, 1, ports.0);
        let server = endpoint(ipv6, 2, ports.1);
        let mut packet = udp::build(client, server, &question)?;
        let len = packet.len();
        let field = len - question.len() - 2;
        match checksum {
            0 => packet[field..][..2].copy_from_slice(&unfinished(client, server, question.len())),
            1 if !ipv6 => packet[field..][..2].fill(0),
            _ => {}
        }
        // Ethernet's padding.
        packet.resize(len + padding, 0xee);

        let parsed = udp::parse(&packet)?;
        prop_assert_eq!(parsed.source, client);
        prop_assert_eq!(parsed.destination, server);
        prop_assert_eq!(parsed.payload, &question[..]);

        let mut batch = Umem::builder().frames(1).build()?.batch(1);
        batch.push(&packet)?;
        udp::reply(&mut batch.get_mut(0).unwrap(), answer_len, |payload| {
            for byte in payload {
                *byte ^= 1;
            }
        })?;
        let answer: Vec<u8> = (0..answer_len).map(|index| question.get(index).unwrap_or(&0) ^ 1).collect();
        prop_assert_eq!(batch.get(0).unwrap(), udp::build(server, client, &answer)?);

        udp::reflect(&mut packet)?;
        prop_assert_eq!(&packet[..len], udp::build(server, client, &question)?);
    }

    #[test]
    fn a_damaged_packet_is_answered_or_left_unchanged(
        ipv6: bool, is_checked: bool, damage in vec((0..70_usize, any::<u8>()), 1..4), len in 1..90_usize, answer_len in 0..5000_usize,
    ) {
        let mut packet = udp::build(endpoint(ipv6, 1, 1), endpoint(ipv6, 2, 2), &[0; 28])?;
        for (at, byte) in damage {
            packet[at] = byte;
        }
        if len >= 40 {
            packet.truncate(len);
        }
        let mut batch = Umem::builder().frames(1).build()?.batch(1);
        batch.push(&packet)?;
        let mut view = batch.get_mut(0).unwrap();
        let reply = if is_checked { udp::reply } else { udp::reply_unchecked };
        match reply(&mut view, answer_len, |_: &mut [u8]| {}) {
            Ok(()) => prop_assert_eq!(udp::parse(&view)?.payload.len(), answer_len),
            Err(_) => prop_assert_eq!(&view[..], packet),
        }
    }
}

#[test]
fn a_broadcast_is_not_reflected() {
    let everyone = Endpoint { mac: [0xff; 6], ..endpoint(false, 255, 9) };
    let mut packet = udp::build(endpoint(false, 1, 9), everyone, b"hello").unwrap();
    assert_eq!(udp::reflect(&mut packet).unwrap_err().kind(), ErrorKind::Malformed);
}

#[test]
fn any_flipped_bit_under_a_checksum_is_refused() {
    let mut batch = Umem::builder().frames(1).build().unwrap().batch(1);
    // IPv6 has no checksum over the fields before its addresses.
    for (ipv6, first_covered) in [(false, 14), (true, 22)] {
        let intact = udp::build(endpoint(ipv6, 1, 9), endpoint(ipv6, 2, 7), b"hello").unwrap();
        for bit in 8 * first_covered..8 * intact.len() {
            let mut damaged = intact.clone();
            damaged[bit / 8] ^= 1 << (bit % 8);
            batch.clear();
            batch.push(&damaged).unwrap();
            let mut packet = batch.get_mut(0).unwrap();
            assert_eq!(udp::reflect(&mut packet).unwrap_err().kind(), ErrorKind::Malformed);
            assert!(udp::reply(&mut packet, 3, |_| {}).is_err(), "bit {bit}");
            assert_eq!(packet[..], damaged);
        }
    }
}

#[test]
fn ipv6_must_have_a_checksum() {
    let mut packet = udp::build(endpoint(true, 1, 9), endpoint(true, 2, 7), b"hello").unwrap();
    packet[60..62].fill(0);
    assert!(udp::reflect(&mut packet).unwrap_err().reason().contains("checksum"));
}

#[test]
fn the_unchecked_forms_answer_a_changed_packet() {
    let client = endpoint(false, 1, 9);
    let server = endpoint(false, 2, 7);
    let mut changed = udp::build(client, server, b"hello").unwrap();
    changed[42] = b'j';
    let mut batch = Umem::builder().frames(1).build().unwrap().batch(1);
    batch.push(&changed).unwrap();

    udp::reflect_unchecked(&mut changed).unwrap();
    assert_eq!(changed, udp::build(server, client, b"jello").unwrap());
    udp::reply_unchecked(&mut batch.get_mut(0).unwrap(), 4, |_| {}).unwrap();
    assert_eq!(batch.get(0).unwrap(), udp::build(server, client, b"jell").unwrap());
}
