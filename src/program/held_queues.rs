//! Queues that stay bound until their program is detached.

use std::mem;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use crate::lock::Lock;
use crate::queue::DeviceQueue;

/// Some drivers drop the carrier for each zero-copy queue that closes under a native program. A program
/// has this as its last field, so that those queues close after it has been detached.
#[derive(Debug, Default)]
pub(crate) struct HeldQueues(Lock<Vec<Arc<DeviceQueue>>>);

impl HeldQueues {
    pub(crate) fn hold(&self, queue: &Arc<DeviceQueue>) {
        queue.is_held.store(true, Ordering::Relaxed);
        self.0.lock().push(Arc::clone(queue));
    }

    /// Lets each queue close with its last socket.
    #[cfg_attr(not(feature = "udp"), expect(dead_code))]
    pub(crate) fn release(&self) {
        // Closing takes milliseconds, so it is done outside the lock.
        let queues = mem::take(&mut *self.0.lock());
        drop(queues);
    }
}
