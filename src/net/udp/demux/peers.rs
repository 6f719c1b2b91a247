//! The peers that an endpoint has heard from lately, and the process and socket that serve each.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::hash::BuildHasher;
use std::mem;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use crossbeam_utils::CachePadded;
use foldhash::quality::RandomState;

use super::connection_id::Owner;
use crate::ipc::generations::{Flow, KnownPeer};
use crate::lock::Lock;

/// Cores seldom want the same part, and a sweep holds none for long.
const PARTS: usize = 64;
/// The least time between two sweeps.
const SWEEP_PAUSE: Duration = Duration::from_millis(250);

type Part = HashMap<Flow, Peer, RandomState>;

pub(super) struct Peers {
    parts: Box<[CachePadded<Lock<Part>>]>,
    chooses_part: RandomState,
    len: AtomicUsize,
    most: usize,
    idle: Duration,
    last_sweep: Lock<Instant>,
}

struct Peer {
    owner: Owner,
    /// Since the last sweep. So a datagram needs no clock.
    was_heard: bool,
    silent_milliseconds: u32,
    /// Whether the process that is taking over has been told of it.
    is_listed: bool,
}

/// Which peers a list is to have.
#[derive(Clone, Copy, PartialEq)]
pub(in crate::net::udp) enum Listing {
    All,
    SinceLast,
}

impl Peer {
    fn of(owner: Owner) -> Self {
        Self { owner, was_heard: true, silent_milliseconds: 0, is_listed: false }
    }
}

impl Peers {
    pub(super) fn new(idle: Duration, most: usize) -> Self {
        // A map that stays under half of its capacity never allocates again. Pages that it does not
        // use take no memory.
        let capacity = 2 * (most / PARTS + most.isqrt());
        let part = || Lock::new(HashMap::with_capacity_and_hasher(capacity, Default::default()));
        Self {
            parts: (0..PARTS).map(|_| CachePadded::new(part())).collect(),
            chooses_part: RandomState::default(),
            len: AtomicUsize::new(0),
            most,
            idle,
            last_sweep: Lock::new(Instant::now()),
        }
    }

    /// Notes a datagram, and gives the peer's owner. `newcomer` becomes that unless an earlier owner `stays`.
    /// `None` if there is no room for a further peer.
    #[inline]
    pub(super) fn hear(
        &self,
        flow: Flow,
        stays: impl FnOnce(Owner) -> bool,
        newcomer: impl FnOnce() -> Owner,
    ) -> Option<Owner> {
        let mut part = self.parts[self.chooses_part.hash_one(flow) as usize % PARTS].lock();
        match part.entry(flow) {
            Entry::Occupied(known) => {
                let peer = known.into_mut();
                if !stays(peer.owner) {
                    *peer = Peer::of(newcomer());
                }
                peer.was_heard = true;
                Some(peer.owner)
            }
            Entry::Vacant(place) => {
                let one_more = |len| if len < self.most { Some(len + 1) } else { None };
                self.len.fetch_update(Relaxed, Relaxed, one_more).ok()?;
                Some(place.insert(Peer::of(newcomer())).owner)
            }
        }
    }

    /// Forgets the peers that have been silent for too long. Only those whose datagrams `pass_here` can be judged.
    pub(super) fn sweep(&self, pass_here: impl Fn(Owner) -> bool) {
        let mut last_sweep = self.last_sweep.lock();
        let elapsed = last_sweep.elapsed();
        if elapsed < SWEEP_PAUSE {
            return;
        }
        *last_sweep += elapsed;
        // A process that was stopped has yet to read what came meanwhile.
        self.age_by(elapsed.min(4 * SWEEP_PAUSE), pass_here);
    }

    fn age_by(&self, time: Duration, pass_here: impl Fn(Owner) -> bool) {
        let milliseconds = time.as_millis() as u32;
        for part in &self.parts {
            let mut part = part.lock();
            let before = part.len();
            part.retain(|_, peer| {
                if mem::take(&mut peer.was_heard) || !pass_here(peer.owner) {
                    peer.silent_milliseconds = 0;
                    return true;
                }
                peer.silent_milliseconds = peer.silent_milliseconds.saturating_add(milliseconds);
                u128::from(peer.silent_milliseconds) < self.idle.as_millis()
            });
            self.len.fetch_sub(before - part.len(), Relaxed);
        }
    }

    pub(super) fn has_any_of(&self, generation: u8) -> bool {
        let is_its = |peer: &Peer| peer.owner.generation == generation;
        self.parts.iter().any(|part| part.lock().values().any(is_its))
    }

    /// For the process that is taking over.
    pub(super) fn list(&self, listing: Listing) -> Vec<KnownPeer> {
        let mut list = Vec::new();
        for part in &self.parts {
            for (&flow, peer) in part.lock().iter_mut() {
                let was_listed = mem::replace(&mut peer.is_listed, true);
                if listing == Listing::All || !was_listed {
                    list.push(KnownPeer { flow, generation: peer.owner.generation });
                }
            }
        }
        list
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    fn hear(peers: &Peers, port: u16, generation: u8) -> Option<u8> {
        let flow = Flow { address: [1; 16], port, local_port: 7 };
        let owner = peers.hear(flow, |_| true, || Owner { generation, socket: 0 })?;
        Some(owner.generation)
    }

    #[test]
    fn a_full_table_keeps_its_peers_and_has_room_again_when_one_falls_silent() {
        let peers = Peers::new(2 * SECOND, 2);
        assert_eq!([1, 2, 3].map(|port| hear(&peers, port, 5)), [Some(5), Some(5), None]);
        for _ in 0..2 {
            peers.age_by(SECOND, |_| true);
            assert_eq!([1, 3].map(|port| hear(&peers, port, 6)), [Some(5), None]);
        }
        peers.age_by(SECOND, |_| true);
        assert_eq!([1, 3, 2].map(|port| hear(&peers, port, 6)), [Some(5), Some(6), None]);
    }

    #[test]
    fn a_peer_whose_datagrams_pass_elsewhere_is_not_forgotten() {
        let peers = Peers::new(SECOND, 10);
        hear(&peers, 1, 5);
        hear(&peers, 2, 6);
        for _ in 0..3 {
            peers.age_by(SECOND, |owner| owner.generation == 6);
        }
        assert!(peers.has_any_of(5));
        assert!(!peers.has_any_of(6));
    }

    #[test]
    fn the_second_list_has_only_the_peers_that_came_after_the_first() {
        let peers = Peers::new(SECOND, 10);
        hear(&peers, 1, 5);
        assert_eq!(peers.list(Listing::All).len(), 1);
        hear(&peers, 1, 5);
        hear(&peers, 2, 5);
        let late: Vec<_> = peers.list(Listing::SinceLast).iter().map(|p| p.flow.port).collect();
        assert_eq!(late, [2]);
        assert_eq!(peers.list(Listing::All).len(), 2);
    }
}
