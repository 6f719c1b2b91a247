//! What this process is allowed to do.

use std::fs;
use std::os::unix::fs::MetadataExt;

use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};
use nix::unistd::{SysconfVar, sysconf};
use rustix::thread::{CapabilitySet, capabilities};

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
    #[allow(clippy::useless_conversion, reason = "it has 32 bits on some targets")]
    (soft != RLIM_INFINITY && !has(CapabilitySet::IPC_LOCK)).then_some(soft.into())
}

pub(crate) fn page_size() -> u32 {
    sysconf(SysconfVar::PAGE_SIZE).ok().flatten().map_or(4096, |size| size as u32)
}
