//! Medians over the rounds, as Markdown tables.

use std::fmt;

use xskit_lab::median_by;
use xskit_lab::results::table;

use crate::cases::{Case, Entrant, Group};
use crate::turn::Figures;

/// With this share of the load getting through, more load would have given a higher rate.
const KEEPS_UP: f64 = 0.97;
/// A contestant with less of a core in use than this is not short of CPU.
const SATURATED: f64 = 0.9;
/// This share of disturbed turns hardly moves a median.
const FEW_TURNS: f64 = 0.05;

pub struct Outcome {
    pub case: Case,
    /// For each entrant, its figures by round.
    pub turns: Vec<Vec<Figures>>,
}

/// The quartiles of a ratio over the rounds.
pub struct Ratio {
    low: f64,
    pub median: f64,
    high: f64,
}

impl fmt::Display for Ratio {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{:.2} ({:.2} to {:.2})", self.median, self.low, self.high)
    }
}

impl Outcome {
    pub fn median(&self, entrant: usize, figure: impl Fn(&Figures) -> f64) -> f64 {
        median_by(&self.turns[entrant], figure)
    }

    /// One entrant's figure over another's in the same round.
    fn ratio(&self, over: usize, under: usize, figure: fn(&Figures) -> f64) -> Ratio {
        let mut ratios = Vec::new();
        for (turn, other_turn) in self.turns[over].iter().zip(&self.turns[under]) {
            ratios.push(figure(turn) / figure(other_turn));
        }
        ratios.sort_by(f64::total_cmp);
        let quarter = ratios.len() / 4;
        Ratio {
            low: ratios[quarter],
            median: ratios[ratios.len() / 2],
            high: ratios[ratios.len() - 1 - quarter],
        }
    }

    pub fn rate_ratio(&self, over: usize, under: usize) -> Ratio {
        self.ratio(over, under, |turn| turn.mpps)
    }

    pub fn index_of(&self, wanted: Entrant) -> usize {
        let index = self.case.entrants.iter().position(|&entrant| entrant == wanted);
        index.expect("the case has this entrant")
    }

    /// The first entrant's median, scaled by this entrant's median ratio to it. Where a machine flips
    /// between two speeds, the entrants' own medians would fall on either by chance.
    fn scaled(&self, entrant: usize, figure: fn(&Figures) -> f64) -> f64 {
        self.median(0, figure) / self.ratio(0, entrant, figure).median
    }

    pub fn mpps(&self, entrant: usize) -> f64 {
        self.scaled(entrant, |turn| turn.mpps)
    }

    fn rates(&self, entrant: usize) -> String {
        format!("{:.2} | {:.2}", self.mpps(entrant), self.scaled(entrant, Figures::mpps_per_core))
    }

    /// What kept the entrant's rate from being higher.
    pub fn limit(&self, entrant: usize) -> &'static str {
        let share_of_all = |turn: &Figures| if turn.is_paced { 0.0 } else { turn.delivered };
        if self.median(entrant, share_of_all) >= KEEPS_UP {
            "generator"
        } else if self.median(entrant, |turn| turn.cores) < SATURATED {
            "waiting"
        } else {
            "CPU"
        }
    }

    fn workload(&self) -> &'static str {
        self.case.job.workload.name()
    }
}

fn peer_rows(outcome: &Outcome) -> Vec<String> {
    let mut rows = Vec::new();
    for (index, entrant) in outcome.case.entrants.iter().enumerate() {
        rows.push(format!(
            "{} | {} | {} | {:.2} | {:.2} | {} | {}",
            if index == 0 { outcome.workload() } else { "" },
            entrant.name,
            outcome.rates(index),
            outcome.median(index, |turn| turn.cores),
            outcome.median(index, |turn| turn.own_cores),
            outcome.rate_ratio(0, index),
            outcome.limit(index),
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
        outcome.case.entrants[0].name,
        outcome.workload(),
        outcome.rate_ratio(1, 0),
        outcome.ratio(1, 0, Figures::mpps_per_core).median
    )]
}

/// A paragraph that warns of turns which other programs disturbed. It is empty if there were hardly any.
pub fn disturbance<'a>(outcomes: impl IntoIterator<Item = &'a Outcome>) -> String {
    let turns: Vec<_> = outcomes.into_iter().flat_map(|outcome| &outcome.turns).flatten().collect();
    let disturbed = turns.iter().filter(|turn| turn.disturbed).count();
    if disturbed as f64 <= FEW_TURNS * turns.len() as f64 {
        return String::new();
    }
    format!("\n**Other programs disturbed {disturbed} of these {} turns.**\n", turns.len())
}

/// Prints each table that has rows.
pub fn print(outcomes: &[Outcome]) {
    let print_table = |group, heading: &str, rows_of: fn(&Outcome) -> Vec<String>| {
        let in_group = outcomes.iter().filter(|outcome| outcome.case.group == group);
        let rows: Vec<_> = in_group.flat_map(rows_of).collect();
        if !rows.is_empty() {
            println!("{}", table(heading, &rows));
        }
    };
    let peers =
        "Workload | Contestant | Mpps | Per core | Cores | Own cores | xskit ÷ it | Limited by";
    let axes =
        "Change | Workload | xskit Mpps | Per core | C Mpps | Per core | xskit ÷ C | xskit's limit";
    let tuning = "Change | In | Workload | Rate, with ÷ without | Per core, with ÷ without";
    print_table(Group::Peers, peers, peer_rows);
    print_table(Group::FarXdp, peers, peer_rows);
    print_table(Group::Axes, axes, axis_rows);
    print_table(Group::Tuning, tuning, tuning_rows);
    print!("{}", disturbance(outcomes));
}
