//! What every use of libbpf here shares: the capabilities that it needs, and making sense of its errors.

use libbpf_rs::{MapCore, MapHandle, Object};
use nix::errno::Errno;
use rustix::thread::CapabilitySet;

use crate::error::{Error, ErrorKind, Result};
use crate::sys::process;

pub(super) const LOAD: &str = "load the XDP program";

/// libelf reads an object in place, and wants it aligned.
#[repr(C, align(8))]
pub(super) struct Aligned<T: ?Sized>(pub(super) T);

/// The key of a map with one entry.
pub(super) const ONLY_KEY: [u8; 4] = [0; 4];

/// Call this before loading: without the capabilities, libbpf prints misleading guesses as it fails.
pub(super) fn check_capabilities() -> Result<()> {
    let admin = process::has(CapabilitySet::SYS_ADMIN);
    if admin || (process::has(CapabilitySet::BPF) && process::has(CapabilitySet::NET_ADMIN)) {
        return Ok(());
    }
    let (reason, remedy) = if process::in_user_namespace() {
        ("BPF programs cannot be loaded from a user namespace", "run as the host's root")
    } else {
        (
            "it needs CAP_BPF and CAP_NET_ADMIN",
            "run as root, or grant them with `setcap cap_net_raw,cap_net_admin,cap_bpf,cap_ipc_lock+ep`",
        )
    };
    Err(Error::new(ErrorKind::PermissionDenied, LOAD, reason, remedy).errno(Errno::EPERM))
}

pub(super) fn map(object: &Object, name: &str) -> libbpf_rs::Result<MapHandle> {
    MapHandle::try_from(&object.maps().find(|map| map.name() == name).ok_or_else(missing)?)
}

pub(super) fn missing() -> libbpf_rs::Error {
    libbpf_rs::Error::from_raw_os_error(libc::ENOENT)
}

pub(super) fn explain(operation: &'static str, error: &libbpf_rs::Error) -> Error {
    let text = format!("{error:#}");
    // libbpf-rs keeps the errno to itself, except in its message.
    let errno =
        text.rsplit_once("os error ").and_then(|(_, rest)| rest.trim_end_matches(')').parse().ok());
    match errno.map(Errno::from_raw) {
        Some(
            errno @ (Errno::EPERM | Errno::EACCES | Errno::EMFILE | Errno::ENFILE | Errno::ENOMEM),
        ) => Error::os(operation, errno),
        _ => Error::new(
            ErrorKind::Unsupported,
            operation,
            format!("libbpf reports: {text}"),
            "use Linux 5.12 or later with CONFIG_BPF_SYSCALL and CONFIG_XDP_SOCKETS",
        ),
    }
}
