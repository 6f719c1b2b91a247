//! Reading the counters of xskit's programs, from their own process or from another.

use libbpf_rs::{MapCore, MapFlags, MapHandle, MapType};

use crate::error::Result;
use crate::filter::{Action, MAX_VERDICTS};
use crate::program::load::libbpf::{ONLY_KEY, explain, open_maps};
use crate::sys::bpf_program::Loaded;

/// The operation that errors name.
pub(in crate::program) const READ_COUNTERS: &str = "read the filter's counters";

/// How many packets the XDP program has sent each way.
///
/// The counts by rule start again with each [new filter](crate::Program::set_filter). The others run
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

impl FilterStatistics {
    /// Adds the counts of the same filter on another interface.
    pub(in crate::program) fn add(&mut self, other: &Self) {
        self.rules = self.rules.iter().zip(&other.rules).map(|(own, more)| own + more).collect();
        self.otherwise += other.otherwise;
        self.socket += other.socket;
        self.pass += other.pass;
        self.drop += other.drop;
        self.reflect += other.reflect;
        self.redirect += other.redirect;
        self.unclaimed += other.unclaimed;
    }

    /// Adds the `hits` of each rule to the count of that rule's action.
    pub(super) fn add_by_action(&mut self, actions: &[Action], hits: &[u64]) {
        for (action, packets) in actions.iter().zip(hits) {
            match action {
                Action::Socket | Action::Slot(_) => self.socket += packets,
                Action::Pass => self.pass += packets,
                Action::Drop => self.drop += packets,
                Action::Reflect => self.reflect += packets,
                Action::Redirect(_) => self.redirect += packets,
            }
        }
    }
}

/// The first `count` counters under `key` in a per-CPU array, each summed over all CPUs.
pub(in crate::program) fn sum_over_cpus(
    map: &MapHandle,
    key: u32,
    count: usize,
) -> libbpf_rs::Result<Vec<u64>> {
    let values = map.lookup_percpu(&key.to_ne_bytes(), MapFlags::ANY)?.unwrap_or_default();
    let mut sums = vec![0; count];
    for value in values {
        let (counters, _) = value.as_chunks();
        for (sum, counter) in sums.iter_mut().zip(counters) {
            *sum += u64::from_ne_bytes(*counter);
        }
    }
    Ok(sums)
}

/// What the maps of any process's bundled program hold for the filter in use, or those of its UDP sockets'
/// program.
///
/// The maps are known by their names and sizes, also to other releases. So a map whose layout changes
/// needs a new name.
pub(crate) struct MapContents {
    pub(crate) rules: RunningRules,
    /// A count for each rule that the program has room for.
    pub(crate) hits: Vec<u64>,
    pub(crate) unclaimed: u64,
}

/// What the hits of [`MapContents`] count.
pub(crate) enum RunningRules {
    /// The rules in this `struct table` of `bpf/rules.h`. It is empty if the program does not list that map.
    Table(Vec<u8>),
    /// The packets for the UDP sockets, and then all others.
    Udp,
}

impl MapContents {
    /// `None` if `program` is not xskit's.
    pub(crate) fn read(program: &Loaded) -> Result<Option<Self>> {
        if !program.name.starts_with("xskit") {
            return Ok(None);
        }
        let maps: Vec<_> = open_maps(program).collect();
        Self::read_maps(&maps).map_err(|error| explain(READ_COUNTERS, &error))
    }

    fn read_maps(maps: &[MapHandle]) -> libbpf_rs::Result<Option<Self>> {
        let find = |name: &str, map_type| {
            maps.iter().find(|map| map.name() == name && map.map_type() == map_type)
        };
        if let Some(counts) = find("udp_counts", MapType::PercpuArray) {
            // The `struct udp_counts` of `bpf/udp.h`.
            let mut hits = sum_over_cpus(counts, 0, 3)?;
            let unclaimed = hits.remove(2);
            return Ok(Some(Self { rules: RunningRules::Udp, hits, unclaimed }));
        }
        let Some(settings) = find("settings", MapType::Array) else { return Ok(None) };
        let Some(hits) = find("hits", MapType::PercpuArray) else { return Ok(None) };

        // The first word of the settings says which of the two tables is in use.
        let settings = settings.lookup(&ONLY_KEY, MapFlags::ANY)?.unwrap_or_default();
        let Some(&generation) = settings.first_chunk::<4>() else { return Ok(None) };
        let table = match find("tables", MapType::Array) {
            Some(tables) => tables.lookup(&generation, MapFlags::ANY)?.unwrap_or_default(),
            None => Vec::new(),
        };
        let hits = sum_over_cpus(hits, u32::from_ne_bytes(generation), MAX_VERDICTS)?;
        let unclaimed = match find("unclaimed", MapType::PercpuArray) {
            Some(unclaimed) => sum_over_cpus(unclaimed, 0, 1)?[0],
            // A program that is compiled to take no packets has no such map.
            None => 0,
        };
        Ok(Some(Self { rules: RunningRules::Table(table), hits, unclaimed }))
    }
}
