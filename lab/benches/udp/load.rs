//! Evenly spaced queries from simulated clients behind a default route.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::time::{Duration, Instant};

use xskit::packet::ip::Editor;
use xskit::packet::udp::{self, Endpoint};
use xskit::socket::SendOnly;
use xskit::testing::{Generator, Link, NapiThreads, VethPair};
use xskit::{Filter, Port, Socket, Umem};
use xskit_lab::cpu::Ticks;
use xskit_lab::{Server, median_by, napi};

use crate::rig::{PORT, Serve, await_closed_interface, command};

const WARM_UP: Duration = Duration::from_millis(50);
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
    /// With the receiving end's kernel work: the time of its NAPI threads, or if it has none, that of the
    /// clients' system calls, in which veth then does that work.
    pub all: f64,
    /// For each second.
    pub rate: f64,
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

/// A link with the clients of a [`Load`] behind it.
pub struct Clients {
    veth: VethPair,
    query: Vec<u8>,
    napi_threads: Option<NapiThreads>,
}

impl Clients {
    pub fn new(load: &Load<'_>) -> Self {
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
        let to =
            Endpoint { mac: veth.near().mac(), address: (address_of(veth.near()), PORT).into() };
        let query = udp::build(from, to, load.payload).unwrap();
        Self { veth, query, napi_threads: None }
    }

    /// Moves the receiving end's kernel work from the clients' core to `core`.
    pub fn receive_on(&mut self, core: usize) {
        self.napi_threads = Some(napi::receive_on(core, self.veth.near(), self.veth.far()));
    }

    pub fn defer_interrupts(&self) {
        napi::defer_interrupts(self.veth.near());
    }

    /// Runs one server on `core`, and measures it under `load` at each of `rates`.
    pub fn turn(&self, serve: Serve, core: usize, load: &Load<'_>, rates: &[u64]) -> Vec<Figures> {
        let _inside = self.veth.near().namespace().enter().unwrap();
        let server = Server::start(core, serve);
        self.announce_gateway();
        let far = self.veth.far();
        let builder = Port::builder(far.name(), Filter::none());
        let builder = builder.umem(Umem::builder().frames(1024).template(&self.query));
        let mut port = far.namespace().run(|| builder.open_senders()).unwrap().unwrap();
        let mut figures = Vec::new();
        for &rate in rates {
            figures.push(self.offer(&mut port.sockets_mut()[0], &server, &Load { rate, ..*load }));
        }
        drop(port);
        drop(server);
        await_closed_interface();
        figures
    }

    /// Sends an ARP request from the gateway, for a stack that does not know the kernel's neighbours.
    fn announce_gateway(&self) {
        let ethernet = [&[0xff; 6][..], &NOBODY, &[8, 6]].concat();
        let request_for_ipv4 = [0, 1, 8, 0, 6, 4, 0, 1];
        let sender = [&NOBODY[..], &self.veth.far().ipv4().octets()].concat();
        let target = [&[0; 6][..], &self.veth.near().ipv4().octets()].concat();
        let packet = [&ethernet[..], &request_for_ipv4, &sender, &target].concat();
        Generator::start(self.veth.far(), &packet, 1, PHASE).unwrap().wait().unwrap();
    }

    fn napi_seconds(&self) -> f64 {
        self.napi_threads.as_ref().map_or(0.0, |threads| threads.cpu_time().unwrap().as_secs_f64())
    }

    fn offer(&self, sender: &mut Socket<SendOnly>, server: &Server, load: &Load<'_>) -> Figures {
        let far = self.veth.far();
        let mut random = fastrand::Rng::with_seed(load.rate);
        send_for(WARM_UP, sender, load, self.query.len(), &mut random);
        let answers_before = far.received_packets().unwrap();
        let start = Instant::now();
        let cpu_before = server.cpu_seconds();
        let napi_before = self.napi_seconds();
        let ticks_before = Ticks::of_other_threads();
        let sent = send_for(load.phase, sender, load, self.query.len(), &mut random);
        let answers = (far.received_packets().unwrap() - answers_before) as f64;
        let elapsed = start.elapsed().as_secs_f64();
        let seconds = server.cpu_seconds() - cpu_before;
        let kernel_seconds = match self.napi_threads {
            Some(_) => self.napi_seconds() - napi_before,
            None => sent.time.as_secs_f64(),
        };
        Figures {
            own: answers / seconds,
            all: answers / (seconds + kernel_seconds),
            rate: answers / elapsed,
            share: answers / sent.queries as f64,
            ticks: Ticks::of_other_threads().since(ticks_before),
        }
    }
}

/// Measures each of `servers` on `core` under `load`, in turns. It gives their figures round by round.
pub fn in_rounds<const SERVERS: usize>(
    load: &Load<'_>,
    servers: [Serve; SERVERS],
    rounds: usize,
    core: usize,
) -> Vec<[Figures; SERVERS]> {
    let clients = Clients::new(load);
    let turn = |serve: Serve| clients.turn(serve, core, load, &[load.rate])[0];
    (0..rounds).map(|_| servers.map(turn)).collect()
}

/// The queries of one phase, and the time that sending them took.
#[derive(Default)]
struct Sent {
    queries: u64,
    time: Duration,
}

/// Sends the UMEM's template, which has `len` bytes, from random clients.
fn send_for(
    time: Duration,
    sender: &mut Socket<SendOnly>,
    load: &Load<'_>,
    len: usize,
    random: &mut fastrand::Rng,
) -> Sent {
    let mut batch = sender.batch(64);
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
        let added = sender.alloc_unzeroed(&mut batch, due as usize, len).unwrap();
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
}
