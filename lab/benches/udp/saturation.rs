//! Echo servers under a rising load, each on one core with all of the kernel's receive work.

use std::time::Duration;

use xskit_lab::chart::{self, Axis, LinePanel, Series};
use xskit_lab::median_by;
use xskit_lab::results::{self, table};

use crate::echo::{self, LOAD};
use crate::load::{Clients, Figures, Load};
use crate::rig::Serve;
use crate::{c_peer, smoltcp_echo};

/// Queries a second.
const RATES: [u64; 13] = [
    10_000, 50_000, 100_000, 150_000, 200_000, 250_000, 300_000, 350_000, 400_000, 500_000,
    600_000, 700_000, 800_000,
];
/// The index in [`RATES`] at which the table gives the CPU time.
const TABLE_RATE: usize = 2;
const PHASE: Duration = Duration::from_millis(150);
/// With this share of the queries answered, a server keeps up.
const KEEPS_UP: f64 = 0.97;

struct Contestant {
    name: &'static str,
    is_ours: bool,
    serve: Serve,
}

const CONTESTANTS: [Contestant; 7] = [
    Contestant {
        name: "recvmmsg, napping",
        is_ours: false,
        serve: |control| c_peer::serve(control, "udp"),
    },
    Contestant {
        name: "io_uring, napping",
        is_ours: false,
        serve: |control| c_peer::serve(control, "io_uring"),
    },
    Contestant { name: "tokio's socket", is_ours: false, serve: echo::TOKIO.serve },
    Contestant { name: "xskit, batches", is_ours: true, serve: echo::BATCHES.serve },
    Contestant { name: "xskit, single calls", is_ours: true, serve: echo::SINGLY.serve },
    Contestant {
        name: "smoltcp on a port",
        is_ours: true,
        serve: |control| smoltcp_echo::serve(control, false),
    },
    Contestant {
        name: "smoltcp, napping",
        is_ours: true,
        serve: |control| smoltcp_echo::serve(control, true),
    },
];

/// One server's figures at each of [`RATES`].
type Sweep = Vec<Figures>;

/// A sweep for each contestant in each round, under one setting of the link.
struct Outcome {
    setting: &'static str,
    rounds: Vec<[Sweep; CONTESTANTS.len()]>,
}

fn percent_of_core(figures: &Figures) -> f64 {
    100.0 * figures.rate / figures.all
}

fn thousands_answered(figures: &Figures) -> f64 {
    figures.rate / 1e3
}

/// The most answers a second at any load. Overload can lower them again.
fn peak(sweep: &Sweep) -> f64 {
    sweep.iter().map(thousands_answered).fold(0.0, f64::max)
}

impl Outcome {
    fn median_at(&self, contestant: usize, rate: usize, figure: fn(&Figures) -> f64) -> f64 {
        median_by(&self.rounds, |round| figure(&round[contestant][rate]))
    }

    fn keeps_up(&self, contestant: usize, rate: usize) -> bool {
        self.median_at(contestant, rate, |figures| figures.share) >= KEEPS_UP
    }

    fn median_peak(&self, contestant: usize) -> f64 {
        median_by(&self.rounds, |round| peak(&round[contestant]))
    }

    /// The server on the kernel's stack that has the highest peak.
    fn best_peer(&self) -> usize {
        let peers = (0..CONTESTANTS.len()).filter(|&index| !CONTESTANTS[index].is_ours);
        let best =
            peers.max_by(|&one, &other| self.median_peak(one).total_cmp(&self.median_peak(other)));
        best.expect("there is a peer")
    }

    fn cells(&self, contestant: usize) -> String {
        let mut cpu = format!("{:.0}%", self.median_at(contestant, TABLE_RATE, percent_of_core));
        if !self.keeps_up(contestant, TABLE_RATE) {
            cpu += " (loses some)";
        }
        let mut most = format!("{:.0}", self.median_peak(contestant));
        if self.keeps_up(contestant, RATES.len() - 1) {
            most += " (generator)";
        }
        let peer = self.best_peer();
        let ratio = median_by(&self.rounds, |round| peak(&round[contestant]) / peak(&round[peer]));
        format!("{cpu} | {most} | {ratio:.2}")
    }

    fn panel(&self, title: &str, y: Axis, figure: fn(&Figures) -> f64) -> LinePanel {
        let mut lines = Vec::new();
        for contestant in 0..CONTESTANTS.len() {
            let mut points = Vec::new();
            for (index, rate) in RATES.into_iter().enumerate() {
                points.push((rate as f64 / 1e3, self.median_at(contestant, index, figure)));
            }
            lines.push(points);
        }
        LinePanel { title: format!("{title}: {}", self.setting), y, lines }
    }
}

fn draw(outcomes: &[Outcome]) -> String {
    let mut highest: f64 = 0.0;
    for outcome in outcomes {
        for contestant in 0..CONTESTANTS.len() {
            highest = highest.max(outcome.median_peak(contestant));
        }
    }
    let mut panels = Vec::new();
    for outcome in outcomes {
        panels.push(outcome.panel("CPU, % of the core", Axis::Linear(100.0), percent_of_core));
    }
    for outcome in outcomes {
        panels.push(outcome.panel("Thousands answered", Axis::Linear(highest), thousands_answered));
    }
    let series = CONTESTANTS
        .map(|contestant| Series { name: contestant.name.to_owned(), is_ours: contestant.is_ours });
    let x = Axis::Linear(RATES[RATES.len() - 1] as f64 / 1e3);
    chart::lines(&series, x, "thousands of queries a second", &panels, outcomes.len())
}

pub fn run(rounds: usize, core: usize) {
    let load = Load { phase: PHASE, ..LOAD };
    let mut plain = Outcome { setting: "default interrupts", rounds: Vec::new() };
    let mut deferred = Outcome { setting: "deferred interrupts", rounds: Vec::new() };
    let sweep = |serve, defers| {
        let mut clients = Clients::new(&load);
        clients.receive_on(core);
        if defers {
            clients.defer_interrupts();
        }
        clients.turn(serve, core, &load, &RATES)
    };
    for _ in 0..rounds {
        plain.rounds.push(CONTESTANTS.map(|contestant| sweep(contestant.serve, false)));
        deferred.rounds.push(CONTESTANTS.map(|contestant| sweep(contestant.serve, true)));
    }

    let heading = format!(
        "Server | CPU at {} kpps | Peak, kpps | ÷ the kernel's best | Deferred: CPU | Peak | ÷ the kernel's best",
        RATES[TABLE_RATE] / 1000
    );
    let mut rows = Vec::new();
    for (index, contestant) in CONTESTANTS.iter().enumerate() {
        rows.push(format!(
            "{} | {} | {}",
            contestant.name,
            plain.cells(index),
            deferred.cells(index)
        ));
    }
    let table = table(&heading, &rows);
    print!("{table}");
    results::save("udp-echo.md", &table);
    results::save("udp-echo.svg", &draw(&[plain, deferred]));
}
