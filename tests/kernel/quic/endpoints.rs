//! Several endpoints on one address.

use std::io::ErrorKind;
use std::sync::mpsc;
use std::time::Duration;

use quinn::{ConnectionError, EndpointConfig, TokioRuntime};
use quinn_proto::RandomConnectionIdGenerator;
use xskit::Want;

use super::crowd::Crowd;
use super::*;
use crate::net::builder;
use crate::rig::kernel_socket;

/// The clients must prove their addresses, so their retries are steered too.
fn clients_change_port(rig: &Rig, socket: UdpBuilder<Tokio>, endpoints: usize) -> Server {
    let identity = Identity::new();
    let server = Server::start(socket, endpoints, identity.server(), echo_after_retry);
    let crowd = Crowd::connect(rig, &identity.client(), 50);
    let spread = server.connections();
    assert!(spread.iter().filter(|&&count| count > 0).count() >= endpoints.min(3), "{spread:?}");
    for _ in 0..3 {
        crowd.change_ports();
    }
    assert_eq!(server.connections(), spread);
    server
}

#[test]
fn connections_outlive_changes_of_port_with_as_many_endpoints_as_queues_or_fewer_or_more() {
    for endpoints in [4, 2, 3, 6] {
        with_four_queues(|rig| {
            let server = clients_change_port(rig, builder(rig), endpoints);
            assert_eq!(server.quic.counters().read().rx_via_kernel, 0);
        });
    }
}

#[test]
fn connections_outlive_changes_of_port_on_the_kernels_path() {
    with_four_queues(|rig| {
        let server = clients_change_port(rig, builder(rig).fast_path(Want::Never), 4);
        let counts = server.quic.counters().read();
        assert_eq!(counts.rx_via_kernel, counts.rx_packets);
    });
}

/// A reset has none of the server's ids, so nothing in it says where its connection is.
#[test]
fn a_clients_stateless_reset_reaches_its_connection_in_an_older_process() {
    with_four_queues(|rig| {
        let identity = Identity::new();
        let (accepted, connections) = mpsc::channel();
        let keep = move |incoming: Incoming| {
            let accepted = accepted.clone();
            async move { accepted.send(incoming.await.unwrap()) }
        };
        let old = Server::start(replaceable(rig), 4, identity.server(), keep);

        let socket = kernel_socket(&rig.far, (rig.far.ipv4(), 0).into());
        let mut config = EndpointConfig::default();
        config.cid_generator(|| Box::new(RandomConnectionIdGenerator::new(8)));
        config.min_reset_interval(Duration::ZERO);
        let start_client = || {
            let runtime = runtime(1);
            let inside = runtime.enter();
            let socket = socket.try_clone().unwrap();
            let endpoint = Endpoint::new(config.clone(), None, socket, Arc::new(TokioRuntime));
            drop(inside);
            (runtime, endpoint.unwrap())
        };
        let (first_life, client) = start_client();
        let mut kept = Vec::new();
        for _ in 0..8 {
            let connect = async {
                let connecting = client.connect_with(identity.client(), address(rig), "localhost");
                let connection = connecting.unwrap().await.unwrap();
                connection.send_datagram("ready".into()).unwrap();
                connection
            };
            let theirs = in_time(&first_life, connect);
            let ours = connections.recv_timeout(PATIENCE).unwrap();
            // By now the server has one of the ids that come with a token.
            in_time(&old.runtime, ours.read_datagram()).unwrap();
            kept.push((ours, theirs));
        }
        let _new = Server::echoing(replaceable(rig), 4, &identity);
        old.await_replaced();

        // The client crashes, and comes back with the same key and no connection.
        drop(first_life);
        let _second_life = start_client();
        for (ours, _) in &kept {
            let _ = ours.send_datagram(vec![0; 100].into());
            assert_eq!(in_time(&old.runtime, ours.closed()), ConnectionError::Reset);
        }
    });
}

#[test]
fn each_named_runtime_drives_an_endpoint_on_an_adopted_socket() {
    with_four_queues(|rig| {
        let identity = Identity::new();
        let runtimes = [runtime(1), runtime(1)];
        let socket = kernel_socket(&rig.near, address(rig));
        let server = QuicServer::builder(builder(rig))
            .runtimes(runtimes.iter().map(|runtime| runtime.handle().clone()))
            .adopt(socket, identity.server())
            .unwrap();
        for (runtime, endpoint) in runtimes.iter().zip(server.endpoints()) {
            // quinn's driver, and the task that kicks.
            assert_eq!(runtime.metrics().num_alive_tasks(), 2);
            runtime.spawn(accept_all(endpoint.clone(), echo));
        }
        let crowd = Crowd::connect(rig, &identity.client(), 40);
        crowd.change_ports();
        assert!(server.endpoints().iter().all(|endpoint| endpoint.open_connections() > 0));
    });
}

#[test]
fn settings_that_cannot_work_are_refused() {
    with_four_queues(|rig| {
        let config = Identity::new().server();
        let runtime = runtime(1);
        let plain = QuicServer::builder(builder(rig));
        let on_runtime = plain.clone().runtimes([runtime.handle().clone()]);
        let keeping = QuicServer::builder(builder(rig).keep_peers(Duration::from_secs(1)));
        for (builder, words) in [
            (plain.clone(), "no tokio runtime"),
            (plain.runtimes([]), "0 sockets"),
            (on_runtime.seed(b"short"), "5 bytes"),
            (keeping.runtimes([runtime.handle().clone()]), "`keep_peers`"),
        ] {
            let error = builder.bind(address(rig), config.clone()).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::InvalidInput);
            assert!(error.to_string().contains(words), "{error}");
        }
    });
}
