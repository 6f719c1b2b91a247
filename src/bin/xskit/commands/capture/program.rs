//! The XDP program's side of a capture: ending it with no packet on its way, and counting the packets
//! that matched and reached no worker.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use xskit::diagnostics::Counts;
use xskit::executor::Handle;
use xskit::program::FilterStatistics;
use xskit::socket::RecvOnly;
use xskit::umem::Framing;
use xskit::{Device, Filter, Port, Program};

use super::receive::kernel_drops;
use crate::support::error::Result;

pub struct CaptureProgram {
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
    final_counts: OnceLock<Option<FinalCounts>>,
}

struct FinalCounts {
    matched: FilterStatistics,
    /// Every packet that the program counted belongs in the capture. At `--count` the later ones do not.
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

impl CaptureProgram {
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
            final_counts: OnceLock::new(),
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
        self.final_counts.get_or_init(|| {
            self.program.set_filter(&Filter::none()).ok()?;
            Some(FinalCounts { matched: self.program.statistics().ok()?, is_wound_down: true })
        });
        self.workers.stop();
    }

    /// For a worker that has the capture's last packet.
    pub fn stop_now(&self) {
        self.final_counts.get_or_init(|| {
            Some(FinalCounts { matched: self.program.statistics().ok()?, is_wound_down: false })
        });
        self.workers.stop();
    }

    /// Takes the final counts of the `sockets`. It gives `None` if the number of missed packets is unknown.
    pub fn missed(&self, sockets: &Counts) -> Option<Missed> {
        let FinalCounts { matched, is_wound_down } = self.final_counts.get()?.as_ref()?;
        let mut missed = Missed::default();
        if self.wants_every_queue {
            missed.unclaimed = matched.unclaimed - self.unclaimed_before;
        }
        // Some drivers do not run the program on a new queue, as veth does not in Linux 6.1.
        if self.has_new_queues() && missed.unclaimed == 0 {
            return None;
        }
        if *is_wound_down {
            let accounted_for = matched.unclaimed + sockets.rx_packets + kernel_drops(sockets);
            missed.unread = matched.socket.saturating_sub(accounted_for);
        }
        Some(missed)
    }
}
