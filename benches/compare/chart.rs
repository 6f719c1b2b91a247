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
        let (y, width) = ((row + 2) * ROW, (rate / highest * LONGEST_BAR) as usize);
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

pub fn draw(outcomes: &[Outcome]) -> Option<String> {
    let base: Vec<_> =
        outcomes.iter().filter(|outcome| outcome.case.group == Group::Peers).collect();
    let rates_of = |outcome: &&Outcome| {
        (0..outcome.turns.len())
            .map(|index| outcome.median(index, |turn| turn.mpps_per_core))
            .collect()
    };
    let rates: Vec<Vec<f64>> = base.iter().map(rates_of).collect();
    let highest = rates.iter().flatten().copied().reduce(f64::max)?;
    let panel_height = (rates.iter().map(Vec::len).max()? + 2) * ROW;
    let (width, height) = (2 * PANEL_WIDTH, base.len().div_ceil(2) * panel_height);
    let mut svg = format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='{width}' height='{height}' \
         font-family='sans-serif' font-size='12'>\n\
         <rect width='{width}' height='{height}' fill='white'/>\n"
    );
    for (index, (outcome, rates)) in base.iter().zip(&rates).enumerate() {
        let (x, y) = (index % 2 * PANEL_WIDTH, index / 2 * panel_height);
        svg += &format!("<g transform='translate({x} {y})'>\n");
        svg += &panel(outcome, rates, highest);
        svg += "</g>\n";
    }
    Some(svg + "</svg>\n")
}
