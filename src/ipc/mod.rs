//! Talking to other processes. Start with `channel`, which finds them, checks their users and frames the
//! messages. Three protocols run over it:
//!
//! - `take_over`: a new process takes the place of an old one. If the old one goes on serving, `generations`
//!   tells the new one of it, and `forwarding` carries its datagrams.
//! - `sharing`: processes that each have queues of their own pass an interface's table of programs on.
//! - `dump`: a process sends copies of its packets to listeners.

pub(crate) mod channel;
pub mod dump;
#[cfg(feature = "udp")]
pub(crate) mod forwarding;
#[cfg(feature = "udp")]
pub(crate) mod generations;
pub(crate) mod sharing;
mod socket_list;
pub(crate) mod take_over;

pub(crate) use socket_list::SocketList;
