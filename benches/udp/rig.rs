//! A link, and a server on a core of its own at the near end.

use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::time::{ClockId, clock_gettime};
use nix::unistd::Pid;
use xskit::testing::VethPair;

pub const PORT: u16 = 7777;
/// How often a server looks whether it should stop.
pub const TICK: Duration = Duration::from_millis(50);

/// That of the clients, and that of the server.
pub fn cores() -> Result<[usize; 2], String> {
    VethPair::builder().build().map_err(|error| error.to_string())?;
    let allowed = sched_getaffinity(Pid::from_raw(0)).unwrap();
    let mut cores = (0..CpuSet::count()).filter(|&core| allowed.is_set(core).unwrap());
    cores.next().zip(cores.next()).map(Into::into).ok_or_else(|| "it needs two cores".to_owned())
}

pub fn pin(core: usize) {
    let mut set = CpuSet::new();
    set.set(core).unwrap();
    sched_setaffinity(Pid::from_raw(0), &set).unwrap();
}

/// The CPU seconds of this thread, and of all the others: the server's and xskit's own.
pub fn cpu() -> [f64; 2] {
    let seconds = |clock| Duration::from(clock_gettime(clock).unwrap()).as_secs_f64();
    let own = seconds(ClockId::CLOCK_THREAD_CPUTIME_ID);
    [own, seconds(ClockId::CLOCK_PROCESS_CPUTIME_ID) - own]
}

/// Runs a command whose words are apart by spaces, and gives its output.
pub fn command(line: &str) -> String {
    let mut words = line.split(' ');
    let output = Command::new(words.next().unwrap()).args(words).output();
    let output = output.unwrap_or_else(|error| panic!("{line}: {error}"));
    assert!(output.status.success(), "{line}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).into_owned()
}

pub fn runtime() -> tokio::runtime::Runtime {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap()
}

/// What a server's thread is given.
pub struct Duty {
    stop: Arc<AtomicBool>,
    ready: mpsc::Sender<()>,
}

impl Duty {
    /// Says that the socket is bound, and repeats `step` until the server is dropped.
    pub fn repeat(self, mut step: impl FnMut()) {
        self.ready.send(()).unwrap();
        while !self.stop.load(Ordering::Relaxed) {
            step();
        }
    }

    /// The same for a future that never ends. `sleep` is that of its runtime.
    pub async fn race<T>(self, serving: impl Future<Output = T>, sleep: impl AsyncFn(Duration)) {
        self.ready.send(()).unwrap();
        let stopped = async {
            while !self.stop.load(Ordering::Relaxed) {
                sleep(TICK).await;
            }
        };
        tokio::select! { biased; _ = serving => panic!("the server ended"), () = stopped => {} }
    }
}

/// Dropping it stops the server.
pub struct Server(Arc<AtomicBool>, Option<JoinHandle<()>>);

impl Server {
    /// The thread inherits the caller's network namespace.
    pub fn start(core: usize, serve: impl FnOnce(Duty) + Send + 'static) -> Self {
        let (stop, (ready, is_ready)) = (Arc::<AtomicBool>::default(), mpsc::channel());
        let duty = Duty { stop: Arc::clone(&stop), ready };
        let thread = thread::spawn(move || {
            pin(core);
            serve(duty);
        });
        is_ready.recv().expect("the server starts");
        Self(stop, Some(thread))
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
        self.1.take().unwrap().join().unwrap();
    }
}
