//! The range of addresses for which a lookup has the same result.

use std::net::IpAddr;

use crate::filter::Prefix;

/// A range of addresses of one IP version, with both its ends. An IPv4 address is its `u32`.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) struct Reach {
    pub(crate) first: u128,
    pub(crate) last: u128,
}

/// The number by which a [`Reach`] knows `address`.
#[inline]
pub(super) fn number_of(address: IpAddr) -> u128 {
    match address {
        IpAddr::V4(v4) => v4.to_bits().into(),
        IpAddr::V6(v6) => v6.to_bits(),
    }
}

impl Reach {
    /// The addresses that have the first `bits` of `address`.
    #[inline]
    pub(super) fn block(address: IpAddr, bits: u8) -> Self {
        let all_ones = if address.is_ipv4() { u32::MAX.into() } else { u128::MAX };
        let host_mask = all_ones.unbounded_shr(bits.into());
        let number = number_of(address);
        Self { first: number & !host_mask, last: number | host_mask }
    }

    #[inline]
    pub(super) fn only(address: IpAddr) -> Self {
        let number = number_of(address);
        Self { first: number, last: number }
    }
}

/// Goes along with a lookup. Each step that looks at the flow's destination narrows the reach to the
/// destinations that would have fared the same.
pub(super) struct ReachFinder {
    destination: u128,
    /// `None` if nobody wants it, or if the result holds for one flow alone.
    reach: Option<Reach>,
    /// Whether the result must hold for every source port, as well as for every destination port.
    pub(super) spans_source_ports: bool,
}

impl ReachFinder {
    /// For a lookup whose reach is of no interest.
    #[inline]
    pub(super) fn idle() -> Self {
        Self { destination: 0, reach: None, spans_source_ports: false }
    }

    #[cfg(feature = "udp")]
    #[inline]
    pub(super) fn around(destination: IpAddr) -> Self {
        let reach = Some(Reach::block(destination, 0));
        Self { destination: number_of(destination), reach, spans_source_ports: false }
    }

    #[cfg(feature = "udp")]
    #[inline]
    pub(super) fn finish(self) -> Option<Reach> {
        self.reach
    }

    /// Whether narrowing is still worth any work.
    #[inline]
    pub(super) fn is_active(&self) -> bool {
        self.reach.is_some()
    }

    /// The result holds for this flow alone.
    #[inline]
    pub(super) fn give_up(&mut self) {
        self.reach = None;
    }

    /// `range` must have the destination.
    #[inline]
    pub(super) fn keep_within(&mut self, range: Reach) {
        if let Some(reach) = &mut self.reach {
            reach.first = reach.first.max(range.first);
            reach.last = reach.last.min(range.last);
        }
    }

    /// Keeps to the addresses that are below, in or above `range`, as the destination is.
    #[inline]
    pub(super) fn split_at(&mut self, range: Reach) {
        if self.destination < range.first {
            self.keep_within(Reach { first: 0, last: range.first - 1 });
        } else if self.destination > range.last {
            self.keep_within(Reach { first: range.last + 1, last: u128::MAX });
        } else {
            self.keep_within(range);
        }
    }

    #[inline]
    pub(super) fn split_at_prefix(&mut self, prefix: Prefix) {
        if self.is_active() {
            self.split_at(Reach::block(prefix.address(), prefix.bits()));
        }
    }

    /// Splits at the addresses that have a meaning of their own, whatever the routes say.
    #[inline]
    pub(super) fn split_at_special_addresses(&mut self, destination: IpAddr) {
        match destination {
            IpAddr::V4(_) => {
                const UNSPECIFIED: Reach = Reach { first: 0, last: 0 };
                const LOOPBACK: Reach = Reach { first: 0x7f00_0000, last: 0x7fff_ffff };
                const MULTICAST: Reach = Reach { first: 0xe000_0000, last: 0xefff_ffff };
                const BROADCAST: Reach = Reach { first: 0xffff_ffff, last: 0xffff_ffff };
                for range in [UNSPECIFIED, LOOPBACK, MULTICAST, BROADCAST] {
                    self.split_at(range);
                }
            }
            IpAddr::V6(_) => {
                const UNSPECIFIED_AND_LOOPBACK: Reach = Reach { first: 0, last: 1 };
                const MAPPED: Reach = Reach { first: 0xffff << 32, last: (1 << 48) - 1 };
                // Link-local addresses lie just below these, and multicast addresses just above.
                const SITE_LOCAL: Reach = Reach { first: 0xfec0 << 112, last: (0xff << 120) - 1 };
                const LINK_LOCAL: Reach =
                    Reach { first: 0xfe80 << 112, last: SITE_LOCAL.first - 1 };
                for range in [UNSPECIFIED_AND_LOOPBACK, MAPPED, LINK_LOCAL, SITE_LOCAL] {
                    self.split_at(range);
                }
            }
        }
    }
}
