//! Calls on an object file that libbpf has opened, which libbpf-rs does not wrap.

use libbpf_rs::{AsRawLibbpf, OpenObject, OpenProgramMut, libbpf_sys};

/// Does all of the loading but that of the programs. Each program's instructions then include the functions
/// that it calls, and name the kernel's functions by their BTF ids.
pub(crate) fn prepare(object: &mut OpenObject) -> libbpf_rs::Result<()> {
    // SAFETY: the object is open. This moves the programs' instructions, and the exclusive borrow shows that
    // nobody has a slice of those.
    let status = unsafe { libbpf_sys::bpf_object__prepare(object.as_libbpf_object().as_ptr()) };
    if status < 0 { Err(libbpf_rs::Error::from_raw_os_error(-status)) } else { Ok(()) }
}

/// Has an XDP program loaded for this one interface, so that it may call the driver. It keeps its other flags.
pub(crate) fn bind_to_device(program: &mut OpenProgramMut<'_>, ifindex: u32) {
    // SAFETY: the program is open, and the call only reads a field.
    let flags = unsafe { libbpf_sys::bpf_program__flags(program.as_libbpf_object().as_ptr()) };
    program.set_flags(flags | libbpf_sys::BPF_F_XDP_DEV_BOUND_ONLY);
    program.set_ifindex(ifindex);
}
