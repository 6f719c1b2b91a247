//! Changing settings so that they can be put back, even after a SIGKILL at any step.
//!
//! Before each write, the journal is saved with the value to go back to and with the values that the
//! setting may then have. So a value that the journal does not expect is someone else's, and stays.

use std::collections::BTreeSet;
use std::io;

use super::nic::Nic;
use super::record::{Entry, Expected, Owner, Record};
use super::setting::{Setting, Value};
use super::store::{Locked, Store};
use crate::error::{Error, ErrorKind, Result};

const CHANGE: &str = "change a setting";
const RESTORE: &str = "restore the settings";

/// An interface's journal, which is locked while this lives.
pub(super) struct Journal<'a> {
    pub(super) nic: &'a mut Nic,
    store: Store,
    record: Record,
}

/// What became of one setting when its owner left.
pub(super) enum Outcome {
    /// With the command that does the same.
    Restored(String),
    Refused(String, Error),
    /// Someone else has changed it since.
    LeftAlone(Setting),
}

impl<'a> Journal<'a> {
    pub(super) fn open(nic: &'a mut Nic) -> Result<Self> {
        let store = Store::lock(nic.identity)?;
        let record = store.load()?;
        Ok(Self { nic, store, record })
    }

    /// A new owner. It counts as alive for as long as the lock is held.
    pub(super) fn start_run(&self) -> Result<(Owner, Locked)> {
        let known = self.runs();
        let mut number = 0;
        loop {
            number += 1;
            let run = Owner::Run(number);
            if !known.contains(&run)
                && let Some(lock) = self.store.try_lock_run(run)?
            {
                return Ok((run, lock));
            }
        }
    }

    fn runs(&self) -> BTreeSet<Owner> {
        let wishes = self.record.values().flat_map(|entry| &entry.wishes);
        wishes.map(|(owner, _)| *owner).filter(|owner| *owner != Owner::Tune).collect()
    }

    /// Puts back what runs have left that were killed, or had lost their capabilities.
    pub(super) fn release_dead_runs(&mut self) -> Result<Vec<Outcome>> {
        let mut outcomes = Vec::new();
        for run in self.runs() {
            if let Some(lock) = self.store.try_lock_run(run)? {
                lock.unlock();
                outcomes.extend(self.release(run)?);
            }
        }
        Ok(outcomes)
    }

    /// Writes `value` for `owner`. The inner error is the kernel's refusal, after which the journal can
    /// still be used.
    pub(super) fn change(
        &mut self,
        owner: Owner,
        setting: Setting,
        value: &Value,
    ) -> Result<Result<()>> {
        let dependents = self.dependents(setting)?;
        for &dependent in &dependents {
            self.track(owner, dependent)?.expected = Expected::Anything;
        }
        self.track(owner, setting)?.expect_also(value.clone());
        self.store.save(&self.record)?;

        let written = self.nic.write(setting, value);

        for changed in dependents.into_iter().chain([setting]) {
            let now = self.nic.read(changed).map_err(unread)?;
            let entry = self.entry(changed);
            entry.expected = Expected::OneOf(vec![now.clone()]);
            entry.wish(owner, now);
        }
        self.store.save(&self.record)?;
        Ok(written.map_err(|error| refused(CHANGE, &error)))
    }

    /// Gives each setting of `owner` the value that it would have without that owner.
    pub(super) fn release(&mut self, owner: Owner) -> Result<Vec<Outcome>> {
        let is_hidden_while_down = self.record.iter().any(|(setting, entry)| {
            setting.needs_link() && entry.is_owned_by(owner) && !entry.before.is_empty()
        });
        match self.nic.is_up().map_err(unread)? {
            None => self.record.clear(),
            Some(false) if is_hidden_while_down => {
                let reason = "the interface is down, which hides its interrupts and NAPI instances";
                return Err(Error::invalid(RESTORE, reason, "switch it on, and undo again"));
            }
            Some(_) => {}
        }
        let mut outcomes = self.prepare_release(owner)?;
        self.store.save(&self.record)?;

        let mut has_wrong_queues = false;
        for setting in self.settings_of(owner) {
            // These two are of the queues that the channels make, and so wait for the next try.
            let mut stays =
                has_wrong_queues && matches!(setting, Setting::RssTable | Setting::Interrupt(_));
            let target = self.entry(setting).without(owner).clone();
            let mut now = self.nic.read(setting).map_err(unread)?;
            if !stays && now != target && !now.is_empty() && !target.is_empty() {
                let command = self.nic.command(setting, &target);
                match self.nic.write(setting, &target) {
                    Ok(()) => outcomes.push(Outcome::Restored(command)),
                    Err(error) => {
                        outcomes.push(Outcome::Refused(command, refused(RESTORE, &error)));
                        has_wrong_queues |= setting == Setting::Channels;
                        stays = true;
                    }
                }
                now = self.nic.read(setting).map_err(unread)?;
            }
            let entry = self.entry(setting);
            entry.expected = Expected::OneOf(vec![now]);
            if !stays {
                entry.forget(owner);
            }
        }
        self.record.retain(|_, entry| !entry.wishes.is_empty());
        self.store.save(&self.record)?;
        Ok(outcomes)
    }

    /// Finds the changes of others before anything is written, since a write can hide them, and allows for
    /// the writes to come.
    fn prepare_release(&mut self, owner: Owner) -> Result<Vec<Outcome>> {
        let mut outcomes = Vec::new();
        let mut writes = Vec::new();
        for setting in self.settings_of(owner) {
            let now = self.nic.read(setting).map_err(unread)?;
            let entry = self.entry(setting);
            let was_changed_by_owner = !entry.wishes.contains(&(owner, entry.before.clone()));
            if entry.accept_others_change(setting, &now) && was_changed_by_owner && !now.is_empty()
            {
                outcomes.push(Outcome::LeftAlone(setting));
            }
            let target = entry.without(owner).clone();
            if target != now {
                entry.expect_also(target.clone());
                writes.push((setting, now, target));
            }
        }
        for (setting, now, target) in writes {
            if setting == Setting::Channels {
                self.check_no_socket(RESTORE)?;
            }
            for dependent in self.dependents(setting)? {
                let known = self.record.get(&dependent);
                let is_new = known.is_none_or(|entry| !entry.is_owned_by(owner));
                let entry = self.track(owner, dependent)?;
                entry.expected = Expected::Anything;
                // A NAPI instance that was made after the change has only inherited it.
                if is_new && matches!(dependent, Setting::Napi(..)) && entry.before == now {
                    entry.before.clone_from(&target);
                }
            }
        }
        Ok(outcomes)
    }

    /// The settings that a change of `setting` may change too, or bring back into being.
    fn dependents(&mut self, setting: Setting) -> Result<BTreeSet<Setting>> {
        let mut dependents = BTreeSet::from_iter(self.nic.dependents(setting).map_err(unread)?);
        if setting == Setting::Channels {
            let is_interrupt = |known: &&Setting| matches!(known, Setting::Interrupt(_));
            dependents.extend(self.record.keys().filter(is_interrupt));
        }
        Ok(dependents)
    }

    /// Brings the entry of `setting` up to date, and makes `owner` one of its owners.
    fn track(&mut self, owner: Owner, setting: Setting) -> Result<&mut Entry> {
        let now = self.nic.read(setting).map_err(unread)?;
        let entry = self.record.entry(setting).or_insert_with(|| Entry::new(now.clone()));
        entry.accept_others_change(setting, &now);
        if !entry.is_owned_by(owner) {
            entry.wish(owner, now);
        }
        Ok(entry)
    }

    fn entry(&mut self, setting: Setting) -> &mut Entry {
        self.record.get_mut(&setting).expect("it is tracked")
    }

    fn settings_of(&self, owner: Owner) -> Vec<Setting> {
        let owned = self.record.iter().filter(|(_, entry)| entry.is_owned_by(owner));
        owned.map(|(setting, _)| *setting).collect()
    }

    /// A running program would have no socket on a new queue, and lose the packets of that.
    pub(super) fn check_no_socket(&self, operation: &'static str) -> Result<()> {
        let Some(queue) = self.nic.bound_queue() else { return Ok(()) };
        let reason =
            format!("the number of queues would change, and queue {queue} has an AF_XDP socket");
        let remedy = "stop its program first; `xskit top` shows it";
        Err(Error::new(ErrorKind::Busy, operation, reason, remedy))
    }
}

impl Drop for Journal<'_> {
    fn drop(&mut self) {
        if self.record.is_empty() {
            self.store.remove();
        }
    }
}

pub(super) fn unread(error: io::Error) -> Error {
    Error::io("read the settings", &error)
}

fn refused(operation: &'static str, error: &io::Error) -> Error {
    let reason = match error.raw_os_error() {
        Some(libc::EOPNOTSUPP | libc::ERANGE) => "this kernel or driver does not offer that",
        Some(libc::EIO) => "the kernel manages it itself",
        _ => return Error::io(operation, error),
    };
    Error::new(ErrorKind::Unsupported, operation, reason, "do without it")
}
