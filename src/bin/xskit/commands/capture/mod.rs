//! `xskit capture`: packets from every queue, into a file or as lines of text.
//!
//! The workers in `receive` copy packets into backlogs. The thread in `output` takes them from
//! there, has `encode` turn them into records, and gives those to `sink`.

mod args;
mod arrival;
mod encode;
mod line;
mod output;
mod receive;
mod sink;

use std::io::{self, ErrorKind, IsTerminal};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering;

pub use args::{CaptureArgs, EXAMPLES};
use arrival::now;
use encode::Summary;
use output::Output;
use receive::Receiver;
use sink::Sink;
use xskit::{Device, Mode, MultiBuffer, SingleBuffer};

use crate::support::detached::Detached;
use crate::support::error::Result;
use crate::support::framing::Framed;
use crate::support::interrupt::Interrupt;
use crate::support::report::{self, note};
use crate::support::{backlog, port};

/// For each queue.
const BACKLOG_BYTES: usize = 16 << 20;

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
    let path = args.write.as_deref().filter(|&path| path != Path::new("-"));
    if args.write.is_some() && path.is_none() && io::stdout().is_terminal() {
        return Err("`-w -` would write pcapng to a terminal; pipe it, or leave out -w".into());
    }
    let target = path.map_or("standard output".into(), |path| path.display().to_string());
    // Opened before any traffic is taken, and on a thread: a named pipe blocks until it has a reader.
    let path = path.map(Path::to_owned);
    let opening = Detached::spawn(move || Sink::open(path.as_deref()))?;
    let Some(sink) = opening.wait(|| interrupt.is_set())? else { return Ok(()) };
    let sink = sink.map_err(|error| cannot_write(&target, &error))?;

    let promiscuous = device.promiscuous()?;
    let port = F::port(args.port.builder(name, filter)).open_receivers()?;
    report::announce("capture", device.name(), &port);
    note(format_args!("  captured packets do not reach the kernel"));
    let executor = args.waiting.executor();
    let (mode, written) = (port.mode(), Arc::clone(sink.written()));
    let (producers, consumers) = port.sockets().iter().map(|_| backlog::new(BACKLOG_BYTES)).unzip();
    let output = Output::start(sink, consumers, args, executor.handle())?;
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
    let written = written.load(Ordering::Relaxed);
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
    match finished {
        Some(Ok(())) => {}
        // The reader has had enough, as `head` does.
        Some(Err(error)) if error.kind() == ErrorKind::BrokenPipe => {
            note(format_args!("  stopped because the reader closed the pipe"));
            return Err(error.into());
        }
        Some(Err(error)) => return Err(cannot_write(&target, &error).into()),
        None => return Err(format!("the reader of {target} is too slow; write to a file").into()),
    }
    Ok(served.map(drop)?)
}

fn cannot_write(target: &str, error: &io::Error) -> String {
    let remedy = match error.kind() {
        ErrorKind::StorageFull | ErrorKind::QuotaExceeded | ErrorKind::FileTooLarge => {
            "make room, or keep less with --snaplen or --filter"
        }
        _ => "give -w a file that can be written",
    };
    format!("cannot write to {target}: {error}; {remedy}")
}
