//! Ring memory in which loom sees every access.

use std::cell::UnsafeCell;
use std::slice;
use std::sync::Arc;

use loom::sync::atomic::AtomicU32;

/// A number in ordinary memory. Loom fails the test if a write is unordered with another access.
#[derive(Debug, Default)]
pub struct Tracked(loom::cell::UnsafeCell<u32>);

// SAFETY: loom runs one thread at a time, and panics before an access that would race.
unsafe impl Sync for Tracked {}

impl Tracked {
    pub fn get(&self) -> u32 {
        // SAFETY: as for `Sync`.
        self.0.with(|value| unsafe { *value })
    }

    pub fn set(&self, new: u32) {
        // SAFETY: as for `Sync`.
        self.0.with_mut(|value| unsafe { *value = new });
    }
}

/// What a slot holds. The slot itself is tracked, so an access counts when a slice is made and
/// again whenever the slice is used, however much later that is.
pub trait Plain: Default {
    fn tracked(&self) -> &Tracked;
}

impl Plain for Tracked {
    fn tracked(&self) -> &Tracked {
        self
    }
}

#[derive(Debug)]
struct RingParts<T> {
    producer: AtomicU32,
    consumer: AtomicU32,
    slots: Box<[UnsafeCell<T>]>,
}

/// The `Arc` is the standard one, since loom's would order the threads when it is dropped.
#[derive(Debug)]
pub struct RingMemory<T>(Arc<RingParts<T>>);

impl<T: Plain> RingMemory<T> {
    /// Two handles on one ring, whose indices both start at `first_index`.
    pub fn pair(size: u32, first_index: u32) -> (Self, Self) {
        let shared = Arc::new(RingParts {
            producer: AtomicU32::new(first_index),
            consumer: AtomicU32::new(first_index),
            slots: (0..size).map(|_| UnsafeCell::default()).collect(),
        });
        (Self(Arc::clone(&shared)), Self(shared))
    }

    pub fn size(&self) -> u32 {
        self.0.slots.len() as u32
    }

    pub fn producer(&self) -> &AtomicU32 {
        &self.0.producer
    }

    pub fn consumer(&self) -> &AtomicU32 {
        &self.0.consumer
    }

    /// The first slot of a run, which must lie within the ring.
    fn run(&self, start: u32, len: u32) -> *mut T {
        UnsafeCell::raw_get(self.0.slots[start as usize..][..len as usize].as_ptr())
    }

    /// # Safety
    ///
    /// Nobody writes those slots during the borrow.
    pub unsafe fn slots(&self, start: u32, len: u32) -> &[T] {
        // SAFETY: `run` checks the bounds, and the caller promises the rest.
        let slots = unsafe { slice::from_raw_parts(self.run(start, len), len as usize) };
        for slot in slots {
            slot.tracked().0.with(|_| ());
        }
        slots
    }

    /// # Safety
    ///
    /// Nobody else uses those slots during the borrow.
    pub unsafe fn slots_mut(&mut self, start: u32, len: u32) -> &mut [T] {
        // SAFETY: as in `slots`.
        let slots = unsafe { slice::from_raw_parts_mut(self.run(start, len), len as usize) };
        for slot in slots.iter() {
            slot.tracked().0.with_mut(|_| ());
        }
        slots
    }
}
