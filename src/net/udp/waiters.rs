//! One waker that stands for every task or thread that waits for the same thing.

use std::mem;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Wake, Waker};

use slab::Slab;

use crate::lock::{self, Call, Lock};

/// A runtime keeps only the latest waker, but any number of tasks may use a socket. So it gets this
/// one, which wakes them all.
#[derive(Debug)]
pub(super) struct Waiters {
    pub(super) wake_all: Waker,
    shared: Arc<WakeAll>,
}

#[derive(Debug, Default)]
struct WakeAll {
    /// A hint, so that waking nobody takes no lock.
    has_any: AtomicBool,
    table: Lock<WakerTable>,
}

#[derive(Debug)]
struct WakerTable {
    wakers: Slab<Waker>,
    /// Takes the place of `wakers` while those are woken, so that neither is allocated again.
    spare: Slab<Waker>,
    /// Counts the times that all were woken, each of which ends every [`WakerKey`].
    round: u64,
    /// Of the latest `poll_` call.
    polled: Option<WakerKey>,
}

#[derive(Clone, Copy, Debug)]
struct WakerKey {
    round: u64,
    key: usize,
}

/// One call's place among the waiters, which it leaves when this is dropped.
#[derive(Debug)]
pub(in crate::net) struct Ticket<'a> {
    waiters: &'a Waiters,
    place: Option<WakerKey>,
    /// A `poll_` call has nowhere to keep a ticket, so those share one place, as in tokio.
    is_for_poll: bool,
}

impl Default for WakerTable {
    fn default() -> Self {
        Self {
            wakers: Slab::with_capacity(4),
            spare: Slab::with_capacity(4),
            round: 0,
            polled: None,
        }
    }
}

impl WakerTable {
    fn remove(&mut self, place: Option<WakerKey>) {
        let place = place.filter(|place| place.round == self.round);
        if let Some(waker) = place.and_then(|place| self.wakers.try_remove(place.key)) {
            Call::Drop(waker).run_unlocked();
        }
    }
}

impl Waiters {
    pub(super) fn new() -> Self {
        let shared = Arc::<WakeAll>::default();
        Self { wake_all: Arc::clone(&shared).into(), shared }
    }

    #[inline]
    pub(super) fn ticket(&self) -> Ticket<'_> {
        Ticket { waiters: self, place: None, is_for_poll: false }
    }

    #[inline]
    pub(super) fn for_poll(&self) -> Ticket<'_> {
        Ticket { waiters: self, place: None, is_for_poll: true }
    }

    /// For a caller that holds a lock which the waiters held when they entered. They are woken once it
    /// holds none.
    #[inline]
    pub(super) fn wake_any(&self) {
        if self.shared.has_any.load(Ordering::Relaxed) {
            self.wake_all.wake_by_ref();
        }
    }
}

impl Ticket<'_> {
    pub(super) fn enter(&mut self, waker: &Waker) {
        let shared = &self.waiters.shared;
        let waker = waker.clone();
        let mut table = shared.table.lock();
        let earlier = if self.is_for_poll { table.polled } else { self.place };
        table.remove(earlier);
        let place = Some(WakerKey { round: table.round, key: table.wakers.insert(waker) });
        if self.is_for_poll {
            table.polled = place;
        } else {
            self.place = place;
        }
        shared.has_any.store(true, Ordering::Relaxed);
    }

    #[inline]
    pub(super) fn leave(&mut self) {
        if self.place.is_some() {
            let mut table = self.waiters.shared.table.lock();
            table.remove(self.place.take());
            self.waiters.shared.has_any.store(!table.wakers.is_empty(), Ordering::Relaxed);
        }
    }
}

impl Drop for Ticket<'_> {
    #[inline]
    fn drop(&mut self) {
        self.leave();
    }
}

impl Wake for WakeAll {
    fn wake(self: Arc<Self>) {
        if lock::is_any_held() {
            return Call::Wake(self.into()).run_unlocked();
        }
        let mut table = self.table.lock();
        let spare = mem::take(&mut table.spare);
        let mut wakers = mem::replace(&mut table.wakers, spare);
        table.round += 1;
        self.has_any.store(false, Ordering::Relaxed);
        // A waker can run any code, even `enter`.
        drop(table);
        for waker in wakers.drain() {
            waker.wake();
        }
        self.table.lock().spare = wakers;
    }
}
