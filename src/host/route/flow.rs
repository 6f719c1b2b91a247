//! What a router is asked, and what it answers.

use std::fmt;
use std::net::IpAddr;

use crate::packet::ip::UDP;

/// What routes and rules can see of a packet.
///
/// # Examples
///
/// ```
/// use xskit::{packet::ip, route::Flow};
///
/// let own = Flow::to("192.0.2.7".parse()?).transport(ip::UDP, 4789, 4789);
/// let forwarded = own.source("198.51.100.9".parse()?).arrived_on(2);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
#[must_use]
pub struct Flow {
    pub(super) destination: IpAddr,
    pub(crate) source: Option<IpAddr>,
    pub(super) protocol: u8,
    pub(super) source_port: u16,
    pub(super) destination_port: u16,
    pub(super) dscp: u8,
    pub(super) mark: u32,
    /// The owner of the socket. Without one it is root, as in the kernel.
    pub(crate) user: u32,
    /// The interface that it came in on, or 0 for the host's own packet.
    pub(super) input: u32,
    /// The interface that it must leave by, or 0.
    pub(super) output: u32,
}

impl Flow {
    /// A UDP packet of the host's own, with no ports, from whichever address the kernel would choose.
    #[inline]
    pub fn to(destination: IpAddr) -> Self {
        Self {
            destination,
            source: None,
            protocol: UDP,
            source_port: 0,
            destination_port: 0,
            dscp: 0,
            mark: 0,
            user: 0,
            input: 0,
            output: 0,
        }
    }

    /// From this address. It must be one of the host's, unless the packet [arrived](Self::arrived_on).
    #[inline]
    pub fn source(self, address: IpAddr) -> Self {
        Self { source: Some(address), ..self }
    }

    /// With this protocol and these ports.
    #[inline]
    pub fn transport(self, protocol: u8, source_port: u16, destination_port: u16) -> Self {
        Self { protocol, source_port, destination_port, ..self }
    }

    /// With the low six bits of `dscp` as its DSCP.
    #[inline]
    pub fn dscp(self, dscp: u8) -> Self {
        Self { dscp: dscp & 0x3f, ..self }
    }

    /// With this mark, for rules that have an `fwmark`.
    #[inline]
    pub fn mark(self, mark: u32) -> Self {
        Self { mark, ..self }
    }

    /// It is being forwarded from the interface with this index. The kernel's own forwarding may be off.
    #[inline]
    pub fn arrived_on(self, interface: u32) -> Self {
        Self { input: interface, ..self }
    }

    /// It must leave by the interface with this index, as a packet for a link-local address must.
    #[inline]
    pub fn leaving_by(self, interface: u32) -> Self {
        Self { output: interface, ..self }
    }
}

/// How a packet leaves.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub struct Route {
    /// The index of the interface, as in [`Device::index`](crate::Device::index).
    pub interface: u32,
    /// The Ethernet address of that interface.
    pub source_mac: [u8; 6],
    /// The gateway, or the destination itself if that is on the link.
    pub next_hop: IpAddr,
    /// The Ethernet address of the next hop.
    pub next_hop_mac: [u8; 6],
    /// The flow's source, or else the address that the kernel would choose.
    pub source: IpAddr,
    /// The longest IP packet that the interface, the route and the path take.
    pub mtu: u32,
    /// Whether the MTU is locked. The kernel then leaves Don't Fragment off.
    pub is_mtu_locked: bool,
    /// The TTL or hop limit that the kernel would give a new packet.
    pub ttl: u8,
}

impl Route {
    /// The part of it that is known before the next hop has answered.
    #[inline]
    pub fn exit(&self) -> Exit {
        Exit { interface: self.interface, mtu: self.mtu }
    }
}

/// The link by which a packet leaves; see [`Router::exit`](super::Router::exit).
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub struct Exit {
    /// As in [`Route::interface`].
    pub interface: u32,
    /// As in [`Route::mtu`].
    pub mtu: u32,
}

/// Why a packet has no [`Route`].
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
#[non_exhaustive]
pub enum NoRoute {
    /// No route leads there, a route or rule refuses it, or the flow cannot have that source.
    Unreachable,
    /// The destination is the host itself.
    Local,
    /// The next hop's Ethernet address is not known. The kernel has been told to find it, and
    /// [`Router::send_via_kernel`](super::Router::send_via_kernel) has a packet wait for that.
    Unresolved,
    /// Only the kernel can send it: to a group, into a tunnel, or on a link that is not Ethernet.
    NeedsKernel,
    /// Only the kernel can tell its route, which for IPv4 depends on a VRF or on a rule with `from` or `iif`.
    /// The kernel does not tell that while the interface that it arrived on has forwarding off.
    ForwardingOff,
}

impl fmt::Display for NoRoute {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Unreachable => "no route takes the packet; see `ip route get`",
            Self::Local => "the destination is this host; let the filter pass such packets",
            Self::Unresolved => "the next hop has not answered yet; send it through the kernel",
            Self::NeedsKernel => "the route is not unicast on Ethernet; send it through the kernel",
            Self::ForwardingOff => {
                "only the kernel knows the route; set the interface's `forwarding` sysctl"
            }
        })
    }
}

impl std::error::Error for NoRoute {}

/// What the routing tables say of a flow, before links and neighbours are looked at.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(super) struct Hop {
    pub(super) interface: u32,
    pub(super) next_hop: IpAddr,
    pub(super) source: IpAddr,
    pub(super) metrics: Metrics,
}

impl Hop {
    /// Whether it leaves by the interface that `flow` asks for, if `flow` asks for one.
    #[inline]
    pub(super) fn suits(&self, flow: &Flow) -> bool {
        flow.output == 0 || flow.output == self.interface
    }

    #[inline]
    pub(super) fn is_ipv6_gateway_of(&self, flow: &Flow) -> bool {
        flow.destination.is_ipv6() && self.next_hop != flow.destination
    }
}

/// The settings of a route that show in a packet.
#[derive(Clone, Copy, Debug, Default, Eq, Hash, PartialEq)]
pub(super) struct Metrics {
    pub(super) mtu: Option<u32>,
    pub(super) is_mtu_locked: bool,
    pub(super) ttl: Option<u8>,
}

pub(super) type HopResult = Result<Hop, NoRoute>;
