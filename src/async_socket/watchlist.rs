//! Several sockets and one further descriptor, which are waited for together.

#![allow(dead_code, reason = "only the UDP socket asks")]

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use nix::sys::epoll::Epoll;

use crate::queue::SocketInfo;
use crate::socket::Nap;

/// Its owner makes a new one when the sockets change.
#[derive(Debug)]
pub(crate) struct Watchlist {
    pub(crate) sockets: Vec<Arc<SocketInfo>>,
    /// Unlike a ring, it takes a system call to look at.
    pub(crate) others: Arc<Epoll>,
    /// Set by whoever sees that `others` is readable, and taken by the owner.
    has_event: AtomicBool,
    /// Whether an executor has set the sockets up for its way of waiting.
    pub(crate) is_set_up: AtomicBool,
}

/// What ends a wait, besides an event among the [others](Watchlist::others).
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Until {
    /// A packet, or else this time.
    Packet(Option<Duration>),
    Nap(Nap),
}

impl Watchlist {
    pub(crate) fn new(sockets: Vec<Arc<SocketInfo>>, others: Arc<Epoll>) -> Arc<Self> {
        Arc::new(Self { sockets, others, has_event: true.into(), is_set_up: false.into() })
    }

    pub(crate) fn note_event(&self) {
        self.has_event.store(true, Ordering::Relaxed);
    }

    #[inline]
    pub(crate) fn take_event(&self) -> bool {
        self.has_event.load(Ordering::Relaxed) && self.has_event.swap(false, Ordering::Relaxed)
    }
}

impl Until {
    /// What to ask of a timer that has slack.
    pub(crate) fn limit(self) -> Option<Duration> {
        match self {
            Self::Packet(limit) => limit,
            Self::Nap(nap) => Some(nap.less_slack()),
        }
    }

    pub(crate) fn naps(self) -> bool {
        matches!(self, Self::Nap(_))
    }
}
