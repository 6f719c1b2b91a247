//! Waits that join whichever runtime first polls them, and the next one once that has shut down.

#![allow(dead_code, reason = "only the UDP socket asks")]

use std::io;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll};
use std::time::Duration;

use ::tokio::io::unix::AsyncFd;

use super::gate::Gate;
use super::register::{Descriptor, OPERATION, current_runtime};
use crate::async_socket::{Until, Watchlist};
use crate::error::{Error, Result};
use crate::socket::Nap;

#[derive(Debug, Default)]
struct Lazy(Option<AsyncFd<Descriptor>>);

impl Lazy {
    /// Whether there was an event. If not, the next one wakes the task.
    fn take_event(
        &mut self,
        cx: &mut Context<'_>,
        make: impl FnOnce() -> io::Result<Descriptor>,
    ) -> Result<bool> {
        let async_fd = match &mut self.0 {
            Some(async_fd) => async_fd,
            None => {
                current_runtime()?;
                let made = make().and_then(Descriptor::register);
                self.0.insert(made.map_err(|error| Error::io(OPERATION, &error))?)
            }
        };
        // Cleared before the caller looks again, so whatever comes later makes a new edge.
        match async_fd.poll_read_ready(cx).map_ok(|mut readiness| readiness.clear_ready()) {
            Poll::Pending => return Ok(false),
            Poll::Ready(Ok(())) => async_fd.get_mut().gate().into_iter().for_each(Gate::note_event),
            Poll::Ready(Err(_)) => self.0 = None,
        }
        Ok(true)
    }

    /// Ready after an event on a gate. Until then, `arm` sets that up for one.
    fn poll_gate(
        &mut self,
        cx: &mut Context<'_>,
        arm: impl FnOnce(&mut Gate) -> nix::Result<()>,
    ) -> Poll<Result<()>> {
        if self.take_event(cx, || Ok(Descriptor::Gate(Gate::new()?)))? {
            return Poll::Ready(Ok(()));
        }
        let armed = self.0.as_mut().and_then(|it| it.get_mut().gate()).map_or(Ok(()), arm);
        armed.inspect_err(|_| self.0 = None).map_err(|errno| Error::os(OPERATION, errno))?;
        Poll::Pending
    }
}

/// Waits for the lists of one owner.
#[derive(Debug, Default)]
pub(crate) struct ListWait {
    /// The one that `gate` was made for.
    list: Weak<Watchlist>,
    gate: Lazy,
    others: Lazy,
}

impl ListWait {
    /// Ready when the wait may be over.
    pub(crate) fn poll(
        &mut self,
        cx: &mut Context<'_>,
        list: &Arc<Watchlist>,
        until: Until,
    ) -> Poll<Result<()>> {
        if self.list.as_ptr() != Arc::as_ptr(list) {
            (self.list, self.gate) = (Arc::downgrade(list), Lazy::default());
        }
        // A copy, since tokio must own what it watches.
        if self.others.take_event(cx, || list.others.0.try_clone().map(Descriptor::Other))? {
            list.note_event();
            return Poll::Ready(Ok(()));
        }
        let polled = self.gate.poll_gate(cx, |gate| gate.watch(&list.sockets, until));
        if polled.is_pending() && until == Until::Nap(Nap::Spin) {
            cx.waker().wake_by_ref();
        }
        polled
    }
}

/// A timer that counts in microseconds.
#[derive(Debug, Default)]
pub(crate) struct FineTimer(Lazy);

impl FineTimer {
    /// Ready at the latest `pause` from now, which is not zero.
    pub(crate) fn poll(&mut self, cx: &mut Context<'_>, pause: Duration) -> Poll<Result<()>> {
        self.0.poll_gate(cx, |gate| gate.set_timer(pause))
    }
}
