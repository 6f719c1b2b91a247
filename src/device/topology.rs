//! The machine's cores, and which of them share a physical core, an L3 cache or a NUMA node.

use std::collections::BTreeMap;
use std::fs;

use crate::sys::affinity;

const CPUS: &str = "/sys/devices/system/cpu";
const NODES: &str = "/sys/devices/system/node";

/// What the kernel calls a CPU. With SMT, a physical core has several.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Core {
    pub(crate) number: usize,
    /// The lowest number on its physical core.
    pub(crate) physical: usize,
    /// The lowest number among the cores that share its L3 cache.
    pub(crate) l3: usize,
    pub(crate) node: Option<u32>,
    /// Whether the calling thread may run on it.
    pub(crate) is_allowed: bool,
}

impl Core {
    /// The cores of one L3 group have the same. A Xeon's cache can span several nodes, which divide it.
    pub(crate) fn l3_group(&self) -> (usize, Option<u32>) {
        (self.l3, self.node)
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Machine {
    /// Those that are online, by rising number.
    pub(crate) cores: Vec<Core>,
}

impl Machine {
    /// Without sysfs, it has the allowed cores, in one L3 group and with no SMT.
    pub(crate) fn read() -> nix::Result<Self> {
        let allowed = affinity::allowed_cores()?;
        let mut online = read_list(&format!("{CPUS}/online"));
        online.extend(&allowed);
        online.sort_unstable();
        online.dedup();

        let siblings = |core| read_list(&format!("{CPUS}/cpu{core}/topology/thread_siblings_list"));
        let physical = lowest_of_each_group(&online, siblings);
        let l3 = lowest_of_each_group(&online, sharing_l3);
        let mut nodes = BTreeMap::new();
        for node in read_list(&format!("{NODES}/has_cpu")) {
            for core in read_list(&format!("{NODES}/node{node}/cpulist")) {
                nodes.insert(core, node as u32);
            }
        }
        let describe = |number| Core {
            number,
            physical: physical.get(&number).copied().unwrap_or(number),
            l3: l3.get(&number).copied().unwrap_or(0),
            node: nodes.get(&number).copied(),
            is_allowed: allowed.binary_search(&number).is_ok(),
        };
        Ok(Self { cores: online.into_iter().map(describe).collect() })
    }

    pub(crate) fn core(&self, number: usize) -> Option<&Core> {
        let index = self.cores.binary_search_by_key(&number, |core| core.number).ok()?;
        Some(&self.cores[index])
    }

    pub(crate) fn allowed(&self) -> impl Iterator<Item = &Core> {
        self.cores.iter().filter(|core| core.is_allowed)
    }

    /// A made-up machine, numbered as Linux does on x86: first one thread of each physical core, and
    /// then their siblings.
    #[cfg(test)]
    pub(crate) fn described(nodes: usize, l3_per_node: usize, per_l3: usize, smt: usize) -> Self {
        let per_node = l3_per_node * per_l3;
        let physical_cores = nodes * per_node;
        let describe = |number| {
            let physical = number % physical_cores;
            let node = Some((physical / per_node) as u32);
            Core { number, physical, l3: physical / per_l3 * per_l3, node, is_allowed: true }
        };
        Self { cores: (0..physical_cores * smt).map(describe).collect() }
    }

    #[cfg(test)]
    pub(crate) fn with_cpuset(mut self, cpuset: &[usize]) -> Self {
        for core in &mut self.cores {
            core.is_allowed = cpuset.contains(&core.number);
        }
        self
    }
}

/// The cores of its package, on a machine that shows no L3 cache.
fn sharing_l3(core: usize) -> Vec<usize> {
    for index in 0.. {
        let cache = format!("{CPUS}/cpu{core}/cache/index{index}");
        let Ok(level) = fs::read_to_string(format!("{cache}/level")) else { break };
        if level.trim() == "3" {
            return read_list(&format!("{cache}/shared_cpu_list"));
        }
    }
    read_list(&format!("{CPUS}/cpu{core}/topology/core_siblings_list"))
}

/// Maps each core to the lowest of its group. It asks `group_of` once for each group.
fn lowest_of_each_group(
    cores: &[usize],
    group_of: impl Fn(usize) -> Vec<usize>,
) -> BTreeMap<usize, usize> {
    let mut lowest = BTreeMap::new();
    for &core in cores {
        if !lowest.contains_key(&core) {
            for member in group_of(core) {
                lowest.insert(member, core);
            }
        }
    }
    lowest
}

/// A file that cannot be read has an empty list.
pub(super) fn read_list(path: &str) -> Vec<usize> {
    parse_list(&fs::read_to_string(path).unwrap_or_default())
}

/// Reads a list such as `0-2,8`.
pub(crate) fn parse_list(list: &str) -> Vec<usize> {
    let range = |part: &str| {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        Some(first.parse::<usize>().ok()?..=last.parse().ok()?)
    };
    list.trim().split(',').filter_map(range).flatten().collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn lists_have_ranges_and_single_cores() {
        assert_eq!(super::parse_list("0-2,8,10-11\n"), [0, 1, 2, 8, 10, 11]);
        assert!(super::parse_list("").is_empty());
    }
}
