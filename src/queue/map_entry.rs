//! Remembering which XSKMAP entries a socket was put in, so that it can be taken out before it closes.
//!
//! The kernel removes a socket from its maps only as it closes, and by then the packets that last
//! reached its RX ring can no longer be read.

use std::collections::BTreeMap;
use std::os::fd::BorrowedFd;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use crate::sys::bpf_map::FdMap;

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
    pub(super) is_own_map: bool,
}

impl MapEntry {
    pub(super) fn insert(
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
        map.delete(key).map(|()| _ = latest.remove(&(map.id(), key)))
    }

    /// Whether the socket is still under the key, as far as this process knows.
    pub(super) fn is_current(&self) -> bool {
        self.is_in(&latest())
    }

    fn is_in(&self, latest: &Latest) -> bool {
        latest.get(&(self.map.id(), self.key)).is_some_and(|it| std::ptr::eq(it.as_ptr(), self))
    }

    /// Takes the socket out of the map, unless it has been replaced. False if the kernel refuses.
    pub(super) fn delete(&self) -> bool {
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
