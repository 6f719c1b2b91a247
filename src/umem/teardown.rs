//! Finding out whether the kernel has let go of the frames of a device queue that was closed.

use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};
use std::time::{Duration, Instant};

use crate::retry;
use crate::ring::SimulatedKernel;
use crate::sys::xsk::{self, QueueAddress, QueueState};

/// How long the kernel may take to release a closed socket's queue and locked memory. It usually
/// takes some tens of milliseconds, and until then the socket looks just like a live one.
pub(crate) const RELEASE_WAIT: Duration = Duration::from_millis(750);

/// Who is at the other end of a device queue's rings.
#[derive(Clone, Debug)]
pub(crate) enum RingPeer {
    Kernel(QueueAddress),
    #[cfg_attr(not(feature = "testing"), expect(dead_code))]
    Memory(Arc<dyn SimulatedKernel>),
}

/// The kernel's release of a device queue after its last socket closes. It does that in the background,
/// and tells nobody.
#[derive(Clone)]
pub(super) struct Teardown {
    /// Who is asked about the release.
    peer: RingPeer,
    /// Whether a driver had the frames, and may use them for longer than its interface can be seen.
    zero_copy: bool,
    /// No check waits beyond this. It counts from the first check and not from the close, because
    /// detaching the XDP program resets some NICs, and that holds the release up for a second or more.
    deadline: Option<Instant>,
}

impl Teardown {
    /// For a device queue that is closing now.
    pub(super) fn of(peer: RingPeer, zero_copy: bool) -> Self {
        Self { peer, zero_copy, deadline: None }
    }

    /// Lets checks wait for the release from now on, unless they have had their time already.
    pub(super) fn start_waiting(&mut self) {
        self.deadline.get_or_insert_with(|| Instant::now() + RELEASE_WAIT);
    }

    /// Whether a successful bind to `address` proves this release.
    pub(super) fn is_at(&self, address: &QueueAddress) -> bool {
        matches!(&self.peer, RingPeer::Kernel(own) if own.is(address))
    }

    /// Whether it has certainly happened. Until the deadline, this waits for it.
    pub(super) fn is_done(&self) -> bool {
        let address = match &self.peer {
            RingPeer::Memory(kernel) => {
                let is_gone = kernel.is_gone();
                // Its last writes to the frames must come before those of their next owner.
                fence(Ordering::Acquire);
                return is_gone;
            }
            RingPeer::Kernel(address) => address,
        };
        let now = Instant::now();
        let time_left = self.deadline.unwrap_or(now).saturating_duration_since(now);
        let state = retry::until(
            time_left,
            || xsk::probe_queue(address),
            |state| match state {
                QueueState::Bound => false,
                // A NIC that moved to another namespace can be started again before the release.
                QueueState::DeviceGone => !self.zero_copy,
                QueueState::Free | QueueState::Unknown => true,
            },
        );
        matches!(state, QueueState::Free | QueueState::DeviceGone)
    }
}
