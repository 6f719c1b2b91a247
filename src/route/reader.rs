//! Sharing one copy, and its threads, within a process and a network namespace.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex, PoisonError, Weak, mpsc};
use std::thread::JoinHandle;
use std::{fmt, mem};

use left_right::{ReadGuard, ReadHandle, ReadHandleFactory};
use nix::sys::eventfd::EventFd;

use super::flow::{Flow, Hop, NoRoute};
use super::follower::{Follower, Requests};
use super::host::Link;
use super::lookups::Lookups;
use super::tables::Tables;
use crate::error::{Error, Result};
use crate::privilege;
use crate::sys::process;

pub(super) const OPERATION: &str = "read the routing tables";

/// By process and network namespace. A forked child has its parent's entries, but not their threads.
type Registry = BTreeMap<(u32, u64), Weak<Shared>>;
static RUNNING: Mutex<Registry> = Mutex::new(BTreeMap::new());

/// Dropping it stops the thread, and waits for it.
struct Shared {
    tables: ReadHandleFactory<Tables>,
    requests: Arc<Requests>,
    /// For asking the kernel about packets that have come in, while the copy is in doubt.
    arrivals: Mutex<Lookups>,
    /// `None` only during the drop.
    thread: Option<JoinHandle<()>>,
    process: u32,
    hears_icmp: bool,
}

impl Shared {
    /// The thread inherits the caller's network namespace, and stays in it.
    fn start() -> std::io::Result<Self> {
        let arrivals = Mutex::new(Lookups::new()?);
        let follower = Follower::new()?;
        Ok(Self {
            tables: follower.tables.factory(),
            requests: Arc::clone(&follower.requests),
            arrivals,
            process: std::process::id(),
            hears_icmp: follower.exceptions.hears_icmp(),
            thread: Some(privilege::spawn_powerless("xskit-routes", move || follower.run())?),
        })
    }

    fn is_inherited(&self) -> bool {
        self.process != std::process::id()
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        let Some(thread) = self.thread.take() else { return };
        if self.is_inherited() {
            return mem::forget(thread);
        }
        self.requests.stop.store(true, Ordering::Release);
        let _ = self.requests.wakeup.write(1);
        let _ = thread.join();
    }
}

/// One thread's way into the copy.
pub(crate) struct Reader {
    /// `None` only during the drop.
    handle: Option<ReadHandle<Tables>>,
    shared: Arc<Shared>,
}

impl Reader {
    /// For this thread's network namespace. The first reads its tables.
    pub(crate) fn new() -> Result<Self> {
        let mut running = RUNNING.lock().unwrap_or_else(PoisonError::into_inner);
        running.retain(|_, shared| shared.strong_count() > 0);
        let key = process::network_namespace().map(|namespace| (std::process::id(), namespace));
        let shared = match key.and_then(|key| running.get(&key)?.upgrade()) {
            Some(shared) => shared,
            None => Arc::new(Shared::start().map_err(|error| Error::io(OPERATION, &error))?),
        };
        running.extend(key.map(|key| (key, Arc::downgrade(&shared))));
        Ok(Self { handle: Some(shared.tables.handle()), shared })
    }

    /// The thread publishes nothing further while this is held, so hold it for one call at most.
    #[inline]
    pub(crate) fn tables(&self) -> ReadGuard<'_, Tables> {
        self.handle.as_ref().and_then(ReadHandle::enter).expect("the thread outlives its readers")
    }

    /// Waits until the copy has every change that the kernel made before this call.
    pub(crate) fn refresh(&self) {
        if !self.shared.is_inherited() {
            let ((refreshing, refreshed), requests) = (mpsc::channel(), &self.shared.requests);
            requests.refreshes.lock().unwrap_or_else(PoisonError::into_inner).push(refreshing);
            let _ = requests.wakeup.write(1);
            let _ = refreshed.recv();
        }
    }

    /// Has `event` written whenever links, addresses, rules or the local table have changed.
    pub(crate) fn subscribe(&self, event: &Arc<EventFd>) {
        let subscribers = &self.shared.requests.subscribers;
        let mut all = subscribers.lock().unwrap_or_else(PoisonError::into_inner);
        all.retain(|other| other.strong_count() > 0 && other.as_ptr() != Arc::as_ptr(event));
        all.push(Arc::downgrade(event));
    }

    /// Whether the kernel would refuse a packet of `arrival`, which a filter made from the copy has let in
    /// on `link`. That link is from [`Tables::link_that_may_refuse`].
    #[inline]
    pub(crate) fn refuses(&self, tables: &Tables, link: &Link, arrival: &Flow) -> bool {
        tables.refuses(link, arrival).unwrap_or_else(|| self.kernel_refuses(tables, arrival))
    }

    #[cold]
    fn kernel_refuses(&self, tables: &Tables, arrival: &Flow) -> bool {
        if self.shared.is_inherited() {
            return false;
        }
        let mut lookups = self.shared.arrivals.lock().unwrap_or_else(PoisonError::into_inner);
        // A next hop means that the packet is not for this host.
        matches!(lookups.ask(tables, arrival, usize::MAX), Ok(_) | Err(NoRoute::Unreachable))
    }

    pub(super) fn hears_icmp(&self) -> bool {
        self.shared.hears_icmp
    }

    /// Has the kernel resolve or confirm a neighbour soon. Only the first of a run costs a system call.
    #[cold]
    pub(super) fn solicit(&self, flow: &Flow, hop: &Hop) {
        let Requests { to_solicit, is_soliciting, wakeup, .. } = &*self.shared.requests;
        if to_solicit.push((*flow, *hop)).is_ok() && !is_soliciting.swap(true, Ordering::SeqCst) {
            let _ = wakeup.write(1);
        }
    }
}

impl Clone for Reader {
    fn clone(&self) -> Self {
        Self { handle: self.handle.clone(), shared: Arc::clone(&self.shared) }
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        // Dropping it takes a lock, which in a forked child a thread that is gone may hold.
        if self.shared.is_inherited() {
            mem::forget(self.handle.take());
        }
    }
}

impl fmt::Debug for Reader {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reader").finish_non_exhaustive()
    }
}
