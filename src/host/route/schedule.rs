//! When each of the kernel's tables is dumped.

use std::time::{Duration, Instant};

use crate::host::ip_version::IpVersion;

/// Dumps of a table that has changed take at most one part in this many of a core's time.
const SHARE: u32 = 10;
/// Dumps that only look for an unannounced change take at most one part in this many.
const POLL_SHARE: u32 = 100;
/// How long a dump waits after a failure, such as a lack of descriptors.
const RETRY: Duration = Duration::from_millis(100);

/// What one dump reads.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum DumpKind {
    /// The links, addresses, sysctls and rules.
    Host,
    Neighbours,
    Routes(IpVersion),
    /// How the kernel chooses among the next hops of the routes that have several.
    HopChoices,
    Exceptions,
}

/// In the order in which they are dumped: the quick ones first.
const DUMP_KINDS: [DumpKind; 6] = [
    DumpKind::Host,
    DumpKind::Neighbours,
    DumpKind::Routes(IpVersion::V4),
    DumpKind::Routes(IpVersion::V6),
    DumpKind::HopChoices,
    DumpKind::Exceptions,
];

#[derive(Debug)]
struct ScheduledDump {
    kind: DumpKind,
    is_outdated: bool,
    /// A refresh waits for it, so it does not wait for its share.
    is_urgent: bool,
    last_cost: Duration,
    /// When the next dump may start, if the table is outdated.
    due: Instant,
    /// When a poll may next count the table as outdated.
    poll_due: Instant,
}

#[derive(Debug)]
pub(super) struct DumpSchedule([ScheduledDump; DUMP_KINDS.len()]);

impl DumpSchedule {
    pub(super) fn new(now: Instant) -> Self {
        Self(DUMP_KINDS.map(|kind| ScheduledDump {
            kind,
            is_outdated: false,
            is_urgent: false,
            last_cost: Duration::ZERO,
            due: now,
            poll_due: now,
        }))
    }

    fn entry(&mut self, kind: DumpKind) -> &mut ScheduledDump {
        self.0.iter_mut().find(|entry| entry.kind == kind).expect("each has an entry")
    }

    pub(super) fn outdate(&mut self, kind: DumpKind) {
        self.entry(kind).is_outdated = true;
    }

    /// Has the table dumped next, whatever that costs.
    pub(super) fn outdate_at_once(&mut self, kind: DumpKind, now: Instant) {
        let entry = self.entry(kind);
        entry.is_outdated = true;
        entry.due = now;
    }

    /// Has the table dumped in case it has changed unannounced, if that is cheap.
    pub(super) fn poll(&mut self, kind: DumpKind, now: Instant) {
        let entry = self.entry(kind);
        if entry.poll_due <= now {
            entry.is_outdated = true;
        }
    }

    /// Has [`take_urgent`](Self::take_urgent) give each outdated table once, whatever its cost.
    pub(super) fn hurry(&mut self) {
        for entry in &mut self.0 {
            entry.is_urgent = true;
        }
    }

    pub(super) fn take_urgent(&mut self) -> Option<DumpKind> {
        for entry in &mut self.0 {
            let was_urgent = std::mem::take(&mut entry.is_urgent);
            if was_urgent && entry.is_outdated {
                entry.is_outdated = false;
                return Some(entry.kind);
            }
        }
        None
    }

    pub(super) fn take_due(&mut self, now: Instant) -> Option<DumpKind> {
        let entry = self.0.iter_mut().find(|entry| entry.is_outdated && entry.due <= now)?;
        entry.is_outdated = false;
        Some(entry.kind)
    }

    pub(super) fn next_due(&self) -> Option<Instant> {
        self.0.iter().filter(|entry| entry.is_outdated).map(|entry| entry.due).min()
    }

    /// Notes that a dump has ended, and has taken `cost` of a core's time.
    pub(super) fn note_dump(&mut self, kind: DumpKind, cost: Duration, now: Instant) {
        let entry = self.entry(kind);
        // Spinning on the kernel's RTNL lock counts as work too, so one slow dump proves nothing.
        let usual_cost = cost.min(entry.last_cost);
        entry.last_cost = cost;
        entry.due = now + usual_cost * SHARE;
        entry.poll_due = now + usual_cost * POLL_SHARE;
    }

    pub(super) fn note_failure(&mut self, kind: DumpKind, now: Instant) {
        let entry = self.entry(kind);
        entry.is_outdated = true;
        entry.due = now + RETRY;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_slow_dump_delays_nothing_and_a_run_of_them_keeps_to_its_share() {
        let now = Instant::now();
        let quick = Duration::from_millis(1);
        let slow = Duration::from_millis(800);
        let mut schedule = DumpSchedule::new(now);
        schedule.note_dump(DumpKind::Host, quick, now);
        schedule.note_dump(DumpKind::Host, slow, now);
        schedule.outdate(DumpKind::Host);
        assert_eq!(schedule.take_due(now + quick * SHARE), Some(DumpKind::Host));

        schedule.note_dump(DumpKind::Host, slow, now);
        schedule.outdate(DumpKind::Host);
        assert_eq!(schedule.take_due(now + slow), None);
        assert_eq!(schedule.next_due(), Some(now + slow * SHARE));
        schedule.hurry();
        assert_eq!(schedule.take_urgent(), Some(DumpKind::Host));
        assert_eq!(schedule.take_urgent(), None);
    }
}
