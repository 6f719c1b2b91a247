//! Something that sockets share, and that closes in the background a moment after the last has gone.
//!
//! A client may bind for each query. Opening an interface for each would take milliseconds, and reset many NICs.

use std::ops::Deref;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::lock::Lock;
use crate::retry;
use crate::sys::closing::{self, Closer};
use crate::sys::process::network_namespace;

pub(crate) const LINGER: Duration = Duration::from_millis(250);
/// How long a close waits for calls and threads that are still using the value. After that, the last of them
/// drops it.
const RELEASE_WAIT: Duration = Duration::from_secs(2);

pub(crate) trait Leased: Send + Sync + 'static {
    /// Whether this process is a forked child of the one that made it.
    fn is_inherited(&self) -> bool;

    /// Has whatever holds on to it let go.
    fn release(&self) {}
}

#[derive(Debug)]
pub(crate) struct Lingering<T> {
    state: Lock<State<T>>,
    linger: Duration,
    namespace: Option<u64>,
}

#[derive(Debug)]
struct State<T> {
    /// `None` once it has begun to close.
    value: Option<Arc<T>>,
    is_closed: bool,
    leases: usize,
    /// When `leases` last fell to 0.
    idle_since: Instant,
    has_closer: bool,
}

/// Keeps a [`Lingering`] value open.
#[derive(Debug)]
pub(crate) struct Lease<T: Leased> {
    value: Arc<T>,
    /// `None` once the lease has been given back.
    owner: Option<Arc<Lingering<T>>>,
}

impl<T: Leased> Lingering<T> {
    /// For a value of this thread's network namespace.
    pub(crate) fn new(value: Arc<T>, linger: Duration) -> (Arc<Self>, Lease<T>) {
        let state = State {
            value: Some(Arc::clone(&value)),
            is_closed: false,
            leases: 1,
            idle_since: Instant::now(),
            has_closer: false,
        };
        let owner =
            Arc::new(Self { state: Lock::new(state), linger, namespace: network_namespace() });
        (Arc::clone(&owner), Lease { value, owner: Some(owner) })
    }

    /// The value, for a moment.
    pub(crate) fn get(&self) -> Option<Arc<T>> {
        self.state.lock().value.clone()
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.state.lock().is_closed
    }

    /// A lease, if the value is open and `accepts` agrees. That is told for how long there has been none.
    pub(crate) fn lease(
        self: &Arc<Self>,
        accepts: impl FnOnce(&T, Option<Duration>) -> bool,
    ) -> Option<Lease<T>> {
        let mut state = self.state.lock();
        let value = state.value.clone()?;
        let idle_time = if state.leases == 0 { Some(state.idle_since.elapsed()) } else { None };
        if !accepts(&value, idle_time) {
            return None;
        }
        state.leases += 1;
        Some(Lease { value, owner: Some(Arc::clone(self)) })
    }

    /// Closes it on this thread, if there is no lease.
    pub(crate) fn close_if_idle(&self) {
        let mut state = self.state.lock();
        let value = if state.leases == 0 { state.value.take() } else { None };
        drop(state);
        if let Some(value) = value {
            self.close(value);
        }
    }

    fn close(&self, value: Arc<T>) {
        value.release();
        retry::until(RELEASE_WAIT, || Arc::strong_count(&value), |&count| count == 1);
        drop(value);
        self.state.lock().is_closed = true;
    }

    fn close_when_idle(&self, closer: &Closer) {
        loop {
            let mut state = self.state.lock();
            if state.leases > 0 {
                state.has_closer = false;
                return;
            }
            let left = self.linger.saturating_sub(state.idle_since.elapsed());
            if left.is_zero() || closer.must_hurry() {
                let value = state.value.take();
                drop(state);
                if let Some(value) = value {
                    self.close(value);
                }
                return;
            }
            drop(state);
            closer.sleep(left);
        }
    }
}

impl<T: Leased> Lease<T> {
    pub(crate) fn share(&self) -> Arc<T> {
        Arc::clone(&self.value)
    }

    /// Gives it back, and closes the value on this thread if it was the last. It says whether others are left.
    pub(crate) fn close_now(mut self) -> bool {
        let Some(owner) = self.owner.take() else { return false };
        drop(self);
        owner.state.lock().leases -= 1;
        owner.close_if_idle();
        owner.get().is_some()
    }
}

impl<T: Leased> Deref for Lease<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T: Leased> Drop for Lease<T> {
    fn drop(&mut self) {
        let Some(owner) = self.owner.take() else { return };
        if self.value.is_inherited() {
            // The child's descriptors would keep the parent's interface open.
            if let Some(mut state) = owner.state.try_lock() {
                state.leases -= 1;
                if state.leases == 0 {
                    state.value = None;
                }
            }
            return;
        }
        let mut state = owner.state.lock();
        state.leases -= 1;
        if state.leases > 0 {
            return;
        }
        state.idle_since = Instant::now();
        if !std::mem::replace(&mut state.has_closer, true) {
            drop(state);
            closing::in_background(owner.namespace, move |closer| owner.close_when_idle(closer));
        }
    }
}
