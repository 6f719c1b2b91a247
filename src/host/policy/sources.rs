//! Reading the sources of a network namespace again, each once for all the sockets that it concerns.

use std::collections::{BTreeMap, HashSet};
use std::fs::File;
use std::io;
use std::sync::Arc;

use super::announcements::Outdated;
use super::cgroup_sources::{CgroupKey, CgroupSources};
use super::interfaces::{HostLinks, LinkLayout};
use super::iptables::{self, LegacyTableName};
use super::source::{PolicySource, copy_of, is_denied};
use super::verdict::Policy;
use super::{ipvs, nftables, programs, tc, xfrm};
use crate::sys;

/// Who is reading.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Reader {
    /// The thread that follows the policy. If it is refused, changes go unseen from then on.
    Follower,
    /// A thread that binds a socket. It may lack capabilities that the follower still has.
    Binder,
}

#[derive(Debug)]
pub(super) struct PolicySources {
    /// A source stays outdated until a read of it succeeds.
    outdated: Outdated,
    has_xfrm: bool,
    /// These two are compared at each refresh, since the kernel can change either unannounced.
    xfrm_counts: Vec<u8>,
    owned_tables: HashSet<nftables::NftTableName>,
    /// The tables that `iptables` was made from. `None` if they could not be read.
    legacy: Option<LegacyTables>,
    namespace: File,
    /// False after [`close_directories`](Self::close_directories).
    follows_programs: bool,
    nftables: PolicySource,
    iptables: PolicySource,
    ipvs: PolicySource,
    xfrm: PolicySource,
    namespace_programs: PolicySource,
    /// By the interface's index. A new set of known interfaces thus needs no capability.
    interface_programs: BTreeMap<u32, PolicySource>,
    /// By the indices of the interfaces, in order.
    interface_sets: BTreeMap<Vec<u32>, InterfaceSet>,
    pub(super) cgroups: CgroupSources,
}

/// The tables of legacy iptables.
#[derive(Debug, PartialEq)]
struct LegacyTables {
    /// The tables that were asked for.
    names: Vec<LegacyTableName>,
    tables: Vec<(LegacyTableName, sys::iptables::Table)>,
}

/// The interfaces on which some socket has its fast path.
#[derive(Debug)]
struct InterfaceSet {
    /// It is replaced only by one that differs.
    links: Arc<LinkLayout>,
    tc: PolicySource,
}

impl PolicySources {
    /// For this thread's network namespace, whose kernel has the sources in `supported`.
    pub(super) fn new(supported: Outdated) -> io::Result<Self> {
        Ok(Self {
            outdated: supported,
            has_xfrm: supported.xfrm,
            xfrm_counts: Vec::new(),
            owned_tables: HashSet::new(),
            legacy: None,
            namespace: File::open("/proc/thread-self/ns/net")?,
            follows_programs: true,
            nftables: PolicySource::new(nftables::SOURCE),
            iptables: PolicySource::new(iptables::SOURCE),
            ipvs: PolicySource::new(ipvs::SOURCE),
            xfrm: PolicySource::new(xfrm::SOURCE),
            namespace_programs: PolicySource::new(programs::SOURCE),
            interface_programs: BTreeMap::new(),
            interface_sets: BTreeMap::new(),
            cgroups: CgroupSources::default(),
        })
    }

    /// Adds a set of interfaces, unless it is there already. A [`refresh`](Self::refresh) must follow.
    pub(super) fn add_interfaces(&mut self, indices: &[u32]) -> io::Result<()> {
        if self.interface_sets.contains_key(indices) {
            return Ok(());
        }
        let mut set = InterfaceSet { links: Arc::default(), tc: PolicySource::new(tc::SOURCE) };
        set.read(&HostLinks::read()?, indices)?;
        self.interface_sets.insert(indices.to_vec(), set);
        Ok(())
    }

    /// Forgets the sets of interfaces that are no longer used.
    pub(super) fn retain_interfaces(&mut self, is_used: impl Fn(&[u32]) -> bool) {
        self.interface_sets.retain(|indices, _| is_used(indices));
        let sets = &self.interface_sets;
        self.interface_programs.retain(|index, _| sets.keys().any(|set| set.contains(index)));
    }

    /// The policy for interfaces and a cgroup that have been added.
    pub(super) fn policy(&self, indices: &[u32], cgroup: &CgroupKey) -> Policy {
        let set = &self.interface_sets[indices];
        let mut firewall = vec![
            self.nftables.ruleset(),
            self.iptables.ruleset(),
            self.ipvs.ruleset(),
            set.tc.ruleset(),
            self.namespace_programs.ruleset(),
        ];
        for interface in &set.links.interfaces {
            firewall.push(self.interface_programs[&interface.link.index].ruleset());
        }
        firewall.push(self.cgroups.ruleset(cgroup));
        Policy { links: Arc::clone(&set.links), firewall, ipsec: self.xfrm.ruleset() }
    }

    /// Reads the sources in `outdated`, and those that may have changed unannounced.
    pub(super) fn refresh(&mut self, outdated: Outdated, reader: Reader) {
        self.outdated.add(outdated);
        self.refresh_links();
        self.refresh_nftables();
        self.refresh_iptables(reader);
        self.refresh_xfrm();
        self.refresh_programs();
        self.cgroups.refresh();
        self.ipvs.poll(ipvs::read());
    }

    pub(super) fn close_directories(&mut self) {
        self.follows_programs = false;
        self.cgroups.close_directories();
    }

    fn refresh_links(&mut self) {
        if !self.outdated.links {
            return;
        }
        self.outdated.links = false;
        let host = HostLinks::read();
        for (indices, set) in &mut self.interface_sets {
            let read = match &host {
                Ok(host) => set.read(host, indices),
                Err(error) => Err(copy_of(error)),
            };
            if let Err(error) = read {
                set.tc.set(Err(error));
                self.outdated.links = true;
            }
        }
    }

    fn refresh_nftables(&mut self) {
        let has_lost_table = !self.owned_tables.is_empty()
            && nftables::owned_tables().is_ok_and(|owned| owned != self.owned_tables);
        if !self.outdated.nftables && !has_lost_table {
            return;
        }
        self.owned_tables = nftables::owned_tables().unwrap_or_default();
        let read = nftables::read();
        self.outdated.nftables = read.is_err();
        self.nftables.set(read);
    }

    fn refresh_iptables(&mut self, reader: Reader) {
        let names = match (iptables::table_names(), &self.legacy) {
            (Ok(names), _) => names,
            // After a `chroot` the tables can still be asked for by name.
            (Err(error), Some(known)) if error.kind() == io::ErrorKind::NotFound => {
                known.names.clone()
            }
            (Err(error), _) => return self.lose_iptables(error),
        };
        let read = match iptables::read(&names) {
            Ok(tables) => LegacyTables { names, tables },
            Err(error) if is_denied(&error) && self.legacy_copy_stands(&names, reader) => return,
            Err(error) => return self.lose_iptables(error),
        };
        if self.legacy.as_ref() != Some(&read) {
            self.iptables.set(Ok(iptables::translate(&read.tables)));
            self.legacy = Some(read);
        }
    }

    /// Whether the copy stays good although `reader` may not read the tables `names`.
    fn legacy_copy_stands(&self, names: &[LegacyTableName], reader: Reader) -> bool {
        let Some(known) = &self.legacy else { return false };
        // Tables that are in use may change unheard, so only idle ones stand without being followed.
        let are_idle = self.iptables.ruleset().hooks.is_empty() && known.names == names;
        are_idle || reader == Reader::Binder
    }

    fn lose_iptables(&mut self, error: io::Error) {
        self.legacy = None;
        self.iptables.set(Err(error));
    }

    fn refresh_xfrm(&mut self) {
        if self.has_xfrm
            && let Ok(counts) = xfrm::counts()
            && counts != self.xfrm_counts
        {
            self.outdated.xfrm = true;
            self.xfrm_counts = counts;
        }
        if self.outdated.xfrm {
            let read = xfrm::read();
            self.outdated.xfrm = read.is_err();
            self.xfrm.set(read);
        }
    }

    fn refresh_programs(&mut self) {
        let is_due = |source: &PolicySource| self.follows_programs || !source.was_ever_read();
        if is_due(&self.namespace_programs) {
            self.namespace_programs.poll(programs::of_namespace(&self.namespace));
        }
        let mut seen = HashSet::new();
        for interface in self.interface_sets.values().flat_map(|set| &set.links.interfaces) {
            let index = interface.link.index;
            let entry = self.interface_programs.entry(index);
            let source = entry.or_insert_with(|| PolicySource::new(programs::SOURCE));
            if seen.insert(index) && is_due(source) {
                source.poll(programs::of_interface(interface));
            }
        }
    }
}

impl InterfaceSet {
    /// Reads the links and their traffic control.
    fn read(&mut self, host: &HostLinks, indices: &[u32]) -> io::Result<()> {
        let links = LinkLayout::read(host, indices)?;
        self.tc.set(Ok(tc::read(&links)?));
        if *self.links != links {
            self.links = Arc::new(links);
        }
        Ok(())
    }
}
