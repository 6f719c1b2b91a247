//! Transport protocols on top of AF_XDP sockets.

#[cfg(feature = "quinn-0_11")]
pub mod quinn;
#[cfg(feature = "smoltcp-0_14")]
pub mod smoltcp;
#[cfg(feature = "net")]
mod udp;

#[cfg(feature = "net")]
pub use udp::{
    Arrival, Datagram, Datagrams, Departure, Ecn, UdpSocket, UdpSocketBuilder, UdpStatistics,
};
