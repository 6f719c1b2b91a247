//! The neighbour table, and having the kernel fill it.

use std::io::{self, IoSlice};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use foldhash::HashMap;
use nix::sys::socket::{ControlMessage, MsgFlags, SockaddrStorage, sendmsg};

use super::parse::{self, FAMILIES, HEADER, word};
use crate::sys::netlink::{Dump, Message, attribute};

/// The port of the discard service.
const DISCARD: u16 = 9;

/// An interface's index, and an address on its link.
pub(super) type NextHop = (u32, IpAddr);
pub(super) type Neighbours = HashMap<NextHop, Neighbour>;

#[derive(Clone, Debug)]
pub(super) struct Neighbour {
    pub(super) mac: [u8; 6],
    /// Present in the state `NUD_STALE`, and set until someone has the kernel check the address.
    is_due: Option<Arc<AtomicBool>>,
}

impl Neighbour {
    /// True for the one caller who is to send something through the kernel. It confirms a stale
    /// neighbour only when it sends there itself.
    #[inline]
    pub(super) fn claim_check(&self) -> bool {
        let claim =
            |due: &AtomicBool| due.load(Ordering::Relaxed) && due.swap(false, Ordering::Relaxed);
        self.is_due.as_deref().is_some_and(claim)
    }
}

/// Which neighbour a message is about, and its address if that is usable.
pub(super) fn parse(message: Message<'_>) -> Option<(NextHop, Option<Neighbour>)> {
    let (header, list) = message.body.split_first_chunk::<HEADER>()?;
    let &[family, .., low, high, flags, _] = header;
    if !FAMILIES.contains(&family) || flags & libc::NTF_PROXY != 0 {
        return None;
    }
    let next_hop = (word(header, 1)?, parse::address(attribute(list, libc::NDA_DST)?)?);
    // `NDA_LLADDR` is there only in the states where the kernel would use the address.
    let mac = attribute(list, libc::NDA_LLADDR).filter(|_| message.kind == libc::RTM_NEWNEIGH);
    let is_stale = u16::from_ne_bytes([low, high]) == libc::NUD_STALE;
    let is_due = is_stale.then(|| Arc::new(true.into()));
    Some((next_hop, mac.and_then(|mac| Some(Neighbour { mac: mac.try_into().ok()?, is_due }))))
}

pub(super) fn read() -> io::Result<Neighbours> {
    let mut all = Neighbours::default();
    Dump::start(libc::RTM_GETNEIGH, &[0; HEADER])?
        .read_all(|message| all.extend(parse(message).and_then(|(at, it)| Some((at, it?)))))?;
    Ok(all)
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
    let (any, control): (IpAddr, _) = match address {
        IpAddr::V4(_) => (Ipv4Addr::UNSPECIFIED.into(), ControlMessage::Ipv4PacketInfo(&v4)),
        IpAddr::V6(_) => (Ipv6Addr::UNSPECIFIED.into(), ControlMessage::Ipv6PacketInfo(&v6)),
    };
    let (socket, to) = (UdpSocket::bind((any, 0))?, SocketAddr::new(address, DISCARD));
    let flags = MsgFlags::from_bits_retain(libc::MSG_DONTWAIT | libc::MSG_DONTROUTE);
    let to = SockaddrStorage::from(to);
    sendmsg(socket.as_raw_fd(), &[IoSlice::new(&[])], &[control], flags, Some(&to))?;
    Ok(())
}
