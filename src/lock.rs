//! A mutex under which none of the user's code runs.
//!
//! A waker or a `tracing` subscriber may call back into xskit, and would then wait for a lock that its
//! own thread holds. So while a thread holds any [`Lock`], such calls are put off until it holds none.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut, Range};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::task::Waker;

/// A batch of datagrams wakes no more tasks than this, so the data path does not allocate.
const INLINE_CALLS: usize = 264;

thread_local! {
    static LOCKS_HELD: Cell<u32> = const { Cell::new(0) };
    // Whether `CALLS` has any. Every unlock checks, so this is cheaper to reach.
    static HAS_CALLS: Cell<bool> = const { Cell::new(false) };
    // It is empty whenever no lock is held, so it needs no destructor.
    static CALLS: ManuallyDrop<RefCell<Calls>> = const { ManuallyDrop::new(RefCell::new(Calls::NONE)) };
}

/// Something that runs the user's code.
pub(crate) enum Call {
    Wake(Waker),
    /// Dropping a waker can drop its task.
    Drop(Waker),
    #[cfg(any(feature = "tracing", test))]
    Other(Box<dyn FnOnce()>),
}

/// The calls that have been put off, in order.
struct Calls {
    first: [Option<Call>; INLINE_CALLS],
    /// The places in `first` that have a call.
    waiting: Range<usize>,
    further: VecDeque<Call>,
}

impl Calls {
    const NONE: Self = Self { first: [const { None }; _], waiting: 0..0, further: VecDeque::new() };

    fn push(&mut self, call: Call) {
        if let Some(place) = self.first.get_mut(self.waiting.end) {
            *place = Some(call);
            self.waiting.end += 1;
        } else {
            self.further.push_back(call);
        }
    }

    fn pop(&mut self) -> Option<Call> {
        if let Some(index) = self.waiting.next() {
            return self.first[index].take();
        }
        let call = self.further.pop_front();
        if call.is_none() {
            self.waiting = 0..0;
            self.further.shrink_to_fit();
        }
        call
    }
}

impl Call {
    /// Runs it now, or else when this thread has released its last lock.
    pub(crate) fn run_unlocked(self) {
        if LOCKS_HELD.get() == 0 {
            self.run();
            return;
        }
        HAS_CALLS.set(true);
        CALLS.with(|calls| calls.borrow_mut().push(self));
    }

    fn run(self) {
        match self {
            Self::Wake(waker) => waker.wake(),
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

    /// For a forked child, where a thread that is gone may hold the lock.
    #[cfg(feature = "udp")]
    pub(crate) fn try_lock(&self) -> Option<Guard<'_, T>> {
        let inner = self.0.try_lock().ok()?;
        LOCKS_HELD.set(LOCKS_HELD.get() + 1);
        Some(Guard { inner, _held: Held })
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

#[inline(never)]
fn run_calls() {
    HAS_CALLS.set(false);
    // A call may take a lock and put off more, so none runs while the list is borrowed.
    while let Some(call) = CALLS.with(|calls| calls.borrow_mut().pop()) {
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
