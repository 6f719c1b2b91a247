//! The ordinary sockets behind each of ours. They reserve the ports, and carry what AF_XDP does not.
//!
//! `sockets` binds them, `messages` turns datagrams into messages and back, and `reader` knows when to read.

mod messages;
mod reader;
mod sockets;

pub(super) use reader::KernelReader;
pub(super) use sockets::Kernel;
