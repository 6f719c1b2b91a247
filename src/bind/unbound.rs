//! A socket that one process opens and another binds.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex, PoisonError};

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use socket2::{Domain, SockRef};

use super::diagnose;
use super::options::OPERATION;
use crate::error::{Error, Result};
use crate::sys::abi::RingKind;
use crate::sys::{sock, xsk};

const ADOPT: &str = "adopt a socket";

/// An AF_XDP socket with no UMEM, no ring and no device yet.
///
/// Only opening a socket needs `CAP_NET_RAW`. So a privileged process can open some and
/// [send](crate::privilege::send_descriptors) them to one with no capabilities, which binds each
/// through [`Binding::socket`](crate::Binding::socket).
///
/// The sender should close its copy. Until then it keeps the device queue bound, and could bind the
/// socket or map its rings, which it is trusted not to do.
///
/// ```no_run
/// use xskit::bind::UnboundSocket;
/// use xskit::{Binding, Umem};
///
/// let socket = UnboundSocket::new()?;
/// xskit::privilege::drop_capabilities()?;
/// let queues = Binding::new("eth0", 0).socket(socket).tx(&Umem::builder().frames(512).build()?)?;
/// # Ok::<(), xskit::Error>(())
/// ```
#[derive(Debug)]
pub struct UnboundSocket(OwnedFd);

impl UnboundSocket {
    /// Opens a socket, which can bind only to interfaces of this thread's network namespace.
    ///
    /// # Errors
    ///
    /// [`PermissionDenied`](crate::ErrorKind::PermissionDenied) without `CAP_NET_RAW`, and
    /// [`Unsupported`](crate::ErrorKind::Unsupported) if the kernel has no AF_XDP.
    pub fn new() -> Result<Self> {
        xsk::socket().map(Self).map_err(|errno| diagnose::explain_socket("open a socket", errno))
    }

    /// Adopts a socket that was opened elsewhere.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if it is not an AF_XDP socket, or already
    /// has a UMEM, a ring or a device. Through those, others could reach this process's frames.
    pub fn from_fd(fd: OwnedFd) -> Result<Self> {
        check_untouched(fd.as_fd(), ADOPT)?;
        // A program that this one starts would otherwise keep the queue bound.
        fcntl(&fd, FcntlArg::F_SETFD(FdFlag::FD_CLOEXEC))
            .map_err(|errno| Error::os(ADOPT, errno))?;
        Ok(Self(fd))
    }
}

impl AsFd for UnboundSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl From<UnboundSocket> for OwnedFd {
    fn from(socket: UnboundSocket) -> Self {
        socket.0
    }
}

fn check_untouched(fd: BorrowedFd<'_>, operation: &'static str) -> Result<()> {
    let refuse = |reason: &str| {
        let remedy = "pass a socket straight from `UnboundSocket::new` or `socket(AF_XDP)`";
        Err(Error::invalid(operation, reason, remedy))
    };
    let failed = |errno| Error::os(operation, errno);
    if SockRef::from(&fd).domain().ok() != Some(Domain::from(libc::AF_XDP)) {
        return refuse("it is not an AF_XDP socket");
    }
    if xsk::has_umem_or_device(fd).map_err(failed)? {
        return refuse("it already has a UMEM, or is bound");
    }
    let rings = [
        (RingKind::Fill, "a fill"),
        (RingKind::Comp, "a completion"),
        (RingKind::Rx, "an RX"),
        (RingKind::Tx, "a TX"),
    ];
    for (kind, name) in rings {
        if xsk::has_ring(fd, kind).map_err(failed)? {
            return refuse(&format!("it already has {name} ring"));
        }
    }
    Ok(())
}

/// Holds a socket for the first of a `Binding`'s clones that gets as far as using it.
#[derive(Clone, Debug)]
pub(crate) struct PassedSocket(Arc<Mutex<Option<UnboundSocket>>>);

impl PassedSocket {
    pub(super) fn new(socket: UnboundSocket) -> Self {
        Self(Arc::new(Mutex::new(Some(socket))))
    }

    pub(super) fn is_unused(&self) -> bool {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).is_some()
    }

    /// Checks the socket again, since a duplicate may have been used meanwhile. If two binds race
    /// past this, the kernel lets only one make the fill ring, which is the first that each makes.
    pub(super) fn take(&self) -> Result<OwnedFd> {
        let Some(socket) = self.0.lock().unwrap_or_else(PoisonError::into_inner).take() else {
            let reason = "an earlier bind has used up the socket that was given";
            return Err(Error::invalid(OPERATION, reason, "give `Binding::socket` another"));
        };
        check_untouched(socket.as_fd(), OPERATION)?;
        match sock::is_in_this_namespace(socket.as_fd()) {
            // Before Linux 5.14 there is no telling.
            Ok(true) | Err(Errno::ENOPROTOOPT) => Ok(socket.0),
            // The kernel would look the interface's index up over there, and find another device.
            Ok(false) => Err(Error::invalid(
                OPERATION,
                "the socket was opened in another network namespace than this thread's",
                "have the sender open it in the interface's namespace",
            )),
            Err(errno) => Err(Error::os(OPERATION, errno)),
        }
    }
}
