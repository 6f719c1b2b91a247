//! The few settings of an interface that only sysfs has.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::OwnedFd;

use nix::fcntl::{OFlag, openat};
use nix::sys::stat::Mode;

use super::drivers::Quirk;
use super::facts::{Device, OPERATION, ProgramMode};
use crate::sys::sysfs;

impl Device {
    /// The NUMA node that the NIC is attached to. It is `None` for a virtual interface, on a
    /// machine that names no node, and if sysfs cannot be read for this interface.
    pub fn numa_node(&self) -> Option<u32> {
        self.check_in_reach(OPERATION).ok()?;
        DeviceFiles::open(self).ok()?.numa_node()
    }

    /// Whether `queue` is one that a program has added. ethtool counts those as TX queues too.
    /// Without sysfs there is no telling, which counts as yes.
    pub(crate) fn only_receives_on(&self, queue: u32) -> bool {
        let may_be_added = self.has(Quirk::GrowsQueues)
            && queue > 0
            && self.program_mode() == Some(ProgramMode::Native);
        if !may_be_added {
            return false;
        }
        let Ok(files) = DeviceFiles::open(self) else { return true };
        let tx_queue = files.file(&format!("queues/tx-{queue}"), OFlag::O_DIRECTORY);
        tx_queue.is_err_and(|error| error.kind() == io::ErrorKind::NotFound)
    }

    /// Whether pages that are neighbours in memory are so for the NIC too. An IOMMU maps them one by
    /// one, to anywhere. Without sysfs there is no telling, which counts as no.
    pub(crate) fn sees_physical_addresses(&self) -> bool {
        if self.has_bounce_buffers() {
            return false;
        }
        let Ok(files) = DeviceFiles::open(self) else { return false };
        match files.read_from_bus("iommu_group/type") {
            Ok(kind) => kind == "identity",
            // It is in no IOMMU group.
            Err(_) => true,
        }
    }
}

/// An interface's sysfs directory, known to be that interface's.
#[derive(Debug)]
pub(crate) struct DeviceFiles(OwnedFd);

impl DeviceFiles {
    /// A sysfs shows the network namespace that mounted it, so `/sys` may have another interface by
    /// this name. This mounts its own if it may, and otherwise compares the index and the address.
    pub(crate) fn open(device: &Device) -> io::Result<Self> {
        let in_root = |root: OwnedFd| {
            let path = format!("class/net/{}", device.name());
            openat(root, path.as_str(), OFlag::O_DIRECTORY | OFlag::O_CLOEXEC, Mode::empty())
                .map(Self)
        };
        if let Ok(root) = sysfs::mount_detached() {
            return Ok(in_root(root)?);
        }
        let files = in_root(File::open("/sys")?.into())?;
        // An address of zeros proves nothing: every namespace has such a loopback, with index 1.
        let mac = device.mac().filter(|mac| *mac != [0; 6]);
        let mac = mac.map(|mac| mac.map(|byte| format!("{byte:02x}")).join(":"));
        if files.read("ifindex")? == device.index().to_string()
            && Some(files.read("address")?) == mac
        {
            return Ok(files);
        }
        Err(io::Error::other("/sys shows another network namespace"))
    }

    fn file(&self, name: &str, access: OFlag) -> io::Result<File> {
        Ok(openat(&self.0, name, access | OFlag::O_CLOEXEC, Mode::empty())?.into())
    }

    pub(crate) fn read(&self, name: &str) -> io::Result<String> {
        Ok(io::read_to_string(self.file(name, OFlag::O_RDONLY)?)?.trim().to_owned())
    }

    pub(crate) fn write(&self, name: &str, value: &str) -> io::Result<()> {
        self.file(name, OFlag::O_WRONLY)?.write_all(value.as_bytes())
    }

    /// The cores on the NIC's NUMA node. A virtual interface has none.
    pub(crate) fn local_cores(&self) -> Vec<usize> {
        parse_core_list(&self.read_from_bus("local_cpulist").unwrap_or_default())
    }

    fn numa_node(&self) -> Option<u32> {
        // The kernel writes -1 for no node, which does not parse.
        self.read_from_bus("numa_node").ok()?.parse().ok()
    }

    fn read_from_bus(&self, name: &str) -> io::Result<String> {
        // A virtio device hangs one level below its PCI function.
        self.read(&format!("device/{name}")).or_else(|_| self.read(&format!("device/../{name}")))
    }
}

/// Reads a list such as `0-2,8`.
fn parse_core_list(list: &str) -> Vec<usize> {
    let range = |part: &str| {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        Some(first.parse::<usize>().ok()?..=last.parse().ok()?)
    };
    list.split(',').filter_map(range).flatten().collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn core_lists_have_ranges_and_single_cores() {
        assert_eq!(super::parse_core_list("0-2,8,10-11"), [0, 1, 2, 8, 10, 11]);
        assert!(super::parse_core_list("").is_empty());
    }
}
