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

/// How often it looks unasked. The kernel does not announce a socket's options, a free interface, or a
/// rule of legacy iptables, and each is to be followed within a second.
const INTERVAL: Duration = Duration::from_millis(500);
/// The least time between two looks for changes of the host's policy, which come in bursts.
const POLICY_PAUSE: Duration = Duration::from_millis(20);
/// What reading the host's policy and compiling a filter take.
const NEEDED: CapabilitySet = CapabilitySet::NET_ADMIN.union(CapabilitySet::BPF);
/// How often a stalled TX ring is kicked.
const KICK_INTERVAL: Duration = Duration::from_millis(1);

/// The data of the thread's epoll events.
const NEWS: u64 = 0;
const STALL: u64 = 1;
const ERROR: u64 = 2;
const POLICY: u64 = 3;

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
        if let Some(monitor) = &endpoint.monitor {
            for descriptor in monitor.lock().descriptors() {
                events.add(descriptor, edge(EpollFlags::EPOLLIN, POLICY))?;
            }
        }
        let (stop, news) = (Arc::<AtomicBool>::default(), Arc::clone(&endpoint.news));
        let (stopped, holder) = (Arc::clone(&stop), Holder::new(Some(Arc::clone(&news))));
        let (endpoint, (starting, started)) = (Arc::clone(endpoint), mpsc::channel::<()>());
        let thread = thread::Builder::new().name("xskit-udp".to_owned()).spawn(move || {
            // It keeps all its capabilities if it may have to open an interface later. Before Linux 5.19,
            // using a BPF map can need `CAP_SYS_ADMIN`.
            let needed = if endpoint.monitor.is_some() { NEEDED } else { CapabilitySet::empty() };
            if !endpoint.may_open_later() && works_with(needed, || endpoint.can_change_filters()) {
                let _ = privilege::keep_for_this_thread(needed);
            }
            let weak = Arc::downgrade(&endpoint);
            drop((endpoint, starting));
            watch(&weak, &events, &stopped, Some(holder));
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

/// What `trial` says while this thread has only the capabilities in `kept` switched on.
fn works_with(kept: CapabilitySet, trial: impl FnOnce() -> bool) -> bool {
    let Ok(held) = capabilities(None) else { return false };
    let fewer = CapabilitySets { effective: held.effective & kept, ..held };
    let works = set_capabilities(None, fewer).is_ok() && trial();
    // They come back on, since emptying the bounding set takes `CAP_SETPCAP`.
    set_capabilities(None, held).is_ok() && works
}

/// The endpoint is held only for a turn, so that a forked child can close its copy.
fn watch(
    endpoint: &Weak<Endpoint>,
    events: &Epoll,
    stop: &AtomicBool,
    mut holder: Option<Arc<Holder>>,
) {
    let mut found = [EpollEvent::empty(); 8];
    let mut last = Instant::now();
    let mut next = last + INTERVAL;
    let mut pause = INTERVAL;
    loop {
        let timeout = EpollTimeout::try_from(pause).unwrap_or(EpollTimeout::ZERO);
        let count = events.wait(&mut found, timeout).unwrap_or(0);
        let has = |data| found[..count].iter().any(|event| event.data() == data);
        let Some(endpoint) = endpoint.upgrade().filter(|_| !stop.load(Ordering::Acquire)) else {
            return;
        };
        if let Some(_asked) = holder.take_if(|holder| holder.is_asked()) {
            // A change that is not read now would count against the fast path for good.
            endpoint.follow_policy();
            if let Some(monitor) = &endpoint.monitor {
                monitor.lock().close_directories();
            }
            let _ = privilege::drop_for_this_thread();
        }
        if has(ERROR) {
            endpoint.kernel.may_have_error.store(true, Ordering::Relaxed);
        }
        if has(POLICY) {
            next = next.min(last + POLICY_PAUSE);
        }
        if has(NEWS) || next <= Instant::now() {
            endpoint.maintain();
            last = Instant::now();
            next = last + INTERVAL;
        }
        // Cleared first, so that a sender which stalls meanwhile says so again.
        let lanes = endpoint.lanes.iter();
        let is_stalled = (endpoint.stall.is_set.swap(false, Ordering::Relaxed))
            && lanes.fold(false, |any, lane| any | lane.sender().go_on());
        endpoint.stall.is_set.fetch_or(is_stalled, Ordering::Relaxed);
        let until_next = next.saturating_duration_since(Instant::now());
        pause = if is_stalled { KICK_INTERVAL } else { until_next + KICK_INTERVAL };
    }
}
