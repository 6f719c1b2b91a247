//! Evenly spaced queries from simulated clients behind a default route.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::time::{Duration, Instant};

use xskit::packet::ip::Editor;
use xskit::packet::udp::{self, Endpoint};
use xskit::testing::{Link, VethPair};
use xskit::{Filter, Port, Umem};
use xskit_lab::cpu::{self, Ticks};
use xskit_lab::{Server, median_by};

use crate::rig::{PORT, Serve, await_closed_interface, command};

const WARM_UP: Duration = Duration::from_millis(100);
pub const PHASE: Duration = Duration::from_millis(700);
/// The gateway's Ethernet address. The far end counts the answers, and drops them at once.
pub const NOBODY: [u8; 6] = [2, 0, 0, 0, 1, 1];

#[derive(Clone, Copy)]
pub struct Load<'a> {
    pub clients: u32,
    pub is_ipv6: bool,
    pub payload: &'a [u8],
    /// Queries a second.
    pub rate: u64,
    /// How many routes the host has besides the default one.
    pub routes: u32,
    /// Over how many of the server's ports the queries are spread, from [`PORT`] on.
    pub ports: u16,
    /// For how long each server is measured in a round.
    pub phase: Duration,
}

/// How many answers a server gave.
#[derive(Clone, Copy)]
pub struct Figures {
    /// For each CPU-second of the server.
    pub own: f64,
    /// With the time of the clients' system calls, in which veth does the receiving end's kernel work.
    pub all: f64,
    /// For each query.
    pub share: f64,
    /// The samples of where the server spent its time.
    pub ticks: Ticks,
}

/// The time that the server at `index` spent in user space for each answer. One round has too few ticks,
/// so this takes those of all rounds together.
pub fn user_nanoseconds<const SERVERS: usize>(rounds: &[[Figures; SERVERS]], index: usize) -> f64 {
    let user: f64 = rounds.iter().map(|round| round[index].ticks.user).sum();
    let total: f64 = rounds.iter().map(|round| round[index].ticks.total).sum();
    median_by(rounds, |round| 1e9 / round[index].own) * user / total
}

/// A table's cell for the server at `index`: thousands of answers for each CPU-second, and the ratios to
/// the first server.
pub fn cell<const SERVERS: usize>(rounds: &[[Figures; SERVERS]], index: usize) -> String {
    let mut cell = format!("{:.0}", median_by(rounds, |round| round[index].own / 1e3));
    if index > 0 {
        let own = median_by(rounds, |round| round[index].own / round[0].own);
        let all = median_by(rounds, |round| round[index].all / round[0].all);
        cell += &format!(", {own:.2} ({all:.2})");
    }
    let share = median_by(rounds, |round| round[index].share);
    if share < 0.97 {
        cell += &format!(", answers {:.0}%", share * 100.0);
    }
    cell
}

/// Host `host` of the network of client `number`. Each client has a /24 or a /56 of its own.
fn address(is_ipv6: bool, number: u32, host: u8) -> IpAddr {
    if is_ipv6 {
        Ipv6Addr::from_bits(0x2001_0db8 << 96 | u128::from(number) << 72 | u128::from(host)).into()
    } else {
        Ipv4Addr::from_bits((16 << 24) + (number << 8) + u32::from(host)).into()
    }
}

fn client(is_ipv6: bool, number: u32) -> IpAddr {
    address(is_ipv6, number, 1)
}

fn add_routes(load: &Load<'_>, gateway: IpAddr) {
    let bits = if load.is_ipv6 { 56 } else { 24 };
    let mut commands = String::new();
    for number in 0..load.routes {
        let network = address(load.is_ipv6, number, 0);
        commands += &format!("route add {network}/{bits} via {gateway}\n");
    }
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, commands).unwrap();
    command(&format!("ip -batch {}", file.path().display()));
}

/// Measures each of `servers` on `core` under `load`, in turns. It gives their figures round by round.
pub fn in_rounds<const SERVERS: usize>(
    load: &Load<'_>,
    servers: [Serve; SERVERS],
    rounds: usize,
    core: usize,
) -> Vec<[Figures; SERVERS]> {
    let veth = VethPair::builder().ipv6(load.is_ipv6).build().unwrap();
    let _inside = veth.near().namespace().enter().unwrap();
    let address_of = |link: &Link| -> IpAddr {
        if load.is_ipv6 { link.ipv6().into() } else { link.ipv4().into() }
    };
    let gateway = address_of(veth.far());
    veth.near().set_neighbour(gateway, NOBODY).unwrap();
    command(&format!("ip route add default via {gateway}"));
    add_routes(load, gateway);
    let from = Endpoint { mac: NOBODY, address: (client(load.is_ipv6, 0), 5353).into() };
    let to = Endpoint { mac: veth.near().mac(), address: (address_of(veth.near()), PORT).into() };
    let packet = udp::build(from, to, load.payload).unwrap();
    let turn = |serve: Serve| {
        let server = Server::start(core, serve);
        let figures = offer(&veth, load, &packet);
        drop(server);
        await_closed_interface();
        figures
    };
    (0..rounds).map(|_| servers.map(turn)).collect()
}

/// The queries of one phase, and the time that sending them took.
#[derive(Default)]
struct Sent {
    queries: u64,
    time: Duration,
}

fn offer(veth: &VethPair, load: &Load<'_>, packet: &[u8]) -> Figures {
    let builder = Port::builder(veth.far().name(), Filter::none());
    let builder = builder.umem(Umem::builder().frames(1024).template(packet));
    let mut port = veth.far().namespace().run(|| builder.open_senders()).unwrap().unwrap();
    let sender = &mut port.sockets_mut()[0];
    let mut batch = sender.batch(64);
    let mut random = fastrand::Rng::with_seed(1);
    let mut send_for = |time: Duration| {
        let start = Instant::now();
        let mut sent = Sent::default();
        loop {
            let elapsed = start.elapsed();
            if elapsed >= time {
                return sent;
            }
            let due = elapsed.as_nanos() as u64 * load.rate / 1_000_000_000 - sent.queries;
            if due == 0 {
                continue;
            }
            let added = sender.alloc_unzeroed(&mut batch, due as usize, packet.len()).unwrap();
            sent.queries += added as u64;
            for mut packet in &mut batch {
                let source = client(load.is_ipv6, random.u32(..load.clients));
                let mut editor = Editor::new(&mut packet).unwrap();
                editor.set_source(source).unwrap();
                if load.ports > 1 {
                    editor.set_destination_port(PORT + random.u16(..load.ports)).unwrap();
                }
            }
            let before = Instant::now();
            sender.send_all(&mut batch).unwrap();
            sent.time += before.elapsed();
        }
    };
    send_for(WARM_UP);
    let answers_before = veth.far().received_packets().unwrap();
    let cpu_before = cpu::other_threads_seconds();
    let ticks_before = Ticks::of_other_threads();
    let sent = send_for(load.phase);
    let answers = (veth.far().received_packets().unwrap() - answers_before) as f64;
    let seconds = cpu::other_threads_seconds() - cpu_before;
    Figures {
        own: answers / seconds,
        all: answers / (seconds + sent.time.as_secs_f64()),
        share: answers / sent.queries as f64,
        ticks: Ticks::of_other_threads().since(ticks_before),
    }
}
