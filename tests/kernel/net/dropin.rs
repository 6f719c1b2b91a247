//! The calls and options that other sockets have, and several ports and interfaces.

use std::future::poll_fn;
use std::io::ErrorKind;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use bytes::Bytes;
use futures_util::{FutureExt, SinkExt, StreamExt};
use socket2::SockRef;
use tokio::io::{Interest, ReadBuf};
use tokio::time::timeout;
use xskit::FallbackKind;
use xskit::net::{Departure, MtuDiscovery, UdpFramed, UdpSocket};

use super::calls::{hear_marks, marks};
use super::routes::{beyond, branch};
use super::{bind, builder, canonical, next, via_kernel, with_both_families};
use crate::rig::{PATIENCE, PORT, datagram, kernel_socket, wait_until};

#[test]
fn each_way_to_receive_and_send_works_on_both_paths() {
    with_both_families(async |rig| {
        let socket = bind(rig);
        let mut buffer = [0; 16];
        let local = kernel_socket(&rig.near, ([127, 0, 0, 1], 0).into());
        local.connect(("127.0.0.1", PORT)).unwrap();
        for client in [rig.client(), local] {
            assert_eq!(socket.try_recv(&mut buffer).unwrap_err().kind(), ErrorKind::WouldBlock);
            assert!(socket.readable().now_or_never().is_none());
            let ready = socket.ready(Interest::READABLE | Interest::WRITABLE).await.unwrap();
            assert!(ready.is_writable() && !ready.is_readable());
            for word in ["one", "two", "three", "four", "five", "six"] {
                client.send(word.as_bytes()).unwrap();
            }
            timeout(PATIENCE, socket.readable()).await.unwrap().unwrap();
            let peer = socket.try_peek_sender().unwrap();
            assert_eq!(canonical(peer), client.local_addr().unwrap());
            assert_eq!(socket.peek_from(&mut buffer[..2]).await.unwrap(), (2, peer));
            assert_eq!(socket.try_recv(&mut buffer).unwrap(), 3);
            assert_eq!(&buffer[..3], b"one");

            let mut read = ReadBuf::new(&mut buffer);
            poll_fn(|cx| socket.poll_peek(cx, &mut read)).await.unwrap();
            assert_eq!(poll_fn(|cx| socket.poll_recv_from(cx, &mut read)).await.unwrap(), peer);
            assert_eq!(read.filled(), b"twotwo");
            let mut grown = Vec::with_capacity(7);
            assert_eq!(socket.recv_buf_from(&mut grown).await.unwrap(), (5, peer));
            assert_eq!(socket.recv_buf(&mut grown).await.unwrap(), 2);
            assert_eq!(grown, b"threefo");

            // What was peeked at goes into a batch too.
            let mut batch = socket.batch(1);
            socket.peek_sender().await.unwrap();
            assert_eq!(socket.try_recv_batch(&mut batch).unwrap(), 1);
            for mut datagram in batch.iter_mut() {
                datagram.reply();
            }
            socket.try_send_batch(&mut batch).unwrap();
            let mut framed = UdpFramed::new(&socket);
            let (payload, from) = framed.next().await.unwrap().unwrap();
            framed.send((payload.freeze(), from)).await.unwrap();
            let nowhere = (Bytes::new(), ([10, 0, 0, 1], 9).into());
            assert_eq!(
                framed.send(nowhere).await.unwrap_err().kind(),
                ErrorKind::NetworkUnreachable
            );
            socket.writable().await.unwrap();
            socket.try_send_to(b"tried", peer).unwrap();
            poll_fn(|cx| socket.poll_send_to(cx, b"polled", peer)).await.unwrap();
            for word in ["five", "six", "tried", "polled"] {
                assert_eq!(datagram(&client), word.as_bytes());
            }
        }
        assert_eq!(via_kernel(&socket), (6, 4));
    });
}

#[test]
fn an_ordinary_socket_is_adopted_with_its_options_and_its_datagrams() {
    with_both_families(async |rig| {
        let ordinary = kernel_socket(&rig.near, ([0; 4], PORT).into());
        let client = rig.client();
        ordinary.set_ttl(9).unwrap();
        ordinary.connect(client.local_addr().unwrap()).unwrap();
        client.send(b"early").unwrap();
        rig.assert_ping_works();
        let socket = UdpSocket::from_std(rig.near.name(), ordinary).unwrap();
        assert_eq!(next(&socket).await.0, b"early");
        hear_marks(&client);
        client.send(b"late").unwrap();
        assert_eq!(next(&socket).await.0, b"late");
        socket.send(b"answer").await.unwrap();
        assert_eq!(marks(&client), [0, 9]);
        assert_eq!(via_kernel(&socket), (1, 0));

        let unbound = socket2::Socket::new(socket2::Domain::IPV4, socket2::Type::DGRAM, None);
        let error = builder(rig).adopt(unbound.unwrap().into()).unwrap_err();
        assert!(error.to_string().contains("bind it first"), "{error}");
    });
}

#[test]
fn options_hold_however_they_are_set() {
    with_both_families(async |rig| {
        let socket = bind(rig);
        for far in [IpAddr::from(rig.far.ipv4()), rig.far.ipv6().into()] {
            let client = kernel_socket(&rig.far, (far, 0).into());
            let to = Departure::to(client.local_addr().unwrap());
            hear_marks(&client);
            socket.set_dscp(46).unwrap();
            socket.set_ttl(5).unwrap();
            socket.send_with(b"own", to).await.unwrap();
            socket.send_with(b"chosen", to.dscp(10)).await.unwrap();
            assert_eq!([marks(&client), marks(&client)], [[5, 46 << 2], [5, 10 << 2]]);

            // The descriptor is kept, so only the socket's thread can find out.
            let kept = SockRef::from(&socket);
            socket.send_with(b"between", to).await.unwrap();
            kept.set_ttl_v4(6).unwrap();
            kept.set_unicast_hops_v6(6).unwrap();
            wait_until("the TTL is followed", || {
                socket.try_send_with(b"later", to).unwrap();
                marks(&client)[0] == 6
            });
        }
        assert_eq!(socket.dscp().unwrap(), 46);
        assert_eq!(via_kernel(&socket), (0, 0));
        assert_eq!(socket.set_dscp(64).unwrap_err().kind(), ErrorKind::InvalidInput);

        let client = rig.client();
        socket.set_mtu_discovery(MtuDiscovery::Do).unwrap();
        assert_eq!(socket.mtu_discovery().unwrap(), MtuDiscovery::Do);
        let error = socket.send_to(&[0; 1473], client.local_addr().unwrap()).await.unwrap_err();
        assert_eq!(error.raw_os_error(), Some(libc::EMSGSIZE));

        socket.bind_device(Some(b"lo")).unwrap();
        assert_eq!(socket.device().unwrap().unwrap(), b"lo");
        client.send(b"refused").unwrap();
        assert_eq!(client.recv(&mut []).unwrap_err().kind(), ErrorKind::ConnectionRefused);
        socket.bind_device(None).unwrap();

        // This filter cuts each payload to one byte.
        SockRef::from(&socket).attach_filter(&[socket2::SockFilter::new(6, 0, 0, 9)]).unwrap();
        let fallback = socket
            .fallbacks()
            .into_iter()
            .find(|fallback| fallback.kind() == FallbackKind::FastPath);
        assert_eq!(fallback.unwrap().reason(), "the socket has a socket filter");
        client.send(b"cut").unwrap();
        assert_eq!(next(&socket).await.0, b"c");
    });
}

#[test]
fn an_option_holds_for_the_next_send_though_the_settings_were_read_just_before_it_was_set() {
    with_both_families(async |rig| {
        let socket = bind(rig);
        let client = rig.client();
        hear_marks(&client);
        let lent = SockRef::from(&socket);
        // The socket's own thread reads the settings twice a second, and this call reads them too.
        tokio::time::sleep(Duration::from_millis(700)).await;
        socket.fallbacks();
        lent.set_ttl_v4(6).unwrap();
        socket.send_to(b"next", client.local_addr().unwrap()).await.unwrap();
        assert_eq!(marks(&client), [0, 6]);
        assert_eq!(via_kernel(&socket), (0, 0));
    });
}

#[test]
fn an_ipv6_socket_can_leave_ipv4_to_another() {
    with_both_families(async |rig| {
        let six = builder(rig).only_v6(true).bind(([0; 8], PORT).into()).unwrap();
        let four = builder(rig).bind(([0; 4], PORT).into()).unwrap();
        let client = kernel_socket(&rig.far, ([0; 8], 0).into());
        for (socket, to) in [(&four, IpAddr::from(rig.near.ipv4())), (&six, rig.near.ipv6().into())]
        {
            client.send_to(b"query", (to, PORT)).unwrap();
            assert_eq!(next(socket).await.1.destination.ip(), to);
            assert_eq!(via_kernel(socket).0, 0);
            assert_eq!(socket.only_v6().unwrap(), to.is_ipv6());
        }
    });
}

#[test]
fn a_range_of_ports_answers_from_the_one_that_was_asked() {
    with_both_families(async |rig| {
        let socket = builder(rig).last_port(PORT + 99).bind(([0; 4], PORT).into()).unwrap();
        for (link, to) in [(&rig.far, rig.near.ipv4()), (&rig.near, [127, 0, 0, 1].into())] {
            let client = kernel_socket(link, ([0; 4], 0).into());
            for port in PORT..PORT + 100 {
                client.send_to(&port.to_be_bytes(), (to, port)).unwrap();
            }
            for _ in 0..100 {
                let (payload, arrival) = next(&socket).await;
                assert_eq!(payload, arrival.destination.port().to_be_bytes());
                socket.send_with(b"", arrival.reply()).await.unwrap();
                assert_eq!(
                    client.recv_from(&mut []).unwrap().1,
                    (to, arrival.destination.port()).into()
                );
            }
        }
        assert_eq!(via_kernel(&socket), (100, 100));
        let outside = Departure::to((rig.far.ipv4(), 9).into()).source_port(PORT + 100);
        assert_eq!(
            socket.send_with(b"", outside).await.unwrap_err().kind(),
            ErrorKind::AddrNotAvailable
        );
        let taken = builder(rig).last_port(PORT).bind(([0; 4], PORT - 5).into());
        assert_eq!(taken.unwrap_err().kind(), ErrorKind::AddrInUse);
    });
}

#[test]
fn one_address_is_served_on_two_interfaces_and_outlives_one() {
    with_both_families(async |rig| {
        let second = branch(&rig.near, 2);
        let socket = builder(rig).also_on("up2").bind((rig.near.ipv4(), PORT).into()).unwrap();
        let clients = [rig.client(), kernel_socket(second.far(), (beyond(2, 2)[0], 0).into())];
        let mut batch = socket.batch(8);
        // Each datagram goes out by the other interface, and then back by its own.
        for (from, to) in [(0, 1), (1, 0), (1, 1)] {
            clients[from].send_to(b"across", (rig.near.ipv4(), PORT)).unwrap();
            timeout(PATIENCE, socket.recv_batch(&mut batch)).await.unwrap().unwrap();
            let target = Departure::to(clients[to].local_addr().unwrap());
            for mut datagram in batch.iter_mut() {
                datagram.forward(target);
            }
            socket.send_batch(&mut batch).await.unwrap();
            assert_eq!(datagram(&clients[to]), b"across");
        }
        second.near().delete().unwrap();
        wait_until("the loss shows", || {
            socket.fallbacks().iter().any(|fallback| fallback.reason().contains("up2 was deleted"))
        });
        clients[0].send(b"still").unwrap();
        assert_eq!(next(&socket).await.0, b"still");
        assert_eq!(via_kernel(&socket), (0, 0));
    });
}

#[test]
fn connecting_keeps_what_was_queued() {
    with_both_families(async |rig| {
        let socket = builder(rig).bind(([0; 4], PORT).into()).unwrap();
        let stranger = rig.client();
        for port in [PORT + 1, 0] {
            stranger.send(b"queued").unwrap();
            rig.assert_ping_works();
            let peer = SocketAddr::from((rig.far.ipv4(), port));
            socket.connect(peer).await.unwrap();
            let expected = if port == 0 { None } else { Some(peer) };
            assert_eq!(socket.peer_addr().ok(), expected);
            assert_eq!(next(&socket).await.0, b"queued");
            socket.connect(stranger.local_addr().unwrap()).await.unwrap();
        }
    });
}

#[test]
fn an_icmp_error_reaches_a_connected_sender() {
    with_both_families(async |rig| {
        let socket = bind(rig);
        socket.connect((rig.far.ipv4(), 9)).await.unwrap();
        let refused = async {
            loop {
                socket.send(b"anyone?").await?;
                tokio::time::sleep(Duration::from_millis(20)).await;
            }
        };
        let refused: std::io::Result<()> = timeout(PATIENCE, refused).await.unwrap();
        assert_eq!(refused.unwrap_err().kind(), ErrorKind::ConnectionRefused);
        wait_until("`take_error` has one", || {
            let _ = socket.try_send(b"anyone?");
            socket.take_error().unwrap().is_some()
        });
    });
}
