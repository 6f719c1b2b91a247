//! How a contestant and the NAPI threads share their one core.
//!
//! Under a flood at equal priority, the threads spend the core on packets that the contestant has no time
//! to take. There are two cures, and which one works depends on the contestant, so each tries both.

use std::fmt;

use anyhow::Result;
use xskit_lab::median_by;

use crate::turn::Figures;

/// The range of loads that is searched, in Mpps.
const LEAST_LOAD: f64 = 0.1;
const MOST_LOAD: f64 = 3.2;
/// This many halvings of the range's logarithm find the load to within 6%.
const SEARCH_STEPS: usize = 6;
/// If this share of a load gets through, the search tries a higher one.
const MOSTLY_DELIVERED: f64 = 0.9;

#[derive(Clone, Copy, PartialEq)]
pub enum Balance {
    /// A flood, with the scheduler's defaults.
    Equal,
    /// A flood, of which the threads take more only when the contestant waits. The rest is dropped on the
    /// generator's core, as a NIC would drop it. A contestant that spins starves the threads.
    ContestantFirst,
    /// The threads interrupt the contestant, as softirqs would, and the load leaves time for both.
    KernelFirst { mpps: f64 },
}

impl Balance {
    /// The nice value of the NAPI threads.
    pub fn nice(self) -> i32 {
        match self {
            Self::Equal => 0,
            Self::ContestantFirst => 19,
            Self::KernelFirst { .. } => -20,
        }
    }

    /// The generator's rate, unless it floods.
    pub fn mpps(self) -> Option<f64> {
        match self {
            Self::KernelFirst { mpps } => Some(mpps),
            Self::Equal | Self::ContestantFirst => None,
        }
    }
}

impl fmt::Display for Balance {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Equal => write!(formatter, "equal"),
            Self::ContestantFirst => write!(formatter, "contestant first"),
            Self::KernelFirst { mpps } => write!(formatter, "kernel first, at {mpps:.2}"),
        }
    }
}

/// The balance with the highest median rate over `trials` calls of `turn`. These turns are not reported,
/// so choosing the best of them flatters nobody.
pub fn best(trials: usize, turn: impl Fn(Balance) -> Result<Figures>) -> Result<Balance> {
    let mut best = Balance::Equal;
    let mut best_mpps = 0.0;
    // Gives the share of the load that got through.
    let mut try_out = |balance| -> Result<f64> {
        let turns = (0..trials).map(|_| turn(balance)).collect::<Result<Vec<_>>>()?;
        let mpps = median_by(&turns, |turn| turn.mpps);
        eprint!(" [{balance}: {mpps:.2}]");
        if mpps > best_mpps {
            best = balance;
            best_mpps = mpps;
        }
        Ok(median_by(&turns, |turn| turn.delivered))
    };
    try_out(Balance::Equal)?;
    try_out(Balance::ContestantFirst)?;
    let mut low = LEAST_LOAD;
    let mut high = MOST_LOAD;
    for _ in 0..SEARCH_STEPS {
        let mpps = (low * high).sqrt();
        if try_out(Balance::KernelFirst { mpps })? >= MOSTLY_DELIVERED {
            low = mpps;
        } else {
            high = mpps;
        }
    }
    eprintln!();
    Ok(best)
}
