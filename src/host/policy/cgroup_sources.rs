//! The copies of the BPF programs of each cgroup that has a socket.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use super::cgroup::Cgroup;
use super::membership::is_out_of_descriptors;
use super::programs::{self, CGROUP_SOURCE};
use super::rules::Ruleset;
use super::source::PolicySource;

/// Which programs count for a socket.
#[derive(Clone, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub(super) enum CgroupKey {
    /// Those of the cgroup with this id.
    Found(u64),
    /// None, since cgroup2 was never mounted.
    Absent,
    /// Unknown ones, since the cgroup cannot be opened for this reason.
    Unreadable(String),
}

#[derive(Debug, Default)]
pub(super) struct CgroupSources {
    sources: BTreeMap<CgroupKey, CgroupSource>,
    /// The path and the id of the process's own cgroup. Its copy is kept even with no socket in it,
    /// since a bind may come when it can no longer be read.
    own: Option<(String, u64)>,
    keeps_directories_closed: bool,
}

#[derive(Debug)]
struct CgroupSource {
    /// `None` if there is nothing to read, or no longer.
    cgroup: Option<Cgroup>,
    programs: PolicySource,
}

impl CgroupSources {
    /// Adds the cgroup of a thread, unless it is there already.
    pub(super) fn add_by_path(&mut self, path: Option<&str>) -> io::Result<CgroupKey> {
        let Some(path) = path else {
            return Ok(self.add_fixed(CgroupKey::Absent, Ruleset::default()));
        };
        if let Some((own_path, id)) = &self.own
            && own_path == path
        {
            return Ok(CgroupKey::Found(*id));
        }
        match Cgroup::find(path) {
            Ok(cgroup) => {
                self.own = Some((path.to_owned(), cgroup.id));
                Ok(self.add_found(cgroup))
            }
            Err(error) => self.add_unreadable(error),
        }
    }

    /// Adds the cgroup of a socket, unless it is there already. `None` if it is gone or hidden.
    pub(super) fn add_by_id(&mut self, id: u64) -> io::Result<Option<CgroupKey>> {
        if self.sources.contains_key(&CgroupKey::Found(id)) {
            return Ok(Some(CgroupKey::Found(id)));
        }
        let Some((own_path, _)) = &self.own else { return Ok(None) };
        match Cgroup::find_by_id(own_path, id) {
            Ok(found) => Ok(found.map(|cgroup| self.add_found(cgroup))),
            Err(error) => self.add_unreadable(error).map(Some),
        }
    }

    fn add_found(&mut self, cgroup: Cgroup) -> CgroupKey {
        let key = CgroupKey::Found(cgroup.id);
        let source = self.sources.entry(key.clone()).or_insert_with(CgroupSource::empty);
        source.cgroup = Some(cgroup);
        source.refresh();
        if self.keeps_directories_closed {
            source.cgroup = None;
        }
        key
    }

    fn add_unreadable(&mut self, error: io::Error) -> io::Result<CgroupKey> {
        if is_out_of_descriptors(&error) {
            return Err(error);
        }
        let advice = "mount cgroup2 where the process can read it; `ip netns exec` hides it, and `nsenter --net` does not";
        let ruleset = Ruleset::unknown(CGROUP_SOURCE, &error, advice);
        Ok(self.add_fixed(CgroupKey::Unreadable(error.to_string()), ruleset))
    }

    fn add_fixed(&mut self, key: CgroupKey, ruleset: Ruleset) -> CgroupKey {
        let source = self.sources.entry(key.clone()).or_insert_with(CgroupSource::empty);
        source.programs.set(Ok(ruleset));
        key
    }

    pub(super) fn ruleset(&self, key: &CgroupKey) -> Arc<Ruleset> {
        self.sources[key].programs.ruleset()
    }

    pub(super) fn refresh(&mut self) {
        for source in self.sources.values_mut() {
            source.refresh();
        }
    }

    pub(super) fn close_directories(&mut self) {
        self.keeps_directories_closed = true;
        for source in self.sources.values_mut() {
            source.cgroup = None;
        }
    }

    pub(super) fn retain(&mut self, is_used: impl Fn(&CgroupKey) -> bool) {
        let own = self.own.as_ref().map(|&(_, id)| CgroupKey::Found(id));
        self.sources.retain(|key, _| is_used(key) || Some(key) == own.as_ref());
    }
}

impl CgroupSource {
    fn empty() -> Self {
        Self { cgroup: None, programs: PolicySource::new(CGROUP_SOURCE) }
    }

    fn refresh(&mut self) {
        if let Some(cgroup) = &self.cgroup {
            self.programs.poll(programs::of_cgroup(&cgroup.path, &cgroup.directory));
        }
    }
}
