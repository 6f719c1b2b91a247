//! A mutex under which none of the user's code runs.
//!
//! A waker or a `tracing` subscriber may call back into xskit, and would then wait for a lock that its
//! own thread holds. So while a thread holds any [`Lock`], such calls are put off until it holds none.

use std::cell::{Cell, RefCell};
use std::mem::{self, ManuallyDrop};
use std::ops::{Deref, DerefMut};
use std::sync::{Mutex, MutexGuard, PoisonError};
#[cfg(feature = "udp")]
use std::task::Waker;

/// The data path puts off fewer calls than this at a time, and so does not allocate.
const INLINE_CALLS: usize = 8;

thread_local! {
    static LOCKS_HELD: Cell<u32> = const { Cell::new(0) };
    // Whether `CALLS` has any. Every unlock checks, so this is cheaper to reach.
    static HAS_CALLS: Cell<bool> = const { Cell::new(false) };
    // It is empty whenever no lock is held, so it needs no destructor.
    static CALLS: ManuallyDrop<RefCell<Calls>> = const { ManuallyDrop::new(RefCell::new(Calls::NONE)) };
}

/// Something that runs the user's code.
pub(crate) enum Call {
    #[cfg(feature = "udp")]
    Wake(Waker),
    /// Dropping a waker can drop its task.
    #[cfg(feature = "udp")]
    Drop(Waker),
    #[cfg(any(feature = "tracing", test))]
    Other(Box<dyn FnOnce()>),
}

/// The calls that have been put off, in order.
struct Calls {
    first: [Option<Call>; INLINE_CALLS],
    further: Vec<Call>,
}

impl Calls {
    const NONE: Self = Self { first: [const { None }; _], further: Vec::new() };
}

#[cfg(any(feature = "udp", feature = "tracing", test))]
#[inline]
pub(crate) fn is_any_held() -> bool {
    LOCKS_HELD.get() > 0
}

impl Call {
    /// Runs it now, or else when this thread has released its last lock.
    #[cfg(any(feature = "udp", feature = "tracing", test))]
    pub(crate) fn run_unlocked(self) {
        if !is_any_held() {
            self.run();
            return;
        }
        HAS_CALLS.set(true);
        CALLS.with(|calls| {
            let Calls { first, further } = &mut *calls.borrow_mut();
            // A task need be woken only once, and a repeat would use up a place.
            #[cfg(feature = "udp")]
            if first.iter().flatten().any(|earlier| earlier.wakes_same_as(&self)) {
                return;
            }
            match first.iter_mut().find(|place| place.is_none()) {
                Some(place) => *place = Some(self),
                None => further.push(self),
            }
        });
    }

    #[cfg(feature = "udp")]
    fn wakes_same_as(&self, other: &Self) -> bool {
        matches!((self, other), (Self::Wake(one), Self::Wake(other)) if one.will_wake(other))
    }

    fn run(self) {
        match self {
            #[cfg(feature = "udp")]
            Self::Wake(waker) => waker.wake(),
            #[cfg(feature = "udp")]
            Self::Drop(waker) => drop(waker),
            #[cfg(any(feature = "tracing", test))]
            Self::Other(call) => call(),
        }
    }
}

/// A panic does not poison it.
#[derive(Debug, Default)]
pub(crate) struct Lock<T>(Mutex<T>);

pub(crate) struct Guard<'a, T> {
    /// First, so that it is released before the calls run.
    inner: MutexGuard<'a, T>,
    _held: Held,
}

/// Counts as one of the thread's locks.
struct Held;

impl<T> Lock<T> {
    pub(crate) const fn new(value: T) -> Self {
        Self(Mutex::new(value))
    }

    #[inline]
    pub(crate) fn lock(&self) -> Guard<'_, T> {
        let inner = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        LOCKS_HELD.set(LOCKS_HELD.get() + 1);
        Guard { inner, _held: Held }
    }
}

impl Drop for Held {
    #[inline]
    fn drop(&mut self) {
        let left = LOCKS_HELD.get() - 1;
        LOCKS_HELD.set(left);
        if left == 0 && HAS_CALLS.get() {
            run_calls();
        }
    }
}

#[cold]
fn run_calls() {
    HAS_CALLS.set(false);
    let calls = CALLS.with(|calls| mem::replace(&mut *calls.borrow_mut(), Calls::NONE));
    for call in calls.first.into_iter().flatten().chain(calls.further) {
        call.run();
    }
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.inner
    }
}

impl<T> DerefMut for Guard<'_, T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        &mut self.inner
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn calls_run_in_order_after_the_last_lock_and_may_take_it_again() {
        static LOG: Lock<Vec<usize>> = Lock::new(Vec::new());
        let other = Lock::new(());
        let log = LOG.lock();
        let inner = other.lock();
        for number in 0..2 * INLINE_CALLS {
            Call::Other(Box::new(move || LOG.lock().push(number))).run_unlocked();
        }
        drop(inner);
        assert!(log.is_empty());
        drop(log);
        assert_eq!(*LOG.lock(), Vec::from_iter(0..2 * INLINE_CALLS));
    }
}
