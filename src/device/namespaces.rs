//! Reaching the network namespace of a veth's other end.
//!
//! The kernel names that namespace by a number, and has no call that opens one by its number. So this
//! looks where `lsns` does: at the named namespaces, and at those that processes are in or hold open.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use crate::sys::{namespace, netlink};

/// Runs `work` in the namespace that this thread's knows by `id`. That takes `CAP_SYS_ADMIN`.
pub(super) fn run_in<T: Send>(
    id: i32,
    work: impl FnOnce() -> io::Result<T> + Send,
) -> io::Result<T> {
    let namespace = find(id).ok_or_else(|| io::Error::other("its namespace is out of reach"))?;
    namespace::run_in(&namespace, work)?
}

/// Opens the namespace that this thread's knows by `id`.
fn find(id: i32) -> Option<File> {
    let named = entries("/run/netns");
    let in_use = processes().map(|process| process.join("ns/net"));
    let held_open = processes().flat_map(|process| entries(process.join("fd")));
    let held_open = held_open.filter(|descriptor| is_network_namespace(descriptor));

    // Every namespace is a file of the one nsfs, and its inode identifies it.
    let nsfs = fs::metadata("/proc/self/ns/net").ok()?.dev();
    let mut seen = HashSet::new();
    for path in named.chain(in_use).chain(held_open) {
        let Ok(metadata) = fs::metadata(&path) else { continue };
        if metadata.dev() != nsfs || !seen.insert(metadata.ino()) {
            continue;
        }
        let Ok(namespace) = File::open(&path) else { continue };
        if netlink::namespace_id(namespace.as_fd()).is_ok_and(|found| found == Some(id)) {
            return Some(namespace);
        }
    }
    None
}

/// By the link's text alone, since following it to a file on a dead server would hang.
fn is_network_namespace(descriptor: &Path) -> bool {
    let target = fs::read_link(descriptor).unwrap_or_default();
    target.as_os_str().as_encoded_bytes().starts_with(b"net:[")
}

fn processes() -> impl Iterator<Item = PathBuf> {
    let is_number = |name: &std::ffi::OsStr| name.as_encoded_bytes().iter().all(u8::is_ascii_digit);
    entries("/proc").filter(move |path| path.file_name().is_some_and(is_number))
}

/// A directory that cannot be read has none.
fn entries(directory: impl AsRef<Path>) -> impl Iterator<Item = PathBuf> {
    fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path())
}
