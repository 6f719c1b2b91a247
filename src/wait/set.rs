//! What a source waits on, and until when.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use nix::sys::epoll::Epoll;

use super::coalesce::Nap;
use crate::queue::SocketInfo;

/// The file descriptors of one source. A plain socket is a set of one.
///
/// A set never changes, so a back end can keep what it has registered for as long as it is given the
/// same `Arc`. A source whose sockets change makes a new set.
#[derive(Debug)]
pub(crate) struct WaitSet {
    /// AF_XDP sockets, whose RX rings can be looked at with no system call.
    pub(crate) sockets: Vec<Arc<SocketInfo>>,
    /// The source's other file descriptors, such as the kernel sockets behind a UDP socket. A `Socket` has
    /// none. Only a system call tells whether one of them is readable.
    others: Option<Arc<Epoll>>,
    /// Set by the back end when it sees that `others` is readable, and taken by the source.
    has_event: AtomicBool,
}

impl WaitSet {
    pub(crate) fn new(sockets: Vec<Arc<SocketInfo>>, others: Option<Arc<Epoll>>) -> Arc<Self> {
        // An event may have come before the set was made.
        let has_event = AtomicBool::new(true);
        Arc::new(Self { sockets, others, has_event })
    }

    pub(crate) fn others(&self) -> Option<BorrowedFd<'_>> {
        self.others.as_ref().map(|epoll| epoll.0.as_fd())
    }

    pub(crate) fn note_event(&self) {
        self.has_event.store(true, Ordering::Relaxed);
    }

    /// Whether one of the other file descriptors has been readable since the last call.
    #[cfg(feature = "udp")]
    #[inline]
    pub(crate) fn take_event(&self) -> bool {
        self.has_event.load(Ordering::Relaxed) && self.has_event.swap(false, Ordering::Relaxed)
    }
}

/// What ends a wait. A time of zero means to let other tasks run, and then to look again.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Until {
    /// A packet, an event on the set's other file descriptors, or else this time.
    Packet(Option<Duration>),
    /// The end of the nap, or an event on the other file descriptors. Packets are left to gather.
    Nap(Nap),
    /// This time alone. A sender waits so, since no event announces a free frame or room in a TX ring:
    /// the descriptor is writable whenever the ring is half empty, whether packets are leaving or not.
    Retry(Duration),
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
        }
    }
}
