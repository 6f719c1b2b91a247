//! Netlink: single requests, attributes, and subscribing to notifications. `messages` reads dumps and
//! the contents of notifications. `netdev` has the family of that name. `changes` makes and changes
//! interfaces.

mod changes;
#[cfg_attr(not(feature = "route"), expect(dead_code, reason = "`netdev` needs only a requester"))]
mod messages;
mod netdev;

use std::convert::Infallible;
use std::ffi::CStr;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use netlink_packet_core::{
    DefaultNla, Emitable, NLM_F_ACK, NLM_F_REQUEST, NetlinkDeserializable, NetlinkHeader,
    NetlinkMessage, NetlinkPayload, NetlinkSerializable, NlasIterator,
};
use netlink_sys::protocols::{NETLINK_GENERIC, NETLINK_ROUTE};
use netlink_sys::{Socket, SocketAddr};
use rustix::io::Errno;
use rustix::net::{RecvFlags, recv};

pub(crate) use changes::{LinkChanges, NewVeth};
#[cfg(feature = "route")]
pub(crate) use messages::Dump;
pub(crate) use messages::{Message, Requester};
pub(crate) use netdev::{Napi, NapiOption, Netdev, QueueId, QueueType};

/// The length of `struct ifinfomsg`, which comes before a link's attributes.
pub(crate) const LINK_HEADER: usize = 16;
/// The length of `struct genlmsghdr`: a command, a version and padding.
const GENERIC_HEADER: usize = 4;
/// How many datagrams of notifications one call takes, so that a flood cannot hold a thread for ever.
const MOST_AT_A_TIME: usize = 1 << 12;

/// An answer left unparsed, so that attributes from a newer kernel cannot fail the whole of it.
struct Unparsed(Vec<u8>);

impl NetlinkDeserializable for Unparsed {
    type Error = Infallible;

    fn deserialize(_: &NetlinkHeader, payload: &[u8]) -> Result<Self, Infallible> {
        Ok(Self(payload.to_vec()))
    }
}

/// A request with a fixed header and attributes.
struct SimpleRequest<const HEADER: usize> {
    kind: u16,
    header: [u8; HEADER],
    arguments: Vec<DefaultNla>,
}

impl<const HEADER: usize> NetlinkSerializable for SimpleRequest<HEADER> {
    fn message_type(&self) -> u16 {
        self.kind
    }

    fn buffer_len(&self) -> usize {
        HEADER + self.arguments.as_slice().buffer_len()
    }

    fn serialize(&self, buffer: &mut [u8]) {
        let (header, list) = buffer.split_at_mut(HEADER);
        header.copy_from_slice(&self.header);
        self.arguments.as_slice().emit(list);
    }
}

/// The attributes of the answer to a request of generic netlink.
fn generic(family: u16, command: u8, argument: DefaultNla) -> io::Result<Vec<u8>> {
    let request =
        SimpleRequest { kind: family, header: [command, 1, 0, 0], arguments: vec![argument] };
    let answer = exchange(NETLINK_GENERIC, request, 0)?;
    Ok(answer.get(GENERIC_HEADER..).unwrap_or_default().to_vec())
}

/// The `struct ifinfomsg` and the attributes of the interface with this index, or if that is 0, this name.
pub(crate) fn link(index: u32, name: Option<&str>) -> io::Result<Vec<u8>> {
    let mut header = [0; LINK_HEADER];
    header[4..8].copy_from_slice(&index.to_ne_bytes());
    let argument =
        name.map(|name| DefaultNla::new(libc::IFLA_IFNAME, [name.as_bytes(), &[0]].concat()));
    route(SimpleRequest { kind: libc::RTM_GETLINK, header, arguments: Vec::from_iter(argument) }, 0)
}

/// The number by which this thread's network namespace knows another, as in `IFLA_LINK_NETNSID`. It is
/// negative if none was ever needed.
pub(crate) fn namespace_id(namespace: BorrowedFd<'_>) -> io::Result<Option<i32>> {
    const NETNSA_NSID: u16 = 1;
    const NETNSA_FD: u16 = 3;
    /// `struct rtgenmsg`, with its padding.
    const HEADER: usize = 4;
    let descriptor = namespace.as_raw_fd();
    let arguments = vec![DefaultNla::new(NETNSA_FD, descriptor.to_ne_bytes().to_vec())];
    let answer =
        route(SimpleRequest { kind: libc::RTM_GETNSID, header: [0; HEADER], arguments }, 0)?;
    let list = answer.get(HEADER..).unwrap_or_default();
    Ok(fixed(list, NETNSA_NSID).map(i32::from_ne_bytes))
}

/// The id of the generic netlink family `name`, or `None` if this kernel lacks it.
fn family(name: &CStr) -> io::Result<Option<u16>> {
    let argument =
        DefaultNla::new(libc::CTRL_ATTR_FAMILY_NAME as u16, name.to_bytes_with_nul().to_vec());
    match generic(libc::GENL_ID_CTRL as u16, libc::CTRL_CMD_GETFAMILY as u8, argument) {
        Ok(list) => Ok(fixed(&list, libc::CTRL_ATTR_FAMILY_ID as u16).map(u16::from_ne_bytes)),
        Err(error) if error.raw_os_error() == Some(libc::ENOENT) => Ok(None),
        Err(error) => Err(error),
    }
}

/// Sends `message` in this thread's network namespace. The answer is empty for an acknowledgement.
pub(crate) fn route(message: impl NetlinkSerializable, flags: u16) -> io::Result<Vec<u8>> {
    exchange(NETLINK_ROUTE, message, flags)
}

/// The answer to a request that has only a fixed header.
#[cfg(feature = "udp")]
pub(crate) fn get<const LEN: usize>(
    protocol: isize,
    kind: u16,
    header: [u8; LEN],
) -> io::Result<Vec<u8>> {
    exchange(protocol, SimpleRequest { kind, header, arguments: Vec::new() }, 0)
}

/// Asks on a socket that is closed afterwards, so an acknowledgement after the answer can go unread.
fn exchange(protocol: isize, message: impl NetlinkSerializable, flags: u16) -> io::Result<Vec<u8>> {
    ask(&connect(protocol)?, message, NLM_F_ACK | flags)
}

/// A socket to the kernel of this thread's network namespace.
pub(crate) fn connect(protocol: isize) -> io::Result<Socket> {
    let socket = Socket::new(protocol)?;
    socket.connect(&SocketAddr::new(0, 0))?;
    Ok(socket)
}

/// Sends `message`, and gives the payload of the first answer. A netlink error becomes an `Err`.
pub(crate) fn ask(
    socket: &Socket,
    message: impl NetlinkSerializable,
    flags: u16,
) -> io::Result<Vec<u8>> {
    let mut header = NetlinkHeader::default();
    header.flags = NLM_F_REQUEST | flags;
    let mut request = NetlinkMessage::new(header, NetlinkPayload::InnerMessage(message));
    request.finalize();
    let mut bytes = vec![0; request.buffer_len()];
    request.serialize(&mut bytes);

    socket.send(&bytes, 0)?;
    let (answer, _) = socket.recv_from_full()?;
    let answer = NetlinkMessage::<Unparsed>::deserialize(&answer).map_err(io::Error::other)?;
    match answer.payload {
        NetlinkPayload::InnerMessage(Unparsed(payload)) => Ok(payload),
        NetlinkPayload::Error(error) if error.code.is_some() => Err(error.to_io()),
        _ => Ok(Vec::new()),
    }
}

/// The value of the attribute `kind` in a list of attributes.
pub(crate) fn attribute(list: &[u8], kind: u16) -> Option<&[u8]> {
    attributes(list).find(|&(found, _)| found == kind).map(|(_, value)| value)
}

/// The kind and the value of each attribute in a list.
pub(crate) fn attributes(list: &[u8]) -> impl Iterator<Item = (u16, &[u8])> {
    NlasIterator::new(list).map_while(|nla| {
        let nla = nla.ok()?;
        let kind = nla.kind();
        let end = usize::from(nla.length());
        // The value follows the length and the kind, of two bytes each.
        let value = nla.into_inner().get(4..end)?;
        Some((kind, value))
    })
}

pub(crate) fn attribute_u32(list: &[u8], kind: u16) -> Option<u32> {
    fixed(list, kind).map(u32::from_ne_bytes)
}

pub(crate) fn attribute_u64(list: &[u8], kind: u16) -> Option<u64> {
    fixed(list, kind).map(u64::from_ne_bytes)
}

fn fixed<const LEN: usize>(list: &[u8], kind: u16) -> Option<[u8; LEN]> {
    attribute(list, kind)?.try_into().ok()
}

/// The notifications of the namespace where it was made.
#[derive(Debug)]
pub(crate) struct Notifications(Socket);

impl Notifications {
    /// Subscribes to the `RTNLGRP_*` in `groups`.
    pub(crate) fn of(groups: &[u32]) -> io::Result<Self> {
        Self::on(NETLINK_ROUTE, groups)
    }

    pub(crate) fn on(protocol: isize, groups: &[u32]) -> io::Result<Self> {
        let socket = connect(protocol)?;
        for &group in groups {
            socket.add_membership(group)?;
        }
        Ok(Self(socket))
    }

    /// Throws the waiting notifications away, up to some thousands.
    pub(crate) fn discard(&self) {
        for _ in 0..MOST_AT_A_TIME {
            // `ENOBUFS` only tells of an overflow, and more may wait behind it.
            match recv(self, &mut [0; 0], RecvFlags::DONTWAIT) {
                Ok(_) | Err(Errno::NOBUFS) => {}
                Err(_) => return,
            }
        }
    }
}

impl AsFd for Notifications {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
