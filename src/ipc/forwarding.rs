//! The socket pair over which a process that has been replaced gets its datagrams.
//!
//! That process has the one receiver. Every later process has a copy of the sender, and the newest of them uses
//! it. So the receiver sees the end of the connection exactly when no later process lives.

use std::io::{self, IoSlice};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use nix::poll::PollFlags;
use rustix::net::sockopt::{socket_domain, socket_send_buffer_size, socket_type};
use rustix::net::{
    AddressFamily, RecvFlags, Shutdown, SocketFlags, SocketType, recv, shutdown, socketpair,
};

use super::channel::{Fault, MessageKind};
use crate::sys::{poll, rights, sock};

/// The longest body. It has room for the longest datagram.
pub(crate) const MOST_BYTES: usize = 65 << 10;
/// How much the kernel is to hold for a receiver that does not read. It takes `CAP_NET_ADMIN` to get more
/// than `wmem_max`.
const MOST_HELD: usize = 4 << 20;

#[derive(Debug)]
pub(crate) struct Sender {
    socket: OwnedFd,
    /// Half of the send buffer. The other half stays free, so that other messages than datagrams find room.
    most_held: usize,
}

#[derive(Debug)]
pub(crate) struct Receiver(OwnedFd);

/// What a [`Receiver`] has found.
pub(crate) enum Received<'a> {
    Nothing,
    Datagrams(&'a [u8]),
    /// Whether the address is going to a process that forwards nothing.
    EndAtClose(bool),
    /// No sender is left, or the receiver was shut down.
    Closed,
}

/// Gives the sender as a descriptor to pass on.
pub(crate) fn pair() -> io::Result<(OwnedFd, Receiver)> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let (sender, receiver) = socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, flags, None)?;
    Ok((sender, Receiver(receiver)))
}

impl Sender {
    /// `None` if another process has sent something else.
    pub(super) fn received(socket: OwnedFd) -> Option<Self> {
        if socket_domain(&socket) != Ok(AddressFamily::UNIX)
            || socket_type(&socket) != Ok(SocketType::SEQPACKET)
        {
            return None;
        }
        rustix::io::ioctl_fionbio(&socket, true).ok()?;
        // The kernel doubles the size.
        sock::enlarge_send_buffer(socket.as_fd(), MOST_HELD);
        let most_held = socket_send_buffer_size(&socket).ok()? / 2;
        Some(Self { socket, most_held })
    }

    /// The kernel's memory for what the receiver has yet to read.
    pub(crate) fn held_bytes(&self) -> usize {
        sock::memory_info(self.as_fd()).map_or(0, |info| info.sending as usize)
    }

    /// Never waits. It fails with [`Fault::Busy`] while the receiver is too far behind.
    pub(crate) fn send(&self, datagrams: &[u8]) -> Result<(), Fault> {
        if self.held_bytes() >= self.most_held {
            return Err(Fault::Busy);
        }
        self.send_message(MessageKind::Datagrams, datagrams)
    }

    pub(crate) fn send_end_at_close(&self, ends: bool) {
        let _ = self.send_message(MessageKind::EndAtClose, &[ends.into()]);
    }

    fn send_message(&self, kind: MessageKind, body: &[u8]) -> Result<(), Fault> {
        let head = kind.head();
        let parts = [IoSlice::new(&head), IoSlice::new(body)];
        Ok(rights::send(self.as_fd(), &parts, &[]).map_err(io::Error::from)?)
    }

    pub(crate) fn is_receiver_gone(&self) -> bool {
        poll::one(self.as_fd(), PollFlags::POLLHUP, Duration::ZERO) == Ok(true)
    }
}

impl AsFd for Sender {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl Receiver {
    /// Room for any message.
    pub(crate) fn buffer() -> Vec<u8> {
        vec![0; 2 + MOST_BYTES]
    }

    pub(crate) fn receive<'a>(&self, buffer: &'a mut [u8], timeout: Duration) -> Received<'a> {
        // Without this, `recv` can report the end just as a last message comes.
        if poll::one(self.0.as_fd(), PollFlags::POLLIN, timeout) != Ok(true) {
            return Received::Nothing;
        }
        let Ok((len, _)) = recv(&self.0, &mut *buffer, RecvFlags::empty()) else {
            return Received::Nothing;
        };
        match buffer[..len].split_first_chunk() {
            None if len == 0 => Received::Closed,
            Some((&head, body)) if head == MessageKind::Datagrams.head() => {
                Received::Datagrams(body)
            }
            Some((&head, &[ends])) if head == MessageKind::EndAtClose.head() => {
                Received::EndAtClose(ends == 1)
            }
            _ => Received::Nothing,
        }
    }

    /// Has the senders see that it is gone. What they have sent can still be received.
    pub(crate) fn shut_down(&self) {
        let _ = shutdown(&self.0, Shutdown::Both);
    }
}
