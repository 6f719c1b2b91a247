//! The descriptors that one worker watches through epoll: those that are no AF_XDP sockets, and so have no
//! ring to look at. There may be many thousands, and those that are idle cost the worker nothing.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Weak};
use std::task::Waker;

use slab::Slab;

use crate::lock::{Call, Lock};
use crate::sys::epoll::{Epoll, Trigger};
use crate::sys::process::OwningProcess;
use crate::wait::WaitSet;

/// It is shared, since a socket may be dropped on any thread.
#[derive(Debug)]
pub(super) struct DescriptorTable {
    epoll: Epoll,
    entries: Lock<Slab<Entry>>,
    /// A forked child has the same epoll instance, and must leave it alone.
    owner: OwningProcess,
}

#[derive(Debug)]
struct Entry {
    set: Weak<WaitSet>,
    waker: Option<Waker>,
}

/// One set's entry in a table. Dropping it removes the entry.
#[derive(Debug)]
pub(super) struct Registration {
    table: Arc<DescriptorTable>,
    key: usize,
    set: Arc<WaitSet>,
    is_in_epoll: bool,
}

impl DescriptorTable {
    pub(super) fn new() -> nix::Result<Arc<Self>> {
        let epoll = Epoll::new()?;
        let entries = Lock::new(Slab::with_capacity(16));
        Ok(Arc::new(Self { epoll, entries, owner: OwningProcess::current() }))
    }

    pub(super) fn is_empty(&self) -> bool {
        self.entries.lock().is_empty()
    }

    /// Takes the events that wait, with a system call, and wakes their tasks.
    pub(super) fn wake_readable(&self) {
        let mut entries = self.entries.lock();
        if entries.is_empty() {
            return;
        }
        let (keys, _) = self.epoll.take_events();
        for key in keys {
            let Some(entry) = entries.get_mut(key) else { continue };
            if let Some(set) = entry.set.upgrade() {
                set.note_event();
            }
            entry.wake();
        }
    }

    pub(super) fn wake_all(&self) {
        for (_, entry) in self.entries.lock().iter_mut() {
            entry.wake();
        }
    }
}

impl AsFd for DescriptorTable {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}

impl Entry {
    fn wake(&mut self) {
        if let Some(waker) = self.waker.take() {
            Call::Wake(waker).run_unlocked();
        }
    }
}

impl Registration {
    pub(super) fn new(table: &Arc<DescriptorTable>, set: &Arc<WaitSet>) -> Self {
        let key = table.entries.lock().insert(Entry { set: Arc::downgrade(set), waker: None });
        Self { table: Arc::clone(table), key, set: Arc::clone(set), is_in_epoll: false }
    }

    pub(super) fn is_of(&self, table: &Arc<DescriptorTable>, set: &Arc<WaitSet>) -> bool {
        Arc::ptr_eq(&self.table, table) && Arc::ptr_eq(&self.set, set)
    }

    /// Has a stop wake `waker`, and also a packet if that `is_wanted`.
    pub(super) fn wait(&mut self, waker: &Waker, is_wanted: bool) -> nix::Result<()> {
        self.watch(is_wanted)?;
        let waker = waker.clone();
        let earlier = self.table.entries.lock()[self.key].waker.replace(waker);
        if let Some(earlier) = earlier {
            Call::Drop(earlier).run_unlocked();
        }
        Ok(())
    }

    fn watch(&mut self, is_wanted: bool) -> nix::Result<()> {
        if self.is_in_epoll == is_wanted {
            return Ok(());
        }
        for descriptor in self.set.descriptors() {
            if is_wanted {
                self.table.epoll.add(descriptor, Trigger::Arrival, self.key)?;
            } else {
                self.table.epoll.delete(descriptor)?;
            }
        }
        self.is_in_epoll = is_wanted;
        Ok(())
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        if !self.table.owner.is_current() {
            return;
        }
        let _ = self.watch(false);
        let entry = self.table.entries.lock().remove(self.key);
        if let Some(waker) = entry.waker {
            Call::Drop(waker).run_unlocked();
        }
    }
}
