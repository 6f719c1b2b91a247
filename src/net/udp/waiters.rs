//! Those who wait for the same thing, of whom only one is woken.
//!
//! That one is the *leader*: it watches the descriptors for all. When it leaves, it wakes another to take its
//! place. The calls that wait on one socket have such a list, and so have the sockets that share rings.

use std::task::Waker;

use slab::Slab;

use super::Call;

/// A place in one list of [`Waiters`], or none.
#[derive(Debug, Default)]
pub(super) struct Ticket(Option<usize>);

/// It lives under a lock. Whenever any waiter is asleep, there is a leader.
#[derive(Debug)]
pub(super) struct Waiters {
    /// For each ticket, its index in `asleep`. A waiter that is awake will enter again or leave.
    tickets: Slab<Option<usize>>,
    /// The latest to enter is usually last.
    asleep: Vec<(usize, Waker)>,
    leader: Option<usize>,
}

impl Ticket {
    #[inline]
    pub(super) fn is_held(&self) -> bool {
        self.0.is_some()
    }
}

impl Waiters {
    pub(super) fn with_capacity(capacity: usize) -> Self {
        Self {
            tickets: Slab::with_capacity(capacity),
            asleep: Vec::with_capacity(capacity),
            leader: None,
        }
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.tickets.is_empty()
    }

    #[inline]
    pub(super) fn has_sleepers(&self) -> bool {
        !self.asleep.is_empty()
    }

    /// Whether any waiter sleeps and relies on the leader.
    pub(super) fn has_followers(&self) -> bool {
        self.asleep.iter().any(|&(key, _)| Some(key) != self.leader)
    }

    pub(super) fn is_asleep(&self, ticket: &Ticket) -> bool {
        ticket.0.is_some_and(|key| self.tickets[key].is_some())
    }

    /// Goes to sleep, and says whether the caller is the leader. A leader that is awake may never come back,
    /// so the caller takes its place.
    pub(super) fn enter(&mut self, ticket: &mut Ticket, waker: &Waker) -> bool {
        let key = *ticket.0.get_or_insert_with(|| self.tickets.insert(None));
        self.rouse(key, Call::Drop);
        if self.leader.is_none_or(|leader| self.tickets[leader].is_none()) {
            self.leader = Some(key);
        }
        self.tickets[key] = Some(self.asleep.len());
        self.asleep.push((key, waker.clone()));
        self.leader == Some(key)
    }

    /// Notes that the task of `waker` is running, so that it does not wake itself.
    #[inline]
    pub(super) fn note_awake(&mut self, ticket: &Ticket, waker: &Waker) {
        if let Some(key) = ticket.0
            && let Some(index) = self.tickets[key]
            && self.asleep[index].1.will_wake(waker)
        {
            self.rouse(key, Call::Drop);
        }
    }

    pub(super) fn leave(&mut self, ticket: &mut Ticket) {
        let Some(key) = ticket.0.take() else { return };
        self.rouse(key, Call::Drop);
        self.tickets.remove(key);
        if self.leader == Some(key) {
            self.leader = self.asleep.last().map(|&(next, _)| next);
            self.wake_leader();
        }
    }

    #[inline]
    pub(super) fn wake_leader(&mut self) {
        if let Some(leader) = self.leader {
            self.rouse(leader, Call::Wake);
        }
    }

    pub(super) fn wake_all(&mut self) {
        while let Some(&(key, _)) = self.asleep.last() {
            self.rouse(key, Call::Wake);
        }
    }

    /// Takes the waker of a waiter that is asleep, and has it woken or dropped once no lock is held.
    #[inline]
    fn rouse(&mut self, key: usize, call: fn(Waker) -> Call) {
        let Some(index) = self.tickets[key].take() else { return };
        let (_, waker) = self.asleep.swap_remove(index);
        if let Some(&(moved, _)) = self.asleep.get(index) {
            self.tickets[moved] = Some(index);
        }
        call(waker).run_unlocked();
    }
}
