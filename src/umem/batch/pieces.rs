//! Batches of packets that may span several frames.
//!
//! A *piece* is the part of a packet in one frame, and has one descriptor. All of a packet's
//! descriptors but the last have `XDP_PKT_CONTD`. A batch holds whole packets only, so its last
//! descriptor never has that option.

use std::iter;
use std::ops::Range;

use crate::error::Result;
use crate::sys::abi::{Desc, XDP_PKT_CONTD};
use crate::umem::{Batch, Framing, Iter, IterMut, MultiBuffer};

/// Whether `desc` ends its packet.
#[inline]
pub(super) fn is_last(desc: &Desc) -> bool {
    desc.options & XDP_PKT_CONTD == 0
}

impl<F: Framing> Batch<F> {
    /// Each packet in order, as an iterator over the bytes of its pieces. This is for code that is
    /// generic over [`Framing`]: with [`SingleBuffer`](crate::umem::SingleBuffer) every packet has one.
    ///
    /// ```
    /// use xskit::umem::Framing;
    /// use xskit::Batch;
    ///
    /// fn lengths<F: Framing>(batch: &Batch<F>) -> Vec<usize> {
    ///     batch.packets().map(|pieces| pieces.map(<[u8]>::len).sum()).collect()
    /// }
    ///
    /// let mut batch = xskit::Umem::builder().frames(64).build_multi_buffer()?.batch(8);
    /// batch.push(&[0; 9000])?;
    /// batch.push(&[0; 60])?;
    /// assert_eq!(lengths(&batch), [9000, 60]);
    /// # Ok::<(), xskit::Error>(())
    /// ```
    #[inline]
    pub fn packets(&self) -> impl Iterator<Item = Iter<'_>> {
        let base = self.base();
        let mut rest = self.descs();
        base.prefetch_first(rest);
        self.descs_by_packet().map(move |descs| {
            base.prefetch_ahead(rest);
            rest = &rest[descs.len()..];
            Iter { descs: descs.iter(), base }
        })
    }

    /// Like [`packets`](Self::packets), with views that can change and resize the pieces.
    ///
    /// ```
    /// use xskit::umem::Framing;
    /// use xskit::{Batch, packet::swap_macs};
    ///
    /// fn turn_around<F: Framing>(batch: &mut Batch<F>) {
    ///     for mut first_piece in batch.packets_mut().filter_map(|mut pieces| pieces.next()) {
    ///         swap_macs(&mut first_piece);
    ///     }
    /// }
    /// # Ok::<(), xskit::Error>(())
    /// ```
    #[inline]
    pub fn packets_mut(&mut self) -> impl Iterator<Item = IterMut<'_>> {
        let base = self.base();
        let region = &*self.region;
        let mut rest = &mut self.descs[..self.len];
        base.prefetch_first(rest);
        iter::from_fn(move || {
            base.prefetch_ahead(rest);
            let last = rest.iter().position(|desc| !F::MULTI || is_last(desc))?;
            let descs = rest.split_off_mut(..=last)?;
            Some(IterMut { descs: descs.iter_mut(), base, region })
        })
    }

    /// The descriptors of each packet. No slice is empty.
    #[inline]
    pub(in crate::umem) fn descs_by_packet(&self) -> impl Iterator<Item = &[Desc]> {
        self.descs().split_inclusive(|desc| !F::MULTI || is_last(desc))
    }

    /// How many packets the first `pieces` descriptors make.
    #[inline]
    pub(crate) fn packets_in(&self, pieces: usize) -> usize {
        if F::MULTI {
            self.descs[..pieces].iter().filter(|desc| is_last(desc)).count()
        } else {
            pieces
        }
    }

    /// The most descriptors, up to `pieces`, that make whole packets.
    #[inline]
    pub(crate) fn whole_packets_within(&self, pieces: usize) -> usize {
        let pieces = pieces.min(self.len);
        if F::MULTI {
            self.descs[..pieces].iter().rposition(is_last).map_or(0, |last| last + 1)
        } else {
            pieces
        }
    }

    /// How many descriptors the first `packets` packets have.
    #[inline]
    pub(in crate::umem) fn pieces_of(&self, packets: usize) -> usize {
        if F::MULTI {
            self.descs().split_inclusive(is_last).take(packets).map(<[Desc]>::len).sum()
        } else {
            packets
        }
    }

    /// Drops the packet whose descriptors are `packet`.
    pub(crate) fn drop_pieces(&mut self, packet: Range<usize>) {
        self.descs[packet.start..self.len].rotate_left(packet.len());
        self.truncate_pieces(self.len - packet.len());
    }

    /// Drops the first `count` packets.
    pub(crate) fn drop_front(&mut self, count: usize) {
        self.drop_pieces(0..self.pieces_of(count));
    }

    /// Keeps the packets for whose first byte `keep` is true.
    pub(crate) fn retain_by_first_byte(&mut self, keep: impl Fn(u8) -> bool) {
        self.retain_packets(|mut pieces| pieces.next().is_some_and(|first| keep(first[0])));
    }

    fn retain_packets(&mut self, mut keep: impl FnMut(IterMut<'_>) -> bool) {
        // The dropped packets gather in `kept..seen`. Rotating keeps each frame in the batch exactly once,
        // in case `keep` panics.
        let mut kept = 0;
        let mut seen = 0;
        self.base().prefetch_first(self.descs());
        while seen < self.len {
            self.base().prefetch_ahead(&self.descs()[seen..]);
            let packet = self.pieces_of_packet_at(seen);
            seen = packet.end;
            if keep(self.view(packet.clone())) {
                self.descs[kept..seen].rotate_right(packet.len());
                kept += packet.len();
            }
        }
        self.truncate_pieces(kept);
    }

    #[inline]
    pub(super) fn view(&mut self, pieces: Range<usize>) -> IterMut<'_> {
        let base = self.base();
        IterMut { descs: self.descs[..self.len][pieces].iter_mut(), base, region: &self.region }
    }

    /// The descriptors of the packet that starts at descriptor `start`.
    #[inline]
    pub(crate) fn pieces_of_packet_at(&self, start: usize) -> Range<usize> {
        let more =
            if F::MULTI { self.descs()[start..].iter().position(is_last).unwrap_or(0) } else { 0 };
        start..start + more + 1
    }
}

/// Here a packet is an iterator over its pieces, of which there is at least one. The capacity counts
/// pieces, and the length counts packets.
///
/// ```
/// let umem = xskit::Umem::builder().frames(64).build_multi_buffer()?;
/// let mut batch = umem.batch(16);
/// batch.push(&[7; 9000])?;
/// let lengths: Vec<usize> = batch.packets().flatten().map(<[u8]>::len).collect();
/// assert_eq!((batch.len(), lengths), (1, vec![3840, 3840, 1320]));
/// # Ok::<(), xskit::Error>(())
/// ```
impl Batch<MultiBuffer> {
    /// Keeps the packets for which `keep` is true, in order, and drops the others.
    ///
    /// If `keep` panics, every packet is still in the batch, whole.
    pub fn retain_mut(&mut self, keep: impl FnMut(IterMut<'_>) -> bool) {
        self.retain_packets(keep);
    }

    /// Moves the packets for which `choose` is true to the end of `other`, without copying, and
    /// says how many. It stops at the first packet that `other` has no room for.
    ///
    /// # Errors
    ///
    /// [`ForeignUmem`](crate::ErrorKind::ForeignUmem) if the batches are of different UMEMs.
    pub fn move_if(
        &mut self,
        other: &mut Self,
        mut choose: impl FnMut(IterMut<'_>) -> bool,
    ) -> Result<usize> {
        other.region.check_same(&self.region)?;
        let mut at = 0;
        let mut moved = 0;
        self.base().prefetch_first(self.descs());
        while at < self.len {
            self.base().prefetch_ahead(&self.descs()[at..]);
            let packet = self.pieces_of_packet_at(at);
            if packet.len() > other.room() {
                break;
            }
            if choose(self.view(packet.clone())) {
                // SAFETY: the frames are of the same UMEM, and this batch gives them up at once.
                unsafe { other.adopt(&self.descs[packet.clone()]) };
                self.descs.copy_within(packet.end..self.len, at);
                self.len -= packet.len();
                moved += 1;
            } else {
                at = packet.end;
            }
        }
        Ok(moved)
    }
}
