//! The base case as an SVG bar chart, with a panel for each workload.

use crate::cases::{Group, Program};
use crate::report::Outcome;

const PANEL_WIDTH: usize = 400;
const LABEL_WIDTH: usize = 125;
const LONGEST_BAR: f64 = 225.0;
const ROW: usize = 20;

fn panel(outcome: &Outcome, rates: &[f64], highest: f64) -> String {
    let title = outcome.case.job.workload.name();
    let mut svg = format!(
        "<text x='10' y='{ROW}' font-weight='bold'>{title}, Mpps for each busy core</text>\n"
    );
    for (row, ((entrant, _), rate)) in outcome.case.entrants.iter().zip(rates).enumerate() {
        let y = (row + 2) * ROW;
        let width = (rate / highest * LONGEST_BAR) as usize;
        let colour = if entrant.program == Program::Xskit { "#c8501e" } else { "#8796a5" };
        svg += &format!(
            "<text x='{}' y='{y}' text-anchor='end'>{}</text>\
             <rect x='{LABEL_WIDTH}' y='{}' width='{width}' height='14' fill='{colour}'/>\
             <text x='{}' y='{y}'>{rate:.2}</text>\n",
            LABEL_WIDTH - 6,
            entrant.name,
            y - 11,
            LABEL_WIDTH + width + 5,
        );
    }
    svg
}

fn rates_per_core(outcome: &Outcome) -> Vec<f64> {
    let entrants = 0..outcome.turns.len();
    entrants.map(|entrant| outcome.median(entrant, |turn| turn.mpps_per_core)).collect()
}

/// There is no chart unless a base case was run.
pub fn draw(outcomes: &[Outcome]) -> Option<String> {
    let base: Vec<_> =
        outcomes.iter().filter(|outcome| outcome.case.group == Group::Peers).collect();
    let rates: Vec<_> = base.iter().map(|outcome| rates_per_core(outcome)).collect();
    let highest = rates.iter().flatten().copied().reduce(f64::max)?;
    let panel_height = (rates.iter().map(Vec::len).max()? + 2) * ROW;
    let width = 2 * PANEL_WIDTH;
    let height = base.len().div_ceil(2) * panel_height;
    let mut svg = format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='{width}' height='{height}' \
         font-family='sans-serif' font-size='12'>\n\
         <rect width='{width}' height='{height}' fill='white'/>\n"
    );
    for (index, (outcome, rates)) in base.iter().zip(&rates).enumerate() {
        let x = index % 2 * PANEL_WIDTH;
        let y = index / 2 * panel_height;
        svg += &format!("<g transform='translate({x} {y})'>\n");
        svg += &panel(outcome, rates, highest);
        svg += "</g>\n";
    }
    Some(svg + "</svg>\n")
}
