//! `xskit txpush`: sending prebuilt packets.

use clap::Args;
use xskit::testing::Traffic;
use xskit::umem::{MultiBuffer, SingleBuffer};
use xskit::{Device, Filter};

use crate::support::args::{DEFAULT_DST_MAC, RunArgs};
use crate::support::error::Result;
use crate::support::framing::{Framed, ONE_FRAME};
use crate::support::generator::PacketSource;
use crate::support::interrupt::{Interrupt, ProgressWatch};
use crate::support::limit::{Pacer, PacketCounter, Rate, parse_pps};
use crate::support::port::ethernet_device;
use crate::support::report::{self, RunSummary, rate_lines};
use crate::support::traffic::{TrafficArgs, check_sizes};

pub const EXAMPLES: &str = "\
Examples:
  xskit txpush -i eth1 --duration 10
  xskit txpush -i eth1 --pps 100k --flows 64 --size 512
  xskit txpush -i eth1 --size imix --src 10.0.0.0/16:1024-65535
  xskit txpush -i eth1 --dst-mac 02:00:5e:10:00:01 --dst '[2001:db8::1]:53' --vlan 7 --count 1000";

#[derive(Clone, Debug, Args)]
pub struct PushArgs {
    #[command(flatten)]
    pub run: RunArgs,
    /// Packets a second, such as 0.5, 500, 10k or 1.5M [default: as many as possible]
    #[arg(long, value_name = "N", value_parser = parse_pps)]
    pub pps: Option<Rate>,
    #[command(flatten)]
    pub packets: TrafficArgs,
}

pub fn run(args: &PushArgs, interrupt: &Interrupt) -> Result<()> {
    let report = if args.run.port.modes.multi_buffer {
        push::<MultiBuffer>(args, interrupt)?
    } else {
        push::<SingleBuffer>(args, interrupt)?
    };
    report.print(args.run.json)?;
    // A load generator may well outrun its receiver, so only a run that sent nothing has failed.
    if report.packets == 0 && report.refused() > 0 {
        return Err(report.refusal().into());
    }
    Ok(())
}

fn make_traffic(args: &TrafficArgs, device: &Device, interrupt: &Interrupt) -> Result<Traffic> {
    let Some(capture) = args.read_capture(interrupt)? else {
        let source = args.src_mac.or(device.mac()).unwrap_or_default();
        let destination = args.dst_mac.unwrap_or(DEFAULT_DST_MAC);
        return args.build(Traffic::builder().macs(source, destination));
    };
    let readdress = |mut packet: Vec<u8>| {
        if let Some(mac) = args.dst_mac {
            packet[..6].copy_from_slice(&mac);
        }
        if let Some(mac) = args.src_mac {
            packet[6..12].copy_from_slice(&mac);
        }
        packet
    };
    Ok(Traffic::from_packets(capture.packets().map(readdress))?)
}

pub fn push<F: Framed>(push: &PushArgs, interrupt: &Interrupt) -> Result<RunSummary> {
    let args = &push.run;
    let device = ethernet_device(&args.port.interface)?;
    let traffic = make_traffic(&push.packets, &device, interrupt)?;
    check_sizes(&push.packets, &traffic, &device, args.port.modes.multi_buffer)?;
    let builder = args.builder(device.name(), Filter::none()).umem(F::umem_for(&traffic));
    let port = args.port.open_sender::<F>("txpush", &device, builder)?;

    let mode = port.mode();
    let executor = args.executor();
    let counter = PacketCounter::new(args.count);
    let workers = executor.handle();
    let send = async |socket| {
        let cursor = traffic.cursor().on_own_frames();
        let mut source = PacketSource::<F>::new(socket, args.batch.into(), &traffic, cursor);
        source.send(&counter, push.pps.map(Pacer::new), || workers.is_stopping(), |_| {}).await?;
        source.flush().await
    };
    let show = &mut rate_lines("txpush", || counter.packets());
    let watch =
        ProgressWatch { interrupt, duration: args.duration, show, stop: &|| workers.stop() };
    let counters = port.counters();
    let queues = port.sockets().len();
    let (pushed, time) = watch.run(|| executor.run_async(port, send));
    pushed?;
    let counts = counters.read();
    report::explain(&workers.fallbacks());
    // The executor counts the frames left in the TX ring, and a packet may have several.
    let frames_per_packet = traffic.longest().div_ceil(ONE_FRAME) as u64;
    let unsent = counts.drops.tx_unsent.div_ceil(frames_per_packet);
    let report = RunSummary {
        workload: "txpush",
        interface: args.port.interface.clone(),
        mode,
        packets: counter.packets().saturating_sub(unsent),
        time,
        queues,
        counts,
        unclaimed: 0,
    };
    Ok(report.without_refused())
}
