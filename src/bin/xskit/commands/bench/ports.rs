//! Choosing the tester's cores, and opening its sockets.

use std::sync::Arc;

use nix::sched::{CpuSet, sched_getaffinity};
use nix::unistd::Pid;
use rustix::thread::CapabilitySet;
use xskit::device::Membership;
use xskit::placement::{self, Work};
use xskit::socket::{Direction, RecvOnly, SendOnly};
use xskit::testing::Traffic;
use xskit::umem::UmemBuilder;
use xskit::{Device, Filter, Port, PortBuilder, Program, Socket, SocketOptions, Umem};

use super::args::BenchArgs;
use super::path::{TestPath, is_veth};
use super::stamp::{self, MOST_SENDERS};
use crate::support::args::each_core;
use crate::support::error::{Result, usage};
use crate::support::framing::Framed;
use crate::support::port::CARRIER_WAIT;
use crate::support::{host, report};

/// The slots of an interface's deep rings together, and the most of one.
const ALL_SLOTS: u32 = 32_768;
const MOST_SLOTS: u32 = 16_384;
const DEFAULT_SLOTS: u32 = 2048;
/// Enough for a driver's own ring, and for a socket with rings of the default size.
const OTHER_FRAMES: u32 = 8192;

pub struct Cores {
    pub sending: Vec<usize>,
    pub receiving: Vec<usize>,
}

impl Cores {
    pub fn choose(args: &BenchArgs) -> Result<Self> {
        let set = sched_getaffinity(Pid::from_raw(0))?;
        let is_allowed = |&core: &usize| set.is_set(core) == Ok(true);
        // Core 0 comes last, since the kernel does much of its housekeeping there.
        let allowed: Vec<usize> = (1..CpuSet::count()).chain([0]).filter(is_allowed).collect();
        let all_but = |taken: &[usize]| {
            let others: Vec<_> =
                allowed.iter().copied().filter(|core| !taken.contains(core)).collect();
            if others.is_empty() { allowed.clone() } else { others }
        };
        let mut sending = each_core(&args.cores);
        let mut receiving = each_core(&args.rx_cores);
        if sending.len() > MOST_SENDERS {
            return Err(usage(format!(
                "--cores has {}; give at most {MOST_SENDERS}",
                sending.len()
            )));
        }
        if sending.is_empty() {
            let planned = planned_cores(args.tx.as_deref(), Work::Send, &receiving)?;
            sending.push(planned.first().copied().unwrap_or(all_but(&receiving)[0]));
        }
        if receiving.is_empty() {
            let interface = args.rx.as_deref().or(args.tx.as_deref());
            receiving = planned_cores(interface, Work::Receive, &sending)?;
        }
        if receiving.is_empty() {
            receiving = all_but(&sending);
        }
        Ok(Self { sending, receiving })
    }

    pub fn are_shared(&self) -> bool {
        self.receiving.iter().any(|core| self.sending.contains(core))
    }
}

/// The core of each queue's worker, by its interrupt. There are none unless every queue has one that is not
/// `taken`.
fn planned_cores(interface: Option<&str>, work: Work, taken: &[usize]) -> Result<Vec<usize>> {
    let Some(interface) = interface else { return Ok(Vec::new()) };
    let mut cores = Vec::new();
    for place in placement::of_device(&Device::query(interface)?, work)? {
        match place.core {
            Some(core) if place.interrupt.is_some() && !taken.contains(&core) => cores.push(core),
            _ => return Ok(Vec::new()),
        }
    }
    Ok(cores)
}

/// The tester's sockets, and what its workers need with them.
pub struct Ports<F: Framed> {
    /// No more than there are cores to send.
    pub senders: Vec<Socket<SendOnly, F>>,
    /// One for each queue.
    pub receivers: Vec<Socket<RecvOnly, F>>,
    /// It takes the packets whose stamps have `run`.
    pub program: Arc<Program>,
    pub run: u32,
    pub traffic: Traffic,
    pub cores: Cores,
    pub promiscuous: Option<Membership>,
}

impl<F: Framed> Ports<F> {
    pub fn open(args: &BenchArgs, path: &TestPath, traffic: Traffic, cores: Cores) -> Result<Self> {
        // Not 0, with which much other traffic starts.
        let run = fastrand::u32(1..u32::MAX);
        let wanted = cores.sending.len();
        let rx = &path.rx().device;
        let inside_rx = path.rx().enter()?;
        // A reflector or a bridge delivers the packets to another address than the interface's own.
        let is_spare = host::use_of(rx)?.is_none();
        let promiscuous = if is_spare { Some(rx.promiscuous()?) } else { None };
        let rings = DeepRings::choose(path, wanted as u32);
        let builder = F::port(args.modes.builder(rx.name(), stamp::filter(run)));

        let mut senders = Vec::new();
        let mut receivers = Vec::new();
        let program;
        if path.is_echo() {
            let port = rings.apply(builder, Umem::builder()).open()?;
            program = ready(&port, rx, "bench")?;
            for socket in port {
                let (receiver, sender) = socket.split();
                receivers.push(receiver);
                senders.push(sender);
            }
            senders.truncate(wanted.min(rx.tx_queues() as usize));
        } else {
            let port =
                DeepRings { tx: None, ..rings }.apply(builder, Umem::builder()).open_receivers()?;
            program = ready(&port, rx, "bench receives")?;
            receivers.extend(port);
            drop(inside_rx);

            let tx = &path.tx.device;
            let _inside = path.tx.enter()?;
            let builder = F::port(args.modes.builder(tx.name(), Filter::none()));
            let builder = builder.queues(0..tx.tx_queues().min(wanted as u32));
            let builder = DeepRings { rx: None, ..rings }.apply(builder, F::umem_for(&traffic));
            let port = builder.open_senders()?;
            ready(&port, tx, "bench sends")?;
            senders.extend(port);
        }
        if senders.len() < wanted {
            let name = path.tx.device.name();
            report::note(format_args!(
                "  only {} of the {wanted} cores can send, since {name} has no more queues; see `ethtool -L`",
                senders.len()
            ));
        }
        let program = program.expect("a port that receives has a program");
        Ok(Self { senders, receivers, program, run, traffic, cores, promiscuous })
    }
}

/// Rings that are deeper than the default.
///
/// A deep RX ring rides out a stall of the receiver. A deep TX ring is for veth, where a packet keeps its slot while
/// it waits in the device: with too few slots, the sender could never fill the device's queue.
struct DeepRings {
    rx: Option<u32>,
    tx: Option<u32>,
}

impl DeepRings {
    fn choose(path: &TestPath, senders: u32) -> Self {
        // Under a memlock limit the defaults stay, since they shrink to fit it.
        let capabilities = host::effective_capabilities().unwrap_or(CapabilitySet::empty());
        let has_no_limit = capabilities.contains(CapabilitySet::IPC_LOCK);
        let slots = |queues: u32| {
            let slots = (ALL_SLOTS / queues.next_power_of_two()).min(MOST_SLOTS);
            if has_no_limit && slots > DEFAULT_SLOTS { Some(slots) } else { None }
        };
        let rx_queues = path.rx().device.rx_queues();
        let tx_queues = if path.is_echo() { rx_queues } else { senders };
        Self { rx: slots(rx_queues), tx: if is_veth(&path.tx) { slots(tx_queues) } else { None } }
    }

    fn apply<F: Framed>(&self, builder: PortBuilder<F>, mut umem: UmemBuilder) -> PortBuilder<F> {
        let mut options = SocketOptions::new();
        if let Some(slots) = self.rx {
            options = options.rx_ring(slots);
        }
        if let Some(slots) = self.tx {
            options = options.tx_ring(slots);
        }
        let slots = self.rx.unwrap_or(0) + self.tx.unwrap_or(0);
        if slots > 0 {
            umem = umem.frames(slots + OTHER_FRAMES);
        }
        builder.umem(umem).options(options)
    }
}

/// Waits for the link, announces `port`, and gives its program.
fn ready<D: Direction, F: Framed>(
    port: &Port<D, F>,
    device: &Device,
    role: &str,
) -> Result<Option<Arc<Program>>> {
    device.wait_for_carrier(CARRIER_WAIT)?;
    report::announce(role, device.name(), port);
    Ok(port.program().cloned())
}
