//! The ways in which a conversation can end early, and their errors.

use std::io;

use super::peer::VERSION;
use super::proof::Capability;
use crate::error::{Error, ErrorKind};

/// Why a conversation has ended.
#[derive(Debug)]
pub(crate) enum Fault {
    /// The other process has ended, or has closed what it offered.
    Gone,
    /// The server is of another user, and this process is not root.
    Denied,
    /// The server is of this other user, whom the caller has not named.
    Unnamed(u32),
    /// The server is of this other user, and has not shown `CAP_NET_RAW`.
    Unproven(u32),
    /// The server wants this of a client that is not its user.
    Incapable(Capability),
    /// The server has enough clients, or the connection has no room.
    Busy,
    /// Nothing came in time.
    Silent,
    /// The other process speaks this version of the protocol.
    Version(u8),
    /// It has sent what the protocol does not allow.
    Garbled,
    /// As many processes drain as may. The oldest has this id.
    #[cfg(feature = "udp")]
    TooManyDraining {
        most: usize,
        oldest: u32,
    },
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
        let own_remedy;
        let (kind, reason, remedy) = match self {
            Self::Gone => (ErrorKind::Other, "has closed the connection".to_owned(), "try again"),
            Self::Denied => (
                ErrorKind::PermissionDenied,
                "belongs to another user".to_owned(),
                "run as that user, or as root",
            ),
            Self::Unnamed(user) => {
                own_remedy = format!(
                    "run as that user; or, if you trust that user, as root with `take_over_from({user})`"
                );
                let reason = format!("belongs to another user, {user}");
                (ErrorKind::PermissionDenied, reason, own_remedy.as_str())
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
            #[cfg(feature = "udp")]
            Self::TooManyDraining { most, oldest } => {
                own_remedy =
                    format!("wait until one has ended, or stop the oldest, process {oldest}");
                let reason =
                    format!("forwards to {most} processes that still drain, which is the limit");
                (ErrorKind::Busy, reason, own_remedy.as_str())
            }
            Self::Io(error) => return Error::io(operation, error),
        };
        Error::new(kind, operation, format!("process {process} {reason}"), remedy)
    }
}
