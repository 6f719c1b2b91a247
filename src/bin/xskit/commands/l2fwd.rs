//! `xskit l2fwd`: sending packets back where they came from, or bridging two interfaces.

use std::collections::HashMap;
use std::sync::{Mutex, PoisonError};

use clap::Args;
use xskit::executor::AsyncSocket;
use xskit::packet::{finish_checksum, swap_macs};
use xskit::queue::SocketInfo;
use xskit::socket::SendOnly;
use xskit::umem::{Framing, MultiBuffer, SingleBuffer};
use xskit::{Batch, Socket, Umem};

use crate::support::args::ReceiveArgs;
use crate::support::error::Result;
use crate::support::framing::Framed;
use crate::support::intake::Intake;
use crate::support::interrupt::Interrupt;
use crate::support::port::ethernet_device;
use crate::support::receive::{ReceiveRun, StartLoad};
use crate::support::report::RunSummary;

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
    let report = match (&args.to, receive.run.port.modes.multi_buffer) {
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
) -> Result<RunSummary> {
    let device = ethernet_device(&args.run.port.interface)?;
    let has_unfinished_checksums = device.has_unfinished_checksums();
    let executor = args.run.executor();
    let mut run = ReceiveRun::new("l2fwd", args, executor.handle());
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

/// Where the packets of one of a bridge's receiving sockets go.
struct Egress<F: Framing> {
    /// On the other interface.
    sender: Socket<SendOnly, F>,
    /// The packets come from an interface that leaves checksums unfinished.
    has_unfinished_checksums: bool,
}

/// Tells a socket from all others: a bond's members have queues of the same numbers.
fn interface_and_queue(socket: &SocketInfo) -> (String, u32) {
    (socket.interface().to_owned(), socket.queue())
}

/// Each queue of one interface feeds the same queue of the other, out of one UMEM.
fn bridge<F: Framed>(args: &ReceiveArgs, to: &str, interrupt: &Interrupt) -> Result<RunSummary> {
    let flags = &args.run.port;
    let executor = args.run.executor();
    let mut run = ReceiveRun::new("l2fwd", args, executor.handle());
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
    // In zero-copy mode a NIC's own ring takes frames too, and a large one would leave none.
    let largest_ring = devices.iter().filter_map(xskit::Device::rx_ring_size).max().unwrap_or(0);
    let frames_per_queue = FRAMES_PER_QUEUE.max(2 * largest_ring);
    let umem = F::umem(Umem::builder().frames(2 * queues[0] * frames_per_queue))?;
    // A bridge must also take the packets that are addressed to others.
    let _promiscuous = [devices[0].promiscuous()?, devices[1].promiscuous()?];
    let mut ports = Vec::new();
    for (device, mut intake) in devices.iter().zip(intakes) {
        let port = flags.builder(device.name(), intake.filter()).shared_umem(&umem).open()?;
        intake.opened(&port)?;
        run.add(intake, &port);
        ports.push(port);
    }
    let second = ports.pop().expect("there are two");
    let first = ports.pop().expect("there are two");
    // A bond's members, or the queues that a native program adds, can make them differ after all.
    let sockets = [first.sockets().len(), second.sockets().len()];
    if sockets[0] != sockets[1] {
        let reason = format!("the ports have {} and {} sockets", sockets[0], sockets[1]);
        return Err(format!("{reason}; add `--mode generic`").into());
    }

    let (first_receivers, first_senders): (Vec<_>, Vec<_>) =
        first.into_iter().map(Socket::split).unzip();
    let (second_receivers, second_senders): (Vec<_>, Vec<_>) =
        second.into_iter().map(Socket::split).unzip();
    let directions = [
        (&devices[0], first_receivers, second_senders),
        (&devices[1], second_receivers, first_senders),
    ];
    let mut receivers = Vec::new();
    let mut egresses = HashMap::new();
    for (device, from, to) in directions {
        let has_unfinished_checksums = device.has_unfinished_checksums();
        for (receiver, sender) in from.into_iter().zip(to) {
            let egress = Egress { sender, has_unfinished_checksums };
            egresses.insert(interface_and_queue(receiver.info()), egress);
            receivers.push(receiver);
        }
    }

    // The executor deals the receivers out to its workers, and each one's task then fetches its sender.
    let egresses = Mutex::new(egresses);
    let forward = async |mut receiver: AsyncSocket<_, F>| {
        let key = interface_and_queue(receiver.info());
        let egress = egresses.lock().unwrap_or_else(PoisonError::into_inner).remove(&key);
        let Some(Egress { sender, has_unfinished_checksums }) = egress else {
            return Err(xskit::Error::other("a queue has no partner"));
        };
        let mut sender = AsyncSocket::new(sender)?;
        let mut batch = receiver.batch(args.run.batch.into());
        let mut span = run.span();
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
