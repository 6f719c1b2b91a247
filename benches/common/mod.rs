//! What the benchmarks share.

use xskit::packet::udp::{self, Endpoint};

/// A UDP packet of 64 bytes on the wire, between MAC addresses that no interface has.
pub fn small_packet() -> Vec<u8> {
    let end =
        |host| Endpoint { mac: [2, 0, 0, 0, 1, host], address: ([198, 19, 0, host], 9).into() };
    udp::build(end(1), end(2), &[0; 18]).unwrap()
}
