//! Choosing the headers that the kernel would give a datagram.

use std::hash::{BuildHasher, RandomState};
use std::net::{IpAddr, SocketAddr};

use libc::{IP_PMTUDISC_DO, IP_PMTUDISC_PROBE, IP_PMTUDISC_WANT};

use super::addressing::Departure;
use super::settings::{Listening, Settings, Ttl};
use super::wire::Headers;
use crate::error::Result;
use crate::host::policy::Cleared;
use crate::host::route::{Flow, Router};
use crate::packet::ip::{self, UDP};
use crate::packet::udp::UDP_LEN;

const ID_COUNTERS: usize = 1024;
/// Values of `net.ipv6.auto_flowlabels`.
const LABELS_OFF: u32 = 0;
const LABELS_FORCED: u32 = 3;
/// The half of the labels that `flowlabel_state_ranges` leaves for automatic ones.
const STATELESS_LABELS: u32 = 0x8_0000;

/// How a datagram leaves on the fast path.
#[derive(Clone, Copy, Debug)]
pub(super) struct SendPlan {
    pub(super) interface: u32,
    pub(super) headers: Headers,
}

#[derive(Debug)]
pub(super) struct SendPlanner {
    router: Router,
    /// A stranger who could foresee IPv4 ids could forge fragments.
    key: RandomState,
    ids: Box<[u16; ID_COUNTERS]>,
}

impl SendPlanner {
    pub(super) fn new() -> Result<Self> {
        Ok(Self { router: Router::new()?, key: RandomState::new(), ids: Box::new([0; _]) })
    }

    /// For a payload of `len` bytes. `None` leaves the datagram to the kernel socket, which resolves,
    /// fragments or refuses it.
    #[inline]
    pub(super) fn plan(
        &mut self,
        settings: &Settings,
        departure: &Departure,
        len: usize,
    ) -> Option<SendPlan> {
        let listener = &settings.listener;
        let to = departure.destination.ip().to_canonical();
        let ports =
            [departure.source_port.unwrap_or(listener.local.port()), departure.destination.port()];
        let is_valid = listener.obstacle.is_none()
            && !matches!(listener.cleared, Cleared::Nothing)
            && listener.has_family_of(to)
            && (listener.local.port()..=listener.last_port).contains(&ports[0])
            && ports[1] != 0
            && departure.ttl != Some(0);
        let output = output(listener, departure.destination).filter(|_| is_valid)?;
        let family = usize::from(to.is_ipv6());
        let class = departure.class(settings.class[family]);
        let mut flow = Flow::to(to).transport(UDP, ports[0], ports[1]).dscp(class >> 2);
        flow = flow.mark(settings.mark).leaving_by(output);
        let specified =
            |address: IpAddr| Some(address.to_canonical()).filter(|it| !it.is_unspecified());
        flow.source = departure.source.and_then(specified).or(specified(listener.local.ip()));
        flow.user = settings.user;

        // The firewall may drop a datagram before the kernel has resolved its neighbour. So the router's
        // thread does that for a socket that bypasses the firewall.
        let bypassing = settings.is_bypassing.then(|| self.router.route(&flow).ok());
        let tables = self.router.reader.tables();
        let route =
            bypassing.unwrap_or_else(|| self.router.resolver.route_if_cheap(&tables, &flow))?;
        if !listener.cleared.contains(route.source) {
            return None;
        }
        let ttl = match (departure.ttl, settings.ttl[family]) {
            (Some(hops), _) | (None, Ttl::Own(hops)) => hops,
            (None, Ttl::Either(hops)) if hops != route.ttl => return None,
            (None, _) => route.ttl,
        };
        let mut ip = ip::Header::new(route.source, to, UDP).ok()?.ttl(ttl).traffic_class(class);
        if ip.len() + UDP_LEN + len > route.mtu as usize {
            return None;
        }
        if let IpAddr::V4(to) = to {
            let is_never_cut = matches!(settings.mtu_discovery, IP_PMTUDISC_DO | IP_PMTUDISC_PROBE);
            let discovers = settings.mtu_discovery == IP_PMTUDISC_WANT && !route.is_mtu_locked;
            ip = ip.dont_fragment(is_never_cut || discovers);
            if !is_never_cut || listener.peer.is_some() {
                // Those for one destination count up, as merging at a receiver needs.
                let hash = self.key.hash_one(to.to_bits());
                let counter = &mut self.ids[hash as usize % ID_COUNTERS];
                *counter = counter.wrapping_add(1);
                ip = ip.id(counter.wrapping_add((hash >> 48) as u16));
            }
        } else if match tables.host.auto_flowlabels {
            LABELS_OFF => false,
            setting => setting == LABELS_FORCED || settings.has_flow_labels,
        } {
            let half = if tables.host.flowlabel_state_ranges { STATELESS_LABELS } else { 0 };
            ip = ip.flow_label(self.key.hash_one((to, ports)) as u32 | half);
        }
        let headers = Headers { macs: [route.source_mac, route.next_hop_mac], ip, ports };
        Some(SendPlan { interface: route.interface, headers })
    }
}

/// The interface that a datagram to `destination` must leave by, or 0. `None` if the kernel may refuse.
#[inline]
fn output(listener: &Listening, destination: SocketAddr) -> Option<u32> {
    match destination {
        SocketAddr::V6(_) if listener.local.is_ipv4() => None,
        SocketAddr::V6(v6) if v6.ip().is_unicast_link_local() => {
            match (v6.scope_id(), listener.device) {
                (0, 0) => None,
                (0, index) | (index, 0) => Some(index),
                (scope, device) => (scope == device).then_some(scope),
            }
        }
        _ => Some(listener.device),
    }
}
