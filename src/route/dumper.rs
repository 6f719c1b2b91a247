//! The thread that dumps the kernel's tables.
//!
//! A dump can wait for the RTNL lock, which any network namespace of the machine can hold for seconds.
//! On a thread of its own, that keeps no notification from being followed.

use std::io;
use std::net::IpAddr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;
use std::time::Duration;

use foldhash::HashSet;
use nix::sys::eventfd::EventFd;
use nix::time::{ClockId, clock_gettime};

use super::exceptions;
use super::host::Host;
use super::neighbours::{self, Neighbours};
use super::reload::Reload;
use super::rules::{self, Rules};
use super::schedule::Subject;
use crate::privilege;

pub(super) enum Dumped {
    Host(Host, Rules),
    Neighbours(Neighbours),
    Routes(Box<Reload>),
    /// The destinations that have one.
    Exceptions(HashSet<IpAddr>),
    Cancelled,
}

pub(super) struct Report {
    pub(super) result: io::Result<Dumped>,
    /// The CPU time, which leaves sleeping for a lock out.
    pub(super) cost: Duration,
}

/// Does one dump at a time. Dropping it stops the thread, and waits for it.
pub(super) struct Dumper {
    /// `None` only during the drop.
    running: Option<(mpsc::Sender<Job>, JoinHandle<()>)>,
    reports: mpsc::Receiver<Report>,
    is_cancelled: Arc<AtomicBool>,
}

/// With the host as it is known.
type Job = (Subject, Arc<Host>);

impl Dumper {
    /// The thread inherits the caller's network namespace. It writes `wakeup` after each report.
    pub(super) fn new(wakeup: Arc<EventFd>) -> io::Result<Self> {
        let (job_sender, jobs) = mpsc::channel::<Job>();
        let (report_sender, reports) = mpsc::channel();
        let is_cancelled = Arc::<AtomicBool>::default();
        let flag = Arc::clone(&is_cancelled);
        let thread = privilege::spawn_powerless("xskit-tables", move || {
            for (subject, host) in jobs {
                let start = cpu_time();
                let result = dump(subject, &host, &flag);
                let cost = cpu_time().saturating_sub(start);
                let _ = report_sender.send(Report { result, cost });
                let _ = wakeup.write(1);
            }
        })?;
        Ok(Self { running: Some((job_sender, thread)), reports, is_cancelled })
    }

    /// The last dump must have been reported.
    pub(super) fn start(&self, subject: Subject, host: &Arc<Host>) {
        self.is_cancelled.store(false, Ordering::Relaxed);
        if let Some((jobs, _)) = &self.running {
            let _ = jobs.send((subject, Arc::clone(host)));
        }
    }

    /// Ends a dump of routes early. It is still reported.
    pub(super) fn cancel(&self) {
        self.is_cancelled.store(true, Ordering::Relaxed);
    }

    pub(super) fn take_report(&self) -> Option<Report> {
        self.reports.try_recv().ok()
    }
}

impl Drop for Dumper {
    fn drop(&mut self) {
        self.cancel();
        if let Some((jobs, thread)) = self.running.take() {
            drop(jobs);
            let _ = thread.join();
        }
    }
}

fn dump(subject: Subject, known: &Host, is_cancelled: &AtomicBool) -> io::Result<Dumped> {
    Ok(match subject {
        Subject::Host => {
            let host = known.read_again()?;
            let rules = rules::read(&host)?;
            Dumped::Host(host, rules)
        }
        Subject::Neighbours => Dumped::Neighbours(neighbours::read()?),
        Subject::Routes(family) => match Reload::read(family, is_cancelled)? {
            Some(reload) => Dumped::Routes(Box::new(reload)),
            None => Dumped::Cancelled,
        },
        Subject::Exceptions => Dumped::Exceptions(exceptions::dump()?),
    })
}

fn cpu_time() -> Duration {
    clock_gettime(ClockId::CLOCK_THREAD_CPUTIME_ID).map_or(Duration::ZERO, Duration::from)
}
