//! The UDP socket.
//!
//! A `Udp` socket is one `Lane` of a `LocalEndpoint`: a `Receiver` and a `Sender` on some of the queues.
//! The endpoint has an ordinary kernel socket, for whatever AF_XDP does not carry, and a `Path` to a
//! slot on each `Interface`, which all the sockets of the process share.

mod addressing;
mod builder;
mod config;
mod counters;
mod datagrams;
mod endpoint;
mod interface;
mod kernel;
mod lane;
mod obstacles;
mod pace;
mod path;
mod planner;
mod receiver;
mod rx_half;
mod sender;
mod settings;
mod socket;
mod state;
mod take_over;
mod tx_half;
mod waiters;
mod watcher;
mod wire;

pub use crate::host::policy::Obstacle;
pub use addressing::{Arrival, Departure, Ecn};
pub use builder::UdpBuilder;
pub use datagrams::{Datagram, Datagrams};
pub use obstacles::obstacles;
pub use socket::{BlockingUdpSocket, LocalUdpSocket, MtuDiscovery, OnThreads, Udp};
#[cfg(feature = "net")]
pub use socket::{UdpFramed, UdpSocket};
