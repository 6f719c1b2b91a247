//! What a UDP socket counts.

use std::panic::AssertUnwindSafe;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use super::endpoint::Endpoint;
use crate::diagnostics::counters::{CounterSource, Counts, Traffic};
use crate::lock::Lock;
use crate::program::BanDrops;
use crate::queue::SocketCounters;
use crate::want::Fallback;

/// One socket's counts. A datagram counts as received when the user gets it.
#[derive(Debug, Default)]
pub(super) struct SocketCounts {
    /// These two are written under the inbox's lock, and the next under the receiver's.
    from_inbox: Traffic,
    received_via_kernel: AtomicU64,
    pub(super) in_place: Traffic,
    sent_packets: AtomicU64,
    sent_bytes: AtomicU64,
    pub(super) sent_via_kernel: AtomicU64,
    pub(super) send_failed: AtomicU64,
    pub(super) wakeups: AtomicU64,
    pub(super) overflowed: AtomicU64,
    pub(super) malformed: AtomicU64,
    pub(super) bad_checksum: AtomicU64,
    pub(super) rejected: AtomicU64,
    pub(super) banned: AtomicU64,
    pub(super) forwarded: AtomicU64,
    pub(super) not_forwarded: AtomicU64,
    pub(super) from_unkept_peers: AtomicU64,
    /// Those of every queue that it has read.
    pub(super) rings: Lock<Vec<Arc<RingCounts>>>,
    /// What each XDP program has dropped for its ban list, which cannot be told apart by socket either.
    pub(super) ban_drops: Lock<Vec<Arc<BanDrops>>>,
}

/// What the kernel counts for a queue's AF_XDP socket, which cannot be told apart by UDP socket.
#[derive(Debug)]
pub(super) struct RingCounts {
    now: Arc<SocketCounters>,
    /// From before the interface's present UDP sockets.
    earlier: Counts,
}

/// What the sockets of one address have in common.
#[derive(Debug)]
pub(super) struct EndpointCounts {
    pub(super) endpoint: AssertUnwindSafe<Weak<Endpoint>>,
    /// What the kernel sockets had dropped, and the fallbacks, when the endpoint closed.
    pub(super) last: Lock<(u64, Vec<Fallback>)>,
}

impl SocketCounts {
    #[inline]
    pub(super) fn add_taken(&self, bytes: usize, is_via_kernel: bool) {
        self.from_inbox.add(1, bytes);
        if is_via_kernel {
            self.received_via_kernel.store(self.received_via_kernel.load(Relaxed) + 1, Relaxed);
        }
    }

    #[inline]
    pub(super) fn add_sent(&self, datagrams: usize, bytes: usize) {
        count(&self.sent_packets, datagrams);
        count(&self.sent_bytes, bytes);
    }
}

impl CounterSource for SocketCounts {
    fn add_to(&self, counts: &mut Counts) {
        counts.add_traffic(&self.from_inbox, &Traffic::default());
        counts.add_traffic(&self.in_place, &Traffic::default());
        counts.tx_packets += self.sent_packets.load(Relaxed);
        counts.tx_bytes += self.sent_bytes.load(Relaxed);
        counts.wakeups += self.wakeups.load(Relaxed);
        counts.rx_via_kernel += self.received_via_kernel.load(Relaxed);
        counts.tx_via_kernel += self.sent_via_kernel.load(Relaxed);
        counts.drops.rx_ring_full += self.overflowed.load(Relaxed);
        counts.rx_forwarded += self.forwarded.load(Relaxed);
        counts.rx_from_unkept_peers += self.from_unkept_peers.load(Relaxed);
        counts.drops.not_forwarded += self.not_forwarded.load(Relaxed);
        counts.drops.malformed += self.malformed.load(Relaxed);
        counts.drops.bad_checksum += self.bad_checksum.load(Relaxed);
        counts.drops.rejected += self.rejected.load(Relaxed);
        counts.drops.filtered += self.banned.load(Relaxed);
        counts.drops.tx_dropped += self.send_failed.load(Relaxed);
    }

    fn add_shared_sources(&self, sources: &mut Vec<Arc<dyn CounterSource>>) {
        for ring in self.rings.lock().iter() {
            sources.push(Arc::<RingCounts>::clone(ring));
        }
        for drops in self.ban_drops.lock().iter() {
            sources.push(Arc::<BanDrops>::clone(drops));
        }
    }
}

impl RingCounts {
    /// Starts from 0.
    pub(super) fn new(now: &Arc<SocketCounters>) -> Arc<Self> {
        let mut earlier = Counts::default();
        now.add_kicks_and_drops(&mut earlier);
        Arc::new(Self { now: Arc::clone(now), earlier })
    }
}

impl CounterSource for RingCounts {
    fn add_to(&self, counts: &mut Counts) {
        self.now.add_kicks_and_drops(counts);
        counts.kicks -= self.earlier.kicks;
        counts.rx_fill_empty -= self.earlier.rx_fill_empty;
        counts.drops.rx_dropped -= self.earlier.drops.rx_dropped;
        counts.drops.rx_ring_full -= self.earlier.drops.rx_ring_full;
        counts.drops.tx_dropped -= self.earlier.drops.tx_dropped;
    }

    #[cfg(feature = "criterion-0_8")]
    fn has_unread_packets(&self) -> bool {
        self.now.has_unread_packets()
    }
}

impl CounterSource for EndpointCounts {
    fn add_to(&self, counts: &mut Counts) {
        let now = self.endpoint.upgrade().and_then(|endpoint| endpoint.kernel_drops());
        counts.drops.kernel_socket += now.unwrap_or_else(|| self.last.lock().0);
    }

    fn fallbacks(&self) -> Vec<Fallback> {
        let now = self.endpoint.upgrade().and_then(|endpoint| endpoint.fallbacks());
        now.unwrap_or_else(|| self.last.lock().1.clone())
    }
}

#[inline]
pub(super) fn count(counter: &AtomicU64, more: usize) {
    counter.fetch_add(more as u64, Relaxed);
}
