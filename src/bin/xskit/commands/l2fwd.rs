//! `xskit l2fwd`: sending packets back where they came from, or bridging two interfaces.

use std::collections::{HashMap, HashSet};
use std::sync::{Mutex, PoisonError};

use clap::Args;
use xskit::executor::AsyncSocket;
use xskit::packet::{finish_checksum, swap_macs};
use xskit::{Batch, Framing, MultiBuffer, SingleBuffer, Socket, SocketInfo, Umem};

use crate::support::args::ReceiveArgs;
use crate::support::error::Result;
use crate::support::framing::Framed;
use crate::support::intake::Intake;
use crate::support::interrupt::Interrupt;
use crate::support::port::ethernet_device;
use crate::support::receive::{Run, StartLoad};
use crate::support::report::Report;

pub const EXAMPLES: &str = "\
Examples:
  xskit l2fwd -i eth0 --filter 'udp dst port 9'
  xskit l2fwd -i eth1 --to eth2 --cores 2-5";

/// Enough for a queue's fill ring, and for what it has sent on the other port.
const FRAMES_PER_QUEUE: u32 = 8192;
const WRONG_VLAN: &str = "a packet without its tag would pass into the wrong VLAN";

#[derive(Debug, Args)]
pub struct L2fwdArgs {
    #[command(flatten)]
    receive: ReceiveArgs,
    /// Pass packets to this interface, and its packets to the first
    #[arg(long, value_name = "IFACE")]
    to: Option<String>,
}

pub fn run(args: &L2fwdArgs, interrupt: &Interrupt) -> Result<()> {
    let receive = &args.receive;
    let report = match (&args.to, receive.run.port.multi_buffer) {
        (None, false) => send_back::<SingleBuffer>(receive, interrupt, None),
        (None, true) => send_back::<MultiBuffer>(receive, interrupt, None),
        (Some(to), false) => bridge::<SingleBuffer>(receive, to, interrupt),
        (Some(to), true) => bridge::<MultiBuffer>(receive, to, interrupt),
    }?;
    report.print(receive.run.json)?;
    if report.packets > 0 && report.refused() >= report.packets {
        return Err(report.refusal().into());
    }
    Ok(())
}

pub fn send_back<F: Framed>(
    args: &ReceiveArgs,
    interrupt: &Interrupt,
    start_load: Option<StartLoad<'_>>,
) -> Result<Report> {
    let device = ethernet_device(&args.run.port.interface)?;
    let has_unfinished_checksums = device.has_unfinished_checksums();
    let executor = args.run.executor();
    let mut run = Run::new("l2fwd", args, executor.handle());
    let port = run.open::<_, F>(&device, Some(WRONG_VLAN), |builder| builder.open())?;
    let run = &run;
    let make_handler = |_: &_| {
        let mut span = run.span();
        move |batch: &mut Batch<F>, socket: &mut Socket<_, F>| {
            run.admit(batch, &mut span);
            if has_unfinished_checksums {
                finish_checksums(batch);
            }
            F::edit_headers(batch, swap_macs);
            socket.send_all(batch)
        }
    };
    run.watch(interrupt, start_load, || executor.run(port, make_handler))
}

/// Does what the sender left to its NIC. The next host would otherwise discard the packets.
fn finish_checksums<F: Framing>(batch: &mut Batch<F>) {
    for pieces in batch.packets_mut() {
        finish_checksum(pieces);
    }
}

/// Each queue of one interface feeds the same queue of the other, out of one UMEM.
fn bridge<F: Framed>(args: &ReceiveArgs, to: &str, interrupt: &Interrupt) -> Result<Report> {
    let flags = &args.run.port;
    let executor = args.run.executor();
    let mut run = Run::new("l2fwd", args, executor.handle());
    let names = [flags.interface.as_str(), to];
    let devices = [ethernet_device(names[0])?, ethernet_device(names[1])?];
    let queues = devices.each_ref().map(|device| flags.queue.map_or(device.rx_queues(), |_| 1));
    if names[0] == names[1] {
        return Err("--to names the same interface; leave it out to send packets back".into());
    }
    if queues[0] != queues[1] {
        let reason = format!("the interfaces have {} and {} queues", queues[0], queues[1]);
        return Err(format!("{reason}; even them out with `ethtool -L`, or give --queue").into());
    }
    let prepare = |device| Intake::prepare(&args.intake, device, Some(WRONG_VLAN));
    let intakes = [prepare(&devices[0])?, prepare(&devices[1])?];
    let umem = F::umem(Umem::builder().frames(2 * queues[0] * FRAMES_PER_QUEUE))?;
    // A bridge must also take the packets that are addressed to others.
    let _promiscuous = [devices[0].promiscuous()?, devices[1].promiscuous()?];
    let (mut receivers, mut senders) = (Vec::new(), Vec::new());
    let mut with_unfinished_checksums = HashSet::new();
    for (device, mut intake) in devices.iter().zip(intakes) {
        let port = flags.builder(device.name(), intake.filter()).shared_umem(&umem).open()?;
        intake.opened(&port)?;
        run.add(intake, &port);
        if device.has_unfinished_checksums() {
            let bound = port.sockets().iter().map(|socket| socket.info().interface().to_owned());
            with_unfinished_checksums.extend(bound);
        }
        let (its_receivers, its_senders): (Vec<_>, Vec<_>) =
            port.into_iter().map(Socket::split).unzip();
        receivers.push(its_receivers);
        senders.push(its_senders);
    }
    // A bond's members, or the queues that a native program adds, can make them differ after all.
    if receivers[0].len() != receivers[1].len() {
        let reason =
            format!("the ports have {} and {} sockets", receivers[0].len(), receivers[1].len());
        return Err(format!("{reason}; add `--mode generic`").into());
    }

    // Each receiver's task takes the sender in the same place of the other port.
    let place = |info: &SocketInfo| (info.interface().to_owned(), info.queue());
    let receivers: Vec<_> = receivers.into_iter().flatten().collect();
    let places = receivers.iter().map(|receiver| place(receiver.info()));
    let senders =
        Mutex::new(HashMap::<_, _>::from_iter(places.zip(senders.into_iter().rev().flatten())));
    let forward = async |mut receiver: AsyncSocket<_, F>| {
        let sender =
            senders.lock().unwrap_or_else(PoisonError::into_inner).remove(&place(receiver.info()));
        let mut sender =
            AsyncSocket::new(sender.ok_or_else(|| xskit::Error::other("a queue has no partner"))?)?;
        let mut batch = receiver.batch(args.run.batch.into());
        let mut span = run.span();
        let has_unfinished_checksums =
            with_unfinished_checksums.contains(receiver.info().interface());
        loop {
            receiver.recv(&mut batch).await?;
            run.admit(&mut batch, &mut span);
            if has_unfinished_checksums {
                finish_checksums(&mut batch);
            }
            sender.send_all(&mut batch).await?;
        }
    };
    run.watch(interrupt, None, || executor.run_async(receivers, forward))
}
