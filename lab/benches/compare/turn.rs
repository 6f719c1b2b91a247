//! One measurement of one contestant.

use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use xskit::packet::udp::{self, Endpoint};
use xskit::testing::{Link, NapiThreads};
use xskit::{Action, Filter};
use xskit_lab::{cpu, napi};

use crate::balance::Balance;
use crate::cases::{Entrant, Job, Program, Workload};
use crate::contestant::Contestant;
use crate::load;
use crate::rig::{NEAR_IP, PORT, Rig, stranger};

/// Ethernet, IPv4 and UDP headers, and the FCS.
const OVERHEAD: usize = 14 + 20 + 8 + 4;
/// A turn is disturbed if other programs used more than this much of a core.
const FOREIGN_CORES: f64 = 0.2;
const CARRIER_WAIT: Duration = Duration::from_secs(15);
/// A disturbed turn is taken again, up to so many times in all.
const ATTEMPTS: usize = 3;
/// A generator that sends less than this share of its pace is sending all that it can.
const ON_PACE: f64 = 0.95;
/// With less of a core than this, the NAPI threads cannot have been what received the load.
const LEAST_NAPI_CORES: f64 = 0.05;

#[derive(Clone, Copy)]
pub struct Figures {
    pub mpps: f64,
    /// The cores that the contestant's own process used.
    pub own_cores: f64,
    /// Those, and the cores that the kernel used for it.
    pub cores: f64,
    /// The share of the generator's packets that got through. It is 0 with no generator.
    pub delivered: f64,
    /// Whether the generator kept to a pace, and so could have sent more.
    pub is_paced: bool,
    /// Whether other programs ran. On a real NIC they cannot be told from softirqs.
    pub disturbed: bool,
}

impl Figures {
    pub fn mpps_per_core(&self) -> f64 {
        self.mpps / self.cores
    }
}

/// Running totals, in packets and seconds.
struct Sample {
    time: Instant,
    packets: u64,
    offered: u64,
    own_cpu: f64,
    napi_cpu: f64,
    harness_cpu: f64,
    idle: f64,
}

fn sample(
    job: &Job,
    far: &Link,
    who: &mut Contestant,
    threads: Option<&NapiThreads>,
    offered: &AtomicU64,
) -> Result<Sample> {
    let packets = match job.workload {
        Workload::Txpush | Workload::L2fwd => far.received_packets()?,
        Workload::Rxdrop | Workload::Capture => who.received()?,
    };
    Ok(Sample {
        time: Instant::now(),
        packets,
        offered: offered.load(Ordering::Relaxed),
        own_cpu: who.cpu_seconds(),
        napi_cpu: match threads {
            Some(threads) => threads.cpu_time()?.as_secs_f64(),
            None => 0.0,
        },
        harness_cpu: cpu::process_seconds(),
        idle: cpu::idle_seconds(),
    })
}

/// What the generator sends: a flow for each queue. Only the UDP peers want the kernel to keep it.
fn flows(near: &Link, job: &Job, entrant: &Entrant) -> xskit::Result<Vec<Vec<u8>>> {
    let own = Endpoint { mac: near.mac(), address: (NEAR_IP, PORT).into() };
    let uses_udp_socket = matches!(entrant.program, Program::Udp | Program::IoUring);
    let to = if uses_udp_socket { own } else { stranger(0) };
    let mut packets = Vec::new();
    if job.workload != Workload::Txpush {
        for host in 1..=job.queues as u8 {
            packets.push(udp::build(stranger(host), to, &vec![0; job.size - OVERHEAD])?);
        }
    }
    Ok(packets)
}

/// With a `balance`, NAPI threads receive on the contestant's core. A disturbed turn is taken again,
/// whatever its result was.
pub fn take(
    rig: &Rig,
    job: &Job,
    entrant: &Entrant,
    balance: Option<Balance>,
    window: Duration,
) -> Result<Figures> {
    for _ in 1..ATTEMPTS {
        let figures = measure(rig, job, entrant, balance, window)?;
        if !figures.disturbed {
            return Ok(figures);
        }
    }
    measure(rig, job, entrant, balance, window)
}

fn measure(
    rig: &Rig,
    job: &Job,
    entrant: &Entrant,
    balance: Option<Balance>,
    window: Duration,
) -> Result<Figures> {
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
    let mut threads = None;
    if let Some(balance) = balance {
        let started = napi::receive_on(rig.cores[1], &near, &far);
        napi::renice(&near, &started, balance.nice());
        threads = Some(started);
        // xskit does this itself. The user's NICs keep their settings.
        if entrant.defers && entrant.program != Program::Xskit {
            napi::defer_interrupts(&near);
        }
    }

    let flows = flows(&near, job, entrant)?;
    let pace = balance.and_then(Balance::mpps);
    let (first, last) = load::under(&far, &flows, rig.cores[0], pace, |offered| {
        // Attaching a program resets many NICs.
        let device = far.device()?;
        far.namespace().run(|| device.wait_for_carrier(CARRIER_WAIT))??;
        thread::sleep(window / 5);
        let first = sample(job, &far, &mut contestant, threads.as_ref(), offered)?;
        thread::sleep(window);
        let last = sample(job, &far, &mut contestant, threads.as_ref(), offered)?;
        Ok((first, last))
    })?;
    // One that died on the way has no answer.
    contestant.received()?;

    let seconds = (last.time - first.time).as_secs_f64();
    let packets = (last.packets - first.packets) as f64;
    let offered = (last.offered - first.offered) as f64;
    let own = last.own_cpu - first.own_cpu;
    let napi = last.napi_cpu - first.napi_cpu;
    let harness = last.harness_cpu - first.harness_cpu;
    let busy = cpu::machine_cores() as f64 * seconds - (last.idle - first.idle);
    let unexplained = (busy - own - napi - harness).max(0.0);
    let is_veth = near.device()?.driver() == Some("veth");
    // In any other balance, one of the two may starve the other.
    if matches!(balance, None | Some(Balance::Equal)) {
        ensure!(
            packets > 0.0,
            "no packet got through; a NIC's counters may need a longer --window"
        );
    }
    if balance == Some(Balance::Equal) {
        ensure!(
            napi / seconds > LEAST_NAPI_CORES,
            "the load did not pass through the NAPI threads"
        );
    }
    // A NIC's softirqs belong to no thread.
    let used = if is_veth { own + napi } else { own + unexplained };
    Ok(Figures {
        mpps: packets / seconds / 1e6,
        own_cores: own / seconds,
        cores: used / seconds,
        disturbed: is_veth && unexplained / seconds > FOREIGN_CORES,
        delivered: if offered > 0.0 { packets / offered } else { 0.0 },
        is_paced: pace.is_some_and(|mpps| offered >= ON_PACE * mpps * 1e6 * seconds),
    })
}
