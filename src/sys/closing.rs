//! Closing things on threads of their own, so that a drop need not block.
//!
//! Whoever needs an interface, gives up capabilities, forks or ends the process first waits for those threads.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::Thread;
use std::time::Duration;

use super::process::network_namespace;
use crate::retry;

/// A NIC can take seconds to reset.
const PATIENCE: Duration = Duration::from_secs(10);

static CLOSERS: Mutex<Vec<Arc<Closer>>> = Mutex::new(Vec::new());
/// The process that last added to `CLOSERS`. In a forked child, a thread that is gone may hold the lock.
static OWNER: AtomicU32 = AtomicU32::new(0);

/// One thread that closes something.
#[derive(Debug)]
pub(crate) struct Closer {
    /// The network namespace of what it closes, as [`network_namespace`] gives it.
    namespace: Option<u64>,
    thread: Mutex<Option<Thread>>,
    must_hurry: AtomicBool,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Runs `close` on a new thread, which has the caller's capabilities. If no thread can be had, it runs here.
#[cfg(feature = "udp")]
pub(crate) fn in_background(namespace: Option<u64>, close: impl FnOnce(&Closer) + Send + 'static) {
    let closer = Arc::new(Closer { namespace, thread: Mutex::default(), must_hurry: false.into() });
    {
        let mut closers = lock(&CLOSERS);
        if OWNER.swap(std::process::id(), Ordering::Relaxed) != std::process::id() {
            closers.clear();
        }
        closers.push(Arc::clone(&closer));
    }
    let job = Arc::new(Mutex::new(Some(close)));
    let run = {
        let closer = Arc::clone(&closer);
        move || {
            *lock(&closer.thread) = Some(std::thread::current());
            if let Some(close) = lock(&job).take() {
                close(&closer);
            }
            lock(&CLOSERS).retain(|other| !Arc::ptr_eq(other, &closer));
        }
    };
    if std::thread::Builder::new().name("xskit-close".to_owned()).spawn(run.clone()).is_err() {
        closer.must_hurry.store(true, Ordering::SeqCst);
        run();
    }
}

#[cfg(feature = "udp")]
impl Closer {
    /// Whether somebody waits for this thread.
    pub(crate) fn must_hurry(&self) -> bool {
        self.must_hurry.load(Ordering::SeqCst)
    }

    /// Sleeps for up to `time`, or until it must hurry.
    pub(crate) fn sleep(&self, time: Duration) {
        std::thread::park_timeout(time);
    }
}

/// Waits for what is closing in this thread's network namespace.
pub(crate) fn finish_here() {
    if OWNER.load(Ordering::Relaxed) == 0 {
        return;
    }
    let here = network_namespace();
    finish(|closer| here.is_none() || closer.namespace.is_none() || closer.namespace == here);
}

pub(crate) fn finish_all() {
    finish(|_| true);
}

fn finish(is_meant: impl Fn(&Closer) -> bool) {
    if OWNER.load(Ordering::Relaxed) != std::process::id() {
        return;
    }
    let mut awaited = lock(&CLOSERS).clone();
    awaited.retain(|closer| is_meant(closer));
    for closer in &awaited {
        closer.must_hurry.store(true, Ordering::SeqCst);
        if let Some(thread) = &*lock(&closer.thread) {
            thread.unpark();
        }
    }
    let is_awaited = |closer: &Arc<Closer>| awaited.iter().any(|other| Arc::ptr_eq(other, closer));
    retry::until(PATIENCE, || lock(&CLOSERS).iter().any(is_awaited), |&goes_on| !goes_on);
}

/// Has `fork` wait for what is closing. The child would get its descriptors, and no thread that closes them.
#[cfg(feature = "udp")]
pub(crate) fn finish_before_forks() {
    extern "C" fn prepare() {
        finish_all();
    }
    // SAFETY: as for `at_exit`.
    unsafe { libc::pthread_atfork(Some(prepare), None, None) };
}

/// Has `finish` run when the process calls `exit`, or returns from `main`.
#[cfg(feature = "udp")]
pub(crate) fn at_exit(finish: extern "C" fn()) {
    // SAFETY: a function of the program stays valid until its end. A failure means only that it will not run.
    unsafe { libc::atexit(finish) };
}
