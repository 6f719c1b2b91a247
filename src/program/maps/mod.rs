//! Putting a filter into the bundled program's maps, and replacing it under traffic.
//!
//! The maps have two tables of rules, each with its counters. A new filter is written to the table that
//! is not in use, and one word then switches the general program over. Nothing is created for that, so it
//! needs no capability. A program that is compiled for the filter counts in the same place.
//!
//! Start with [`LoadedFilter::set`]. `counters` reads what the programs have counted, and `sets` keeps long
//! lists in a trie.

mod counters;
pub(super) mod sets;

use std::mem;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;

use libbpf_rs::{MapCore, MapFlags, MapHandle, Object};

pub use self::counters::FilterStatistics;
pub(super) use self::counters::READ_COUNTERS;
pub(super) use self::counters::sum_over_cpus;
pub(crate) use self::counters::{MapContents, RunningRules};
use self::sets::{LoadedSet, SetTrie};
use super::load::libbpf::{ONLY_KEY, explain, find_map};
use super::load::{EntryProgram, ProgramForm};
use crate::error::{Error, ErrorKind, Result};
use crate::filter::{
    Action, CompileTarget, Filter, HintSources, LookupSet, MAX_VERDICTS, ResolvedAction,
};
use crate::umem::Hint;

const OPERATION: &str = "load a filter";

/// The bundled program in the kernel: its maps, the filter that they hold, and the program that runs it.
#[derive(Debug)]
pub(super) struct LoadedFilter {
    pub(super) entry: EntryProgram,
    // The maps of `bpf/steer.h` and `bpf/rules.h`.
    pub(super) sockets: MapHandle,
    settings: MapHandle,
    tables: MapHandle,
    sets: Arc<SetTrie>,
    hits: MapHandle,
    unclaimed: MapHandle,
    sockets_per_queue: u32,
    hint_sources: HintSources,
    /// Whether this kernel has the helpers that read a packet's bytes and length.
    pub(super) supports_formulas: bool,
    /// Which of the two tables is in use: 0 or 1.
    generation: u32,
    /// The action of each rule in that table, and then the default one. Each has a counter in `hits`.
    actions: Vec<Action>,
    /// The actions of the other table, until its final counts have been added to `earlier_counts`.
    old_actions: Vec<Action>,
    /// The sets that may have entries in the map `sets`.
    loaded_sets: Vec<LoadedSet>,
    next_set_id: u32,
    /// The counts by action under earlier filters.
    earlier_counts: FilterStatistics,
}

impl LoadedFilter {
    pub(super) fn new(
        object: &Object,
        entry: EntryProgram,
        sockets_per_queue: u32,
        hint_sources: HintSources,
        supports_formulas: bool,
    ) -> libbpf_rs::Result<Self> {
        Ok(Self {
            entry,
            sockets: find_map(object, "sockets")?,
            settings: find_map(object, "settings")?,
            tables: find_map(object, "tables")?,
            sets: SetTrie::new(find_map(object, "sets")?)?,
            hits: find_map(object, "hits")?,
            unclaimed: find_map(object, "unclaimed")?,
            sockets_per_queue,
            hint_sources,
            supports_formulas,
            generation: 0,
            actions: Vec::new(),
            old_actions: Vec::new(),
            loaded_sets: Vec::new(),
            next_set_id: 0,
            earlier_counts: FilterStatistics::default(),
        })
    }

    /// Makes `filter` the one in use. After an error the old one stays.
    ///
    /// `filter` has passed its check, and `actions` are its own. It gets a compiled program only if
    /// `best_form` allows that.
    pub(super) fn set(
        &mut self,
        filter: &Filter,
        actions: &[ResolvedAction],
        best_form: ProgramForm,
    ) -> Result<()> {
        if !self.supports_formulas && filter.has_formula() {
            return Err(Error::new(
                ErrorKind::Unsupported,
                OPERATION,
                "it reads lengths, bytes or a tunnel's headers, and this kernel has no `bpf_xdp_load_bytes`",
                "use Linux 5.18 or later, or match by addresses and ports",
            ));
        }
        self.retire_old_table().map_err(|error| explain(OPERATION, &error))?;

        let wanted_sets = filter.sets();
        let first_new_set = self.loaded_sets.len();
        let switched = self.load_sets(&wanted_sets).and_then(|()| {
            self.switch_to(filter, actions, best_form).map_err(|error| explain(OPERATION, &error))
        });
        if let Err(error) = switched {
            unload_sets(self.loaded_sets.split_off(first_new_set));
            return Err(error);
        }
        self.old_actions = mem::replace(&mut self.actions, filter.actions().cloned().collect());
        self.generation ^= 1;

        // The new filter is already live, so an error here is not the caller's. The next call retries.
        if self.retire_old_table().is_ok() {
            let is_unused = |loaded: &mut LoadedSet| !wanted_sets.contains(&&loaded.set);
            let unused = self.loaded_sets.extract_if(.., is_unused).collect();
            unload_sets(unused);
        }
        Ok(())
    }

    /// Writes those of `wanted` to the trie that are not there yet.
    fn load_sets(&mut self, wanted: &[&Arc<LookupSet>]) -> Result<()> {
        for &set in wanted {
            if id_of(&self.loaded_sets, set).is_none() {
                let id = self.next_set_id;
                self.next_set_id = id.wrapping_add(2);
                self.loaded_sets.push(LoadedSet::load(Arc::clone(set), &self.sets, id)?);
            }
        }
        Ok(())
    }

    /// Writes `filter`, whose sets are loaded, to the spare table and makes that the one in use.
    fn switch_to(
        &mut self,
        filter: &Filter,
        actions: &[ResolvedAction],
        best_form: ProgramForm,
    ) -> libbpf_rs::Result<()> {
        let set_id = |set: &Arc<LookupSet>| id_of(&self.loaded_sets, set).unwrap_or_default();
        let spare = self.generation ^ 1;
        self.tables.update(&spare.to_ne_bytes(), &filter.table(actions, set_id), MapFlags::ANY)?;
        let zeros = vec![vec![0; MAX_VERDICTS * size_of::<u64>()]; libbpf_rs::num_possible_cpus()?];
        self.hits.update_percpu(&spare.to_ne_bytes(), &zeros, MapFlags::ANY)?;
        self.write_settings(spare)?;

        let mut why_general = best_form;
        if best_form == ProgramForm::Compiled {
            let target = self.compile_target(spare);
            let compile = || filter.compile(actions, &set_id, &target);
            match self.entry.switch_to_compiled(compile, self.tables.as_fd()) {
                Ok(()) => return Ok(()),
                Err(form) => why_general = form,
            }
        }
        // This can fail only while a compiled program serves, which has not seen the new settings.
        if let Err(errno) = self.entry.switch_to_general(why_general) {
            self.write_settings(self.generation)?;
            return Err(libbpf_rs::Error::from_raw_os_error(errno as i32));
        }
        Ok(())
    }

    /// Writes the `struct settings` of `bpf/steer.h`.
    fn write_settings(&self, generation: u32) -> libbpf_rs::Result<()> {
        let mut hints = 0;
        if self.hint_sources.headers {
            hints |= Hint::Headers.bit();
        }
        if self.hint_sources.arrival {
            hints |= Hint::Arrival.bit();
        }
        // The 0 and the 1 are keys, for a compiled program's lookups to point to.
        let words = [generation, self.sockets_per_queue, 0, 1, hints.into()];
        // The kernel does not update an array entry atomically. But only one byte differs from the
        // old value, so a packet sees either the old settings or the new.
        self.settings.update(&ONLY_KEY, words.map(u32::to_ne_bytes).as_flattened(), MapFlags::ANY)
    }

    fn compile_target(&self, generation: u32) -> CompileTarget {
        let fd = |map: &MapHandle| map.as_fd().as_raw_fd();
        CompileTarget {
            settings: fd(&self.settings),
            sockets: fd(&self.sockets),
            sets: fd(&self.sets.map),
            hits: fd(&self.hits),
            unclaimed: fd(&self.unclaimed),
            generation,
            sockets_per_queue: self.sockets_per_queue,
            hints: self.hint_sources,
        }
    }

    /// Waits until no packet uses the old table, and keeps its final counts.
    fn retire_old_table(&mut self) -> libbpf_rs::Result<()> {
        if self.old_actions.is_empty() {
            return Ok(());
        }
        self.sets.wait_for_programs()?;
        let hits = sum_over_cpus(&self.hits, self.generation ^ 1, self.old_actions.len())?;
        let old_actions = mem::take(&mut self.old_actions);
        self.earlier_counts.add_by_action(&old_actions, &hits);
        Ok(())
    }

    /// The maps of `bpf/rules.h`.
    pub(super) fn rule_maps(&self) -> libbpf_rs::Result<Vec<MapHandle>> {
        [&self.settings, &self.tables, &self.sets.map]
            .into_iter()
            .map(MapHandle::try_from)
            .collect()
    }

    pub(super) fn statistics(&self) -> Result<FilterStatistics> {
        let failed = |error| explain(READ_COUNTERS, &error);
        let mut hits =
            sum_over_cpus(&self.hits, self.generation, self.actions.len()).map_err(failed)?;
        let mut statistics = self.earlier_counts.clone();
        statistics.add_by_action(&self.actions, &hits);
        statistics.unclaimed = sum_over_cpus(&self.unclaimed, 0, 1).map_err(failed)?[0];
        statistics.otherwise = hits.pop().unwrap_or_default();
        statistics.rules = hits;
        Ok(statistics)
    }
}

fn unload_sets(sets: Vec<LoadedSet>) {
    for set in sets {
        // An entry that the kernel refuses to remove stays under an id that nothing looks up.
        set.retire().remove_entries(usize::MAX);
    }
}

fn id_of(loaded_sets: &[LoadedSet], set: &Arc<LookupSet>) -> Option<u32> {
    let loaded = loaded_sets.iter().find(|loaded| loaded.set == *set)?;
    Some(loaded.id)
}
