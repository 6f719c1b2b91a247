//! The netlink calls that only the UDP socket needs.

use std::io;

use netlink_packet_route::RouteNetlinkMessage;
use netlink_packet_route::link::LinkMessage;
use netlink_sys::Socket;
use netlink_sys::protocols::NETLINK_ROUTE;

use crate::error::{Error, Result};
use crate::sys::netlink::{self, LINK_HEADER, attribute, attribute_u32};

/// What building a packet needs to know of an interface.
#[derive(Debug)]
pub(super) struct LinkLayer {
    /// Loopback is not, though it has an address of six bytes.
    pub(super) is_ethernet: bool,
    pub(super) mac: [u8; 6],
    pub(super) mtu: u32,
}

impl LinkLayer {
    /// Asks in this thread's network namespace. It goes by the index, which survives a rename.
    pub(super) fn query(ifindex: u32) -> Result<Self> {
        let failed = |error| Error::io("look up the interface", &error);
        let mut request = LinkMessage::default();
        request.header.index = ifindex;
        let answer = netlink::route(RouteNetlinkMessage::GetLink(request), 0).map_err(failed)?;
        let (header, list) = answer
            .split_first_chunk::<LINK_HEADER>()
            .ok_or_else(|| failed(io::ErrorKind::UnexpectedEof.into()))?;
        let mac = attribute(list, libc::IFLA_ADDRESS).and_then(|mac| mac.try_into().ok());
        Ok(Self {
            is_ethernet: header[2..4] == libc::ARPHRD_ETHER.to_ne_bytes(),
            mac: mac.unwrap_or_default(),
            mtu: attribute_u32(list, libc::IFLA_MTU).unwrap_or(0),
        })
    }
}

/// A routing socket that stays open, and so stays in the namespace where it was made.
#[derive(Debug)]
pub(super) struct RouteSocket(Socket);

impl RouteSocket {
    pub(super) fn new() -> io::Result<Self> {
        netlink::connect(NETLINK_ROUTE).map(Self)
    }

    /// The request must have exactly one answer. A second would be read as that of the next request.
    pub(super) fn ask(&self, message: RouteNetlinkMessage) -> io::Result<Vec<u8>> {
        netlink::ask(&self.0, message, 0)
    }
}
