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

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, cases: 500, ..Default::default() })]

    #[test]
    fn answers_equal_packets_built_afresh(
        ipv6: bool, ports: (u16, u16), padding in 0..20_usize,
        question in vec(any::<u8>(), 0..200), answer_len in 0..200_usize,
    ) {
        let (client, server) = (endpoint(ipv6, 1, ports.0), endpoint(ipv6, 2, ports.1));
        let mut packet = udp::build(client, server, &question)?;
        let len = packet.len();
        // An unfinished checksum, as veth leaves it, and Ethernet padding.
        packet[len - question.len() - 1] ^= 0x55;
        packet.resize(len + padding, 0xee);

        let parsed = udp::parse(&packet)?;
        prop_assert_eq!((parsed.source, parsed.destination, parsed.payload), (client, server, &question[..]));

        let mut batch = Umem::builder().frames(1).build()?.batch(1);
        batch.push(&packet)?;
        udp::reply(&mut batch.get_mut(0).unwrap(), answer_len, |payload| payload.iter_mut().for_each(|byte| *byte ^= 1))?;
        let answer: Vec<u8> = (0..answer_len).map(|index| question.get(index).unwrap_or(&0) ^ 1).collect();
        prop_assert_eq!(batch.get(0).unwrap(), udp::build(server, client, &answer)?);

        udp::reflect(&mut packet)?;
        prop_assert_eq!(&packet[..len], udp::build(server, client, &question)?);
    }

    #[test]
    fn a_damaged_packet_is_answered_or_left_unchanged(
        ipv6: bool, damage in vec((0..70_usize, any::<u8>()), 1..4), len in 1..90_usize, answer_len in 0..5000_usize,
    ) {
        let mut packet = udp::build(endpoint(ipv6, 1, 1), endpoint(ipv6, 2, 2), &[0; 28])?;
        damage.into_iter().for_each(|(at, byte)| packet[at] = byte);
        packet.truncate(if len < 40 { usize::MAX } else { len });
        let mut batch = Umem::builder().frames(1).build()?.batch(1);
        batch.push(&packet)?;
        let mut view = batch.get_mut(0).unwrap();
        match udp::reply(&mut view, answer_len, |_| {}) {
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
