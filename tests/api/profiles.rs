//! Each way to drive a socket, against each driver's profile.

#[path = "../common/ways.rs"]
mod ways;

use std::thread;
use std::time::{Duration, Instant};

use xskit::packet::udp::{self, Endpoint};
use xskit::testing::{MemoryKernel, Profile};
use xskit::{Socket, SocketOptions, Umem};

use ways::{LAST, Way, every_way};

/// Only a failing test waits this long.
const PATIENCE: Duration = Duration::from_secs(60);

fn packet(from: u8, to: u8, payload: &[u8]) -> Vec<u8> {
    let end =
        |host| Endpoint { mac: [2, 0, 0, 0, 0, host], address: ([198, 18, 0, host], 7).into() };
    udp::build(end(from), end(to), payload).unwrap()
}

/// The client sends as fast as the NIC takes packets, and the wire is slower than the driver.
fn echoes(profile: &Profile, frames: u32, options: &SocketOptions, way: Way) {
    let umem = Umem::builder().frames(frames).prefault(false).build().unwrap();
    let (mut kernel, queues) = MemoryKernel::with_profile(profile, &umem, options).unwrap();
    let server = way.start(Socket::new(queues).unwrap());
    // Every frame of the fill ring comes round.
    let count = (frames as usize * 2).min(3000);
    let payload =
        |number| if number == count { LAST.to_vec() } else { format!("{number:18}").into() };
    let mut asked = 0;
    let mut answered = 0;
    let start = Instant::now();
    while answered <= count || !server.is_finished() {
        while asked <= count && kernel.deliver(&packet(2, 1, &payload(asked))) {
            asked += 1;
        }
        let sent = kernel.transmit(48, |answer| {
            assert_eq!(answer, packet(1, 2, &payload(answered)));
            answered += 1;
        });
        kernel.complete(0);
        assert!(start.elapsed() < PATIENCE, "{profile} stalls after {answered} of {asked}");
        if sent == 0 {
            thread::yield_now();
        }
    }
    server.join().unwrap().unwrap();
    assert!(kernel.faults().is_empty(), "{profile}: {:?}", kernel.faults());
    drop(kernel);
    assert_eq!(umem.census().pool, umem.frames(), "{profile}");
}

fn each_way_echoes(frames: u32, options: SocketOptions) {
    for profile in Profile::ALL {
        for way in every_way() {
            echoes(profile, frames, &options, way);
        }
    }
}

#[test]
fn every_way_echoes_at_the_defaults() {
    each_way_echoes(8192, SocketOptions::new());
}

/// A low memlock limit leaves no fewer.
#[test]
fn every_way_echoes_with_the_smallest_umem() {
    each_way_echoes(64, SocketOptions::new());
}

#[test]
fn every_way_echoes_without_need_wakeup() {
    each_way_echoes(256, SocketOptions::new().need_wakeup(false));
}

#[cfg(feature = "tokio")]
#[tokio::test]
async fn jumbo_frames_pass_through_a_stream_and_a_sink() {
    use futures_util::{SinkExt, StreamExt};

    let umem = Umem::builder().frames(64).build_multi_buffer().unwrap();
    let (mut kernel, queues) = MemoryKernel::new(&umem, &SocketOptions::new()).unwrap();
    let mut socket = xskit::tokio::AsyncSocket::new(Socket::new(queues).unwrap()).unwrap();
    for round in 0..40 {
        let packets = [60, 9000, 3841]
            .map(|len| Vec::from_iter((round..).take(len).map(|number| number as u8)));
        assert!(packets.iter().all(|packet| kernel.deliver(packet)));
        for _ in &packets {
            let frame = socket.next().await.unwrap().unwrap();
            socket.feed(frame).await.unwrap();
        }
        let mut wire = Vec::new();
        let kernel_runs = async {
            while wire.len() < packets.len() {
                kernel.transmit(8, |packet| wire.push(packet.to_vec()));
                while kernel.complete(0) {}
                tokio::task::yield_now().await;
            }
        };
        tokio::join!(SinkExt::flush(&mut socket), kernel_runs).0.unwrap();
        assert_eq!(wire, packets);
    }
}
