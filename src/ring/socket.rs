//! An AF_XDP socket as the kernel has it, and the trait that simulates the kernel behind one.

use std::fmt::Debug;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::panic::RefUnwindSafe;
use std::sync::Arc;

use super::memory::RingMemory;
use crate::sys::abi::{Desc, RingKind};

/// A descriptor, and the two rings that are the socket's own.
///
/// The kernel closes the socket when this and every clone of its rings are gone, since a mapping
/// keeps a socket open just as a descriptor does.
#[derive(Debug)]
pub(crate) struct RawSocket {
    /// The kernel produces into it. `None` if the socket only sends.
    pub(crate) rx: Option<RingMemory<Desc>>,
    /// The kernel consumes from it. `None` if the socket only receives.
    pub(crate) tx: Option<RingMemory<Desc>>,
    /// The socket that both rings were mapped from. With a simulated kernel it is only a placeholder.
    pub(crate) fd: OwnedFd,
}

impl RawSocket {
    /// Gives `fd` rings with these numbers of slots.
    pub(crate) fn create(fd: OwnedFd, rx: Option<u32>, tx: Option<u32>) -> nix::Result<Self> {
        let create_ring = |kind, slots| match slots {
            Some(slots) => RingMemory::create(fd.as_fd(), kind, slots).map(Some),
            None => Ok(None),
        };
        let rx = create_ring(RingKind::Rx, rx)?;
        let tx = create_ring(RingKind::Tx, tx)?;
        Ok(Self { rx, tx, fd })
    }

    /// Descriptors in the TX ring that the kernel has yet to take.
    pub(crate) fn unsent(&self) -> u32 {
        self.tx.as_ref().map_or(0, RingMemory::occupied)
    }
}

impl AsFd for RawSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

/// Stands in for the system calls on one device queue. `testing::simulator` implements it.
pub(crate) trait SimulatedKernel: Debug + Send + Sync + RefUnwindSafe {
    /// The driver's `ndo_xsk_wakeup`.
    fn kick(&self) -> nix::Result<()>;

    /// Gives the kernel a turn for a sender that would otherwise wait for it. False means that only the test
    /// does that.
    fn play_for_waiter(&self) -> crate::error::Result<bool>;

    /// Whether an XDP program is attached.
    fn has_program(&self) -> bool;

    /// Whether the simulator has let go of the rings and the frames.
    fn is_gone(&self) -> bool;

    /// Makes one more socket on the device queue, with rings of these numbers of slots.
    fn join(&self, rx_slots: Option<u32>, tx_slots: Option<u32>) -> nix::Result<Arc<RawSocket>>;
}
