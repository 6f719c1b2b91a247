//! Things that go wrong with the link or the consumer under traffic. Each ends in recovery or in a
//! clear error.

use std::net::UdpSocket;
use std::thread;
use std::time::{Duration, Instant};

use xskit::testing::{Generator, VethPair};
use xskit::{ErrorKind, Filter, Mode, Socket};

use crate::rig::{PATIENCE, PORT, Rig, datagram, numbered, payload, wait_until};
use crate::startup::assert_fails;
use crate::wakeups::finish;
use crate::ways::every_way;

in_every_mode!(
    a_flood_resumes_after_the_link_flaps,
    a_stalled_consumer_loses_packets_but_no_frames,
    an_exhausted_pool_is_an_error_until_frames_return,
);

const QUIET: Duration = Duration::from_millis(100);
const GONE: &[&str] = &["near0 queue 0", "was deleted", "open a new one"];

/// Receives more of a flood than the UMEM holds, so that old packets cannot pass for new ones.
#[track_caller]
pub fn assert_flood_arrives(rig: &Rig, socket: &mut Socket) {
    let mut batch = socket.batch(64);
    let expected = rig.inbound(&[0; 18]);
    let mut received = 0;
    while received <= socket.umem().frames() {
        assert!(socket.recv_timeout(&mut batch, PATIENCE).unwrap() > 0, "the flood has stopped");
        assert!(batch.iter().all(|packet| packet == expected));
        received += batch.len();
        socket.recycle(&mut batch).unwrap();
    }
}

/// Discards packets until none comes for a while.
fn drain(socket: &mut Socket) -> xskit::Result<()> {
    let mut batch = socket.batch(64);
    let start = Instant::now();
    while socket.recv_timeout(&mut batch, QUIET)? > 0 {
        assert!(start.elapsed() < PATIENCE, "packets keep coming");
        socket.recycle(&mut batch)?;
    }
    Ok(())
}

/// Like [`assert_flood_arrives`], for a socket that an echo server has taken.
fn assert_flood_is_echoed(rig: &Rig, frames: usize) {
    let client = rig.client();
    for _ in 0..=frames {
        assert_eq!(datagram(&client), [0; 18]);
    }
}

/// A client that is past the last echo of a flood. Its first probes may find the rings still full.
fn client_after_flood(rig: &Rig) -> UdpSocket {
    let client = rig.client();
    let mut buffer = [0; 2048];
    let mut number = 0;
    client.set_read_timeout(Some(QUIET)).unwrap();
    wait_until("the latest probe is echoed", || {
        number += 1;
        let probe = numbered(number);
        client.send(&probe).unwrap();
        while let Ok(len) = client.recv(&mut buffer) {
            if buffer[..len] == probe {
                return true;
            }
        }
        false
    });
    client.set_read_timeout(Some(PATIENCE)).unwrap();
    client
}

fn a_flood_resumes_after_the_link_flaps(rig: &Rig) {
    for way in every_way() {
        let socket = rig.socket();
        let frames = socket.umem().frames();
        let server = way.start(socket);
        let flood = rig.flood();
        assert_flood_is_echoed(rig, 0);
        rig.near.set_up(false).unwrap();
        thread::sleep(Duration::from_millis(20));
        rig.near.set_up(true).unwrap();
        assert_flood_is_echoed(rig, frames);
        flood.stop().unwrap();
        rig.restore_link();
        finish(&client_after_flood(rig), server);
    }
}

fn a_stalled_consumer_loses_packets_but_no_frames(rig: &Rig) {
    let mut socket = rig.socket();
    let at_rest = socket.umem().census();
    let flood = rig.flood();
    let dropped = |socket: &Socket| {
        let drops = socket.info().counters().read().drops;
        drops.rx_dropped + drops.rx_ring_full
    };
    for _ in 0..3 {
        assert_flood_arrives(rig, &mut socket);
        let before = dropped(&socket);
        thread::sleep(QUIET);
        // In zero-copy mode the NIC does the dropping, and the counting.
        if rig.mode != Mode::ZeroCopy {
            wait_until("drops are counted", || dropped(&socket) > before);
        }
    }
    assert_flood_arrives(rig, &mut socket);
    flood.stop().unwrap();
    drain(&mut socket).unwrap();
    assert_eq!(socket.umem().census(), at_rest);
}

fn an_exhausted_pool_is_an_error_until_frames_return(rig: &Rig) {
    let mut socket = rig.socket();
    let umem = socket.umem();
    let at_rest = umem.census();
    let flood = rig.flood();
    let mut hoard = Vec::new();
    wait_until("every frame is hoarded", || {
        hoard.extend(std::iter::from_fn(|| socket.recv_one_timeout(QUIET).unwrap()));
        (socket.info().occupancy().fill, umem.census().pool) == (0, 0)
    });

    let mut batch = socket.batch(8);
    assert_eq!(socket.try_alloc(&mut batch, 8, 60).unwrap(), 0);
    assert_fails(batch.push(&[0; 60]), ErrorKind::OutOfFrames, &["no free frame", "being held"]);
    let expected = rig.inbound(&[0; 18]);
    assert!(hoard.iter().all(|frame| frame[..] == expected));

    drop((hoard, batch));
    assert_flood_arrives(rig, &mut socket);
    flood.stop().unwrap();
    drain(&mut socket).unwrap();
    assert_eq!(umem.census(), at_rest);
}

#[test]
fn deleting_the_device_under_a_flood_ends_both_sides() {
    for way in every_way() {
        Rig::with(Mode::Native, |rig| {
            let server = way.start(rig.socket());
            let flood = rig.flood();
            assert_flood_is_echoed(rig, 0);
            rig.near.delete().unwrap();
            wait_until("the server ends", || server.is_finished());
            assert_fails(server.join().unwrap(), ErrorKind::DeviceGone, GONE);
            assert_fails(flood.wait(), ErrorKind::DeviceGone, &["far0", "was deleted"]);
            assert_fails(rig.port(Filter::none()).open(), ErrorKind::NoSuchDevice, &["near0"]);
        });
    }
}

#[test]
fn sends_to_a_peer_that_is_down_are_counted_until_it_returns() {
    Rig::with(Mode::Native, |rig| {
        let mut socket = rig.socket();
        let _flood = rig.flood();
        assert_flood_arrives(rig, &mut socket);
        rig.far.set_up(false).unwrap();
        drain(&mut socket).unwrap();
        assert!(socket.info().is_up().unwrap() && !rig.near.device().unwrap().has_carrier());

        for number in 0..100 {
            socket.send_one(&rig.outbound(&numbered(number))).unwrap();
        }
        assert!(socket.flush_timeout(PATIENCE).unwrap());
        assert_eq!(socket.info().counters().read().drops.tx_dropped, 100);

        rig.far.set_up(true).unwrap();
        assert_flood_arrives(rig, &mut socket);
        let client = rig.client();
        socket.send_one(&rig.outbound(b"back again")).unwrap();
        assert_eq!(datagram(&client), b"back again");
    });
}

#[test]
fn a_peer_whose_namespace_ends_takes_the_device_along() {
    Rig::with(Mode::Native, |rig| {
        // The rig holds on to its own far end. A second pair has the same names and addresses.
        let veth = VethPair::builder().build().unwrap();
        let _inside = veth.near().namespace().enter().unwrap();
        let mut socket = rig.socket();
        let flood = Generator::start(veth.far(), &rig.inbound(&[0; 18]), u64::MAX, PATIENCE);
        drop(veth);
        assert_flood_arrives(rig, &mut socket);
        // Its socket is the last thing in the namespace.
        drop(flood.unwrap());

        wait_until("receiving fails", || drain(&mut socket).is_err());
        assert_fails(socket.recv_one_timeout(PATIENCE), ErrorKind::DeviceGone, GONE);
        assert_fails(socket.send_one(&rig.outbound(b"anyone?")), ErrorKind::DeviceGone, GONE);
    });
}

#[test]
fn after_an_mtu_change_what_does_not_fit_is_counted() {
    Rig::with(Mode::Native, |rig| {
        let umem = rig.umem().frame_size(2048);
        let mut socket = rig.socket_with(umem.clone(), rig.options());
        let flood = rig.flood();
        let set_mtu = |mtu| {
            rig.near.set_mtu(mtu).unwrap();
            rig.far.set_mtu(mtu).unwrap();
        };
        assert_flood_arrives(rig, &mut socket);

        set_mtu(600);
        assert_flood_arrives(rig, &mut socket);
        let client = rig.client();
        socket.send_one(&rig.outbound(&[1; 1000])).unwrap();
        socket.send_one(&rig.outbound(&[2; 500])).unwrap();
        assert_eq!(datagram(&client), [2; 500]);
        assert_eq!(socket.info().counters().read().drops.tx_dropped, 1);

        set_mtu(3000);
        assert_flood_arrives(rig, &mut socket);
        // The flood's own drops would hide the one that matters.
        flood.stop().unwrap();
        drain(&mut socket).unwrap();
        let before = socket.info().counters().read().drops.rx_dropped;
        client.send(&[3; 2500]).unwrap();
        client.send(&[4; 1700]).unwrap();
        assert_eq!(payload(&mut socket), [4; 1700]);
        assert_eq!(socket.info().counters().read().drops.rx_dropped, before + 1);

        drop(socket);
        let reopened = rig.port(Filter::udp_port(PORT)).umem(umem).open();
        assert_fails(reopened, ErrorKind::MtuTooLarge, &["3000", "ip link set near0 mtu"]);
    });
}
