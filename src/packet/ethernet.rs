//! Ethernet headers and VLAN tags.

use crate::error::{ErrorKind, Fixed, Result};
use crate::umem::{Packet, VlanTag};

pub(crate) const ETHERNET_LEN: usize = 14;
/// The two addresses. The first tag, or else the EtherType, follows them.
pub(crate) const MACS_LEN: usize = 12;
const TAG_LEN: usize = 4;
const IPV4: u16 = 0x0800;
const IPV6: u16 = 0x86dd;
const TAG_TYPES: [u16; 3] = [0x8100, 0x88a8, 0x9100];

const NO_HEADER: Fixed = Fixed {
    kind: ErrorKind::Malformed,
    operation: "add a VLAN tag",
    reason: "the packet is shorter than an Ethernet header",
    remedy: "call `prepend_ethernet` first",
};

/// Where the IP header of an Ethernet frame starts. `None` unless its version agrees with the EtherType.
#[inline]
pub(super) fn find_ip(frame: &[u8]) -> Option<usize> {
    find_ip_at(frame, number_at(frame, MACS_LEN)?, ETHERNET_LEN)
}

/// Like [`find_ip`], where `ether_type` says what is at `start`: IP, or the rest of a tag.
#[inline]
pub(super) fn find_ip_at(packet: &[u8], mut ether_type: u16, mut start: usize) -> Option<usize> {
    loop {
        match (ether_type, packet.get(start)? >> 4) {
            (IPV4, 4) | (IPV6, 6) => return Some(start),
            _ if TAG_TYPES.contains(&ether_type) => {
                ether_type = number_at(packet, start + 2)?;
                start += TAG_LEN;
            }
            _ => return None,
        }
    }
}

#[inline]
pub(super) fn number_at(packet: &[u8], at: usize) -> Option<u16> {
    let bytes = packet.get(at..)?.first_chunk()?;
    Some(u16::from_be_bytes(*bytes))
}

/// Whether either address of an Ethernet header is a multicast or the broadcast address.
#[inline]
pub(super) fn has_group_address(frame: &[u8]) -> bool {
    (frame[0] | frame[6]) & 1 == 1
}

/// The first VLAN tag of an Ethernet frame. One that the NIC has
/// [stripped](crate::Device::keep_vlan_tags) is not there.
#[inline]
pub fn vlan_tag(frame: &[u8]) -> Option<VlanTag> {
    let tpid = number_at(frame, MACS_LEN)?;
    if !TAG_TYPES.contains(&tpid) || frame.len() < ETHERNET_LEN + TAG_LEN {
        return None;
    }
    Some(VlanTag { tpid, tci: number_at(frame, ETHERNET_LEN)? })
}

/// Adds a VLAN tag to an Ethernet frame, before any that it has.
///
/// # Errors
///
/// [`ErrorKind::InvalidLength`] if the packet lacks four bytes of headroom, or [`ErrorKind::Malformed`]
/// if it is shorter than an Ethernet header. It is then unchanged.
///
/// # Examples
///
/// ```
/// use xskit::packet::{self, VlanTag};
///
/// # let mut batch = xskit::Umem::builder().frames(8).build()?.batch(8);
/// # batch.push(&[0; 60])?;
/// let tag = VlanTag::new(7)?;
/// for mut packet in &mut batch {
///     packet::push_vlan_tag(&mut packet, tag)?;
///     assert_eq!(packet::pop_vlan_tag(&mut packet), Some(tag));
/// }
/// # Ok::<(), xskit::Error>(())
/// ```
#[inline]
pub fn push_vlan_tag(packet: &mut Packet<'_>, tag: VlanTag) -> Result<()> {
    if packet.len() < ETHERNET_LEN {
        return Err(NO_HEADER.error());
    }
    packet.grow_front(TAG_LEN)?;
    packet.copy_within(TAG_LEN..TAG_LEN + MACS_LEN, 0);
    packet[MACS_LEN..][..TAG_LEN].copy_from_slice(&tag.to_bytes());
    Ok(())
}

/// Removes the first VLAN tag of an Ethernet frame, if it has one.
#[inline]
pub fn pop_vlan_tag(packet: &mut Packet<'_>) -> Option<VlanTag> {
    let tag = vlan_tag(packet)?;
    packet.copy_within(..MACS_LEN, TAG_LEN);
    // This cannot fail, since an Ethernet header is left.
    packet.shrink_front(TAG_LEN).ok()?;
    Some(tag)
}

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
/// [`ErrorKind::InvalidLength`] if the packet lacks the headroom. It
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
