//! Datagrams with control messages, many to a system call. nix would allocate for them, and rustix has none
//! for IP. No call here blocks.

use std::io::IoSlice;
use std::mem::{self, MaybeUninit, offset_of};
use std::net::{IpAddr, Ipv4Addr, SocketAddr, SocketAddrV6};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::{fmt, iter, ptr};

use nix::errno::Errno;

/// The most datagrams that one system call moves.
pub(crate) const MOST_MESSAGES: usize = 64;
const HEADER: usize = size_of::<libc::cmsghdr>();
/// Room for any datagram. The odd cache lines put neighbours in other cache sets.
const PAYLOAD_ROOM: usize = (1 << 16) + 23 * 64;
/// The user may have asked for more control messages than xskit has.
const CONTROL_ROOM: usize = 512;

/// A `sockaddr_in` or a `sockaddr_in6`.
#[derive(Clone, Copy)]
#[repr(C, align(4))]
pub(crate) struct Address([u8; size_of::<libc::sockaddr_in6>()]);

impl Address {
    #[inline]
    fn is_ipv4(&self) -> bool {
        self.0[..2] == (libc::AF_INET as u16).to_ne_bytes()
    }

    #[inline]
    fn len(&self) -> libc::socklen_t {
        let len = if self.is_ipv4() { size_of::<libc::sockaddr_in>() } else { self.0.len() };
        len as libc::socklen_t
    }

    #[inline]
    fn read(&self) -> SocketAddr {
        let (words, _) = self.0.as_chunks::<4>();
        let port = u16::from_be_bytes([words[0][2], words[0][3]]);
        if self.is_ipv4() {
            return (Ipv4Addr::from(words[1]), port).into();
        }
        let octets: [u8; 16] = std::array::from_fn(|index| self.0[8 + index]);
        SocketAddrV6::new(
            octets.into(),
            port,
            u32::from_ne_bytes(words[1]),
            u32::from_ne_bytes(words[6]),
        )
        .into()
    }
}

impl From<SocketAddr> for Address {
    #[inline]
    fn from(address: SocketAddr) -> Self {
        let mut bytes = [0; _];
        let family = if address.is_ipv4() { libc::AF_INET } else { libc::AF_INET6 };
        bytes[..2].copy_from_slice(&(family as u16).to_ne_bytes());
        bytes[2..4].copy_from_slice(&address.port().to_be_bytes());
        match address {
            SocketAddr::V4(v4) => bytes[4..8].copy_from_slice(&v4.ip().octets()),
            SocketAddr::V6(v6) => {
                bytes[4..8].copy_from_slice(&v6.flowinfo().to_ne_bytes());
                bytes[8..24].copy_from_slice(&v6.ip().octets());
                bytes[24..].copy_from_slice(&v6.scope_id().to_ne_bytes());
            }
        }
        Self(bytes)
    }
}

/// Room for a source address and three numbers, aligned as `struct cmsghdr` must be.
#[repr(C, align(8))]
pub(crate) struct Controls {
    bytes: [u8; 128],
    len: usize,
}

impl Default for Controls {
    fn default() -> Self {
        Self { bytes: [0; 128], len: 0 }
    }
}

impl Controls {
    #[inline]
    pub(crate) fn add(&mut self, level: i32, name: i32, value: &[u8]) {
        let message = &mut self.bytes[self.len..];
        let len = HEADER + value.len();
        let mut put = |at: usize, bytes: &[u8]| message[at..][..bytes.len()].copy_from_slice(bytes);
        put(0, &len.to_ne_bytes());
        put(offset_of!(libc::cmsghdr, cmsg_level), &level.to_ne_bytes());
        put(offset_of!(libc::cmsghdr, cmsg_type), &name.to_ne_bytes());
        put(HEADER, value);
        self.len += len.next_multiple_of(size_of::<usize>());
    }

    /// Names the interface to leave by, for a packet to `destination`.
    pub(crate) fn add_interface(&mut self, index: u32, destination: IpAddr) {
        if destination.is_ipv4() {
            let info = [index, 0, 0].map(u32::to_ne_bytes);
            self.add(libc::IPPROTO_IP, libc::IP_PKTINFO, info.as_flattened());
        } else {
            let info = [0, 0, 0, 0, index].map(u32::to_ne_bytes);
            self.add(libc::IPPROTO_IPV6, libc::IPV6_PKTINFO, info.as_flattened());
        }
    }

    /// Names the source address. `struct in_pktinfo` has that after the interface's index, and `struct in6_pktinfo` before.
    #[inline]
    pub(crate) fn add_source(&mut self, address: IpAddr) {
        match address {
            IpAddr::V4(v4) => self.add(
                libc::IPPROTO_IP,
                libc::IP_PKTINFO,
                [[0; 4], v4.octets(), [0; 4]].as_flattened(),
            ),
            IpAddr::V6(v6) => {
                let mut info = [0; 20];
                info[..16].copy_from_slice(&v6.octets());
                self.add(libc::IPPROTO_IPV6, libc::IPV6_PKTINFO, &info);
            }
        }
    }
}

/// A datagram to send.
pub(crate) struct Outgoing<'a> {
    pub(crate) payload: &'a [u8],
    /// `None` for the socket's peer.
    pub(crate) to: Option<Address>,
    pub(crate) controls: Controls,
}

impl Outgoing<'_> {
    #[inline]
    fn part(&self) -> libc::iovec {
        libc::iovec {
            iov_base: self.payload.as_ptr().cast_mut().cast(),
            iov_len: self.payload.len(),
        }
    }

    /// It points into `self` and at `part`.
    #[inline]
    fn header(&self, part: &libc::iovec) -> libc::msghdr {
        // SAFETY: it has only numbers and pointers, for which zero is valid.
        let mut header: libc::msghdr = unsafe { mem::zeroed() };
        if let Some(to) = &self.to {
            header.msg_name = ptr::from_ref(to).cast_mut().cast();
            header.msg_namelen = to.len();
        }
        header.msg_iov = ptr::from_ref(part).cast_mut();
        header.msg_iovlen = 1;
        header.msg_control = self.controls.bytes.as_ptr().cast_mut().cast();
        header.msg_controllen = self.controls.len as _;
        header
    }
}

#[inline]
pub(crate) fn send_one(fd: BorrowedFd<'_>, message: &Outgoing<'_>) -> nix::Result<()> {
    let fd = fd.as_raw_fd();
    let part = message.part();
    let header = message.header(&part);
    // SAFETY: each pointer is good for its length, and the kernel only reads through them.
    let sent = unsafe {
        if message.controls.len == 0 {
            // The kernel has less to copy.
            let to = header.msg_name.cast();
            libc::sendto(
                fd,
                part.iov_base,
                part.iov_len,
                libc::MSG_DONTWAIT,
                to,
                header.msg_namelen,
            )
        } else {
            libc::sendmsg(fd, &header, libc::MSG_DONTWAIT)
        }
    };
    Errno::result(sent).map(drop)
}

/// Sends `message` with `front` before its payload, and with further `MSG_` flags.
pub(crate) fn send_behind(
    fd: BorrowedFd<'_>,
    front: &[u8],
    message: &Outgoing<'_>,
    flags: i32,
) -> nix::Result<()> {
    let parts = [IoSlice::new(front), IoSlice::new(message.payload)];
    let mut header = message.header(&message.part());
    // An `IoSlice` is an `iovec`.
    header.msg_iov = parts.as_ptr().cast_mut().cast();
    header.msg_iovlen = 2;
    // SAFETY: each pointer is good for its length, and the kernel only reads through them.
    let sent = unsafe { libc::sendmsg(fd.as_raw_fd(), &header, libc::MSG_DONTWAIT | flags) };
    Errno::result(sent).map(drop)
}

/// Sends from the front of `messages`, and says how many and their bytes. It fails only if none was sent.
pub(crate) fn send_many<'a>(
    fd: BorrowedFd<'_>,
    messages: impl Iterator<Item = Outgoing<'a>>,
) -> nix::Result<(usize, usize)> {
    let mut kept = [const { MaybeUninit::uninit() }; MOST_MESSAGES];
    let mut headers = [const { MaybeUninit::uninit() }; MOST_MESSAGES];
    let mut bytes_up_to = [0; MOST_MESSAGES + 1];
    let mut count = 0;
    for (place, message) in kept.iter_mut().zip(messages) {
        bytes_up_to[count + 1] = bytes_up_to[count] + message.payload.len();
        let (part, message) = place.write((message.part(), message));
        // SAFETY: it has only numbers and pointers, for which zero is valid.
        let header: &mut libc::mmsghdr = headers[count].write(unsafe { mem::zeroed() });
        header.msg_hdr = message.header(part);
        count += 1;
    }
    // SAFETY: the first `count` headers are written, and point into `kept` and at the payloads. The kernel
    // writes only to the headers.
    let sent = unsafe {
        libc::sendmmsg(
            fd.as_raw_fd(),
            headers.as_mut_ptr().cast(),
            count as _,
            libc::MSG_DONTWAIT as _,
        )
    };
    let sent = Errno::result(sent)? as usize;
    Ok((sent, bytes_up_to[sent]))
}

/// Room for [`MOST_MESSAGES`] datagrams of any length. Only the pages that are written take memory.
pub(crate) struct ReceiveBuffer {
    /// Each points into `payloads` and at its own place in `places`. Those are reached only through these
    /// pointers, and never move.
    headers: Vec<libc::mmsghdr>,
    _places: Vec<Place>,
    _payloads: Vec<u8>,
    /// How many the last call has filled.
    filled: usize,
}

// SAFETY: the pointers lead only to memory that the value owns.
unsafe impl Send for ReceiveBuffer {}

#[repr(C, align(8))]
struct Place {
    controls: [u8; CONTROL_ROOM],
    part: libc::iovec,
    source: Address,
}

/// A datagram that was received.
pub(crate) struct Incoming<'a> {
    pub(crate) payload: &'a [u8],
    pub(crate) source: SocketAddr,
    controls: &'a [u8],
}

impl ReceiveBuffer {
    pub(crate) fn new() -> Self {
        let mut payloads = vec![0_u8; MOST_MESSAGES * PAYLOAD_ROOM];
        let mut places = Vec::new();
        for index in 0..MOST_MESSAGES {
            let start = payloads.as_mut_ptr().wrapping_add(index * PAYLOAD_ROOM);
            let part = libc::iovec { iov_base: start.cast(), iov_len: PAYLOAD_ROOM };
            places.push(Place { controls: [0; _], part, source: Address([0; _]) });
        }
        let mut headers = Vec::new();
        for index in 0..MOST_MESSAGES {
            let place = places.as_mut_ptr().wrapping_add(index);
            // SAFETY: it has only numbers and pointers, for which zero is valid.
            let mut header: libc::mmsghdr = unsafe { mem::zeroed() };
            header.msg_hdr.msg_name = place.wrapping_byte_add(offset_of!(Place, source)).cast();
            header.msg_hdr.msg_iov = place.wrapping_byte_add(offset_of!(Place, part)).cast();
            header.msg_hdr.msg_iovlen = 1;
            header.msg_hdr.msg_control = place.cast();
            headers.push(header);
        }
        Self { headers, _places: places, _payloads: payloads, filled: MOST_MESSAGES }
    }

    /// Receives up to `most` datagrams from a UDP socket, and says how many.
    #[inline]
    pub(crate) fn receive(&mut self, socket: &impl AsFd, most: usize) -> nix::Result<usize> {
        // The kernel has written the lengths that it used.
        for header in &mut self.headers[..mem::take(&mut self.filled)] {
            header.msg_hdr.msg_namelen = size_of::<Address>() as _;
            header.msg_hdr.msg_controllen = CONTROL_ROOM as _;
        }
        let fd = socket.as_fd().as_raw_fd();
        let headers = &mut self.headers[..most];
        // SAFETY: each pointer in the headers is good for its length, and nothing else uses that memory now.
        let count = unsafe {
            libc::recvmmsg(
                fd,
                headers.as_mut_ptr(),
                most as _,
                libc::MSG_DONTWAIT as _,
                ptr::null_mut(),
            )
        };
        match Errno::result(count) {
            Err(Errno::EAGAIN) => {}
            result => self.filled = result? as usize,
        }
        Ok(self.filled)
    }

    /// Those of the last [`receive`](Self::receive).
    #[inline]
    pub(crate) fn messages(&self) -> impl Iterator<Item = Incoming<'_>> {
        self.headers[..self.filled].iter().map(|libc::mmsghdr { msg_hdr, msg_len, .. }| {
            // SAFETY: the control pointer is that of a `Place`, whose part has room for `PAYLOAD_ROOM` bytes.
            // All are initialised, and only `receive` changes them.
            let (place, room) = unsafe {
                let place = &*msg_hdr.msg_control.cast::<Place>();
                (place, std::slice::from_raw_parts(place.part.iov_base.cast::<u8>(), PAYLOAD_ROOM))
            };
            #[allow(clippy::unnecessary_cast, reason = "it has 32 bits with musl")]
            let controls = &place.controls[..msg_hdr.msg_controllen as usize];
            Incoming { payload: &room[..*msg_len as usize], source: place.source.read(), controls }
        })
    }
}

impl fmt::Debug for ReceiveBuffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ReceiveBuffer").finish_non_exhaustive()
    }
}

impl<'a> Incoming<'a> {
    /// The level, the name and the value of each control message.
    #[inline]
    pub(crate) fn controls(&self) -> impl Iterator<Item = (i32, i32, &'a [u8])> {
        let mut rest = self.controls;
        iter::from_fn(move || {
            let number = |at: usize| Some(i32::from_ne_bytes(*rest.get(at..)?.first_chunk()?));
            let len = usize::from_ne_bytes(*rest.first_chunk()?);
            let level = number(offset_of!(libc::cmsghdr, cmsg_level))?;
            let name = number(offset_of!(libc::cmsghdr, cmsg_type))?;
            let value = rest.get(HEADER..len)?;
            rest = rest.get(len.next_multiple_of(size_of::<usize>())..).unwrap_or_default();
            Some((level, name, value))
        })
    }
}
