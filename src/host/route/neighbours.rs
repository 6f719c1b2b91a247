//! The neighbour table, and having the kernel fill it.

use std::io::{self, IoSlice};
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use foldhash::HashMap;
use nix::sys::socket::{ControlMessage, MsgFlags, SockaddrStorage, sendmsg};

use super::message::HEADER;
use crate::host::fields::{u16_at, u32_at};
use crate::host::ip_version::IpVersion;
use crate::host::links::parse_address;
use crate::sys::netlink::{Dump, Message, attribute};

const DISCARD_PORT: u16 = 9;

/// An interface's index, and an address on its link.
pub(super) type NextHop = (u32, IpAddr);
pub(super) type Neighbours = HashMap<NextHop, Neighbour>;

#[derive(Clone, Debug)]
pub(super) struct Neighbour {
    pub(super) mac: [u8; 6],
    /// Present in the state `NUD_STALE`, and set until someone has the kernel check the address.
    pub(super) needs_check: Option<Arc<AtomicBool>>,
}

impl Neighbour {
    /// Whether putting it in the place of `old` changes nothing for a sender.
    pub(super) fn repeats(&self, old: &Self) -> bool {
        self.mac == old.mac && self.needs_check.is_none()
    }

    /// True for the one caller who is to send something through the kernel. The kernel confirms a stale
    /// neighbour only when it sends there itself.
    #[inline]
    pub(super) fn claim_check(&self) -> bool {
        let Some(needs_check) = &self.needs_check else { return false };
        // Loading first keeps every later caller from writing to a shared cache line.
        needs_check.load(Ordering::Relaxed) && needs_check.swap(false, Ordering::Relaxed)
    }
}

/// Which next hop a message is about, and its entry unless that is deleted or unusable.
pub(super) fn parse(message: Message<'_>) -> Option<(NextHop, Option<Neighbour>)> {
    let (header, attributes) = message.body.split_first_chunk::<HEADER>()?;
    let &[family, .., flags, _] = header;
    if IpVersion::of_family(family).is_none() || flags & libc::NTF_PROXY != 0 {
        return None;
    }
    let interface = u32_at(header, 4)?;
    let state = u16_at(header, 8)?;
    let address = parse_address(attribute(attributes, libc::NDA_DST)?)?;

    // `NDA_LLADDR` is there only in the states where the kernel would use the address.
    let mac = attribute(attributes, libc::NDA_LLADDR).unwrap_or_default();
    let mut neighbour = None;
    if message.kind == libc::RTM_NEWNEIGH
        && let Ok(mac) = mac.try_into()
    {
        let needs_check = match state {
            libc::NUD_STALE => Some(Arc::new(AtomicBool::new(true))),
            _ => None,
        };
        neighbour = Some(Neighbour { mac, needs_check });
    }
    Some(((interface, address), neighbour))
}

pub(super) fn dump() -> io::Result<Neighbours> {
    let mut neighbours = Neighbours::default();
    Dump::start(libc::RTM_GETNEIGH, &[0; HEADER])?.read_all(|message| {
        if let Some((next_hop, Some(neighbour))) = parse(message) {
            neighbours.insert(next_hop, neighbour);
        }
    })?;
    Ok(neighbours)
}

/// Has the kernel resolve or confirm a neighbour, by sending it an empty datagram. Asking over
/// netlink would need `CAP_NET_ADMIN`.
pub(super) fn solicit((interface, address): NextHop) -> io::Result<()> {
    let v4 = libc::in_pktinfo {
        ipi_ifindex: interface.cast_signed(),
        ipi_spec_dst: libc::in_addr { s_addr: 0 },
        ipi_addr: libc::in_addr { s_addr: 0 },
    };
    let v6 = libc::in6_pktinfo {
        ipi6_addr: libc::in6_addr { s6_addr: [0; 16] },
        ipi6_ifindex: interface,
    };
    let version = IpVersion::of(address);
    let by_interface = match version {
        IpVersion::V4 => ControlMessage::Ipv4PacketInfo(&v4),
        IpVersion::V6 => ControlMessage::Ipv6PacketInfo(&v6),
    };
    let socket = UdpSocket::bind((version.unspecified_address(), 0))?;
    let destination = SockaddrStorage::from(SocketAddr::new(address, DISCARD_PORT));
    let flags = MsgFlags::from_bits_retain(libc::MSG_DONTWAIT | libc::MSG_DONTROUTE);
    sendmsg(socket.as_raw_fd(), &[IoSlice::new(&[])], &[by_interface], flags, Some(&destination))?;
    Ok(())
}
