//! Who runs what, and for how many rounds.

use Workload::{Capture, L2fwd, Rxdrop, Txpush};

#[derive(Clone, Copy, PartialEq)]
pub enum Workload {
    Txpush,
    Rxdrop,
    L2fwd,
    Capture,
}

impl Workload {
    pub fn name(self) -> &'static str {
        match self {
            Txpush => "txpush",
            Rxdrop => "rxdrop",
            L2fwd => "l2fwd",
            Capture => "capture",
        }
    }
}

#[derive(Clone, Copy)]
pub struct Job {
    pub workload: Workload,
    /// On the wire, with the FCS.
    pub size: usize,
    pub mode: &'static str,
    pub batch: usize,
    pub queues: u32,
    pub wait: &'static str,
    /// Whether the far end drops packets in an XDP program. Otherwise its kernel does.
    pub far_xdp: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Program {
    Xskit,
    Libxdp,
    XskRs,
    Dpdk,
    AfPacket,
    Udp,
}

#[derive(Clone, Copy, PartialEq)]
pub struct Entrant {
    pub name: &'static str,
    pub program: Program,
    pub variant: &'static str,
    /// In place of the job's.
    pub batch: Option<usize>,
}

const fn entrant(name: &'static str, program: Program, variant: &'static str) -> Entrant {
    Entrant { name, program, variant, batch: None }
}

const fn at_64(entrant: Entrant) -> Entrant {
    Entrant { batch: Some(64), ..entrant }
}

const XSKIT: Entrant = entrant("xskit", Program::Xskit, "defaults");
const XSKIT_64: Entrant = at_64(entrant("xskit, batch 64", Program::Xskit, "defaults"));
const DEFERRED: Entrant = entrant("xskit, deferred", Program::Xskit, "deferred");
const TUNED: Entrant = entrant("libxdp, tuned", Program::Libxdp, "tuned");
const LIBXDP: Entrant = at_64(entrant("libxdp, defaults", Program::Libxdp, "defaults"));
const XSK_RS: Entrant = at_64(entrant("xsk-rs", Program::XskRs, "defaults"));
const DPDK: Entrant = entrant("DPDK", Program::Dpdk, "defaults");
const V2: Entrant = entrant("AF_PACKET V2", Program::AfPacket, "v2");
const V3: Entrant = entrant("AF_PACKET V3", Program::AfPacket, "v3");
const UDP: Entrant = entrant("UDP", Program::Udp, "defaults");
const UDP_64: Entrant = at_64(entrant("UDP, batch 64", Program::Udp, "defaults"));
const UDP_GSO: Entrant = entrant("UDP with GSO", Program::Udp, "gso");

/// The least that xskit should reach over veth, as a multiple of a peer.
pub struct Target {
    pub workload: Workload,
    pub ours: Entrant,
    pub peer: Entrant,
    /// Whether it is about the rate for each busy core, and not the rate itself.
    pub per_core: bool,
    pub least: f64,
}

const fn rate(workload: Workload, peer: Entrant, least: f64) -> Target {
    Target { workload, ours: XSKIT, peer, per_core: false, least }
}

const fn per_core(workload: Workload, ours: Entrant, least: f64) -> Target {
    Target { workload, ours, peer: V3, per_core: true, least }
}

pub const TARGETS: [Target; 12] = [
    rate(Txpush, TUNED, 0.97),
    rate(Txpush, DPDK, 1.0),
    rate(Txpush, LIBXDP, 1.08),
    rate(Txpush, XSK_RS, 1.08),
    rate(Txpush, V2, 1.6),
    rate(Txpush, UDP, 2.0),
    rate(Rxdrop, TUNED, 0.97),
    per_core(Rxdrop, XSKIT, 0.8),
    per_core(Rxdrop, DEFERRED, 1.0),
    rate(L2fwd, TUNED, 0.97),
    per_core(Capture, XSKIT, 0.8),
    per_core(Capture, DEFERRED, 1.0),
];

const TARGET_ROUNDS: usize = 51;
const SOME_ROUNDS: usize = 9;
const AXIS_ROUNDS: usize = 21;

#[derive(Clone, Copy, PartialEq)]
pub enum Group {
    /// The base job, for everybody.
    Peers,
    /// txpush, to a far end that drops in XDP.
    FarXdp,
    /// One change to the job, for xskit and tuned C.
    Axes,
    /// One change to a contestant, against itself without it.
    Tuning,
}

pub struct Case {
    pub group: Group,
    pub change: String,
    pub job: Job,
    /// Each with its rounds. The first is the yardstick, and runs in every round.
    pub entrants: Vec<(Entrant, usize)>,
}

impl Case {
    pub fn name(&self) -> String {
        let group = match self.group {
            Group::Peers => "peers",
            Group::FarXdp => "far-xdp",
            Group::Axes => "axes",
            Group::Tuning => "tuning",
        };
        format!("{group}/{}/{}", self.job.workload.name(), self.change)
    }
}

fn base(workload: Workload) -> Job {
    Job {
        workload,
        size: 64,
        mode: "native",
        batch: 256,
        queues: 1,
        wait: "Coalesce",
        far_xdp: false,
    }
}

fn peers() -> impl Iterator<Item = Case> {
    let all = [TUNED, LIBXDP, XSK_RS, DPDK, V2, V3, UDP];
    [Txpush, Rxdrop, L2fwd, Capture].into_iter().map(move |workload| {
        let rounds = |peer| {
            let names = |it: &Target| it.workload == workload && [it.ours, it.peer].contains(&peer);
            let is_target = TARGETS.iter().any(names);
            (peer, if is_target { TARGET_ROUNDS } else { SOME_ROUNDS })
        };
        let entrants = match workload {
            Txpush => [&[XSKIT, XSKIT_64][..], &all, &[UDP_64, UDP_GSO]].concat(),
            Rxdrop | L2fwd => [&[XSKIT, DEFERRED][..], &all].concat(),
            Capture => vec![XSKIT, DEFERRED, TUNED, V2, V3],
        };
        let entrants = entrants.into_iter().map(rounds).collect();
        Case { group: Group::Peers, change: "base".to_owned(), job: base(workload), entrants }
    })
}

fn far_xdp() -> Case {
    Case {
        group: Group::FarXdp,
        change: "base".to_owned(),
        job: Job { far_xdp: true, ..base(Txpush) },
        entrants: [XSKIT, TUNED, V2, UDP, UDP_64, UDP_GSO].map(|it| (it, AXIS_ROUNDS)).to_vec(),
    }
}

fn axes() -> Vec<Case> {
    let mut cases = Vec::new();
    let mut vary = |change: &str, workloads: &[Workload], edit: &dyn Fn(Job) -> Job| {
        cases.extend(workloads.iter().map(|&workload| Case {
            group: Group::Axes,
            change: change.to_owned(),
            job: edit(base(workload)),
            entrants: vec![(XSKIT, AXIS_ROUNDS), (TUNED, AXIS_ROUNDS)],
        }));
    };
    vary("1500 bytes", &[Txpush, Rxdrop, L2fwd, Capture], &|job| Job { size: 1500, ..job });
    vary("generic", &[Rxdrop, L2fwd], &|job| Job { mode: "generic", ..job });
    for batch in [1, 8, 64] {
        vary(&format!("batch {batch}"), &[Txpush, L2fwd], &|job| Job { batch, ..job });
    }
    vary("two queues", &[Txpush, Rxdrop, L2fwd], &|job| Job { queues: 2, ..job });
    for wait in ["Adaptive", "Spin", "BusyPoll", "Sleep", "tokio"] {
        vary(wait, &[L2fwd], &|job| Job { wait, ..job });
    }
    cases
}

fn tuning() -> impl Iterator<Item = Case> {
    [
        (Txpush, XSKIT, "budget-32", "the kernel's TX budget of 32"),
        (Txpush, TUNED, "cold", "frames in rotation, not hot ones first"),
        (Txpush, XSKIT, "huge", "transparent huge pages"),
        (L2fwd, XSKIT, "huge", "transparent huge pages"),
        (L2fwd, XSKIT, "coloured", "a stride of 4160 bytes"),
        (L2fwd, XSKIT, "watermark", "a kick at 64 packets or after 100 µs"),
        (Rxdrop, XSKIT, "huge", "transparent huge pages"),
        (Rxdrop, XSKIT, "coloured", "a stride of 4160 bytes"),
        (Rxdrop, XSKIT, "few", "1024 fill frames"),
    ]
    .into_iter()
    .map(|(workload, plain, variant, change)| Case {
        group: Group::Tuning,
        change: change.to_owned(),
        job: base(workload),
        entrants: vec![(plain, SOME_ROUNDS), (Entrant { variant, ..plain }, SOME_ROUNDS)],
    })
}

pub fn all() -> impl Iterator<Item = Case> {
    peers().chain([far_xdp()]).chain(axes()).chain(tuning())
}
