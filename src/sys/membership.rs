//! Widening an interface's address filter for as long as a packet socket is open.

use std::os::fd::{AsRawFd, OwnedFd};

use nix::errno::Errno;
use nix::sys::socket::{AddressFamily, SockFlag, SockType, socket};

/// The destinations to let in.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Addresses {
    All,
    Multicast([u8; 6]),
}

/// A packet socket with one membership, which the kernel ends when the socket closes.
#[derive(Debug)]
pub(crate) struct Member {
    socket: OwnedFd,
    index: u32,
    addresses: Addresses,
}

impl Member {
    pub(crate) fn join(index: u32, addresses: Addresses) -> nix::Result<Self> {
        // With no protocol the socket receives nothing, and costs the data path nothing.
        let socket = socket(AddressFamily::Packet, SockType::Raw, SockFlag::SOCK_CLOEXEC, None)?;
        let member = Self { socket, index, addresses };
        member.set(libc::PACKET_ADD_MEMBERSHIP).map(|()| member)
    }

    /// Ends the membership for every process that has the socket.
    pub(crate) fn leave(&self) -> nix::Result<()> {
        self.set(libc::PACKET_DROP_MEMBERSHIP)
    }

    fn set(&self, option: libc::c_int) -> nix::Result<()> {
        let (kind, address) = match &self.addresses {
            Addresses::All => (libc::PACKET_MR_PROMISC, &[][..]),
            Addresses::Multicast(mac) => (libc::PACKET_MR_MULTICAST, &mac[..]),
        };
        let mut request = libc::packet_mreq {
            mr_ifindex: self.index as libc::c_int,
            mr_type: kind as u16,
            mr_alen: address.len() as u16,
            mr_address: [0; 8],
        };
        request.mr_address[..address.len()].copy_from_slice(address);
        let (value, len) = ((&raw const request).cast(), size_of_val(&request) as libc::socklen_t);
        // SAFETY: the pointer and the length are those of `request`, which the kernel only reads.
        let status = unsafe {
            libc::setsockopt(self.socket.as_raw_fd(), libc::SOL_PACKET, option, value, len)
        };
        Errno::result(status).map(drop)
    }
}
