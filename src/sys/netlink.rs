//! One request to the kernel's routing netlink, and its answer.

use std::convert::Infallible;
use std::io;

use netlink_packet_core::{
    NLM_F_ACK, NLM_F_REQUEST, NetlinkDeserializable, NetlinkHeader, NetlinkMessage, NetlinkPayload,
    NetlinkSerializable, NlasIterator,
};
use netlink_packet_route::RouteNetlinkMessage;
use netlink_sys::protocols::NETLINK_ROUTE;
use netlink_sys::{Socket, SocketAddr};

/// An answer left unparsed, so that attributes from a newer kernel cannot fail the whole of it.
struct Unparsed(Vec<u8>);

impl NetlinkDeserializable for Unparsed {
    type Error = Infallible;

    fn deserialize(_: &NetlinkHeader, payload: &[u8]) -> Result<Self, Infallible> {
        Ok(Self(payload.to_vec()))
    }
}

/// Sends `message` in this thread's network namespace. The answer is empty for an acknowledgement.
pub(crate) fn route(message: RouteNetlinkMessage, flags: u16) -> io::Result<Vec<u8>> {
    exchange(NETLINK_ROUTE, message, flags)
}

fn exchange(protocol: isize, message: impl NetlinkSerializable, flags: u16) -> io::Result<Vec<u8>> {
    let mut header = NetlinkHeader::default();
    header.flags = NLM_F_REQUEST | NLM_F_ACK | flags;
    let mut request = NetlinkMessage::new(header, NetlinkPayload::InnerMessage(message));
    request.finalize();
    let mut bytes = vec![0; request.buffer_len()];
    request.serialize(&mut bytes);

    let socket = Socket::new(protocol)?;
    socket.connect(&SocketAddr::new(0, 0))?;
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
    let found = NlasIterator::new(list).map_while(Result::ok).find(|nla| nla.kind() == kind)?;
    let end = usize::from(found.length());
    found.into_inner().get(4..end)
}

pub(crate) fn attribute_u32(list: &[u8], kind: u16) -> Option<u32> {
    attribute(list, kind)?.try_into().ok().map(u32::from_ne_bytes)
}
