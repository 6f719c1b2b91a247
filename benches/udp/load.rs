//! Evenly spaced queries from simulated clients behind a default route.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::time::{Duration, Instant};

use xskit::packet::ip::Editor;
use xskit::packet::udp::{self, Endpoint};
use xskit::testing::VethPair;
use xskit::{Filter, Port, Umem};

use crate::rig::{Duty, PORT, Server, command, cpu};

const WARM_UP: Duration = Duration::from_millis(100);
const PHASE: Duration = Duration::from_millis(700);
/// The gateway's Ethernet address. The far end counts the answers, and drops them at once.
const NOBODY: [u8; 6] = [2, 0, 0, 0, 1, 1];

#[derive(Clone, Copy)]
pub struct Load<'a> {
    pub clients: u32,
    pub is_ipv6: bool,
    pub payload: &'a [u8],
    /// Queries a second.
    pub rate: u64,
    /// How many routes the host has besides the default one.
    pub routes: u32,
}

/// Each is in answers.
#[derive(Clone, Copy)]
pub struct Figures {
    /// For each CPU-second of the server.
    pub own: f64,
    /// With the time of the clients' system calls, in which veth does the receiving end's kernel work.
    pub all: f64,
    /// For each query.
    pub share: f64,
}

fn client(is_ipv6: bool, number: u32) -> IpAddr {
    match is_ipv6 {
        true => Ipv6Addr::from_bits(0x2001_0db8 << 96 | u128::from(number) << 72 | 1).into(),
        // Each of a million is in a /24 of its own.
        false => Ipv4Addr::from_bits((16 << 24) + (number << 8) + 1).into(),
    }
}

fn add_routes(load: &Load<'_>, gateway: IpAddr) {
    let bits = if load.is_ipv6 { 56 } else { 24 };
    let line = |number| {
        let network = match client(load.is_ipv6, number) {
            IpAddr::V4(v4) => IpAddr::from(Ipv4Addr::from_bits(v4.to_bits() - 1)),
            IpAddr::V6(v6) => Ipv6Addr::from_bits(v6.to_bits() - 1).into(),
        };
        format!("route add {network}/{bits} via {gateway}\n")
    };
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, (0..load.routes).map(line).collect::<String>()).unwrap();
    command(&format!("ip -batch {}", file.path().display()));
}

/// Calls `measure` for each of `rounds`, with a function that measures one server under `load`.
pub fn in_rounds<T>(
    load: &Load<'_>,
    (rounds, core): (usize, usize),
    mut measure: impl FnMut(&dyn Fn(Box<dyn FnOnce(Duty) + Send>) -> Figures) -> T,
) -> Vec<T> {
    let veth = VethPair::builder().ipv6(load.is_ipv6).build().unwrap();
    let _inside = veth.near().namespace().enter().unwrap();
    let [own, gateway]: [IpAddr; 2] = [veth.near(), veth.far()]
        .map(|end| if load.is_ipv6 { end.ipv6().into() } else { end.ipv4().into() });
    veth.near().set_neighbour(gateway, NOBODY).unwrap();
    command(&format!("ip route add default via {gateway}"));
    add_routes(load, gateway);
    let from = Endpoint { mac: NOBODY, address: (client(load.is_ipv6, 0), 5353).into() };
    let to = Endpoint { mac: veth.near().mac(), address: (own, PORT).into() };
    let packet = udp::build(from, to, load.payload).unwrap();
    let one = |serve: Box<dyn FnOnce(Duty) + Send>| {
        let _server = Server::start(core, serve);
        offer(&veth, load, &packet)
    };
    (0..rounds).map(|_| measure(&one)).collect()
}

fn offer(veth: &VethPair, load: &Load<'_>, packet: &[u8]) -> Figures {
    let port = Port::builder(veth.far().name(), Filter::none());
    let port = port.umem(Umem::builder().frames(1024).template(packet));
    let mut port = veth.far().namespace().run(|| port.open_senders()).unwrap().unwrap();
    let sender = &mut port.sockets_mut()[0];
    let (mut batch, mut random) = (sender.batch(64), fastrand::Rng::with_seed(1));
    // It gives the queries sent, and the time that sending took.
    let mut send = |time: Duration| {
        let (start, mut sent, mut sending) = (Instant::now(), 0, Duration::ZERO);
        while let elapsed = start.elapsed()
            && elapsed < time
        {
            let due = (elapsed.as_nanos() as u64 * load.rate / 1_000_000_000 - sent) as usize;
            if due > 0 {
                sent += sender.alloc_unzeroed(&mut batch, due, packet.len()).unwrap() as u64;
                for mut packet in &mut batch {
                    let source = client(load.is_ipv6, random.u32(..load.clients));
                    Editor::new(&mut packet).unwrap().set_source(source).unwrap();
                }
                let before = Instant::now();
                sender.send_all(&mut batch).unwrap();
                sending += before.elapsed();
            }
        }
        (sent as f64, sending.as_secs_f64())
    };
    let counts = || (veth.far().received_packets().unwrap() as f64, cpu()[1]);
    send(WARM_UP);
    let (before, (sent, sending), after) = (counts(), send(PHASE), counts());
    let (answers, seconds) = (after.0 - before.0, after.1 - before.1);
    Figures { own: answers / seconds, all: answers / (seconds + sending), share: answers / sent }
}
