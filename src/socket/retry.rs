//! How long to wait for what the kernel never announces: a completion, a link that returns, a
//! freed frame, a deleted device.

use std::time::Duration;

/// How often an idle waiter asks whether its device still exists.
pub(crate) const HEALTH_INTERVAL: Duration = Duration::from_millis(250);
/// The longest sleep of a receiver that may be told to end. Nothing can wake it for that.
pub(super) const ALERT_INTERVAL: Duration = Duration::from_millis(1);

const FIRST_PAUSE: Duration = Duration::from_micros(20);
const LONGEST_PAUSE: Duration = Duration::from_millis(10);
/// Tries without a pause: a fast NIC frees a batch's slots sooner than a thread can sleep and wake.
const IMMEDIATE_TRIES: u32 = 4;

/// Pauses that double while nothing happens.
#[derive(Debug, Default)]
pub(crate) struct Retry {
    tries: u32,
}

impl Retry {
    pub(crate) fn next_pause(&mut self) -> Duration {
        let doublings = self.tries.checked_sub(IMMEDIATE_TRIES);
        self.tries = self.tries.saturating_add(1);
        doublings
            .map_or(Duration::ZERO, |count| (FIRST_PAUSE * (1 << count.min(16))).min(LONGEST_PAUSE))
    }
}
