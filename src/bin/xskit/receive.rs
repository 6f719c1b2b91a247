//! The workloads that receive: rxdrop and l2fwd.

use std::net::IpAddr;
use std::sync::OnceLock;

use xskit::testing::Generator;
use xskit::{Batch, Device, Filter, Port, Receives, Socket};

use crate::Result;
use crate::args::ReceiveArgs;
use crate::progress::{Interrupt, Tally, Watch};
use crate::report::{self, Report};

#[derive(Clone, Copy, Debug)]
pub enum Receiver {
    Rxdrop,
    L2fwd,
}

/// `start_load` is called once the sockets are ready, and its generator runs as long as they do.
pub fn run(
    receiver: Receiver,
    args: &ReceiveArgs,
    interrupt: &Interrupt,
    start_load: impl FnOnce() -> xskit::Result<Option<Generator>>,
) -> Result<Report> {
    let builder = args.run.port(filter(args)?);
    match receiver {
        Receiver::Rxdrop => {
            serve("rxdrop", builder.open_receivers()?, args, interrupt, start_load, |_, _| Ok(()))
        }
        Receiver::L2fwd => {
            serve("l2fwd", builder.open()?, args, interrupt, start_load, |batch, socket| {
                batch.iter_mut().for_each(|mut packet| xskit::packet::swap_macs(&mut packet));
                socket.send_all(batch)
            })
        }
    }
}

/// Taking everything from an interface that the host uses would cut off its SSH sessions.
fn filter(args: &ReceiveArgs) -> Result<Filter> {
    if let Some(filter) = &args.filter {
        return Ok(filter.clone());
    }
    let name = &args.run.interface;
    let link_local = |address: &IpAddr| match address {
        IpAddr::V4(address) => address.is_link_local(),
        IpAddr::V6(address) => address.is_unicast_link_local(),
    };
    match Device::query(name)?.addresses()?.into_iter().find(|address| !link_local(address)) {
        None => Ok(Filter::all()),
        Some(address) => Err(format!(
            "{name} has the address {address}, and taking all of its traffic would cut the host \
             off there; give `--filter 'udp dst port N'`, or `--filter all` if you mean it"
        )
        .into()),
    }
}

fn serve<D: Receives>(
    workload: &'static str,
    port: Port<D>,
    args: &ReceiveArgs,
    interrupt: &Interrupt,
    start_load: impl FnOnce() -> xskit::Result<Option<Generator>>,
    handle: impl Fn(&mut Batch, &mut Socket<D>) -> xskit::Result<()> + Sync,
) -> Result<Report> {
    let run = &args.run;
    report::announce(workload, &run.interface, &port);
    let (mode, program) = (port.mode(), port.program().cloned());
    let (executor, tally) = (run.executor(), Tally::new(run.count));
    let control = executor.handle();
    // Read before the sockets close, since every later packet is unclaimed too.
    let unclaimed = OnceLock::new();
    let stop = || {
        unclaimed
            .get_or_init(|| program.as_ref().and_then(|program| program.unclaimed_packets().ok()));
        control.stop();
    };
    if tally.remaining() == 0 {
        stop();
    }
    let handler = |batch: &mut Batch, socket: &mut Socket<D>| {
        // Workers share a counter only when there is a limit to keep to.
        if run.count.is_some() {
            batch.truncate(tally.admit(batch.len()));
            if tally.remaining() == 0 {
                stop();
            }
        }
        handle(batch, socket)
    };
    let packets = || {
        let received: u64 = control.counters().iter().map(|worker| worker.packets).sum();
        received.min(run.count.unwrap_or(u64::MAX))
    };

    let load = start_load()?;
    let watch = Watch { workload, packets: &packets, duration: run.duration, interrupt };
    let (served, time) = watch.run(stop, || executor.run(port, |_| &handler));
    let unclaimed = unclaimed.into_inner().flatten().ok_or("cannot read the program's counter")?;
    load.map(Generator::stop).transpose()?;
    let served = served?;
    report::explain(&served.fallbacks);
    let interface = run.interface.clone();
    Ok(Report {
        workload,
        interface,
        mode,
        packets: packets(),
        time,
        statistics: served.sockets,
        unclaimed,
    })
}
