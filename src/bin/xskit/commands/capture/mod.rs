//! `xskit capture`: packets from every queue, into a file or as lines of text.

mod args;
mod receive;

pub use args::{CaptureArgs, EXAMPLES};
use receive::Receiver;
use xskit::{Device, Mode, MultiBuffer, SingleBuffer};

use crate::support::error::Result;
use crate::support::framing::Framed;
use crate::support::interrupt::Interrupt;
use crate::support::recording::{BACKLOG_BYTES, Summary, Target, now};
use crate::support::report::{self, note};
use crate::support::{backlog, port};

pub fn run(args: &CaptureArgs, interrupt: &Interrupt) -> Result<()> {
    if args.port.multi_buffer {
        capture::<MultiBuffer>(args, interrupt)
    } else {
        capture::<SingleBuffer>(args, interrupt)
    }
}

fn capture<F: Framed>(args: &CaptureArgs, interrupt: &Interrupt) -> Result<()> {
    let name = &args.port.interface;
    let (device, filter) = (Device::query(name)?, port::filter(args.filter.as_ref(), name)?);
    // Opened before any traffic is taken.
    let Some(target) = Target::open(&args.record, interrupt)? else { return Ok(()) };

    let promiscuous = device.promiscuous()?;
    let port = F::port(args.port.builder(name, filter)).open_receivers()?;
    report::announce("capture", device.name(), &port);
    note(format_args!("  captured packets do not reach the kernel"));
    let executor = args.waiting.executor();
    let (mode, workers) = (port.mode(), executor.handle());
    let (producers, consumers) = port.sockets().iter().map(|_| backlog::new(BACKLOG_BYTES)).unzip();
    let output = target.start(consumers, (name, &args.record), move || workers.stop())?;
    let receiver = Receiver::new(args);
    let start = now();
    let (served, time) = receiver.serve(executor, port, producers, interrupt);
    let seconds = time.as_secs_f64();
    drop(promiscuous);

    let overflow = receiver.overflow();
    let by_kernel: Option<u64> = served.as_ref().ok().map(|served| {
        served.sockets.iter().map(|socket| socket.rx_dropped + socket.rx_ring_full).sum()
    });
    let dropped = by_kernel.map(|by_kernel| by_kernel + overflow);
    let finished = output.finish(Summary { start, end: now(), dropped }, interrupt)?;
    let written = finished.written;
    let dropped = dropped.map_or("an unknown number".into(), |dropped| dropped.to_string());
    note(format_args!("capture: {written} packets in {seconds:.2} s, {dropped} dropped"));
    for (count, fate) in [
        (by_kernel.unwrap_or(0), "dropped by the kernel: a ring was full, or they were too large"),
        (overflow, "dropped because the output fell behind; try --snaplen or --filter"),
        (receiver.taken() - written, "more were received, and could not be written"),
    ] {
        if count > 0 {
            note(format_args!("  {count} {fate}"));
        }
    }
    if mode == Mode::ZeroCopy {
        note(format_args!("  in zero-copy mode the NIC counts other drops: `ethtool -S {name}`"));
    }
    finished.into_result()?;
    Ok(served.map(drop)?)
}
