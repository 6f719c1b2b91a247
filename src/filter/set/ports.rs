//! The user's handle on a live set of ports.

use std::sync::Arc;

use super::live::LiveSet;
use super::{LookupSet, SetMember};
use crate::error::Result;

/// Ports that can change while filters use them.
///
/// Give it to [`Match::source_port_in`](crate::Match::source_port_in) or
/// [`destination_port_in`](crate::Match::destination_port_in). It is shared and changed as an
/// [`AddressSet`](super::AddressSet) is, and has room for every port.
///
/// ```
/// use xskit::filter::PortSet;
/// use xskit::{Action, Filter, Match};
///
/// let sessions = PortSet::new();
/// let to_session = Match::udp().and(Match::destination_port_in(&sessions));
/// let filter = Filter::none().rule(to_session, Action::Socket);
///
/// sessions.insert_all(40_000..40_100)?;
/// sessions.remove(40_007)?;
/// assert_eq!(sessions.len(), 99);
/// # Ok::<(), xskit::Error>(())
/// ```
#[derive(Clone, Debug, Default, Eq, PartialEq)]
pub struct PortSet(Arc<LiveSet>);

impl PortSet {
    /// An empty set.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a port, and says whether it is new.
    ///
    /// # Errors
    ///
    /// As for [`AddressSet::insert`](super::AddressSet::insert).
    pub fn insert(&self, port: u16) -> Result<bool> {
        self.0.insert(SetMember::of_port(port))
    }

    /// Adds each of `ports` in turn, such as `[80, 443]` or `8000..9000`.
    ///
    /// # Errors
    ///
    /// As for [`insert`](Self::insert). The ports before the one that failed stay.
    pub fn insert_all(&self, ports: impl IntoIterator<Item = u16>) -> Result<()> {
        for port in ports {
            self.insert(port)?;
        }
        Ok(())
    }

    /// Removes a port, and says whether it was there.
    ///
    /// # Errors
    ///
    /// As for [`insert`](Self::insert).
    pub fn remove(&self, port: u16) -> Result<bool> {
        self.0.remove(SetMember::of_port(port))
    }

    /// Removes each of `ports` in turn, whether or not they were added together.
    ///
    /// # Errors
    ///
    /// As for [`insert`](Self::insert). The ports before the one that failed are gone.
    pub fn remove_all(&self, ports: impl IntoIterator<Item = u16>) -> Result<()> {
        for port in ports {
            self.remove(port)?;
        }
        Ok(())
    }

    /// Removes each port in turn.
    ///
    /// # Errors
    ///
    /// As for [`remove_all`](Self::remove_all).
    pub fn clear(&self) -> Result<()> {
        self.0.clear()
    }

    /// Whether it has `port`. It makes no system call.
    pub fn contains(&self, port: u16) -> bool {
        self.0.covers(SetMember::of_port(port))
    }

    /// The number of ports.
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Whether it has no port.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The ports in rising order.
    pub fn to_vec(&self) -> Vec<u16> {
        self.0.to_vec().into_iter().map(SetMember::to_port).collect()
    }

    pub(in crate::filter) fn lookup_set(&self) -> Arc<LookupSet> {
        Arc::new(LookupSet::Live(Arc::clone(&self.0)))
    }
}
