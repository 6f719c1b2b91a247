//! A server on a thread and a core of its own.

use std::process::Child;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};

use xskit::testing::VethPair;

use crate::cpu;

/// Pins this thread to one core, and gives another for the servers. Without two cores or without the
/// right to make a veth pair, it says that `benchmark` is skipped.
pub fn become_client(benchmark: &str) -> Option<usize> {
    if let Err(error) = VethPair::builder().build() {
        eprintln!("SKIPPED {benchmark}: {error}");
        return None;
    }
    let [client_core, server_core, ..] = cpu::allowed_cores()[..] else {
        eprintln!("SKIPPED {benchmark}: it needs two cores");
        return None;
    };
    cpu::pin(client_core);
    Some(server_core)
}

/// A running server. Dropping it stops the server.
#[derive(Debug)]
pub struct Server {
    stop: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
    /// The process that serves, if the thread has started one for that.
    child: Option<u32>,
}

/// How a server's thread says that it is ready, and learns that it should stop.
#[derive(Debug)]
pub struct Control {
    stop: Arc<AtomicBool>,
    ready: mpsc::Sender<Option<u32>>,
}

impl Server {
    /// Returns once `serve` has called [`Control::ready`]. The thread inherits the caller's network
    /// namespace.
    pub fn start(core: usize, serve: impl FnOnce(Control) + Send + 'static) -> Self {
        let stop = Arc::new(AtomicBool::new(false));
        let (ready, is_ready) = mpsc::channel();
        let control = Control { stop: Arc::clone(&stop), ready };
        let thread = thread::spawn(move || {
            cpu::pin(core);
            serve(control);
        });
        let child = is_ready.recv().expect("the server starts");
        Self { stop, thread: Some(thread), child }
    }

    /// The CPU time so far of all threads but the caller's, and of the server's process if it has one.
    pub fn cpu_seconds(&self) -> f64 {
        cpu::other_threads_seconds() + self.child.map_or(0.0, cpu::child_seconds)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.stop.store(true, Ordering::Relaxed);
        self.thread.take().unwrap().join().unwrap();
    }
}

impl Control {
    /// Says that the server's socket is bound.
    pub fn ready(&self) {
        self.ready.send(None).unwrap();
    }

    /// Says that `child` has bound its socket, and is the server.
    pub fn ready_in(&self, child: &Child) {
        self.ready.send(Some(child.id())).unwrap();
    }

    /// Whether the [`Server`] has been dropped.
    #[inline]
    pub fn should_stop(&self) -> bool {
        self.stop.load(Ordering::Relaxed)
    }
}
