//! Dumping the routes of one IP version, and finding out whether the dump is whole.
//!
//! The kernel sends a dump in parts, and keeps its place between them as a count. IPv6 counts the
//! prefixes of the whole table, and IPv4 the routes that have one address. If a route that was counted
//! is deleted, the next part can skip one that never changed. No flag says so.

use std::io;
use std::net::IpAddr;
use std::sync::atomic::{AtomicBool, Ordering};

use foldhash::HashSet;

use super::fib::{Doubt, Fib, RouteChange};
use super::news::News;
use super::parse::{FAMILIES, HEADER, request};
use crate::device::Stacking;
use crate::sys::netlink::{Dump, Message};

pub(super) struct Reload {
    /// 0 for IPv4, and 1 for IPv6.
    pub(super) family: usize,
    fib: Fib,
    /// How many parts had routes.
    parts: usize,
    /// The address of each part's last route.
    part_ends: HashSet<IpAddr>,
}

impl Reload {
    /// `None` if it was cancelled.
    pub(super) fn read(family: usize, is_cancelled: &AtomicBool) -> io::Result<Option<Self>> {
        // The kernel announces the end of an address before it removes its routes. It holds the RTNL
        // lock throughout, which this query waits for and a dump of routes does not.
        Stacking::query(1);
        let mut dump = Dump::start(libc::RTM_GETROUTE, &request::<HEADER>(FAMILIES[family]))?;
        let mut reload =
            Self { family, fib: Fib::default(), parts: 0, part_ends: HashSet::default() };
        while !is_cancelled.load(Ordering::Relaxed) {
            let mut has_routes = false;
            let mut last_address = None;
            let is_last = dump.read_part(&mut |message: Message<'_>| {
                has_routes = true;
                // A kernel without IPv6 answers with the routes of every family that it has.
                let route = RouteChange::parse(message).filter(|route| route.family() == family);
                if let Some(route) = route {
                    reload.fib.apply(&route);
                    last_address = Some(route.prefix.address());
                }
            })?;
            reload.parts += usize::from(has_routes);
            reload.part_ends.extend(last_address);
            if is_last {
                return Ok(Some(reload));
            }
        }
        Ok(None)
    }

    /// Adds what was announced from before the dump's start until after its end.
    pub(super) fn finish(mut self, meanwhile: &News) -> Fib {
        // Ties in the dump itself are real.
        self.fib.is_tangled = false;
        for change in &meanwhile.routes {
            self.fib.apply(change);
        }
        for ended in &meanwhile.ended {
            if self.fib.may_depend_on(ended) {
                self.fib.add_doubt(Doubt::Ended(*ended));
            }
        }
        if self.may_have_skipped(meanwhile) {
            self.fib.add_doubt(Doubt::Incomplete);
        }
        self.fib
    }

    fn may_have_skipped(&self, meanwhile: &News) -> bool {
        if self.parts <= 1 {
            return false;
        }
        if meanwhile.has_more {
            return true;
        }
        if self.family == 1 {
            return meanwhile.has_deleted_ipv6_route || self.fib.has_doubts();
        }
        let mut deletions = meanwhile.routes.iter().filter(|route| route.is_deletion);
        deletions.any(|route| self.part_ends.contains(&route.prefix.address()))
    }
}
