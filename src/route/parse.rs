//! Reading what several kinds of routing message have in common.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use super::flow::Metrics;
use crate::filter::Prefix;
use crate::sys::netlink::{attribute, attribute_u32, u32_at};

/// The length of `struct rtmsg`, `ndmsg`, `fib_rule_hdr` and `ifaddrlblmsg`.
pub(super) const HEADER: usize = 12;
pub(super) const FAMILIES: [u8; 2] = [libc::AF_INET as u8, libc::AF_INET6 as u8];

/// A header that asks for everything of `family`.
pub(super) fn request<const LEN: usize>(family: u8) -> [u8; LEN] {
    std::array::from_fn(|at| if at == 0 { family } else { 0 })
}

pub(crate) fn address(bytes: &[u8]) -> Option<IpAddr> {
    let v4 = <[u8; 4]>::try_from(bytes).map(|octets| Ipv4Addr::from(octets).into());
    v4.or_else(|_| <[u8; 16]>::try_from(bytes).map(|octets| Ipv6Addr::from(octets).into())).ok()
}

pub(super) fn prefix(bytes: &[u8], bits: u8) -> Option<Prefix> {
    Prefix::new(address(bytes)?, bits).ok()
}

/// The 32-bit word with this number, counted from 0.
pub(super) fn word(bytes: &[u8], number: usize) -> Option<u32> {
    u32_at(bytes, 4 * number)
}

pub(super) fn gateway(list: &[u8]) -> Option<IpAddr> {
    // `RTA_VIA` has a gateway of the other IP version: two bytes of family, then the address.
    address(
        attribute(list, libc::RTA_GATEWAY).or_else(|| attribute(list, libc::RTA_VIA)?.get(2..))?,
    )
}

pub(super) fn metrics(list: &[u8]) -> Metrics {
    const RTAX_LOCK: u16 = 1;
    const RTAX_MTU: u16 = 2;
    const RTAX_HOPLIMIT: u16 = 10;
    let Some(list) = attribute(list, libc::RTA_METRICS) else { return Metrics::default() };
    Metrics {
        mtu: attribute_u32(list, RTAX_MTU),
        is_mtu_locked: attribute_u32(list, RTAX_LOCK).is_some_and(|bits| bits >> RTAX_MTU & 1 == 1),
        ttl: attribute_u32(list, RTAX_HOPLIMIT).and_then(|hops| hops.try_into().ok()),
    }
}
