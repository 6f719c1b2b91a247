//! xskit beside its peers, in turns on one link. Needs root and the built peers: run it through
//! `scripts/bench`.
//!
//! Start with `cases.rs`, which says who runs what. `turn.rs` measures one contestant on the link of
//! `rig.rs`, under the generator of `load.rs`. Each contestant is a process (`contestant.rs`), and ours
//! is this program again (`ours.rs`). `report.rs` and `chart.rs` show the results.

mod capture;
mod cases;
mod chart;
mod contestant;
mod load;
mod ours;
mod report;
mod rig;
mod turn;

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::Parser;

use cases::Case;
use report::Outcome;
use rig::Rig;

#[derive(Parser)]
struct Args {
    /// The directory with the built peers
    #[arg(long, value_name = "DIR")]
    peers: Option<PathBuf>,
    /// Writes each table and the chart to a file of its own here
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Runs only the cases whose name contains this, such as `peers/txpush`
    #[arg(long, value_name = "TEXT", default_value = "")]
    only: String,
    /// Rounds for every case, in place of its own number
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
    rounds: Option<u16>,
    /// How long each turn is measured
    #[arg(long, value_name = "MS", default_value_t = 150, value_parser = clap::value_parser!(u64).range(10..=60_000))]
    window: u64,
    /// The NIC under test, in a named network namespace; without it a private veth pair is used
    #[arg(long, value_name = "NAMESPACE/NIC", requires = "far")]
    near: Option<String>,
    /// The NIC at the other end of its cable, which makes the load and counts
    #[arg(long, value_name = "NAMESPACE/NIC", requires = "near")]
    far: Option<String>,
    /// Acts as xskit's contestant
    #[arg(long, hide = true)]
    contestant: bool,
    /// Passed by `cargo bench`
    #[arg(long, hide = true)]
    bench: bool,
}

fn run_case(rig: &Rig, case: Case, args: &Args) -> Result<Outcome> {
    let mut rounds = Vec::new();
    for (_, usual_rounds) in &case.entrants {
        rounds.push(args.rounds.map_or(*usual_rounds, usize::from));
    }
    let window = Duration::from_millis(args.window);
    let mut turns = vec![BTreeMap::new(); rounds.len()];
    let most = rounds.iter().copied().max().unwrap_or(0);
    for round in 0..most {
        // Few rounds are spread evenly among the many, so that one bad spell cannot take them all.
        let is_due = |&index: &usize| round * rounds[index] % most < rounds[index];
        // In a new order each time, so that nobody always follows the same neighbour.
        let mut order: Vec<_> = (0..rounds.len()).filter(is_due).collect();
        fastrand::shuffle(&mut order);
        for index in order {
            let (entrant, _) = &case.entrants[index];
            let figures = turn::take(rig, &case.job, entrant, window)
                .with_context(|| format!("{} in {}", entrant.name, case.name()))?;
            turns[index].insert(round, figures);
        }
    }
    Ok(Outcome { case, turns })
}

fn run(args: &Args) -> Result<()> {
    if args.contestant {
        return ours::run();
    }
    let Some(peers) = &args.peers else {
        eprintln!("SKIPPED the comparison: run it through scripts/bench");
        return Ok(());
    };
    let rig = Rig::new(peers, args.near.as_deref().zip(args.far.as_deref()))?;
    let mut outcomes = Vec::new();
    for case in cases::all() {
        if case.name().contains(&args.only) && rig.suits(&case) {
            eprintln!("{}", case.name());
            outcomes.push(run_case(&rig, case, args)?);
        }
    }
    ensure!(!outcomes.is_empty(), "no case matches --only and the link's number of queues");

    let mut files = report::tables(&outcomes);
    for (_, table) in &files {
        println!("{table}");
    }
    if let Some(chart) = chart::draw(&outcomes) {
        files.push(("performance.svg", chart));
    }
    if let Some(directory) = &args.out {
        for (name, text) in &files {
            fs::write(directory.join(name), text)?;
        }
    }
    Ok(())
}

fn main() -> ExitCode {
    match run(&Args::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("compare: {error:#}");
            ExitCode::FAILURE
        }
    }
}
