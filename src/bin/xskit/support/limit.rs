//! Keeping to `--count` across threads, and to the steady rate of `--pps`.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

/// The packets handled so far by all threads, and the most that they may handle.
#[derive(Debug)]
pub struct PacketCounter {
    /// May pass `limit`, since threads add whole batches.
    packets: AtomicU64,
    limit: u64,
}

impl PacketCounter {
    pub fn new(limit: Option<u64>) -> Self {
        Self { packets: AtomicU64::new(0), limit: limit.unwrap_or(u64::MAX) }
    }

    /// Counts `packets`, and says how many of them are within the limit.
    pub fn add(&self, packets: usize) -> usize {
        let before = self.packets.fetch_add(packets as u64, Ordering::Relaxed);
        self.limit.saturating_sub(before).min(packets as u64) as usize
    }

    pub fn packets(&self) -> u64 {
        self.packets.load(Ordering::Relaxed).min(self.limit)
    }

    pub fn remaining(&self) -> u64 {
        self.limit - self.packets()
    }
}

/// A [`Rate`] counts the packets in this many nanoseconds, so that a fraction needs no rounding.
const PERIOD: u128 = 1_000_000_000_000_000_000;
/// The most lost time that is made up for, so that a stall does not end in a long burst.
const CATCH_UP: Duration = Duration::from_millis(50);

/// Packets in each [`PERIOD`]; never 0.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rate(u128);

/// A schedule of evenly spaced packets. Its clock starts at the first call of [`Pacer::due`].
#[derive(Debug)]
pub struct Pacer {
    pps: Rate,
    start: Option<Instant>,
}

impl Pacer {
    pub fn new(pps: Rate) -> Self {
        Self { pps, start: None }
    }

    /// How many packets may go now, when `sent` have gone in all.
    pub fn due(&mut self, sent: u64) -> u64 {
        self.due_at(Instant::now(), sent)
    }

    /// How long until the next packet is due.
    pub fn pause(&self, sent: u64) -> Duration {
        self.pause_at(Instant::now(), sent)
    }

    fn due_at(&mut self, now: Instant, sent: u64) -> u64 {
        let due = self.time_of(sent);
        let start = self.start.get_or_insert(now);
        // After a stall, moving the start forgets all lost time beyond `CATCH_UP`.
        let forgotten = (now - *start).saturating_sub(due.saturating_add(CATCH_UP));
        *start += forgotten;
        let passed = (now - *start).as_nanos().saturating_mul(self.pps.0) / PERIOD;
        u64::try_from(passed + 1).unwrap_or(u64::MAX).saturating_sub(sent)
    }

    fn pause_at(&self, now: Instant, sent: u64) -> Duration {
        match self.start {
            Some(start) => self.time_of(sent).saturating_sub(now - start),
            None => Duration::ZERO,
        }
    }

    /// When the packet with this index is due, from the start.
    fn time_of(&self, index: u64) -> Duration {
        let nanos = (u128::from(index) * PERIOD).div_ceil(self.pps.0);
        Duration::from_nanos(u64::try_from(nanos).unwrap_or(u64::MAX))
    }
}

/// Reads a rate such as `0.5`, `500`, `10k` or `1.5M`.
pub fn parse_pps(text: &str) -> Result<Rate, &'static str> {
    const HINT: &str = "give the packets a second, above 0, such as 0.5, 500, 10k or 1.5M";
    let (digits, unit) = if let Some(digits) = text.strip_suffix(['k', 'K']) {
        (digits, 1e3)
    } else if let Some(digits) = text.strip_suffix('M') {
        (digits, 1e6)
    } else {
        (text, 1.0)
    };
    let number: f64 = digits.parse().map_err(|_| HINT)?;
    let per_second = number * unit;
    let per_period = (per_second * (PERIOD / 1_000_000_000) as f64).round() as u128;
    if !per_second.is_finite() || per_period == 0 {
        return Err(HINT);
    }
    Ok(Rate(per_period))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pacer(pps: u64) -> Pacer {
        Pacer::new(parse_pps(&pps.to_string()).unwrap())
    }

    #[test]
    fn a_packet_is_due_exactly_when_its_pause_ends() {
        let mut pacer = pacer(3);
        let start = Instant::now();
        let mut now = start;
        for sent in 0..300 {
            assert_eq!(pacer.due_at(now, sent), 1);
            assert_eq!(pacer.due_at(now, sent + 1), 0);
            now += pacer.pause_at(now, sent + 1);
        }
        assert_eq!(now - start, Duration::from_secs(100));
    }

    #[test]
    fn a_short_delay_is_made_up_for_and_a_stall_is_not() {
        let mut pacer = pacer(1000);
        let start = Instant::now();
        assert_eq!(pacer.due_at(start, 0), 1);
        assert_eq!(pacer.due_at(start + Duration::from_millis(20), 1), 20);
        assert_eq!(pacer.due_at(start + Duration::from_secs(60), 21), 51);
    }

    #[test]
    fn a_rate_is_any_number_above_0() {
        for (text, packets, seconds) in [
            ("1", 1, 1),
            ("10k", 10_000, 1),
            ("14.88M", 14_880_000, 1),
            ("0.5", 1, 2),
            ("1.5", 3, 2),
            ("0.001", 1, 1000),
        ] {
            let pacer = Pacer::new(parse_pps(text).unwrap());
            assert_eq!(pacer.time_of(packets), Duration::from_secs(seconds), "{text}");
        }
        for text in ["", "0", "-5", "1e-20", "k", "inf", "NaN", "5m", "fast"] {
            assert!(parse_pps(text).is_err(), "{text}");
        }
    }
}
