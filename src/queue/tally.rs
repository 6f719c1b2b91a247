//! One socket's counters, which outlive it.

use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};

use super::statistics::Statistics;
use crate::counters::{Counts, Source, Traffic};
use crate::ring::RawSocket;
use crate::sys::xsk;
use crate::umem::Region;
use crate::want::Fallback;

#[derive(Debug)]
pub(crate) struct Tally {
    /// These three count only under [`Duty::Count`](super::Duty::Count).
    pub(super) received: Traffic,
    pub(super) sent: Traffic,
    wakeups: AtomicU64,
    /// Whether the last receive found nothing.
    was_idle: AtomicBool,
    pub(super) kicks: AtomicU64,
    pub(super) tx_dropped: AtomicU64,
    pub(super) fallbacks: Vec<Fallback>,
    /// The socket while it is open, and what the kernel last said of it.
    kernel: Mutex<(Option<Arc<RawSocket>>, Statistics)>,
}

/// The socket's own hold on its tally. Dropping it lets go of the socket there.
#[derive(Debug)]
pub(super) struct OpenTally(pub(super) Arc<Tally>, Arc<Region>);

impl OpenTally {
    /// A socket with no kernel behind it is `None`.
    pub(super) fn new(
        socket: Option<Arc<RawSocket>>,
        region: Arc<Region>,
        fallbacks: Vec<Fallback>,
    ) -> Self {
        let (received, sent, wakeups, was_idle, kicks, tx_dropped) = Default::default();
        let kernel = Mutex::new((socket, Statistics::default()));
        let tally =
            Tally { received, sent, wakeups, was_idle, kicks, tx_dropped, fallbacks, kernel };
        Self(Arc::new(tally), region)
    }
}

impl Drop for OpenTally {
    fn drop(&mut self) {
        // In a forked child, a thread that is gone may hold the lock.
        if self.1.is_inherited() {
            return drop(self.0.kernel.try_lock().map(|mut kernel| kernel.0.take()));
        }
        if Arc::strong_count(&self.0) > 1 {
            self.0.statistics();
        }
        self.0.kernel.lock().unwrap_or_else(PoisonError::into_inner).0 = None;
    }
}

impl Tally {
    pub(super) fn note_receive(&self, found_none: bool) {
        if self.was_idle.load(Relaxed) != found_none {
            self.was_idle.store(found_none, Relaxed);
            self.wakeups.fetch_add((!found_none).into(), Relaxed);
        }
    }

    #[inline]
    pub(super) fn note_kick(&self) {
        self.kicks.fetch_add(1, Relaxed);
    }

    fn statistics(&self) -> Statistics {
        let (socket, last) = &mut *self.kernel.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(Ok(now)) = socket.as_ref().map(|socket| xsk::statistics(socket.as_fd())) {
            *last = Statistics::of_kernel(&now);
        }
        *last
    }

    /// The part of [`Source::add_to`] that counts whether or not anyone has asked.
    pub(crate) fn add_kicks_and_drops(&self, counts: &mut Counts) {
        let (kernel, drops) = (self.statistics(), &mut counts.drops);
        drops.rx_dropped += kernel.rx_dropped;
        drops.rx_ring_full += kernel.rx_ring_full;
        drops.tx_invalid += kernel.tx_invalid;
        drops.tx_dropped += self.tx_dropped.load(Relaxed);
        counts.kicks += self.kicks.load(Relaxed);
    }
}

impl Source for Tally {
    fn add_to(&self, counts: &mut Counts) {
        counts.add_traffic(&self.received, &self.sent);
        counts.wakeups += self.wakeups.load(Relaxed);
        counts.add_fallbacks(&self.fallbacks);
        self.add_kicks_and_drops(counts);
    }
}
