//! Datagrams whose VLAN tag XDP cannot see. They may be for another VLAN, so only the kernel can sort them.

use crate::device::Device;
use crate::host::policy::Obstacle;

/// Why the datagrams that come in on `devices` must all go through the kernel, if they must.
pub(crate) fn hidden_tags(devices: &[Device]) -> Option<Obstacle> {
    let (cause, remedy) = devices.iter().find_map(Device::stripped_tags)?;
    let reason =
        format!("{cause} where XDP cannot see them, so the kernel socket receives everything");
    Some(Obstacle::new(reason, remedy))
}
