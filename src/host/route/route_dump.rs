//! Dumping the routes of one IP version, and finding out whether the dump is complete.
//!
//! The kernel sends a dump in parts, and keeps its place between them as a count. IPv6 counts the
//! prefixes of the whole table, and IPv4 the routes that have one address. If a route that was counted
//! is deleted, the next part can skip one that never changed. No flag says so.

use std::io;
use std::net::IpAddr;
use std::sync::atomic::{AtomicBool, Ordering};

use foldhash::HashSet;

use super::fib::{Doubt, Fib, RouteChange};
use super::message;
use super::notifications::Announcements;
use crate::device::Stacking;
use crate::host::ip_version::IpVersion;
use crate::host::links::LOOPBACK;
use crate::sys::netlink::Message;

pub(super) struct RouteDump {
    pub(super) version: IpVersion,
    fib: Fib,
    /// How many parts had routes.
    parts: usize,
    /// The address of each part's last route.
    part_ends: HashSet<IpAddr>,
}

impl RouteDump {
    /// `None` if it was cancelled.
    pub(super) fn read(version: IpVersion, is_cancelled: &AtomicBool) -> io::Result<Option<Self>> {
        // The kernel announces the end of an address before it removes its routes. It holds the RTNL
        // lock throughout, which this query waits for and a dump of routes does not.
        Stacking::query(LOOPBACK);
        let mut dump = message::start_dump(libc::RTM_GETROUTE, version)?;
        let mut fib = Fib::default();
        let mut parts = 0;
        let mut part_ends = HashSet::default();
        while !is_cancelled.load(Ordering::Relaxed) {
            let mut has_routes = false;
            let mut last_address = None;
            let is_last = dump.read_part(&mut |message: Message<'_>| {
                has_routes = true;
                // A kernel without IPv6 answers with the routes of every family that it has.
                if let Some(route) = RouteChange::parse(message)
                    && route.version() == version
                {
                    fib.apply(&route);
                    last_address = Some(route.prefix.address());
                }
            })?;
            if has_routes {
                parts += 1;
            }
            if let Some(address) = last_address {
                part_ends.insert(address);
            }
            if is_last {
                return Ok(Some(Self { version, fib, parts, part_ends }));
            }
        }
        Ok(None)
    }

    /// Adds what was announced from before the dump's start until after its end.
    pub(super) fn finish(mut self, meanwhile: &Announcements) -> Fib {
        // Ties in the dump itself are real, and another dump would not resolve them.
        self.fib.has_unresolved_tie = false;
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
        self.fib.make_spans();
        self.fib
    }

    fn may_have_skipped(&self, meanwhile: &Announcements) -> bool {
        if self.parts <= 1 {
            return false;
        }
        if meanwhile.has_more {
            return true;
        }
        if self.version == IpVersion::V6 {
            return meanwhile.has_deleted_ipv6_route || self.fib.has_doubts();
        }
        let mut deletions = meanwhile.routes.iter().filter(|route| route.is_deletion);
        deletions.any(|route| self.part_ends.contains(&route.prefix.address()))
    }
}
