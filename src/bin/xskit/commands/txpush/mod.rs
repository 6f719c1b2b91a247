//! `xskit txpush`: sending prebuilt UDP packets.

mod template;

use std::future::poll_fn;
use std::mem;

use clap::Args;
use template::FCS;
pub use template::{PacketArgs, Template};
use xskit::executor::{AsyncSocket, sleep};
use xskit::{MultiBuffer, SendOnly, SingleBuffer};

use crate::support::args::RunArgs;
use crate::support::counter::Counter;
use crate::support::error::{Result, usage};
use crate::support::framing::{Framed, ONE_FRAME};
use crate::support::interrupt::Interrupt;
use crate::support::pace::{Pacer, Rate, parse_pps};
use crate::support::port::ethernet_device;
use crate::support::report::{self, Report};
use crate::support::retry::TICK;
use crate::support::watch::{Watch, rate_lines};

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
    pub packets: PacketArgs,
}

pub fn run(args: &PushArgs, interrupt: &Interrupt) -> Result<()> {
    let push = if args.run.port.multi_buffer { push::<MultiBuffer> } else { push::<SingleBuffer> };
    let report = push(args, interrupt)?;
    report.print(args.run.json)?;
    // A load generator may well outrun its receiver, so only a run that sent nothing has failed.
    if report.packets == 0 && report.refused() > 0 {
        return Err(report.refusal().into());
    }
    Ok(())
}

pub fn push<F: Framed>(push: &PushArgs, interrupt: &Interrupt) -> Result<Report> {
    let args = &push.run;
    let device = ethernet_device(&args.port.interface)?;
    let template = Template::new(&push.packets, device.mac().unwrap_or_default())?;
    let packet = &template.packet[..];
    let (size, largest) = (packet.len() + FCS, device.mtu() as usize + template.link_header + FCS);
    if size > largest {
        let (name, mtu) = (device.name(), device.mtu());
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

    let (mode, executor, counter) = (port.mode(), args.executor(), Counter::new(args.count));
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
            let mut left = batch.len();
            poll_fn(|cx| {
                let sent = socket.poll_send_all(cx, &mut batch);
                counter.add(mem::replace(&mut left, batch.len()) - batch.len());
                sent
            })
            .await?;
        }
        socket.flush().await
    };
    let show = &mut rate_lines("txpush", || counter.packets());
    let watch = Watch { interrupt, duration: args.duration, show, stop: &|| workers.stop() };
    let (pushed, time) = watch.run(|| executor.run_async(port, send));
    let pushed = pushed?;
    report::explain(&pushed.fallbacks);
    // The executor counts the frames left in the TX ring, and a packet may have several.
    let unsent = pushed.unsent.div_ceil(packet.len().div_ceil(ONE_FRAME)) as u64;
    let report = Report {
        workload: "txpush",
        interface: args.port.interface.clone(),
        mode,
        packets: counter.packets().saturating_sub(unsent),
        time,
        statistics: pushed.sockets,
        unclaimed: 0,
    };
    Ok(report.without_refused())
}
