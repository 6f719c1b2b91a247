//! The thread that looks after an endpoint, so that no call on a socket needs a timer.

use std::io;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use rustix::thread::{CapabilitySet, CapabilitySets, capabilities, set_capabilities};

use super::endpoint::LocalEndpoint;
use crate::sys::capabilities::keep_only;
use crate::sys::thread::{BackgroundThread, ThreadControl};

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
    _thread: BackgroundThread,
}

impl Watcher {
    /// Starts the thread, which inherits the caller's network namespace and stays in it.
    pub(super) fn start(endpoint: &Arc<LocalEndpoint>) -> io::Result<Self> {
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
        let news = Arc::clone(&endpoint.news);
        let wake = move || _ = news.write(1);
        let weak = Arc::downgrade(endpoint);
        let work = move |control: &ThreadControl| watch(&weak, &events, control);
        let endpoint = Arc::clone(endpoint);
        let prepare = move || drop_unneeded_capabilities(&endpoint);
        let thread = BackgroundThread::spawn_privileged("xskit-udp", wake, prepare, work)?;
        Ok(Self { _thread: thread })
    }
}

fn drop_unneeded_capabilities(endpoint: &LocalEndpoint) {
    // Opening an interface can take any of them.
    if endpoint.may_open_later() {
        return;
    }
    let needed = if endpoint.monitor.is_some() { NEEDED } else { CapabilitySet::empty() };
    // Before Linux 5.19, using a BPF map can need `CAP_SYS_ADMIN` too.
    if works_with(needed, || endpoint.can_change_filters()) {
        let _ = keep_only(needed);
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
fn watch(endpoint: &Weak<LocalEndpoint>, events: &Epoll, control: &ThreadControl) {
    let mut found = [EpollEvent::empty(); 8];
    // When the endpoint was last maintained, and when that is due again.
    let mut last = Instant::now();
    let mut next = last + INTERVAL;
    let mut pause = INTERVAL;
    loop {
        let timeout = EpollTimeout::try_from(pause).unwrap_or(EpollTimeout::ZERO);
        let count = events.wait(&mut found, timeout).unwrap_or(0);
        let has = |data| found[..count].iter().any(|event| event.data() == data);
        if control.must_stop() {
            return;
        }
        let Some(endpoint) = endpoint.upgrade() else { return };
        if control.must_drop_capabilities() {
            // A change that is not read now would count against the fast path for good.
            endpoint.follow_policy();
            if let Some(monitor) = &endpoint.monitor {
                monitor.lock().close_directories();
            }
            control.drop_capabilities();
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
        let is_stalled = resume_stalled_senders(&endpoint);
        let until_next = next.saturating_duration_since(Instant::now());
        pause = if is_stalled { KICK_INTERVAL } else { until_next + KICK_INTERVAL };
    }
}

/// Says whether any is still stalled.
fn resume_stalled_senders(endpoint: &LocalEndpoint) -> bool {
    // Cleared first, so that a sender which stalls meanwhile says so again.
    if !endpoint.stall.is_set.swap(false, Ordering::Relaxed) {
        return false;
    }
    let mut is_stalled = false;
    for lane in &endpoint.lanes {
        if lane.sender().go_on() {
            is_stalled = true;
        }
    }
    if is_stalled {
        endpoint.stall.is_set.store(true, Ordering::Relaxed);
    }
    is_stalled
}
