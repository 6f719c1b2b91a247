//! Deciding which settings to change. This reads nothing, so tests run it on described machines.

use std::collections::BTreeMap;

use super::lease::{DEFAULT_DEFERRAL, deferral_options};
use super::setting::{HASH_ADDRESSES, HASH_PORTS, Setting, Value, default_rss_table};
use crate::device::{Core, Machine};
use crate::sys::netlink::{QueueId, QueueType};

/// At 30 Mpps, this many slots last for over 30 µs, and so for a deferred interrupt. More would only keep
/// more frames in use, and so out of the cache.
const RING_SLOTS: u64 = 1024;

/// What the advice depends on.
#[derive(Clone, Debug)]
pub(super) struct Facts {
    pub(super) machine: Machine,
    /// The NIC's.
    pub(super) node: Option<u32>,
    pub(super) queues: u32,
    pub(super) max_tx_channels: u32,
    pub(super) max_rings: [u32; 2],
    /// Those that the interface has.
    pub(super) settings: BTreeMap<Setting, Value>,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Step {
    pub(super) setting: Setting,
    pub(super) value: Value,
    pub(super) reason: String,
}

impl Facts {
    /// The most queues that can each have a physical core for the interrupt and one for the worker, in one
    /// L3 group of the NIC's node.
    pub(super) fn fitting_queues(&self) -> u32 {
        let groups = self.l3_groups();
        let has_near = groups.iter().any(|group| self.is_near(&group[0]));
        let near = groups.iter().filter(|group| self.is_near(&group[0]) || !has_near);
        near.map(|group| group.len() as u32 / 2).sum::<u32>().max(1)
    }

    fn is_near(&self, core: &Core) -> bool {
        self.node.is_none() || core.node == self.node
    }

    /// One allowed core of each physical core, by L3 group.
    fn l3_groups(&self) -> Vec<Vec<Core>> {
        let mut groups: BTreeMap<_, Vec<Core>> = BTreeMap::new();
        for core in self.machine.allowed() {
            let group = groups.entry(core.l3_group()).or_default();
            if !group.iter().any(|known| known.physical == core.physical) {
                group.push(*core);
            }
        }
        groups.into_values().collect()
    }

    /// The cores for the interrupts of queue 0, 1 and so on. The queues go round the L3 groups, and leave
    /// half of each to the workers for as long as they can.
    fn interrupt_cores(&self) -> Vec<usize> {
        let mut ranked = Vec::new();
        for group in self.l3_groups() {
            let half = (group.len() / 2).max(1);
            for (place, core) in group.iter().enumerate() {
                ranked.push((place >= half, !self.is_near(core), place, core.number));
            }
        }
        ranked.sort_unstable();
        ranked.into_iter().map(|(.., number)| number).collect()
    }

    /// The steps that fit the interface to `queues`, in the order in which they are to be taken.
    ///
    /// New channels have new interrupts. So if the channels change, the interrupts' steps are only a
    /// forecast, and the advice is to be asked for again.
    pub(super) fn advise(&self, queues: u32) -> Vec<Step> {
        let mut steps = Vec::new();
        steps.extend(self.rss_table(queues));
        steps.extend(self.channels(queues));
        steps.extend(self.rings());
        if queues > 1 {
            steps.extend([4, 6].into_iter().filter_map(|version| self.udp_hash(version)));
        }
        steps.extend(self.interrupts(queues));
        steps.extend(self.deferral());
        steps
    }

    fn rss_table(&self, queues: u32) -> Option<Step> {
        let table = self.settings.get(&Setting::RssTable)?;
        let share = |queue| table.iter().filter(|&&slot| slot == u64::from(queue)).count();
        let even_share = table.len() / self.queues as usize;
        let reason = if (0..self.queues).any(|queue| share(queue).abs_diff(even_share) > 1) {
            "The RSS table gives the queues unequal shares of the flows."
        } else if queues != self.queues {
            // The kernel does not tell whether someone has written the table.
            "Only the default RSS table follows the number of queues."
        } else {
            return None;
        };
        let value = default_rss_table(table.len(), self.queues);
        Some(Step { setting: Setting::RssTable, value, reason: reason.to_owned() })
    }

    fn channels(&self, queues: u32) -> Option<Step> {
        let now = self.settings.get(&Setting::Channels)?;
        if queues == self.queues {
            return None;
        }
        let counts = match now[..] {
            [_, _, 0] => [queues, queues.min(self.max_tx_channels), 0],
            _ => [0, 0, queues],
        };
        let reason = format!(
            "The NIC has {} queues. Each is fastest with two cores, and those near the NIC suffice for {}.",
            self.queues,
            self.fitting_queues()
        );
        Some(Step { setting: Setting::Channels, value: counts.map(u64::from).into(), reason })
    }

    fn rings(&self) -> Option<Step> {
        let now = self.settings.get(&Setting::Rings)?;
        let enlarged = |(&slots, most): (&u64, u32)| slots.max(RING_SLOTS.min(most.into()));
        let value: Value = now.iter().zip(self.max_rings).map(enlarged).collect();
        if value == *now {
            return None;
        }
        let reason = format!(
            "Rings of {} and {} slots overflow when the driver is a few microseconds late.",
            now[0], now[1]
        );
        Some(Step { setting: Setting::Rings, value, reason })
    }

    fn udp_hash(&self, version: u8) -> Option<Step> {
        let setting = Setting::UdpHash(version);
        let fields = self.settings.get(&setting)?[0];
        // A NIC that hashes nothing has no RSS, as a virtio-net whose host chooses the queues.
        if fields == 0 || fields & HASH_PORTS == HASH_PORTS {
            return None;
        }
        let reason = "Unless ports are hashed, all UDP flows between two hosts share one queue.";
        Some(Step { setting, value: vec![HASH_ADDRESSES | HASH_PORTS], reason: reason.to_owned() })
    }

    fn interrupts(&self, queues: u32) -> Vec<Step> {
        let is_interrupt = |setting: &&Setting| matches!(setting, Setting::Interrupt(_));
        let mut settings: Vec<Setting> =
            self.settings.keys().filter(is_interrupt).copied().collect();
        let is_forecast = queues != self.queues;
        if is_forecast && !settings.is_empty() {
            let of_queue = |number| Setting::Interrupt(QueueId { kind: QueueType::Rx, number });
            settings = (0..queues).map(of_queue).collect();
        }
        let cores = self.interrupt_cores();
        let reason = "Each queue's interrupt gets a core of its own, in an L3 group with room for its worker.";
        let mut steps = Vec::new();
        for setting in settings {
            let Setting::Interrupt(queue) = setting else { continue };
            let value = vec![cores[queue.number as usize % cores.len()] as u64];
            if is_forecast || self.settings[&setting] != value {
                steps.push(Step { setting, value, reason: reason.to_owned() });
            }
        }
        steps
    }

    /// An interface that has its own value for either setting keeps both.
    fn deferral(&self) -> Vec<Step> {
        let reason = "Under load a timer then runs the driver, which saves interrupts and delays packets a little.";
        let mut steps = Vec::new();
        for (option, value) in deferral_options(DEFAULT_DEFERRAL) {
            let setting = Setting::EveryNapi(option);
            match self.settings.get(&setting).map(Vec::as_slice) {
                Some([0]) => {
                    steps.push(Step { setting, value: vec![value], reason: reason.to_owned() })
                }
                Some([now]) if *now == value => {}
                _ => return Vec::new(),
            }
        }
        steps
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sys::netlink::NapiOption;

    /// A NIC as its driver leaves it, with interrupts that any core may handle.
    fn fresh(machine: Machine, node: Option<u32>, queues: u32) -> Facts {
        let mut settings = BTreeMap::from([
            (Setting::EveryNapi(NapiOption::DeferHardIrqs), vec![0]),
            (Setting::EveryNapi(NapiOption::GroFlushTimeout), vec![0]),
            (Setting::Channels, vec![0, 0, queues.into()]),
            (Setting::Rings, vec![2048, 256]),
            (Setting::UdpHash(4), vec![HASH_ADDRESSES]),
            (Setting::UdpHash(6), vec![HASH_ADDRESSES | HASH_PORTS]),
            (Setting::RssTable, default_rss_table(128, queues)),
        ]);
        for number in 0..queues {
            let queue = QueueId { kind: QueueType::Rx, number };
            settings.insert(Setting::Interrupt(queue), (0..machine.cores.len() as u64).collect());
        }
        Facts { machine, node, queues, max_tx_channels: 0, max_rings: [4096, 512], settings }
    }

    fn commands(steps: &[Step]) -> Vec<String> {
        steps.iter().map(|step| step.setting.command("eth0", &step.value, None)).collect()
    }

    #[test]
    fn interrupts_go_round_the_chiplets_and_leave_half_of_each() {
        let epyc = fresh(Machine::described(1, 4, 4, 2), Some(0), 32);
        assert_eq!(epyc.fitting_queues(), 8);
        assert_eq!(epyc.interrupt_cores()[..10], [0, 4, 8, 12, 1, 5, 9, 13, 2, 6]);
    }

    #[test]
    fn the_nics_socket_comes_first_unless_the_cpuset_lacks_it() {
        let xeons = Machine::described(2, 1, 4, 2);
        let facts = fresh(xeons.clone(), Some(1), 16);
        assert_eq!(facts.fitting_queues(), 2);
        assert_eq!(facts.interrupt_cores(), [4, 5, 0, 1, 6, 7, 2, 3]);
        let confined = fresh(xeons.with_cpuset(&[0, 1, 2, 3]), Some(1), 16);
        assert_eq!(confined.fitting_queues(), 2);
        assert_eq!(confined.interrupt_cores(), [0, 1, 2, 3]);
    }

    #[test]
    fn a_small_vm_gets_one_queue_and_no_hashing() {
        let vm = fresh(Machine::described(1, 1, 1, 2), None, 2);
        assert_eq!(
            commands(&vm.advise(vm.fitting_queues())),
            [
                "ethtool -X eth0 equal 2",
                "ethtool -L eth0 combined 1",
                "ethtool -G eth0 rx 2048 tx 512",
                "# interrupt/rx/0 = 0",
                "echo 20000 > /sys/class/net/eth0/gro_flush_timeout",
                "echo 2 > /sys/class/net/eth0/napi_defer_hard_irqs",
            ]
        );
    }

    #[test]
    fn deferral_is_not_switched_on_with_the_hosts_own_timeout() {
        let mut facts = fresh(Machine::described(1, 1, 2, 1), None, 1);
        facts.settings.insert(Setting::EveryNapi(NapiOption::GroFlushTimeout), vec![2_000_000]);
        assert_eq!(facts.deferral(), []);
    }

    #[test]
    fn advice_that_was_followed_leaves_none() {
        let mut facts = fresh(Machine::described(1, 1, 8, 1), None, 3);
        facts.settings.insert(Setting::RssTable, vec![0; 128]);
        let steps = facts.advise(3);
        assert_eq!(steps.len(), 8, "{:#?}", commands(&steps));
        assert!(commands(&steps).contains(&"ethtool -N eth0 rx-flow-hash udp4 sdfn".to_owned()));
        facts.settings.extend(steps.into_iter().map(|step| (step.setting, step.value)));
        assert_eq!(facts.advise(3), []);
    }
}
