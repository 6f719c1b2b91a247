//! `sendmsg` with control messages. nix would allocate for them, and rustix has none for IP.

use std::mem::offset_of;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsRawFd, BorrowedFd};

use nix::errno::Errno;
use nix::sys::socket::{MsgFlags, SockaddrLike, SockaddrStorage, sendto};

const HEADER: usize = size_of::<libc::cmsghdr>();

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

    /// Names the source address. `struct in_pktinfo` has that after the interface's index, and `struct in6_pktinfo` before.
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

/// Sends one datagram, and never blocks.
pub(crate) fn send(
    fd: BorrowedFd<'_>,
    payload: &[u8],
    to: Option<SocketAddr>,
    controls: &Controls,
) -> nix::Result<()> {
    let to = to.map(SockaddrStorage::from);
    if let Some(to) = &to
        && controls.len == 0
    {
        // The kernel has less to copy.
        return sendto(fd.as_raw_fd(), payload, to, MsgFlags::MSG_DONTWAIT).map(drop);
    }
    let mut part =
        libc::iovec { iov_base: payload.as_ptr().cast_mut().cast(), iov_len: payload.len() };
    // SAFETY: it has only numbers and pointers, for which zero is valid.
    let mut message: libc::msghdr = unsafe { std::mem::zeroed() };
    if let Some(to) = &to {
        message.msg_name = to.as_ptr().cast_mut().cast();
        message.msg_namelen = to.len();
    }
    message.msg_iov = &raw mut part;
    message.msg_iovlen = 1;
    message.msg_control = controls.bytes.as_ptr().cast_mut().cast();
    message.msg_controllen = controls.len as _;
    // SAFETY: each pointer is good for its length, and the kernel only reads through them.
    let sent = unsafe { libc::sendmsg(fd.as_raw_fd(), &message, libc::MSG_DONTWAIT) };
    Errno::result(sent).map(drop)
}
