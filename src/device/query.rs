//! Asking the kernel about a real interface.

use std::net::IpAddr;
use std::path::Path;
use std::sync::Arc;
use std::{fs, io};

use nix::errno::Errno;

use super::facts::{Device, Facts, LiveFacts, OPERATION, ProgramMode};
use super::features::Features;
use super::stacking::Stacking;
use crate::error::{Error, ErrorKind, Result};
use crate::sys::ethtool::{Channels, Ethtool};
use crate::sys::netlink::{self, LINK_HEADER, Netdev, attribute, attribute_u32};
use crate::sys::{cpu, process};

const IFLA_MAX_MTU: u16 = 51;
/// The attribute of `IFLA_XDP` that has the program's id in each mode. An offloaded program can be
/// attached beside another, and comes last because it is not the one that feeds sockets.
const PROGRAM_IDS: [(u16, ProgramMode); 3] =
    [(5, ProgramMode::Native), (6, ProgramMode::Generic), (7, ProgramMode::Offloaded)];

impl Device {
    /// Reads the facts of the interface called `name`.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::NoSuchDevice`] if this network namespace has none by that name.
    pub fn query(name: &str) -> Result<Self> {
        let facts = read_facts(name).map_err(|error| error.on(name))?;
        Ok(Self::from_facts(facts, Arc::new(RunningKernel)))
    }
}

fn read_facts(name: &str) -> Result<Facts> {
    if name.is_empty() || name.len() >= libc::IFNAMSIZ || name.contains('\0') {
        return Err(no_such_interface());
    }
    let answer = netlink::link(0, Some(name)).map_err(|error| match error.raw_os_error() {
        Some(libc::ENODEV) => no_such_interface(),
        _ => Error::io(OPERATION, &error),
    })?;
    let (header, list) = answer.split_first_chunk::<LINK_HEADER>().ok_or_else(no_such_interface)?;
    // The second and third words of `struct ifinfomsg` are the index and the flags.
    let (words, _) = header.as_chunks::<4>();
    let ethtool = Ethtool::open(name).map_err(|errno| Error::os(OPERATION, errno))?;
    Ok(Facts {
        name: name.to_owned(),
        index: u32::from_ne_bytes(words[1]),
        namespace: process::network_namespace(),
        flags: u32::from_ne_bytes(words[2]),
        mtu: attribute_u32(list, libc::IFLA_MTU).unwrap_or(0),
        max_mtu: attribute_u32(list, IFLA_MAX_MTU).filter(|&most| most > 0).unwrap_or(65_535),
        mac: attribute(list, libc::IFLA_ADDRESS).and_then(|mac| mac.try_into().ok()),
        is_ethernet: header[2..4] == libc::ARPHRD_ETHER.to_ne_bytes(),
        driver: ethtool.driver().ok(),
        channels: read_channels(&ethtool, list),
        rings: ethtool.rings().ok().filter(|rings| rings.rx > 0),
        stacking: Stacking::parse(list),
        promiscuity: attribute_u32(list, libc::IFLA_PROMISCUITY).unwrap_or(0),
        program: attached_program(list),
        page_size: process::page_size(),
    })
}

fn no_such_interface() -> Error {
    let reason = "there is no such interface in this network namespace";
    Error::new(ErrorKind::NoSuchDevice, OPERATION, reason, "`ip link` lists them")
}

/// ethtool counts the queues in use. Where it does not tell, netlink's count of allocated ones must do.
fn read_channels(ethtool: &Ethtool, attributes: &[u8]) -> Channels {
    if let Ok(channels) = ethtool.channels()
        && channels.rx > 0
    {
        return channels;
    }
    let rx = attribute_u32(attributes, libc::IFLA_NUM_RX_QUEUES).unwrap_or(1);
    let tx = attribute_u32(attributes, libc::IFLA_NUM_TX_QUEUES).unwrap_or(1);
    Channels { rx, tx, combined: 0, max: rx }
}

fn attached_program(attributes: &[u8]) -> Option<(u32, ProgramMode)> {
    let xdp = attribute(attributes, libc::IFLA_XDP)?;
    for (kind, mode) in PROGRAM_IDS {
        if let Some(id) = attribute_u32(xdp, kind) {
            return Some((id, mode));
        }
    }
    None
}

#[derive(Debug)]
struct RunningKernel;

impl LiveFacts for RunningKernel {
    fn features(&self, device: &Device) -> Result<Option<Features>> {
        const OPERATION: &str = "read the XDP features";
        device.check_in_reach(OPERATION)?;
        let failed = |error: io::Error| {
            let errno = error.raw_os_error().map_or(Errno::EIO, Errno::from_raw);
            device.explain(OPERATION, errno)
        };
        let Some(mut netdev) = Netdev::open().map_err(failed)? else { return Ok(None) };
        let list = netdev.device(device.index()).map_err(failed)?;
        Ok(Features::parse(&list))
    }

    fn merging_offloads(&self, device: &Device) -> Vec<&'static str> {
        let offloads = device.interfering_offloads().unwrap_or_default();
        let names = offloads.into_iter().map(|offload| offload.name);
        names.filter(|name| ["lro", "rx-gro-hw"].contains(name)).collect()
    }

    fn has_bounce_buffers(&self) -> bool {
        cpu::is_confidential_guest()
            || Path::new("/sys/devices/platform/arm-cca-dev").exists()
            || command_line_forces_swiotlb()
    }

    fn is_used_by_host(&self, device: &Device) -> bool {
        // If the kernel does not answer, it may be.
        is_used(device).unwrap_or(true)
    }
}

fn is_used(device: &Device) -> Result<bool> {
    // The kernel gives every interface a link-local IPv6 address.
    let is_assigned =
        |address: &IpAddr| !matches!(address, IpAddr::V6(v6) if v6.is_unicast_link_local());
    if device.facts.stacking.master.is_some() || device.addresses()?.iter().any(is_assigned) {
        return Ok(true);
    }
    for child in device.children()? {
        if is_used(&child)? {
            return Ok(true);
        }
    }
    Ok(false)
}

fn command_line_forces_swiotlb() -> bool {
    let command_line = fs::read_to_string("/proc/cmdline").unwrap_or_default();
    for option in command_line.split_whitespace() {
        if let Some(values) = option.strip_prefix("swiotlb=")
            && values.split(',').any(|value| value == "force")
        {
            return true;
        }
    }
    false
}
