//! Loss and latency against the rate, as an SVG image.

use plotters::coord::Shift;
use plotters::prelude::*;

use super::output::{micros, pps_text};
use super::search::Rates;
use super::tally::Latency;
use super::trial::Trial;
use crate::support::error::Result;
use crate::support::report::escape_text;

const SIZE: (u32, u32) = (820, 640);
const FONT: &str = "sans-serif";
const RUST: RGBColor = RGBColor(200, 80, 30);
const NAVY: RGBColor = RGBColor(30, 90, 160);
const SLATE: RGBColor = RGBColor(135, 150, 165);
const GRID: RGBColor = RGBColor(230, 232, 235);

type Panel<'a> = DrawingArea<SVGBackend<'a>, Shift>;

/// The axis of rates that both panels have.
struct RateAxis {
    unit: &'static str,
    pps_per_unit: f64,
    end: f64,
}

impl RateAxis {
    fn new(rates: &Rates, trials: &[&Trial]) -> Self {
        let highest =
            trials.iter().map(|trial| trial.sent_pps()).fold(rates.pdr.pps().max(1.0), f64::max);
        let (unit, pps_per_unit) = match highest {
            ..1e4 => ("packets a second", 1.0),
            ..2e6 => ("thousands of packets a second", 1e3),
            _ => ("millions of packets a second", 1e6),
        };
        Self { unit, pps_per_unit, end: highest / pps_per_unit * 1.04 }
    }

    fn of(&self, trial: &Trial) -> f64 {
        trial.sent_pps() / self.pps_per_unit
    }
}

/// A number with no more digits than it needs.
fn label(value: &f64) -> String {
    ((value * 1e4).round() / 1e4).to_string()
}

/// `trials` are the points, in any order.
pub fn draw(title: &str, rates: &Rates, mut trials: Vec<&Trial>) -> Result<String> {
    trials.sort_by(|one, other| one.sent_pps().total_cmp(&other.sent_pps()));
    let axis = RateAxis::new(rates, &trials);
    let mut svg = String::new();
    let image = SVGBackend::with_string(&mut svg, SIZE).into_drawing_area();
    image.fill(&WHITE)?;
    let body = image.margin(12, 0, 0, 0).titled(&escape_text(title), (FONT, 22))?;
    let (upper, lower) = body.split_vertically(SIZE.1 * 2 / 5);
    draw_loss(&upper, &axis, rates, &trials)?;
    draw_latency(&lower, &axis, &trials)?;
    image.present()?;
    drop((image, body, upper, lower));
    Ok(svg)
}

fn frame<'a, 'b>(panel: &'a Panel<'b>) -> ChartBuilder<'a, 'a, SVGBackend<'b>> {
    let mut builder = ChartBuilder::on(panel);
    builder.margin(12).margin_right(24).x_label_area_size(44).y_label_area_size(72);
    builder
}

fn draw_loss(panel: &Panel<'_>, axis: &RateAxis, rates: &Rates, trials: &[&Trial]) -> Result<()> {
    let points: Vec<_> =
        trials.iter().map(|trial| (axis.of(trial), trial.loss() * 100.0)).collect();
    let top = points.iter().map(|&(_, loss)| loss).fold(1.0, f64::max) * 1.1;
    let mut chart = frame(panel).build_cartesian_2d(0.0..axis.end, 0.0..top)?;
    let mut mesh = chart.configure_mesh();
    mesh.max_light_lines(0).bold_line_style(GRID).label_style((FONT, 15)).y_labels(6);
    mesh.x_label_formatter(&label).y_label_formatter(&label).y_desc("lost, %").draw()?;

    for (name, found, colour) in [("0.5% loss", &rates.pdr, SLATE), ("no loss", &rates.ndr, NAVY)] {
        let Some(trial) = &found.trial else { continue };
        let line = [(axis.of(trial), 0.0), (axis.of(trial), top)];
        let series =
            chart.draw_series(DashedLineSeries::new(line, 6, 4, colour.stroke_width(2)))?;
        series.label(format!("{name} up to {}", pps_text(found.pps())));
        series.legend(move |point| legend_line(point, colour));
    }
    chart.draw_series(LineSeries::new(points, RUST.filled().stroke_width(2)).point_size(3))?;
    let mut legend = chart.configure_series_labels();
    legend.position(SeriesLabelPosition::UpperLeft).label_font((FONT, 15)).draw()?;
    Ok(())
}

fn draw_latency(panel: &Panel<'_>, axis: &RateAxis, trials: &[&Trial]) -> Result<()> {
    let mut points: Vec<(f64, Latency)> = Vec::new();
    for trial in trials {
        points.extend(trial.latency.map(|latency| (axis.of(trial), latency)));
    }
    // Whole powers of ten, with room above for the legend.
    let lowest = points.iter().map(|(_, latency)| micros(latency.p50)).fold(1e6, f64::min);
    let highest = points.iter().map(|(_, latency)| micros(latency.max)).fold(lowest, f64::max);
    let bottom = 10_f64.powf(lowest.max(0.1).log10().floor());
    let top = 10_f64.powf((highest * 4.0).max(1.0).log10().ceil());
    let mut chart = frame(panel).build_cartesian_2d(0.0..axis.end, (bottom..top).log_scale())?;
    let mut mesh = chart.configure_mesh();
    mesh.max_light_lines(0).bold_line_style(GRID).label_style((FONT, 15));
    mesh.x_label_formatter(&label).y_label_formatter(&label);
    mesh.x_desc(format!("sent, {}", axis.unit)).y_desc("latency, µs").draw()?;

    for (index, (name, colour)) in
        [("max", SLATE), ("p99", RUST), ("p50", NAVY)].into_iter().enumerate()
    {
        let line = points
            .iter()
            .map(|&(rate, Latency { p50, p99, max })| (rate, micros([max, p99, p50][index])));
        let line = LineSeries::new(line, colour.filled().stroke_width(2)).point_size(3);
        chart.draw_series(line)?.label(name).legend(move |point| legend_line(point, colour));
    }
    let mut legend = chart.configure_series_labels();
    legend.position(SeriesLabelPosition::UpperLeft).label_font((FONT, 15)).draw()?;
    Ok(())
}

fn legend_line((x, y): (i32, i32), colour: RGBColor) -> PathElement<(i32, i32)> {
    PathElement::new([(x, y), (x + 20, y)], colour.stroke_width(2))
}
