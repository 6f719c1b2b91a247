//! The neighbour table, and having the kernel fill it.

use std::io;
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use foldhash::HashMap;

use super::message::HEADER;
use crate::host::fields::{u16_at, u32_at};
use crate::host::ip_version::IpVersion;
use crate::host::links::parse_address;
use crate::sys::messages::{self, Controls, Outgoing};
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
    let socket = UdpSocket::bind((IpVersion::of(address).unspecified_address(), 0))?;
    let mut controls = Controls::default();
    controls.add_interface(interface, address);
    let to = Some(SocketAddr::new(address, DISCARD_PORT).into());
    let empty = Outgoing { payload: &[], to, controls };
    Ok(messages::send_behind(socket.as_fd(), &[], &empty, libc::MSG_DONTROUTE)?)
}
