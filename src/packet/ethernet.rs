//! Ethernet headers.

use crate::error::Result;
use crate::umem::Packet;

pub(crate) const ETHERNET_LEN: usize = 14;

#[inline]
pub(crate) fn ethernet_header(
    source: [u8; 6],
    destination: [u8; 6],
    ether_type: u16,
) -> [u8; ETHERNET_LEN] {
    let mut header = [0; ETHERNET_LEN];
    set_macs(&mut header, source, destination);
    header[12..].copy_from_slice(&ether_type.to_be_bytes());
    header
}

/// Puts an Ethernet header before what `packet` has, as in [the module's example](super).
///
/// # Errors
///
/// [`ErrorKind::InvalidLength`](crate::ErrorKind::InvalidLength) if the packet lacks the headroom. It
/// is then unchanged.
#[inline]
pub fn prepend_ethernet(
    packet: &mut Packet<'_>,
    source: [u8; 6],
    destination: [u8; 6],
    ether_type: u16,
) -> Result<()> {
    let header = ethernet_header(source, destination, ether_type);
    packet.grow_front(ETHERNET_LEN)?.copy_from_slice(&header);
    Ok(())
}

/// Changes both addresses of an Ethernet header. A packet too short to have them is left as it is.
///
/// # Examples
///
/// ```
/// let mut packet = *b"AAAAAABBBBBB and the rest";
/// xskit::packet::set_macs(&mut packet, *b"source", *b"target");
/// assert_eq!(&packet, b"targetsource and the rest");
/// ```
#[inline]
pub fn set_macs(packet: &mut [u8], source: [u8; 6], destination: [u8; 6]) {
    if let Some(addresses) = packet.first_chunk_mut::<12>() {
        addresses.copy_from_slice([destination, source].as_flattened());
    }
}

/// Swaps the source and destination of an Ethernet header. A packet too short to have both is left
/// as it is.
///
/// # Examples
///
/// ```
/// let mut packet = *b"AAAAAABBBBBB and the rest";
/// xskit::packet::swap_macs(&mut packet);
/// assert_eq!(&packet, b"BBBBBBAAAAAA and the rest");
/// ```
#[inline]
pub fn swap_macs(packet: &mut [u8]) {
    let Some(addresses) = packet.first_chunk_mut::<12>() else { return };
    // Two loads and two stores, where swapping the halves takes four of each.
    let Some(&front) = addresses.first_chunk() else { return };
    let Some(&back) = addresses.last_chunk() else { return };
    let front = u64::from_le_bytes(front);
    let back = u64::from_le_bytes(back);
    addresses[..8].copy_from_slice(&(back >> 16 | front << 48).to_le_bytes());
    addresses[8..].copy_from_slice(&((front >> 16) as u32).to_le_bytes());
}
