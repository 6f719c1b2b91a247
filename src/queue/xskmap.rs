//! Taking a socket out of its XSKMAPs before it closes.
//!
//! The kernel removes a socket from its maps only as it closes, and by then the packets that last
//! reached its RX ring can no longer be read. So each socket remembers the entries that it was put in.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::Duration;
use std::{mem, thread};

use super::info::SocketInfo;
use crate::retry;
use crate::ring::RingMemory;
use crate::sys::bpf_map::FdMap;
use crate::sys::xsk;

/// Far longer than a NAPI poll takes. It stands in where the kernel will not wait for one to end.
const NAPI_POLL_WAIT: Duration = Duration::from_millis(20);

/// By map id and key, the entry that this process made last. An XSKMAP cannot be read from user
/// space, so only this keeps a closing socket from removing the one that has replaced it.
type Latest = BTreeMap<(u32, u32), Weak<MapEntry>>;
static LATEST: Mutex<Latest> = Mutex::new(BTreeMap::new());

fn latest() -> MutexGuard<'static, Latest> {
    LATEST.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A key of an XSKMAP that a socket was put under.
#[derive(Debug)]
pub(crate) struct MapEntry {
    map: Arc<FdMap>,
    key: u32,
    /// Whether xskit loaded the map. In anyone else's, the key may have been given to another socket.
    is_own_map: bool,
}

impl MapEntry {
    fn insert(
        map: &Arc<FdMap>,
        key: u32,
        is_own_map: bool,
        socket: BorrowedFd<'_>,
    ) -> nix::Result<Arc<Self>> {
        let mut latest = latest();
        map.update(key, socket)?;
        let entry = Arc::new(Self { map: Arc::clone(map), key, is_own_map });
        latest.insert((map.id(), key), Arc::downgrade(&entry));
        Ok(entry)
    }

    /// Empties `key`, whichever socket is there.
    pub(crate) fn remove(map: &FdMap, key: u32) -> nix::Result<()> {
        let mut latest = latest();
        map.delete(key)?;
        latest.remove(&(map.id(), key));
        Ok(())
    }

    /// Whether the socket is still under the key, as far as this process knows.
    fn is_current(&self) -> bool {
        self.is_in(&latest())
    }

    fn is_in(&self, latest: &Latest) -> bool {
        let newest = latest.get(&(self.map.id(), self.key));
        newest.is_some_and(|entry| std::ptr::eq(entry.as_ptr(), self))
    }

    /// Takes the socket out of the map, unless it has been replaced. False if the kernel refuses.
    fn delete(&self) -> bool {
        let latest = latest();
        !self.is_in(&latest) || self.map.delete(self.key).is_ok()
    }
}

impl Drop for MapEntry {
    fn drop(&mut self) {
        // In a forked child a thread that is gone may hold the lock, and a stale entry does no harm.
        if let Ok(mut latest) = LATEST.try_lock()
            && self.is_in(&latest)
        {
            latest.remove(&(self.map.id(), self.key));
        }
    }
}

impl SocketInfo {
    /// Puts the socket in `map`, and remembers that for when it closes.
    pub(crate) fn enter_map(
        &self,
        map: &Arc<FdMap>,
        key: u32,
        is_own_map: bool,
    ) -> nix::Result<()> {
        let mut entries = self.map_entries.lock().unwrap_or_else(PoisonError::into_inner);
        let entry = MapEntry::insert(map, key, is_own_map, self.as_fd())?;
        entries.retain(|earlier| earlier.is_current());
        entries.push(entry);
        Ok(())
    }

    fn take_map_entries(&self) -> Vec<Arc<MapEntry>> {
        mem::take(&mut *self.map_entries.lock().unwrap_or_else(PoisonError::into_inner))
    }

    /// Takes it out of its XSKMAPs, and says whether the kernel agreed. A last packet may still come.
    pub(crate) fn leave_maps(&self) -> bool {
        let mut has_left = true;
        for entry in &self.take_map_entries() {
            if !entry.delete() {
                has_left = false;
            }
        }
        has_left
    }

    /// Takes a socket that nobody reads out of its XSKMAPs, so that it uses up no frames that others
    /// need. A lone receiver has no others, and is left for the kernel to remove when it closes.
    pub(crate) fn leave_maps_if_closed(&self) {
        if !self.rx_is_closed.load(Ordering::Relaxed) {
            return;
        }
        let device_queue = self.device_queue();
        if !device_queue.shares_fill_ring() && !device_queue.is_held.load(Ordering::Relaxed) {
            return;
        }
        let entries = self.take_map_entries();
        let mut has_left = !entries.is_empty();
        for entry in &entries {
            // Only packets that keep coming show that a key of someone else's map is still ours.
            let is_ours = entry.is_own_map || (entries.len() == 1 && self.is_getting_packets());
            let is_deleted = is_ours && entry.delete();
            if !is_deleted {
                has_left = false;
            }
        }
        await_packets_in_progress();
        if !has_left {
            self.device_queue().expect_missed_rx();
        }
    }

    /// Whether a program still redirects to the socket, though the kernel may have to drop the packets.
    fn is_getting_packets(&self) -> bool {
        let counts = || {
            let statistics = self.own_counters().statistics();
            let dropped = statistics.map(|kernel| (kernel.rx_dropped, kernel.rx_ring_full));
            let delivered = self.socket.rx.as_ref().map(RingMemory::produced);
            (delivered, dropped)
        };
        await_packets_in_progress();
        let before = counts();
        retry::until(NAPI_POLL_WAIT, || counts() != before, |&changed| changed)
    }
}

/// Waits for the packets that a program has already redirected to reach their RX rings.
pub(crate) fn await_packets_in_progress() {
    if !xsk::await_packets_in_progress() {
        thread::sleep(NAPI_POLL_WAIT);
    }
}
