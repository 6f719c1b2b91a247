//! Transport protocols on top of AF_XDP sockets.

#[cfg(feature = "quinn-0_11")]
pub mod quinn;
#[cfg(feature = "smoltcp-0_14")]
pub mod smoltcp;
#[cfg(feature = "udp")]
mod udp;

#[cfg(feature = "udp")]
pub use udp::*;
