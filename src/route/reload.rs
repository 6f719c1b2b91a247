//! Dumping the routes anew while notifications go on being followed, and pacing such work.

use std::io;
use std::time::{Duration, Instant};

use super::fib::{Fib, RouteChange};
use super::parse::{FAMILIES, HEADER, request};
use super::tables::{Change, Doubt};
use crate::device::Stacking;
use crate::sys::netlink::{Dump, Message};

/// Each has some hundreds of routes.
const PARTS_AT_ONCE: usize = 8;

/// When a piece of work last ended, and how long it took.
#[derive(Clone, Copy, Debug)]
pub(super) struct Pace {
    ended: Instant,
    took: Duration,
}

impl Pace {
    pub(super) fn after(started: Instant) -> Self {
        Self { ended: Instant::now(), took: started.elapsed() }
    }

    /// Whether doing it again now would keep it below one in `share` of the time.
    pub(super) fn allows(&self, share: u32) -> bool {
        self.ended.elapsed() >= self.took * share
    }
}

/// A dump that is under way.
pub(super) struct Reload {
    pub(super) started: Instant,
    dumps: Vec<Dump>,
    fib: Fib,
    /// What was announced meanwhile, and so may be missing from the dump.
    pub(super) changes: Vec<RouteChange>,
    pub(super) doubts: Vec<Doubt>,
}

impl Reload {
    pub(super) fn start() -> io::Result<Self> {
        let started = Instant::now();
        // The kernel announces the end of an address before it removes its routes. It holds the RTNL
        // lock throughout, which this query waits for and a dump of routes does not.
        Stacking::query(1);
        let dumps = FAMILIES.map(|it| Dump::start(libc::RTM_GETROUTE, &request::<HEADER>(it)));
        let dumps = dumps.into_iter().collect::<io::Result<_>>()?;
        Ok(Self { started, dumps, fib: Fib::default(), changes: Vec::new(), doubts: Vec::new() })
    }

    /// Reads on, and says whether it is complete.
    pub(super) fn advance(&mut self) -> io::Result<bool> {
        let mut add = |message: Message<'_>| {
            RouteChange::parse(message).iter().for_each(|it| self.fib.apply(it))
        };
        for _ in 0..PARTS_AT_ONCE {
            let Some(dump) = self.dumps.last_mut() else { break };
            if dump.read_part(&mut add)? {
                self.dumps.pop();
            }
        }
        Ok(self.dumps.is_empty())
    }

    pub(super) fn finish(mut self) -> Change {
        // Ties in the dump itself are real.
        self.fib.is_tangled = false;
        self.changes.iter().for_each(|change| self.fib.apply(change));
        Change::Routes(Box::new(self.fib), self.doubts)
    }
}
