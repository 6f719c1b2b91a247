//! What a take-over loses, and what counting and dumping cost, on a private veth pair. It needs root.

#[allow(dead_code, reason = "the tests use the rest")]
#[path = "../tests/common/load.rs"]
mod load;
#[allow(dead_code, reason = "the rounds are fixed")]
#[path = "common/turns.rs"]
mod turns;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use load::Load;
use nix::time::ClockId;
use turns::median;
use xskit::dump::Listener;
use xskit::executor::{Executor, Handle};
use xskit::net::BlockingUdpSocket;
use xskit::packet::udp;
use xskit::testing::VethPair;
use xskit::{Filter, Port};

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
    let (to_stop, counters) = (Arc::downgrade(&socket), socket.counters());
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
    Server { stop: Box::new(move || to_stop.upgrade().iter().for_each(|it| it.drain())), thread }
}

fn on_port(takes_over: bool) -> Server {
    let builder = Port::builder("near0", Filter::udp_port(PORT)).replaceable(true);
    let (port, executor) = (builder.take_over(takes_over).open().unwrap(), Executor::new());
    let handle: Handle = executor.handle();
    let thread = thread::spawn(|| {
        let echo = |batch: &mut xskit::Batch, socket: &mut xskit::Socket| {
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

/// The milliseconds of traffic that one restart loses, and those that it takes.
fn restart(veth: &VethPair, start: fn(bool) -> Server, takes_over: bool) -> [f64; 2] {
    let old = start(false);
    let (load, began) = (
        Load::start(veth.far(), (veth.near().ipv4(), PORT).into(), RATE, u64::MAX),
        Instant::now(),
    );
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
    let (time, outcome) = (began.elapsed(), load.finish());
    new.end();
    assert_eq!(outcome.repeated, 0);
    [time.mul_f64(outcome.lost as f64 / outcome.sent as f64), took].map(|it| it.as_secs_f64() * 1e3)
}

fn restarts() {
    println!(
        "| Server | Queues | Stop and start: ms lost | Take-over: ms lost | At worst | Take-over: ms in all |"
    );
    println!("|---|---|---|---|---|---|");
    for (name, start) in [("UDP socket", on_udp_socket as fn(bool) -> Server), ("`Port`", on_port)]
    {
        for queues in [1, 8] {
            let veth = VethPair::builder().queues(queues).build().unwrap();
            let _inside = veth.near().namespace().enter().unwrap();
            let rounds = [(); ROUNDS].map(|()| [false, true].map(|it| restart(&veth, start, it)));
            let of = |way: usize, what: usize| median(rounds.iter().map(|it| it[way][what]));
            let worst = rounds.iter().map(|it| it[1][0]).fold(0.0, f64::max);
            println!(
                "| {name} | {queues} | {:.0} | {:.0} | {worst:.0} | {:.0} |",
                of(0, 0),
                of(1, 0),
                of(1, 1)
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
    let packet = udp::build(
        veth.near().endpoint(9),
        xskit::packet::udp::Endpoint { mac: [2; 6], ..veth.far().endpoint(9) },
        &vec![0; len - 42],
    )
    .unwrap();
    let builder =
        Port::builder("near0", Filter::none()).umem(xskit::Umem::builder().template(&packet));
    let mut port = builder.dumpable(watched != Watched::No).open_senders().unwrap();
    let _counters = (watched == Watched::Counted).then(|| port.counters());
    let listens = matches!(watched, Watched::ListenerStalls | Watched::ListenerReads);
    let (mut listener, is_done) =
        (listens.then(|| Listener::connect("near0").unwrap()), AtomicBool::new(false));
    thread::scope(|scope| {
        if let Some(listener) = listener.as_mut().filter(|_| watched == Watched::ListenerReads) {
            scope.spawn(|| {
                while !is_done.load(Ordering::Relaxed) {
                    if listener.recv(SETTLE, |_| {}).is_err() {
                        break;
                    }
                }
            });
        }
        let (socket, cpu) = (&mut port.sockets_mut()[0], || {
            Duration::from(ClockId::CLOCK_THREAD_CPUTIME_ID.now().unwrap())
        });
        let (mut batch, start, mut sent) = (socket.batch(64), cpu(), 0);
        while sent < PACKETS {
            sent += socket.alloc_unzeroed(&mut batch, 64, len).unwrap();
            socket.send_all(&mut batch).unwrap();
        }
        is_done.store(true, Ordering::Relaxed);
        (cpu() - start).as_nanos() as f64 / sent as f64
    })
}

fn watching() {
    use Watched::*;
    let veth = VethPair::builder().build().unwrap();
    let _inside = veth.near().namespace().enter().unwrap();
    println!(
        "\n| Bytes | ns a packet | Dumpable | Counted | A listener that has stalled | One that reads |"
    );
    println!("|---|---|---|---|---|---|");
    for len in [60, 1514] {
        let ways = [No, Dumpable, Counted, ListenerStalls, ListenerReads];
        let rounds = [(); ROUNDS].map(|()| ways.map(|watched| send(&veth, len, watched)));
        let ratios = (1..ways.len())
            .map(|way| format!(" {:.2} |", median(rounds.iter().map(|it| it[way] / it[0]))));
        println!(
            "| {len} | {:.0} |{}",
            median(rounds.iter().map(|it| it[0])),
            ratios.collect::<String>()
        );
    }
}

fn main() {
    let wants = |part: &str| std::env::args().skip(1).all(|it| it == part || it.starts_with('-'));
    if wants("restarts") {
        restarts();
    }
    if wants("watching") {
        watching();
    }
}
