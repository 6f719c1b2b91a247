//! Talking to other processes. Start with `channel`, which finds them, checks their users and frames the
//! messages. Three protocols run over it:
//!
//! - `take_over`: a new process takes the place of an old one.
//! - `sharing`: processes that each have queues of their own pass an interface's table of programs on.
//! - `dump`: a process sends copies of its packets to listeners.

pub(crate) mod channel;
pub mod dump;
pub(crate) mod sharing;
mod socket_list;
pub(crate) mod take_over;

pub(crate) use socket_list::SocketList;
