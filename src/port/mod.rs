//! A whole interface: the program, and a socket on each queue.

mod bond;
mod builder;
mod opened;
mod opening;

pub use builder::PortBuilder;
pub use opened::{Mode, Port};
