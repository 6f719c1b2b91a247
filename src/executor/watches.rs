//! Waits of one worker that each end once: for a [`Watchlist`], for a time, or for both.

use std::cell::{Cell, RefCell};
use std::os::fd::AsFd;
use std::sync::{Arc, Weak};
use std::task::Waker;
use std::time::{Duration, Instant};

use nix::poll::PollFlags;

use crate::async_socket::Watchlist;
use crate::sys::xsk;

/// A worker that does not sleep looks at the lists' descriptors once in this many turns.
const TURNS_PER_LOOK: u32 = 256;

pub(super) struct Watch {
    /// Weak, since a future that was dropped leaves its watch here, and the sockets must still close.
    pub(super) list: Weak<Watchlist>,
    /// Whether packets are to be left waiting.
    pub(super) naps: bool,
    pub(super) deadline: Option<Instant>,
    pub(super) waker: Waker,
}

#[derive(Default)]
pub(super) struct Watches {
    all: RefCell<Vec<Watch>>,
    turns: Cell<u32>,
}

impl Watches {
    /// It replaces an earlier one with the same waker.
    #[allow(dead_code, reason = "only the UDP socket asks")]
    pub(super) fn add(&self, watch: Watch) {
        let mut all = self.all.borrow_mut();
        all.retain(|earlier| !earlier.waker.will_wake(&watch.waker));
        all.push(watch);
    }

    /// Each list, and whether its watch naps.
    pub(super) fn lists(&self, found: &mut Vec<(Arc<Watchlist>, bool)>) {
        found.extend(self.all.borrow().iter().filter_map(|it| Some((it.list.upgrade()?, it.naps))));
    }

    pub(super) fn time_to_next(&self) -> Option<Duration> {
        let next = self.all.borrow().iter().filter_map(|watch| watch.deadline).min();
        next.map(|deadline| deadline.saturating_duration_since(Instant::now()))
    }

    /// `has_event` says that a sleep was ended by one of the descriptors.
    #[inline]
    pub(super) fn wake_due(&self, has_event: bool, is_stopping: bool) {
        self.turns.set((self.turns.get() + 1) % TURNS_PER_LOOK);
        let looks = has_event || self.turns.get() == 0;
        let is_due = |watch: &Watch| {
            let Some(list) = watch.list.upgrade() else { return watch.deadline.is_none() };
            let others = list.others.0.as_fd();
            if looks && xsk::poll(others, PollFlags::POLLIN, Duration::ZERO) == Ok(true) {
                list.note_event();
                return true;
            }
            is_stopping || !watch.naps && list.sockets.iter().any(|socket| socket.is_readable())
        };
        let has_expired = |watch: &Watch| watch.deadline.is_some_and(|at| at <= Instant::now());
        // A waker may add a watch, so none runs while the list is borrowed.
        let mut at = 0;
        while at < self.all.borrow().len() {
            let due = self.all.borrow().get(at).is_some_and(|it| is_due(it) || has_expired(it));
            let watch = due.then(|| self.all.borrow_mut().swap_remove(at));
            at += usize::from(!due);
            watch.into_iter().for_each(|watch| watch.waker.wake());
        }
    }
}
