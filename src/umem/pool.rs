//! The free frames of a UMEM.
//!
//! Frames travel in chains, linked through a table beside the UMEM. Giving or taking a chain is
//! one queue operation whatever its length, so nothing is atomic per frame and nothing allocates.

use std::sync::atomic::Ordering;

use super::{ArrayQueue, AtomicU32, AtomicUsize};

/// Some free frames, owned by whoever holds this.
#[derive(Debug, Default)]
pub(crate) struct Chain {
    /// The index of the first frame. It means nothing while `len` is 0.
    head: u32,
    /// Following [`Pool::links`] from `head` visits this many different frames, and no other chain or
    /// owner has any of them. The last frame's link is stale, so only this count ends the chain.
    len: u32,
}

impl Chain {
    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.len as usize
    }
}

/// Frames are named by their index. Any thread may give and take them.
pub(crate) struct Pool {
    /// For each chained frame, the one after it. Only a frame's owner touches its link, and passing
    /// through `chains` orders one owner's accesses before the next's, so they are all relaxed.
    links: Box<[AtomicU32]>,
    /// The frames that the pool owns. No chain here is empty, and there is a slot for every frame, so a
    /// push always finds room.
    chains: ArrayQueue<Chain>,
    /// At least 1. No chain is longer, which bounds what a batch can keep in reserve.
    longest_chain: u32,
    /// Never less than the frames in `chains`, and equal to it at rest: it grows before a push, and
    /// shrinks after a pop. Who owns a frame never depends on it.
    free: AtomicUsize,
}

impl Pool {
    /// A pool of the frames `0..frames`.
    pub(crate) fn new(frames: u32, longest_chain: u32) -> Self {
        let pool = Self {
            links: (0..frames).map(|_| AtomicU32::new(0)).collect(),
            chains: ArrayQueue::new(frames as usize),
            longest_chain,
            free: AtomicUsize::new(0),
        };
        // Frames come out in the order of their addresses, which the CPU's own prefetcher can follow. A
        // chain gives its frames in the reverse of the order that they were put in.
        for first in (0..frames).step_by(longest_chain as usize) {
            pool.put((first..frames.min(first.saturating_add(longest_chain))).rev());
        }
        pool
    }

    #[inline]
    pub(crate) fn free(&self) -> usize {
        self.free.load(Ordering::Relaxed)
    }

    /// Adds frames that the caller owns.
    #[inline]
    pub(crate) fn put(&self, frames: impl Iterator<Item = u32>) {
        let mut chain = Chain::default();
        for frame in frames {
            self.links[frame as usize].store(chain.head, Ordering::Relaxed);
            chain = Chain { head: frame, len: chain.len + 1 };
            if chain.len == self.longest_chain {
                self.put_chain(&mut chain);
            }
        }
        self.put_chain(&mut chain);
    }

    /// Adds what is left of `chain`, and leaves it empty.
    #[inline]
    pub(crate) fn put_chain(&self, chain: &mut Chain) {
        if chain.len > 0 {
            self.push(std::mem::take(chain));
        }
    }

    fn push(&self, chain: Chain) {
        self.free.fetch_add(chain.len(), Ordering::Relaxed);
        // Cannot fail: no chain is empty, and the queue has a slot for every frame.
        let _ = self.chains.push(chain);
    }

    /// Gives an empty `chain` more frames if there are any, and says how many it has.
    #[inline]
    pub(crate) fn replenish(&self, chain: &mut Chain) -> usize {
        if chain.len == 0
            && let Some(next) = self.chains.pop()
        {
            self.free.fetch_sub(next.len(), Ordering::Relaxed);
            *chain = next;
        }
        chain.len()
    }

    /// Takes the first frame of `chain`.
    #[inline]
    pub(crate) fn unlink(&self, chain: &mut Chain) -> Option<u32> {
        let frame = chain.head;
        chain.len = chain.len.checked_sub(1)?;
        chain.head = self.links[frame as usize].load(Ordering::Relaxed);
        Some(frame)
    }

    /// Takes frames until there are no more, or it has `max`. This allocates.
    pub(crate) fn take_up_to(&self, max: usize) -> Vec<u32> {
        let mut chain = Chain::default();
        let mut taken = Vec::new();
        while taken.len() < max {
            self.replenish(&mut chain);
            let Some(frame) = self.unlink(&mut chain) else { break };
            taken.push(frame);
        }
        self.put_chain(&mut chain);
        taken
    }
}
