//! The router that applications use. It looks a flow up in the copy, and asks the kernel where the copy
//! cannot tell.

use std::{fmt, io};

use foldhash::{HashMap, HashMapExt};

use super::ask::RouteSocket;
use super::flow::{Flow, Hop, HopResult, NoRoute, Route};
use super::neighbours::Neighbour;
use super::reach::ReachFinder;
use super::reader::{OPERATION, RouteReader};
use super::tables::RoutingTables;
use crate::error::{Error, Result};
use crate::want::{Fallback, FallbackKind};

/// How many of the kernel's answers are kept: the most that a `HashMap` of 4096 buckets holds.
pub(super) const ANSWER_CACHE_SIZE: usize = 3584;

/// Looks up routes in a copy of the kernel's rules, routes, neighbours and path MTUs, with no system
/// call, lock or allocation. Make one for each thread.
///
/// The routers of a process share one copy for each network namespace, and two threads with no
/// capabilities that keep it current: within milliseconds for what the kernel announces, and within
/// a second for the rest, such as a sysctl. In a forked child the copy stands still and the kernel
/// cannot be asked, so make a new router there.
///
/// Where the copy cannot tell, as with several next hops and a secret seed for their hash, the kernel is
/// asked and its answer kept for up to a second. [`fallbacks`](Self::fallbacks) says when that is so.
///
/// For a test or a bench, a [`RouteTable`](super::RouteTable) makes a router of routes that you write.
pub struct Router(TableSource);

enum TableSource {
    Kernel { reader: RouteReader, resolver: Resolver },
    Written(Box<RoutingTables>),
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
        let resolver = Resolver::new().map_err(|error| Error::io(OPERATION, &error))?;
        Ok(Self(TableSource::Kernel { reader: RouteReader::new()?, resolver }))
    }

    pub(super) fn of_written(tables: RoutingTables) -> Self {
        Self(TableSource::Written(Box::new(tables)))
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
        match &mut self.0 {
            TableSource::Kernel { reader, resolver } => {
                let tables = reader.tables();
                let found = resolver.find(&tables, flow, usize::MAX)?;
                reader.solicit_if_due(flow, found)
            }
            TableSource::Written(tables) => route_by_written(tables, flow),
        }
    }

    /// Blocks until the copy has every change that was made before this call.
    pub fn refresh(&self) {
        if let TableSource::Kernel { reader, .. } = &self.0 {
            reader.refresh();
        }
    }

    /// What the copy cannot follow just now, and why.
    pub fn fallbacks(&self) -> Vec<Fallback> {
        match &self.0 {
            TableSource::Kernel { reader, .. } => reader.routing_fallbacks(),
            TableSource::Written(_) => Vec::new(),
        }
    }
}

/// Not inlined, so that a forwarder's loop has one copy of the lookup.
#[inline(never)]
fn route_by_written(tables: &RoutingTables, flow: &Flow) -> Result<Route, NoRoute> {
    let hop = tables.lookup(flow, &mut ReachFinder::idle()).unwrap_or(Err(NoRoute::NeedsKernel))?;
    let (route, _) = tables.resolve(&hop)?;
    Ok(route)
}

impl fmt::Debug for Router {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Router").finish_non_exhaustive()
    }
}

impl RouteReader {
    /// Gives the route, and has the kernel resolve or confirm its neighbour if that is needed.
    #[inline]
    pub(super) fn solicit_if_due(
        &self,
        flow: &Flow,
        (hop, resolved): ResolvedHop<'_>,
    ) -> Result<Route, NoRoute> {
        let must_solicit = match resolved {
            Ok((_, neighbour)) => neighbour.claim_check(),
            Err(reason) => reason == NoRoute::Unresolved,
        };
        if must_solicit {
            self.solicit(flow, &hop);
        }
        resolved.map(|(route, _)| route)
    }

    pub(super) fn routing_fallbacks(&self) -> Vec<Fallback> {
        let mut fallbacks = Vec::new();
        for why in self.tables().reasons_to_ask_kernel() {
            let reason =
                format!("{why}, so the kernel is asked about each flow that this concerns");
            fallbacks.push(Fallback::new(FallbackKind::RouteCopy, reason));
        }
        if !self.shared.hears_icmp {
            let reason = "hearing of new ones from ICMP needs CAP_NET_RAW";
            fallbacks.push(Fallback::new(FallbackKind::PathMtu, reason));
        }
        fallbacks
    }
}

/// A socket to ask the kernel on, and a cache of the answers.
#[derive(Debug)]
pub(super) struct Resolver {
    kernel: RouteSocket,
    /// It never grows: it is emptied when it is full, and whenever the tables' epoch changes.
    answers: HashMap<Flow, HopResult>,
    epoch: u32,
    /// How often the kernel has been asked during `second`, which is the tables' count of seconds.
    questions: usize,
    second: u32,
}

/// A flow's next hop, and what the link and the neighbour table make of it.
pub(super) type ResolvedHop<'a> = (Hop, Result<(Route, &'a Neighbour), NoRoute>);

impl Resolver {
    pub(super) fn new() -> io::Result<Self> {
        Ok(Self {
            kernel: RouteSocket::new()?,
            answers: HashMap::with_capacity(ANSWER_CACHE_SIZE),
            epoch: 0,
            questions: 0,
            second: 0,
        })
    }

    /// Looks `flow` up. It asks the kernel at most `most_questions` times a second.
    #[inline]
    pub(super) fn find<'a>(
        &mut self,
        tables: &'a RoutingTables,
        flow: &Flow,
        most_questions: usize,
    ) -> Result<ResolvedHop<'a>, NoRoute> {
        let in_copy = tables.lookup(flow, &mut ReachFinder::idle());
        let hop = in_copy.unwrap_or_else(|| self.ask(tables, flow, most_questions))?;
        let resolved = tables.resolve(&hop);
        // The kernel passes over an IPv6 route whose gateway has failed, if there is another.
        if matches!(resolved, Err(NoRoute::Unresolved)) && hop.is_ipv6_gateway_of(flow) {
            let chosen =
                self.cached(tables, flow, most_questions, RouteSocket::ask_about_routed)?;
            if chosen.suits(flow) {
                return Ok((chosen, tables.resolve(&chosen)));
            }
        }
        Ok((hop, resolved))
    }

    #[inline]
    pub(super) fn ask(
        &mut self,
        tables: &RoutingTables,
        flow: &Flow,
        most_questions: usize,
    ) -> HopResult {
        self.cached(tables, flow, most_questions, RouteSocket::ask)
    }

    /// The answer that is kept for `flow`, or else a new one from `ask`.
    #[inline(never)]
    fn cached(
        &mut self,
        tables: &RoutingTables,
        flow: &Flow,
        most_questions: usize,
        ask: fn(&RouteSocket, &Flow) -> HopResult,
    ) -> HopResult {
        if self.epoch != tables.epoch {
            self.answers.clear();
            self.epoch = tables.epoch;
        }
        let mut flow = *flow;
        if tables.answers_hold_for_all_ports(flow.destination) {
            flow = flow.transport(flow.protocol, 0, 0);
        }
        if let Some(&answer) = self.answers.get(&flow) {
            return answer;
        }
        if self.second != tables.second {
            self.questions = 0;
            self.second = tables.second;
        }
        if self.questions >= most_questions {
            return Err(NoRoute::NeedsKernel);
        }
        self.questions += 1;
        let answer = ask(&self.kernel, &flow);
        if self.answers.len() == ANSWER_CACHE_SIZE {
            self.answers.clear();
        }
        self.answers.insert(flow, answer);
        answer
    }
}
