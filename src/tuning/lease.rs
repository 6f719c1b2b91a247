//! The settings of NAPI that last for as long as a run: deferred interrupts, and threaded busy polling.

use std::collections::BTreeSet;
use std::time::Duration;

use super::journal::{Journal, unread};
use super::nic::Nic;
use super::record::Owner;
use super::setting::Setting;
use super::store::{self, Locked};
use super::thread_cores::ThreadCores;
use crate::device::{Device, Quirk, napi_thread};
use crate::error::{Error, ErrorKind, Result};
use crate::queue::SocketInfo;
use crate::sys::affinity;
use crate::sys::netlink::{Napi, NapiOption, QueueId, QueueType};
use crate::sys::process::OwningProcess;
use crate::want::{Fallback, FallbackKind};

const OPERATION: &str = "change a NAPI setting";

/// How long packets may wait in the driver, unless the user chooses.
pub(crate) const DEFAULT_DEFERRAL: Duration = Duration::from_micros(20);
/// With no timeout, the kernel would not defer at all.
const SHORTEST_DEFERRAL: Duration = Duration::from_micros(1);
const LONGEST_DEFERRAL: Duration = Duration::from_millis(100);
/// After this many empty polls in a row, a deferred interrupt is unmasked again.
const EMPTY_POLLS: u64 = 2;
/// Of `enum netdev_napi_threaded`.
const NOT_THREADED: u64 = 0;
const THREADED_BUSY_POLL: u64 = 2;

/// The two values that defer interrupts for `timeout`.
pub(super) fn deferral_options(timeout: Duration) -> [(NapiOption, u64); 2] {
    let nanoseconds = timeout.clamp(SHORTEST_DEFERRAL, LONGEST_DEFERRAL).as_nanos() as u64;
    [(NapiOption::GroFlushTimeout, nanoseconds), (NapiOption::DeferHardIrqs, EMPTY_POLLS)]
}

/// How the kernel is to run a queue's driver, in place of an interrupt for each burst.
#[derive(Clone, Debug)]
pub(crate) enum NapiMode {
    /// From a timer with this timeout, while packets keep coming.
    Deferred(Duration),
    /// In a thread that never sleeps.
    Threaded(ThreadCores),
}

/// Whether the sockets' queues are in the mode. They are not yet while a reset hides their NAPI instances.
enum Coverage {
    Whole,
    NotYet,
}

/// Keeps the NAPI instances of some sockets in one mode. Dropping it restores their settings.
#[derive(Debug)]
pub(crate) struct NapiLeases {
    mode: NapiMode,
    /// By the index of the interface. One that has failed is not tried again.
    leases: Vec<(u32, std::result::Result<Lease, Fallback>)>,
}

impl NapiLeases {
    pub(crate) fn new(mode: NapiMode) -> Self {
        Self { mode, leases: Vec::new() }
    }

    /// Puts the queues of `sockets` in the mode, and says where it cannot. A later call covers more
    /// sockets, and the new NAPI instances that some drivers make at each reset.
    pub(crate) fn cover(&mut self, sockets: &[&SocketInfo]) -> Vec<Fallback> {
        for socket in sockets {
            if !self.leases.iter().any(|(index, _)| *index == socket.ifindex()) {
                let lease =
                    Lease::open(socket).map_err(|error| fallback(&self.mode, socket, &error));
                self.leases.push((socket.ifindex(), lease));
            }
        }
        let mut fallbacks = Vec::new();
        for (index, state) in &mut self.leases {
            let own: Vec<_> =
                sockets.iter().copied().filter(|socket| socket.ifindex() == *index).collect();
            if let Ok(lease) = state
                && let Some(first) = own.first()
            {
                match lease.cover(&own, &mut self.mode) {
                    Ok(Coverage::Whole) => {}
                    Ok(Coverage::NotYet) => {
                        let reason = "the queues have no NAPI instances, as while the link is down";
                        let error = Error::invalid(OPERATION, reason, "");
                        fallbacks.push(fallback(&self.mode, first, &error));
                    }
                    Err(error) => *state = Err(fallback(&self.mode, first, &error)),
                }
            }
            fallbacks.extend(state.as_ref().err().cloned());
        }
        fallbacks
    }
}

fn fallback(mode: &NapiMode, socket: &SocketInfo, error: &Error) -> Fallback {
    let kind = match mode {
        NapiMode::Deferred(_) => FallbackKind::InterruptDeferral,
        NapiMode::Threaded(_) => FallbackKind::ThreadedBusyPolling,
    };
    let mut reason = format!("on {}, {}", socket.interface(), error.reason());
    if !error.remedy().is_empty() {
        reason = format!("{reason}; {}", error.remedy());
    }
    Fallback::new(kind, reason)
}

/// Puts back what a killed process left on `device`, if this process may.
pub(crate) fn release_dead_runs(device: &Device) {
    if store::is_in_use()
        && let Ok(mut nic) = Nic::open(device)
        && store::exists(nic.identity)
        && let Ok(mut journal) = Journal::open(&mut nic)
    {
        // What cannot be restored stays in the journal, and `xskit tune --undo` says why.
        let _ = journal.release_dead_runs();
    }
}

/// One run's settings on one interface.
#[derive(Debug)]
struct Lease {
    nic: Nic,
    /// From its first change on.
    run: Option<(Owner, Locked)>,
    process: OwningProcess,
    /// The queues that are in the mode, as long as the interface has the NAPI instances `napis`.
    queues: BTreeSet<QueueId>,
    napis: Vec<u32>,
    /// Whether the settings of the whole interface were changed, which outlast its NAPI instances.
    covers_interface: bool,
}

impl Lease {
    fn open(socket: &SocketInfo) -> Result<Self> {
        if socket.copy_hook.get().is_some() {
            let reason = "the socket gets copies, and is not bound to the interface itself";
            return Err(Error::invalid(OPERATION, reason, "do without it on this port"));
        }
        let Some(device) = socket.device() else {
            let reason = "the interface is not in this thread's network namespace";
            return Err(Error::invalid(OPERATION, reason, "start the run in the socket's"));
        };
        Ok(Self {
            nic: Nic::open(&device).map_err(unread)?,
            run: None,
            process: OwningProcess::current(),
            queues: BTreeSet::new(),
            napis: Vec::new(),
            covers_interface: false,
        })
    }

    fn cover(&mut self, sockets: &[&SocketInfo], mode: &mut NapiMode) -> Result<Coverage> {
        if self.covers_interface {
            return Ok(Coverage::Whole);
        }
        let napis = self.nic.napis().map_err(unread)?;
        let ids: Vec<u32> = napis.iter().map(|napi| napi.id).collect();
        let queues: BTreeSet<QueueId> = sockets.iter().map(|socket| queue_of(socket)).collect();
        if ids == self.napis && queues.is_subset(&self.queues) {
            return Ok(Coverage::Whole);
        }
        let found = self.napis_of(sockets, &napis)?;
        // Where they were known before, the driver is amid a reset.
        if found.is_none() && self.run.is_some() {
            return Ok(Coverage::NotYet);
        }
        let changed = match mode {
            NapiMode::Deferred(timeout) => self.defer(found, *timeout),
            NapiMode::Threaded(_) if self.nic.is_up().map_err(unread)? == Some(false) => {
                return Ok(Coverage::NotYet);
            }
            NapiMode::Threaded(cores) => self.poll_in_threads(found, cores),
        };
        match changed {
            // A reset has just ended an instance.
            Err(error) if error.raw_os_error() == Some(libc::ENOENT) => {
                return Ok(Coverage::NotYet);
            }
            changed => changed?,
        }
        self.queues = queues;
        self.napis = ids;
        Ok(Coverage::Whole)
    }

    /// The NAPI instance of each socket's queue. `None` unless all are known.
    fn napis_of(
        &mut self,
        sockets: &[&SocketInfo],
        napis: &[Napi],
    ) -> Result<Option<Vec<(QueueId, Napi)>>> {
        let told = self.nic.queue_napis().map_err(unread)?;
        let mut found: Vec<(QueueId, Napi)> = Vec::new();
        for socket in sockets {
            let queue = queue_of(socket);
            let from_driver = told.iter().find(|(other, _)| *other == queue).map(|&(_, id)| id);
            let mut napi = None;
            if let Some(id) = from_driver.or_else(|| socket.napi_id()) {
                napi = napis.iter().find(|napi| napi.id == id);
            } else if self.nic.device.has(Quirk::IsPair) {
                // veth does not tell, but makes its instances in the order of its queues.
                napi = napis.get(queue.number as usize);
            }
            let Some(napi) = napi else { return Ok(None) };
            if !found.iter().any(|(_, known)| known.id == napi.id) {
                found.push((queue, napi.clone()));
            }
        }
        Ok(Some(found))
    }

    fn defer(&mut self, napis: Option<Vec<(QueueId, Napi)>>, timeout: Duration) -> Result<()> {
        let napis = napis.filter(|napis| all_have(napis, NapiOption::DeferHardIrqs));
        let mut changes = Vec::new();
        for (option, value) in deferral_options(timeout) {
            match &napis {
                Some(napis) => {
                    changes.extend(
                        napis.iter().map(|(_, napi)| (Setting::Napi(napi.id, option), value)),
                    );
                }
                None => changes.push((Setting::EveryNapi(option), value)),
            }
        }
        self.covers_interface = napis.is_none();
        self.change(&changes)
    }

    fn poll_in_threads(
        &mut self,
        napis: Option<Vec<(QueueId, Napi)>>,
        cores: &mut ThreadCores,
    ) -> Result<()> {
        let remedy = "it needs Linux 6.19 and native mode, and until then the workers only spin";
        let unsupported = |reason| Error::new(ErrorKind::Unsupported, OPERATION, reason, remedy);
        let Some(napis) = napis.filter(|napis| all_have(napis, NapiOption::Threaded)) else {
            return Err(unsupported("the kernel offers no NAPI instance for the queue"));
        };
        let threaded =
            |napi: &Napi| (Setting::Napi(napi.id, NapiOption::Threaded), THREADED_BUSY_POLL);
        let changes: Vec<_> = napis.iter().map(|(_, napi)| threaded(napi)).collect();
        self.change(&changes).map_err(|error| match error.kind() {
            ErrorKind::Unsupported => unsupported("the kernel's NAPI threads cannot busy-poll"),
            _ => error,
        })?;

        let allowed = affinity::allowed_cores().map_err(|errno| Error::os(OPERATION, errno))?;
        let interrupts = self.nic.device.interrupts();
        let now = self.nic.napis().map_err(unread)?;
        for (queue, before) in napis {
            // A thread that was there already is its maker's to place. A new one ends with this lease.
            if before.option(NapiOption::Threaded) == Some(NOT_THREADED)
                && let Some(napi) = now.iter().find(|napi| napi.id == before.id)
                && let Some(thread) = napi_thread(napi)
            {
                let interrupt = interrupts.get(&queue).and_then(|interrupt| interrupt.core);
                let cores = cores.choose((self.nic.device.index(), queue), interrupt, &allowed);
                // With no free core, or without `CAP_SYS_NICE`, the scheduler places it.
                let _ = affinity::confine(thread, &cores);
            }
        }
        Ok(())
    }

    fn change(&mut self, changes: &[(Setting, u64)]) -> Result<()> {
        let mut journal = Journal::open(&mut self.nic)?;
        journal.release_dead_runs()?;
        let (owner, _) = match &mut self.run {
            Some(run) => run,
            none => none.insert(journal.start_run()?),
        };
        for &(setting, value) in changes {
            journal.change(*owner, setting, &vec![value])??;
        }
        Ok(())
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if let Some((owner, lock)) = &self.run
            && self.process.is_current()
        {
            // What cannot be restored now is restored by the next process that finds this run dead.
            if let Ok(mut journal) = Journal::open(&mut self.nic) {
                let _ = journal.release(*owner);
            }
            lock.unlock();
        }
    }
}

fn queue_of(socket: &SocketInfo) -> QueueId {
    let kind = if socket.receives() { QueueType::Rx } else { QueueType::Tx };
    QueueId { kind, number: socket.queue() }
}

fn all_have(napis: &[(QueueId, Napi)], option: NapiOption) -> bool {
    napis.iter().all(|(_, napi)| napi.option(option).is_some())
}
