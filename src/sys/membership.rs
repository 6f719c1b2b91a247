//! Widening an interface's address filter for as long as a packet socket is open.

use std::os::fd::{AsFd, OwnedFd};

use rustix::net::{AddressFamily, SocketType};

use super::sock;

/// The destinations to let in.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Addresses {
    All,
    Multicast([u8; 6]),
}

/// A packet socket with one membership, which the kernel ends when the socket closes.
#[derive(Debug)]
pub(crate) struct MembershipSocket {
    socket: OwnedFd,
    index: u32,
    addresses: Addresses,
}

impl MembershipSocket {
    pub(crate) fn join(index: u32, addresses: Addresses) -> nix::Result<Self> {
        // With no protocol the socket receives nothing, and costs the data path nothing.
        let socket = sock::open(AddressFamily::PACKET, SocketType::RAW)?;
        let member = Self { socket, index, addresses };
        member.set(libc::PACKET_ADD_MEMBERSHIP)?;
        Ok(member)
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
        // SAFETY: the request holds no address of memory.
        unsafe { sock::set(self.socket.as_fd(), libc::SOL_PACKET, option, &request) }
    }
}
