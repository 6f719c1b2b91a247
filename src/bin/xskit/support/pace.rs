//! Sending at a steady rate.

use std::time::{Duration, Instant};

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
        let turn = self.turn_of(sent);
        let start = self.start.get_or_insert(now);
        // After a stall, moving the start forgets all lost time beyond `CATCH_UP`.
        *start += (now - *start).saturating_sub(turn.saturating_add(CATCH_UP));
        let passed = (now - *start).as_nanos().saturating_mul(self.pps.0) / PERIOD;
        u64::try_from(passed + 1).unwrap_or(u64::MAX).saturating_sub(sent)
    }

    fn pause_at(&self, now: Instant, sent: u64) -> Duration {
        self.start.map_or(Duration::ZERO, |start| self.turn_of(sent).saturating_sub(now - start))
    }

    /// When the packet with this index is due, from the start.
    fn turn_of(&self, index: u64) -> Duration {
        let nanos = (u128::from(index) * PERIOD).div_ceil(self.pps.0);
        Duration::from_nanos(u64::try_from(nanos).unwrap_or(u64::MAX))
    }
}

/// Reads a rate such as `0.5`, `500`, `10k` or `1.5M`.
pub fn parse_pps(text: &str) -> Result<Rate, &'static str> {
    let (number, unit) = match (text.strip_suffix(['k', 'K']), text.strip_suffix('M')) {
        (Some(number), _) => (number, 1e3),
        (_, Some(number)) => (number, 1e6),
        _ => (text, 1.0),
    };
    let rate = number.parse().map_or(0.0, |number: f64| number * unit);
    let packets = (rate * (PERIOD / 1_000_000_000) as f64).round() as u128;
    (rate.is_finite() && packets > 0)
        .then_some(Rate(packets))
        .ok_or("give the packets a second, above 0, such as 0.5, 500, 10k or 1.5M")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pacer(pps: u64) -> Pacer {
        Pacer::new(parse_pps(&pps.to_string()).unwrap())
    }

    #[test]
    fn a_packet_is_due_exactly_when_its_pause_ends() {
        let (mut pacer, start) = (pacer(3), Instant::now());
        let mut now = start;
        for sent in 0..300 {
            assert_eq!((pacer.due_at(now, sent), pacer.due_at(now, sent + 1)), (1, 0));
            now += pacer.pause_at(now, sent + 1);
        }
        assert_eq!(now - start, Duration::from_secs(100));
    }

    #[test]
    fn a_short_delay_is_made_up_for_and_a_stall_is_not() {
        let (mut pacer, start) = (pacer(1000), Instant::now());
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
            assert_eq!(pacer.turn_of(packets), Duration::from_secs(seconds), "{text}");
        }
        for text in ["", "0", "-5", "1e-20", "k", "inf", "NaN", "5m", "fast"] {
            assert!(parse_pps(text).is_err(), "{text}");
        }
    }
}
