//! The handle of a background thread: its start, its stop, its capabilities, and what a fork does to it.
//!
//! A thread inherits the network namespace of the thread that starts it, and stays there.

use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak, mpsc};
use std::thread::{self, JoinHandle};
use std::time::Duration;
use std::{fmt, io, mem};

use super::capabilities;
use super::process::OwningProcess;
use crate::lock::Lock;
use crate::retry;

/// How long a thread may take to drop its capabilities. It may be opening an interface, which can
/// take ten seconds.
const DROP_PATIENCE: Duration = Duration::from_secs(30);

/// The threads that were started with capabilities.
static PRIVILEGED: Lock<Vec<Weak<Signals>>> = Lock::new(Vec::new());

/// Owns a thread. Dropping it asks the thread to stop, and waits for that. In a forked child, which
/// has no such thread, dropping it does nothing.
pub(crate) struct BackgroundThread {
    signals: Arc<Signals>,
    /// `None` only during the drop.
    handle: Option<JoinHandle<()>>,
}

/// The thread's own view of what is asked of it. It is to look after each of its waits.
pub(crate) struct ThreadControl(Arc<Signals>);

/// What a handle and its thread tell each other.
struct Signals {
    owner: OwningProcess,
    /// Ends the thread's present or next wait, so that it looks at the flags.
    wake: Box<dyn Fn() + Send + Sync>,
    must_stop: AtomicBool,
    must_drop_capabilities: AtomicBool,
    /// Cleared when the thread drops its capabilities, or ends.
    has_capabilities: AtomicBool,
}

impl BackgroundThread {
    /// Runs `work` on a thread with no capabilities. They are gone by the time this returns.
    ///
    /// `wake` is called once, when the handle is dropped. It must end the thread's present or next wait,
    /// as writing to an eventfd does.
    pub(crate) fn spawn(
        name: &str,
        wake: impl Fn() + Send + Sync + 'static,
        work: impl FnOnce(&ThreadControl) + Send + 'static,
    ) -> io::Result<Self> {
        Self::start(name, Signals::new(wake), ThreadControl::drop_capabilities, work)
    }

    /// Runs `work` on a thread that has the caller's capabilities until it is
    /// [asked for them](ThreadControl::must_drop_capabilities). `wake` is called for that too.
    ///
    /// The thread first runs `prepare`, in which it may give some up. This returns after that.
    pub(crate) fn spawn_privileged(
        name: &str,
        wake: impl Fn() + Send + Sync + 'static,
        prepare: impl FnOnce() + Send + 'static,
        work: impl FnOnce(&ThreadControl) + Send + 'static,
    ) -> io::Result<Self> {
        let signals = Signals::new(wake);
        {
            let mut privileged = PRIVILEGED.lock();
            privileged.retain(|other| other.strong_count() > 0);
            privileged.push(Arc::downgrade(&signals));
        }
        Self::start(name, signals, |_| prepare(), work)
    }

    fn start(
        name: &str,
        signals: Arc<Signals>,
        prepare: impl FnOnce(&ThreadControl) + Send + 'static,
        work: impl FnOnce(&ThreadControl) + Send + 'static,
    ) -> io::Result<Self> {
        let control = ThreadControl(Arc::clone(&signals));
        let (preparing, prepared) = mpsc::channel::<()>();
        let handle = thread::Builder::new().name(name.to_owned()).spawn(move || {
            prepare(&control);
            drop(preparing);
            work(&control);
        })?;
        // Nothing is sent: this returns when the sender is dropped.
        let _ = prepared.recv();
        Ok(Self { signals, handle: Some(handle) })
    }

    /// Whether this process is a forked child of the one that has the thread.
    pub(crate) fn is_inherited(&self) -> bool {
        !self.signals.owner.is_current()
    }

    /// Asks a privileged thread to drop its capabilities, and does not wait for that.
    pub(crate) fn ask_to_drop_capabilities(&self) {
        self.signals.ask_to_drop_capabilities();
    }
}

impl Drop for BackgroundThread {
    fn drop(&mut self) {
        let Some(handle) = self.handle.take() else { return };
        if self.is_inherited() {
            // There is no thread to detach, and `wake` would reach the parent's through a shared descriptor.
            mem::forget(handle);
            return;
        }
        self.signals.must_stop.store(true, Ordering::Release);
        (self.signals.wake)();
        // A thread that drops its own handle cannot wait for itself.
        if handle.thread().id() != thread::current().id() {
            let _ = handle.join();
        }
    }
}

// A panic cannot leave the flags half written, and only the drop touches the `JoinHandle`.
impl UnwindSafe for BackgroundThread {}
impl RefUnwindSafe for BackgroundThread {}

impl fmt::Debug for BackgroundThread {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = self.handle.as_ref().and_then(|handle| handle.thread().name());
        f.debug_tuple("BackgroundThread").field(&name.unwrap_or_default()).finish()
    }
}

impl ThreadControl {
    /// Whether the handle has been dropped.
    pub(crate) fn must_stop(&self) -> bool {
        self.0.must_stop.load(Ordering::Acquire)
    }

    /// Whether the thread is to call [`drop_capabilities`](Self::drop_capabilities), and has yet to.
    pub(crate) fn must_drop_capabilities(&self) -> bool {
        self.0.must_drop_capabilities.load(Ordering::Acquire) && self.0.has_capabilities()
    }

    pub(crate) fn drop_capabilities(&self) {
        // A sandbox may refuse. The public `drop_capabilities` then finds this thread in `/proc`.
        let _ = capabilities::drop_all();
        self.0.has_capabilities.store(false, Ordering::Release);
    }
}

impl Drop for ThreadControl {
    fn drop(&mut self) {
        self.0.has_capabilities.store(false, Ordering::Release);
    }
}

impl Signals {
    fn new(wake: impl Fn() + Send + Sync + 'static) -> Arc<Self> {
        Arc::new(Self {
            owner: OwningProcess::current(),
            wake: Box::new(wake),
            must_stop: AtomicBool::new(false),
            must_drop_capabilities: AtomicBool::new(false),
            has_capabilities: AtomicBool::new(true),
        })
    }

    fn has_capabilities(&self) -> bool {
        self.has_capabilities.load(Ordering::Acquire)
    }

    fn ask_to_drop_capabilities(&self) {
        self.must_drop_capabilities.store(true, Ordering::Release);
        (self.wake)();
    }
}

/// Has every background thread of this process drop its capabilities, and waits for that.
pub(crate) fn drop_capabilities_of_all() {
    let privileged = mem::take(&mut *PRIVILEGED.lock());
    let mut asked = Vec::new();
    for signals in privileged.iter().filter_map(Weak::upgrade) {
        // A forked child has its parent's list, and none of the threads.
        if signals.owner.is_current() {
            signals.ask_to_drop_capabilities();
            asked.push(signals);
        }
    }
    let have_all_dropped = || !asked.iter().any(|signals| signals.has_capabilities());
    retry::until(DROP_PATIENCE, have_all_dropped, |&is_done| is_done);
}

#[cfg(test)]
mod tests {
    use super::*;

    const PATIENCE: Duration = Duration::from_secs(30);

    #[test]
    fn a_thread_has_no_capabilities_and_has_ended_when_its_handle_is_dropped() {
        let (waker, woken) = mpsc::channel();
        let (reporter, reports) = mpsc::channel();
        let wake = move || waker.send(()).unwrap();
        let thread = BackgroundThread::spawn("test", wake, move |control| {
            woken.recv().unwrap();
            let permitted = rustix::thread::capabilities(None).unwrap().permitted;
            reporter.send((control.must_stop(), permitted.is_empty())).unwrap();
        });
        drop(thread.unwrap());
        assert_eq!(reports.try_recv(), Ok((true, true)));
    }

    #[test]
    fn a_thread_can_drop_its_own_handle() {
        let (handle_sender, handles) = mpsc::channel::<BackgroundThread>();
        let (reporter, reports) = mpsc::channel();
        let work = move |control: &ThreadControl| {
            drop(handles.recv().unwrap());
            reporter.send(control.must_stop()).unwrap();
        };
        handle_sender.send(BackgroundThread::spawn("test", || {}, work).unwrap()).unwrap();
        assert_eq!(reports.recv_timeout(PATIENCE), Ok(true));
    }
}
