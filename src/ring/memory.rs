//! Where a ring's indices, flags and slots live.

use std::os::fd::BorrowedFd;
use std::ptr::NonNull;
use std::slice;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering, fence};

use nix::errno::Errno;

use crate::sys::abi::{Plain, RingKind, RingOffsets};
use crate::sys::mapping::Mapping;
use crate::sys::{sock, xsk};

/// A mapped ring. Clones share it.
///
/// Each pointer is aligned and lies in the mapping, which [`within`](Self::within) checks. No field
/// changes afterwards. The slots from the consumer index up to the producer index belong to the consumer,
/// and the others to the producer.
#[derive(Clone, Debug)]
pub(crate) struct RingMemory<T> {
    /// How many slots were ever published, modulo 2^32. Only the producer moves it.
    producer: NonNull<AtomicU32>,
    /// How many slots were ever released, modulo 2^32. Only the consumer moves it.
    consumer: NonNull<AtomicU32>,
    /// `XDP_RING_NEED_WAKEUP`, or nothing. Only the kernel's end writes it.
    flags: NonNull<AtomicU32>,
    /// The first of `size` slots, which overlap none of the three words above. Index `i` names the slot
    /// `i & (size - 1)`.
    slots: NonNull<T>,
    /// A power of two, so that an index keeps its slot when it wraps around.
    size: u32,
    /// Keeps the pointers valid, and the socket open.
    _mapping: Arc<Mapping>,
}

// SAFETY: the safe methods touch atomics alone, and the slot methods demand exclusive turns.
unsafe impl<T: Plain> Send for RingMemory<T> {}
// SAFETY: as above.
unsafe impl<T: Plain> Sync for RingMemory<T> {}

impl<T: Plain> RingMemory<T> {
    /// Has the kernel make a ring for `socket`, and maps it.
    pub(crate) fn create(socket: BorrowedFd<'_>, kind: RingKind, size: u32) -> nix::Result<Self> {
        sock::set_option(socket, libc::SOL_XDP, kind.size_option(), size)?;
        let offsets = xsk::ring_offsets(socket, kind)?;
        let mapping = Mapping::shared(socket, kind.file_offset(), Self::bytes(offsets, size))?;
        Self::within(mapping, offsets, size)
    }

    /// A ring with no kernel behind it, whose indices both start at `first_index`.
    #[cfg(feature = "testing")]
    pub(crate) fn anonymous(size: u32, first_index: u32) -> nix::Result<Self> {
        let offsets = RingOffsets { producer: 0, consumer: 128, flags: 256, slots: 320 };
        let mapping = Mapping::anonymous(Self::bytes(offsets, size))?;
        let ring = Self::within(mapping, offsets, size)?;
        // SAFETY: the ring is new.
        unsafe { ring.empty_at(first_index) };
        Ok(ring)
    }

    /// Sets both indices.
    ///
    /// # Safety
    ///
    /// Nothing is producing or consuming.
    pub(crate) unsafe fn empty_at(&self, index: u32) {
        self.producer().store(index, Ordering::Relaxed);
        self.consumer().store(index, Ordering::Relaxed);
    }

    fn bytes(offsets: RingOffsets, size: u32) -> usize {
        offsets.slots as usize + size as usize * size_of::<T>()
    }

    /// Finds the ring in `mapping`, or fails if `offsets` would put any part of it out of place.
    fn within(mapping: Mapping, offsets: RingOffsets, size: u32) -> nix::Result<Self> {
        let words = [offsets.producer, offsets.consumer, offsets.flags];
        let well_formed = size.is_power_of_two()
            && words.iter().all(|&word| word % 4 == 0 && word + 4 <= offsets.slots)
            && offsets.slots.is_multiple_of(align_of::<T>().max(align_of::<AtomicU64>()) as u64)
            && Self::bytes(offsets, size) <= mapping.len();
        if !well_formed {
            return Err(Errno::EINVAL);
        }
        // SAFETY: every offset was just found to lie inside the mapping.
        let at = |offset: u64| unsafe { mapping.base().add(offset as usize) };
        Ok(Self {
            producer: at(offsets.producer).cast(),
            consumer: at(offsets.consumer).cast(),
            flags: at(offsets.flags).cast(),
            slots: at(offsets.slots).cast(),
            size,
            _mapping: Arc::new(mapping),
        })
    }

    /// The number of slots, a power of two.
    #[inline]
    pub(crate) fn size(&self) -> u32 {
        self.size
    }

    #[inline]
    pub(super) fn producer(&self) -> &AtomicU32 {
        // SAFETY: aligned, inside the mapping that `self` keeps, and only accessed atomically.
        unsafe { self.producer.as_ref() }
    }

    #[inline]
    pub(super) fn consumer(&self) -> &AtomicU32 {
        // SAFETY: as for the producer index.
        unsafe { self.consumer.as_ref() }
    }

    #[inline]
    fn flags(&self) -> &AtomicU32 {
        // SAFETY: as for the producer index.
        unsafe { self.flags.as_ref() }
    }

    /// How many slots were ever produced, modulo 2^32.
    #[inline]
    pub(crate) fn produced(&self) -> u32 {
        self.producer().load(Ordering::Acquire)
    }

    /// How many slots were ever consumed, modulo 2^32.
    #[inline]
    pub(crate) fn consumed(&self) -> u32 {
        self.consumer().load(Ordering::Acquire)
    }

    /// Slots that wait for the consumer.
    #[inline]
    pub(crate) fn occupied(&self) -> u32 {
        // The consumer index first, so that the difference cannot be negative.
        let consumed = self.consumed();
        self.produced().wrapping_sub(consumed).min(self.size)
    }

    #[inline]
    pub(crate) fn needs_wakeup(&self) -> bool {
        self.flags().load(Ordering::Relaxed) & libc::XDP_RING_NEED_WAKEUP != 0
    }

    #[cfg(feature = "testing")]
    pub(crate) fn set_needs_wakeup(&self, on: bool) {
        self.flags().store(if on { libc::XDP_RING_NEED_WAKEUP } else { 0 }, Ordering::Relaxed);
        // The rings are looked at again only once the flag can be seen, or both sides could sleep.
        fence(Ordering::SeqCst);
    }

    /// Copies the slots from index `from` up to `to`, and moves neither of the ring's indices.
    ///
    /// # Safety
    ///
    /// Nobody writes those slots meanwhile.
    pub(crate) unsafe fn copy_slots(&self, from: u32, to: u32) -> Vec<T> {
        let count = to.wrapping_sub(from).min(self.size);
        let mut copies = Vec::with_capacity(count as usize);
        for n in 0..count {
            let slot = from.wrapping_add(n) & (self.size - 1);
            // SAFETY: the mask keeps the slot within the ring; the rest is the contract.
            copies.extend_from_slice(unsafe { self.slots(slot, 1) });
        }
        copies
    }

    /// # Safety
    ///
    /// `start + len` is at most the size, and nobody writes those slots during the borrow.
    #[inline]
    pub(super) unsafe fn slots(&self, start: u32, len: u32) -> &[T] {
        // SAFETY: in bounds and unchanging by the contract; any bytes make a valid `T`.
        unsafe { slice::from_raw_parts(self.slots.add(start as usize).as_ptr(), len as usize) }
    }

    /// # Safety
    ///
    /// `start + len` is at most the size, and nobody else uses those slots during the borrow.
    #[inline]
    pub(super) unsafe fn slots_mut(&mut self, start: u32, len: u32) -> &mut [T] {
        // SAFETY: in bounds and exclusive by the contract; any bytes make a valid `T`.
        unsafe { slice::from_raw_parts_mut(self.slots.add(start as usize).as_ptr(), len as usize) }
    }
}

/// A zero-copy driver can publish slots of the completion ring before the kernel has written them.
impl RingMemory<u64> {
    /// # Safety
    ///
    /// No plain access to the slot races with what is done through this.
    #[inline]
    unsafe fn shared_slot(&self, index: u32) -> &AtomicU64 {
        // SAFETY: the mask keeps it within the mapping, `within` checked the alignment, and the rest
        // is the contract.
        unsafe { self.slots.add((index & (self.size - 1)) as usize).cast().as_ref() }
    }

    /// How many of the `count` slots from index `from` on are below `limit`, a power of two, before the
    /// first that is not.
    ///
    /// # Safety
    ///
    /// The caller is the ring's consumer, and those slots are published and not yet consumed.
    #[inline]
    pub(crate) unsafe fn count_below(&self, from: u32, count: u32, limit: u64) -> u32 {
        // SAFETY: only the consumer makes plain writes to published slots, and it is here.
        let slot =
            |n: u32| unsafe { self.shared_slot(from.wrapping_add(n)) }.load(Ordering::Relaxed);
        // Since the limit is a power of two, one comparison covers the usual case, where all are below it.
        let all_bits = (0..count).fold(0, |bits, n| bits | slot(n));
        let below = if all_bits < limit {
            count
        } else {
            (0..count).find(|&n| slot(n) >= limit).unwrap_or(count)
        };
        // For a slot that was written after it was published, the index gave no such order.
        fence(Ordering::Acquire);
        below
    }

    /// # Safety
    ///
    /// Nothing is producing or consuming.
    pub(crate) unsafe fn fill_with(&mut self, value: u64) {
        // SAFETY: the run is the whole ring, which nobody else uses.
        unsafe { self.slots_mut(0, self.size) }.fill(value);
    }

    /// Writes a slot and publishes nothing, as the kernel does when a driver takes a descriptor.
    ///
    /// # Safety
    ///
    /// The caller is the ring's producer, and the consumer has released the slot.
    #[cfg(feature = "testing")]
    pub(crate) unsafe fn reserve(&self, index: u32, addr: u64) {
        // SAFETY: until it sees this value, the consumer reads the slot through `count_below` alone.
        unsafe { self.shared_slot(index) }.store(addr, Ordering::Release);
    }

    /// Publishes `count` slots, written or not, as a driver does.
    ///
    /// # Safety
    ///
    /// The caller is the ring's producer, and its consumer checks each slot with `count_below`.
    #[cfg(feature = "testing")]
    pub(crate) unsafe fn submit(&self, count: u32) {
        self.producer().fetch_add(count, Ordering::Release);
    }
}
