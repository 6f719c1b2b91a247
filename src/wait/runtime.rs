//! The one trait that carries out a wait.

use std::fmt::Debug;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::task::{Context, Poll};
use std::time::Duration;

use super::set::{Until, WaitSet};
use crate::error::{ErrorKind, Fixed, Result};

pub(crate) const STOPPED: Fixed = Fixed {
    kind: ErrorKind::Stopped,
    operation: "go on waiting",
    reason: "the executor is stopping",
    remedy: "pass this error up, and the worker ends normally",
};

/// What wakes an [`AsyncSocket`](crate::socket::AsyncSocket) or an async UDP socket:
/// [`executor::Local`](crate::executor::Local), or `tokio::Tokio` with the `tokio` feature. Code that is
/// generic over this trait runs under both.
#[expect(private_bounds, reason = "it seals the trait, and keeps its methods from users")]
pub trait Runtime: Backend + Debug + Default + Send + Sync + Unpin + 'static {}

/// Carries out the waits of one direction of one source. Receiving and sending each have their own, since
/// different tasks may drive them.
pub(crate) trait Backend {
    /// Ready when the wait may be over, and the source is to look again. While it is pending, only the
    /// latest waker is woken.
    ///
    /// `executor::Local` is always pending, and the source looks again at its task's next poll. `Thread`
    /// sleeps here, and is pending only once the call's timeout is over.
    fn poll_wait(
        &mut self,
        cx: &mut Context<'_>,
        set: &Arc<WaitSet>,
        until: Until,
    ) -> Poll<Result<()>>;

    /// Binds it to the runtime that runs the caller now, and not at the first wait.
    fn bind_to_runtime(&mut self, _set: &Arc<WaitSet>, _role: Role) -> Result<()> {
        Ok(())
    }

    /// The delay that the caller's runtime has every socket coalesce with, if it chooses one.
    fn coalescing_delay() -> Option<Duration> {
        None
    }

    /// Whether the caller's runtime wants receivers to finish.
    #[inline]
    fn is_stopping() -> bool {
        false
    }

    /// Called after each receive that gave packets.
    #[inline]
    fn note_received(&mut self, _packets: usize) {}

    /// Runs `call`, but now and then is pending instead, so that other tasks run even if this source is
    /// always ready. An error counts too, or a task that ignores errors would never yield.
    #[inline(always)]
    fn in_turn<T>(
        budget: &Budget,
        cx: &mut Context<'_>,
        call: impl FnOnce(&mut Context<'_>) -> Poll<T>,
    ) -> Poll<T> {
        let used = budget.used.load(Ordering::Relaxed);
        let output = if used < budget.calls_per_turn { call(cx) } else { yield_to_others(cx) };
        let used = if output.is_ready() { used + 1 } else { 0 };
        budget.used.store(used, Ordering::Relaxed);
        output
    }
}

/// What a back end that is [bound](Backend::bind_to_runtime) to its runtime will be asked to wait for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Role {
    Sender,
    Receiver,
}

/// How many calls on one source may complete in a row, on a runtime that keeps no such count itself.
#[derive(Debug)]
pub(crate) struct Budget {
    calls_per_turn: u32,
    /// Since the last call that was pending. It is atomic only because tasks share a UDP socket.
    used: AtomicU32,
}

impl Budget {
    pub(crate) fn new(calls_per_turn: u32) -> Self {
        Self { calls_per_turn, used: AtomicU32::new(0) }
    }
}

/// Has the task polled again once the others have had a turn.
pub(crate) fn yield_to_others<T>(cx: &Context<'_>) -> Poll<T> {
    cx.waker().wake_by_ref();
    Poll::Pending
}
