//! The router that applications use.

use super::flow::{Flow, NoRoute, Route};
use super::lookups::Lookups;
use super::reader::{OPERATION, Reader};
use crate::error::{Error, Result};
use crate::want::{Fallback, FallbackKind};

/// Looks up routes in a copy of the kernel's rules, routes, neighbours and path MTUs, with no system
/// call, lock or allocation. Make one for each thread.
///
/// The routers of a process share one copy for each network namespace, and two threads with no
/// capabilities that keep it current: within milliseconds for what the kernel announces, and within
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

impl Router {
    /// A router for this thread's network namespace. The first reads the tables, which takes about a
    /// second for a million routes. Make that one before dropping capabilities, since following path
    /// MTUs needs `CAP_NET_RAW`.
    ///
    /// # Errors
    ///
    /// If the process is out of descriptors or threads, or may not use netlink.
    pub fn new() -> Result<Self> {
        let lookups = Lookups::new().map_err(|error| Error::io(OPERATION, &error))?;
        Ok(Self { reader: Reader::new()?, lookups })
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
        let (hop, completed) = self.lookups.find(&tables, flow, usize::MAX)?;
        let must_solicit = match completed {
            Ok((_, neighbour)) => neighbour.claim_check(),
            Err(reason) => reason == NoRoute::Unresolved,
        };
        if must_solicit {
            self.reader.solicit(flow, &hop);
        }
        completed.map(|(route, _)| route)
    }

    /// Blocks until the copy has every change that was made before this call.
    pub fn refresh(&self) {
        self.reader.refresh();
    }

    /// What the copy cannot follow just now, and why.
    pub fn fallbacks(&self) -> Vec<Fallback> {
        self.reader.routing_fallbacks()
    }
}

impl Reader {
    fn routing_fallbacks(&self) -> Vec<Fallback> {
        let mut all = Vec::new();
        for why in self.tables().obstacles() {
            let reason =
                format!("{why}, so the kernel is asked about each flow that this concerns");
            all.push(Fallback::new(FallbackKind::RouteCopy, reason));
        }
        if !self.hears_icmp() {
            let reason = "hearing of new ones from ICMP needs CAP_NET_RAW";
            all.push(Fallback::new(FallbackKind::PathMtu, reason));
        }
        all
    }

    /// Those of a UDP socket, which also receives.
    pub(crate) fn fallbacks(&self) -> Vec<Fallback> {
        let mut all = self.routing_fallbacks();
        if let [first, others @ ..] = &self.tables().local_prefixes()[..] {
            let more = if others.is_empty() {
                String::new()
            } else {
                format!(" (and {} more)", others.len())
            };
            let reason = format!(
                "{first}{more} is routed as local, so the kernel socket receives the datagrams for \
                 it; an address from `ip address add` has the fast path"
            );
            all.push(Fallback::new(FallbackKind::FastPath, reason));
        }
        all
    }
}
