//! What the pool is built on, as loom types.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

pub use loom::sync::atomic::{AtomicU32, AtomicUsize};

const MOST_PUSHES: usize = 16;

/// Orders a push before the pop of that same item, and nothing else. Crossbeam's queue gives at
/// least this, while a loom `Mutex` would order every call and hide mistakes.
///
/// Loom runs all its threads on one, and switches only at its own types, so the cells are safe.
pub struct ArrayQueue<T> {
    capacity: usize,
    items: RefCell<VecDeque<(usize, T)>>,
    pushes: Cell<usize>,
    /// One for each push, to carry its ordering.
    stamps: [AtomicU32; MOST_PUSHES],
    /// Every call touches this, so that loom tries the calls in every order.
    turn: AtomicU32,
}

impl<T> ArrayQueue<T> {
    pub fn new(capacity: usize) -> Self {
        Self {
            capacity,
            items: RefCell::default(),
            pushes: Cell::new(0),
            stamps: Default::default(),
            turn: AtomicU32::new(0),
        }
    }

    pub fn push(&self, item: T) -> Result<(), T> {
        let stamp = self.pushes.replace(self.pushes.get() + 1);
        self.stamps[stamp].store(1, Release);
        self.turn.fetch_add(1, Relaxed);
        let mut items = self.items.borrow_mut();
        if items.len() == self.capacity {
            return Err(item);
        }
        items.push_back((stamp, item));
        Ok(())
    }

    pub fn pop(&self) -> Option<T> {
        self.turn.fetch_add(1, Relaxed);
        let (stamp, item) = self.items.borrow_mut().pop_front()?;
        // A plain load could see the value from before the push.
        assert_eq!(self.stamps[stamp].swap(0, Acquire), 1);
        Some(item)
    }
}
