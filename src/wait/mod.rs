//! Waiting, for every kind of socket and on every runtime.
//!
//! A *source*, such as a `Socket` or a UDP socket, never sleeps by itself. When it has nothing to give, it
//! says what to wait on, as a [`WaitSet`], and what ends the wait, as an [`Until`]. A [`Backend`] carries
//! that out, and then the source looks again:
//!
//! ```text
//! loop {
//!     if let Some(packets) = source.try_recv()? { return Ready(packets) }
//!     ready!(backend.poll_wait(cx, source.set(), source.until()))?;
//! }
//! ```
//!
//! There are three back ends: [`Thread`] here, `executor::Local` and `tokio::Tokio`. A source makes its
//! choice with a [`Coalescer`], which lets packets gather, and an [`IdleTimer`], for what no event announces.

mod backoff;
mod coalesce;
mod runtime;
mod set;
mod thread;

pub(crate) use backoff::{Backoff, HEALTH_INTERVAL, IdleTimer};
#[cfg(any(feature = "tokio", feature = "udp"))]
pub(crate) use coalesce::Nap;
pub(crate) use coalesce::{Coalescer, DEFAULT_DELAY};
pub use runtime::Runtime;
pub(crate) use runtime::{Backend, Budget, Role, STOPPED, yield_to_others};
#[cfg(feature = "tokio")]
pub(crate) use set::Descriptor;
pub(crate) use set::{Until, WaitSet};
pub(crate) use thread::{Sleeper, Thread, ThreadWaker};
