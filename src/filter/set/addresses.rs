//! The user's handle on a live set of addresses.

use std::net::IpAddr;
use std::sync::Arc;

use super::live::{LiveSet, MOST_MEMBERS};
use super::{LookupSet, SetMember};
use crate::error::Result;
use crate::filter::Prefix;

/// The bits of an IPv4-mapped address that come before the IPv4 address.
const MAPPING_BITS: u8 = 96;

/// IPv4 and IPv6 addresses and networks that can change while filters use them.
///
/// Give it to [`Match::source_in`](crate::Match::source_in) or
/// [`destination_in`](crate::Match::destination_in), or to a UDP socket as its
/// [ban list](crate::manual::how_to::udp#banning-sources). A clone is another handle on the same set, for any
/// thread, and only such a clone equals it.
///
/// A change has reached every program that uses the set when its call returns. It takes a system call for each of
/// those, and no capability. [Filters](crate::manual::reference::filters#live-sets) has the details.
///
/// An IPv4-mapped address such as `::ffff:192.0.2.1`, which a dual-stack socket gives for an IPv4 peer, stands
/// for that IPv4 address.
///
/// ```
/// use std::net::Ipv4Addr;
///
/// use xskit::filter::{AddressSet, Prefix};
/// use xskit::{Action, Filter, Match};
///
/// let banned = AddressSet::new();
/// let filter = Filter::none()
///     .rule(Match::source_in(&banned), Action::Drop)
///     .rule("udp dst port 53".parse()?, Action::Socket);
///
/// // Before or after a port is opened with that filter:
/// banned.insert("203.0.113.0/24".parse::<Prefix>()?)?;
/// assert!(banned.contains(Ipv4Addr::new(203, 0, 113, 7)));
/// # Ok::<(), xskit::Error>(())
/// ```
#[derive(Clone, Debug, Default, Eq, PartialEq)]
pub struct AddressSet(Arc<LiveSet>);

impl AddressSet {
    /// The most entries that one set holds: 2,000,000.
    pub const LIMIT: usize = MOST_MEMBERS;

    /// An empty set.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds an address or a network, and says whether that entry is new. Entries may overlap.
    ///
    /// # Errors
    ///
    /// [`ResourceLimit`](crate::ErrorKind::ResourceLimit) at the [limit](Self::LIMIT), or if the kernel has no
    /// memory for it. [`PermissionDenied`](crate::ErrorKind::PermissionDenied) if the `bpf` system call is
    /// forbidden. [`Forked`](crate::ErrorKind::Forked) in the child of a process that has loaded the set. After an
    /// error, the set and its programs are as they were.
    pub fn insert(&self, entry: impl Into<Prefix>) -> Result<bool> {
        self.0.insert(member_for(entry.into()))
    }

    /// Adds each of `entries` in turn.
    ///
    /// # Errors
    ///
    /// As for [`insert`](Self::insert). The entries before the one that failed stay.
    pub fn insert_all(&self, entries: impl IntoIterator<Item: Into<Prefix>>) -> Result<()> {
        for entry in entries {
            self.insert(entry)?;
        }
        Ok(())
    }

    /// Removes exactly this entry, and says whether it was there. Its addresses still match if another entry
    /// covers them, so this cannot cut an address out of a network.
    ///
    /// # Errors
    ///
    /// As for [`insert`](Self::insert), apart from the limit.
    pub fn remove(&self, entry: impl Into<Prefix>) -> Result<bool> {
        self.0.remove(member_for(entry.into()))
    }

    /// Removes each entry in turn.
    ///
    /// # Errors
    ///
    /// As for [`remove`](Self::remove). Some entries may then be gone.
    pub fn clear(&self) -> Result<()> {
        self.0.clear()
    }

    /// Whether any entry covers `address`. It makes no system call.
    pub fn contains(&self, address: impl Into<IpAddr>) -> bool {
        self.0.covers(member_for(address.into().into()))
    }

    /// The number of entries. A network is one.
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Whether it has no entry.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The entries in rising order, with IPv4 first.
    pub fn to_vec(&self) -> Vec<Prefix> {
        self.0.to_vec().into_iter().map(SetMember::to_prefix).collect()
    }

    pub(crate) fn lookup_set(&self) -> Arc<LookupSet> {
        Arc::new(LookupSet::Live(Arc::clone(&self.0)))
    }
}

fn member_for(prefix: Prefix) -> SetMember {
    if let IpAddr::V6(address) = prefix.address()
        && let Some(ipv4) = address.to_ipv4_mapped()
        && let Some(bits) = prefix.bits().checked_sub(MAPPING_BITS)
    {
        return SetMember::of_prefix(ipv4.into()).cut_to(bits);
    }
    SetMember::of_prefix(prefix)
}
