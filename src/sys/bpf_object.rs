//! The steps between opening an object file and loading it, which libbpf-rs does not wrap.

use libbpf_rs::{AsRawLibbpf, OpenObject, libbpf_sys};

use super::bpf_padding::with_room_to_grow;

/// Does all of the loading but that of the programs. Each program's instructions then include the functions
/// that it calls, and name the kernel's functions by their BTF ids.
pub(crate) fn prepare(object: &mut OpenObject) -> libbpf_rs::Result<()> {
    // SAFETY: the object is open. This moves the programs' instructions, and the exclusive borrow shows that
    // nobody has a slice of those.
    check(unsafe { libbpf_sys::bpf_object__prepare(object.as_libbpf_object().as_ptr()) })
}

/// Has the programs of an object that is [prepared](prepare) loaded for one device. Their flags must say so too.
pub(crate) fn bind_to_device(object: &mut OpenObject, index: u32) -> libbpf_rs::Result<()> {
    for mut program in object.progs_mut().filter(|program| program.autoload()) {
        program.set_ifindex(index);
        let mut code = with_room_to_grow(program.insns());
        let program = program.as_libbpf_object().as_ptr();
        // SAFETY: libbpf copies `code`. It frees the old instructions, and the exclusive borrow shows that nobody
        // has a slice of those.
        check(unsafe {
            libbpf_sys::bpf_program__set_insns(program, code.as_mut_ptr(), code.len() as _)
        })?;
    }
    Ok(())
}

fn check(status: i32) -> libbpf_rs::Result<()> {
    if status < 0 { Err(libbpf_rs::Error::from_raw_os_error(-status)) } else { Ok(()) }
}
