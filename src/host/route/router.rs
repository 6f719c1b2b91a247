//! The router that applications use. It looks a flow up in the copy, and asks the kernel where the copy
//! cannot tell.

use std::{fmt, io};

use foldhash::{HashMap, HashMapExt};

use super::ask::RouteSocket;
use super::flow::{Exit, Flow, Hop, HopResult, NoRoute, Route};
use super::neighbours::Neighbour;
use super::raw::{RAW, RawSockets};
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
    /// MTUs and [sending through the kernel](Self::send_via_kernel) need `CAP_NET_RAW`. Later routers can do
    /// both for as long as an earlier one lives.
    ///
    /// # Errors
    ///
    /// If the process is out of descriptors or threads, or may not use netlink.
    pub fn new() -> Result<Self> {
        let resolver = Resolver::new().map_err(|error| Error::io(OPERATION, &error))?;
        let reader = RouteReader::new()?;
        if reader.shared.raw_sockets.get().is_none()
            && let Some(sockets) =
                RawSockets::open().map_err(|error| Error::io(OPERATION, &error))?
        {
            let _ = reader.shared.raw_sockets.set(sockets);
        }
        Ok(Self(TableSource::Kernel { reader, resolver }))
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

    /// The link that a packet of `flow` would leave by. Unlike [`route`](Self::route) it also answers while the
    /// next hop is unresolved, and for a link that is not Ethernet. So a forwarder can check a packet in full
    /// before it [sends that through the kernel](Self::send_via_kernel).
    ///
    /// # Errors
    ///
    /// The reason why the packet has no link.
    pub fn exit(&mut self, flow: &Flow) -> Result<Exit, NoRoute> {
        match &mut self.0 {
            TableSource::Kernel { reader, resolver } => {
                let tables = reader.tables();
                let (hop, _) = resolver.find(&tables, flow, usize::MAX)?;
                tables.exit_of(&hop)
            }
            TableSource::Written(tables) => tables.exit_of(&hop_by_written(tables, flow)?),
        }
    }

    /// Has the kernel send an IP packet of `flow`, which starts with its IP header. This is a forwarder's slow
    /// path, for the packets that it cannot send itself:
    ///
    /// - The next hop is [unresolved](NoRoute::Unresolved). The kernel keeps the packet until it answers.
    /// - The route leads [into a tunnel](NoRoute::NeedsKernel). A route with an `encap` is refused if a rule
    ///   tells the flow from the host's own, and its packets are not fragmented.
    /// - The packet is longer than the route's MTU, and is IPv4 that may be fragmented. It leaves as fragments.
    ///
    /// The packet goes as it is, so lower its TTL first. It works while the kernel's forwarding is off, and
    /// passes the firewall as the host's own packets do. It takes a system call, and never waits.
    ///
    /// # Errors
    ///
    /// Whatever the kernel refuses it for: no route, a length that the link does not take, the firewall, or too
    /// many packets waiting. [`io::ErrorKind::PermissionDenied`] if no router of this network namespace
    /// [was made](Self::new) with `CAP_NET_RAW`, and [`io::ErrorKind::Unsupported`] for a router of a
    /// [`RouteTable`](super::RouteTable).
    pub fn send_via_kernel(&mut self, flow: &Flow, packet: &[u8]) -> io::Result<()> {
        let TableSource::Kernel { reader, resolver } = &mut self.0 else {
            return Err(io::ErrorKind::Unsupported.into());
        };
        let sockets = reader.shared.raw_sockets.get().ok_or(io::ErrorKind::PermissionDenied)?;
        let tables = reader.tables();
        let (hop, mtu) = match resolver.find(&tables, flow, usize::MAX) {
            Ok((hop, _)) => (Some(hop), tables.exit_of(&hop).ok().map(|exit| exit.mtu)),
            // The kernel routes it afresh, and sees no more of the flow than this.
            Err(NoRoute::NeedsKernel)
                if tables.routes_alike(flow, &Flow::to(flow.destination).transport(RAW, 0, 0)) =>
            {
                (None, None)
            }
            Err(_) => return Err(io::ErrorKind::NetworkUnreachable.into()),
        };
        drop(tables);
        sockets.send(flow, hop.as_ref(), mtu, packet)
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
    let (route, _) = tables.resolve(&hop_by_written(tables, flow)?)?;
    Ok(route)
}

#[inline]
fn hop_by_written(tables: &RoutingTables, flow: &Flow) -> HopResult {
    tables.lookup(flow, &mut ReachFinder::idle()).unwrap_or(Err(NoRoute::NeedsKernel))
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
        let hop = in_copy.unwrap_or_else(|| self.ask_for_hop(tables, flow, most_questions))?;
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

    #[inline(never)]
    fn ask_for_hop(
        &mut self,
        tables: &RoutingTables,
        flow: &Flow,
        most_questions: usize,
    ) -> HopResult {
        let hop = self.ask(tables, &tables.flow_to_ask_about(flow)?, most_questions)?;
        Ok(Hop { source: flow.source.unwrap_or(hop.source), ..hop })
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
