//! This process: whether it is a forked child, its namespaces, and its limits.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::sync::{Arc, Weak};
use std::{fs, io};

use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};
use nix::unistd::{SysconfVar, sysconf};
use rustix::thread::{CapabilitySet, capabilities};

use crate::lock::Lock;

/// The process that made a value. A forked child has a copy of the value, but not its threads, and must
/// not undo what the parent still relies on.
///
/// Checking costs a system call. The data path uses [`Mapping::is_inherited`](super::mapping::Mapping::is_inherited).
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub(crate) struct OwningProcess(u32);

impl OwningProcess {
    pub(crate) fn current() -> Self {
        Self(std::process::id())
    }

    /// False in a forked child.
    pub(crate) fn is_current(self) -> bool {
        self == Self::current()
    }
}

/// One `T` for each network namespace, shared by the threads of a process for as long as any holds it.
pub(crate) struct PerNamespace<T>(Lock<BTreeMap<NamespaceKey, Weak<T>>>);

/// With the process, so that a forked child passes over its parent's entries.
type NamespaceKey = (OwningProcess, u64);

impl<T> PerNamespace<T> {
    pub(crate) const fn new() -> Self {
        Self(Lock::new(BTreeMap::new()))
    }

    /// The value of this thread's namespace. Other callers wait while `start` makes one.
    pub(crate) fn get_or_start(&self, start: impl FnOnce() -> io::Result<T>) -> io::Result<Arc<T>> {
        let Some(namespace) = network_namespace() else {
            // Namespaces cannot be told apart, so nothing is shared.
            return start().map(Arc::new);
        };
        let key = (OwningProcess::current(), namespace);
        let mut values = self.0.lock();
        values.retain(|_, value| value.strong_count() > 0);
        if let Some(value) = values.get(&key).and_then(Weak::upgrade) {
            return Ok(value);
        }
        let value = Arc::new(start()?);
        values.insert(key, Arc::downgrade(&value));
        Ok(value)
    }
}

/// Whether this thread has `capability` in the first user namespace, where BPF and memlock
/// look for it.
pub(crate) fn has(capability: CapabilitySet) -> bool {
    capabilities(None).is_ok_and(|sets| sets.effective.contains(capability)) && !in_user_namespace()
}

/// Whether this is a user namespace other than the first, which maps every user id to itself.
pub(crate) fn in_user_namespace() -> bool {
    fs::read_to_string("/proc/self/uid_map")
        .is_ok_and(|map| !map.split_whitespace().eq(["0", "0", "4294967295"]))
}

/// A number that identifies this thread's network namespace, if `/proc` is there to tell.
pub(crate) fn network_namespace() -> Option<u64> {
    fs::metadata("/proc/thread-self/ns/net").ok().map(|namespace| namespace.ino())
}

/// The bytes that this user may lock, or `None` if no limit applies.
pub(crate) fn memlock_limit() -> Option<u64> {
    let (soft, _) = getrlimit(Resource::RLIMIT_MEMLOCK).ok()?;
    if soft == RLIM_INFINITY || has(CapabilitySet::IPC_LOCK) {
        return None;
    }
    #[allow(clippy::useless_conversion, reason = "it has 32 bits on some targets")]
    Some(soft.into())
}

pub(crate) fn page_size() -> u32 {
    match sysconf(SysconfVar::PAGE_SIZE) {
        Ok(Some(size)) => size as u32,
        _ => 4096,
    }
}
