//! Who runs what.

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
    IoUring,
}

/// A contestant as the tables name it: a program, with its settings.
#[derive(Clone, Copy, PartialEq)]
pub struct Entrant {
    pub name: &'static str,
    pub program: Program,
    pub variant: &'static str,
    /// In place of the job's.
    pub batch: Option<usize>,
    /// Whether the near end's interrupts are deferred.
    pub defers: bool,
}

const fn entrant(name: &'static str, program: Program, variant: &'static str) -> Entrant {
    Entrant { name, program, variant, batch: None, defers: false }
}

const fn at_64(entrant: Entrant) -> Entrant {
    Entrant { batch: Some(64), ..entrant }
}

const fn deferring(entrant: Entrant) -> Entrant {
    Entrant { defers: true, ..entrant }
}

/// The batch size is the executor's default, and the peers may have larger batches.
pub const XSKIT: Entrant = at_64(entrant("xskit", Program::Xskit, "defaults"));
const DEFERRED: Entrant = deferring(Entrant { name: "xskit, deferred", ..XSKIT });
pub const TUNED: Entrant = entrant("libxdp, tuned", Program::Libxdp, "tuned");
pub const LIBXDP: Entrant = at_64(entrant("libxdp, defaults", Program::Libxdp, "defaults"));
const XSK_RS: Entrant = at_64(entrant("xsk-rs", Program::XskRs, "defaults"));
const DPDK: Entrant = entrant("DPDK", Program::Dpdk, "defaults");
const V2: Entrant = entrant("AF_PACKET V2", Program::AfPacket, "v2");
pub const V3: Entrant = entrant("AF_PACKET V3", Program::AfPacket, "v3");
pub const SENDMMSG: Entrant = entrant("sendmmsg", Program::Udp, "defaults");
pub const GSO: Entrant = entrant("sendmmsg with GSO", Program::Udp, "gso");
pub const RECVMMSG: Entrant = deferring(entrant("recvmmsg", Program::Udp, "defaults"));
pub const GRO: Entrant = deferring(entrant("recvmmsg with GRO", Program::Udp, "gro"));
const IO_URING: Entrant = deferring(entrant("io_uring", Program::IoUring, "defaults"));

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
    /// The others are compared with the first.
    pub entrants: Vec<Entrant>,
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

fn peers(workload: Workload) -> Case {
    let entrants: &[Entrant] = match workload {
        Txpush => &[XSKIT, TUNED, LIBXDP, XSK_RS, DPDK, V2, V3, SENDMMSG, GSO],
        Rxdrop | L2fwd => {
            &[XSKIT, DEFERRED, TUNED, LIBXDP, XSK_RS, DPDK, V2, V3, RECVMMSG, IO_URING, GRO]
        }
        Capture => &[XSKIT, DEFERRED, TUNED, V2, V3],
    };
    Case {
        group: Group::Peers,
        change: "base".to_owned(),
        job: base(workload),
        entrants: entrants.to_vec(),
    }
}

fn far_xdp() -> Case {
    Case {
        group: Group::FarXdp,
        change: "base".to_owned(),
        job: Job { far_xdp: true, ..base(Txpush) },
        entrants: vec![XSKIT, TUNED, V2, SENDMMSG, GSO],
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
                entrants: vec![Entrant { batch: None, ..XSKIT }, TUNED],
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
            entrants: vec![plain, Entrant { variant, ..plain }],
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
