//! The UDP socket.
//!
//! Rings belong to the queues of an interface's `Stack`, and a socket is an entry in that stack's table.
//!
//! | Thing | One for each | Holds |
//! |---|---|---|
//! | `Namespace` | network namespace | two threads, the copy of the host's policy, and the stacks |
//! | `Stack` | interface | the XDP program, an AF_XDP socket on each queue, and the table of sockets |
//! | `Endpoint` | bind | the kernel sockets that reserve the ports, and their settings |
//! | `SocketState` | `Udp` | an inbox, and what the socket reads from and sends through |
//!
//! `receiver` has a datagram's way in, and `sender` its way out. `demux` chooses among an endpoint's sockets, and
//! the older processes that still serve its address.

mod addressing;
mod admission;
mod builder;
mod config;
mod counters;
mod datagrams;
mod demux;
mod endpoint;
mod generic_mode;
#[cfg(feature = "testing")]
mod in_memory;
mod inbox;
mod kernel;
mod latch;
mod namespace;
mod obstacles;
mod pace;
mod path;
mod prepared;
mod receiver;
mod retries;
mod sender;
mod settings;
mod socket;
mod stack;
mod waiters;
mod wire;

pub use crate::host::policy::Obstacle;
// `waiters.rs` takes this from its parent, so that `tests/loom` can supply its own.
use crate::lock::Call;
pub use addressing::{Arrival, Departure, Ecn};
pub use builder::UdpBuilder;
pub use datagrams::{Datagram, Datagrams};
#[cfg(feature = "quinn-0_11")]
pub(in crate::net) use demux::CONNECTION_ID_LEN;
pub use demux::{DrainingProcess, SteerBy};
#[cfg(feature = "quinn-0_11")]
pub(in crate::net) use inbox::Inbox;
pub use obstacles::obstacles;
#[cfg(feature = "quinn-0_11")]
pub(in crate::net) use sender::RecentBursts;
pub use socket::{BlockingUdpSocket, LocalUdpSocket, MtuDiscovery, OnThreads, Udp};
#[cfg(feature = "net")]
pub use socket::{UdpFramed, UdpSocket};

const OPERATION: &str = "bind a UDP socket";
