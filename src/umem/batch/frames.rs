//! Taking packets out of a batch as [`Frame`]s, and putting them back.

use std::iter::FusedIterator;
use std::marker::PhantomData;
use std::mem;
use std::sync::Arc;

use super::owner::FULL;
use super::pieces::is_last;
#[cfg(doc)]
use crate::error::ErrorKind;
use crate::error::{Refused, Result};
use crate::sys::abi::Desc;
use crate::umem::{Batch, Frame, Framing, Region, SingleBuffer};

impl<F: Framing> Batch<F> {
    /// Adds `frame` as the last packet, without copying.
    ///
    /// ```
    /// # let mut batch = xskit::Umem::builder().frames(64).build()?.batch(8);
    /// batch.push(b"one")?;
    /// batch.push(b"three")?;
    /// let last = batch.pop().unwrap();
    /// batch.clear();
    /// batch.push_frame(last)?;
    /// assert_eq!(batch.get(0), Some(&b"three"[..]));
    /// # Ok::<(), xskit::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`ErrorKind::ForeignUmem`] or [`ErrorKind::BatchFull`], together with the frame.
    pub fn push_frame(&mut self, frame: Frame<F>) -> Result<(), Refused<Frame<F>>> {
        if let Err(error) = self.region.check_same(frame.region()) {
            return Err(Refused::new(frame, error));
        }
        if self.room() < frame.descs().count() {
            return Err(Refused::new(frame, FULL.error()));
        }
        // SAFETY: the frame is of this UMEM, and is consumed.
        frame.into_descs(|desc| unsafe { self.adopt(&[desc]) });
        Ok(())
    }

    /// Takes out the last packet.
    pub fn pop(&mut self) -> Option<Frame<F>> {
        let start = self.whole_packets_within(self.len.checked_sub(1)?);
        let packet = &self.descs[start..mem::replace(&mut self.len, start)];
        // SAFETY: the batch owned this packet, and no longer counts it.
        Some(unsafe { Frame::new(Arc::clone(&self.region), packet) })
    }

    /// Takes out every packet, in order.
    ///
    /// ```
    /// # let mut batch = xskit::Umem::builder().frames(64).build()?.batch(8);
    /// batch.push(b"one")?;
    /// batch.push(b"three")?;
    /// let frames: Vec<xskit::Frame> = batch.drain().collect();
    /// assert_eq!((frames.len(), batch.len()), (2, 0));
    /// # Ok::<(), xskit::Error>(())
    /// ```
    pub fn drain(&mut self) -> Drain<'_, F> {
        self.release_reserve();
        let (packets, descs) = (self.len(), &self.descs[..mem::take(&mut self.len)]);
        Drain { descs, packets, region: &self.region, framing: PhantomData }
    }
}

/// The packets taken out of a [`Batch`], as [`Frame`]s. Those left when it is dropped return to the pool.
#[derive(Debug)]
pub struct Drain<'a, F: Framing = SingleBuffer> {
    /// Whole packets, owned by this iterator: the batch no longer counts them.
    descs: &'a [Desc],
    packets: usize,
    region: &'a Arc<Region>,
    framing: PhantomData<F>,
}

impl<F: Framing> Iterator for Drain<'_, F> {
    type Item = Frame<F>;

    fn next(&mut self) -> Option<Frame<F>> {
        let last = self.descs.iter().position(|desc| !F::MULTI || is_last(desc))?;
        let packet = self.descs.split_off(..=last)?;
        self.packets -= 1;
        // SAFETY: the iterator owns each packet, and has now moved past this one.
        Some(unsafe { Frame::new(Arc::clone(self.region), packet) })
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        (self.packets, Some(self.packets))
    }
}

impl<F: Framing> Drop for Drain<'_, F> {
    fn drop(&mut self) {
        // SAFETY: the iterator owns what it has not yielded.
        unsafe { self.region.return_to_pool(self.descs.iter().map(|desc| desc.addr)) }
    }
}

impl<F: Framing> ExactSizeIterator for Drain<'_, F> {}
impl<F: Framing> FusedIterator for Drain<'_, F> {}
