//! Ctrl-C, and each other signal that would end the process, as a flag.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use nix::errno::Errno;
use nix::sys::signal::Signal::{
    SIGCHLD, SIGCONT, SIGINT, SIGPIPE, SIGTERM, SIGTSTP, SIGTTIN, SIGTTOU, SIGURG, SIGWINCH,
    SIGXFSZ,
};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};

use super::error::Result;
use super::status;

/// These pause the process or do nothing. Rust's runtime has it ignore SIGPIPE.
const HARMLESS: [Signal; 8] =
    [SIGCHLD, SIGCONT, SIGPIPE, SIGTSTP, SIGTTIN, SIGTTOU, SIGURG, SIGWINCH];

/// Whether such a signal has come.
#[derive(Debug)]
pub struct Interrupt(Arc<AtomicBool>);

impl Interrupt {
    /// From now on these signals only set the flag, so that a command can finish its output. Threads
    /// inherit that, so there must be no other yet.
    pub fn install() -> Result<Self> {
        // To ask `sigaction` which are ignored would be unsafe.
        let (mut signals, ignored) = (SigSet::all(), status::bits("SigIgn:").unwrap_or(0));
        // What `nohup` has the process ignore, it still does. A script's `&` does that to SIGINT, unasked.
        let is_ignored =
            |it: &Signal| ignored >> (*it as u32 - 1) & 1 == 1 && ![SIGINT, SIGTERM].contains(it);
        Signal::iterator().filter(is_ignored).chain(HARMLESS).for_each(|it| signals.remove(it));
        signals.thread_block()?;
        // A write past `ulimit -f` then fails, and its thread tells of that.
        SigSet::from(SIGXFSZ).thread_block()?;
        let (source, flag) =
            (SignalFd::with_flags(&signals, SfdFlags::SFD_CLOEXEC)?, Arc::default());
        let this = Self(Arc::clone(&flag));
        thread::Builder::new().spawn(move || {
            while matches!(source.read_signal(), Err(Errno::EINTR)) {}
            flag.store(true, Ordering::Relaxed);
        })?;
        Ok(this)
    }

    pub fn is_set(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }
}
