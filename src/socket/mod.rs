//! A socket whose queues look after each other.

mod blocking;
mod closing;
mod coalesce;
mod direction;
mod kept;
mod nonblocking;
mod refill;
mod retry;
mod shareable;
mod state;

pub(crate) use blocking::STOPPED;
pub(crate) use closing::close_together;
#[allow(unused_imports, reason = "only the UDP socket asks")]
pub(crate) use coalesce::Coalescer;
pub(crate) use coalesce::Nap;
pub use direction::{Direction, Duplex, Receives, RecvOnly, SendOnly, Sends};
pub(crate) use kept::Kept;
pub(crate) use nonblocking::Sent;
pub(crate) use retry::{HEALTH_INTERVAL, Retry};
pub use state::Socket;
