//! Choosing among the sockets of one address by something in the datagram.

use std::collections::BTreeSet;
use std::io::ErrorKind;
use std::net::UdpSocket;
use std::thread;

use xskit::net::{BlockingUdpSocket, OnThreads, SteerBy, UdpBuilder};
use xskit::testing::VethPair;
use xskit::{Mode, Want};

use super::builder_of;
use crate::allocation::allocations_in;
use crate::rig::{PATIENCE, PORT, Rig, kernel_socket, wait_until};

const CLIENTS: u8 = 16;

/// Runs `test` on four queues, and then on the kernel's path.
fn on_both_paths(test: impl Fn(&Rig, UdpBuilder<OnThreads>)) {
    for fast_path in [Want::Required, Want::Never] {
        Rig::with_veth(VethPair::builder().queues(4), Mode::Native, |rig| {
            test(rig, builder_of(rig).fast_path(fast_path));
        });
    }
}

fn bind(builder: &UdpBuilder<OnThreads>, count: usize) -> Vec<BlockingUdpSocket> {
    let sockets = builder.bind_several(([0; 8], PORT).into(), count).unwrap();
    for socket in &sockets {
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
    }
    sockets
}

/// Their flows are spread over the queues.
fn clients(rig: &Rig) -> Vec<UdpSocket> {
    let mut clients = Vec::new();
    for _ in 0..CLIENTS {
        let client = kernel_socket(&rig.far, (rig.far.ipv4(), 0).into());
        client.connect((rig.near.ipv4(), PORT)).unwrap();
        clients.push(client);
    }
    clients
}

/// Each datagram's first two bytes, and the index of the socket that got it.
fn gather(sockets: &[BlockingUdpSocket], count: usize) -> Vec<([u8; 2], usize)> {
    let mut all = Vec::new();
    wait_until("all have come", || {
        for (index, socket) in sockets.iter().enumerate() {
            let mut start = [0; 2];
            while socket.try_recv(&mut start).is_ok() {
                all.push((start, index));
            }
        }
        all.len() >= count
    });
    assert_eq!(all.len(), count);
    all
}

#[test]
fn a_field_of_the_payload_chooses_the_socket_and_each_flow_keeps_its_order() {
    const SESSIONS: u16 = 300;
    for count in [4, 3, 6] {
        on_both_paths(|rig, builder| {
            let sockets = bind(&builder.steer_by(SteerBy::Payload(1..3)), count);
            let clients = clients(rig);
            thread::scope(|scope| {
                for (index, socket) in sockets.iter().enumerate() {
                    scope.spawn(move || {
                        // The session that each client is to name next.
                        let mut next = [index; CLIENTS as usize];
                        let mut batch = socket.batch(16);
                        while next.iter().any(|&session| session < SESSIONS.into()) {
                            socket.recv_batch(&mut batch).unwrap();
                            for datagram in batch.iter_mut() {
                                let [client, high, low] = datagram[..] else {
                                    panic!("{datagram:?}")
                                };
                                let next = &mut next[usize::from(client)];
                                assert_eq!(usize::from(u16::from_be_bytes([high, low])), *next);
                                *next += count;
                            }
                        }
                    });
                }
                for session in 0..SESSIONS {
                    let [high, low] = session.to_be_bytes();
                    for (number, client) in (0..).zip(&clients) {
                        client.send(&[number, high, low]).unwrap();
                    }
                    // Nothing overflows, however slow the readers are.
                    let received = || {
                        sockets
                            .iter()
                            .map(|socket| socket.statistics().unwrap().rx_packets)
                            .sum::<u64>()
                    };
                    let sent = u64::from(session) * u64::from(CLIENTS);
                    wait_until("the readers keep up", || received() + 200 >= sent);
                }
            });
        });
    }
}

#[test]
fn a_peer_always_gets_the_same_socket_when_no_field_names_one() {
    for steer_by in [SteerBy::Peer, SteerBy::Queue, SteerBy::Payload(5..6)] {
        on_both_paths(|rig, builder| {
            let sockets = bind(&builder.steer_by(steer_by.clone()), 3);
            for (number, client) in (0..).zip(clients(rig)) {
                for _ in 0..4 {
                    client.send(&[number, 0]).unwrap();
                }
            }
            let pairs = BTreeSet::from_iter(gather(&sockets, 4 * usize::from(CLIENTS)));
            assert_eq!(pairs.len(), usize::from(CLIENTS), "{pairs:?}");
            assert!(BTreeSet::from_iter(pairs.iter().map(|&(_, socket)| socket)).len() > 1);
        });
    }
}

#[test]
fn a_call_that_does_not_wait_finds_its_datagram_behind_those_of_others() {
    on_both_paths(|rig, builder| {
        let sockets = bind(&builder.steer_by(SteerBy::Payload(0..1)), 4);
        let client = rig.client();
        for _ in 0..300 {
            client.send(&[1]).unwrap();
        }
        for socket in 0..4 {
            client.send(&[socket]).unwrap();
        }
        rig.assert_ping_works();
        // On the fast path only one socket hears this client's queue, and the watchdog stands in for it.
        if sockets[0].mode() == Mode::Kernel {
            assert_eq!(sockets[0].try_recv(&mut [9]).unwrap(), 1);
        } else {
            assert_eq!(sockets[0].recv(&mut [9]).unwrap(), 1);
        }
    });
}

#[test]
fn the_datagrams_of_a_closed_socket_go_to_the_next_and_draining_loses_none() {
    on_both_paths(|rig, builder| {
        let mut sockets = bind(&builder.steer_by(SteerBy::Payload(0..1)), 4);
        sockets.remove(1);
        for client in clients(rig) {
            for socket in 0..4 {
                client.send(&[socket]).unwrap();
            }
        }
        rig.assert_ping_works();
        sockets[0].drain();
        for (socket, named) in sockets.iter().zip([&[0][..], &[1, 2], &[3]]) {
            let mut payload = [9];
            for _ in 0..named.len() * usize::from(CLIENTS) {
                socket.recv(&mut payload).unwrap();
                assert!(named.contains(&payload[0]));
            }
            assert_eq!(socket.recv(&mut payload).unwrap_err().kind(), ErrorKind::ConnectionAborted);
        }
    });
}

#[test]
fn steering_and_keeping_peers_allocate_nothing() {
    on_both_paths(|rig, builder| {
        let sockets = bind(&builder.steer_by(SteerBy::Payload(0..1)).keep_peers(PATIENCE), 4);
        for client in clients(rig) {
            for socket in 0..4 {
                client.send(&[socket]).unwrap();
            }
        }
        let mut left = 4 * CLIENTS;
        let receive = || {
            wait_until("all have come", || {
                for socket in &sockets {
                    left -= u8::from(socket.try_recv(&mut []).is_ok());
                }
                left == 0
            });
        };
        assert_eq!(allocations_in(receive), 0);
    });
}

#[test]
fn settings_that_cannot_work_are_refused() {
    on_both_paths(|_, builder| {
        let keeping = builder.clone().keep_peers(PATIENCE);
        for (builder, count, words) in [
            (builder.clone(), 0, "0 sockets"),
            (builder.clone(), 1025, "1 to 1024"),
            (builder.clone().steer_by(SteerBy::Payload(4..4)), 2, "1 to 8 bytes"),
            (builder.clone().steer_by(SteerBy::Payload(0..9)), 2, "1 to 8 bytes"),
            (builder.clone().steer_by(SteerBy::Payload(70_000..70_001)), 2, "70000"),
            (builder.keep_peers(std::time::Duration::ZERO), 1, "above zero"),
            (keeping.clone().most_peers(0), 1, "most_peers is 0"),
            (keeping.most_peers(usize::MAX), 1, "1 to 16777216"),
        ] {
            let error = builder.bind_several(([0; 8], PORT).into(), count).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::InvalidInput);
            assert!(error.to_string().contains(words), "{error}");
        }
    });
}
