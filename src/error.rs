//! The crate's one error type.

use std::{fmt, io};

use nix::errno::Errno;

/// The result of an xskit call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The class of an [`Error`], for programs that react to it.
///
/// ```
/// use xskit::{ErrorKind, Umem};
///
/// let umem = Umem::builder().frames(64).build()?;
/// let mut batch = umem.batch(1);
/// batch.push(&[0; 60])?;
/// match batch.push(&[0; 60]) {
///     Err(error) if error.kind() == ErrorKind::BatchFull => println!("time to send"),
///     other => other?,
/// }
/// # Ok::<(), xskit::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A setting or argument is out of range, or contradicts another.
    InvalidInput,
    /// No interface has that name in this thread's network namespace.
    NoSuchDevice,
    /// The interface has no queue with that id.
    NoSuchQueue,
    /// A capability is missing, or the kernel is locked down.
    PermissionDenied,
    /// A limit on memory, locked memory or descriptors was reached.
    ResourceLimit,
    /// Another socket has the queue, or another program has the interface.
    Busy,
    /// The kernel or the driver lacks something that was required.
    Unsupported,
    /// The interface's MTU is too large for the frames or for the driver's XDP support.
    MtuTooLarge,
    /// A batch, frame or queue belongs to a different [`Umem`](crate::Umem).
    ForeignUmem,
    /// A receive was given a batch that still holds packets.
    BatchNotEmpty,
    /// The batch has no free slot.
    BatchFull,
    /// The packet would be empty, or would not fit its frame.
    InvalidLength,
    /// The packet is not what a header helper expected.
    Malformed,
    /// The pool has no free frame.
    OutOfFrames,
    /// The interface was deleted or moved to another namespace. The socket stays dead.
    DeviceGone,
    /// The value was made before a `fork`, and this is the child.
    Forked,
    /// The call did not finish in time.
    TimedOut,
    /// The [executor](crate::executor) was told to stop; or the socket was taken over or drained, and has
    /// given all that it held.
    Stopped,
    /// Anything else; see [`Error::raw_os_error`] and [`Error::other`].
    Other,
}

/// What failed, where, why, and what to do about it.
///
/// The `Display` and `Debug` forms have all of these on one line, except that `Display` leaves the
/// text of a [wrapped](Self::other) error to [`source`](std::error::Error::source). Errors that a
/// running data path can meet, such as an empty pool or a full batch, are made without allocating.
///
/// ```
/// use xskit::filter::Prefix;
/// use xskit::ErrorKind;
///
/// let error = "192.0.2.0/33".parse::<Prefix>().unwrap_err();
/// assert_eq!(error.kind(), ErrorKind::InvalidInput);
/// assert_eq!(error.operation(), "make a prefix");
/// assert_eq!(error.reason(), "192.0.2.0 has no prefix of 33 bits");
/// assert_eq!(error.remedy(), "use 0 to 32");
/// assert_eq!(
///     error.to_string(),
///     "cannot make a prefix: 192.0.2.0 has no prefix of 33 bits; use 0 to 32"
/// );
/// ```
pub struct Error(Repr);

enum Repr {
    Fixed(&'static Fixed),
    Detailed(Box<Detail>),
}

/// An error whose text is known at compile time, so that making one does not allocate.
pub(crate) struct Fixed {
    pub(crate) kind: ErrorKind,
    pub(crate) operation: &'static str,
    pub(crate) reason: &'static str,
    pub(crate) remedy: &'static str,
}

struct Detail {
    kind: ErrorKind,
    operation: &'static str,
    interface: Option<String>,
    queue: Option<u32>,
    reason: String,
    remedy: String,
    errno: Option<Errno>,
    /// The user's own error. If there is one, `reason` is its text.
    source: Option<Box<dyn std::error::Error + Send + Sync>>,
}

impl Fixed {
    #[cold]
    pub(crate) fn error(&'static self) -> Error {
        Error(Repr::Fixed(self))
    }
}

impl Error {
    #[cold]
    pub(crate) fn new(
        kind: ErrorKind,
        operation: &'static str,
        reason: impl Into<String>,
        remedy: impl Into<String>,
    ) -> Self {
        Self(Repr::Detailed(Box::new(Detail {
            kind,
            operation,
            interface: None,
            queue: None,
            reason: reason.into(),
            remedy: remedy.into(),
            errno: None,
            source: None,
        })))
    }

    /// Wraps an error of your own, so that a packet handler can return it.
    ///
    /// It comes back out through [`source`](std::error::Error::source). Its text is in
    /// [`reason`](Self::reason) and in the `Debug` form. It is not in the `Display` form, because
    /// reporters such as anyhow print each source themselves.
    ///
    /// ```
    /// use std::error::Error as _;
    /// use std::num::ParseIntError;
    ///
    /// let error = "five".parse::<u8>().map_err(xskit::Error::other).unwrap_err();
    /// assert!(error.source().unwrap().is::<ParseIntError>());
    /// assert_eq!(error.reason(), "invalid digit found in string");
    /// assert_eq!(error.to_string(), "cannot handle packets");
    /// ```
    pub fn other(source: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Self {
        let source = source.into();
        Self::new(ErrorKind::Other, "handle packets", with_sources(&*source), "")
            .edit(|detail| detail.source = Some(source))
    }

    pub(crate) fn invalid(
        operation: &'static str,
        reason: impl Into<String>,
        remedy: impl Into<String>,
    ) -> Self {
        Self::new(ErrorKind::InvalidInput, operation, reason, remedy)
    }

    /// Explains an errno that means the same whichever call gave it.
    #[cold]
    pub(crate) fn os(operation: &'static str, errno: Errno) -> Self {
        let (kind, reason, remedy) = match errno {
            Errno::EMFILE | Errno::ENFILE => (
                ErrorKind::ResourceLimit,
                "there are no file descriptors left",
                "close some, or raise `ulimit -n`",
            ),
            Errno::ENOMEM => (
                ErrorKind::ResourceLimit,
                "the kernel is out of memory or address space for this process",
                "use fewer frames or smaller rings, or raise the memory limit",
            ),
            Errno::EPERM | Errno::EACCES => (
                ErrorKind::PermissionDenied,
                "the kernel denied permission",
                "run as root, and check for a seccomp filter or security module",
            ),
            _ => (
                ErrorKind::Other,
                errno.desc(),
                "look in the kernel log (`dmesg`) for the driver's reason",
            ),
        };
        Self::new(kind, operation, reason, remedy).errno(errno)
    }

    /// Explains the errno of `error`, or keeps its text if no system call caused it.
    #[cold]
    pub(crate) fn io(operation: &'static str, error: &io::Error) -> Self {
        match error.raw_os_error() {
            // Set-up makes no call that could block, so this comes from starting a thread.
            Some(libc::EAGAIN) => Self::new(
                ErrorKind::ResourceLimit,
                operation,
                "no further thread can be started",
                "raise `ulimit -u`, or the cgroup's limit on tasks (TasksMax= in systemd)",
            )
            .errno(Errno::EAGAIN),
            Some(errno) => Self::os(operation, Errno::from_raw(errno)),
            None => Self::new(ErrorKind::Other, operation, with_sources(error), ""),
        }
    }

    pub(crate) fn errno(self, errno: Errno) -> Self {
        self.edit(|detail| detail.errno = Some(errno))
    }

    pub(crate) fn on(self, interface: &str) -> Self {
        self.edit(|detail| detail.interface = Some(interface.to_owned()))
    }

    pub(crate) fn on_queue(self, interface: &str, queue: u32) -> Self {
        self.on(interface).edit(|detail| detail.queue = Some(queue))
    }

    /// Changes the details. A fixed error has none, so it is first copied to the heap.
    fn edit(self, change: impl FnOnce(&mut Detail)) -> Self {
        match self.0 {
            Repr::Fixed(fixed) => {
                Self::new(fixed.kind, fixed.operation, fixed.reason, fixed.remedy).edit(change)
            }
            Repr::Detailed(mut detail) => {
                change(&mut detail);
                Self(Repr::Detailed(detail))
            }
        }
    }

    fn detail(&self) -> Option<&Detail> {
        match &self.0 {
            Repr::Fixed(_) => None,
            Repr::Detailed(detail) => Some(detail),
        }
    }

    /// The class of this error.
    pub fn kind(&self) -> ErrorKind {
        match &self.0 {
            Repr::Fixed(fixed) => fixed.kind,
            Repr::Detailed(detail) => detail.kind,
        }
    }

    /// What was being done, such as "bind a socket".
    pub fn operation(&self) -> &str {
        match &self.0 {
            Repr::Fixed(fixed) => fixed.operation,
            Repr::Detailed(detail) => detail.operation,
        }
    }

    /// The cause, in words.
    pub fn reason(&self) -> &str {
        match &self.0 {
            Repr::Fixed(fixed) => fixed.reason,
            Repr::Detailed(detail) => &detail.reason,
        }
    }

    /// What to do about it, in words. Empty if xskit only passes on another's error, as
    /// [`other`](Self::other) does.
    pub fn remedy(&self) -> &str {
        match &self.0 {
            Repr::Fixed(fixed) => fixed.remedy,
            Repr::Detailed(detail) => &detail.remedy,
        }
    }

    /// The interface concerned, if one was.
    pub fn interface(&self) -> Option<&str> {
        self.detail()?.interface.as_deref()
    }

    /// The queue concerned, if one was.
    pub fn queue(&self) -> Option<u32> {
        self.detail()?.queue
    }

    /// The kernel's errno, if the error came from a system call.
    pub fn raw_os_error(&self) -> Option<i32> {
        self.detail()?.errno.map(|errno| errno as i32)
    }

    fn write(&self, f: &mut fmt::Formatter<'_>, with_reason: bool) -> fmt::Result {
        write!(f, "cannot {}", self.operation())?;
        if let Some(interface) = self.interface() {
            write!(f, " on {interface}")?;
        }
        if let Some(queue) = self.queue() {
            write!(f, " queue {queue}")?;
        }
        if with_reason {
            write!(f, ": {}", self.reason())?;
        }
        if let Some(errno) = self.detail().and_then(|detail| detail.errno) {
            write!(f, " ({errno:?})")?;
        }
        match self.remedy() {
            "" => Ok(()),
            remedy => write!(f, "; {remedy}"),
        }
    }
}

/// The text of `error` and then of each of its sources.
fn with_sources(error: &dyn std::error::Error) -> String {
    let mut text = error.to_string();
    let mut next = error.source();
    while let Some(source) = next {
        text = format!("{text}: {source}");
        next = source.source();
    }
    text
}

// A cause belongs either in `Display` or in `source`: a reporter prints both.
impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.write(f, std::error::Error::source(self).is_none())
    }
}

// `main` and `unwrap` print this form and never look at `source`, so it always has the cause.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: ", self.kind())?;
        self.write(f, true)
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        Some(self.detail()?.source.as_deref()?)
    }
}

/// Wraps the error under the nearest [`io::ErrorKind`]. Converting back loses nothing.
///
/// ```
/// use std::io;
///
/// let error = io::Error::from("udp port".parse::<xskit::Filter>().unwrap_err());
/// assert_eq!(error.kind(), io::ErrorKind::InvalidInput);
/// assert_eq!(xskit::Error::from(error).operation(), "parse a filter");
/// ```
impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        use io::ErrorKind as Io;
        let kind = match error.kind() {
            ErrorKind::InvalidInput
            | ErrorKind::MtuTooLarge
            | ErrorKind::ForeignUmem
            | ErrorKind::BatchNotEmpty
            | ErrorKind::BatchFull
            | ErrorKind::InvalidLength => Io::InvalidInput,
            ErrorKind::NoSuchDevice | ErrorKind::NoSuchQueue => Io::NotFound,
            ErrorKind::PermissionDenied => Io::PermissionDenied,
            ErrorKind::ResourceLimit | ErrorKind::OutOfFrames => Io::OutOfMemory,
            ErrorKind::Busy => Io::ResourceBusy,
            ErrorKind::Unsupported => Io::Unsupported,
            ErrorKind::DeviceGone | ErrorKind::Forked => Io::NotConnected,
            ErrorKind::TimedOut => Io::TimedOut,
            ErrorKind::Malformed => Io::InvalidData,
            ErrorKind::Stopped => Io::ConnectionAborted,
            ErrorKind::Other => Io::Other,
        };
        Self::new(kind, error)
    }
}

/// Lets a packet handler use `?` on I/O. An [`Error`] inside the `io::Error` comes back out as it
/// was; anything else is wrapped as by [`Error::other`].
impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        match error.downcast::<Self>() {
            Ok(own) => own,
            Err(foreign) => {
                let errno = foreign.raw_os_error().map(Errno::from_raw);
                Self::other(foreign).edit(|detail| detail.errno = errno)
            }
        }
    }
}

/// An [`Error`] together with the value that the call would have consumed.
///
/// `?` turns it into the [`Error`] and drops the value.
///
/// ```
/// use xskit::{ErrorKind, Umem};
///
/// let umem = Umem::builder().frames(64).build()?;
/// let mut batch = umem.batch(1);
/// batch.push(&[0; 100])?;
/// let frame = batch.pop().unwrap();
/// batch.push(&[0; 60])?;
///
/// let refused = batch.push_frame(frame).unwrap_err();
/// assert_eq!(refused.error().kind(), ErrorKind::BatchFull);
/// assert_eq!(refused.into_inner().len(), 100);
/// # Ok::<(), xskit::Error>(())
/// ```
pub struct Refused<T> {
    value: T,
    error: Error,
}

impl<T> Refused<T> {
    pub(crate) fn new(value: T, error: Error) -> Self {
        Self { value, error }
    }

    /// Why the value was refused.
    pub fn error(&self) -> &Error {
        &self.error
    }

    /// Takes the value back.
    pub fn into_inner(self) -> T {
        self.value
    }
}

impl<T> fmt::Display for Refused<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.error, f)
    }
}

impl<T> fmt::Debug for Refused<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.error, f)
    }
}

impl<T> std::error::Error for Refused<T> {}

impl<T> From<Refused<T>> for Error {
    fn from(refused: Refused<T>) -> Self {
        refused.error
    }
}

#[cfg(test)]
mod tests {
    use std::error::Error as _;
    use std::num::ParseIntError;

    use super::*;

    /// Each way to wrap an error, and the text of the innermost cause.
    fn wrapped() -> [(Error, &'static str); 5] {
        [
            (Error::other("out of ideas"), "out of ideas"),
            (Error::other(Error::other("out of ideas")), "out of ideas"),
            (io::Error::other("out of ideas").into(), "out of ideas"),
            (io::Error::from(Error::other("out of ideas")).into(), "out of ideas"),
            (io::Error::from_raw_os_error(libc::ENOSPC).into(), "No space left"),
        ]
    }

    #[test]
    fn a_limit_on_threads_is_not_blamed_on_the_driver() {
        let error = Error::io("start a worker", &io::Error::from_raw_os_error(libc::EAGAIN));
        assert_eq!(error.kind(), ErrorKind::ResourceLimit);
        assert!(error.remedy().contains("TasksMax"), "{error}");
    }

    #[test]
    fn a_reporter_that_follows_sources_prints_the_cause_once() {
        let direct = wrapped().map(|(error, cause)| (anyhow::Error::new(error), cause));
        let through_io = wrapped().map(|(error, cause)| (io::Error::from(error).into(), cause));
        for (report, cause) in direct.into_iter().chain(through_io) {
            let text = format!("{report:#}");
            assert_eq!(text.matches(cause).count(), 1, "{text}");
        }
    }

    #[test]
    fn the_debug_form_and_the_reason_have_the_cause_once() {
        for (error, cause) in wrapped() {
            let reason = error.reason().to_owned();
            let debug = format!("{error:?}");
            for text in [reason, debug, format!("{:?}", io::Error::from(error))] {
                assert_eq!(text.matches(cause).count(), 1, "{text}");
            }
        }
    }

    #[test]
    fn a_wrapped_error_comes_back_out_with_its_type() {
        let cause = "x".parse::<u8>().unwrap_err();
        let through_io = io::Error::from(Error::other(cause.clone()));
        assert_eq!(through_io.source().unwrap().downcast_ref(), Some(&cause));
        let error = Error::from(through_io);
        assert_eq!(error.source().unwrap().downcast_ref::<ParseIntError>(), Some(&cause));
        assert_eq!(error.reason(), cause.to_string());

        let error = Error::from(io::Error::from_raw_os_error(libc::ENOSPC));
        let source = error.source().unwrap().downcast_ref::<io::Error>().unwrap();
        assert_eq!([error.raw_os_error(), source.raw_os_error()], [Some(libc::ENOSPC); 2]);
    }

    #[test]
    fn an_io_error_keeps_its_text_or_its_errno() {
        let error = Error::io("count packets", &io::Error::other("the reply is cut short"));
        assert_eq!(error.to_string(), "cannot count packets: the reply is cut short");
        assert_eq!(error.raw_os_error(), None);

        let error = Error::io("count packets", &io::Error::from_raw_os_error(libc::EMFILE));
        assert_eq!(error.kind(), ErrorKind::ResourceLimit);
        assert_eq!(error.raw_os_error(), Some(libc::EMFILE));
    }
}
