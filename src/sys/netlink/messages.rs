//! Reading many messages: those of a dump, and notifications.

use std::io;

use netlink_packet_core::{
    NLM_F_ACK, NLM_F_DUMP, NLM_F_REQUEST, NLMSG_DONE, NLMSG_ERROR, NetlinkBuffer,
};
use netlink_sys::Socket;
use netlink_sys::protocols::NETLINK_ROUTE;

use super::{MOST_AT_A_TIME, Notifications, connect};

/// The most bytes that the kernel puts in one datagram of a dump.
const DATAGRAM: usize = 32 << 10;
/// The length of `struct nlmsghdr`.
const MESSAGE_HEADER: usize = 16;
/// How many datagrams are thrown away after an overflow, before a flood is left for the next call.
const MOST_AFTER_OVERFLOW: usize = 1 << 18;

/// One message from the kernel, left unparsed.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Message<'a> {
    pub(crate) kind: u16,
    pub(crate) flags: u16,
    pub(crate) body: &'a [u8],
}

fn messages(mut datagram: &[u8]) -> impl Iterator<Item = Message<'_>> {
    std::iter::from_fn(move || {
        let buffer = NetlinkBuffer::new_checked(datagram).ok()?;
        let padded_len = (buffer.length() as usize).next_multiple_of(4);
        datagram = datagram.get(padded_len..).unwrap_or_default();
        Some(Message { kind: buffer.message_type(), flags: buffer.flags(), body: buffer.payload() })
    })
}

/// A table that the kernel is listing, a part at a time.
#[derive(Debug)]
pub(crate) struct Dump {
    socket: Socket,
    buffer: Vec<u8>,
}

impl Dump {
    /// Sends the request `kind` with `body`, in this thread's network namespace.
    pub(crate) fn start(kind: u16, body: &[u8]) -> io::Result<Self> {
        Self::start_on(NETLINK_ROUTE, kind, body)
    }

    pub(crate) fn start_on(protocol: isize, kind: u16, body: &[u8]) -> io::Result<Self> {
        let socket = connect(protocol)?;
        // Otherwise the kernel ignores what the body selects, and lists path MTUs among the routes.
        socket.set_netlink_get_strict_chk(true)?;
        socket.send(&request(kind, NLM_F_DUMP, body), 0)?;
        Ok(Self { socket, buffer: Vec::with_capacity(DATAGRAM) })
    }

    /// Shows `each` the next part, and says whether that was the last.
    pub(crate) fn read_part(&mut self, each: &mut impl FnMut(Message<'_>)) -> io::Result<bool> {
        self.buffer.clear();
        self.socket.recv(&mut self.buffer, 0)?;
        for message in messages(&self.buffer) {
            if matches!(message.kind, NLMSG_DONE | NLMSG_ERROR) {
                check_end(message.body)?;
                return Ok(true);
            }
            each(message);
        }
        Ok(false)
    }

    pub(crate) fn read_all(mut self, mut each: impl FnMut(Message<'_>)) -> io::Result<()> {
        while !self.read_part(&mut each)? {}
        Ok(())
    }
}

/// A socket that is kept for many requests, since opening one costs more than a short answer.
#[derive(Debug)]
pub(crate) struct Requester {
    answers: Dump,
    /// Whether a failure may have left part of an answer unread.
    has_leftovers: bool,
}

impl Requester {
    /// In this thread's network namespace.
    pub(crate) fn new(protocol: isize) -> io::Result<Self> {
        let answers = Dump { socket: connect(protocol)?, buffer: Vec::with_capacity(DATAGRAM) };
        Ok(Self { answers, has_leftovers: false })
    }

    /// Shows `each` the one message that answers the request `kind`.
    pub(crate) fn get(
        &mut self,
        kind: u16,
        body: &[u8],
        mut each: impl FnMut(Message<'_>),
    ) -> io::Result<()> {
        self.send(&request(kind, 0, body))?;
        self.answers.read_part(&mut each)?;
        self.has_leftovers = false;
        Ok(())
    }

    /// Shows `each` all that the request `kind` lists.
    pub(crate) fn dump(
        &mut self,
        kind: u16,
        body: &[u8],
        mut each: impl FnMut(Message<'_>),
    ) -> io::Result<()> {
        self.send(&request(kind, NLM_F_DUMP, body))?;
        while !self.answers.read_part(&mut each)? {}
        self.has_leftovers = false;
        Ok(())
    }

    /// Makes the change `kind`, and waits for the kernel's verdict.
    pub(crate) fn set(&mut self, kind: u16, body: &[u8]) -> io::Result<()> {
        self.send(&request(kind, NLM_F_ACK, body))?;
        let Dump { socket, buffer } = &mut self.answers;
        buffer.clear();
        socket.recv(buffer, 0)?;
        self.has_leftovers = false;
        match messages(buffer).next().map_or(libc::EIO, |verdict| errno_of(verdict.body)) {
            0 => Ok(()),
            errno => Err(io::Error::from_raw_os_error(errno)),
        }
    }

    fn send(&mut self, request: &[u8]) -> io::Result<()> {
        let Dump { socket, buffer } = &mut self.answers;
        while self.has_leftovers {
            buffer.clear();
            self.has_leftovers = socket.recv(buffer, libc::MSG_DONTWAIT).is_ok();
        }
        socket.send(request, 0)?;
        self.has_leftovers = true;
        Ok(())
    }
}

fn request(kind: u16, flags: u16, body: &[u8]) -> Vec<u8> {
    let mut request = NetlinkBuffer::new([&[0; MESSAGE_HEADER], body].concat());
    request.set_length((MESSAGE_HEADER + body.len()) as u32);
    request.set_message_type(kind);
    request.set_flags(NLM_F_REQUEST | flags);
    request.into_inner()
}

/// An acknowledgement, and the last message of a dump, begin with a negated errno or 0.
fn errno_of(body: &[u8]) -> i32 {
    body.first_chunk().map_or(0, |&code| -i32::from_ne_bytes(code))
}

fn check_end(body: &[u8]) -> io::Result<()> {
    match errno_of(body) {
        // A kernel that lacks a table, as one without IPv6 does, has nothing in it.
        0 | libc::EOPNOTSUPP | libc::EAFNOSUPPORT => Ok(()),
        errno => Err(io::Error::from_raw_os_error(errno)),
    }
}

impl Notifications {
    /// Asks for a receive buffer of `bytes`. Without `CAP_NET_ADMIN` it gets at most `rmem_max`.
    #[cfg(feature = "route")]
    pub(crate) fn enlarge(&self, bytes: usize) {
        crate::sys::sock::enlarge_receive_buffer(std::os::fd::AsFd::as_fd(self), bytes);
    }

    /// Shows `note` the waiting notifications, up to some thousands. False means that the socket
    /// overflowed: some were missed, and those that were older still are dropped too.
    pub(crate) fn drain(&self, mut note: impl FnMut(Message<'_>)) -> bool {
        let mut buffer = Vec::with_capacity(DATAGRAM);
        let mut has_overflowed = false;
        for count in 0.. {
            buffer.clear();
            match self.0.recv(&mut buffer, libc::MSG_DONTWAIT) {
                Ok(_) if has_overflowed => {}
                Ok(_) => {
                    for message in messages(&buffer) {
                        note(message);
                    }
                }
                Err(error) if error.raw_os_error() == Some(libc::ENOBUFS) => has_overflowed = true,
                Err(_) => break,
            }
            let limit = if has_overflowed { MOST_AFTER_OVERFLOW } else { MOST_AT_A_TIME };
            if count >= limit {
                break;
            }
        }
        !has_overflowed
    }
}
