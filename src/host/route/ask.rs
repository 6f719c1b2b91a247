//! Asking the kernel for the route of one flow, as `ip route get` does.

use std::io;
use std::net::IpAddr;

use netlink_packet_core::DefaultNla;
use netlink_packet_route::route::{self, RouteAttribute};
use netlink_packet_route::{AddressFamily, RouteNetlinkMessage};
use netlink_sys::Socket;
use netlink_sys::protocols::NETLINK_ROUTE;

use super::flow::{Flow, Hop, HopResult, NoRoute};
use super::message::{RTA_ENCAP, RouteMessage};
use crate::host::links::is_link_local;
use crate::packet::ip::{TCP, UDP};
use crate::sys::netlink;
use crate::sys::process::OwningProcess;

const RTA_UID: u16 = 25;
const RTA_IP_PROTO: u16 = 27;
const RTA_SPORT: u16 = 28;
const RTA_DPORT: u16 = 29;

/// A routing socket that stays open, and so stays in the namespace where it was made.
#[derive(Debug)]
pub(super) struct RouteSocket {
    socket: Socket,
    /// Only this process asks: a forked child could read its parent's answers, and the parent the child's.
    process: OwningProcess,
}

impl RouteSocket {
    pub(super) fn new() -> io::Result<Self> {
        let socket = netlink::connect(NETLINK_ROUTE)?;
        Ok(Self { socket, process: OwningProcess::current() })
    }

    pub(super) fn ask(&self, flow: &Flow) -> HopResult {
        // Given an IPv6 source, the kernel takes the interface for a mere preference.
        let has_ipv6_source = flow.source.is_some_and(|source| source.is_ipv6());
        if flow.output != 0 && has_ipv6_source && !is_link_local(flow.destination) {
            return Err(NoRoute::NeedsKernel);
        }
        self.ask_about_routed(flow)
    }

    /// For a flow that has a route by its interface, if it names one, so that a preference for the interface
    /// is enough. If that route's gateway has failed, the answer may not [suit](Hop::suits) the flow.
    pub(super) fn ask_about_routed(&self, flow: &Flow) -> HopResult {
        if !self.process.is_current() {
            return Err(NoRoute::NeedsKernel);
        }
        let Ok(answer) = netlink::ask(&self.socket, request(flow), 0) else {
            return Err(NoRoute::Unreachable);
        };
        let route = RouteMessage::parse(&answer).ok_or(NoRoute::Unreachable)?;
        if route.route_type != libc::RTN_UNICAST || route.has(RTA_ENCAP) {
            return Err(route.why_no_next_hop());
        }
        let source = flow.source.or_else(|| route.address(libc::RTA_PREFSRC));
        Ok(Hop {
            interface: route.number(libc::RTA_OIF).ok_or(NoRoute::Unreachable)?,
            next_hop: route.gateway().unwrap_or(flow.destination),
            source: source.ok_or(NoRoute::NeedsKernel)?,
            metrics: route.metrics(),
        })
    }
}

fn request(flow: &Flow) -> RouteNetlinkMessage {
    let (family, address_bits) = match flow.destination {
        IpAddr::V4(_) => (AddressFamily::Inet, 32),
        IpAddr::V6(_) => (AddressFamily::Inet6, 128),
    };
    let mut request = route::RouteMessage::default();
    request.header.address_family = family;
    request.header.tos = flow.dscp << 2;
    request.header.destination_prefix_length = address_bits;
    request.attributes.push(RouteAttribute::Destination(flow.destination.into()));
    if let Some(source) = flow.source {
        request.header.source_prefix_length = address_bits;
        request.attributes.push(RouteAttribute::Source(source.into()));
    }
    let mut add = |kind, value: &[u8]| {
        request.attributes.push(RouteAttribute::Other(DefaultNla::new(kind, value.to_vec())));
    };
    add(libc::RTA_IIF, &flow.input.to_ne_bytes());
    add(libc::RTA_OIF, &flow.output.to_ne_bytes());
    add(libc::RTA_MARK, &flow.mark.to_ne_bytes());
    add(RTA_UID, &flow.user.to_ne_bytes());
    // The kernel refuses most other protocols.
    if matches!(flow.protocol, TCP | UDP) {
        add(RTA_IP_PROTO, &[flow.protocol]);
        add(RTA_SPORT, &flow.source_port.to_be_bytes());
        add(RTA_DPORT, &flow.destination_port.to_be_bytes());
    }
    RouteNetlinkMessage::GetRoute(request)
}
