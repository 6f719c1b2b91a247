//! The one `Port` that the UDP sockets of a process share on an interface, and the thread that keeps
//! its filter and its view of the kernel's tables up to date.

mod link;
mod rings;
mod shared;
mod watcher;

pub(super) use link::{Link, Snapshot};
pub(super) use rings::MAX_BATCH;
#[cfg(feature = "quinn-0_11")]
pub(super) use rings::TX_RING;
pub(super) use shared::{Interface, InterfaceOptions, OPERATION, Slot};
