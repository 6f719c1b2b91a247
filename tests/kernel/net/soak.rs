//! Sockets of every kind come and go under a flood, beside one that accounts for each of its
//! datagrams. `scripts/soak` makes the run longer.

use std::io::{self, ErrorKind, Write};
use std::net::SocketAddr;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};
use std::{env, thread};

use fastrand::Rng;
use xskit::Mode;
use xskit::executor::{self, Executor, Local};
use xskit::net::{Arrival, BlockingUdpSocket, OnThreads, Udp, UdpBuilder};
use xskit::socket::Runtime;
use xskit::testing::VethPair;
use xskit::tokio::Tokio;

use super::helpers::{Usage, blocking_socket, wildcard};
use super::{builder_of, run, thread_statuses, via_kernel};
use crate::rig::{
    PATIENCE, PORT, Rig, in_own_process, kernel_socket, scaled, unhide_tags, wait_until,
};

/// The short-lived sockets compete for these, so a port changes hands all the time.
const BRIEF_PORTS: Range<u16> = 8000..8006;
/// How far the sender runs ahead of the steady socket. With two other datagrams for each, that fits the
/// veth's own ring, whose losses no socket could count.
const WINDOW: u64 = 64;
/// A short-lived socket gives up a receive after this long.
const GIVE_UP: Duration = Duration::from_millis(1);

/// Every payload is its destination port and a number.
type Payload = [u8; 10];

fn payload(port: u16, number: u64) -> Payload {
    let mut payload = [0; 10];
    payload[..2].copy_from_slice(&port.to_be_bytes());
    payload[2..].copy_from_slice(&number.to_be_bytes());
    payload
}

/// Checks that a datagram is for `socket`, and gives its number.
#[track_caller]
fn number_of<W>(socket: &Udp<W>, payload: &[u8], arrival: &Arrival) -> u64 {
    let port = socket.local_addr().unwrap().port();
    assert_eq!(payload[..2], port.to_be_bytes(), "port {port} got another's datagram");
    assert_eq!(arrival.destination.port(), port);
    u64::from_be_bytes(payload[2..].try_into().unwrap())
}

/// What the threads tell each other.
#[derive(Default)]
struct Progress {
    /// By the steady socket.
    received: AtomicU64,
    /// By all the others.
    received_briefly: AtomicU64,
    sockets_bound: AtomicU64,
    is_over: AtomicBool,
}

/// Ends the other threads, also if this one panics.
struct EndOnDrop<'a>(&'a Progress);

impl Drop for EndOnDrop<'_> {
    fn drop(&mut self) {
        self.0.is_over.store(true, Relaxed);
    }
}

/// Makes the short-lived sockets of one thread.
struct Churn<'a, W> {
    builder: UdpBuilder<W>,
    random: Rng,
    progress: &'a Progress,
}

impl<'a, W: Default> Churn<'a, W> {
    fn new(rig: &Rig, seed: u64, progress: &'a Progress) -> Self {
        Self { builder: builder_of(rig), random: Rng::with_seed(seed), progress }
    }

    /// Gives `None` once the run is over.
    fn next_socket(&mut self) -> Option<Udp<W>> {
        while !self.progress.is_over.load(Relaxed) {
            // This leaves the steady socket some of a small machine.
            thread::sleep(Duration::from_micros(200));
            match self.builder.bind(wildcard(self.random.u16(BRIEF_PORTS))) {
                Ok(socket) => {
                    self.progress.sockets_bound.fetch_add(1, Relaxed);
                    return Some(socket);
                }
                Err(error) => assert_eq!(error.kind(), ErrorKind::AddrInUse, "{error}"),
            }
        }
        None
    }

    fn check(&self, socket: &Udp<W>, payload: &[u8], arrival: &Arrival) {
        number_of(socket, payload, arrival);
        self.progress.received_briefly.fetch_add(1, Relaxed);
    }
}

impl<R: Runtime + Default> Churn<'_, R> {
    /// Receives a few times or never, singly or in batches. `sleep` is that of the runtime.
    async fn receive_some(&mut self, socket: &Udp<R>, sleep: impl AsyncFn(Duration)) {
        let mut buffer = Payload::default();
        let mut batch = socket.batch(8);
        for _ in 0..self.random.u32(..4) {
            let in_a_batch = self.random.bool();
            tokio::select! {
                received = socket.recv_with(&mut buffer), if !in_a_batch => {
                    self.check(socket, &buffer, &received.unwrap().1);
                }
                received = socket.recv_batch(&mut batch), if in_a_batch => {
                    received.unwrap();
                    for datagram in batch.iter_mut() {
                        self.check(socket, &datagram, datagram.arrival());
                    }
                }
                () = sleep(GIVE_UP) => {}
            }
        }
    }
}

async fn churn_on_tokio(mut churn: Churn<'_, Tokio>, peers: [SocketAddr; 2]) {
    while let Some(socket) = churn.next_socket() {
        if let Some(peer) = peers.get(churn.random.usize(..4)) {
            socket.connect(peer).await.unwrap();
        }
        churn.receive_some(&socket, tokio::time::sleep).await;
    }
}

async fn churn_on_the_executor(mut churn: Churn<'_, Local>, peers: [SocketAddr; 2]) {
    while let Some(socket) = churn.next_socket() {
        if let Some(&peer) = peers.get(churn.random.usize(..4)) {
            socket.connect(peer).unwrap();
        }
        churn.receive_some(&socket, executor::sleep).await;
    }
}

fn churn_on_a_thread(mut churn: Churn<'_, OnThreads>, peers: [SocketAddr; 2]) {
    while let Some(socket) = churn.next_socket() {
        socket.set_read_timeout(Some(GIVE_UP)).unwrap();
        if let Some(peer) = peers.get(churn.random.usize(..4)) {
            socket.connect(peer).unwrap();
        }
        let mut buffer = Payload::default();
        for _ in 0..churn.random.u32(..4) {
            match socket.recv_with(&mut buffer) {
                Ok((_, arrival)) => churn.check(&socket, &buffer, &arrival),
                Err(error) => assert_eq!(error.kind(), ErrorKind::WouldBlock),
            }
        }
    }
}

fn receive_steadily(socket: &BlockingUdpSocket, progress: &Progress) {
    socket.set_read_timeout(Some(Duration::from_millis(100))).unwrap();
    let mut buffer = Payload::default();
    let mut last = None;
    while !progress.is_over.load(Relaxed) {
        match socket.recv_with(&mut buffer) {
            Ok((_, arrival)) => {
                let number = Some(number_of(socket, &buffer, &arrival));
                assert!(number > last, "{number:?} came after {last:?}");
                last = number;
                progress.received.fetch_add(1, Relaxed);
            }
            Err(error) => assert_eq!(error.kind(), ErrorKind::WouldBlock),
        }
    }
}

/// Sends `total` datagrams to `steady`, and twice as many to the other ports. It returns when `steady` has
/// received or counted all of its own.
fn flood(rig: &Rig, steady: &BlockingUdpSocket, total: u64, progress: &Progress) {
    let clients = peers(rig).map(|address| kernel_socket(&rig.far, address));
    let await_accounted = |count: u64| {
        let start = Instant::now();
        loop {
            let received = progress.received.load(Relaxed);
            if received >= count || received + steady.statistics().unwrap().drops.total() >= count {
                return;
            }
            assert!(start.elapsed() < PATIENCE, "{received} of {count} came: {steady:?}");
            thread::sleep(Duration::from_micros(50));
        }
    };
    let mut random = Rng::with_seed(4);
    for number in 0..total {
        await_accounted(number.saturating_sub(WINDOW));
        clients[0].send_to(&payload(PORT, number), (rig.near.ipv4(), PORT)).unwrap();
        for client in &clients {
            let port = random.u16(BRIEF_PORTS);
            client.send_to(&payload(port, number), (rig.near.ipv4(), port)).unwrap();
        }
    }
    await_accounted(total);
}

fn peers(rig: &Rig) -> [SocketAddr; 2] {
    [PORT, PORT + 1].map(|port| (rig.far.ipv4(), port).into())
}

fn soak(rig: &Rig, total: u64) -> String {
    let steady = blocking_socket(rig, PORT);
    let progress = &Progress::default();
    let peers = peers(rig);
    thread::scope(|scope| {
        let _end = EndOnDrop(progress);
        scope.spawn(|| receive_steadily(&steady, progress));
        let on_tokio = Churn::new(rig, 1, progress);
        scope.spawn(move || run(churn_on_tokio(on_tokio, peers)));
        let on_the_executor = Churn::new(rig, 2, progress);
        scope.spawn(move || {
            Executor::new().block_on(churn_on_the_executor(on_the_executor, peers)).unwrap();
        });
        let on_a_thread = Churn::new(rig, 3, progress);
        scope.spawn(move || churn_on_a_thread(on_a_thread, peers));
        flood(rig, &steady, total, progress);
    });

    let received = progress.received.load(Relaxed);
    let dropped = steady.statistics().unwrap().drops.total();
    let sockets = progress.sockets_bound.load(Relaxed);
    let received_briefly = progress.received_briefly.load(Relaxed);
    let summary = format!(
        "of {total} datagrams the steady socket received {received} and counted {dropped} as dropped; \
         {sockets} sockets came and went, and received {received_briefly}"
    );
    assert_eq!(received + dropped, total, "{summary}");
    assert!(received > total / 2 && received_briefly > 0, "{summary}");
    assert_eq!(via_kernel(&steady), (0, 0));
    summary
}

#[test]
fn sockets_come_and_go_under_a_flood_and_leave_nothing_behind() {
    in_own_process(|| {
        Rig::with_veth(VethPair::builder().queues(2), Mode::Native, |rig| {
            // What the rig and tokio keep for good is in place before the count.
            unhide_tags(&rig.near);
            run(async {});
            let before = Usage::now();
            match env::var("XSKIT_SOAK_PACKETS") {
                Ok(asked) => {
                    let packets: u64 = asked.parse().expect("XSKIT_SOAK_PACKETS is a number");
                    // Each round has three datagrams, and each of those costs a system call.
                    let summary = soak(rig, packets / 10);
                    // Writing to the stream itself gets past the capture.
                    writeln!(io::stderr(), "\n{summary}").unwrap();
                }
                Err(_) => drop(soak(rig, scaled(40_000).into())),
            }
            rig.await_no_program();
            // The first count may include a thread of the rig that was just ending.
            wait_until("the threads are gone", || {
                let is_xskits = |status: &String| status.starts_with("Name:\txskit");
                Usage::now().threads <= before.threads && !thread_statuses().iter().any(is_xskits)
            });
            wait_until("the descriptors are closed", || {
                Usage::now().descriptors == before.descriptors
            });
        });
    });
}
