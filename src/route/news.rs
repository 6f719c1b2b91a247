//! Reading the kernel's notifications.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use foldhash::HashMap;
use nix::poll::PollFlags;

use super::fib::{Dependency, RouteChange};
use super::host::is_link_local;
use super::neighbours::{self, Neighbour, NextHop};
use super::parse::{self, FAMILIES, word};
use super::schedule::Subject;
use crate::sys::netlink::{LINK_HEADER, Message, Notifications, attribute, attribute_u32};
use crate::sys::xsk;

const RTNLGRP_NEXTHOP: u32 = 32;
const RTM_NEWNEXTHOP: u16 = 104;
const RTM_DELNEXTHOP: u16 = 105;
const NHA_ID: u16 = 1;
/// The length of `struct ifaddrmsg` and of `struct nhmsg`.
const SHORT_HEADER: usize = 8;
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
const FEW: usize = 1024;

/// What a run of notifications says.
#[derive(Default)]
pub(super) struct News {
    pub(super) routes: Vec<RouteChange>,
    /// Also one that plays no part in a lookup.
    pub(super) has_deleted_ipv6_route: bool,
    /// Routes may have gone with these, unannounced.
    pub(super) ended: Vec<Dependency>,
    pub(super) neighbours: Vec<(NextHop, Option<Neighbour>)>,
    /// The body of each `RTM_NEWLINK`.
    pub(super) links: Vec<Vec<u8>>,
    pub(super) outdates_host: bool,
    /// An address, a rule or a setting has changed, so lookups may be wrong until the host is read again.
    pub(super) doubts_host: bool,
    /// Notifications were lost.
    pub(super) has_missed: bool,
    /// Older notifications than this read may still wait.
    pub(super) has_more: bool,
}

pub(super) struct Feed {
    socket: Notifications,
    /// By link, the `IFLA_CARRIER_CHANGES` of its last notification.
    carrier_changes: HashMap<u32, Option<u32>>,
}

impl Feed {
    pub(super) fn new() -> io::Result<Self> {
        let socket = Notifications::of(&GROUPS)?;
        // Room for some thousands of routes, which a routing daemon adds in milliseconds.
        socket.enlarge(8 << 20);
        Ok(Self { socket, carrier_changes: HashMap::default() })
    }

    pub(super) fn read(&mut self) -> News {
        let mut news = News::default();
        let mut count = 0;
        let missed_none = self.socket.drain(|message| {
            count += 1;
            news.add(message, &mut self.carrier_changes);
        });
        if missed_none {
            news.has_more = count >= FEW
                && xsk::poll(self.socket.as_fd(), PollFlags::POLLIN, Duration::ZERO) == Ok(true);
        } else {
            self.carrier_changes.clear();
            news.has_missed = true;
            news.doubts_host = true;
        }
        news
    }
}

impl AsFd for Feed {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl News {
    /// Gives up on a message at the first part that is missing.
    fn add(
        &mut self,
        message: Message<'_>,
        carrier_changes: &mut HashMap<u32, Option<u32>>,
    ) -> Option<()> {
        let Message { kind, body, .. } = message;
        match kind {
            libc::RTM_NEWROUTE | libc::RTM_DELROUTE => {
                let is_ipv6 = *body.first()? == FAMILIES[1];
                let is_exception = word(body, 2)? & libc::RTM_F_CLONED != 0;
                self.has_deleted_ipv6_route |=
                    kind == libc::RTM_DELROUTE && is_ipv6 && !is_exception;
                self.routes.push(RouteChange::parse(message)?);
            }
            libc::RTM_NEWNEIGH | libc::RTM_DELNEIGH => {
                self.neighbours.push(neighbours::parse(message)?);
            }
            libc::RTM_NEWLINK | libc::RTM_DELLINK => {
                self.outdates_host = true;
                self.add_link(message, carrier_changes)?;
            }
            libc::RTM_NEWADDR | libc::RTM_DELADDR => {
                self.outdates_host = true;
                let list = body.get(SHORT_HEADER..)?;
                let own = attribute(list, libc::IFA_LOCAL).or(attribute(list, libc::IFA_ADDRESS));
                let own = parse::address(own?)?;
                // Every link gets one, and the kernel is asked about flows to those anyway.
                self.doubts_host |= !is_link_local(own);
                if kind == libc::RTM_DELADDR {
                    self.ended.push(Dependency::Source(own));
                    // A link loses its IPv4 routes with its last IPv4 address.
                    if own.is_ipv4() {
                        self.ended.push(Dependency::Link(word(body, 1)?));
                    }
                }
            }
            RTM_NEWNEXTHOP => {}
            RTM_DELNEXTHOP => {
                let id = attribute_u32(body.get(SHORT_HEADER..)?, NHA_ID)?;
                self.ended.push(Dependency::NextHop(id));
            }
            // A rule, or a setting such as `forwarding`.
            _ => {
                self.outdates_host = true;
                self.doubts_host = true;
            }
        }
        Some(())
    }

    fn add_link(
        &mut self,
        message: Message<'_>,
        carrier_changes: &mut HashMap<u32, Option<u32>>,
    ) -> Option<()> {
        let (header, list) = message.body.split_first_chunk::<LINK_HEADER>()?;
        // A bridge tells of its ports in a family of its own, and Wi-Fi events have no MTU.
        if header[0] != libc::AF_UNSPEC as u8 || attribute(list, libc::IFLA_MTU).is_none() {
            return None;
        }
        let index = word(header, 1)?;
        let flags = word(header, 2)?;
        if message.kind == libc::RTM_DELLINK {
            carrier_changes.remove(&index);
            self.ended.push(Dependency::Link(index));
            return Some(());
        }
        self.links.push(message.body.to_vec());
        if flags & libc::IFF_UP as u32 == 0 {
            self.ended.push(Dependency::Link(index));
        }
        // The carrier can be back by the time that the kernel has removed the routes and announces it.
        let changes = attribute_u32(list, libc::IFLA_CARRIER_CHANGES);
        let has_flapped = carrier_changes.insert(index, changes) != Some(changes);
        if has_flapped || flags & libc::IFF_LOWER_UP as u32 == 0 {
            self.ended.push(Dependency::Carrier(index));
        }
        Some(())
    }

    /// Adds those parts of `later` that a running dump of `subject` may lack.
    pub(super) fn keep_for(&mut self, subject: Subject, later: &Self) {
        self.has_missed |= later.has_missed;
        self.has_more = later.has_more;
        match subject {
            Subject::Host => {
                self.links.extend_from_slice(&later.links);
                self.doubts_host |= later.doubts_host;
            }
            Subject::Neighbours => self.neighbours.extend_from_slice(&later.neighbours),
            Subject::Routes(family) => {
                self.routes.extend(later.routes.iter().filter(|route| route.family() == family));
                self.ended.extend_from_slice(&later.ended);
                self.has_deleted_ipv6_route |= later.has_deleted_ipv6_route;
            }
            Subject::Exceptions => {}
        }
    }
}
