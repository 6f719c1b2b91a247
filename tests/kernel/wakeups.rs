//! No wake-up is lost, whichever way a socket is driven.

use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use nix::sys::socket::{MsgFlags, send};
use xskit::ErrorKind;
use xskit::executor::Wait;

use crate::rig::{PATIENCE, Rig, datagram, numbered, scaled, wait_until};
use crate::threads::OtherThreads;
use crate::ways::{LAST, Way, every_way};

in_every_mode!(
    lock_step_ping_pong,
    lock_step_bursts,
    the_end_of_a_burst_leaves_and_is_reaped,
    traffic_resumes_after_the_link_flaps,
    a_starved_fill_ring_recovers,
);

impl Way {
    fn sleeps(self) -> bool {
        !matches!(
            self,
            Self::Closure(Wait::Spin | Wait::BusyPoll) | Self::Futures(Wait::Spin | Wait::BusyPoll)
        )
    }
}

pub fn round_trip(client: &std::net::UdpSocket, payload: &[u8]) {
    client.send(payload).unwrap();
    assert_eq!(datagram(client), payload);
}

pub fn finish(client: &std::net::UdpSocket, server: thread::JoinHandle<xskit::Result<()>>) {
    round_trip(client, LAST);
    server.join().unwrap().unwrap();
}

/// Waits for the echo, and says whether the server ignored the packet meanwhile: several times in a
/// row, it slept or ran and did not answer. Waiting for a core does not count.
fn is_ignored_before_its_echo(client: &std::net::UdpSocket, payload: &[u8]) -> bool {
    let mut server = OtherThreads::default();
    let mut buffer = [0; 2048];
    let mut chances = 0;
    let mut is_ignored = false;
    client.send(payload).unwrap();
    wait_until("the echo comes", || {
        if let Ok(len) = client.recv(&mut buffer) {
            assert_eq!(&buffer[..len], payload);
            return true;
        }
        if chances == 5 {
            is_ignored = true;
        }
        chances = if server.had_their_chance() { chances + 1 } else { 0 };
        false
    });
    is_ignored
}

fn lock_step_ping_pong(rig: &Rig) {
    lock_step(rig, 5000, |_, _| ());
}

/// A burst makes a receiver spin or nap, from which it must find its way back to the socket.
fn lock_step_bursts(rig: &Rig) {
    lock_step(rig, 300, |client, random| {
        client.set_read_timeout(Some(PATIENCE)).unwrap();
        for number in 0..16 {
            client.send(&numbered(number)).unwrap();
        }
        for number in 0..16 {
            assert_eq!(datagram(client), numbered(number));
        }
        thread::sleep(Duration::from_micros(random.u64(0..400)));
    });
}

/// After a lost wake-up the echo still comes, from the health timer. An emulated NIC can hold a few
/// packets up in the same way; a race that the test can hit at all causes many.
fn lock_step(
    rig: &Rig,
    pings: u32,
    before_each: impl Fn(&std::net::UdpSocket, &mut fastrand::Rng),
) {
    // Six of these fit well into the health timer's 250 ms.
    const LOOK_INTERVAL: Duration = Duration::from_millis(20);
    let client = rig.client();
    for way in every_way() {
        let server = way.start(rig.socket());
        let mut random = fastrand::Rng::with_seed(1);
        let mut ignored = 0;
        let pings = if way.sleeps() { scaled(pings) } else { pings / 50 };
        for number in 0..pings {
            before_each(&client, &mut random);
            client.set_read_timeout(Some(LOOK_INTERVAL)).unwrap();
            // Pauses around the adaptive spin aim each packet at the moment of falling asleep.
            let start = Instant::now();
            let pause = Duration::from_micros(random.u64(0..70));
            while start.elapsed() < pause {}
            if is_ignored_before_its_echo(&client, &numbered(number)) {
                ignored += 1;
            }
            assert!(ignored < 5, "{way:?} waited for its timer");
        }
        client.set_read_timeout(Some(PATIENCE)).unwrap();
        finish(&client, server);
    }
}

fn the_end_of_a_burst_leaves_and_is_reaped(rig: &Rig) {
    let client = rig.client();
    for way in every_way() {
        // A burst is many times the TX ring.
        let socket = rig.socket_with(rig.umem(), rig.options().tx_ring(16));
        let umem = socket.umem();
        let at_rest = umem.census();
        let server = way.start(socket);
        for number in 0..150 {
            client.send(&numbered(number)).unwrap();
        }
        for number in 0..150 {
            assert_eq!(datagram(&client), numbered(number));
        }
        wait_until("every frame is back", || umem.census() == at_rest);
        finish(&client, server);
    }
}

fn traffic_resumes_after_the_link_flaps(rig: &Rig) {
    let client = rig.client();
    for way in every_way() {
        let server = way.start(rig.socket());
        round_trip(&client, &numbered(1));
        rig.near.set_up(false).unwrap();
        thread::sleep(Duration::from_millis(20));
        rig.restore_link();
        round_trip(&client, &numbered(2));
        finish(&client, server);
    }
}

/// Nothing tells a sleeping receiver that frames were freed elsewhere.
fn a_starved_fill_ring_recovers(rig: &Rig) {
    let client = rig.client();
    for way in every_way() {
        let mut socket = rig.socket();
        let umem = socket.umem();
        let mut hoard = umem.batch(umem.frames());
        hoard.alloc_unzeroed(umem.frames(), 60).unwrap();
        let flooding = AtomicBool::new(true);
        thread::scope(|scope| {
            scope.spawn(|| {
                let start = Instant::now();
                while flooding.load(Ordering::Relaxed) && start.elapsed() < PATIENCE {
                    // An emulated cable pushes back once the NIC has no frames.
                    for _ in 0..64 {
                        _ = send(client.as_raw_fd(), &[0; 18], MsgFlags::MSG_DONTWAIT);
                    }
                    thread::sleep(Duration::from_micros(200));
                }
            });
            // A driver may keep a few frames that it has no full burst for.
            wait_until("the fill ring and the pool are empty", || {
                let quiet = Duration::from_millis(150);
                while let Some(frame) = socket.recv_one_timeout(quiet).unwrap() {
                    hoard.push_frame(frame).unwrap();
                }
                (socket.info().occupancy().fill, umem.census().pool) == (0, 0)
            });
            flooding.store(false, Ordering::Relaxed);
        });
        let server = way.start(socket);
        thread::sleep(Duration::from_millis(30));
        drop(hoard);

        // What the NIC queued meanwhile may come first, and some probes may be dropped.
        client.set_read_timeout(Some(Duration::from_millis(100))).unwrap();
        let mut buffer = [0; 64];
        wait_until("an echo comes", || {
            client.send(&[1; 20]).unwrap();
            std::iter::from_fn(|| client.recv(&mut buffer).ok()).filter(|&len| len == 20).count()
                > 0
        });
        client.set_read_timeout(Some(PATIENCE)).unwrap();
        finish(&client, server);
    }
}

#[test]
fn a_deleted_device_is_an_error() {
    for way in every_way() {
        Rig::with(xskit::Mode::Native, |rig| {
            let server = way.start(rig.socket());
            round_trip(&rig.client(), &numbered(1));
            rig.near.delete().unwrap();
            wait_until("the server ends", || server.is_finished());
            let error = server.join().unwrap().unwrap_err();
            assert_eq!((error.kind(), error.interface()), (ErrorKind::DeviceGone, Some("near0")));
        });
    }
}
