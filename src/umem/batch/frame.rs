//! One packet, owned apart from any batch; and taking packets out of a batch, and putting them back.

use std::iter::FusedIterator;
use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::{fmt, iter, ptr};

use super::FULL;
use super::packet::UmemStart;
use super::pieces::is_last;
#[cfg(doc)]
use crate::error::ErrorKind;
use crate::error::{Refused, Result};
use crate::sys::abi::Desc;
use crate::umem::{Batch, Framing, Packet, Region, SingleBuffer};

/// One packet and the frame that it lies in, free to be stored or sent to another thread.
///
/// It derefs to its bytes and converts into [`bytes::Bytes`] without copying. Dropping it returns
/// the frame to the pool. Each costs a few atomic operations, which a [`Batch`](crate::Batch)
/// avoids.
///
/// ```
/// # let umem = xskit::Umem::builder().frames(64).build()?;
/// let mut batch = umem.batch(8);
/// batch.push(b"kept for later")?;
/// let frame = batch.drain().next().unwrap();
/// std::thread::spawn(move || assert_eq!(&frame[..4], b"kept")).join().unwrap();
/// assert_eq!(umem.census().user, 0);
/// # Ok::<(), xskit::Error>(())
/// ```
///
/// With [`MultiBuffer`](crate::umem::MultiBuffer) it has all of a packet's frames, and shows them as
/// [`pieces`](Self::pieces).
pub struct Frame<F: Framing = SingleBuffer> {
    region: Arc<Region>,
    /// Owned: not empty, and within its frame. If it is continued, the region's `next_pieces` has the
    /// next descriptor under its frame, and so on to the packet's end. Those are owned too.
    pub(in crate::umem) desc: Desc,
    framing: PhantomData<F>,
}

/// Where the descriptor lies that follows `desc` in a [`Frame`], if one does.
#[inline]
fn place_after<F: Framing>(region: &Region, desc: &Desc) -> Option<*mut Desc> {
    if !F::MULTI || is_last(desc) {
        return None;
    }
    let index = region.layout.index_of(desc.addr) as usize;
    Some(region.next_pieces[index].0.get())
}

impl<F: Framing> Frame<F> {
    /// # Safety
    ///
    /// The caller owns `packet`, which is one whole packet in `region`, and gives it up.
    #[inline]
    pub(super) unsafe fn new(region: Arc<Region>, packet: &[Desc]) -> Self {
        for (desc, &next) in packet.iter().zip(&packet[1..]) {
            if let Some(place) = place_after::<F>(&region, desc) {
                // SAFETY: the place belongs to the owner of the frame of `desc`.
                unsafe { place.write(next) };
            }
        }
        Self { region, desc: packet[0], framing: PhantomData }
    }

    pub(crate) fn region(&self) -> &Region {
        &self.region
    }

    /// A frame's place in the table is read before it is yielded, so the caller may free it at once.
    #[inline]
    pub(crate) fn descs(&self) -> impl Iterator<Item = Desc> {
        let mut next = Some(self.desc);
        iter::from_fn(move || {
            let desc = next?;
            // SAFETY: `self` owns the frame, and with it its place in the table.
            next = place_after::<F>(&self.region, &desc).map(|at| unsafe { at.read() });
            Some(desc)
        })
    }

    /// Passes ownership of each piece to `own`.
    #[inline]
    pub(super) fn into_descs(self, mut own: impl FnMut(Desc)) {
        let this = ManuallyDrop::new(self);
        for desc in this.descs() {
            own(desc);
        }
        // SAFETY: `this` is never dropped, so its `Arc` is dropped only here.
        drop(unsafe { ptr::read(&raw const this.region) });
    }

    /// The bytes of each piece, in order. With [`SingleBuffer`] there is one.
    ///
    /// ```
    /// let mut batch = xskit::Umem::builder().frames(64).build_multi_buffer()?.batch(8);
    /// batch.push(&[7; 9000])?;
    /// let frame = batch.pop().unwrap();
    /// assert!(frame.pieces().map(<[u8]>::len).eq([3840, 3840, 1320]));
    /// # Ok::<(), xskit::Error>(())
    /// ```
    pub fn pieces(&self) -> impl Iterator<Item = &[u8]> {
        let base = UmemStart(self.region.base());
        // SAFETY: `self` owns the frames, and with them their places in the table.
        let next = |desc: &&Desc| place_after::<F>(&self.region, desc).map(|at| unsafe { &*at });
        // SAFETY: `self` owns the descriptors and keeps their UMEM.
        iter::successors(Some(&self.desc), next).map(move |desc| unsafe { base.bytes(desc) })
    }

    /// A view of each piece, in order, that can change and resize it.
    pub fn pieces_mut(&mut self) -> impl Iterator<Item = Packet<'_>> {
        let region = &*self.region;
        let mut next = Some(&mut self.desc);
        iter::from_fn(move || {
            let desc = next.take()?;
            // SAFETY: `self` owns the frames, and with them their places, each of which comes once.
            next = place_after::<F>(region, desc).map(|at| unsafe { &mut *at });
            // SAFETY: `self` owns the descriptor and keeps its UMEM.
            Some(unsafe { Packet::new(desc, UmemStart(region.base()), region) })
        })
    }
}

impl Frame {
    /// A view that can also resize the packet.
    pub fn packet_mut(&mut self) -> Packet<'_> {
        // SAFETY: `self` owns the descriptor and keeps its UMEM.
        unsafe { Packet::new(&mut self.desc, UmemStart(self.region.base()), &self.region) }
    }
}

impl<F: Framing> Drop for Frame<F> {
    fn drop(&mut self) {
        // SAFETY: `self` owns the frames, and is ending.
        unsafe { self.region.return_to_pool(self.descs().map(|desc| desc.addr)) }
    }
}

impl Deref for Frame {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: `self` owns the descriptor and keeps its UMEM.
        unsafe { UmemStart(self.region.base()).bytes(&self.desc) }
    }
}

impl DerefMut for Frame {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`.
        unsafe { UmemStart(self.region.base()).bytes_mut(&mut self.desc) }
    }
}

impl AsRef<[u8]> for Frame {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl AsMut<[u8]> for Frame {
    fn as_mut(&mut self) -> &mut [u8] {
        self
    }
}

/// The frame returns to the pool when the last clone of the `Bytes` is dropped.
impl From<Frame> for bytes::Bytes {
    fn from(frame: Frame) -> Self {
        Self::from_owner(frame)
    }
}

impl<F: Framing> fmt::Debug for Frame<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let len: u32 = self.descs().map(|desc| desc.len).sum();
        f.debug_struct("Frame").field("len", &len).finish_non_exhaustive()
    }
}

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
        if self.is_empty() {
            return None;
        }
        // Without the last descriptor, the whole packets are all but the last.
        let start = self.whole_packets_within(self.len - 1);
        let packet = &self.descs[start..self.len];
        self.len = start;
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
        let packets = self.len();
        let descs = &self.descs[..self.len];
        // From here on the iterator owns the frames, so forgetting it only leaks them.
        self.len = 0;
        Drain { descs, packets, region: &self.region, framing: PhantomData }
    }
}

/// The packets taken out of a [`Batch`], as [`Frame`]s. Those left when it is dropped return to the pool.
#[derive(Debug)]
pub struct Drain<'a, F: Framing = SingleBuffer> {
    /// Whole packets, owned by this iterator: the batch no longer counts them.
    descs: &'a [Desc],
    /// How many packets `descs` makes.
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
