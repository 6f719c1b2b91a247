//! Calls on a BPF map that is known only by its descriptor, which libbpf-rs cannot adopt.

use std::ffi::CStr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
#[cfg(feature = "udp")]
use std::sync::atomic::{AtomicU8, AtomicU64};

use libbpf_rs::{MapInfo, MapType, libbpf_sys};

use super::bpf::check;
#[cfg(feature = "udp")]
use super::mapping::Mapping;

/// An `XSKMAP` or a `PROG_ARRAY`: descriptors by number, so that keys and values are four bytes long.
#[derive(Debug)]
pub(crate) struct FdMap {
    fd: OwnedFd,
    id: u32,
    entries: u32,
}

/// Opens whatever is pinned at `path`.
pub(crate) fn open_pinned(path: &CStr) -> nix::Result<OwnedFd> {
    // SAFETY: `path` is a C string that outlives the call.
    let fd = check(unsafe { libbpf_sys::bpf_obj_get(path.as_ptr()) })?;
    // SAFETY: the descriptor is new, so nothing else owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(fd) })
}

pub(crate) fn pin(object: BorrowedFd<'_>, path: &CStr) -> nix::Result<()> {
    // SAFETY: `path` is a C string that outlives the call.
    check(unsafe { libbpf_sys::bpf_obj_pin(object.as_raw_fd(), path.as_ptr()) }).map(drop)
}

impl FdMap {
    /// `None` if `fd` is no map of this `kind`. Fails with libbpf's error if the kernel will not describe `fd`.
    pub(crate) fn new(fd: OwnedFd, kind: MapType) -> libbpf_rs::Result<Option<Self>> {
        let map = MapInfo::new(fd.as_fd())?;
        // A program or a link answers this call too, and its type can have the same number.
        // The sizes tell them apart, and `update` and `delete` rely on them.
        if map.map_type() != kind || map.info.key_size != 4 || map.info.value_size != 4 {
            return Ok(None);
        }
        Ok(Some(Self { fd, id: map.info.id, entries: map.info.max_entries }))
    }

    pub(crate) fn fd(&self) -> &OwnedFd {
        &self.fd
    }

    /// The same for every descriptor of one map.
    pub(crate) fn id(&self) -> u32 {
        self.id
    }

    pub(crate) fn entries(&self) -> u32 {
        self.entries
    }

    pub(crate) fn update(&self, key: u32, value: BorrowedFd<'_>) -> nix::Result<()> {
        let map = self.fd.as_raw_fd();
        let value = value.as_raw_fd();
        let flags = libbpf_sys::BPF_ANY.into();
        // SAFETY: the kernel reads four bytes of each, as `new` found.
        let status = unsafe {
            libbpf_sys::bpf_map_update_elem(
                map,
                (&raw const key).cast(),
                (&raw const value).cast(),
                flags,
            )
        };
        check(status).map(drop)
    }

    pub(crate) fn delete(&self, key: u32) -> nix::Result<()> {
        let map = self.fd.as_raw_fd();
        // SAFETY: the kernel reads four bytes of the key, as `new` found.
        let status = unsafe { libbpf_sys::bpf_map_delete_elem(map, (&raw const key).cast()) };
        check(status).map(drop)
    }
}

/// The first value of an array with `BPF_F_MMAPABLE`, mapped into this process.
#[cfg(feature = "udp")]
#[derive(Debug)]
pub(crate) struct MappedValue<const WORDS: usize, const BYTES: usize>(Mapping);

/// The layout of a [`MappedValue`].
#[cfg(feature = "udp")]
#[repr(C)]
pub(crate) struct WordsAndBytes<const WORDS: usize, const BYTES: usize> {
    pub(crate) words: [AtomicU64; WORDS],
    pub(crate) bytes: [AtomicU8; BYTES],
}

#[cfg(feature = "udp")]
impl<const WORDS: usize, const BYTES: usize> MappedValue<WORDS, BYTES> {
    /// The kernel refuses a map that is too short.
    pub(crate) fn new(map: BorrowedFd<'_>) -> nix::Result<Self> {
        Mapping::shared(map, 0, size_of::<WordsAndBytes<WORDS, BYTES>>()).map(Self)
    }

    /// `None` in a forked child, which has no access to the memory.
    pub(crate) fn get(&self) -> Option<&WordsAndBytes<WORDS, BYTES>> {
        if self.0.is_inherited() {
            return None;
        }
        // SAFETY: the mapping starts on a page, has the struct's length, and lives as long as `self`.
        // Atomics are valid with any contents, and others may write to them.
        Some(unsafe { self.0.base().cast().as_ref() })
    }
}
