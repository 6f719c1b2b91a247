//! What differs when a driver, and not the stack, is at the other end of the rings.

use std::time::Duration;

use xskit::{Filter, Port};

use crate::rig::{PATIENCE, PORT, Rig, datagram, kernel_socket, numbered, scaled, wait_until};
use crate::traffic::{answer, echo_bursts};
use crate::wakeups::{finish, round_trip};
use crate::ways::every_way;

in_every_mode!(
    every_way_works_without_need_wakeup,
    ping_survives_a_stalled_reader,
    small_frames_carry_full_size_packets_or_are_refused,
    a_short_packet_arrives,
);
in_driver_modes!(the_default_port_takes_the_best_mode);

fn every_way_works_without_need_wakeup(rig: &Rig) {
    let client = rig.client();
    for way in every_way() {
        let server = way.start(rig.socket_with(rig.umem(), rig.options().need_wakeup(false)));
        for number in 0..20 {
            round_trip(&client, &numbered(number));
        }
        finish(&client, server);
    }
}

/// In zero-copy mode the kernel's traffic needs frames of the UMEM too.
fn ping_survives_a_stalled_reader(rig: &Rig) {
    let socket = rig.socket();
    let client = rig.client();
    wait_until("the RX ring has overflowed many times over", || {
        for _ in 0..100 {
            client.send(&[0; 18]).unwrap();
        }
        socket.info().counters().read().drops.rx_ring_full > 1000
    });
    rig.assert_ping_works();
    let local = kernel_socket(&rig.near, (rig.near.ipv4(), PORT + 1).into());
    for number in 0..scaled(4000) {
        client.send_to(&numbered(number), local.local_addr().unwrap()).unwrap();
        assert_eq!(datagram(&local), numbered(number));
    }
}

fn small_frames_carry_full_size_packets_or_are_refused(rig: &Rig) {
    let builder = rig.port(Filter::udp_port(PORT)).queues([0]).umem(rig.umem().frame_size(2048));
    if rig.near.device().unwrap().driver() == Some("igb") {
        let error = builder.open().unwrap_err();
        assert!(error.to_string().contains("4096-byte frames"), "{error}");
        return;
    }
    let mut socket = builder.open().unwrap().into_iter().next().unwrap();
    let client = rig.client();
    client.send(&[7; 1472]).unwrap();
    assert_eq!(crate::rig::payload(&mut socket), [7; 1472]);
}

fn a_short_packet_arrives(rig: &Rig) {
    let mut socket = rig.socket();
    let client = rig.client();
    socket.send_one(&rig.outbound(b"")).unwrap();
    assert_eq!(datagram(&client), b"");
    assert!(socket.flush_timeout(PATIENCE).unwrap());
    assert!(socket.recv_one_timeout(Duration::ZERO).unwrap().is_none());
}

fn the_default_port_takes_the_best_mode(rig: &Rig) {
    let mut port =
        Port::builder(rig.near.name(), Filter::udp_port(PORT)).queues([0]).open().unwrap();
    assert_eq!(port.mode(), rig.mode);
    let socket = &mut port.sockets_mut()[0];
    let mut batch = socket.batch(64);
    echo_bursts(rig, 5, 100, || {
        let count = socket.try_recv(&mut batch).unwrap();
        answer(rig, &mut batch);
        socket.send_all(&mut batch).unwrap();
        count
    });
}
