//! Changing a set, together with its copies in the tries of loaded programs.
//!
//! A lookup walks down the kernel's trie with no lock, and sees each single change whole. But it can pass the
//! place of a network just before that is added, and reach the place of an address within it just after that is
//! removed. It would then miss an address that was in the set all along. So a member that a shorter one covers
//! stays in the tries as a *leftover*, where it changes no verdict. It goes with the last member that covers it, or
//! once all earlier lookups have ended.

use std::collections::BTreeSet;
use std::sync::{Arc, OnceLock, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard, Weak};
use std::{fmt, ptr};

use super::members::{Members, SetMember};
use crate::error::{Error, ErrorKind, Result};
use crate::lock::{Guard, Lock};
use crate::sys::process::OwningProcess;

pub(super) const MOST_MEMBERS: usize = 2_000_000;
/// Waiting for the lookups takes some milliseconds, so it is done once for this many.
pub(super) const MOST_LEFTOVERS: usize = 8192;

/// A set's entries in one trie.
pub(crate) trait SetCopy: Send + Sync {
    /// It is no error if the member is there already.
    fn add(&self, member: SetMember) -> Result<()>;

    /// It is no error if the member is not there.
    fn remove(&self, member: SetMember) -> Result<()>;

    /// Waits for the end of every lookup that has begun, in any trie.
    fn wait_for_lookups(&self) -> Result<()>;
}

#[derive(Default)]
pub(crate) struct LiveSet {
    /// Held for the whole of a change, and of any long read of `members`. So a writer never waits for `members`,
    /// which would make the packets behind it wait too.
    kernel: Lock<InKernel>,
    members: RwLock<Members>,
    /// The process that made the first copy. A forked child would change that process's programs.
    owner: OnceLock<OwningProcess>,
}

#[derive(Default)]
struct InKernel {
    /// A program that is dropped need not take the lock, and leaves its entries as they are.
    copies: Vec<Weak<dyn SetCopy>>,
    /// Each lies within some member.
    leftovers: BTreeSet<SetMember>,
}

impl LiveSet {
    fn members(&self) -> RwLockReadGuard<'_, Members> {
        self.members.read().unwrap_or_else(PoisonError::into_inner)
    }

    fn members_mut(&self) -> RwLockWriteGuard<'_, Members> {
        self.members.write().unwrap_or_else(PoisonError::into_inner)
    }

    /// In a forked child a thread that is gone may hold the lock, so the check comes first.
    fn lock(&self, operation: &'static str) -> Result<Guard<'_, InKernel>> {
        if self.owner.get().is_some_and(|owner| !owner.is_current()) {
            let reason = "the set was in use before this process forked, and stays with the parent";
            let remedy = "make a new set in this process, or fork first";
            return Err(Error::new(ErrorKind::Forked, operation, reason, remedy));
        }
        Ok(self.kernel.lock())
    }

    pub(super) fn len(&self) -> usize {
        self.members().len()
    }

    pub(super) fn covers(&self, wanted: SetMember) -> bool {
        self.members().covers(wanted)
    }

    pub(super) fn to_vec(&self) -> Vec<SetMember> {
        // A forked child makes no changes that would have to be kept out.
        let _no_change = self.lock("read a set");
        self.members().iter().collect()
    }

    /// Says whether `member` is new. After an error nothing has changed.
    pub(super) fn insert(&self, member: SetMember) -> Result<bool> {
        const OPERATION: &str = "add to a set";
        let mut kernel = self.lock(OPERATION)?;
        if self.members().has(member) {
            return Ok(false);
        }
        if self.len() >= MOST_MEMBERS {
            let reason = format!("it has {MOST_MEMBERS} entries, which is the limit");
            let remedy = "remove some, or replace neighbouring addresses with their network";
            return Err(Error::new(ErrorKind::ResourceLimit, OPERATION, reason, remedy));
        }
        let copies = kernel.living_copies();
        all_or_none(&copies, |copy| copy.add(member), |copy| copy.remove(member))?;
        kernel.leftovers.remove(&member);
        self.members_mut().insert(member);
        Ok(true)
    }

    /// Says whether `member` was there. After an error nothing has changed.
    pub(super) fn remove(&self, member: SetMember) -> Result<bool> {
        let mut kernel = self.lock("remove from a set")?;
        let members = self.members();
        if !members.has(member) {
            return Ok(false);
        }
        let copies = kernel.living_copies();
        if !copies.is_empty() && members.covers_with(member, 0..member.bits) {
            kernel.leave_over(member, &copies)?;
        } else {
            let within =
                kernel.leftovers.range(member..).take_while(|next| next.lies_within(member));
            let is_uncovered = |leftover: &SetMember| {
                !members.covers_with(*leftover, member.bits + 1..leftover.bits)
            };
            let uncovered = within.copied().filter(is_uncovered).collect();
            kernel.remove_leftovers(uncovered, &copies)?;
            all_or_none(&copies, |copy| copy.remove(member), |copy| copy.add(member))?;
        }
        drop(members);
        self.members_mut().remove(member);
        Ok(true)
    }

    /// Each member goes before those within it, so none is left over.
    pub(super) fn clear(&self) -> Result<()> {
        for member in self.to_vec() {
            self.remove(member)?;
        }
        Ok(())
    }

    pub(super) fn copy_to(&self, copy: &Arc<dyn SetCopy>) -> Result<()> {
        self.owner.get_or_init(OwningProcess::current);
        let mut kernel = self.lock("load a set")?;
        fill(&**copy, &self.members())?;
        kernel.copies.retain(|other| other.strong_count() > 0);
        kernel.copies.push(Arc::downgrade(copy));
        Ok(())
    }

    /// In a forked child it gives nothing, since the entries are the parent's.
    pub(super) fn stop_copying_to(&self, copy: &Arc<dyn SetCopy>) -> Vec<SetMember> {
        let Ok(mut kernel) = self.lock("unload a set") else { return Vec::new() };
        kernel.copies.retain(|other| !ptr::addr_eq(other.as_ptr(), Arc::as_ptr(copy)));
        self.members().iter().chain(kernel.leftovers.iter().copied()).collect()
    }
}

impl InKernel {
    fn living_copies(&mut self) -> Vec<Arc<dyn SetCopy>> {
        self.copies.retain(|copy| copy.strong_count() > 0);
        self.copies.iter().filter_map(Weak::upgrade).collect()
    }

    /// There is at least one of `copies`.
    fn leave_over(&mut self, member: SetMember, copies: &[Arc<dyn SetCopy>]) -> Result<()> {
        if self.leftovers.len() >= MOST_LEFTOVERS {
            copies[0].wait_for_lookups()?;
            self.remove_leftovers(self.leftovers.iter().copied().collect(), copies)?;
        }
        self.leftovers.insert(member);
        Ok(())
    }

    fn remove_leftovers(
        &mut self,
        leftovers: Vec<SetMember>,
        copies: &[Arc<dyn SetCopy>],
    ) -> Result<()> {
        for leftover in leftovers {
            for copy in copies {
                copy.remove(leftover)?;
            }
            self.leftovers.remove(&leftover);
        }
        Ok(())
    }
}

/// Makes a `change` to each of `copies`. If one refuses, the earlier ones get `undo`.
fn all_or_none(
    copies: &[Arc<dyn SetCopy>],
    change: impl Fn(&dyn SetCopy) -> Result<()>,
    undo: impl Fn(&dyn SetCopy) -> Result<()>,
) -> Result<()> {
    for (done, copy) in copies.iter().enumerate() {
        if let Err(error) = change(&**copy) {
            for earlier in &copies[..done] {
                // The first error is the one to report.
                let _ = undo(&**earlier);
            }
            return Err(error);
        }
    }
    Ok(())
}

/// Adds all of `members` to an empty copy, or none.
pub(super) fn fill(copy: &dyn SetCopy, members: &Members) -> Result<()> {
    for (done, member) in members.iter().enumerate() {
        if let Err(error) = copy.add(member) {
            for earlier in members.iter().take(done) {
                let _ = copy.remove(earlier);
            }
            return Err(error);
        }
    }
    Ok(())
}

/// Two sets with the same members can come to differ, so a set equals only itself.
impl PartialEq for LiveSet {
    fn eq(&self, other: &Self) -> bool {
        ptr::eq(self, other)
    }
}

impl Eq for LiveSet {}

impl fmt::Debug for LiveSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Live set of {}", self.len())
    }
}
