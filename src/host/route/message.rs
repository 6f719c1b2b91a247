//! Parsing netlink's messages about routes, whether from a dump, a notification or a lookup.

use std::io;
use std::net::IpAddr;

use super::flow::{Metrics, NoRoute};
use crate::host::fields::{u16_at, u32_at};
use crate::host::ip_version::IpVersion;
use crate::host::links::parse_address;
use crate::sys::netlink::{Dump, attribute, attribute_u32};

/// The length of `struct rtmsg`, `ndmsg`, `fib_rule_hdr` and `ifaddrlblmsg`. Each begins with a family.
pub(super) const HEADER: usize = 12;

// libc has these two only for glibc.
const RTA_VIA: u16 = 18;
pub(super) const RTA_ENCAP: u16 = 22;
pub(super) const RTA_NH_ID: u16 = 30;

/// The length of `struct nhmsg`.
pub(super) const NEXT_HOP_HEADER: usize = 8;
pub(super) const NHA_ID: u16 = 1;

/// Starts the dump `kind`, of all routes, rules or address labels of one IP version.
pub(super) fn start_dump(kind: u16, version: IpVersion) -> io::Result<Dump> {
    let mut header = [0; HEADER];
    header[0] = version.family();
    Dump::start(kind, &header)
}

/// A `struct rtmsg` and its attributes.
#[derive(Clone, Copy)]
pub(super) struct RouteMessage<'a> {
    pub(super) version: IpVersion,
    pub(super) destination_bits: u8,
    /// Whether the route is only for some sources, or for one `tos`.
    pub(super) is_selective: bool,
    /// An `RTPROT_` value.
    pub(super) origin: u8,
    /// An `RT_SCOPE_` value.
    pub(super) scope: u8,
    /// An `RTN_` value.
    pub(super) route_type: u8,
    /// Whether it is no route, but what ICMP has said of one destination.
    pub(super) is_exception: bool,
    /// The header has room only for the tables up to 255.
    short_table: u8,
    attributes: &'a [u8],
}

/// A `struct rtnexthop` and its attributes.
pub(super) struct NextHopMessage<'a> {
    /// `RTNH_F_` bits.
    pub(super) flags: u8,
    pub(super) weight: u16,
    pub(super) interface: u32,
    /// The route, with this next hop's attributes in the place of its own.
    pub(super) details: RouteMessage<'a>,
}

impl<'a> RouteMessage<'a> {
    /// `None` unless it is about IPv4 or IPv6.
    pub(super) fn parse(body: &'a [u8]) -> Option<Self> {
        let (header, attributes) = body.split_first_chunk::<HEADER>()?;
        let &[family, bits, source_bits, tos, table, origin, scope, route_type, ..] = header;
        let flags = u32_at(header, 8)?;
        Some(Self {
            version: IpVersion::of_family(family)?,
            destination_bits: bits,
            is_selective: source_bits != 0 || tos != 0,
            origin,
            scope,
            route_type,
            is_exception: flags & libc::RTM_F_CLONED != 0,
            short_table: table,
            attributes,
        })
    }

    pub(super) fn has(&self, kind: u16) -> bool {
        attribute(self.attributes, kind).is_some()
    }

    pub(super) fn number(&self, kind: u16) -> Option<u32> {
        attribute_u32(self.attributes, kind)
    }

    pub(super) fn address(&self, kind: u16) -> Option<IpAddr> {
        parse_address(attribute(self.attributes, kind)?)
    }

    pub(super) fn table(&self) -> u32 {
        self.number(libc::RTA_TABLE).unwrap_or(self.short_table.into())
    }

    pub(super) fn has_expired(&self) -> bool {
        let cache_info = attribute(self.attributes, libc::RTA_CACHEINFO).unwrap_or_default();
        // The third word of `struct rta_cacheinfo` is the time that the route has left.
        u32_at(cache_info, 8).is_some_and(|time_left| time_left.cast_signed() < 0)
    }

    pub(super) fn gateway(&self) -> Option<IpAddr> {
        if let Some(gateway) = attribute(self.attributes, libc::RTA_GATEWAY) {
            return parse_address(gateway);
        }
        // `RTA_VIA` has a gateway of the other IP version: two bytes of family, then the address.
        let via = attribute(self.attributes, RTA_VIA)?;
        parse_address(via.get(2..)?)
    }

    /// The entries of `RTA_MULTIPATH`.
    pub(super) fn next_hops(&self) -> Option<Vec<NextHopMessage<'a>>> {
        const ENTRY_HEADER: usize = 8;
        let mut rest = attribute(self.attributes, libc::RTA_MULTIPATH)?;
        let mut next_hops = Vec::new();
        while let Some(header) = rest.first_chunk::<ENTRY_HEADER>() {
            let &[_, _, flags, weight_less_one, ..] = header;
            let len = usize::from(u16_at(header, 0)?);
            next_hops.push(NextHopMessage {
                flags,
                weight: u16::from(weight_less_one) + 1,
                interface: u32_at(header, 4)?,
                details: Self { attributes: rest.get(ENTRY_HEADER..len)?, ..*self },
            });
            rest = rest.get(len.next_multiple_of(4)..).unwrap_or_default();
        }
        Some(next_hops)
    }

    pub(super) fn metrics(&self) -> Metrics {
        const RTAX_LOCK: u16 = 1;
        const RTAX_MTU: u16 = 2;
        const RTAX_HOPLIMIT: u16 = 10;
        let Some(metrics) = attribute(self.attributes, libc::RTA_METRICS) else {
            return Metrics::default();
        };
        let locked = attribute_u32(metrics, RTAX_LOCK).unwrap_or(0);
        Metrics {
            mtu: attribute_u32(metrics, RTAX_MTU),
            is_mtu_locked: locked & (1 << RTAX_MTU) != 0,
            ttl: attribute_u32(metrics, RTAX_HOPLIMIT).and_then(|hops| hops.try_into().ok()),
        }
    }

    /// Why a route that is not plain unicast gives no next hop.
    pub(super) fn why_no_next_hop(&self) -> NoRoute {
        match self.route_type {
            libc::RTN_LOCAL | libc::RTN_ANYCAST => NoRoute::Local,
            libc::RTN_BLACKHOLE | libc::RTN_UNREACHABLE | libc::RTN_PROHIBIT => {
                NoRoute::Unreachable
            }
            _ => NoRoute::NeedsKernel,
        }
    }
}
