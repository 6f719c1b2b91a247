//! Asking about a BPF program or link that someone else may have made.

use std::ffi::CStr;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use libbpf_rs::libbpf_sys as sys;

use super::bpf::check;

/// The kernel's `MAX_USED_MAPS`.
const MOST_MAPS: usize = 64;

/// A program that is in the kernel, and what the kernel says of it.
#[derive(Debug)]
pub(crate) struct Loaded {
    pub(crate) fd: OwnedFd,
    pub(crate) id: u32,
    /// The kernel allows letters, digits, `_` and `.`.
    pub(crate) name: String,
    pub(crate) map_ids: Vec<u32>,
}

/// The ids of the programs of `attach_type` on a cgroup, a network namespace or an interface's index.
#[cfg(feature = "udp")]
pub(crate) fn attached_ids(target: i32, attach_type: u32, flags: u32) -> nix::Result<Vec<u32>> {
    /// No hook takes more programs, but a cgroup inherits further ones.
    const MOST_PROGRAMS: usize = 64;
    let mut ids = vec![0; MOST_PROGRAMS];
    let mut count = MOST_PROGRAMS as u32;
    let no_flags = std::ptr::null_mut();
    // SAFETY: libbpf takes null for the flags, and writes `count` and at most that many ids.
    let status = unsafe {
        sys::bpf_prog_query(target, attach_type, flags, no_flags, ids.as_mut_ptr(), &raw mut count)
    };
    match check(status) {
        Ok(_) | Err(nix::errno::Errno::ENOSPC) => ids.truncate(count as usize),
        Err(errno) => return Err(errno),
    }
    Ok(ids)
}

impl Loaded {
    /// Needs `CAP_SYS_ADMIN`.
    pub(crate) fn by_id(id: u32) -> nix::Result<Self> {
        // SAFETY: the call takes no pointer.
        let fd = check(unsafe { sys::bpf_prog_get_fd_by_id(id) })?;
        // SAFETY: the descriptor is new, so nothing else owns it.
        Self::new(unsafe { OwnedFd::from_raw_fd(fd) })
    }

    pub(crate) fn new(fd: OwnedFd) -> nix::Result<Self> {
        let mut maps = [0_u32; MOST_MAPS];
        let mut info = MaybeUninit::<sys::bpf_prog_info>::zeroed();
        let mut len = size_of::<sys::bpf_prog_info>() as u32;
        // SAFETY: zeros are a valid struct. The kernel writes at most `len` bytes to it, and `MOST_MAPS`
        // ids to `maps`. No map or link reads a pointer and a length from those two fields.
        let info = unsafe {
            (*info.as_mut_ptr()).nr_map_ids = MOST_MAPS as u32;
            (*info.as_mut_ptr()).map_ids = maps.as_mut_ptr().expose_provenance() as u64;
            check(sys::bpf_obj_get_info_by_fd(
                fd.as_raw_fd(),
                info.as_mut_ptr().cast(),
                &raw mut len,
            ))?;
            info.assume_init()
        };
        let name = info.name.map(|letter| letter.to_ne_bytes()[0]);
        let name = CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into();
        let map_ids = maps.into_iter().take(info.nr_map_ids as usize).collect();
        Ok(Self { fd, id: info.id, name, map_ids })
    }
}

impl AsFd for Loaded {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

/// The interface of an XDP link, or 0 once that is gone. `None` if `link` is something else.
pub(crate) fn interface_of(link: BorrowedFd<'_>) -> Option<u32> {
    let info = link_info(link).filter(|info| info.type_ == sys::BPF_LINK_TYPE_XDP)?;
    // SAFETY: every member of the union is plain numbers.
    Some(unsafe { info.__bindgen_anon_1.xdp.ifindex })
}

/// Whether the interface of a tcx link is gone.
pub(crate) fn has_lost_interface(link: BorrowedFd<'_>) -> bool {
    // SAFETY: every member of the union is plain numbers.
    link_info(link).is_some_and(|info| unsafe { info.__bindgen_anon_1.tcx.ifindex } == 0)
}

fn link_info(link: BorrowedFd<'_>) -> Option<sys::bpf_link_info> {
    let mut info = MaybeUninit::<sys::bpf_link_info>::zeroed();
    let mut len = size_of::<sys::bpf_link_info>() as u32;
    // SAFETY: zeros hold no pointer, and the kernel writes at most `len` bytes to the struct.
    let status = unsafe {
        sys::bpf_obj_get_info_by_fd(link.as_raw_fd(), info.as_mut_ptr().cast(), &raw mut len)
    };
    check(status).ok()?;
    // SAFETY: the struct is plain numbers, and began as zeros.
    Some(unsafe { info.assume_init() })
}

/// Lists `map` among those of `program`, which does not use it.
pub(crate) fn bind_map(program: BorrowedFd<'_>, map: BorrowedFd<'_>) -> nix::Result<()> {
    // SAFETY: the options may be null, and there is no other pointer.
    let status =
        unsafe { sys::bpf_prog_bind_map(program.as_raw_fd(), map.as_raw_fd(), std::ptr::null()) };
    check(status).map(drop)
}
