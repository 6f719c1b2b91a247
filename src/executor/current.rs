//! What a value that belongs to no worker asks of the one that polls it.

#![allow(dead_code, reason = "only the UDP socket asks")]

use std::rc::Rc;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};
use std::task::Waker;
use std::time::{Duration, Instant};

use super::reactor::Reactor;
use super::watches::Watch;
use crate::async_socket::{Until, Watchlist};
use crate::error::{ErrorKind, Fixed, Result};
use crate::socket::STOPPED;

const NO_EXECUTOR: Fixed = Fixed {
    kind: ErrorKind::InvalidInput,
    operation: "wait",
    reason: "no executor runs here",
    remedy: "call this inside `Executor::block_on` or `Executor::run_async`",
};

fn current() -> Result<Rc<Reactor>> {
    Reactor::current().ok_or_else(|| NO_EXECUTOR.error())
}

/// Has `waker` woken once, when the wait is over. It fails once the executor is stopping.
pub(crate) fn watch(list: &Arc<Watchlist>, until: Until, waker: &Waker) -> Result<()> {
    let reactor = current()?;
    let context = &reactor.context;
    if context.handle.is_stopping() {
        return Err(STOPPED.error());
    }
    if !list.is_set_up.swap(true, Ordering::Relaxed) {
        list.sockets.iter().for_each(|socket| context.set_up_waiting(socket));
    }
    // The other ways to wait are chosen for their latency.
    let naps = until.naps() && !context.delay.is_zero();
    let deadline = until.limit().map(|limit| Instant::now() + limit);
    reactor.watches.add(Watch { list: Arc::downgrade(list), naps, deadline, waker: waker.clone() });
    Ok(())
}

/// Has `waker` woken after `pause`, for a sender that waits for room.
pub(crate) fn wake_sender(pause: Duration, waker: &Waker) -> Result<()> {
    let (reactor, deadline) = (current()?, Some(Instant::now() + pause));
    reactor.awaits_sending.set(true);
    reactor.watches.add(Watch { list: Weak::new(), naps: true, deadline, waker: waker.clone() });
    Ok(())
}
