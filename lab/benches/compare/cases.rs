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

/// What every contestant of a case is to do.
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

/// A contestant as the tables name it: a program, with its settings.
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

/// A ratio of xskit to a peer that gets many rounds, and a row in the first table.
pub struct Headline {
    pub workload: Workload,
    pub ours: Entrant,
    pub peer: Entrant,
    /// Whether it is about the rate for each busy core, and not the rate itself.
    pub per_core: bool,
}

const fn rate(workload: Workload, peer: Entrant) -> Headline {
    Headline { workload, ours: XSKIT, peer, per_core: false }
}

const fn per_core(workload: Workload, ours: Entrant) -> Headline {
    Headline { workload, ours, peer: V3, per_core: true }
}

pub const HEADLINES: [Headline; 12] = [
    rate(Txpush, TUNED),
    rate(Txpush, DPDK),
    rate(Txpush, LIBXDP),
    rate(Txpush, XSK_RS),
    rate(Txpush, V2),
    rate(Txpush, UDP),
    rate(Rxdrop, TUNED),
    per_core(Rxdrop, XSKIT),
    per_core(Rxdrop, DEFERRED),
    rate(L2fwd, TUNED),
    per_core(Capture, XSKIT),
    per_core(Capture, DEFERRED),
];

const HEADLINE_ROUNDS: usize = 51;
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
    /// Each with its rounds. The others are compared with the first, which runs in every round.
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

/// An entrant that a headline names gets more rounds.
fn rounds_of(entrant: Entrant, workload: Workload) -> usize {
    for headline in &HEADLINES {
        if headline.workload == workload && (headline.ours == entrant || headline.peer == entrant) {
            return HEADLINE_ROUNDS;
        }
    }
    SOME_ROUNDS
}

fn peers(workload: Workload) -> Case {
    let entrants: &[Entrant] = match workload {
        Txpush => &[XSKIT, XSKIT_64, TUNED, LIBXDP, XSK_RS, DPDK, V2, V3, UDP, UDP_64, UDP_GSO],
        Rxdrop | L2fwd => &[XSKIT, DEFERRED, TUNED, LIBXDP, XSK_RS, DPDK, V2, V3, UDP],
        Capture => &[XSKIT, DEFERRED, TUNED, V2, V3],
    };
    Case {
        group: Group::Peers,
        change: "base".to_owned(),
        job: base(workload),
        entrants: entrants.iter().map(|&entrant| (entrant, rounds_of(entrant, workload))).collect(),
    }
}

fn far_xdp() -> Case {
    let entrants = [XSKIT, TUNED, V2, UDP, UDP_64, UDP_GSO];
    Case {
        group: Group::FarXdp,
        change: "base".to_owned(),
        job: Job { far_xdp: true, ..base(Txpush) },
        entrants: entrants.map(|entrant| (entrant, AXIS_ROUNDS)).to_vec(),
    }
}

fn axes() -> Vec<Case> {
    let mut cases = Vec::new();
    let mut vary = |change: &str, workloads: &[Workload], edit: &dyn Fn(Job) -> Job| {
        for &workload in workloads {
            cases.push(Case {
                group: Group::Axes,
                change: change.to_owned(),
                job: edit(base(workload)),
                entrants: vec![(XSKIT, AXIS_ROUNDS), (TUNED, AXIS_ROUNDS)],
            });
        }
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

fn tuning() -> Vec<Case> {
    let changes = [
        (Txpush, XSKIT, "budget-32", "the kernel's TX budget of 32"),
        (Txpush, TUNED, "cold", "frames in rotation, not hot ones first"),
        (Txpush, XSKIT, "huge", "transparent huge pages"),
        (L2fwd, XSKIT, "huge", "transparent huge pages"),
        (L2fwd, XSKIT, "coloured", "a stride of 4160 bytes"),
        (L2fwd, XSKIT, "watermark", "a kick at 64 packets or after 100 µs"),
        (Rxdrop, XSKIT, "huge", "transparent huge pages"),
        (Rxdrop, XSKIT, "coloured", "a stride of 4160 bytes"),
        (Rxdrop, XSKIT, "few", "1024 fill frames"),
    ];
    let mut cases = Vec::new();
    for (workload, plain, variant, change) in changes {
        cases.push(Case {
            group: Group::Tuning,
            change: change.to_owned(),
            job: base(workload),
            entrants: vec![(plain, SOME_ROUNDS), (Entrant { variant, ..plain }, SOME_ROUNDS)],
        });
    }
    cases
}

pub fn all() -> Vec<Case> {
    let mut cases = Vec::from([Txpush, Rxdrop, L2fwd, Capture].map(peers));
    cases.push(far_xdp());
    cases.extend(axes());
    cases.extend(tuning());
    cases
}
