//! `xskit txpush`: sending prebuilt UDP packets. `template` builds them, and this file sends them.

mod template;

use std::future::poll_fn;

use clap::Args;
use template::FCS;
pub use template::{Template, TemplateArgs};
use xskit::executor::{AsyncSocket, sleep};
use xskit::socket::SendOnly;
use xskit::umem::{MultiBuffer, SingleBuffer};

use crate::support::args::RunArgs;
use crate::support::error::{Result, usage};
use crate::support::framing::{Framed, ONE_FRAME};
use crate::support::interrupt::{Interrupt, ProgressWatch, TICK};
use crate::support::limit::{Pacer, PacketCounter, Rate, parse_pps};
use crate::support::port::ethernet_device;
use crate::support::report::{self, RunSummary, rate_lines};

pub const EXAMPLES: &str = "\
Examples:
  xskit txpush -i eth1 --duration 10
  xskit txpush -i eth1 --pps 100k --flows 64 --size 512
  xskit txpush -i eth1 --dst-mac 02:00:5e:10:00:01 --dst '[2001:db8::1]:53' --vlan 7 --count 1000";

#[derive(Clone, Debug, Args)]
pub struct PushArgs {
    #[command(flatten)]
    pub run: RunArgs,
    /// Packets a second, such as 0.5, 500, 10k or 1.5M [default: as many as possible]
    #[arg(long, value_name = "N", value_parser = parse_pps)]
    pub pps: Option<Rate>,
    #[command(flatten)]
    pub packets: TemplateArgs,
}

pub fn run(args: &PushArgs, interrupt: &Interrupt) -> Result<()> {
    let report = if args.run.port.multi_buffer {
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

pub fn push<F: Framed>(push: &PushArgs, interrupt: &Interrupt) -> Result<RunSummary> {
    let args = &push.run;
    let device = ethernet_device(&args.port.interface)?;
    let template = Template::new(&push.packets, device.mac().unwrap_or_default())?;
    let packet = &template.packet[..];
    let mtu = device.mtu() as usize;
    let size = packet.len() + FCS;
    let largest = mtu + template.link_header + FCS;
    if size > largest {
        let name = device.name();
        return Err(format!(
            "--size is {size}, but the MTU of {name} is {mtu}; use at most {largest}"
        )
        .into());
    }
    if size - FCS > ONE_FRAME && !args.port.multi_buffer {
        let reason = format!("--size is {size}, which does not fit one frame");
        return Err(usage(format!("{reason}; add --multi-buffer")));
    }
    let port = args.port.open_sender::<F>("txpush", &device, F::umem_for(packet))?;

    let mode = port.mode();
    let executor = args.executor();
    let counter = PacketCounter::new(args.count);
    let workers = executor.handle();
    let send = async |mut socket: AsyncSocket<SendOnly, F>| {
        let mut batch = socket.batch(args.batch.into());
        let mut pacer = push.pps.map(Pacer::new);
        let mut flows = (0..template.flows).cycle();
        while counter.remaining() > 0 && !workers.is_stopping() {
            let mut wanted = counter.remaining();
            if let Some(pacer) = &mut pacer {
                wanted = wanted.min(pacer.due(counter.packets()));
                if wanted == 0 {
                    sleep(pacer.pause(counter.packets()).min(TICK)).await;
                    continue;
                }
            }
            let wanted = usize::try_from(wanted).unwrap_or(usize::MAX);
            F::load(&mut socket, &mut batch, wanted, packet).await?;
            // With one flow the packets stay untouched, and so out of this core's cache.
            if template.flows > 1 {
                F::edit_headers(&mut batch, |packet| {
                    template.set_flow(packet, flows.next().unwrap_or(0));
                });
            }
            // Counted as they enter the ring, since a stop can cut this wait short.
            poll_fn(|cx| {
                let before = batch.len();
                let sent = socket.poll_send_all(cx, &mut batch);
                counter.add(before - batch.len());
                sent
            })
            .await?;
        }
        socket.flush().await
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
    let frames_per_packet = packet.len().div_ceil(ONE_FRAME) as u64;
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
