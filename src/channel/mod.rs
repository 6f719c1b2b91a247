//! How xskit's processes find and talk to each other.
//!
//! Each offer is a `SOCK_SEQPACKET` socket with the abstract name `xskit/TOPIC/PROCESS-NONCE`. Such a name
//! belongs to the network namespace, needs no directory, and vanishes with its process. Anyone may bind or
//! connect to one, so each end checks the other's user, and takes nothing that it reads on trust.

mod name;
mod peer;
mod search;
mod server;

pub(crate) use name::{Announcement, Name};
pub(crate) use peer::{Fault, Kind, MOST_BYTES, PATIENCE, Peer};
pub(crate) use search::{Answer, ask};
pub(crate) use server::Server;
