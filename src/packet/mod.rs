//! Writing and changing packet headers, for forwarders, NATs and tunnels. For anything more, parse
//! the bytes with a crate such as etherparse.
//!
//! Each writer puts its header before what a packet already has, so they go from the inside out:
//!
//! ```
//! use std::net::SocketAddr;
//! use xskit::packet::{self, ip, udp};
//!
//! let from: SocketAddr = "192.0.2.1:5000".parse()?;
//! let to: SocketAddr = "192.0.2.2:7".parse()?;
//! let header = ip::Header::new(from.ip(), to.ip(), ip::UDP)?.ttl(8);
//! let mut batch = xskit::Umem::builder().frames(8).build()?.batch(8);
//! batch.push(b"payload")?;
//! for mut packet in &mut batch {
//!     udp::prepend(&mut packet, from, to)?;
//!     header.prepend(&mut packet)?;
//!     packet::prepend_ethernet(&mut packet, [2; 6], [4; 6], header.ether_type())?;
//!     assert_eq!(udp::parse(&packet)?.payload, b"payload");
//! }
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

// `ethernet`, `ip`, `icmp` and `udp` each have one header. `unfinished` finishes the checksums that a sender on
// the same machine left for a NIC.
mod ethernet;
pub mod icmp;
pub mod ip;
pub mod udp;
mod unfinished;

#[cfg(feature = "udp")]
pub(crate) use ethernet::ethernet_header;
pub(crate) use ethernet::{ETHERNET_LEN, MACS_LEN};
pub use ethernet::{pop_vlan_tag, prepend_ethernet, push_vlan_tag, set_macs, swap_macs, vlan_tag};
pub use unfinished::finish_checksum;

#[doc(no_inline)]
pub use crate::umem::VlanTag;

/// The Internet checksum of `bytes`, as a header holds it. It is zero for bytes that include their
/// own, correct checksum.
///
/// # Examples
///
/// ```
/// let mut echo_request = [8, 0, 0, 0, 0, 1, 0, 1];
/// let sum = xskit::packet::checksum(&echo_request);
/// echo_request[2..4].copy_from_slice(&sum);
/// assert_eq!(xskit::packet::checksum(&echo_request), [0, 0]);
/// ```
#[inline]
pub fn checksum(bytes: &[u8]) -> [u8; 2] {
    crate::checksum::Checksum::default().add(bytes).finish()
}
