//! A listener's connection to one process that offers its packets.

use std::time::{Duration, Instant, SystemTime};

use nix::unistd::geteuid;

use crate::diagnostics::tap::TapRecord;
use crate::ipc::channel::{Fault, MessageKind, Peer, Standing};

/// A copy of one packet.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Copied<'a> {
    /// When the process took its batch from the RX ring, or put it in the TX ring.
    pub time: SystemTime,
    /// The queue of the interface, or of the bond's member.
    pub queue: u32,
    /// Whether the process sent it.
    pub is_outgoing: bool,
    /// The packet's length.
    pub len: usize,
    /// Its bytes from the Ethernet header on, up to 16,367.
    pub bytes: &'a [u8],
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Stage {
    /// The process has not spoken yet.
    Connected,
    /// It is one to listen to, and may not be copying yet.
    Greeted,
    Copying,
}

#[derive(Debug)]
pub(super) struct Connection {
    pub(super) peer: Peer,
    pub(super) stage: Stage,
    pub(super) opened: Instant,
    /// How many copies the process has said are lost.
    pub(super) lost: u64,
    standing: Standing,
}

impl Connection {
    pub(super) fn new(peer: Peer) -> Self {
        let is_own = peer.user == geteuid().as_raw();
        let standing = if is_own { Standing::OwnUser } else { Standing::Stranger };
        Self { peer, stage: Stage::Connected, opened: Instant::now(), lost: 0, standing }
    }

    /// Whether it leads to another user, who may have no packets at all.
    pub(super) fn is_unproven(&self) -> bool {
        self.stage == Stage::Connected && self.standing == Standing::Stranger
    }

    /// Takes the next step, which reads at most one message, and says how many copies `each` was shown.
    pub(super) fn read(
        &mut self,
        timeout: Duration,
        each: &mut impl FnMut(Copied<'_>),
    ) -> Result<usize, Fault> {
        if self.stage == Stage::Connected {
            self.peer.greet(self.standing, timeout)?;
            self.stage = Stage::Greeted;
            return Ok(0);
        }
        let body = self.peer.expect(MessageKind::Copies, timeout)?;
        let (lost, mut records) = body.split_first_chunk().ok_or(Fault::Garbled)?;
        let lost = u64::from_le_bytes(*lost);
        if lost < self.lost {
            return Err(Fault::Garbled);
        }
        self.lost = lost;
        self.stage = Stage::Copying;
        let mut count = 0;
        while !records.is_empty() {
            let (record, bytes) = TapRecord::read(&mut records).ok_or(Fault::Garbled)?;
            each(Copied {
                time: SystemTime::UNIX_EPOCH + record.time,
                queue: record.queue.into(),
                is_outgoing: record.is_outgoing,
                len: record.len as usize,
                bytes,
            });
            count += 1;
        }
        Ok(count)
    }
}
