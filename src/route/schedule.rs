//! When each of the kernel's tables is dumped.

use std::time::{Duration, Instant};

/// Dumps of one table take at most one in this many of a core's time: with a reason, and when polling.
const SHARE: u32 = 10;
const POLL_SHARE: u32 = 100;
/// After a failure, such as a lack of descriptors.
const RETRY: Duration = Duration::from_millis(100);

/// What one dump reads.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Subject {
    /// The links, addresses, sysctls and rules.
    Host,
    Neighbours,
    /// Those of IPv4 at 0, and of IPv6 at 1.
    Routes(usize),
    Exceptions,
}

/// In the order in which they are dumped: the quick ones first.
const SUBJECTS: [Subject; 5] = [
    Subject::Host,
    Subject::Neighbours,
    Subject::Routes(0),
    Subject::Routes(1),
    Subject::Exceptions,
];

#[derive(Debug)]
struct Entry {
    subject: Subject,
    is_outdated: bool,
    /// A refresh waits for it, so it does not wait for its share.
    is_urgent: bool,
    last_cost: Duration,
    /// When a dump with a reason may start, and when one for polling may.
    due: Instant,
    poll_due: Instant,
}

#[derive(Debug)]
pub(super) struct Schedule([Entry; SUBJECTS.len()]);

impl Schedule {
    pub(super) fn new(now: Instant) -> Self {
        Self(SUBJECTS.map(|subject| Entry {
            subject,
            is_outdated: false,
            is_urgent: false,
            last_cost: Duration::ZERO,
            due: now,
            poll_due: now,
        }))
    }

    fn entry(&mut self, subject: Subject) -> &mut Entry {
        self.0.iter_mut().find(|entry| entry.subject == subject).expect("each has an entry")
    }

    pub(super) fn outdate(&mut self, subject: Subject) {
        self.entry(subject).is_outdated = true;
    }

    /// Has it dumped next, whatever that costs.
    pub(super) fn outdate_at_once(&mut self, subject: Subject, now: Instant) {
        let entry = self.entry(subject);
        entry.is_outdated = true;
        entry.due = now;
    }

    /// Has it dumped for no reason, if that is cheap.
    pub(super) fn poll(&mut self, subject: Subject, now: Instant) {
        let entry = self.entry(subject);
        entry.is_outdated |= entry.poll_due <= now;
    }

    /// Gives each subject one turn in [`take_urgent`](Self::take_urgent).
    pub(super) fn hurry(&mut self) {
        for entry in &mut self.0 {
            entry.is_urgent = true;
        }
    }

    pub(super) fn take_urgent(&mut self) -> Option<Subject> {
        for entry in &mut self.0 {
            if std::mem::take(&mut entry.is_urgent) && entry.is_outdated {
                entry.is_outdated = false;
                return Some(entry.subject);
            }
        }
        None
    }

    pub(super) fn take_due(&mut self, now: Instant) -> Option<Subject> {
        let entry = self.0.iter_mut().find(|entry| entry.is_outdated && entry.due <= now)?;
        entry.is_outdated = false;
        Some(entry.subject)
    }

    pub(super) fn next_due(&self) -> Option<Instant> {
        self.0.iter().filter(|entry| entry.is_outdated).map(|entry| entry.due).min()
    }

    /// Notes that a dump has ended, and has taken `cost` of a core's time.
    pub(super) fn note_dump(&mut self, subject: Subject, cost: Duration, now: Instant) {
        let entry = self.entry(subject);
        // Spinning on the kernel's RTNL lock counts as work too, so one slow dump proves nothing.
        let usual_cost = cost.min(entry.last_cost);
        entry.last_cost = cost;
        entry.due = now + usual_cost * SHARE;
        entry.poll_due = now + usual_cost * POLL_SHARE;
    }

    pub(super) fn note_failure(&mut self, subject: Subject, now: Instant) {
        let entry = self.entry(subject);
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
        let mut schedule = Schedule::new(now);
        schedule.note_dump(Subject::Host, quick, now);
        schedule.note_dump(Subject::Host, slow, now);
        schedule.outdate(Subject::Host);
        assert_eq!(schedule.take_due(now + quick * SHARE), Some(Subject::Host));

        schedule.note_dump(Subject::Host, slow, now);
        schedule.outdate(Subject::Host);
        assert_eq!(schedule.take_due(now + slow), None);
        assert_eq!(schedule.next_due(), Some(now + slow * SHARE));
        schedule.hurry();
        assert_eq!(schedule.take_urgent(), Some(Subject::Host));
        assert_eq!(schedule.take_urgent(), None);
    }
}
