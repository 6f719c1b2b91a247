//! The next hops of a route that has several.

use std::hash::{BuildHasher, Hash, Hasher};

use foldhash::fast::FixedState;

use crate::host::ip_version::IpVersion;
use crate::host::route::fib::Unicast;
use crate::host::route::message::{RTA_ENCAP, RTA_NH_ID, RouteMessage};

const RTNH_F_DEAD: u8 = 1;
const RTNH_F_LINKDOWN: u8 = 16;

#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub(in crate::host::route) struct Member {
    pub(in crate::host::route) route: Unicast,
    pub(super) weight: u16,
    /// The kernel gives it no flows.
    pub(in crate::host::route) is_dead: bool,
    /// Its link has no carrier. Unless it is dead too, it keeps its flows.
    pub(super) is_link_down: bool,
}

#[derive(Debug, Eq, PartialEq)]
pub(in crate::host::route) struct NextHopGroup {
    /// A hash of the members, so that a lookup need not compute one.
    fingerprint: u64,
    pub(super) version: IpVersion,
    /// The id of the nexthop object, if the route has one.
    pub(super) id: Option<u32>,
    /// In the kernel's order.
    pub(in crate::host::route) members: Vec<Member>,
}

impl Hash for NextHopGroup {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_u64(self.fingerprint);
    }
}

impl NextHopGroup {
    /// `None` if a next hop leads into a tunnel.
    pub(in crate::host::route) fn parse(route: &RouteMessage<'_>) -> Option<Self> {
        let mut members = Vec::new();
        for next_hop in route.next_hops()? {
            if next_hop.details.has(RTA_ENCAP) {
                return None;
            }
            members.push(Member {
                route: Unicast::of(route, next_hop.interface, next_hop.details.gateway()),
                weight: next_hop.weight,
                is_dead: next_hop.flags & RTNH_F_DEAD != 0,
                is_link_down: next_hop.flags & RTNH_F_LINKDOWN != 0,
            });
        }
        let id = route.number(RTA_NH_ID);
        if route.version == IpVersion::V6 && id.is_some() {
            // The kernel chooses the source for an object's first member, whichever member it then takes.
            let first_interface = members.first()?.route.interface;
            for member in &mut members {
                member.route.source_interface = first_interface;
            }
        }
        let fingerprint = FixedState::default().hash_one(&members);
        Some(Self { fingerprint, version: route.version, id, members })
    }

    /// The members that get flows.
    pub(super) fn live(&self) -> impl Iterator<Item = &Member> {
        self.members.iter().filter(|member| !member.is_dead)
    }

    pub(super) fn total_weight(&self) -> u64 {
        self.live().map(|member| u64::from(member.weight)).sum()
    }

    /// Divides the 31-bit hashes among the live members, in order and by weight.
    pub(super) fn shares(&self) -> Vec<Share> {
        let total = self.total_weight();
        let mut shares = Vec::new();
        let mut weight_so_far = 0;
        for member in self.live() {
            weight_so_far += u64::from(member.weight);
            // The kernel rounds to the nearest.
            let end = ((weight_so_far << 31) + total / 2) / total;
            shares.push(Share { end: end as u32, route: member.route });
        }
        shares
    }
}

/// The hashes from the end of the share before it, up to but without `end`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Share {
    pub(super) end: u32,
    pub(super) route: Unicast,
}

/// The position in `shares` of the one that has `hash`.
#[inline]
pub(super) fn share_of(shares: &[Share], hash: u32) -> usize {
    shares.partition_point(|share| share.end <= hash)
}
