//! When each packet is due.

use std::time::{Duration, Instant};

use super::ReplayArgs;
use super::feed::PacketInfo;
use crate::support::backlog::BacklogConsumer;
use crate::support::limit::Pacer;

pub enum SendSchedule {
    /// As fast as possible.
    Unpaced,
    /// `--pps`. The clock is read again only once `allowed` packets have gone in all.
    Rate { pacer: Pacer, allowed: u64 },
    /// `--timing`. The clock starts at the first packet, which a pipe may be slow to give.
    Recorded { start: Option<Instant>, timeline: Timeline, next: Vec<Stamp> },
}

impl SendSchedule {
    pub fn new(args: &ReplayArgs) -> Self {
        match args.pps {
            Some(pps) => Self::Rate { pacer: Pacer::new(pps), allowed: 0 },
            None if args.keeps_gaps() => Self::Recorded {
                start: None,
                timeline: Timeline::new(args.speed.unwrap_or(1.0), args.max_gap),
                next: Vec::with_capacity(1 + LOOKAHEAD),
            },
            None => Self::Unpaced,
        }
    }

    /// How long to pause before asking again, or `None` if the first packet of `backlog` must go now.
    pub fn pause(
        &mut self,
        sent: u64,
        backlog: &mut BacklogConsumer<PacketInfo>,
    ) -> Option<Duration> {
        match self {
            Self::Unpaced => None,
            Self::Rate { pacer, allowed } => {
                if sent >= *allowed {
                    *allowed = sent.saturating_add(pacer.due(sent));
                }
                if sent < *allowed { None } else { Some(pacer.pause(sent)) }
            }
            Self::Recorded { start, timeline, next } => {
                // Worked out afresh at each call, since more of the later stamps may have been read.
                next.clear();
                let is_all = backlog.peek_many(1 + LOOKAHEAD, |info| next.push(info.stamp));
                let (&stamp, later) = next.split_first()?;
                let moved_on = timeline.with(stamp, later, is_all);
                let elapsed = start.get_or_insert_with(Instant::now).elapsed();
                let pause = moved_on.due.checked_sub(elapsed);
                if pause.is_none() {
                    *timeline = moved_on;
                }
                pause
            }
        }
    }

    /// How many stamps were not believed.
    pub fn outliers(&self) -> u64 {
        match self {
            Self::Recorded { timeline, .. } => timeline.outliers,
            _ => 0,
        }
    }
}

/// How many later stamps are compared with one, to tell whether it is an outlier.
const LOOKAHEAD: usize = 8;
/// Stamps that go back by up to this much are packets out of order. A larger step back is an outlier, or a
/// new clock, as where two files were joined.
const DISORDER: Duration = Duration::from_secs(1);
/// A file's first and last stamps have neighbours on one side only. They are outliers if they would hold the
/// replay up for longer than this, and for [`EDGE_RATIO`] times the gaps beside them.
const EDGE_WAIT: Duration = Duration::from_secs(60);
const EDGE_RATIO: u32 = 100;

#[derive(Clone, Copy, Debug)]
pub struct Stamp {
    pub time: Option<Duration>,
    /// It follows the packet before it at once.
    pub starts_file: bool,
}

/// Turns recorded times into times since the first packet, which never go back. One wrong stamp could hold
/// a replay up for years, so a stamp that its neighbours contradict is an *outlier*, and costs no wait.
#[derive(Clone, Copy, Debug)]
pub struct Timeline {
    speed: f64,
    max_gap: Option<Duration>,
    /// The file's highest stamp so far, outliers aside.
    latest: Option<Duration>,
    /// What `latest` was before the last step back, in case the file returns to that clock.
    abandoned: Option<Duration>,
    /// The file's longest gap so far, as recorded.
    longest_gap: Duration,
    /// When the last packet is due.
    due: Duration,
    /// The stamps that were over [`DISORDER`] out of place.
    outliers: u64,
}

impl Timeline {
    fn new(speed: f64, max_gap: Option<Duration>) -> Self {
        Self {
            speed,
            max_gap,
            latest: None,
            abandoned: None,
            longest_gap: Duration::ZERO,
            due: Duration::ZERO,
            outliers: 0,
        }
    }

    /// The timeline with `stamp` added. `later` are the next ones, and `is_all` if they are the last.
    fn with(mut self, stamp: Stamp, later: &[Stamp], is_all: bool) -> Self {
        if stamp.starts_file {
            self.latest = None;
            self.abandoned = None;
            self.longest_gap = Duration::ZERO;
        }
        let Some(time) = stamp.time else { return self };
        let latest = *self.latest.get_or_insert(time);
        if is_out_of_place(time, latest, later) {
            if time.abs_diff(latest) > DISORDER {
                self.outliers += 1;
            }
            return self;
        }
        self.latest = Some(time);
        let gap = self.gap_between(latest, time);
        let wait =
            Duration::try_from_secs_f64(gap.as_secs_f64() / self.speed).unwrap_or(Duration::MAX);
        if let Some(max_gap) = self.max_gap {
            self.due = self.due.saturating_add(wait.min(max_gap));
        } else if wait > EDGE_WAIT && self.is_outlier_at_edge(time, gap, later, is_all) {
            self.outliers += 1;
            return self;
        } else {
            self.due = self.due.saturating_add(wait);
        }
        self.longest_gap = self.longest_gap.max(gap);
        self
    }

    /// The recorded time from the stamp `latest` to the next, `time`. It notes a change of clocks.
    fn gap_between(&mut self, latest: Duration, time: Duration) -> Duration {
        if time < latest {
            self.abandoned = self.abandoned.max(Some(latest));
            return Duration::ZERO;
        }
        let gap = time - latest;
        let returns_to = self.abandoned.take_if(|old| time.saturating_add(DISORDER) >= *old);
        match returns_to {
            // The stamps since the step back were wrong, so the gap is from the last one before it.
            Some(old) if gap > self.longest_gap => {
                self.outliers += 1;
                time.saturating_sub(old.max(latest))
            }
            _ => gap,
        }
    }

    /// Whether `gap`, which ends at `time`, is a file's first or last and dwarfs the gaps beside it.
    fn is_outlier_at_edge(
        &self,
        time: Duration,
        gap: Duration,
        later: &[Stamp],
        is_all: bool,
    ) -> bool {
        let is_first = self.longest_gap.is_zero();
        if is_first && let Some(highest) = times_in_file(later).max() {
            return gap / EDGE_RATIO > highest.saturating_sub(time);
        }
        let is_last = later.first().map_or(is_all, |next| next.starts_file);
        is_last && gap / EDGE_RATIO > self.longest_gap
    }
}

/// The times of `stamps`, up to the start of the next file.
fn times_in_file(stamps: &[Stamp]) -> impl Iterator<Item = Duration> {
    stamps.iter().take_while(|stamp| !stamp.starts_file).filter_map(|stamp| stamp.time)
}

/// Whether the file carries on from the stamp `latest` as if `time` were not there.
fn is_out_of_place(time: Duration, latest: Duration, later: &[Stamp]) -> bool {
    if time > latest {
        holds_for_half(later, |next| (latest..time).contains(&next))
    } else {
        latest - time <= DISORDER
            || holds_for_half(later, |next| next.saturating_add(DISORDER) >= latest)
    }
}

/// Whether `test` holds for at least half of the `later` times in this file, and for at least one.
fn holds_for_half(later: &[Stamp], test: impl Fn(Duration) -> bool) -> bool {
    let all = times_in_file(later).count();
    let passing = times_in_file(later).filter(|&time| test(time)).count();
    passing > 0 && 2 * passing >= all
}

#[cfg(test)]
mod tests {
    use super::*;

    const NO_TIME: i64 = -1;
    const NEXT_FILE: i64 = -2;

    /// When each packet is due and how many outliers there were. All times are milliseconds.
    fn play(mut timeline: Timeline, times: &[i64]) -> (Vec<u128>, u64) {
        let mut stamps = Vec::new();
        for file in times.split(|&time| time == NEXT_FILE) {
            for (index, &millis) in file.iter().enumerate() {
                let time = u64::try_from(millis).ok().map(Duration::from_millis);
                stamps.push(Stamp { time, starts_file: index == 0 });
            }
        }
        let mut dues = Vec::new();
        for (index, &stamp) in stamps.iter().enumerate() {
            let rest = &stamps[index + 1..];
            let later = &rest[..rest.len().min(LOOKAHEAD)];
            timeline = timeline.with(stamp, later, later.len() == rest.len());
            dues.push(timeline.due.as_millis());
        }
        (dues, timeline.outliers)
    }

    #[test]
    fn an_outlier_costs_no_more_than_its_neighbours_gaps() {
        let cases: [(&[i64], &[u128], u64); 11] = [
            (
                &[100_000, 100_100, 0, 0, 0, 0, 100_200, 100_300],
                &[0, 100, 100, 100, 100, 100, 200, 300],
                1,
            ),
            (&[5000, 5000, 900_000], &[0; 3], 1),
            (&[100_000, 100_100, 0, 100_200], &[0, 100, 100, 200], 1),
            (&[100_000, 100_100, 900_000, 100_200], &[0, 100, 100, 200], 1),
            (&[100_000, 100_100, 100_900, 100_200], &[0, 100, 100, 200], 0),
            (&[100_000, 0, 0, 0, 100_100, 100_200, 100_300], &[0, 0, 0, 0, 100, 200, 300], 3),
            (&[100_000, 900_000, 900_001, 100_100], &[0, 0, 0, 100], 2),
            (&[5000, 5000, 0, 5000, 5000], &[0; 5], 1),
            (&[0, 100_000, 100_100, 100_200], &[0, 0, 100, 200], 1),
            (&[900_000, 100_000, 100_100], &[0, 0, 100], 0),
            (&[100_000, 100_100, 900_000, NEXT_FILE, 5, 6], &[0, 100, 100, 100, 101], 1),
        ];
        for (times, dues, outliers) in cases {
            assert_eq!(
                play(Timeline::new(1.0, None), times),
                (dues.to_vec(), outliers),
                "{times:?}"
            );
        }
    }

    /// As from a slow pipe.
    #[test]
    fn an_early_outlier_costs_nothing_even_with_no_later_stamp_to_compare() {
        let mut timeline = Timeline::new(1.0, None);
        for millis in [100_000, 100_100, 0, 100_200] {
            let stamp = Stamp { time: Some(Duration::from_millis(millis)), starts_file: false };
            timeline = timeline.with(stamp, &[], false);
        }
        assert_eq!(timeline.due.as_millis(), 200);
    }

    #[test]
    fn true_gaps_survive_disorder_new_clocks_and_loops() {
        let cases: [(&[i64], &[u128]); 7] = [
            (
                &[0, 5000, 10_000, 15_000, 0, 5000, 10_000, 15_000],
                &[0, 5000, 10_000, 15_000, 15_000, 20_000, 25_000, 30_000],
            ),
            (&[NO_TIME, 5000, 5010, 5005, 5020, 5030, NO_TIME], &[0, 0, 10, 10, 20, 30, 30]),
            (&[5000, 5010, 7, 9, 12], &[0, 10, 10, 12, 15]),
            (&[5000, 5010, NEXT_FILE, 5000, 5010, NEXT_FILE, 9000], &[0, 10, 10, 20, 20]),
            (&[0, 1, 900_000, 900_001], &[0, 1, 900_000, 900_001]),
            (&[0, 120_000, 240_000], &[0, 120_000, 240_000]),
            (&[0, 30_000, 30_001, 60_000], &[0, 30_000, 30_001, 60_000]),
        ];
        for (times, dues) in cases {
            assert_eq!(play(Timeline::new(1.0, None), times), (dues.to_vec(), 0), "{times:?}");
        }
    }

    #[test]
    fn speed_divides_each_gap_and_the_limit_applies_after_it() {
        let play = |speed, most: Option<u64>| {
            play(Timeline::new(speed, most.map(Duration::from_millis)), &[0, 100, 1100, 1200]).0
        };
        assert_eq!(play(4.0, None), [0, 25, 275, 300]);
        assert_eq!(play(0.5, Some(300)), [0, 200, 500, 700]);
        assert_eq!(play(1e-300, Some(1)), [0, 1, 2, 3]);
    }
}
