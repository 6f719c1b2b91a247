//! Batches of packets that lie in one frame each.

use super::sort::Gap;
#[cfg(doc)]
use crate::error::ErrorKind;
use crate::error::Result;
use crate::umem::{Batch, Iter, IterMut, Packet};

impl Batch {
    /// The bytes of packet `index`.
    #[inline]
    pub fn get(&self, index: usize) -> Option<&[u8]> {
        // SAFETY: the batch owns the descriptor and keeps its UMEM.
        self.descs().get(index).map(|desc| unsafe { self.base().bytes(desc) })
    }

    /// A view of packet `index` that can change and resize it.
    #[inline]
    pub fn get_mut(&mut self, index: usize) -> Option<Packet<'_>> {
        self.view(0..self.len).nth(index)
    }

    /// The bytes of each packet, in order.
    ///
    /// ```
    /// # let mut batch = xskit::Umem::builder().frames(64).build()?.batch(8);
    /// batch.push(b"one")?;
    /// batch.push(b"three")?;
    /// assert_eq!(batch.iter().map(<[u8]>::len).sum::<usize>(), 8);
    /// # Ok::<(), xskit::Error>(())
    /// ```
    #[inline]
    pub fn iter(&self) -> Iter<'_> {
        self.base().prefetch_first(self.descs());
        Iter { descs: self.descs().iter(), base: self.base() }
    }

    /// A view of each packet, in order, that can change and resize it.
    ///
    /// ```
    /// # let mut batch = xskit::Umem::builder().frames(64).build()?.batch(8);
    /// batch.push(b"ping")?;
    /// for mut packet in batch.iter_mut() {
    ///     packet[1] = b'o';
    /// }
    /// assert_eq!(batch.get(0), Some(&b"pong"[..]));
    /// # Ok::<(), xskit::Error>(())
    /// ```
    #[inline]
    pub fn iter_mut(&mut self) -> IterMut<'_> {
        self.base().prefetch_first(self.descs());
        self.view(0..self.len)
    }

    /// Like [`iter_mut`](Self::iter_mut), for a caller that has brought the packets into the cache itself.
    #[inline]
    #[cfg(feature = "udp")]
    pub(crate) fn iter_without_prefetch(&mut self) -> impl Iterator<Item = Packet<'_>> {
        let base = self.base();
        let region = &*self.region;
        // SAFETY: the batch owns the descriptors and keeps its UMEM.
        self.descs[..self.len]
            .iter_mut()
            .map(move |desc| unsafe { Packet::new(desc, base, region) })
    }

    /// Keeps the packets for which `keep` is true, in order, and drops the others.
    ///
    /// If `keep` panics, every packet is still in the batch, in some order.
    ///
    /// ```
    /// # let mut batch = xskit::Umem::builder().frames(64).build()?.batch(8);
    /// batch.push(b"one")?;
    /// batch.push(b"three")?;
    /// batch.retain_mut(|packet| packet.len() > 3);
    /// assert!(batch.iter().eq([b"three"]));
    /// # Ok::<(), xskit::Error>(())
    /// ```
    #[inline]
    pub fn retain_mut(&mut self, keep: impl FnMut(&mut Packet<'_>) -> bool) {
        let kept = self.partition(keep);
        self.truncate(kept);
    }

    /// Moves the packets for which `choose` is true to the end of `other`, without copying, and
    /// says how many. Both batches keep their order. Once `other` is full, the rest stay here
    /// and `choose` is not called for them.
    ///
    /// If `choose` panics, each packet is in one of the two batches.
    ///
    /// ```
    /// # let umem = xskit::Umem::builder().frames(64).build()?;
    /// let mut batch = umem.batch(8);
    /// let mut short = umem.batch(8);
    /// batch.push(b"one")?;
    /// batch.push(b"three")?;
    /// assert_eq!(batch.move_if(&mut short, |packet| packet.len() <= 3)?, 1);
    /// assert!(short.iter().eq([b"one"]) && batch.iter().eq([b"three"]));
    /// # Ok::<(), xskit::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`ErrorKind::ForeignUmem`] if the batches are of different UMEMs. Nothing moves.
    #[inline]
    pub fn move_if(
        &mut self,
        other: &mut Self,
        mut choose: impl FnMut(&mut Packet<'_>) -> bool,
    ) -> Result<usize> {
        other.region.check_same(&self.region)?;
        let base = self.base();
        base.prefetch_first(self.descs());
        let mut gap = Gap { batch: self, kept: 0, seen: 0 };
        while !other.is_full() {
            base.prefetch_ahead(&gap.batch.descs()[gap.seen..]);
            let Some(mut packet) = gap.batch.get_mut(gap.seen) else { break };
            let chosen = choose(&mut packet);
            let desc = gap.batch.descs[gap.seen];
            if chosen {
                // SAFETY: the frame is of the same UMEM, and the gap now grows over it, so this
                // batch no longer owns it.
                unsafe { other.adopt(&[desc]) };
            } else {
                gap.batch.descs[gap.kept] = desc;
                gap.kept += 1;
            }
            gap.seen += 1;
        }
        Ok(gap.seen - gap.kept)
    }

    /// Brings the packets for which `first` is true to the front, in order, and counts them.
    /// Swapping keeps every frame in the batch exactly once at each step.
    #[inline]
    fn partition(&mut self, mut first: impl FnMut(&mut Packet<'_>) -> bool) -> usize {
        let base = self.base();
        let region = &*self.region;
        let descs = &mut self.descs[..self.len];
        let mut count = 0;
        base.prefetch_first(descs);
        for index in 0..descs.len() {
            base.prefetch_ahead(&descs[index..]);
            // SAFETY: the batch owns the descriptor and keeps its UMEM.
            let mut packet = unsafe { Packet::new(&mut descs[index], base, region) };
            if first(&mut packet) {
                if count != index {
                    descs.swap(count, index);
                }
                count += 1;
            }
        }
        count
    }
}

impl<'a> IntoIterator for &'a Batch {
    type Item = &'a [u8];
    type IntoIter = Iter<'a>;

    #[inline]
    fn into_iter(self) -> Iter<'a> {
        self.iter()
    }
}

impl<'a> IntoIterator for &'a mut Batch {
    type Item = Packet<'a>;
    type IntoIter = IterMut<'a>;

    #[inline]
    fn into_iter(self) -> IterMut<'a> {
        self.iter_mut()
    }
}
