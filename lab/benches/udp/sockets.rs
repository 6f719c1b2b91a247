//! Many sockets beside as many of tokio's: opening and closing, their cost when idle, an echo over all of
//! them, and several threads that send on one.

use std::future::poll_fn;
use std::net::{SocketAddr, UdpSocket};
use std::ops::Range;
use std::pin::pin;
use std::time::{Duration, Instant};
use std::{fs, thread};

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::task::JoinSet;
use xskit::FallbackKind;
use xskit::net::BlockingUdpSocket;
use xskit::testing::VethPair;
use xskit_lab::{Control, cpu, median, median_by};

use crate::echo::LOAD;
use crate::load::{Load, NOBODY, PHASE, cell, in_rounds, user_nanoseconds};
use crate::rig::{PORT, Serve, await_closed_interface, command, runtime, serve_until_stopped};

const MANY: u16 = 10_000;
/// It is short, so that a task adds little to the memory of its socket.
const BUFFER: usize = 64;
const FIREWALL_RULES: u16 = 1000;

type TokioSocket = tokio::net::UdpSocket;
type XskitSocket = xskit::net::UdpSocket;

/// The calls that the two sockets have in common.
trait Socket: Sized + 'static {
    async fn open(port: u16) -> Self;
    async fn connect_to(&self, peer: SocketAddr);
    async fn echo(self);
    /// A row for the fast path must not measure the kernel's path unnoticed.
    fn assert_no_fallback(&self) {}
}

impl Socket for TokioSocket {
    async fn open(port: u16) -> Self {
        Self::bind(wildcard(port)).await.unwrap()
    }

    async fn connect_to(&self, peer: SocketAddr) {
        self.connect(peer).await.unwrap();
    }

    async fn echo(self) {
        let mut buffer = [0; BUFFER];
        loop {
            let (len, peer) = self.recv_from(&mut buffer).await.unwrap();
            self.send_to(&buffer[..len], peer).await.unwrap();
        }
    }
}

impl Socket for XskitSocket {
    async fn open(port: u16) -> Self {
        Self::bind("near0", wildcard(port)).await.unwrap()
    }

    async fn connect_to(&self, peer: SocketAddr) {
        self.connect(peer).await.unwrap();
    }

    async fn echo(self) {
        let mut buffer = [0; BUFFER];
        loop {
            let (len, peer) = self.recv_from(&mut buffer).await.unwrap();
            self.send_to(&buffer[..len], peer).await.unwrap();
        }
    }

    fn assert_no_fallback(&self) {
        for fallback in self.fallbacks() {
            assert_ne!(fallback.kind(), FallbackKind::FastPath, "{fallback}");
        }
    }
}

fn wildcard(port: u16) -> SocketAddr {
    ([0; 4], port).into()
}

async fn open_all<S: Socket>(ports: Range<u16>) -> Vec<S> {
    let mut sockets = Vec::with_capacity(ports.len());
    for port in ports {
        sockets.push(S::open(port).await);
    }
    if let Some(last) = sockets.last() {
        last.assert_no_fallback();
    }
    sockets
}

/// Awaits `call`, and raises `longest` to the longest time for which one poll kept the thread.
async fn timing_polls<T>(longest: &mut Duration, call: impl Future<Output = T>) -> T {
    let mut call = pin!(call);
    poll_fn(|cx| {
        let start = Instant::now();
        let polled = call.as_mut().poll(cx);
        *longest = start.elapsed().max(*longest);
        polled
    })
    .await
}

/// What it takes to bind, connect and close one socket after another.
#[derive(Default)]
struct Cycles {
    /// For each socket, in seconds.
    elapsed: f64,
    /// The same in CPU time, of all threads.
    cpu: f64,
    longest_poll: Duration,
    longest_drop: Duration,
}

async fn cycle<S: Socket>(peer: SocketAddr, beside: u16) -> Cycles {
    let _others = open_all::<S>(PORT..PORT + beside).await;
    let mut cycles = Cycles::default();
    let mut count = 0_u32;
    let cpu_before = cpu::process_seconds();
    let start = Instant::now();
    while start.elapsed() < PHASE {
        let socket = timing_polls(&mut cycles.longest_poll, S::open(0)).await;
        timing_polls(&mut cycles.longest_poll, socket.connect_to(peer)).await;
        let before_drop = Instant::now();
        drop(socket);
        cycles.longest_drop = before_drop.elapsed().max(cycles.longest_drop);
        count += 1;
        // tokio frees its records of closed sockets only when its driver runs.
        if count.is_multiple_of(64) {
            tokio::task::yield_now().await;
        }
    }
    cycles.elapsed = start.elapsed().as_secs_f64() / f64::from(count);
    cycles.cpu = (cpu::process_seconds() - cpu_before) / f64::from(count);
    S::open(0).await.assert_no_fallback();
    cycles
}

/// Its ports lie below those of all sockets here.
fn load_firewall() {
    let mut rules = String::from("table inet bench {\nchain input {\n");
    rules += "type filter hook input priority 0;\n";
    for port in 1..=FIREWALL_RULES {
        rules += &format!("udp dport {port} drop\n");
    }
    rules += "}\n}\n";
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, rules).unwrap();
    command(&format!("nft -f {}", file.path().display()));
}

fn opening_and_closing(rounds: usize) {
    println!(
        "| Bind, connect and close | tokio's, µs | xskit's, µs | Ratio | Ratio in CPU time \
         | Longest poll, µs: tokio's, xskit's | Longest drop, µs: tokio's, xskit's |"
    );
    println!("|---|---|---|---|---|---|---|");
    for (label, beside, has_firewall) in [
        ("beside an open socket", 1, false),
        ("alone", 0, false),
        ("beside 10,000", MANY, false),
        ("beside an open socket, with 1,000 firewall rules", 1, true),
    ] {
        let veth = VethPair::builder().build().unwrap();
        let _inside = veth.near().namespace().enter().unwrap();
        if has_firewall {
            load_firewall();
        }
        let peer = (veth.far().ipv4(), PORT).into();
        let mut figures = Vec::new();
        for _ in 0..rounds {
            let tokio = runtime().block_on(cycle::<TokioSocket>(peer, beside));
            let xskit = runtime().block_on(cycle::<XskitSocket>(peer, beside));
            await_closed_interface();
            figures.push([tokio, xskit]);
        }
        let microseconds = |separator: &str, seconds: fn(&Cycles) -> f64| {
            let medians = [0, 1].map(|index| median_by(&figures, |round| seconds(&round[index])));
            medians.map(|seconds| format!("{:.1}", seconds * 1e6)).join(separator)
        };
        println!(
            "| {label} | {} | {:.2} | {:.2} | {} | {} |",
            microseconds(" | ", |cycles| cycles.elapsed),
            median_by(&figures, |[tokio, xskit]| xskit.elapsed / tokio.elapsed),
            median_by(&figures, |[tokio, xskit]| xskit.cpu / tokio.cpu),
            microseconds(", ", |cycles| cycles.longest_poll.as_secs_f64()),
            microseconds(", ", |cycles| cycles.longest_drop.as_secs_f64()),
        );
    }
}

/// The process's anonymous memory in bytes, its descriptors and its threads.
fn usage() -> [f64; 3] {
    let rollup = fs::read_to_string("/proc/self/smaps_rollup").unwrap();
    let memory = rollup.lines().find_map(|line| line.strip_prefix("Anonymous:")).unwrap();
    let kib: f64 = memory.trim_end_matches("kB").trim().parse().unwrap();
    let entries = |directory| fs::read_dir(directory).unwrap().count() as f64;
    [kib * 1024.0, entries("/proc/self/fd"), entries("/proc/self/task")]
}

/// Leaves a task waiting on each of `ports`, and prints what the sockets after the first have cost.
async fn print_idle_cost<S: Socket>(label: &str, ports: Range<u16>, tasks: &mut JoinSet<()>) {
    tasks.spawn_local(S::open(ports.start).await.echo());
    let before = usage();
    let others = ports.start + 1..ports.end;
    for socket in open_all::<S>(others.clone()).await {
        tasks.spawn_local(socket.echo());
    }
    // Every task reaches its wait meanwhile.
    tokio::time::sleep(Duration::from_millis(200)).await;
    let after = usage();
    let [bytes, descriptors, threads] =
        [0, 1, 2].map(|index| (after[index] - before[index]) / others.len() as f64);
    println!("| {label} | {bytes:.0} | {descriptors:.2} | {threads:.2} |");
}

fn idle_cost() {
    let veth = VethPair::builder().build().unwrap();
    let _inside = veth.near().namespace().enter().unwrap();
    println!(
        "| For each idle socket and its task | Bytes in the process | Descriptors | Threads |"
    );
    println!("|---|---|---|---|");
    tokio::task::LocalSet::new().block_on(&runtime(), async {
        // Both kinds stay open, so that the second cannot reuse the memory of the first.
        let mut tasks = JoinSet::new();
        let middle = PORT + MANY / 2;
        print_idle_cost::<XskitSocket>("xskit's", PORT..middle, &mut tasks).await;
        print_idle_cost::<TokioSocket>("tokio's", middle..PORT + MANY, &mut tasks).await;
    });
    await_closed_interface();
}

fn echo_on_every_port<S: Socket>(control: Control) {
    tokio::task::LocalSet::new().block_on(&runtime(), async {
        let mut tasks = JoinSet::new();
        for socket in open_all::<S>(PORT..PORT + MANY).await {
            tasks.spawn_local(socket.echo());
        }
        serve_until_stopped(&control, tasks.join_next(), tokio::time::sleep).await;
    });
}

fn echo_over_many(rounds: usize, core: usize) {
    let servers: [Serve; 2] =
        [echo_on_every_port::<TokioSocket>, echo_on_every_port::<XskitSocket>];
    println!(
        "| An echo over 10,000 sockets | tokio's | xskit's | ns in user space: tokio's, xskit's |"
    );
    println!("|---|---|---|---|");
    for rate in [100_000, 10_000] {
        let figures = in_rounds(&Load { ports: MANY, rate, ..LOAD }, servers, rounds, core);
        let cells = [0, 1].map(|index| cell(&figures, index)).join(" | ");
        let [tokio, xskit] = [0, 1].map(|index| user_nanoseconds(&figures, index));
        println!("| {rate} a second | {cells} | {tokio:.0}, {xskit:.0} |");
    }
}

/// The datagrams a second that reach the far end while a thread on each of `cores` calls `send`.
fn sending_rate(veth: &VethPair, cores: &[usize], send: &(dyn Fn() + Sync)) -> f64 {
    let before = veth.far().received_packets().unwrap();
    let start = Instant::now();
    thread::scope(|scope| {
        for &core in cores {
            scope.spawn(move || {
                cpu::pin(core);
                while start.elapsed() < PHASE {
                    for _ in 0..64 {
                        send();
                    }
                }
            });
        }
    });
    let seconds = start.elapsed().as_secs_f64();
    (veth.far().received_packets().unwrap() - before) as f64 / seconds
}

fn threads_on_one_socket(rounds: usize, core: usize) {
    let cores = [core, cpu::allowed_cores()[0]];
    let veth = VethPair::builder().queues(2).build().unwrap();
    let _inside = veth.near().namespace().enter().unwrap();
    veth.near().set_neighbour(veth.far().ipv4().into(), NOBODY).unwrap();
    let peer = SocketAddr::from((veth.far().ipv4(), PORT));
    let kernel = UdpSocket::bind(wildcard(PORT)).unwrap();
    let xskit = BlockingUdpSocket::bind("near0", wildcard(PORT + 1)).unwrap();
    let senders: [(&str, &(dyn Fn() + Sync)); 2] = [
        ("the kernel's", &|| assert!(kernel.send_to(LOAD.payload, peer).is_ok())),
        ("xskit's", &|| assert!(xskit.send_to(LOAD.payload, peer).is_ok())),
    ];
    let mut figures = Vec::new();
    for _ in 0..rounds {
        figures.push(senders.map(|(_, send)| {
            [&cores[..1], &cores[..]].map(|cores| sending_rate(&veth, cores, send))
        }));
    }
    println!("| `send_to` on one socket, thousands a second | One thread | Two threads | Ratio |");
    println!("|---|---|---|---|");
    for (index, (label, _)) in senders.iter().enumerate() {
        let rates = || figures.iter().map(|round| round[index]);
        let one = median(rates().map(|[one, _]| one / 1e3));
        let two = median(rates().map(|[_, two]| two / 1e3));
        let ratio = median(rates().map(|[one, two]| two / one));
        println!("| {label} | {one:.0} | {two:.0} | {ratio:.2} |");
    }
}

pub fn run(rounds: usize, core: usize) {
    let needed = u64::from(MANY) + 500;
    let (_, hard) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    let limit = hard.max(needed);
    if let Err(error) = setrlimit(Resource::RLIMIT_NOFILE, limit, limit) {
        eprintln!("SKIPPED the part `sockets`: it needs {needed} descriptors: {error}");
        return;
    }
    // It goes first, before the others leave freed memory for it to reuse.
    idle_cost();
    println!();
    opening_and_closing(rounds);
    println!();
    echo_over_many(rounds, core);
    println!();
    threads_on_one_socket(rounds, core);
}
