//! What lies between a NIC and the memory that it reads and writes.

use std::fs;
use std::path::Path;

use super::facts::Device;
use super::sysfs::DeviceFiles;
use crate::sys::cpu;

impl Device {
    /// Whether the kernel gives the NIC copies of each page (swiotlb), as in a confidential VM.
    pub(crate) fn has_bounce_buffers(&self) -> bool {
        let forces = |option: &str| {
            option.strip_prefix("swiotlb=").is_some_and(|it| it.split(',').any(|it| it == "force"))
        };
        let command_line = fs::read_to_string("/proc/cmdline").unwrap_or_default();
        !self.is_modelled()
            && (cpu::is_confidential_guest()
                || Path::new("/sys/devices/platform/arm-cca-dev").exists()
                || command_line.split_whitespace().any(forces))
    }

    /// Whether pages that are neighbours in memory are so for the NIC too. An IOMMU maps them one by
    /// one, to anywhere. Without sysfs there is no telling, which counts as no.
    pub(crate) fn sees_physical_addresses(&self) -> bool {
        let is_translated = |files: DeviceFiles| {
            files.read_from_bus("iommu_group/type").is_ok_and(|kind| kind != "identity")
        };
        !self.has_bounce_buffers() && !DeviceFiles::open(self).map_or(true, is_translated)
    }
}
