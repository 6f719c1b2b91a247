//! The ICMP and ICMPv6 errors with which a router answers a packet that it cannot forward.
//!
//! traceroute depends on [`Problem::TimeExceeded`], and TCP stalls on a narrow link without
//! [`Problem::TooBig`]. Limit the rate of the errors that you send, since anyone can forge the source of
//! the packets that cause them.

use std::net::{IpAddr, Ipv4Addr};

use super::ethernet::{self, swap_macs};
use super::ip::{self, IpLayout};
use crate::checksum::Checksum;
use crate::error::{ErrorKind, Fixed, Result};
use crate::umem::Packet;

pub(super) const ICMP_LEN: usize = 8;
/// The longest IP packets that every host of each version must take.
const IPV4_LONGEST: usize = 576;
const IPV6_LONGEST: usize = 1280;
/// The type of service of a router's own messages.
const INTERNETWORK_CONTROL: u8 = 0xc0;
const ICMPV6_REDIRECT: u8 = 137;

const NOT_IP: Fixed = Fixed {
    kind: ErrorKind::Malformed,
    operation: "make an ICMP error",
    reason: "the packet is not IPv4 or IPv6, or its header is damaged",
    remedy: "drop it",
};

const UNANSWERABLE: Fixed = Fixed {
    kind: ErrorKind::Malformed,
    operation: "make an ICMP error",
    reason: "the packet is an ICMP error or a later fragment, or is not from one host to one other",
    remedy: "drop it silently, as RFC 1812 and RFC 4443 demand",
};

/// Why a packet was not delivered. Each has a type and a code in both versions of ICMP.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
#[non_exhaustive]
pub enum Problem {
    /// Its TTL or hop limit ran out.
    TimeExceeded,
    /// It is too long for the next link, and must not be fragmented.
    TooBig {
        /// The longest IP packet that the link takes.
        mtu: u32,
    },
    /// There is no route to its destination.
    NoRoute,
    /// Its destination does not answer on the last link.
    HostUnreachable,
    /// Nothing listens on its port.
    PortUnreachable,
    /// A rule forbids it.
    Prohibited,
}

impl Problem {
    /// The ICMP header, with a checksum of zero.
    fn header(self, is_ipv4: bool) -> [u8; ICMP_LEN] {
        let (in_ipv4, in_ipv6) = match self {
            Self::TimeExceeded => ([11, 0], [3, 0]),
            Self::TooBig { .. } => ([3, 4], [2, 0]),
            Self::NoRoute => ([3, 0], [1, 0]),
            Self::HostUnreachable => ([3, 1], [1, 3]),
            Self::PortUnreachable => ([3, 3], [1, 4]),
            Self::Prohibited => ([3, 13], [1, 1]),
        };
        let mut header = [0; ICMP_LEN];
        header[..2].copy_from_slice(if is_ipv4 { &in_ipv4 } else { &in_ipv6 });
        if let Self::TooBig { mtu } = self {
            let mtu = if is_ipv4 { mtu.min(u16::MAX.into()) } else { mtu };
            header[4..].copy_from_slice(&mtu.to_be_bytes());
        }
        header
    }
}

/// Whether a message of this type is an error, which quotes the packet that caused it.
#[inline]
pub(super) fn is_error(icmp_type: u8, is_ipv4: bool) -> bool {
    if is_ipv4 { matches!(icmp_type, 3 | 4 | 5 | 11 | 12) } else { icmp_type < 128 }
}

/// Turns an Ethernet frame into the error about it, from the address `source` back to its sender. The
/// error keeps the frame's VLAN tags, and quotes as much of the packet as the standards allow.
///
/// Call it before you translate the packet, and send the error out of the interface that the packet came in on.
///
/// # Errors
///
/// The packet is unchanged after each of these.
///
/// - [`ErrorKind::Malformed`] if it is not IP, or if it must get no error: it is an ICMP error itself, is
///   a fragment other than the first, or is to or from a multicast or broadcast address.
/// - [`ErrorKind::InvalidInput`] if `source` is of the other family.
/// - [`ErrorKind::InvalidLength`] if the packet lacks 28 bytes of headroom, or 48 for IPv6.
///
/// # Examples
///
/// ```
/// use xskit::packet::icmp::{self, Problem};
/// use xskit::packet::ip::Editor;
/// use xskit::packet::udp::{self, Endpoint};
///
/// # let client = Endpoint { mac: [2; 6], address: "10.0.0.7:5000".parse()? };
/// # let server = Endpoint { mac: [4; 6], address: "192.0.2.2:53".parse()? };
/// # let mut batch = xskit::Umem::builder().frames(8).build()?.batch(8);
/// batch.push(&udp::build(client, server, &[0; 1400])?)?;
/// for mut packet in &mut batch {
///     icmp::error(&mut packet, Problem::TooBig { mtu: 1280 }, "10.0.0.1".parse()?)?;
///     assert_eq!(Editor::new(&mut packet)?.destination(), client.address.ip());
/// }
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn error(packet: &mut Packet<'_>, problem: Problem, source: IpAddr) -> Result<()> {
    let ip_start = ethernet::find_ip(packet).ok_or_else(|| NOT_IP.error())?;
    if ethernet::has_group_address(packet) {
        return Err(UNANSWERABLE.error());
    }
    write_error(packet, ip_start, problem, source)?;
    swap_macs(packet);
    Ok(())
}

/// Like [`error`], for a packet that starts with its IP header, as one from a tunnel does.
///
/// # Errors
///
/// As for [`error`].
pub fn bare_error(packet: &mut Packet<'_>, problem: Problem, source: IpAddr) -> Result<()> {
    write_error(packet, 0, problem, source)
}

fn write_error(
    packet: &mut Packet<'_>,
    ip_start: usize,
    problem: Problem,
    source: IpAddr,
) -> Result<()> {
    let layout = read_offender(&packet[ip_start..])?;
    let is_ipv4 = layout.is_ipv4();
    let sender = layout.addresses[0];
    let (protocol, longest) =
        if is_ipv4 { (ip::ICMP, IPV4_LONGEST) } else { (ip::ICMPV6, IPV6_LONGEST) };
    let mut header = ip::Header::new(source, sender, protocol)?;
    if is_ipv4 {
        header = header.traffic_class(INTERNETWORK_CONTROL);
    }

    // The new headers go between the link's header and the old IP header.
    let added = header.len() + ICMP_LEN;
    packet.grow_front(added)?;
    packet.copy_within(added..added + ip_start, 0);
    packet.resize(ip_start + longest.min(added + layout.payload.end))?;

    let message = &mut packet[ip_start + header.len()..];
    message[..ICMP_LEN].copy_from_slice(&problem.header(is_ipv4));
    let mut sum = Checksum::default();
    if !is_ipv4 {
        sum = Checksum::between(header.addresses, protocol, message.len());
    }
    let sum = sum.add(message).finish();
    message[2..4].copy_from_slice(&sum);
    header.write(&mut packet[ip_start..]);
    Ok(())
}

/// The layout of a packet, if it may be answered with an error.
fn read_offender(bytes: &[u8]) -> Result<IpLayout> {
    let layout = IpLayout::of_whole(bytes).ok_or_else(|| NOT_IP.error())?;
    let is_ipv4 = layout.is_ipv4();
    if is_ipv4 && !Checksum::default().add(&bytes[..usize::from(bytes[0] & 0x0f) * 4]).is_valid() {
        return Err(NOT_IP.error());
    }
    if !layout.addresses.into_iter().all(is_one_host) || !layout.has_transport_header() {
        return Err(UNANSWERABLE.error());
    }
    let icmp = if is_ipv4 { ip::ICMP } else { ip::ICMPV6 };
    if layout.protocol == icmp {
        let is_answerable = bytes[layout.payload.clone()]
            .first()
            .is_some_and(|&kind| !is_error(kind, is_ipv4) && kind != ICMPV6_REDIRECT);
        if !is_answerable {
            return Err(UNANSWERABLE.error());
        }
    }
    Ok(layout)
}

fn is_one_host(address: IpAddr) -> bool {
    let is_group = address.is_multicast() || address == Ipv4Addr::BROADCAST;
    !is_group && !address.is_unspecified() && !address.is_loopback()
}
