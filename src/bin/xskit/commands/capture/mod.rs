//! `xskit capture`: packets from every queue, into a file or as lines of text.
//!
//! This file sets a capture up and prints its summary. `source` opens the port. The workers in `receive` stamp
//! packets by `clock` and copy them into backlogs, which `support::recording` writes. `program` ends the capture,
//! and counts what it missed.

mod clock;
mod program;
mod receive;
mod source;

use std::sync::Arc;
use std::sync::atomic::Ordering;

use clap::Args;
use clock::Timestamps;
use program::CaptureProgram;
use receive::CaptureReceiver;
use source::Source;
use xskit::umem::{MultiBuffer, SingleBuffer};
use xskit::{Device, Mode};

use crate::support::args::WaitArgs;
use crate::support::error::Result;
use crate::support::framing::Framed;
use crate::support::intake::IntakeArgs;
use crate::support::interrupt::Interrupt;
use crate::support::port::PortArgs;
use crate::support::recording::{
    BACKLOG_BYTES, FileStatistics, Merge, RecordArgs, UnstartedOutput, now,
};
use crate::support::report::{note, note_count};
use crate::support::{backlog, port};

pub const EXAMPLES: &str = "\
On an interface that the host uses, it records copies of both directions, and the host goes on as
before. On any other, and with --take, captured packets do not reach the kernel. `xskit dump`
watches the packets of another xskit program.

Examples:
  xskit capture -i eth1 -w mirror.pcapng
  xskit capture -i eth0 --filter 'port 53' --count 10
  xskit capture -i eth1 -w ring.pcapng --rotate-size 100M --max-files 10
  xskit capture -i eth1 --snaplen 128 -w - | gzip > headers.pcapng.gz";

const FILTER_HELP: &str =
    "What to capture, in tcpdump's syntax, such as 'udp port 53' [default: all]";

#[derive(Debug, Args)]
#[command(mut_arg("filter", |filter| filter.help(FILTER_HELP)))]
pub struct CaptureArgs {
    #[command(flatten)]
    pub port: PortArgs,
    #[command(flatten)]
    pub intake: IntakeArgs,
    /// Take the packets from the kernel also where the host uses the interface, instead of copying them
    #[arg(long)]
    pub take: bool,
    /// Where each packet's time comes from
    #[arg(long, value_enum, value_name = "CLOCK", default_value_t = Timestamps::Auto)]
    pub timestamps: Timestamps,
    #[command(flatten)]
    pub record: RecordArgs,
    #[command(flatten)]
    pub waiting: WaitArgs,
}

pub fn run(args: &CaptureArgs, interrupt: &Interrupt) -> Result<()> {
    let device = port::ethernet_device(&args.port.interface)?;
    let source = Source::prepare(args, &device)?;
    // Every kernel that can copy has multi-buffer too, so copies are of any size.
    if args.port.modes.multi_buffer || source.is_copied() {
        capture::<MultiBuffer>(args, &device, source, interrupt)
    } else {
        capture::<SingleBuffer>(args, &device, source, interrupt)
    }
}

fn capture<F: Framed>(
    args: &CaptureArgs,
    device: &Device,
    mut source: Source,
    interrupt: &Interrupt,
) -> Result<()> {
    let name = &args.port.interface;
    // Opened before any traffic is taken.
    let Some(output) = UnstartedOutput::open(&args.record, interrupt)? else { return Ok(()) };

    let promiscuous = device.promiscuous()?;
    let (port, timestamps, why_not_finer) = source.open::<F>(args)?;
    let executor = args.waiting.executor();
    // Copies come from all of the interface's queues, whichever it has.
    let wants_every_queue = args.port.queue.is_none() && !source.is_copied();
    let program = Arc::new(CaptureProgram::new(&port, executor.handle(), wants_every_queue)?);
    source.announce(name, &port);
    match why_not_finer {
        Some(error) => note(format_args!("  {}: {}", timestamps.describe(), error.reason())),
        None => note(format_args!("  {}", timestamps.describe())),
    }
    let mode = port.mode();
    if mode == Mode::Generic {
        warn_of_merging(device);
    }

    let (producers, consumers) = port.sockets().iter().map(|_| backlog::new(BACKLOG_BYTES)).unzip();
    // Weak, so that a thread that is stuck on its output does not keep the program attached.
    let weak_program = Arc::downgrade(&program);
    let stop = move || {
        if let Some(program) = weak_program.upgrade() {
            program.wind_down();
        }
    };
    let output = output.start(Merge::in_order(consumers), name, &args.record, stop)?;
    let receiver = CaptureReceiver::new(args, timestamps);
    let start = now();
    let counters = port.counters();
    let (served, time) = receiver.serve(executor, port, producers, &program, interrupt);
    program.look_for_new_queues();
    let has_new_queues = program.has_new_queues();

    // After an error, nobody knows how many packets the sockets lost.
    let mut by_kernel = 0;
    let mut not_copied = 0;
    let mut missed = None;
    if served.is_ok() {
        let counts = counters.read();
        by_kernel = receiver.dropped_by_kernel(&counts);
        not_copied = counts.drops.not_copied;
        missed = program.missed(&counts);
    }
    let overflow = receiver.overflow.load(Ordering::Relaxed);
    let dropped = missed.map(|missed| by_kernel + not_copied + overflow + missed.total());
    // The output may take long, and the interface is not to wait for it.
    drop(program);
    drop(promiscuous);
    drop(source);
    let finished = output.finish(FileStatistics { start, end: now(), dropped }, interrupt)?;

    let written = finished.written;
    let seconds = time.as_secs_f64();
    let dropped = dropped.map_or("an unknown number".into(), |dropped| dropped.to_string());
    note(format_args!("capture: {written} packets in {seconds:.2} s, {dropped} dropped"));
    note_count(by_kernel, "dropped by the kernel: a ring was full, or they were too large");
    note_count(not_copied, "could not be copied: they came too fast, or were offloaded IPsec");
    note_count(overflow, "dropped because the output fell behind; try --snaplen or --filter");
    if let Some(missed) = missed {
        note_count(missed.unclaimed, "went to the kernel from queues that had no socket");
        note_count(missed.unread, "were still in a socket when the capture ended");
    }
    note_count(receiver.taken() - written, "more were received, and could not be written");
    note_count(
        finished.moved,
        "came too late for their place, and have the time of the packet before",
    );
    if timestamps != Timestamps::Nic {
        let unstamped = receiver.unstamped.load(Ordering::Relaxed);
        note_count(unstamped, "have their batch's time: the driver had no room for a hint");
    }
    if has_new_queues {
        note(format_args!(
            "  queues were added meanwhile, and not captured; start again to read them"
        ));
    }
    if mode == Mode::ZeroCopy {
        note(format_args!("  in zero-copy mode the NIC counts other drops: `ethtool -S {name}`"));
    }
    finished.into_result()?;
    if receiver.lacks_nic_stamps() {
        return Err(format!(
            "the NIC gave a packet no timestamp; switch them on with `hwstamp_ctl -i {name} -r 1` if \
             `ethtool -T {name}` lists hardware-receive, or leave out --timestamps"
        )
        .into());
    }
    Ok(served?)
}

/// A generic program sees packets as the stack does, and not as they were on a wire.
fn warn_of_merging(device: &Device) {
    /// These get packets from a sender or from another interface, neither of which need cut them up.
    const SOFTWARE: [&str; 8] =
        ["veth", "tun", "bridge", "bonding", "macvlan", "ipvlan", "802.1Q VLAN Support", "vxlan"];
    const OFF_AT_SENDER: &str = "`ethtool -K OTHER gro off tso off tx-udp-segmentation off` for the \
                                 interface that feeds it";
    let mut remedies = Vec::new();
    for offload in device.interfering_offloads().unwrap_or_default() {
        if matches!(offload.name, "gro" | "lro" | "rx-gro-hw")
            && let Some(command) = offload.remedy
        {
            remedies.push(format!("`{command}`"));
        }
    }
    if device.driver().is_none_or(|driver| SOFTWARE.contains(&driver)) {
        remedies.push(OFF_AT_SENDER.to_owned());
    }
    if !remedies.is_empty() {
        note(format_args!(
            "  in generic mode packets may come merged (GRO, GSO), and are dropped if too large; run {}",
            remedies.join(" and ")
        ));
    }
}
