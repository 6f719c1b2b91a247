//! Reading and writing the settings of a real interface.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;
use std::{fs, io};

use nix::errno::Errno;

use super::setting::{Setting, Value, default_rss_table, option_name};
use crate::device::{Device, DeviceFiles, parse_list};
use crate::retry;
use crate::shell;
use crate::sys::ethtool::Ethtool;
use crate::sys::netlink::{Napi, Netdev, QueueId};
use crate::sys::xsk::{self, QueueAddress, QueueState};

/// The kernel releases a queue some milliseconds after its socket has closed, also the one of a probe.
const RELEASE_WAIT: Duration = Duration::from_secs(2);

/// An interface whose settings are to be changed.
///
/// Those of NAPI can be reached from any network namespace, and under any name of the interface, since a
/// run may end long after it began. The others are for a caller in the interface's namespace.
#[derive(Debug)]
pub(super) struct Nic {
    /// As it was after the last change.
    pub(super) device: Device,
    /// See [`DeviceFiles::identity`].
    pub(super) identity: u64,
    files: DeviceFiles,
    netdev: Option<Netdev>,
    /// The numbers of the interrupts, since the last change that may have renumbered them.
    irqs: Option<BTreeMap<QueueId, u32>>,
}

impl Nic {
    pub(super) fn open(device: &Device) -> io::Result<Self> {
        let files = DeviceFiles::open(device)?;
        let identity = files.identity()?;
        Ok(Self { device: device.clone(), identity, files, netdev: Netdev::open()?, irqs: None })
    }

    /// `None` once it has been deleted.
    pub(super) fn is_up(&self) -> io::Result<Option<bool>> {
        const GONE: [i32; 3] = [libc::ENOENT, libc::ENODEV, libc::EINVAL];
        let flags = match self.files.read("flags") {
            Err(error) if error.raw_os_error().is_some_and(|errno| GONE.contains(&errno)) => {
                return Ok(None);
            }
            flags => flags?,
        };
        let flags = i32::from_str_radix(flags.trim_start_matches("0x"), 16);
        Ok(Some(flags.map_err(io::Error::other)? & libc::IFF_UP != 0))
    }

    pub(super) fn napis(&mut self) -> io::Result<Vec<Napi>> {
        let Some(netdev) = &mut self.netdev else { return Ok(Vec::new()) };
        netdev.napis(self.device.index())
    }

    pub(super) fn queue_napis(&mut self) -> io::Result<Vec<(QueueId, u32)>> {
        let Some(netdev) = &mut self.netdev else { return Ok(Vec::new()) };
        netdev.queue_napis(self.device.index())
    }

    /// The number of each interrupt, by its first queue.
    pub(super) fn irqs(&mut self) -> &BTreeMap<QueueId, u32> {
        self.irqs.get_or_insert_with(|| {
            let mut seen = BTreeSet::new();
            let mut irqs = BTreeMap::new();
            for (queue, interrupt) in self.device.interrupts() {
                if seen.insert(interrupt.number) {
                    irqs.insert(queue, interrupt.number);
                }
            }
            irqs
        })
    }

    pub(super) fn ethtool(&self) -> nix::Result<Ethtool> {
        Ethtool::open(self.device.name())
    }

    /// A queue that has an AF_XDP socket, of any process.
    pub(super) fn bound_queue(&self) -> Option<u32> {
        let state = |queue| xsk::probe_queue(&QueueAddress::here(self.device.index(), queue));
        let queues = self.device.rx_queues().max(self.device.tx_queues());
        let is_free = |state: &QueueState| *state != QueueState::Bound;
        (0..queues).find(|&queue| !is_free(&retry::until(RELEASE_WAIT, || state(queue), is_free)))
    }

    pub(super) fn command(&mut self, setting: Setting, value: &[u64]) -> String {
        let mut irq = None;
        if let Setting::Interrupt(queue) = setting {
            irq = self.irqs().get(&queue).copied();
        }
        if setting == Setting::RssTable && self.is_default_table(value) {
            return format!("ethtool -X {} default", shell::word(self.device.name()));
        }
        setting.command(self.device.name(), value, irq)
    }

    /// The settings that a change of `setting` may change too.
    pub(super) fn dependents(&mut self, setting: Setting) -> io::Result<Vec<Setting>> {
        let mut dependents = Vec::new();
        if let Setting::EveryNapi(option) = setting {
            for napi in self.napis()? {
                dependents.push(Setting::Napi(napi.id, option));
            }
        }
        if setting == Setting::Channels {
            dependents.push(Setting::RssTable);
        }
        // For either of these, a driver may give its interrupts up and ask for new ones.
        if matches!(setting, Setting::Channels | Setting::Rings) {
            dependents.extend(self.irqs().keys().map(|&queue| Setting::Interrupt(queue)));
        }
        Ok(dependents)
    }

    pub(super) fn read(&mut self, setting: Setting) -> io::Result<Value> {
        let from_ethtool = match setting {
            Setting::EveryNapi(option) => {
                let text = self.files.read(option_name(option))?;
                return Ok(vec![text.parse().map_err(io::Error::other)?]);
            }
            Setting::Napi(id, option) => {
                let napi = self.napis()?.into_iter().find(|napi| napi.id == id);
                return Ok(Value::from_iter(napi.and_then(|napi| napi.option(option))));
            }
            Setting::Interrupt(queue) => {
                let Some(&irq) = self.irqs().get(&queue) else { return Ok(Value::new()) };
                let cores = parse_list(&fs::read_to_string(affinity_path(irq))?);
                return Ok(cores.into_iter().map(|core| core as u64).collect());
            }
            Setting::Channels => self.ethtool()?.channels().map(|channels| {
                let combined = channels.combined;
                vec![channels.rx - combined, channels.tx - combined, combined]
            }),
            Setting::Rings => self.ethtool()?.rings().map(|rings| vec![rings.rx, rings.tx]),
            Setting::UdpHash(version) => self.ethtool()?.udp_hash(version).map(|bits| vec![bits]),
            Setting::RssTable => self.ethtool()?.rss_table(),
        };
        match from_ethtool {
            Ok(numbers) => Ok(numbers.into_iter().map(u64::from).collect()),
            Err(Errno::EOPNOTSUPP | Errno::EINVAL) => Ok(Value::new()),
            Err(errno) => Err(errno.into()),
        }
    }

    pub(super) fn write(&mut self, setting: Setting, value: &[u64]) -> io::Result<()> {
        let words: Vec<u32> = value.iter().map(|&number| number as u32).collect();
        match (setting, &words[..]) {
            (Setting::EveryNapi(option), [_]) => {
                self.files.write(option_name(option), &value[0].to_string())
            }
            (Setting::Napi(id, option), [_]) => {
                let netdev = self.netdev.as_mut().ok_or(Errno::EOPNOTSUPP)?;
                netdev.set_napi(id, option, value[0])
            }
            (Setting::Channels, &[rx, tx, combined]) => {
                let ethtool = self.ethtool()?;
                // The kernel refuses to remove a queue that a socket has only just left.
                let set = || ethtool.set_channels(rx, tx, combined);
                let written = retry::until(RELEASE_WAIT, set, |done| *done != Err(Errno::EINVAL));
                self.follow_reset()?;
                Ok(written?)
            }
            (Setting::Rings, &[rx, tx]) => {
                let written = self.ethtool()?.set_rings(rx, tx);
                self.follow_reset()?;
                Ok(written?)
            }
            (Setting::UdpHash(version), &[bits]) => {
                Ok(self.ethtool()?.set_udp_hash(version, bits)?)
            }
            // The kernel's own table follows the number of channels, and one that was written does not.
            (Setting::RssTable, _) if self.is_default_table(value) => {
                Ok(self.ethtool()?.set_rss_table(&[])?)
            }
            (Setting::RssTable, table) => Ok(self.ethtool()?.set_rss_table(table)?),
            (Setting::Interrupt(queue), cores) => {
                let irq = *self.irqs().get(&queue).ok_or(Errno::ENOENT)?;
                let cores: Vec<_> = cores.iter().map(u32::to_string).collect();
                fs::write(affinity_path(irq), cores.join(","))
            }
            _ => Err(Errno::EINVAL.into()),
        }
    }

    fn is_default_table(&self, table: &[u64]) -> bool {
        table == default_rss_table(table.len(), self.device.rx_queues())
    }

    fn follow_reset(&mut self) -> io::Result<()> {
        self.irqs = None;
        self.device = Device::query(self.device.name())?;
        Ok(())
    }
}

fn affinity_path(irq: u32) -> String {
    format!("/proc/irq/{irq}/smp_affinity_list")
}
