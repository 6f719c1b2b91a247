//! How a contestant and the NAPI threads share their one core.
//!
//! Under a flood at equal priority, the threads spend the core on packets that the contestant has no time
//! to take. There are two cures, and which one works depends on the contestant, so each tries both.

use anyhow::Result;

use crate::turn::Figures;

/// The range of loads that is searched, in Mpps.
const LEAST_LOAD: f64 = 0.1;
const MOST_LOAD: f64 = 3.2;
/// This many halvings of the range's logarithm find the load to within 3%.
const SEARCH_STEPS: usize = 7;
/// If this share of a load gets through, the search tries a higher one. A little beyond such a
/// load, the threads leave the contestant no time at all.
const MOSTLY_DELIVERED: f64 = 0.95;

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

/// What the trials found.
pub struct Choice {
    pub balance: Balance,
    /// Whether its load is paced because a higher one was too much.
    pub holds_back: bool,
}

/// The balance with which `trial` gives the highest rate.
pub fn best(mut trial: impl FnMut(Balance) -> Result<Figures>) -> Result<Choice> {
    let mut rates = Vec::new();
    for balance in [Balance::Equal, Balance::ContestantFirst] {
        rates.push((balance, trial(balance)?.mpps));
    }
    let mut low = LEAST_LOAD;
    let mut high = MOST_LOAD;
    for _ in 0..SEARCH_STEPS {
        let mpps = (low * high).sqrt();
        let balance = Balance::KernelFirst { mpps };
        let figures = trial(balance)?;
        if figures.delivered >= MOSTLY_DELIVERED {
            low = mpps;
            rates.push((balance, figures.mpps));
        } else {
            high = mpps;
        }
    }
    let (best, _) = rates.into_iter().max_by(|(_, one), (_, other)| one.total_cmp(other)).unwrap();
    Ok(Choice { balance: best, holds_back: best.mpps().is_some() && high < MOST_LOAD })
}
