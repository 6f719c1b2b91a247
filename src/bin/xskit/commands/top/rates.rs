//! What has happened between two surveys, by queue and by rule.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs;

use xskit::{Action, Mode, ProgramMode, RunningFilter};

use super::sample::{Ring, Sample};
use super::survey::{Interface, Survey, Withheld};

pub struct Report {
    pub seconds: f64,
    pub interfaces: Vec<InterfaceReport>,
    pub withheld: Vec<Withheld>,
}

pub struct InterfaceReport {
    pub name: String,
    pub program: Option<(u32, ProgramMode)>,
    pub queues: Vec<Queue>,
    pub filters: Vec<FilterReport>,
}

/// A counter of the kernel's, and how fast it grows.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Count {
    pub total: u64,
    pub per_second: f64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Flow {
    pub packets: f64,
    pub bytes: f64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Level {
    pub used: Option<u32>,
    pub size: u32,
}

pub struct Queue {
    pub number: u32,
    pub mode: Mode,
    pub sockets: usize,
    /// Each id, and its name if that can be read.
    pub processes: Vec<(u32, Option<String>)>,
    /// Received and sent, each second.
    pub flows: [Option<Flow>; 2],
    pub drops: [Count; 4],
    pub fill_empty: Count,
    /// Of each kind, the fullest ring.
    pub levels: [Level; 4],
}

pub struct FilterReport {
    pub program_id: u32,
    pub rules: Vec<Rule>,
    pub unclaimed: Count,
}

pub struct Rule {
    /// `None` for the packets that match no rule.
    pub number: Option<usize>,
    pub action: Option<Action>,
    pub hits: Count,
}

impl Count {
    /// One that has started again has counted all since.
    fn between(before: u64, total: u64, seconds: f64) -> Self {
        Self { total, per_second: total.checked_sub(before).unwrap_or(total) as f64 / seconds }
    }
}

impl Report {
    pub fn between(before: &Survey, now: &Survey) -> Self {
        let seconds = (now.time - before.time).as_secs_f64();
        let report = |(index, interface)| {
            InterfaceReport::between(before.interfaces.get(index), interface, seconds)
        };
        Self {
            seconds,
            interfaces: now.interfaces.iter().map(report).collect(),
            withheld: now.withheld.clone(),
        }
    }
}

impl InterfaceReport {
    fn between(before: Option<&Interface>, now: &Interface, seconds: f64) -> Self {
        let earlier: HashMap<_, _> =
            before.iter().flat_map(|it| &it.sockets).map(|it| (it.inode, it)).collect();
        let mut queues = BTreeMap::<_, Vec<_>>::new();
        for socket in &now.sockets {
            queues
                .entry(socket.queue)
                .or_default()
                .push((earlier.get(&socket.inode).copied(), socket));
        }
        let is_native = now.device.program_mode() == Some(ProgramMode::Native);
        let filter = |filter: &RunningFilter| {
            let earlier = before
                .iter()
                .flat_map(|it| &it.filters)
                .find(|it| it.program_id == filter.program_id);
            FilterReport::between(earlier, filter, seconds)
        };
        Self {
            name: now.device.name().to_owned(),
            program: now.device.program_id().zip(now.device.program_mode()),
            queues: queues.values().map(|sockets| Queue::of(sockets, is_native, seconds)).collect(),
            filters: now.filters.iter().map(filter).collect(),
        }
    }
}

/// A socket now, and before unless it is new.
type Pair<'a> = (Option<&'a Sample>, &'a Sample);

fn flow((before, now): Pair<'_>, ring: usize, seconds: f64) -> Option<Flow> {
    let produced = |sample: &Sample| Some(sample.rings[ring].indices?[0]);
    let descriptors =
        f64::from(produced(now)?.wrapping_sub(before.and_then(produced).unwrap_or(0)));
    let lengths = now.lengths[ring];
    let scale = descriptors / lengths.descriptors.max(1) as f64 / seconds;
    Some(Flow { packets: lengths.packets as f64 * scale, bytes: lengths.bytes as f64 * scale })
}

fn level(ring: Ring) -> Level {
    let used =
        ring.indices.map(|[produced, consumed]| produced.wrapping_sub(consumed).min(ring.size));
    Level { used, size: ring.size }
}

impl Queue {
    fn of(sockets: &[Pair<'_>], is_native: bool, seconds: f64) -> Self {
        let (earlier, first) = (sockets.iter().find_map(|it| it.0), sockets[0].1);
        let sum = |one: Flow, other: Flow| Flow {
            packets: one.packets + other.packets,
            bytes: one.bytes + other.bytes,
        };
        let drops = |cause: usize| {
            let before = sockets.iter().filter_map(|it| Some(it.0?.drops[cause])).sum();
            Count::between(before, sockets.iter().map(|it| it.1.drops[cause]).sum(), seconds)
        };
        let share = |it: &Level| {
            (u64::from(it.used.unwrap_or(0)) * (1 << 24) / u64::from(it.size.max(1)), it.size)
        };
        let processes: BTreeSet<_> =
            sockets.iter().flat_map(|it| &it.1.processes).copied().collect();
        let name = |id| {
            Some(
                String::from_utf8_lossy(
                    fs::read(format!("/proc/{id}/comm")).ok()?.strip_suffix(b"\n")?,
                )
                .into(),
            )
        };
        Self {
            number: first.queue,
            mode: if first.is_zero_copy {
                Mode::ZeroCopy
            } else if is_native {
                Mode::Native
            } else {
                Mode::Generic
            },
            sockets: sockets.len(),
            processes: processes.into_iter().map(|id| (id, name(id))).collect(),
            flows: [0, 1].map(|ring| {
                sockets
                    .iter()
                    .try_fold(Flow::default(), |all, &it| Some(sum(all, flow(it, ring, seconds)?)))
            }),
            drops: [0, 1, 2, 3].map(drops),
            fill_empty: Count::between(
                earlier.map_or(0, |it| it.fill_empty),
                first.fill_empty,
                seconds,
            ),
            levels: [0, 1, 2, 3].map(|ring| {
                sockets
                    .iter()
                    .map(|it| level(it.1.rings[ring]))
                    .max_by_key(share)
                    .unwrap_or_default()
            }),
        }
    }
}

impl FilterReport {
    fn between(before: Option<&RunningFilter>, now: &RunningFilter, seconds: f64) -> Self {
        let rule = |(at, &hits): (usize, &u64)| Rule {
            number: (at + 1 != now.actions.len()).then_some(at),
            action: now.actions.get(at).cloned(),
            hits: Count::between(
                before.and_then(|it| it.hits.get(at).copied()).unwrap_or(0),
                hits,
                seconds,
            ),
        };
        Self {
            program_id: now.program_id,
            rules: now.hits.iter().enumerate().map(rule).collect(),
            // Unlike the hits, it goes on from the filter before.
            unclaimed: Count::between(before.unwrap_or(now).unclaimed, now.unclaimed, seconds),
        }
    }
}

impl Rule {
    pub fn action(&self) -> Option<String> {
        Some(match self.action.as_ref()? {
            Action::Slot(slot) => format!("slot {slot}"),
            Action::Redirect(name) => format!("redirect {name}"),
            other => format!("{other:?}").to_lowercase(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::super::sample::Lengths;
    use super::*;

    #[test]
    fn rates_hold_across_the_wrap_and_count_a_packet_of_three_descriptors_once() {
        let at = |produced, drops| {
            let mut sample = Sample { drops: [drops, 0, 0, 0], ..Sample::default() };
            sample.rings[0] =
                Ring { size: 512, indices: Some([produced, produced.wrapping_sub(128)]) };
            sample.lengths[0] = Lengths { descriptors: 120, packets: 40, bytes: 360_000 };
            sample
        };
        let queue = Queue::of(&[(Some(&at(u32::MAX - 499, 7)), &at(100, 17))], true, 2.0);
        assert_eq!(queue.flows, [Some(Flow { packets: 100.0, bytes: 900_000.0 }), None]);
        assert_eq!(queue.drops[0], Count { total: 17, per_second: 5.0 });
        assert_eq!(queue.levels[0], Level { used: Some(128), size: 512 });
    }
}
