//! Saving and reading what an XDP program wrote in front of a received packet.
//!
//! Receiving looks for the program's marker before each packet, and if it is there, copies the
//! struct to the frame's row of the [`RxMetadataTable`](super::format::RxMetadataTable). The marker is
//! wiped whenever a frame goes to the fill ring, so that an earlier packet's is not found again.

use std::{ptr, slice};

use super::custom::Metadata;
use super::format::{MARKER_LEN, RxFormat};
use super::hints::{Hints, RawHints};
use crate::sys::abi::{Desc, XDP_PKT_CONTD};
use crate::umem::{Batch, Frame, Framing, Packet, Region};

/// The kernel defines only low bits of a descriptor's options. xskit keeps the packet's
/// [origin](origin_of) in the upper 16, and clears them before a descriptor goes to a TX ring.
const ORIGIN_SHIFT: u32 = 16;

/// Where in its frame the packet started when it was received with metadata. It is 0 for any other
/// packet, whose row in the table is then left over from an earlier one.
#[inline]
fn origin_of(desc: &Desc) -> usize {
    (desc.options >> ORIGIN_SHIFT) as usize
}

impl Region {
    #[inline]
    pub(crate) fn rx_format(&self) -> Option<&RxFormat> {
        self.rx_metadata.as_ref().map(|table| &table.format)
    }

    /// # Safety
    ///
    /// `desc` is of this UMEM, and borrowed from its owner.
    #[inline]
    unsafe fn metadata_of<T: Metadata>(&self, desc: &Desc) -> Option<T> {
        let table = self.rx_metadata.as_ref()?;
        if origin_of(desc) == 0 || !table.format.is::<T>() || table.format.size != T::SIZE {
            return None;
        }
        let row = table.row(self.layout.index_of(desc.addr), T::SIZE);
        // SAFETY: the table was made for `T`, and only the frame's next receive writes this row.
        T::from_ne_bytes(unsafe { slice::from_raw_parts(row, T::SIZE) })
    }

    /// # Safety
    ///
    /// `desc` is of this UMEM, and borrowed from its owner.
    #[inline]
    unsafe fn hints_of(&self, desc: &Desc) -> Hints {
        // SAFETY: passed on to the caller.
        let Some(raw) = (unsafe { self.metadata_of::<RawHints>(desc) }) else {
            return Hints::default();
        };
        let front = (desc.addr - self.layout.base_of(desc.addr)) as usize;
        raw.decode(origin_of(desc), front, desc.len as usize)
    }

    /// Readies frames for the fill ring, so that no earlier bytes pass for metadata.
    ///
    /// # Safety
    ///
    /// The caller owns the frames at `bases`, and this is not a forked child.
    #[inline]
    pub(crate) unsafe fn clear_rx_metadata_markers(&self, bases: &[u64]) {
        if self.rx_metadata.is_some() {
            let start = self.base();
            let offset = self.layout.packet_offset() as usize - MARKER_LEN;
            for &base in bases {
                // SAFETY: the place lies in the frame's headroom.
                unsafe { start.add(base as usize + offset).cast::<u32>().write_unaligned(0) };
            }
        }
    }

    /// Whether this UMEM keeps metadata of the size of `bytes`: hints if `as_hints`, and otherwise
    /// a user's struct.
    #[cfg(feature = "testing")]
    pub(crate) fn takes_metadata(&self, bytes: &[u8], as_hints: bool) -> bool {
        self.rx_format().is_some_and(|own| own.size == bytes.len() && own.is_hints() == as_hints)
    }

    /// Writes `bytes` and the marker before the packet at `addr`, as an XDP program would.
    ///
    /// # Safety
    ///
    /// The caller owns the frame, `addr` is the usual start in it, and the UMEM
    /// [takes](Self::takes_metadata) `bytes`.
    #[cfg(feature = "testing")]
    pub(crate) unsafe fn write_metadata(&self, addr: u64, bytes: &[u8]) {
        let Some(format) = self.rx_format() else { return };
        // SAFETY: `MAX_SIZE` and the marker fit the headroom.
        unsafe {
            let marker = self.base().add(addr as usize - MARKER_LEN).as_ptr();
            marker.cast::<u32>().write_unaligned(format.marker);
            ptr::copy_nonoverlapping(bytes.as_ptr(), marker.sub(bytes.len()), bytes.len());
        }
    }
}

impl<F: Framing> Batch<F> {
    /// The [`Hints`] of each packet, in order.
    ///
    /// ```
    /// # use xskit::umem::Hints;
    /// # use xskit::{Socket, SocketOptions, Umem, testing::MemoryKernel};
    /// # let umem = Umem::builder().rx_hints(true).build()?;
    /// # let (mut kernel, queues) = MemoryKernel::new(&umem, &SocketOptions::new())?;
    /// # let (mut socket, mut batch) = (Socket::new(queues)?, umem.batch(8));
    /// # let mut hints = Hints::default();
    /// # hints.hash = Some(7);
    /// # assert!(kernel.deliver_with_hints(&[0; 60], hints));
    /// socket.recv(&mut batch)?;
    /// for (packet, hints) in batch.iter().zip(batch.hints()) {
    ///     assert_eq!((packet.len(), hints.hash), (60, Some(7)));
    /// }
    /// # Ok::<(), xskit::Error>(())
    /// ```
    #[inline]
    pub fn hints(&self) -> impl Iterator<Item = Hints> {
        // SAFETY: the batch owns the descriptor, and stays borrowed.
        self.descs_by_packet().map(|pieces| unsafe { self.region.hints_of(&pieces[0]) })
    }

    /// For each packet in order, the struct that the XDP program put before it.
    /// [`Packet::metadata`] says when that is `None`, and what the program must do.
    ///
    /// ```
    /// xskit::rx_metadata! {
    ///     struct Verdict = "verdict" { tenant: u32 }
    /// }
    ///
    /// # use xskit::{Socket, SocketOptions, Umem, testing::MemoryKernel};
    /// # let umem = Umem::builder().rx_metadata::<Verdict>().build()?;
    /// # let (mut kernel, queues) = MemoryKernel::new(&umem, &SocketOptions::new())?;
    /// # let (mut socket, mut batch) = (Socket::new(queues)?, umem.batch(8));
    /// # assert!(kernel.deliver_with_metadata(&[0; 60], &7_u32.to_ne_bytes()));
    /// socket.recv(&mut batch)?;
    /// let tenants = batch.metadata::<Verdict>().flatten().map(|verdict| verdict.tenant);
    /// assert!(tenants.eq([7]));
    /// # Ok::<(), xskit::Error>(())
    /// ```
    #[inline]
    pub fn metadata<T: Metadata>(&self) -> impl Iterator<Item = Option<T>> {
        // SAFETY: the batch owns the descriptor, and stays borrowed.
        self.descs_by_packet().map(|pieces| unsafe { self.region.metadata_of(&pieces[0]) })
    }

    /// Saves the metadata of every packet, all of which have just been received.
    #[inline(never)]
    pub(crate) fn save_metadata(&mut self) {
        match self.region.rx_format().map(|format| format.size) {
            // With a constant size, the copy is a few moves and no call.
            Some(RawHints::SIZE) => self.save_rows(RawHints::SIZE),
            Some(size) => self.save_rows(size),
            None => {}
        }
    }

    /// `size` is the format's. Only the first piece of a packet can have metadata.
    #[inline(always)]
    fn save_rows(&mut self, size: usize) {
        let Some(table) = &self.region.rx_metadata else { return };
        // Copied out of the loop, where the writes through pointers would have them loaded again.
        let start = self.region.base();
        let layout = self.region.layout;
        let wanted = table.format.marker;
        let mut is_first = true;
        for desc in &mut self.descs[..self.len] {
            let origin = (desc.addr - layout.base_of(desc.addr)) as usize;
            if is_first && origin >= size + MARKER_LEN {
                let row = table.row(layout.index_of(desc.addr), size);
                // SAFETY: the struct and its marker lie in the frame, which the batch owns along
                // with its row.
                unsafe {
                    let marker = start.add(desc.addr as usize - MARKER_LEN).as_ptr();
                    if marker.cast::<u32>().read_unaligned() == wanted {
                        // `clear_rx_metadata_markers` clears only the place before the default packet
                        // start. A program that moved the start left this marker elsewhere.
                        marker.cast::<u32>().write_unaligned(0);
                        ptr::copy_nonoverlapping(marker.sub(size), row, size);
                        desc.options |= (origin as u32) << ORIGIN_SHIFT;
                    }
                }
            }
            is_first = !F::MULTI || desc.options & XDP_PKT_CONTD == 0;
        }
    }

    /// Clears the origin in the first `pieces` descriptors: the kernel rejects a TX descriptor with
    /// options that it does not know.
    pub(crate) fn forget_metadata(&mut self, pieces: usize) {
        for desc in &mut self.descs[..self.len][..pieces] {
            desc.options &= (1 << ORIGIN_SHIFT) - 1;
        }
    }
}

impl Packet<'_> {
    /// The hints that the packet was received with. With several pieces, the first has them.
    ///
    /// ```
    /// # use xskit::umem::Hints;
    /// # use xskit::{Socket, SocketOptions, Umem, testing::MemoryKernel};
    /// # let umem = Umem::builder().rx_hints(true).build()?;
    /// # let (mut kernel, queues) = MemoryKernel::new(&umem, &SocketOptions::new())?;
    /// # let (mut socket, mut batch) = (Socket::new(queues)?, umem.batch(8));
    /// # let mut hints = Hints::default();
    /// # hints.hash = Some(7);
    /// # assert!(kernel.deliver_with_hints(&[0; 60], hints));
    /// socket.recv(&mut batch)?;
    /// batch.retain_mut(|packet| packet.hints().hash == Some(7));
    /// assert_eq!(batch.len(), 1);
    /// # Ok::<(), xskit::Error>(())
    /// ```
    #[inline]
    pub fn hints(&self) -> Hints {
        // SAFETY: the descriptor is borrowed from its owner.
        unsafe { self.region.hints_of(self.desc) }
    }

    /// The struct that the XDP program put before the packet. With several pieces, the first has it.
    ///
    /// `None` if the program wrote none, if the packet was made here, or if the UMEM was not built
    /// [for `T`](crate::umem::UmemBuilder::rx_metadata).
    ///
    /// A program that pushes its struct must do so for every packet that it sends to a socket, and
    /// drop one where that fails. Otherwise a packet can show an earlier one's struct, or, if the
    /// program has stripped a header, bytes that the sender chose.
    ///
    /// ```
    /// xskit::rx_metadata! {
    ///     struct Verdict = "verdict" { tenant: u32 }
    /// }
    ///
    /// # use xskit::{Socket, SocketOptions, Umem, testing::MemoryKernel};
    /// # let umem = Umem::builder().rx_metadata::<Verdict>().build()?;
    /// # let (mut kernel, queues) = MemoryKernel::new(&umem, &SocketOptions::new())?;
    /// # let (mut socket, mut batch) = (Socket::new(queues)?, umem.batch(8));
    /// # assert!(kernel.deliver_with_metadata(&[0; 60], &7_u32.to_ne_bytes()));
    /// socket.recv(&mut batch)?;
    /// batch.retain_mut(|packet| matches!(packet.metadata(), Some(Verdict { tenant: 7 })));
    /// assert_eq!(batch.len(), 1);
    /// # Ok::<(), xskit::Error>(())
    /// ```
    #[inline]
    pub fn metadata<T: Metadata>(&self) -> Option<T> {
        // SAFETY: the descriptor is borrowed from its owner.
        unsafe { self.region.metadata_of(self.desc) }
    }
}

impl<F: Framing> Frame<F> {
    /// The hints that the packet was received with.
    #[inline]
    pub fn hints(&self) -> Hints {
        // SAFETY: `self` owns the descriptor.
        unsafe { self.region().hints_of(&self.desc) }
    }

    /// The struct that the XDP program put before the packet. [`Packet::metadata`] says when that
    /// is `None`, and what the program must do.
    #[inline]
    pub fn metadata<T: Metadata>(&self) -> Option<T> {
        // SAFETY: `self` owns the descriptor.
        unsafe { self.region().metadata_of(&self.desc) }
    }
}
