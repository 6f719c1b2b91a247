//! What the kernel does with the rings of a device queue, whichever driver it has: `xsk_buff_pool`.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, PoisonError, Weak};
use std::{ptr, slice};

use super::syscalls::Syscalls;
use crate::queue::SocketInfo;
use crate::ring::{Consumer, Producer, RawSocket, RingMemory};
use crate::sys::abi::{Desc, UNALIGNED_OFFSET_SHIFT, XDP_PKT_CONTD};
use crate::umem::Region;

/// The kernel's ends of one socket's rings.
#[derive(Debug)]
struct SocketRings {
    socket: Weak<RawSocket>,
    rx: Option<Producer<Desc>>,
    tx: Option<(Consumer<Desc>, RingMemory<Desc>)>,
}

impl SocketRings {
    /// # Safety
    ///
    /// No other `SocketRings` is made for `socket`.
    unsafe fn new(socket: &Arc<RawSocket>) -> Self {
        // SAFETY: the socket's queues have the opposite end of each ring.
        unsafe {
            Self {
                socket: Arc::downgrade(socket),
                rx: socket.rx.clone().map(|ring| Producer::new(ring)),
                tx: socket.tx.clone().map(|ring| (Consumer::new(ring.clone()), ring)),
            }
        }
    }
}

/// A packet for a socket.
#[derive(Clone, Copy)]
pub(super) struct IncomingPacket<'a> {
    pub(super) len: usize,
    /// Of that length. `None` leaves the frames as they are.
    pub(super) bytes: Option<&'a [u8]>,
    /// Of a kind that the UMEM takes.
    pub(super) metadata: Option<&'a [u8]>,
}

#[derive(Debug)]
pub(super) struct BufferPool {
    pub(super) region: Arc<Region>,
    pub(super) syscalls: Arc<Syscalls>,
    fill: Consumer<u64>,
    /// Fill slots that were read. The consumer index shows them only once a packet is delivered.
    unpublished: usize,
    /// Frames whose packets did not reach a socket. They are used first.
    freed: Vec<u64>,
    /// The first socket comes first, and stays even when it is closed.
    sockets: Vec<SocketRings>,
    next_sender: usize,
    /// The UMEM watches this, to learn when the frames of closed queues are free again.
    _alive: Arc<()>,
}

impl BufferPool {
    /// # Safety
    ///
    /// The rings are new, and get only frames of `region`.
    pub(super) unsafe fn new(
        region: Arc<Region>,
        fill: RingMemory<u64>,
        first: &Arc<RawSocket>,
    ) -> Self {
        let alive = Arc::default();
        let syscalls = Syscalls {
            kernel: Arc::downgrade(&alive),
            has_program: true.into(),
            ..Syscalls::default()
        };
        // SAFETY: the queues get the opposite end of each ring.
        let (fill, first) = unsafe { (Consumer::new(fill), SocketRings::new(first)) };
        Self {
            region,
            syscalls: Arc::new(syscalls),
            fill,
            unpublished: 0,
            freed: Vec::new(),
            sockets: vec![first],
            next_sender: 0,
            _alive: alive,
        }
    }

    /// Catches up with the sockets that have joined or closed.
    pub(super) fn update_sockets(&mut self) {
        if self.syscalls.has_joined.swap(false, SeqCst) {
            let mut joined = self.syscalls.joined.lock().unwrap_or_else(PoisonError::into_inner);
            let open = joined.drain(..).filter_map(|socket| socket.upgrade());
            // SAFETY: each socket is put on that list once.
            self.sockets.extend(open.map(|socket| unsafe { SocketRings::new(&socket) }));
        }
        for position in (1..self.sockets.len()).rev() {
            if self.sockets[position].socket.strong_count() == 0 {
                self.sockets.remove(position);
            }
        }
    }

    /// Whether the first socket is the only one.
    #[inline]
    pub(super) fn has_one_socket(&self) -> bool {
        self.sockets.len() == 1 && !self.syscalls.has_joined.load(SeqCst)
    }

    /// The place of `socket` among the sockets, if it is one.
    pub(super) fn position(&mut self, socket: &SocketInfo) -> Option<usize> {
        self.update_sockets();
        self.sockets.iter().position(|rings| socket.is(&rings.socket))
    }

    pub(super) fn tx_rings(&self) -> impl Iterator<Item = &RingMemory<Desc>> {
        self.sockets.iter().filter_map(|rings| Some(&rings.tx.as_ref()?.1))
    }

    /// How many of `wanted` frames [`alloc`](Self::alloc) could give.
    pub(super) fn available(&mut self, wanted: usize) -> usize {
        let in_ring = self.fill.ready(self.unpublished + wanted) - self.unpublished;
        wanted.min(self.freed.len() + in_ring)
    }

    /// Gives the base of a frame to receive into, which is the caller's until it is freed or delivered.
    pub(super) fn alloc(&mut self) -> Option<u64> {
        if let Some(base) = self.freed.pop() {
            return Some(base);
        }
        self.fill.ready(self.unpublished + 1);
        let base = *self.fill.peek(self.unpublished)?;
        self.unpublished += 1;
        Some(base)
    }

    pub(super) fn free(&mut self, base: u64) {
        self.freed.push(base);
    }

    /// Whether the RX ring of the socket at position `to` has room for `pieces`.
    pub(super) fn has_room(&mut self, to: usize, pieces: usize) -> bool {
        self.sockets[to].rx.as_mut().is_some_and(|rx| rx.free(pieces) == pieces)
    }

    /// What to add to a frame's base for the address in its RX descriptor.
    fn encoded_offset(&self) -> u64 {
        let offset = u64::from(self.region.layout.packet_offset());
        if self.region.layout.is_aligned() { offset } else { offset << UNALIGNED_OFFSET_SHIFT }
    }

    /// Writes `packet` to the frames at `bases`, `room` bytes to each, and gives them to the socket at
    /// position `to`.
    ///
    /// # Safety
    ///
    /// The frames are from [`alloc`](Self::alloc) and just enough, a frame has that `room`, and the
    /// socket [has room](Self::has_room).
    pub(super) unsafe fn deliver(
        &mut self,
        to: usize,
        packet: IncomingPacket<'_>,
        bases: &[u64],
        room: usize,
    ) {
        let region = &self.region;
        let encoded = self.encoded_offset();
        let Some(rx) = &mut self.sockets[to].rx else { return };
        rx.produce(bases.len(), |done, descs| {
            for (desc, index) in descs.iter_mut().zip(done..) {
                let start = index * room;
                let end = packet.len.min(start + room);
                let addr = bases[index] + u64::from(region.layout.packet_offset());
                // SAFETY: the frame is ours, and both parts fit it.
                unsafe {
                    if index == 0
                        && let Some(metadata) = packet.metadata
                    {
                        region.write_metadata(addr, metadata);
                    }
                    if let Some(piece) = packet.bytes.map(|bytes| &bytes[start..end]) {
                        let at = region.base().add(addr as usize);
                        ptr::copy_nonoverlapping(piece.as_ptr(), at.as_ptr(), piece.len());
                    }
                }
                let options = if end < packet.len { XDP_PKT_CONTD } else { 0 };
                *desc = Desc { addr: bases[index] + encoded, len: (end - start) as u32, options };
            }
        });
        self.unpublished -= self.fill.consume(self.unpublished, |_, _| {});
    }

    /// Moves up to `count` frames from the fill ring to the first socket's RX ring, as packets of `len`
    /// bytes, and says how many. Nothing may have been [allocated](Self::alloc) and kept.
    #[inline]
    pub(super) fn deliver_run(&mut self, count: usize, len: u32) -> usize {
        let encoded = self.encoded_offset();
        let Some(rx) = &mut self.sockets[0].rx else { return 0 };
        let count = rx.free(self.fill.ready(count));
        self.fill.consume(count, |_, bases| {
            rx.produce(bases.len(), |done, descs| {
                for (desc, &base) in descs.iter_mut().zip(&bases[done..]) {
                    *desc = Desc { addr: base + encoded, len, options: 0 };
                }
            });
        })
    }

    /// Replaces `descs` with those of the next packet of any sender, if it has at most `max_pieces`.
    pub(super) fn take_packet(&mut self, max_pieces: usize, descs: &mut Vec<Desc>) -> bool {
        descs.clear();
        for _ in 0..self.sockets.len() {
            self.next_sender = (self.next_sender + 1) % self.sockets.len();
            let rings = &mut self.sockets[self.next_sender];
            // Holding it keeps the account from giving its packets up meanwhile.
            let socket = rings.socket.upgrade();
            if socket.is_none() && self.next_sender != 0 {
                continue;
            }
            let Some((tx, _)) = &mut rings.tx else { continue };
            let ready = tx.ready(max_pieces);
            let is_last =
                |&at: &usize| tx.peek(at).is_some_and(|desc| desc.options & XDP_PKT_CONTD == 0);
            if let Some(last) = (0..ready).find(is_last) {
                tx.consume(last + 1, |_, run| descs.extend_from_slice(run));
                return true;
            }
        }
        false
    }

    /// Moves what the first socket's TX ring holds straight to `comp`, and says how many frames.
    #[inline]
    pub(super) fn complete_run(&mut self, comp: &mut Producer<u64>) -> usize {
        let Some((tx, _)) = &mut self.sockets[0].tx else { return 0 };
        let count = comp.free(tx.ready(usize::MAX));
        tx.consume(count, |_, descs| {
            comp.produce(descs.len(), |done, slots| {
                for (slot, desc) in slots.iter_mut().zip(&descs[done..]) {
                    *slot = desc.addr & !1;
                }
            });
        })
    }

    /// # Safety
    ///
    /// `desc` is from [`take_packet`](Self::take_packet), and cannot complete during the borrow.
    pub(super) unsafe fn bytes(&self, desc: &Desc) -> &[u8] {
        // SAFETY: a TX ring holds valid descriptors only, and the frame is ours.
        unsafe {
            slice::from_raw_parts(
                self.region.base().add(desc.addr as usize).as_ptr(),
                desc.len as usize,
            )
        }
    }
}
