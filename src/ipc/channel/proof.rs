//! Showing another process that this one has a capability.
//!
//! A connection tells the other end's user, and nothing of its capabilities. `/proc` would, but not for a
//! process in another PID namespace or under `hidepid`, and only for the main thread. So a process sends a
//! Unix socket on which it has set options that the kernel guards. That socket leads nowhere, so
//! whoever gets it gains nothing, as they would from a packet socket.

use std::fmt;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use nix::sys::socket::{getsockopt, setsockopt, sockopt};
use socket2::SockRef;

use crate::sys::sock;

/// With the kernel's numbers, which go into a message.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Capability {
    NetAdmin = 12,
    NetRaw = 13,
}

impl Capability {
    pub(super) fn from_number(number: u8) -> Option<Self> {
        [Self::NetAdmin, Self::NetRaw].into_iter().find(|&known| known as u8 == number)
    }
}

impl fmt::Display for Capability {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::NetAdmin => "CAP_NET_ADMIN",
            Self::NetRaw => "CAP_NET_RAW",
        })
    }
}

/// A Unix socket whose options show the capabilities of the thread that made it.
#[derive(Debug)]
pub(super) struct Proof(pub(super) OwnedFd);

impl Proof {
    /// Shows what the calling thread has now, in its network namespace.
    pub(super) fn new() -> io::Result<Self> {
        // One of a pair, because that names its maker in `SO_PEERCRED`.
        let (socket, _) = UnixStream::pair()?;
        // A mark takes `CAP_NET_ADMIN`, or since Linux 5.17 `CAP_NET_RAW`.
        let _ = SockRef::from(&socket).set_mark(1);
        // Any clock but the monotonic one takes `CAP_NET_ADMIN`.
        let clock = libc::sock_txtime { clockid: libc::CLOCK_TAI, flags: 0 };
        let _ = setsockopt(&socket, sockopt::TxTime, &clock);
        Ok(Self(socket.into()))
    }

    /// Whether the process at the other end of `connection` made it, and had `capability`.
    pub(super) fn shows(&self, capability: Capability, connection: BorrowedFd<'_>) -> bool {
        let Ok(maker) = getsockopt(&self.0, sockopt::PeerCredentials) else { return false };
        let Ok(sender) = getsockopt(&connection, sockopt::PeerCredentials) else { return false };
        if maker.pid() != sender.pid() || maker.uid() != sender.uid() {
            return false;
        }
        // Anyone can have every capability in a namespace of their own.
        if sock::is_in_this_namespace(self.0.as_fd()) != Ok(true) {
            return false;
        }
        match capability {
            Capability::NetRaw => SockRef::from(&self.0).mark().is_ok_and(|mark| mark != 0),
            Capability::NetAdmin => getsockopt(&self.0, sockopt::TxTime)
                .is_ok_and(|clock| clock.clockid == libc::CLOCK_TAI),
        }
    }
}
