//! What a packet asks of the device that sends it.
//!
//! The kernel reads a request from the bytes just before the packet. A packet's front can move, so
//! requests wait in a table beside the UMEM, and are written there only when it is sent.

use std::mem::offset_of;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU16, AtomicU64};

use crate::checksum::Checksum;
use crate::error::{ErrorKind, Fixed, Result};
use crate::sys::abi::{self, Desc, XDP_TX_METADATA};
use crate::umem::batch::UmemStart;
use crate::umem::{Batch, Framing, Packet, Region};

const NOT_ENABLED: Fixed = Fixed {
    kind: ErrorKind::InvalidInput,
    operation: "request a TX offload",
    reason: "the Umem has no room for requests",
    remedy: "build it with `UmemBuilder::tx_metadata(true)`",
};

const BAD_CHECKSUM: Fixed = Fixed {
    kind: ErrorKind::InvalidInput,
    operation: "request a checksum",
    reason: "its start or its field lies outside the packet's first piece, or at an odd distance",
    remedy: "request it again after resizing, or call `Packet::clear_requests`",
};

const NOT_FIRST: Fixed = Fixed {
    kind: ErrorKind::InvalidInput,
    operation: "send a packet",
    reason: "a piece other than the first has a request",
    remedy: "call `Packet::clear_requests` on that piece",
};

const NO_ROOM: Fixed = Fixed {
    kind: ErrorKind::InvalidInput,
    operation: "send a packet",
    reason: "an XDP program left under 24 bytes before it, which a Umem with TX metadata needs",
    remedy: "raise `UmemBuilder::headroom`, or copy the packet with `Batch::push`",
};

const NO_TIMESTAMPS: Fixed = Fixed {
    kind: ErrorKind::Unsupported,
    operation: "send a packet",
    reason: "it asks for a timestamp, which this driver lacks or which a kernel before Linux 6.17 \
             could write into a frame that is in use again",
    remedy: "check `SocketInfo::tx_offloads` first, or call `Packet::clear_requests`",
};

const NO_LAUNCH_TIME: Fixed = Fixed {
    kind: ErrorKind::Unsupported,
    operation: "send a packet",
    reason: "it has a launch time, which this driver or kernel lacks",
    remedy: "check `SocketInfo::tx_offloads` first, or call `Packet::clear_requests`",
};

/// The requests that a socket passes to the kernel.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
#[non_exhaustive]
pub struct TxOffloads {
    /// The kernel or the NIC computes requested checksums. If false, xskit does.
    pub checksum: bool,
    /// Packets can ask for a timestamp. If false, sending one that does is an error.
    pub timestamp: bool,
    /// Packets can have a launch time. If false, sending one that does is an error.
    pub launch_time: bool,
}

/// When a packet that [asked](Packet::request_timestamp) was sent.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub struct TxTimestamp {
    /// The number that came with the request.
    pub token: u64,
    /// The NIC's clock in zero-copy mode, and `CLOCK_TAI` in copy mode. `None` if none was written.
    pub nanoseconds: Option<u64>,
}

/// The TX offloads that one frame's packet asks for. They are valid only while its descriptor has
/// the option `XDP_TX_METADATA`, so a reused frame starts with none, and no row needs clearing.
///
/// Only the frame's owner touches this. The fields are atomic just so that they can be written through a
/// shared reference.
#[derive(Default)]
pub(in crate::umem) struct TxRequest {
    /// The `flags` of the kernel's `xsk_tx_metadata`.
    flags: AtomicU16,
    /// Counted from the frame's base, so that it stays right when the packet's front moves.
    checksum_start: AtomicU16,
    /// Counted from `checksum_start`.
    checksum_offset: AtomicU16,
    /// Where in the frame the kernel will write a timestamp, or 0 for none. Set at each send, and
    /// read at the completion, which has no options.
    timestamp_at: AtomicU16,
    /// In nanoseconds of the NIC's clock.
    launch_time: AtomicU64,
    /// The bytes at `timestamp_at` when the packet was sent. The kernel writes the timestamp over
    /// the request, so if they are unchanged at the completion, it wrote none.
    overwritten_by_timestamp: AtomicU64,
    /// The user's number for the timestamp.
    token: AtomicU64,
}

impl Region {
    fn request_of(&self, addr: u64) -> Option<&TxRequest> {
        self.requests.get(self.layout.index_of(addr) as usize)
    }

    /// The timestamp of the packet that has completed at `addr`, if it asked for one.
    ///
    /// # Safety
    ///
    /// `addr` has just come from a completion ring, so the caller owns its frame.
    pub(crate) unsafe fn timestamp_of(&self, addr: u64) -> Option<TxTimestamp> {
        let request = self.request_of(addr)?;
        let in_frame = request.timestamp_at.load(Relaxed);
        if in_frame == 0 {
            return None;
        }
        let at = self.layout.base_of(addr) as usize + usize::from(in_frame);
        // SAFETY: the place lies in the metadata that was written for this frame.
        let value = unsafe { self.base().add(at).cast::<u64>().read_unaligned() };
        let was_written = value != request.overwritten_by_timestamp.load(Relaxed) && value != 0;
        let nanoseconds = if was_written { Some(value) } else { None };
        Some(TxTimestamp { token: request.token.load(Relaxed), nanoseconds })
    }
}

/// Requests need [`UmemBuilder::tx_metadata`](crate::umem::UmemBuilder::tx_metadata). They stay with the
/// packet as it moves and resizes. With several pieces, they go on the first.
impl<'a> Packet<'a> {
    /// Adds `flag` to the packet's request, and gives the request for its values to be set.
    fn request(&mut self, flag: u16) -> Result<&'a TxRequest> {
        let request = self.region.request_of(self.desc.addr).ok_or_else(|| NOT_ENABLED.error())?;
        let earlier =
            if self.desc.options & XDP_TX_METADATA == 0 { 0 } else { request.flags.load(Relaxed) };
        request.flags.store(earlier | flag, Relaxed);
        self.desc.options |= XDP_TX_METADATA;
        Ok(request)
    }

    /// Has the Internet checksum of the bytes from `start` to the end stored at `start + offset`
    /// when the packet is sent: by the device if it can, and by xskit otherwise.
    ///
    /// The field must hold the folded sum of the pseudo-header.
    /// [`udp::request_checksum`](crate::packet::udp::request_checksum) does both for UDP.
    ///
    /// ```
    /// # let umem = xskit::Umem::builder().frames(64).tx_metadata(true).build()?;
    /// # let mut batch = umem.batch(8);
    /// # batch.push(&[0; 60])?;
    /// for mut packet in &mut batch {
    ///     // TCP after 14 bytes of Ethernet and 20 of IPv4. Its checksum is 16 bytes into its header.
    ///     packet.request_checksum(34, 16)?;
    /// }
    /// # Ok::<(), xskit::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`ErrorKind::InvalidInput`] if the field is outside the packet, or the UMEM has no metadata.
    pub fn request_checksum(&mut self, start: usize, offset: usize) -> Result<()> {
        if offset % 2 == 1 || start.saturating_add(offset).saturating_add(2) > self.len() {
            return Err(BAD_CHECKSUM.error());
        }
        let in_frame = self.offset_in_frame() + start;
        let request = self.request(abi::XDP_TXMD_CHECKSUM)?;
        request.checksum_start.store(in_frame as u16, Relaxed);
        request.checksum_offset.store(offset as u16, Relaxed);
        Ok(())
    }

    /// Asks when the packet is sent. Once its completion is reaped,
    /// [`SocketInfo::next_timestamp`](crate::queue::SocketInfo::next_timestamp) gives the time with `token`.
    ///
    /// ```
    /// # let umem = xskit::Umem::builder().frames(64).tx_metadata(true).build()?;
    /// # let mut batch = umem.batch(8);
    /// # batch.push(&[0; 60])?;
    /// for (token, mut packet) in (0..).zip(&mut batch) {
    ///     packet.request_timestamp(token)?;
    /// }
    /// # Ok::<(), xskit::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`ErrorKind::InvalidInput`] if the UMEM has no metadata.
    pub fn request_timestamp(&mut self, token: u64) -> Result<()> {
        let request = self.request(abi::XDP_TXMD_TIMESTAMP)?;
        request.token.store(token, Relaxed);
        Ok(())
    }

    /// Asks the NIC to hold the packet until its own clock reads `nanoseconds`. In copy mode the
    /// kernel passes this on to any device, and one without the feature, such as veth, ignores it. igc and
    /// stmmac ignore it too, until the queue has an ETF qdisc with `offload`.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::InvalidInput`] if the UMEM has no metadata.
    pub fn request_launch_time(&mut self, nanoseconds: u64) -> Result<()> {
        let request = self.request(abi::XDP_TXMD_LAUNCH_TIME)?;
        request.launch_time.store(nanoseconds, Relaxed);
        Ok(())
    }

    /// Withdraws every request.
    pub fn clear_requests(&mut self) {
        self.desc.options &= !XDP_TX_METADATA;
    }
}

impl<F: Framing> Batch<F> {
    /// Makes the packet in the descriptors `range` ready for a TX ring. It writes the request in
    /// front of the packet, and computes a checksum that `offloads` lacks. It refuses whatever the
    /// kernel would, since that would block the ring for good; the packet is then unchanged.
    pub(crate) fn write_request(
        &mut self,
        range: Range<usize>,
        offloads: TxOffloads,
    ) -> Result<()> {
        let region = &*self.region;
        let pieces = &mut self.descs[..self.len][range];
        let base = UmemStart(region.base());
        // A completion has no options, so this alone says that the frame awaits no timestamp.
        for request in pieces.iter().filter_map(|desc| region.request_of(desc.addr)) {
            request.timestamp_at.store(0, Relaxed);
        }
        if pieces.iter().skip(1).any(|desc| desc.options & XDP_TX_METADATA != 0) {
            return Err(NOT_FIRST.error());
        }
        // On a UMEM with TX metadata, the kernel validates every descriptor as if the metadata lay
        // before it, whether or not it has a request.
        let front_of = |desc: &Desc| (desc.addr - region.layout.base_of(desc.addr)) as usize;
        if pieces.iter().any(|desc| front_of(desc) < size_of::<abi::TxMetadata>()) {
            return Err(NO_ROOM.error());
        }
        // Some kernels read a request there in zero-copy mode even if the descriptor announces none.
        for desc in pieces.iter() {
            let at = desc.addr as usize - size_of::<abi::TxMetadata>();
            // SAFETY: the place of the flags lies in the frame, which the batch owns.
            unsafe { region.base().add(at).cast::<u64>().write_unaligned(0) };
        }
        let first = pieces[0];
        if first.options & XDP_TX_METADATA == 0 {
            return Ok(());
        }
        let Some(request) = region.request_of(first.addr) else { return Ok(()) };
        let mut flags = request.flags.load(Relaxed);
        if flags & abi::XDP_TXMD_TIMESTAMP != 0 && !offloads.timestamp {
            return Err(NO_TIMESTAMPS.error());
        }
        if flags & abi::XDP_TXMD_LAUNCH_TIME != 0 && !offloads.launch_time {
            return Err(NO_LAUNCH_TIME.error());
        }
        let front = front_of(&first);
        let mut start = 0;
        let mut offset = 0;
        if flags & abi::XDP_TXMD_CHECKSUM != 0 {
            offset = usize::from(request.checksum_offset.load(Relaxed));
            // The packet may have been resized since the request, at either end.
            let start_in_frame = usize::from(request.checksum_start.load(Relaxed));
            if start_in_frame < front {
                return Err(BAD_CHECKSUM.error());
            }
            start = start_in_frame - front;
            if start + offset + 2 > first.len as usize {
                return Err(BAD_CHECKSUM.error());
            }
            if !offloads.checksum {
                // SAFETY: the batch owns the descriptors and keeps their UMEM.
                unsafe { finish_checksum(base, pieces, start, offset) };
                flags &= !abi::XDP_TXMD_CHECKSUM;
            }
        }
        if flags == 0 {
            pieces[0].options &= !XDP_TX_METADATA;
            return Ok(());
        }
        let metadata_at = front - size_of::<abi::TxMetadata>();
        let checksum = [start as u16, offset as u16, 0, 0];
        let metadata = abi::TxMetadata {
            flags: flags.into(),
            checksum,
            launch_time: request.launch_time.load(Relaxed),
        };
        if flags & abi::XDP_TXMD_TIMESTAMP != 0 {
            // `xsk_tx_metadata` is a union: the timestamp will replace the checksum's fields.
            let bytes = std::array::from_fn(|index| checksum[index / 2].to_ne_bytes()[index % 2]);
            request.overwritten_by_timestamp.store(u64::from_ne_bytes(bytes), Relaxed);
            let timestamp_at = metadata_at + offset_of!(abi::TxMetadata, checksum);
            request.timestamp_at.store(timestamp_at as u16, Relaxed);
        }
        let at = first.addr as usize - size_of::<abi::TxMetadata>();
        // SAFETY: the place lies in the frame, which the batch owns.
        unsafe { region.base().add(at).cast::<abi::TxMetadata>().write_unaligned(metadata) };
        Ok(())
    }

    /// For packets that leave by no TX ring: computes the checksums that they request, and withdraws all
    /// their requests.
    pub(crate) fn settle_requests(&mut self) -> Result<()> {
        let offloads = TxOffloads { checksum: false, timestamp: true, launch_time: true };
        let mut packet = 0..0;
        while self.region.layout.has_tx_metadata() && packet.end < self.len {
            packet = self.pieces_of_packet_at(packet.end);
            if self.descs[packet.start].options & XDP_TX_METADATA != 0 {
                self.write_request(packet.clone(), offloads)?;
                self.descs[packet.start].options &= !XDP_TX_METADATA;
            }
        }
        Ok(())
    }

    /// Withdraws the requests of the first packet, so that its checksum is not finished a second time.
    pub(crate) fn withdraw_first_request(&mut self) {
        self.descs[0].options &= !XDP_TX_METADATA;
    }
}

/// Stores the checksum of the bytes from `start` on at `start + offset`, as a NIC would.
///
/// # Safety
///
/// Each of `pieces` is borrowed from its owner, which keeps the UMEM of `base` mapped.
unsafe fn finish_checksum(base: UmemStart, pieces: &mut [Desc], start: usize, offset: usize) {
    let mut sum = Checksum::default();
    let mut summed = 0;
    for (index, desc) in pieces.iter().enumerate() {
        // SAFETY: passed on to the caller.
        let mut bytes = unsafe { base.bytes(desc) };
        if index == 0 {
            bytes = &bytes[start..];
        }
        sum = sum.add_at(summed, bytes);
        summed += bytes.len();
    }
    // SAFETY: passed on to the caller.
    let first = unsafe { base.bytes_mut(&mut pieces[0]) };
    first[start + offset..][..2].copy_from_slice(&sum.finish_nonzero());
}

#[cfg(test)]
mod tests {
    use crate::umem::{TxOffloads, Umem};

    #[test]
    fn a_packet_with_no_room_before_it_is_refused_and_keeps_its_request() {
        let mut batch = Umem::builder().frames(1).tx_metadata(true).build().unwrap().batch(1);
        let offloads = TxOffloads { timestamp: true, ..TxOffloads::default() };
        batch.push(&[0; 60]).unwrap();
        batch.get_mut(0).unwrap().request_timestamp(1).unwrap();
        // One byte too close to the frame's base, where only an XDP program can move a packet.
        batch.descs[0].addr = 23;
        let error = batch.write_request(0..1, offloads).unwrap_err();
        assert!(error.reason().contains("24 bytes"), "{error}");
        batch.descs[0].addr = 24;
        batch.write_request(0..1, offloads).unwrap();
        assert_eq!(batch.descs[0].options, super::XDP_TX_METADATA);
    }
}
