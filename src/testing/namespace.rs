//! Private network namespaces.

use std::fs::File;
use std::marker::PhantomData;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;
use std::sync::Arc;
use std::thread;

use nix::errno::Errno;
use nix::sched::{CloneFlags, setns, unshare};

use crate::error::{Error, ErrorKind, Result};

/// A network namespace. The kernel removes a [new](Self::new) one, and its virtual interfaces, when
/// the last clone of this value and the last socket in it are gone.
///
/// ```no_run
/// let namespace = xskit::testing::Namespace::new()?;
/// assert!(namespace.run(|| xskit::Device::query("eth0"))?.is_err());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
pub struct Namespace(Arc<File>);

/// Keeps the current thread in a [`Namespace`], and takes it back when dropped.
#[derive(Debug)]
#[must_use = "the thread leaves the namespace when this is dropped"]
pub struct Entered {
    previous: File,
    stays_on_its_thread: PhantomData<*const ()>,
}

fn current(operation: &'static str) -> Result<File> {
    File::open("/proc/thread-self/ns/net").map_err(|error| Error::io(operation, &error))
}

fn explain(operation: &'static str, errno: Errno) -> Error {
    if errno != Errno::EPERM {
        return Error::os(operation, errno);
    }
    Error::new(ErrorKind::PermissionDenied, operation, "it needs CAP_SYS_ADMIN", "run as root")
        .errno(errno)
}

impl Namespace {
    /// Makes an empty namespace. The calling thread stays where it is.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::PermissionDenied`] without `CAP_SYS_ADMIN`.
    pub fn new() -> Result<Self> {
        const OPERATION: &str = "make a network namespace";
        let create = || {
            unshare(CloneFlags::CLONE_NEWNET).map_err(|errno| explain(OPERATION, errno))?;
            current(OPERATION)
        };
        // `unshare` moves the thread that calls it, so that is one of its own.
        let creator =
            thread::Builder::new().spawn(create).map_err(|error| Error::io(OPERATION, &error))?;
        let file = creator.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
        Ok(Self(Arc::new(file)))
    }

    /// Opens an existing namespace by its file, such as `/run/netns/NAME`.
    ///
    /// # Errors
    ///
    /// If the file cannot be opened.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let file =
            File::open(path).map_err(|error| Error::io("open a network namespace", &error))?;
        Ok(Self(Arc::new(file)))
    }

    /// Moves the current thread into the namespace. Threads and processes that it starts meanwhile,
    /// and sockets that it opens, stay there.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::PermissionDenied`] without `CAP_SYS_ADMIN`.
    pub fn enter(&self) -> Result<Entered> {
        const OPERATION: &str = "enter a network namespace";
        let previous = current(OPERATION)?;
        setns(self, CloneFlags::CLONE_NEWNET).map_err(|errno| explain(OPERATION, errno))?;
        Ok(Entered { previous, stays_on_its_thread: PhantomData })
    }

    /// Calls `work` with the current thread in the namespace.
    ///
    /// # Errors
    ///
    /// As for [`enter`](Self::enter).
    pub fn run<T>(&self, work: impl FnOnce() -> T) -> Result<T> {
        let _inside = self.enter()?;
        Ok(work())
    }
}

impl AsFd for Namespace {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Drop for Entered {
    fn drop(&mut self) {
        // This fails only if the thread has given up its privileges, and then it may as well stay.
        let _ = setns(&self.previous, CloneFlags::CLONE_NEWNET);
    }
}
