//! The load balancer example on in-memory rings: stateless and tracking, with and without hints.
//!
//! The four take turns, so that a noisy machine slows them alike. The clock runs only while the
//! application works: what the XDP program pays for the hints is not in these figures.

#[path = "../../examples/load_balancer/balancer.rs"]
mod balancer;

use std::time::Instant;

use balancer::Balancer;
use xskit::packet::udp::{self, Endpoint};
use xskit::testing::MemoryKernel;
use xskit::umem::Hints;
use xskit::{Batch, Socket, SocketOptions, Umem};
use xskit_lab::median_by;

const BATCH: usize = 64;
/// Packets in each turn.
const TURN: usize = 1024;
const FLOWS: usize = 8192;
const ROUNDS: usize = 2001;

/// A 64-byte packet of each flow, with its hints.
fn traffic() -> Vec<(Vec<u8>, Hints)> {
    let mut random = fastrand::Rng::with_seed(1);
    let service = Endpoint { mac: [2, 0, 0, 0, 1, 1], address: ([198, 19, 0, 1], 443).into() };
    let mut packets = Vec::new();
    for _ in 0..FLOWS {
        let address = ([198, 18, random.u8(..), random.u8(..)], random.u16(1024..)).into();
        let client = Endpoint { mac: [2, 0, 0, 0, 1, 2], address };
        let mut hints = Hints::default();
        hints.hash = Some(random.u32(..));
        hints.ether_type = Some(0x0800);
        hints.network_offset = Some(14);
        hints.protocol = Some(17);
        hints.transport_offset = Some(34);
        packets.push((udp::build(client, service, &[0; 18]).unwrap(), hints));
    }
    packets
}

struct Contestant {
    kernel: MemoryKernel,
    socket: Socket,
    batch: Batch,
    balancer: Balancer,
    with_hints: bool,
}

impl Contestant {
    fn new(stride: u32, tracks: bool, with_hints: bool) -> Self {
        let umem = Umem::builder().frames(4 * TURN as u32).stride(stride).rx_hints(with_hints);
        let umem = umem.build().unwrap();
        let options = SocketOptions::new().rx_ring(TURN as u32).fill_frames(2 * TURN as u32);
        let (kernel, queues) = MemoryKernel::new(&umem, &options).unwrap();
        let backends = [1, 2, 3, 4, 5].map(|host| [2, 0, 0, 0, 2, host]);
        Self {
            kernel,
            socket: Socket::new(queues).unwrap(),
            batch: umem.batch(BATCH),
            balancer: Balancer::new(&backends, tracks),
            with_hints,
        }
    }

    /// Forwards `packets`, and says how many nanoseconds each took.
    fn forward(&mut self, packets: &[(Vec<u8>, Hints)]) -> f64 {
        self.kernel.complete_all();
        for (packet, hints) in packets {
            if self.with_hints {
                assert!(self.kernel.deliver_with_hints(packet, *hints));
            } else {
                assert!(self.kernel.deliver(packet));
            }
        }
        let start = Instant::now();
        let mut sent = 0;
        for _ in 0..TURN / BATCH {
            self.socket.try_recv(&mut self.batch).unwrap();
            self.batch.retain_mut(|packet| self.balancer.forward(packet));
            sent += self.socket.try_send(&mut self.batch).unwrap();
        }
        let time = start.elapsed();
        assert_eq!(sent, TURN);
        time.as_nanos() as f64 / TURN as f64
    }
}

fn main() {
    // `cargo test --benches` only checks that it runs.
    let is_measuring = std::env::args().any(|argument| argument == "--bench");
    let rounds = if is_measuring { ROUNDS } else { 1 };
    let traffic = traffic();
    println!(
        "| Stride | Balancer | ns a packet, no hints | ns a packet, hints | Rate with hints |"
    );
    println!("|---|---|---|---|---|");
    // At the default stride all headers compete for a few cache sets, and all hints for a few more.
    for stride in [4096, 4160] {
        let variants = [(false, false), (false, true), (true, false), (true, true)];
        let mut contestants =
            variants.map(|(tracks, with_hints)| Contestant::new(stride, tracks, with_hints));
        let mut times = Vec::new();
        for packets in traffic.chunks(TURN).cycle().take(rounds) {
            times.push(contestants.each_mut().map(|contestant| contestant.forward(packets)));
        }
        for (name, plain, hinted) in [("stateless", 0, 1), ("tracking", 2, 3)] {
            let plain_time = median_by(&times, |round| round[plain]);
            let hinted_time = median_by(&times, |round| round[hinted]);
            let ratio = median_by(&times, |round| round[plain] / round[hinted]);
            println!("| {stride} | {name} | {plain_time:.1} | {hinted_time:.1} | {ratio:.2} |");
        }
    }
}
