//! What a source waits on, and until when.

use std::fmt::Debug;
use std::os::fd::{AsFd, BorrowedFd};
use std::panic::RefUnwindSafe;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use super::coalesce::Nap;
use crate::queue::SocketInfo;

/// Anything that keeps one file descriptor open and unchanged.
pub(crate) trait Descriptor: AsFd + Debug + Send + Sync + RefUnwindSafe {}

impl<T: AsFd + Debug + Send + Sync + RefUnwindSafe> Descriptor for T {}

/// The file descriptors of one source: either AF_XDP sockets, or one descriptor of another kind.
///
/// A set never changes, so a back end can keep what it has registered for as long as it is given the
/// same `Arc`. A source whose descriptors change makes a new set.
#[derive(Debug)]
pub(crate) struct WaitSet {
    /// Their RX rings can be looked at with no system call.
    pub(crate) sockets: Vec<Arc<SocketInfo>>,
    /// Such as the kernel socket behind a UDP socket. Only a system call tells whether it is readable.
    pub(crate) other: Option<Arc<dyn Descriptor>>,
    /// Set by the back end when it sees that `other` is readable, and taken by the source.
    has_event: AtomicBool,
}

impl WaitSet {
    pub(crate) fn of_sockets(sockets: Vec<Arc<SocketInfo>>) -> Arc<Self> {
        Arc::new(Self { sockets, other: None, has_event: AtomicBool::new(false) })
    }

    #[cfg(any(feature = "udp", feature = "smoltcp-0_14"))]
    pub(crate) fn of_other(other: Arc<dyn Descriptor>) -> Arc<Self> {
        // An event may have come before the set was made.
        let has_event = AtomicBool::new(true);
        Arc::new(Self { sockets: Vec::new(), other: Some(other), has_event })
    }

    pub(crate) fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        let sockets = self.sockets.iter().map(|socket| socket.as_fd());
        sockets.chain(self.other.iter().map(|other| other.as_fd()))
    }

    pub(crate) fn note_event(&self) {
        self.has_event.store(true, Ordering::Relaxed);
    }

    #[cfg(feature = "udp")]
    pub(crate) fn has_event(&self) -> bool {
        self.has_event.load(Ordering::Relaxed)
    }

    /// Whether the other descriptor has been readable since the last call.
    #[cfg(feature = "udp")]
    #[inline]
    pub(crate) fn take_event(&self) -> bool {
        self.has_event.load(Ordering::Relaxed) && self.has_event.swap(false, Ordering::Relaxed)
    }
}

/// What ends a wait. A time of zero means to let other tasks run, and then to look again.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Until {
    /// A packet on any descriptor of the set, or else this time.
    Packet(Option<Duration>),
    /// The end of the nap. Packets are left to gather.
    Nap(Nap),
    /// This time alone. A sender waits so, since no event announces a free frame or room in a TX ring:
    /// the descriptor is writable whenever the ring is half empty, whether packets are leaving or not.
    Retry(Duration),
    /// Only the waker, since another waiter watches the same kernel socket.
    #[cfg(feature = "udp")]
    Woken,
}

impl Until {
    pub(crate) fn wants_packets(self) -> bool {
        matches!(self, Self::Packet(_))
    }

    /// The time to ask of a timer that has slack, as a thread's has.
    pub(crate) fn limit(self) -> Option<Duration> {
        match self {
            Self::Packet(limit) => limit,
            Self::Nap(nap) => Some(nap.less_slack()),
            Self::Retry(pause) => Some(pause),
            #[cfg(feature = "udp")]
            Self::Woken => None,
        }
    }
}
