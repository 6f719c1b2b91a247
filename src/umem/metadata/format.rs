//! Which struct an XDP program puts in front of a UMEM's packets, and the table that keeps a copy of it
//! for each frame.
//!
//! An RX descriptor does not say whether the program wrote metadata. So the program ends its struct
//! with a marker, a `u32` in the four bytes just before the packet.

use std::any::TypeId;
use std::sync::atomic::AtomicU64;

use super::custom::{Field, Metadata};

/// The marker of a user's struct is this plus the struct's size, as in `bpf/xskit_metadata.h`.
const MARKER: u32 = 0xa5c3_0000;
pub(super) const MARKER_LEN: usize = size_of::<u32>();
/// The largest struct: XDP's 256 bytes of headroom, less the marker and the kernel's `xdp_frame`.
pub(in crate::umem) const MAX_SIZE: usize = 208;

/// A [`Metadata`] type as a value, so that a UMEM needs no type parameter for it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct RxFormat {
    pub(super) id: TypeId,
    /// The struct's name in C.
    pub(in crate::umem) name: &'static str,
    /// Without the marker. In a built UMEM it is a multiple of 4, from 4 to [`MAX_SIZE`].
    pub(in crate::umem) size: usize,
    pub(super) fields: &'static [Field],
    pub(super) marker: u32,
}

impl RxFormat {
    pub(in crate::umem) fn of<T: Metadata>() -> Self {
        let marker = MARKER | T::SIZE as u32;
        Self { id: TypeId::of::<T>(), name: T::NAME, size: T::SIZE, fields: T::FIELDS, marker }
    }

    #[inline]
    pub(super) fn is<T: 'static>(&self) -> bool {
        self.id == TypeId::of::<T>()
    }
}

/// For each frame, a copy of the struct that the XDP program put before its packet.
pub(in crate::umem) struct RxMetadataTable {
    pub(super) format: RxFormat,
    /// `format.size` bytes for each frame, with no padding between the rows. Only a frame's owner touches
    /// its row: the words are atomic just so that they can be written through a shared reference.
    words: Box<[AtomicU64]>,
}

impl RxMetadataTable {
    pub(in crate::umem) fn new(format: RxFormat, frames: u32) -> Self {
        let words = (frames as usize * format.size).div_ceil(size_of::<u64>());
        Self { format, words: (0..words).map(|_| AtomicU64::new(0)).collect() }
    }

    /// The row of frame `index`. `size` must be the format's; it is passed in so that a caller who
    /// knows it as a constant gets cheaper code.
    #[inline]
    pub(super) fn row(&self, index: u32, size: usize) -> *mut u8 {
        self.words.as_ptr().cast::<u8>().cast_mut().wrapping_add(index as usize * size)
    }
}
