//! One UMEM, and the frames that have dropped out of use.

use xskit::Umem;

use crate::packet::Expected;
use crate::program::Shape;

const XDP_HEADROOM: usize = 256;

pub struct Ledger {
    pub umem: Umem,
    pub shape: Shape,
    /// The address of the first frame.
    base: usize,
    /// The frames of packets that were passed to `mem::forget`.
    pub forgotten: Vec<usize>,
    /// Free frames that were forgotten with a batch. The model never saw which they are.
    pub forgotten_in_reserve: usize,
    /// Frames of closed links whose kernel is gone, and which no ring named.
    pub unnamed: Vec<usize>,
}

impl Ledger {
    pub fn new(shape: Shape) -> Self {
        let umem = Umem::builder()
            .frames(shape.frames as u32)
            .frame_size(shape.frame_size as u32)
            .stride(shape.stride as u32)
            .headroom(shape.headroom as u32)
            .build()
            .unwrap();
        let mut all = umem.batch(shape.frames);
        assert_eq!(all.alloc_unzeroed(shape.frames, 1).unwrap(), shape.frames);
        let lowest = all.iter().map(|packet| packet.as_ptr().addr()).min().unwrap();
        let base = lowest - XDP_HEADROOM - shape.headroom;
        Self {
            umem,
            shape,
            base,
            forgotten: Vec::new(),
            forgotten_in_reserve: 0,
            unnamed: Vec::new(),
        }
    }

    /// Whether a new packet may have this length.
    pub fn fits(&self, len: usize) -> bool {
        (1..=self.shape.frame_size - XDP_HEADROOM - self.shape.headroom).contains(&len)
    }

    /// The frame and the offset of `view`, worked out without the library's masks.
    pub fn locate(&self, view: &[u8]) -> (usize, usize) {
        let addr = view.as_ptr().addr().wrapping_sub(self.base);
        let frame = addr / self.shape.stride;
        let offset = addr % self.shape.stride;
        assert!(frame < self.shape.frames, "a packet lies outside its UMEM");
        assert!(offset + view.len() <= self.shape.frame_size, "a packet leaves its frame");
        (frame, offset)
    }

    /// Starts to follow a packet that was just received or allocated, and must hold `bytes`.
    pub fn admit(&self, view: &[u8], bytes: Vec<u8>) -> Expected {
        let frame = self.locate(view).0;
        let expected = Expected { frame, offset: XDP_HEADROOM + self.shape.headroom, bytes };
        self.verify(view, &expected);
        expected
    }

    pub fn verify(&self, view: &[u8], expected: &Expected) {
        assert_eq!(self.locate(view), (expected.frame, expected.offset), "a packet is misplaced");
        assert!(view == expected.bytes, "the packet in frame {} has changed", expected.frame);
    }

    pub fn forget(&mut self, packets: impl IntoIterator<Item = Expected>) {
        self.forgotten.extend(packets.into_iter().map(|packet| packet.frame));
    }
}
