//! `xskit replay`: sending the packets of capture files.
//!
//! Start with `replay` in this file; its flags are in `args`. The thread in `feed` reads each capture,
//! has `frame` make each packet an Ethernet frame, and puts that in a backlog. The main thread sends from the
//! backlog in `send`, when `schedule` says so.

mod args;
mod feed;
mod frame;
mod schedule;
mod send;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

pub use args::{EXAMPLES, ReplayArgs};
use feed::InputFiles;
use frame::{Framer, SizeLimits};
use indicatif::{ProgressBar, ProgressStyle};
use schedule::SendSchedule;
use send::ReplaySender;
use xskit::Filter;
use xskit::umem::{MultiBuffer, SingleBuffer};

use crate::support::backlog;
use crate::support::error::Result;
use crate::support::framing::Framed;
use crate::support::interrupt::{Detached, Interrupt, ProgressWatch, every};
use crate::support::port::ethernet_device;
use crate::support::report::{self, RunSummary};

const BACKLOG_BYTES: usize = 4 << 20;
const REDRAW: Duration = Duration::from_millis(100);

pub fn run(args: &ReplayArgs, interrupt: &Interrupt) -> Result<()> {
    if args.port.modes.multi_buffer {
        replay::<MultiBuffer>(args, interrupt)
    } else {
        replay::<SingleBuffer>(args, interrupt)
    }
}

fn replay<F: Framed>(args: &ReplayArgs, interrupt: &Interrupt) -> Result<()> {
    let device = ethernet_device(&args.port.interface)?;
    let framer = Framer::new(&args.packets, device.mac().unwrap_or_default())?;
    // The files come first, since binding may reset the NIC.
    let paths = args.files.clone();
    let loops = args.loops;
    let opening = Detached::spawn(move || InputFiles::open(&paths, loops, framer))?;
    let Some(files) = opening.wait(|| interrupt.is_set())? else { return Ok(()) };
    let files = files?;

    let builder = args.port.builder(device.name(), Filter::none());
    let mut port = args.port.open_sender::<F>("replay", &device, builder)?;
    let place = port.placement()?.remove(0);
    let mode = port.mode();
    let socket = &mut port.sockets_mut()[0];
    let limits = SizeLimits {
        mtu: device.mtu() as usize,
        max_mtu: device.max_mtu() as usize,
        room: socket.umem().max_packet_len() * socket.info().max_tx_pieces(),
        multi_buffer: args.port.modes.multi_buffer,
    };

    let bar = progress_bar(files.total())?;
    let (producer, consumer) = backlog::new(BACKLOG_BYTES);
    let skipped = Arc::new(AtomicU64::new(0));
    let feeding = Detached::spawn({
        let skipped = Arc::clone(&skipped);
        let bar = bar.clone();
        move || {
            let complain = |line| bar.suspend(|| report::note(format_args!("  {line}")));
            files.feed(&limits, producer, &skipped, complain)
        }
    })?;
    let position = AtomicU64::new(0);
    let show = &mut every(REDRAW, |_| bar.set_position(position.load(Ordering::Relaxed)));
    // The sender looks at `interrupt` itself, so there is nothing to stop.
    let watch = ProgressWatch { interrupt, duration: None, show, stop: &|| {} };
    let mut schedule = SendSchedule::new(args);
    let (sent, time) = watch.run(|| {
        // Only now, so that the other threads do not inherit the core. With no interrupt, any core will do.
        if place.interrupt.is_some() {
            place.pin_this_thread()?;
        }
        ReplaySender::new(socket, interrupt, &position).run(consumer, &mut schedule)
    });
    bar.finish_and_clear();
    let outliers = schedule.outliers();
    if outliers > 0 {
        report::note(format_args!(
            "  did not wait for {outliers} of the timestamps, far from those around them"
        ));
    }

    let summary = RunSummary {
        workload: "replay",
        interface: args.port.interface.clone(),
        mode,
        packets: sent?,
        time,
        queues: 1,
        counts: socket.info().counters().read(),
        unclaimed: 0,
    }
    .without_refused();
    summary.print(args.json)?;
    let fed = feeding.wait(|| interrupt.is_set())?.unwrap_or(Ok(()));
    let mut faults = Vec::new();
    let skipped = skipped.load(Ordering::Relaxed);
    if skipped > 0 {
        faults.push(format!("skipped {skipped} of the packets (see above)"));
    }
    if summary.refused() > 0 {
        faults.push(summary.refusal());
    }
    if faults.is_empty() {
        return fed;
    }
    if let Err(error) = fed {
        faults.push(error.to_string());
    }
    Err(faults.join(", and ").into())
}

/// It is drawn only if standard error is a terminal.
fn progress_bar(total: Option<u64>) -> Result<ProgressBar> {
    let (bar, template) = match total {
        Some(total) => (ProgressBar::new(total), "{wide_bar} {percent:>3}% {elapsed}, {eta} left"),
        None => (ProgressBar::no_length(), "{spinner} {bytes} read in {elapsed}"),
    };
    Ok(bar.with_style(ProgressStyle::with_template(template)?))
}
