//! What a server under a bench is told, and how it learns that it should stop.

use std::future::poll_fn;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};
use std::task::{Poll, Waker};

use crate::diagnostics::Counters;
use crate::executor::{Executor, Handle};

/// What [`Bench::run_server`](super::Bench::run_server) gives its server.
#[derive(Debug)]
pub struct ServerContext {
    interface: String,
    address: SocketAddr,
    core: usize,
    counters: OnceLock<Counters>,
    is_stopping: AtomicBool,
    waiters: Mutex<StopWaiters>,
}

#[derive(Debug, Default)]
struct StopWaiters {
    executors: Vec<Handle>,
    tasks: Vec<Waker>,
}

impl ServerContext {
    pub(super) fn new(interface: &str, address: SocketAddr, core: usize) -> Self {
        Self {
            interface: interface.to_owned(),
            address,
            core,
            counters: OnceLock::new(),
            is_stopping: AtomicBool::new(false),
            waiters: Mutex::default(),
        }
    }

    /// The interface on which the traffic arrives.
    pub fn interface(&self) -> &str {
        &self.interface
    }

    /// The destination of the traffic's first packet. If that is untagged UDP to one host, the interface has
    /// this address and a default route.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Starts the traffic. The bench counts the server's packets with `counters`.
    pub fn ready(&self, counters: Counters) {
        // A second call has nothing left to start.
        let _ = self.counters.set(counters);
    }

    /// Whether the bench is over, so that the server should return.
    pub fn is_stopping(&self) -> bool {
        self.is_stopping.load(Ordering::Relaxed)
    }

    /// Completes when the bench is over, on any runtime.
    pub async fn stopped(&self) {
        poll_fn(|cx| {
            let waker = cx.waker().clone();
            let mut waiters = self.waiters();
            if self.is_stopping() {
                return Poll::Ready(());
            }
            if !waiters.tasks.iter().any(|known| known.will_wake(&waker)) {
                waiters.tasks.push(waker);
            }
            Poll::Pending
        })
        .await;
    }

    /// An executor on the server's core, which stops when the bench is over.
    pub fn executor(&self) -> Executor {
        let executor = Executor::new().cores([self.core]);
        self.waiters().executors.push(executor.handle());
        if self.is_stopping() {
            executor.handle().stop();
        }
        executor
    }

    pub(super) fn counters(&self) -> Option<&Counters> {
        self.counters.get()
    }

    pub(super) fn stop(&self) {
        self.is_stopping.store(true, Ordering::Relaxed);
        let waiters = std::mem::take(&mut *self.waiters());
        for executor in waiters.executors {
            executor.stop();
        }
        for task in waiters.tasks {
            task.wake();
        }
    }

    fn waiters(&self) -> MutexGuard<'_, StopWaiters> {
        self.waiters.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
