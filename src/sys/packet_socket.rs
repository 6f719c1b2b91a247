//! Sending whole Ethernet frames through an interface's ordinary path.

use std::io::IoSlice;
use std::os::fd::{AsRawFd, OwnedFd};

use nix::errno::Errno;
use rustix::net::{AddressFamily, SendAncillaryBuffer, SendFlags, SocketType, sendmsg};

use super::sock;

/// An `AF_PACKET` socket with no protocol, which therefore receives nothing.
#[derive(Debug)]
pub(crate) struct PacketSocket(OwnedFd);

impl PacketSocket {
    pub(crate) fn bind(ifindex: u32) -> nix::Result<Self> {
        let socket = sock::open(AddressFamily::PACKET, SocketType::RAW)?;
        let address = libc::sockaddr_ll {
            sll_family: libc::AF_PACKET as u16,
            sll_protocol: 0,
            sll_ifindex: ifindex as libc::c_int,
            sll_hatype: 0,
            sll_pkttype: 0,
            sll_halen: 0,
            sll_addr: [0; 8],
        };
        let len = size_of_val(&address) as libc::socklen_t;
        // SAFETY: the pointer and the length are those of `address`, which the kernel only reads.
        let status = unsafe { libc::bind(socket.as_raw_fd(), (&raw const address).cast(), len) };
        Errno::result(status)?;
        Ok(Self(socket))
    }

    pub(crate) fn send(&self, pieces: &[IoSlice<'_>]) -> nix::Result<()> {
        let mut no_control = SendAncillaryBuffer::default();
        sendmsg(&self.0, pieces, &mut no_control, SendFlags::DONTWAIT).map_err(sock::errno)?;
        Ok(())
    }
}
