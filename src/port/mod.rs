//! A whole interface: the program, and a socket on each queue.
//!
//! `builder` writes the settings to the one `PortConfig` of `config`. `plan` checks them against the
//! interface and decides what to bind, without changing anything. `open` then carries the plan out, and is
//! the place to start reading.
//!
//! - `sockets`: making the UMEMs, and binding a socket to each queue
//! - `opened`: the `Port` that results
//! - `copies`: opening a port that gets copies
//! - `bond`: following which members a bond uses
//! - `take_over`: taking the place of another process's port
//! - `watch`: telling a `tracing` subscriber of the link's state

mod bond;
mod builder;
mod config;
mod copies;
mod open;
mod opened;
mod plan;
mod sockets;
mod take_over;
mod watch;

pub use builder::PortBuilder;
#[cfg(feature = "udp")]
pub(crate) use config::{FrameLimit, PortConfig, ProgramSource, UdpRings};
#[cfg(feature = "udp")]
pub(crate) use open::open_port;
pub use opened::{Mode, Port};
