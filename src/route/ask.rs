//! Asking the kernel for the route of one flow, as `ip route get` does.

use std::io;
use std::net::IpAddr;

use netlink_packet_core::DefaultNla;
use netlink_packet_route::route::{RouteAttribute, RouteMessage};
use netlink_packet_route::{AddressFamily, RouteNetlinkMessage};
use netlink_sys::Socket;
use netlink_sys::protocols::NETLINK_ROUTE;

use super::fib::no_route;
use super::flow::{Answer, Flow, Hop, NoRoute};
use super::host::is_link_local;
use super::parse::{self, HEADER};
use crate::packet::ip::{TCP, UDP};
use crate::sys::netlink::{self, attribute, attribute_u32};

const RTA_UID: u16 = 25;
const RTA_IP_PROTO: u16 = 27;
const RTA_SPORT: u16 = 28;
const RTA_DPORT: u16 = 29;

/// A routing socket that stays open, and so stays in the namespace where it was made.
#[derive(Debug)]
pub(super) struct Asker {
    socket: Socket,
    /// A forked child could read its parent's answers, and the parent the child's.
    process: u32,
}

impl Asker {
    pub(super) fn new() -> io::Result<Self> {
        netlink::connect(NETLINK_ROUTE).map(|socket| Self { socket, process: std::process::id() })
    }

    pub(super) fn ask(&self, flow: &Flow) -> Answer {
        // Given an IPv6 source, the kernel takes the interface for a mere preference.
        let has_ipv6_source = flow.source.is_some_and(|source| source.is_ipv6());
        if flow.output != 0 && has_ipv6_source && !is_link_local(flow.destination) {
            return Err(NoRoute::NeedsKernel);
        }
        self.ask_about_routed(flow)
    }

    /// For a flow that has a route by its interface, if it names one, so that a preference for the interface
    /// is enough. If that route's gateway has failed, the answer may not [suit](Hop::suits) the flow.
    pub(super) fn ask_about_routed(&self, flow: &Flow) -> Answer {
        if self.process != std::process::id() {
            return Err(NoRoute::NeedsKernel);
        }
        let answer = netlink::ask(&self.socket, RouteNetlinkMessage::GetRoute(request(flow)), 0);
        let answer = answer.map_err(|_| NoRoute::Unreachable)?;
        let (header, list) = answer.split_first_chunk::<HEADER>().ok_or(NoRoute::Unreachable)?;
        let route_type = header[7];
        if route_type != libc::RTN_UNICAST || attribute(list, libc::RTA_ENCAP).is_some() {
            return Err(no_route(route_type));
        }
        let chosen = || parse::address(attribute(list, libc::RTA_PREFSRC)?);
        Ok(Hop {
            interface: attribute_u32(list, libc::RTA_OIF).ok_or(NoRoute::Unreachable)?,
            next_hop: parse::gateway(list).unwrap_or(flow.destination),
            source: flow.source.or_else(chosen).ok_or(NoRoute::NeedsKernel)?,
            metrics: parse::metrics(list),
        })
    }
}

fn request(flow: &Flow) -> RouteMessage {
    let mut request = RouteMessage::default();
    let (header, list) = (&mut request.header, &mut request.attributes);
    (header.address_family, header.destination_prefix_length) = match flow.destination {
        IpAddr::V4(_) => (AddressFamily::Inet, 32),
        IpAddr::V6(_) => (AddressFamily::Inet6, 128),
    };
    header.tos = flow.dscp << 2;
    list.push(RouteAttribute::Destination(flow.destination.into()));
    if let Some(source) = flow.source {
        header.source_prefix_length = header.destination_prefix_length;
        list.push(RouteAttribute::Source(source.into()));
    }
    let mut add = |kind, value: &[u8]| {
        list.push(RouteAttribute::Other(DefaultNla::new(kind, value.to_vec())));
    };
    for (kind, number) in [
        (libc::RTA_IIF, flow.input),
        (libc::RTA_OIF, flow.output),
        (libc::RTA_MARK, flow.mark),
        (RTA_UID, flow.user),
    ] {
        add(kind, &number.to_ne_bytes());
    }
    // It refuses most other protocols.
    if matches!(flow.protocol, TCP | UDP) {
        add(RTA_IP_PROTO, &[flow.protocol]);
        add(RTA_SPORT, &flow.ports[0].to_be_bytes());
        add(RTA_DPORT, &flow.ports[1].to_be_bytes());
    }
    request
}
