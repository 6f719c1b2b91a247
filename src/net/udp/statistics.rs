//! What a UDP socket counts.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::counters::{Counts, Source, Traffic};
use crate::lock::Lock;
use crate::queue::Tally;
use crate::want::Fallback;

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
    /// Datagrams dropped because the reader fell behind, on either path, and whatever else the kernel
    /// socket dropped.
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

/// One lane's counts.
#[derive(Debug, Default)]
pub(super) struct LaneCounts {
    pub(super) received: Traffic,
    pub(super) sent: Traffic,
    pub(super) wakeups: AtomicU64,
    pub(super) malformed: AtomicU64,
    pub(super) bad_checksum: AtomicU64,
    pub(super) rejected: AtomicU64,
    pub(super) received_via_kernel: AtomicU64,
    pub(super) sent_via_kernel: AtomicU64,
    pub(super) send_failed: AtomicU64,
    /// Those of every AF_XDP socket that it has had.
    pub(super) sockets: Lock<Vec<Arc<Tally>>>,
}

/// What the sockets of one address have in common, as the watcher's thread last saw it.
#[derive(Debug, Default)]
pub(super) struct EndpointCounts {
    pub(super) kernel_drops: AtomicU64,
    pub(super) fallbacks: Lock<Vec<Fallback>>,
}

impl LaneCounts {
    fn add_own(&self, counts: &mut Counts) {
        let read = |counter: &AtomicU64| counter.load(Ordering::Relaxed);
        counts.add_traffic(&self.received, &self.sent);
        counts.wakeups += read(&self.wakeups);
        counts.rx_via_kernel += read(&self.received_via_kernel);
        counts.tx_via_kernel += read(&self.sent_via_kernel);
        counts.drops.malformed += read(&self.malformed);
        counts.drops.bad_checksum += read(&self.bad_checksum);
        counts.drops.rejected += read(&self.rejected);
        counts.drops.tx_dropped += read(&self.send_failed);
    }

    /// A forked child cannot take a lock, and so leaves the rings out.
    pub(super) fn statistics(&self, is_inherited: bool) -> UdpStatistics {
        let mut counts = Counts::default();
        if is_inherited {
            self.add_own(&mut counts)
        } else {
            self.add_to(&mut counts)
        }
        let drops = counts.drops;
        UdpStatistics {
            malformed: drops.malformed,
            bad_checksum: drops.bad_checksum,
            overflowed: drops.rx_ring_full + drops.rx_dropped,
            rejected: drops.rejected,
            received_via_kernel: counts.rx_via_kernel,
            sent_via_kernel: counts.tx_via_kernel,
            send_failed: drops.tx_dropped,
        }
    }
}

impl Source for LaneCounts {
    fn add_to(&self, counts: &mut Counts) {
        self.add_own(counts);
        for tally in self.sockets.lock().iter() {
            tally.add_kicks_and_drops(counts);
        }
    }
}

impl Source for EndpointCounts {
    fn add_to(&self, counts: &mut Counts) {
        counts.drops.kernel_socket += self.kernel_drops.load(Ordering::Relaxed);
        counts.add_fallbacks(&self.fallbacks.lock());
    }
}

pub(super) fn count(counter: &AtomicU64, more: usize) {
    counter.fetch_add(more as u64, Ordering::Relaxed);
}
