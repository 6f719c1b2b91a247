//! The ordinary sockets behind each of ours. They reserve the ports, and carry what AF_XDP does not.

mod messages;
mod sockets;
mod turns;

pub(super) use sockets::Kernel;
pub(super) use turns::Turns;
