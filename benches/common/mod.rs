//! What the benchmarks share. `lab/benches/rings.rs` uses it too.

use xskit::packet::udp::{self, Endpoint};

/// A host with a MAC address that no interface has.
fn stranger(host: u8) -> Endpoint {
    Endpoint { mac: [2, 0, 0, 0, 1, host], address: ([198, 19, 0, host], 9).into() }
}

/// A UDP packet of 64 bytes on the wire.
pub fn small_packet() -> Vec<u8> {
    udp::build(stranger(1), stranger(2), &[0; 18]).unwrap()
}
