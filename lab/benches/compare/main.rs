//! xskit beside its peers, in turns on one link. Needs root and the built peers: run it through
//! `scripts/bench`.
//!
//! Start with `cases.rs`, which says who runs what. `turn.rs` measures one contestant on the link of
//! `rig.rs`, under the generator of `load.rs`, and `balance.rs` keeps it from being overloaded. Each
//! contestant is a process (`contestant.rs`), and ours is this program again (`ours.rs`). `report.rs`
//! prints the results, and `page.rs` picks those for the manual.

mod balance;
mod capture;
mod cases;
mod contestant;
mod load;
mod ours;
mod page;
mod report;
mod rig;
mod turn;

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
    /// Runs only the cases whose name contains one of these, such as `peers/txpush`
    #[arg(long, value_name = "TEXT", default_value = "", value_delimiter = ',')]
    only: Vec<String>,
    /// Rounds for each case
    #[arg(long, value_name = "N", default_value_t = 9, value_parser = clap::value_parser!(u16).range(1..))]
    rounds: u16,
    /// How long each turn is measured
    #[arg(long, value_name = "MS", default_value_t = 200, value_parser = clap::value_parser!(u64).range(10..=60_000))]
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
    let rounds = usize::from(args.rounds);
    let window = Duration::from_millis(args.window);
    let mut turns = vec![Vec::new(); case.entrants.len()];
    let mut order: Vec<_> = (0..case.entrants.len()).collect();
    for _ in 0..rounds {
        // In a new order each time, so that nobody always follows the same neighbour.
        fastrand::shuffle(&mut order);
        for &index in &order {
            let entrant = &case.entrants[index];
            let figures = turn::take(rig, &case.job, entrant, window)
                .with_context(|| format!("{} in {}", entrant.name, case.name()))?;
            turns[index].push(figures);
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
        let is_wanted = args.only.iter().any(|text| case.name().contains(text));
        if is_wanted && rig.suits(&case) {
            eprintln!("{}", case.name());
            outcomes.push(run_case(&rig, case, args)?);
        }
    }
    ensure!(!outcomes.is_empty(), "no case matches --only and the link's number of queues");

    report::print(&outcomes);
    page::save(&outcomes);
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
