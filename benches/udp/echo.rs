//! Echo servers: each way to make the calls, and each number of clients.

use std::io::{IoSlice, IoSliceMut};
use std::net::{SocketAddr, UdpSocket};
use std::os::fd::AsRawFd;
use std::time::Duration;

use nix::sys::socket::{
    MsgFlags, MultiHeaders, SockaddrStorage, recvmmsg, sendmmsg, setsockopt, sockopt,
};
use xskit::executor::{self, Executor};
use xskit::net::{self, Asynchronous, Udp, UdpBuilder, Waiting};
use xskit::{Device, FallbackKind, Mode, Want};

use crate::load::{Figures, Load, in_rounds};
use crate::rig::{Duty, PORT, TICK, runtime};
use crate::turns::median;

const BATCH: usize = 64;
const MILLION: u32 = 1_000_000;
/// A payload about as long as a DNS query.
const LOAD: Load<'_> =
    Load { clients: MILLION, is_ipv6: false, payload: &[7; 40], rate: 200_000, routes: 0 };

type Serve = fn(Duty);

fn address() -> SocketAddr {
    ([0; 8], PORT).into()
}

/// With the buffer that a busy server would give it.
pub fn kernel_socket() -> UdpSocket {
    let socket = UdpSocket::bind(address()).unwrap();
    setsockopt(&socket, sockopt::RcvBufForce, &(4 << 20)).unwrap();
    socket
}

pub fn tokio_socket() -> tokio::net::UdpSocket {
    let socket = kernel_socket();
    socket.set_nonblocking(true).and_then(|()| tokio::net::UdpSocket::from_std(socket)).unwrap()
}

fn bind<W: Waiting>(change: impl FnOnce(UdpBuilder<W>) -> UdpBuilder<W>) -> Udp<W> {
    let socket = change(Udp::builder("near0")).bind(address()).unwrap();
    // A row for the fast path must not measure the kernel's path unnoticed.
    if socket.mode() != Mode::Kernel {
        for fallback in socket.fallbacks() {
            assert_ne!(fallback.kind(), FallbackKind::FastPath, "{fallback}");
        }
    }
    socket
}

fn on_tokio(duty: Duty, serving: impl Future<Output = ()>) {
    runtime().block_on(duty.race(serving, tokio::time::sleep));
}

macro_rules! singly {
    ($socket:expr) => {{
        let (socket, mut buffer) = ($socket, [0; 2048]);
        async move {
            loop {
                let (len, peer) = socket.recv_from(&mut buffer).await.unwrap();
                socket.send_to(&buffer[..len], peer).await.unwrap();
            }
        }
    }};
}

async fn in_batches<W: Asynchronous>(socket: Udp<W>) {
    let mut batch = socket.batch(BATCH);
    loop {
        socket.recv_batch(&mut batch).await.unwrap();
        batch.iter_mut().for_each(|mut datagram| datagram.reply());
        socket.send_batch(&mut batch).await.unwrap();
    }
}

fn tokios(duty: Duty) {
    runtime().block_on(async { duty.race(singly!(tokio_socket()), tokio::time::sleep).await });
}

fn mmsg(duty: Duty) {
    let (socket, mut buffers) = (kernel_socket(), vec![[0; 2048]; BATCH]);
    socket.set_read_timeout(Some(TICK)).unwrap();
    let [mut inbound, mut outbound] =
        [(); 2].map(|()| MultiHeaders::<SockaddrStorage>::preallocate(BATCH, None));
    let (mut peers, mut lengths) = ([None; BATCH], [0; BATCH]);
    duty.repeat(|| {
        let (fd, mut count, mut unused) = (socket.as_raw_fd(), 0, buffers.iter_mut());
        let mut parts: [_; BATCH] =
            std::array::from_fn(|_| [IoSliceMut::new(unused.next().unwrap())]);
        let received = recvmmsg(fd, &mut inbound, &mut parts, MsgFlags::MSG_WAITFORONE, None);
        for message in received.into_iter().flatten() {
            (peers[count], lengths[count]) = (message.address, message.bytes);
            count += 1;
        }
        let parts: [_; BATCH] =
            std::array::from_fn(|at| [IoSlice::new(&buffers[at][..lengths[at]])]);
        sendmmsg(fd, &mut outbound, &parts[..count], &peers[..count], [], MsgFlags::empty())
            .unwrap();
    });
}

fn blocking(duty: Duty) {
    let (socket, mut buffer): (net::BlockingUdpSocket, _) = (bind(|it| it), [0; 2048]);
    socket.set_read_timeout(Some(TICK)).unwrap();
    duty.repeat(|| {
        if let Ok((len, peer)) = socket.recv_from(&mut buffer) {
            socket.send_to(&buffer[..len], peer).unwrap();
        }
    });
}

fn on_executor(duty: Duty) {
    let serving = in_batches::<net::OnExecutor>(bind(|it| it));
    Executor::new().block_on(duty.race(serving, executor::sleep)).unwrap();
}

fn ours(change: fn(net::UdpSocketBuilder) -> net::UdpSocketBuilder) -> net::UdpSocket {
    bind(change)
}

const SINGLE: Serve = |duty| on_tokio(duty, singly!(ours(|it| it)));
const BATCHES: Serve = |duty| on_tokio(duty, in_batches(ours(|it| it)));

/// The first is the yardstick.
const CALLS: [(&str, Serve); 10] = [
    ("`tokio::net::UdpSocket`", tokios),
    ("`recvmmsg`, `sendmmsg`", mmsg),
    ("`recv_from`, `send_to`", SINGLE),
    ("the same, on a thread", blocking),
    ("the same, not coalescing", |duty| {
        on_tokio(duty, singly!(ours(|it| it.coalesce(Duration::ZERO))))
    }),
    ("the same, with no fast path", |duty| {
        on_tokio(duty, singly!(ours(|it| it.fast_path(Want::Never))))
    }),
    ("batches", BATCHES),
    ("the same, on the executor", on_executor),
    ("the same, in generic mode", |duty| {
        // A generic program cannot see a stripped VLAN tag, so the kernel would receive.
        let _tags = Device::query("near0").unwrap().keep_vlan_tags().unwrap();
        on_tokio(duty, in_batches(ours(|it| it.native(Want::Never))))
    }),
    ("the same, not coalescing", |duty| {
        on_tokio(duty, in_batches(ours(|it| it.coalesce(Duration::ZERO))))
    }),
];

/// Thousands for each CPU-second; and for all but the first, the ratios to that one.
pub fn cell<const COUNT: usize>(rounds: &[[Figures; COUNT]], at: usize) -> String {
    let of = |figure: &dyn Fn(&[Figures; COUNT]) -> f64| median(rounds.iter().map(figure));
    let mut cell = format!("{:.0}", of(&|it| it[at].own / 1e3));
    if at > 0 {
        let (own, all) = (of(&|it| it[at].own / it[0].own), of(&|it| it[at].all / it[0].all));
        cell += &format!(", {own:.2} ({all:.2})");
    }
    let share = of(&|it| it[at].share);
    if share < 0.97 { format!("{cell}, answers {:.0}%", share * 100.0) } else { cell }
}

pub fn calls(rounds: usize, core: usize) {
    let loads = [LOAD, Load { payload: &[7; 1200], ..LOAD }, Load { rate: 10_000, ..LOAD }];
    let all = loads
        .map(|load| in_rounds(&load, (rounds, core), |one| CALLS.map(|it| one(Box::new(it.1)))));
    println!(
        "| A million clients | 40 bytes | 1200 bytes | 40 bytes, 10,000 a second |\n|---|---|---|---|"
    );
    for (at, (name, _)) in CALLS.iter().enumerate() {
        println!("| {name} | {} |", all.each_ref().map(|rounds| cell(rounds, at)).join(" | "));
    }
}

pub fn clients(rounds: usize, core: usize) {
    println!(
        "| Clients | tokio's | `recv_from`, `send_to` | Batches | Batches, against one client |"
    );
    println!("|---|---|---|---|---|");
    for (is_ipv6, version) in [(false, "IPv4"), (true, "IPv6")] {
        let mut alone = None;
        for (clients, routes) in [(1, 0), (1000, 0), (MILLION, 0), (MILLION, MILLION)] {
            let (load, servers) =
                (Load { clients, is_ipv6, routes, ..LOAD }, [tokios, SINGLE, BATCHES]);
            let all = in_rounds(&load, (rounds, core), |one| servers.map(|it| one(Box::new(it))));
            let own = median(all.iter().map(|it| it[2].own));
            let table = if routes > 0 { ", a route each" } else { "" };
            let cells = [0, 1, 2].map(|at| cell(&all, at)).join(" | ");
            println!(
                "| {clients}, {version}{table} | {cells} | {:.2} |",
                own / *alone.get_or_insert(own)
            );
        }
    }
}
