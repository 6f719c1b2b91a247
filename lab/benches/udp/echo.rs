//! Echo servers: each way to make the calls, and each number of clients.

use std::io::{IoSlice, IoSliceMut};
use std::net::{SocketAddr, UdpSocket};
use std::os::fd::AsRawFd;
use std::time::Duration;

use nix::sys::socket::{
    MsgFlags, MultiHeaders, SockaddrStorage, recvmmsg, sendmmsg, setsockopt, sockopt,
};
use xskit::executor::{self, Executor};
use xskit::net::{BlockingUdpSocket, LocalUdpSocket, Udp, UdpBuilder};
use xskit::socket::Runtime;
use xskit::tokio::Tokio;
use xskit::{Device, FallbackKind, Mode, Want};
use xskit_lab::{Control, median_by};

use crate::load::{Load, cell, in_rounds};
use crate::rig::{PORT, Serve, TICK, on_tokio, repeat_until_stopped, runtime, serve_until_stopped};

const BATCH: usize = 64;
const MILLION: u32 = 1_000_000;
/// A payload about as long as a DNS query.
const LOAD: Load<'_> =
    Load { clients: MILLION, is_ipv6: false, payload: &[7; 40], rate: 200_000, routes: 0 };

fn address() -> SocketAddr {
    ([0; 8], PORT).into()
}

/// With the buffer that a busy server would give it.
fn kernel_socket() -> UdpSocket {
    let socket = UdpSocket::bind(address()).unwrap();
    setsockopt(&socket, sockopt::RcvBufForce, &(4 << 20)).unwrap();
    socket
}

fn bind<W: Default>(builder: UdpBuilder<W>) -> Udp<W> {
    let socket = builder.bind(address()).unwrap();
    // A row for the fast path must not measure the kernel's path unnoticed.
    if socket.mode() != Mode::Kernel {
        for fallback in socket.fallbacks() {
            assert_ne!(fallback.kind(), FallbackKind::FastPath, "{fallback}");
        }
    }
    socket
}

fn builder() -> UdpBuilder<Tokio> {
    Udp::builder("near0")
}

/// tokio's socket and ours have the same calls, but no trait in common.
macro_rules! echo_singly {
    ($socket:expr) => {{
        let mut buffer = [0; 2048];
        loop {
            let (len, peer) = $socket.recv_from(&mut buffer).await.unwrap();
            $socket.send_to(&buffer[..len], peer).await.unwrap();
        }
    }};
}

async fn echo_in_batches<R: Runtime>(socket: Udp<R>) {
    let mut batch = socket.batch(BATCH);
    loop {
        socket.recv_batch(&mut batch).await.unwrap();
        for mut datagram in batch.iter_mut() {
            datagram.reply();
        }
        socket.send_batch(&mut batch).await.unwrap();
    }
}

/// It must be called within a runtime.
pub fn tokio_socket() -> tokio::net::UdpSocket {
    let socket = kernel_socket();
    socket.set_nonblocking(true).unwrap();
    tokio::net::UdpSocket::from_std(socket).unwrap()
}

fn with_tokios_socket(control: Control) {
    runtime().block_on(async {
        let socket = tokio_socket();
        serve_until_stopped(&control, async { echo_singly!(socket) }, tokio::time::sleep).await;
    });
}

fn with_mmsg(control: Control) {
    let socket = kernel_socket();
    socket.set_read_timeout(Some(TICK)).unwrap();
    let fd = socket.as_raw_fd();
    let mut buffers = vec![[0; 2048]; BATCH];
    let mut incoming = MultiHeaders::<SockaddrStorage>::preallocate(BATCH, None);
    let mut outgoing = MultiHeaders::<SockaddrStorage>::preallocate(BATCH, None);
    let mut peers = [None; BATCH];
    let mut lengths = [0; BATCH];
    repeat_until_stopped(&control, || {
        let mut unused = buffers.iter_mut();
        let mut queries: [_; BATCH] =
            std::array::from_fn(|_| [IoSliceMut::new(unused.next().unwrap())]);
        let Ok(received) =
            recvmmsg(fd, &mut incoming, &mut queries, MsgFlags::MSG_WAITFORONE, None)
        else {
            return;
        };
        let mut count = 0;
        for message in received {
            peers[count] = message.address;
            lengths[count] = message.bytes;
            count += 1;
        }
        let answers: [_; BATCH] =
            std::array::from_fn(|index| [IoSlice::new(&buffers[index][..lengths[index]])]);
        sendmmsg(fd, &mut outgoing, &answers[..count], &peers[..count], [], MsgFlags::empty())
            .unwrap();
    });
}

fn singly_on_thread(control: Control) {
    let socket = bind(BlockingUdpSocket::builder("near0"));
    socket.set_read_timeout(Some(TICK)).unwrap();
    let mut buffer = [0; 2048];
    repeat_until_stopped(&control, || {
        if let Ok((len, peer)) = socket.recv_from(&mut buffer) {
            socket.send_to(&buffer[..len], peer).unwrap();
        }
    });
}

fn batches_on_executor(control: Control) {
    let serving = echo_in_batches(bind(LocalUdpSocket::builder("near0")));
    Executor::new().block_on(serve_until_stopped(&control, serving, executor::sleep)).unwrap();
}

fn singly(control: &Control, builder: UdpBuilder<Tokio>) {
    let socket = bind(builder);
    on_tokio(control, async move { echo_singly!(socket) });
}

fn batches(control: &Control, builder: UdpBuilder<Tokio>) {
    on_tokio(control, echo_in_batches(bind(builder)));
}

fn batches_in_generic_mode(control: Control) {
    // A generic program cannot see a stripped VLAN tag, so the kernel would receive.
    let _tags = Device::query("near0").unwrap().keep_vlan_tags().unwrap();
    batches(&control, builder().native(Want::Never));
}

const SINGLY: Serve = |control| singly(&control, builder());
const BATCHES: Serve = |control| batches(&control, builder());

/// The ratios are to the first.
const CALLS: [(&str, Serve); 10] = [
    ("`tokio::net::UdpSocket`", with_tokios_socket),
    ("`recvmmsg`, `sendmmsg`", with_mmsg),
    ("single calls: `recv_from`, `send_to`", SINGLY),
    ("single calls, on a thread", singly_on_thread),
    ("single calls, not coalescing", |control| {
        singly(&control, builder().coalesce(Duration::ZERO))
    }),
    ("single calls, with no fast path", |control| {
        singly(&control, builder().fast_path(Want::Never))
    }),
    ("batches", BATCHES),
    ("batches, on the executor", batches_on_executor),
    ("batches, in generic mode", batches_in_generic_mode),
    ("batches, not coalescing", |control| batches(&control, builder().coalesce(Duration::ZERO))),
];

pub fn calls(rounds: usize, core: usize) {
    let loads = [LOAD, Load { payload: &[7; 1200], ..LOAD }, Load { rate: 10_000, ..LOAD }];
    let servers = CALLS.map(|(_, serve)| serve);
    let columns = loads.map(|load| in_rounds(&load, servers, rounds, core));
    println!(
        "| A million clients | 40 bytes | 1200 bytes | 40 bytes, 10,000 a second |\n|---|---|---|---|"
    );
    for (index, (name, _)) in CALLS.iter().enumerate() {
        let cells = columns.each_ref().map(|figures| cell(figures, index));
        println!("| {name} | {} |", cells.join(" | "));
    }
}

pub fn clients(rounds: usize, core: usize) {
    println!(
        "| Clients | tokio's | `recv_from`, `send_to` | Batches | Batches, against one client |"
    );
    println!("|---|---|---|---|---|");
    for (is_ipv6, version) in [(false, "IPv4"), (true, "IPv6")] {
        let mut with_one_client = f64::NAN;
        for (clients, routes) in [(1, 0), (1000, 0), (MILLION, 0), (MILLION, MILLION)] {
            let load = Load { clients, is_ipv6, routes, ..LOAD };
            let figures = in_rounds(&load, [with_tokios_socket, SINGLY, BATCHES], rounds, core);
            let in_batches = median_by(&figures, |[.., batches]| batches.own);
            if clients == 1 {
                with_one_client = in_batches;
            }
            let table = if routes > 0 { ", a route each" } else { "" };
            let cells = [0, 1, 2].map(|index| cell(&figures, index)).join(" | ");
            let ratio = in_batches / with_one_client;
            println!("| {clients}, {version}{table} | {cells} | {ratio:.2} |");
        }
    }
}
