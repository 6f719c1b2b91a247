//! Making new packets in a batch: by copying bytes with `push`, or blank with `alloc`.

use super::FULL;
use crate::error::{ErrorKind, Fixed, Result};
use crate::sys::abi::XDP_PKT_CONTD;
use crate::umem::{Batch, Contents, Framing, Iter};

const POOL_EMPTY: Fixed = Fixed {
    kind: ErrorKind::OutOfFrames,
    operation: "add a packet",
    reason: "the pool has no free frame",
    remedy: "reap completions, drop packets that are being held, or give the Umem more frames",
};

const BAD_LENGTH: Fixed = Fixed {
    kind: ErrorKind::InvalidLength,
    operation: "add a packet",
    reason: "it is empty, or longer than a frame has room for",
    remedy: "use 1 to `Umem::max_packet_len` bytes",
};

const NEVER_FITS: Fixed = Fixed {
    kind: ErrorKind::InvalidLength,
    operation: "add a packet",
    reason: "it needs more frames than the batch can hold",
    remedy: "make the batch with a larger capacity, or the packet shorter",
};

impl<F: Framing> Batch<F> {
    /// Copies `bytes` into a free frame, as the last packet. With
    /// [`MultiBuffer`](crate::umem::MultiBuffer) it takes as many frames as they need.
    ///
    /// To avoid an atomic operation for each packet, the batch takes up to 64 frames from the pool
    /// at once. It returns the unused ones when it is next sent, cleared or dropped.
    ///
    /// ```
    /// # let mut batch = xskit::Umem::builder().frames(64).build()?.batch(8);
    /// batch.push(b"a whole Ethernet frame")?;
    /// assert_eq!(batch.len(), 1);
    /// assert_eq!(batch.push(b"").unwrap_err().kind(), xskit::ErrorKind::InvalidLength);
    /// # Ok::<(), xskit::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`ErrorKind::BatchFull`], [`ErrorKind::OutOfFrames`], or [`ErrorKind::InvalidLength`] if
    /// `bytes` is empty or, with [`SingleBuffer`](crate::umem::SingleBuffer), longer than
    /// [`Umem::max_packet_len`](crate::Umem::max_packet_len). The batch is unchanged.
    #[inline]
    pub fn push(&mut self, bytes: &[u8]) -> Result<()> {
        if F::MULTI {
            return self.push_pieces(bytes);
        }
        let len = self.check_new_len(bytes.len())?;
        if self.is_full() {
            return Err(FULL.error());
        }
        if !self.take_frame(len) {
            return Err(POOL_EMPTY.error());
        }
        // SAFETY: the batch has just come to own this descriptor.
        unsafe { self.base().bytes_mut(&mut self.descs[self.len - 1]) }.copy_from_slice(bytes);
        Ok(())
    }

    fn push_pieces(&mut self, bytes: &[u8]) -> Result<()> {
        self.region.check_process()?;
        let chunks = bytes.chunks(self.region.layout.max_packet_len());
        if bytes.is_empty() {
            return Err(BAD_LENGTH.error());
        }
        if chunks.len() > self.room() {
            return Err(FULL.error());
        }
        let first = self.len;
        for chunk in chunks {
            if !self.take_frame(chunk.len() as u32) {
                self.truncate_pieces(first);
                return Err(POOL_EMPTY.error());
            }
            // SAFETY: the batch has just come to own this descriptor.
            unsafe { self.base().bytes_mut(&mut self.descs[self.len - 1]) }.copy_from_slice(chunk);
        }
        for desc in &mut self.descs[first..self.len - 1] {
            desc.options = XDP_PKT_CONTD;
        }
        Ok(())
    }

    /// Like [`push`](Self::push), for a packet of another UMEM.
    #[inline]
    pub(crate) fn push_copy(&mut self, pieces: Iter<'_>) -> Result<()> {
        let first = self.len;
        for piece in pieces {
            let before = self.len;
            if let Err(error) = self.push(piece) {
                self.truncate_pieces(first);
                return Err(error);
            }
            if before > first {
                self.descs[before - 1].options = XDP_PKT_CONTD;
            }
        }
        Ok(())
    }

    /// Checks that a new packet of `len` bytes fits one frame, and that this is no forked child.
    #[inline]
    pub(crate) fn check_new_len(&self, len: usize) -> Result<u32> {
        self.region.check_process()?;
        if len == 0 || len > self.region.layout.max_packet_len() {
            return Err(BAD_LENGTH.error());
        }
        Ok(len as u32)
    }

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
    /// [`Umem::max_packet_len`](crate::Umem::max_packet_len). With [`MultiBuffer`](crate::umem::MultiBuffer)
    /// a packet takes as many frames as it needs, and only the batch's capacity limits it.
    #[inline]
    pub fn alloc(&mut self, count: usize, len: usize) -> Result<usize> {
        self.alloc_with(count, len, Contents::Zeroed)
    }

    /// Like [`alloc`](Self::alloc), but the packets keep **whatever their frames held before**: the
    /// [template](crate::umem::UmemBuilder::template), or an earlier packet.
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
    /// [`Umem::max_packet_len`](crate::Umem::max_packet_len). With [`MultiBuffer`](crate::umem::MultiBuffer)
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
        self.take_frames_until(end, len);
        self.release_reserve();
        self.prepare_from(first, contents);
        Ok(self.len - first)
    }

    /// Appends descriptors of `len` bytes until the batch has `end`, or the pool is empty.
    #[inline(always)]
    fn take_frames_until(&mut self, end: usize, len: u32) {
        while self.len < end {
            if !self.take_frame(len) {
                break;
            }
        }
    }

    /// How many frames a new packet of `len` bytes takes.
    #[inline]
    pub(crate) fn frames_for(&self, len: usize) -> usize {
        if F::MULTI { len.div_ceil(self.region.layout.max_packet_len()) } else { 1 }
    }

    fn alloc_in_pieces(&mut self, count: usize, len: usize, contents: Contents) -> Result<usize> {
        self.region.check_process()?;
        let pieces = self.frames_for(len);
        let longest = self.region.layout.max_packet_len();
        if pieces > self.capacity() {
            return Err(NEVER_FITS.error());
        }
        let first = self.len;
        let wanted = count.min(self.room() / pieces);
        self.take_frames_until(first + wanted * pieces, longest as u32);
        // The pool may have run out in the middle of a packet.
        let added = (self.len - first) / pieces;
        self.truncate_pieces(first + added * pieces);
        for packet in self.descs[first..self.len].chunks_mut(pieces) {
            for desc in &mut packet[..pieces - 1] {
                desc.options = XDP_PKT_CONTD;
            }
            packet[pieces - 1].len = (len - (pieces - 1) * longest) as u32;
        }
        self.prepare_from(first, contents);
        Ok(added)
    }

    /// Copies `bytes` into the batch's one packet, which was just allocated with their length.
    pub(crate) fn overwrite(&mut self, bytes: &[u8]) {
        let chunks = bytes.chunks(self.region.layout.max_packet_len());
        for (mut piece, chunk) in self.view(0..self.len).zip(chunks) {
            piece.copy_from_slice(chunk);
        }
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
            for mut piece in self.view(first..self.len) {
                piece.fill(0);
            }
        }
    }
}
