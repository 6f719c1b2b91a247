//! What a take-over asks of a [`Demux`]: the generations and the peers that it passes on, or inherits.

use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::{io, process};

use super::connection_id::Owner;
use super::older::{DrainingProcess, Older};
use super::{Demux, Listing, Origin};
use crate::ipc::generations::{Generation, KnownPeer};
use crate::net::udp::counters::count;

impl Demux {
    pub(in crate::net::udp) fn draining_processes(&self) -> Vec<DrainingProcess> {
        self.older.iter().filter_map(Older::look).collect()
    }

    /// Whether the process that this one has taken over from was to drain. It may have ended since.
    pub(in crate::net::udp) fn had_older_at_bind(&self) -> bool {
        !self.older.is_empty()
    }

    pub(in crate::net::udp) fn set_has_successor(&self, has: bool) {
        self.has_successor.store(has, Relaxed);
    }

    /// Those that live, for the process that is taking over. This one comes last, with `own_sender`.
    pub(in crate::net::udp) fn generations(
        &self,
        own_sender: OwnedFd,
    ) -> io::Result<Vec<Generation<OwnedFd>>> {
        let mut all = Vec::new();
        for older in &self.older {
            all.extend(older.share()?);
        }
        all.push(Generation {
            number: self.generation,
            process: process::id(),
            sender: own_sender,
        });
        Ok(all)
    }

    pub(in crate::net::udp) fn list_peers(&self, listing: Listing) -> Vec<KnownPeer> {
        self.peers.as_ref().map_or_else(Vec::new, |peers| peers.list(listing))
    }

    pub(in crate::net::udp) fn inherit_peers(&self, known: &[KnownPeer]) {
        let Some(peers) = &self.peers else { return };
        for &KnownPeer { flow, generation } in known {
            // The list may have peers of a process that has ended.
            if self.older(generation, Origin::KernelSocket).is_some()
                && peers.hear(flow, |_| false, || Owner { generation, socket: 0 }).is_none()
            {
                count(&self.counts().from_unkept_peers, 1);
            }
        }
    }

    pub(in crate::net::udp) fn has_own_peers(&self) -> bool {
        self.peers.as_ref().is_some_and(|peers| peers.has_any_of(self.generation))
    }

    /// While this is on, the older processes end with this one, and do not stand in for it.
    pub(in crate::net::udp) fn tell_older_to_end_with_this(&self, on: bool) {
        for older in &self.older {
            older.send_end_at_close(on);
        }
    }

    /// Unless a newer process lives, the newest of the older ones then receives for all of them.
    pub(in crate::net::udp) fn leave_older(&self) {
        self.set_has_successor(true);
        if !self.draining_processes().is_empty() {
            self.has_left_older.store(true, SeqCst);
        }
        for older in &self.older {
            older.close();
        }
    }

    /// Whether one of the older processes receives for the address now, and makes the offer.
    pub(in crate::net::udp) fn has_left_older(&self) -> bool {
        self.has_left_older.load(SeqCst)
    }

    /// Closes a forked child's copies of the senders.
    pub(in crate::net::udp) fn leave_older_inherited(&self) {
        for older in &self.older {
            older.close_inherited();
        }
    }
}
