//! The calls of [the module above](super), for a packet that starts with its IP header. A tunnel's inner
//! packets are like that.
//!
//! ```
//! use xskit::packet::udp::{self, Endpoint, bare};
//!
//! # let client = Endpoint { mac: [2, 0, 0, 0, 0, 1], address: "192.0.2.1:5000".parse()? };
//! # let server = Endpoint { mac: [2, 0, 0, 0, 0, 2], address: "192.0.2.2:7".parse()? };
//! let mut frame = udp::build(client, server, b"ping")?;
//! let packet = &mut frame[14..];
//! bare::reflect(packet)?;
//! assert_eq!(bare::parse(packet)?.destination, client.address);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

use std::net::SocketAddr;

use super::layout::UdpLayout;
use crate::error::Result;
use crate::umem::Packet;

/// The addresses and payload of a UDP packet that has no Ethernet header.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub struct Parsed<'a> {
    /// Who sent it.
    pub source: SocketAddr,
    /// Whom it is for.
    pub destination: SocketAddr,
    /// What it carries.
    pub payload: &'a [u8],
}

/// Reads the headers of a UDP packet. It does not verify checksums.
///
/// # Errors
///
/// As for [`udp::parse`](super::parse).
#[inline]
pub fn parse(packet: &[u8]) -> Result<Parsed<'_>> {
    let layout = UdpLayout::of_bare(packet)?;
    let payload = &packet[layout.payload()];
    Ok(Parsed { source: layout.source, destination: layout.destination, payload })
}

/// Turns a UDP packet into its own answer.
///
/// # Errors
///
/// As for [`udp::reflect`](super::reflect).
#[inline]
pub fn reflect(packet: &mut [u8]) -> Result<()> {
    UdpLayout::of_bare(packet)?.reflect(packet)
}

/// Like [`reflect`], without verifying the old checksums.
///
/// # Errors
///
/// As for [`udp::reflect_unchecked`](super::reflect_unchecked).
#[inline]
pub fn reflect_unchecked(packet: &mut [u8]) -> Result<()> {
    UdpLayout::of_bare(packet)?.reflect_unchecked(packet)
}

/// Like [`reflect`], with another payload.
///
/// # Errors
///
/// As for [`udp::reply`](super::reply).
#[inline]
pub fn reply(
    packet: &mut Packet<'_>,
    payload_len: usize,
    write: impl FnOnce(&mut [u8]),
) -> Result<()> {
    let layout = UdpLayout::of_bare(packet)?;
    layout.verify(packet)?;
    layout.reply(packet, payload_len, write)
}

/// Like [`reply`], without verifying the old checksums.
///
/// # Errors
///
/// As for [`udp::reply_unchecked`](super::reply_unchecked).
#[inline]
pub fn reply_unchecked(
    packet: &mut Packet<'_>,
    payload_len: usize,
    write: impl FnOnce(&mut [u8]),
) -> Result<()> {
    UdpLayout::of_bare(packet)?.reply(packet, payload_len, write)
}
