//! Calls on a BPF map that is known only by its descriptor, which libbpf-rs cannot adopt.

use std::ffi::CStr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use libbpf_rs::{MapInfo, MapType, libbpf_sys};

use super::bpf::check;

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
