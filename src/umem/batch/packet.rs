//! Borrowed views of packets: a resizable one, and the iterators over a batch.

use std::iter::FusedIterator;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::{fmt, slice};

use crate::error::{ErrorKind, Fixed, Result};
use crate::sys::abi::Desc;
use crate::umem::Region;

const EMPTY: Fixed = Fixed {
    kind: ErrorKind::InvalidLength,
    operation: "shrink a packet",
    reason: "no byte would be left, and the kernel takes no empty packet",
    remedy: "keep at least one byte, or drop the packet with `Batch::retain_mut`",
};

const NO_TAILROOM: Fixed = Fixed {
    kind: ErrorKind::InvalidLength,
    operation: "grow a packet",
    reason: "it would run past the end of its frame",
    remedy: "stay within `Packet::tailroom`, or use larger frames",
};

const NO_HEADROOM: Fixed = Fixed {
    kind: ErrorKind::InvalidLength,
    operation: "grow a packet",
    reason: "it would start before its frame",
    remedy: "stay within `Packet::headroom`, or raise `UmemBuilder::headroom`",
};

/// The address of a UMEM's first byte. Views carry a copy, so that reading a packet does not load
/// it from the [`Region`] each time.
#[derive(Clone, Copy, Debug)]
pub(in crate::umem) struct UmemStart(pub(in crate::umem) NonNull<u8>);

// SAFETY: an address alone gives no access; the borrowed descriptor beside it does.
unsafe impl Send for UmemStart {}
// SAFETY: as above.
unsafe impl Sync for UmemStart {}

impl UmemStart {
    /// # Safety
    ///
    /// `desc` is owned, in this UMEM, and borrowed from an owner that keeps the UMEM mapped.
    #[inline]
    pub(in crate::umem) unsafe fn bytes(self, desc: &Desc) -> &[u8] {
        // SAFETY: an owned descriptor lies within its frame, which only its owner can write.
        unsafe { slice::from_raw_parts(self.0.add(desc.addr as usize).as_ptr(), desc.len as usize) }
    }

    /// # Safety
    ///
    /// `desc` is owned, in this UMEM, and borrowed from an owner that keeps the UMEM mapped.
    #[inline]
    pub(in crate::umem) unsafe fn bytes_mut(self, desc: &mut Desc) -> &mut [u8] {
        // SAFETY: as in `bytes`; the frame has no other descriptor, and this one is borrowed uniquely.
        unsafe {
            slice::from_raw_parts_mut(self.0.add(desc.addr as usize).as_ptr(), desc.len as usize)
        }
    }
}

/// One packet of a [`Batch`](crate::Batch) or [`Frame`](crate::Frame), from its Ethernet header on.
///
/// It derefs to its bytes, and grows and shrinks at both ends within its frame. It is never empty.
///
/// ```
/// # let mut batch = xskit::Umem::builder().frames(64).build()?.batch(8);
/// batch.push(b"old:payload")?;
/// let mut packet = batch.get_mut(0).unwrap();
/// packet.shrink_front(4)?;
/// packet.grow_front(6)?.copy_from_slice(b"newer:");
/// packet.extend_from_slice(b"!")?;
/// assert_eq!(&packet[..], b"newer:payload!");
/// # Ok::<(), xskit::Error>(())
/// ```
pub struct Packet<'a> {
    /// Every method keeps it within its frame, and not empty.
    pub(in crate::umem) desc: &'a mut Desc,
    base: UmemStart,
    pub(in crate::umem) region: &'a Region,
}

impl<'a> Packet<'a> {
    /// # Safety
    ///
    /// `desc` is borrowed from its owner, which keeps the UMEM of `base` and `region` mapped.
    #[inline]
    pub(super) unsafe fn new(desc: &'a mut Desc, base: UmemStart, region: &'a Region) -> Self {
        Self { desc, base, region }
    }

    /// How many bytes the packet can grow by at the front.
    #[inline]
    pub fn headroom(&self) -> usize {
        self.offset_in_frame().saturating_sub(self.region.layout.reserved as usize)
    }

    #[inline]
    pub(in crate::umem) fn offset_in_frame(&self) -> usize {
        (self.desc.addr - self.region.layout.base_of(self.desc.addr)) as usize
    }

    /// How many bytes the packet can grow by at the end.
    #[inline]
    pub fn tailroom(&self) -> usize {
        (self.region.layout.frame_size as usize).saturating_sub(self.offset_in_frame() + self.len())
    }

    /// Sets the length. New bytes at the end are zero.
    ///
    /// ```
    /// # let mut batch = xskit::Umem::builder().frames(64).build()?.batch(8);
    /// # batch.push(b"payload")?;
    /// # let mut packet = batch.get_mut(0).unwrap();
    /// packet.resize(3)?;
    /// packet.resize(5)?;
    /// assert_eq!(&packet[..], b"pay\0\0");
    /// # Ok::<(), xskit::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`ErrorKind::InvalidLength`] if `len` is zero or does not fit. The packet is unchanged.
    #[inline]
    pub fn resize(&mut self, len: usize) -> Result<()> {
        let old_len = self.len();
        self.resize_unzeroed(len)?;
        if let Some(added) = self.get_mut(old_len..) {
            added.fill(0);
        }
        Ok(())
    }

    /// Sets the length. New bytes keep **whatever the frame held before**, which may be part of an
    /// earlier packet: overwrite them before sending.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::InvalidLength`] if `len` is zero or does not fit. The packet is unchanged.
    #[inline]
    pub fn resize_unzeroed(&mut self, len: usize) -> Result<()> {
        if len == 0 {
            return Err(EMPTY.error());
        }
        if len > self.len() + self.tailroom() {
            return Err(NO_TAILROOM.error());
        }
        self.desc.len = len as u32;
        Ok(())
    }

    /// Appends `bytes`.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::InvalidLength`] if they do not fit. The packet is unchanged.
    #[inline]
    pub fn extend_from_slice(&mut self, bytes: &[u8]) -> Result<()> {
        let old_len = self.len();
        self.resize_unzeroed(old_len + bytes.len())?;
        self[old_len..].copy_from_slice(bytes);
        Ok(())
    }

    /// Adds `count` zero bytes at the front, and returns them.
    ///
    /// ```
    /// # let mut batch = xskit::Umem::builder().frames(64).build()?.batch(8);
    /// # batch.push(&[0; 60])?;
    /// # let mut packet = batch.get_mut(0).unwrap();
    /// let vxlan_header = [0x08, 0, 0, 0, 0, 0, 7, 0];
    /// packet.grow_front(8)?.copy_from_slice(&vxlan_header);
    /// # Ok::<(), xskit::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`ErrorKind::InvalidLength`] if `count` exceeds the headroom. The packet is unchanged.
    #[inline]
    pub fn grow_front(&mut self, count: usize) -> Result<&mut [u8]> {
        if count > self.headroom() {
            return Err(NO_HEADROOM.error());
        }
        self.desc.addr -= count as u64;
        self.desc.len += count as u32;
        let added = &mut self[..count];
        added.fill(0);
        Ok(added)
    }

    /// Removes `count` bytes from the front.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::InvalidLength`] if no byte would be left. The packet is unchanged.
    #[inline]
    pub fn shrink_front(&mut self, count: usize) -> Result<()> {
        if count >= self.len() {
            return Err(EMPTY.error());
        }
        self.desc.addr += count as u64;
        self.desc.len -= count as u32;
        Ok(())
    }
}

impl Deref for Packet<'_> {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the contract of `new`; every resize stays within the frame.
        unsafe { self.base.bytes(self.desc) }
    }
}

impl DerefMut for Packet<'_> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`.
        unsafe { self.base.bytes_mut(self.desc) }
    }
}

impl AsRef<[u8]> for Packet<'_> {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl AsMut<[u8]> for Packet<'_> {
    fn as_mut(&mut self) -> &mut [u8] {
        self
    }
}

impl fmt::Debug for Packet<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Packet").field("len", &self.desc.len).finish_non_exhaustive()
    }
}

/// The bytes of each packet in a [`Batch`](crate::Batch), or of each piece of one packet.
#[derive(Clone, Debug)]
pub struct Iter<'a> {
    pub(super) descs: slice::Iter<'a, Desc>,
    pub(super) base: UmemStart,
}

/// A [`Packet`] for each packet in a [`Batch`](crate::Batch), or for each piece of one packet.
#[derive(Debug)]
pub struct IterMut<'a> {
    pub(super) descs: slice::IterMut<'a, Desc>,
    pub(super) base: UmemStart,
    pub(super) region: &'a Region,
}

impl<'a> Iterator for Iter<'a> {
    type Item = &'a [u8];

    #[inline]
    fn next(&mut self) -> Option<&'a [u8]> {
        self.base.prefetch_ahead(self.descs.as_slice());
        // SAFETY: the descriptors are borrowed from the batch that owns them.
        self.descs.next().map(|desc| unsafe { self.base.bytes(desc) })
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        self.descs.size_hint()
    }
}

impl<'a> Iterator for IterMut<'a> {
    type Item = Packet<'a>;

    #[inline]
    fn next(&mut self) -> Option<Packet<'a>> {
        self.base.prefetch_ahead(self.descs.as_slice());
        // SAFETY: the descriptors are borrowed from the batch that owns them.
        self.descs.next().map(|desc| unsafe { Packet::new(desc, self.base, self.region) })
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        self.descs.size_hint()
    }

    #[inline]
    fn nth(&mut self, skipped: usize) -> Option<Packet<'a>> {
        // SAFETY: as in `next`.
        self.descs.nth(skipped).map(|desc| unsafe { Packet::new(desc, self.base, self.region) })
    }
}

impl ExactSizeIterator for Iter<'_> {}
impl ExactSizeIterator for IterMut<'_> {}
impl FusedIterator for Iter<'_> {}
impl FusedIterator for IterMut<'_> {}
