//! Ctrl-C and the other ending signals as a flag, and ways to run work that keep looking at that flag.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::sys::signal::Signal::{
    SIGCHLD, SIGCONT, SIGINT, SIGPIPE, SIGTERM, SIGTSTP, SIGTTIN, SIGTTOU, SIGURG, SIGWINCH,
    SIGXFSZ,
};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};

use super::error::Result;
use super::host;

/// The longest that a thread may block before it looks again for a reason to stop.
pub const TICK: Duration = Duration::from_millis(20);

/// These pause the process or do nothing. Rust's runtime has it ignore SIGPIPE.
const HARMLESS: [Signal; 8] =
    [SIGCHLD, SIGCONT, SIGPIPE, SIGTSTP, SIGTTIN, SIGTTOU, SIGURG, SIGWINCH];

/// Whether Ctrl-C has come, or another signal that would end the process.
#[derive(Debug)]
pub struct Interrupt(Arc<AtomicBool>);

impl Interrupt {
    /// From now on these signals only set the flag, so that a command can finish its output. Threads
    /// inherit that, so there must be no other yet.
    pub fn install() -> Result<Self> {
        let signals = ending_signals();
        signals.thread_block()?;
        // A write past `ulimit -f` then fails, and its thread tells of that.
        SigSet::from(SIGXFSZ).thread_block()?;
        let source = SignalFd::with_flags(&signals, SfdFlags::SFD_CLOEXEC)?;
        let flag = Arc::new(AtomicBool::new(false));
        let interrupt = Self(Arc::clone(&flag));
        thread::Builder::new().spawn(move || {
            while matches!(source.read_signal(), Err(Errno::EINTR)) {}
            flag.store(true, Ordering::Relaxed);
        })?;
        Ok(interrupt)
    }

    pub fn is_set(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }
}

fn ending_signals() -> SigSet {
    // To ask `sigaction` which are ignored would be unsafe.
    let ignored = host::status_bits("SigIgn:").unwrap_or(0);
    let mut signals = SigSet::all();
    for signal in Signal::iterator() {
        let is_ignored = ignored & (1 << (signal as u32 - 1)) != 0;
        // What `nohup` has the process ignore, it still does. A script's `&` does that to SIGINT, unasked.
        let stays_ignored = is_ignored && !matches!(signal, SIGINT | SIGTERM);
        if stays_ignored || HARMLESS.contains(&signal) {
            signals.remove(signal);
        }
    }
    signals
}

/// Work on a file that may block for ever, as a pipe does. Its thread is never joined: if it is still
/// blocked at exit, it ends with the process.
#[derive(Debug)]
pub struct Detached<T>(Receiver<T>);

impl<T: Send + 'static> Detached<T> {
    pub fn spawn(work: impl FnOnce() -> T + Send + 'static) -> Result<Self> {
        let (sender, receiver) = mpsc::channel();
        thread::Builder::new().spawn(move || {
            // Nobody may be waiting any more.
            let _ = sender.send(work());
        })?;
        Ok(Self(receiver))
    }

    /// The work's result, or `None` if `give_up` says so first.
    pub fn wait(self, mut give_up: impl FnMut() -> bool) -> Result<Option<T>> {
        loop {
            match self.0.recv_timeout(TICK) {
                Ok(result) => return Ok(Some(result)),
                Err(RecvTimeoutError::Timeout) if give_up() => return Ok(None),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => {
                    return Err("the file's thread panicked; please report this bug".into());
                }
            }
        }
    }
}

/// Watches a command's work from another thread, to show progress and to stop it.
pub struct ProgressWatch<'a> {
    pub interrupt: &'a Interrupt,
    /// How long the work may run.
    pub duration: Option<Duration>,
    /// Shows progress, and is called each [`TICK`]. A slow terminal then never delays a packet.
    pub show: &'a mut (dyn FnMut() + Send),
    /// Called once: when the time is up, the user interrupts, or the work has ended by itself.
    pub stop: &'a (dyn Fn() + Sync),
}

impl ProgressWatch<'_> {
    /// Calls `work` on this thread, and says how long it took.
    pub fn run<T>(self, work: impl FnOnce() -> T) -> (T, Duration) {
        let Self { interrupt, duration, show, stop } = self;
        let start = Instant::now();
        let time_left = move || duration.unwrap_or(Duration::MAX).saturating_sub(start.elapsed());
        thread::scope(|scope| {
            // Nothing is sent. The sender's drop wakes the watcher, even if `work` panics.
            let (_working, ended) = mpsc::channel::<()>();
            scope.spawn(move || {
                while ended.recv_timeout(time_left().min(TICK)) == Err(RecvTimeoutError::Timeout) {
                    show();
                    if time_left().is_zero() || interrupt.is_set() {
                        break;
                    }
                }
                stop();
            });
            let result = work();
            (result, start.elapsed())
        })
    }
}

/// Thins out a [`ProgressWatch::show`] to once in each `interval`. `show` is given the time since its last call.
pub fn every(interval: Duration, mut show: impl FnMut(Duration)) -> impl FnMut() {
    let mut last = Instant::now();
    move || {
        if last.elapsed() >= interval {
            show(last.elapsed());
            last = Instant::now();
        }
    }
}
