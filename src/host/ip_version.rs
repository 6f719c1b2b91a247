//! IPv4 or IPv6, and a value for each.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::ops::{Index, IndexMut};

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(super) enum IpVersion {
    V4,
    V6,
}

impl IpVersion {
    pub(super) const BOTH: [Self; 2] = [Self::V4, Self::V6];

    #[inline]
    pub(super) fn of(address: IpAddr) -> Self {
        if address.is_ipv4() { Self::V4 } else { Self::V6 }
    }

    /// `None` for an `AF_` value that is not IP.
    pub(super) fn of_family(family: u8) -> Option<Self> {
        match i32::from(family) {
            libc::AF_INET => Some(Self::V4),
            libc::AF_INET6 => Some(Self::V6),
            _ => None,
        }
    }

    /// The `AF_` value, which netfilter's `NFPROTO_` value equals.
    pub(super) fn family(self) -> u8 {
        match self {
            Self::V4 => libc::AF_INET as u8,
            Self::V6 => libc::AF_INET6 as u8,
        }
    }

    pub(super) fn unspecified_address(self) -> IpAddr {
        match self {
            Self::V4 => Ipv4Addr::UNSPECIFIED.into(),
            Self::V6 => Ipv6Addr::UNSPECIFIED.into(),
        }
    }
}

/// One value for IPv4 and one for IPv6, indexed by [`IpVersion`].
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct PerVersion<T>([T; 2]);

impl<T> PerVersion<T> {
    pub(super) fn new(v4: T, v6: T) -> Self {
        Self([v4, v6])
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &T> {
        self.0.iter()
    }
}

impl<T> Index<IpVersion> for PerVersion<T> {
    type Output = T;

    #[inline]
    fn index(&self, version: IpVersion) -> &T {
        &self.0[version as usize]
    }
}

impl<T> IndexMut<IpVersion> for PerVersion<T> {
    fn index_mut(&mut self, version: IpVersion) -> &mut T {
        &mut self.0[version as usize]
    }
}
