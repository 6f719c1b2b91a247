//! Medians over the rounds, as Markdown tables.

use std::collections::BTreeMap;

use crate::cases::{Case, Group, TARGETS, Target};
use crate::turn::Figures;
use crate::turns::median;

/// With this share of the load getting through, more load would have given a higher rate.
const KEEPS_UP: f64 = 0.97;

pub struct Outcome {
    pub case: Case,
    /// For each entrant, its figures by round.
    pub turns: Vec<BTreeMap<usize, Figures>>,
}

impl Outcome {
    pub fn median(&self, entrant: usize, figure: impl Fn(&Figures) -> f64) -> f64 {
        median(self.turns[entrant].values().map(figure))
    }

    /// The quartiles of one entrant's figure over another's in the same round.
    fn ratio(&self, over: usize, under: usize, figure: fn(&Figures) -> f64) -> [f64; 3] {
        let rounds = self.turns[over]
            .iter()
            .filter_map(|(round, turn)| Some((turn, self.turns[under].get(round)?)));
        let mut ratios: Vec<_> = rounds.map(|(over, under)| figure(over) / figure(under)).collect();
        ratios.sort_by(f64::total_cmp);
        let quarter = ratios.len() / 4;
        [quarter, ratios.len() / 2, ratios.len() - 1 - quarter].map(|index| ratios[index])
    }

    fn rate_ratio(&self, over: usize, under: usize) -> String {
        let [low, middle, high] = self.ratio(over, under, |turn| turn.mpps);
        format!("{middle:.2} ({low:.2} to {high:.2})")
    }

    fn rates(&self, entrant: usize) -> String {
        let mpps = self.median(entrant, |turn| turn.mpps);
        format!("{mpps:.2} | {:.2}", self.median(entrant, |turn| turn.mpps_per_core))
    }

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

fn target_rows(outcome: &Outcome) -> Vec<String> {
    let targets = TARGETS.iter().filter(|target| target.workload == outcome.case.job.workload);
    let index = |wanted| outcome.case.entrants.iter().position(|(entrant, _)| *entrant == wanted);
    let row = |&Target { ours, peer, per_core, least, .. }: &Target| {
        let (label, figure): (_, fn(&Figures) -> f64) = if per_core {
            ("per core", |turn| turn.mpps_per_core)
        } else {
            ("rate", |turn| turn.mpps)
        };
        let [low, middle, high] = outcome.ratio(index(ours)?, index(peer)?, figure);
        Some(format!(
            "{} | {} ÷ {} | {label} | {middle:.2} ({low:.2} to {high:.2}) | {least:.2} | {}",
            outcome.workload(),
            ours.name,
            peer.name,
            if middle >= least { "met" } else { "**missed**" }
        ))
    };
    targets.filter_map(row).collect()
}

fn peer_rows(outcome: &Outcome) -> Vec<String> {
    let row = |index: usize| {
        format!(
            "{} | {} | {} | {:.2} | {:.2} | {} | {}",
            if index == 0 { outcome.workload() } else { "" },
            outcome.case.entrants[index].0.name,
            outcome.rates(index),
            outcome.median(index, |turn| turn.own_cores),
            outcome.ratio(0, index, |turn| turn.mpps)[1],
            outcome.limit(index),
            outcome.turns[index].len()
        )
    };
    (0..outcome.turns.len()).map(row).collect()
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
        outcome.ratio(1, 0, |turn| turn.mpps_per_core)[1]
    )]
}

/// Each table that has rows, with the name of its file.
pub fn tables(outcomes: &[Outcome]) -> Vec<(&'static str, String)> {
    let table = |name, group, heading: &str, rows: fn(&Outcome) -> Vec<String>| {
        let of_group = outcomes.iter().filter(|outcome| outcome.case.group == group);
        let rows: Vec<_> = of_group.flat_map(rows).map(|row| format!("| {row} |\n")).collect();
        let rule = "|---".repeat(heading.split('|').count());
        (!rows.is_empty()).then(|| (name, format!("| {heading} |\n{rule}|\n{}", rows.concat())))
    };
    let targets = "Workload | Contestants | Of | Ratio | Target | Result";
    let peers =
        "Workload | Contestant | Mpps | Per core | Own cores | xskit ÷ it | Limited by | Rounds";
    let axes =
        "Change | Workload | xskit Mpps | Per core | C Mpps | Per core | xskit ÷ C | xskit's limit";
    let tuning = "Change | In | Workload | Rate, with ÷ without | Per core, with ÷ without";
    let tables = [
        table("targets.md", Group::Peers, targets, target_rows),
        table("peers.md", Group::Peers, peers, peer_rows),
        table("far-xdp.md", Group::FarXdp, peers, peer_rows),
        table("axes.md", Group::Axes, axes, axis_rows),
        table("tuning.md", Group::Tuning, tuning, tuning_rows),
    ];
    tables.into_iter().flatten().collect()
}
