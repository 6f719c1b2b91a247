//! `xskit capture`: packets from every queue, into a file or as lines of text.

mod args;
mod clock;
mod drops;
mod receive;
mod steering;

use std::sync::Arc;
use std::sync::atomic::Ordering;

pub use args::{CaptureArgs, EXAMPLES};
use clock::Timestamps;
use receive::Receiver;
use steering::Steering;
use xskit::{Device, ErrorKind, Mode, MultiBuffer, SingleBuffer};

use crate::support::error::Result;
use crate::support::framing::Framed;
use crate::support::intake::Intake;
use crate::support::interrupt::Interrupt;
use crate::support::recording::{BACKLOG_BYTES, Merge, Summary, Target, now};
use crate::support::report::note;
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
    let device = port::ethernet_device(name)?;
    let harm_without_tags = Some("tagged packets would be recorded as untagged");
    let mut intake = Intake::prepare(&args.intake, &device, harm_without_tags)?;
    // Opened before any traffic is taken.
    let Some(target) = Target::open(&args.record, interrupt)? else { return Ok(()) };

    let promiscuous = device.promiscuous()?;
    let open = |timestamps: Timestamps| {
        F::port(args.port.builder(name, intake.filter()).hints(timestamps.hint())).open_receivers()
    };
    let (port, timestamps, why) = match open(args.timestamps) {
        Err(error)
            if args.timestamps == Timestamps::Auto && error.kind() == ErrorKind::Unsupported =>
        {
            (open(Timestamps::Batch)?, Timestamps::Batch, format!(": {}", error.reason()))
        }
        port => (port?, args.timestamps, String::new()),
    };
    intake.opened(&port)?;
    let executor = args.waiting.executor();
    let steering = Arc::new(Steering::new(&port, executor.handle(), args.port.queue.is_none())?);
    intake.announce("capture", &port);
    note(format_args!("  captured packets do not reach the kernel"));
    note(format_args!("  {}{why}", timestamps.describe()));
    if port.mode() == Mode::Generic {
        warn_of_merging(&device);
    }
    let mode = port.mode();
    let (producers, consumers) = port.sockets().iter().map(|_| backlog::new(BACKLOG_BYTES)).unzip();
    let output = target.start(Merge::in_order(consumers), (name, &args.record), {
        let steering = Arc::downgrade(&steering);
        move || {
            if let Some(steering) = steering.upgrade() {
                steering.wind_down();
            }
        }
    })?;
    let receiver = Receiver::new(args, timestamps);
    let start = now();
    let (served, time) = receiver.serve(executor, port, producers, &steering, interrupt);
    let seconds = time.as_secs_f64();
    steering.look_for_new_queues();
    let has_new_queues = steering.has_new_queues();

    let overflow = receiver.overflow.load(Ordering::Relaxed);
    let unstamped = receiver.unstamped.load(Ordering::Relaxed);
    let by_kernel = served.as_ref().ok().map(|served| receiver.dropped_by_kernel(served));
    let missed = served.as_ref().ok().and_then(|served| steering.missed(served));
    let dropped =
        by_kernel.zip(missed).map(|(by_kernel, missed)| by_kernel + overflow + missed.total());
    let missed = missed.unwrap_or_default();
    // The output may take long, and the interface is not to wait for it.
    drop(steering);
    drop(promiscuous);
    drop(intake);
    let finished = output.finish(Summary { start, end: now(), dropped }, interrupt)?;
    let written = finished.written;
    let dropped = dropped.map_or("an unknown number".into(), |dropped| dropped.to_string());
    note(format_args!("capture: {written} packets in {seconds:.2} s, {dropped} dropped"));
    for (count, fate) in [
        (by_kernel.unwrap_or(0), "dropped by the kernel: a ring was full, or they were too large"),
        (overflow, "dropped because the output fell behind; try --snaplen or --filter"),
        (missed.unclaimed, "went to the kernel from queues that had no socket"),
        (missed.unread, "were still in a socket when the capture ended"),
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
