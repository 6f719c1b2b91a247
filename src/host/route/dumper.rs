//! The thread that dumps the kernel's tables.
//!
//! A dump can wait for the RTNL lock, which any network namespace of the machine can hold for seconds.
//! On a thread of its own, that keeps no notification from being followed.

use std::io;
use std::net::IpAddr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use foldhash::HashSet;
use left_right::{ReadHandle, ReadHandleFactory};
use nix::sys::eventfd::EventFd;
use nix::time::{ClockId, clock_gettime};

use super::config::HostConfig;
use super::exceptions;
use super::multipath::{self, HopChoosers};
use super::neighbours::{self, Neighbours};
use super::route_dump::RouteDump;
use super::rules::{self, FibRules};
use super::schedule::DumpKind;
use super::tables::RoutingTables;
use crate::sys::thread::BackgroundThread;

pub(super) enum Dumped {
    Host(HostConfig, FibRules),
    Neighbours(Neighbours),
    Routes(Box<RouteDump>),
    HopChoices(HopChoosers),
    /// The destinations that have an exception.
    Exceptions(HashSet<IpAddr>),
    Cancelled,
}

pub(super) struct DumpOutcome {
    pub(super) result: io::Result<Dumped>,
    /// The CPU time, which leaves sleeping for a lock out.
    pub(super) cost: Duration,
}

/// Does one dump at a time. Dropping it stops the thread, and waits for it.
pub(super) struct Dumper {
    _thread: BackgroundThread,
    jobs: mpsc::Sender<DumpJob>,
    outcomes: mpsc::Receiver<DumpOutcome>,
    is_cancelled: Arc<AtomicBool>,
}

enum DumpJob {
    /// With the host's configuration as it is known.
    Dump(DumpKind, Arc<HostConfig>),
    Stop,
}

impl Dumper {
    /// The thread inherits the caller's network namespace. It writes `wakeup` after each dump.
    pub(super) fn new(
        wakeup: Arc<EventFd>,
        tables: ReadHandleFactory<RoutingTables>,
    ) -> io::Result<Self> {
        let (jobs, job_receiver) = mpsc::channel();
        let (outcome_sender, outcomes) = mpsc::channel();
        let is_cancelled = Arc::new(AtomicBool::new(false));
        let stop = {
            let jobs = jobs.clone();
            let is_cancelled = Arc::clone(&is_cancelled);
            move || {
                is_cancelled.store(true, Ordering::Relaxed);
                let _ = jobs.send(DumpJob::Stop);
            }
        };
        let cancel_flag = Arc::clone(&is_cancelled);
        let thread = BackgroundThread::spawn("xskit-tables", stop, move |_| {
            let tables = tables.handle();
            while let Ok(DumpJob::Dump(kind, host)) = job_receiver.recv() {
                let start = cpu_time();
                let result = dump(kind, &host, &tables, &cancel_flag);
                let cost = cpu_time().saturating_sub(start);
                let _ = outcome_sender.send(DumpOutcome { result, cost });
                let _ = wakeup.write(1);
            }
        })?;
        Ok(Self { _thread: thread, jobs, outcomes, is_cancelled })
    }

    /// The outcome of the last dump must have been taken.
    pub(super) fn start(&self, kind: DumpKind, host: &Arc<HostConfig>) {
        self.is_cancelled.store(false, Ordering::Relaxed);
        let _ = self.jobs.send(DumpJob::Dump(kind, Arc::clone(host)));
    }

    /// Ends a dump of routes early. It still has an outcome.
    pub(super) fn cancel(&self) {
        self.is_cancelled.store(true, Ordering::Relaxed);
    }

    pub(super) fn take_outcome(&self) -> Option<DumpOutcome> {
        self.outcomes.try_recv().ok()
    }
}

fn dump(
    kind: DumpKind,
    known: &HostConfig,
    tables: &ReadHandle<RoutingTables>,
    is_cancelled: &AtomicBool,
) -> io::Result<Dumped> {
    Ok(match kind {
        DumpKind::Host => {
            let host = known.read_again()?;
            let rules = rules::dump(&host)?;
            Dumped::Host(host, rules)
        }
        DumpKind::Neighbours => Dumped::Neighbours(neighbours::dump()?),
        DumpKind::Routes(version) => match RouteDump::read(version, is_cancelled)? {
            Some(route_dump) => Dumped::Routes(Box::new(route_dump)),
            None => Dumped::Cancelled,
        },
        DumpKind::HopChoices => Dumped::HopChoices(multipath::verify_groups(tables)?),
        DumpKind::Exceptions => Dumped::Exceptions(exceptions::dump()?),
    })
}

fn cpu_time() -> Duration {
    clock_gettime(ClockId::CLOCK_THREAD_CPUTIME_ID).map_or(Duration::ZERO, Duration::from)
}
