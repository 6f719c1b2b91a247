//! Sending prebuilt packets.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use xskit::packet::udp::{self, Endpoint};
use xskit::{Device, Filter, SendOnly, Socket, Umem};

use crate::Result;
use crate::args::RunArgs;
use crate::progress::{Interrupt, Tally, Watch};
use crate::report::{self, Report};

const FCS: usize = 4;
const ETHERNET_HEADER: usize = 14;
const HEADERS: usize = ETHERNET_HEADER + 20 + 8;
/// How long one call may block before the stop flag is looked at again.
const SLICE: Duration = Duration::from_millis(50);
const DRAIN: Duration = Duration::from_secs(1);
const CARRIER_WAIT: Duration = Duration::from_secs(3);

/// A packet of `size` bytes on the wire that no host will take for its own: from and to addresses
/// reserved for benchmarks, on the discard port.
pub fn packet(source_mac: [u8; 6], size: usize) -> xskit::Result<Vec<u8>> {
    let from = Endpoint { mac: source_mac, address: ([198, 19, 0, 1], 9).into() };
    let to = Endpoint { mac: [0x02, 0, 0, 0, 0x01, 0x02], address: ([198, 19, 0, 2], 9).into() };
    udp::build(from, to, &vec![0; size - FCS - HEADERS])
}

pub fn run(args: &RunArgs, interrupt: &Interrupt) -> Result<Report> {
    let device = Device::query(&args.interface)?;
    let (size, largest) = (usize::from(args.size), device.mtu() as usize + ETHERNET_HEADER + FCS);
    if size > largest {
        let (name, mtu) = (device.name(), device.mtu());
        return Err(format!(
            "--size is {size}, but the MTU of {name} is {mtu}; use at most {largest}"
        )
        .into());
    }
    let packet = packet(device.mac().unwrap_or_default(), size)?;
    let builder = args.port(Filter::none()).queues([args.queue.unwrap_or(0)]);
    let mut port = builder.umem(Umem::builder().template(&packet)).open_senders()?;
    device.wait_for_carrier(CARRIER_WAIT)?;
    report::announce("txpush", &args.interface, &port);

    let mode = port.mode();
    let socket = &mut port.sockets_mut()[0];
    let (tally, stop) = (Tally::new(args.count), AtomicBool::new(false));
    let watch = Watch { workload: "txpush", tally: &tally, duration: args.duration, interrupt };
    let (pushed, time) = watch.run(
        || stop.store(true, Ordering::Relaxed),
        || push(socket, args.batch.into(), packet.len(), &tally, &stop),
    );
    pushed?;
    Ok(Report {
        workload: "txpush",
        interface: args.interface.clone(),
        mode,
        packets: tally.packets() - socket.info().occupancy().tx as u64,
        time,
        statistics: vec![socket.info().statistics()?],
        unclaimed: 0,
    })
}

fn push(
    socket: &mut Socket<SendOnly>,
    batch_size: usize,
    len: usize,
    tally: &Tally,
    stop: &AtomicBool,
) -> xskit::Result<()> {
    let running = || !stop.load(Ordering::Relaxed);
    let mut batch = socket.batch(batch_size);
    while tally.remaining() > 0 && running() {
        let wanted = usize::try_from(tally.remaining()).unwrap_or(usize::MAX) - batch.len();
        socket.try_alloc_unzeroed(&mut batch, wanted, len)?;
        let offered = batch.len();
        socket.send_all_timeout(&mut batch, SLICE)?;
        tally.admit(offered - batch.len());
    }
    // With `--count`, a link that is down is waited for until the user gives up.
    while !socket.flush_timeout(DRAIN)? && running() {}
    Ok(())
}
