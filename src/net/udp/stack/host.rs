//! What the XDP program must know of the host, and what keeps it from taking any datagram.

use crate::device::Device;
use crate::host::policy::Obstacle;
use crate::host::route::RoutingTables;
use crate::packet::ETHERNET_LEN;
use crate::program::UdpHost;

/// The settings of the interface `index`, whose frames take packets of `room` bytes. `None` if the kernel must
/// receive everything.
pub(super) fn read(tables: &RoutingTables, index: u32, room: usize) -> Option<UdpHost> {
    let link = tables.host.link(index)?;
    let suspect = tables.suspect_sources(link);
    let mut local = tables.local_addresses(index, link).ok()?;
    local.retain(|address| address.is_ipv6() || suspect.is_ok());
    Some(UdpHost {
        mac: link.mac?,
        // A longer packet does not fit a frame, or was merged from several.
        longest: (link.mtu as usize).min(room - ETHERNET_LEN) as u16,
        local,
        cleared: Vec::new(),
        suspect: suspect.unwrap_or_default(),
    })
}

/// What the routing has that keeps incoming datagrams off the fast path of the interface `index`.
pub(crate) fn host_obstacle(tables: &RoutingTables, index: u32) -> Option<Obstacle> {
    let link = tables.host.link(index)?;
    let all = tables.local_addresses(index, link).err().map(|why| (why, "everything"));
    let (why, what) = all.or_else(|| Some((tables.suspect_sources(link).err()?, "IPv4")))?;
    let reason = format!("{why}, so the kernel socket receives {what}");
    Some(Obstacle::new(reason, "do without that setting".to_owned()))
}

/// Why the datagrams that come in on `devices` must all go through the kernel, if they must. One whose VLAN
/// tag XDP cannot see may be for another VLAN.
pub(crate) fn hidden_tags(devices: &[Device]) -> Option<Obstacle> {
    let (cause, remedy) = devices.iter().find_map(Device::stripped_tags)?;
    let reason =
        format!("{cause} where XDP cannot see them, so the kernel socket receives everything");
    Some(Obstacle::new(reason, remedy))
}
