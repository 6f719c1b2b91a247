//! What generic mode costs the host's own TCP, and what it saves a UDP echo. Needs root.
//!
//! Usage: `cargo bench -p xskit-lab --bench generic [-- ROUNDS]`. The receiving end has GRO on, and one core
//! does all of its work, as with a NIC.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream, UdpSocket};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use xskit::net::BlockingUdpSocket;
use xskit::testing::{NapiThreads, VethPair};
use xskit::{Mode, Want};
use xskit_lab::results::{self, table};
use xskit_lab::{Control, Server, cpu, median_by, napi};

const PORT: u16 = 7777;
const TCP_MIB: usize = 256;
const QUERIES: u32 = 25_000;
/// Between two queries.
const GAP: Duration = Duration::from_micros(20);
const MODES: [Mode; 3] = [Mode::Kernel, Mode::Generic, Mode::Native];

/// Both are CPU time, with that of the kernel's receive work.
#[derive(Clone, Copy)]
struct Costs {
    tcp_ms_per_gib: f64,
    echo_ns: f64,
}

fn bind(veth: &VethPair, mode: Mode) -> BlockingUdpSocket {
    let builder = BlockingUdpSocket::builder(veth.near().name());
    let builder = match mode {
        Mode::Kernel => builder.fast_path(Want::Never),
        Mode::Generic => builder.native(Want::Never),
        _ => builder.native(Want::Required),
    };
    let socket = builder.bind((veth.near().ipv4(), PORT).into()).unwrap();
    assert_eq!(socket.mode(), mode, "{:?}", socket.fallbacks());
    socket
}

fn echo(socket: &BlockingUdpSocket, answers: &AtomicU32, control: &Control) {
    socket.set_read_timeout(Some(Duration::from_millis(50))).unwrap();
    let mut batch = socket.batch(64);
    control.ready();
    while !control.should_stop() {
        if socket.recv_batch(&mut batch).is_ok() {
            answers.fetch_add(batch.len() as u32, Relaxed);
            for mut datagram in batch.iter_mut() {
                datagram.reply();
            }
            socket.send_batch(&mut batch).unwrap();
        }
    }
}

/// The CPU time of the receiving end while this thread does `send`.
fn seconds_of(threads: &NapiThreads, send: impl FnOnce()) -> f64 {
    let read = || cpu::other_threads_seconds() + threads.cpu_time().unwrap().as_secs_f64();
    let before = read();
    send();
    read() - before
}

fn transfer(veth: &VethPair, core: usize) {
    let listener = TcpListener::bind((veth.near().ipv4(), 0)).unwrap();
    let address = listener.local_addr().unwrap();
    let mut sender = veth.far().namespace().run(|| TcpStream::connect(address)).unwrap().unwrap();
    let (mut receiver, _) = listener.accept().unwrap();
    let receiving = thread::spawn(move || {
        cpu::pin(core);
        let mut buffer = vec![0; 1 << 20];
        while receiver.read(&mut buffer).unwrap() > 0 {}
    });
    let mebibyte = vec![0; 1 << 20];
    for _ in 0..TCP_MIB {
        sender.write_all(&mebibyte).unwrap();
    }
    drop(sender);
    receiving.join().unwrap();
}

fn ask(veth: &VethPair) {
    let client = veth.far().namespace().run(|| UdpSocket::bind("0.0.0.0:0")).unwrap().unwrap();
    client.connect((veth.near().ipv4(), PORT)).unwrap();
    let start = Instant::now();
    for number in 0..QUERIES {
        while start.elapsed() < GAP * number {}
        client.send(&[0; 40]).unwrap();
    }
}

fn measure(mode: Mode, core: usize) -> Costs {
    let veth = VethPair::builder().build().unwrap();
    let _inside = veth.near().namespace().enter().unwrap();
    // Otherwise the socket would leave receiving to the kernel in generic mode.
    let _tags = veth.near().device().unwrap().keep_vlan_tags().unwrap();
    let threads = napi::receive_on(core, veth.near(), veth.far());
    let socket = bind(&veth, mode);
    let answers = Arc::new(AtomicU32::new(0));
    let counted = Arc::clone(&answers);
    let _server = Server::start(core, move |control| echo(&socket, &counted, &control));

    let tcp = seconds_of(&threads, || transfer(&veth, core));
    let udp = seconds_of(&threads, || ask(&veth));
    Costs {
        tcp_ms_per_gib: tcp * 1e3 * 1024.0 / TCP_MIB as f64,
        echo_ns: udp * 1e9 / f64::from(answers.load(Relaxed)),
    }
}

fn main() {
    let Some(server_core) = xskit_lab::become_client("the benchmark of generic mode") else {
        return;
    };
    let mut rounds = Vec::new();
    for _ in 0..xskit_lab::rounds(9) {
        rounds.push(MODES.map(|mode| measure(mode, server_core)));
    }
    let mut rows = Vec::new();
    for (index, mode) in MODES.into_iter().enumerate() {
        let cells = |cost: fn(Costs) -> f64| {
            let own = median_by(&rounds, |round| cost(round[index]));
            let ratio = median_by(&rounds, |round| cost(round[index]) / cost(round[0]));
            format!("{own:.0} | {ratio:.2}")
        };
        let tcp = cells(|costs| costs.tcp_ms_per_gib);
        rows.push(format!("{mode} | {tcp} | {}", cells(|costs| costs.echo_ns)));
    }
    let heading =
        "The socket's mode | The host's TCP, ms for each GiB | ÷ kernel | An echo, ns | ÷ kernel";
    let table = table(heading, &rows);
    print!("{table}");
    results::save("generic.md", &table);
}
