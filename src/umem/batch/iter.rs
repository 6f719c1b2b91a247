//! Iterators over a batch.

use std::iter::FusedIterator;
use std::slice;

use super::packet::Base;
use crate::sys::abi::Desc;
use crate::umem::{Packet, Region};

/// The bytes of each packet in a [`Batch`](crate::Batch), or of each piece of one packet.
#[derive(Clone, Debug)]
pub struct Iter<'a> {
    pub(super) descs: slice::Iter<'a, Desc>,
    pub(super) base: Base,
}

/// A [`Packet`] for each packet in a [`Batch`](crate::Batch), or for each piece of one packet.
#[derive(Debug)]
pub struct IterMut<'a> {
    pub(super) descs: slice::IterMut<'a, Desc>,
    pub(super) base: Base,
    pub(super) region: &'a Region,
}

impl<'a> Iterator for Iter<'a> {
    type Item = &'a [u8];

    #[inline]
    fn next(&mut self) -> Option<&'a [u8]> {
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
