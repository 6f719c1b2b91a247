//! What the kernel does with the rings of a device queue, whichever driver it has: `xsk_buff_pool`.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, PoisonError, Weak};
use std::{ptr, slice};

use crate::queue::SocketInfo;
use crate::ring::{Consumer, Producer, RawSocket, RingMemory, StandIn};
use crate::sys::abi::{Desc, UNALIGNED_OFFSET_SHIFT, XDP_PKT_CONTD};
use crate::umem::Region;

/// The kernel's ends of one socket's rings.
#[derive(Debug)]
struct Member {
    socket: Weak<RawSocket>,
    rx: Option<Producer<Desc>>,
    tx: Option<(Consumer<Desc>, RingMemory<Desc>)>,
}

impl Member {
    /// # Safety
    ///
    /// No other `Member` is made for `socket`.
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
pub(super) struct Arrival<'a> {
    pub(super) len: usize,
    /// Of that length. `None` leaves the frames as they are.
    pub(super) bytes: Option<&'a [u8]>,
    /// Of a kind that the UMEM takes.
    pub(super) metadata: Option<&'a [u8]>,
}

#[derive(Debug)]
pub(super) struct Pool {
    pub(super) region: Arc<Region>,
    pub(super) stand_in: Arc<StandIn>,
    fill: Consumer<u64>,
    /// Fill slots that were read. The consumer index shows them only once a packet is delivered.
    unpublished: usize,
    /// Frames whose packets did not reach a socket. They are used first.
    freed: Vec<u64>,
    /// The first socket comes first, and stays even when it is closed.
    members: Vec<Member>,
    next_sender: usize,
    /// The UMEM watches this, to learn when the frames of closed queues are free again.
    _alive: Arc<()>,
}

impl Pool {
    /// # Safety
    ///
    /// The rings are new, and get only frames of `region`.
    pub(super) unsafe fn new(
        region: Arc<Region>,
        fill: RingMemory<u64>,
        first: &Arc<RawSocket>,
    ) -> Self {
        let alive = Arc::default();
        let stand_in = StandIn {
            kernel: Arc::downgrade(&alive),
            has_program: true.into(),
            ..StandIn::default()
        };
        // SAFETY: the queues get the opposite end of each ring.
        let (fill, first) = unsafe { (Consumer::new(fill), Member::new(first)) };
        Self {
            region,
            stand_in: Arc::new(stand_in),
            fill,
            unpublished: 0,
            freed: Vec::new(),
            members: vec![first],
            next_sender: 0,
            _alive: alive,
        }
    }

    /// Catches up with the sockets that have joined or closed.
    pub(super) fn update_members(&mut self) {
        if self.stand_in.has_joined.swap(false, SeqCst) {
            let mut joined = self.stand_in.joined.lock().unwrap_or_else(PoisonError::into_inner);
            let open = joined.drain(..).filter_map(|socket| socket.upgrade());
            // SAFETY: each socket is put on that list once.
            self.members.extend(open.map(|socket| unsafe { Member::new(&socket) }));
        }
        self.members.extract_if(1.., |member| member.socket.strong_count() == 0).for_each(drop);
    }

    /// Whether the first socket is the only one.
    #[inline]
    pub(super) fn is_singular(&self) -> bool {
        self.members.len() == 1 && !self.stand_in.has_joined.load(SeqCst)
    }

    /// The place of `socket` among the members, if it is one.
    pub(super) fn position(&mut self, socket: &SocketInfo) -> Option<usize> {
        self.update_members();
        self.members.iter().position(|member| socket.is(&member.socket))
    }

    pub(super) fn tx_rings(&self) -> impl Iterator<Item = &RingMemory<Desc>> {
        self.members.iter().filter_map(|member| Some(&member.tx.as_ref()?.1))
    }

    /// How many of `wanted` frames [`alloc`](Self::alloc) could give.
    pub(super) fn available(&mut self, wanted: usize) -> usize {
        let in_ring = self.fill.ready(self.unpublished + wanted) - self.unpublished;
        wanted.min(self.freed.len() + in_ring)
    }

    /// Gives the base of a frame to receive into, which is the caller's until it is freed or delivered.
    pub(super) fn alloc(&mut self) -> Option<u64> {
        self.freed.pop().or_else(|| {
            self.fill.ready(self.unpublished + 1);
            self.fill.peek(self.unpublished).copied().inspect(|_| self.unpublished += 1)
        })
    }

    pub(super) fn free(&mut self, base: u64) {
        self.freed.push(base);
    }

    /// Whether the RX ring of member `to` has room for `pieces`.
    pub(super) fn has_room(&mut self, to: usize, pieces: usize) -> bool {
        self.members[to].rx.as_mut().is_some_and(|rx| rx.free(pieces) == pieces)
    }

    /// What to add to a frame's base for the address in its RX descriptor.
    fn encoded_offset(&self) -> u64 {
        let offset = u64::from(self.region.layout.packet_offset());
        if self.region.layout.is_aligned() { offset } else { offset << UNALIGNED_OFFSET_SHIFT }
    }

    /// Writes `packet` to the frames at `bases`, `room` bytes to each, and gives them to member `to`.
    ///
    /// # Safety
    ///
    /// The frames are from [`alloc`](Self::alloc) and just enough, a frame has that `room`, and the
    /// member [has room](Self::has_room).
    pub(super) unsafe fn deliver(
        &mut self,
        to: usize,
        packet: Arrival<'_>,
        bases: &[u64],
        room: usize,
    ) {
        let (region, encoded) = (&self.region, self.encoded_offset());
        let Some(rx) = &mut self.members[to].rx else { return };
        rx.produce(bases.len(), |done, descs| {
            for (desc, index) in descs.iter_mut().zip(done..) {
                let (start, end) = (index * room, packet.len.min((index + 1) * room));
                let addr = bases[index] + u64::from(region.layout.packet_offset());
                // SAFETY: the frame is ours, and both parts fit it.
                unsafe {
                    if let Some(metadata) = packet.metadata.filter(|_| index == 0) {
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
        let Some(rx) = &mut self.members[0].rx else { return 0 };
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
        for _ in 0..self.members.len() {
            self.next_sender = (self.next_sender + 1) % self.members.len();
            let member = &mut self.members[self.next_sender];
            // Holding it keeps the account from giving its packets up meanwhile.
            let socket = member.socket.upgrade();
            let is_open = socket.is_some() || self.next_sender == 0;
            let Some((tx, _)) = member.tx.as_mut().filter(|_| is_open) else { continue };
            let ready = tx.ready(max_pieces);
            let is_last =
                |&at: &usize| tx.peek(at).is_some_and(|it| it.options & XDP_PKT_CONTD == 0);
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
        let Some((tx, _)) = &mut self.members[0].tx else { return 0 };
        let count = comp.free(tx.ready(usize::MAX));
        tx.consume(count, |_, descs| {
            comp.produce(descs.len(), |done, slots| {
                slots
                    .iter_mut()
                    .zip(&descs[done..])
                    .for_each(|(slot, desc)| *slot = desc.addr & !1);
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
