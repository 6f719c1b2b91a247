//! The sockets of a stack, and the kernel's rules for choosing among them.

use std::collections::BTreeMap;
use std::hash::BuildHasher;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddrV6};
use std::sync::Arc;

use foldhash::quality::RandomState;

use crate::diagnostics::tap::Tap;
use crate::net::udp::addressing::{Arrival, Mapped};
use crate::net::udp::demux::Demux;
use crate::net::udp::endpoint::SocketState;
use crate::net::udp::settings::{Listening, Reuse};
use crate::net::udp::wire::Headers;
use crate::program::{BanList, BanListNumber};

/// One bound address on one stack. It never changes; another takes its place.
#[derive(Clone, Debug)]
pub(crate) struct Member {
    pub(crate) listener: Listening,
    /// Whether the XDP program is to take its datagrams.
    pub(crate) is_steered: bool,
    /// Whether a checksum that is just the sum of the pseudo-header is accepted.
    pub(crate) unfinished_checksums: bool,
    /// The queues' datagrams go to these in turn.
    pub(crate) sockets: Vec<Arc<SocketState>>,
    /// If present, it chooses the socket instead.
    pub(in crate::net::udp) demux: Option<Arc<Demux>>,
    /// Present if the XDP program has its ban list.
    pub(crate) ban_list: Option<Arc<BanList>>,
    /// Present if its packets may be dumped.
    pub(crate) tap: Option<Arc<Tap>>,
}

/// A local address, which is unspecified for any; and the peer.
type Addresses = (Mapped, Option<(Mapped, u16)>);

/// The members that have one port.
#[derive(Clone, Debug, Default)]
pub(super) struct PortMembers {
    /// Each list has those first that the kernel prefers. A tree never stops to rehash, as a hash table would.
    by_addresses: BTreeMap<Addresses, Vec<Arc<Member>>>,
    /// How many of those that reuse no address are bound to one, and how many are connected.
    pub(super) bound: usize,
    pub(super) connected: usize,
    /// How many may share their address.
    pub(super) shared: usize,
}

#[derive(Debug)]
pub(super) struct Table {
    /// By port.
    ports: Box<[Option<Box<PortMembers>>]>,
    /// Those that have a tap.
    pub(super) tapped: Vec<Arc<Member>>,
    /// The last to join, unless it has left.
    pub(super) newest: Option<Arc<Member>>,
    /// Spreads flows over an `SO_REUSEPORT` group.
    hasher: RandomState,
}

impl Member {
    fn addresses(&self) -> Addresses {
        let Listening { local, peer, .. } = self.listener;
        let is_any = local.ip().to_canonical().is_unspecified();
        let local = if is_any { Mapped::UNSPECIFIED } else { Mapped::of(local.ip()) };
        (local, peer.map(|peer| (Mapped::of(peer.ip()), peer.port())))
    }

    /// Among sockets with the same addresses, the kernel prefers one that is bound to the interface, and then
    /// an IPv4 socket.
    fn rank(&self) -> (bool, bool) {
        (self.listener.device != 0, self.listener.local.is_ipv4())
    }

    pub(super) fn ban_list_number(&self) -> BanListNumber {
        self.ban_list.as_ref().map_or(BanListNumber::NONE, |list| list.number)
    }

    #[inline]
    pub(super) fn socket_for(&self, queue: usize) -> &SocketState {
        &self.sockets[queue % self.sockets.len()]
    }

    #[inline]
    pub(super) fn takes(&self, is_ipv4: bool) -> bool {
        let any = if is_ipv4 { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
        self.listener.has_family_of(any)
    }

    /// Writes how a packet came, in the socket's own family of addresses.
    #[inline(always)]
    pub(super) fn describe(&self, headers: &Headers, interface: u32, arrival: &mut Arrival) {
        let Headers { source, destination, source_port, destination_port, .. } = *headers;
        if self.listener.local.is_ipv4() {
            arrival.source = (source.ipv4(), source_port).into();
            arrival.destination = (destination.ipv4(), destination_port).into();
        } else {
            let is_link_local = source.0 >> 118 == 0xfe80 >> 6;
            let scope = if is_link_local { interface } else { 0 };
            arrival.source = SocketAddrV6::new(source.ipv6(), source_port, 0, scope).into();
            arrival.destination = (destination.ipv6(), destination_port).into();
        }
        arrival.set_class(headers.class);
        arrival.ttl = headers.ttl;
        arrival.to_group = false;
        arrival.is_of_range = self.listener.has_range();
    }
}

impl PortMembers {
    /// The members that have the same local address and peer as `member`.
    pub(super) fn like(&self, member: &Member) -> &[Arc<Member>] {
        self.with(member.addresses())
    }

    pub(super) fn wildcards(&self) -> &[Arc<Member>] {
        self.with((Mapped::UNSPECIFIED, None))
    }

    #[inline]
    fn with(&self, addresses: Addresses) -> &[Arc<Member>] {
        self.by_addresses.get(&addresses).map_or(&[], Vec::as_slice)
    }

    fn count_of(&mut self, member: &Member) -> Option<&mut usize> {
        match member.addresses() {
            _ if member.listener.reuse != Reuse::None => Some(&mut self.shared),
            (_, Some(_)) => Some(&mut self.connected),
            (Mapped::UNSPECIFIED, None) => None,
            (_, None) => Some(&mut self.bound),
        }
    }
}

impl Table {
    pub(super) fn new() -> Self {
        Self {
            ports: vec![None; 1 << 16].into(),
            tapped: Vec::new(),
            newest: None,
            hasher: RandomState::default(),
        }
    }

    #[inline]
    pub(super) fn port(&self, port: u16) -> Option<&PortMembers> {
        self.ports[usize::from(port)].as_deref()
    }

    pub(super) fn insert(&mut self, member: &Arc<Member>) {
        for port in member.listener.ports() {
            let members = self.ports[usize::from(port)].get_or_insert_default();
            let like = members.by_addresses.entry(member.addresses()).or_default();
            // The order within a group decides which flows each gets, so it must outlast a change of settings.
            let order = |member: &Member| (member.rank(), member.listener.inode);
            let place = like.partition_point(|other| order(other) > order(member));
            like.insert(place, Arc::clone(member));
            if let Some(count) = members.count_of(member) {
                *count += 1;
            }
        }
        if member.tap.is_some() {
            self.tapped.push(Arc::clone(member));
        }
        self.newest = Some(Arc::clone(member));
    }

    pub(super) fn remove(&mut self, member: &Arc<Member>) {
        for port in member.listener.ports() {
            let entry = &mut self.ports[usize::from(port)];
            let Some(members) = entry else { continue };
            if let Some(count) = members.count_of(member) {
                *count -= 1;
            }
            if let Some(like) = members.by_addresses.get_mut(&member.addresses()) {
                like.retain(|other| !Arc::ptr_eq(other, member));
                if like.is_empty() {
                    members.by_addresses.remove(&member.addresses());
                }
            }
            if members.by_addresses.is_empty() {
                *entry = None;
            }
        }
        if member.tap.is_some() {
            self.tapped.retain(|other| !Arc::ptr_eq(other, member));
        }
        self.newest.take_if(|newest| Arc::ptr_eq(newest, member));
    }

    /// The member that the kernel would give a packet to: a connected one, or else one that is bound to its
    /// destination, or else to any address. It says too whether that holds whatever the packet's source is.
    pub(super) fn find(&self, headers: &Headers) -> Option<(&Member, bool)> {
        let members = self.port(headers.destination_port)?;
        let local = headers.destination;
        let may_be_connected = members.connected + members.shared > 0;
        let peer = Some((headers.source, headers.source_port));
        let in_order = [(local, peer), (local, None), (Mapped::UNSPECIFIED, None)];
        for &addresses in &in_order[usize::from(!may_be_connected)..] {
            let mut able =
                members.with(addresses).iter().filter(|member| member.takes(headers.is_ipv4));
            let Some(best) = able.next() else { continue };
            let mut rest = able.take_while(|member| member.rank() == best.rank());
            let size = 1 + rest.clone().count() as u64;
            if size == 1 {
                return Some((best, !may_be_connected));
            }
            let hash = self.hasher.hash_one((local, peer)) >> 32;
            let chosen =
                ((hash * size) >> 32).checked_sub(1).and_then(|index| rest.nth(index as usize));
            return Some((chosen.unwrap_or(best), false));
        }
        None
    }
}
