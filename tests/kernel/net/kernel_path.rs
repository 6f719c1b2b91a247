//! The calls that take several datagrams, on a socket with no fast path.

use std::net::{SocketAddr, UdpSocket};

use futures_util::SinkExt;
use nix::sys::socket::{setsockopt, sockopt};
use xskit::net::{BlockingUdpSocket, Datagram, Departure, Ecn, UdpFramed};
use xskit::{Mode, Want};

use super::calls::{hear_marks, marks};
use super::helpers::wildcard;
use super::{builder, builder_of, with_both_families};
use crate::rig::{PATIENCE, PORT, Rig, datagram, kernel_socket, numbered};

const LAST_PORT: u16 = PORT + 3;
const LARGEST: usize = 65_507;
/// Long ones come between short ones, and two of the longest in a row.
const SIZES: [usize; 10] = [1, 0, 1472, LARGEST, LARGEST, 40, 1473, 4096, 9000, 2];

/// Runs `test` with a socket on a range of ports, and a client that is not connected.
fn without_fast_path(test: impl FnOnce(&Rig, &BlockingUdpSocket, &UdpSocket)) {
    Rig::with(Mode::Native, |rig| {
        let builder = builder_of(rig).fast_path(Want::Never).last_port(LAST_PORT);
        let socket: BlockingUdpSocket = builder.bind(wildcard(PORT)).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        setsockopt(&socket, sockopt::RcvBufForce, &(4 << 20)).unwrap();
        let client = kernel_socket(&rig.far, (rig.far.ipv4(), PORT).into());
        test(rig, &socket, &client);
    });
}

fn payloads_of_mixed_sizes() -> Vec<Vec<u8>> {
    let mut random = fastrand::Rng::with_seed(1);
    let mut payloads = Vec::new();
    for size in SIZES {
        let mut payload = vec![0; size];
        random.fill(&mut payload);
        payloads.push(payload);
    }
    payloads
}

/// The payload and the source port of the next datagram.
fn next_from(client: &UdpSocket) -> (Vec<u8>, u16) {
    let mut buffer = vec![0; LARGEST + 1];
    let (len, source) = client.recv_from(&mut buffer).expect("a datagram");
    (buffer[..len].to_vec(), source.port())
}

fn send_all(socket: &BlockingUdpSocket, mut datagrams: &[(&[u8], Departure)]) {
    while !datagrams.is_empty() {
        let sent = socket.send_many(datagrams).unwrap();
        datagrams = &datagrams[sent..];
    }
}

/// Receives `count` datagrams in batches, and sends each where `choose` says.
fn answer_in_batches(
    socket: &BlockingUdpSocket,
    count: usize,
    choose: impl Fn(&Datagram<'_>) -> Departure,
) {
    let mut batch = socket.batch(64);
    let mut received = 0;
    while received < count {
        received += socket.recv_batch(&mut batch).unwrap();
        for mut datagram in batch.iter_mut() {
            let departure = choose(&datagram);
            datagram.forward(departure);
        }
        socket.send_batch(&mut batch).unwrap();
    }
}

/// The near end has no route to it.
fn unreachable() -> SocketAddr {
    ([192, 0, 2, 1], PORT).into()
}

#[test]
fn batches_echo_mixed_sizes() {
    without_fast_path(|rig, socket, client| {
        let payloads = payloads_of_mixed_sizes();
        for payload in &payloads {
            client.send_to(payload, (rig.near.ipv4(), PORT)).unwrap();
        }
        rig.assert_ping_works();
        answer_in_batches(socket, payloads.len(), |datagram| datagram.arrival().reply());
        for payload in payloads {
            assert!(next_from(client).0 == payload, "the echo of {} bytes", payload.len());
        }
    });
}

#[test]
fn batches_answer_from_the_port_that_was_asked() {
    without_fast_path(|rig, socket, client| {
        let mut queries = Vec::new();
        for number in 0..40 {
            let port = PORT + number as u16 % 4;
            client.send_to(&numbered(number), (rig.near.ipv4(), port)).unwrap();
            queries.push((numbered(number), port));
        }
        rig.assert_ping_works();
        answer_in_batches(socket, queries.len(), |datagram| datagram.arrival().reply());
        let mut answers: Vec<_> = queries.iter().map(|_| next_from(client)).collect();
        // Each port has a queue of its own in the kernel.
        answers.sort();
        assert_eq!(answers, queries);
    });
}

#[test]
fn a_batch_keeps_the_header_fields_of_each_datagram() {
    without_fast_path(|rig, socket, client| {
        hear_marks(client);
        for dscp in 1..=8 {
            socket2::SockRef::from(client).set_tos_v4(dscp << 2).unwrap();
            client.set_ttl(100 + dscp).unwrap();
            client.send_to(b"marked", (rig.near.ipv4(), PORT)).unwrap();
        }
        rig.assert_ping_works();
        answer_in_batches(socket, 8, |datagram| {
            let arrival = datagram.arrival();
            arrival.reply().dscp(arrival.dscp).ttl(arrival.ttl)
        });
        for dscp in 1..=8 {
            assert_eq!(marks(client), [dscp << 2, 100 + dscp]);
        }
    });
}

#[test]
fn a_batch_counts_a_datagram_that_has_no_route_and_sends_the_rest() {
    without_fast_path(|rig, socket, client| {
        for payload in [&b"before"[..], b"lost", b"after"] {
            client.send_to(payload, (rig.near.ipv4(), PORT)).unwrap();
        }
        rig.assert_ping_works();
        answer_in_batches(socket, 3, |datagram| match &datagram[..] {
            b"lost" => Departure::to(unreachable()),
            _ => datagram.arrival().reply(),
        });
        assert_eq!(datagram(client), b"before");
        assert_eq!(datagram(client), b"after");
        assert_eq!(socket.statistics().unwrap().drops.tx_dropped, 1);
    });
}

#[test]
fn send_many_sends_mixed_sizes_from_several_ports_in_order() {
    without_fast_path(|_, socket, client| {
        let payloads = payloads_of_mixed_sizes();
        let ports = [PORT, PORT, LAST_PORT, PORT + 1].into_iter().cycle();
        let to_client = Departure::to(client.local_addr().unwrap());
        let mut datagrams = Vec::new();
        for (payload, port) in payloads.iter().zip(ports.clone()) {
            datagrams.push((&payload[..], to_client.source_port(port)));
        }
        send_all(socket, &datagrams);
        for expected in payloads.into_iter().zip(ports) {
            assert!(next_from(client) == expected, "the datagram of {} bytes", expected.0.len());
        }
    });
}

#[test]
fn send_many_gives_each_datagram_its_own_header_fields() {
    without_fast_path(|_, socket, client| {
        hear_marks(client);
        socket.set_ttl(200).unwrap();
        let plain = Departure::to(client.local_addr().unwrap());
        let departures = [plain.ttl(100), plain, plain.dscp(10).ecn(Ecn::Ect0), plain];
        send_all(socket, &departures.map(|departure| (&b"marked"[..], departure)));
        for expected in [[0, 100], [0, 200], [10 << 2 | 2, 200], [0, 200]] {
            assert_eq!(marks(client), expected);
        }
    });
}

#[test]
fn send_many_stops_at_a_datagram_that_fails_and_then_gives_its_error() {
    without_fast_path(|_, socket, client| {
        let to_client = Departure::to(client.local_addr().unwrap());
        let too_long = vec![0; LARGEST + 1];
        for (failing, errno) in [
            ((&too_long[..], to_client), libc::EMSGSIZE),
            ((&b"lost"[..], Departure::to(unreachable())), libc::ENETUNREACH),
        ] {
            let datagrams: [(&[u8], _); 4] =
                [(b"one", to_client), (b"two", to_client), failing, (b"three", to_client)];
            assert_eq!(socket.send_many(&datagrams).unwrap(), 2);
            let error = socket.send_many(&datagrams[2..]).unwrap_err();
            assert_eq!(error.raw_os_error(), Some(errno), "{error}");
            assert_eq!(socket.send_many(&datagrams[3..]).unwrap(), 1);
            for expected in [&b"one"[..], b"two", b"three"] {
                assert_eq!(datagram(client), expected);
            }
        }
    });
}

#[test]
fn the_sink_sends_mixed_sizes_in_order() {
    with_both_families(async |rig| {
        let socket = builder(rig).fast_path(Want::Never).bind(wildcard(PORT)).unwrap();
        let client = rig.client();
        let mut sink = UdpFramed::new(socket);
        for payload in payloads_of_mixed_sizes() {
            sink.feed((payload.into(), client.local_addr().unwrap())).await.unwrap();
        }
        sink.flush().await.unwrap();
        for payload in payloads_of_mixed_sizes() {
            assert!(next_from(&client).0 == payload, "the datagram of {} bytes", payload.len());
        }
    });
}
