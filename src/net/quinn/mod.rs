//! QUIC through quinn 0.11. Needs the `quinn-0_11` feature.
//!
//! [`QuicServer`] has an endpoint for each core, and keeps its connections through a restart. [`QuinnSocket`] is one
//! socket for an endpoint that you make yourself. The manual has [a page on both](crate::manual::how_to::quic).

mod keys;
mod server;
mod socket;

pub use server::{QuicServer, QuicServerBuilder};
pub use socket::QuinnSocket;
