//! A waker or a `tracing` subscriber may use the socket that calls it.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock, Weak, mpsc};
use std::task::{Context, Wake, Waker};
use std::{io, thread};

use xskit::net::UdpSocket;
use xskit::{Filter, Mode, Program};

use super::{builder, run};
use crate::rig::{PATIENCE, PORT, Rig, in_own_process, wait_until};

/// Fails, where a deadlock would hang the test.
fn unless_stuck(test: impl FnOnce(&Rig) + Send + 'static) {
    let (done, is_done) = mpsc::channel();
    let name = thread::current().name().unwrap().to_owned();
    let run_test = move || {
        Rig::with(Mode::Native, test);
        done.send(()).unwrap();
    };
    thread::Builder::new().name(name).spawn(run_test).unwrap();
    is_done.recv_timeout(2 * PATIENCE).expect("the test has deadlocked or failed");
}

/// Uses the socket at once, as a waker that polls its task inline does.
struct Inline {
    socket: Weak<UdpSocket>,
    calls: AtomicUsize,
}

impl Wake for Inline {
    fn wake(self: Arc<Self>) {
        if let Some(socket) = self.socket.upgrade() {
            let _ = socket.try_peek_from(&mut []);
            socket.mode();
            self.calls.fetch_add(1, Ordering::Relaxed);
        }
    }
}

#[test]
fn a_waker_can_use_the_socket() {
    unless_stuck(|rig| {
        let socket = Arc::new(builder(rig).bind(([0; 4], PORT).into()).unwrap());
        let inline = Arc::new(Inline { socket: Arc::downgrade(&socket), calls: 0.into() });
        let waker = Waker::from(Arc::clone(&inline));
        let calls = || inline.calls.load(Ordering::Relaxed);
        // The runtime never gets a turn, so it is the socket's own calls that wake.
        run(async {
            let wait =
                || assert!(socket.poll_recv_ready(&mut Context::from_waker(&waker)).is_pending());
            wait();
            rig.client().send(b"x").unwrap();
            wait_until("it has come", || socket.try_recv(&mut [0; 8]).is_ok());
            // On a slow machine the watchdog's thread wakes it too, or instead.
            wait_until("the waker has been called", || calls() > 0);
            wait();
            let before = calls();
            socket.drain();
            assert!(calls() > before);
        });
    });
}

#[test]
fn a_subscriber_can_use_the_socket_and_the_program() {
    static SOCKET: OnceLock<UdpSocket> = OnceLock::new();
    static PROGRAM: OnceLock<Program> = OnceLock::new();
    static EVENTS: AtomicUsize = AtomicUsize::new(0);
    in_own_process(|| {
        let use_them = || {
            if let Some(socket) = SOCKET.get() {
                socket.fallbacks();
                socket.counters().read();
            }
            if let Some(program) = PROGRAM.get() {
                program.statistics().unwrap();
            }
            EVENTS.fetch_add(1, Ordering::Relaxed);
            io::sink()
        };
        tracing_subscriber::fmt().with_writer(use_them).init();
        unless_stuck(|rig| {
            let events = || EVENTS.load(Ordering::Relaxed);
            let socket = SOCKET.get_or_init(|| builder(rig).bind(([0; 4], PORT).into()).unwrap());
            let before = events();
            nix::sys::socket::setsockopt(socket, nix::sys::socket::sockopt::DontRoute, &true)
                .unwrap();
            wait_until("the fallback is told of", || events() > before);

            let attach = || Program::builder(Filter::none()).attach("far0").unwrap();
            let program = PROGRAM.get_or_init(|| rig.far.namespace().run(attach).unwrap());
            let before = events();
            // Without capabilities the filter cannot be compiled, which is an event.
            crate::privilege::powerless(|| program.set_filter(&Filter::udp_port(9))).unwrap();
            assert!(events() > before);
        });
    });
}
