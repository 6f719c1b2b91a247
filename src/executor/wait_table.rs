//! What the futures of one worker wait for: sockets, a time, or both.

use std::cell::RefCell;
use std::mem;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::task::Waker;
use std::time::{Duration, Instant};

use slab::Slab;

use crate::wait::WaitSet;

/// A table with up to this many waits never allocates.
const USUAL_WAITS: usize = 16;

/// One wait. It leaves the table when its task is woken.
pub(super) struct WaitEntry {
    /// `None` for a plain sleep. The set is weak, since a future that was dropped on another thread leaves
    /// its entry here, and the sockets must still close.
    pub(super) source: Option<(Weak<WaitSet>, Interest)>,
    pub(super) deadline: Option<Instant>,
    pub(super) waker: Waker,
}

/// What ends the wait of a source before its deadline.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Interest {
    /// A packet, or a stop.
    Packets,
    /// A stop. Packets do not end the wait: the source naps.
    Stop,
    /// Nothing: a sender is pausing.
    Sending,
}

/// Names an entry. It names nothing once that entry has left, or in another worker's table.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct WaitKey {
    table: u64,
    slot: usize,
    /// Tells the entries apart that use one slot in turn.
    serial: u64,
}

/// Adding and cancelling take constant time. Each turn of the worker looks at the sources' entries, and
/// at the plain sleeps only once a deadline has passed.
///
/// A waker may run any code, even code that uses this table. So none is woken or dropped while the table
/// is borrowed.
pub(super) struct WaitTable {
    /// No two tables of a process have the same.
    pub(super) id: u64,
    inner: RefCell<WaitEntries>,
}

struct WaitEntries {
    /// Each entry with its serial number.
    slots: Slab<(u64, WaitEntry)>,
    next_serial: u64,
    /// The entries that have a source, among keys that may have gone stale since the last turn.
    of_sources: Vec<WaitKey>,
    /// No deadline is before this. It may be too early, if that entry has left.
    earliest: Option<Instant>,
    /// Empty between turns. It is kept so that waking does not allocate.
    due: Vec<Waker>,
}

impl WaitTable {
    pub(super) fn new() -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let entries = WaitEntries {
            slots: Slab::with_capacity(USUAL_WAITS),
            next_serial: 0,
            of_sources: Vec::with_capacity(USUAL_WAITS),
            earliest: None,
            due: Vec::with_capacity(USUAL_WAITS),
        };
        Self { id: NEXT_ID.fetch_add(1, Ordering::Relaxed), inner: RefCell::new(entries) }
    }

    /// Adds `entry` in place of the one that `key` names, if any, and makes `key` name it.
    pub(super) fn replace(&self, key: &mut Option<WaitKey>, entry: WaitEntry) {
        if key.is_some_and(|key| key.table != self.id) {
            // The source has waited on another worker since it last did here, and lost its key for this one.
            *key = self.inner.borrow().find_same(&entry);
        }
        self.cancel(key.take());
        let mut entries = self.inner.borrow_mut();
        if let Some(deadline) = entry.deadline {
            entries.note_deadline(deadline);
        }
        let has_source = entry.source.is_some();
        let serial = entries.next_serial;
        entries.next_serial += 1;
        let slot = entries.slots.insert((serial, entry));
        let added = WaitKey { table: self.id, slot, serial };
        if has_source {
            entries.of_sources.push(added);
        }
        *key = Some(added);
    }

    pub(super) fn cancel(&self, key: Option<WaitKey>) {
        let Some(key) = key else { return };
        let mut entries = self.inner.borrow_mut();
        if key.table == self.id && entries.get(key).is_some() {
            let entry = entries.slots.remove(key.slot);
            drop(entries);
            drop(entry);
        }
    }

    /// How long until the next deadline.
    pub(super) fn time_to_next(&self) -> Option<Duration> {
        let earliest = self.inner.borrow().earliest?;
        Some(earliest.saturating_duration_since(Instant::now()))
    }

    /// Adds the set of each waiting source to `found`.
    pub(super) fn sources(&self, found: &mut Vec<(Arc<WaitSet>, Interest)>) {
        let entries = self.inner.borrow();
        for &key in &entries.of_sources {
            if let Some(WaitEntry { source: Some((set, interest)), .. }) = entries.get(key)
                && let Some(set) = set.upgrade()
            {
                found.push((set, *interest));
            }
        }
    }

    /// Wakes the tasks whose waits are over.
    #[inline]
    pub(super) fn wake_due(&self, is_stopping: bool) {
        let mut entries = self.inner.borrow_mut();
        entries.take_ready_sources(is_stopping);
        entries.take_expired();
        if entries.due.is_empty() {
            return;
        }
        let mut due = mem::take(&mut entries.due);
        drop(entries);
        for waker in due.drain(..) {
            waker.wake();
        }
        self.inner.borrow_mut().due = due;
    }
}

impl WaitEntries {
    fn get(&self, key: WaitKey) -> Option<&WaitEntry> {
        let (serial, entry) = self.slots.get(key.slot)?;
        if *serial == key.serial { Some(entry) } else { None }
    }

    /// An earlier entry of the same source, for the same task.
    fn find_same(&self, entry: &WaitEntry) -> Option<WaitKey> {
        let (set, _) = entry.source.as_ref()?;
        self.of_sources.iter().copied().find(|&key| match self.get(key) {
            Some(WaitEntry { source: Some((earlier_set, _)), waker, .. }) => {
                earlier_set.ptr_eq(set) && waker.will_wake(&entry.waker)
            }
            _ => false,
        })
    }

    fn note_deadline(&mut self, deadline: Instant) {
        if self.earliest.is_none_or(|earliest| deadline < earliest) {
            self.earliest = Some(deadline);
        }
    }

    fn make_due(&mut self, slot: usize) {
        let (_, entry) = self.slots.remove(slot);
        self.due.push(entry.waker);
    }

    fn take_ready_sources(&mut self, is_stopping: bool) {
        let mut index = 0;
        while let Some(&key) = self.of_sources.get(index) {
            if let Some(WaitEntry { source: Some((set, interest)), .. }) = self.get(key) {
                if !is_ready(set, *interest, is_stopping) {
                    index += 1;
                    continue;
                }
                self.make_due(key.slot);
            }
            self.of_sources.swap_remove(index);
        }
    }

    fn take_expired(&mut self) {
        let Some(earliest) = self.earliest else { return };
        let now = Instant::now();
        if now < earliest {
            return;
        }
        self.earliest = None;
        for slot in 0..self.slots.capacity() {
            match self.slots.get(slot).and_then(|(_, entry)| entry.deadline) {
                Some(deadline) if deadline <= now => self.make_due(slot),
                Some(deadline) => self.note_deadline(deadline),
                None => {}
            }
        }
    }
}

/// Reads the rings themselves, so that a busy worker makes no system call to find packets.
fn is_ready(set: &Weak<WaitSet>, interest: Interest, is_stopping: bool) -> bool {
    let Some(set) = set.upgrade() else { return true };
    if interest == Interest::Sending {
        return false;
    }
    if is_stopping {
        return true;
    }
    // If a kick fails, the task is woken, meets the same error and returns it.
    interest == Interest::Packets
        && set.sockets.iter().any(|socket| socket.is_readable() || socket.kick_fill().is_err())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wait::ThreadWaker;

    #[test]
    fn a_source_that_moves_between_workers_has_one_entry_on_each() {
        let tables = [WaitTable::new(), WaitTable::new()];
        let set = WaitSet::of_sockets(Vec::new());
        let waker = Waker::from(ThreadWaker::new().unwrap());
        let mut key = None;
        for table in tables.iter().cycle().take(10) {
            let source = Some((Arc::downgrade(&set), Interest::Packets));
            table.replace(&mut key, WaitEntry { source, deadline: None, waker: waker.clone() });
        }
        for table in &tables {
            let mut sources = Vec::new();
            table.sources(&mut sources);
            assert_eq!(sources.len(), 1);
        }
    }
}
