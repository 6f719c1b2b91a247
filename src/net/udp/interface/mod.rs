//! The one `Port` that the UDP sockets of a process share on an interface, and its filter.

mod opening;
mod rings;
mod shared;
mod steering;
mod tags;

pub(super) use opening::OPERATION;
pub(super) use rings::{MAX_BATCH, TX_RING};
pub(super) use shared::{Interface, Slot};
pub(super) use steering::host_obstacle;
pub(super) use tags::hidden_tags;
