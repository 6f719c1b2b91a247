//! Remembering verdicts, so that most sockets walk no rule.
//!
//! A verdict is kept with all the ports that it holds for, which `trace` finds. So a thousand rules about
//! a thousand ports cost one walk for all the other ports together.

#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, VecDeque};
use std::net::IpAddr;

use super::port_set::PortSet;
use super::trace::CheckTrace;
use super::verdict::{CheckedSocket, Judgement, Policy, PolicyVerdict};
use crate::host::ip_version::IpVersion;
use crate::lock::Lock;

/// Roughly how many bytes of verdicts one policy keeps. The oldest make room.
const MOST_BYTES: usize = 8 << 20;
/// What an entry takes in the collections, if it is the only one with its key.
const ENTRY_BYTES: usize = 512;
/// The work after which a quick check gives up, in the units of `trace::cost`.
const MOST_QUICK_WORK: usize = 200_000;

/// A policy, and the verdicts that it has given.
#[derive(Debug)]
pub(super) struct RememberingPolicy {
    pub(super) policy: Policy,
    /// It is never held during a walk.
    memory: Lock<VerdictMemory>,
}

#[derive(Debug, Default)]
struct VerdictMemory {
    /// Each list has its oldest entry first.
    entries: BTreeMap<VerdictKey, VecDeque<RememberedVerdict>>,
    /// The key of each entry, the oldest first.
    order: VecDeque<VerdictKey>,
    bytes: usize,
}

/// All that a verdict depends on, other than the port of a socket that has only one.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
struct VerdictKey {
    address: IpAddr,
    /// Whether the verdict holds for every address of the same version.
    is_for_any_address: bool,
    has_both_versions: bool,
    /// The first and the last of several ports. Their verdict holds for no other range.
    port_range: Option<(u16, u16)>,
    mark: u32,
    bypasses_firewall: bool,
}

#[derive(Debug)]
struct RememberedVerdict {
    ports: PortSet,
    judgement: Judgement,
}

impl RememberingPolicy {
    pub(super) fn new(policy: Policy) -> Self {
        Self { policy, memory: Lock::default() }
    }

    pub(super) fn check(&self, socket: &CheckedSocket) -> PolicyVerdict {
        self.check_within(socket, None).expect("a check with no limit ends")
    }

    pub(super) fn check_quickly(&self, socket: &CheckedSocket) -> Option<PolicyVerdict> {
        self.check_within(socket, Some(MOST_QUICK_WORK))
    }

    fn check_within(
        &self,
        socket: &CheckedSocket,
        most_work: Option<usize>,
    ) -> Option<PolicyVerdict> {
        let remembered = self.memory.lock().recall(socket).cloned();
        if let Some(judgement) = remembered {
            return Some(judgement.into_verdict(socket));
        }
        let trace = CheckTrace::new(*socket.ports.start(), most_work);
        let judgement = self.policy.check(socket, &trace);
        if trace.has_run_out() {
            return None;
        }
        let mut key = VerdictKey::of(socket);
        if !trace.depends_on_address() {
            key = key.for_any_address();
        }
        let entry = RememberedVerdict { ports: trace.into_ports(), judgement: judgement.clone() };
        let mut memory = self.memory.lock();
        // Another thread may have done the same check meanwhile.
        if memory.recall(socket).is_none() {
            memory.add(key, entry);
        }
        drop(memory);
        Some(judgement.into_verdict(socket))
    }
}

impl VerdictMemory {
    fn recall(&self, socket: &CheckedSocket) -> Option<&Judgement> {
        let key = VerdictKey::of(socket);
        let port = *socket.ports.start();
        for key in [key.for_any_address(), key] {
            let Some(entries) = self.entries.get(&key) else { continue };
            if let Some(entry) = entries.iter().find(|entry| entry.ports.contains(port)) {
                return Some(&entry.judgement);
            }
        }
        None
    }

    fn add(&mut self, key: VerdictKey, entry: RememberedVerdict) {
        self.bytes += entry.size();
        self.entries.entry(key).or_default().push_back(entry);
        self.order.push_back(key);
        while self.bytes > MOST_BYTES {
            self.forget_oldest();
        }
    }

    fn forget_oldest(&mut self) {
        let key = self.order.pop_front().expect("only entries take bytes");
        let entries = self.entries.get_mut(&key).expect("each key in the order has a list");
        let oldest = entries.pop_front().expect("no list is empty");
        self.bytes -= oldest.size();
        if entries.is_empty() {
            self.entries.remove(&key);
        }
    }
}

impl VerdictKey {
    fn of(socket: &CheckedSocket) -> Self {
        let first = *socket.ports.start();
        let last = *socket.ports.end();
        Self {
            address: socket.address,
            is_for_any_address: false,
            has_both_versions: socket.has_both_versions(),
            port_range: if first == last { None } else { Some((first, last)) },
            mark: socket.mark,
            bypasses_firewall: socket.bypasses_firewall,
        }
    }

    fn for_any_address(self) -> Self {
        let address = IpVersion::of(self.address).unspecified_address();
        Self { address, is_for_any_address: true, ..self }
    }
}

impl RememberedVerdict {
    fn size(&self) -> usize {
        ENTRY_BYTES + self.ports.size() + self.judgement.size()
    }
}
