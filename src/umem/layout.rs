//! How a UMEM is cut into frames.

use crate::sys::abi::{UNALIGNED_OFFSET_SHIFT, XDP_PACKET_HEADROOM};

/// Strides are multiples of this.
pub(super) const STRIDE_UNIT: u32 = 64;

/// Maps any address in a UMEM to its frame.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Layout {
    pub(crate) frames: u32,
    pub(crate) frame_size: u32,
    pub(crate) headroom: u32,
    /// Bytes at the start of each frame that no packet may grow into, kept for TX metadata.
    pub(crate) reserved: u32,
    pub(crate) multi_buffer: bool,
    stride: u32,
    /// Multiplying by this divides by the stride. Zero where a shift does.
    reciprocal: u64,
}

impl Layout {
    /// The stride is a multiple of [`STRIDE_UNIT`], from the frame size up to 2^17.
    pub(super) fn new(frames: u32, frame_size: u32, stride: u32, headroom: u32) -> Self {
        let aligned = stride == frame_size && stride.is_power_of_two();
        let reciprocal = if aligned { 0 } else { u64::MAX / u64::from(stride) + 1 };
        Self { frames, frame_size, headroom, reserved: 0, multi_buffer: false, stride, reciprocal }
    }

    /// Whether the kernel's aligned mode describes this layout.
    #[inline]
    pub(crate) fn is_aligned(&self) -> bool {
        self.reciprocal == 0
    }

    /// Whether frame `index` lies on both sides of a boundary between pages of `page` bytes.
    pub(super) fn straddles(&self, index: u32, page: usize) -> bool {
        let base = self.base_of_index(index);
        base / page as u64 != (base + u64::from(self.frame_size) - 1) / page as u64
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.base_of_index(self.frames)
    }

    /// Where in its frame a new or newly received packet starts.
    #[inline]
    pub(crate) fn packet_offset(&self) -> u32 {
        XDP_PACKET_HEADROOM + self.headroom
    }

    #[inline]
    pub(crate) fn max_packet_len(&self) -> usize {
        (self.frame_size - self.packet_offset()) as usize
    }

    #[inline]
    pub(crate) fn index_of(&self, addr: u64) -> u32 {
        if self.is_aligned() {
            (addr >> self.stride.trailing_zeros()) as u32
        } else {
            // Exact while `addr * stride` is below 2^64.
            ((u128::from(addr) * u128::from(self.reciprocal)) >> 64) as u32
        }
    }

    #[inline]
    pub(crate) fn base_of_index(&self, index: u32) -> u64 {
        u64::from(index) * u64::from(self.stride)
    }

    #[inline]
    pub(crate) fn base_of(&self, addr: u64) -> u64 {
        if self.is_aligned() {
            addr & !(u64::from(self.stride) - 1)
        } else {
            self.base_of_index(self.index_of(addr))
        }
    }

    /// Writes the frame base of each item's address.
    #[inline]
    pub(crate) fn write_bases<T>(&self, bases: &mut [u64], items: &[T], addr: impl Fn(&T) -> u64) {
        // Deciding outside the loop lets the common case become vector code.
        if self.is_aligned() {
            let mask = !(u64::from(self.stride) - 1);
            bases.iter_mut().zip(items).for_each(|(base, item)| *base = addr(item) & mask);
        } else {
            bases.iter_mut().zip(items).for_each(|(base, item)| *base = self.base_of(addr(item)));
        }
    }

    /// Turns an RX address of the unaligned mode, a base with an offset on top, into a plain one.
    #[inline]
    pub(crate) fn flatten(addr: u64) -> u64 {
        (addr & ((1 << UNALIGNED_OFFSET_SHIFT) - 1)) + (addr >> UNALIGNED_OFFSET_SHIFT)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::umem::builder::MAX_FRAMES;

    #[test]
    fn both_ends_of_a_frame_map_to_it_for_every_stride() {
        for stride in (2048..=1 << 17).step_by(STRIDE_UNIT as usize) {
            let layout = Layout::new(MAX_FRAMES, 2048, stride, 0);
            for index in [0, 1, 2, 4095, MAX_FRAMES / 3, MAX_FRAMES - 1] {
                let base = u64::from(index) * u64::from(stride);
                for addr in [base, base + 257, base + u64::from(stride) - 1] {
                    assert_eq!(layout.index_of(addr), index, "stride {stride}");
                    assert_eq!(layout.base_of(addr), base, "stride {stride}");
                }
            }
        }
    }
}
