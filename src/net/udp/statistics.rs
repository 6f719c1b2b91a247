//! What a UDP socket counts.

use std::sync::atomic::{AtomicU64, Ordering};

/// A socket's counters since it was bound, from [`statistics`](super::Udp::statistics). Each
/// socket of [`bind_each_queue`](super::UdpBuilder::bind_each_queue) has its own, and the
/// first of them also counts what their kernel socket drops.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
#[non_exhaustive]
pub struct UdpStatistics {
    /// Packets dropped for a bad header or length, or an impossible source address.
    pub malformed: u64,
    /// Packets dropped for a bad IPv4 or UDP checksum.
    pub bad_checksum: u64,
    /// Datagrams dropped because the reader fell behind, on either path. Also those that were unread
    /// when their interface went away, and whatever else the kernel socket dropped.
    pub overflowed: u64,
    /// Datagrams dropped by `rp_filter`, or that came from a stranger just after a `connect`.
    pub rejected: u64,
    /// Datagrams that came through the kernel socket.
    pub received_via_kernel: u64,
    /// Datagrams that left through the kernel socket.
    pub sent_via_kernel: u64,
    /// Datagrams that the kernel socket refused, or that the device dropped.
    pub send_failed: u64,
}

/// The counts that the kernel does not keep for us. They are atomic, but only drops and datagrams
/// through the kernel socket touch them.
#[derive(Debug, Default)]
pub(super) struct Counters {
    pub(super) malformed: AtomicU64,
    pub(super) bad_checksum: AtomicU64,
    pub(super) overflowed: AtomicU64,
    pub(super) rejected: AtomicU64,
    pub(super) received_via_kernel: AtomicU64,
    pub(super) sent_via_kernel: AtomicU64,
    pub(super) send_failed: AtomicU64,
}

impl Counters {
    pub(super) fn read(&self) -> UdpStatistics {
        let read = |counter: &AtomicU64| counter.load(Ordering::Relaxed);
        UdpStatistics {
            malformed: read(&self.malformed),
            bad_checksum: read(&self.bad_checksum),
            overflowed: read(&self.overflowed),
            rejected: read(&self.rejected),
            received_via_kernel: read(&self.received_via_kernel),
            sent_via_kernel: read(&self.sent_via_kernel),
            send_failed: read(&self.send_failed),
        }
    }
}

pub(super) fn count(counter: &AtomicU64, more: usize) {
    counter.fetch_add(more as u64, Ordering::Relaxed);
}
