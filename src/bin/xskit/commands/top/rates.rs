//! What has happened between two surveys, by queue and by rule.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::{array, fs};

use xskit::device::ProgramMode;
use xskit::diagnostics::RunningFilter;
use xskit::{Action, Mode};

use super::survey::{InterfaceSurvey, RingSample, SocketSample, Survey, Withheld};

pub struct TopReport {
    pub seconds: f64,
    pub interfaces: Vec<InterfaceReport>,
    pub withheld: Vec<Withheld>,
}

pub struct InterfaceReport {
    pub name: String,
    pub program: Option<(u32, ProgramMode)>,
    pub queues: Vec<QueueReport>,
    pub filters: Vec<FilterReport>,
}

/// A counter of the kernel's, and how fast it grows.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct CountAndRate {
    pub total: u64,
    pub per_second: f64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct TrafficRate {
    pub packets: f64,
    pub bytes: f64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct RingLevel {
    pub used: Option<u32>,
    pub size: u32,
}

pub struct QueueReport {
    pub number: u32,
    pub mode: Mode,
    pub sockets: usize,
    /// Each id, and its name if that can be read.
    pub processes: Vec<(u32, Option<String>)>,
    /// Received and sent, each second.
    pub traffic: [Option<TrafficRate>; 2],
    pub drops: [CountAndRate; 4],
    pub fill_empty: CountAndRate,
    /// Of each kind, the fullest ring.
    pub levels: [RingLevel; 4],
}

pub struct FilterReport {
    pub program_id: u32,
    pub rules: Vec<RuleReport>,
    pub unclaimed: CountAndRate,
}

pub struct RuleReport {
    /// `None` for the packets that match no rule.
    pub number: Option<usize>,
    pub action: Option<Action>,
    pub hits: CountAndRate,
}

impl CountAndRate {
    fn between(before: u64, total: u64, seconds: f64) -> Self {
        // A counter that has gone down has started again from 0.
        let growth = total.checked_sub(before).unwrap_or(total);
        Self { total, per_second: growth as f64 / seconds }
    }
}

impl TopReport {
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
    fn between(before: Option<&InterfaceSurvey>, now: &InterfaceSurvey, seconds: f64) -> Self {
        let mut earlier_sockets = HashMap::new();
        let mut earlier_filters = HashMap::new();
        if let Some(before) = before {
            earlier_sockets.extend(before.sockets.iter().map(|socket| (socket.inode, socket)));
            earlier_filters.extend(before.filters.iter().map(|filter| (filter.program_id, filter)));
        }
        let mut queues = BTreeMap::<_, Vec<_>>::new();
        for socket in &now.sockets {
            let before = earlier_sockets.get(&socket.inode).copied();
            queues.entry(socket.queue).or_default().push(SocketChange { before, now: socket });
        }
        let is_native = now.device.program_mode() == Some(ProgramMode::Native);
        let filter = |filter: &RunningFilter| {
            let earlier = earlier_filters.get(&filter.program_id).copied();
            FilterReport::between(earlier, filter, seconds)
        };
        Self {
            name: now.device.name().to_owned(),
            program: now.device.program_id().zip(now.device.program_mode()),
            queues: queues
                .values()
                .map(|sockets| QueueReport::of(sockets, is_native, seconds))
                .collect(),
            filters: now.filters.iter().map(filter).collect(),
        }
    }
}

/// One socket in two surveys.
struct SocketChange<'a> {
    /// `None` if it is new.
    before: Option<&'a SocketSample>,
    now: &'a SocketSample,
}

impl SocketChange<'_> {
    /// The kernel tells how many descriptors have passed the RX or TX `ring`. The latest of them show how
    /// many packets and bytes that is.
    fn rate(&self, ring: usize, seconds: f64) -> Option<TrafficRate> {
        let [produced, _] = self.now.rings[ring].indices?;
        let [produced_before, _] =
            self.before.and_then(|before| before.rings[ring].indices).unwrap_or_default();
        let descriptors = f64::from(produced.wrapping_sub(produced_before));
        let lengths = self.now.lengths[ring];
        let scale = descriptors / lengths.descriptors.max(1) as f64 / seconds;
        Some(TrafficRate {
            packets: lengths.packets as f64 * scale,
            bytes: lengths.bytes as f64 * scale,
        })
    }
}

impl RingLevel {
    fn of(ring: RingSample) -> Self {
        let used =
            ring.indices.map(|[produced, consumed]| produced.wrapping_sub(consumed).min(ring.size));
        Self { used, size: ring.size }
    }

    /// The share that is used, as a fixed-point number.
    fn fullness(self) -> u64 {
        (u64::from(self.used.unwrap_or(0)) << 24) / u64::from(self.size.max(1))
    }
}

impl QueueReport {
    fn of(sockets: &[SocketChange<'_>], is_native: bool, seconds: f64) -> Self {
        let first = sockets[0].now;
        let mode = if first.is_zero_copy {
            Mode::ZeroCopy
        } else if is_native {
            Mode::Native
        } else {
            Mode::Generic
        };
        let mut processes = BTreeSet::new();
        for socket in sockets {
            processes.extend(&socket.now.processes);
        }
        // The sockets of a queue share its fill ring, and each repeats that ring's count.
        let earlier = sockets.iter().find_map(|socket| socket.before);
        let fill_empty_before = earlier.map_or(0, |sample| sample.fill_empty);
        Self {
            number: first.queue,
            mode,
            sockets: sockets.len(),
            processes: processes.into_iter().map(|id| (id, process_name(id))).collect(),
            traffic: array::from_fn(|ring| total_rate(sockets, ring, seconds)),
            drops: array::from_fn(|cause| total_drops(sockets, cause, seconds)),
            fill_empty: CountAndRate::between(fill_empty_before, first.fill_empty, seconds),
            levels: array::from_fn(|ring| fullest(sockets, ring)),
        }
    }
}

fn process_name(id: u32) -> Option<String> {
    let line = fs::read(format!("/proc/{id}/comm")).ok()?;
    let name = line.strip_suffix(b"\n")?;
    Some(String::from_utf8_lossy(name).into_owned())
}

fn total_rate(sockets: &[SocketChange<'_>], ring: usize, seconds: f64) -> Option<TrafficRate> {
    let mut total = TrafficRate::default();
    for socket in sockets {
        let rate = socket.rate(ring, seconds)?;
        total.packets += rate.packets;
        total.bytes += rate.bytes;
    }
    Some(total)
}

fn total_drops(sockets: &[SocketChange<'_>], cause: usize, seconds: f64) -> CountAndRate {
    let mut before = 0;
    let mut now = 0;
    for socket in sockets {
        before += socket.before.map_or(0, |sample| sample.drops[cause]);
        now += socket.now.drops[cause];
    }
    CountAndRate::between(before, now, seconds)
}

fn fullest(sockets: &[SocketChange<'_>], ring: usize) -> RingLevel {
    let levels = sockets.iter().map(|socket| RingLevel::of(socket.now.rings[ring]));
    // By size too, so that an empty ring wins over one that a socket lacks.
    levels.max_by_key(|level| (level.fullness(), level.size)).unwrap_or_default()
}

impl FilterReport {
    fn between(before: Option<&RunningFilter>, now: &RunningFilter, seconds: f64) -> Self {
        let mut rules = Vec::new();
        for (at, &hits) in now.hits.iter().enumerate() {
            // The last action is for the packets that match no rule.
            let is_default = at + 1 == now.actions.len();
            let hits_before = before.and_then(|filter| filter.hits.get(at).copied()).unwrap_or(0);
            rules.push(RuleReport {
                number: if is_default { None } else { Some(at) },
                action: now.actions.get(at).cloned(),
                hits: CountAndRate::between(hits_before, hits, seconds),
            });
        }
        Self {
            program_id: now.program_id,
            rules,
            // Unlike the hits, it goes on from the filter before.
            unclaimed: CountAndRate::between(
                before.unwrap_or(now).unclaimed,
                now.unclaimed,
                seconds,
            ),
        }
    }
}

impl RuleReport {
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
    use super::super::survey::Lengths;
    use super::*;

    #[test]
    fn rates_hold_across_the_wrap_and_count_a_packet_of_three_descriptors_once() {
        let at = |produced, drops| {
            let mut sample = SocketSample { drops: [drops, 0, 0, 0], ..SocketSample::default() };
            sample.rings[0] =
                RingSample { size: 512, indices: Some([produced, produced.wrapping_sub(128)]) };
            sample.lengths[0] = Lengths { descriptors: 120, packets: 40, bytes: 360_000 };
            sample
        };
        let before = at(u32::MAX - 499, 7);
        let now = at(100, 17);
        let queue =
            QueueReport::of(&[SocketChange { before: Some(&before), now: &now }], true, 2.0);
        assert_eq!(queue.traffic, [Some(TrafficRate { packets: 100.0, bytes: 900_000.0 }), None]);
        assert_eq!(queue.drops[0], CountAndRate { total: 17, per_second: 5.0 });
        assert_eq!(queue.levels[0], RingLevel { used: Some(128), size: 512 });
    }
}
