//! `xskit dump`: copies of what other xskit processes receive and send.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant, SystemTime};

use clap::Args;
use xskit::Action;
use xskit::dump::{Copied, Listener, Process};

use crate::support::args::FilterArgs;
use crate::support::backlog;
use crate::support::error::Result;
use crate::support::interrupt::{Interrupt, TICK};
use crate::support::recording::{
    BACKLOG_BYTES, FileStatistics, Merge, PacketDirection, Reception, RecordArgs, UnstartedOutput,
    now,
};
use crate::support::report::{note, note_count};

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
    let classifier = filter.classifier()?;
    let mut listener = Listener::connect(interface)?;
    let Some(output) = UnstartedOutput::open(record, interrupt)? else { return Ok(()) };
    let (mut producer, consumer) = backlog::new(BACKLOG_BYTES);
    let has_output_ended = Arc::new(AtomicBool::new(false));
    let flag = Arc::clone(&has_output_ended);
    let stop = move || flag.store(true, Ordering::Relaxed);
    let output = output.start(Merge::of_one(consumer), interface, record, stop)?;

    let start = now();
    let began = Instant::now();
    let snaplen = record.snaplen as usize;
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
            producer.push(reception_of(&packet), [packet.bytes], snaplen);
            wanted.set(wanted.get() - 1);
        } else {
            overflow += 1;
        }
    };
    let mut processes = Vec::new();
    loop {
        let current = listener.processes();
        note_changes(interface, &processes, &current);
        processes = current;
        if wanted.get() == 0 || has_output_ended.load(Ordering::Relaxed) {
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
        output.finish(FileStatistics { start, end: now(), dropped: Some(dropped) }, interrupt)?;
    note(format_args!(
        "dump: {} packets in {seconds:.2} s, {dropped} copies lost",
        finished.written
    ));
    note_count(
        lost,
        "were not made, since this process fell behind; not all may have matched the filter",
    );
    note_count(overflow, "were dropped because the output fell behind; try --snaplen or --filter");
    finished.into_result()
}

fn reception_of(packet: &Copied<'_>) -> Reception {
    Reception {
        time: packet.time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default(),
        taken: Instant::now(),
        len: packet.len as u32,
        direction: Some(if packet.is_outgoing {
            PacketDirection::Out
        } else {
            PacketDirection::In
        }),
    }
}

fn note_changes(interface: &str, before: &[Process], now: &[Process]) {
    for process @ Process { id, user, .. } in now {
        if !before.contains(process) {
            note(format_args!("dump on {interface}: listening to process {id} of user {user}"));
        }
    }
    for process in before {
        if !now.contains(process) {
            note(format_args!(
                "dump on {interface}: process {} has closed its sockets",
                process.id
            ));
        }
    }
}
