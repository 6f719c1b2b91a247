//! CPU and latency against the rate, as an SVG with three panels.

use crate::{Figures, RATES};

const PANEL: usize = 280;
const LEFT: usize = 50;
const STEP: usize = 65;
const TOP: f64 = 40.0;
const HEIGHT: f64 = 240.0;
const LEGEND: usize = 170;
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
        figure: |it| it.cpu,
        marks: [0.0, 25.0, 50.0, 75.0, 100.0],
        place: |cpu| cpu / 100.0,
    },
    Panel {
        title: "Latency, p50, µs",
        figure: |it| it.latency[0],
        marks: DECADES,
        place: |time| time.log10() / 4.0,
    },
    Panel {
        title: "Latency, p99, µs",
        figure: |it| it.latency[1],
        marks: DECADES,
        place: |time| time.log10() / 4.0,
    },
];

/// The peers' lines are dashed.
fn stroke(index: usize) -> String {
    let dashes = if index >= COLOURS.len() - 2 { "5 3" } else { "none" };
    format!("fill='none' stroke='{}' stroke-width='2' stroke-dasharray='{dashes}'", COLOURS[index])
}

pub fn draw(lines: &[(&str, [Figures; RATES.len()])]) -> String {
    let (width, bottom) = (PANELS.len() * PANEL + LEGEND, TOP + HEIGHT);
    let mut svg = format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='{width}' height='{0}' \
         font-family='sans-serif' font-size='12'>\n<rect width='{width}' height='{0}' fill='white'/>\n",
        bottom + 45.0
    );
    for (index, panel) in PANELS.iter().enumerate() {
        let x = |rate: usize| index * PANEL + LEFT + rate * STEP;
        let y = |value| (bottom - HEIGHT * (panel.place)(value).clamp(0.0, 1.0)).round();
        svg += &format!("<text x='{}' y='22' font-weight='bold'>{}</text>\n", x(0), panel.title);
        for mark in panel.marks {
            let (left, right, y) = (x(0), x(RATES.len() - 1), y(mark));
            svg += &format!(
                "<path d='M{left} {y}H{right}' stroke='#ddd'/>\
                 <text x='{}' y='{}' text-anchor='end'>{mark}</text>\n",
                left - 6,
                y + 4.0
            );
        }
        for (at, rate) in RATES.iter().enumerate() {
            let (x, y, rate) = (x(at), bottom + 20.0, rate / 1000);
            svg += &format!("<text x='{x}' y='{y}' text-anchor='middle'>{rate} kpps</text>\n");
        }
        for (number, (_, figures)) in lines.iter().enumerate() {
            let point = |(at, figures)| format!("{},{} ", x(at), y((panel.figure)(figures)));
            let points: String = figures.iter().enumerate().map(point).collect();
            svg += &format!("<polyline points='{points}' {}/>\n", stroke(number));
        }
    }
    for (number, (name, _)) in lines.iter().enumerate() {
        let (x, y) = (PANELS.len() * PANEL - 10, TOP as usize + number * 19);
        svg += &format!(
            "<path d='M{x} {y}h22' {}/><text x='{}' y='{}'>{name}</text>\n",
            stroke(number),
            x + 28,
            y + 4
        );
    }
    svg + "</svg>\n"
}
