//! The table and the chart that the manual shows.

use xskit::executor::Wait;
use xskit_lab::chart::{self, Axis, LinePanel, Series};
use xskit_lab::results::{self, table};

use crate::servers::Contestant;
use crate::{ECHO_RATE, Figures, RATES};

/// The index of the table's rate in [`RATES`].
const TABLE_RATE: usize = 2;

/// One contestant's medians.
pub struct Summary {
    pub name: &'static str,
    pub contestant: Contestant,
    pub paced: [Figures; RATES.len()],
    /// `None` if it cannot send.
    pub answers: Option<Answers>,
}

pub struct Answers {
    /// In microseconds, for one question at a time.
    pub round_trip: f64,
    /// The nanoseconds of CPU for each echo under load.
    pub cost: f64,
    /// Over that of the executor at its defaults.
    pub cost_ratio: f64,
}

fn row(summary: &Summary) -> String {
    let Figures { cpu, all_cpu, p50, p99, .. } = summary.paced[TABLE_RATE];
    let answers = match summary.answers {
        Some(Answers { round_trip, cost, cost_ratio }) => {
            format!("{round_trip:.0} | {cost:.0} | {cost_ratio:.2}")
        }
        None => " | | ".to_owned(),
    };
    format!("{} | {cpu:.0}% | {all_cpu:.0}% | {p50:.0} | {p99:.0} | {answers}", summary.name)
}

/// The other contestants' lines would lie on top of these.
fn is_drawn(contestant: Contestant) -> bool {
    match contestant {
        Contestant::Executor(wait) => wait != Wait::BusyPoll,
        Contestant::Deferred | Contestant::AfPacket | Contestant::KernelSocket => true,
        Contestant::Tokio { coalesces } => !coalesces,
        Contestant::Blocking | Contestant::UdpSocket { .. } => false,
    }
}

fn draw(summaries: &[Summary]) -> String {
    let drawn: Vec<_> = summaries.iter().filter(|summary| is_drawn(summary.contestant)).collect();
    let mut series = Vec::new();
    for summary in &drawn {
        let is_peer = matches!(summary.contestant, Contestant::AfPacket | Contestant::KernelSocket);
        series.push(Series { name: summary.name.to_owned(), is_ours: !is_peer });
    }
    let thousands = RATES.map(|rate| rate as f64 / 1e3);
    let panel = |title: &str, y, figure: fn(&Figures) -> f64| {
        let mut lines = Vec::new();
        for summary in &drawn {
            lines.push(thousands.into_iter().zip(summary.paced.iter().map(figure)).collect());
        }
        LinePanel { title: title.to_owned(), y, lines }
    };
    let panels = [
        panel("Receiver's CPU, % of a core", Axis::Linear(100.0), |figures| figures.cpu),
        panel("Median latency, µs", Axis::Logarithmic(1000.0), |figures| figures.p50),
    ];
    let x = Axis::Logarithmic(thousands[RATES.len() - 1]);
    chart::lines(&series, x, "thousands of packets a second", &panels, panels.len())
}

pub fn save(summaries: &[Summary]) {
    let heading = format!(
        "At {} kpps | Receiver's CPU | With the sender's system calls | Median latency, µs \
         | 99th percentile | Round trip with no load, µs | An echo at {} kpps, ns | ÷ Coalesce",
        RATES[TABLE_RATE] / 1000,
        ECHO_RATE / 1000
    );
    let rows: Vec<_> = summaries.iter().map(row).collect();
    results::save("waiting.md", &table(&heading, &rows));
    results::save("waiting.svg", &draw(summaries));
}
