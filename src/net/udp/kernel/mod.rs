//! The ordinary sockets behind each of ours. They reserve the ports, and carry what AF_XDP does not.
//!
//! `sockets` binds them, `messages` sends and receives one datagram, and `turns` picks the socket to read.

mod messages;
mod ready;
mod sockets;

pub(super) use ready::ReadySockets;
pub(super) use sockets::Kernel;
