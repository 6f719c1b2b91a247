//! Watching the packets of another process, which goes on undisturbed. `xskit dump` is built on this.
//!
//! That process must be [dumpable](crate::PortBuilder::dumpable), and be this one's user unless that is root
//! with `CAP_NET_RAW`.

// `offer` is the side that has the packets, and describes the messages. `listener` is the other side,
// with one `connection` for each process.
mod connection;
mod listener;
mod offer;

pub use connection::Copied;
pub use listener::{Listener, Process};
pub(crate) use offer::Offer;
