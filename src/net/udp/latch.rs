//! Something that happens once, and that any number of tasks can wait for.

use std::future::poll_fn;
use std::task::Poll;

use super::waiters::{Ticket, Waiters};
use crate::lock::Lock;

#[derive(Debug)]
pub(in crate::net) struct Latch(Lock<State>);

#[derive(Debug)]
struct State {
    is_set: bool,
    waiters: Waiters,
}

/// A waiter's place, which it leaves when this is dropped.
struct Place<'a> {
    latch: &'a Latch,
    ticket: Ticket,
}

impl Latch {
    pub(super) fn new() -> Self {
        Self(Lock::new(State { is_set: false, waiters: Waiters::with_capacity(0) }))
    }

    pub(super) fn set(&self) {
        let mut state = self.0.lock();
        state.is_set = true;
        state.waiters.wake_all();
    }

    pub(super) fn is_set(&self) -> bool {
        self.0.lock().is_set
    }

    pub(in crate::net) async fn wait(&self) {
        let mut place = Place { latch: self, ticket: Ticket::default() };
        poll_fn(|cx| {
            let mut state = self.0.lock();
            if state.is_set {
                return Poll::Ready(());
            }
            state.waiters.enter(&mut place.ticket, cx.waker());
            Poll::Pending
        })
        .await;
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        self.latch.0.lock().waiters.leave(&mut self.ticket);
    }
}
