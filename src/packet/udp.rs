//! UDP datagrams in Ethernet frames.

use std::net::SocketAddr;

use etherparse::PacketBuilder;

use crate::error::{Error, Result};

/// One end of a UDP flow.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub struct Endpoint {
    /// The Ethernet address: the host's own, or that of the router towards it.
    pub mac: [u8; 6],
    /// The IP address and port.
    pub address: SocketAddr,
}

const HOP_LIMIT: u8 = 64;

/// Builds a whole Ethernet frame that carries `payload`, with its checksums. This allocates: it is
/// for [templates](crate::UmemBuilder::template) and tests.
///
/// # Errors
///
/// [`ErrorKind::InvalidInput`](crate::ErrorKind::InvalidInput) if the two addresses are of
/// different families, or the payload does not fit a datagram.
pub fn build(from: Endpoint, to: Endpoint, payload: &[u8]) -> Result<Vec<u8>> {
    const OPERATION: &str = "build a UDP packet";
    let ethernet = PacketBuilder::ethernet2(from.mac, to.mac);
    let ip = match (from.address, to.address) {
        (SocketAddr::V4(a), SocketAddr::V4(b)) => {
            ethernet.ipv4(a.ip().octets(), b.ip().octets(), HOP_LIMIT)
        }
        (SocketAddr::V6(a), SocketAddr::V6(b)) => {
            ethernet.ipv6(a.ip().octets(), b.ip().octets(), HOP_LIMIT)
        }
        (a, b) => {
            let reason = format!("{a} and {b} are of different families");
            return Err(Error::invalid(OPERATION, reason, "use IPv4 or IPv6 for both"));
        }
    };
    let mut packet = Vec::new();
    ip.udp(from.address.port(), to.address.port())
        .write(&mut packet, payload)
        .map_err(|error| Error::invalid(OPERATION, error.to_string(), "use a shorter payload"))?;
    Ok(packet)
}
