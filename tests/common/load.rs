//! Numbered queries to an echo server, and a record of their answers.

use std::net::{SocketAddr, UdpSocket};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use nix::sys::socket::{setsockopt, sockopt};
use xskit::testing::Link;

/// Enough for every queue to get some.
const FLOWS: usize = 32;

#[derive(Debug, Default, PartialEq)]
pub struct Outcome {
    pub sent: u64,
    pub lost: u64,
    pub repeated: u64,
}

/// What the sending thread and its owner tell each other.
#[derive(Default)]
struct Progress {
    stop: AtomicBool,
    answered: AtomicU64,
}

/// It stops when it is dropped, or after ten minutes.
pub struct Load {
    progress: Arc<Progress>,
    thread: Option<JoinHandle<Outcome>>,
}

impl Load {
    /// Sends `rate` queries a second, but waits while `window` are unanswered. With a window that the
    /// server's rings can hold, a busy machine cannot cause a loss.
    pub fn start(from: &Link, to: SocketAddr, rate: u32, window: u64) -> Self {
        let progress = Arc::<Progress>::default();
        let client = LoadClient {
            sockets: (0..FLOWS).map(|_| open_socket(from)).collect(),
            server: to,
            answers: Vec::new(),
            last_activity: Instant::now(),
            progress: Arc::clone(&progress),
        };
        let thread = thread::spawn(move || client.run(rate, window));
        Self { progress, thread: Some(thread) }
    }

    /// Returns when `count` more queries have been answered.
    #[track_caller]
    pub fn await_answers(&self, count: u64) {
        let goal = self.progress.answered.load(Relaxed) + count;
        let start = Instant::now();
        while self.progress.answered.load(Relaxed) < goal {
            assert!(start.elapsed().as_secs() < 60, "the answers have stopped");
            thread::sleep(Duration::from_millis(1));
        }
    }

    pub fn finish(mut self) -> Outcome {
        self.progress.stop.store(true, Relaxed);
        self.thread.take().unwrap().join().unwrap()
    }
}

impl Drop for Load {
    fn drop(&mut self) {
        self.progress.stop.store(true, Relaxed);
    }
}

fn open_socket(link: &Link) -> UdpSocket {
    let socket = link.namespace().run(|| UdpSocket::bind((link.ipv4(), 0))).unwrap().unwrap();
    setsockopt(&socket, sockopt::RcvBufForce, &(16 << 20)).unwrap();
    socket.set_nonblocking(true).unwrap();
    socket
}

/// The state of the sending thread.
struct LoadClient {
    sockets: Vec<UdpSocket>,
    server: SocketAddr,
    /// How often each query was answered, by its number.
    answers: Vec<u64>,
    /// When a query was last sent or answered.
    last_activity: Instant,
    progress: Arc<Progress>,
}

impl LoadClient {
    fn run(mut self, rate: u32, window: u64) -> Outcome {
        let start = Instant::now();
        let rate = f64::from(rate);
        // A thread that was kept from running makes up for no more than 50 ms.
        let longest_burst = 1.0 + rate / 20.0;
        let mut due = 0.0;
        let mut last_turn = start;
        while !self.progress.stop.load(Relaxed) && start.elapsed().as_secs() <= 600 {
            let now = Instant::now();
            due = f64::min(due + (now - last_turn).as_secs_f64() * rate, longest_burst);
            last_turn = now;
            while due >= 1.0 && self.unanswered() < window {
                self.send_query();
                due -= 1.0;
            }
            self.receive_answers();
            thread::sleep(Duration::from_millis(1));
        }

        // An answer that has not come after this much silence is lost. With a window, none should be.
        let silence = Duration::from_secs(if window == u64::MAX { 1 } else { 10 });
        while self.unanswered() > 0 && self.last_activity.elapsed() <= silence {
            self.receive_answers();
            thread::sleep(Duration::from_millis(1));
        }
        Outcome {
            sent: self.answers.len() as u64,
            lost: self.unanswered(),
            repeated: self.answers.iter().map(|count| count.saturating_sub(1)).sum(),
        }
    }

    fn unanswered(&self) -> u64 {
        self.answers.len() as u64 - self.progress.answered.load(Relaxed)
    }

    fn send_query(&mut self) {
        let number = self.answers.len();
        // A NIC that is being reset refuses, and that is a loss too.
        let _ = self.sockets[number % FLOWS].send_to(&(number as u64).to_ne_bytes(), self.server);
        self.answers.push(0);
        self.last_activity = Instant::now();
    }

    fn receive_answers(&mut self) {
        let mut number = [0; 8];
        for socket in &self.sockets {
            while socket.recv(&mut number).is_ok() {
                let count = &mut self.answers[u64::from_ne_bytes(number) as usize];
                if *count == 0 {
                    self.progress.answered.fetch_add(1, Relaxed);
                }
                *count += 1;
                self.last_activity = Instant::now();
            }
        }
    }
}
