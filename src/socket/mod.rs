//! Sockets whose four queues look after each other: [`Socket`] for threads, and [`AsyncSocket`] for
//! futures.

// `state` has the type, and `nonblocking` the calls that move packets. `waiting` says what to wait for
// when those find nothing, and `blocking` and `asynchronous` hand that to a back end of `wait`.
mod asynchronous;
mod blocking;
mod direction;
mod give_back;
mod nonblocking;
mod port_resources;
mod refill;
mod shareable;
mod state;
mod waiting;

pub use asynchronous::AsyncSocket;
pub use direction::{Direction, Duplex, Receives, RecvOnly, SendOnly, Sends};
pub(crate) use nonblocking::Sent;
pub(crate) use port_resources::PortResources;
pub use state::Socket;
pub(crate) use state::close_together;

pub use crate::wait::Runtime;
