//! The XDP program's side of a capture: ending it with no packet on its way, and counting the packets
//! that matched and reached no worker.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use xskit::executor::{Handle, Report};
use xskit::{Device, Filter, FilterStatistics, Framing, Port, Program, RecvOnly};

use super::drops::dropped;
use crate::support::error::Result;

pub struct Steering {
    program: Arc<Program>,
    workers: Handle,
    /// Without `--queue`. With it, the other queues' packets are not missing.
    wants_every_queue: bool,
    /// The interfaces that are bound, as they were then.
    devices: Vec<Device>,
    has_new_queues: AtomicBool,
    /// What matched while the port was opening, and so came before the capture.
    unclaimed_before: u64,
    /// The program's counts at the end. `None` inside if they could not be read.
    end: OnceLock<Option<End>>,
}

struct End {
    counts: FilterStatistics,
    /// Every packet that it counted belongs in the capture. At `--count` the later ones do not.
    is_wound_down: bool,
}

/// Packets that belong in the capture, and that no socket's counter has.
#[derive(Clone, Copy, Default)]
pub struct Missed {
    /// They came on a queue with no socket.
    pub unclaimed: u64,
    /// They reached a socket after its last read.
    pub unread: u64,
}

impl Missed {
    pub fn total(self) -> u64 {
        self.unclaimed + self.unread
    }
}

impl Steering {
    pub fn new<F: Framing>(
        port: &Port<RecvOnly, F>,
        workers: Handle,
        wants_every_queue: bool,
    ) -> Result<Self> {
        let program = Arc::clone(port.program().expect("a port that receives has one"));
        let unclaimed_before = program.statistics()?.unclaimed;
        let mut names: Vec<_> =
            port.sockets().iter().map(|socket| socket.info().interface()).collect();
        names.dedup();
        Ok(Self {
            program,
            workers,
            wants_every_queue,
            devices: names.into_iter().map(Device::query).collect::<xskit::Result<_>>()?,
            has_new_queues: AtomicBool::new(false),
            unclaimed_before,
            end: OnceLock::new(),
        })
    }

    /// Call it now and then, since the queues may be gone again by the end.
    pub fn look_for_new_queues(&self) {
        let has_grown = |bound: &Device| {
            Device::query(bound.name()).is_ok_and(|now| now.rx_queues() > bound.rx_queues())
        };
        if self.wants_every_queue && self.devices.iter().any(has_grown) {
            self.has_new_queues.store(true, Ordering::Relaxed);
        }
    }

    pub fn has_new_queues(&self) -> bool {
        self.has_new_queues.load(Ordering::Relaxed)
    }

    /// Has the program leave all further packets to the kernel, and then the workers read what they
    /// still have. It takes some milliseconds.
    pub fn wind_down(&self) {
        self.end.get_or_init(|| {
            self.program.set_filter(&Filter::none()).ok()?;
            Some(End { counts: self.program.statistics().ok()?, is_wound_down: true })
        });
        self.workers.stop();
    }

    /// For a worker that has the capture's last packet.
    pub fn stop_now(&self) {
        self.end.get_or_init(|| {
            Some(End { counts: self.program.statistics().ok()?, is_wound_down: false })
        });
        self.workers.stop();
    }

    /// `None` if their number is unknown.
    pub fn missed(&self, served: &Report) -> Option<Missed> {
        let End { counts, is_wound_down } = self.end.get()?.as_ref()?;
        let mut missed = Missed::default();
        if self.wants_every_queue {
            missed.unclaimed = counts.unclaimed - self.unclaimed_before;
        }
        // Some drivers do not run the program on a new queue, as veth does not in Linux 6.1.
        if self.has_new_queues() && missed.unclaimed == 0 {
            return None;
        }
        if *is_wound_down {
            let received: u64 = served.workers.iter().map(|worker| worker.packets).sum();
            let dropped: u64 = served.sockets.iter().map(dropped).sum();
            missed.unread = counts.socket.saturating_sub(counts.unclaimed + received + dropped);
        }
        Some(missed)
    }
}
