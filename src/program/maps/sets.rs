//! Keeping sets in a program's trie.

use std::fmt;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;

use libbpf_rs::{MapCore, MapFlags, MapHandle};
use nix::errno::Errno;

use crate::error::{Error, ErrorKind, Result};
use crate::filter::{LookupSet, SetCopy, SetMember};
use crate::program::load::libbpf::{ONLY_KEY, errno_of, explain};
use crate::sys::bpf;

const OPERATION: &str = "write a set to the XDP program";

/// A map whose keys are each a `struct member` of `bpf/rules.h`.
#[derive(Debug)]
pub(in crate::program) struct SetTrie {
    pub(in crate::program) map: MapHandle,
    /// Updated only to wait: the kernel finishes an update of a map of maps when every BPF program
    /// that was running has returned.
    barrier: MapHandle,
}

impl SetTrie {
    pub(in crate::program) fn new(map: MapHandle) -> libbpf_rs::Result<Arc<Self>> {
        let barrier = bpf::map_of_maps_like(map.as_fd())?;
        Ok(Arc::new(Self { map, barrier }))
    }

    /// Waits until every BPF program that is running has returned. That takes some milliseconds.
    pub(super) fn wait_for_programs(&self) -> libbpf_rs::Result<()> {
        let any_map = self.map.as_fd().as_raw_fd();
        self.barrier.update(&ONLY_KEY, &any_map.to_ne_bytes(), MapFlags::ANY)
    }
}

/// The entries of a trie that have one id.
struct Entries {
    trie: Arc<SetTrie>,
    id: u32,
}

impl SetCopy for Entries {
    fn add(&self, member: SetMember) -> Result<()> {
        self.trie.map.update(&member.key(self.id), &[0], MapFlags::ANY).map_err(explain_refusal)
    }

    fn remove(&self, member: SetMember) -> Result<()> {
        match self.trie.map.delete(&member.key(self.id)) {
            Err(error) if error.kind() == libbpf_rs::ErrorKind::NotFound => Ok(()),
            result => result.map_err(explain_refusal),
        }
    }

    fn wait_for_lookups(&self) -> Result<()> {
        self.trie.wait_for_programs().map_err(explain_refusal)
    }
}

/// A set in a trie. A live set's changes reach the trie until this is dropped, which leaves the entries there.
pub(in crate::program) struct LoadedSet {
    pub(in crate::program) set: Arc<LookupSet>,
    /// The number that its keys start with. It is even, and the next is for its IPv6 members.
    pub(in crate::program) id: u32,
    entries: Arc<dyn SetCopy>,
}

impl LoadedSet {
    /// The trie has no entry under `id`, and has none after an error.
    pub(in crate::program) fn load(
        set: Arc<LookupSet>,
        trie: &Arc<SetTrie>,
        id: u32,
    ) -> Result<Self> {
        let entries: Arc<dyn SetCopy> = Arc::new(Entries { trie: Arc::clone(trie), id });
        set.copy_to(&entries)?;
        Ok(Self { set, id, entries })
    }

    /// For a set that no packet is looked up in any more.
    pub(in crate::program) fn retire(self) -> RetiredSet {
        RetiredSet { members: self.set.stop_copying_to(&self.entries), entries: self.entries }
    }
}

/// The entries that a set has left in a trie.
pub(in crate::program) struct RetiredSet {
    members: Vec<SetMember>,
    entries: Arc<dyn SetCopy>,
}

impl RetiredSet {
    /// Removes up to `most` of them, and says whether all are gone.
    pub(in crate::program) fn remove_entries(&mut self, most: usize) -> bool {
        for _ in 0..most {
            match self.members.last() {
                Some(&member) if self.entries.remove(member).is_ok() => self.members.pop(),
                _ => break,
            };
        }
        self.members.is_empty()
    }
}

impl fmt::Debug for LoadedSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} with the id {}", self.set, self.id)
    }
}

impl fmt::Debug for RetiredSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Retired set of {}", self.members.len())
    }
}

fn explain_refusal(error: libbpf_rs::Error) -> Error {
    let (kind, errno, reason, remedy) = match errno_of(&error) {
        Some(errno @ Errno::ENOMEM) => (
            ErrorKind::ResourceLimit,
            errno,
            "the kernel has no memory for another entry",
            "do with fewer entries, or raise the process's memory limit",
        ),
        Some(errno @ Errno::EPERM) => (
            ErrorKind::PermissionDenied,
            errno,
            "this process may not use the `bpf` system call, or the map is frozen",
            "allow `bpf` in seccomp; before Linux 5.19, keep the capabilities",
        ),
        _ => return explain(OPERATION, &error),
    };
    Error::new(kind, OPERATION, reason, remedy).errno(errno)
}
