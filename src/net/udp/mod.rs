//! The UDP socket.
//!
//! A `Udp` socket is one `Lane` of an `Endpoint`: a `Receiver` and a `Sender` on some of the queues.
//! The endpoint has an ordinary kernel socket, for whatever AF_XDP does not carry, and a `Path` to a
//! slot on each `Interface`, which all the sockets of the process share.

mod builder;
mod choices;
mod datagrams;
mod endpoint;
mod envelope;
mod history;
mod inlet;
mod interface;
mod kernel;
mod lane;
mod obstacles;
mod outlet;
mod pace;
mod path;
mod planner;
mod receiver;
mod sender;
mod settings;
mod socket;
mod state;
mod statistics;
mod succession;
mod waiters;
mod waiting;
mod watcher;
mod wire;

pub use crate::policy::Obstacle;
pub use builder::UdpBuilder;
pub use datagrams::{Datagram, Datagrams};
pub use envelope::{Arrival, Departure, Ecn};
pub use obstacles::obstacles;
pub use socket::{BlockingUdpSocket, LocalUdpSocket, MtuDiscovery, OnExecutor, OnThreads, Udp};
#[cfg(feature = "net")]
pub use socket::{OnTokio, UdpFramed, UdpSocket, UdpSocketBuilder};
pub use statistics::UdpStatistics;
pub use waiting::{Asynchronous, Waiting};
