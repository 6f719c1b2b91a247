//! What system calls would carry between sockets and the in-memory kernel.

use std::sync::atomic::{AtomicBool, AtomicI32, Ordering::SeqCst};
use std::sync::{Mutex, Weak};

use nix::errno::Errno;

use super::socket::RawSocket;

#[derive(Debug, Default)]
#[cfg_attr(not(feature = "testing"), expect(dead_code))]
pub(crate) struct StandIn {
    /// The kernel uses the rings for as long as this can be upgraded.
    pub(crate) kernel: Weak<()>,
    /// Whether the driver's NAPI poll is due.
    pub(crate) is_scheduled: AtomicBool,
    /// The errno that the driver answers a kick with, or 0.
    pub(crate) refusal: AtomicI32,
    pub(crate) has_program: AtomicBool,
    /// Sockets that have joined since the kernel last looked.
    pub(crate) joined: Mutex<Vec<Weak<RawSocket>>>,
    pub(crate) has_joined: AtomicBool,
}

impl StandIn {
    /// The driver's `ndo_xsk_wakeup`.
    pub(crate) fn kick(&self) -> nix::Result<()> {
        match self.refusal.load(SeqCst) {
            0 => self.is_scheduled.store(true, SeqCst),
            errno => return Err(Errno::from_raw(errno)),
        }
        Ok(())
    }
}
