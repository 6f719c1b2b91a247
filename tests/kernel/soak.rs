//! A long run of numbered packets, in which every one is accounted for. `scripts/soak` makes it
//! longer. All the while, other sockets join the receiver's queue, get packets, and close.

use std::io::Write;
use std::net::UdpSocket;
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use xskit::socket::SendOnly;
use xskit::{Batch, Binding, Mode, Program, Socket, SocketOptions};

use crate::closing::{OTHER_PORT, assert_burst_arrives, program_with_two_slots};
use crate::rig::{HEADERS, PATIENCE, Rig, in_own_process, kernel_socket, scaled, wait_until};

const BATCH: usize = 64;
/// How far the sender may run ahead. The fill ring covers it, so most packets get checked.
const WINDOW: u64 = 768;
/// How far it runs ahead in a stall, which is more than the receiver has frames for.
const OVERRUN: u64 = 3000;
const STALLS: u64 = 20;
const FEWEST_PACKETS: u64 = 10 * OVERRUN;
/// Allows for the allocator's own bookkeeping. One byte for each packet would be far more.
const MEMORY_SLACK_KIB: u64 = 256;

/// Packets of many lengths and contents, each of which starts and ends its payload with a number.
/// Copying and comparing these is fast even in a debug build.
struct Patterns(Vec<Vec<u8>>);

impl Patterns {
    fn new(rig: &Rig) -> Self {
        let mut random = fastrand::Rng::with_seed(1);
        let pattern = |_| {
            let mut payload = vec![0; random.usize(18..=1472)];
            random.fill(&mut payload);
            rig.inbound(&payload)
        };
        // A prime, so that no frame keeps getting the same pattern.
        Self((0..1021).map(pattern).collect())
    }

    fn packet(&mut self, number: u64) -> &[u8] {
        let index = number % self.0.len() as u64;
        let packet = &mut self.0[index as usize];
        for start in [HEADERS, packet.len() - 8] {
            packet[start..start + 8].copy_from_slice(&number.to_be_bytes());
        }
        packet
    }
}

/// What the two ends tell each other, as counts of packets.
#[derive(Default)]
struct SendWindow {
    sent: AtomicU64,
    allowed: AtomicU64,
}

impl SendWindow {
    fn sent(&self) -> u64 {
        self.sent.load(Ordering::Relaxed)
    }

    fn allow(&self, count: u64) {
        self.allowed.fetch_max(count, Ordering::Relaxed);
    }
}

fn send(socket: &mut Socket<SendOnly>, mut patterns: Patterns, total: u64, window: &SendWindow) {
    let mut batch = socket.batch(BATCH);
    for first in (0..total).step_by(BATCH) {
        wait_until("the receiver catches up", || first < window.allowed.load(Ordering::Relaxed));
        let end = total.min(first + BATCH as u64);
        for number in first..end {
            batch.push(patterns.packet(number)).unwrap();
        }
        assert!(socket.send_all_timeout(&mut batch, PATIENCE).unwrap());
        window.sent.store(end, Ordering::Relaxed);
    }
    assert!(socket.flush_timeout(PATIENCE).unwrap());
}

struct Receiver {
    socket: Socket,
    batch: Batch,
    patterns: Patterns,
    total: u64,
    /// A bit for each packet yet to come. Starting from ones makes all of it resident at once.
    awaited: Vec<u64>,
    received: u64,
    latest: u64,
}

impl Receiver {
    fn new(rig: &Rig, socket: Socket, total: u64) -> Self {
        let patterns = Patterns::new(rig);
        let batch = socket.batch(BATCH);
        let awaited = vec![u64::MAX; total.div_ceil(64) as usize];
        Self { socket, batch, patterns, total, awaited, received: 0, latest: 0 }
    }

    /// Checks one batch, and says whether there was one.
    fn check_batch(&mut self) -> bool {
        let count = self.socket.recv_timeout(&mut self.batch, Duration::from_millis(1)).unwrap();
        for packet in &self.batch {
            let number = u64::from_be_bytes(*packet[HEADERS..].first_chunk().unwrap());
            let intact = number < self.total && packet == self.patterns.packet(number);
            assert!(intact, "packet {number} is corrupt: {packet:02x?}");
            let word = &mut self.awaited[(number / 64) as usize];
            let bit = 1 << (number % 64);
            assert!(*word & bit != 0, "packet {number} came twice");
            *word &= !bit;
            self.latest = number;
        }
        self.received += count as u64;
        // Both ways back to the fill ring get their share: direct, and through the pool.
        if self.latest.is_multiple_of(3) {
            self.batch.clear();
        }
        self.socket.recycle(&mut self.batch).unwrap();
        count > 0
    }

    /// Receives while the sender runs, with stalls, and gives the resident memory at each of them.
    fn run(&mut self, window: &SendWindow, sender_is_done: impl Fn() -> bool) -> Vec<u64> {
        let between_stalls = (self.total / STALLS).max(FEWEST_PACKETS / 2);
        let mut next_stall = between_stalls / 2;
        let mut memory = Vec::new();
        while !sender_is_done() {
            // An empty ring means that whatever else was sent has been dropped.
            let accounted_for = if self.check_batch() { self.latest } else { window.sent() };
            window.allow(accounted_for + WINDOW);
            if self.latest >= next_stall {
                next_stall += between_stalls;
                let end = self.total.min(window.sent() + OVERRUN);
                window.allow(end);
                wait_until("the sender overruns the receiver", || window.sent() >= end);
                memory.push(resident_kib());
            }
        }
        memory
    }

    fn dropped(&self) -> u64 {
        let drops = self.socket.info().counters().read().drops;
        drops.rx_dropped + drops.rx_ring_full
    }
}

/// Without the program's own code, which the kernel pages in and out as it likes.
fn resident_kib() -> u64 {
    let rollup = fs::read_to_string("/proc/self/smaps_rollup").unwrap();
    let line = rollup.lines().find_map(|line| line.strip_prefix("Anonymous:")).unwrap();
    line.trim_end_matches("kB").trim().parse().unwrap()
}

/// Opens and closes joined sockets, each under traffic, until `is_done`. It says how many.
fn join_and_close(
    mut host: Socket,
    program: &Program,
    client: &UdpSocket,
    is_done: &AtomicBool,
) -> u64 {
    let options = SocketOptions::new().rx_ring(64);
    let mut count = 0;
    while !is_done.load(Ordering::Relaxed) {
        let mut joined = host.join(&options).unwrap();
        program.register_slot(&joined, 1).unwrap();
        let is_closed = AtomicBool::new(false);
        thread::scope(|scope| {
            scope.spawn(|| {
                while !is_closed.load(Ordering::Relaxed) {
                    for _ in 0..8 {
                        // Once the slot is empty, the kernel answers that the port is closed.
                        let _ = client.send(b"passing");
                    }
                    thread::sleep(Duration::from_micros(200));
                }
            });
            let packet = joined.recv_one_timeout(PATIENCE);
            drop(joined);
            is_closed.store(true, Ordering::Relaxed);
            assert_eq!(&packet.unwrap().unwrap()[HEADERS..], b"passing");
        });
        count += 1;
        thread::sleep(Duration::from_millis(50));
    }
    count
}

fn soak(rig: &Rig, total: u64) -> String {
    let program = program_with_two_slots(rig);
    // The RX ring is the larger, so that the last burst shows how many frames the kernel has.
    let binding = rig.binding().options(rig.options().rx_ring(2048));
    let queues = binding.rx_tx(&rig.umem().build().unwrap());
    let mut receiver = Receiver::new(rig, Socket::new(queues.unwrap()).unwrap(), total);
    program.register(&receiver.socket).unwrap();
    let host = receiver.socket.join(&rig.options()).unwrap();
    let client = kernel_socket(&rig.far, (rig.far.ipv4(), 0).into());
    client.connect((rig.near.ipv4(), OTHER_PORT)).unwrap();
    let at_rest = receiver.socket.umem().census();
    let umem = rig.umem().build().unwrap();
    let binding = Binding::new(rig.far.name(), 0).options(rig.options());
    let queues = rig.far.namespace().run(|| binding.tx(&umem)).unwrap();
    let mut sender = Socket::sender(queues.unwrap()).unwrap();

    let patterns = Patterns::new(rig);
    let window = SendWindow::default();
    let start = Instant::now();
    let is_done = AtomicBool::new(false);
    let (mut memory, closes) = thread::scope(|scope| {
        let sending = scope.spawn(|| send(&mut sender, patterns, total, &window));
        let closing = scope.spawn(|| join_and_close(host, &program, &client, &is_done));
        // The scope waits for its threads, so they must be told to end after a panic too.
        let run = AssertUnwindSafe(|| receiver.run(&window, || sending.is_finished()));
        let memory = panic::catch_unwind(run);
        is_done.store(true, Ordering::Relaxed);
        let memory = memory.unwrap_or_else(|panic| panic::resume_unwind(panic));
        // The run can end in a stall, with every frame in the RX ring. A socket that has just joined gets
        // no packet until some are read.
        while !closing.is_finished() {
            receiver.check_batch();
        }
        let closes = closing.join().unwrap();
        (memory, closes)
    });
    let refused = sender.info().counters().read().drops.tx_dropped;
    let deadline = Instant::now() + PATIENCE;
    loop {
        if receiver.check_batch() {
            continue;
        }
        let accounted_for = receiver.received + receiver.dropped() + refused;
        if accounted_for >= total || Instant::now() >= deadline {
            break;
        }
    }
    memory.push(resident_kib());

    let received = receiver.received;
    let dropped = receiver.dropped();
    let growth = memory.iter().max().unwrap() - memory[0];
    let summary = format!(
        "{total} packets in {:.1?}: {received} intact, {dropped} dropped by the receiver, \
         {refused} refused by the link; {closes} sockets came and went; memory grew by {growth} KiB",
        start.elapsed()
    );
    assert_eq!(received + dropped + refused, total, "{summary}");
    assert!(dropped > 0 && received > total / 2, "{summary}");
    assert!(growth <= MEMORY_SLACK_KIB, "{summary}: {memory:?}");
    assert_eq!(receiver.socket.umem().census(), at_rest);
    assert_eq!(umem.census().pool, umem.frames());
    assert!(closes > 0, "{summary}");
    assert_burst_arrives(rig, &receiver.socket, at_rest.kernel);
    summary
}

#[test]
fn every_packet_arrives_intact_or_is_counted() {
    in_own_process(|| {
        // A huge page that the kernel assembles midway would look like growth.
        nix::sys::prctl::set_thp_disable(true).unwrap();
        Rig::with(Mode::Native, |rig| {
            let Ok(asked) = env::var("XSKIT_SOAK_PACKETS") else {
                soak(rig, FEWEST_PACKETS.max(scaled(1_000_000).into()));
                return;
            };
            let total = asked.parse().expect("XSKIT_SOAK_PACKETS is a number");
            assert!(total >= FEWEST_PACKETS, "ask for {FEWEST_PACKETS} packets or more");
            let summary = soak(rig, total);
            // Writing to the stream itself gets past the capture.
            writeln!(std::io::stderr(), "\n{summary}").unwrap();
        });
    });
}
