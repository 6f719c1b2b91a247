//! System calls on an AF_XDP socket.

use std::ffi::c_int;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::ptr;
use std::time::Duration;

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, ppoll};
use rustix::net::xdp::{XdpOptionsFlags, XdpStatistics};
use rustix::net::{AddressFamily, SocketFlags, SocketType, sockopt};
use rustix::net::{RecvFlags, SendFlags, recv, send};
use rustix::thread::{MembarrierCommand, membarrier};

use super::abi::{Plain, RingKind, RingOffsets};
use super::mapping::Mapping;
use super::process;

fn errno(error: rustix::io::Errno) -> Errno {
    Errno::from_raw(error.raw_os_error())
}

fn open(family: AddressFamily, kind: SocketType) -> nix::Result<OwnedFd> {
    rustix::net::socket_with(family, kind, SocketFlags::CLOEXEC, None).map_err(errno)
}

pub(crate) fn socket() -> nix::Result<OwnedFd> {
    open(AddressFamily::XDP, SocketType::RAW)
}

/// # Safety
///
/// Whatever the option makes the kernel do with addresses in `value` must be sound.
unsafe fn set<T>(fd: BorrowedFd<'_>, level: c_int, name: c_int, value: &T) -> nix::Result<()> {
    let len = size_of::<T>() as libc::socklen_t;
    // SAFETY: `value` is readable for `len` bytes.
    let status =
        unsafe { libc::setsockopt(fd.as_raw_fd(), level, name, ptr::from_ref(value).cast(), len) };
    Errno::result(status).map(drop)
}

pub(crate) fn set_u32(
    fd: BorrowedFd<'_>,
    level: c_int,
    name: c_int,
    value: u32,
) -> nix::Result<()> {
    // SAFETY: the callers' options take a number, not an address.
    unsafe { set(fd, level, name, &value) }
}

/// Sets an option that is a bit mask, such as the types that a raw ICMP socket ignores.
#[allow(dead_code, reason = "only the router asks")]
pub(crate) fn set_mask<const LEN: usize>(
    fd: BorrowedFd<'_>,
    level: c_int,
    name: c_int,
    mask: [u32; LEN],
) -> nix::Result<()> {
    // SAFETY: the callers' options take bits, not an address.
    unsafe { set(fd, level, name, &mask) }
}

pub(crate) fn get<T: Plain>(fd: BorrowedFd<'_>, level: c_int, name: c_int) -> nix::Result<T> {
    let mut value = T::default();
    let mut len = size_of::<T>() as libc::socklen_t;
    // SAFETY: `value` is writable for `len` bytes, and any bytes make a valid `T`.
    let status = unsafe {
        libc::getsockopt(fd.as_raw_fd(), level, name, (&raw mut value).cast(), &raw mut len)
    };
    Errno::result(status).map(|_| value)
}

/// Whether a BPF program filters what the socket receives.
#[allow(dead_code, reason = "only the UDP socket asks")]
pub(crate) fn has_filter(fd: BorrowedFd<'_>) -> bool {
    let (level, name, mut len) = (libc::SOL_SOCKET, libc::SO_GET_FILTER, 0);
    // SAFETY: with a length of 0, the kernel only stores the program's length there.
    let status =
        unsafe { libc::getsockopt(fd.as_raw_fd(), level, name, ptr::null_mut(), &raw mut len) };
    // It refuses to tell of an eBPF program.
    len > 0 || Errno::result(status) == Err(Errno::EACCES)
}

/// # Safety
///
/// The range must be a mapping of its own, which is only ever unmapped and never reused: the
/// kernel can write to the frames it was given even after the socket is closed.
pub(crate) unsafe fn register_umem(
    fd: BorrowedFd<'_>,
    umem: &libc::xdp_umem_reg,
) -> nix::Result<()> {
    // SAFETY: the caller vouches for the range.
    unsafe { set(fd, libc::SOL_XDP, libc::XDP_UMEM_REG, umem) }
}

pub(crate) fn ring_offsets(fd: BorrowedFd<'_>, kind: RingKind) -> nix::Result<RingOffsets> {
    let all = sockopt::xdp_mmap_offsets(fd).map_err(errno)?;
    let ring = match kind {
        RingKind::Rx => all.rx,
        RingKind::Tx => all.tx,
        RingKind::Fill => all.fr,
        RingKind::Comp => all.cr,
    };
    // Rings have had flags since Linux 5.4.
    let flags = ring.flags.ok_or(Errno::EOPNOTSUPP)?;
    Ok(RingOffsets { producer: ring.producer, consumer: ring.consumer, slots: ring.desc, flags })
}

pub(crate) fn statistics(fd: BorrowedFd<'_>) -> nix::Result<XdpStatistics> {
    sockopt::xdp_statistics(fd).map_err(errno)
}

pub(crate) fn is_zero_copy(fd: BorrowedFd<'_>) -> nix::Result<bool> {
    let options = sockopt::xdp_options(fd).map_err(errno)?;
    Ok(options.contains(XdpOptionsFlags::XDP_OPTIONS_ZEROCOPY))
}

/// Whether a packet that was sent in copy mode has yet to complete. In doubt, it has.
pub(crate) fn has_skbs_in_flight(fd: BorrowedFd<'_>) -> bool {
    let memory = get::<[u32; 3]>(fd, libc::SOL_SOCKET, libc::SO_MEMINFO);
    memory.map(|counts| counts[libc::SK_MEMINFO_WMEM_ALLOC as usize]) != Ok(0)
}

/// Waits until every NAPI poll that is running has ended, and so has published its work in the rings.
/// That is one RCU grace period. False means that the kernel refuses, as it does with `nohz_full`.
pub(crate) fn await_packets_in_progress() -> bool {
    membarrier(MembarrierCommand::Global).is_ok()
}

/// With `shared`, the socket uses that socket's UMEM, and takes its flags instead of `flags`.
pub(crate) fn bind(
    fd: BorrowedFd<'_>,
    ifindex: u32,
    queue: u32,
    flags: u16,
    shared: Option<BorrowedFd<'_>>,
) -> nix::Result<()> {
    let address = libc::sockaddr_xdp {
        sxdp_family: libc::AF_XDP as u16,
        sxdp_flags: if shared.is_some() { libc::XDP_SHARED_UMEM } else { flags },
        sxdp_ifindex: ifindex,
        sxdp_queue_id: queue,
        sxdp_shared_umem_fd: shared.map_or(0, |shared| shared.as_raw_fd() as u32),
    };
    let len = size_of_val(&address) as libc::socklen_t;
    // SAFETY: `address` is readable for `len` bytes.
    Errno::result(unsafe { libc::bind(fd.as_raw_fd(), (&raw const address).cast(), len) }).map(drop)
}

/// Asks the kernel to work on the TX ring.
// Through rustix, which inlines the call. libc's is a cancellation point, and costs more.
#[inline]
pub(crate) fn kick_tx(fd: BorrowedFd<'_>) -> nix::Result<()> {
    send(fd, &[], SendFlags::DONTWAIT).map(drop).map_err(errno)
}

/// Asks the driver to work on the fill ring. It also reports a device that is down or gone.
pub(crate) fn kick_rx(fd: BorrowedFd<'_>) -> nix::Result<()> {
    recv(fd, &mut [0; 0], RecvFlags::DONTWAIT).map(drop).map_err(errno)
}

/// Fails just if the device is down or gone. Unlike a kick it never reaches the driver, which may give
/// the same errnos for reasons of its own: the kernel refuses a call that would block before that.
pub(crate) fn check_device(fd: BorrowedFd<'_>) -> nix::Result<()> {
    match recv(fd, &mut [0; 0], RecvFlags::empty()).map_err(errno) {
        Err(errno @ (Errno::ENETDOWN | Errno::ENXIO)) => Err(errno),
        _ => Ok(()),
    }
}

/// Whether one of `events` came in time. A signal counts as the time running out.
pub(crate) fn poll(fd: BorrowedFd<'_>, events: PollFlags, timeout: Duration) -> nix::Result<bool> {
    match ppoll(&mut [PollFd::new(fd, events)], Some(timeout.into()), None) {
        Err(Errno::EINTR) => Ok(false),
        result => result.map(|ready| ready > 0),
    }
}

/// Sleeps until one of `fds` is ready, a signal comes, or the time is up.
pub(crate) fn poll_many(fds: &mut [libc::pollfd], timeout: Duration) -> nix::Result<()> {
    let timeout = nix::sys::time::TimeSpec::from(timeout);
    // SAFETY: both pointers are good for their lengths; a stale descriptor is only reported.
    let ready =
        unsafe { libc::ppoll(fds.as_mut_ptr(), fds.len() as _, timeout.as_ref(), ptr::null()) };
    match Errno::result(ready) {
        Err(errno) if errno != Errno::EINTR => Err(errno),
        _ => Ok(()),
    }
}

/// Offers an empty UMEM, which the kernel looks at only if the socket could still take one.
pub(crate) fn has_umem_or_device(fd: BorrowedFd<'_>) -> nix::Result<bool> {
    let empty = libc::xdp_umem_reg {
        addr: 0,
        len: 0,
        chunk_size: 0,
        headroom: 0,
        flags: 0,
        tx_metadata_len: 0,
    };
    // SAFETY: the range is empty.
    match unsafe { register_umem(fd, &empty) } {
        Err(Errno::EINVAL) => Ok(false),
        Ok(()) | Err(Errno::EBUSY) => Ok(true),
        Err(errno) => Err(errno),
    }
}

/// No option tells, but only a ring that exists can be mapped.
pub(crate) fn has_ring(fd: BorrowedFd<'_>, kind: RingKind) -> nix::Result<bool> {
    match Mapping::shared(fd, kind.file_offset(), process::page_size() as usize) {
        Err(Errno::EINVAL) => Ok(false),
        result => result.map(|_| true),
    }
}

/// A number that no other network namespace ever has. Needs Linux 5.14.
fn namespace_cookie(fd: BorrowedFd<'_>) -> nix::Result<u64> {
    get(fd, libc::SOL_SOCKET, libc::SO_NETNS_COOKIE)
}

/// Any socket would do. A sandbox that lets xskit work at all allows netlink.
fn this_namespace() -> nix::Result<u64> {
    namespace_cookie(open(AddressFamily::NETLINK, SocketType::RAW)?.as_fd())
}

/// Whether the socket was opened in the calling thread's network namespace.
pub(crate) fn is_in_this_namespace(fd: BorrowedFd<'_>) -> nix::Result<bool> {
    Ok(namespace_cookie(fd)? == this_namespace()?)
}

/// A device queue, as a bind names it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct QueueAddress {
    /// The namespace's cookie, if the kernel tells.
    namespace: Option<u64>,
    ifindex: u32,
    queue: u32,
}

impl QueueAddress {
    /// Where a bind with these numbers leads, from the calling thread's network namespace.
    pub(crate) fn here(ifindex: u32, queue: u32) -> Self {
        Self { namespace: this_namespace().ok(), ifindex, queue }
    }

    /// Whether both are on one device, as far as the kernel tells.
    pub(crate) fn may_share_device(&self, other: &Self) -> bool {
        (self.namespace, self.ifindex) == (other.namespace, other.ifindex)
    }

    /// Whether both are one queue, as far as the kernel tells.
    pub(crate) fn may_be(&self, other: &Self) -> bool {
        self.may_share_device(other) && self.queue == other.queue
    }

    /// Whether both are certainly one queue.
    pub(crate) fn is(&self, other: &Self) -> bool {
        self.namespace.is_some() && self.may_be(other)
    }
}

/// What [`probe_queue`] found.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum QueueState {
    /// No UMEM is bound to it, so the kernel and the driver are done with any that was.
    Free,
    Bound,
    DeviceGone,
    /// This thread lacks `CAP_NET_RAW` or resources, or is in another network namespace.
    Unknown,
}

/// Finds out whether a device queue is free in the one way that every kernel offers: by binding a
/// socket to it for a moment. That is in copy mode and with no frames, so the driver sees nothing.
pub(crate) fn probe_queue(address: &QueueAddress) -> QueueState {
    let probe = || {
        let (socket, page) = (socket()?, process::page_size());
        let (fd, QueueAddress { ifindex, queue, .. }) = (socket.as_fd(), *address);
        if address.namespace != Some(namespace_cookie(fd)?) {
            return Err(Errno::EXDEV);
        }
        let memory = Mapping::anonymous(page as usize)?;
        let umem = libc::xdp_umem_reg {
            addr: memory.base().as_ptr().expose_provenance() as u64,
            len: page.into(),
            chunk_size: page,
            headroom: 0,
            flags: 0,
            tx_metadata_len: 0,
        };
        // SAFETY: the range is a mapping of its own, which is unmapped at the end of this call.
        unsafe { register_umem(fd, &umem) }?;
        for ring in [RingKind::Fill, RingKind::Comp, RingKind::Rx] {
            set_u32(fd, libc::SOL_XDP, ring.size_option(), 1)?;
        }
        bind(fd, ifindex, queue, libc::XDP_COPY, None)
    };
    match probe() {
        Ok(()) => QueueState::Free,
        // Until its release, the closed socket also uses up the memlock limit.
        Err(Errno::EBUSY | Errno::ENOBUFS) => QueueState::Bound,
        Err(Errno::ENODEV) => QueueState::DeviceGone,
        Err(_) => QueueState::Unknown,
    }
}
