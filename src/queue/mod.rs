//! The data path: a device queue, the sockets on it, and our end of each of their rings.
//!
//! Frames change owner here: what is published in the fill or TX ring is the kernel's, and what is
//! taken from the RX or completion ring is ours again. Making all of this is the job of `bind`.

#![allow(unsafe_code)]

mod busy_poll;
mod comp;
mod detour;
mod device_queue;
mod duties;
mod ends;
mod fill;
mod info;
mod kick;
mod map_entry;
mod miscount;
mod roster;
mod rx;
mod statistics;
mod tally;
mod tap;
mod tx;

pub use comp::CompQueue;
pub(crate) use detour::BondMember;
pub(crate) use device_queue::{Account, DeviceQueue, Location, Receiving, Sending};
pub(crate) use duties::Duty;
pub(crate) use ends::Ends;
pub use ends::Queues;
pub use fill::FillQueue;
pub(crate) use fill::fill_from_pool;
pub use info::SocketInfo;
pub use kick::Kick;
pub(crate) use map_entry::MapEntry;
pub(crate) use miscount::UNWRITTEN;
pub(crate) use roster::Roster;
pub use rx::RxQueue;
pub use statistics::{Occupancy, Statistics};
#[allow(unused_imports, reason = "only the UDP socket asks")]
pub(crate) use tally::Tally;
pub(crate) use tap::{Backlog, CHUNK_BYTES, MOST_LISTENERS, Record, Tap};
pub use tx::TxQueue;
