//! Packets through each layer, with the kernel's stack checking the bytes at the far end.

use std::net::UdpSocket;
use std::ops::Range;
use std::thread;
use std::time::Duration;

use xskit::queue::Kick;
use xskit::testing::Generator;
use xskit::{Batch, Filter, Mode, Socket};

use crate::rig::{HEADERS, PATIENCE, PORT, Rig, datagram, numbered, payload, wait_until};

in_every_mode!(
    four_queues_echo_more_packets_than_there_are_frames,
    odd_batches_cross_unequal_rings,
    a_socket_that_only_receives,
    a_socket_that_only_sends,
    halves_work_in_two_threads,
    packets_grow_and_shrink_on_their_way_back,
    a_timeout_gives_nothing,
    receiving_cannot_starve_sending,
    a_generator_sends_exactly_its_count,
);

/// Turns each packet into the answer to its sender.
pub fn answer(rig: &Rig, batch: &mut Batch) {
    for mut packet in batch {
        let reply = rig.outbound(&packet[HEADERS..]);
        packet.copy_from_slice(&reply);
    }
}

fn send_numbered(client: &UdpSocket, numbers: Range<u32>) {
    for number in numbers {
        client.send(&numbered(number)).unwrap();
    }
}

/// Checks that the next datagrams for `client` are these, in order.
#[track_caller]
pub fn assert_arrive(client: &UdpSocket, numbers: Range<u32>) {
    for number in numbers {
        assert_eq!(datagram(client), numbered(number));
    }
}

/// Has the client send `rounds` bursts, and checks that `serve` answers each in full and in order.
pub fn echo_bursts(rig: &Rig, rounds: u32, burst: u32, mut serve: impl FnMut() -> usize) {
    let client = rig.client();
    for round in 0..rounds {
        let numbers = round * burst..(round + 1) * burst;
        send_numbered(&client, numbers.clone());
        let mut served = 0;
        wait_until("the burst is served", || {
            loop {
                match serve() {
                    0 => break,
                    count => served += count,
                }
            }
            served == burst as usize
        });
        assert_arrive(&client, numbers);
    }
}

fn four_queues_echo_more_packets_than_there_are_frames(rig: &Rig) {
    let umem = rig.umem().build().unwrap();
    let program = rig.program(Filter::udp_port(PORT));
    let (mut fill, mut comp, mut rx, mut tx) = rig.binding().rx_tx(&umem).unwrap();
    program.register(&rx).unwrap();
    rig.await_carrier();
    assert_eq!(rx.info().is_zero_copy(), rig.mode == Mode::ZeroCopy);
    let with_kernel = umem.census().kernel;

    let mut batch = umem.batch(64);
    echo_bursts(rig, 50, 100, || {
        let count = rx.recv(&mut batch).unwrap();
        answer(rig, &mut batch);
        assert_eq!(tx.send(&mut batch).unwrap(), count);
        assert_eq!(tx.kick().unwrap(), Kick::Done);
        comp.reap_into(&mut fill).unwrap();
        count
    });
    let census = umem.census();
    assert_eq!((census.kernel, census.user, census.lost), (with_kernel, 0, 0));
    let counts = rx.info().counters().read();
    assert_eq!(
        (counts.drops.rx_dropped, counts.drops.tx_invalid, counts.drops.tx_dropped),
        (0, 0, 0)
    );
}

fn odd_batches_cross_unequal_rings(rig: &Rig) {
    let options = rig.options().rx_ring(64).tx_ring(8).comp_ring(4).fill_ring(2048);
    let mut socket = rig.socket_with(rig.umem().headroom(33), options);
    let mut batch = socket.batch(13);
    echo_bursts(rig, 20, 47, || {
        let count = socket.try_recv(&mut batch).unwrap();
        answer(rig, &mut batch);
        assert!(socket.send_all_timeout(&mut batch, PATIENCE).unwrap());
        count
    });
}

fn a_socket_that_only_receives(rig: &Rig) {
    let mut port = rig.port(Filter::udp_port(PORT)).queues([0]).open_receivers().unwrap();
    let client = rig.client();
    for number in 0..3000 {
        client.send(&numbered(number)).unwrap();
        assert_eq!(payload(&mut port.sockets_mut()[0]), numbered(number));
    }
}

fn a_socket_that_only_sends(rig: &Rig) {
    let mut port = rig.port(Filter::none()).queues([0]).open_senders().unwrap();
    let client = rig.client();
    let socket = &mut port.sockets_mut()[0];
    let mut batch = socket.batch(200);
    for first in (0..3000).step_by(200) {
        for number in first..first + 200 {
            batch.push(&rig.outbound(&numbered(number))).unwrap();
        }
        socket.send_all(&mut batch).unwrap();
        assert_arrive(&client, first..first + 200);
    }
    assert!(socket.flush_timeout(PATIENCE).unwrap());
    assert_eq!(socket.info().occupancy().comp, 0);

    // The kernel goes on receiving, though a zero-copy socket has taken over the queue's buffers.
    let local = crate::rig::kernel_socket(&rig.near, (rig.near.ipv4(), PORT).into());
    for number in 0..1500 {
        client.send(&numbered(number)).unwrap();
        assert_eq!(datagram(&local), numbered(number));
    }
}

fn halves_work_in_two_threads(rig: &Rig) {
    const COUNT: u32 = 4000;
    let (mut receiver, mut sender) = rig.socket().split();
    let client = rig.client();
    let (forward, forwarded) = std::sync::mpsc::channel();
    let replies: Vec<_> = (0..COUNT).map(|number| rig.outbound(&numbered(number))).collect();
    thread::scope(|scope| {
        scope.spawn(move || {
            for _ in 0..COUNT {
                let frame = receiver.recv_one_timeout(PATIENCE).unwrap().unwrap();
                forward.send(frame).unwrap();
            }
        });
        scope.spawn(move || {
            let mut batch = sender.batch(1);
            for (mut frame, reply) in forwarded.into_iter().zip(replies) {
                assert_eq!(frame[HEADERS..], reply[HEADERS..]);
                frame[..HEADERS].copy_from_slice(&reply[..HEADERS]);
                batch.push_frame(frame).unwrap();
                sender.send_all(&mut batch).unwrap();
            }
            sender.flush().unwrap();
        });
        for first in (0..COUNT).step_by(40) {
            send_numbered(&client, first..first + 40);
            assert_arrive(&client, first..first + 40);
        }
    });
}

fn packets_grow_and_shrink_on_their_way_back(rig: &Rig) {
    let mut socket = rig.socket();
    let client = rig.client();
    let mut batch = socket.batch(1);
    // Odd amounts give odd addresses, whose completions lose bit 0.
    for prefix in [1, 2, 7, 100] {
        client.send(&numbered(0)).unwrap();
        socket.recv(&mut batch).unwrap();
        let expected = [&vec![0; prefix][..], &numbered(0), &[0; 3]].concat();
        let mut packet = batch.get_mut(0).unwrap();
        packet.shrink_front(HEADERS).unwrap();
        packet.grow_front(HEADERS + prefix).unwrap();
        packet[..HEADERS].copy_from_slice(&rig.outbound(&expected)[..HEADERS]);
        packet.resize(packet.len() + 3).unwrap();
        socket.send_all(&mut batch).unwrap();
        assert_eq!(datagram(&client), expected);
    }
    socket.flush().unwrap();
    assert_eq!(socket.umem().census().user, 0);
}

fn a_timeout_gives_nothing(rig: &Rig) {
    let mut socket = rig.socket();
    let mut batch = socket.batch(8);
    assert_eq!(socket.try_recv(&mut batch).unwrap(), 0);
    assert_eq!(socket.recv_timeout(&mut batch, Duration::ZERO).unwrap(), 0);
    assert!(socket.recv_one_timeout(Duration::from_millis(30)).unwrap().is_none());
}

fn receiving_cannot_starve_sending(rig: &Rig) {
    let mut socket = rig.socket();
    let client = rig.client();
    send_numbered(&client, 0..2500);
    wait_until("the RX ring overflows", || socket.info().counters().read().drops.rx_ring_full > 0);
    socket.send_one(&rig.outbound(b"still here")).unwrap();
    assert_eq!(datagram(&client), b"still here");
}

fn a_generator_sends_exactly_its_count(rig: &Rig) {
    let mut socket = rig.socket();
    let packet = rig.inbound(&numbered(4));
    let generator = Generator::start(&rig.far, &packet, 200, PATIENCE).unwrap();
    assert_eq!(generator.wait().unwrap(), 200);
    wait_until("all have come", || socket.info().occupancy().rx == 200);
    let mut batch = socket.batch(256);
    assert_eq!(socket.recv(&mut batch).unwrap(), 200);
    assert!(batch.iter().all(|received| received == packet));
}

#[test]
fn frames_with_an_odd_stride_come_round_intact() {
    Rig::with(Mode::Native, |rig| {
        let mut socket = rig.socket_with(rig.umem().frames(256).stride(4160), rig.options());
        let mut batch = socket.batch(32);
        echo_bursts(rig, 40, 50, || {
            let count = socket.try_recv(&mut batch).unwrap();
            answer(rig, &mut batch);
            socket.send_all(&mut batch).unwrap();
            count
        });
    });
}

#[test]
fn one_kick_empties_a_whole_ring() {
    Rig::with(Mode::Native, |rig| {
        let umem = rig.umem().template(&rig.outbound(&numbered(0))).build().unwrap();
        let (mut comp, mut tx) = rig.binding().tx(&umem).unwrap();
        let mut batch = umem.batch(2048);
        batch.alloc_unzeroed(2048, HEADERS + numbered(0).len()).unwrap();
        assert_eq!(tx.send(&mut batch).unwrap(), 2048);
        assert_eq!(tx.info().occupancy().tx, 2048);
        assert_eq!(tx.kick().unwrap(), Kick::Done);
        let mut reaped = 0;
        wait_until("all have completed", || {
            reaped += comp.reap().unwrap();
            reaped == 2048
        });
    });
}

#[test]
fn a_kick_reports_a_full_completion_ring_and_a_link_that_is_down() {
    Rig::with(Mode::Native, |rig| {
        let umem = rig.umem().build().unwrap();
        let client = rig.client();
        let (mut comp, mut tx) =
            rig.binding().options(rig.options().comp_ring(4)).tx(&umem).unwrap();
        let mut batch = umem.batch(8);
        for number in 0..6 {
            batch.push(&rig.outbound(&numbered(number))).unwrap();
        }
        tx.send(&mut batch).unwrap();
        assert_eq!(tx.kick().unwrap(), Kick::Again);
        assert_arrive(&client, 0..4);
        wait_until("four have completed", || tx.info().occupancy().comp == 4);
        assert_eq!(comp.reap().unwrap(), 4);

        rig.near.set_up(false).unwrap();
        assert_eq!(tx.kick().unwrap(), Kick::LinkDown);
        assert!(!tx.info().is_up().unwrap());
        rig.near.set_up(true).unwrap();
        assert_eq!(tx.kick().unwrap(), Kick::Done);
        assert_arrive(&client, 4..6);
    });
}

#[test]
fn packets_that_the_device_refuses_are_counted_and_the_rest_leave() {
    Rig::with(Mode::Native, |rig| {
        let umem = rig.umem().build().unwrap();
        let client = rig.client();
        let mut socket = Socket::sender(rig.binding().tx(&umem).unwrap()).unwrap();
        let mut batch = socket.batch(4);
        for packet in [&[0; 3000][..], &rig.outbound(b"one"), &[0; 3000], &rig.outbound(b"two")] {
            batch.push(packet).unwrap();
        }
        socket.send_all(&mut batch).unwrap();
        assert_eq!([datagram(&client), datagram(&client)], [b"one", b"two"]);
        socket.flush().unwrap();
        assert_eq!(socket.info().counters().read().drops.tx_dropped, 2);
        assert_eq!(umem.census().pool, umem.frames());
    });
}
