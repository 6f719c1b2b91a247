//! One measurement of one contestant.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use xskit::packet::udp::{self, Endpoint};
use xskit::testing::{Link, NapiThreads};
use xskit::{Action, Filter};
use xskit_lab::{cpu, napi};

use crate::balance::{self, Balance};
use crate::cases::{Entrant, Job, Program, Workload};
use crate::contestant::Contestant;
use crate::load::{self, Load};
use crate::rig::{NEAR_IP, PORT, Rig, stranger};

/// Ethernet, IPv4 and UDP headers, and the FCS.
const OVERHEAD: usize = 14 + 20 + 8 + 4;
/// A turn is disturbed if other programs used more than this much of a core.
const FOREIGN_CORES: f64 = 0.2;
const CARRIER_WAIT: Duration = Duration::from_secs(15);
/// After a change of the load, the rings and buffers fill or drain for this long.
const SETTLE: Duration = Duration::from_millis(10);
/// A trial of a balance lasts for this share of a window.
const TRIAL_SHARE: u32 = 5;
/// A disturbed turn is taken again, up to so many times in all.
const ATTEMPTS: usize = 3;
/// NAPI threads that ran for less than this share of a window cannot have received the load.
const LEAST_NAPI_SHARE: u32 = 20;

#[derive(Clone, Copy)]
pub struct Figures {
    pub mpps: f64,
    /// The cores that the contestant's own process used.
    pub own_cores: f64,
    /// Those, and the cores that the kernel used for it.
    pub cores: f64,
    /// The share of the generator's packets that got through. It is 0 with no generator.
    pub delivered: f64,
    /// Whether the generator was held back, since more load was too much for the contestant.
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

/// A contestant at work, and what is needed to measure it.
struct Meter<'a> {
    job: &'a Job,
    far: &'a Link,
    is_veth: bool,
    contestant: &'a mut Contestant,
    threads: Option<&'a NapiThreads>,
    load: &'a Load,
}

impl Meter<'_> {
    fn sample(&mut self) -> Result<Sample> {
        let packets = match self.job.workload {
            Workload::Txpush | Workload::L2fwd => self.far.received_packets()?,
            Workload::Rxdrop | Workload::Capture => self.contestant.received()?,
        };
        Ok(Sample {
            time: Instant::now(),
            packets,
            offered: self.load.sent(),
            own_cpu: self.contestant.cpu_seconds(),
            napi_cpu: match self.threads {
                Some(threads) => threads.cpu_time()?.as_secs_f64(),
                None => 0.0,
            },
            harness_cpu: cpu::process_seconds(),
            idle: cpu::idle_seconds(),
        })
    }

    /// The figures of the next `window`, in which the generator has this `pace`.
    fn measure(&mut self, window: Duration, pace: Option<f64>) -> Result<Figures> {
        self.load.set_pace(pace);
        thread::sleep(SETTLE);
        let first = self.sample()?;
        thread::sleep(window);
        let last = self.sample()?;

        let seconds = (last.time - first.time).as_secs_f64();
        let packets = (last.packets - first.packets) as f64;
        let offered = (last.offered - first.offered) as f64;
        let own = last.own_cpu - first.own_cpu;
        let napi = last.napi_cpu - first.napi_cpu;
        let harness = last.harness_cpu - first.harness_cpu;
        let busy = cpu::machine_cores() as f64 * seconds - (last.idle - first.idle);
        let unexplained = (busy - own - napi - harness).max(0.0);
        // A NIC's softirqs belong to no thread.
        let used = if self.is_veth { own + napi } else { own + unexplained };
        Ok(Figures {
            mpps: packets / seconds / 1e6,
            own_cores: own / seconds,
            cores: used / seconds,
            delivered: if offered > 0.0 { packets / offered } else { 0.0 },
            is_paced: false,
            disturbed: self.is_veth && unexplained / seconds > FOREIGN_CORES,
        })
    }

    /// Finds the best balance, and then measures it. A machine's speed drifts, so every turn looks anew.
    /// The trials are not reported, so choosing the best of them flatters nobody.
    fn measure_at_best(&mut self, threads: &NapiThreads, window: Duration) -> Result<Figures> {
        let mut measure = |balance: Balance, window| {
            napi::renice(threads, balance.nice());
            self.measure(window, balance.mpps())
        };
        let best = balance::best(|balance| measure(balance, window / TRIAL_SHARE))?;
        let figures = measure(best.balance, window)?;
        Ok(Figures { is_paced: best.holds_back, ..figures })
    }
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

/// A disturbed turn is taken again, whatever its result was.
pub fn take(rig: &Rig, job: &Job, entrant: &Entrant, window: Duration) -> Result<Figures> {
    for _ in 1..ATTEMPTS {
        let figures = attempt(rig, job, entrant, window)?;
        if !figures.disturbed {
            return Ok(figures);
        }
    }
    attempt(rig, job, entrant, window)
}

fn attempt(rig: &Rig, job: &Job, entrant: &Entrant, window: Duration) -> Result<Figures> {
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
    if rig.needs_napi_threads(job) {
        threads = Some(napi::receive_on(rig.cores[1], &near, &far));
        // xskit does this itself. The user's NICs keep their settings.
        if entrant.defers && entrant.program != Program::Xskit {
            napi::defer_interrupts(&near);
        }
    }

    let flows = flows(&near, job, entrant)?;
    let is_veth = near.device()?.driver() == Some("veth");
    let figures = load::under(&far, &flows, rig.cores[0], |load| {
        // Attaching a program resets many NICs.
        let device = far.device()?;
        far.namespace().run(|| device.wait_for_carrier(CARRIER_WAIT))??;
        thread::sleep(window / 5);
        let threads = threads.as_ref();
        let mut meter =
            Meter { job, far: &far, is_veth, contestant: &mut contestant, threads, load };
        match threads {
            Some(threads) => meter.measure_at_best(threads, window),
            None => meter.measure(window, None),
        }
    })?;
    // One that died on the way has no answer.
    contestant.received()?;
    match threads {
        Some(threads) => ensure!(
            threads.cpu_time()? > window / LEAST_NAPI_SHARE,
            "the load did not pass through the NAPI threads"
        ),
        None => ensure!(
            figures.mpps > 0.0,
            "no packet got through; a NIC's counters may need a longer --window"
        ),
    }
    Ok(figures)
}
