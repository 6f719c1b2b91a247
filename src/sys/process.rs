//! What this process is allowed to do.

use std::fs;
use std::os::unix::fs::MetadataExt;

use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};
use nix::unistd::{SysconfVar, sysconf};

#[derive(Clone, Copy)]
pub(crate) enum Capability {
    NetAdmin = 12,
    IpcLock = 14,
    SysAdmin = 21,
    Bpf = 39,
}

/// Whether this thread has `capability` in the first user namespace, where BPF and memlock
/// look for it.
pub(crate) fn has(capability: Capability) -> bool {
    const VERSION_3: u32 = 0x2008_0522;
    let mut header = [VERSION_3, 0];
    // Effective, permitted and inheritable: first the low words, then the high ones.
    let mut sets = [[0_u32; 3]; 2];
    // SAFETY: both buffers have the size that version 3 reads and writes.
    let status = unsafe { libc::syscall(libc::SYS_capget, &raw mut header, &raw mut sets) };
    let bit = capability as usize;
    status == 0 && sets[bit / 32][0] >> (bit % 32) & 1 == 1 && !in_user_namespace()
}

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
    (soft != RLIM_INFINITY && !has(Capability::IpcLock)).then_some(soft)
}

pub(crate) fn page_size() -> u32 {
    sysconf(SysconfVar::PAGE_SIZE).ok().flatten().map_or(4096, |size| size as u32)
}
