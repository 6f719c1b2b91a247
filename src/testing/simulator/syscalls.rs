//! What system calls would carry between sockets and the in-memory kernel.

use std::panic::RefUnwindSafe;
use std::sync::atomic::{AtomicBool, AtomicI32, Ordering::SeqCst};
use std::sync::{Arc, Mutex, OnceLock, PoisonError, Weak};

use nix::errno::Errno;
use nix::sys::eventfd::{EfdFlags, EventFd};

use crate::error::Result;
use crate::ring::{RawSocket, RingMemory, SimulatedKernel};

/// Plays the kernel on the thread of a sender that waits for it.
pub(crate) trait KernelPlayer: Send + Sync + RefUnwindSafe {
    fn play_for_waiter(&self) -> Result<()>;
}

#[derive(Debug, Default)]
pub(super) struct Syscalls {
    /// The kernel uses the rings for as long as this can be upgraded.
    pub(super) kernel: Weak<()>,
    /// Whether the driver's NAPI poll is due.
    pub(super) is_scheduled: AtomicBool,
    /// The errno that the driver answers a kick with, or 0.
    pub(super) refusal: AtomicI32,
    pub(super) has_program: AtomicBool,
    /// Sockets that have joined since the kernel last looked.
    pub(super) joined: Mutex<Vec<Weak<RawSocket>>>,
    pub(super) has_joined: AtomicBool,
    pub(super) player: OnceLock<Weak<dyn KernelPlayer>>,
}

impl SimulatedKernel for Syscalls {
    fn kick(&self) -> nix::Result<()> {
        match self.refusal.load(SeqCst) {
            0 => self.is_scheduled.store(true, SeqCst),
            errno => return Err(Errno::from_raw(errno)),
        }
        Ok(())
    }

    fn play_for_waiter(&self) -> Result<bool> {
        let Some(player) = self.player.get().and_then(Weak::upgrade) else { return Ok(false) };
        player.play_for_waiter()?;
        Ok(true)
    }

    fn has_program(&self) -> bool {
        self.has_program.load(SeqCst)
    }

    fn is_gone(&self) -> bool {
        self.kernel.strong_count() == 0
    }

    fn join(&self, rx_slots: Option<u32>, tx_slots: Option<u32>) -> nix::Result<Arc<RawSocket>> {
        let socket = new_socket(rx_slots, tx_slots, 0)?;
        let mut joined = self.joined.lock().unwrap_or_else(PoisonError::into_inner);
        joined.push(Arc::downgrade(&socket));
        self.has_joined.store(true, SeqCst);
        Ok(socket)
    }
}

/// A socket whose rings are plain memory, with indices that start at `first_index`.
pub(super) fn new_socket(
    rx_slots: Option<u32>,
    tx_slots: Option<u32>,
    first_index: u32,
) -> nix::Result<Arc<RawSocket>> {
    let new_ring = |slots| RingMemory::anonymous(slots, first_index);
    let rx = rx_slots.map(new_ring).transpose()?;
    let tx = tx_slots.map(new_ring).transpose()?;
    if let Some(tx) = &tx {
        tx.set_needs_wakeup(true);
    }
    // Any descriptor that never becomes readable will do.
    let fd = EventFd::from_flags(EfdFlags::EFD_CLOEXEC)?.into();
    Ok(Arc::new(RawSocket { rx, tx, fd }))
}
