//! `xskit rxdrop`: receiving packets and discarding them unread.

use xskit::umem::{MultiBuffer, SingleBuffer};
use xskit::{Batch, Device};

use crate::support::args::ReceiveArgs;
use crate::support::error::Result;
use crate::support::framing::Framed;
use crate::support::interrupt::Interrupt;
use crate::support::port::ethernet_device;
use crate::support::receive::{ReceiveRun, StartLoad};
use crate::support::report::RunSummary;

pub const EXAMPLES: &str = "\
Examples:
  xskit rxdrop -i eth0 --filter 'udp dst port 9'
  xskit rxdrop -i eth1 --zero-copy --wait busy-poll --duration 10 --json";

pub fn run(args: &ReceiveArgs, interrupt: &Interrupt) -> Result<()> {
    let summary = if args.run.port.modes.multi_buffer {
        discard::<MultiBuffer>(args, interrupt, None)?
    } else {
        discard::<SingleBuffer>(args, interrupt, None)?
    };
    summary.print(args.run.json)
}

pub fn discard<F: Framed>(
    args: &ReceiveArgs,
    interrupt: &Interrupt,
    start_load: Option<StartLoad<'_>>,
) -> Result<RunSummary> {
    let name = &args.run.port.interface;
    // Only a filter reads the packets, so without one any kind of link will do.
    let device =
        if args.intake.reads_headers() { ethernet_device(name)? } else { Device::query(name)? };
    let executor = args.run.executor();
    let mut run = ReceiveRun::new("rxdrop", args, executor.handle());
    let port = run.open::<_, F>(&device, None, |builder| builder.open_receivers())?;
    let run = &run;
    let make_handler = |_: &_| {
        let mut span = run.span();
        // The executor recycles what a handler leaves in the batch.
        move |batch: &mut Batch<F>, _: &mut _| {
            run.admit(batch, &mut span);
            Ok(())
        }
    };
    run.watch(interrupt, start_load, || executor.run(port, make_handler))
}
