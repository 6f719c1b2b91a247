//! A connection to another process. Each message is the version, its kind, and a body.

use std::io::{self, IoSlice};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use nix::poll::PollFlags;
use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};
use nix::unistd::geteuid;
use rustix::io::Errno;
use rustix::net::{ReturnFlags, SocketAddrUnix, SocketFlags, connect};

use super::name::{self, Name};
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
}

/// Why a conversation has ended.
#[derive(Debug)]
pub(crate) enum Fault {
    /// The other process has ended, or has closed what it offered.
    Gone,
    Denied,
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
        let (kind, reason, remedy) = match self {
            Self::Gone => (ErrorKind::Other, "has closed the connection".to_owned(), "try again"),
            Self::Denied => (
                ErrorKind::PermissionDenied,
                "belongs to another user".to_owned(),
                "run as that user, or as root",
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

    /// The server speaks first.
    pub(crate) fn connect(name: &Name) -> Result<Self, Fault> {
        let connected = || {
            let socket = name::socket(SocketFlags::NONBLOCK)?;
            connect(&socket, &SocketAddrUnix::new_abstract_name(name.text.as_bytes())?)?;
            Self::new(socket)
        };
        let peer = connected()?;
        if peer.is_trusted() || geteuid().is_root() { Ok(peer) } else { Err(Fault::Denied) }
    }

    /// Whether it runs as this process's user, or as root.
    pub(crate) fn is_trusted(&self) -> bool {
        [0, geteuid().as_raw()].contains(&self.user)
    }

    /// Whether a message or the end of the connection waits, or comes within `timeout`.
    pub(crate) fn has_spoken(&self, timeout: Duration) -> bool {
        xsk::poll(self.as_fd(), PollFlags::POLLIN, timeout) != Ok(false)
    }

    pub(crate) fn send(&self, kind: Kind, body: &[u8]) -> Result<(), Fault> {
        self.send_with(kind, body, &[])
    }

    /// Waits for room until the other end speaks out of turn, or either end closes.
    fn send_with(&self, kind: Kind, body: &[u8], fds: &[BorrowedFd<'_>]) -> Result<(), Fault> {
        let head = [VERSION, kind as u8];
        loop {
            match rights::send(self.as_fd(), &[IoSlice::new(&head), IoSlice::new(body)], fds) {
                Err(Errno::AGAIN) if self.has_spoken(Duration::ZERO) => return Err(Fault::Gone),
                Err(Errno::AGAIN) => {
                    let _ =
                        xsk::poll(self.as_fd(), PollFlags::POLLIN | PollFlags::POLLOUT, FOREVER);
                }
                result => return Ok(result.map_err(io::Error::from)?),
            }
        }
    }

    /// The body of the next message, which must be of `kind`.
    pub(crate) fn expect(&self, kind: Kind, timeout: Duration) -> Result<Vec<u8>, Fault> {
        self.receive(kind, timeout).map(|(body, _)| body)
    }

    fn receive(&self, kind: Kind, timeout: Duration) -> Result<(Vec<u8>, Vec<OwnedFd>), Fault> {
        let start = Instant::now();
        while !self.has_spoken(timeout.saturating_sub(start.elapsed()).min(FOREVER)) {
            if start.elapsed() >= timeout {
                return Err(Fault::Silent);
            }
        }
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
