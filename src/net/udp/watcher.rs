//! The thread that looks after an endpoint, so that no call on a socket needs a timer.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak, mpsc};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use nix::sys::eventfd::EventFd;
use rustix::thread::{CapabilitySet, CapabilitySets, capabilities, set_capabilities};

use super::endpoint::Endpoint;
use crate::privilege::{self, Holder};

/// How often it looks unasked. The kernel does not announce a socket's options or a free interface.
const INTERVAL: Duration = Duration::from_secs(1);
/// How often a stalled TX ring is kicked.
const KICK_INTERVAL: Duration = Duration::from_millis(1);

/// The data of the thread's epoll events.
const NEWS: u64 = 0;
const STALL: u64 = 1;
const ERROR: u64 = 2;

/// Owns the thread. Dropping it stops the thread, and waits for it.
#[derive(Debug)]
pub(super) struct Watcher {
    stop: Arc<AtomicBool>,
    news: Arc<EventFd>,
    /// `None` only during the drop.
    thread: Option<JoinHandle<()>>,
    /// The id of the process that started the thread.
    process: u32,
}

impl Watcher {
    /// Starts the thread, which inherits the caller's network namespace and stays in it.
    pub(super) fn start(endpoint: &Arc<Endpoint>) -> io::Result<Self> {
        let events = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        // With edges, the two counters need never be read.
        let edge = |flags, data| EpollEvent::new(flags | EpollFlags::EPOLLET, data);
        events.add(&*endpoint.news, edge(EpollFlags::EPOLLIN, NEWS))?;
        events.add(&endpoint.stall.event, edge(EpollFlags::EPOLLIN, STALL))?;
        for socket in &endpoint.kernel.sockets {
            events.add(socket, edge(EpollFlags::EPOLLERR, ERROR))?;
        }
        let (stop, news) = (Arc::<AtomicBool>::default(), Arc::clone(&endpoint.news));
        let (stopped, holder) = (Arc::clone(&stop), Holder::new(Some(Arc::clone(&news))));
        let (endpoint, (starting, started)) = (Arc::clone(endpoint), mpsc::channel::<()>());
        let thread = thread::Builder::new().name("xskit-udp".to_owned()).spawn(move || {
            // It keeps its capabilities if it may have to open an interface later. Before Linux 5.19,
            // using a BPF map can need one too.
            let is_dropped = !endpoint.may_open_later()
                && drop_capabilities_if(|| endpoint.can_change_filters());
            let (holder, weak) = ((!is_dropped).then_some(holder), Arc::downgrade(&endpoint));
            drop((endpoint, starting));
            watch(&weak, &events, &stopped, holder);
        })?;
        let _ = started.recv();
        Ok(Self { stop, news, thread: Some(thread), process: std::process::id() })
    }
}

impl Drop for Watcher {
    fn drop(&mut self) {
        let Some(thread) = self.thread.take() else { return };
        // A forked child has no such thread.
        if self.process != std::process::id() {
            return std::mem::forget(thread);
        }
        self.stop.store(true, Ordering::Release);
        let _ = self.news.write(1);
        let _ = thread.join();
    }
}

/// Drops this thread's capabilities for good, if `works_without` says so while they are switched off.
fn drop_capabilities_if(works_without: impl FnOnce() -> bool) -> bool {
    let Ok(held) = capabilities(None) else { return false };
    let off = CapabilitySets { effective: CapabilitySet::empty(), ..held };
    let works = set_capabilities(None, off).is_ok() && works_without();
    // They come back on first, since emptying the bounding set takes `CAP_SETPCAP`.
    set_capabilities(None, held).is_ok() && works && privilege::drop_for_this_thread().is_ok()
}

/// The endpoint is held only for a turn, so that a forked child can close its copy.
fn watch(
    endpoint: &Weak<Endpoint>,
    events: &Epoll,
    stop: &AtomicBool,
    mut holder: Option<Arc<Holder>>,
) {
    let (mut found, mut last, mut pause) = ([EpollEvent::empty(); 8], Instant::now(), INTERVAL);
    loop {
        let timeout = EpollTimeout::try_from(pause).unwrap_or(EpollTimeout::ZERO);
        let count = events.wait(&mut found, timeout).unwrap_or(0);
        let has = |data| found[..count].iter().any(|event| event.data() == data);
        let Some(endpoint) = endpoint.upgrade().filter(|_| !stop.load(Ordering::Acquire)) else {
            return;
        };
        if let Some(_asked) = holder.take_if(|holder| holder.is_asked()) {
            let _ = privilege::drop_for_this_thread();
        }
        if has(ERROR) {
            endpoint.kernel.may_have_error.store(true, Ordering::Relaxed);
        }
        if has(NEWS) || last.elapsed() >= INTERVAL {
            endpoint.maintain();
            last = Instant::now();
        }
        // Cleared first, so that a sender which stalls meanwhile says so again.
        let lanes = endpoint.lanes.iter();
        let is_stalled = (endpoint.stall.is_set.swap(false, Ordering::Relaxed))
            && lanes.fold(false, |any, lane| any | lane.sender().go_on());
        endpoint.stall.is_set.fetch_or(is_stalled, Ordering::Relaxed);
        let until_next = INTERVAL.saturating_sub(last.elapsed());
        pause = if is_stalled { KICK_INTERVAL } else { until_next + KICK_INTERVAL };
    }
}
