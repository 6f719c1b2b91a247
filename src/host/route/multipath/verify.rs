//! Finding out how the kernel chooses among next hops, from its answers about sample flows.

use std::hash::BuildHasher;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::Arc;

use foldhash::quality::FixedState;
use foldhash::{HashMap, HashSet};
use left_right::ReadHandle;

use super::chooser::{Choice, Finding, HopChooser, HopChoosers, Uncertainty};
use super::group::{NextHopGroup, Share, share_of};
use super::hash::HashSettings;
use crate::filter::Prefix;
use crate::host::fields::u16_at;
use crate::host::ip_version::IpVersion;
use crate::host::route::ask::RouteSocket;
use crate::host::route::config::HostConfig;
use crate::host::route::fib::Unicast;
use crate::host::route::flow::{Flow, Hop};
use crate::host::route::message::{NEXT_HOP_HEADER, NHA_ID};
use crate::host::route::reach::{Reach, ReachFinder};
use crate::host::route::tables::RoutingTables;
use crate::packet::ip::UDP;
use crate::sys::netlink::{Dump, attribute, attribute_u32};

const MOST_GROUPS: usize = 64;
/// How many flows the kernel is asked about for each kind of flow, besides those at the ends of shares.
const SAMPLES: usize = 24;
/// How many flows are made up at least, and at most, to pick the samples from.
const FEWEST_CANDIDATES: u64 = 256;
const MOST_CANDIDATES: u64 = 8192;
/// How many of the host's addresses are tried to find one whose flows take the route.
const MOST_OTHER_SOURCES: usize = 16;
/// A kernel that goes by a secret hash passes for one that prefers a member once in 2 to the power of this.
const CERTAINTY_BITS: f64 = 40.0;

/// Makes a chooser for each group in `tables`.
pub(in crate::host::route) fn verify_groups(
    tables: &ReadHandle<RoutingTables>,
) -> io::Result<HopChoosers> {
    let published = tables.enter().ok_or(io::ErrorKind::BrokenPipe)?;
    let host = Arc::clone(&published.host);
    let mut groups = Vec::new();
    for (group, usage) in published.fibs.iter().flat_map(|fib| &fib.groups) {
        groups.extend(usage.widest.map(|prefix| (Arc::clone(group), prefix)));
    }
    // A question can wait for the RTNL lock, and nothing is published while the tables are held.
    drop(published);

    // The widest routes are likely to take the most flows.
    groups.sort_unstable_by_key(|&(_, prefix)| (prefix.bits(), prefix.address()));
    let mut plain_objects = HashSet::default();
    if groups.iter().any(|(group, _)| group.id.is_some()) {
        plain_objects = dump_plain_objects()?;
    }
    let kernel = RouteSocket::new()?;
    let mut by_group = HashMap::default();
    for (position, (group, prefix)) in groups.into_iter().enumerate() {
        let chooser = if position >= MOST_GROUPS {
            HopChooser::uncertain(Uncertainty::TooManyGroups)
        } else if group.id.is_some_and(|id| !plain_objects.contains(&id)) {
            HopChooser::uncertain(Uncertainty::UnusualObject)
        } else {
            Verifier { tables, kernel: &kernel, host: &host, group: &group, prefix }.chooser()
        };
        by_group.insert(group, chooser);
    }
    Ok(HopChoosers { host, by_group })
}

/// The ids of the nexthop groups that a route's message describes in full. That message has no room for
/// the buckets of a resilient group, or for the high byte of a weight.
fn dump_plain_objects() -> io::Result<HashSet<u32>> {
    const RTM_GETNEXTHOP: u16 = 106;
    const NHA_GROUP: u16 = 2;
    const NHA_GROUP_TYPE: u16 = 3;
    const NEXTHOP_GRP_TYPE_MPATH: u16 = 0;
    /// The length of `struct nexthop_grp`, and the place of its `weight_high`.
    const ENTRY_LEN: usize = 8;
    const WEIGHT_HIGH: usize = 5;
    let mut ids = HashSet::default();
    Dump::start(RTM_GETNEXTHOP, &[0; NEXT_HOP_HEADER])?.read_all(|message| {
        let attributes = message.body.get(NEXT_HOP_HEADER..).unwrap_or_default();
        let Some(entries) = attribute(attributes, NHA_GROUP) else { return };
        let group_type = attribute(attributes, NHA_GROUP_TYPE).and_then(|value| u16_at(value, 0));
        let has_small_weights =
            entries.chunks_exact(ENTRY_LEN).all(|entry| entry[WEIGHT_HIGH] == 0);
        if group_type == Some(NEXTHOP_GRP_TYPE_MPATH) && has_small_weights {
            ids.extend(attribute_u32(attributes, NHA_ID));
        }
    })?;
    Ok(ids)
}

/// Tests one group.
struct Verifier<'a> {
    tables: &'a ReadHandle<RoutingTables>,
    kernel: &'a RouteSocket,
    host: &'a HostConfig,
    group: &'a NextHopGroup,
    /// A prefix whose route has the group.
    prefix: Prefix,
}

impl Verifier<'_> {
    fn chooser(&self) -> HopChooser {
        if !self.flags_suit_links() {
            return HopChooser::uncertain(Uncertainty::Mismatch);
        }
        let without_source = self.finding(None);
        let mut by_source = Vec::new();
        for member in self.group.live() {
            let Some(source) = self.own_source(&member.route) else { continue };
            if by_source.iter().any(|(known, _)| *known == source) {
                continue;
            }
            let mut finding = self.finding(Some(source));
            if finding.is_err()
                && let Some(choice) = self.preference_for(source, without_source.is_ok())
            {
                finding = Ok(choice);
            }
            by_source.push((source, finding));
        }
        let with_other_source = self.finding_for_other_sources(&by_source);
        HopChooser {
            without_source,
            by_source,
            with_other_source,
            by_interface: self.by_interface(),
        }
    }

    /// The kernel changes a member's flags with its link, and does not announce that.
    fn flags_suit_links(&self) -> bool {
        self.group.members.iter().all(|member| {
            let Some(link) = self.host.link(member.route.interface) else { return false };
            link.is_running == (!member.is_dead && !member.is_link_down)
        })
    }

    /// The source for which a kernel may prefer `route`. None does so for IPv6 or for a nexthop object.
    fn own_source(&self, route: &Unicast) -> Option<IpAddr> {
        if self.group.version == IpVersion::V6 || self.group.id.is_some() {
            return None;
        }
        self.host.ipv4_source(self.host.link(route.interface)?, route.gateway, route.scope)
    }

    fn finding_for_other_sources(&self, by_source: &[(IpAddr, Finding)]) -> Finding {
        let mut others = Vec::new();
        for &address in &self.host.addresses {
            let is_of_member = by_source.iter().any(|(source, _)| *source == address);
            if IpVersion::of(address) == self.group.version && !is_of_member {
                others.push(address);
            }
        }
        others.sort_unstable();
        for &source in others.iter().take(MOST_OTHER_SOURCES) {
            let finding = self.finding(Some(source));
            if finding != Err(Uncertainty::NoSamples) {
                return finding;
            }
        }
        Err(Uncertainty::NoSamples)
    }

    /// Tests whether flows from `source` are spread by weight, as every kernel spreads some.
    fn finding(&self, source: Option<IpAddr>) -> Finding {
        let candidates = self.candidates(source, 0);
        if candidates.is_empty() {
            return Err(Uncertainty::NoSamples);
        }
        let shares = self.group.shares();
        if let [only] = shares[..] {
            let fits = self.all_take(&only.route, candidates.iter().take(SAMPLES));
            return if fits { Ok(Choice::Always(only.route)) } else { Err(Uncertainty::Mismatch) };
        }
        self.test_shares(&shares, &candidates)?;
        Ok(Choice::ByHash(shares))
    }

    fn hash_settings(&self) -> Result<HashSettings, Uncertainty> {
        let settings = self.host.multipath_hash[self.group.version];
        let settings = settings.ok_or(Uncertainty::UnknownPolicy)?;
        match settings.seed {
            _ if settings.has_known_seed() => Ok(settings),
            Some(_) => Err(Uncertainty::SecretSeed),
            None => Err(Uncertainty::NoSeedSysctl),
        }
    }

    /// Asks about the candidates that are nearest to both ends of each share, and about some between.
    fn test_shares(&self, shares: &[Share], candidates: &[Flow]) -> Result<(), Uncertainty> {
        let settings = self.hash_settings()?;
        let mut hashed: Vec<_> =
            candidates.iter().map(|flow| (settings.for_question(flow), flow)).collect();
        hashed.sort_unstable_by_key(|&(hash, _)| hash);
        hashed.dedup_by_key(|&mut (hash, _)| hash);
        let runs: Vec<_> =
            hashed.chunk_by(|a, b| share_of(shares, a.0) == share_of(shares, b.0)).collect();
        if hashed.len() < SAMPLES || runs.len() < shares.len() {
            return Err(Uncertainty::TooFewSamples);
        }
        let step = hashed.len() / SAMPLES;
        for (share, run) in shares.iter().zip(runs) {
            let samples = run.iter().step_by(step).chain(run.last());
            if !self.all_take(&share.route, samples.map(|&(_, flow)| flow)) {
                return Err(Uncertainty::Mismatch);
            }
        }
        Ok(())
    }

    /// Tests whether the kernel keeps flows from `source` to the members whose own source that is.
    /// `uses_all_members` is whether it is known to give other flows to each of them.
    fn preference_for(&self, source: IpAddr, uses_all_members: bool) -> Option<Choice> {
        let all = self.group.shares();
        let is_preferred = |share: &&Share| self.own_source(&share.route) == Some(source);
        let first = all.iter().find(is_preferred)?.route;
        let is_only_one = all.iter().filter(is_preferred).count() == 1;
        let candidates = self.candidates(Some(source), 0);
        if !uses_all_members {
            let is_proven = is_only_one && self.is_preferred_whatever_the_hash(&first, candidates);
            return if is_proven { Some(Choice::Always(first)) } else { None };
        }
        // Another member's share goes to the next that is preferred, or else to the first.
        let mut shares = all.clone();
        for (position, share) in shares.iter_mut().enumerate() {
            let next = all[position..].iter().find(is_preferred);
            share.route = next.map_or(first, |next| next.route);
        }
        self.test_shares(&shares, &candidates).ok()?;
        Some(if is_only_one { Choice::Always(first) } else { Choice::ByHash(shares) })
    }

    /// Whether more of `candidates` take `preferred` than any hash would send there.
    fn is_preferred_whatever_the_hash(
        &self,
        preferred: &Unicast,
        mut candidates: Vec<Flow>,
    ) -> bool {
        let settings = self.host.multipath_hash[self.group.version];
        if !settings.is_some_and(|settings| settings.has_destination()) {
            return false;
        }
        // A member that has failed looks the same as one that is not preferred. So only those count that
        // the kernel is seen to use for flows with no source.
        let mut answers = Vec::new();
        for flow in self.candidates(None, 0).into_iter().take(SAMPLES) {
            answers.extend(self.kernel.ask(&flow).map(|answer| (flow, answer)));
        }
        let mut rival_weight = 0;
        for member in self.group.live() {
            let is_used =
                answers.iter().any(|(flow, answer)| self.is_by(&member.route, flow, answer));
            if is_used && member.route != *preferred {
                rival_weight += u64::from(member.weight);
            }
        }
        if rival_weight == 0 {
            return false;
        }
        let chance = 1.0 - rival_weight as f64 / self.group.total_weight() as f64;
        let needed = (CERTAINTY_BITS / -chance.log2()).ceil() as usize;
        candidates.sort_unstable_by_key(|flow| flow.destination);
        candidates.dedup_by_key(|flow| flow.destination);
        candidates.get(..needed).is_some_and(|samples| self.all_take(preferred, samples))
    }

    /// The member that a flow gets if it must leave by that member's interface.
    fn by_interface(&self) -> Vec<Unicast> {
        let mut routes = Vec::new();
        for member in self.group.live() {
            let interface = member.route.interface;
            let mut on_interface =
                self.group.live().filter(|other| other.route.interface == interface);
            let is_first = on_interface.next().is_some_and(|first| std::ptr::eq(first, member));
            let is_certain = match self.group.version {
                IpVersion::V4 => is_first,
                // Some kernels hash among the members on the interface, or among all of an object's.
                IpVersion::V6 => {
                    is_first && on_interface.next().is_none() && self.group.id.is_none()
                }
            };
            if !is_certain {
                continue;
            }
            let candidates = self.candidates(None, interface);
            if !candidates.is_empty()
                && self.all_take(&member.route, candidates.iter().take(SAMPLES / 4))
            {
                routes.push(member.route);
            }
        }
        routes
    }

    /// Flows that take the route, with this source and this interface to leave by. They are the same each
    /// time, and so many that even the lightest member is likely to get some.
    fn candidates(&self, source: Option<IpAddr>, output: u32) -> Vec<Flow> {
        let lightest = self.group.live().map(|member| member.weight).min().unwrap_or(1);
        let count = 32 * self.group.total_weight() / u64::from(lightest);
        let block = Reach::block(self.prefix.address(), self.prefix.bits());
        let mut flows = Vec::new();
        let Some(tables) = self.tables.enter() else { return flows };
        for number in 0..count.clamp(FEWEST_CANDIDATES, MOST_CANDIDATES) {
            let random = |part: u8| FixedState::default().hash_one((number, part));
            let host_bits = u128::from(random(0)) << 64 | u128::from(random(1));
            let bits = block.first | (host_bits & (block.last - block.first));
            let destination = match self.group.version {
                IpVersion::V4 => Ipv4Addr::from_bits(bits as u32).into(),
                IpVersion::V6 => Ipv6Addr::from_bits(bits).into(),
            };
            let flow = Flow::to(destination).transport(UDP, random(2) as u16, random(3) as u16);
            let flow = Flow { source, output, ..flow };
            if tables.group_of(&flow) == Some(self.group)
                && !tables.exceptions.contains_key(&destination)
            {
                flows.push(flow);
            }
        }
        flows
    }

    /// Whether the kernel sends each of `flows` by `route`.
    fn all_take<'f>(&self, route: &Unicast, flows: impl IntoIterator<Item = &'f Flow>) -> bool {
        for flow in flows {
            let Ok(answer) = self.kernel.ask(flow) else { return false };
            if !self.is_by(route, flow, &answer) {
                return false;
            }
        }
        true
    }

    fn is_by(&self, route: &Unicast, flow: &Flow, answer: &Hop) -> bool {
        match self.host.hop_by(route, flow, &mut ReachFinder::idle()) {
            // An IPv6 member can have a source or an MTU of its own, which no dump shows.
            Some(expected) => *answer == expected,
            // A lookup leaves this member's flows to the kernel.
            None => answer.interface == route.interface,
        }
    }
}
