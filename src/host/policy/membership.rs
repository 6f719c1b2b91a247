//! Asking the kernel which cgroup a socket is in, quickly enough to do so for each bind.
//!
//! A socket stays in the cgroup of the thread that made it.

use std::cell::Cell;
use std::fs::File;
use std::io;
use std::net::{SocketAddr, UdpSocket};
use std::num::NonZero;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicBool, Ordering};

use nix::sys::stat::fstat;
use socket2::SockRef;

use crate::host::ip_version::IpVersion;
use crate::host::sock_diag::{SockDiag, SocketReport};
use crate::lock::Lock;
use crate::sys::sock;

/// How many made-up peers are tried, to find one that an `SO_REUSEPORT` group gives to a certain member.
const MOST_PEERS: u16 = 24;

thread_local! {
    /// Whether this thread was in the cgroup of the main thread when it last looked. Only a threaded
    /// cgroup can part them.
    static IS_WITH_MAIN_THREAD: Cell<bool> = const { Cell::new(false) };
}

/// What the kernel calls a cgroup.
#[derive(Clone, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub(super) enum CgroupName {
    /// A thread's, as `/proc` lists it. `None` if cgroup2 was never mounted.
    Path(Option<String>),
    /// A socket's.
    Id(u64),
}

#[derive(Debug)]
pub(super) struct Memberships {
    /// `/proc/self/cgroup`. It is kept open, since that is quicker and works after a `chroot`.
    of_main_thread: File,
    /// Only for look-ups, so that it is never held for long. `None` if the process can have none.
    sock_diag: Option<Lock<SockDiag>>,
    /// Each request would then wait for the kernel to try loading the module.
    lacks_udp_diag: AtomicBool,
}

impl Memberships {
    /// In this thread's network namespace.
    pub(super) fn new() -> io::Result<Self> {
        let of_main_thread = File::open("/proc/self/cgroup")?;
        let sock_diag = match SockDiag::new() {
            Ok(sock_diag) => Some(Lock::new(sock_diag)),
            Err(error) if is_out_of_descriptors(&error) => return Err(error),
            Err(_) => None,
        };
        Ok(Self { of_main_thread, sock_diag, lacks_udp_diag: AtomicBool::new(false) })
    }

    /// The path of this thread's cgroup.
    pub(super) fn of_thread(&self) -> io::Result<Option<String>> {
        let of_main_thread = read_path(&self.of_main_thread)?;
        let own = match File::open("/proc/thread-self/cgroup") {
            Ok(file) => read_path(&file)?,
            // After a `chroot`.
            Err(error) if error.kind() == io::ErrorKind::NotFound => of_main_thread.clone(),
            Err(error) => return Err(error),
        };
        IS_WITH_MAIN_THREAD.set(own == of_main_thread);
        Ok(own)
    }

    /// The id of a socket's cgroup, as `ss --cgroup` finds it. `None` if the kernel does not tell.
    pub(super) fn of_socket(&self, socket: &UdpSocket) -> io::Result<Option<u64>> {
        let Some(sock_diag) = self.usable_sock_diag() else { return Ok(None) };
        if let Some(report) = look_up(sock_diag, socket) {
            return Ok(report.cgroup_id);
        }
        match search(socket) {
            Ok(report) => Ok(report.and_then(|report| report.cgroup_id)),
            Err(error) if is_out_of_descriptors(&error) => Err(error),
            Err(error) => {
                if error.kind() == io::ErrorKind::NotFound {
                    self.lacks_udp_diag.store(true, Ordering::Relaxed);
                }
                Ok(None)
            }
        }
    }

    /// The cgroup of a socket, which is given unless this thread has made it. `None` if that would
    /// take long to find.
    pub(super) fn quickly(&self, made_elsewhere: Option<&UdpSocket>) -> Option<CgroupName> {
        if let Some(socket) = made_elsewhere
            && let Some(sock_diag) = self.usable_sock_diag()
            && let Some(id) = look_up(sock_diag, socket)?.cgroup_id
        {
            return Some(CgroupName::Id(id));
        }
        let path = if IS_WITH_MAIN_THREAD.get() {
            read_path(&self.of_main_thread)
        } else {
            self.of_thread()
        };
        path.ok().map(CgroupName::Path)
    }

    fn usable_sock_diag(&self) -> Option<&Lock<SockDiag>> {
        if self.lacks_udp_diag.load(Ordering::Relaxed) { None } else { self.sock_diag.as_ref() }
    }
}

pub(super) fn is_out_of_descriptors(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE))
}

/// The path in cgroup2, from a thread's file `cgroup` in `/proc`.
fn read_path(file: &File) -> io::Result<Option<String>> {
    let mut listing = vec![0; 1024];
    loop {
        // The kernel writes the whole listing afresh for a read from the start.
        let len = file.read_at(&mut listing, 0)?;
        if len < listing.len() {
            let listing = String::from_utf8_lossy(&listing[..len]);
            let path = listing.lines().find_map(|line| line.strip_prefix("0::"));
            return Ok(path.map(str::to_owned));
        }
        listing.resize(4 * len, 0);
    }
}

/// Finds `socket` as a datagram would. That fails if other sockets with its address get the datagrams.
fn look_up(sock_diag: &Lock<SockDiag>, socket: &UdpSocket) -> Option<SocketReport> {
    let unmapped = |end: SocketAddr| SocketAddr::new(end.ip().to_canonical(), end.port());
    let inode = sock::inode(&fstat(socket).ok()?);
    let local = unmapped(socket.local_addr().ok()?);
    let device = SockRef::from(socket).device_index_v4().ok()?.map_or(0, NonZero::get);
    if let Ok(peer) = socket.peer_addr() {
        let report = sock_diag.lock().look_up(local, unmapped(peer), device)?;
        return Some(report).filter(|report| report.inode == inode);
    }
    let nobody = IpVersion::of(local.ip()).unspecified_address();
    for port in 1..=MOST_PEERS {
        let report = sock_diag.lock().look_up(local, SocketAddr::new(nobody, port), device)?;
        if report.inode == inode {
            return Some(report);
        }
    }
    None
}

/// Finds `socket` among all those on its port.
fn search(socket: &UdpSocket) -> io::Result<Option<SocketReport>> {
    let inode = sock::inode(&fstat(socket)?);
    let local = socket.local_addr()?;
    let ports = [local.port()..=local.port()];
    let mut found = None;
    SockDiag::new()?.list(IpVersion::of(local.ip()), &ports, false, |report| {
        if report.inode == inode {
            found = Some(report);
        }
    })?;
    Ok(found)
}
