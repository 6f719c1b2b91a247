//! The ways of choosing a next hop that the kernel has borne out, and their use in a lookup.

use std::net::IpAddr;
use std::sync::Arc;

use foldhash::HashMap;

use super::group::{NextHopGroup, Share, share_of};
use crate::host::ip_version::IpVersion;
use crate::host::route::config::HostConfig;
use crate::host::route::fib::Unicast;
use crate::host::route::flow::{Flow, Hop};
use crate::host::route::reach::{Reach, ReachFinder};
use crate::host::route::rules::{FibRule, Selector};
use crate::host::route::tables::RoutingTables;
use crate::packet::ip::UDP;

/// What the last test of the groups found.
#[derive(Default)]
pub(in crate::host::route) struct HopChoosers {
    /// The one configuration for which the choices hold. The reasons not to choose outlast it, so that
    /// a fallback does not vanish until the next test.
    pub(super) host: Arc<HostConfig>,
    pub(super) by_group: HashMap<Arc<NextHopGroup>, HopChooser>,
}

impl PartialEq for HopChoosers {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.host, &other.host) && self.by_group == other.by_group
    }
}

/// How the kernel chooses for one kind of flow.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Choice {
    Always(Unicast),
    ByHash(Vec<Share>),
}

/// Why the copy cannot choose.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Uncertainty {
    SecretSeed,
    NoSeedSysctl,
    UnknownPolicy,
    UnusualObject,
    TooManyGroups,
    TooFewSamples,
    /// No flow that was tried takes the route.
    NoSamples,
    Mismatch,
}

impl Uncertainty {
    fn reason(self) -> &'static str {
        match self {
            Self::SecretSeed => {
                "a route has several next hops and the seed of their hash is secret (set the sysctl \
                 `net.ipv4.fib_multipath_hash_seed` to a random number other than 0)"
            }
            Self::NoSeedSysctl => {
                "a route has several next hops and the seed of their hash is secret (from Linux 6.11, \
                 the sysctl `net.ipv4.fib_multipath_hash_seed` sets it)"
            }
            Self::UnknownPolicy => {
                "a route has several next hops and `fib_multipath_hash_policy` is unreadable or unknown"
            }
            Self::UnusualObject => "a nexthop group is resilient, or has a weight over 256",
            Self::TooManyGroups => "the routes have more than 64 different sets of next hops",
            Self::TooFewSamples | Self::NoSamples => {
                "a route has several next hops and takes too few flows to test how the kernel chooses"
            }
            Self::Mismatch => {
                "a route has several next hops and the kernel does not choose as expected (see \
                 `ip neighbour` for a gateway that has failed)"
            }
        }
    }
}

pub(super) type Finding = Result<Choice, Uncertainty>;

/// What is known of one group, for each kind of flow.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct HopChooser {
    pub(super) without_source: Finding,
    /// For the addresses that are a member's own source, since newer kernels prefer that member.
    pub(super) by_source: Vec<(IpAddr, Finding)>,
    pub(super) with_other_source: Finding,
    /// For flows that must leave by the interface of one of these.
    pub(super) by_interface: Vec<Unicast>,
}

impl HopChooser {
    pub(super) fn uncertain(why: Uncertainty) -> Self {
        Self {
            without_source: Err(why),
            by_source: Vec::new(),
            with_other_source: Err(why),
            by_interface: Vec::new(),
        }
    }

    #[inline]
    fn finding_for(&self, source: Option<IpAddr>) -> &Finding {
        let Some(source) = source else { return &self.without_source };
        match self.by_source.iter().find(|(own, _)| *own == source) {
            Some((_, finding)) => finding,
            None => &self.with_other_source,
        }
    }

    /// Why the kernel is asked about some flows that take the route, if it is.
    fn uncertainty(&self) -> Option<Uncertainty> {
        let by_source = self.by_source.iter().map(|(_, finding)| finding);
        let mut has_choice = false;
        for finding in by_source.chain([&self.without_source, &self.with_other_source]) {
            match finding {
                Ok(_) => has_choice = true,
                Err(Uncertainty::NoSamples) => {}
                Err(why) => return Some(*why),
            }
        }
        if has_choice { None } else { Some(Uncertainty::NoSamples) }
    }
}

impl RoutingTables {
    /// `None` unless `group` has been tested since the host last changed.
    fn chooser_of(&self, group: &NextHopGroup) -> Option<&HopChooser> {
        if !Arc::ptr_eq(&self.hop_choosers.host, &self.host) {
            return None;
        }
        self.hop_choosers.by_group.get(group)
    }

    /// Whether a route has next hops among which the kernel has not been seen to choose.
    pub(in crate::host::route) fn has_unverified_group(&self) -> bool {
        let mut groups = self.fibs.iter().flat_map(|fib| &fib.groups);
        groups.any(|(group, usage)| usage.widest.is_some() && self.chooser_of(group).is_none())
    }

    /// The member of `group` that the kernel gives `flow`. `None` if only the kernel can tell.
    pub(in crate::host::route) fn choose_hop(
        &self,
        group: &NextHopGroup,
        flow: &Flow,
        reach: &mut ReachFinder,
    ) -> Option<Hop> {
        // Other packets are hashed by more than a flow has, such as a flow label or the NIC's own hash.
        if flow.input != 0 || flow.protocol != UDP {
            return None;
        }
        let chooser = self.chooser_of(group)?;
        let route = if flow.output != 0 {
            chooser.by_interface.iter().find(|route| route.interface == flow.output)?
        } else {
            match chooser.finding_for(flow.source).as_ref().ok()? {
                Choice::Always(route) => route,
                Choice::ByHash(shares) => self.choose_by_hash(group, shares, flow, reach)?,
            }
        };
        let hop = self.host.hop_by(route, flow, reach)?;
        // The kernel may pass over a member whose neighbour has failed, but never over one that answers.
        if self.has_neighbour((hop.interface, hop.next_hop)) { Some(hop) } else { None }
    }

    fn choose_by_hash<'a>(
        &self,
        group: &NextHopGroup,
        shares: &'a [Share],
        flow: &Flow,
        reach: &mut ReachFinder,
    ) -> Option<&'a Unicast> {
        let settings = self.host.multipath_hash[group.version].as_ref()?;
        if settings.has_destination_port() {
            reach.give_up();
        } else if settings.has_destination() {
            reach.keep_within(Reach::only(flow.destination));
        }
        // Older kernels count IPv6's shares from another member while the first has failed.
        if group.version == IpVersion::V6 && group.id.is_none() {
            let first = &shares.first()?.route;
            if !self.has_neighbour((first.interface, first.gateway?)) {
                return None;
            }
        }
        let share = shares.get(share_of(shares, settings.for_socket(flow)))?;
        Some(&share.route)
    }

    /// Whether one answer of the kernel's serves all ports of a flow to `destination`. That is worth
    /// knowing only where a route has several next hops.
    pub(in crate::host::route) fn answers_hold_for_all_ports(&self, destination: IpAddr) -> bool {
        let version = IpVersion::of(destination);
        let is_blind_to_ports = |rule: &FibRule| {
            rule.is_understood && !rule.selectors.iter().any(Selector::is_of_ports)
        };
        !self.is_host_in_doubt
            && self.fibs[version].has_groups()
            && self.host.multipath_hash[version].is_some_and(|settings| !settings.has_ports())
            && self.rules[version].iter().all(is_blind_to_ports)
    }

    /// Why the copy leaves the choice of some next hops to the kernel, in words.
    pub(in crate::host::route) fn reasons_not_to_choose(&self) -> Vec<&'static str> {
        let mut reasons = Vec::new();
        for version in IpVersion::BOTH {
            let fib = &self.fibs[version];
            for group in fib.groups.keys() {
                let why = self.hop_choosers.by_group.get(group).and_then(HopChooser::uncertainty);
                reasons.extend(why.map(Uncertainty::reason));
            }
            if fib.has_groups() && self.host.links.values().any(|link| link.forwards[version]) {
                reasons.push("a route has several next hops and may be used for forwarding");
            }
        }
        reasons
    }
}
