//! Which interrupt each queue of a NIC has, and on which core it arrives.

use std::collections::BTreeMap;
use std::{fs, io};

use super::facts::Device;
use super::sysfs::DeviceFiles;
use super::topology::read_list;
use crate::sys::netlink::{Netdev, QueueId, QueueType};

/// What comes before the queue's number in an interrupt's name, and the kinds of queue that it serves.
const NAMES: [(&str, &[QueueType]); 11] = {
    use QueueType::{Rx, Tx};
    [
        ("-TxRx-", &[Rx, Tx]),
        ("-Tx-Rx-", &[Rx, Tx]),
        ("-rxtx-", &[Rx, Tx]),
        ("mlx5_comp", &[Rx, Tx]),
        ("mana_q", &[Rx, Tx]),
        ("-rx-", &[Rx]),
        (":rx-", &[Rx]),
        ("-input.", &[Rx]),
        ("-tx-", &[Tx]),
        (":tx-", &[Tx]),
        ("-output.", &[Tx]),
    ]
};
/// Intel's drivers have a queue of their own for programming filters, named like the others.
const CONTROL_QUEUES: [&str; 2] = [":ctrl-", ":fdir-"];
/// The first half of gve's interrupts is for sending, and the second for receiving.
const GVE_BLOCK: &str = "gve-ntfy-blk";

/// The interrupt of one queue of a NIC.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub struct Interrupt {
    /// As in `/proc/interrupts`.
    pub number: u32,
    /// The core that handles it now. `None` if the kernel does not name just one.
    pub core: Option<usize>,
}

/// For each queue in use whose interrupt is known.
pub(crate) type Interrupts = BTreeMap<QueueId, Interrupt>;

impl Device {
    /// Asks the driver, and goes by the interrupts' names for the queues that it says nothing of.
    pub(crate) fn interrupts(&self) -> Interrupts {
        if self.is_software() {
            return Interrupts::new();
        }
        let mut numbers = by_name(self.name(), &self.named_interrupts());
        numbers.extend(from_netlink(self.index()).unwrap_or_default());
        let mut interrupts = Interrupts::new();
        for (queue, number) in numbers {
            let in_use = match queue.kind {
                QueueType::Rx => self.rx_queues(),
                QueueType::Tx => self.tx_queues(),
            };
            if queue.number < in_use {
                interrupts.insert(queue, Interrupt { number, core: handling_core(number) });
            }
        }
        interrupts
    }

    /// Whether it is known to have none. A bond or a VLAN runs in the interrupts of the NICs below it.
    pub(crate) fn has_no_interrupts(&self) -> bool {
        let kind = self.facts.stacking.kind.as_deref();
        self.is_loopback() || matches!(kind, Some("dummy" | "netkit" | "tun" | "veth"))
    }

    /// The numbers and names of the NIC's interrupts.
    fn named_interrupts(&self) -> Vec<(u32, String)> {
        let Ok(files) = DeviceFiles::open(self) else { return Vec::new() };
        let of_function = files.msi_interrupts();
        let mut numbers = of_function.clone();
        if numbers.is_empty() {
            numbers = every_interrupt().unwrap_or_default();
        }
        let mut named = Vec::new();
        for number in numbers {
            let path = format!("/sys/kernel/irq/{number}/actions");
            let actions = fs::read_to_string(path).unwrap_or_default();
            for name in actions.trim().split(',') {
                // Off PCI, only the name tells whose interrupt it is.
                if !of_function.is_empty() || after_interface(name, self.name()).is_some() {
                    named.push((number, name.to_owned()));
                }
            }
        }
        named
    }
}

fn every_interrupt() -> io::Result<Vec<u32>> {
    let mut numbers = Vec::new();
    for entry in fs::read_dir("/sys/kernel/irq")? {
        numbers.extend(entry?.file_name().to_string_lossy().parse::<u32>());
    }
    Ok(numbers)
}

fn handling_core(interrupt: u32) -> Option<usize> {
    let permitted = read_list(&format!("/proc/irq/{interrupt}/smp_affinity_list"));
    let mut cores = read_list(&format!("/proc/irq/{interrupt}/effective_affinity_list"));
    // On x86 an interrupt that was told to move may show its old core until it next fires.
    cores.retain(|core| permitted.contains(core));
    if cores.is_empty() {
        cores = permitted;
    }
    if let [core] = cores[..] { Some(core) } else { None }
}

fn from_netlink(index: u32) -> io::Result<BTreeMap<QueueId, u32>> {
    let mut numbers = BTreeMap::new();
    let Some(mut netdev) = Netdev::open()? else { return Ok(numbers) };
    let napis = netdev.napis(index)?;
    for (queue, id) in netdev.queue_napis(index)? {
        if let Some(napi) = napis.iter().find(|napi| napi.id == id)
            && let Some(irq) = napi.irq()
        {
            numbers.insert(queue, irq);
        }
    }
    Ok(numbers)
}

/// The rest of an interrupt's `name`, if that begins with the whole of the interface's.
fn after_interface<'a>(name: &'a str, interface: &str) -> Option<&'a str> {
    name.strip_prefix(interface).filter(|rest| rest.is_empty() || rest.starts_with(['-', ':']))
}

/// The number after the last `marker`, if only a PCI address follows it.
fn number_after(name: &str, marker: &str) -> Option<u32> {
    let (_, rest) = name.rsplit_once(marker)?;
    rest.split('@').next()?.parse().ok()
}

/// The interrupt of each queue, by the names of one NIC's interrupts.
fn by_name(interface: &str, named: &[(u32, String)]) -> BTreeMap<QueueId, u32> {
    use QueueType::{Rx, Tx};
    let gve_half = named.iter().filter(|(_, name)| name.starts_with(GVE_BLOCK)).count() as u32 / 2;
    let queue_of = |name: &str| -> Option<(&[QueueType], u32)> {
        if CONTROL_QUEUES.iter().any(|marker| name.contains(marker)) {
            return None;
        }
        if let Some(block) = number_after(name, GVE_BLOCK) {
            return Some(if block < gve_half { (&[Tx], block) } else { (&[Rx], block - gve_half) });
        }
        for (marker, kinds) in NAMES {
            if let Some(number) = number_after(name, marker) {
                return Some((kinds, number));
            }
        }
        match after_interface(name, interface)? {
            // Beside the interrupts of queues, one with this name is for the link.
            "" if named.len() == 1 => Some((&[Rx, Tx], 0)),
            rest => Some((&[Rx, Tx], rest.strip_prefix('-')?.parse().ok()?)),
        }
    };
    // Several ports can share a PCI function, so a name with this interface's comes last, and counts.
    let mut in_order: Vec<_> = named.iter().collect();
    in_order.sort_by_key(|(_, name)| after_interface(name, interface).is_some());
    let mut numbers = BTreeMap::new();
    for (interrupt, name) in in_order {
        if let Some((kinds, number)) = queue_of(name) {
            for &kind in kinds {
                numbers.insert(QueueId { kind, number }, *interrupt);
            }
        }
    }
    numbers
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The interrupts of the RX queues and of the TX queues, where each name has its place as its number.
    fn of(names: &str) -> [Vec<u32>; 2] {
        let named: Vec<_> = (0..).zip(names.split(' ').map(str::to_owned)).collect();
        let mut found = [Vec::new(), Vec::new()];
        for (queue, interrupt) in by_name("eth1", &named) {
            assert_eq!(queue.number as usize, found[queue.kind as usize].len(), "{names}");
            found[queue.kind as usize].push(interrupt);
        }
        found
    }

    #[test]
    fn queues_that_share_an_interrupt_in_both_directions() {
        for names in [
            "eth1 eth1-TxRx-0 eth1-TxRx-1",
            "i40e-0000:3b:00.0:misc i40e-eth1-TxRx-0 i40e-eth1-TxRx-1 i40e-0000:3b:00.0:fdir-TxRx-0",
            "ice-0000:3b:00.0:misc ice-eth1-TxRx-0 ice-eth1-TxRx-1 ice-0000:3b:00.0:ctrl-TxRx-0",
            "mlx5_async0@pci:0000:41:00.0 mlx5_comp0@pci:0000:41:00.0 mlx5_comp1@pci:0000:41:00.0",
            "ena-mgmnt@pci:0000:00:05.0 eth1-Tx-Rx-0 eth1-Tx-Rx-1",
            "mana_hwc@pci:7870:00:00.0 mana_q0@pci:7870:00:00.0 mana_q1@pci:7870:00:00.0",
            "eth1-event-2 eth1-rxtx-0 eth1-rxtx-1",
            "eth10-0 eth1-0 eth1-1",
            "eth0-rxtx-0 eth1-rxtx-0 eth1-rxtx-1 eth0-rxtx-1",
            // The interface was renamed after its driver had named these.
            "a-rx-7b a-rx-7b-TxRx-0 a-rx-7b-TxRx-1",
        ] {
            assert_eq!(of(names), [[1, 2], [1, 2]], "{names}");
        }
    }

    #[test]
    fn queues_with_an_interrupt_for_each_direction() {
        let virtio =
            "virtio3-config virtio3-input.0 virtio3-output.0 virtio3-input.1 virtio3-output.1";
        assert_eq!(of(virtio), [[1, 3], [2, 4]]);
        assert_eq!(of("eth1 eth1-rx-0 eth1-rx-1 eth1-tx-0 eth1-tx-1"), [[1, 2], [3, 4]]);
        assert_eq!(of("eth1:mac eth1:rx-0 eth1:tx-0"), [[1], [2]]);
        let gve = (0..4).map(|block| format!("gve-ntfy-blk{block}@pci:0000:00:04.0"));
        assert_eq!(of(&gve.collect::<Vec<_>>().join(" ")), [[2, 3], [0, 1]]);
    }

    #[test]
    fn a_lone_interrupt_serves_the_one_queue_and_an_unknown_name_none() {
        assert_eq!(of("eth1"), [[0], [0]]);
        assert_eq!(of("virtio0-config virtio0-virtqueues"), [[0; 0]; 2]);
    }
}
