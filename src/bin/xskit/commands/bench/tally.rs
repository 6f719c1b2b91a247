//! Counting what comes back in one trial.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use hdrhistogram::Histogram;

use super::stamp::{Stamp, ticks_in, time_of};

/// Which of one sender's packets have come, on any queue. It remembers the last 16 million numbers.
pub struct SeenNumbers {
    /// The low half of a slot has a bit for each of 32 numbers. The high half says in which round through
    /// the slots they lie, so that a slot needs no clearing.
    slots: Vec<AtomicU64>,
}

enum Sighting {
    First,
    Again,
    Forgotten,
}

impl SeenNumbers {
    const SLOTS: u64 = 1 << 19;

    pub fn new() -> Self {
        // Not zeros, whose pages would be mapped only when the packets come.
        Self { slots: (0..Self::SLOTS).map(|_| AtomicU64::new(1 << 32)).collect() }
    }

    #[inline]
    fn insert(&self, number: u64) -> Sighting {
        let slot = &self.slots[(number / 32 % Self::SLOTS) as usize];
        let round = number / 32 / Self::SLOTS + 1;
        let bit = 1 << (number % 32);
        let marked = slot.fetch_update(Relaxed, Relaxed, |old| {
            if old >> 32 < round {
                Some(round << 32 | bit)
            } else if old >> 32 == round && old & bit == 0 {
                Some(old | bit)
            } else {
                None
            }
        });
        match marked {
            Ok(_) => Sighting::First,
            Err(old) if old >> 32 == round => Sighting::Again,
            Err(_) => Sighting::Forgotten,
        }
    }
}

/// What the tallies of one trial share. Times are ticks of the clock.
pub struct TrialPlan {
    trial: u8,
    /// One for each sender.
    seen: Vec<SeenNumbers>,
    /// When the first tenth of the sending ends, and the last tenth begins.
    early_until: u64,
    late_from: u64,
}

impl TrialPlan {
    pub fn new(trial: u8, seen: Vec<SeenNumbers>, start: u64, duration: Option<Duration>) -> Self {
        let tenth = ticks_in(duration.unwrap_or(Duration::MAX)) / 10;
        Self { trial, seen, early_until: start + tenth, late_from: start + 9 * tenth }
    }
}

/// The packets of one queue, or after [`add`](Self::add) of several.
pub struct Tally {
    plan: Arc<TrialPlan>,
    /// For each sender, one more than the highest number so far.
    expected: Vec<u64>,
    /// Each number counts once.
    pub received: u64,
    pub duplicated: u64,
    pub reordered: u64,
    pub damaged: u64,
    latency: Histogram<u64>,
    highest_latency: u64,
    lowest_early_latency: u64,
    lowest_late_latency: u64,
    first_arrival: u64,
    last_arrival: u64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Latency {
    pub p50: Duration,
    pub p99: Duration,
    pub max: Duration,
}

impl Tally {
    pub fn new(plan: Arc<TrialPlan>) -> Self {
        let latency = Histogram::new_with_max(u32::MAX.into(), 3).expect("the bounds are valid");
        Self {
            expected: vec![0; plan.seen.len()],
            plan,
            received: 0,
            duplicated: 0,
            reordered: 0,
            damaged: 0,
            latency,
            highest_latency: 0,
            lowest_early_latency: u64::MAX,
            lowest_late_latency: u64::MAX,
            first_arrival: u64::MAX,
            last_arrival: 0,
        }
    }

    /// Counts a packet that was read at `now`. `stamp` is `None` if it has no readable one.
    #[inline]
    pub fn count(&mut self, stamp: Option<Stamp>, now: u64) {
        let Some(stamp) = stamp.filter(|stamp| usize::from(stamp.sender) < self.expected.len())
        else {
            self.damaged += 1;
            return;
        };
        if stamp.trial != self.plan.trial {
            return;
        }
        let sender = usize::from(stamp.sender);
        match self.plan.seen[sender].insert(stamp.number) {
            Sighting::First => self.received += 1,
            Sighting::Again => {
                self.duplicated += 1;
                return;
            }
            Sighting::Forgotten => return,
        }
        // As in RFC 4737, it is the packet that comes late that counts as reordered.
        if stamp.number < self.expected[sender] {
            self.reordered += 1;
        } else {
            self.expected[sender] = stamp.number + 1;
        }
        self.note_latency((now as u32).wrapping_sub(stamp.time).into(), now);
    }

    #[inline]
    fn note_latency(&mut self, latency: u64, now: u64) {
        self.latency.saturating_record(latency);
        self.highest_latency = self.highest_latency.max(latency);
        let sent_at = now.saturating_sub(latency);
        if sent_at < self.plan.early_until {
            self.lowest_early_latency = self.lowest_early_latency.min(latency);
        } else if sent_at >= self.plan.late_from {
            self.lowest_late_latency = self.lowest_late_latency.min(latency);
        }
        self.first_arrival = self.first_arrival.min(now);
        self.last_arrival = now;
    }

    pub fn add(&mut self, other: &Self) {
        self.received += other.received;
        self.duplicated += other.duplicated;
        self.reordered += other.reordered;
        self.damaged += other.damaged;
        self.latency.add(&other.latency).expect("they have the same bounds");
        self.highest_latency = self.highest_latency.max(other.highest_latency);
        self.lowest_early_latency = self.lowest_early_latency.min(other.lowest_early_latency);
        self.lowest_late_latency = self.lowest_late_latency.min(other.lowest_late_latency);
        self.first_arrival = self.first_arrival.min(other.first_arrival);
        self.last_arrival = self.last_arrival.max(other.last_arrival);
    }

    pub fn highest_latency(&self) -> Duration {
        time_of(self.highest_latency)
    }

    /// `None` if nothing was received.
    pub fn latency(&self) -> Option<Latency> {
        if self.received == 0 {
            return None;
        }
        let max = self.highest_latency();
        // The histogram rounds up.
        let quantile = |share| time_of(self.latency.value_at_quantile(share)).min(max);
        Some(Latency { p50: quantile(0.5), p99: quantile(0.99), max })
    }

    /// How much longer the quickest packet took at the end of the trial than at its start.
    pub fn queue_growth(&self) -> Duration {
        if self.lowest_late_latency == u64::MAX {
            return Duration::ZERO;
        }
        time_of(self.lowest_late_latency.saturating_sub(self.lowest_early_latency))
    }

    /// From the first packet to the last.
    pub fn span(&self) -> Duration {
        time_of(self.last_arrival.saturating_sub(self.first_arrival))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn plan(duration: Option<Duration>) -> Arc<TrialPlan> {
        Arc::new(TrialPlan::new(1, vec![SeenNumbers::new(), SeenNumbers::new()], 0, duration))
    }

    fn stamp(sender: u8, number: u64) -> Stamp {
        Stamp { run: 0, trial: 1, sender, number, time: 0 }
    }

    fn counts(tally: &Tally) -> [u64; 4] {
        [tally.received, tally.duplicated, tally.reordered, tally.damaged]
    }

    #[test]
    fn each_packet_counts_as_one_thing() {
        let mut tally = Tally::new(plan(None));
        // 1 and 2 are late, 4 is lost, and both 3 and the late 1 are repeated.
        for number in [0, 3, 1, 2, 3, 5, 1] {
            tally.count(Some(stamp(0, number)), 0);
        }
        assert_eq!(counts(&tally), [5, 2, 2, 0]);
        tally.count(Some(stamp(1, 0)), 0);
        tally.count(Some(Stamp { trial: 0, ..stamp(0, 4) }), 0);
        tally.count(Some(stamp(2, 0)), 0);
        tally.count(None, 0);
        assert_eq!(counts(&tally), [6, 2, 2, 2]);
    }

    #[test]
    fn queues_share_duplicates_but_not_their_order() {
        let plan = plan(None);
        let mut first = Tally::new(Arc::clone(&plan));
        let mut second = Tally::new(plan);
        first.count(Some(stamp(0, 1)), 0);
        second.count(Some(stamp(0, 0)), 0);
        second.count(Some(stamp(0, 1)), 0);
        first.add(&second);
        assert_eq!(counts(&first), [2, 1, 0, 0]);
    }

    #[test]
    fn a_slot_serves_again_in_the_next_round() {
        let mut tally = Tally::new(plan(None));
        let round = 32 * SeenNumbers::SLOTS;
        for number in [5, round + 5, round + 5, 6, 1 << 47] {
            tally.count(Some(stamp(0, number)), 0);
        }
        assert_eq!(counts(&tally), [3, 1, 0, 0]);
    }

    #[test]
    fn latency_is_right_across_the_wrap_of_a_stamps_time() {
        let mut tally = Tally::new(plan(None));
        for number in 0..1000 {
            let sent_at = u64::from(u32::MAX) - 500 + number;
            tally.count(
                Some(Stamp { time: sent_at as u32, ..stamp(0, number) }),
                sent_at + number + 1,
            );
        }
        let expected = Latency { p50: time_of(500), p99: time_of(990), max: time_of(1000) };
        assert_eq!(tally.latency(), Some(expected));
    }

    #[test]
    fn a_growing_queue_shows_and_a_slow_packet_does_not() {
        for (latency_of, growth) in [
            ((|sent_at| 5 + sent_at / 10) as fn(u64) -> u64, 90),
            (|sent_at| if sent_at == 950 { 5000 } else { 5 }, 0),
        ] {
            let mut tally = Tally::new(plan(Some(time_of(1000))));
            for sent_at in 0..1000 {
                let stamp = Stamp { time: sent_at as u32, ..stamp(0, sent_at) };
                tally.count(Some(stamp), sent_at + latency_of(sent_at));
            }
            assert_eq!(tally.queue_growth(), time_of(growth));
        }
    }
}
