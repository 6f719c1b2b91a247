//! The map through which any XDP program reaches sockets.

use std::ffi::CString;
use std::fmt;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;

use nix::errno::Errno;

use crate::device::{Device, ProgramMode, Quirk};
use crate::error::{Error, ErrorKind, Result};
use crate::queue::{MapEntry, SocketInfo};
use crate::sys::bpf_map::{self, FdMap};
use crate::umem::Region;

const OPEN: &str = "open a socket map";
const INSERT: &str = "register a socket";
const REMOVE: &str = "unregister a socket";

/// An `XSKMAP`, whoever loaded it: xskit, libbpf-rs, aya or another process.
///
/// A program redirects a packet to one of the map's keys, and the socket there receives it if it is
/// bound to the queue that the packet came in on. Otherwise the kernel drops the packet. A socket
/// leaves the map when it closes. From Linux 5.19 on, nothing here needs a capability.
///
/// Insert [joined](crate::Socket::join) sockets through this type, and not through your loader. xskit
/// then empties a socket's key just before it closes, so that no frame is lost in its RX ring.
///
/// ```no_run
/// use xskit::program::SocketMap;
/// use xskit::Port;
///
/// let map = SocketMap::from_pinned("/sys/fs/bpf/sockets")?;
/// let port = Port::with_socket_map("eth0", map).open()?;
/// # Ok::<(), xskit::Error>(())
/// ```
pub struct SocketMap {
    map: Arc<FdMap>,
    /// The object file that the map came from, where xskit loaded it.
    object: Option<Vec<u8>>,
    /// Whether xskit loaded the map, in this process.
    is_own: bool,
}

impl fmt::Debug for SocketMap {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("SocketMap").field(&self.map).finish()
    }
}

impl SocketMap {
    /// Takes ownership of a map's descriptor. To keep yours, pass `fd.try_clone_to_owned()?`.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::InvalidInput`] if it is not an `XSKMAP`, and [`ErrorKind::PermissionDenied`] if
    /// the `bpf` system call is forbidden.
    pub fn from_fd(fd: OwnedFd) -> Result<Self> {
        match FdMap::new(fd, libbpf_rs::MapType::Xskmap) {
            Ok(Some(map)) => Ok(Self { map: map.into(), object: None, is_own: false }),
            Err(error) if error.kind() == libbpf_rs::ErrorKind::PermissionDenied => {
                Err(explain(OPEN, Errno::EPERM))
            }
            _ => Err(Error::invalid(
                OPEN,
                "it is not an XSKMAP",
                "give a map of type BPF_MAP_TYPE_XSKMAP; `bpftool map` lists them",
            )),
        }
    }

    /// Opens a map that is pinned in a BPF file system. That needs permission to read and write it.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::InvalidInput`] if no `XSKMAP` is pinned there, and
    /// [`ErrorKind::PermissionDenied`] if the file is closed to this user or is not in a BPF file
    /// system, which the kernel does not tell apart.
    pub fn from_pinned(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        // No file has a NUL byte in its name.
        let name = CString::new(path.as_os_str().as_bytes())
            .map_err(|_| explain_pinned(path, Errno::ENOENT))?;
        let fd = bpf_map::open_pinned(&name).map_err(|errno| explain_pinned(path, errno))?;
        Self::from_fd(fd)
    }

    /// A map of an object that xskit has loaded.
    pub(super) fn duplicate(fd: BorrowedFd<'_>) -> Result<Self> {
        let fd = fd.try_clone_to_owned().map_err(|error| Error::io(OPEN, &error))?;
        Ok(Self { is_own: true, ..Self::from_fd(fd)? })
    }

    /// Has each socket's RX metadata checked against `object` when it is inserted.
    pub(super) fn of_object(self, object: &[u8]) -> Self {
        Self { object: Some(object.to_vec()), ..self }
    }

    /// The number of keys. They count from 0.
    pub fn capacity(&self) -> u32 {
        self.map.entries()
    }

    /// Puts a socket under its queue's number, where a program that redirects to
    /// `ctx->rx_queue_index` looks. `socket` is an [`RxQueue`](crate::RxQueue) or a
    /// [`Socket`](crate::Socket).
    ///
    /// # Errors
    ///
    /// As for [`insert`](Self::insert).
    pub fn register(&self, socket: &impl AsRef<SocketInfo>) -> Result<()> {
        self.insert(socket.as_ref().queue(), socket)
    }

    /// Puts a socket under `key`, in place of any that is there.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::InvalidInput`] if the map has no such key, if the socket only sends, or if it
    /// is in zero-copy mode while its interface's program is generic. In the map of a
    /// [`CustomProgram`](crate::program::CustomProgram), also if its UMEM's RX metadata
    /// [differs](crate::metadata::check) from the program's.
    /// [`ErrorKind::PermissionDenied`] if the map is read-only.
    pub fn insert(&self, key: u32, socket: &impl AsRef<SocketInfo>) -> Result<()> {
        let socket = socket.as_ref();
        if let Some(device) = socket.device()
            && let Some(mode) = device.program_mode()
        {
            return self.insert_under(key, socket, Some((&device, mode)));
        }
        self.insert_under(key, socket, None)
    }

    /// `program` is the socket's interface and where its program runs, if it has one.
    pub(super) fn insert_under(
        &self,
        key: u32,
        socket: &SocketInfo,
        program: Option<(&Device, ProgramMode)>,
    ) -> Result<()> {
        let located = |error| socket.locate(error);
        check_socket(socket, program).map_err(located)?;
        self.check_room_for(key, &socket.region).map_err(located)?;
        socket
            .enter_map(&self.map, key, self.is_own)
            .map_err(|errno| located(explain(INSERT, errno)))
    }

    /// What can be checked before a socket exists: that the map has `key`, and that the socket's UMEM,
    /// `region`, expects the RX metadata that the map's program writes.
    pub(crate) fn check_room_for(&self, key: u32, region: &Region) -> Result<()> {
        self.check_key(INSERT, key)?;
        if let Some(object) = &self.object
            && let Some(format) = region.rx_format()
            && !format.is_hints()
        {
            format.check(object)?;
        }
        Ok(())
    }

    /// Empties `key`, whether or not it has a socket.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::InvalidInput`] if the map has no such key, and [`ErrorKind::PermissionDenied`]
    /// if it is read-only.
    pub fn remove(&self, key: u32) -> Result<()> {
        self.check_key(REMOVE, key)?;
        MapEntry::remove(&self.map, key).map_err(|errno| explain(REMOVE, errno))
    }

    fn check_key(&self, operation: &'static str, key: u32) -> Result<()> {
        if key < self.capacity() {
            return Ok(());
        }
        let reason = format!("the key is {key}, and the map has {} entries", self.capacity());
        Err(Error::invalid(operation, reason, "raise the map's `max_entries`"))
    }
}

/// Refuses a socket that would never get a packet.
fn check_socket(socket: &SocketInfo, program: Option<(&Device, ProgramMode)>) -> Result<()> {
    let invalid = |reason, remedy| Err(Error::invalid(INSERT, reason, remedy));
    socket.region.check_process()?;
    if !socket.receives() || socket.is_in_memory() {
        return invalid(
            "it only sends, or has no kernel behind it",
            "bind it with `Binding::rx` or `Binding::rx_tx`",
        );
    }
    if let Some((device, ProgramMode::Native)) = program
        && device.has(Quirk::PassesProgramDown)
    {
        let remedy = "attach in generic mode, or attach and bind on the members or the VF";
        return invalid(device.effect_of(Quirk::PassesProgramDown), remedy);
    }
    if socket.is_zero_copy() && matches!(program, Some((_, ProgramMode::Generic))) {
        return invalid(
            "it is in zero-copy mode, and the program in generic mode",
            "bind with `SocketOptions::zero_copy(Want::Never)`, or attach in native mode",
        );
    }
    Ok(())
}

fn explain_pinned(path: &Path, errno: Errno) -> Error {
    let path = path.display();
    match errno {
        Errno::ENOENT | Errno::ENOTDIR => {
            let reason = format!("nothing is pinned at {path}");
            let remedy =
                "check the path, and that the BPF file system is mounted in this mount namespace";
            Error::invalid(OPEN, reason, remedy).errno(errno)
        }
        Errno::EACCES => {
            let reason = format!("{path} is closed to this user, or is not a pinned object");
            let remedy = "give a path in a BPF file system that this user may read and write";
            Error::new(ErrorKind::PermissionDenied, OPEN, reason, remedy).errno(errno)
        }
        _ => explain(OPEN, errno),
    }
}

fn explain(operation: &'static str, errno: Errno) -> Error {
    if errno != Errno::EPERM {
        return Error::os(operation, errno);
    }
    Error::new(
        ErrorKind::PermissionDenied,
        operation,
        "the map is read-only, or this process may not use the `bpf` system call",
        "open the map for writing and allow `bpf` in seccomp; before Linux 5.19, grant CAP_BPF",
    )
    .errno(errno)
}

/// The map's descriptor, for passing to another process.
impl AsFd for SocketMap {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.map.fd().as_fd()
    }
}
