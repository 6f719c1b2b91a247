//! Requests to the kernel's routing or generic netlink, its dumps, and its notifications.

use std::convert::Infallible;
use std::ffi::CStr;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use netlink_packet_core::{
    DefaultNla, Emitable, NLM_F_ACK, NLM_F_DUMP, NLM_F_REQUEST, NLMSG_DONE, NLMSG_ERROR,
    NetlinkBuffer, NetlinkDeserializable, NetlinkHeader, NetlinkMessage, NetlinkPayload,
    NetlinkSerializable, NlasIterator,
};
use netlink_sys::protocols::{NETLINK_GENERIC, NETLINK_ROUTE};
use netlink_sys::{Socket, SocketAddr};

/// The length of `struct ifinfomsg`, which comes before a link's attributes.
pub(crate) const LINK_HEADER: usize = 16;

/// An answer left unparsed, so that attributes from a newer kernel cannot fail the whole of it.
struct Unparsed(Vec<u8>);

impl NetlinkDeserializable for Unparsed {
    type Error = Infallible;

    fn deserialize(_: &NetlinkHeader, payload: &[u8]) -> Result<Self, Infallible> {
        Ok(Self(payload.to_vec()))
    }
}

/// The length of `struct genlmsghdr`: a command, a version and padding.
const GENERIC_HEADER: usize = 4;

/// A request with a fixed header and perhaps one attribute.
struct Request<const HEADER: usize> {
    kind: u16,
    header: [u8; HEADER],
    argument: Option<DefaultNla>,
}

impl<const HEADER: usize> NetlinkSerializable for Request<HEADER> {
    fn message_type(&self) -> u16 {
        self.kind
    }

    fn buffer_len(&self) -> usize {
        HEADER + self.argument.as_slice().buffer_len()
    }

    fn serialize(&self, buffer: &mut [u8]) {
        let (header, list) = buffer.split_at_mut(HEADER);
        header.copy_from_slice(&self.header);
        self.argument.as_slice().emit(list);
    }
}

/// The attributes of the answer to a request of generic netlink.
fn generic(family: u16, command: u8, argument: DefaultNla) -> io::Result<Vec<u8>> {
    let request = Request { kind: family, header: [command, 1, 0, 0], argument: Some(argument) };
    Ok(exchange(NETLINK_GENERIC, request, 0)?.get(GENERIC_HEADER..).unwrap_or_default().to_vec())
}

/// The `struct ifinfomsg` and the attributes of the interface with this index, or if that is 0, this name.
pub(crate) fn link(index: u32, name: Option<&str>) -> io::Result<Vec<u8>> {
    let mut header = [0; LINK_HEADER];
    header[4..8].copy_from_slice(&index.to_ne_bytes());
    let argument =
        name.map(|name| DefaultNla::new(libc::IFLA_IFNAME, [name.as_bytes(), &[0]].concat()));
    route(Request { kind: libc::RTM_GETLINK, header, argument }, 0)
}

/// The number by which this thread's network namespace knows another, as in `IFLA_LINK_NETNSID`. It is
/// negative if none was ever needed.
pub(crate) fn namespace_id(namespace: BorrowedFd<'_>) -> io::Result<Option<i32>> {
    const NETNSA_NSID: u16 = 1;
    const NETNSA_FD: u16 = 3;
    /// `struct rtgenmsg`, with its padding.
    const HEADER: usize = 4;
    let descriptor = std::os::fd::AsRawFd::as_raw_fd(&namespace);
    let argument = Some(DefaultNla::new(NETNSA_FD, descriptor.to_ne_bytes().to_vec()));
    let answer = route(Request { kind: libc::RTM_GETNSID, header: [0; HEADER], argument }, 0)?;
    Ok(fixed(answer.get(HEADER..).unwrap_or_default(), NETNSA_NSID).map(i32::from_ne_bytes))
}

/// The id of the generic netlink family `name`, or `None` if this kernel lacks it.
fn family(name: &CStr) -> io::Result<Option<u16>> {
    let argument =
        DefaultNla::new(libc::CTRL_ATTR_FAMILY_NAME as u16, name.to_bytes_with_nul().to_vec());
    let (family, command) = (libc::GENL_ID_CTRL as u16, libc::CTRL_CMD_GETFAMILY as u8);
    match generic(family, command, argument) {
        Ok(list) => Ok(fixed(&list, libc::CTRL_ATTR_FAMILY_ID as u16).map(u16::from_ne_bytes)),
        Err(error) if error.raw_os_error() == Some(libc::ENOENT) => Ok(None),
        Err(error) => Err(error),
    }
}

/// The netdev family's attributes of an interface, or `None` on a kernel without that family.
pub(crate) fn netdev(index: u32) -> io::Result<Option<Vec<u8>>> {
    const NETDEV_CMD_DEV_GET: u8 = 1;
    const NETDEV_A_DEV_IFINDEX: u16 = 1;
    let Some(family) = family(c"netdev")? else { return Ok(None) };
    let argument = DefaultNla::new(NETDEV_A_DEV_IFINDEX, index.to_ne_bytes().to_vec());
    generic(family, NETDEV_CMD_DEV_GET, argument).map(Some)
}

/// Sends `message` in this thread's network namespace. The answer is empty for an acknowledgement.
pub(crate) fn route(message: impl NetlinkSerializable, flags: u16) -> io::Result<Vec<u8>> {
    exchange(NETLINK_ROUTE, message, flags)
}

/// The answer to a request that has only a fixed header.
#[allow(dead_code, reason = "only the host's policy is read so")]
pub(crate) fn get<const LEN: usize>(
    protocol: isize,
    kind: u16,
    header: [u8; LEN],
) -> io::Result<Vec<u8>> {
    exchange(protocol, Request { kind, header, argument: None }, 0)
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
    match NetlinkMessage::<Unparsed>::deserialize(&answer).map_err(io::Error::other)?.payload {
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
        let (kind, end) = (nla.kind(), usize::from(nla.length()));
        Some((kind, nla.into_inner().get(4..end)?))
    })
}

pub(crate) fn attribute_u32(list: &[u8], kind: u16) -> Option<u32> {
    fixed(list, kind).map(u32::from_ne_bytes)
}

pub(crate) fn attribute_u64(list: &[u8], kind: u16) -> Option<u64> {
    fixed(list, kind).map(u64::from_ne_bytes)
}

/// The number at `offset` of a kernel struct.
#[allow(dead_code, reason = "only the host's policy is read so")]
pub(crate) fn u16_at(bytes: &[u8], offset: usize) -> Option<u16> {
    bytes.get(offset..)?.first_chunk().copied().map(u16::from_ne_bytes)
}

#[allow(dead_code, reason = "only the routes and the host's policy are read so")]
pub(crate) fn u32_at(bytes: &[u8], offset: usize) -> Option<u32> {
    bytes.get(offset..)?.first_chunk().copied().map(u32::from_ne_bytes)
}

/// A C string without its end.
#[allow(dead_code, reason = "only the host's policy is read so")]
pub(crate) fn until_zero(bytes: &[u8]) -> &[u8] {
    CStr::from_bytes_until_nul(bytes).map_or(bytes, CStr::to_bytes)
}

fn fixed<const LEN: usize>(list: &[u8], kind: u16) -> Option<[u8; LEN]> {
    attribute(list, kind)?.try_into().ok()
}

/// The most bytes that the kernel puts in one datagram of a dump.
const DATAGRAM: usize = 32 << 10;

/// One message from the kernel, left unparsed.
#[derive(Clone, Copy, Debug)]
#[allow(dead_code, reason = "only the router reads them")]
pub(crate) struct Message<'a> {
    pub(crate) kind: u16,
    pub(crate) flags: u16,
    pub(crate) body: &'a [u8],
}

fn messages(mut datagram: &[u8]) -> impl Iterator<Item = Message<'_>> {
    std::iter::from_fn(move || {
        let buffer = NetlinkBuffer::new_checked(datagram).ok()?;
        let (kind, flags, body) = (buffer.message_type(), buffer.flags(), buffer.payload());
        datagram = datagram.get((buffer.length() as usize).next_multiple_of(4)..).unwrap_or(&[]);
        Some(Message { kind, flags, body })
    })
}

/// A table that the kernel is listing, a part at a time.
#[derive(Debug)]
#[allow(dead_code, reason = "only the router asks")]
pub(crate) struct Dump(Socket, Vec<u8>);

#[allow(dead_code, reason = "only the router asks")]
impl Dump {
    /// Sends the request `kind` with `body`, in this thread's network namespace.
    pub(crate) fn start(kind: u16, body: &[u8]) -> io::Result<Self> {
        Self::start_on(NETLINK_ROUTE, kind, body)
    }

    pub(crate) fn start_on(protocol: isize, kind: u16, body: &[u8]) -> io::Result<Self> {
        let socket = connect(protocol)?;
        // Otherwise the kernel ignores what the body selects, and lists path MTUs among the routes.
        socket.set_netlink_get_strict_chk(true)?;
        let mut request = NetlinkBuffer::new([&[0; 16], body].concat());
        request.set_length(16 + body.len() as u32);
        request.set_message_type(kind);
        request.set_flags(NLM_F_REQUEST | NLM_F_DUMP);
        socket.send(&request.into_inner(), 0)?;
        Ok(Self(socket, Vec::with_capacity(DATAGRAM)))
    }

    /// Shows `each` the next part, and says whether that was the last.
    pub(crate) fn read_part(&mut self, each: &mut impl FnMut(Message<'_>)) -> io::Result<bool> {
        self.1.clear();
        self.0.recv(&mut self.1, 0)?;
        for message in messages(&self.1) {
            if !matches!(message.kind, NLMSG_DONE | NLMSG_ERROR) {
                each(message);
                continue;
            }
            return match message.body.first_chunk().map(|&code| -i32::from_ne_bytes(code)) {
                // A kernel that lacks a table, as one without IPv6 does, has nothing in it.
                None | Some(0 | libc::EOPNOTSUPP | libc::EAFNOSUPPORT) => Ok(true),
                Some(errno) => Err(io::Error::from_raw_os_error(errno)),
            };
        }
        Ok(false)
    }

    pub(crate) fn read_all(mut self, mut each: impl FnMut(Message<'_>)) -> io::Result<()> {
        while !self.read_part(&mut each)? {}
        Ok(())
    }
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
        groups.iter().try_for_each(|&group| socket.add_membership(group))?;
        Ok(Self(socket))
    }

    /// Asks for a receive buffer of `bytes`. Without `CAP_NET_ADMIN` it gets at most `rmem_max`.
    #[allow(dead_code, reason = "only the router asks")]
    pub(crate) fn enlarge(&self, bytes: usize) {
        let _ = rustix::net::sockopt::set_socket_recv_buffer_size_force(&self.0, bytes)
            .or_else(|_| rustix::net::sockopt::set_socket_recv_buffer_size(&self.0, bytes));
    }

    /// Shows `note` the waiting notifications, up to some thousands. False means that the socket
    /// overflowed: some were missed, and those that were older still are dropped too.
    pub(crate) fn drain(&self, mut note: impl FnMut(Message<'_>)) -> bool {
        let (mut buffer, mut missed_none) = (Vec::with_capacity(DATAGRAM), true);
        for count in 0.. {
            buffer.clear();
            match self.0.recv(&mut buffer, libc::MSG_DONTWAIT) {
                Ok(_) if missed_none => messages(&buffer).for_each(&mut note),
                Ok(_) => {}
                Err(error) if error.raw_os_error() == Some(libc::ENOBUFS) => missed_none = false,
                Err(_) => break,
            }
            if count >= if missed_none { 1 << 12 } else { 1 << 18 } {
                break;
            }
        }
        missed_none
    }
}

impl AsFd for Notifications {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
