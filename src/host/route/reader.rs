//! Sharing one copy, and its threads, within a process and a network namespace.

#[cfg(feature = "udp")]
use std::sync::Mutex;
use std::sync::atomic::Ordering;
use std::sync::{Arc, OnceLock, mpsc};
use std::{fmt, io, mem};

use left_right::{ReadGuard, ReadHandle, ReadHandleFactory};

use super::flow::{Flow, Hop};
use super::follower::{Follower, FollowerRequests};
use super::raw::RawSockets;
#[cfg(feature = "udp")]
use super::router::Resolver;
use super::tables::RoutingTables;
use crate::error::{Error, Result};
use crate::sys::process::PerNamespace;
use crate::sys::thread::BackgroundThread;

pub(super) const OPERATION: &str = "read the routing tables";

static COPIES: PerNamespace<SharedTables> = PerNamespace::new();

/// What the readers of one copy share.
pub(super) struct SharedTables {
    /// It runs the follower. As the first field, it has ended before the others are dropped.
    thread: BackgroundThread,
    tables: ReadHandleFactory<RoutingTables>,
    pub(super) requests: Arc<FollowerRequests>,
    /// For asking the kernel about packets that have come in, while the copy is in doubt.
    #[cfg(feature = "udp")]
    pub(super) arrival_resolver: Mutex<Resolver>,
    /// For asking the kernel about the datagrams that sockets send.
    #[cfg(feature = "udp")]
    pub(super) departure_resolver: Mutex<Resolver>,
    pub(super) hears_icmp: bool,
    /// Set by the first `Router` that may open them. UDP sockets have no use for them.
    pub(super) raw_sockets: OnceLock<RawSockets>,
}

impl SharedTables {
    /// Reads the tables of this thread's network namespace, and starts the thread that follows them.
    fn start() -> io::Result<Self> {
        #[cfg(feature = "udp")]
        let arrival_resolver = Mutex::new(Resolver::new()?);
        #[cfg(feature = "udp")]
        let departure_resolver = Mutex::new(Resolver::new()?);
        let follower = Follower::new()?;
        let tables = follower.tables.factory();
        let hears_icmp = follower.exceptions.hears_icmp();
        let requests = Arc::clone(&follower.requests);
        let wake = {
            let requests = Arc::clone(&requests);
            move || requests.wake()
        };
        let thread =
            BackgroundThread::spawn("xskit-routes", wake, |control| follower.run(control))?;
        Ok(Self {
            thread,
            tables,
            requests,
            #[cfg(feature = "udp")]
            arrival_resolver,
            #[cfg(feature = "udp")]
            departure_resolver,
            hears_icmp,
            raw_sockets: OnceLock::new(),
        })
    }

    /// Whether this process is a forked child, which has the copy but not its threads.
    pub(super) fn is_inherited(&self) -> bool {
        self.thread.is_inherited()
    }
}

/// One thread's handle on the copy.
pub(crate) struct RouteReader {
    /// `None` only during the drop.
    handle: Option<ReadHandle<RoutingTables>>,
    pub(super) shared: Arc<SharedTables>,
}

impl RouteReader {
    /// For this thread's network namespace. The first reader there waits until the tables have been read.
    pub(crate) fn new() -> Result<Self> {
        let shared = COPIES
            .get_or_start(SharedTables::start)
            .map_err(|error| Error::io(OPERATION, &error))?;
        Ok(Self { handle: Some(shared.tables.handle()), shared })
    }

    /// The thread publishes nothing further while this is held, so hold it for one call at most.
    #[inline]
    pub(crate) fn tables(&self) -> ReadGuard<'_, RoutingTables> {
        self.handle.as_ref().and_then(ReadHandle::enter).expect("the thread outlives its readers")
    }

    /// Waits until the copy has every change that the kernel made before this call.
    pub(crate) fn refresh(&self) {
        if self.shared.is_inherited() {
            return;
        }
        let (done_sender, done) = mpsc::channel();
        self.shared.requests.refreshes().push(done_sender);
        self.shared.requests.wake();
        let _ = done.recv();
    }

    /// Has the kernel resolve or confirm a neighbour soon. Only the first of a run costs a system call.
    #[cold]
    pub(super) fn solicit(&self, flow: &Flow, hop: &Hop) {
        let requests = &self.shared.requests;
        let is_queued = requests.to_solicit.push((*flow, *hop)).is_ok();
        if is_queued && !requests.is_soliciting.swap(true, Ordering::SeqCst) {
            requests.wake();
        }
    }
}

impl Clone for RouteReader {
    fn clone(&self) -> Self {
        Self { handle: self.handle.clone(), shared: Arc::clone(&self.shared) }
    }
}

impl Drop for RouteReader {
    fn drop(&mut self) {
        // Dropping the handle takes a lock, which in a forked child a thread that is gone may hold.
        if self.shared.is_inherited() {
            mem::forget(self.handle.take());
        }
    }
}

impl fmt::Debug for RouteReader {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RouteReader").finish_non_exhaustive()
    }
}
