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

use crate::load::{Figures, Load, PHASE, cell, in_rounds, user_nanoseconds};
use crate::rig::{
    Napper, PORT, Serve, TICK, on_tokio, repeat_until_stopped, runtime, serve_until_stopped,
};

pub const BATCH: usize = 64;
const MILLION: u32 = 1_000_000;
/// A payload about as long as a DNS query.
pub const LOAD: Load<'_> = Load {
    clients: MILLION,
    is_ipv6: false,
    payload: &[7; 40],
    rate: 200_000,
    routes: 0,
    ports: 1,
    phase: PHASE,
};
/// As long as xskit's coalescing delay.
pub const NAP: Duration = Duration::from_micros(100);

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

fn with_mmsg(control: Control, naps: bool) {
    let mut napper = Napper::new(NAP);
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
        napper.count(count);
        // After a full batch more are waiting.
        if naps && count < BATCH {
            napper.nap_if_busy();
        }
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

/// A row of a table.
#[derive(Clone, Copy)]
pub struct Contestant {
    /// Its name for [`alone`].
    id: &'static str,
    label: &'static str,
    pub serve: Serve,
}

pub const TOKIO: Contestant =
    Contestant { id: "tokio", label: "`tokio::net::UdpSocket`", serve: with_tokios_socket };
const NAPPING_MMSG: Contestant = Contestant {
    id: "mmsg-napping",
    label: "`recvmmsg` that naps 100 µs",
    serve: |control| with_mmsg(control, true),
};
pub const SINGLY: Contestant = Contestant {
    id: "single",
    label: "single calls: `recv_from`, `send_to`",
    serve: |control| singly(&control, builder()),
};
const SINGLY_VIA_KERNEL: Contestant = Contestant {
    id: "single-kernel",
    label: "single calls, with no fast path",
    serve: |control| singly(&control, builder().fast_path(Want::Never)),
};
pub const BATCHES: Contestant =
    Contestant { id: "batches", label: "batches", serve: |control| batches(&control, builder()) };
const BATCHES_VIA_KERNEL: Contestant = Contestant {
    id: "batches-kernel",
    label: "batches, with no fast path",
    serve: |control| batches(&control, builder().fast_path(Want::Never)),
};

/// A table's ratios are to its first row, and where it says so to its second.
const CALLS: [Contestant; 12] = [
    TOKIO,
    NAPPING_MMSG,
    Contestant {
        id: "mmsg",
        label: "`recvmmsg`, `sendmmsg`",
        serve: |control| with_mmsg(control, false),
    },
    SINGLY,
    Contestant { id: "single-thread", label: "single calls, on a thread", serve: singly_on_thread },
    Contestant {
        id: "single-eager",
        label: "single calls, not coalescing",
        serve: |control| singly(&control, builder().coalesce(Duration::ZERO)),
    },
    SINGLY_VIA_KERNEL,
    BATCHES,
    Contestant {
        id: "batches-executor",
        label: "batches, on the executor",
        serve: batches_on_executor,
    },
    Contestant {
        id: "batches-generic",
        label: "batches, in generic mode",
        serve: batches_in_generic_mode,
    },
    Contestant {
        id: "batches-eager",
        label: "batches, not coalescing",
        serve: |control| batches(&control, builder().coalesce(Duration::ZERO)),
    },
    BATCHES_VIA_KERNEL,
];
const SPARSE_LOAD: Load<'_> = Load { rate: 10_000, ..LOAD };

/// The cells that only the first load has.
fn details<const SERVERS: usize>(rounds: &[[Figures; SERVERS]], index: usize) -> String {
    let against_napping = median_by(rounds, |round| round[index].own / round[1].own);
    format!("{against_napping:.2} | {:.0}", user_nanoseconds(rounds, index))
}

pub fn calls(rounds: usize, core: usize) {
    let loads = [LOAD, Load { payload: &[7; 1200], ..LOAD }, SPARSE_LOAD];
    let servers = CALLS.map(|contestant| contestant.serve);
    let columns = loads.map(|load| in_rounds(&load, servers, rounds, core));
    println!(
        "| A million clients | 40 bytes | 1200 bytes | 40 bytes, 10,000 a second \
         | 40 bytes, against the napping `recvmmsg` | 40 bytes, ns in user space |"
    );
    println!("|---|---|---|---|---|---|");
    for (index, contestant) in CALLS.iter().enumerate() {
        let cells = columns.each_ref().map(|figures| cell(figures, index)).join(" | ");
        println!("| {} | {cells} | {} |", contestant.label, details(&columns[0], index));
    }
}

/// Runs the one server that `id` names for some seconds, for a profiler to watch its core.
pub fn alone(id: &str, core: usize) {
    let Some(contestant) = CALLS.iter().find(|contestant| contestant.id == id) else {
        let ids = CALLS.map(|contestant| contestant.id);
        panic!("no server is called {id}; there are: {}", ids.join(", "));
    };
    let mut load = Load { phase: Duration::from_secs(5), ..LOAD };
    if let Ok(rate) = std::env::var("XSKIT_BENCH_RATE") {
        load.rate = rate.parse().expect("XSKIT_BENCH_RATE is a number");
    }
    let figures = in_rounds(&load, [contestant.serve], 1, core);
    println!(
        "{}, on core {core}: {} (thousands of answers for each CPU-second), {:.0} ns in user space",
        contestant.label,
        cell(&figures, 0),
        user_nanoseconds(&figures, 0)
    );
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
            let servers = [TOKIO.serve, SINGLY.serve, BATCHES.serve];
            let figures = in_rounds(&load, servers, rounds, core);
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
