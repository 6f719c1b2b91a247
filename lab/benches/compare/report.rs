//! Medians over the rounds, as Markdown tables.

use std::collections::BTreeMap;
use std::fmt;

use xskit_lab::median;

use crate::cases::{Case, Entrant, Group, HEADLINES};
use crate::turn::Figures;

/// With this share of the load getting through, more load would have given a higher rate.
const KEEPS_UP: f64 = 0.97;

pub struct Outcome {
    pub case: Case,
    /// For each entrant, its figures by round.
    pub turns: Vec<BTreeMap<usize, Figures>>,
}

/// The quartiles of a ratio over the rounds.
struct Ratio {
    low: f64,
    median: f64,
    high: f64,
}

impl fmt::Display for Ratio {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{:.2} ({:.2} to {:.2})", self.median, self.low, self.high)
    }
}

impl Outcome {
    pub fn median(&self, entrant: usize, figure: impl Fn(&Figures) -> f64) -> f64 {
        median(self.turns[entrant].values().map(figure))
    }

    /// One entrant's figure over another's in the same round.
    fn ratio(&self, over: usize, under: usize, figure: fn(&Figures) -> f64) -> Ratio {
        let mut ratios = Vec::new();
        for (round, turn) in &self.turns[over] {
            if let Some(other_turn) = self.turns[under].get(round) {
                ratios.push(figure(turn) / figure(other_turn));
            }
        }
        ratios.sort_by(f64::total_cmp);
        let quarter = ratios.len() / 4;
        Ratio {
            low: ratios[quarter],
            median: ratios[ratios.len() / 2],
            high: ratios[ratios.len() - 1 - quarter],
        }
    }

    fn rate_ratio(&self, over: usize, under: usize) -> Ratio {
        self.ratio(over, under, |turn| turn.mpps)
    }

    fn per_core_ratio(&self, over: usize, under: usize) -> Ratio {
        self.ratio(over, under, |turn| turn.mpps_per_core)
    }

    fn index_of(&self, wanted: Entrant) -> usize {
        let index = self.case.entrants.iter().position(|(entrant, _)| *entrant == wanted);
        index.expect("the base case has every entrant that a headline names")
    }

    fn rates(&self, entrant: usize) -> String {
        let mpps = self.median(entrant, |turn| turn.mpps);
        format!("{mpps:.2} | {:.2}", self.median(entrant, |turn| turn.mpps_per_core))
    }

    /// What kept the entrant's rate from being higher.
    fn limit(&self, entrant: usize) -> String {
        match self.median(entrant, |turn| turn.delivered.unwrap_or(0.0)) {
            0.0 => "itself".to_owned(),
            KEEPS_UP.. => "generator".to_owned(),
            share => format!("itself: loses {:.0}%", (1.0 - share) * 100.0),
        }
    }

    fn workload(&self) -> &'static str {
        self.case.job.workload.name()
    }
}

fn headline_rows(outcome: &Outcome) -> Vec<String> {
    let mut rows = Vec::new();
    for headline in &HEADLINES {
        if headline.workload != outcome.case.job.workload {
            continue;
        }
        let ours = outcome.index_of(headline.ours);
        let peer = outcome.index_of(headline.peer);
        let ratio = if headline.per_core {
            outcome.per_core_ratio(ours, peer)
        } else {
            outcome.rate_ratio(ours, peer)
        };
        rows.push(format!(
            "{} | {} ÷ {} | {} | {ratio}",
            outcome.workload(),
            headline.ours.name,
            headline.peer.name,
            if headline.per_core { "per core" } else { "rate" },
        ));
    }
    rows
}

fn peer_rows(outcome: &Outcome) -> Vec<String> {
    let mut rows = Vec::new();
    for (index, (entrant, _)) in outcome.case.entrants.iter().enumerate() {
        rows.push(format!(
            "{} | {} | {} | {:.2} | {:.2} | {} | {}",
            if index == 0 { outcome.workload() } else { "" },
            entrant.name,
            outcome.rates(index),
            outcome.median(index, |turn| turn.own_cores),
            outcome.rate_ratio(0, index).median,
            outcome.limit(index),
            outcome.turns[index].len()
        ));
    }
    rows
}

fn axis_rows(outcome: &Outcome) -> Vec<String> {
    vec![format!(
        "{} | {} | {} | {} | {} | {}",
        outcome.case.change,
        outcome.workload(),
        outcome.rates(0),
        outcome.rates(1),
        outcome.rate_ratio(0, 1),
        outcome.limit(0)
    )]
}

fn tuning_rows(outcome: &Outcome) -> Vec<String> {
    vec![format!(
        "{} | {} | {} | {} | {:.2}",
        outcome.case.change,
        outcome.case.entrants[0].0.name,
        outcome.workload(),
        outcome.rate_ratio(1, 0),
        outcome.per_core_ratio(1, 0).median
    )]
}

/// Each table that has rows, with the name of its file.
pub fn tables(outcomes: &[Outcome]) -> Vec<(&'static str, String)> {
    let mut tables = Vec::new();
    let mut add_table = |name, group, heading: &str, rows_of: fn(&Outcome) -> Vec<String>| {
        let mut body = String::new();
        for outcome in outcomes.iter().filter(|outcome| outcome.case.group == group) {
            for row in rows_of(outcome) {
                body += &format!("| {row} |\n");
            }
        }
        if !body.is_empty() {
            let rule = "|---".repeat(heading.split('|').count());
            tables.push((name, format!("| {heading} |\n{rule}|\n{body}")));
        }
    };
    let ratios = "Workload | Contestants | Of | Ratio";
    let peers =
        "Workload | Contestant | Mpps | Per core | Own cores | xskit ÷ it | Limited by | Rounds";
    let axes =
        "Change | Workload | xskit Mpps | Per core | C Mpps | Per core | xskit ÷ C | xskit's limit";
    let tuning = "Change | In | Workload | Rate, with ÷ without | Per core, with ÷ without";
    add_table("ratios.md", Group::Peers, ratios, headline_rows);
    add_table("peers.md", Group::Peers, peers, peer_rows);
    add_table("far-xdp.md", Group::FarXdp, peers, peer_rows);
    add_table("axes.md", Group::Axes, axes, axis_rows);
    add_table("tuning.md", Group::Tuning, tuning, tuning_rows);
    tables
}
