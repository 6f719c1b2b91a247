//! What one worker has of its executor.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use crossbeam_utils::CachePadded;

use super::busy_poll::BusyPolled;
use super::handle::{Counters, Handle, Worker};
use super::wait::Wait;
use super::waker::WorkerWaker;
use crate::queue::SocketInfo;
use crate::retry;

/// One worker's settings, counters and waker. A clone refers to the same worker.
#[derive(Clone, Debug)]
pub(super) struct WorkerContext {
    pub(super) worker: Worker,
    pub(super) wait: Wait,
    /// What each socket is given: zero but with [`Wait::Coalesce`].
    pub(super) delay: Duration,
    pub(super) batch_size: usize,
    pub(super) handle: Handle,
    pub(super) counters: Arc<CachePadded<Counters>>,
    pub(super) waker: Arc<WorkerWaker>,
}

impl WorkerContext {
    /// Whether the drain time after a stop is over.
    pub(super) fn is_aborting(&self) -> bool {
        self.handle.0.aborting.load(Ordering::Relaxed)
    }

    /// Sets a socket up for this worker's way of waiting.
    pub(super) fn set_up_waiting(&self, socket: &Arc<SocketInfo>) {
        if self.wait == Wait::BusyPoll {
            // A socket comes here again if it leaves an `AsyncSocket` and enters another.
            self.handle.0.update_state(|state| {
                if !state.busy_polled.iter().any(|known| known.is_of(socket)) {
                    state.busy_polled.push(BusyPolled::start(socket, self.batch_size));
                }
            });
        } else if self.wait == Wait::Coalesce {
            self.handle.0.update_state(|state| state.to_defer.push(Arc::downgrade(socket)));
        }
    }

    /// Kicks until the TX ring is empty and, in zero-copy mode, the driver has completed the packets.
    /// It gives up on an error, after `limit`, or when the drain time is over.
    pub(super) fn finish_sending(&self, socket: &SocketInfo, limit: Duration) {
        // The second `is_sending` saves a pause when the kick was all that it took.
        let is_over = || {
            self.is_aborting()
                || !socket.is_sending()
                || socket.kick_tx().is_err()
                || !socket.is_sending()
        };
        retry::until(limit, is_over, |&is_over| is_over);
    }
}
