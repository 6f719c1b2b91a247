//! Described traffic, and putting it in batches.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{Ipv6Addr, SocketAddr};

use xskit::packet::{ip::Editor, udp};
use xskit::testing::{Traffic, TrafficBuilder};
use xskit::{ErrorKind, Umem};

fn packets(builder: TrafficBuilder) -> Vec<Vec<u8>> {
    builder.build().unwrap().packets().collect()
}

fn flow(packet: &[u8]) -> (SocketAddr, SocketAddr) {
    let parsed = udp::parse(packet).unwrap();
    (parsed.source.address, parsed.destination.address)
}

/// How many packets have each size on the wire.
fn sizes(packets: &[Vec<u8>]) -> Vec<(usize, usize)> {
    let mut counts = BTreeMap::new();
    for packet in packets {
        *counts.entry(packet.len() + 4).or_default() += 1;
    }
    counts.into_iter().collect()
}

#[test]
fn the_default_is_one_small_packet() {
    let packets: Vec<_> = Traffic::default().packets().collect();
    assert_eq!(sizes(&packets), [(64, 1)]);
    assert_eq!(
        flow(&packets[0]),
        ("198.19.0.1:9".parse().unwrap(), "198.19.0.2:9".parse().unwrap())
    );
}

#[test]
fn sizes_keep_their_shares_and_grow_to_fit() {
    let imix = packets(Traffic::builder().imix());
    let twelfth = imix.len() / 12;
    assert_eq!(sizes(&imix), [(64, 7 * twelfth), (594, 4 * twelfth), (1518, twelfth)]);
    assert_eq!(sizes(&packets(Traffic::builder().imix().ipv6().vlans(1..=1)))[0].0, 70);
    assert_eq!(sizes(&packets(Traffic::builder().payload(&[1; 100]))), [(146, 1)]);

    let range = sizes(&packets(Traffic::builder().sizes(64..=1518)));
    assert!(range.into_iter().eq((64..=1518).map(|size| (size, 3))));
}

#[test]
fn every_flow_comes_once_with_valid_checksums() {
    let first: Ipv6Addr = "2001:db8::fffe".parse().unwrap();
    let last: Ipv6Addr = "2001:db8::1:2".parse().unwrap();
    let builder = Traffic::builder().destinations(first..=last).source_ports(65_533..=65_535);
    let mut seen = BTreeSet::new();
    for mut packet in packets(builder.vlans(4093..=4094).payload(b"query").size(99)) {
        let tag: Vec<_> = packet.drain(12..16).collect();
        assert!(tag == [0x81, 0, 0x0f, 0xfd] || tag == [0x81, 0, 0x0f, 0xfe]);
        assert!(Editor::new(&mut packet).unwrap().has_valid_checksums());
        assert!(udp::parse(&packet).unwrap().payload.starts_with(b"query\0"));
        let (source, destination) = flow(&packet);
        assert!(source.port() >= 65_533 && (first..=last).contains(&destination.ip()));
        assert!(seen.insert((source, destination, tag)));
    }
    assert_eq!(seen.len(), 5 * 3 * 2);
}

#[test]
fn a_huge_range_is_sampled_from_end_to_end() {
    let everyone = Ipv6Addr::UNSPECIFIED..=Ipv6Addr::from_bits(u128::MAX);
    let builder = Traffic::builder().sources(everyone).destination_ports(0..=u16::MAX);
    assert_eq!(builder.build().unwrap().packets().len(), 65_536);
    let first_bytes: BTreeSet<_> =
        packets(builder.packets(5000).in_turn()).iter().map(|packet| packet[22]).collect();
    assert_eq!(first_bytes.len(), 256);
}

#[test]
fn the_seed_alone_decides_the_order() {
    let builder = Traffic::builder().imix().source_ports(1..=100);
    assert_eq!(packets(builder.clone()), packets(builder.clone()));
    assert_ne!(packets(builder.clone()), packets(builder.clone().seed(1)));

    let ports = packets(builder.in_turn()).into_iter().map(|packet| flow(&packet).0.port());
    assert!(ports.take(300).eq((1..=100).cycle().take(300)));
}

#[test]
#[allow(clippy::reversed_empty_ranges, reason = "that mistake is tested")]
fn a_bad_description_is_explained() {
    let builder = Traffic::builder;
    for (builder, words) in [
        (builder().size(63), "at least 64"),
        (builder().ipv6().size(64), "at least 66"),
        (builder().size(usize::MAX), "at most 65535"),
        (builder().sizes(64..), "at most 65535"),
        (builder().sizes([]), "no sizes"),
        (builder().source_ports(2..=1), "from 2 to 1"),
        (builder().vlans(1..=4095), "0 to 4094"),
        (builder().ipv6().sources([10, 0, 0, 1]..=[10, 0, 0, 1]), "different families"),
        (builder().packets(0), "1 to 4194304"),
        (builder().packets(usize::MAX), "1 to 4194304"),
    ] {
        let error = builder.build().unwrap_err();
        assert!(
            error.kind() == ErrorKind::InvalidInput && error.to_string().contains(words),
            "{error}"
        );
    }
    for (packets, words) in [(vec![], "no packets"), (vec![vec![1; 14], vec![1; 13]], "packet 2")] {
        let error = Traffic::from_packets(packets).unwrap_err();
        assert!(error.to_string().contains(words), "{error}");
    }
}

/// The frames come round again and again, with what earlier packets left in them.
#[test]
fn a_cursor_writes_exactly_the_packets_over_used_frames() {
    let mut rng = fastrand::Rng::with_seed(1);
    for count in [1, 2, 50] {
        let mut packets = Vec::new();
        for _ in 0..count {
            let mut packet = vec![0; rng.usize(14..200)];
            let head = rng.usize(..=packet.len());
            rng.fill(&mut packet[..head]);
            packets.push(packet);
        }
        let traffic = Traffic::from_packets(&packets).unwrap();
        for (mut cursor, template) in [
            (traffic.cursor(), vec![0xee; 200]),
            (traffic.cursor().on_own_frames(), traffic.first()),
        ] {
            let mut batch = Umem::builder().frames(8).template(&template).build().unwrap().batch(7);
            let mut expected = packets.iter().cycle().skip(3);
            cursor.skip(3);
            for _ in 0..100 {
                batch.alloc_unzeroed(7, traffic.longest()).unwrap();
                cursor.overwrite(&mut batch).unwrap();
                assert!(batch.iter().eq(expected.by_ref().take(7)));
                batch.clear();
            }
        }
    }
}

#[test]
fn a_packet_that_finds_no_room_is_the_next_one_again() {
    let traffic = Traffic::builder().size(9000).source_ports(1..=2).build().unwrap();
    let mut cursor = traffic.cursor();
    let mut batch = Umem::builder().frames(16).build_multi_buffer().unwrap().batch(4);
    for packet in traffic.packets() {
        cursor.push_onto(&mut batch).unwrap();
        assert_eq!(cursor.push_onto(&mut batch).unwrap_err().kind(), ErrorKind::BatchFull);
        assert!(batch.packets().flatten().flatten().eq(&packet));
        batch.clear();
    }
}

#[cfg(feature = "pcap")]
#[test]
fn a_capture_gives_its_packets_or_names_its_fault() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("a.pcap");
    let frame = Traffic::builder().size(100).payload(&[7; 54]).build().unwrap().first();
    let write = |link: i32, kept: &[u8], len: usize| {
        let mut file = pcap::Capture::dead(pcap::Linktype(link)).unwrap().savefile(&path).unwrap();
        let ts = libc::timeval { tv_sec: 0, tv_usec: 0 };
        let header = pcap::PacketHeader { ts, caplen: kept.len() as u32, len: len as u32 };
        file.write(&pcap::Packet::new(&header, kept));
    };
    let read = || Traffic::from_capture(&path).map(|traffic| traffic.first());

    write(1, &frame[..50], frame.len());
    assert_eq!(read().unwrap(), [&frame[..50], &[0; 46]].concat());
    // Raw IP, as from a tunnel.
    write(228, &frame[14..], frame.len() - 14);
    assert_eq!(read().unwrap(), frame);
    let plain = std::fs::read(&path).unwrap();
    std::fs::write(&path, zstd::encode_all(&plain[..], 1).unwrap()).unwrap();
    assert_eq!(read().unwrap(), frame);

    for (contents, words) in [
        (&plain[..plain.len() - 1], "cut off at packet 1"),
        (&plain[..24], "no packets"),
        (b"some text", "neither pcap nor pcapng"),
    ] {
        std::fs::write(&path, contents).unwrap();
        let message = read().unwrap_err().to_string();
        assert!(message.contains(words) && message.contains("a.pcap"), "{message}");
    }
    write(105, &frame, frame.len());
    assert!(read().unwrap_err().to_string().contains("link type is 105"));
}
