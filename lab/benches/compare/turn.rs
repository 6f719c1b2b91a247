//! One measurement of one contestant.

use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use xskit::packet::udp::{self, Endpoint};
use xskit::testing::Link;
use xskit::{Action, Filter};
use xskit_lab::cpu;

use crate::cases::{Entrant, Job, Program, Workload};
use crate::contestant::Contestant;
use crate::load;
use crate::rig::{NEAR_IP, PORT, Rig, stranger};

/// Ethernet, IPv4 and UDP headers, and the FCS.
const OVERHEAD: usize = 14 + 20 + 8 + 4;
/// A turn is disturbed if other programs used more than this much of a core.
const FOREIGN_CORES: f64 = 0.2;
const CARRIER_WAIT: Duration = Duration::from_secs(15);

#[derive(Clone, Copy)]
pub struct Figures {
    pub mpps: f64,
    /// For each core that was busy, anywhere on the machine.
    pub mpps_per_core: f64,
    /// The cores that the contestant's own process used.
    pub own_cores: f64,
    /// The share of the generator's packets that got through.
    pub delivered: Option<f64>,
    /// Whether other programs ran. On a real NIC they cannot be told from softirqs.
    disturbed: bool,
}

/// Running totals, in packets and seconds.
struct Sample {
    time: Instant,
    packets: u64,
    offered: u64,
    own_cpu: f64,
    harness_cpu: f64,
    idle: f64,
}

fn sample(job: &Job, far: &Link, who: &mut Contestant, offered: &AtomicU64) -> Result<Sample> {
    let packets = match job.workload {
        Workload::Txpush | Workload::L2fwd => far.received_packets()?,
        Workload::Rxdrop | Workload::Capture => who.received()?,
    };
    Ok(Sample {
        time: Instant::now(),
        packets,
        offered: offered.load(Ordering::Relaxed),
        own_cpu: who.cpu_time()?.as_secs_f64(),
        harness_cpu: cpu::process_seconds(),
        idle: cpu::idle_seconds(),
    })
}

/// What the generator sends: a flow for each queue. Only the UDP peer wants the kernel to keep it.
fn flows(near: &Link, job: &Job, entrant: &Entrant) -> xskit::Result<Vec<Vec<u8>>> {
    let own = Endpoint { mac: near.mac(), address: (NEAR_IP, PORT).into() };
    let to = if entrant.program == Program::Udp { own } else { stranger(0) };
    let mut packets = Vec::new();
    if job.workload != Workload::Txpush {
        for host in 1..=job.queues as u8 {
            packets.push(udp::build(stranger(host), to, &vec![0; job.size - OVERHEAD])?);
        }
    }
    Ok(packets)
}

/// A disturbed turn is taken once more, whatever its result was.
pub fn take(rig: &Rig, job: &Job, entrant: &Entrant, window: Duration) -> Result<Figures> {
    let figures = measure(rig, job, entrant, window)?;
    if figures.disturbed { measure(rig, job, entrant, window) } else { Ok(figures) }
}

fn measure(rig: &Rig, job: &Job, entrant: &Entrant, window: Duration) -> Result<Figures> {
    let [near, far] = rig.links(job.queues)?;
    // A NIC would filter out the strangers' addresses.
    let promiscuous = |link: &Link| {
        let device = link.device()?;
        link.namespace().run(|| device.promiscuous())?
    };
    let _promiscuous = [promiscuous(&near)?, promiscuous(&far)?];
    let _sink = if job.far_xdp {
        let sink = xskit::Program::builder(Filter::none().otherwise(Action::Drop));
        Some(far.namespace().run(|| sink.attach(far.name()))??)
    } else {
        None
    };
    let packet = udp::build(stranger(0), stranger(1), &vec![0; job.size - OVERHEAD])?;
    let mut contestant = Contestant::start(rig, &near, job, entrant, &packet)?;

    let flows = flows(&near, job, entrant)?;
    let (first, last) = load::under(&far, &flows, rig.cores[0], |offered| {
        // Attaching a program resets many NICs.
        let device = far.device()?;
        far.namespace().run(|| device.wait_for_carrier(CARRIER_WAIT))??;
        thread::sleep(window / 5);
        let first = sample(job, &far, &mut contestant, offered)?;
        thread::sleep(window);
        let last = sample(job, &far, &mut contestant, offered)?;
        Ok((first, last))
    })?;
    // One that died on the way has no answer.
    contestant.received()?;

    let seconds = (last.time - first.time).as_secs_f64();
    let packets = (last.packets - first.packets) as f64;
    let offered = last.offered - first.offered;
    ensure!(packets > 0.0, "no packet got through; a NIC's counters may need a longer --window");
    let own = last.own_cpu - first.own_cpu;
    let mut busy = cpu::machine_cores() as f64 * seconds - (last.idle - first.idle);
    // On veth the generator's core does the contestant's softirq work, so it has to count.
    let is_veth = near.device()?.driver() == Some("veth");
    let harness = last.harness_cpu - first.harness_cpu;
    let disturbed = is_veth && (busy - own - harness) / seconds > FOREIGN_CORES;
    if !is_veth {
        busy -= harness;
    }
    Ok(Figures {
        mpps: packets / seconds / 1e6,
        mpps_per_core: packets / busy.max(own) / 1e6,
        own_cores: own / seconds,
        disturbed,
        delivered: if offered > 0 { Some(packets / offered as f64) } else { None },
    })
}
