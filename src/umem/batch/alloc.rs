//! Making new packets in a batch.

use crate::error::{ErrorKind, Fixed, Result};
use crate::sys::abi::XDP_PKT_CONTD;
use crate::umem::{Batch, Contents, Framing};

const NEVER_FITS: Fixed = Fixed {
    kind: ErrorKind::InvalidLength,
    operation: "add a packet",
    reason: "it needs more frames than the batch can hold",
    remedy: "make the batch with a larger capacity, or the packet shorter",
};

impl<F: Framing> Batch<F> {
    /// Adds up to `count` packets of `len` zero bytes, and says how many. It stops early when the
    /// batch is full or the pool is empty.
    ///
    /// ```
    /// # let mut batch = xskit::Umem::builder().frames(64).build()?.batch(8);
    /// assert_eq!(batch.alloc(4, 60)?, 4);
    /// for mut packet in &mut batch {
    ///     packet[..6].fill(0xff); // to the broadcast address
    /// }
    /// # Ok::<(), xskit::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`ErrorKind::InvalidLength`] if `len` is zero or over
    /// [`Umem::max_packet_len`](crate::Umem::max_packet_len). With [`MultiBuffer`](crate::MultiBuffer)
    /// a packet takes as many frames as it needs, and only the batch's capacity limits it.
    #[inline]
    pub fn alloc(&mut self, count: usize, len: usize) -> Result<usize> {
        self.alloc_with(count, len, Contents::Zeroed)
    }

    /// Like [`alloc`](Self::alloc), but the packets keep **whatever their frames held before**: the
    /// [template](crate::UmemBuilder::template), or an earlier packet.
    ///
    /// ```
    /// let umem = xskit::Umem::builder().frames(64).template(b"hello").build()?;
    /// let mut batch = umem.batch(8);
    /// batch.alloc_unzeroed(8, 5)?;
    /// assert!(batch.iter().all(|packet| packet == b"hello"));
    /// # Ok::<(), xskit::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`ErrorKind::InvalidLength`] if `len` is zero or over
    /// [`Umem::max_packet_len`](crate::Umem::max_packet_len). With [`MultiBuffer`](crate::MultiBuffer)
    /// a packet takes as many frames as it needs, and only the batch's capacity limits it.
    #[inline]
    pub fn alloc_unzeroed(&mut self, count: usize, len: usize) -> Result<usize> {
        self.alloc_with(count, len, Contents::Unzeroed)
    }

    #[inline]
    pub(crate) fn alloc_with(
        &mut self,
        count: usize,
        len: usize,
        contents: Contents,
    ) -> Result<usize> {
        if self.frames_for(len) > 1 {
            return self.alloc_in_pieces(count, len, contents);
        }
        let len = self.check_new_len(len)?;
        let first = self.len;
        let end = first + count.min(self.room());
        while self.len < end && self.take_frame(len) {}
        self.release_reserve();
        self.prepare_from(first, contents);
        Ok(self.len - first)
    }

    /// How many frames a new packet of `len` bytes takes.
    #[inline]
    pub(crate) fn frames_for(&self, len: usize) -> usize {
        if F::MULTI { len.div_ceil(self.region.layout.max_packet_len()) } else { 1 }
    }

    fn alloc_in_pieces(&mut self, count: usize, len: usize, contents: Contents) -> Result<usize> {
        self.region.check_process()?;
        let (pieces, longest) = (self.frames_for(len), self.region.layout.max_packet_len());
        if pieces > self.capacity() {
            return Err(NEVER_FITS.error());
        }
        let first = self.len;
        let end = first + count.min(self.room() / pieces) * pieces;
        while self.len < end && self.take_frame(longest as u32) {}
        let added = (self.len - first) / pieces;
        self.truncate_pieces(first + added * pieces);
        for packet in self.descs[first..self.len].chunks_mut(pieces) {
            packet[..pieces - 1].iter_mut().for_each(|desc| desc.options = XDP_PKT_CONTD);
            packet[pieces - 1].len = (len - (pieces - 1) * longest) as u32;
        }
        self.prepare_from(first, contents);
        Ok(added)
    }

    /// Copies `bytes` into the batch's one packet, which was just allocated with their length.
    pub(crate) fn overwrite(&mut self, bytes: &[u8]) {
        let chunks = bytes.chunks(self.region.layout.max_packet_len());
        self.view(0..self.len)
            .zip(chunks)
            .for_each(|(mut piece, chunk)| piece.copy_from_slice(chunk));
    }

    /// Appends a packet of `len` bytes in each frame that holds one of `addrs`. There must be room.
    ///
    /// # Safety
    ///
    /// The caller owns these frames, which are of this UMEM, and gives them up. `len` came from
    /// [`Self::check_new_len`].
    #[inline]
    pub(crate) unsafe fn adopt_frames(&mut self, addrs: &[u64], len: u32, contents: Contents) {
        let first = self.len;
        self.region.layout.packets_at(&mut self.descs[first..][..addrs.len()], addrs, len);
        self.len += addrs.len();
        self.prepare_from(first, contents);
    }

    /// Zeroes the frames from descriptor `first` on, if `contents` asks for that.
    #[inline]
    fn prepare_from(&mut self, first: usize, contents: Contents) {
        if contents == Contents::Zeroed {
            self.view(first..self.len).for_each(|mut packet| packet.fill(0));
        }
    }
}
