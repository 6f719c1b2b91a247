//! `xskit capture`: packets from every queue, into a file or as lines of text.

mod args;
mod clock;
mod drops;
mod receive;

use std::sync::atomic::Ordering;

pub use args::{CaptureArgs, EXAMPLES};
use clock::Timestamps;
use receive::Receiver;
use xskit::{Device, ErrorKind, Mode, MultiBuffer, SingleBuffer};

use crate::support::error::Result;
use crate::support::framing::Framed;
use crate::support::interrupt::Interrupt;
use crate::support::recording::{BACKLOG_BYTES, Merge, Summary, Target, now};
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
    let open = |timestamps: Timestamps| {
        F::port(args.port.builder(name, filter.clone()).hints(timestamps.hint())).open_receivers()
    };
    let (port, timestamps, why) = match open(args.timestamps) {
        Err(error)
            if args.timestamps == Timestamps::Auto && error.kind() == ErrorKind::Unsupported =>
        {
            (open(Timestamps::Batch)?, Timestamps::Batch, format!(": {}", error.reason()))
        }
        port => (port?, args.timestamps, String::new()),
    };
    report::announce("capture", device.name(), &port);
    note(format_args!("  captured packets do not reach the kernel"));
    note(format_args!("  {}{why}", timestamps.describe()));
    if port.mode() == Mode::Generic {
        warn_of_merging(&device);
    }
    let executor = args.waiting.executor();
    let (mode, workers) = (port.mode(), executor.handle());
    let (producers, consumers) = port.sockets().iter().map(|_| backlog::new(BACKLOG_BYTES)).unzip();
    let output =
        target.start(Merge::in_order(consumers), (name, &args.record), move || workers.stop())?;
    let receiver = Receiver::new(args, timestamps);
    let start = now();
    let (served, time) = receiver.serve(executor, port, producers, interrupt);
    let seconds = time.as_secs_f64();
    drop(promiscuous);

    let [overflow, unstamped] =
        [&receiver.overflow, &receiver.unstamped].map(|it| it.load(Ordering::Relaxed));
    let by_kernel = served.as_ref().ok().map(|served| receiver.dropped_by_kernel(served));
    let dropped = by_kernel.map(|by_kernel| by_kernel + overflow);
    let finished = output.finish(Summary { start, end: now(), dropped }, interrupt)?;
    let written = finished.written;
    let dropped = dropped.map_or("an unknown number".into(), |dropped| dropped.to_string());
    note(format_args!("capture: {written} packets in {seconds:.2} s, {dropped} dropped"));
    for (count, fate) in [
        (by_kernel.unwrap_or(0), "dropped by the kernel: a ring was full, or they were too large"),
        (overflow, "dropped because the output fell behind; try --snaplen or --filter"),
        (receiver.taken() - written, "more were received, and could not be written"),
        (finished.moved, "came too late for their place, and have the time of the packet before"),
        (
            if timestamps == Timestamps::Nic { 0 } else { unstamped },
            "have their batch's time: the driver had no room for a hint",
        ),
    ] {
        if count > 0 {
            note(format_args!("  {count} {fate}"));
        }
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
    Ok(served.map(drop)?)
}

/// A generic program sees packets as the stack does, and not as they were on a wire.
fn warn_of_merging(device: &Device) {
    /// These get packets from a sender or from another interface, neither of which need cut them up.
    const SOFTWARE: [&str; 8] =
        ["veth", "tun", "bridge", "bonding", "macvlan", "ipvlan", "802.1Q VLAN Support", "vxlan"];
    let offloads = device.interfering_offloads().unwrap_or_default();
    let merging = offloads.iter().filter(|it| ["gro", "lro", "rx-gro-hw"].contains(&it.name));
    let mut remedies: Vec<_> =
        merging.filter_map(|it| Some(format!("`{}`", it.remedy.as_ref()?))).collect();
    if device.driver().is_none_or(|driver| SOFTWARE.contains(&driver)) {
        remedies.push("`ethtool -K OTHER gro off tso off tx-udp-segmentation off` for the interface that feeds it".into());
    }
    if !remedies.is_empty() {
        note(format_args!(
            "  in generic mode packets may come merged (GRO, GSO), and are dropped if too large; run {}",
            remedies.join(" and ")
        ));
    }
}
