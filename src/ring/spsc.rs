//! The two ends of a ring.
//!
//! Indices run freely and wrap at 2^32. Each end keeps its own index and the last value it saw of
//! the other's, so it touches shared memory once to publish, and once more only when the cached
//! value cannot satisfy the request.

use std::sync::atomic::Ordering;

use super::{Plain, RingMemory};

/// The writing end.
#[derive(Debug)]
pub(crate) struct Producer<T> {
    /// Nothing else produces into it.
    ring: RingMemory<T>,
    /// The index of the next slot to write. Between calls it equals the ring's producer index.
    next: u32,
    /// Never ahead of the ring's consumer index, and no later than a value that was read from it with
    /// `Acquire`. So the slots from `next` up to `seen_consumed + size` are this end's to write.
    seen_consumed: u32,
}

/// The reading end.
#[derive(Debug)]
pub(crate) struct Consumer<T> {
    /// Nothing else consumes from it.
    ring: RingMemory<T>,
    /// The index of the next slot to read. Between calls it equals the ring's consumer index.
    next: u32,
    /// Never behind `next`, and no later than a value that was read from the ring's producer index with
    /// `Acquire`. So the slots from `next` up to this one are this end's to read.
    seen_produced: u32,
}

/// Splits `count` slots from `index` on into the start and length of the run before the ring's
/// end. What is left over lies at its beginning.
#[inline]
fn first_run(index: u32, count: u32, size: u32) -> (u32, u32) {
    let start = index & (size - 1);
    (start, count.min(size - start))
}

impl<T: Plain> Producer<T> {
    /// # Safety
    ///
    /// Nothing else produces into `ring` while this value is in use.
    pub(crate) unsafe fn new(ring: RingMemory<T>) -> Self {
        let next = ring.producer().load(Ordering::Acquire);
        let seen_consumed = ring.consumer().load(Ordering::Acquire);
        Self { ring, next, seen_consumed }
    }

    /// How many slots it has published. It wraps around.
    #[inline]
    pub(crate) fn position(&self) -> u32 {
        self.next
    }

    #[inline]
    fn seen_free(&self) -> usize {
        self.ring.size().saturating_sub(self.next.wrapping_sub(self.seen_consumed)) as usize
    }

    /// How many of `wanted` slots are free.
    #[inline]
    pub(crate) fn free(&mut self, wanted: usize) -> usize {
        if self.seen_free() >= wanted {
            return wanted;
        }
        // Acquire: the consumer has finished reading the slots that it gave up.
        self.seen_consumed = self.ring.consumer().load(Ordering::Acquire);
        self.seen_free().min(wanted)
    }

    /// Like [`free`](Self::free), where a slot that `continues` forms a group with the next. Such a
    /// group's slots come free together, since its consumer may go back to the first of them.
    #[inline]
    pub(crate) fn free_by_groups(
        &mut self,
        wanted: usize,
        continues: impl Fn(&T) -> bool,
    ) -> usize {
        let earlier = self.seen_consumed;
        self.free(wanted);
        // Steps back over the slots of a group that the consumer has only begun.
        while self.seen_consumed != earlier {
            let last = self.seen_consumed.wrapping_sub(1);
            let (start, _) = first_run(last, 1, self.ring.size());
            // SAFETY: the slot is within the ring, and only the one producer writes to it.
            let slots = unsafe { self.ring.slots(start, 1) };
            if !continues(&slots[0]) {
                break;
            }
            self.seen_consumed = last;
        }
        self.seen_free().min(wanted)
    }

    /// Publishes up to `wanted` slots and says how many. `write` fills one or two runs of them,
    /// and is told how many slots came before each.
    #[inline(always)]
    pub(crate) fn produce(
        &mut self,
        wanted: usize,
        mut write: impl FnMut(usize, &mut [T]),
    ) -> usize {
        let count = self.free(wanted) as u32;
        if count == 0 {
            return 0;
        }
        let mut done = 0;
        let (mut start, mut len) = first_run(self.next, count, self.ring.size());
        // A loop, so that `write` has one call site and is inlined.
        loop {
            // SAFETY: the run ends within the ring, and free slots belong to the one producer.
            write(done as usize, unsafe { self.ring.slots_mut(start, len) });
            done += len;
            if done == count {
                break;
            }
            start = 0;
            len = count - done;
        }
        self.next = self.next.wrapping_add(count);
        // Release: the slots, and the frames that they name, are written before they are seen.
        self.ring.producer().store(self.next, Ordering::Release);
        count as usize
    }
}

impl<T: Plain> Consumer<T> {
    /// # Safety
    ///
    /// Nothing else consumes from `ring` while this value is in use.
    pub(crate) unsafe fn new(ring: RingMemory<T>) -> Self {
        let next = ring.consumer().load(Ordering::Acquire);
        Self { ring, next, seen_produced: next }
    }

    /// How many slots it has taken. It wraps around.
    #[inline]
    pub(crate) fn position(&self) -> u32 {
        self.next
    }

    #[inline]
    pub(crate) fn size(&self) -> u32 {
        self.ring.size()
    }

    /// How many slots were ready at the last look at the producer index.
    #[inline]
    pub(crate) fn seen_ready(&self) -> usize {
        self.seen_produced.wrapping_sub(self.next).min(self.ring.size()) as usize
    }

    /// How many of `wanted` slots are ready.
    #[inline]
    pub(crate) fn ready(&mut self, wanted: usize) -> usize {
        if self.seen_ready() >= wanted {
            return wanted;
        }
        // Acquire: pairs with the producer's release.
        self.seen_produced = self.ring.producer().load(Ordering::Acquire);
        self.seen_ready().min(wanted)
    }

    /// The slot `index` places ahead, if it was seen to be ready. It stays in the ring.
    #[inline]
    pub(crate) fn peek(&self, index: usize) -> Option<&T> {
        if index >= self.seen_ready() {
            return None;
        }
        let (start, _) = first_run(self.next.wrapping_add(index as u32), 1, self.ring.size());
        // SAFETY: the slot is within the ring, and the producer leaves ready slots alone.
        let slots = unsafe { self.ring.slots(start, 1) };
        Some(&slots[0])
    }

    /// Takes up to `wanted` slots and says how many. `read` sees one or two runs of them, and is
    /// told how many slots came before each.
    #[inline(always)]
    pub(crate) fn consume(&mut self, wanted: usize, mut read: impl FnMut(usize, &[T])) -> usize {
        self.consume_runs(
            wanted,
            #[inline(always)]
            // SAFETY: the run ends within the ring, and the producer leaves ready slots alone.
            |ring, done, start, len| read(done, unsafe { ring.slots(start, len) }),
        )
    }

    /// Like [`consume`](Self::consume), but `read` may also overwrite the slots.
    ///
    /// # Safety
    ///
    /// The producer never reads a slot.
    #[inline(always)]
    pub(crate) unsafe fn consume_mut(
        &mut self,
        wanted: usize,
        mut read: impl FnMut(&mut [T]),
    ) -> usize {
        self.consume_runs(
            wanted,
            #[inline(always)]
            // SAFETY: as in `consume`, and by the contract.
            |ring, _, start, len| read(unsafe { ring.slots_mut(start, len) }),
        )
    }

    /// `read` is told how many slots came before a run, and its start and length.
    #[inline(always)]
    fn consume_runs(
        &mut self,
        wanted: usize,
        mut read: impl FnMut(&mut RingMemory<T>, usize, u32, u32),
    ) -> usize {
        let count = self.ready(wanted) as u32;
        if count == 0 {
            return 0;
        }
        let mut done = 0;
        let (mut start, mut len) = first_run(self.next, count, self.ring.size());
        // A loop, so that `read` has one call site and is inlined.
        loop {
            read(&mut self.ring, done as usize, start, len);
            done += len;
            if done == count {
                break;
            }
            start = 0;
            len = count - done;
        }
        self.next = self.next.wrapping_add(count);
        // Release: the slots are read before the producer can reuse them.
        self.ring.consumer().store(self.next, Ordering::Release);
        count as usize
    }
}
