//! A socket for async code, on any runtime that can wake it.

mod base;
mod recv;
mod runtime;
mod send;
#[cfg(feature = "tokio")]
mod stream;
mod watchlist;

pub use base::AsyncSocket;
pub use runtime::Runtime;
pub(crate) use runtime::{Driver, Napping, Registration, Side};
pub(crate) use watchlist::{Until, Watchlist};
