//! The step between opening an object file and loading it, which libbpf-rs does not wrap.

use libbpf_rs::{AsRawLibbpf, OpenObject, libbpf_sys};

/// Does all of the loading but that of the programs. Each program's instructions then include the functions
/// that it calls, and name the kernel's functions by their BTF ids.
pub(crate) fn prepare(object: &mut OpenObject) -> libbpf_rs::Result<()> {
    // SAFETY: the object is open. This moves the programs' instructions, and the exclusive borrow shows that
    // nobody has a slice of those.
    let status = unsafe { libbpf_sys::bpf_object__prepare(object.as_libbpf_object().as_ptr()) };
    if status < 0 { Err(libbpf_rs::Error::from_raw_os_error(-status)) } else { Ok(()) }
}
