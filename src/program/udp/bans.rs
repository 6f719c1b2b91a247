//! The ban lists in the UDP sockets' program.
//!
//! Sockets with the same set share one list. Closing a socket must not block, so a list that has lost its last
//! socket stays until the maintenance thread removes it, a part at a time.

use std::sync::{Arc, Weak};

use libbpf_rs::MapHandle;

use super::{OPERATION, SharedMaps};
use crate::diagnostics::counters::{CounterSource, Counts};
use crate::error::{Error, ErrorKind, Result};
use crate::filter::AddressSet;
use crate::lock::Lock;
use crate::program::maps::sets::{LoadedSet, RetiredSet};
use crate::program::maps::sum_over_cpus;
use crate::sys::process::OwningProcess;

/// `BAN_LISTS` of `bpf/udp.h`, less the number that stands for none.
const MOST_LISTS: u8 = 63;
/// Removing this many entries holds the maintenance thread up for about a tenth of a second.
const REMOVED_AT_ONCE: usize = 100_000;

/// What the program knows a list by.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub(crate) struct BanListNumber(pub(super) u8);

impl BanListNumber {
    pub(crate) const NONE: Self = Self(0);
}

/// A socket's hold on a list. The number goes to no other list while this lives.
#[derive(Debug)]
pub(crate) struct BanList {
    pub(crate) number: BanListNumber,
    pub(crate) drops: Arc<BanDrops>,
    owner: OwningProcess,
}

/// The count of the datagrams that the program has dropped for a list.
#[derive(Debug)]
pub(crate) struct BanDrops(Lock<DropCount>);

#[derive(Debug)]
enum DropCount {
    /// The counter is never reset, so it has started at `earlier`.
    Running {
        counters: Arc<MapHandle>,
        number: BanListNumber,
        earlier: u64,
    },
    Final(u64),
}

fn read_counter(counters: &MapHandle, number: BanListNumber) -> u64 {
    sum_over_cpus(counters, number.0.into(), 1).map_or(0, |sums| sums[0])
}

impl DropCount {
    fn read(&self) -> u64 {
        match self {
            Self::Running { counters, number, earlier } => {
                read_counter(counters, *number).saturating_sub(*earlier)
            }
            Self::Final(count) => *count,
        }
    }
}

impl CounterSource for BanDrops {
    fn add_to(&self, counts: &mut Counts) {
        counts.drops.filtered += self.0.lock().read();
    }
}

impl BanList {
    fn new(number: BanListNumber, counters: &Arc<MapHandle>) -> Arc<Self> {
        let earlier = read_counter(counters, number);
        let count = DropCount::Running { counters: Arc::clone(counters), number, earlier };
        Arc::new(Self {
            number,
            drops: Arc::new(BanDrops(Lock::new(count))),
            owner: OwningProcess::current(),
        })
    }
}

/// A socket's counters outlast it, and must neither keep the map nor count for a later socket.
impl Drop for BanList {
    fn drop(&mut self) {
        // In a forked child, a thread that is gone may hold the lock.
        if self.owner.is_current() {
            let mut count = self.drops.0.lock();
            *count = DropCount::Final(count.read());
        }
    }
}

#[derive(Debug, Default)]
pub(super) struct BanLists {
    loaded: Vec<LoadedList>,
    /// Each keeps its number until its entries are gone.
    retired: Vec<(BanListNumber, RetiredSet)>,
}

#[derive(Debug)]
struct LoadedList {
    number: BanListNumber,
    set: LoadedSet,
    hold: Weak<BanList>,
}

impl BanLists {
    pub(super) fn find_or_load(
        &mut self,
        set: &AddressSet,
        maps: &SharedMaps,
    ) -> Result<Arc<BanList>> {
        let wanted = set.lookup_set();
        if let Some(known) = self.loaded.iter_mut().find(|known| known.set.set == wanted) {
            let list =
                known.hold.upgrade().unwrap_or_else(|| BanList::new(known.number, &maps.ban_drops));
            known.hold = Arc::downgrade(&list);
            return Ok(list);
        }
        if self.free_number().is_none() {
            self.trim();
        }
        let Some(number) = self.free_number() else {
            let reason = format!("it has room for {MOST_LISTS} different ban lists");
            let remedy = "give several sockets the same set";
            return Err(Error::new(ErrorKind::ResourceLimit, OPERATION, reason, remedy));
        };
        let set = LoadedSet::load(wanted, &maps.bans, 2 * u32::from(number.0))?;
        let list = BanList::new(number, &maps.ban_drops);
        self.loaded.push(LoadedList { number, set, hold: Arc::downgrade(&list) });
        Ok(list)
    }

    fn free_number(&self) -> Option<BanListNumber> {
        let is_taken = |number| {
            self.loaded.iter().any(|list| list.number == number)
                || self.retired.iter().any(|&(retired, _)| retired == number)
        };
        (1..=MOST_LISTS).map(BanListNumber).find(|&number| !is_taken(number))
    }

    pub(super) fn trim(&mut self) {
        for unused in self.loaded.extract_if(.., |list| list.hold.strong_count() == 0) {
            self.retired.push((unused.number, unused.set.retire()));
        }
        let share = REMOVED_AT_ONCE / self.retired.len().max(1);
        self.retired.retain_mut(|(_, set)| !set.remove_entries(share));
    }
}
