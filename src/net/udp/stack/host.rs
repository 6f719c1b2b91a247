//! What the XDP program must know of the host, and what keeps it from taking any datagram.

use std::mem;
use std::net::IpAddr;

use rustix::thread::{CapabilitySet, capabilities};

use super::Stack;
use crate::device::{Device, Quirk};
use crate::diagnostics::trace;
use crate::host::policy::Obstacle;
use crate::host::route::{RouteReader, RoutingTables};
use crate::packet::ETHERNET_LEN;
use crate::program::UdpHost;
use crate::want::{Fallback, FallbackKind};

/// What following the host's settings takes.
#[derive(Debug)]
pub(super) struct Following {
    pub(super) routes: RouteReader,
    /// The longest packet that a frame takes.
    pub(super) room: usize,
    /// The devices whose offloads may mislead the program, and why they do just now.
    pub(super) may_mislead: Vec<Device>,
    pub(super) of_offloads: Option<Obstacle>,
    /// The fallbacks that never change.
    pub(super) of_port: Vec<Fallback>,
}

impl Stack {
    /// Has the program follow the host's settings. A failure is tried again at the next call.
    ///
    /// A bind is `thorough`: it waits for the copy of the tables, since the caller may just have added its address.
    pub(crate) fn follow_host(&self, is_thorough: bool) {
        let mut following = self.following.lock();
        if is_thorough {
            following.routes.refresh();
        }
        // Looking at a veth's other end takes `CAP_SYS_ADMIN`. A thread that lacks it may only find that all is well.
        let is_pair = following.may_mislead.iter().any(|device| device.has(Quirk::IsPair));
        let is_able = || {
            capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::SYS_ADMIN))
        };
        if !is_pair || is_thorough && (following.of_offloads.is_some() || is_able()) {
            following.of_offloads = offload_obstacle(&following.may_mislead);
        }
        let tables = following.routes.tables();
        let host =
            read(&tables, self.index(), following.room).filter(|_| following.of_offloads.is_none());
        let of_routes = host_obstacle(&tables, self.index()).map(|obstacle| obstacle.reason);
        *self.default_ttl.lock() = tables.host.default_ttl;
        drop(tables);
        let failure = self.steering.lock().set_host(host).err().map(|error| error.to_string());

        let obstacle =
            following.of_offloads.as_ref().map(Obstacle::to_string).or(of_routes).or(failure);
        let mut now = following.of_port.clone();
        now.extend(obstacle.map(|why| Fallback::new(FallbackKind::FastPath, why)));
        now.extend(following.routes.fallbacks());
        let before = mem::replace(&mut *self.fallbacks.lock(), now.clone());
        trace::fallbacks(self.device.name(), &before, &now);
    }

    /// Whether the host's settings had the kernel receive everything, at the last look.
    pub(crate) fn has_obstacle(&self) -> bool {
        self.steering.lock().host.is_none()
    }

    /// Whether the program knows `address` as one of the host's.
    pub(crate) fn knows(&self, address: IpAddr) -> bool {
        self.steering
            .lock()
            .host
            .as_ref()
            .is_none_or(|host| host.local.binary_search(&address).is_ok())
    }

    pub(crate) fn fallbacks(&self) -> Vec<Fallback> {
        self.fallbacks.lock().clone()
    }
}

/// The settings of the interface `index`, whose frames take packets of `room` bytes. `None` if the kernel must
/// receive everything.
fn read(tables: &RoutingTables, index: u32, room: usize) -> Option<UdpHost> {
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

/// Why the datagrams that come in on `devices` must all go through the kernel, if their offloads demand that.
pub(crate) fn offload_obstacle(devices: &[Device]) -> Option<Obstacle> {
    hidden_tags(devices).or_else(|| merged_datagrams(devices))
}

/// Only the kernel can part the datagrams that GRO has merged before the program sees them.
fn merged_datagrams(devices: &[Device]) -> Option<Obstacle> {
    let (lower, offloads) = devices.iter().find_map(Device::merges_datagrams_below)?;
    let name = lower.name();
    let reason = format!("{name} merges datagrams, so the kernel socket receives everything");
    Some(Obstacle::new(reason, format!("run `ethtool -K {name} {} off`", offloads.join(" off "))))
}

/// A datagram whose VLAN tag XDP cannot see may be for another VLAN.
fn hidden_tags(devices: &[Device]) -> Option<Obstacle> {
    let (cause, remedy) = devices.iter().find_map(Device::stripped_tags)?;
    let reason =
        format!("{cause} where XDP cannot see them, so the kernel socket receives everything");
    Some(Obstacle::new(reason, remedy))
}
