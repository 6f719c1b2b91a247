//! Private network namespaces.

use std::fs::File;
use std::io;
use std::marker::PhantomData;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;
use std::sync::Arc;

use nix::errno::Errno;
use nix::sched::{CloneFlags, setns};

use crate::error::{Error, ErrorKind, Result};
use crate::sys::namespace;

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

fn explain(operation: &'static str, error: &io::Error) -> Error {
    if error.raw_os_error() != Some(libc::EPERM) {
        return Error::io(operation, error);
    }
    Error::new(ErrorKind::PermissionDenied, operation, "it needs CAP_SYS_ADMIN", "run as root")
        .errno(Errno::EPERM)
}

impl Namespace {
    /// Makes an empty namespace. The calling thread stays where it is.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::PermissionDenied`] without `CAP_SYS_ADMIN`.
    pub fn new() -> Result<Self> {
        let file =
            namespace::create().map_err(|error| explain("make a network namespace", &error))?;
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
        let previous = namespace::current().map_err(|error| Error::io(OPERATION, &error))?;
        setns(self, CloneFlags::CLONE_NEWNET).map_err(|errno| explain(OPERATION, &errno.into()))?;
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
