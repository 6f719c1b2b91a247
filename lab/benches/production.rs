//! What a take-over loses, and what counting and dumping cost, on a private veth pair. It needs root.
//!
//! Usage: `cargo bench -p xskit-lab --bench production [-- restarts | watching]`

#[allow(dead_code, reason = "the tests use the rest")]
#[path = "../../tests/common/load.rs"]
mod load;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use load::Load;
use xskit::dump::Listener;
use xskit::executor::Executor;
use xskit::net::BlockingUdpSocket;
use xskit::packet::udp::{self, Endpoint};
use xskit::testing::VethPair;
use xskit::{Batch, Filter, Port, Socket, Umem};
use xskit_lab::{cpu, median_by};

const PORT: u16 = 7777;
const RATE: u32 = 20_000;
const ROUNDS: usize = 15;
const SETTLE: Duration = Duration::from_millis(200);

/// An echo server, which `stop` ends as SIGTERM would.
struct Server {
    stop: Box<dyn Fn()>,
    thread: thread::JoinHandle<()>,
}

fn on_udp_socket(takes_over: bool) -> Server {
    let builder = BlockingUdpSocket::builder("near0").replaceable(true).take_over(takes_over);
    let socket = Arc::new(builder.bind(([0; 4], PORT).into()).unwrap());
    // The socket must close when its thread ends.
    let to_stop = Arc::downgrade(&socket);
    let counters = socket.counters();
    let thread = thread::spawn(move || {
        let mut buffer = [0; 64];
        while let Ok((len, peer)) = socket.recv_from(&mut buffer) {
            socket.send_to(&buffer[..len], peer).unwrap();
        }
        // A loss that shows here is that of a reader that fell behind.
        let drops = counters.read().drops;
        if drops.total() > 0 {
            eprintln!("{drops:?}");
        }
    });
    let stop = move || {
        if let Some(socket) = to_stop.upgrade() {
            socket.drain();
        }
    };
    Server { stop: Box::new(stop), thread }
}

fn on_port(takes_over: bool) -> Server {
    let builder = Port::builder("near0", Filter::udp_port(PORT)).replaceable(true);
    let port = builder.take_over(takes_over).open().unwrap();
    let executor = Executor::new();
    let handle = executor.handle();
    let thread = thread::spawn(|| {
        let echo = |batch: &mut Batch, socket: &mut Socket| {
            batch.retain_mut(|packet| udp::reflect(packet).is_ok());
            socket.send_all(batch)
        };
        executor.run(port, |_| echo).unwrap();
    });
    Server { stop: Box::new(move || handle.stop()), thread }
}

impl Server {
    fn end(self) {
        (self.stop)();
        self.thread.join().unwrap();
    }
}

/// Starts a server, which takes over from the running one if it is given `true`.
type StartServer = fn(bool) -> Server;

/// What one restart cost, in milliseconds.
struct Restart {
    /// For how long the queries were lost.
    lost: f64,
    took: f64,
}

fn restart(veth: &VethPair, start: StartServer, takes_over: bool) -> Restart {
    let old = start(false);
    let load = Load::start(veth.far(), (veth.near().ipv4(), PORT).into(), RATE, u64::MAX);
    let began = Instant::now();
    thread::sleep(SETTLE);
    let restarted = Instant::now();
    let new = if takes_over {
        let new = start(true);
        old.thread.join().unwrap();
        new
    } else {
        old.end();
        start(false)
    };
    let took = restarted.elapsed();
    thread::sleep(SETTLE);
    let time = began.elapsed();
    let outcome = load.finish();
    new.end();
    assert_eq!(outcome.repeated, 0);
    let lost = time.mul_f64(outcome.lost as f64 / outcome.sent as f64);
    Restart { lost: lost.as_secs_f64() * 1e3, took: took.as_secs_f64() * 1e3 }
}

fn restarts() {
    println!(
        "| Server | Queues | Stop and start: ms lost | Take-over: ms lost | At worst | Take-over: ms in all |"
    );
    println!("|---|---|---|---|---|---|");
    let servers: [(&str, StartServer); 2] = [("UDP socket", on_udp_socket), ("`Port`", on_port)];
    for (name, start) in servers {
        for queues in [1, 8] {
            let veth = VethPair::builder().queues(queues).build().unwrap();
            let _inside = veth.near().namespace().enter().unwrap();
            let mut plain = Vec::new();
            let mut take_overs = Vec::new();
            for _ in 0..ROUNDS {
                plain.push(restart(&veth, start, false));
                take_overs.push(restart(&veth, start, true));
            }
            let worst = take_overs.iter().map(|restart| restart.lost).fold(0.0, f64::max);
            println!(
                "| {name} | {queues} | {:.0} | {:.0} | {worst:.0} | {:.0} |",
                median_by(&plain, |restart| restart.lost),
                median_by(&take_overs, |restart| restart.lost),
                median_by(&take_overs, |restart| restart.took),
            );
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Watched {
    No,
    Dumpable,
    Counted,
    ListenerStalls,
    ListenerReads,
}

/// The sending thread's CPU time for a packet, in nanoseconds. Nothing is cheaper than sending what is
/// ready, so nothing shows the cost of a copy more.
fn send(veth: &VethPair, len: usize, watched: Watched) -> f64 {
    const PACKETS: usize = 400_000;
    let to = Endpoint { mac: [2; 6], ..veth.far().endpoint(9) };
    let packet = udp::build(veth.near().endpoint(9), to, &vec![0; len - 42]).unwrap();
    let builder = Port::builder("near0", Filter::none()).umem(Umem::builder().template(&packet));
    let mut port = builder.dumpable(watched != Watched::No).open_senders().unwrap();
    let _counters = if watched == Watched::Counted { Some(port.counters()) } else { None };
    let mut listener = match watched {
        Watched::ListenerStalls | Watched::ListenerReads => {
            Some(Listener::connect("near0").unwrap())
        }
        _ => None,
    };
    let is_done = AtomicBool::new(false);
    thread::scope(|scope| {
        if watched == Watched::ListenerReads
            && let Some(listener) = &mut listener
        {
            scope.spawn(|| {
                while !is_done.load(Ordering::Relaxed) {
                    if listener.recv(SETTLE, |_| {}).is_err() {
                        break;
                    }
                }
            });
        }
        let socket = &mut port.sockets_mut()[0];
        let mut batch = socket.batch(64);
        let cpu_before = cpu::thread_seconds();
        let mut sent = 0;
        while sent < PACKETS {
            sent += socket.alloc_unzeroed(&mut batch, 64, len).unwrap();
            socket.send_all(&mut batch).unwrap();
        }
        is_done.store(true, Ordering::Relaxed);
        (cpu::thread_seconds() - cpu_before) * 1e9 / sent as f64
    })
}

fn watching() {
    const COLUMNS: [Watched; 5] = [
        Watched::No,
        Watched::Dumpable,
        Watched::Counted,
        Watched::ListenerStalls,
        Watched::ListenerReads,
    ];
    let veth = VethPair::builder().build().unwrap();
    let _inside = veth.near().namespace().enter().unwrap();
    println!(
        "\n| Bytes | ns a packet | Dumpable | Counted | A listener that has stalled | One that reads |"
    );
    println!("|---|---|---|---|---|---|");
    for len in [60, 1514] {
        let mut rounds = Vec::new();
        for _ in 0..ROUNDS {
            rounds.push(COLUMNS.map(|watched| send(&veth, len, watched)));
        }
        print!("| {len} | {:.0} |", median_by(&rounds, |times| times[0]));
        for column in 1..COLUMNS.len() {
            print!(" {:.2} |", median_by(&rounds, |times| times[column] / times[0]));
        }
        println!();
    }
}

/// Whether the command line names no part but this one.
fn is_wanted(part: &str) -> bool {
    std::env::args().skip(1).all(|argument| argument == part || argument.starts_with('-'))
}

fn main() {
    if is_wanted("restarts") {
        restarts();
    }
    if is_wanted("watching") {
        watching();
    }
}
