//! A whole interface: the program, and a socket on each queue.

mod bond;
mod builder;
mod opened;
mod opening;
mod program_counts;
mod sockets;
mod succession;
mod watch;

pub use builder::PortBuilder;
#[allow(unused_imports, reason = "only the UDP socket asks")]
pub(crate) use builder::Steering;
pub use opened::{Mode, Port};
