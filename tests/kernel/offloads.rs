//! Checksums, timestamps and launch times on sending.

use std::process::Command;
use std::time::Duration;

use nix::time::{ClockId, clock_gettime};
use xskit::packet::udp;
use xskit::testing::VethPair;
use xskit::{Batch, ErrorKind, FallbackKind, Filter, Mode, Socket, Want};

use crate::rig::{HEADERS, PATIENCE, Rig, datagram, numbered, skip};
use crate::startup::assert_fails;
use crate::traffic::assert_arrive;

in_every_mode!(
    checksums_are_right_whoever_computes_them,
    a_request_that_cannot_be_met_never_reaches_the_ring
);

fn socket(rig: &Rig, checksum_offload: Want) -> Socket {
    rig.socket_with(rig.umem().tx_metadata(true), rig.options().checksum_offload(checksum_offload))
}

/// Adds a packet whose payload is written, and whose front moves, after the request.
fn push_unfinished(rig: &Rig, batch: &mut Batch, number: u32) {
    let payload = numbered(number);
    batch.push(&rig.outbound(&vec![0xaa; payload.len()])).unwrap();
    let mut packet = batch.get_mut(batch.len() - 1).unwrap();
    udp::request_checksum(&mut packet).unwrap();
    packet[HEADERS..].copy_from_slice(&payload);
    packet.grow_front(5).unwrap();
    packet.shrink_front(5).unwrap();
}

fn checksums_are_right_whoever_computes_them(rig: &Rig) {
    if rig.mode != Mode::ZeroCopy {
        // With its own offload on, veth would pass the packets unfinished and unchecked.
        let ethtool = ["/usr/sbin/ethtool", "/sbin/ethtool", "/bin/ethtool"]
            .into_iter()
            .find(|path| std::fs::exists(path).unwrap());
        let Some(ethtool) = ethtool else { return skip("it needs ethtool") };
        let output = Command::new(ethtool).args(["-K", "near0", "tx", "off"]).output().unwrap();
        assert!(output.status.success(), "{output:?}");
    }
    let client = rig.client();
    for want in [Want::Preferred, Want::Never] {
        let mut socket = socket(rig, want);
        let fallbacks = socket.info().fallbacks();
        let explained =
            fallbacks.iter().any(|fallback| fallback.kind() == FallbackKind::ChecksumOffload);
        assert_eq!(socket.info().tx_offloads().checksum, want == Want::Preferred && !explained);
        let mut batch = socket.batch(64);
        // The far kernel drops this one, which shows that it checks the others.
        let mut wrong = rig.outbound(b"a wrong checksum..");
        wrong[HEADERS] ^= 1;
        batch.push(&wrong).unwrap();
        for number in 0..60 {
            push_unfinished(rig, &mut batch, number);
        }
        socket.send_all(&mut batch).unwrap();
        assert_arrive(&client, 0..60);
    }
}

#[test]
fn a_checksum_spans_pieces_of_odd_length_and_follows_a_new_front() {
    Rig::with_veth(VethPair::builder().mtu(9000), Mode::Native, |rig| {
        let umem = rig.umem().tx_metadata(true).headroom(1).build_multi_buffer().unwrap();
        let queues =
            match rig.binding().options(rig.options().checksum_offload(Want::Never)).tx(&umem) {
                Err(error) if error.kind() == ErrorKind::Unsupported => {
                    return skip(error.reason());
                }
                queues => queues.unwrap(),
            };
        let mut socket = Socket::sender(queues).unwrap();
        let client = rig.client();
        let mut batch = umem.batch(8);
        let payload: Vec<u8> = (0..8001_u32).map(|index| (index * 13) as u8).collect();
        let mut packet = rig.outbound(&payload);
        let pseudo_header = [&packet[26..34], &[0, 17], &packet[38..40]].concat();
        let seed =
            !etherparse::checksum::Sum16BitWords::new().add_slice(&pseudo_header).ones_complement();
        packet[40..42].copy_from_slice(&seed.to_ne_bytes());
        batch.push(&packet[14..]).unwrap();
        let mut first = batch.packets_mut().flatten().next().unwrap();
        first.request_checksum(20, 6).unwrap();
        first.grow_front(14).unwrap().copy_from_slice(&packet[..14]);
        socket.send_all(&mut batch).unwrap();
        let mut buffer = [0; 9000];
        let len = client.recv(&mut buffer).unwrap();
        assert!(buffer[..len] == payload);
    });
}

fn a_request_that_cannot_be_met_never_reaches_the_ring(rig: &Rig) {
    let mut socket = socket(rig, Want::Never);
    let client = rig.client();
    let mut batch = socket.batch(4);
    for number in 0..3 {
        push_unfinished(rig, &mut batch, number);
    }
    let mut second = batch.get_mut(1).unwrap();
    assert_eq!(second.headroom(), 256 - 24);
    assert!(second.request_checksum(second.len() - 1, 0).is_err());
    assert!(second.request_checksum(usize::MAX, 2).is_err());
    second.resize(41).unwrap();
    assert_fails(
        socket.send_all(&mut batch),
        ErrorKind::InvalidInput,
        &["checksum", "clear_requests"],
    );
    assert_eq!(batch.len(), 2);

    if !socket.info().tx_offloads().timestamp {
        let mut refused = batch.get_mut(0).unwrap();
        refused.clear_requests();
        refused.request_timestamp(0).unwrap();
        assert_fails(socket.try_send(&mut batch), ErrorKind::Unsupported, &["timestamp", "6.17"]);
    }
    batch.retain_mut(|packet| packet.len() > 41);
    socket.send_all(&mut batch).unwrap();
    assert_eq!([datagram(&client), datagram(&client)], [numbered(0), numbered(2)]);
    assert_eq!(socket.info().counters().read().drops.tx_invalid, 0);
}

#[test]
fn timestamps_come_back_with_their_tokens_and_launch_times_pass() {
    Rig::with(Mode::Native, |rig| {
        let mut socket = rig.socket_with(rig.umem().frames(16).tx_metadata(true), rig.options());
        let client = rig.client();
        if !socket.info().tx_offloads().timestamp {
            return skip("this kernel could write a timestamp late");
        }
        let now = || Duration::from(clock_gettime(ClockId::CLOCK_TAI).unwrap()).as_nanos() as u64;
        let mut batch = socket.batch(1);
        // The few frames come round with and without requests.
        for number in 0..100 {
            batch.push(&rig.outbound(&numbered(number))).unwrap();
            let mut packet = batch.get_mut(0).unwrap();
            let before = now();
            if number % 3 == 0 {
                packet.request_timestamp(number.into()).unwrap();
                packet.request_launch_time(before).unwrap();
                udp::request_checksum(&mut packet).unwrap();
            }
            socket.send_all(&mut batch).unwrap();
            assert_eq!(datagram(&client), numbered(number));
            assert!(socket.flush_timeout(PATIENCE).unwrap());
            let stamp = socket.info().next_timestamp();
            if number % 3 == 0 {
                let stamp = stamp.unwrap();
                assert_eq!(stamp.token, u64::from(number));
                assert!((before..=now()).contains(&stamp.nanoseconds.unwrap()), "{stamp:?}");
            } else {
                assert_eq!(stamp, None);
            }
        }
    });
}

#[test]
fn what_is_required_and_missing_is_named() {
    Rig::with(Mode::Native, |rig| {
        let with = |options| rig.port(Filter::none()).options(options).open();
        assert_fails(
            with(rig.options().checksum_offload(Want::Required)),
            ErrorKind::Unsupported,
            &["tx_metadata"],
        );
        assert_fails(
            with(rig.options().xmit_batch(64)),
            ErrorKind::Unsupported,
            &["XDP_GENERIC_XMIT_BATCH", "unsupported"],
        );
        assert_fails(
            with(rig.options().xmit_batch(0)),
            ErrorKind::InvalidInput,
            &["xmit_batch is 0"],
        );
        let mut batch = rig.umem().build().unwrap().batch(1);
        batch.push(&[0; 60]).unwrap();
        assert_fails(
            batch.get_mut(0).unwrap().request_timestamp(1),
            ErrorKind::InvalidInput,
            &["tx_metadata"],
        );
    });
}
