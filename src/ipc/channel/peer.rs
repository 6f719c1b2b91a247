//! A connection to another process. Each message is a version, its kind, and a body.

use std::io::{self, IoSlice};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use nix::poll::PollFlags;
use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};
use nix::unistd::geteuid;
use rustix::io::Errno;
use rustix::net::{RecvFlags, ReturnFlags, Shutdown, SocketFlags, connect, recv, shutdown};
use socket2::SockRef;

use super::fault::Fault;
use super::name::{self, Name};
use super::proof::{Capability, Proof};
use crate::sys::poll;
use crate::sys::rights::{self, MOST_DESCRIPTORS};

/// A later release must go on speaking every version, or it could not take over from an earlier release.
pub(super) const VERSION: u8 = 2;
const LAST_KIND_OF_VERSION_1: u8 = MessageKind::Incapable as u8;
/// The longest body.
pub(crate) const MOST_BYTES: usize = 64 << 10;
/// How long the other process has for a step that it can take at once.
pub(crate) const PATIENCE: Duration = Duration::from_secs(10);
/// A time-out that never comes, and still fits a 32-bit `time_t`.
const FOREVER: Duration = Duration::from_secs(1 << 30);

/// The second byte of a message.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum MessageKind {
    /// In the place of a server's first message: the client's user may not connect.
    Denied = 1,
    /// In the place of a server's first message: it has enough clients.
    Busy = 2,
    /// Carries descriptors. The body is one byte, which is 1 if more follow.
    Descriptors = 3,
    /// Of a take-over: let go of the queues.
    Release = 4,
    /// Of a take-over: the queues are free.
    Released = 5,
    /// Of a take-over: the new process is receiving.
    #[cfg(feature = "udp")]
    Commit = 6,
    /// Of a dump: copies of packets.
    Copies = 7,
    /// Carries a [`Proof`], or nothing.
    Proof = 8,
    /// In answer to a proof. The body is the number of the capability that it did not show.
    Incapable = 9,
    /// Of a take-over: the new process can forward to old ones. The body says what it goes by.
    #[cfg(feature = "udp")]
    Join = 10,
    /// Of a take-over: the processes that will drain.
    #[cfg(feature = "udp")]
    Generations = 11,
    /// Of a take-over: the peers that those keep.
    #[cfg(feature = "udp")]
    Peers = 12,
    /// To a process that drains: its datagrams.
    #[cfg(feature = "udp")]
    Datagrams = 13,
    /// To a process that drains: the body is 1 if it is to end when the connection does, and 0 if it is to
    /// receive for the address then.
    #[cfg(feature = "udp")]
    EndAtClose = 14,
}

impl MessageKind {
    /// The first two bytes of such a message.
    pub(crate) fn head(self) -> [u8; 2] {
        let version = if self as u8 <= LAST_KIND_OF_VERSION_1 { 1 } else { 2 };
        [version, self as u8]
    }
}

/// What a client knows of a server before that has spoken.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Standing {
    OwnUser,
    /// The caller trusts its user.
    NamedUser,
    /// Another user, who is heard without a proof.
    Tolerated,
    /// Another user, who must show `CAP_NET_RAW` first.
    Stranger,
}

/// One end of a connection, and who is at the other.
#[derive(Debug)]
pub(crate) struct Peer {
    /// It does not block.
    socket: OwnedFd,
    /// 0 if it is in a PID namespace that this one cannot see into.
    pub(crate) process: u32,
    pub(crate) user: u32,
    /// The latest version that it is known to speak. A client does not say.
    pub(crate) version: u8,
}

impl Peer {
    pub(super) fn new(socket: OwnedFd) -> io::Result<Self> {
        // socket2 lacks this option, and rustix cannot represent a process id of 0.
        let credentials = getsockopt(&socket, PeerCredentials)?;
        let process = credentials.pid().cast_unsigned();
        Ok(Self { socket, process, user: credentials.uid(), version: 1 })
    }

    /// The server speaks first, and [`greet`](Self::greet) comes next.
    pub(crate) fn connect(name: &Name) -> Result<Self, Fault> {
        let socket = name::socket(SocketFlags::NONBLOCK)?;
        connect(&socket, &name.address()?).map_err(io::Error::from)?;
        let mut peer = Self::new(socket)?;
        peer.version = name.version;
        let own_user = geteuid();
        // A server that began as root may have become this user since.
        let may_be_served = own_user.is_root() || peer.user == 0 || peer.user == own_user.as_raw();
        if may_be_served { Ok(peer) } else { Err(Fault::Denied) }
    }

    /// Waits for the server to speak, and exchanges proofs if it starts with one.
    pub(crate) fn greet(&self, standing: Standing, timeout: Duration) -> Result<(), Fault> {
        let starts_with_proof = self.is_next(MessageKind::Proof, timeout)?;
        if !starts_with_proof && standing != Standing::Stranger {
            return Ok(());
        }
        let is_proven = match self.expect_proof(Capability::NetRaw) {
            Err(Fault::Garbled) => false,
            result => result?,
        };
        if is_proven || standing == Standing::NamedUser {
            self.send_proof(&Proof::new()?)
        } else if standing == Standing::Stranger {
            Err(Fault::Unproven(self.user))
        } else {
            // Someone who poses as a server gets no proof to pass on.
            self.send(MessageKind::Proof, &[])
        }
    }

    /// Waits for a message, and says whether it is of `kind`. The message stays.
    pub(crate) fn is_next(&self, kind: MessageKind, timeout: Duration) -> Result<bool, Fault> {
        self.await_message(timeout)?;
        let mut head = [0; 2];
        recv(&self.socket, &mut head, RecvFlags::PEEK).map_err(io::Error::from)?;
        Ok(head == kind.head())
    }

    pub(super) fn send_proof(&self, proof: &Proof) -> Result<(), Fault> {
        self.send_with(MessageKind::Proof, &[], &[proof.0.as_fd()])
    }

    /// Reads the proof that waits, and says whether it shows `capability`.
    pub(super) fn expect_proof(&self, capability: Capability) -> Result<bool, Fault> {
        let (_, mut descriptors) = self.receive(MessageKind::Proof, Duration::ZERO)?;
        let proof = descriptors.pop().map(Proof);
        Ok(proof.is_some_and(|proof| proof.shows(capability, self.as_fd())))
    }

    /// Has the other end see the end of the connection. It can still send.
    pub(crate) fn stop_sending(&self) {
        let _ = shutdown(&self.socket, Shutdown::Write);
    }

    /// Whether a message or the end of the connection waits, or comes within `timeout`.
    pub(crate) fn has_spoken(&self, timeout: Duration) -> bool {
        poll::one(self.as_fd(), PollFlags::POLLIN, timeout) != Ok(false)
    }

    pub(crate) fn send(&self, kind: MessageKind, body: &[u8]) -> Result<(), Fault> {
        self.send_with(kind, body, &[])
    }

    /// Fails with [`Fault::Busy`] if there is no room within `timeout`.
    pub(crate) fn send_within(
        &self,
        kind: MessageKind,
        body: &[u8],
        timeout: Duration,
    ) -> Result<(), Fault> {
        match self.try_send(kind, body, &[]) {
            Err(Fault::Busy) => {
                let _ = poll::one(self.as_fd(), PollFlags::POLLOUT, timeout);
                self.try_send(kind, body, &[])
            }
            result => result,
        }
    }

    /// Sends one short message even if the other end has stopped reading.
    pub(crate) fn send_last(&self, kind: MessageKind, body: &[u8]) -> Result<(), Fault> {
        // The kernel doubles what it is given, so this makes room.
        let socket = SockRef::from(&self.socket);
        socket.set_send_buffer_size(socket.send_buffer_size()?)?;
        self.try_send(kind, body, &[])
    }

    /// Waits for room until the other end speaks out of turn, or either end closes.
    fn send_with(
        &self,
        kind: MessageKind,
        body: &[u8],
        fds: &[BorrowedFd<'_>],
    ) -> Result<(), Fault> {
        loop {
            match self.try_send(kind, body, fds) {
                Err(Fault::Busy) if self.has_spoken(Duration::ZERO) => return Err(Fault::Gone),
                Err(Fault::Busy) => {
                    let events = PollFlags::POLLIN | PollFlags::POLLOUT;
                    let _ = poll::one(self.as_fd(), events, FOREVER);
                }
                result => return result,
            }
        }
    }

    fn try_send(
        &self,
        kind: MessageKind,
        body: &[u8],
        fds: &[BorrowedFd<'_>],
    ) -> Result<(), Fault> {
        let head = kind.head();
        let parts = [IoSlice::new(&head), IoSlice::new(body)];
        Ok(rights::send(self.as_fd(), &parts, fds).map_err(io::Error::from)?)
    }

    /// The body of the next message, which must be of `kind`.
    pub(crate) fn expect(&self, kind: MessageKind, timeout: Duration) -> Result<Vec<u8>, Fault> {
        self.receive(kind, timeout).map(|(body, _)| body)
    }

    fn await_message(&self, timeout: Duration) -> Result<(), Fault> {
        let start = Instant::now();
        // A signal can end a wait early.
        loop {
            let left = timeout.saturating_sub(start.elapsed());
            if self.has_spoken(left.min(FOREVER)) {
                return Ok(());
            }
            if start.elapsed() >= timeout {
                return Err(Fault::Silent);
            }
        }
    }

    fn receive(
        &self,
        kind: MessageKind,
        timeout: Duration,
    ) -> Result<(Vec<u8>, Vec<OwnedFd>), Fault> {
        self.await_message(timeout)?;
        let mut bytes = vec![0; 2 + MOST_BYTES];
        let (message, descriptors) =
            rights::receive(self.as_fd(), &mut bytes).map_err(io::Error::from)?;
        if message.flags.contains(ReturnFlags::CTRUNC) {
            return Err(Fault::Io(Errno::MFILE.into()));
        }
        match &bytes[..message.bytes] {
            [] => Err(Fault::Gone),
            &[version, ..] if version > VERSION => Err(Fault::Version(version)),
            _ if message.flags.contains(ReturnFlags::TRUNC) => Err(Fault::Garbled),
            [version, found, body @ ..] if [*version, *found] == kind.head() => {
                Ok((body.to_vec(), descriptors))
            }
            &[_, found] if found == MessageKind::Denied as u8 => Err(Fault::Denied),
            &[_, found] if found == MessageKind::Busy as u8 => Err(Fault::Busy),
            &[_, found, number] if found == MessageKind::Incapable as u8 => {
                Err(Capability::from_number(number).map_or(Fault::Garbled, Fault::Incapable))
            }
            _ => Err(Fault::Garbled),
        }
    }

    /// Sends a list of any length.
    pub(crate) fn send_descriptors(&self, mut rest: &[BorrowedFd<'_>]) -> Result<(), Fault> {
        while let Some((front, back)) = rest.split_at_checked(MOST_DESCRIPTORS) {
            self.send_with(MessageKind::Descriptors, &[1], front)?;
            rest = back;
        }
        self.send_with(MessageKind::Descriptors, &[0], rest)
    }

    /// Receives a list of up to `most`.
    pub(crate) fn expect_descriptors(
        &self,
        most: usize,
        deadline: Instant,
    ) -> Result<Vec<OwnedFd>, Fault> {
        let mut all = Vec::new();
        loop {
            let left = deadline.saturating_duration_since(Instant::now());
            let (body, more) = self.receive(MessageKind::Descriptors, left)?;
            let is_full = more.len() == MOST_DESCRIPTORS;
            all.extend(more);
            match body[..] {
                [0] if all.len() <= most => return Ok(all),
                [1] if all.len() <= most && is_full => {}
                _ => return Err(Fault::Garbled),
            }
        }
    }
}

impl AsFd for Peer {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
