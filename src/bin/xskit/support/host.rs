//! Facts about the host: whether it uses an interface, which packets keep it reachable there, and what the
//! kernel says of this process.

use std::net::IpAddr;

use nix::ifaddrs::getifaddrs;
use nix::sys::socket::SockaddrStorage;
use rustix::thread::CapabilitySet;
use xskit::{Device, Match};

use super::error::Result;

const DHCP_CLIENT_PORTS: [u16; 2] = [68, 546];
/// The last byte of the group addresses of spanning tree, LACP and 802.1X. Without these protocols a
/// switch blocks the link, or a bridge makes a loop.
const LINK_CONTROL_GROUPS: [u8; 3] = [0x00, 0x02, 0x03];

/// An address that shows that the host uses the interface. The kernel adds a link-local one to any
/// interface, so that does not count.
pub fn host_address(device: &Device) -> xskit::Result<Option<IpAddr>> {
    Ok(device.addresses()?.into_iter().find(|&address| !is_link_local(address)))
}

pub fn is_link_local(address: IpAddr) -> bool {
    match address {
        IpAddr::V4(address) => address.is_link_local(),
        IpAddr::V6(address) => address.is_unicast_link_local(),
    }
}

/// How the host uses `device`, as words that follow its name, or `None` if it is spare.
pub fn use_of(device: &Device) -> xskit::Result<Option<String>> {
    if let Some(address) = host_address(device)? {
        return Ok(Some(format!("has the address {address}")));
    }
    // Whoever is behind a bridge depends on its ports, with or without an address of the bridge's own.
    if let Some(master) = device.master()? {
        return Ok(Some(format!("belongs to {}", master.name())));
    }
    for child in device.children()? {
        if let Some(usage) = use_of(&child)? {
            return Ok(Some(format!("carries {}, which {usage}", child.name())));
        }
    }
    Ok(None)
}

/// The packets that the host needs to stay reachable. Other hosts' SSH is not among them.
pub fn management() -> Result<Match> {
    let for_host = Match::destination(all_addresses()?);
    let mut needed = Match::management().and((!Match::tcp()).or(for_host));
    needed = needed.or(Match::udp().and(Match::destination_ports(DHCP_CLIENT_PORTS)));
    for group in LINK_CONTROL_GROUPS {
        needed = needed.or(Match::destination_mac([0x01, 0x80, 0xc2, 0, 0, group]));
    }
    Ok(needed)
}

/// Those of every interface, since Linux takes a packet for any of them on any interface.
fn all_addresses() -> Result<Vec<IpAddr>> {
    let entries =
        getifaddrs().map_err(|errno| format!("cannot list the host's addresses: {errno}"))?;
    Ok(entries.filter_map(|entry| ip_of(&entry.address?)).collect())
}

/// `None` for an address of another family, such as Ethernet.
pub fn ip_of(address: &SockaddrStorage) -> Option<IpAddr> {
    if let Some(v4) = address.as_sockaddr_in() {
        return Some(v4.ip().into());
    }
    Some(address.as_sockaddr_in6()?.ip().into())
}

/// The capabilities that this process holds, or `None` without `/proc`.
pub fn effective_capabilities() -> Option<CapabilitySet> {
    status_bits("CapEff:").map(CapabilitySet::from_bits_retain)
}

/// The set of bits on the line of `/proc/self/status` that starts with `label`, such as `CapEff:`.
pub fn status_bits(label: &str) -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let digits = status.lines().find_map(|line| line.strip_prefix(label))?;
    u64::from_str_radix(digits.trim(), 16).ok()
}
