//! `xskit replay`: sending the packets of capture files.
//!
//! The thread in `source` reads each `origin` with `file`, has `frame` make each packet one of Ethernet, and
//! puts it in a backlog. The main thread sends from that in `send`, when `schedule` says so.

mod args;
mod file;
mod frame;
mod limits;
mod link;
mod origin;
mod schedule;
mod send;
mod source;
mod timeline;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

pub use args::{EXAMPLES, ReplayArgs};
use frame::Framer;
use indicatif::{ProgressBar, ProgressStyle};
use limits::Limits;
use schedule::Schedule;
use send::Sender;
use source::Source;
use xskit::{MultiBuffer, SingleBuffer, Umem};

use crate::support::backlog;
use crate::support::detached::Detached;
use crate::support::error::Result;
use crate::support::framing::Framed;
use crate::support::interrupt::Interrupt;
use crate::support::port::ethernet_device;
use crate::support::report::{self, Report};
use crate::support::watch::{Watch, every};

const BACKLOG_BYTES: usize = 4 << 20;
const REDRAW: Duration = Duration::from_millis(100);

pub fn run(args: &ReplayArgs, interrupt: &Interrupt) -> Result<()> {
    if args.port.multi_buffer {
        replay::<MultiBuffer>(args, interrupt)
    } else {
        replay::<SingleBuffer>(args, interrupt)
    }
}

fn replay<F: Framed>(args: &ReplayArgs, interrupt: &Interrupt) -> Result<()> {
    let device = ethernet_device(&args.port.interface)?;
    let framer = Framer::new(&args.packets, device.mac().unwrap_or_default())?;
    // The files come first, since binding may reset the NIC.
    let (paths, loops) = (args.files.clone(), args.loops);
    let opening = Detached::spawn(move || Source::open(&paths, loops, framer))?;
    let Some(source) = opening.wait(|| interrupt.is_set())? else { return Ok(()) };
    let source = source?;

    let mut port = args.port.open_sender::<F>("replay", &device, Umem::builder())?;
    let (mode, socket) = (port.mode(), &mut port.sockets_mut()[0]);
    let limits = Limits {
        mtu: device.mtu() as usize,
        max_mtu: device.max_mtu() as usize,
        room: socket.umem().max_packet_len() * socket.info().max_tx_pieces(),
        multi_buffer: args.port.multi_buffer,
    };

    let bar = progress_bar(source.total())?;
    let ((producer, consumer), skipped) =
        (backlog::new(BACKLOG_BYTES), Arc::new(AtomicU64::new(0)));
    let feeding = Detached::spawn({
        let (skipped, bar) = (Arc::clone(&skipped), bar.clone());
        move || {
            let complain = |line| bar.suspend(|| report::note(format_args!("  {line}")));
            source.feed(&limits, producer, &skipped, complain)
        }
    })?;
    let position = AtomicU64::new(0);
    let show = &mut every(REDRAW, |_| bar.set_position(position.load(Ordering::Relaxed)));
    // The sender looks at `interrupt` itself, so there is nothing to stop.
    let watch = Watch { interrupt, duration: None, show, stop: &|| {} };
    let mut schedule = Schedule::new(args);
    let (sent, time) =
        watch.run(|| Sender::new(socket, interrupt, &position).run(consumer, &mut schedule));
    bar.finish_and_clear();
    if let count @ 1.. = schedule.strays() {
        report::note(format_args!(
            "  did not wait for {count} of the timestamps, far from those around them"
        ));
    }

    let summary = Report {
        workload: "replay",
        interface: args.port.interface.clone(),
        mode,
        packets: sent?,
        time,
        statistics: vec![socket.info().statistics()?],
        unclaimed: 0,
    }
    .without_refused();
    summary.print(args.json)?;
    let fed = feeding.wait(|| interrupt.is_set())?.unwrap_or(Ok(()));
    let mut faults = Vec::new();
    if let count @ 1.. = skipped.load(Ordering::Relaxed) {
        faults.push(format!("skipped {count} of the packets (see above)"));
    }
    if summary.refused() > 0 {
        faults.push(summary.refusal());
    }
    if faults.is_empty() {
        return fed;
    }
    faults.extend(fed.err().map(|error| error.to_string()));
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
