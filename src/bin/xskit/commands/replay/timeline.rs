//! From recorded times to times since the first packet, which never go back.

use std::time::Duration;

/// How many later stamps have a say in whether one is a stray.
pub const WITNESSES: usize = 8;
/// Stamps that go back by up to this much are packets out of order. A larger step back is a stray, or a
/// new clock, as where two files were joined.
const DISORDER: Duration = Duration::from_secs(1);
/// A file's first and last stamps have witnesses on one side only. They are strays if they would hold the
/// replay up for longer than this, and for [`EDGE_RATIO`] times the gaps beside them.
const EDGE_WAIT: Duration = Duration::from_secs(60);
const EDGE_RATIO: u32 = 100;

#[derive(Clone, Copy, Debug)]
pub struct Stamp {
    pub time: Option<Duration>,
    /// It follows the packet before it at once.
    pub starts_file: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Timeline {
    speed: f64,
    max_gap: Option<Duration>,
    /// The file's highest stamp so far, strays aside.
    latest: Option<Duration>,
    /// The same before the last step back, in case the file returns to that clock.
    abandoned: Option<Duration>,
    /// The file's longest gap so far, as recorded.
    longest_gap: Duration,
    /// When the last packet is due.
    pub due: Duration,
    /// The stamps that were over [`DISORDER`] out of place.
    pub strays: u64,
}

impl Timeline {
    pub fn new(speed: f64, max_gap: Option<Duration>) -> Self {
        let (latest, abandoned, longest_gap, due, strays) = Default::default();
        Self { speed, max_gap, latest, abandoned, longest_gap, due, strays }
    }

    /// The timeline with `stamp` added. `later` are the next ones, and `is_all` if they are the last.
    pub fn with(mut self, stamp: Stamp, later: &[Stamp], is_all: bool) -> Self {
        if stamp.starts_file {
            (self.latest, self.abandoned, self.longest_gap) = Default::default();
        }
        let Some(time) = stamp.time else { return self };
        let latest = *self.latest.get_or_insert(time);
        let witnesses = || later.iter().take_while(|it| !it.starts_file).filter_map(|it| it.time);
        let distance = time.abs_diff(latest);
        let is_stray = if time > latest {
            half_agree(witnesses().map(|it| (latest..time).contains(&it)))
        } else {
            distance <= DISORDER
                || half_agree(witnesses().map(|it| it.saturating_add(DISORDER) >= latest))
        };
        if is_stray {
            self.strays += u64::from(distance > DISORDER);
            return self;
        }
        self.latest = Some(time);
        let mut gap = time.saturating_sub(latest);
        if time < latest {
            self.abandoned = self.abandoned.max(Some(latest));
        } else if let Some(old) =
            self.abandoned.take_if(|old| time.saturating_add(DISORDER) >= *old)
            && gap > self.longest_gap
        {
            (gap, self.strays) = (time.saturating_sub(old.max(latest)), self.strays + 1);
        }
        let wait =
            Duration::try_from_secs_f64(gap.as_secs_f64() / self.speed).unwrap_or(Duration::MAX);
        let beside_first = witnesses().max().filter(|_| self.longest_gap.is_zero());
        let is_last = later.first().map_or(is_all, |next| next.starts_file);
        let beside_edge =
            beside_first.map(|it| it.saturating_sub(time)).or(is_last.then_some(self.longest_gap));
        let is_out_of_scale = beside_edge.is_some_and(|beside| gap / EDGE_RATIO > beside);
        if is_out_of_scale && wait > EDGE_WAIT && self.max_gap.is_none() {
            self.strays += 1;
            return self;
        }
        self.longest_gap = self.longest_gap.max(gap);
        self.due = self.due.saturating_add(wait.min(self.max_gap.unwrap_or(wait)));
        self
    }
}

fn half_agree(votes: impl Iterator<Item = bool>) -> bool {
    let (all, ayes) = votes.fold((0, 0), |(all, ayes), aye| (all + 1, ayes + u32::from(aye)));
    ayes > 0 && 2 * ayes >= all
}

#[cfg(test)]
mod tests {
    use super::*;

    const NO_TIME: i64 = -1;
    const NEXT_FILE: i64 = -2;

    /// When each packet is due and how many strays there were. All times are milliseconds.
    fn play(mut timeline: Timeline, times: &[i64]) -> (Vec<u128>, u64) {
        let before = [NEXT_FILE].iter().chain(times);
        let stamps: Vec<_> = before
            .zip(times)
            .filter(|&(_, &time)| time != NEXT_FILE)
            .map(|(&before, &time)| Stamp {
                time: u64::try_from(time).ok().map(Duration::from_millis),
                starts_file: before == NEXT_FILE,
            })
            .collect();
        let dues = (1..=stamps.len()).map(|next| {
            let later = &stamps[next..stamps.len().min(next + WITNESSES)];
            timeline = timeline.with(stamps[next - 1], later, next + WITNESSES >= stamps.len());
            timeline.due.as_millis()
        });
        (dues.collect(), timeline.strays)
    }

    #[test]
    fn a_stray_stamp_costs_no_more_than_its_neighbours_gaps() {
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
        for (times, dues, strays) in cases {
            assert_eq!(play(Timeline::new(1.0, None), times), (dues.to_vec(), strays), "{times:?}");
        }
    }

    /// As from a slow pipe.
    #[test]
    fn nor_does_an_early_one_that_has_no_witnesses_yet() {
        let stamps = [100_000, 100_100, 0, 100_200]
            .map(|it| Stamp { time: Some(Duration::from_millis(it)), starts_file: false });
        let timeline = stamps
            .into_iter()
            .fold(Timeline::new(1.0, None), |it, stamp| it.with(stamp, &[], false));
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
