//! The part of a take-over, from version 2 on, in which the new process learns of the older ones that are to go
//! on serving. Each process that serves an address is a *generation*.
//!
//! | From | Message | Meaning |
//! |---|---|---|
//! | new | `Join` | how it tells whose a datagram is; this comes before `Release` |
//! | old | `Generations` | their secret, and the number and process id of each; empty if the old one will just end |
//! | old | descriptors | a [`Sender`] for each |
//! | old | `Peers`, until an empty one | which generation has each peer |
//! | old | the same again | after `Commit`, once it has stopped reading: the peers that have come since |

use std::fmt;
use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use super::channel::{Fault, MOST_BYTES, MessageKind, Peer};
use super::forwarding::Sender;
use super::take_over::{NewProcess, OldProcess, RELEASE_WAIT};

/// How many processes may drain at once.
pub(crate) const MOST_DRAINING: usize = 32;
pub(crate) const MOST_PEERS: usize = 1 << 24;
/// The new process's first call waits for this at most.
const LATE_PEERS_WAIT: Duration = Duration::from_secs(1);
const GENERATION_LEN: usize = 5;
const PEER_LEN: usize = 21;

/// How a process tells which generation a datagram is for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum DrainBy {
    ConnectionId = 1,
    Peer = 2,
}

/// Random bytes that the generations of one address share, and make their keys from.
#[derive(Clone)]
pub(crate) struct Secret(pub(crate) [u8; Self::LEN]);

#[derive(Debug)]
pub(crate) struct Generation<S = Sender> {
    pub(crate) number: u8,
    pub(crate) process: u32,
    pub(crate) sender: S,
}

/// Who has sent a datagram, and to which of a socket's ports.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub(crate) struct Flow {
    /// With IPv4 mapped.
    pub(crate) address: [u8; 16],
    pub(crate) port: u16,
    pub(crate) local_port: u16,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct KnownPeer {
    pub(crate) flow: Flow,
    pub(crate) generation: u8,
}

/// What a new process inherits from those that go on serving.
#[derive(Debug)]
pub(crate) struct Generations {
    pub(crate) secret: Secret,
    /// Oldest first. There is at least one.
    pub(crate) older: Vec<Generation>,
    pub(crate) peers: Vec<KnownPeer>,
}

impl Secret {
    pub(crate) const LEN: usize = 48;
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret")
    }
}

impl OldProcess {
    /// `None` if the old process is not going to drain.
    pub(crate) fn join(
        &self,
        drain_by: DrainBy,
        deadline: Instant,
    ) -> Result<Option<Generations>, Fault> {
        let old = &self.0;
        if old.version < 2 {
            return Ok(None);
        }
        old.send(MessageKind::Join, &[drain_by as u8])?;
        let left = deadline.saturating_duration_since(Instant::now());
        let body = old.expect(MessageKind::Generations, left)?;
        if body.is_empty() {
            return Ok(None);
        }
        let (&secret, list) = body.split_first_chunk().ok_or(Fault::Garbled)?;
        let (entries @ [[_, oldest @ ..], ..], []) = list.as_chunks::<GENERATION_LEN>() else {
            return Err(Fault::Garbled);
        };
        if entries.len() > MOST_DRAINING {
            let oldest = u32::from_le_bytes(*oldest);
            return Err(Fault::TooManyDraining { most: MOST_DRAINING, oldest });
        }
        let descriptors = old.expect_descriptors(entries.len(), deadline)?;
        if descriptors.len() != entries.len() {
            return Err(Fault::Garbled);
        }
        let mut older = Vec::new();
        for (&[number, process @ ..], descriptor) in entries.iter().zip(descriptors) {
            let sender = Sender::received(descriptor).ok_or(Fault::Garbled)?;
            older.push(Generation { number, process: u32::from_le_bytes(process), sender });
        }
        let mut peers = Vec::new();
        expect_peers(old, deadline, &mut peers)?;
        Ok(Some(Generations { secret: Secret(secret), older, peers }))
    }

    /// As [`commit`](Self::commit), for an old process that drains. It gives the peers that have come since
    /// [`join`](Self::join), as far as the old process names them before it ends or stalls.
    pub(crate) fn commit_and_hear_peers(self) -> Vec<KnownPeer> {
        let sent = self.0.send(MessageKind::Commit, &[]);
        let deadline = Instant::now() + LATE_PEERS_WAIT;
        let mut peers = Vec::new();
        let _ = sent.and_then(|()| expect_peers(&self.0, deadline, &mut peers));
        peers
    }
}

impl NewProcess<'_> {
    /// Waits for the new process to speak. If it joins, this gives the number of its [`DrainBy`].
    pub(crate) fn await_join(&self) -> Result<Option<u8>, Fault> {
        if !self.0.is_next(MessageKind::Join, RELEASE_WAIT)? {
            return Ok(None);
        }
        let body = self.0.expect(MessageKind::Join, Duration::ZERO)?;
        Ok(Some(*body.first().ok_or(Fault::Garbled)?))
    }

    /// As [`await_request`](Self::await_request), with no limit. A new process that found the connection closed
    /// would take this one for dead, and reset its connections.
    pub(crate) fn await_request_after_join(&self) -> Result<(), Fault> {
        self.0.expect(MessageKind::Release, Duration::MAX).map(drop)
    }

    pub(crate) fn decline_join(&self) -> Result<(), Fault> {
        self.0.send(MessageKind::Generations, &[])
    }

    /// The peers come next.
    pub(crate) fn send_generations(
        &self,
        secret: &Secret,
        generations: &[Generation<OwnedFd>],
    ) -> Result<(), Fault> {
        let new = self.0;
        let mut body = secret.0.to_vec();
        let mut senders = Vec::new();
        for generation in generations {
            body.push(generation.number);
            body.extend(generation.process.to_le_bytes());
            senders.push(generation.sender.as_fd());
        }
        new.send(MessageKind::Generations, &body)?;
        new.send_descriptors(&senders)
    }

    pub(crate) fn send_peers(&self, peers: &[KnownPeer]) -> Result<(), Fault> {
        let new = self.0;
        for some in peers.chunks(MOST_BYTES / PEER_LEN) {
            let mut body = Vec::new();
            for KnownPeer { flow, generation } in some {
                body.extend(flow.address);
                body.extend(flow.port.to_le_bytes());
                body.extend(flow.local_port.to_le_bytes());
                body.push(*generation);
            }
            new.send(MessageKind::Peers, &body)?;
        }
        new.send(MessageKind::Peers, &[])
    }
}

fn expect_peers(old: &Peer, deadline: Instant, peers: &mut Vec<KnownPeer>) -> Result<(), Fault> {
    loop {
        let left = deadline.saturating_duration_since(Instant::now());
        let body = old.expect(MessageKind::Peers, left)?;
        let (entries, []) = body.as_chunks::<PEER_LEN>() else { return Err(Fault::Garbled) };
        if entries.is_empty() {
            return Ok(());
        }
        if peers.len() + entries.len() > MOST_PEERS {
            return Err(Fault::Garbled);
        }
        for &[address @ .., port_low, port_high, local_low, local_high, generation] in entries {
            let port = u16::from_le_bytes([port_low, port_high]);
            let local_port = u16::from_le_bytes([local_low, local_high]);
            peers.push(KnownPeer { flow: Flow { address, port, local_port }, generation });
        }
    }
}
