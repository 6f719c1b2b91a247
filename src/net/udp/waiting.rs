//! What a socket needs of whoever wakes it.

use std::fmt::Debug;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use crate::async_socket::{Until, Watchlist};
use crate::error::Result;

/// How a [`Udp`](super::Udp) socket waits: [`OnThreads`](super::OnThreads), or one of the
/// [`Asynchronous`] ways.
pub trait Waiting: Sealed {}

/// The ways whose waiting calls are futures: [`OnExecutor`](super::OnExecutor), and `OnTokio` with
/// the `net` feature.
pub trait Asynchronous: Waiting + Driver {}

/// It is `pub` because [`Waiting`] names it, and is not exported, which seals that trait.
#[doc(hidden)]
pub trait Sealed: Debug + Default + Send + Sync + Unpin + 'static {}

/// What a receiver waits for, in a type that [`Driver`] may name and that users cannot make.
#[derive(Clone, Copy, Debug)]
pub struct Expected<'a>(pub(super) &'a Arc<Watchlist>, pub(super) Until);

/// How long a sender waits, which is not zero.
#[derive(Clone, Copy, Debug)]
pub struct Pause(pub(super) Duration);

#[doc(hidden)]
pub trait Driver {
    /// Runs `call`, but now and then is pending instead, so that other tasks run even if this
    /// socket is always ready.
    fn in_turn<T>(
        &self,
        cx: &mut Context<'_>,
        call: impl FnOnce(&mut Context<'_>) -> Poll<T>,
    ) -> Poll<T>;

    /// Ready when the wait may be over. Only the latest waker is woken.
    fn poll_receiving(&self, cx: &mut Context<'_>, expected: Expected<'_>) -> Poll<Result<()>>;

    /// The same for a sender.
    fn poll_sending(&self, cx: &mut Context<'_>, pause: Pause) -> Poll<Result<()>>;
}
