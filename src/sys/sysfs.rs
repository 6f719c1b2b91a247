//! A view of sysfs from this thread's network namespace.

use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::ptr;

use nix::errno::Errno;

/// Mounts a sysfs that is attached to no directory, and vanishes when the returned root is closed.
/// `/sys` shows the namespace that mounted it, which is often another. Needs `CAP_SYS_ADMIN`.
pub(crate) fn mount_detached() -> nix::Result<OwnedFd> {
    const CLOEXEC: u32 = 1;
    const FSCONFIG_CMD_CREATE: u32 = 6;
    // SAFETY: both calls that reach this return a new descriptor, which nothing else owns.
    let own =
        |fd| Errno::result(fd).map(|fd: libc::c_long| unsafe { OwnedFd::from_raw_fd(fd as i32) });
    // SAFETY: the name is a C string.
    let context = own(unsafe { libc::syscall(libc::SYS_fsopen, c"sysfs".as_ptr(), CLOEXEC) })?;
    let (fd, none) = (context.as_raw_fd(), ptr::null::<u8>());
    // SAFETY: this command takes no key and no value.
    Errno::result(unsafe {
        libc::syscall(libc::SYS_fsconfig, fd, FSCONFIG_CMD_CREATE, none, none, 0)
    })?;
    // SAFETY: the call takes no pointer.
    own(unsafe { libc::syscall(libc::SYS_fsmount, fd, CLOEXEC, 0) })
}
