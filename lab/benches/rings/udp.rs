//! The UDP socket on in-memory rings: an echo server for clients behind a gateway.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::pin::pin;
use std::process::Command;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use xskit::net::{Datagrams, SteerBy, UdpSocket};
use xskit::packet::udp::{self, Endpoint};
use xskit::testing::{Link, MemoryKernel, VethPair};

pub const LAYER: &str = "udp";
/// Each workload with its budget of instructions for an echoed datagram. That is about 5% over what `--check`
/// last measured, for which tokio is not optimised.
pub const WORKLOADS: [(&str, f64); 5] = [
    ("batches", 705.0),
    ("batches-steered", 795.0),
    ("batches-keeping-peers", 1060.0),
    ("batches-ipv6", 705.0),
    ("single", 2625.0),
];
/// The datagrams of one turn, each from another client.
pub const ROUND: usize = 256;
const PORT: u16 = 7777;

/// The routes come from a veth pair, which takes root.
pub fn can_run() -> bool {
    let veth = VethPair::builder().build();
    veth.inspect_err(|error| eprintln!("SKIPPED the UDP socket on in-memory rings: {error}"))
        .is_ok()
}

/// Gives the time that the socket took.
pub fn run(name: &str, rounds: u64) -> Duration {
    let is_ipv6 = name.ends_with("ipv6");
    let veth = VethPair::builder().ipv6(true).build().unwrap();
    let _inside = veth.near().namespace().enter().unwrap();
    let address_of =
        |link: &Link| -> IpAddr { if is_ipv6 { link.ipv6().into() } else { link.ipv4().into() } };
    let gateway = address_of(veth.far());
    veth.near().set_neighbour(gateway, veth.far().mac()).unwrap();
    let added =
        Command::new("ip").args(["route", "add", "default", "via", &gateway.to_string()]).status();
    assert!(added.unwrap().success());

    let server =
        Endpoint { mac: veth.near().mac(), address: (address_of(veth.near()), PORT).into() };
    let mut queries = Vec::new();
    for number in 0..ROUND as u32 {
        let client: IpAddr = if is_ipv6 {
            Ipv6Addr::from_bits(0x2001_0db8 << 96 | u128::from(number) << 72 | 1).into()
        } else {
            Ipv4Addr::from_bits((16 << 24) + (number << 16) + 1).into()
        };
        let from = Endpoint { mac: veth.far().mac(), address: (client, 5353).into() };
        queries.push(udp::build(from, server, &[7; 40]).unwrap());
    }

    let mut builder = UdpSocket::builder(veth.near().name()).unfinished_checksums(false);
    if name.ends_with("steered") {
        builder = builder.steer_by(SteerBy::Payload(0..2));
    } else if name.ends_with("keeping-peers") {
        builder = builder.keep_peers(Duration::from_secs(60));
    }
    let (socket, mut kernel) = builder.bind_in_memory(([0; 8], PORT).into()).unwrap();
    let mut batch = socket.batch(64);
    let mut time = Duration::ZERO;
    for _ in 0..rounds {
        deliver(&mut kernel, &queries);
        let start = Instant::now();
        socket_turn(&socket, name.starts_with("batches").then_some(&mut batch));
        time += start.elapsed();
        assert_eq!(kernel.complete_all(), ROUND);
    }
    time
}

fn deliver(kernel: &mut MemoryKernel, queries: &[Vec<u8>]) {
    for query in queries {
        assert!(kernel.deliver(query));
    }
}

/// Callgrind counts this alone, since xskit's threads wake by the clock.
#[inline(never)]
fn socket_turn(socket: &UdpSocket, batch: Option<&mut Datagrams>) {
    let echo = async {
        if let Some(batch) = batch {
            for _ in 0..ROUND / 64 {
                socket.recv_batch(batch).await.unwrap();
                for mut datagram in batch.iter_mut() {
                    datagram.reply();
                }
                socket.send_batch(batch).await.unwrap();
            }
        } else {
            let mut buffer = [0; 2048];
            for _ in 0..ROUND {
                let (len, peer) = socket.recv_from(&mut buffer).await.unwrap();
                socket.send_to(&buffer[..len], peer).await.unwrap();
            }
        }
    };
    assert_eq!(pin!(echo).poll(&mut Context::from_waker(Waker::noop())), Poll::Ready(()));
}
