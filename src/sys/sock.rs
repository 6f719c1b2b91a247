//! Opening a socket, and options by their numbers. Use `socket2::SockRef` for an option that it has.

use std::ffi::c_int;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::ptr;

use nix::errno::Errno;
use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};

use super::abi::Plain;

/// The crate's errors are made from nix's type.
#[inline]
pub(super) fn errno(error: rustix::io::Errno) -> Errno {
    Errno::from_raw(error.raw_os_error())
}

/// A socket with no protocol, which closes on `exec`.
pub(super) fn open(family: AddressFamily, kind: SocketType) -> nix::Result<OwnedFd> {
    socket_with(family, kind, SocketFlags::CLOEXEC, None).map_err(errno)
}

/// # Safety
///
/// Whatever the option makes the kernel do with addresses in `value` must be sound.
pub(super) unsafe fn set<T>(
    fd: BorrowedFd<'_>,
    level: c_int,
    name: c_int,
    value: &T,
) -> nix::Result<()> {
    let len = size_of::<T>() as libc::socklen_t;
    // SAFETY: `value` is readable for `len` bytes.
    let status =
        unsafe { libc::setsockopt(fd.as_raw_fd(), level, name, ptr::from_ref(value).cast(), len) };
    Errno::result(status).map(drop)
}

/// Sets an option that is a number, or a few of them, as a bit mask is.
pub(crate) fn set_option<T: Plain>(
    fd: BorrowedFd<'_>,
    level: c_int,
    name: c_int,
    value: T,
) -> nix::Result<()> {
    // SAFETY: the callers' options take numbers, not an address.
    unsafe { set(fd, level, name, &value) }
}

pub(crate) fn option<T: Plain>(fd: BorrowedFd<'_>, level: c_int, name: c_int) -> nix::Result<T> {
    let mut value = T::default();
    let mut len = size_of::<T>() as libc::socklen_t;
    // SAFETY: `value` is writable for `len` bytes, and any bytes make a valid `T`.
    let status = unsafe {
        libc::getsockopt(fd.as_raw_fd(), level, name, (&raw mut value).cast(), &raw mut len)
    };
    Errno::result(status)?;
    Ok(value)
}

/// Asks for a receive buffer of `bytes`. Without `CAP_NET_ADMIN` it gets at most `rmem_max`.
#[cfg(feature = "route")]
pub(crate) fn enlarge_receive_buffer(fd: BorrowedFd<'_>, bytes: usize) {
    if rustix::net::sockopt::set_socket_recv_buffer_size_force(fd, bytes).is_err() {
        let _ = socket2::SockRef::from(&fd).set_recv_buffer_size(bytes);
    }
}

/// Asks for a send buffer of `bytes`. Without `CAP_NET_ADMIN` it gets at most `wmem_max`.
#[cfg(feature = "route")]
pub(crate) fn enlarge_send_buffer(fd: BorrowedFd<'_>, bytes: usize) {
    if rustix::net::sockopt::set_socket_send_buffer_size_force(fd, bytes).is_err() {
        let _ = socket2::SockRef::from(&fd).set_send_buffer_size(bytes);
    }
}

/// Some of `SO_MEMINFO`.
pub(crate) struct MemoryInfo {
    /// The bytes that are charged to the send buffer.
    pub(crate) sending: u32,
    #[cfg_attr(not(feature = "udp"), allow(dead_code, reason = "only the UDP socket asks"))]
    pub(crate) drops: u32,
}

pub(crate) fn memory_info(fd: BorrowedFd<'_>) -> nix::Result<MemoryInfo> {
    let [_, _, sending, .., drops] = option::<[u32; 9]>(fd, libc::SOL_SOCKET, libc::SO_MEMINFO)?;
    Ok(MemoryInfo { sending, drops })
}

/// Whether a BPF program filters what the socket receives.
#[cfg(feature = "udp")]
pub(crate) fn has_filter(fd: BorrowedFd<'_>) -> bool {
    let fd = fd.as_raw_fd();
    let mut len = 0;
    // SAFETY: with a length of 0, the kernel only stores the program's length there.
    let status = unsafe {
        libc::getsockopt(fd, libc::SOL_SOCKET, libc::SO_GET_FILTER, ptr::null_mut(), &raw mut len)
    };
    // It refuses to tell of an eBPF program.
    len > 0 || Errno::result(status) == Err(Errno::EACCES)
}

/// A number that no other network namespace ever has. Needs Linux 5.14.
pub(crate) fn namespace_cookie(fd: BorrowedFd<'_>) -> nix::Result<u64> {
    option(fd, libc::SOL_SOCKET, libc::SO_NETNS_COOKIE)
}

/// The cookie of the calling thread's network namespace.
pub(crate) fn own_namespace_cookie() -> nix::Result<u64> {
    // Any socket would do. A sandbox that lets xskit work at all allows netlink.
    let socket = open(AddressFamily::NETLINK, SocketType::RAW)?;
    namespace_cookie(socket.as_fd())
}

/// Whether the socket was opened in the calling thread's network namespace.
pub(crate) fn is_in_this_namespace(fd: BorrowedFd<'_>) -> nix::Result<bool> {
    Ok(namespace_cookie(fd)? == own_namespace_cookie()?)
}

/// The number by which sock_diag knows a socket.
#[cfg(feature = "udp")]
#[allow(clippy::useless_conversion, reason = "it has 32 bits on some targets")]
pub(crate) fn inode(file: &libc::stat) -> u64 {
    file.st_ino.into()
}
