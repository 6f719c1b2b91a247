//! Making and entering network namespaces. Both take `CAP_SYS_ADMIN`.

use std::fs::File;
use std::{io, panic, thread};

use nix::sched::{CloneFlags, setns, unshare};

/// The calling thread's.
pub(crate) fn current() -> io::Result<File> {
    File::open("/proc/thread-self/ns/net")
}

/// An empty one. The kernel removes it, and its virtual interfaces, once this file and the last socket in
/// it are closed.
pub(crate) fn create() -> io::Result<File> {
    on_own_thread(|| {
        unshare(CloneFlags::CLONE_NEWNET)?;
        current()
    })
}

pub(crate) fn run_in<T: Send>(namespace: &File, work: impl FnOnce() -> T + Send) -> io::Result<T> {
    on_own_thread(|| {
        setns(namespace, CloneFlags::CLONE_NEWNET)?;
        Ok(work())
    })
}

/// So that no failure can leave the caller's thread in the wrong namespace.
fn on_own_thread<T: Send>(work: impl FnOnce() -> io::Result<T> + Send) -> io::Result<T> {
    thread::scope(|scope| {
        let thread = thread::Builder::new().spawn_scoped(scope, work)?;
        thread.join().unwrap_or_else(|panic| panic::resume_unwind(panic))
    })
}
