//! Sockets that join and leave a stack's table, and the strangers that share their addresses.

use std::sync::{Arc, PoisonError};

use super::{Member, Stack};
use crate::error::{Error, Result};
use crate::lock::Guard;
use crate::net::udp::namespace::Namespace;

impl Stack {
    /// Why the kernel socket receives everything for `member`, whose settings would allow the fast path.
    pub(in crate::net::udp) fn obstacle_of(&self, member: &Member) -> Option<String> {
        self.steering.lock().obstacle_of(&self.table(), member)
    }

    /// Has `new` take the place of `old` in the table, and the program follow. After a failure the table has
    /// changed all the same, and the kernel socket receives for `new`.
    pub(in crate::net::udp) fn replace(
        &self,
        old: Option<&Arc<Member>>,
        new: Option<&Arc<Member>>,
    ) -> Result<()> {
        let mut steering = self.steering.lock();
        let is_in_use =
            |new: &Arc<Member>| new.listener.ports().any(|port| self.table().port(port).is_some());
        // What has come already goes to the socket that had the address then.
        if old.is_some() || new.is_some_and(is_in_use) {
            for queue in &self.queues {
                queue.empty(self);
            }
        }
        let mut table = self.table.write().unwrap_or_else(PoisonError::into_inner);
        if let Some(old) = old {
            table.remove(old);
        }
        if let Some(new) = new {
            table.insert(new);
        }
        drop(table);
        steering.replace(&self.table(), old, new)
    }

    /// Looks for other sockets that have the address of a member. With `joining`, which is the inode and the
    /// port of a socket that is about to be one, it looks only at that port. That socket joins before it
    /// drops the guard, since another look would otherwise forget what was found.
    pub(in crate::net::udp) fn find_strangers(
        &self,
        namespace: &Namespace,
        joining: Option<(u64, u16)>,
    ) -> Guard<'_, ()> {
        let listing = self.listing.lock();
        let mut members: Vec<_> = joining.into_iter().collect();
        if joining.is_none() {
            let steering = self.steering.lock();
            members.extend(
                steering
                    .shared
                    .iter()
                    .map(|(&inode, member)| (inode, member.listener.local.port())),
            );
        }
        members.sort_unstable();
        let mut ports: Vec<_> = members.iter().map(|&(_, port)| port).collect();
        ports.sort_unstable();
        ports.dedup();
        let mut listed = Ok(Vec::new());
        if !ports.is_empty() {
            listed = namespace.bound_sockets(&ports, joining.is_some());
        }
        let listed =
            listed.map_err(|error| Error::io("list the sockets that may share its port", &error));
        let was_member = |inode| members.binary_search_by_key(&inode, |&(inode, _)| inode).is_ok();
        let only_ports = joining.map(|_| &ports[..]);
        self.steering.lock().set_strangers(
            &self.table(),
            only_ports,
            listed.as_deref(),
            was_member,
        );
        listing
    }
}
