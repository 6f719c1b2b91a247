//! Each call of the socket.

use std::collections::BTreeSet;
use std::io::{ErrorKind, IoSliceMut};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use futures_util::FutureExt;
use nix::sys::socket::{ControlMessageOwned, MsgFlags, recvmsg, setsockopt, sockopt};
use tokio::time::timeout;
use xskit::Mode;
use xskit::net::{Departure, Ecn, UdpSocket};
use xskit::testing::VethPair;

use super::{bind, builder, canonical, next, run, via_kernel, with_both_families};
use crate::examples::{Example, assert_echoes};
use crate::rig::{PATIENCE, PORT, Rig, datagram, kernel_socket, numbered, scaled};

in_every_mode!(single_datagrams_echo_on_the_fast_path, batches_reply_in_place, the_example_echoes);

fn single_datagrams_echo_on_the_fast_path(rig: &Rig) {
    let socket = bind(rig);
    let client = rig.client();
    run(async {
        // More than there are frames, and every length up to the MTU.
        for round in 0..scaled(3000).max(300) {
            let payload: Vec<u8> =
                (0..(round * 491 + 1472) % 1473).map(|at| (at ^ round) as u8).collect();
            client.send(&payload).unwrap();
            let (received, arrival) = next(&socket).await;
            assert_eq!(received, payload);
            assert_eq!(canonical(arrival.source), client.local_addr().unwrap());
            assert_eq!(socket.send_to(&received, arrival.source).await.unwrap(), payload.len());
            assert_eq!(datagram(&client), payload);
        }
        client.send(b"too long").unwrap();
        assert_eq!(socket.recv_from(&mut [0; 3]).await.unwrap().0, 3);
    });
    assert_eq!(via_kernel(&socket), (0, 0));
}

fn batches_reply_in_place(rig: &Rig) {
    let socket = bind(rig);
    let client = rig.client();
    let mut batch = socket.batch(16);
    run(async {
        for _ in 0..scaled(60) {
            for number in 0..100 {
                client.send(&numbered(number)).unwrap();
            }
            // What a single call has fetched and not given out comes first.
            assert_eq!(next(&socket).await.0, numbered(0));
            let mut expected = 1;
            while expected < 100 {
                timeout(PATIENCE, socket.recv_batch(&mut batch)).await.unwrap().unwrap();
                for mut datagram in batch.iter_mut() {
                    assert_eq!(datagram[..], numbered(expected));
                    assert_eq!(datagram.resize(5000).unwrap_err().kind(), ErrorKind::InvalidInput);
                    if expected % 3 == 0 {
                        datagram.resize(4).unwrap();
                        datagram.resize(expected as usize * 9).unwrap();
                        datagram.reply();
                    }
                    expected += 1;
                }
                socket.send_batch(&mut batch).await.unwrap();
            }
            for number in (3..100_u32).step_by(3) {
                let zeros = vec![0; number as usize * 9 - 4];
                assert_eq!(datagram(&client), [&number.to_be_bytes()[..], &zeros].concat());
            }
        }
        client.send(b"one").unwrap();
        socket.recv_batch(&mut batch).await.unwrap();
        for mut datagram in batch.iter_mut() {
            datagram.reply();
        }
        assert_eq!(
            socket.recv_batch(&mut batch).await.unwrap_err().kind(),
            ErrorKind::InvalidInput
        );
        socket.send_batch(&mut batch).await.unwrap();
        assert_eq!(datagram(&client), b"one");
    });
    assert_eq!(via_kernel(&socket), (0, 0));
}

fn the_example_echoes(rig: &Rig) {
    let Some(mut example) = Example::spawn("udp_server", [rig.near.name(), "7777"]) else { return };
    assert!(example.next_message().contains("echoing"));
    assert_echoes(rig, 20);
}

#[test]
fn many_datagrams_leave_in_order_whichever_way_each_goes() {
    with_both_families(async |rig| {
        let socket = bind(rig);
        let client = rig.client();
        let to = Departure::to(client.local_addr().unwrap());
        let payloads: Vec<_> =
            (0..200).map(|n| if n % 70 == 69 { vec![7; 2000] } else { numbered(n) }).collect();
        let mut datagrams: Vec<_> = payloads.iter().map(|payload| (&payload[..], to)).collect();
        datagrams.insert(150, (b"no route", Departure::to(([10, 0, 0, 1], 9).into())));

        assert_eq!(socket.send_many(&datagrams).await.unwrap(), 150);
        let error = socket.send_many(&datagrams[150..]).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::NetworkUnreachable);
        assert_eq!(socket.send_many(&datagrams[151..]).await.unwrap(), 50);
        for payload in &payloads {
            assert_eq!(&datagram(&client), payload);
        }
        assert_eq!(via_kernel(&socket), (0, 2));
    });
}

/// Has `client` receive the type of service and the TTL of each datagram, for [`marks`].
pub fn hear_marks(client: &std::net::UdpSocket) {
    if client.local_addr().unwrap().is_ipv4() {
        setsockopt(client, sockopt::IpRecvTos, &true).unwrap();
        setsockopt(client, sockopt::Ipv4RecvTtl, &true).unwrap();
    } else {
        setsockopt(client, sockopt::Ipv6RecvTClass, &true).unwrap();
        setsockopt(client, sockopt::Ipv6RecvHopLimit, &true).unwrap();
    }
}

/// The type of service and the TTL of the next datagram, the lower first.
pub fn marks(client: &std::net::UdpSocket) -> Vec<i32> {
    let mut buffer = [0; 9000];
    let mut control = vec![0; 256];
    let mut parts = [IoSliceMut::new(&mut buffer)];
    let message =
        recvmsg::<()>(client.as_raw_fd(), &mut parts, Some(&mut control), MsgFlags::empty());
    let number = |control| match control {
        ControlMessageOwned::Ipv4Tos(class) => class.into(),
        ControlMessageOwned::Ipv6TClass(n)
        | ControlMessageOwned::Ipv4Ttl(n)
        | ControlMessageOwned::Ipv6HopLimit(n) => n,
        other => panic!("{other:?}"),
    };
    let mut numbers: Vec<i32> = message.unwrap().cmsgs().unwrap().map(number).collect();
    numbers.sort_unstable();
    numbers
}

#[test]
fn ecn_ttl_and_addresses_are_the_same_on_both_paths() {
    with_both_families(async |rig| {
        let second: [IpAddr; 2] =
            ["198.18.0.9", "2001:2::9"].map(|address| address.parse().unwrap());
        for address in second {
            rig.near.add_address(address).unwrap();
            rig.far.set_neighbour(address, rig.near.mac()).unwrap();
        }
        let socket = bind(rig);
        for (own, far) in
            second.into_iter().zip([IpAddr::from(rig.far.ipv4()), rig.far.ipv6().into()])
        {
            // Being connected, it hears only answers from the address that it wrote to.
            let client = kernel_socket(&rig.far, (far, 0).into());
            client.connect((own, PORT)).unwrap();
            let own_marks = socket2::SockRef::from(&client);
            if far.is_ipv4() {
                own_marks.set_tos_v4(0xb9).unwrap();
                own_marks.set_ttl_v4(9).unwrap();
            } else {
                own_marks.set_tclass_v6(0xb9).unwrap();
                own_marks.set_unicast_hops_v6(9).unwrap();
            }
            hear_marks(&client);
            let mut arrivals = Vec::new();
            // The longer is fragmented, and so takes the kernel socket.
            for (len, slow) in [(100, 0), (5000, 1)] {
                let before = via_kernel(&socket);
                client.send(&vec![1; len]).unwrap();
                let (payload, arrival) = next(&socket).await;
                assert_eq!(arrival.destination.ip().to_canonical(), own);
                assert_eq!(arrival.dscp, 46);
                assert_eq!(arrival.ecn, Ecn::Ect1);
                assert_eq!(arrival.ttl, 9);
                arrivals.push(arrival);

                socket.send_with(&payload, arrival.reply().ecn(Ecn::Ect0).ttl(33)).await.unwrap();
                assert_eq!(marks(&client), [2, 33]);
                socket.send_with(&payload, arrival.reply()).await.unwrap();
                assert_eq!(marks(&client), [0, socket.ttl().unwrap() as i32]);
                socket.set_ttl(socket.ttl().unwrap() + 1).unwrap();
                assert_eq!(via_kernel(&socket), (before.0 + slow, before.1 + 2 * slow));
            }
            assert_eq!(arrivals[0], arrivals[1]);
        }
        assert_eq!(socket.ttl().unwrap(), 68);
        assert!(socket.set_ttl(256).is_err());
    });
}

#[test]
fn a_connected_socket_hears_its_peer_and_icmp_alone() {
    with_both_families(async |rig| {
        let socket = UdpSocket::bind(rig.near.name(), "0.0.0.0:0").await.unwrap();
        assert_eq!(socket.send(b"").await.unwrap_err().kind(), ErrorKind::NotConnected);
        let peer = kernel_socket(&rig.far, (rig.far.ipv4(), 0).into());
        let stranger = kernel_socket(&rig.far, (rig.far.ipv4(), 0).into());
        socket.connect(peer.local_addr().unwrap()).await.unwrap();
        assert_eq!(socket.peer_addr().unwrap(), peer.local_addr().unwrap());
        let own = socket.local_addr().unwrap();
        stranger.send_to(b"stranger", own).unwrap();
        peer.send_to(b"peer", own).unwrap();
        assert_eq!(next(&socket).await.0, b"peer");
        socket.send(b"hello").await.unwrap();
        assert_eq!(datagram(&peer), b"hello");
        assert_eq!(via_kernel(&socket), (0, 0));

        drop(peer);
        socket.send(b"anyone?").await.unwrap();
        let refused = timeout(PATIENCE, socket.recv(&mut [0; 8])).await.unwrap();
        assert_eq!(refused.unwrap_err().kind(), ErrorKind::ConnectionRefused);
    });
}

#[test]
fn several_tasks_share_a_socket_and_each_is_woken() {
    Rig::with(Mode::Native, |rig| {
        let socket = Arc::new(bind(rig));
        let client = rig.client();
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(2)
            .enable_all()
            .build()
            .unwrap();
        // A call that was polled once and then left must hold nobody up.
        let mut idle_buffer = [0; 8];
        let mut abandoned = Box::pin(socket.recv(&mut idle_buffer));
        assert!(runtime.block_on(async { abandoned.as_mut().now_or_never().is_none() }));
        for _ in 0..scaled(200) {
            // Each task takes one datagram and ends.
            for _ in 0..8 {
                let socket = Arc::clone(&socket);
                runtime.spawn(async move {
                    let (payload, arrival) = next(&socket).await;
                    socket.send_to(&payload, arrival.source).await.unwrap();
                });
            }
            for number in 0..8 {
                client.send(&numbered(number)).unwrap();
            }
            let echoed: BTreeSet<_> = (0..8).map(|_| datagram(&client)).collect();
            assert_eq!(echoed, (0..8).map(numbered).collect());
        }
    });
}

#[test]
fn every_queue_is_heard_by_one_socket_or_by_one_each() {
    Rig::with_veth(VethPair::builder().queues(4), Mode::Native, |rig| {
        let address = |port| SocketAddr::from((rig.near.ipv4(), port));
        let mut sockets = builder(rig).bind_each_queue(address(1)).unwrap();
        assert_eq!(sockets.len(), 4);
        sockets.push(builder(rig).bind(address(2)).unwrap());
        let heard: Vec<_> = (0..5).map(|_| AtomicU32::new(0)).collect();
        let stop = &tokio::sync::Semaphore::new(0);
        std::thread::scope(|scope| {
            for (socket, heard) in sockets.iter().zip(&heard) {
                let echo = async move {
                    loop {
                        let (payload, arrival) = next(socket).await;
                        heard.fetch_add(1, Ordering::Relaxed);
                        socket.send_with(&payload, arrival.reply()).await.unwrap();
                    }
                };
                scope.spawn(move || {
                    run(async {
                        tokio::select! { () = echo => {}, _ = stop.acquire() => {} }
                    })
                });
            }
            for number in 0..200 {
                let client = kernel_socket(&rig.far, (rig.far.ipv4(), 0).into());
                client.send_to(&numbered(number), address(1 + number as u16 % 2)).unwrap();
                assert_eq!(datagram(&client), numbered(number));
            }
            stop.close();
        });
        assert!(heard.into_iter().all(|count| count.into_inner() > 0));
        assert!(sockets.iter().all(|socket| via_kernel(socket) == (0, 0)));
    });
}

#[test]
fn a_deleted_interface_ends_a_receive() {
    with_both_families(async |rig| {
        let socket = bind(rig);
        let waiting = async { timeout(PATIENCE, socket.recv(&mut [0; 8])).await.unwrap() };
        let (received, ()) = tokio::join!(waiting, async { rig.near.delete().unwrap() });
        assert_eq!(received.unwrap_err().kind(), ErrorKind::NotConnected);
    });
}

#[test]
fn a_flood_on_the_kernel_socket_leaves_other_tasks_their_turn() {
    with_both_families(async |rig| {
        let socket = bind(rig);
        let local = kernel_socket(&rig.near, ([127, 0, 0, 1], 0).into());
        let mut batch = socket.batch(8);
        let mut other = None;
        for _ in 0..1000 {
            for _ in 0..2 {
                local.send_to(b"more", ("127.0.0.1", PORT)).unwrap();
            }
            socket.recv_batch(&mut batch).await.unwrap();
            if other.is_none() {
                other = Some(tokio::spawn(async {}));
            }
        }
        assert!(other.unwrap().is_finished());
    });
}
