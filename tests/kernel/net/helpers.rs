//! What the tests of many sockets share: clients, echo servers, and the process's resources.

use std::fs::{self, File};
use std::net::SocketAddr;
use std::thread;
use std::time::{Duration, Instant};

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use xskit::Want;
use xskit::net::{BlockingUdpSocket, Udp};
use xskit::socket::Runtime;

use super::builder_of;
use crate::process::open_descriptors;
use crate::rig::{PATIENCE, Rig, bind_when_free, datagram, kernel_socket, skip};

/// The settings of `fast_path` that choose the fast path, and the kernel's.
pub const BOTH_PATHS: [Want; 2] = [Want::Required, Want::Never];

pub fn wildcard(port: u16) -> SocketAddr {
    ([0; 4], port).into()
}

pub fn blocking_socket(rig: &Rig, port: u16) -> BlockingUdpSocket {
    let socket: BlockingUdpSocket = bind_when_free(|| builder_of(rig).bind(wildcard(port)));
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    socket
}

/// An ordinary socket at the far end, connected to `port` here. Each is a flow of its own.
pub fn client_of(rig: &Rig, port: u16) -> std::net::UdpSocket {
    let client = kernel_socket(&rig.far, (rig.far.ipv4(), 0).into());
    client.connect((rig.near.ipv4(), port)).unwrap();
    client
}

#[track_caller]
pub fn next_payload(socket: &BlockingUdpSocket) -> Vec<u8> {
    let mut buffer = [0; 2048];
    let len = socket.recv(&mut buffer).expect("a datagram");
    buffer[..len].to_vec()
}

#[track_caller]
pub fn assert_echoed(client: &std::net::UdpSocket, payload: &[u8]) {
    client.send(payload).unwrap();
    assert_eq!(datagram(client), payload);
}

/// Echoes one short datagram.
pub async fn echo_once<R: Runtime>(socket: &Udp<R>) {
    let mut buffer = [0; 64];
    let (len, arrival) = socket.recv_with(&mut buffer).await.unwrap();
    socket.send_with(&buffer[..len], arrival.reply()).await.unwrap();
}

pub fn echo_once_blocking(socket: &BlockingUdpSocket) {
    let mut buffer = [0; 2048];
    let (len, arrival) = socket.recv_with(&mut buffer).unwrap();
    socket.send_with(&buffer[..len], arrival.reply()).unwrap();
}

/// Goes between the pieces of a burst that nobody reads, so that xskit's thread can empty the rings
/// even on a busy machine.
pub fn let_the_rings_empty(rig: &Rig) {
    rig.assert_ping_works();
    thread::sleep(Duration::from_millis(5));
}

/// Like `wait_until`, but the runtime's other tasks run meanwhile.
pub async fn run_until(what: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < PATIENCE, "gave up waiting until {what}");
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
}

pub fn new_runtime() -> tokio::runtime::Runtime {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap()
}

/// What the whole process holds.
#[derive(Debug)]
pub struct Usage {
    pub descriptors: usize,
    pub threads: usize,
    /// What is allocated. The memory that the allocator keeps besides is not up to xskit.
    pub memory_kib: usize,
}

impl Usage {
    pub fn now() -> Self {
        Self {
            descriptors: open_descriptors(),
            threads: fs::read_dir("/proc/self/task").unwrap().count(),
            memory_kib: crate::allocation::BYTES_OF_PROCESS
                .load(std::sync::atomic::Ordering::Relaxed)
                / 1024,
        }
    }
}

/// Raises the process's limit to `count` descriptors, or skips the test and gives `false`.
pub fn allow_descriptors(count: u64) -> bool {
    let (_, hard) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    let is_allowed = setrlimit(Resource::RLIMIT_NOFILE, count, hard.max(count)).is_ok();
    if !is_allowed {
        skip(format!("it needs {count} descriptors, and the hard limit is {hard}"));
    }
    is_allowed
}

/// Takes every descriptor that the process may still open.
pub fn fill_descriptor_table() -> Vec<File> {
    let (_, hard) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, 256, hard).unwrap();
    let mut fillers = Vec::new();
    loop {
        match File::open("/dev/null") {
            Ok(file) => fillers.push(file),
            Err(error) => {
                assert_eq!(error.raw_os_error(), Some(libc::EMFILE));
                return fillers;
            }
        }
    }
}
