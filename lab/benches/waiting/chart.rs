//! CPU and latency against the rate, as an SVG with three panels.

use crate::{Figures, RATES};

// The layout, in pixels.
const PANEL: usize = 280;
const LEFT: usize = 50;
const STEP: usize = 65;
const TOP: f64 = 40.0;
const HEIGHT: f64 = 240.0;
const LEGEND: usize = 170;
const BOTTOM: f64 = TOP + HEIGHT;

const COLOURS: [&str; 13] = [
    "#c8501e", "#7a2a08", "#1f77b4", "#2ca02c", "#9467bd", "#c5b0d5", "#f0a070", "#17becf",
    "#0b6b75", "#bcbd22", "#6b6b10", "#000000", "#8796a5",
];

struct Panel {
    title: &'static str,
    figure: fn(&Figures) -> f64,
    /// The marks on its axis, evenly spaced.
    marks: [f64; 5],
    /// Where a value is on that axis, from 0 to 1.
    place: fn(f64) -> f64,
}

const DECADES: [f64; 5] = [1.0, 10.0, 100.0, 1000.0, 10_000.0];
const PANELS: [Panel; 3] = [
    Panel {
        title: "Server's CPU, % of a core",
        figure: |figures| figures.cpu,
        marks: [0.0, 25.0, 50.0, 75.0, 100.0],
        place: |cpu| cpu / 100.0,
    },
    Panel {
        title: "Latency, p50, µs",
        figure: |figures| figures.p50,
        marks: DECADES,
        place: |time| time.log10() / 4.0,
    },
    Panel {
        title: "Latency, p99, µs",
        figure: |figures| figures.p99,
        marks: DECADES,
        place: |time| time.log10() / 4.0,
    },
];

/// The peers' lines are dashed.
fn stroke(index: usize) -> String {
    let dashes = if index >= COLOURS.len() - 2 { "5 3" } else { "none" };
    format!("fill='none' stroke='{}' stroke-width='2' stroke-dasharray='{dashes}'", COLOURS[index])
}

/// A contestant's name, and its figures at each rate.
pub type Line<'a> = (&'a str, [Figures; RATES.len()]);

fn draw_panel(index: usize, panel: &Panel, lines: &[Line<'_>]) -> String {
    let x_of = |rate_index: usize| index * PANEL + LEFT + rate_index * STEP;
    let y_of = |value| (BOTTOM - HEIGHT * (panel.place)(value).clamp(0.0, 1.0)).round();
    let left = x_of(0);
    let right = x_of(RATES.len() - 1);
    let mut svg = format!("<text x='{left}' y='22' font-weight='bold'>{}</text>\n", panel.title);
    for mark in panel.marks {
        let y = y_of(mark);
        svg += &format!(
            "<path d='M{left} {y}H{right}' stroke='#ddd'/>\
             <text x='{}' y='{}' text-anchor='end'>{mark}</text>\n",
            left - 6,
            y + 4.0
        );
    }
    for (rate_index, rate) in RATES.iter().enumerate() {
        svg += &format!(
            "<text x='{}' y='{}' text-anchor='middle'>{} kpps</text>\n",
            x_of(rate_index),
            BOTTOM + 20.0,
            rate / 1000
        );
    }
    for (number, (_, at_each_rate)) in lines.iter().enumerate() {
        let mut points = String::new();
        for (rate_index, figures) in at_each_rate.iter().enumerate() {
            points += &format!("{},{} ", x_of(rate_index), y_of((panel.figure)(figures)));
        }
        svg += &format!("<polyline points='{points}' {}/>\n", stroke(number));
    }
    svg
}

pub fn draw(lines: &[Line<'_>]) -> String {
    let width = PANELS.len() * PANEL + LEGEND;
    let height = BOTTOM + 45.0;
    let mut svg = format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='{width}' height='{height}' \
         font-family='sans-serif' font-size='12'>\n<rect width='{width}' height='{height}' fill='white'/>\n"
    );
    for (index, panel) in PANELS.iter().enumerate() {
        svg += &draw_panel(index, panel, lines);
    }
    for (number, (name, _)) in lines.iter().enumerate() {
        let x = PANELS.len() * PANEL - 10;
        let y = TOP as usize + number * 19;
        svg += &format!(
            "<path d='M{x} {y}h22' {}/><text x='{}' y='{}'>{name}</text>\n",
            stroke(number),
            x + 28,
            y + 4
        );
    }
    svg + "</svg>\n"
}
