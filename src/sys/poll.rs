//! Waiting for descriptors, with a time-out that is finer than a millisecond.

use std::os::fd::BorrowedFd;
use std::ptr;
use std::time::Duration;

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::time::TimeSpec;

/// Whether one of `events` came in time. A signal counts as the time running out.
pub(crate) fn one(fd: BorrowedFd<'_>, events: PollFlags, timeout: Duration) -> nix::Result<bool> {
    match ppoll(&mut [PollFd::new(fd, events)], Some(timeout.into()), None) {
        Ok(ready) => Ok(ready > 0),
        Err(Errno::EINTR) => Ok(false),
        Err(errno) => Err(errno),
    }
}

/// Sleeps until one of `fds` is ready, a signal comes, or the time is up. Unlike nix's entries these
/// borrow nothing, so a caller can keep its list from one wait to the next.
pub(crate) fn many(fds: &mut [libc::pollfd], timeout: Duration) -> nix::Result<()> {
    let timeout = TimeSpec::from(timeout);
    // SAFETY: both pointers are good for their lengths; a stale descriptor is only reported.
    let ready =
        unsafe { libc::ppoll(fds.as_mut_ptr(), fds.len() as _, timeout.as_ref(), ptr::null()) };
    match Errno::result(ready) {
        Ok(_) | Err(Errno::EINTR) => Ok(()),
        Err(errno) => Err(errno),
    }
}
