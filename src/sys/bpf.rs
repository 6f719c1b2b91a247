//! The BPF calls that libbpf-rs does not wrap, or not for a bare descriptor.

use std::ffi::CStr;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::sync::{Mutex, Once};

use libbpf_rs::query::{LinkInfoIter, LinkTypeInfo};
use libbpf_rs::{MapHandle, MapType, libbpf_sys};
pub(crate) use libbpf_sys::{XDP_FLAGS_DRV_MODE, XDP_FLAGS_SKB_MODE};
use nix::errno::Errno;

use super::bpf_padding::with_room_to_grow;

/// libbpf returns a failure as the negated errno.
pub(super) fn check(status: i32) -> nix::Result<i32> {
    if status < 0 { Err(Errno::from_raw(-status)) } else { Ok(status) }
}

/// Stops libbpf from lifting `RLIMIT_MEMLOCK` for the whole process. It does that when it takes the
/// kernel to be older than 5.11, and its probe says so wrongly if no descriptor is free.
pub(crate) fn keep_memlock_limit() {
    static ONCE: Once = Once::new();
    // SAFETY: the call takes no pointer, and only stores its argument.
    ONCE.call_once(|| _ = unsafe { libbpf_sys::libbpf_set_memlock_rlim(0) });
}

/// Keeps libbpf from printing during `call`, in any thread.
pub(crate) fn quietly<T>(call: impl FnOnce() -> T) -> T {
    // libbpf has one printer for the process, and two callers would each restore the other's.
    static SWAPPING: Mutex<()> = Mutex::new(());
    let _guard = SWAPPING.lock();
    // SAFETY: the call only swaps a function pointer, which may be null.
    let printer = unsafe { libbpf_sys::libbpf_set_print(None) };
    let result = call();
    // SAFETY: it is the one that libbpf had before.
    unsafe { libbpf_sys::libbpf_set_print(printer) };
    result
}

/// What two XDP programs must agree on for one to replace the other.
#[derive(Clone, Copy, Debug)]
pub(crate) struct XdpOptions {
    pub(crate) multi_buffer: bool,
    /// The interface whose driver the program asks for hints.
    pub(crate) bound_to: Option<u32>,
}

impl XdpOptions {
    pub(crate) fn flags(self) -> u32 {
        let mut flags = 0;
        if self.multi_buffer {
            flags |= libbpf_sys::BPF_F_XDP_HAS_FRAGS;
        }
        if self.bound_to.is_some() {
            flags |= libbpf_sys::BPF_F_XDP_DEV_BOUND_ONLY;
        }
        flags
    }
}

/// Loads an XDP program under the licence of the bundled one.
pub(crate) fn load_xdp(
    name: &CStr,
    code: &[libbpf_sys::bpf_insn],
    wanted: XdpOptions,
) -> nix::Result<OwnedFd> {
    let code = if wanted.bound_to.is_some() { with_room_to_grow(code) } else { code.to_vec() };
    let mut options = MaybeUninit::<libbpf_sys::bpf_prog_load_opts>::zeroed();
    let options = options.as_mut_ptr();
    // SAFETY: `options` points to a zeroed struct, which is valid. It, the two C strings and the
    // instructions outlive the call, and the kernel verifies the instructions.
    let program = check(unsafe {
        (*options).sz = size_of::<libbpf_sys::bpf_prog_load_opts>() as _;
        (*options).expected_attach_type = libbpf_sys::BPF_XDP;
        (*options).prog_flags = wanted.flags();
        (*options).prog_ifindex = wanted.bound_to.unwrap_or(0);
        libbpf_sys::bpf_prog_load(
            libbpf_sys::BPF_PROG_TYPE_XDP,
            name.as_ptr(),
            c"Dual MIT/GPL".as_ptr(),
            code.as_ptr(),
            code.len() as _,
            options,
        )
    })?;
    // SAFETY: the descriptor is new, so nothing else owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(program) })
}

/// Replaces the program of a link in one step: each packet meets one or the other. With `only_for`, it
/// gives `EPERM` unless the link has that program.
pub(crate) fn update_link(
    link: BorrowedFd<'_>,
    program: BorrowedFd<'_>,
    only_for: Option<BorrowedFd<'_>>,
) -> nix::Result<()> {
    let mut options = MaybeUninit::<libbpf_sys::bpf_link_update_opts>::zeroed();
    let options = options.as_mut_ptr();
    // SAFETY: `options` points to a zeroed struct, which is valid, and outlives the call.
    let status = unsafe {
        (*options).sz = size_of::<libbpf_sys::bpf_link_update_opts>() as _;
        if let Some(old) = only_for {
            (*options).flags = libbpf_sys::BPF_F_REPLACE;
            (*options).old_prog_fd = old.as_raw_fd() as u32;
        }
        libbpf_sys::bpf_link_update(link.as_raw_fd(), program.as_raw_fd(), options)
    };
    check(status).map(drop)
}

/// Attaches `new` through netlink, so that it outlasts the process, if the interface has `old`.
pub(crate) fn swap_xdp(
    ifindex: u32,
    flags: u32,
    old: Option<BorrowedFd<'_>>,
    new: Option<BorrowedFd<'_>>,
) -> nix::Result<()> {
    // -1 stands for no program.
    let old = old.map_or(-1, |program| program.as_raw_fd());
    let new = new.map_or(-1, |program| program.as_raw_fd());
    let mut options = MaybeUninit::<libbpf_sys::bpf_xdp_attach_opts>::zeroed();
    let options = options.as_mut_ptr();
    // SAFETY: `options` points to a zeroed struct, which is valid, and outlives the call.
    let status = unsafe {
        (*options).sz = size_of::<libbpf_sys::bpf_xdp_attach_opts>() as _;
        (*options).old_prog_fd = old;
        libbpf_sys::bpf_xdp_attach(ifindex as i32, new, flags, options)
    };
    check(status).map(drop)
}

/// Attaches an XDP program in the mode that `flags` names, until the returned link is closed.
pub(crate) fn link_xdp(program: BorrowedFd<'_>, ifindex: u32, flags: u32) -> nix::Result<OwnedFd> {
    create_link(program, ifindex as i32, libbpf_sys::BPF_XDP, flags, 0)
}

/// Attaches a tc program before all others of `hook`, which is `BPF_TCX_INGRESS` or `BPF_TCX_EGRESS`, until
/// the returned link is closed.
pub(crate) fn link_tcx(program: BorrowedFd<'_>, ifindex: u32, hook: u32) -> nix::Result<OwnedFd> {
    create_link(program, ifindex as i32, hook, libbpf_sys::BPF_F_BEFORE, 0)
}

/// Has `extension` run in the place of the function of `target` that has this BTF id.
pub(crate) fn link_extension(
    extension: BorrowedFd<'_>,
    target: BorrowedFd<'_>,
    function: u32,
) -> nix::Result<OwnedFd> {
    create_link(extension, target.as_raw_fd(), 0, 0, function)
}

fn create_link(
    program: BorrowedFd<'_>,
    target: i32,
    kind: u32,
    flags: u32,
    function: u32,
) -> nix::Result<OwnedFd> {
    // libbpf refuses options with any stray byte, so the padding must be zero too.
    let mut options = MaybeUninit::<libbpf_sys::bpf_link_create_opts>::zeroed();
    let options = options.as_mut_ptr();
    // SAFETY: `options` points to a zeroed struct, which is valid, and outlives the call.
    let link = check(unsafe {
        (*options).sz = size_of::<libbpf_sys::bpf_link_create_opts>() as _;
        (*options).flags = flags;
        (*options).target_btf_id = function;
        libbpf_sys::bpf_link_create(program.as_raw_fd(), target, kind, options)
    })?;
    // SAFETY: the descriptor is new, so nothing else owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(link) })
}

/// Runs an XDP program once on a copy of `packet`. Its verdict is not carried out.
pub(crate) fn test_run(program: BorrowedFd<'_>, packet: &[u8]) -> nix::Result<()> {
    let mut options = MaybeUninit::<libbpf_sys::bpf_test_run_opts>::zeroed();
    let options = options.as_mut_ptr();
    // SAFETY: `options` points to a zeroed struct, which is valid. It and the packet outlive the call.
    let status = unsafe {
        (*options).sz = size_of::<libbpf_sys::bpf_test_run_opts>() as _;
        (*options).data_in = packet.as_ptr().cast();
        (*options).data_size_in = packet.len() as u32;
        libbpf_sys::bpf_prog_test_run_opts(program.as_raw_fd(), options)
    };
    check(status).map(drop)
}

/// An array with room for one map of the same kind as `inner`.
pub(crate) fn map_of_maps_like(inner: BorrowedFd<'_>) -> libbpf_rs::Result<MapHandle> {
    let options = libbpf_sys::bpf_map_create_opts {
        sz: size_of::<libbpf_sys::bpf_map_create_opts>() as _,
        inner_map_fd: inner.as_raw_fd() as u32,
        ..Default::default()
    };
    MapHandle::create(MapType::ArrayOfMaps, Some("xskit_barrier"), 4, 4, 1, &options)
}

/// What keeps an XDP program attached.
pub(crate) enum Holder {
    /// The BPF link with this id.
    Link(u32),
    /// The interface itself, as after `ip link set`.
    Device,
    /// Finding out takes `CAP_SYS_ADMIN`.
    Unknown,
}

pub(crate) fn holder_of(program_id: u32, ifindex: u32) -> Holder {
    // The list of links is just empty without the capability, so this asks for something else first.
    if libbpf_rs::Program::fd_from_id(program_id).is_err() {
        return Holder::Unknown;
    }
    for link in LinkInfoIter::default() {
        if link.prog_id == program_id
            && let LinkTypeInfo::Xdp(xdp) = &link.info
            && xdp.ifindex == ifindex
        {
            return Holder::Link(link.id);
        }
    }
    Holder::Device
}
