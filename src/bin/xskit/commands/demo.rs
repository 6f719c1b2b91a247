//! `xskit demo`: rxdrop, txpush and l2fwd on a veth pair that vanishes with the process.

use std::time::Duration;

use clap::{Args, Parser};
use xskit::testing::{Generator, Traffic, VethPair};
use xskit::umem::SingleBuffer;

use super::txpush::PushArgs;
use super::{l2fwd, rxdrop, txpush};
use crate::support::args::ReceiveArgs;
use crate::support::error::Result;
use crate::support::interrupt::Interrupt;
use crate::support::report::{self, RunSummary};
use crate::support::traffic::TrafficArgs;

pub const EXAMPLES: &str = "\
Examples:
  xskit demo
  xskit demo --json";

const SECONDS_EACH: &str = "2.5";
/// The generator is stopped sooner; this only bounds it.
const LOAD_LIMIT: Duration = Duration::from_secs(10);

#[derive(Debug, Args)]
pub struct DemoArgs {
    /// Print one JSON object a line instead of text
    #[arg(long)]
    json: bool,
}

// Parsing a command line is how the demo gets each flag's default.
#[derive(Parser)]
struct Defaults {
    #[command(flatten)]
    args: ReceiveArgs,
}

pub fn run(&DemoArgs { json }: &DemoArgs, interrupt: &Interrupt) -> Result<()> {
    let veth = VethPair::builder().ipv4(false).build()?;
    let _inside = veth.near().namespace().enter()?;
    let command_line = ["demo", "-i", veth.near().name(), "--duration", SECONDS_EACH];
    let args = Defaults::try_parse_from(command_line)?.args;
    let push = PushArgs { run: args.run.clone(), pps: None, packets: TrafficArgs::default() };
    let load = Traffic::default().first();
    report::note(format_args!(
        "64-byte packets over a private veth pair. One generator thread feeds rxdrop and l2fwd, \
         and limits their rates."
    ));

    let start_load = || Generator::start(veth.far(), &load, u64::MAX, LOAD_LIMIT);
    let workloads: [&dyn Fn() -> Result<RunSummary>; 3] = [
        &|| rxdrop::discard::<SingleBuffer>(&args, interrupt, Some(&start_load)),
        &|| txpush::push::<SingleBuffer>(&push, interrupt),
        &|| l2fwd::send_back::<SingleBuffer>(&args, interrupt, Some(&start_load)),
    ];
    for workload in workloads {
        if interrupt.is_set() {
            break;
        }
        workload()?.print(json)?;
    }
    Ok(())
}
