//! Putting a traffic's packets in batches, one after another and round again.

use std::fmt;
use std::sync::Arc;

use super::{Entry, PacketList};
use crate::error::Result;
use crate::umem::{Batch, Framing};

/// A position in a [`Traffic`](super::Traffic), which starts again after the last packet. It does not
/// allocate once it is made.
///
/// ```
/// use xskit::{Umem, testing::Traffic};
///
/// let traffic = Traffic::builder().sizes([64, 128]).build()?;
/// let mut cursor = traffic.cursor();
/// let mut batch = Umem::builder().frames(64).build()?.batch(64);
/// batch.alloc_unzeroed(64, traffic.longest())?;
/// cursor.overwrite(&mut batch)?;
/// assert!(batch.iter().eq(traffic.packets().take(64)));
/// # Ok::<(), xskit::Error>(())
/// ```
pub struct TrafficCursor {
    list: Arc<PacketList>,
    position: usize,
    /// How far into a frame there may be bytes other than zero.
    dirty_len: usize,
    /// Whether every frame already holds the only packet.
    has_nothing_to_write: bool,
    buffer: Vec<u8>,
}

impl TrafficCursor {
    pub(super) fn new(list: Arc<PacketList>) -> Self {
        let buffer = Vec::with_capacity(list.longest);
        Self { list, position: 0, dirty_len: usize::MAX, has_nothing_to_write: false, buffer }
    }

    /// Has [`overwrite`](Self::overwrite) write only what can differ between the traffic's packets, so that
    /// their payloads stay out of the cache.
    ///
    /// The UMEM must have the [first packet](super::Traffic::first) as its
    /// [template](crate::umem::UmemBuilder::template), and hold no other packets than this traffic's. Otherwise
    /// the packets keep stray bytes.
    #[must_use]
    pub fn on_own_frames(mut self) -> Self {
        self.dirty_len = self.list.longest_head;
        self.has_nothing_to_write = self.list.entries.len() == 1;
        self
    }

    /// Moves on by `packets`.
    pub fn skip(&mut self, packets: usize) {
        let count = self.list.entries.len();
        self.position = (self.position + packets % count) % count;
    }

    /// The packet at this position. The cursor stays where it is.
    pub fn current(&mut self) -> &[u8] {
        self.list.copy(self.list.entries[self.position], &mut self.buffer);
        &self.buffer
    }

    /// Turns the packets of `batch` into the next packets of the traffic.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::InvalidLength`](crate::ErrorKind::InvalidLength) if one does not fit its frame.
    #[inline]
    pub fn overwrite(&mut self, batch: &mut Batch) -> Result<()> {
        for mut packet in batch {
            let entry = self.advance();
            packet.resize_unzeroed(entry.len as usize)?;
            if self.has_nothing_to_write {
                continue;
            }
            let head = self.list.head(entry);
            let dirty_end = self.dirty_len.min(packet.len());
            packet[..head.len()].copy_from_slice(head);
            packet[head.len()..dirty_end].fill(0);
        }
        Ok(())
    }

    /// Adds the next packet to `batch`, in several frames if the UMEM allows that and it needs them.
    ///
    /// # Errors
    ///
    /// As for [`Batch::push`]. The cursor then stays where it is.
    pub fn push_onto<F: Framing>(&mut self, batch: &mut Batch<F>) -> Result<()> {
        batch.push(self.current())?;
        self.advance();
        Ok(())
    }

    #[inline]
    fn advance(&mut self) -> Entry {
        let entry = self.list.entries[self.position];
        self.position += 1;
        if self.position == self.list.entries.len() {
            self.position = 0;
        }
        entry
    }
}

impl fmt::Debug for TrafficCursor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TrafficCursor").field("position", &self.position).finish_non_exhaustive()
    }
}
