//! Reading the kernel's notifications.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use foldhash::HashMap;
use nix::poll::PollFlags;

use super::fib::{Dependency, RouteChange};
use super::message::{NEXT_HOP_HEADER, NHA_ID, RouteMessage};
use super::neighbours::{self, Neighbour, NextHop};
use super::schedule::DumpKind;
use crate::host::ip_version::IpVersion;
use crate::host::links::{AddressMessage, LinkMessage, is_link_local};
use crate::sys::netlink::{Message, Notifications, attribute_u32};
use crate::sys::poll;

const RTNLGRP_NEXTHOP: u32 = 32;
const RTM_NEWNEXTHOP: u16 = 104;
const RTM_DELNEXTHOP: u16 = 105;
const GROUPS: [u32; 11] = [
    libc::RTNLGRP_LINK,
    libc::RTNLGRP_NEIGH,
    libc::RTNLGRP_IPV4_IFADDR,
    libc::RTNLGRP_IPV6_IFADDR,
    libc::RTNLGRP_IPV4_ROUTE,
    libc::RTNLGRP_IPV6_ROUTE,
    libc::RTNLGRP_IPV4_RULE,
    libc::RTNLGRP_IPV6_RULE,
    libc::RTNLGRP_IPV4_NETCONF,
    libc::RTNLGRP_IPV6_NETCONF,
    RTNLGRP_NEXTHOP,
];
/// A read that gets fewer notifications has stopped because there were no more.
const LONG_READ: usize = 1024;

/// What a run of notifications says.
#[derive(Default)]
pub(super) struct Announcements {
    pub(super) routes: Vec<RouteChange>,
    /// It counts even a route that plays no part in a lookup.
    pub(super) has_deleted_ipv6_route: bool,
    /// Routes may have gone with these, unannounced.
    pub(super) ended: Vec<Dependency>,
    pub(super) neighbours: Vec<(NextHop, Option<Neighbour>)>,
    /// The body of each `RTM_NEWLINK`.
    links: Vec<Vec<u8>>,
    /// The host's configuration should be dumped again.
    pub(super) outdates_host: bool,
    /// An address, a rule or a setting has changed, so lookups may be wrong until the host is read again.
    pub(super) doubts_host: bool,
    /// Notifications were lost.
    pub(super) has_missed: bool,
    /// Older notifications than this read may still wait.
    pub(super) has_more: bool,
}

/// By link, the count of carrier changes in its last notification.
type CarrierChanges = HashMap<u32, Option<u32>>;

pub(super) struct RouteNotifications {
    socket: Notifications,
    carrier_changes: CarrierChanges,
}

impl RouteNotifications {
    pub(super) fn new() -> io::Result<Self> {
        let socket = Notifications::of(&GROUPS)?;
        // Room for some thousands of routes, which a routing daemon adds in milliseconds.
        socket.enlarge(8 << 20);
        Ok(Self { socket, carrier_changes: HashMap::default() })
    }

    pub(super) fn read(&mut self) -> Announcements {
        let mut announced = Announcements::default();
        let mut count = 0;
        let missed_none = self.socket.drain(|message| {
            count += 1;
            announced.add(message, &mut self.carrier_changes);
        });
        if missed_none {
            announced.has_more = count >= LONG_READ
                && poll::one(self.socket.as_fd(), PollFlags::POLLIN, Duration::ZERO) == Ok(true);
        } else {
            self.carrier_changes.clear();
            announced.has_missed = true;
            announced.doubts_host = true;
        }
        announced
    }
}

impl AsFd for RouteNotifications {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl Announcements {
    fn add(&mut self, message: Message<'_>, carrier_changes: &mut CarrierChanges) {
        match message.kind {
            libc::RTM_NEWROUTE | libc::RTM_DELROUTE => self.add_route(message),
            libc::RTM_NEWNEIGH | libc::RTM_DELNEIGH => {
                self.neighbours.extend(neighbours::parse(message));
            }
            libc::RTM_NEWLINK | libc::RTM_DELLINK => self.add_link(message, carrier_changes),
            libc::RTM_NEWADDR | libc::RTM_DELADDR => self.add_address(message),
            RTM_NEWNEXTHOP => {}
            RTM_DELNEXTHOP => {
                let attributes = message.body.get(NEXT_HOP_HEADER..).unwrap_or_default();
                if let Some(id) = attribute_u32(attributes, NHA_ID) {
                    self.ended.push(Dependency::NextHop(id));
                }
            }
            // A rule, or a setting such as `forwarding`.
            _ => {
                self.outdates_host = true;
                self.doubts_host = true;
            }
        }
    }

    fn add_route(&mut self, message: Message<'_>) {
        if message.kind == libc::RTM_DELROUTE
            && let Some(route) = RouteMessage::parse(message.body)
            && route.version == IpVersion::V6
            && !route.is_exception
        {
            self.has_deleted_ipv6_route = true;
        }
        self.routes.extend(RouteChange::parse(message));
    }

    fn add_link(&mut self, message: Message<'_>, carrier_changes: &mut CarrierChanges) {
        self.outdates_host = true;
        let Some(link) = LinkMessage::parse(message.body) else { return };
        if message.kind == libc::RTM_DELLINK {
            carrier_changes.remove(&link.index);
            self.ended.push(Dependency::Link(link.index));
            return;
        }
        self.links.push(message.body.to_vec());
        if !link.is_up() {
            self.ended.push(Dependency::Link(link.index));
        }
        // The carrier can be back by the time that the kernel has removed the routes and announces it.
        let count = link.carrier_changes();
        let last_count = carrier_changes.insert(link.index, count);
        if last_count != Some(count) || !link.has_carrier() {
            self.ended.push(Dependency::Carrier(link.index));
        }
    }

    fn add_address(&mut self, message: Message<'_>) {
        self.outdates_host = true;
        let Some(AddressMessage { link, address, .. }) = AddressMessage::parse(message.body) else {
            return;
        };
        // Every link gets a link-local address, and the kernel is asked about flows to those anyway.
        if !is_link_local(address) {
            self.doubts_host = true;
        }
        if message.kind == libc::RTM_DELADDR {
            self.ended.push(Dependency::Source(address));
            // A link loses its IPv4 routes with its last IPv4 address.
            if address.is_ipv4() {
                self.ended.push(Dependency::Link(link));
            }
        }
    }

    pub(super) fn has_links(&self) -> bool {
        !self.links.is_empty()
    }

    /// The links that were added or changed, in order.
    pub(super) fn links(&self) -> impl Iterator<Item = LinkMessage<'_>> {
        self.links.iter().filter_map(|body| LinkMessage::parse(body))
    }

    /// Adds those parts of `later` that a running dump of `kind` may lack.
    pub(super) fn keep_for(&mut self, kind: DumpKind, later: &Self) {
        self.has_missed |= later.has_missed;
        self.has_more = later.has_more;
        match kind {
            DumpKind::Host => {
                self.links.extend_from_slice(&later.links);
                self.doubts_host |= later.doubts_host;
            }
            DumpKind::Neighbours => self.neighbours.extend_from_slice(&later.neighbours),
            DumpKind::Routes(version) => {
                let of_version = later.routes.iter().filter(|route| route.version() == version);
                self.routes.extend(of_version.cloned());
                self.ended.extend_from_slice(&later.ended);
                self.has_deleted_ipv6_route |= later.has_deleted_ipv6_route;
            }
            DumpKind::HopChoices | DumpKind::Exceptions => {}
        }
    }
}
