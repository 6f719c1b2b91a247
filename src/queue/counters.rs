//! One socket's counters, which outlive it.

use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use rustix::net::xdp::XdpStatistics;

use super::device_queue::DeviceQueue;
use crate::diagnostics::counters::{CounterSource, Counts, Traffic};
use crate::ring::RawSocket;
use crate::sys::xsk;
use crate::umem::Region;
use crate::want::Fallback;

/// Shared by the socket and by every [`Counters`](crate::Counters) that includes it.
#[derive(Debug, Default)]
pub(crate) struct SocketCounters {
    /// These three count only under [`SocketFlag::Count`](super::SocketFlag::Count).
    pub(super) received: Traffic,
    pub(super) sent: Traffic,
    wakeups: AtomicU64,
    /// Whether the last receive found nothing.
    was_idle: AtomicBool,
    pub(super) kicks: AtomicU64,
    pub(crate) tx_dropped: AtomicU64,
    pub(crate) tx_unsent: AtomicU64,
    pub(super) fallbacks: Vec<Fallback>,
    kernel: Mutex<KernelCounts>,
}

/// The counts that are kept elsewhere while the socket is open, as they were last read.
#[derive(Debug, Default)]
struct KernelCounts {
    /// `None` once the socket has closed, and if no real kernel is behind it.
    socket: Option<Arc<RawSocket>>,
    /// Only for the first socket of a device queue, while it is open.
    device_queue: Option<Arc<DeviceQueue>>,
    statistics: Option<XdpStatistics>,
    spurious_completions: u64,
}

impl KernelCounts {
    fn refresh(&mut self) {
        if let Some(socket) = &self.socket
            && let Ok(statistics) = xsk::statistics(socket.as_fd())
        {
            self.statistics = Some(statistics);
        }
        if let Some(device_queue) = &self.device_queue {
            self.spurious_completions = device_queue.spurious_completions();
        }
    }

    fn let_go(&mut self) {
        self.socket = None;
        self.device_queue = None;
    }
}

/// The socket's own hold on its counters. Dropping it takes the final counts.
#[derive(Debug)]
pub(super) struct OpenCounters {
    pub(super) counters: Arc<SocketCounters>,
    /// Tells whether this is a forked child.
    region: Arc<Region>,
}

impl OpenCounters {
    pub(super) fn new(
        socket: &Arc<RawSocket>,
        device_queue: &Arc<DeviceQueue>,
        fallbacks: Vec<Fallback>,
    ) -> Self {
        let mut kernel = KernelCounts::default();
        if device_queue.simulated_kernel().is_none() {
            kernel.socket = Some(Arc::clone(socket));
        }
        if Arc::ptr_eq(&device_queue.registration().socket, socket) {
            kernel.device_queue = Some(Arc::clone(device_queue));
        }
        let kernel = Mutex::new(kernel);
        let counters = SocketCounters { fallbacks, kernel, ..SocketCounters::default() };
        Self { counters: Arc::new(counters), region: Arc::clone(device_queue.region()) }
    }
}

impl Drop for OpenCounters {
    fn drop(&mut self) {
        // In a forked child, a thread that is gone may hold the lock.
        if self.region.is_inherited() {
            if let Ok(mut kernel) = self.counters.kernel.try_lock() {
                kernel.let_go();
            }
            return;
        }
        let mut kernel = self.counters.kernel();
        // The final counts cost a system call, and are of use only if someone can still read them.
        if Arc::strong_count(&self.counters) > 1 {
            kernel.refresh();
        }
        kernel.let_go();
    }
}

impl SocketCounters {
    /// Counts a wake-up if this receive found packets and the one before found none.
    pub(super) fn note_receive(&self, found_none: bool) {
        if self.was_idle.load(Relaxed) != found_none {
            self.was_idle.store(found_none, Relaxed);
            if !found_none {
                self.wakeups.fetch_add(1, Relaxed);
            }
        }
    }

    #[inline]
    pub(super) fn note_kick(&self) {
        self.kicks.fetch_add(1, Relaxed);
    }

    fn kernel(&self) -> MutexGuard<'_, KernelCounts> {
        self.kernel.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The kernel's counters now, if a real kernel is behind the socket.
    pub(super) fn statistics(&self) -> Option<XdpStatistics> {
        let mut kernel = self.kernel();
        kernel.refresh();
        kernel.statistics
    }

    /// The part of [`CounterSource::add_to`] that counts whether or not anyone has asked.
    pub(crate) fn add_kicks_and_drops(&self, counts: &mut Counts) {
        if let Some(kernel) = self.statistics() {
            counts.drops.rx_dropped += kernel.rx_dropped;
            counts.drops.rx_ring_full += kernel.rx_ring_full.unwrap_or(0);
            counts.drops.tx_invalid += kernel.tx_invalid_descs;
            counts.rx_fill_empty += kernel.rx_fill_ring_empty_descs.unwrap_or(0);
            counts.rx_invalid += kernel.rx_invalid_descs;
            counts.tx_ring_empty += kernel.tx_ring_empty_descs.unwrap_or(0);
        }
        counts.drops.tx_dropped += self.tx_dropped.load(Relaxed);
        counts.drops.tx_unsent += self.tx_unsent.load(Relaxed);
        counts.spurious_completions += self.kernel().spurious_completions;
        counts.kicks += self.kicks.load(Relaxed);
    }
}

impl CounterSource for SocketCounters {
    fn add_to(&self, counts: &mut Counts) {
        counts.add_traffic(&self.received, &self.sent);
        counts.wakeups += self.wakeups.load(Relaxed);
        self.add_kicks_and_drops(counts);
    }

    fn fallbacks(&self) -> Vec<Fallback> {
        self.fallbacks.clone()
    }

    #[cfg(feature = "criterion-0_8")]
    fn has_unread_packets(&self) -> bool {
        use std::time::Duration;

        use nix::poll::PollFlags;

        let kernel = self.kernel();
        let Some(socket) = &kernel.socket else { return false };
        crate::sys::poll::one(socket.as_fd(), PollFlags::POLLIN, Duration::ZERO) == Ok(true)
    }
}
