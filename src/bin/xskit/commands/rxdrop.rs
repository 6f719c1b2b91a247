//! `xskit rxdrop`: receiving packets and discarding them unread.

use xskit::{Batch, MultiBuffer, SingleBuffer};

use crate::support::args::ReceiveArgs;
use crate::support::error::Result;
use crate::support::framing::Framed;
use crate::support::interrupt::Interrupt;
use crate::support::receive::{Run, StartLoad};
use crate::support::report::Report;

pub const EXAMPLES: &str = "\
Examples:
  xskit rxdrop -i eth0 --filter 'udp dst port 9'
  xskit rxdrop -i eth1 --zero-copy --wait busy-poll --duration 10 --json";

pub fn run(args: &ReceiveArgs, interrupt: &Interrupt) -> Result<()> {
    let discard =
        if args.run.port.multi_buffer { discard::<MultiBuffer> } else { discard::<SingleBuffer> };
    discard(args, interrupt, None)?.print(args.run.json)
}

pub fn discard<F: Framed>(
    args: &ReceiveArgs,
    interrupt: &Interrupt,
    start_load: Option<StartLoad<'_>>,
) -> Result<Report> {
    let executor = args.run.executor();
    let mut run = Run::new("rxdrop", args, executor.handle());
    let port = run.open::<_, F>(|builder| builder.open_receivers())?;
    // The executor recycles what a handler leaves in the batch.
    let handler = |batch: &mut Batch<F>, _: &mut _| {
        run.limit(batch);
        Ok(())
    };
    run.watch(interrupt, start_load, || executor.run(port, |_| &handler))
}
