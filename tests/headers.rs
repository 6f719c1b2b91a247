//! Writing and changing headers, with etherparse's builder as the oracle.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use etherparse::PacketBuilder;
use fastrand::Rng;
use xskit::packet::ip::{self, Editor};
use xskit::packet::{self, udp};
use xskit::{ErrorKind, Umem};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Transport {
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

fn build([from, to]: [SocketAddr; 2], ttl: u8, transport: Transport, payload: &[u8]) -> Vec<u8> {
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
    let (rng, mut batch) =
        (&mut Rng::with_seed(1), Umem::builder().frames(1).build().unwrap().batch(1));
    for _ in 0..5000 {
        let (is_ipv6, ttl) = (rng.bool(), rng.u8(..));
        let (ends, payload) =
            ([(); 2].map(|()| end(rng, is_ipv6)), vec![rng.u8(..); rng.usize(1..100)]);
        batch.clear();
        batch.push(&payload).unwrap();
        let mut packet = batch.get_mut(0).unwrap();
        let header = ip::Header::new(ends[0].ip(), ends[1].ip(), ip::UDP).unwrap().ttl(ttl);
        udp::prepend(&mut packet, ends[0], ends[1]).and(header.prepend(&mut packet)).unwrap();
        packet::prepend_ethernet(&mut packet, [2; 6], [4; 6], header.ether_type()).unwrap();
        assert_eq!(packet[..], build(ends, ttl, Transport::Udp, &payload));
    }
}

#[test]
fn changed_packets_equal_those_built_afresh() {
    let rng = &mut Rng::with_seed(2);
    for _ in 0..20_000 {
        let (is_ipv6, ttl) = (rng.bool(), rng.u8(..));
        let transport = [Transport::Udp, Transport::Tcp, Transport::Ping][rng.usize(..3)];
        let [old, new] = [(); 2].map(|()| [(); 2].map(|()| end(rng, is_ipv6)));
        let payload = vec![rng.u8(..); rng.usize(..40)];
        let mut packet = build(old, rng.u8(..), transport, &payload);
        let mut editor = Editor::new(&mut packet).unwrap();
        editor.set_source(new[0].ip()).and(editor.set_destination(new[1].ip())).unwrap();
        editor.set_ttl(ttl);
        let ports =
            editor.set_source_port(new[0].port()).and(editor.set_destination_port(new[1].port()));
        assert_eq!(ports.is_ok(), transport != Transport::Ping);
        assert!(editor.has_valid_checksums());
        let expected = build(new, ttl, transport, &payload);
        assert_eq!(packet, expected);

        let last = packet.len() - 1;
        if let Some(byte) = packet.get_mut(last).filter(|_| !payload.is_empty()) {
            *byte ^= 1;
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
    let (rng, mut accepted) = (&mut Rng::with_seed(3), 0);
    for _ in 0..50_000 {
        let (is_ipv6, transport) = (rng.bool(), [Transport::Udp, Transport::Tcp][rng.usize(..2)]);
        let mut packet = build([(); 2].map(|()| end(rng, is_ipv6)), 9, transport, &[0; 40]);
        (0..rng.u8(1..4)).for_each(|_| {
            packet[rng.usize(12..60)] = [0, 6, 17, 43, 44, 0x4f, 255][rng.usize(..7)]
        });
        packet.truncate(if rng.bool() { usize::MAX } else { rng.usize(..100) });
        let (before, new) = (packet.clone(), end(rng, is_ipv6));
        match Editor::new(&mut packet) {
            Ok(mut editor) => {
                let _ = (editor.set_destination(new.ip()), editor.set_source_port(new.port()));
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
    let (v4, v6): (SocketAddr, SocketAddr) = (([192, 0, 2, 1], 1).into(), ([1; 8], 1).into());
    let mut batch = Umem::builder().frames(1).build().unwrap().batch(1);
    batch.push(b"payload").unwrap();
    let mut packet = batch.get_mut(0).unwrap();
    assert_eq!(udp::prepend(&mut packet, v4, v6).unwrap_err().kind(), ErrorKind::InvalidInput);
    assert_eq!(
        ip::Header::new(v4.ip(), v6.ip(), ip::UDP).unwrap_err().kind(),
        ErrorKind::InvalidInput
    );
    let header = ip::Header::new(v6.ip(), v6.ip(), 41).unwrap();
    let fitting = std::iter::from_fn(|| header.prepend(&mut packet).ok()).count();
    assert_eq!((fitting, packet.len()), (6, 6 * 40 + 7));
}
