//! Which datagrams a socket gets, and which it must leave alone.

use std::io::ErrorKind;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use xskit::net::UdpSocket;
use xskit::packet::udp::{self, Endpoint};
use xskit::{Mode, Want};

use super::{
    bind, builder, ip, next, run, until_heard_on_the_fast_path, via_kernel, with_both_families,
};
use crate::rig::{
    PATIENCE, PORT, Rig, bind_when_free, datagram, kernel_socket, numbered, wait_until,
};

in_every_mode!(a_stalled_socket_does_not_starve_the_others, bad_packets_are_dropped_and_counted);

#[test]
fn the_port_is_reserved_and_all_is_given_back() {
    with_both_families(async |rig| {
        let address = SocketAddr::from((rig.near.ipv4(), PORT));
        let socket = bind(rig);
        assert_eq!(std::net::UdpSocket::bind(address).unwrap_err().kind(), ErrorKind::AddrInUse);
        assert_eq!(builder(rig).bind(address).unwrap_err().kind(), ErrorKind::AddrInUse);
        let other = builder(rig).bind((rig.near.ipv4(), 0).into()).unwrap();
        drop(socket);
        let local = kernel_socket(&rig.near, address);
        rig.client().send(b"for the kernel again").unwrap();
        assert_eq!(datagram(&local), b"for the kernel again");
        drop(other);
        rig.await_no_program();
    });
}

#[test]
fn a_bind_that_cannot_work_says_why() {
    with_both_families(async |rig| {
        let any = SocketAddr::from(([0; 4], 0));
        let _first = bind(rig);
        for (builder, words) in [
            (UdpSocket::builder("absent0"), "no such interface"),
            (UdpSocket::builder("lo"), "not an Ethernet interface"),
            (builder(rig).native(Want::Never), "open in native mode"),
            (builder(rig).queue_depth(100), "queue_depth is 100"),
            (builder(rig).frames_per_queue(0), "frames_per_queue is 0"),
            (builder(rig).last_port(9), "from 0 to 9"),
        ] {
            let error = builder.bind(any).unwrap_err();
            assert!(error.to_string().contains(words), "{error}");
        }
    });
}

#[test]
fn what_reaches_the_kernel_is_delivered_too() {
    with_both_families(async |rig| {
        let socket = bind(rig);
        let client = kernel_socket(&rig.far, (rig.far.ipv4(), 0).into());
        let local = kernel_socket(&rig.near, ([127, 0, 0, 1], 0).into());
        let mut batch = socket.batch(8);
        let six = kernel_socket(&rig.far, (rig.far.ipv6(), 0).into());
        client.set_broadcast(true).unwrap();
        let own = IpAddr::from(rig.near.ipv4());
        let large = numbered(899).repeat(70);
        for (from, to, payload) in [
            (&client, own, &large[..]),
            (&six, rig.near.ipv6().into(), &large[..3000]),
            (&local, Ipv4Addr::LOCALHOST.into(), b"loopback"),
            (&client, [198, 18, 0, 255].into(), b"broadcast"),
        ] {
            from.send_to(payload, (to, PORT)).unwrap();
            tokio::time::timeout(PATIENCE, socket.recv_batch(&mut batch)).await.unwrap().unwrap();
            for mut datagram in batch.iter_mut() {
                assert_eq!(&datagram[..], payload);
                assert_eq!(datagram.arrival().destination.ip().to_canonical(), to);
                datagram.reply();
            }
            socket.send_batch(&mut batch).await.unwrap();
            let mut echo = vec![0; 65536];
            let len = from.recv(&mut echo).unwrap();
            assert_eq!(&echo[..len], payload);
        }
        // The answer to the broadcast is plain unicast.
        assert_eq!(via_kernel(&socket), (4, 3));
        let error =
            socket.send_to(&vec![0; 65508], client.local_addr().unwrap()).await.unwrap_err();
        assert_eq!(error.raw_os_error(), Some(libc::EMSGSIZE));
    });
}

#[test]
fn only_what_is_for_this_host_is_taken() {
    with_both_families(async |rig| {
        let socket = bind(rig);
        let at = |host| Endpoint {
            address: ([198, 18, 0, host], PORT).into(),
            ..rig.near.endpoint(PORT)
        };
        let packet = |from, to, text: &str| udp::build(from, to, text.as_bytes()).unwrap();
        let far = rig.far.endpoint(PORT);
        // Says whether a packet got in before one that must.
        let is_heard = async |first: Vec<u8>| {
            rig.inject(&[first, rig.inbound(b"last")]);
            let is_heard = next(&socket).await.0 != b"last";
            if is_heard {
                assert_eq!(next(&socket).await.0, b"last");
            }
            is_heard
        };
        assert!(!is_heard(packet(far, at(9), "another address")).await);
        assert!(!is_heard(packet(far, Endpoint { mac: [2; 6], ..at(1) }, "another MAC")).await);
        assert!(!is_heard(packet(at(1), at(1), "claims to be us")).await);

        // A service address on `lo`, as anycast servers have it.
        for (change, heard) in [("add", true), ("del", false)] {
            ip(&rig.near, &format!("address {change} 198.18.0.9/32 dev lo"));
            let start = std::time::Instant::now();
            loop {
                let before = via_kernel(&socket);
                if is_heard(packet(far, at(9), "new")).await == heard
                    && via_kernel(&socket) == before
                {
                    break;
                }
                // One that came through the kernel may have been overtaken.
                let late = tokio::time::timeout(PATIENCE / 200, socket.recv(&mut [0; 8])).await;
                assert!(start.elapsed() < PATIENCE, "{late:?}");
            }
        }
    });
}

#[test]
fn sockets_on_one_port_get_their_own_addresses() {
    with_both_families(async |rig| {
        let own = [IpAddr::from(rig.near.ipv4()), [198, 18, 0, 9].into(), rig.near.ipv6().into()];
        rig.near.add_address(own[1]).unwrap();
        let sockets = own.map(|address| builder(rig).bind((address, PORT).into()).unwrap());
        let client = kernel_socket(&rig.far, ([0; 8], 0).into());
        for to in own {
            client.send_to(to.to_string().as_bytes(), (to, PORT)).unwrap();
        }
        for (socket, address) in sockets.iter().zip(own) {
            assert_eq!(next(socket).await.0, address.to_string().into_bytes());
            assert_eq!(via_kernel(socket).0, 0);
        }
    });
}

fn a_stalled_socket_does_not_starve_the_others(rig: &Rig) {
    // Each socket holds 128 datagrams, whichever queues they come on.
    let depth = 128 / rig.near.device().unwrap().rx_queues();
    let builder = builder(rig).queue_depth(depth);
    let on = |port| bind_when_free(|| builder.bind((rig.near.ipv4(), port).into()));
    let stalled = on(1);
    let client = kernel_socket(&rig.far, (rig.far.ipv4(), 0).into());
    run(async {
        // Each round closes a socket that is full, and sends more than there are frames in all.
        for round in 0..14 {
            let closing = on(2);
            let served = on(3);
            for number in 0..140 {
                for port in 1..=3 {
                    client.send_to(&numbered(round + number), (rig.near.ipv4(), port)).unwrap();
                }
                assert_eq!(next(&served).await.0, numbered(round + number));
            }
            wait_until("the excess is counted", || {
                closing.statistics().unwrap().drops.total() == 12
            });
        }
        assert_eq!(next(&stalled).await.0, numbered(0));
    });
    assert_eq!(stalled.statistics().unwrap().drops.total(), 14 * 140 - 128);
}

fn bad_packets_are_dropped_and_counted(rig: &Rig) {
    let socket = bind(rig);
    let good = rig.inbound(&[5; 30]);
    let with = |at: usize, byte| [&good[..at], &[byte], &good[at + 1..]].concat();
    let from_a_group = Endpoint { address: ([224, 0, 0, 1], 9).into(), ..rig.far.endpoint(9) };
    // A byte of the payload, and the TTL.
    let corrupt = [with(50, 6), with(22, 1)];
    // Cut short, with a UDP length that is too small or too large, and from a group.
    let malformed = [
        good[..good.len() - 1].to_vec(),
        with(39, 7),
        with(39, 39),
        udp::build(from_a_group, rig.near.endpoint(PORT), &[0; 30]).unwrap(),
    ];
    let padded = [&good[..], &[9; 20]].concat();
    rig.inject(&[&corrupt[..], &malformed, &[padded]].concat());
    assert_eq!(run(next(&socket)).0, [5; 30]);
    let statistics = socket.statistics().unwrap();
    assert_eq!(statistics.drops.bad_checksum, 2);
    assert_eq!(statistics.drops.malformed, 4);
}

#[test]
fn unfinished_checksums_can_be_refused() {
    Rig::with(Mode::Native, |rig| {
        let socket =
            builder(rig).unfinished_checksums(false).bind((rig.near.ipv4(), PORT).into()).unwrap();
        let client = rig.client();
        client.send(b"unfinished").unwrap();
        rig.inject(&[rig.inbound(b"whole")]);
        assert_eq!(run(next(&socket)).0, b"whole");
        assert_eq!(socket.statistics().unwrap().drops.bad_checksum, 1);
    });
}

#[test]
fn connecting_gives_up_the_other_addresses_and_peers() {
    with_both_families(async |rig| {
        let second = [198, 18, 0, 9].into();
        rig.near.add_address(second).unwrap();
        rig.far.set_neighbour(second, rig.near.mac()).unwrap();
        let socket = builder(rig).bind(([0; 4], PORT).into()).unwrap();
        let first = kernel_socket(&rig.far, (rig.far.ipv4(), 0).into());
        let peer = kernel_socket(&rig.far, (rig.far.ipv4(), 0).into());
        first.connect((rig.near.ipv4(), PORT)).unwrap();
        peer.connect((rig.near.ipv4(), PORT)).unwrap();
        socket.connect(first.local_addr().unwrap()).await.unwrap();
        socket.connect(peer.local_addr().unwrap()).await.unwrap();

        let other = kernel_socket(&rig.near, (second, PORT).into());
        other.set_nonblocking(true).unwrap();
        first.set_nonblocking(true).unwrap();
        wait_until("the other socket gets its own", || {
            peer.send_to(b"for the other", (second, PORT)).unwrap();
            other.recv(&mut [0; 16]).is_ok()
        });
        wait_until("a stranger is refused", || {
            let sent = first.send(b"stranger").and_then(|_| first.recv(&mut [0; 8]));
            sent.is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused)
        });
        peer.send(b"peer").unwrap();
        assert_eq!(next(&socket).await.0, b"peer");
        until_heard_on_the_fast_path(&socket, &peer).await;
    });
}
