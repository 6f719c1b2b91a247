//! Restarts, sharing an interface, and seeing into a process. This file has what the tests share:
//! an echo server, a load, and the example server.

mod chain;
mod counters;
mod descriptor_limits;
mod draining;
mod dump;
mod links;
mod ports;
mod restarts;
mod sharing;
mod strangers;
mod top;
mod trust;

use std::io::ErrorKind;
use std::net::SocketAddr;
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use rustix::thread::{Uid, set_thread_uid};
use xskit::net::{BlockingUdpSocket, OnThreads, UdpBuilder};
use xskit::testing::VethPair;
use xskit::{Fallback, FallbackKind, Mode};

use crate::examples::Example;
use crate::load::Load;
use crate::rig::{PORT, Rig, scaled, wait_until};

const NOBODY: u32 = 65534;

fn with_queues(queues: u32, test: impl FnOnce(&Rig)) {
    Rig::with_veth(VethPair::builder().queues(queues), Mode::Native, |rig| {
        crate::rig::unhide_tags(&rig.near);
        test(rig);
    });
}

fn builder(rig: &Rig) -> UdpBuilder<OnThreads> {
    crate::net::builder_of(rig).replaceable(true).take_over(true)
}

fn any(port: u16) -> SocketAddr {
    ([0; 8], port).into()
}

fn load(rig: &Rig, port: u16) -> Load {
    Load::start(&rig.far, (rig.near.ipv4(), port).into(), scaled(5000), 100)
}

#[track_caller]
fn assert_flawless(load: Load) {
    let outcome = load.finish();
    assert!(outcome.sent > 0 && outcome.lost == 0 && outcome.repeated == 0, "{outcome:?}");
}

/// The example, once it has said in which mode it serves.
#[track_caller]
fn udp_server(rig: &Rig, port: u16, flags: &[&str], mode: Mode) -> Option<Example> {
    let port = port.to_string();
    let mut server = Example::spawn("udp_server", [&[rig.near.name(), &port], flags].concat())?;
    let greeting = server.next_message();
    assert_eq!(greeting, format!("echoing on near0 in {mode} mode\n"), "{}", server.next_message());
    Some(server)
}

/// Runs `work` on a thread that is another user, with no capability.
fn as_nobody<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    let run = || {
        set_thread_uid(Uid::from_raw(NOBODY)).unwrap();
        work()
    };
    thread::scope(|scope| scope.spawn(run).join().unwrap())
}

fn lacks_fast_path(fallbacks: &[Fallback], words: &str) -> bool {
    fallbacks.iter().any(|fallback| {
        fallback.kind() == FallbackKind::FastPath && fallback.reason().contains(words)
    })
}

/// An echo server in this process, on a thread that ends when the socket is drained or replaced.
struct Echo {
    socket: Arc<BlockingUdpSocket>,
    thread: Option<JoinHandle<()>>,
}

impl Echo {
    fn on(socket: BlockingUdpSocket) -> Self {
        let socket = Arc::new(socket);
        let own = Arc::clone(&socket);
        let thread = thread::spawn(move || {
            let mut buffer = [0; 2048];
            loop {
                match own.recv_from(&mut buffer) {
                    Ok((len, peer)) => assert_eq!(own.send_to(&buffer[..len], peer).unwrap(), len),
                    Err(error) => {
                        assert_eq!(error.kind(), ErrorKind::ConnectionAborted);
                        return;
                    }
                }
            }
        });
        Self { socket, thread: Some(thread) }
    }

    fn start(builder: &UdpBuilder<OnThreads>) -> Self {
        Self::on(builder.bind(any(PORT)).unwrap())
    }

    #[track_caller]
    fn await_end(mut self) {
        let thread = self.thread.take().unwrap();
        wait_until("the old server ends", || thread.is_finished());
        thread.join().unwrap();
    }

    /// Returns when 50 more datagrams have come, and as many have left, on the fast path.
    #[track_caller]
    fn await_fast_path(&self) {
        let counters = self.socket.counters();
        let fast = || {
            let counts = counters.read();
            let rx = counts.rx_packets.saturating_sub(counts.rx_via_kernel);
            rx.min(counts.tx_packets.saturating_sub(counts.tx_via_kernel))
        };
        let before = fast();
        wait_until("it has the fast path", || fast() >= before + 50);
    }
}

impl Drop for Echo {
    fn drop(&mut self) {
        self.socket.drain();
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}
