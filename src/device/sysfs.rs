//! The few settings of an interface that only sysfs has.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;

use nix::dir::Dir;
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

    /// No other interface of any namespace has had this number since the machine started. It is the
    /// inode of the directory, which an interface keeps when it is renamed or moved.
    pub(crate) fn identity(&self) -> io::Result<u64> {
        Ok(self.file(".", OFlag::O_DIRECTORY)?.metadata()?.ino())
    }

    /// The interrupts of the NIC's PCI function. There are none if it has no MSI.
    pub(super) fn msi_interrupts(&self) -> Vec<u32> {
        let Ok(directory) = self.file_on_bus("msi_irqs") else { return Vec::new() };
        let Ok(mut directory) = Dir::from_fd(directory.into()) else { return Vec::new() };
        let entries = directory.iter().flatten();
        entries.filter_map(|entry| entry.file_name().to_str().ok()?.parse().ok()).collect()
    }

    fn numa_node(&self) -> Option<u32> {
        // The kernel writes -1 for no node, which does not parse.
        self.read_from_bus("numa_node").ok()?.parse().ok()
    }

    fn read_from_bus(&self, name: &str) -> io::Result<String> {
        Ok(io::read_to_string(self.file_on_bus(name)?)?.trim().to_owned())
    }

    fn file_on_bus(&self, name: &str) -> io::Result<File> {
        let open = |path: String| self.file(&path, OFlag::O_RDONLY);
        // A virtio device hangs one level below its PCI function.
        open(format!("device/{name}")).or_else(|_| open(format!("device/../{name}")))
    }
}
