//! Keeping the copy of the host's policy current.
//!
//! Reading most of it takes `CAP_NET_ADMIN`. Once that is gone, the last copy stands until a change is
//! heard of. From then on the source is unknown, and counts against the fast path.

use std::collections::{BTreeSet, HashSet};
use std::fs::File;
use std::io;
use std::net::UdpSocket;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use netlink_sys::protocols::{NETLINK_NETFILTER, NETLINK_ROUTE, NETLINK_XFRM};

use super::cgroup::Cgroup;
use super::interfaces::LinkLayout;
use super::iptables::{self, LegacyTableName};
use super::rules::Ruleset;
use super::verdict::Policy;
use super::{ipvs, nftables, programs, tc, xfrm};
use crate::sys;
use crate::sys::netlink::Notifications;

const LINK_GROUPS: [u32; 4] =
    [libc::RTNLGRP_LINK, libc::RTNLGRP_IPV4_IFADDR, libc::RTNLGRP_IPV6_IFADDR, libc::RTNLGRP_TC];

/// Keeps a copy of the policy for one socket. It has no thread.
/// Its owner calls [`refresh`](Self::refresh), in the same network namespace.
#[derive(Debug)]
pub(crate) struct PolicyMonitor {
    /// The indices of the interfaces whose policy is read.
    interfaces: BTreeSet<u32>,
    links: Arc<LinkLayout>,
    link_changes: ChangeListener,
    nftables_changes: ChangeListener,
    xfrm_changes: ChangeListener,
    /// These two are compared at each refresh, since the kernel can change either unannounced.
    xfrm_counts: Vec<u8>,
    owned_tables: HashSet<nftables::NftTableName>,
    /// The tables that `iptables` was made from. `None` if they could not be read.
    legacy: Option<LegacyTables>,
    /// `None` after [`close_directories`](Self::close_directories).
    bpf_targets: Option<BpfTargets>,
    tc: PolicySource,
    nftables: PolicySource,
    iptables: PolicySource,
    ipvs: PolicySource,
    namespace_programs: PolicySource,
    cgroup_programs: PolicySource,
    xfrm: PolicySource,
}

/// The tables of legacy iptables.
#[derive(Debug, PartialEq)]
struct LegacyTables {
    /// The tables that were asked for.
    names: Vec<LegacyTableName>,
    tables: Vec<(LegacyTableName, sys::iptables::Table)>,
}

/// What BPF programs are attached to.
#[derive(Debug)]
struct BpfTargets {
    namespace: File,
    cgroup: Option<Cgroup>,
}

/// The notifications about one source.
#[derive(Debug)]
struct ChangeListener {
    /// `None` if the kernel lacks the source, or refuses to tell of it.
    notifications: Option<Notifications>,
    /// Whether the copy is out of date.
    is_pending: bool,
}

impl ChangeListener {
    fn listen(protocol: isize, groups: &[u32]) -> io::Result<Self> {
        match Notifications::on(protocol, groups) {
            Ok(notifications) => Ok(Self { notifications: Some(notifications), is_pending: true }),
            Err(error) if error.raw_os_error() == Some(libc::EPROTONOSUPPORT) => {
                Ok(Self { notifications: None, is_pending: false })
            }
            // Reading will be refused too, which is how the user hears of it.
            Err(error) if is_denied(&error) => Ok(Self { notifications: None, is_pending: true }),
            Err(error) => Err(error),
        }
    }

    /// Takes the notifications that wait, and says whether the copy is out of date.
    fn drain(&mut self) -> bool {
        self.drain_for(|_| true)
    }

    /// Only the kinds of message for which `is_change` holds count.
    fn drain_for(&mut self, is_change: impl Fn(u16) -> bool) -> bool {
        if let Some(notifications) = &self.notifications {
            let missed_none = notifications.drain(|message| {
                if is_change(message.kind) {
                    self.is_pending = true;
                }
            });
            if !missed_none {
                self.is_pending = true;
            }
        }
        self.is_pending
    }
}

/// The copy of one source's rules.
#[derive(Debug)]
struct PolicySource {
    name: &'static str,
    ruleset: Arc<Ruleset>,
    was_ever_read: bool,
}

fn is_denied(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::PermissionDenied
}

impl PolicySource {
    fn new(name: &'static str) -> Self {
        Self { name, ruleset: Arc::default(), was_ever_read: false }
    }

    /// Takes what a read has given, and says whether the copy has changed.
    fn set(&mut self, read: io::Result<Ruleset>) -> bool {
        let ruleset = match read {
            Ok(ruleset) => {
                self.was_ever_read = true;
                ruleset
            }
            Err(error) if is_denied(&error) => {
                let advice = "bind again with that capability, or keep it";
                Ruleset::unknown(self.name, "that takes CAP_NET_ADMIN", advice)
            }
            Err(error) => Ruleset::unknown(self.name, error, "remove the cause"),
        };
        let has_changed = *self.ruleset != ruleset;
        if has_changed {
            self.ruleset = Arc::new(ruleset);
        }
        has_changed
    }

    /// For a source that is read just in case. Being refused is then no news of a change.
    fn poll(&mut self, read: io::Result<Ruleset>) -> bool {
        if self.was_ever_read && read.as_ref().is_err_and(is_denied) {
            return false;
        }
        self.set(read)
    }
}

impl PolicyMonitor {
    /// For one socket, which is given unless this thread has made it. It reads nothing yet.
    pub(crate) fn new(made_elsewhere: Option<&UdpSocket>) -> io::Result<Self> {
        let mut cgroup_programs = PolicySource::new("the list of its cgroup's BPF programs");
        let cgroup = match Cgroup::find(made_elsewhere) {
            Ok(cgroup) => cgroup,
            Err(error) if matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE)) => {
                return Err(error);
            }
            Err(error) => {
                let advice = "mount cgroup2 where the process can read it; `ip netns exec` hides it, and `nsenter --net` does not";
                cgroup_programs.set(Ok(Ruleset::unknown(cgroup_programs.name, error, advice)));
                None
            }
        };
        let namespace = File::open("/proc/thread-self/ns/net")?;
        let nftables_group = libc::NFNLGRP_NFTABLES.cast_unsigned();
        Ok(Self {
            interfaces: BTreeSet::new(),
            links: Arc::default(),
            link_changes: ChangeListener::listen(NETLINK_ROUTE, &LINK_GROUPS)?,
            nftables_changes: ChangeListener::listen(NETLINK_NETFILTER, &[nftables_group])?,
            xfrm_changes: ChangeListener::listen(NETLINK_XFRM, &xfrm::GROUPS)?,
            xfrm_counts: Vec::new(),
            owned_tables: HashSet::new(),
            legacy: None,
            bpf_targets: Some(BpfTargets { namespace, cgroup }),
            tc: PolicySource::new(tc::SOURCE),
            nftables: PolicySource::new(nftables::SOURCE),
            iptables: PolicySource::new(iptables::SOURCE),
            ipvs: PolicySource::new(ipvs::SOURCE),
            namespace_programs: PolicySource::new(programs::SOURCE),
            cgroup_programs,
            xfrm: PolicySource::new(xfrm::SOURCE),
        })
    }

    /// Has the policy cover the interface with this index too, and brings all of it up to date.
    pub(crate) fn add_interface(&mut self, index: u32) -> io::Result<()> {
        self.interfaces.insert(index);
        // What was announced until now is in the copy that follows.
        self.link_changes.drain();
        self.read_links()?;
        self.refresh();
        Ok(())
    }

    /// Each becomes readable when the kernel announces a change.
    pub(crate) fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        let all = [&self.link_changes, &self.nftables_changes, &self.xfrm_changes];
        all.into_iter().filter_map(|changes| Some(changes.notifications.as_ref()?.as_fd()))
    }

    pub(crate) fn policy(&self) -> Policy {
        let firewall = [
            &self.nftables,
            &self.iptables,
            &self.ipvs,
            &self.tc,
            &self.namespace_programs,
            &self.cgroup_programs,
        ];
        Policy {
            links: Arc::clone(&self.links),
            firewall: firewall.map(|source| Arc::clone(&source.ruleset)).into(),
            ipsec: Arc::clone(&self.xfrm.ruleset),
        }
    }

    /// Reads what has changed or may have, and says whether the policy is another now.
    pub(crate) fn refresh(&mut self) -> bool {
        let changes = [
            self.refresh_links(),
            self.refresh_nftables(),
            self.refresh_iptables(),
            self.refresh_xfrm(),
            self.refresh_programs(),
            self.ipvs.poll(ipvs::read()),
        ];
        changes.contains(&true)
    }

    /// For a thread that gives up its capabilities. An open directory would lead out of a `chroot`.
    pub(crate) fn close_directories(&mut self) {
        self.bpf_targets = None;
    }

    fn refresh_links(&mut self) -> bool {
        if !self.link_changes.drain() {
            return false;
        }
        match self.read_links() {
            Ok(has_changed) => has_changed,
            Err(error) => self.tc.set(Err(error)),
        }
    }

    /// Reads the links and their traffic control, and says whether either has changed.
    fn read_links(&mut self) -> io::Result<bool> {
        self.link_changes.is_pending = true;
        let links = LinkLayout::read(&self.interfaces)?;
        let has_other_tc = self.tc.set(Ok(tc::read(&links)?));
        let has_other_links = *self.links != links;
        self.links = Arc::new(links);
        self.link_changes.is_pending = false;
        Ok(has_other_tc || has_other_links)
    }

    fn refresh_nftables(&mut self) -> bool {
        let has_lost_table = !self.owned_tables.is_empty()
            && nftables::owned_tables().is_ok_and(|owned| owned != self.owned_tables);
        if !self.nftables_changes.drain() && !has_lost_table {
            return false;
        }
        self.owned_tables = nftables::owned_tables().unwrap_or_default();
        let read = nftables::read();
        self.nftables_changes.is_pending = read.is_err();
        self.nftables.set(read)
    }

    fn refresh_iptables(&mut self) -> bool {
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
            // Tables that are in use may change unheard, so only idle ones stand without being read.
            Err(error)
                if is_denied(&error)
                    && self.iptables.ruleset.hooks.is_empty()
                    && self.legacy.as_ref().is_some_and(|known| known.names == names) =>
            {
                return false;
            }
            Err(error) => return self.lose_iptables(error),
        };
        if self.legacy.as_ref() == Some(&read) {
            return false;
        }
        let ruleset = iptables::translate(&read.tables);
        self.legacy = Some(read);
        self.iptables.set(Ok(ruleset))
    }

    fn lose_iptables(&mut self, error: io::Error) -> bool {
        self.legacy = None;
        self.iptables.set(Err(error))
    }

    fn refresh_xfrm(&mut self) -> bool {
        if self.xfrm_changes.notifications.is_some()
            && let Ok(counts) = xfrm::counts()
            && counts != self.xfrm_counts
        {
            self.xfrm_changes.is_pending = true;
            self.xfrm_counts = counts;
        }
        if !self.xfrm_changes.drain_for(|kind| kind != xfrm::XFRM_MSG_EXPIRE) {
            return false;
        }
        let read = xfrm::read();
        self.xfrm_changes.is_pending = read.is_err();
        self.xfrm.set(read)
    }

    fn refresh_programs(&mut self) -> bool {
        let Some(BpfTargets { namespace, cgroup }) = &self.bpf_targets else { return false };
        let has_namespace_changed =
            self.namespace_programs.poll(programs::of_namespace(&self.links, namespace));
        let Some(cgroup) = cgroup else { return has_namespace_changed };
        let has_cgroup_changed = match programs::of_cgroup(cgroup) {
            // The cgroup of a process that this one took over from may be removed. Its programs stay.
            Err(error) if error.kind() == io::ErrorKind::NotFound => false,
            read => self.cgroup_programs.poll(read),
        };
        has_namespace_changed || has_cgroup_changed
    }
}
