//! When to look again for what the kernel never announces: a completion, a link that returns, a freed
//! frame, a deleted device.

use std::time::{Duration, Instant};

use crate::error::Result;
use crate::queue::{SocketFlag, SocketInfo};

/// How often an idle source asks whether its device still exists.
pub(crate) const HEALTH_INTERVAL: Duration = Duration::from_millis(250);
/// The longest sleep of a receiver that a take-over may soon end. Nothing can wake it for that.
const ALERT_INTERVAL: Duration = Duration::from_millis(1);

const FIRST_PAUSE: Duration = Duration::from_micros(20);
const LONGEST_PAUSE: Duration = Duration::from_millis(10);
/// Tries without a pause: a fast NIC frees a batch's slots sooner than a thread can sleep and wake.
const IMMEDIATE_TRIES: u32 = 4;

/// Pauses that double while nothing happens.
#[derive(Debug, Default)]
pub(crate) struct Backoff {
    tries: u32,
}

impl Backoff {
    pub(crate) fn next_pause(&mut self) -> Duration {
        let tries = self.tries;
        self.tries = tries.saturating_add(1);
        if tries < IMMEDIATE_TRIES {
            return Duration::ZERO;
        }
        let doublings = (tries - IMMEDIATE_TRIES).min(16);
        (FIRST_PAUSE * (1 << doublings)).min(LONGEST_PAUSE)
    }
}

/// Limits the waits of one direction of a socket, and checks the device each time that a limit passes.
#[derive(Debug, Default)]
pub(crate) struct IdleTimer {
    backoff: Backoff,
    /// The end of the present limit. A source that is polled again before then keeps it.
    deadline: Option<Instant>,
    /// Whether `deadline` ends a pause of `backoff`, which is not to grow before then.
    is_pausing: bool,
}

impl IdleTimer {
    /// Starts again from the shortest pause, since something has moved.
    #[inline]
    pub(crate) fn reset(&mut self) {
        *self = Self::default();
    }

    /// Like [`reset`](Self::reset), but the next check of the device stays due when it was.
    pub(crate) fn restart_pauses(&mut self) {
        self.backoff = Backoff::default();
        self.is_pausing = false;
    }

    /// How long `socket` may wait from `now` with no event. That is a short time if it `has_work` that no
    /// event will announce. It fails once the device has been deleted, which wakes nobody.
    pub(crate) fn limit(
        &mut self,
        socket: &SocketInfo,
        has_work: bool,
        now: Instant,
    ) -> Result<Duration> {
        if self.deadline.is_some_and(|deadline| deadline <= now) {
            self.deadline = None;
            self.is_pausing = false;
            socket.check_device()?;
        }
        let mut pause = HEALTH_INTERVAL;
        if !has_work {
            self.restart_pauses();
        } else if !self.is_pausing {
            pause = self.backoff.next_pause();
            self.is_pausing = !pause.is_zero();
        }
        if socket.flags.has(SocketFlag::StayAlert) {
            pause = pause.min(ALERT_INTERVAL);
        }
        if pause.is_zero() {
            return Ok(pause);
        }
        let mut deadline = now + pause;
        if let Some(earlier) = self.deadline {
            deadline = deadline.min(earlier);
        }
        self.deadline = Some(deadline);
        Ok(deadline - now)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pauses_start_at_nothing_and_double_up_to_a_limit() {
        let mut backoff = Backoff::default();
        let micros: Vec<_> = (0..100).map(|_| backoff.next_pause().as_micros()).collect();
        assert_eq!(micros[..8], [0, 0, 0, 0, 20, 40, 80, 160]);
        assert_eq!(micros[99], 10_000);
    }

    #[cfg(feature = "testing")]
    #[test]
    fn a_pause_grows_only_once_it_is_over() {
        use crate::bind::SocketOptions;
        use crate::testing::MemoryKernel;
        use crate::umem::Umem;

        let umem = Umem::builder().frames(64).build().unwrap();
        let (_kernel, (_, _, rx, _)) = MemoryKernel::new(&umem, &SocketOptions::new()).unwrap();
        let mut timer = IdleTimer::default();
        let start = Instant::now();
        let mut limit_after = |micros| {
            let now = start + Duration::from_micros(micros);
            timer.limit(rx.info(), true, now).unwrap().as_micros()
        };
        assert_eq!([0; 5].map(&mut limit_after), [0, 0, 0, 0, 20]);
        assert_eq!([1, 2, 3, 15].map(&mut limit_after), [19, 18, 17, 5]);
        assert_eq!([20, 30, 60].map(&mut limit_after), [40, 30, 80]);
    }
}
