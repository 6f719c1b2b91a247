//! Choosing, by something in a datagram, which of an endpoint's sockets gets it, or which older process.
//!
//! Whoever reads a ring or the kernel socket asks for each datagram. An endpoint that goes by queues alone has
//! no `Demux`. `connection_id` and `peers` are the two ways to tell whose a datagram is. `older` forwards
//! to a process that drains, in the format of `record`.

mod connection_id;
mod older;
mod peers;
mod record;
mod steer_by;
mod take_over;

use std::hash::BuildHasher;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::{fmt, io, ptr};

use foldhash::quality::RandomState;

pub(in crate::net) use self::connection_id::CONNECTION_ID_LEN;
use self::connection_id::{ConnectionIds, Owner};
pub use self::older::DrainingProcess;
use self::older::Older;
pub(super) use self::peers::Listing;
use self::peers::Peers;
pub use self::steer_by::SteerBy;
use super::addressing::{Arrival, Mapped};
use super::config::UdpConfig;
use super::counters::{SocketCounts, count};
use super::endpoint::SocketState;
use crate::ipc::generations::{Flow, Generations, Secret};
use crate::lock::Lock;
use crate::sys::random;

/// How many datagrams may go to [everyone](Recipient::Everyone) between two looks of the maintenance thread.
/// Junk looks just like them.
const MOST_FOR_EVERYONE: u32 = 256;

pub(super) struct Demux {
    steer_by: SteerBy,
    sockets: Vec<Arc<SocketState>>,
    /// For each socket.
    is_open: Box<[AtomicBool]>,
    /// Spreads flows over the sockets.
    hasher: RandomState,
    /// That of this process. No older process that lives has the same.
    generation: u8,
    pub(super) secret: Secret,
    ids: ConnectionIds,
    peers: Option<Peers>,
    /// Oldest first.
    older: Vec<Older>,
    /// Whether there may be a generation that this process knows nothing of.
    has_successor: AtomicBool,
    /// Whether this process has ended while an older one lived.
    has_left_older: AtomicBool,
    left_for_everyone: AtomicU32,
    /// Held while the kernel socket is read, so that two readers cannot reorder a flow.
    pub(super) kernel_turn: Lock<()>,
}

/// The way that a datagram has come.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Origin {
    /// The queue with this number, among so many.
    Queue {
        number: usize,
        among: usize,
    },
    KernelSocket,
    /// From a newer process. It goes no further.
    Forwarded,
}

#[derive(Clone, Copy)]
pub(super) enum Recipient<'a> {
    Socket(&'a SocketState),
    Older(&'a Older),
    /// It may be a peer's stateless reset, which only the endpoint that has the connection can recognise.
    Everyone,
    Nobody,
}

#[inline]
pub(super) fn flow_of(source: Mapped, port: u16, local_port: u16) -> Flow {
    Flow { address: source.0.to_be_bytes(), port, local_port }
}

impl Demux {
    pub(super) fn new(
        config: &UdpConfig,
        sockets: &[Arc<SocketState>],
        inherited: Option<Generations>,
    ) -> io::Result<Self> {
        let (secret, older, peers) = match (inherited, &config.secret) {
            (Some(Generations { secret, older, peers }), _) => (secret, older, peers),
            (None, Some(secret)) => (secret.clone(), Vec::new(), Vec::new()),
            (None, None) => (Secret(random::bytes()?), Vec::new(), Vec::new()),
        };
        // A number may be used again: an id that is left of its last user meets no connection either way.
        let mut generation = older.last().map_or(0, |newest| newest.number);
        while older.iter().any(|other| other.number == generation) {
            generation = generation.wrapping_add(1);
        }
        let demux = Self {
            steer_by: config.steer_by.clone(),
            sockets: sockets.to_vec(),
            is_open: sockets.iter().map(|_| AtomicBool::new(true)).collect(),
            hasher: RandomState::default(),
            generation,
            ids: ConnectionIds::new(&secret)?,
            secret,
            peers: config.peer_idle_time.map(|idle| Peers::new(idle, config.most_peers)),
            older: older.into_iter().map(Older::new).collect(),
            has_successor: AtomicBool::new(false),
            has_left_older: AtomicBool::new(false),
            left_for_everyone: AtomicU32::new(MOST_FOR_EVERYONE),
            kernel_turn: Lock::default(),
        };
        demux.inherit_peers(&peers);
        Ok(demux)
    }

    /// The first socket counts what belongs to none of them.
    fn counts(&self) -> &SocketCounts {
        &self.sockets[0].counts
    }

    /// A short cut for [`choose`](Self::choose), where a field of the payload decides alone.
    #[inline(always)]
    pub(super) fn named_socket(&self, payload: &[u8]) -> Option<&SocketState> {
        let (SteerBy::Payload(bytes), None) = (&self.steer_by, &self.peers) else { return None };
        let index = self.index_of(big_endian(payload.get(bytes.clone())?));
        if self.is_open[index].load(Relaxed) { Some(&self.sockets[index]) } else { None }
    }

    #[inline]
    pub(super) fn choose(&self, payload: &[u8], flow: Flow, origin: Origin) -> Recipient<'_> {
        let named = match &self.steer_by {
            SteerBy::Queue => None,
            SteerBy::Peer => Some(self.hasher.hash_one(flow)),
            SteerBy::Payload(bytes) => payload.get(bytes.clone()).map(big_endian),
            SteerBy::QuicConnectionId => return self.choose_by_id(payload, flow, origin),
        };
        let fresh = || named.unwrap_or_else(|| self.spread(flow, origin));
        let Some(peers) = &self.peers else { return self.socket(fresh()) };

        let stays = |owner: Owner| {
            owner.generation == self.generation || self.older(owner.generation, origin).is_some()
        };
        let newcomer = || self.own_socket(self.index_of(fresh()));
        let Some(owner) = peers.hear(flow, stays, newcomer) else {
            count(&self.counts().from_unkept_peers, 1);
            return self.socket(fresh());
        };
        match self.older(owner.generation, origin) {
            Some(older) => Recipient::Older(older),
            // A peer keeps its socket when there is no queue to go by any more.
            None => self.socket(named.unwrap_or(owner.socket.into())),
        }
    }

    #[inline]
    fn choose_by_id(&self, packet: &[u8], flow: Flow, origin: Origin) -> Recipient<'_> {
        let is_alone = self.sockets.len() == 1 && self.older.is_empty();
        if is_alone && !self.has_successor.load(Relaxed) {
            return self.socket(0);
        }
        match connection_id::destination_of(packet).and_then(|id| self.ids.owner_of(id)) {
            Some(owner) if owner.generation == self.generation => {
                return self.socket(owner.socket.into());
            }
            Some(owner) => {
                if let Some(older) = self.older(owner.generation, origin) {
                    return Recipient::Older(older);
                }
                // An endpoint would answer with a stateless reset, and the connection may live.
                if self.has_successor.load(Relaxed) {
                    return Recipient::Nobody;
                }
            }
            None if connection_id::may_be_reset(packet) => {
                let one_less = |left: u32| left.checked_sub(1);
                if self.left_for_everyone.fetch_update(Relaxed, Relaxed, one_less).is_ok() {
                    return Recipient::Everyone;
                }
            }
            None => {}
        }
        self.socket(self.spread(flow, origin))
    }

    /// The number of the socket for a datagram that names none. A flow always gets the same on one path.
    #[inline]
    fn spread(&self, flow: Flow, origin: Origin) -> u64 {
        match origin {
            Origin::Queue { number, among } if among % self.sockets.len() == 0 => number as u64,
            _ => self.hasher.hash_one(flow),
        }
    }

    #[inline]
    fn index_of(&self, number: u64) -> usize {
        let count = self.sockets.len() as u64;
        // A division takes long, and a connection id has the index itself.
        (if number < count { number } else { number % count }) as usize
    }

    /// The datagrams of a socket that has closed go to the next.
    #[inline]
    fn socket(&self, number: u64) -> Recipient<'_> {
        let first = self.index_of(number);
        for index in (first..self.sockets.len()).chain(0..first) {
            if self.is_open[index].load(Relaxed) {
                return Recipient::Socket(&self.sockets[index]);
            }
        }
        Recipient::Socket(&self.sockets[first])
    }

    fn own_socket(&self, index: usize) -> Owner {
        Owner { generation: self.generation, socket: index as u16 }
    }

    /// The older process to forward to, if it lives.
    #[inline]
    fn older(&self, generation: u8, origin: Origin) -> Option<&Older> {
        if origin == Origin::Forwarded || generation == self.generation {
            return None;
        }
        self.older.iter().find(|older| older.generation == generation && older.is_living())
    }

    /// Gives a copy of a datagram to its recipient, and says whether that is `reader`. The reader takes it whatever
    /// its limit is. The caller holds no inbox, and [flushes](Self::flush) after its batch.
    pub(super) fn deliver(
        &self,
        payload: &[u8],
        arrival: &Arrival,
        origin: Origin,
        reader: Option<&SocketState>,
    ) -> bool {
        let Arrival { source, destination, .. } = arrival;
        // All the sockets have the same ban list.
        if self.sockets[0].refuses(|| source.ip()) {
            return false;
        }
        let flow = flow_of(Mapped::of(source.ip()), source.port(), destination.port());
        let recipient = self.choose(payload, flow, origin);
        if let (Recipient::Socket(socket), Some(reader)) = (recipient, reader)
            && ptr::eq(socket, reader)
        {
            *socket.inbox.lock().push(payload, true) = *arrival;
            return true;
        }
        self.deliver_to(recipient, payload, arrival, origin);
        false
    }

    /// As [`deliver`](Self::deliver), for a datagram whose recipient has been chosen.
    pub(super) fn deliver_to(
        &self,
        recipient: Recipient<'_>,
        payload: &[u8],
        arrival: &Arrival,
        origin: Origin,
    ) {
        let give = |socket: &SocketState| {
            let mut inbox = socket.inbox.lock();
            if inbox.admits(payload) {
                *inbox.push(payload, !matches!(origin, Origin::Queue { .. })) = *arrival;
            } else {
                count(&socket.counts.overflowed, 1);
            }
        };
        match recipient {
            Recipient::Socket(socket) => give(socket),
            Recipient::Older(older) => older.push(self, payload, arrival),
            Recipient::Nobody => count(&self.counts().not_forwarded, 1),
            Recipient::Everyone => {
                for (socket, is_open) in self.sockets.iter().zip(&self.is_open) {
                    if is_open.load(Relaxed) {
                        give(socket);
                    }
                }
                for older in &self.older {
                    if origin != Origin::Forwarded && older.is_living() {
                        older.push(self, payload, arrival);
                    }
                }
            }
        }
    }

    /// Sends what has gathered for older processes.
    pub(super) fn flush(&self) {
        for older in &self.older {
            older.flush(self);
        }
    }

    /// Gives the datagrams of one message to the sockets of this process.
    pub(super) fn deliver_forwarded(&self, mut records: &[u8]) {
        while let Some((payload, arrival)) = record::take(&mut records) {
            self.deliver(payload, &arrival, Origin::Forwarded, None);
        }
    }

    /// `None` unless it steers by those.
    pub(super) fn new_connection_id(&self, socket: usize) -> Option<[u8; CONNECTION_ID_LEN]> {
        if self.steer_by != SteerBy::QuicConnectionId {
            return None;
        }
        Some(self.ids.issue(self.own_socket(socket)))
    }

    #[cfg(feature = "quinn-0_11")]
    pub(super) fn knows_connection_id(&self, id: &[u8]) -> bool {
        id.try_into().is_ok_and(|id| self.ids.owner_of(id).is_some())
    }

    pub(super) fn close_socket(&self, index: usize) {
        self.is_open[index].store(false, Relaxed);
    }

    /// For the maintenance thread. While another process receives for the address, this one cannot tell whether the
    /// peers of older processes are silent.
    pub(super) fn maintain(&self, receives_for_all: bool) {
        self.left_for_everyone.store(MOST_FOR_EVERYONE, Relaxed);
        for older in &self.older {
            older.look();
        }
        if let Some(peers) = &self.peers {
            peers.sweep(|owner| receives_for_all || owner.generation == self.generation);
        }
    }
}

#[inline]
fn big_endian(bytes: &[u8]) -> u64 {
    let mut number = 0;
    for &byte in bytes {
        number = number << 8 | u64::from(byte);
    }
    number
}

impl fmt::Debug for Demux {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut demux = f.debug_struct("Demux");
        demux.field("steer_by", &self.steer_by).field("generation", &self.generation);
        demux.finish_non_exhaustive()
    }
}
