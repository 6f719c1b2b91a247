//! What the parts share: commands, and the loops of their servers.

use std::process::Command;
use std::thread;
use std::time::{Duration, Instant};

use xskit::Device;
use xskit_lab::Control;

pub const PORT: u16 = 7777;
/// How often a server looks whether it should stop.
pub const TICK: Duration = Duration::from_millis(50);

/// The body of a server's thread.
pub type Serve = fn(Control);

/// Runs a command whose words are separated by spaces, and gives its output.
pub fn command(line: &str) -> String {
    let mut words = line.split(' ');
    let output = Command::new(words.next().unwrap()).args(words).output();
    let output = output.unwrap_or_else(|error| panic!("{line}: {error}"));
    assert!(output.status.success(), "{line}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).into_owned()
}

/// An interface closes some time after its last socket. The next server must neither pay for that, nor
/// inherit the interface's settings.
pub fn await_closed_interface() {
    let start = Instant::now();
    while Device::query("near0").unwrap().program_id().is_some() {
        assert!(start.elapsed() < Duration::from_secs(10), "the program stays attached");
        thread::sleep(Duration::from_millis(10));
    }
}

/// Coalescing for a server that has none of its own.
pub struct Napper {
    nap: Duration,
    since: Instant,
    datagrams: u32,
}

impl Napper {
    /// It must be made on the thread that naps.
    pub fn new(nap: Duration) -> Self {
        // The default slack would make each nap longer than xskit's.
        nix::sys::prctl::set_timerslack(1).unwrap();
        Self { nap, since: Instant::now(), datagrams: 0 }
    }

    pub fn count(&mut self, datagrams: usize) {
        self.datagrams += datagrams as u32;
    }

    /// Call it when the socket is empty. As xskit does, it naps if at the latest rate a nap would gather
    /// at least two datagrams.
    pub fn nap_if_busy(&mut self) {
        let now = Instant::now();
        let is_busy = self.datagrams * self.nap >= 2 * (now - self.since);
        self.since = now;
        self.datagrams = 0;
        if is_busy {
            thread::sleep(self.nap);
        }
    }
}

pub fn runtime() -> tokio::runtime::Runtime {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap()
}

/// Says that the socket is bound, and repeats `step` until the server is dropped.
pub fn repeat_until_stopped(control: &Control, mut step: impl FnMut()) {
    control.ready();
    while !control.should_stop() {
        step();
    }
}

/// Says that the socket is bound, and runs `serving` until the server is dropped. `sleep` is that of the
/// runtime.
pub async fn serve_until_stopped<T>(
    control: &Control,
    serving: impl Future<Output = T>,
    sleep: impl AsyncFn(Duration),
) {
    control.ready();
    let stopped = async {
        while !control.should_stop() {
            sleep(TICK).await;
        }
    };
    tokio::select! {
        biased;
        _ = serving => panic!("the server ended"),
        () = stopped => {}
    }
}

/// [`serve_until_stopped`], on a new tokio runtime.
pub fn on_tokio<T>(control: &Control, serving: impl Future<Output = T>) {
    runtime().block_on(serve_until_stopped(control, serving, tokio::time::sleep));
}
