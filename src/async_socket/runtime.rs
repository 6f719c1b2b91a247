//! What an async socket needs of its runtime.

use std::fmt::Debug;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use crate::error::Result;
use crate::queue::SocketInfo;
use crate::socket::Nap;

/// What wakes an [`AsyncSocket`](super::AsyncSocket): [`executor::Local`](crate::executor::Local),
/// or `tokio::Tokio` with the `tokio` feature. Code that is generic over this runs under both.
pub trait Runtime: Driver {}

/// Receiving and sending may be driven by different tasks, so each has a timer of its own.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Side {
    Recv = 0,
    Send = 1,
}

/// What a runtime is told of a new socket. Generic code can name [`Driver`]'s methods through
/// [`Runtime`], but cannot make one of these, and so cannot get a driver to call them on.
#[derive(Debug)]
pub struct Registration<'a> {
    pub(crate) info: &'a Arc<SocketInfo>,
    /// Whether the socket has an RX ring. If not, nothing waits for its descriptor.
    pub receives: bool,
    /// Whether the socket came with a delay of its own.
    pub coalesces: bool,
}

/// A [`Nap`], in a type that [`Driver`] may name.
#[derive(Clone, Copy, Debug)]
pub struct Napping(pub(crate) Nap);

/// One socket's link to its runtime. It is `pub` because [`Runtime`] names it, and is not exported,
/// which seals that trait.
#[doc(hidden)]
pub trait Driver: Debug + Sized + Unpin {
    /// Registers `socket` with the runtime that runs the caller.
    fn register(socket: &Registration<'_>) -> Result<Self>;

    /// Called at the start of each poll. It is pending now and then, so that other tasks run even if
    /// this socket is always ready.
    fn poll_proceed(&mut self, cx: &mut Context<'_>, side: Side) -> Poll<Result<()>>;

    /// Ready when packets may have come. The caller then looks at the ring again.
    fn poll_readable(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>>;

    /// Ready when the nap may be over. Packets do not wake the task.
    fn poll_nap(&mut self, cx: &mut Context<'_>, nap: Napping) -> Poll<Result<()>>;

    /// The delay that this runtime has each socket coalesce with.
    fn delay(&self) -> Option<Duration>;

    /// Ready at the latest `pause` from now. A timer that is already set for sooner stays as it is.
    fn poll_timer(&mut self, cx: &mut Context<'_>, side: Side, pause: Duration) -> Poll<()>;

    /// Called after each receive that gave packets.
    fn note_received(&mut self, packets: usize);

    /// The driver for the sending half of a socket that is being split.
    fn for_sending_half(&self) -> Self;
}
