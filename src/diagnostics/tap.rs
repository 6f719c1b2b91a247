//! Copying packets for those who listen, with no lock, allocation or system call.
//!
//! Each listener has chunks of memory that go round between two queues. A socket takes a free one, writes
//! records into it, and queues it as full. If none is free, it only counts.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Duration, SystemTime};

use crossbeam_queue::ArrayQueue;

use crate::umem::Iter;

pub(crate) const MOST_LISTENERS: usize = 4;
const CHUNKS: usize = 1024;
pub(crate) const CHUNK_BYTES: usize = 16 << 10;

/// Which way packets pass a socket.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum TrafficDirection {
    Incoming,
    Outgoing,
}

/// What comes before the bytes of each packet.
#[derive(Clone, Copy, Debug)]
pub(crate) struct TapRecord {
    /// Since the Unix epoch.
    pub(crate) time: Duration,
    /// The packet's whole length.
    pub(crate) len: u32,
    /// How many of the packet's bytes follow.
    pub(crate) kept: u16,
    pub(crate) queue: u16,
    pub(crate) is_outgoing: bool,
}

impl TapRecord {
    const BYTES: usize = 17;

    /// Other processes read this, so it changes only with the channel's version.
    fn write(&self, to: &mut Vec<u8>) {
        to.extend_from_slice(&(self.time.as_nanos() as u64).to_le_bytes());
        to.extend_from_slice(&self.len.to_le_bytes());
        to.extend_from_slice(&self.kept.to_le_bytes());
        to.extend_from_slice(&self.queue.to_le_bytes());
        to.push(self.is_outgoing.into());
    }

    /// Takes a record and its packet off the front of `bytes`, if they are sound.
    pub(crate) fn read<'a>(bytes: &mut &'a [u8]) -> Option<(Self, &'a [u8])> {
        fn take<const LEN: usize>(bytes: &mut &[u8]) -> Option<[u8; LEN]> {
            bytes.split_off(..LEN)?.try_into().ok()
        }
        let record = Self {
            time: Duration::from_nanos(u64::from_le_bytes(take(bytes)?)),
            len: u32::from_le_bytes(take(bytes)?),
            kept: u16::from_le_bytes(take(bytes)?),
            queue: u16::from_le_bytes(take(bytes)?),
            is_outgoing: take(bytes)? != [0],
        };
        let packet = bytes.split_off(..usize::from(record.kept))?;
        if u32::from(record.kept) > record.len {
            return None;
        }
        Some((record, packet))
    }
}

/// One listener's copies.
#[derive(Debug)]
pub(crate) struct Backlog {
    /// Whether a listener has it. One that is not taken goes to the next listener.
    is_taken: AtomicBool,
    /// Whether sockets write to it. Its listener can still have it afterwards.
    is_open: AtomicBool,
    /// Empty chunks, each with room for [`CHUNK_BYTES`], so that writing to one never allocates.
    free: ArrayQueue<Vec<u8>>,
    /// Twice as large as it need be, so that a push never waits for a pop that is under way.
    full: ArrayQueue<Vec<u8>>,
    /// Packets that found no chunk.
    pub(crate) lost: AtomicU64,
}

/// Shared by the sockets of a port.
#[derive(Debug, Default)]
pub(crate) struct Tap([OnceLock<Backlog>; MOST_LISTENERS]);

impl Tap {
    /// A backlog that gets copies until it is [closed](Backlog::close). Calls must not overlap.
    pub(crate) fn open(&self) -> Option<&Backlog> {
        let mut backlogs = self.0.iter().map(|place| place.get_or_init(Backlog::new));
        let backlog = backlogs.find(|backlog| !backlog.is_taken.load(Ordering::Relaxed))?;
        // A socket may have queued a last chunk after the previous listener left.
        backlog.close();
        for _ in 0..CHUNKS {
            // Written once, so that no socket meets a page fault.
            backlog.give_back(vec![1; CHUNK_BYTES]);
        }
        backlog.lost.store(0, Ordering::Relaxed);
        backlog.is_taken.store(true, Ordering::Relaxed);
        backlog.is_open.store(true, Ordering::Release);
        Some(backlog)
    }

    fn open_backlogs(&self) -> impl Iterator<Item = &Backlog> {
        self.0.iter().filter_map(OnceLock::get).filter(|backlog| backlog.is_open())
    }

    pub(crate) fn has_listener(&self) -> bool {
        self.open_backlogs().next().is_some()
    }

    /// Gives each listener a copy of the packets. `packets` starts over for each of them.
    pub(crate) fn copy<'a, P>(
        &self,
        queue: u32,
        direction: TrafficDirection,
        packets: impl Fn() -> P,
    ) where
        P: Iterator<Item = Iter<'a>>,
    {
        let time = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let is_outgoing = direction == TrafficDirection::Outgoing;
        let blank = TapRecord { time, len: 0, kept: 0, queue: queue as u16, is_outgoing };
        for backlog in self.open_backlogs() {
            backlog.write(blank, packets());
        }
    }
}

impl Backlog {
    fn new() -> Self {
        Self {
            is_taken: false.into(),
            is_open: false.into(),
            free: ArrayQueue::new(CHUNKS),
            full: ArrayQueue::new(2 * CHUNKS),
            lost: 0.into(),
        }
    }

    fn take_free_chunk(&self) -> Option<Vec<u8>> {
        // The last free one may be half pushed, and popping it would wait for the listener's thread.
        if self.free.len() > 1 { self.free.pop() } else { None }
    }

    fn is_open(&self) -> bool {
        self.is_open.load(Ordering::Acquire)
    }

    fn write<'a>(&self, blank: TapRecord, mut packets: impl Iterator<Item = Iter<'a>>) {
        let mut chunk: Option<Vec<u8>> = None;
        while let Some(pieces) = packets.next() {
            let len: usize = pieces.clone().map(<[u8]>::len).sum();
            // A packet that is longer than a chunk is cut short.
            let kept = len.min(CHUNK_BYTES - TapRecord::BYTES);
            let needed = TapRecord::BYTES + kept;
            if let Some(full) = chunk.take_if(|chunk| chunk.len() + needed > CHUNK_BYTES) {
                let _ = self.full.push(full);
            }
            if chunk.is_none() {
                chunk = self.take_free_chunk();
            }
            let Some(chunk) = &mut chunk else {
                self.lost.fetch_add(1 + packets.count() as u64, Ordering::Relaxed);
                return;
            };
            TapRecord { len: len as u32, kept: kept as u16, ..blank }.write(chunk);
            let mut left = kept;
            for piece in pieces {
                chunk.extend_from_slice(&piece[..piece.len().min(left)]);
                left = left.saturating_sub(piece.len());
            }
        }
        if let Some(chunk) = chunk {
            let _ = self.full.push(chunk);
        }
    }

    /// Appends the records of the oldest full chunk to `to`. False if there is none.
    pub(crate) fn read(&self, to: &mut Vec<u8>) -> bool {
        let Some(chunk) = self.full.pop() else { return false };
        to.extend_from_slice(&chunk);
        self.give_back(chunk);
        true
    }

    fn give_back(&self, mut chunk: Vec<u8>) {
        chunk.clear();
        let _ = self.free.push(chunk);
    }

    /// Takes no further copies, and keeps those that it has.
    pub(crate) fn stop(&self) {
        self.is_open.store(false, Ordering::Relaxed);
    }

    /// Frees the chunks. One that a socket has just now is freed by the next call.
    pub(crate) fn close(&self) {
        self.stop();
        self.is_taken.store(false, Ordering::Relaxed);
        while let Some(chunk) = self.free.pop().or_else(|| self.full.pop()) {
            drop(chunk);
        }
    }
}
