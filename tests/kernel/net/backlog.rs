//! Datagrams that nobody reads yet: how many a socket keeps, and what they cost the others.

use std::thread;

use nix::sys::socket::{setsockopt, sockopt};
use xskit::Mode;
use xskit::net::BlockingUdpSocket;
use xskit::testing::VethPair;

use super::helpers::{
    assert_echoed, blocking_socket, client_of, echo_once_blocking, let_the_rings_empty,
    next_payload, wildcard,
};
use super::{builder_of, via_kernel};
use crate::rig::{
    PATIENCE, PORT, Rig, datagram, in_own_process, kernel_socket, numbered, unhide_tags, wait_until,
};

in_every_mode!(
    an_unread_socket_costs_a_waiting_neighbour_nothing,
    an_unread_socket_costs_a_later_reader_and_the_host_nothing,
);

/// How many datagrams are sent without a pause.
const PIECE: u32 = 100;
/// So many pieces of [`LARGE`] datagrams are more than the rig's frames, and than the default buffer.
const FLOOD_PIECES: u32 = 80;
const LARGE: [u8; 1400] = [7; 1400];

fn send_numbered(rig: &Rig, count: u32) {
    let client = rig.client();
    for number in 0..count {
        client.send(&numbered(number)).unwrap();
        if number % PIECE == PIECE - 1 {
            let_the_rings_empty(rig);
        }
    }
}

/// With the default number of frames.
fn with_receive_buffer(rig: &Rig, bytes: usize) -> BlockingUdpSocket {
    unhide_tags(&rig.near);
    let ordinary = std::net::UdpSocket::bind(wildcard(PORT)).unwrap();
    setsockopt(&ordinary, sockopt::RcvBufForce, &bytes).unwrap();
    let socket = BlockingUdpSocket::from_std(rig.near.name(), ordinary).unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    socket
}

#[test]
fn a_paused_reader_keeps_what_its_receive_buffer_holds() {
    const COUNT: u32 = 4000;
    for queues in [1, 9] {
        Rig::with_veth(VethPair::builder().queues(queues), Mode::Native, |rig| {
            let socket = with_receive_buffer(rig, 4 << 20);
            send_numbered(rig, COUNT);
            assert_eq!(socket.statistics().unwrap().drops.total(), 0, "with {queues} queues");
            for number in 0..COUNT {
                assert_eq!(next_payload(&socket), numbered(number));
            }
            assert_eq!(via_kernel(&socket), (0, 0));
        });
    }
}

#[test]
fn a_small_receive_buffer_keeps_the_first_datagrams_and_counts_the_rest() {
    const COUNT: u32 = 2000;
    Rig::with(Mode::Native, |rig| {
        let socket = with_receive_buffer(rig, 16 << 10);
        send_numbered(rig, COUNT);
        let mut buffer = [0; 2048];
        let mut kept = Vec::new();
        wait_until("each datagram is delivered or counted", || {
            while let Ok(len) = socket.try_recv(&mut buffer) {
                kept.push(buffer[..len].to_vec());
            }
            kept.len() as u64 + socket.statistics().unwrap().drops.rx_ring_full == u64::from(COUNT)
        });
        assert!((10..COUNT as usize / 2).contains(&kept.len()), "it kept {}", kept.len());
        assert!(kept.into_iter().take(10).eq((0..10).map(numbered)));
    });
}

fn send_large_piece(client: &std::net::UdpSocket) {
    for _ in 0..PIECE {
        client.send(&LARGE).unwrap();
    }
}

#[track_caller]
fn assert_only_the_unread_socket_lost(unread: &BlockingUdpSocket, neighbour: &BlockingUdpSocket) {
    assert!(unread.statistics().unwrap().drops.rx_ring_full > 0);
    assert_eq!(next_payload(unread), LARGE);
    assert_eq!(neighbour.statistics().unwrap().drops.total(), 0);
    assert_eq!(via_kernel(neighbour), (0, 0));
}

fn an_unread_socket_costs_a_waiting_neighbour_nothing(rig: &Rig) {
    let unread = blocking_socket(rig, PORT);
    let neighbour = blocking_socket(rig, PORT + 1);
    let flooder = rig.client();
    let client = client_of(rig, PORT + 1);
    thread::scope(|scope| {
        scope.spawn(|| {
            for _ in 0..FLOOD_PIECES {
                echo_once_blocking(&neighbour);
            }
        });
        for number in 0..FLOOD_PIECES {
            send_large_piece(&flooder);
            rig.assert_ping_works();
            assert_echoed(&client, &numbered(number));
        }
    });
    assert_only_the_unread_socket_lost(&unread, &neighbour);
}

fn an_unread_socket_costs_a_later_reader_and_the_host_nothing(rig: &Rig) {
    let unread = blocking_socket(rig, PORT);
    let neighbour = blocking_socket(rig, PORT + 1);
    let ordinary = kernel_socket(&rig.near, wildcard(PORT + 2));
    let flooder = rig.client();
    let clients = [client_of(rig, PORT + 1), client_of(rig, PORT + 2)];
    for number in 0..FLOOD_PIECES {
        send_large_piece(&flooder);
        let_the_rings_empty(rig);
        for client in &clients {
            client.send(&numbered(number)).unwrap();
        }
    }
    for number in 0..FLOOD_PIECES {
        assert_eq!(next_payload(&neighbour), numbered(number));
        assert_eq!(datagram(&ordinary), numbered(number));
    }
    assert_only_the_unread_socket_lost(&unread, &neighbour);
}

#[test]
fn batches_that_many_sockets_hold_do_not_starve_the_next_socket() {
    const BATCH: u32 = 32;
    in_own_process(|| {
        Rig::with(Mode::Native, |rig| {
            let builder = builder_of(rig);
            let client = kernel_socket(&rig.far, (rig.far.ipv4(), PORT).into());
            let mut held = Vec::new();
            // Together the batches have three times as many datagrams as there are frames.
            for port in 10_000..10_200 {
                let socket: BlockingUdpSocket = builder.bind(wildcard(port)).unwrap();
                socket.set_read_timeout(Some(PATIENCE)).unwrap();
                let numbers = u32::from(port) * BATCH..u32::from(port + 1) * BATCH;
                for number in numbers.clone() {
                    client.send_to(&numbered(number), (rig.near.ipv4(), port)).unwrap();
                }
                rig.assert_ping_works();
                // A batch is short if the watchdog is just moving the rest to the inbox.
                let mut batches = Vec::new();
                let mut received = 0;
                while received < numbers.len() {
                    let mut batch = socket.batch(BATCH as usize);
                    received += socket.recv_batch(&mut batch).unwrap();
                    batches.push(batch);
                }
                assert_eq!(via_kernel(&socket), (0, 0));
                held.push((socket, batches, numbers));
            }
            for (socket, batches, numbers) in held {
                for mut batch in batches {
                    for mut datagram in batch.iter_mut() {
                        datagram.reply();
                    }
                    socket.send_batch(&mut batch).unwrap();
                }
                for number in numbers {
                    assert_eq!(datagram(&client), numbered(number));
                }
            }
        });
    });
}
