//! Running with no capabilities.
//!
//! Only loading a program and opening a socket need any. A process can do those and then
//! [drop them all](drop_capabilities), or never have them, and be [sent](send_descriptors) a
//! [`SocketMap`](crate::program::SocketMap) and [`UnboundSocket`](crate::bind::UnboundSocket)s by one that does.

use std::fs;
use std::io::{self, IoSlice};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::ReturnFlags;

use crate::error::{Error, ErrorKind, Result};
use crate::retry;
use crate::sys::rights::{self, MOST_DESCRIPTORS};
use crate::sys::{capabilities, thread};

const DROP: &str = "drop capabilities";
const SEND: &str = "send descriptors";
const RECEIVE: &str = "receive descriptors";
/// How long to wait for other threads to go. `/proc` lists a thread for a moment after it is joined.
const EXIT_WAIT: Duration = Duration::from_millis(200);

/// Gives up every capability for good, also for programs that this one starts. Open ports, sockets
/// and programs carry on.
///
/// Capabilities belong to a thread, so call this before starting any, and so before an async
/// runtime. The user id stays as it is: root still owns root's files.
///
/// A UDP socket can no longer read the firewall then, so
/// [a later change of the rules](crate::manual::how_to::firewall#without-capabilities) ends its fast path.
///
/// ```no_run
/// use xskit::{Filter, Port};
///
/// let port = Port::builder("eth0", Filter::udp_port(7777)).open()?;
/// xskit::privilege::drop_capabilities()?;
/// # Ok::<(), xskit::Error>(())
/// ```
///
/// # Errors
///
/// [`ErrorKind::InvalidInput`] if another thread still has capabilities, and
/// [`ErrorKind::Unsupported`] if there is no `/proc` to tell. This thread has lost its own by then.
/// [`ErrorKind::PermissionDenied`] if a sandbox forbids the change.
pub fn drop_capabilities() -> Result<()> {
    // A thread that closes an interface has capabilities too.
    crate::sys::closing::finish_all();
    capabilities::drop_all().map_err(|error| Error::io(DROP, &error))?;
    thread::drop_capabilities_of_all();
    let is_final = |found: &io::Result<_>| matches!(found, Ok(None) | Err(_));
    let found = retry::until(EXIT_WAIT, capable_thread, is_final);
    let Some(id) = found.map_err(explain_proc)? else { return Ok(()) };
    let reason = format!("thread {id} of this process still has its own");
    Err(Error::invalid(DROP, reason, "drop them before starting any thread"))
}

/// The id of a thread of this process that has a permitted capability, if there is one.
fn capable_thread() -> io::Result<Option<String>> {
    for task in fs::read_dir("/proc/self/task")? {
        let task = task?;
        let status = match fs::read(task.path().join("status")) {
            // The thread ended after it was listed.
            Err(error) if matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ESRCH)) => {
                continue;
            }
            status => status?,
        };
        let status = String::from_utf8_lossy(&status);
        let permitted = status.lines().find_map(|line| line.strip_prefix("CapPrm:"));
        let has_none = permitted.is_some_and(|set| u64::from_str_radix(set.trim(), 16) == Ok(0));
        if !has_none {
            return Ok(Some(task.file_name().to_string_lossy().into_owned()));
        }
    }
    Ok(None)
}

/// An error for a failure to list the threads.
fn explain_proc(error: io::Error) -> Error {
    if error.kind() != io::ErrorKind::NotFound {
        return Error::io(DROP, &error);
    }
    let reason = "without /proc, there is no telling whether other threads have kept theirs";
    Error::new(ErrorKind::Unsupported, DROP, reason, "drop them before a `chroot`, or mount /proc")
}

/// Sends copies of 1 to 253 descriptors, as one byte with an `SCM_RIGHTS` message.
///
/// # Errors
///
/// [`ErrorKind::InvalidInput`] for too few or too many, [`ErrorKind::TimedOut`] if the stream does
/// not block or has a time-out, and [`ErrorKind::Other`] if the other end has closed.
///
/// # Examples
///
/// ```
/// use std::os::fd::AsFd;
/// use std::os::unix::net::UnixStream;
/// use xskit::privilege::{receive_descriptors, send_descriptors};
///
/// let (privileged, unprivileged) = UnixStream::pair()?;
/// let file = std::fs::File::open("/dev/null")?;
/// send_descriptors(&privileged, &[file.as_fd()])?;
/// assert_eq!(receive_descriptors(&unprivileged)?.len(), 1);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn send_descriptors(stream: &UnixStream, descriptors: &[BorrowedFd<'_>]) -> Result<()> {
    if !(1..=MOST_DESCRIPTORS).contains(&descriptors.len()) {
        let reason = format!("there are {}", descriptors.len());
        return Err(Error::invalid(SEND, reason, "send 1 to 253 at a time"));
    }
    rights::send(stream.as_fd(), &[IoSlice::new(&[0])], descriptors)
        .map_err(|errno| explain(SEND, errno))
}

/// Waits for one byte, and returns the descriptors that came with it, in the order they were sent.
/// They close on `exec`.
///
/// # Errors
///
/// [`ErrorKind::InvalidInput`] if the byte came with none, [`ErrorKind::ResourceLimit`] if some did
/// not fit this process, [`ErrorKind::TimedOut`] if the stream does not block or has a time-out,
/// and [`ErrorKind::Other`] if the other end has closed.
///
/// # Examples
///
/// ```no_run
/// use std::os::unix::net::UnixStream;
///
/// let stream = UnixStream::connect("/run/my-loader.sock")?;
/// let descriptors = xskit::privilege::receive_descriptors(&stream)?;
/// println!("got {} descriptors", descriptors.len());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn receive_descriptors(stream: &UnixStream) -> Result<Vec<OwnedFd>> {
    let (message, descriptors) =
        rights::receive(stream.as_fd(), &mut [0]).map_err(|errno| explain(RECEIVE, errno))?;
    if message.bytes == 0 {
        Err(explain(RECEIVE, Errno::PIPE))
    } else if message.flags.contains(ReturnFlags::CTRUNC) {
        let reason = "the kernel dropped some of them";
        let remedy = "raise `ulimit -n`, and check for a security module";
        Err(Error::new(ErrorKind::ResourceLimit, RECEIVE, reason, remedy))
    } else if descriptors.is_empty() {
        let remedy = "read what the other end sends first, or have it use `send_descriptors`";
        Err(Error::invalid(RECEIVE, "data came with no descriptors", remedy))
    } else {
        Ok(descriptors)
    }
}

fn explain(operation: &'static str, errno: Errno) -> Error {
    let (kind, reason, remedy) = match errno {
        Errno::AGAIN => (ErrorKind::TimedOut, "the other end is not ready", "try again"),
        Errno::PIPE | Errno::CONNRESET => {
            (ErrorKind::Other, "the other end has closed", "find out why that process ended")
        }
        _ => return Error::io(operation, &errno.into()),
    };
    Error::new(kind, operation, reason, remedy).errno(nix::Error::from_raw(errno.raw_os_error()))
}
