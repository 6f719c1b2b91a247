//! Fitting a NIC's settings to AF_XDP, and putting them back. `xskit tune` is these calls.
//!
//! ```no_run
//! use xskit::{Device, tuning};
//!
//! let device = Device::query("eth0")?;
//! for change in tuning::advise(&device, None)? {
//!     println!("# {}\n{}", change.reason, change.command);
//! }
//! tuning::apply(&device, None)?;
//! tuning::undo(&device)?;
//! # Ok::<(), xskit::Error>(())
//! ```
//!
//! The [manual](crate::manual::tool::tune) says what is changed, and how the journal works.

// `advice` decides what to change, and `journal` changes it so that it can be undone. A `lease` uses the
// journal for as long as a run lasts. `setting` names the settings, and `nic` reads and writes them.
// `record` is the journal's contents, and `store` its files. `thread_cores` places the kernel's
// busy-polling threads for a lease.
mod advice;
mod journal;
mod lease;
mod nic;
mod record;
mod setting;
mod store;
mod thread_cores;

use std::collections::BTreeMap;

use self::advice::{Facts, Step};
use self::journal::{Journal, Outcome, unread};
pub(crate) use self::lease::{DEFAULT_DEFERRAL, NapiLeases, NapiMode, release_dead_runs};
use self::nic::Nic;
use self::record::Owner;
use self::setting::Setting;
pub(crate) use self::thread_cores::ThreadCores;
use crate::device::{Device, Machine, Quirk};
use crate::error::{Error, Result};
use crate::sys::netlink::NapiOption;

const OPERATION: &str = "tune the interface";

/// One change of a setting.
#[derive(Debug)]
#[non_exhaustive]
pub struct Change {
    /// Why it is made, in sentences.
    pub reason: String,
    /// A shell command that makes it, or a comment where no command can.
    pub command: String,
    /// Why it was tried and not made.
    pub refusal: Option<Error>,
}

/// What [`apply`] would do, in order. This changes nothing, and needs no privileges.
///
/// By default a NIC gets as many `queues` as can each have two physical cores near it, among those that
/// this thread may use. A software interface keeps its queues.
///
/// # Errors
///
/// [`InvalidInput`](crate::ErrorKind::InvalidInput) if the interface is down or cannot have `queues`,
/// or as for [`Device::features`].
pub fn advise(device: &Device, queues: Option<u32>) -> Result<Vec<Change>> {
    on_nic(device, |nic| {
        let facts = read_facts(nic)?;
        let queues = choose_queues(&nic.device, &facts, queues)?;
        let mut changes = Vec::new();
        for Step { setting, value, reason } in facts.advise(queues) {
            let command = match setting {
                Setting::Interrupt(queue) if queues != facts.queues => format!(
                    "# queue {} to core {}; with its new channels, tune can tell the interrupt's number",
                    queue.number, value[0]
                ),
                _ => nic.command(setting, &value),
            };
            changes.push(Change { reason, command, refusal: None });
        }
        Ok(changes)
    })
}

/// Follows [the advice](advise), and says what it did. The earlier values go to a journal first, from
/// which [`undo`] restores them. Changing the channels or the rings drops most NICs' link for seconds.
///
/// A change that the driver refuses has a [`refusal`](Change::refusal), and the others are still made.
///
/// # Errors
///
/// As for [`advise`]; [`Busy`](crate::ErrorKind::Busy) if the number of queues would change under an
/// AF_XDP socket; or if the journal cannot be written. What was changed until then can be undone.
pub fn apply(device: &Device, queues: Option<u32>) -> Result<Vec<Change>> {
    on_nic(device, |nic| {
        let mut journal = Journal::open(nic)?;
        let mut changes = reported(journal.release_dead_runs()?, LEFT_BY_RUN);
        let mut facts = read_facts(journal.nic)?;
        let queues = choose_queues(&journal.nic.device, &facts, queues)?;
        if queues != facts.queues {
            journal.check_no_socket(OPERATION)?;
            let mut steps = facts.advise(queues);
            steps.retain(|step| matches!(step.setting, Setting::RssTable | Setting::Channels));
            changes.extend(take_steps(&mut journal, steps)?);
            facts = read_facts(journal.nic)?;
        }
        // New rings can come with new interrupts too.
        let mut steps = facts.advise(facts.queues);
        steps.retain(|step| step.setting == Setting::Rings);
        changes.extend(take_steps(&mut journal, steps)?);

        let mut steps = read_facts(journal.nic)?.advise(facts.queues);
        steps.retain(|step| step.setting != Setting::Rings);
        changes.extend(take_steps(&mut journal, steps)?);
        Ok(changes)
    })
}

/// Puts back what was there before the first [`apply`], and whatever a killed process left of
/// [deferred interrupts](crate::executor::Executor::defer_interrupts). It says what it did.
///
/// A setting that someone else has changed since stays as it is. One that the driver
/// [refuses](Change::refusal) to restore stays in the journal.
///
/// # Errors
///
/// [`InvalidInput`](crate::ErrorKind::InvalidInput) if the interface is down and so hides a setting;
/// [`Malformed`](crate::ErrorKind::Malformed) for a journal of another version; or as for [`apply`].
pub fn undo(device: &Device) -> Result<Vec<Change>> {
    on_nic(device, |nic| {
        if !store::exists(nic.identity) {
            return Ok(Vec::new());
        }
        let mut journal = Journal::open(nic)?;
        let mut changes = reported(journal.release_dead_runs()?, LEFT_BY_RUN);
        changes.extend(reported(journal.release(Owner::Tune)?, "These are the earlier values."));
        Ok(changes)
    })
}

const LEFT_BY_RUN: &str = "A process ended without restoring these.";

fn on_nic<T>(device: &Device, work: impl FnOnce(&mut Nic) -> Result<T>) -> Result<T> {
    device.check_in_reach(OPERATION)?;
    let nic = Nic::open(&Device::query(device.name())?).map_err(unread);
    nic.and_then(|mut nic| work(&mut nic)).map_err(|error| error.on(device.name()))
}

fn read_facts(nic: &mut Nic) -> Result<Facts> {
    if !nic.device.is_up() {
        let reason = "it is down, which hides its interrupts";
        return Err(Error::invalid(OPERATION, reason, "switch it on with `ip link set`"));
    }
    let mut known = vec![
        Setting::EveryNapi(NapiOption::DeferHardIrqs),
        Setting::EveryNapi(NapiOption::GroFlushTimeout),
        Setting::Channels,
        Setting::Rings,
        Setting::UdpHash(4),
        Setting::UdpHash(6),
        Setting::RssTable,
    ];
    known.extend(nic.irqs().keys().map(|&queue| Setting::Interrupt(queue)));
    let mut settings = BTreeMap::new();
    for setting in known {
        let value = nic.read(setting).map_err(unread)?;
        if !value.is_empty() {
            settings.insert(setting, value);
        }
    }
    let ethtool = nic.ethtool().map_err(|errno| Error::os(OPERATION, errno))?;
    Ok(Facts {
        machine: Machine::read().map_err(|errno| Error::os(OPERATION, errno))?,
        node: nic.device.numa_node(),
        queues: nic.device.rx_queues(),
        max_tx_channels: ethtool.max_tx_channels().unwrap_or(0),
        max_rings: ethtool.max_rings().unwrap_or_default(),
        settings,
    })
}

fn choose_queues(device: &Device, facts: &Facts, asked: Option<u32>) -> Result<u32> {
    let is_fixed = !facts.settings.contains_key(&Setting::Channels);
    let most = device.max_queues();
    if let Some(queues) = asked {
        if queues == facts.queues || (!is_fixed && (1..=most).contains(&queues)) {
            return Ok(queues);
        }
        let reason = format!("{} cannot have {queues} queues", device.the_driver());
        let range = if is_fixed { facts.queues.to_string() } else { format!("1 to {most}") };
        return Err(Error::invalid(OPERATION, reason, format!("choose {range}")));
    }
    if is_fixed || device.is_software() {
        return Ok(facts.queues);
    }
    let mut queues = facts.fitting_queues().min(device.native_queue_limit().unwrap_or(most));
    if device.has(Quirk::GrowsQueues) {
        // If a queue is spare for each core, a program adds those, and they have no zero-copy mode.
        queues = queues.max((most + 1).saturating_sub(facts.machine.cores.len() as u32));
    }
    Ok(queues)
}

fn take_steps(journal: &mut Journal<'_>, steps: Vec<Step>) -> Result<Vec<Change>> {
    let mut changes = Vec::new();
    for Step { setting, value, reason } in steps {
        let command = journal.nic.command(setting, &value);
        let refusal = journal.change(Owner::Tune, setting, &value)?.err();
        changes.push(Change { reason, command, refusal });
    }
    Ok(changes)
}

fn reported(outcomes: Vec<Outcome>, reason: &str) -> Vec<Change> {
    let report = |outcome| {
        let (reason, command, refusal) = match outcome {
            Outcome::Restored(command) => (reason, command, None),
            Outcome::Refused(command, error) => (reason, command, Some(error)),
            Outcome::LeftAlone(setting) => {
                ("Someone else has changed these since.", format!("# {setting} stays"), None)
            }
        };
        Change { reason: reason.to_owned(), command, refusal }
    };
    outcomes.into_iter().map(report).collect()
}
