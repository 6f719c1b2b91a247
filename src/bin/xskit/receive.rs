//! The workloads that receive: rxdrop and l2fwd.

use std::net::IpAddr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use xskit::testing::Generator;
use xskit::{Batch, Device, Filter, Port, Receives, Socket};

use crate::Result;
use crate::args::ReceiveArgs;
use crate::progress::{Interrupt, Tally, Watch};
use crate::report::{self, Report};

const SLICE: Duration = Duration::from_millis(20);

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
                socket.send_all_timeout(batch, Duration::from_secs(1)).map(drop)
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
    mut port: Port<D>,
    args: &ReceiveArgs,
    interrupt: &Interrupt,
    start_load: impl FnOnce() -> xskit::Result<Option<Generator>>,
    handle: impl Fn(&mut Batch, &mut Socket<D>) -> xskit::Result<()> + Sync,
) -> Result<Report> {
    let run = &args.run;
    report::announce(workload, &run.interface, &port);
    let (tally, stop) = (Tally::new(run.count), AtomicBool::new(false));
    let work = |socket: &mut Socket<D>| -> xskit::Result<()> {
        let mut batch = socket.batch(run.batch.into());
        while tally.remaining() > 0 && !stop.load(Ordering::Relaxed) {
            let received = socket.recv_timeout(&mut batch, SLICE)?;
            batch.truncate(tally.admit(received));
            handle(&mut batch, socket)?;
            socket.recycle(&mut batch)?;
        }
        Ok(())
    };
    let load = start_load()?;
    let watch = Watch { workload, tally: &tally, duration: run.duration, interrupt };
    let (served, time) = watch.run(
        || stop.store(true, Ordering::Relaxed),
        || {
            thread::scope(|scope| {
                let workers: Vec<_> =
                    port.sockets_mut().iter_mut().map(|s| scope.spawn(|| work(s))).collect();
                workers.into_iter().try_for_each(|worker| {
                    worker.join().unwrap_or_else(|p| std::panic::resume_unwind(p))
                })
            })
        },
    );
    load.map(Generator::stop).transpose()?;
    served?;
    Ok(Report {
        workload,
        interface: run.interface.clone(),
        mode: port.mode(),
        packets: tally.packets(),
        time,
        statistics: port
            .sockets()
            .iter()
            .map(|s| s.info().statistics())
            .collect::<xskit::Result<_>>()?,
        unclaimed: port.program().map_or(Ok(0), |program| program.unclaimed_packets())?,
    })
}
