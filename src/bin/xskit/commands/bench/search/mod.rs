//! Finding the highest rates that a device keeps up with, as RFC 2544 and MLRsearch do.
//!
//! Short trials narrow the rate down, and long ones confirm it. Every trial counts towards both goals. A rate
//! fails only if it fails twice, since any machine stalls now and then.
//! The second trial is sent more evenly, in case the tester's own stall caused a burst.

use std::time::Duration;

use super::trial::{CatchUp, Load, Trial};
use crate::support::error::Result;

/// The loss that the no-drop rate and the partial-drop rate allow.
const NDR_LOSS: f64 = 0.0;
const PDR_LOSS: f64 = 0.005;
/// The search ends when a rate that fails is this much above one that passes.
const WIDTH: f64 = 0.01;
const TRIES: usize = 2;
/// No stall explains a loss as high as this, so one trial is enough.
const GROSS_LOSS: f64 = 0.25;
/// A device's delay may grow by this share of a trial's time before that counts as loss.
const STEADY_GROWTH: f64 = 0.002;
/// A trial that passes with less than this share of its rate does not prove that rate.
const FULL_RATE: f64 = 0.99;
/// A short trial at the lowest rate should have this many packets, so that it can show a small loss.
const FEWEST_PACKETS: f64 = 2000.0;
/// No trial starts that would end later than this, unless the user has asked for long trials.
const BUDGET: Duration = Duration::from_secs(45);

/// The highest rate that met a goal.
#[derive(Debug, Default)]
pub struct Found {
    /// `None` if no rate did.
    pub trial: Option<Trial>,
    /// Whether long trials have narrowed it down. Otherwise the time ran out.
    pub is_settled: bool,
    /// In what ways the tester kept the search from finding a higher rate.
    pub tester_limits: Vec<String>,
}

impl Found {
    /// The rate that was really sent, and not the one that was asked for.
    pub fn pps(&self) -> f64 {
        self.trial.as_ref().map_or(0.0, Trial::sent_pps)
    }
}

#[derive(Debug)]
pub struct Rates {
    pub ndr: Found,
    pub pdr: Found,
    /// The ends of the range that was searched.
    pub lowest_pps: f64,
    pub highest_pps: f64,
}

#[derive(Clone, Copy)]
struct Goal {
    loss: f64,
    duration: Duration,
}

#[derive(PartialEq)]
enum Verdict {
    Passed,
    Failed,
    Open,
}

/// The lowest rate that has failed, and the highest below it that has passed.
struct Bounds {
    lower: Option<f64>,
    upper: Option<f64>,
}

/// The last guess is mostly close, so the steps away from it start small, and then grow.
struct Steps(f64);

impl Steps {
    fn next_factor(&mut self) -> f64 {
        let factor = 1.0 + self.0;
        self.0 *= 3.0;
        factor
    }
}

struct Search<'a> {
    /// It gives `None` to end the search.
    measure: &'a mut dyn FnMut(Load) -> Result<Option<Trial>>,
    /// Each with its rate.
    trials: Vec<(f64, Trial)>,
    /// The rate of a sender that goes as fast as it can, or else the user's limit.
    top: f64,
    limit: Option<f64>,
    floor: f64,
    spent: Duration,
    is_interrupted: bool,
}

/// The share of a trial's packets that the device could not keep up with. A queue that grew all the time
/// would have overflowed in a longer trial.
fn excess(trial: &Trial) -> f64 {
    let growth = trial.queue_growth.as_secs_f64() / (0.9 * trial.send_time.as_secs_f64());
    trial.loss() + (growth - STEADY_GROWTH).max(0.0)
}

impl Goal {
    fn is_met_by(self, trial: &Trial) -> bool {
        // Nobody knows what the device would have done with these.
        let unknown = (trial.tester_dropped + trial.refused) as f64 / trial.sent as f64;
        trial.received > 0 && excess(trial) + unknown <= self.loss
    }

    fn is_long_enough(self, trial: &Trial) -> bool {
        trial.load.duration >= Some(self.duration)
    }
}

/// Searches up to `limit`, with final trials of `duration`. It gives `None` if the first trial is interrupted.
/// Each trial must have sent something.
pub fn search(
    limit: Option<f64>,
    duration: Duration,
    measure: &mut dyn FnMut(Load) -> Result<Option<Trial>>,
) -> Result<Option<Rates>> {
    let short = duration / 6;
    let load = Load { catch_up: CatchUp::Quickly, ..Load::lasting(short, limit) };
    let Some(first) = measure(load)? else { return Ok(None) };
    let top = limit.unwrap_or(first.sent_pps());
    let forwarded = first.received_pps().max(1.0);
    let telling = (FEWEST_PACKETS / short.as_secs_f64()).min(forwarded / 2.0);
    let mut search = Search {
        measure,
        top,
        limit,
        floor: (forwarded / 100.0).max(telling).min(top),
        spent: first.whole_time,
        trials: vec![(top, first)],
        is_interrupted: false,
    };

    let budget = BUDGET.max(duration.saturating_mul(15));
    let goal = |loss, duration| Goal { loss, duration };
    search.narrow(goal(PDR_LOSS, short), top, budget / 4)?;
    search.narrow(goal(NDR_LOSS, short), top, budget / 2)?;
    let ndr_is_settled = search.confirm(goal(NDR_LOSS, duration), short, budget / 5 * 4)?;
    let pdr_is_settled = search.confirm(goal(PDR_LOSS, duration), short, budget)?;

    let ndr = search.found(goal(NDR_LOSS, duration), short, ndr_is_settled);
    let mut pdr = search.found(goal(PDR_LOSS, duration), short, pdr_is_settled);
    if pdr.pps() < ndr.pps() {
        pdr.trial.clone_from(&ndr.trial);
    }
    Ok(Some(Rates { ndr, pdr, lowest_pps: search.floor, highest_pps: top }))
}

impl Search<'_> {
    /// Narrows the rate down for `goal`, from what the `short` trials found.
    fn confirm(&mut self, goal: Goal, short: Duration, deadline: Duration) -> Result<bool> {
        let start = self.bounds(Goal { duration: short, ..goal }).lower;
        self.narrow(goal, start.unwrap_or(self.floor), deadline)
    }

    /// Runs trials, first at `rate`, until the bounds meet. False means that the time ran out.
    fn narrow(&mut self, goal: Goal, mut rate: f64, deadline: Duration) -> Result<bool> {
        let mut down = Steps(WIDTH);
        let mut up = Steps(WIDTH);
        loop {
            while self.verdict(rate, goal) == Verdict::Open {
                if self.is_interrupted || self.spent.saturating_add(goal.duration) > deadline {
                    return Ok(false);
                }
                self.run_trial(rate, goal)?;
            }
            let Some(next) = self.next_rate(goal, &mut down, &mut up) else { return Ok(true) };
            rate = next;
        }
    }

    /// `None` once the bounds have met.
    fn next_rate(&self, goal: Goal, down: &mut Steps, up: &mut Steps) -> Option<f64> {
        let Bounds { lower, upper } = self.bounds(goal);
        match (lower, upper) {
            (Some(lower), None) if lower >= self.top => None,
            (_, None) => Some(self.top),
            (Some(lower), Some(upper)) if upper <= lower * (1.0 + WIDTH * 1.001) => None,
            (Some(lower), Some(upper)) => {
                Some((lower * up.next_factor()).min((lower * upper).sqrt()))
            }
            (None, Some(upper)) if upper <= self.floor => None,
            (None, Some(upper)) => {
                // What an overloaded device forwards is a good guess at what it can take.
                let forwarded = self.trials_at(upper).map(Trial::received_pps).fold(0.0, f64::max);
                Some((upper / down.next_factor()).min(forwarded).max(self.floor))
            }
        }
    }

    fn run_trial(&mut self, rate: f64, goal: Goal) -> Result<()> {
        let pps = if rate >= self.top { self.limit } else { Some(rate) };
        // A device that passes in spite of bursts has passed, but it must not fail because of them.
        let is_failure = |trial: &Trial| goal.is_long_enough(trial) && !goal.is_met_by(trial);
        let is_retry = self.trials_at(rate).any(is_failure);
        let catch_up = if is_retry { CatchUp::Barely } else { CatchUp::Quickly };
        match (self.measure)(Load { catch_up, ..Load::lasting(goal.duration, pps) })? {
            Some(trial) => {
                self.spent += trial.whole_time;
                self.trials.push((rate, trial));
            }
            None => self.is_interrupted = true,
        }
        Ok(())
    }

    fn trials_at(&self, rate: f64) -> impl Iterator<Item = &Trial> {
        self.trials.iter().filter(move |(tried, _)| *tried == rate).map(|(_, trial)| trial)
    }

    /// The trials at `rate` that are long enough for `goal`, or else the short ones. A short trial cannot prove a
    /// rate, but it can rule one out.
    fn telling_trials(&self, rate: f64, goal: Goal) -> Vec<&Trial> {
        let long: Vec<_> =
            self.trials_at(rate).filter(|trial| goal.is_long_enough(trial)).collect();
        if long.is_empty() { self.trials_at(rate).collect() } else { long }
    }

    fn verdict(&self, rate: f64, goal: Goal) -> Verdict {
        let trials = self.telling_trials(rate, goal);
        let is_long_enough = trials.iter().any(|trial| goal.is_long_enough(trial));
        let is_tried_out = trials.len() >= TRIES;
        let has_failed = trials.iter().any(|trial| !goal.is_met_by(trial));
        let has_proof = trials
            .iter()
            .any(|trial| goal.is_met_by(trial) && trial.sent_pps() >= rate * FULL_RATE);
        // A sender that cannot reach the rate has shown all that it can, once it has tried twice.
        if has_proof || (is_tried_out && !has_failed) {
            return if is_long_enough { Verdict::Passed } else { Verdict::Open };
        }
        if is_tried_out || trials.iter().any(|trial| trial.loss() >= GROSS_LOSS) {
            Verdict::Failed
        } else {
            Verdict::Open
        }
    }

    fn bounds(&self, goal: Goal) -> Bounds {
        let rates = || self.trials.iter().map(|&(rate, _)| rate);
        let failed = rates().filter(|&rate| self.verdict(rate, goal) == Verdict::Failed);
        let upper = failed.reduce(f64::min);
        let below = rates().filter(|&rate| upper.is_none_or(|upper| rate < upper));
        let passed = below.filter(|&rate| self.verdict(rate, goal) == Verdict::Passed);
        Bounds { lower: passed.reduce(f64::max), upper }
    }

    /// If the time ran out before a long trial passed, a `short` one has to do.
    fn found(&self, goal: Goal, short: Duration, is_settled: bool) -> Found {
        let upper = self.bounds(goal).upper;
        let mut best = self.fastest_pass(goal, upper);
        if best.is_none() && !is_settled {
            best = self.fastest_pass(Goal { duration: short, ..goal }, upper);
        }
        // If the device was not at fault in a trial at the rate that failed, the tester was.
        let at_upper = upper.map(|upper| self.telling_trials(upper, goal)).unwrap_or_default();
        let blameless = at_upper.into_iter().find(|trial| excess(trial) <= goal.loss);
        let tester_limits = blameless.or(best).map(Trial::tester_limits).unwrap_or_default();
        Found { trial: best.cloned(), is_settled, tester_limits }
    }

    fn fastest_pass(&self, goal: Goal, upper: Option<f64>) -> Option<&Trial> {
        let below = self.trials.iter().filter(|(rate, _)| upper.is_none_or(|upper| *rate < upper));
        let trials = below.map(|(_, trial)| trial);
        let passes = trials.filter(|trial| goal.is_long_enough(trial) && goal.is_met_by(trial));
        passes.max_by(|one, other| one.sent_pps().total_cmp(&other.sent_pps()))
    }
}

#[cfg(test)]
mod tests;
