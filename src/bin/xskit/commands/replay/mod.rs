//! `xskit replay`: sending the packets of a capture file.
//!
//! The thread in `source` reads the file into a backlog, and the main thread sends from it in `send`.

mod args;
mod file;
mod limits;
mod schedule;
mod send;
mod source;

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

pub use args::{EXAMPLES, ReplayArgs};
use indicatif::{ProgressBar, ProgressStyle};
use limits::Limits;
use send::Sender;
use source::Source;
use xskit::{Device, MultiBuffer, SingleBuffer, Umem};

use crate::support::backlog;
use crate::support::detached::Detached;
use crate::support::error::Result;
use crate::support::framing::Framed;
use crate::support::interrupt::Interrupt;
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
    let is_stdin = args.file == Path::new("-");
    let name = if is_stdin { "standard input".into() } else { args.file.display().to_string() };
    let in_file = |error| format!("{name}: {error}");
    let device = Device::query(&args.port.interface)?;
    // The file comes first, since binding may reset the NIC.
    let (path, loops) = (args.file.clone(), args.loops);
    let opening = Detached::spawn(move || Source::open(&path, loops))?;
    let Some(source) = opening.wait(|| interrupt.is_set())? else { return Ok(()) };
    let source = source.map_err(in_file)?;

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
    let (sent, time) = watch.run(|| Sender::new(socket, interrupt, &position).run(consumer, args));
    bar.finish_and_clear();

    let summary = Report {
        workload: "replay",
        interface: args.port.interface.clone(),
        mode,
        packets: sent?,
        time,
        statistics: vec![socket.info().statistics()?],
        unclaimed: 0,
    };
    summary.print(args.json)?;
    let fed = feeding.wait(|| interrupt.is_set())?.unwrap_or(Ok(())).map_err(in_file);
    match (skipped.load(Ordering::Relaxed), fed) {
        (0, fed) => Ok(fed?),
        (count, fed) => {
            let also = fed.err().map_or(String::new(), |error| format!(", and {error}"));
            Err(format!("skipped {count} of the packets in {name} (see above){also}").into())
        }
    }
}

/// It is drawn only if standard error is a terminal.
fn progress_bar(total: Option<u64>) -> Result<ProgressBar> {
    let (bar, template) = match total {
        Some(total) => (ProgressBar::new(total), "{wide_bar} {percent:>3}% {elapsed}, {eta} left"),
        None => (ProgressBar::no_length(), "{spinner} {bytes} of the file in {elapsed}"),
    };
    Ok(bar.with_style(ProgressStyle::with_template(template)?))
}
