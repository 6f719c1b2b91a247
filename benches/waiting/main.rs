//! Each way to wait, beside AF_PACKET and a UDP socket, over a private veth pair: CPU and latency at
//! fixed rates, and with a client that waits for each answer. Needs root.
//!
//! The machine's noise drifts, so the ways take turns, and each figure is a median over the rounds.
//! Usage: `cargo bench --bench waiting [-- ROUNDS]`. With `XSKIT_CHART` set, it draws to that file.

mod af_packet;
mod chart;
mod servers;
#[path = "../common/turns.rs"]
mod turns;

use std::net::UdpSocket;
use std::sync::{Arc, LazyLock, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use hdrhistogram::Histogram;
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::time::{ClockId, clock_gettime};
use nix::unistd::Pid;
use servers::{PORT, Server, WAYS, Way};
use turns::median;
use xskit::packet::udp::{self, Endpoint};
use xskit::testing::VethPair;
use xskit::{Filter, Port, Umem};

/// Packets a second.
const RATES: [u64; 4] = [1_000, 10_000, 100_000, 400_000];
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
    /// The median and the 99th percentile, in microseconds.
    latency: [f64; 2],
    /// The share of the rate that arrived.
    delivered: f64,
}

/// Nanoseconds, by the clock that packets are stamped with.
fn now() -> u64 {
    static START: LazyLock<Instant> = LazyLock::new(Instant::now);
    START.elapsed().as_nanos() as u64
}

fn pin(core: usize) {
    let mut set = CpuSet::new();
    set.set(core).unwrap();
    sched_setaffinity(Pid::from_raw(0), &set).unwrap();
}

/// The share of a core, in percent, that the other threads use while this one does `work`.
fn others_cpu(work: impl FnOnce()) -> f64 {
    let seconds = |clock| Duration::from(clock_gettime(clock).unwrap()).as_secs_f64();
    let others =
        || seconds(ClockId::CLOCK_PROCESS_CPUTIME_ID) - seconds(ClockId::CLOCK_THREAD_CPUTIME_ID);
    let (before, start) = (others(), Instant::now());
    work();
    (others() - before).max(0.0) / start.elapsed().as_secs_f64() * 100.0
}

fn percentiles(nanoseconds: &Histogram<u64>) -> [f64; 2] {
    [0.5, 0.99].map(|quantile| nanoseconds.value_at_quantile(quantile) as f64 / 1e3)
}

/// Evenly spaced packets, each with the time at which it was handed to the kernel.
fn at_each_rate(veth: &VethPair, way: Way, core: usize) -> [Figures; RATES.len()] {
    let ages = Arc::new(Mutex::new(Histogram::<u64>::new(3).unwrap()));
    let _server = Server::start(way, veth, core, Some(Arc::clone(&ages)));
    let mut to = veth.near().endpoint(PORT);
    if let Way::AfPacket = way {
        // The kernel sees these packets too, and drops them soonest if they are for another host.
        to = Endpoint { mac: [2, 0, 0, 0, 1, 1], ..to };
    }
    let mut packet = udp::build(veth.far().endpoint(PORT), to, &[0; PAYLOAD]).unwrap();
    let payload = packet.len() - PAYLOAD;
    // No checksum, so that the stamp can change.
    packet[payload - 2..payload].fill(0);
    let sender = Port::builder(veth.far().name(), Filter::none());
    let sender = sender.umem(Umem::builder().template(&packet));
    let sender = veth.far().namespace().run(|| sender.open_senders()).unwrap().unwrap();
    let mut sender = sender.into_iter().next().unwrap();
    let mut batch = sender.batch(64);

    // It gives the nanoseconds spent in sending.
    let mut send = |rate: u64, time: Duration| {
        let (start, mut sent, mut sending) = (now(), 0, 0);
        while let elapsed = now() - start
            && elapsed < time.as_nanos() as u64
        {
            let due = (elapsed * rate / 1_000_000_000 - sent) as usize;
            if due > 0 {
                sent += sender.alloc_unzeroed(&mut batch, due, packet.len()).unwrap() as u64;
                let stamp = now();
                for mut packet in &mut batch {
                    packet[payload..][..8].copy_from_slice(&stamp.to_ne_bytes());
                }
                sender.send_all(&mut batch).unwrap();
                sending += now() - stamp;
            }
        }
        sending
    };
    RATES.map(|rate| {
        send(rate, WARM_UP);
        ages.lock().unwrap().reset();
        let mut sending = 0;
        let cpu = others_cpu(|| sending = send(rate, PHASE));
        let ages = ages.lock().unwrap();
        Figures {
            cpu,
            all_cpu: cpu + sending as f64 / PHASE.as_nanos() as f64 * 100.0,
            latency: percentiles(&ages),
            delivered: ages.len() as f64 / PHASE.as_secs_f64() / rate as f64,
        }
    })
}

/// Round trips from a kernel socket, with each of [`WINDOWS`] on their way at a time. Then the
/// server's CPU with no traffic.
fn in_lock_step(veth: &VethPair, way: Way, core: usize) -> ([Figures; WINDOWS.len()], f64) {
    let _server = Server::start(way, veth, core, None);
    let client = veth.far().namespace().run(|| UdpSocket::bind("0.0.0.0:0")).unwrap().unwrap();
    client.connect((veth.near().ipv4(), PORT)).unwrap();
    client.set_read_timeout(Some(PHASE * 10)).unwrap();
    let ask = || assert!(client.send(&now().to_ne_bytes()).is_ok());
    let answer = || {
        let mut stamp = [0; 8];
        client.recv(&mut stamp).unwrap_or_else(|error| panic!("{way:?} did not answer: {error}"));
        now() - u64::from_ne_bytes(stamp)
    };
    let figures = WINDOWS.map(|window| {
        let (mut nanoseconds, end) = (Histogram::<u64>::new(3).unwrap(), Instant::now() + PHASE);
        let cpu = others_cpu(|| {
            (0..window).for_each(|_| ask());
            while Instant::now() < end {
                nanoseconds += answer();
                ask();
            }
            (0..window).for_each(|_| nanoseconds += answer());
        });
        Figures { cpu, latency: percentiles(&nanoseconds), ..Figures::default() }
    });
    (figures, others_cpu(|| thread::sleep(PHASE)))
}

fn median_of(rounds: impl Iterator<Item = Figures> + Clone) -> Figures {
    let of = |figure: fn(Figures) -> f64| median(rounds.clone().map(figure));
    Figures {
        cpu: of(|it| it.cpu),
        all_cpu: of(|it| it.all_cpu),
        latency: [of(|it| it.latency[0]), of(|it| it.latency[1])],
        delivered: of(|it| it.delivered),
    }
}

fn print_row(name: &str, cells: impl Iterator<Item = String>) {
    println!("| {name} | {} |", cells.collect::<Vec<_>>().join(" | "));
}

fn main() {
    if let Err(error) = VethPair::builder().build() {
        return eprintln!("SKIPPED the waiting benchmark: {error}");
    }
    let allowed = sched_getaffinity(Pid::from_raw(0)).unwrap();
    let cores: Vec<_> =
        (0..CpuSet::count()).filter(|&core| allowed.is_set(core).unwrap()).collect();
    let [client_core, core, ..] = cores[..] else {
        return eprintln!("SKIPPED the waiting benchmark: it needs two cores");
    };
    pin(client_core);
    let turn = |(_, way): (&str, Way)| {
        let veth = VethPair::builder().build().unwrap();
        let _inside = veth.near().namespace().enter().unwrap();
        let answers = !matches!(way, Way::AfPacket);
        (at_each_rate(&veth, way, core), answers.then(|| in_lock_step(&veth, way, core)))
    };
    let rounds: Vec<_> = (0..turns::rounds(5)).map(|_| WAYS.map(turn)).collect();

    let rates = RATES.map(|rate| format!("{} kpps", rate / 1000));
    println!(
        "| Way to wait | {} | One question at a time | Eight at a time | Idle |",
        rates.join(" | ")
    );
    println!("{}|", "|---".repeat(RATES.len() + 4));
    let mut lines = Vec::new();
    for (index, (name, _)) in WAYS.into_iter().enumerate() {
        let turns = || rounds.iter().map(|round| round[index]);
        let paced = std::array::from_fn(|rate| median_of(turns().map(|turn| turn.0[rate])));
        let cell = |Figures { cpu, all_cpu, latency: [p50, p99], delivered }| {
            let short = if delivered < 0.97 {
                format!(", only {:.0}% came", delivered * 100.0)
            } else {
                String::new()
            };
            format!("{cpu:.0}% ({all_cpu:.0}%), {p50:.0} / {p99:.0}{short}")
        };
        let echoes = turns().filter_map(|turn| turn.1);
        let last = if echoes.clone().next().is_some() {
            let [one, eight] = [0, 1].map(|window| {
                let Figures { cpu, latency: [p50, p99], .. } =
                    median_of(echoes.clone().map(|it| it.0[window]));
                format!("{cpu:.0}%, {p50:.0} / {p99:.0}")
            });
            [one, eight, format!("{:.1}%", median(echoes.map(|it| it.1)))]
        } else {
            Default::default()
        };
        print_row(name, paced.map(cell).into_iter().chain(last));
        lines.push((name, paced));
    }
    if let Some(path) = std::env::var_os("XSKIT_CHART") {
        std::fs::write(path, chart::draw(&lines)).unwrap();
    }
}
