//! `xskit dump`: copies of what other xskit processes receive and send.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant, SystemTime};

use clap::Args;
use xskit::dump::{Copied, Listener, Process};
use xskit::{Action, Classifier};

use crate::support::backlog;
use crate::support::error::Result;
use crate::support::filter::FilterArgs;
use crate::support::interrupt::Interrupt;
use crate::support::recording::{
    Arrival, BACKLOG_BYTES, Direction, Merge, RecordArgs, Summary, Target, now,
};
use crate::support::report::note;
use crate::support::retry::TICK;

pub const EXAMPLES: &str = "\
The processes keep their packets. Each must have called `dumpable(true)`, and be yours unless you are
root with CAP_NET_RAW. What a UDP socket sends or receives through the kernel is seen by tcpdump instead.

Examples:
  xskit dump -i eth0 --filter 'udp port 53' --count 10
  xskit dump -i eth0 -w server.pcapng
  xskit dump -i eth0 -w - | wireshark -k -i -";

/// How long each process has at the end to send the copies that are still on their way.
const LAST_WAIT: Duration = Duration::from_secs(5);

#[derive(Debug, Args)]
#[command(mut_arg("filter", |filter| filter.help("What to show, in tcpdump's syntax, such as 'udp port 53' [default: all]")))]
pub struct DumpArgs {
    /// The network interface
    #[arg(short, long, value_name = "IFACE")]
    interface: String,
    #[command(flatten)]
    filter: FilterArgs,
    #[command(flatten)]
    record: RecordArgs,
}

pub fn run(args: &DumpArgs, interrupt: &Interrupt) -> Result<()> {
    let DumpArgs { interface, filter, record } = args;
    let classifier = filter.filter().as_ref().map(Classifier::new).transpose()?;
    let mut listener = Listener::connect(interface)?;
    let Some(target) = Target::open(record, interrupt)? else { return Ok(()) };
    let ((mut producer, consumer), is_stopped) =
        (backlog::new(BACKLOG_BYTES), Arc::new(AtomicBool::new(false)));
    let stop = Arc::clone(&is_stopped);
    let output = target.start(Merge::of_one(consumer), (interface, record), move || {
        stop.store(true, Ordering::Relaxed)
    })?;

    let (start, began, snaplen) = (now(), Instant::now(), record.snaplen as usize);
    let ends_at = record.duration.and_then(|duration| began.checked_add(duration));
    let wanted = Cell::new(record.count.unwrap_or(u64::MAX));
    let mut overflow = 0;
    let mut keep = |packet: Copied<'_>| {
        let is_filtered_out = classifier
            .as_ref()
            .is_some_and(|classifier| classifier.verdict(packet.bytes).action != Action::Socket);
        if wanted.get() == 0 || is_filtered_out {
            return;
        }
        if producer.has_room(1, packet.bytes.len().min(snaplen)) {
            producer.push(arrival_of(&packet), [packet.bytes], snaplen);
            wanted.set(wanted.get() - 1);
        } else {
            overflow += 1;
        }
    };
    let mut heard = Vec::new();
    loop {
        heard = tell_of_changes(interface, &heard, listener.processes());
        if wanted.get() == 0 || is_stopped.load(Ordering::Relaxed) {
            break;
        }
        let is_last = interrupt.is_set() || ends_at.is_some_and(|end| Instant::now() >= end);
        let outcome = if is_last {
            listener.finish(LAST_WAIT, &mut keep)
        } else {
            listener.recv(TICK, &mut keep).map(drop)
        };
        if let Err(error) = outcome {
            note(format_args!("xskit: {error}"));
        }
        if is_last {
            break;
        }
    }
    let lost = listener.lost();
    let seconds = began.elapsed().as_secs_f64();
    drop(listener);
    drop(producer);

    let dropped = lost.saturating_add(overflow);
    let finished =
        output.finish(Summary { start, end: now(), dropped: Some(dropped) }, interrupt)?;
    note(format_args!(
        "dump: {} packets in {seconds:.2} s, {dropped} copies lost",
        finished.written
    ));
    for (count, fate) in [
        (
            lost,
            "were not made, since this process fell behind; not all may have matched the filter",
        ),
        (overflow, "were dropped because the output fell behind; try --snaplen or --filter"),
    ] {
        if count > 0 {
            note(format_args!("  {count} {fate}"));
        }
    }
    finished.into_result()
}

fn arrival_of(packet: &Copied<'_>) -> Arrival {
    Arrival {
        time: packet.time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default(),
        taken: Instant::now(),
        len: packet.len as u32,
        direction: Some(if packet.is_outgoing { Direction::Out } else { Direction::In }),
    }
}

fn tell_of_changes(interface: &str, before: &[Process], now: Vec<Process>) -> Vec<Process> {
    for Process { id, user, .. } in now.iter().filter(|it| !before.contains(it)) {
        note(format_args!("dump on {interface}: listening to process {id} of user {user}"));
    }
    for Process { id, .. } in before.iter().filter(|it| !now.contains(it)) {
        note(format_args!("dump on {interface}: process {id} has closed its sockets"));
    }
    now
}
