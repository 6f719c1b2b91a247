//! What a forwarder needs of packets and batches: tags, bare IP, fields, ICMP errors, and sorting.

use std::net::{IpAddr, SocketAddr};
use std::panic::{AssertUnwindSafe, catch_unwind};

use etherparse::{NetSlice, SlicedPacket};
use fastrand::Rng;
use xskit::packet::icmp::{self, Problem};
use xskit::packet::ip::Editor;
use xskit::packet::{self, VlanTag, udp};
use xskit::{Batch, ErrorKind, Umem};

use crate::headers::{Transport, build};

const TRANSPORTS: [Transport; 3] = [Transport::Udp, Transport::Tcp, Transport::Ping];

/// A client, a server, and a router between them.
fn hosts(is_ipv6: bool) -> [SocketAddr; 3] {
    let texts = match is_ipv6 {
        true => ["[3fff::1]:5000", "[3fff::2]:53", "[3fff::ffff]:61000"],
        false => ["10.0.0.7:5000", "192.0.2.2:53", "198.51.100.1:61000"],
    };
    texts.map(|text| text.parse().unwrap())
}

fn batch_of(packet: &[u8]) -> Batch {
    let mut batch = Umem::builder().frames(1).build().unwrap().batch(1);
    batch.push(packet).unwrap();
    batch
}

fn with_tags(frame: &[u8], count: usize) -> Vec<u8> {
    let tags = [[0x88, 0xa8, 0xe0, 9], [0x81, 0, 0, 7]];
    [&frame[..12], tags[2 - count..].as_flattened(), &frame[12..]].concat()
}

#[test]
fn tags_are_pushed_and_popped() {
    let [client, server, _] = hosts(false);
    let frame = build([client, server], 9, Transport::Udp, b"payload");
    let mut batch = batch_of(&frame);
    let mut packet = batch.get_mut(0).unwrap();
    let tags = [VlanTag::new(7).unwrap(), VlanTag { tpid: 0x88a8, tci: 0xe009 }];
    for (index, tag) in tags.into_iter().enumerate() {
        packet::push_vlan_tag(&mut packet, tag).unwrap();
        assert_eq!(packet[..], with_tags(&frame, index + 1));
        assert_eq!(packet::vlan_tag(&packet), Some(tag));
    }
    let popped = [0; 3].map(|_| packet::pop_vlan_tag(&mut packet));
    assert_eq!((popped, &packet[..]), ([Some(tags[1]), Some(tags[0]), None], &frame[..]));

    assert_eq!(VlanTag::new(4096).unwrap_err().kind(), ErrorKind::InvalidInput);
    assert_eq!(packet::vlan_tag(&with_tags(&frame, 1)[..17]), None);
    packet.resize(13).unwrap();
    assert_eq!(
        packet::push_vlan_tag(&mut packet, tags[0]).unwrap_err().kind(),
        ErrorKind::Malformed
    );
}

#[test]
fn tagged_and_bare_packets_are_treated_as_plain_ones() {
    for is_ipv6 in [false, true] {
        let [client, server, router] = hosts(is_ipv6);
        let query = build([client, server], 9, Transport::Udp, b"query");
        type Change = fn(&mut xskit::Packet<'_>, bool, IpAddr) -> xskit::Result<()>;
        let changes: [Change; 6] = [
            |packet, bare, _| if bare { udp::bare::reflect(packet) } else { udp::reflect(packet) },
            |packet, bare, _| match bare {
                true => udp::bare::reflect_unchecked(packet),
                false => udp::reflect_unchecked(packet),
            },
            |packet, bare, _| match bare {
                true => udp::bare::reply(packet, 20, |payload| payload.fill(1)),
                false => udp::reply(packet, 20, |payload| payload.fill(1)),
            },
            |packet, bare, _| match bare {
                true => udp::bare::reply_unchecked(packet, 2, |_| {}),
                false => udp::reply_unchecked(packet, 2, |_| {}),
            },
            |packet, bare, address| match bare {
                true => Editor::bare(packet)?.set_source(address),
                false => Editor::new(packet)?.set_source(address),
            },
            |packet, bare, address| match bare {
                true => icmp::bare_error(packet, Problem::NoRoute, address),
                false => icmp::error(packet, Problem::NoRoute, address),
            },
        ];
        for change in changes {
            let changed = |packet: &[u8], bare| {
                let mut batch = batch_of(packet);
                change(&mut batch.get_mut(0).unwrap(), bare, router.ip()).unwrap();
                batch.get(0).unwrap().to_vec()
            };
            let plain = changed(&query, false);
            assert_ne!(plain, query);
            assert_eq!(changed(&query[14..], true), plain[14..]);
            for count in [1, 2] {
                assert_eq!(changed(&with_tags(&query, count), false), with_tags(&plain, count));
            }
        }
        let mut tagged = with_tags(&query, 2);
        assert_eq!(udp::parse(&tagged).unwrap(), udp::parse(&query).unwrap());
        let bare = udp::bare::parse(&query[14..]).unwrap();
        assert_eq!((bare.source, bare.destination, bare.payload), (client, server, &b"query"[..]));
        let editor = Editor::new(&mut tagged).unwrap();
        let transport_offset = if is_ipv6 { 62 } else { 42 };
        assert_eq!(
            (editor.network_offset(), editor.transport_offset()),
            (22, Some(transport_offset))
        );
    }
}

#[test]
fn dscp_and_ecn_change_alone() {
    for is_ipv6 in [false, true] {
        let [client, server, _] = hosts(is_ipv6);
        let mut packet = build([client, server], 9, Transport::Tcp, b"payload");
        if is_ipv6 {
            packet[15] = 0x0a;
        }
        for class in (0..=255).rev() {
            let mut editor = Editor::new(&mut packet).unwrap();
            editor.set_dscp(class >> 2);
            editor.set_ecn(class);
            assert_eq!((editor.dscp(), editor.ecn()), (class >> 2, class & 3));
            assert!(editor.has_valid_checksums());
            match SlicedPacket::from_ethernet(&packet).unwrap().net.unwrap() {
                NetSlice::Ipv4(ip) => assert_eq!(ip.header().slice()[1], class),
                NetSlice::Ipv6(ip) => {
                    let header = ip.header();
                    assert_eq!(
                        (header.traffic_class(), header.flow_label().value()),
                        (class, 0xa_0000)
                    );
                }
                NetSlice::Arp(_) => unreachable!(),
            }
        }
    }
}

/// A UDP packet that says that it is a fragment with the identification 0x1234.
fn fragment(is_ipv6: bool, offset: u8, has_more: bool) -> Vec<u8> {
    let [client, server, _] = hosts(is_ipv6);
    let mut packet = build([client, server], 9, Transport::Udp, &[0; 24]);
    if is_ipv6 {
        let header = [17, 0, 0, offset << 3 | u8::from(has_more), 0, 0, 0x12, 0x34];
        packet.splice(54..54, header);
        packet[19] += 8;
        packet[20] = 44;
    } else {
        packet[18..22].copy_from_slice(&[0x12, 0x34, u8::from(has_more) << 5, offset]);
        Editor::new(&mut packet).unwrap().write_checksums();
    }
    packet
}

#[test]
fn fragments_are_told_apart() {
    for (is_ipv6, offset) in [(false, 34), (true, 62)] {
        let read = |mut packet: Vec<u8>| {
            let editor = Editor::new(&mut packet).unwrap();
            assert_eq!(editor.dont_fragment(), is_ipv6);
            assert_eq!(editor.is_fragment(), editor.fragment_id().is_some());
            (editor.fragment_id(), editor.transport_offset(), editor.ports())
        };
        assert_eq!(read(fragment(is_ipv6, 0, false)), (None, Some(offset), Some((5000, 53))));
        assert_eq!(
            read(fragment(is_ipv6, 0, true)),
            (Some(0x1234), Some(offset), Some((5000, 53)))
        );
        assert_eq!(read(fragment(is_ipv6, 4, true)), (Some(0x1234), None, None));
        assert_eq!(read(fragment(is_ipv6, 4, false)), (Some(0x1234), None, None));
    }
    let mut nested = fragment(true, 4, false);
    nested[54] = 44;
    nested[62..66].copy_from_slice(&[17, 0, 0, 0]);
    assert_eq!(Editor::new(&mut nested).unwrap().ports(), None);
    let [client, server, _] = hosts(false);
    assert!(
        Editor::new(&mut build([client, server], 9, Transport::Udp, &[])).unwrap().dont_fragment()
    );
}

fn error_about(packet: &[u8], source: IpAddr) -> Result<Vec<u8>, ErrorKind> {
    let mut batch = batch_of(packet);
    let result = icmp::error(&mut batch.get_mut(0).unwrap(), Problem::TimeExceeded, source);
    let after = batch.get(0).unwrap().to_vec();
    assert!(result.is_ok() || after == packet);
    result.map(|()| after).map_err(|error| error.kind())
}

#[test]
fn an_error_quotes_what_fits_and_is_refused_where_the_standards_forbid_it() {
    for (is_ipv6, headers, longest) in [(false, 28, 576), (true, 48, 1280)] {
        let [client, server, router] = hosts(is_ipv6);
        let error_about = |packet: &[u8]| error_about(packet, router.ip());
        for len in [0, 1, 519, 520, 521, 1184, 1185, 1400] {
            let packet = build([client, server], 1, Transport::Udp, &vec![7; len]);
            let mut error = error_about(&[&packet[..], &[0xee; 9]].concat()).unwrap();
            let quoted_len = (packet.len() - 14).min(longest - headers);
            assert_eq!(error[14 + headers..], packet[14..][..quoted_len]);
            assert_eq!(error[..12], [&packet[6..12], &packet[..6]].concat());
            assert_eq!(error_about(&error), Err(ErrorKind::Malformed));
            let editor = Editor::new(&mut error).unwrap();
            assert_eq!((editor.source(), editor.destination()), (router.ip(), client.ip()));
            assert!(editor.has_valid_checksums());
        }
        assert!(error_about(&fragment(is_ipv6, 0, true)).is_ok());
        let group = if is_ipv6 { "[ff02::1]:9" } else { "224.0.0.1:9" }.parse().unwrap();
        let nobody = if is_ipv6 { "[::]:9" } else { "0.0.0.0:9" }.parse().unwrap();
        let udp = |ends| build(ends, 1, Transport::Udp, &[]);
        let mut broadcast = udp([client, server]);
        broadcast[..6].fill(0xff);
        let refused =
            [fragment(is_ipv6, 4, true), udp([client, group]), udp([nobody, server]), broadcast];
        for packet in refused {
            assert_eq!(error_about(&packet), Err(ErrorKind::Malformed));
        }
        let other_family = hosts(!is_ipv6)[2].ip();
        assert_eq!(
            self::error_about(&udp([client, server]), other_family),
            Err(ErrorKind::InvalidInput)
        );
    }
}

#[test]
fn a_translated_error_equals_the_error_about_the_untranslated_packet() {
    for is_ipv6 in [false, true] {
        let [client, server, public] = hosts(is_ipv6);
        for (transport, len) in TRANSPORTS.into_iter().flat_map(|kind| [(kind, 9), (kind, 1400)]) {
            let original = build([client, server], 1, transport, &vec![7; len]);
            let rewrite = |editor: &mut Editor<'_>, to: SocketAddr, echo_id| {
                editor.set_source(to.ip()).unwrap();
                editor.set_source_port(to.port()).or_else(|_| editor.set_echo_id(echo_id)).unwrap();
            };
            let mut translated = original.clone();
            let mut editor = Editor::new(&mut translated).unwrap();
            rewrite(&mut editor, public, 999);
            assert!(editor.has_valid_checksums() && editor.edit_quoted(|_| ()).is_none());
            assert_eq!(editor.echo_id(), (transport == Transport::Ping).then_some(999));

            let mut error = error_about(&translated, server.ip()).unwrap();
            let mut editor = Editor::new(&mut error).unwrap();
            editor.edit_quoted(|quoted| rewrite(quoted, client, 1)).unwrap();
            editor.set_destination(client.ip()).unwrap();
            assert_eq!(error, error_about(&original, server.ip()).unwrap());
        }
    }
}

#[test]
fn a_damaged_error_causes_no_panic_and_keeps_a_right_checksum() {
    let rng = &mut Rng::with_seed(1);
    let mut edited = 0;
    for _ in 0..5000 {
        let is_ipv6 = rng.bool();
        let [client, server, router] = hosts(is_ipv6);
        let mut packet = build([client, server], 1, rng.choice(TRANSPORTS).unwrap(), &[7; 20]);
        let ip_len = if is_ipv6 { 40 } else { 20 };
        let mut error = error_about(&packet, router.ip()).unwrap();
        // Routers may quote as little as eight bytes of the payload, and anyone may forge less.
        error.truncate(rng.usize(14 + ip_len + 4..=error.len()));
        let (at, counted_from) = if is_ipv6 { (18, 54) } else { (16, 14) };
        let len = (error.len() - counted_from) as u16;
        error[at..at + 2].copy_from_slice(&len.to_be_bytes());
        let damaged = rng.usize(14 + ip_len..error.len());
        error[damaged] = rng.choice([0, 6, 17, 43, 44, 0x4f, 255]).unwrap();
        let mut editor = Editor::new(&mut error).unwrap();
        editor.write_checksums();
        let result = editor.edit_quoted(|quoted| {
            let _ = quoted.set_source(router.ip());
            let _ = quoted.set_destination_port(9);
            let _ = quoted.set_echo_id(9);
            quoted.finish_checksum();
            quoted.write_checksums();
            quoted.edit_quoted(|_| ());
        });
        edited += usize::from(result.is_some());
        assert!(editor.has_valid_checksums());

        let damaged = rng.usize(..packet.len());
        packet[damaged] = rng.u8(..);
        let _ = error_about(&packet[..rng.usize(1..=packet.len())], router.ip());
    }
    assert!((1000..4500).contains(&edited), "{edited}");
}

#[test]
fn sorting_keeps_each_packet_once_and_in_order() {
    let rng = &mut Rng::with_seed(1);
    let umem = Umem::builder().frames(64).build_multi_buffer().unwrap();
    let elsewhere = Umem::builder().frames(48).build_multi_buffer().unwrap();
    for round in 0..300 {
        let mut batch = umem.batch(48);
        let mut others = [elsewhere.batch(48), umem.batch(48), umem.batch(48)];
        // A packet is filled with its number, and that modulo 4 is its batch.
        let packets: Vec<Vec<u8>> =
            (0..rng.usize(..16)).map(|_| vec![rng.u8(..); rng.usize(1..9000)]).collect();
        for packet in &packets {
            batch.push(packet).unwrap();
        }
        // In some rounds the closure panics or gives a wrong index, which leaves the rest where it is.
        let sorted_count = if round % 30 < 2 { packets.len() / 2 } else { packets.len() };
        let mut seen = 0;
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            batch.sort_into(&mut others, |mut pieces| {
                if seen == sorted_count {
                    return if round % 2 == 0 { Some(3) } else { panic!("on purpose") };
                }
                seen += 1;
                Some(usize::from(pieces.next().unwrap()[0] % 4)).filter(|&index| index < 3)
            })
        }));
        assert_eq!(matches!(outcome, Ok(Ok(()))), sorted_count == packets.len());
        for (index, sorted) in others.iter().chain([&batch]).enumerate() {
            let place =
                |at: usize| if at < sorted_count { usize::from(packets[at][0] % 4) } else { 3 };
            let expected =
                (0..packets.len()).filter(|&at| place(at) == index).map(|at| packets[at].clone());
            let found: Vec<_> =
                sorted.packets().map(|pieces| Vec::from_iter(pieces).concat()).collect();
            let lengths = Vec::from_iter(found.iter().map(|packet| (packet[0], packet.len())));
            assert!(found.into_iter().eq(expected), "round {round}, batch {index}: {lengths:?}");
        }
    }
    assert_eq!((umem.census().pool, elsewhere.census().pool), (64, 48));
}

#[test]
fn sorting_is_refused_before_any_packet_is_changed() {
    let umem = Umem::builder().frames(8).build().unwrap();
    let mut batch = umem.batch(2);
    batch.alloc(2, 60).unwrap();
    let mut foreign = Umem::builder().frames(8).build().unwrap().batch(8);
    foreign.push(b"stays").unwrap();
    for (other, kind) in [(umem.batch(1), ErrorKind::BatchFull), (foreign, ErrorKind::ForeignUmem)]
    {
        let error = batch.sort_into(&mut [umem.batch(2), other], |_| unreachable!()).unwrap_err();
        assert_eq!((error.kind(), batch.len()), (kind, 2));
    }
}
