//! System calls on an AF_XDP socket.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use nix::errno::Errno;
use rustix::net::xdp::{XdpOptionsFlags, XdpStatistics};
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketType, recv, send, sockopt};
use rustix::thread::{MembarrierCommand, membarrier};

use super::abi::{RingKind, RingOffsets};
use super::mapping::Mapping;
use super::process;
use super::sock::{self, errno};

pub(crate) fn socket() -> nix::Result<OwnedFd> {
    sock::open(AddressFamily::XDP, SocketType::RAW)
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
    unsafe { sock::set(fd, libc::SOL_XDP, libc::XDP_UMEM_REG, umem) }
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
    match sock::memory_info(fd) {
        Ok(info) => info.sending != 0,
        Err(_) => true,
    }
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
    let status = unsafe { libc::bind(fd.as_raw_fd(), (&raw const address).cast(), len) };
    Errno::result(status).map(drop)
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
        Ok(_) => Ok(true),
        Err(Errno::EINVAL) => Ok(false),
        Err(errno) => Err(errno),
    }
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
        Self { namespace: sock::own_namespace_cookie().ok(), ifindex, queue }
    }

    /// Whether both are on one device, as far as the kernel tells.
    pub(crate) fn may_share_device(&self, other: &Self) -> bool {
        self.namespace == other.namespace && self.ifindex == other.ifindex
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
    match bind_for_a_moment(address) {
        Ok(()) => QueueState::Free,
        // Until its release, the closed socket also uses up the memlock limit.
        Err(Errno::EBUSY | Errno::ENOBUFS) => QueueState::Bound,
        Err(Errno::ENODEV) => QueueState::DeviceGone,
        Err(_) => QueueState::Unknown,
    }
}

fn bind_for_a_moment(address: &QueueAddress) -> nix::Result<()> {
    let socket = socket()?;
    let fd = socket.as_fd();
    if address.namespace != Some(sock::namespace_cookie(fd)?) {
        return Err(Errno::EXDEV);
    }
    let page = process::page_size();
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
        sock::set_option(fd, libc::SOL_XDP, ring.size_option(), 1_u32)?;
    }
    bind(fd, address.ifindex, address.queue, libc::XDP_COPY, None)
}
