//! Putting a filter into a loaded program, replacing it under traffic, and reading its counters.

use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;

use libbpf_rs::{MapCore, MapFlags, MapHandle, Object};

use super::entry::Entry;
use super::form::Form;
use super::libbpf::{ONLY_KEY, explain, map};
use super::reading;
use crate::error::Result;
use crate::filter::{Action, Filter, Hints, MAX_VERDICTS, Set, Target, Verdict};
use crate::umem::Hint;

const OPERATION: &str = "load a filter";

/// How many packets the XDP program has sent each way.
///
/// The counts by rule start again with each [new filter](super::Program::set_filter). The others run
/// from the attach.
#[derive(Clone, Debug, Default, Eq, PartialEq)]
#[non_exhaustive]
pub struct FilterStatistics {
    /// For each rule of the current filter, the packets that it decided.
    pub rules: Vec<u64>,
    /// The packets that matched no rule of the current filter.
    pub otherwise: u64,
    /// [`Action::Socket`] and [`Action::Slot`], the unclaimed ones too.
    pub socket: u64,
    /// [`Action::Pass`].
    pub pass: u64,
    /// [`Action::Drop`].
    pub drop: u64,
    /// [`Action::Reflect`].
    pub reflect: u64,
    /// [`Action::Redirect`], whether or not the other interface took them.
    pub redirect: u64,
    /// Packets for a socket that went to the kernel, because their queue had none. If this rises,
    /// bind the other queues too.
    pub unclaimed: u64,
}

/// The maps have two tables, each with its counters. A new filter is written to the one not in use,
/// and one word then switches the general program over. Nothing is created for that, so it needs no
/// capability. A program compiled for the filter counts in the same place.
#[derive(Debug)]
pub(super) struct Rules {
    pub(super) entry: Entry,
    pub(super) sockets: MapHandle,
    settings: MapHandle,
    tables: MapHandle,
    sets: MapHandle,
    hits: MapHandle,
    unclaimed: MapHandle,
    /// Updated only to wait: the kernel finishes an update of a map of maps when every BPF program
    /// that was running has returned. After that, no packet uses the old table.
    barrier: MapHandle,
    sockets_per_queue: u32,
    hints: Hints,
    /// Whether this kernel can work out formulas.
    pub(super) reads_bytes: bool,
    /// Which of the two tables is in use: 0 or 1.
    generation: u32,
    /// The action of each rule in that table, and then the default one. Each has a counter in `hits`.
    actions: Vec<Action>,
    /// The same for the other table, until its final counts have been added to `earlier`.
    retiring: Vec<Action>,
    /// The lists of prefixes that may have entries in `sets`, each with the id that its keys start with.
    loaded_sets: Vec<(Arc<Set>, u32)>,
    next_set_id: u32,
    /// The counts by action under earlier filters.
    earlier: FilterStatistics,
}

impl Rules {
    pub(super) fn new(
        object: &Object,
        entry: Entry,
        sockets_per_queue: u32,
        hints: Hints,
        reads_bytes: bool,
    ) -> libbpf_rs::Result<Self> {
        let settings = map(object, "settings")?;
        Ok(Self {
            barrier: crate::sys::bpf::map_of_maps_like(settings.as_fd())?,
            entry,
            sockets: map(object, "sockets")?,
            settings,
            tables: map(object, "tables")?,
            sets: map(object, "sets")?,
            hits: map(object, "hits")?,
            unclaimed: map(object, "unclaimed")?,
            sockets_per_queue,
            hints,
            reads_bytes,
            generation: 0,
            actions: Vec::new(),
            retiring: Vec::new(),
            loaded_sets: Vec::new(),
            next_set_id: 0,
            earlier: FilterStatistics::default(),
        })
    }

    /// `filter` has passed its check, and `verdicts` are its own. After an error the old one stays.
    /// It gets a program of its own only if `may_compile` has no reason against.
    pub(super) fn set(
        &mut self,
        filter: &Filter,
        verdicts: &[Verdict],
        may_compile: Result<(), Form>,
    ) -> Result<()> {
        reading::check(OPERATION, filter, self.reads_bytes)?;
        self.retire().map_err(|error| explain(OPERATION, &error))?;
        let (wanted, known) = (filter.sets(), self.loaded_sets.len());
        for &set in &wanted {
            if id_of(&self.loaded_sets, set).is_none() {
                self.loaded_sets.push((Arc::clone(set), self.next_set_id));
                self.next_set_id = self.next_set_id.wrapping_add(2);
            }
        }
        if let Err(error) = self.switch_to(filter, verdicts, known, may_compile) {
            let added = self.loaded_sets.split_off(known);
            self.unload(added);
            return Err(explain(OPERATION, &error));
        }
        self.retiring = std::mem::replace(&mut self.actions, filter.actions().cloned().collect());
        self.generation ^= 1;
        // The new filter is already live, so an error here is not the caller's. The next call retries.
        if self.retire().is_ok() {
            let unused = self.loaded_sets.extract_if(.., |(set, _)| !wanted.contains(&&*set));
            let unused = unused.collect();
            self.unload(unused);
        }
        Ok(())
    }

    /// Writes `filter` to the spare table and makes that the one in use. It first loads `loaded_sets`
    /// from `first_new` on, which are not in the map yet.
    fn switch_to(
        &mut self,
        filter: &Filter,
        verdicts: &[Verdict],
        first_new: usize,
        may_compile: Result<(), Form>,
    ) -> libbpf_rs::Result<()> {
        for (set, id) in &self.loaded_sets[first_new..] {
            set.keys(*id).try_for_each(|key| self.sets.update(&key, &[0], MapFlags::ANY))?;
        }
        let set_id = |set: &Arc<Set>| id_of(&self.loaded_sets, set).unwrap_or_default();
        let spare = self.generation ^ 1;
        self.tables.update(&spare.to_ne_bytes(), &filter.table(verdicts, set_id), MapFlags::ANY)?;
        let zeros = vec![vec![0; MAX_VERDICTS * size_of::<u64>()]; libbpf_rs::num_possible_cpus()?];
        self.hits.update_percpu(&spare.to_ne_bytes(), &zeros, MapFlags::ANY)?;
        self.write_settings(spare)?;

        let target = self.target(spare);
        let compile = || filter.compile(verdicts, &set_id, &target);
        let Err(why) =
            may_compile.and_then(|()| self.entry.switch_to_compiled(compile, self.tables.as_fd()))
        else {
            return Ok(());
        };
        // This can fail only while a compiled program serves, which has not seen the new settings.
        self.entry.switch_to_general(why).or_else(|errno| {
            self.write_settings(self.generation)?;
            Err(libbpf_rs::Error::from_raw_os_error(errno as i32))
        })
    }

    fn write_settings(&self, generation: u32) -> libbpf_rs::Result<()> {
        // The kernel does not update an array entry atomically. But only one byte differs from the
        // old value, so a packet sees either the old settings or the new.
        let bit = |is_wanted: bool, hint: Hint| if is_wanted { hint.bit().into() } else { 0 };
        let hints = bit(self.hints.headers, Hint::Headers) | bit(self.hints.arrival, Hint::Arrival);
        let settings = [generation, self.sockets_per_queue, 0, 1, hints].map(u32::to_ne_bytes);
        self.settings.update(&ONLY_KEY, settings.as_flattened(), MapFlags::ANY)
    }

    fn target(&self, generation: u32) -> Target {
        let fd = |map: &MapHandle| map.as_fd().as_raw_fd();
        Target {
            settings: fd(&self.settings),
            sockets: fd(&self.sockets),
            sets: fd(&self.sets),
            hits: fd(&self.hits),
            unclaimed: fd(&self.unclaimed),
            generation,
            sockets_per_queue: self.sockets_per_queue,
            hints: self.hints,
        }
    }

    /// Waits until no packet uses the old table, and keeps its final counts.
    fn retire(&mut self) -> libbpf_rs::Result<()> {
        if !self.retiring.is_empty() {
            let settings = self.settings.as_fd().as_raw_fd().to_ne_bytes();
            self.barrier.update(&ONLY_KEY, &settings, MapFlags::ANY)?;
            let hits = sum_over_cpus(&self.hits, self.generation ^ 1, self.retiring.len())?;
            self.earlier.add(&std::mem::take(&mut self.retiring), &hits);
        }
        Ok(())
    }

    fn unload(&self, sets: Vec<(Arc<Set>, u32)>) {
        for (set, id) in sets {
            // This fails only for a member that was never added.
            set.keys(id).for_each(|key| _ = self.sets.delete(&key));
        }
    }

    pub(super) fn statistics(&self) -> Result<FilterStatistics> {
        let failed = |error| explain("read the filter's counters", &error);
        let mut rules =
            sum_over_cpus(&self.hits, self.generation, self.actions.len()).map_err(failed)?;
        let mut counters = self.earlier.clone();
        counters.add(&self.actions, &rules);
        counters.unclaimed = sum_over_cpus(&self.unclaimed, 0, 1).map_err(failed)?[0];
        (counters.otherwise, counters.rules) = (rules.pop().unwrap_or_default(), rules);
        Ok(counters)
    }
}

impl FilterStatistics {
    /// The sum with those of the same filter on another interface.
    pub(super) fn plus(self, other: &Self) -> Self {
        Self {
            rules: self.rules.iter().zip(&other.rules).map(|(one, other)| one + other).collect(),
            otherwise: self.otherwise + other.otherwise,
            socket: self.socket + other.socket,
            pass: self.pass + other.pass,
            drop: self.drop + other.drop,
            reflect: self.reflect + other.reflect,
            redirect: self.redirect + other.redirect,
            unclaimed: self.unclaimed + other.unclaimed,
        }
    }

    fn add(&mut self, actions: &[Action], hits: &[u64]) {
        for (action, hits) in actions.iter().zip(hits) {
            *match action {
                Action::Socket | Action::Slot(_) => &mut self.socket,
                Action::Pass => &mut self.pass,
                Action::Drop => &mut self.drop,
                Action::Reflect => &mut self.reflect,
                Action::Redirect(_) => &mut self.redirect,
            } += hits;
        }
    }
}

fn id_of(loaded: &[(Arc<Set>, u32)], wanted: &Arc<Set>) -> Option<u32> {
    loaded.iter().find(|(set, _)| set == wanted).map(|&(_, id)| id)
}

/// The first `count` counters of an entry.
pub(super) fn sum_over_cpus(
    map: &MapHandle,
    key: u32,
    count: usize,
) -> libbpf_rs::Result<Vec<u64>> {
    let mut sums = vec![0; count];
    for of_cpu in map.lookup_percpu(&key.to_ne_bytes(), MapFlags::ANY)?.iter().flatten() {
        for (sum, bytes) in sums.iter_mut().zip(of_cpu.as_chunks().0) {
            *sum += u64::from_ne_bytes(*bytes);
        }
    }
    Ok(sums)
}
