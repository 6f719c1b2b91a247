//! How a UMEM is cut into frames.

use super::memory::Pages;
use crate::simd;
use crate::sys::abi::{Desc, UNALIGNED_OFFSET_SHIFT, XDP_PACKET_HEADROOM};
use crate::sys::mapping::HUGE_PAGE;

/// With [`MAX_STRIDE`], this keeps addresses small enough for [`Layout::index_of`] to be exact.
pub(super) const MAX_FRAMES: u32 = 1 << 24;
pub(super) const MAX_STRIDE: u32 = 1 << 17;
/// Strides are multiples of a cache line.
pub(super) const STRIDE_UNIT: u32 = 64;

/// Maps any address in a UMEM to its frame. An address is an offset from the UMEM's start, and a
/// frame's *base* is the address of its first byte.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Layout {
    /// All that the mapping holds, with those that stay unused because they straddle huge pages.
    pub(crate) frames: u32,
    /// A power of two. No packet reaches further than this from its frame's base.
    pub(crate) frame_size: u32,
    /// The user's, on top of `XDP_PACKET_HEADROOM`. It leaves room for a packet in the frame.
    pub(crate) headroom: u32,
    /// Bytes at the start of each frame that no packet may grow into, kept for TX metadata.
    pub(crate) reserved: u32,
    /// Whether a packet may span frames. It agrees with the `Framing` of every handle on the UMEM.
    pub(crate) multi_buffer: bool,
    /// From one frame's base to the next. At least `frame_size`.
    stride: u32,
    /// 2^64 / `stride`, rounded up, so that a multiplication replaces the division. It is 0 in the
    /// aligned mode, where a shift does.
    reciprocal: u64,
}

impl Layout {
    /// The stride is a multiple of [`STRIDE_UNIT`], from the frame size up to [`MAX_STRIDE`].
    pub(super) fn new(frames: u32, frame_size: u32, stride: u32, headroom: u32) -> Self {
        let aligned = stride == frame_size && stride.is_power_of_two();
        let reciprocal = if aligned { 0 } else { u64::MAX / u64::from(stride) + 1 };
        Self { frames, frame_size, headroom, reserved: 0, multi_buffer: false, stride, reciprocal }
    }

    /// The layout that has as many usable frames on this kind of `pages`.
    pub(super) fn on_pages(mut self, pages: Pages) -> Self {
        if pages == Pages::ExplicitHuge {
            // Frames that straddle two huge pages stay unused, so there must be that many more.
            let mut index = 0;
            while index < self.frames {
                if self.straddles(index, HUGE_PAGE) {
                    self.frames += 1;
                }
                index += 1;
            }
        }
        self
    }

    /// Whether the frames lie back to back, as the kernel's aligned mode has them. Any other layout
    /// is registered with `XDP_UMEM_UNALIGNED_CHUNK_FLAG`.
    #[inline]
    pub(crate) fn is_aligned(&self) -> bool {
        self.reciprocal == 0
    }

    /// Whether each frame has room for TX offload requests.
    #[inline]
    pub(crate) fn has_tx_metadata(&self) -> bool {
        self.reserved > 0
    }

    /// Whether frame `index` lies on both sides of a boundary between pages of `page` bytes.
    pub(super) fn straddles(&self, index: u32, page: usize) -> bool {
        let base = self.base_of_index(index);
        base / page as u64 != (base + u64::from(self.frame_size) - 1) / page as u64
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.base_of_index(self.frames)
    }

    /// A power of two that every address is below.
    #[inline]
    pub(crate) fn address_limit(&self) -> u64 {
        self.bytes().next_power_of_two()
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

    /// The mask that turns an address into its frame's base. Only the aligned mode has one.
    #[inline]
    fn base_mask(&self) -> Option<u64> {
        let mask = !(u64::from(self.stride) - 1);
        self.is_aligned().then_some(mask)
    }

    /// Writes the frame base of each descriptor.
    #[inline]
    pub(crate) fn bases_of_descs(&self, bases: &mut [u64], descs: &[Desc]) {
        match self.base_mask() {
            Some(mask) => simd::bases_of_descs(bases, descs, mask),
            None => self.map_bases(bases, descs, |desc| desc.addr, |base| base),
        }
    }

    /// Writes the frame base of each address.
    #[inline]
    pub(crate) fn bases_of_addrs(&self, bases: &mut [u64], addrs: &[u64]) {
        match self.base_mask() {
            Some(mask) => simd::bases_of_addrs(bases, addrs, mask),
            None => self.map_bases(bases, addrs, |&addr| addr, |base| base),
        }
    }

    /// Writes a new packet of `len` bytes for the frame of each address.
    #[inline]
    pub(super) fn packets_at(&self, descs: &mut [Desc], addrs: &[u64], len: u32) {
        let like = Desc { addr: self.packet_offset().into(), len, options: 0 };
        match self.base_mask() {
            Some(mask) => simd::descs_of_addrs(descs, addrs, mask, like),
            None => self.map_bases(
                descs,
                addrs,
                |&addr| addr,
                |base| Desc { addr: base + like.addr, ..like },
            ),
        }
    }

    /// The unaligned mode's form of the three loops above. It is out of line so that the aligned
    /// mode's code stays small.
    #[inline(never)]
    fn map_bases<To, From>(
        &self,
        to: &mut [To],
        from: &[From],
        addr: impl Fn(&From) -> u64,
        make: impl Fn(u64) -> To,
    ) {
        for (to, from) in to.iter_mut().zip(from) {
            *to = make(self.base_of(addr(from)));
        }
    }

    /// In the unaligned mode, an RX address has the frame's base in its low 48 bits and the
    /// packet's offset in the upper 16. This adds the two.
    #[inline]
    pub(crate) fn flatten(addr: u64) -> u64 {
        let base = addr & ((1 << UNALIGNED_OFFSET_SHIFT) - 1);
        let offset = addr >> UNALIGNED_OFFSET_SHIFT;
        base + offset
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_ends_of_a_frame_map_to_it_for_every_stride() {
        for stride in (2048..=MAX_STRIDE).step_by(STRIDE_UNIT as usize) {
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
