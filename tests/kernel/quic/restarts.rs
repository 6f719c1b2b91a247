//! How a server that has been replaced comes to its end.

use std::io::ErrorKind;
use std::thread;
use std::time::Duration;

use quinn::TokioRuntime;
use xskit::Want;
use xskit::net::SteerBy;
use xskit::net::quinn::QuinnSocket;

use super::crowd::Crowd;
use super::*;
use crate::rig::{datagram, kernel_socket, wait_until};

const NEVER: Duration = Duration::from_secs(3600);

fn drain(server: &Server, deadline: Duration) {
    server.await_replaced();
    in_time(&server.runtime, server.quic.drain(deadline, 7_u32.into(), b"restarting"));
}

#[test]
fn new_connections_go_to_the_new_server_and_the_old_ones_are_closed_at_the_deadline() {
    for fast_path in [Want::Required, Want::Never] {
        with_four_queues(|rig| {
            let identity = Identity::new();
            let socket = replaceable(rig).fast_path(fast_path);
            let old = Server::echoing(socket.clone(), 4, &identity);
            let early = Crowd::connect(rig, &identity.client(), 20);
            let new = Server::echoing(socket, 2, &identity);
            old.await_replaced();
            let late = Crowd::connect(rig, &identity.client(), 10);
            early.change_ports();
            assert_eq!((old.all_connections(), new.all_connections()), (20, 10));
            assert!(new.quic.counters().read().rx_forwarded >= 40);

            drain(&old, Duration::from_millis(200));
            early.await_close("restarting");
            drop(old);
            wait_until("the old one is gone", || new.quic.socket().draining_processes().is_empty());
            late.close();
        });
    }
}

#[test]
fn a_retry_of_the_old_server_is_accepted_by_the_new_one() {
    with_four_queues(|rig| {
        let identity = Identity::new();
        let start = || Server::start(replaceable(rig), 2, identity.server(), echo_after_retry);
        let old = start();
        // The client talks through these, so that the test can hold its packets up.
        let near_client = kernel_socket(&rig.far, (rig.far.ipv4(), 0).into());
        let near_server = rig.client();
        thread::scope(|scope| {
            let relay = near_client.local_addr().unwrap();
            let config = identity.client();
            let far = &rig.far;
            let client = scope.spawn(move || Crowd::connect_to(relay, far, &config, 1));
            near_client.connect(near_client.peek_from(&mut []).unwrap().1).unwrap();
            near_server.send(&datagram(&near_client)).unwrap();
            let retry = datagram(&near_server);
            assert_eq!(retry[0] & 0xb0, 0xb0);

            let new = start();
            drain(&old, NEVER);
            drop(old);
            wait_until("the old one is gone", || new.quic.socket().draining_processes().is_empty());
            near_client.set_nonblocking(true).unwrap();
            near_server.set_nonblocking(true).unwrap();
            let mut buffer = [0; 2048];
            // These are repetitions of the first packet.
            while near_client.recv(&mut buffer).is_ok() {}
            near_client.send(&retry).unwrap();
            wait_until("the client has its echoes", || {
                for (from, to) in [(&near_client, &near_server), (&near_server, &near_client)] {
                    while let Ok(len) = from.recv(&mut buffer) {
                        to.send(&buffer[..len]).unwrap();
                    }
                }
                client.is_finished()
            });
            assert_eq!(new.all_connections(), 1);
        });
    });
}

#[test]
fn every_generation_closes_its_connections_when_the_new_socket_forwards_nothing() {
    with_four_queues(|rig| {
        let identity = Identity::new();
        let mut generations = Vec::<(Server, Crowd)>::new();
        for _ in 0..2 {
            let server = Server::echoing(replaceable(rig), 2, &identity);
            if let Some((old, _)) = generations.last() {
                old.await_replaced();
            }
            generations.push((server, Crowd::connect(rig, &identity.client(), 5)));
        }
        let plain = replaceable(rig).bind(([0; 8], PORT).into()).unwrap();
        let _ = plain.try_recv(&mut []);
        for (server, crowd) in generations {
            drain(&server, NEVER);
            crowd.await_close("restarting");
        }
    });
}

#[test]
fn an_endpoint_on_a_plain_socket_can_close_its_connections_after_a_take_over_and_then_stops() {
    with_four_queues(|rig| {
        let identity = Identity::new();
        let runtime = runtime(1);
        let _inside = runtime.enter();
        let any = ([0; 8], PORT).into();
        let socket = Arc::new(QuinnSocket::new(replaceable(rig).bind(any).unwrap()).unwrap());
        let endpoint = Endpoint::new_with_abstract_socket(
            Default::default(),
            Some(identity.server()),
            socket.clone(),
            Arc::new(TokioRuntime),
        );
        let endpoint = endpoint.unwrap();
        let accepting = tokio::spawn(accept_all(endpoint.clone(), echo));
        let crowd = Crowd::connect(rig, &identity.client(), 20);

        let second = Arc::new(QuinnSocket::new(replaceable(rig).bind(any).unwrap()).unwrap());
        let _ = second.get_ref().try_recv(&mut []);
        in_time(&runtime, socket.get_ref().replaced());
        wait_until("receiving has ended", || {
            let received = socket.get_ref().try_recv(&mut []);
            received.is_err_and(|error| error.kind() == ErrorKind::ConnectionAborted)
        });
        // The endpoint has met the same error by now.
        thread::sleep(Duration::from_millis(50));
        endpoint.close(0_u32.into(), b"restarting");
        crowd.await_close("restarting");
        in_time(&runtime, accepting).unwrap();

        // One that nobody closes stops by itself.
        let runs = Arc::new(TokioRuntime);
        let endpoint = Endpoint::new_with_abstract_socket(Default::default(), None, second, runs);
        let third = replaceable(rig).bind(any).unwrap();
        let _ = third.try_recv(&mut []);
        assert!(in_time(&runtime, endpoint.unwrap().accept()).is_none());
    });
}

/// An endpoint would answer it with a stateless reset that the client believes.
#[test]
fn while_a_take_over_is_under_way_the_old_socket_gets_no_packet_of_the_new_one() {
    with_four_queues(|rig| {
        let builder = replaceable(rig).steer_by(SteerBy::QuicConnectionId);
        let old = builder.bind(([0; 8], PORT).into()).unwrap();
        let new = builder.bind(([0; 8], PORT).into()).unwrap();
        let client = rig.client();
        let packets =
            [&new, &old].map(|to| [&[0x40][..], &to.new_connection_id().unwrap()].concat());
        for packet in &packets {
            client.send(packet).unwrap();
        }
        assert_eq!(crate::net::run(crate::net::next(&old)).0, packets[1]);
        assert_eq!(old.statistics().unwrap().drops.not_forwarded, 1);
    });
}
