//! The router that applications use.

use foldhash::{HashMap, HashMapExt};

use super::ask::Asker;
use super::flow::{Answer, Flow, NoRoute, Route};
use super::reader::{OPERATION, Reader};
use super::tables::Tables;
use crate::error::{Error, Result};
use crate::want::{Fallback, FallbackKind};

/// How many of the kernel's answers are kept: the most that a `HashMap` of 4096 buckets holds.
const ANSWERS: usize = 3584;

/// Looks up routes in a copy of the kernel's rules, routes, neighbours and path MTUs, with no system
/// call, lock or allocation. Make one for each thread.
///
/// The routers of a process share one copy for each network namespace, and a thread with no
/// capabilities that keeps it current: within milliseconds for what the kernel announces, and within
/// a second for the rest, such as a sysctl. In a forked child the copy stands still and the kernel
/// cannot be asked, so make a new router there.
///
/// Where the copy cannot tell, as with several next hops, the kernel is asked and its answer kept for
/// up to a second. [`fallbacks`](Self::fallbacks) says when that is so.
#[derive(Debug)]
pub struct Router {
    pub(crate) reader: Reader,
    pub(crate) lookups: Lookups,
}

/// What a router has of its own.
#[derive(Debug)]
pub(crate) struct Lookups {
    asker: Asker,
    /// It never grows: it is emptied when it is full, and whenever the epoch changes.
    answers: HashMap<Flow, Answer>,
    epoch: u32,
    /// How often it has asked the kernel in this second of the tables' count.
    asked: (usize, u32),
}

impl Router {
    /// A router for this thread's network namespace. The first reads the tables, which takes about a
    /// second for a million routes. Make that one before dropping capabilities, since following path
    /// MTUs needs `CAP_NET_RAW`.
    ///
    /// # Errors
    ///
    /// If the process is out of descriptors or threads, or may not use netlink.
    pub fn new() -> Result<Self> {
        let asker = Asker::new().map_err(|error| Error::io(OPERATION, &error))?;
        let answers = HashMap::with_capacity(ANSWERS);
        Ok(Self {
            reader: Reader::new()?,
            lookups: Lookups { asker, answers, epoch: 0, asked: (0, 0) },
        })
    }

    /// How the kernel would send a packet of `flow`.
    ///
    /// The kernel resolves and confirms a neighbour only when it sends there itself. So for one that
    /// is unknown or stale, the router's thread sends an empty datagram to its port 9.
    ///
    /// # Errors
    ///
    /// The reason why the packet cannot go straight out on Ethernet.
    #[inline]
    pub fn route(&mut self, flow: &Flow) -> Result<Route, NoRoute> {
        let tables = self.reader.tables();
        let hop = self.lookups.find(&tables, flow, usize::MAX)?;
        let found = tables.complete(&hop);
        if found.map_or_else(|reason| reason == NoRoute::Unresolved, |it| it.1.claim_check()) {
            self.reader.solicit((hop.interface, hop.next_hop));
        }
        found.map(|(route, _)| route)
    }

    /// Blocks until the copy has every change that was made before this call.
    pub fn refresh(&self) {
        self.reader.refresh();
    }

    /// What the copy cannot follow just now, and why.
    pub fn fallbacks(&self) -> Vec<Fallback> {
        self.reader.fallbacks()
    }
}

impl Reader {
    pub(crate) fn fallbacks(&self) -> Vec<Fallback> {
        let asking =
            |why| format!("{why}, so the kernel is asked about each flow that this concerns");
        let fallback = |why| Fallback::new(FallbackKind::RouteCopy, asking(why));
        let mut all: Vec<_> = self.tables().obstacles().map(fallback).collect();
        if !self.hears_icmp() {
            let reason = "hearing of new ones from ICMP needs CAP_NET_RAW";
            all.push(Fallback::new(FallbackKind::PathMtu, reason));
        }
        all
    }
}

impl Lookups {
    /// For a caller that has a kernel socket to send through otherwise. That resolves neighbours, and
    /// is quicker than asking about more flows than there is room to keep.
    #[inline]
    pub(crate) fn route_if_cheap(&mut self, tables: &Tables, flow: &Flow) -> Option<Route> {
        let hop = self.find(tables, flow, ANSWERS).ok()?;
        let (route, neighbour) = tables.complete(&hop).ok()?;
        (!neighbour.claim_check()).then_some(route)
    }

    /// It asks the kernel at most `most` times a second.
    #[inline]
    fn find(&mut self, tables: &Tables, flow: &Flow, most: usize) -> Answer {
        tables.lookup(flow).unwrap_or_else(|| self.ask(tables, flow, most))
    }

    #[inline(never)]
    fn ask(&mut self, tables: &Tables, flow: &Flow, most: usize) -> Answer {
        if self.epoch != tables.epoch {
            self.answers.clear();
            self.epoch = tables.epoch;
        }
        if let Some(&answer) = self.answers.get(flow) {
            return answer;
        }
        let asked = if self.asked.1 == tables.second { self.asked.0 } else { 0 };
        if asked >= most {
            return Err(NoRoute::NeedsKernel);
        } else if self.answers.len() == ANSWERS {
            self.answers.clear();
        }
        self.asked = (asked + 1, tables.second);
        *self.answers.entry(*flow).or_insert(self.asker.ask(flow))
    }
}
