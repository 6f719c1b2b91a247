//! The time from the first packet to the last, over all workers.

use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

#[derive(Clone, Copy)]
struct Ends {
    first: Instant,
    last: Instant,
}

#[derive(Default)]
pub struct Span(Mutex<Option<Ends>>);

/// One worker's part of a [`Span`]. It is added when this is dropped, so that workers share nothing
/// while they run.
pub struct WorkerSpan<'a> {
    whole: &'a Span,
    ends: Option<Ends>,
}

impl Span {
    pub fn for_worker(&self) -> WorkerSpan<'_> {
        WorkerSpan { whole: self, ends: None }
    }

    /// Zero unless packets came at two different times.
    pub fn duration(&self) -> Duration {
        let ends = *self.0.lock().unwrap_or_else(PoisonError::into_inner);
        ends.map_or(Duration::ZERO, |ends| ends.last - ends.first)
    }
}

impl WorkerSpan<'_> {
    pub fn note_packets(&mut self) {
        let now = Instant::now();
        self.ends.get_or_insert(Ends { first: now, last: now }).last = now;
    }
}

impl Drop for WorkerSpan<'_> {
    fn drop(&mut self) {
        let Some(own) = self.ends else { return };
        let mut whole = self.whole.0.lock().unwrap_or_else(PoisonError::into_inner);
        let whole = whole.get_or_insert(own);
        whole.first = whole.first.min(own.first);
        whole.last = whole.last.max(own.last);
    }
}
