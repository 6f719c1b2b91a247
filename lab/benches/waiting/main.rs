//! Each way to wait, beside AF_PACKET and a UDP socket, over a private veth pair: CPU and latency at
//! fixed rates, and with a client that waits for each answer. Needs root.
//!
//! Usage: `cargo bench -p xskit-lab --bench waiting [-- ROUNDS]`. This file is the client,
//! `servers.rs` has the contestants, and `page.rs` picks the results for the manual.

mod af_packet;
mod page;
mod servers;

use std::net::UdpSocket;
use std::sync::{Arc, LazyLock, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use hdrhistogram::Histogram;
use servers::{CONTESTANTS, Contestant, PORT};
use xskit::packet::udp::{self, Endpoint};
use xskit::socket::SendOnly;
use xskit::testing::VethPair;
use xskit::{Action, Batch, Filter, Match, Port, Program, Socket, Umem};
use xskit_lab::{cpu, median_by};

/// Packets a second.
const RATES: [u64; 4] = [1_000, 10_000, 100_000, 400_000];
/// The packets a second at which the cost of an echo is taken.
const ECHO_RATE: u64 = 200_000;
/// How many questions the waiting client has on their way at a time.
const WINDOWS: [usize; 2] = [1, 8];
const WARM_UP: Duration = Duration::from_millis(50);
const PHASE: Duration = Duration::from_millis(400);
const PAYLOAD: usize = 18;

#[derive(Clone, Copy, Default)]
struct Figures {
    /// The server's share of a core, in percent.
    cpu: f64,
    /// With the sender's system calls, in which veth does the receiver's kernel work.
    all_cpu: f64,
    /// The median latency, in microseconds.
    p50: f64,
    p99: f64,
    /// The share of the rate that arrived.
    delivered: f64,
}

/// Nanoseconds, by the clock that packets are stamped with.
fn now() -> u64 {
    static START: LazyLock<Instant> = LazyLock::new(Instant::now);
    START.elapsed().as_nanos() as u64
}

/// The share of a core, in percent, that the other threads use while this one does `work`.
fn others_cpu(work: impl FnOnce()) -> f64 {
    let before = cpu::other_threads_seconds();
    let start = Instant::now();
    work();
    let used = (cpu::other_threads_seconds() - before).max(0.0);
    used / start.elapsed().as_secs_f64() * 100.0
}

fn microseconds_at(quantile: f64, nanoseconds: &Histogram<u64>) -> f64 {
    nanoseconds.value_at_quantile(quantile) as f64 / 1e3
}

/// Sends evenly spaced packets, each with the time at which it was handed to the kernel.
struct PacedSender {
    batch: Batch,
    socket: Socket<SendOnly>,
    packet_len: usize,
}

impl PacedSender {
    fn new(veth: &VethPair, to: Endpoint) -> Self {
        let mut packet = udp::build(veth.far().endpoint(PORT), to, &[0; PAYLOAD]).unwrap();
        let payload = packet.len() - PAYLOAD;
        // No checksum, so that the stamp can change.
        packet[payload - 2..payload].fill(0);
        let builder = Port::builder(veth.far().name(), Filter::none());
        let builder = builder.umem(Umem::builder().template(&packet));
        let port = veth.far().namespace().run(|| builder.open_senders()).unwrap().unwrap();
        let socket = port.into_iter().next().unwrap();
        Self { batch: socket.batch(64), socket, packet_len: packet.len() }
    }

    /// Gives the nanoseconds spent in sending.
    fn send(&mut self, rate: u64, time: Duration) -> u64 {
        let payload = self.packet_len - PAYLOAD;
        let start = now();
        let mut sent = 0;
        let mut sending = 0;
        loop {
            let elapsed = now() - start;
            if elapsed >= time.as_nanos() as u64 {
                return sending;
            }
            let due = (elapsed * rate / 1_000_000_000 - sent) as usize;
            if due == 0 {
                continue;
            }
            let added = self.socket.alloc_unzeroed(&mut self.batch, due, self.packet_len).unwrap();
            sent += added as u64;
            let stamp = now();
            for mut packet in &mut self.batch {
                packet[payload..][..8].copy_from_slice(&stamp.to_ne_bytes());
            }
            self.socket.send_all(&mut self.batch).unwrap();
            sending += now() - stamp;
        }
    }
}

fn at_each_rate(veth: &VethPair, contestant: Contestant, core: usize) -> [Figures; RATES.len()] {
    let ages = Arc::new(Mutex::new(Histogram::<u64>::new(3).unwrap()));
    let _server = contestant.start(veth, core, Some(Arc::clone(&ages)));
    let mut to = veth.near().endpoint(PORT);
    if contestant == Contestant::AfPacket {
        // The kernel sees these packets too, and drops them soonest if they are for another host.
        to.mac = [2, 0, 0, 0, 1, 1];
    }
    let mut sender = PacedSender::new(veth, to);
    RATES.map(|rate| {
        sender.send(rate, WARM_UP);
        ages.lock().unwrap().reset();
        let mut sending = 0;
        let cpu = others_cpu(|| sending = sender.send(rate, PHASE));
        let ages = ages.lock().unwrap();
        Figures {
            cpu,
            all_cpu: cpu + sending as f64 / PHASE.as_nanos() as f64 * 100.0,
            p50: microseconds_at(0.5, &ages),
            p99: microseconds_at(0.99, &ages),
            delivered: ages.len() as f64 / PHASE.as_secs_f64() / rate as f64,
        }
    })
}

/// The server's CPU time for each packet that it sends back at [`ECHO_RATE`], in nanoseconds.
fn echo_cost(veth: &VethPair, contestant: Contestant, core: usize) -> f64 {
    // The server's core also does the far end's kernel work, which is least if XDP drops the answers.
    let sink = Program::builder(Filter::none().rule(Match::udp(), Action::Drop));
    let sink = veth.far().namespace().run(|| sink.attach(veth.far().name())).unwrap().unwrap();
    let answers = || sink.statistics().unwrap().drop;
    let _server = contestant.start(veth, core, None);
    let mut sender = PacedSender::new(veth, veth.near().endpoint(PORT));
    sender.send(ECHO_RATE, WARM_UP);
    let before = answers();
    let cpu = others_cpu(|| {
        sender.send(ECHO_RATE, PHASE);
    });
    cpu / 100.0 * PHASE.as_nanos() as f64 / (answers() - before) as f64
}

/// What a server that answers did in one round.
struct Echoes {
    /// Round trips from a kernel socket, for each of [`WINDOWS`].
    windows: [Figures; WINDOWS.len()],
    /// The server's CPU with no traffic.
    idle_cpu: f64,
}

fn in_lock_step(veth: &VethPair, contestant: Contestant, core: usize) -> Echoes {
    let _server = contestant.start(veth, core, None);
    let client = veth.far().namespace().run(|| UdpSocket::bind("0.0.0.0:0")).unwrap().unwrap();
    client.connect((veth.near().ipv4(), PORT)).unwrap();
    client.set_read_timeout(Some(PHASE * 10)).unwrap();
    let ask = || {
        client.send(&now().to_ne_bytes()).unwrap();
    };
    let age_of_answer = || {
        let mut stamp = [0; 8];
        if let Err(error) = client.recv(&mut stamp) {
            panic!("{contestant:?} did not answer: {error}");
        }
        now() - u64::from_ne_bytes(stamp)
    };
    let windows = WINDOWS.map(|window| {
        let mut nanoseconds = Histogram::<u64>::new(3).unwrap();
        let end = Instant::now() + PHASE;
        let cpu = others_cpu(|| {
            for _ in 0..window {
                ask();
            }
            while Instant::now() < end {
                nanoseconds += age_of_answer();
                ask();
            }
            for _ in 0..window {
                nanoseconds += age_of_answer();
            }
        });
        let p50 = microseconds_at(0.5, &nanoseconds);
        let p99 = microseconds_at(0.99, &nanoseconds);
        Figures { cpu, p50, p99, ..Figures::default() }
    });
    let idle_cpu = others_cpu(|| thread::sleep(PHASE));
    Echoes { windows, idle_cpu }
}

/// What one contestant did, round by round.
#[derive(Default)]
struct Rounds {
    paced: Vec<[Figures; RATES.len()]>,
    /// Empty for AF_PACKET, which does not answer.
    echoes: Vec<Echoes>,
    echo_costs: Vec<f64>,
}

fn medians<T>(rounds: &[T], figures: impl Fn(&T) -> Figures) -> Figures {
    Figures {
        cpu: median_by(rounds, |round| figures(round).cpu),
        all_cpu: median_by(rounds, |round| figures(round).all_cpu),
        p50: median_by(rounds, |round| figures(round).p50),
        p99: median_by(rounds, |round| figures(round).p99),
        delivered: median_by(rounds, |round| figures(round).delivered),
    }
}

fn paced_cell(Figures { cpu, all_cpu, p50, p99, delivered }: Figures) -> String {
    let mut cell = format!("{cpu:.0}% ({all_cpu:.0}%), {p50:.0} / {p99:.0}");
    if delivered < 0.97 {
        cell += &format!(", only {:.0}% came", delivered * 100.0);
    }
    cell
}

/// A cell for each of [`WINDOWS`], and one for the idle server.
fn echo_cells(rounds: &[Echoes]) -> Vec<String> {
    if rounds.is_empty() {
        return vec![String::new(); WINDOWS.len() + 1];
    }
    let mut cells = Vec::new();
    for window in 0..WINDOWS.len() {
        let Figures { cpu, p50, p99, .. } = medians(rounds, |round| round.windows[window]);
        cells.push(format!("{cpu:.0}%, {p50:.0} / {p99:.0}"));
    }
    cells.push(format!("{:.1}%", median_by(rounds, |round| round.idle_cpu)));
    cells
}

fn main() {
    let Some(server_core) = xskit_lab::become_client("the waiting benchmark") else { return };
    let mut results = CONTESTANTS.map(|(name, contestant)| (name, contestant, Rounds::default()));
    for _ in 0..xskit_lab::rounds(5) {
        for (_, contestant, rounds) in &mut results {
            let veth = VethPair::builder().build().unwrap();
            let _inside = veth.near().namespace().enter().unwrap();
            rounds.paced.push(at_each_rate(&veth, *contestant, server_core));
            if *contestant != Contestant::AfPacket {
                rounds.echoes.push(in_lock_step(&veth, *contestant, server_core));
                rounds.echo_costs.push(echo_cost(&veth, *contestant, server_core));
            }
        }
    }

    let rates = RATES.map(|rate| format!("{} kpps", rate / 1000));
    println!(
        "| Way to wait | {} | One question at a time | Eight at a time | Idle |",
        rates.join(" | ")
    );
    println!("{}|", "|---".repeat(RATES.len() + 4));
    // The first contestant is the executor at its defaults.
    let executors_costs = results[0].2.echo_costs.clone();
    let mut summaries = Vec::new();
    for (name, contestant, rounds) in results {
        let paced = std::array::from_fn(|rate| medians(&rounds.paced, |round| round[rate]));
        let mut cells = paced.map(paced_cell).to_vec();
        cells.extend(echo_cells(&rounds.echoes));
        println!("| {name} | {} |", cells.join(" | "));
        let mut answers = None;
        if !rounds.echoes.is_empty() {
            let costs: Vec<_> = rounds.echo_costs.iter().zip(&executors_costs).collect();
            answers = Some(page::Answers {
                round_trip: medians(&rounds.echoes, |round| round.windows[0]).p50,
                cost: median_by(&costs, |&(own, _)| *own),
                cost_ratio: median_by(&costs, |&(own, executors)| own / executors),
            });
        }
        summaries.push(page::Summary { name, contestant, paced, answers });
    }
    page::save(&summaries);
}
