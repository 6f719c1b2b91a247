//! What a UDP socket counts.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::diagnostics::counters::{CounterSource, Counts, Traffic};
use crate::lock::Lock;
use crate::queue::SocketCounters;
use crate::want::Fallback;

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
    pub(super) sockets: Lock<Vec<Arc<SocketCounters>>>,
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
    pub(super) fn statistics(&self, is_inherited: bool) -> Counts {
        let mut counts = Counts::default();
        if is_inherited {
            self.add_own(&mut counts);
        } else {
            self.add_to(&mut counts);
        }
        counts
    }
}

impl CounterSource for LaneCounts {
    fn add_to(&self, counts: &mut Counts) {
        self.add_own(counts);
        for tally in self.sockets.lock().iter() {
            tally.add_kicks_and_drops(counts);
        }
    }

    fn fallbacks(&self) -> Vec<Fallback> {
        Vec::new()
    }
}

impl CounterSource for EndpointCounts {
    fn add_to(&self, counts: &mut Counts) {
        counts.drops.kernel_socket += self.kernel_drops.load(Ordering::Relaxed);
    }

    fn fallbacks(&self) -> Vec<Fallback> {
        self.fallbacks.lock().clone()
    }
}

pub(super) fn count(counter: &AtomicU64, more: usize) {
    counter.fetch_add(more as u64, Ordering::Relaxed);
}
