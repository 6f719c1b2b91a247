//! A connection to another process. Each message is the version, its kind, and a body.

use std::io::{self, IoSlice};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use nix::poll::PollFlags;
use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};
use nix::unistd::geteuid;
use rustix::io::Errno;
use rustix::net::{
    RecvFlags, ReturnFlags, Shutdown, SocketAddrUnix, SocketFlags, connect, recv, shutdown, sockopt,
};

use super::name::{self, Name};
use super::proof::{Capability, Proof};
use crate::error::{Error, ErrorKind};
use crate::sys::rights::{self, MOST_DESCRIPTORS};
use crate::sys::xsk;

/// A later release must go on speaking this one, or it could not take over from an earlier.
const VERSION: u8 = 1;
/// The longest body.
pub(crate) const MOST_BYTES: usize = 64 << 10;
/// How long the other process has for a step that it can take at once.
pub(crate) const PATIENCE: Duration = Duration::from_secs(10);
const FOREVER: Duration = Duration::from_secs(1 << 30);

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Kind {
    /// In the place of a server's first message: the client's user may not connect.
    Denied = 1,
    /// The same while the server has enough clients.
    Busy = 2,
    /// Carries descriptors. The body is one byte, which is 1 if more follow.
    Descriptors = 3,
    Release = 4,
    Released = 5,
    Commit = 6,
    Copies = 7,
    /// Carries a [`Proof`], or nothing.
    Proof = 8,
    /// In answer to a proof. The body is the number of the capability that it did not show.
    Incapable = 9,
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

/// Why a conversation has ended.
#[derive(Debug)]
pub(crate) enum Fault {
    /// The other process has ended, or has closed what it offered.
    Gone,
    Denied,
    /// The server is of this other user, whom the caller has not named.
    Unnamed(u32),
    /// The server is of this other user, and has not shown `CAP_NET_RAW`.
    Unproven(u32),
    /// The server wants this of a client that is not its user.
    Incapable(Capability),
    Busy,
    Silent,
    Version(u8),
    Garbled,
    Io(io::Error),
}

impl From<io::Error> for Fault {
    fn from(error: io::Error) -> Self {
        match error.raw_os_error() {
            Some(libc::ECONNREFUSED | libc::ECONNRESET | libc::EPIPE) => Self::Gone,
            Some(libc::EAGAIN) => Self::Busy,
            _ => Self::Io(error),
        }
    }
}

impl Fault {
    /// An error for a client of `process`.
    pub(crate) fn explain(&self, operation: &'static str, process: u32) -> Error {
        let naming;
        let (kind, reason, remedy) = match self {
            Self::Gone => (ErrorKind::Other, "has closed the connection".to_owned(), "try again"),
            Self::Denied => (
                ErrorKind::PermissionDenied,
                "belongs to another user".to_owned(),
                "run as that user, or as root",
            ),
            Self::Unnamed(user) => {
                naming = format!(
                    "run as that user; or, if you trust that user, as root with `take_over_from({user})`"
                );
                (ErrorKind::PermissionDenied, format!("belongs to another user, {user}"), &*naming)
            }
            Self::Unproven(user) => (
                ErrorKind::PermissionDenied,
                format!(
                    "belongs to another user, {user}, and has not shown that it had CAP_NET_RAW"
                ),
                "if it is a server of yours, run as that user",
            ),
            Self::Incapable(capability) => (
                ErrorKind::PermissionDenied,
                format!("belongs to another user, and this process has not shown it {capability}"),
                "run as that user, or as root with that capability on Linux 5.14 or later",
            ),
            Self::Busy => (
                ErrorKind::Busy,
                "is busy with other such requests".to_owned(),
                "wait until those have ended",
            ),
            Self::Silent => (
                ErrorKind::TimedOut,
                "does not answer".to_owned(),
                "see whether it is stopped or stuck",
            ),
            Self::Version(version) => (
                ErrorKind::Unsupported,
                format!("speaks version {version} of xskit's protocol, and this one {VERSION}"),
                "build both with the same release of xskit",
            ),
            Self::Garbled => (
                ErrorKind::Malformed,
                "has sent something that xskit's protocol does not allow".to_owned(),
                "see whether it is really a program of yours",
            ),
            Self::Io(error) => return Error::io(operation, error),
        };
        Error::new(kind, operation, format!("process {process} {reason}"), remedy)
    }
}

#[derive(Debug)]
pub(crate) struct Peer {
    /// It does not block.
    socket: OwnedFd,
    /// 0 if it is in a PID namespace that this one cannot see into.
    pub(crate) process: u32,
    pub(crate) user: u32,
}

impl Peer {
    pub(super) fn new(socket: OwnedFd) -> io::Result<Self> {
        let credentials = getsockopt(&socket, PeerCredentials)?;
        Ok(Self { socket, process: credentials.pid().cast_unsigned(), user: credentials.uid() })
    }

    /// The server speaks first, and [`greet`](Self::greet) comes next.
    pub(crate) fn connect(name: &Name) -> Result<Self, Fault> {
        let connected = || {
            let socket = name::socket(SocketFlags::NONBLOCK)?;
            connect(&socket, &SocketAddrUnix::new_abstract_name(name.text.as_bytes())?)?;
            Self::new(socket)
        };
        let peer = connected()?;
        // A server that began as root may have become this user since.
        let may_be_served = geteuid().is_root() || [0, geteuid().as_raw()].contains(&peer.user);
        if may_be_served { Ok(peer) } else { Err(Fault::Denied) }
    }

    /// Waits for the server to speak, and exchanges proofs if it starts with one.
    pub(crate) fn greet(&self, standing: Standing, timeout: Duration) -> Result<(), Fault> {
        self.await_message(timeout)?;
        let mut head = [0; 2];
        recv(&self.socket, &mut head, RecvFlags::PEEK).map_err(io::Error::from)?;
        if head != [VERSION, Kind::Proof as u8] && standing != Standing::Stranger {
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
            self.send(Kind::Proof, &[])
        }
    }

    pub(super) fn send_proof(&self, proof: &Proof) -> Result<(), Fault> {
        self.send_with(Kind::Proof, &[], &[proof.0.as_fd()])
    }

    /// Reads the proof that waits, and says whether it shows `capability`.
    pub(super) fn expect_proof(&self, capability: Capability) -> Result<bool, Fault> {
        let (_, mut descriptors) = self.receive(Kind::Proof, Duration::ZERO)?;
        let proof = descriptors.pop().map(Proof);
        Ok(proof.is_some_and(|proof| proof.shows(capability, self.as_fd())))
    }

    /// Has the other end see the end of the connection. It can still send.
    pub(crate) fn stop_sending(&self) {
        let _ = shutdown(&self.socket, Shutdown::Write);
    }

    /// Whether a message or the end of the connection waits, or comes within `timeout`.
    pub(crate) fn has_spoken(&self, timeout: Duration) -> bool {
        xsk::poll(self.as_fd(), PollFlags::POLLIN, timeout) != Ok(false)
    }

    pub(crate) fn send(&self, kind: Kind, body: &[u8]) -> Result<(), Fault> {
        self.send_with(kind, body, &[])
    }

    /// Fails with [`Fault::Busy`] if there is no room within `timeout`.
    pub(crate) fn send_within(
        &self,
        kind: Kind,
        body: &[u8],
        timeout: Duration,
    ) -> Result<(), Fault> {
        match self.try_send(kind, body, &[]) {
            Err(Fault::Busy) => {
                let _ = xsk::poll(self.as_fd(), PollFlags::POLLOUT, timeout);
                self.try_send(kind, body, &[])
            }
            result => result,
        }
    }

    /// Sends one short message even if the other end has stopped reading.
    pub(crate) fn send_last(&self, kind: Kind, body: &[u8]) -> Result<(), Fault> {
        // The kernel doubles what it is given, so this makes room.
        let size = sockopt::socket_send_buffer_size(&self.socket).map_err(io::Error::from)?;
        sockopt::set_socket_send_buffer_size(&self.socket, size).map_err(io::Error::from)?;
        self.try_send(kind, body, &[])
    }

    /// Waits for room until the other end speaks out of turn, or either end closes.
    fn send_with(&self, kind: Kind, body: &[u8], fds: &[BorrowedFd<'_>]) -> Result<(), Fault> {
        loop {
            match self.try_send(kind, body, fds) {
                Err(Fault::Busy) if self.has_spoken(Duration::ZERO) => return Err(Fault::Gone),
                Err(Fault::Busy) => {
                    let _ =
                        xsk::poll(self.as_fd(), PollFlags::POLLIN | PollFlags::POLLOUT, FOREVER);
                }
                result => return result,
            }
        }
    }

    fn try_send(&self, kind: Kind, body: &[u8], fds: &[BorrowedFd<'_>]) -> Result<(), Fault> {
        let head = [VERSION, kind as u8];
        let parts = [IoSlice::new(&head), IoSlice::new(body)];
        Ok(rights::send(self.as_fd(), &parts, fds).map_err(io::Error::from)?)
    }

    /// The body of the next message, which must be of `kind`.
    pub(crate) fn expect(&self, kind: Kind, timeout: Duration) -> Result<Vec<u8>, Fault> {
        self.receive(kind, timeout).map(|(body, _)| body)
    }

    fn await_message(&self, timeout: Duration) -> Result<(), Fault> {
        let start = Instant::now();
        while !self.has_spoken(timeout.saturating_sub(start.elapsed()).min(FOREVER)) {
            if start.elapsed() >= timeout {
                return Err(Fault::Silent);
            }
        }
        Ok(())
    }

    fn receive(&self, kind: Kind, timeout: Duration) -> Result<(Vec<u8>, Vec<OwnedFd>), Fault> {
        self.await_message(timeout)?;
        let mut bytes = vec![0; 2 + MOST_BYTES];
        let (message, descriptors) =
            rights::receive(self.as_fd(), &mut bytes).map_err(io::Error::from)?;
        if message.flags.contains(ReturnFlags::CTRUNC) {
            return Err(Fault::Io(Errno::MFILE.into()));
        }
        match &bytes[..message.bytes] {
            [] => Err(Fault::Gone),
            &[version, ..] if version != VERSION => Err(Fault::Version(version)),
            _ if message.flags.contains(ReturnFlags::TRUNC) => Err(Fault::Garbled),
            [_, found, body @ ..] if *found == kind as u8 => Ok((body.to_vec(), descriptors)),
            &[_, found] if found == Kind::Denied as u8 => Err(Fault::Denied),
            &[_, found] if found == Kind::Busy as u8 => Err(Fault::Busy),
            &[_, found, number] if found == Kind::Incapable as u8 => {
                Err(Capability::from_number(number).map_or(Fault::Garbled, Fault::Incapable))
            }
            _ => Err(Fault::Garbled),
        }
    }

    /// Sends a list of any length.
    pub(crate) fn send_descriptors(&self, mut rest: &[BorrowedFd<'_>]) -> Result<(), Fault> {
        while let Some((front, back)) = rest.split_at_checked(MOST_DESCRIPTORS) {
            self.send_with(Kind::Descriptors, &[1], front)?;
            rest = back;
        }
        self.send_with(Kind::Descriptors, &[0], rest)
    }

    pub(crate) fn expect_descriptors(
        &self,
        most: usize,
        deadline: Instant,
    ) -> Result<Vec<OwnedFd>, Fault> {
        let mut all = Vec::new();
        loop {
            let (body, more) = self
                .receive(Kind::Descriptors, deadline.saturating_duration_since(Instant::now()))?;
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
