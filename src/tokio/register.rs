//! Registering a descriptor with the runtime.

use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::sync::Arc;

use ::tokio::io::Interest;
use ::tokio::io::unix::AsyncFd;
use ::tokio::runtime::Handle;

use super::gate::Gate;
use crate::error::{Error, Result};
use crate::queue::SocketInfo;

pub(super) const OPERATION: &str = "use a socket with tokio";

#[derive(Debug)]
pub(super) enum Descriptor {
    Socket(Arc<SocketInfo>),
    Gate(Gate),
    #[allow(dead_code, reason = "only the UDP socket asks")]
    Other(OwnedFd),
}

impl Descriptor {
    pub(super) fn gate(&mut self) -> Option<&mut Gate> {
        if let Self::Gate(gate) = self { Some(gate) } else { None }
    }

    /// For reading only. The caller is in a runtime.
    #[expect(unsafe_code, reason = "tokio has no safe way to register a descriptor")]
    pub(super) fn register(self) -> io::Result<AsyncFd<Self>> {
        // SAFETY: the value keeps its descriptor open and unchanged for as long as it lives.
        Ok(unsafe { AsyncFd::register_with_interest(self, Interest::READABLE) }?)
    }
}

impl AsRawFd for Descriptor {
    fn as_raw_fd(&self) -> RawFd {
        match self {
            Self::Socket(socket) => socket.as_fd().as_raw_fd(),
            Self::Gate(gate) => gate.as_raw_fd(),
            Self::Other(other) => other.as_raw_fd(),
        }
    }
}

pub(super) fn current_runtime() -> Result<Handle> {
    let remedy = "call this from a task, or after `Runtime::enter`";
    Handle::try_current()
        .map_err(|_| Error::invalid(OPERATION, "this thread is in no tokio runtime", remedy))
}
