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

/// It stops when it is dropped, or after ten minutes.
pub struct Load {
    shared: Arc<(AtomicBool, AtomicU64)>,
    thread: Option<JoinHandle<Outcome>>,
}

impl Load {
    /// Sends `rate` queries a second, but waits while `window` are unanswered. With a window that the
    /// server's rings can hold, a busy machine cannot cause a loss.
    pub fn start(from: &Link, to: SocketAddr, rate: u32, window: u64) -> Self {
        let open = |_| {
            let socket =
                from.namespace().run(|| UdpSocket::bind((from.ipv4(), 0))).unwrap().unwrap();
            setsockopt(&socket, sockopt::RcvBufForce, &(16 << 20)).unwrap();
            socket.set_nonblocking(true).map(|()| socket).unwrap()
        };
        let (sockets, shared) = ([(); FLOWS].map(open), Arc::<(AtomicBool, AtomicU64)>::default());
        let for_thread = Arc::clone(&shared);
        let thread = thread::spawn(move || {
            let ((stop, answered), start) = (&*for_thread, Instant::now());
            // An answer that has not come after this much silence is lost. With a window, none should be.
            let silence = Duration::from_secs(if window == u64::MAX { 1 } else { 10 });
            let (mut answers, mut number) = (Vec::<u64>::new(), [0; 8]);
            let (mut last_news, mut due, mut last_turn) = (start, 0.0, start);
            loop {
                let is_over = stop.load(Relaxed) || start.elapsed().as_secs() > 600;
                let waiting = |answers: &[u64]| answers.len() as u64 - answered.load(Relaxed);
                if is_over && (waiting(&answers) == 0 || last_news.elapsed() > silence) {
                    let repeated = answers.iter().map(|count| count.saturating_sub(1)).sum();
                    return Outcome {
                        sent: answers.len() as u64,
                        lost: waiting(&answers),
                        repeated,
                    };
                }
                let pause = std::mem::replace(&mut last_turn, Instant::now()).elapsed();
                due = f64::min(
                    due + pause.as_secs_f64() * f64::from(rate),
                    1.0 + f64::from(rate) / 20.0,
                );
                while due >= 1.0 && !is_over && waiting(&answers) < window {
                    // A NIC that is being reset refuses, and that is a loss too.
                    let _ = sockets[answers.len() % FLOWS]
                        .send_to(&(answers.len() as u64).to_ne_bytes(), to);
                    answers.push(0);
                    (due, last_news) = (due - 1.0, Instant::now());
                }
                for socket in &sockets {
                    while socket.recv(&mut number).is_ok() {
                        let count = &mut answers[u64::from_ne_bytes(number) as usize];
                        answered.fetch_add((*count == 0).into(), Relaxed);
                        (*count, last_news) = (*count + 1, Instant::now());
                    }
                }
                thread::sleep(Duration::from_millis(1));
            }
        });
        Self { shared, thread: Some(thread) }
    }

    /// Returns when `count` more queries have been answered.
    #[track_caller]
    pub fn await_answers(&self, count: u64) {
        let (goal, start) = (self.shared.1.load(Relaxed) + count, Instant::now());
        while self.shared.1.load(Relaxed) < goal {
            assert!(start.elapsed().as_secs() < 60, "the answers have stopped");
            thread::sleep(Duration::from_millis(1));
        }
    }

    pub fn finish(mut self) -> Outcome {
        self.shared.0.store(true, Relaxed);
        self.thread.take().unwrap().join().unwrap()
    }
}

impl Drop for Load {
    fn drop(&mut self) {
        self.shared.0.store(true, Relaxed);
    }
}
