//! What the kernel would do with a packet: where it would route it, and what the firewall would say.
//!
//! `route` answers the first question and `policy` the second. Both read the host's links and addresses
//! with `links`, read the kernel's structs with `fields`, and name IPv4 and IPv6 with `ip_version`.

mod fields;
mod ip_version;
mod links;
#[cfg(feature = "udp")]
pub(crate) mod policy;
pub mod route;
