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
const PERIOD_SECONDS: f64 = 1e9;
/// The most lost time that is made up for, so that a stall does not end in a long burst.
const CATCH_UP: Duration = Duration::from_millis(50);
/// The longest burst of an even pacer is this many packets, or those of this time if they are more.
const EVEN_BURST: u64 = 32;
const EVEN_BURST_TIME: Duration = Duration::from_micros(50);

/// Packets in each [`PERIOD`]; never 0.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rate(u128);

impl Rate {
    /// The rate closest to `pps`.
    pub fn nearest(pps: f64) -> Self {
        Self(((pps * PERIOD_SECONDS).round() as u128).max(1))
    }

    pub fn pps(self) -> f64 {
        self.0 as f64 / PERIOD_SECONDS
    }
}

/// Says when packets are due. Its clock starts at the first call of [`Pacer::due`].
#[derive(Debug)]
pub struct Pacer {
    average: Schedule,
    /// Limits how fast lost time is made up for.
    peak: Option<Schedule>,
}

impl Pacer {
    /// It makes up for lost time at once, with a burst.
    pub fn new(pps: Rate) -> Self {
        Self { average: Schedule { pps, catch_up: CATCH_UP, start: None }, peak: None }
    }

    /// It makes up for lost time by sending `peak_factor` times as fast, and never in a long burst. A tester
    /// needs that, since a device can lose a burst at a rate that it otherwise keeps up with.
    pub fn even(pps: Rate, peak_factor: f64) -> Self {
        let faster = Rate::nearest(pps.pps() * peak_factor);
        let mut peak = Schedule { pps: faster, catch_up: Duration::ZERO, start: None };
        peak.catch_up = peak.time_of(EVEN_BURST).max(EVEN_BURST_TIME);
        Self { peak: Some(peak), ..Self::new(pps) }
    }

    pub fn is_even(&self) -> bool {
        self.peak.is_some()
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
        let due = self.average.due_at(now, sent);
        match &mut self.peak {
            Some(peak) => due.min(peak.due_at(now, sent)),
            None => due,
        }
    }

    fn pause_at(&self, now: Instant, sent: u64) -> Duration {
        let pause = self.average.pause_at(now, sent);
        match &self.peak {
            Some(peak) => pause.max(peak.pause_at(now, sent)),
            None => pause,
        }
    }
}

/// Evenly spaced packets.
#[derive(Debug)]
struct Schedule {
    pps: Rate,
    /// The most lost time that is made up for.
    catch_up: Duration,
    start: Option<Instant>,
}

impl Schedule {
    fn due_at(&mut self, now: Instant, sent: u64) -> u64 {
        let due = self.time_of(sent);
        let start = self.start.get_or_insert(now);
        // After a stall, moving the start forgets all lost time beyond `catch_up`.
        let forgotten = (now - *start).saturating_sub(due.saturating_add(self.catch_up));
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
    let pps = number * unit;
    if !pps.is_finite() || pps * PERIOD_SECONDS < 0.5 {
        return Err(HINT);
    }
    Ok(Rate::nearest(pps))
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
    fn an_even_pacer_makes_up_for_a_stall_one_percent_at_a_time() {
        let mut pacer = Pacer::even(parse_pps("100k").unwrap(), 1.01);
        let start = Instant::now();
        let mut sent = pacer.due_at(start, 0);
        let stall_end = start + Duration::from_millis(10);
        let burst = pacer.due_at(stall_end, sent);
        assert_eq!(burst, EVEN_BURST + 1);
        sent += burst;
        for step in 1..=20_000 {
            let due = pacer.due_at(stall_end + Duration::from_micros(100) * step, sent);
            assert!((10..=11).contains(&due), "{due} in step {step}");
            sent += due;
        }
        assert_eq!(sent, 201_001);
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
            assert_eq!(pacer.average.time_of(packets), Duration::from_secs(seconds), "{text}");
        }
        for text in ["", "0", "-5", "1e-20", "k", "inf", "NaN", "5m", "fast"] {
            assert!(parse_pps(text).is_err(), "{text}");
        }
    }
}
