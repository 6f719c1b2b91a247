//! A NIC and its driver in zero-copy mode: their own two rings, and the NAPI poll that serves them.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::SeqCst;

use super::pool::{BufferPool, IncomingPacket};
use super::profile::{Behaviour, Completes, Profile, Refills, Sleeps};
use crate::device::LINK_OVERHEAD;
use crate::ring::RingMemory;
use crate::sys::abi::{self, Desc, TxMetadata, XDP_TX_METADATA};

/// Intel's NICs may not send a shorter packet.
const SHORTEST: usize = 17;

/// A packet in the NIC's TX ring.
#[derive(Debug)]
struct QueuedPacket {
    /// `None` if nothing of the UMEM will be on the wire. It is a copy, since a driver that miscounts
    /// can complete the frames before they are sent.
    bytes: Option<Vec<u8>>,
    slots: usize,
    /// How many completions the driver counts for it.
    completions: u32,
    ends_batch: bool,
}

#[derive(Debug)]
pub(super) struct SimulatedDriver {
    pub(super) profile: Profile,
    pub(super) faults: Vec<&'static str>,
    need_wakeup: bool,
    fill: RingMemory<u64>,
    comp: RingMemory<u64>,
    /// The frames in the NIC's RX ring, and how many slots it has used before them.
    posted: VecDeque<u64>,
    used: usize,
    /// Frames that it has yet to free, each with the number of the slot that it was in.
    held: VecDeque<(usize, u64)>,
    /// The NIC's TX ring, of which the first `sent` are on the wire.
    queued: VecDeque<QueuedPacket>,
    sent: usize,
    /// The index of the next completion slot to write an address to.
    reserved: u32,
}

impl SimulatedDriver {
    /// # Safety
    ///
    /// Nothing else produces into `comp`, which is new, and whose consumer expects a driver.
    pub(super) unsafe fn new(
        profile: Profile,
        need_wakeup: bool,
        fill: RingMemory<u64>,
        comp: RingMemory<u64>,
    ) -> Self {
        let reserved = comp.produced();
        Self {
            profile,
            faults: Vec::new(),
            need_wakeup,
            fill,
            comp,
            posted: VecDeque::new(),
            used: 0,
            held: VecDeque::new(),
            queued: VecDeque::new(),
            sent: 0,
            reserved,
        }
    }

    fn fault(&mut self, what: &'static str) {
        if !self.faults.contains(&what) {
            self.faults.push(what);
        }
    }

    /// Brings its answer to a kick up to date.
    pub(super) fn update_refusal(&self, pool: &BufferPool) {
        let mut refusal = None;
        if !self.profile.has_carrier {
            refusal = self.profile.without_carrier;
        }
        if refusal.is_none() && !pool.syscalls.has_program.load(SeqCst) {
            refusal = self.profile.without_program;
        }
        pool.syscalls.refusal.store(refusal.map_or(0, |errno| errno as i32), SeqCst);
    }

    /// Runs the poll if a kick, or the last poll, has asked for one.
    pub(super) fn poll_if_scheduled(&mut self, pool: &mut BufferPool) {
        if pool.syscalls.is_scheduled.swap(false, SeqCst) {
            self.poll(pool, true);
        }
    }

    pub(super) fn interrupt(&mut self, pool: &mut BufferPool) {
        let is_kicked = pool.syscalls.is_scheduled.swap(false, SeqCst);
        self.poll(pool, is_kicked);
    }

    /// How many completions it has published, modulo 2^32.
    pub(super) fn completed(&self) -> u32 {
        self.comp.produced()
    }

    fn poll(&mut self, pool: &mut BufferPool, is_kicked: bool) {
        pool.update_sockets();
        let mut is_busy = self.clean();
        // A flag goes up before the last look at its ring, or both sides could sleep.
        self.flag_tx(pool, false);
        let can_send = self.profile.has_carrier && pool.syscalls.refusal.load(SeqCst) == 0;
        let looks_at_tx = is_kicked || !self.profile.has(Behaviour::SendsOnlyWhenKicked);
        if can_send && looks_at_tx && self.take_packets(pool) {
            is_busy = true;
        }
        let is_asleep = self.refill(pool);
        // Without `need_wakeup` nobody would wake it, so it keeps polling for frames.
        if is_asleep && !self.need_wakeup && self.profile.sleeps != Sleeps::UnlessBusy {
            is_busy = true;
        }
        let is_awake = is_busy && self.profile.sleeps == Sleeps::UnlessBusy;
        self.flag_tx(pool, is_awake);
        self.fill.set_needs_wakeup(self.need_wakeup && is_asleep && !is_awake);
        pool.syscalls.is_scheduled.fetch_or(is_busy, SeqCst);
    }

    fn flag_tx(&self, pool: &BufferPool, is_awake: bool) {
        let is_sending = self.profile.has(Behaviour::AwakeWhileSending) && !self.queued.is_empty();
        for ring in pool.tx_rings() {
            ring.set_needs_wakeup(!is_awake && !is_sending);
        }
    }

    /// Completes what it can. It says whether its budget left some.
    fn clean(&mut self) -> bool {
        let is_idle = self.sent == self.queued.len();
        let done = match self.profile.completes {
            Completes::OnceAllAreSent if !is_idle => 0,
            Completes::Every(count) if !is_idle => self.sent - self.sent % count,
            Completes::InBatches => self
                .queued
                .range(..self.sent)
                .rposition(|packet| packet.ends_batch)
                .map_or(0, |at| at + 1),
            _ => self.sent,
        };
        let cleaned = done.min(self.profile.complete_budget);
        self.sent -= cleaned;
        let count = self.queued.drain(..cleaned).map(|packet| packet.completions).sum();
        // SAFETY: as promised to `new`.
        unsafe { self.comp.submit(count) };
        cleaned < done
    }

    fn free_slots(&self) -> usize {
        let used: usize = self.queued.iter().map(|packet| packet.slots).sum();
        self.profile.rings.tx as usize - 1 - used
    }

    /// Moves packets from the sockets' TX rings to the NIC's, and says whether its budget ran out.
    fn take_packets(&mut self, pool: &mut BufferPool) -> bool {
        let mut free = self.free_slots();
        let mut taken = 0;
        let mut descs = Vec::new();
        let is_careless = self.profile.has(Behaviour::TakesBeforeLooking);
        while taken < self.profile.take_budget {
            let room = self.comp.size() - self.reserved.wrapping_sub(self.comp.consumed());
            let believed_free = if is_careless { free.max(1) } else { free };
            if !pool.take_packet(believed_free.min(room as usize), &mut descs) {
                break;
            }
            let bytes = self.read(pool, &descs);
            for desc in &descs {
                // SAFETY: as promised to `new`, and there was room.
                unsafe { self.comp.reserve(self.reserved, desc.addr & !1) };
                self.reserved = self.reserved.wrapping_add(1);
            }
            if free == 0 {
                self.fault("it lost a packet at a full TX ring");
                break;
            }
            let slots = descs.len();
            self.queued.push_back(QueuedPacket {
                bytes,
                slots,
                completions: slots as u32,
                ends_batch: false,
            });
            free -= slots;
            taken += slots;
        }
        if let Some(last) = self.queued.back_mut() {
            last.ends_batch = true;
        }
        let first_ring = pool.tx_rings().next().map_or(0, RingMemory::size) as usize;
        // It copies a descriptor to the array before it finds that the completion ring is full.
        let looks_on = free > 0
            && taken < self.profile.take_budget
            && pool.tx_rings().any(|ring| ring.occupied() > 0);
        let used = if looks_on { taken + 1 } else { taken };
        if self.profile.has(Behaviour::TakesBatches) && !pool.has_one_socket() && used > first_ring
        {
            self.fault("it overran the kernel's array of TX descriptors");
        }
        taken >= self.profile.take_budget
    }

    /// What the NIC will send for `descs`, whose completion slots are not yet written.
    fn read(&mut self, pool: &BufferPool, descs: &[Desc]) -> Option<Vec<u8>> {
        if pool.region.layout.has_tx_metadata() {
            let place =
                Desc { addr: descs[0].addr - size_of::<TxMetadata>() as u64, len: 8, options: 0 };
            // SAFETY: a `TxQueue` leaves room for a request before each packet, in the same frame.
            let flags = u64::from_ne_bytes(unsafe { pool.bytes(&place) }.try_into().ok()?);
            if descs[0].options & XDP_TX_METADATA == 0 {
                if flags != 0 && self.profile.has(Behaviour::ReadsAnyRequest) {
                    self.fault("it took the bytes before a packet for a request");
                }
            } else if flags & u64::from(abi::XDP_TXMD_CHECKSUM) != 0 {
                self.fault("it left a requested checksum unfinished");
            }
        }
        // SAFETY: a frame cannot complete before its slot is written.
        let bytes =
            descs.iter().map(|desc| unsafe { pool.bytes(desc) }).collect::<Vec<_>>().concat();
        if bytes.len() < SHORTEST && self.profile.has(Behaviour::PadsNothing) {
            self.fault("it dropped a very short packet");
            return None;
        }
        Some(bytes)
    }

    /// Puts up to `count` packets of another interface in the NIC's TX ring, and says how many.
    pub(super) fn redirect(&mut self, count: usize) -> usize {
        let count = count.min(self.free_slots());
        let completions = if self.profile.has(Behaviour::CountsRedirects) { 1 } else { 0 };
        for _ in 0..count {
            self.queued.push_back(QueuedPacket {
                bytes: None,
                slots: 1,
                completions,
                ends_batch: true,
            });
        }
        count
    }

    /// Has the NIC send its next packet that came from a socket.
    pub(super) fn send(&mut self) -> Option<&[u8]> {
        while self.profile.has_carrier && self.sent < self.queued.len() {
            self.sent += 1;
            if self.queued[self.sent - 1].bytes.is_some() {
                return self.queued[self.sent - 1].bytes.as_deref();
            }
        }
        None
    }

    /// How many packets of sockets are on the wire and not yet completed.
    pub(super) fn in_flight(&self) -> usize {
        self.queued.range(..self.sent).filter(|packet| packet.bytes.is_some()).count()
    }

    /// Whether the NIC has a reason to interrupt for its TX ring.
    pub(super) fn has_sent(&self) -> bool {
        self.sent > 0
    }

    /// Posts frames to the NIC's RX ring, and says whether it now needs to be woken for more.
    fn refill(&mut self, pool: &mut BufferPool) -> bool {
        let size = self.profile.rings.rx as usize;
        let block = self.profile.block;
        let empty = size - self.posted.len();
        let is_due = match self.profile.refills {
            Refills::At(least) => empty >= least,
            Refills::OverOneIn(parts) => empty > size / parts,
            Refills::Never => false,
        };
        let wanted = if is_due { empty - empty % block } else { 0 };
        let before = self.posted.len();
        for _ in 0..wanted / block {
            // Refilling a slot frees the frame that it held one lap earlier.
            let end = self.used + self.posted.len() + block;
            let due = self.held.partition_point(|(slot, _)| slot + size < end);
            for (_, base) in self.held.drain(..due) {
                pool.free(base);
            }
            if pool.available(block) < block {
                break;
            }
            self.posted.extend((0..block).filter_map(|_| pool.alloc()));
        }
        let got = self.posted.len() - before;
        match self.profile.sleeps {
            Sleeps::Short => got < wanted || self.posted.is_empty(),
            Sleeps::NotFull => self.posted.len() < size,
            Sleeps::GotNothing => wanted > 0 && got == 0,
            Sleeps::UnlessBusy => true,
            Sleeps::Never => false,
        }
    }

    /// Receives a packet for the socket at position `to`, or for the kernel's stack. It says whether the
    /// packet got there.
    pub(super) fn receive(
        &mut self,
        pool: &mut BufferPool,
        to: Option<usize>,
        packet: IncomingPacket<'_>,
    ) -> bool {
        let layout = pool.region.layout;
        let copies = matches!(self.profile.refills, Refills::Never);
        let unit = if self.profile.has(Behaviour::RoundsRoom) { 1024 } else { 128 };
        let keeps_tail = layout.multi_buffer && !self.profile.has(Behaviour::FillsTail);
        let tail = if keeps_tail { abi::FRAGMENT_LIST as usize } else { 0 };
        let room = (layout.max_packet_len().saturating_sub(tail) / unit * unit).max(1);
        let pieces = packet.len.div_ceil(room);
        if !self.profile.has_carrier || packet.len > self.profile.mtu as usize + LINK_OVERHEAD {
            return false;
        }
        let max_pieces = if layout.multi_buffer { self.profile.max_pieces } else { 1 };
        if pieces > max_pieces {
            if packet.len <= layout.max_packet_len() && unit > 128 {
                self.fault("it cut or dropped a packet that fits a frame");
            }
            return false;
        }
        let has_program = pool.syscalls.has_program.load(SeqCst);
        let taker = to.filter(|&to| has_program && pool.has_room(to, pieces));
        let bases: Vec<_> = if copies {
            // Such a driver needs a frame only for a packet that a socket takes.
            if taker.is_none() {
                return to.is_none();
            }
            if pool.available(pieces) < pieces {
                return false;
            }
            (0..pieces).filter_map(|_| pool.alloc()).collect()
        } else if self.posted.len() < pieces {
            // A NIC with no frame drops the packet, and does not interrupt.
            return false;
        } else {
            self.posted.drain(..pieces).collect()
        };
        match taker {
            Some(to) => {
                let mut bytes = packet.bytes.map(<[u8]>::to_vec);
                let list = layout.max_packet_len().saturating_sub(abi::FRAGMENT_LIST as usize);
                // The kernel writes the list of fragments over whatever the NIC has put there.
                if pieces > 1
                    && list < room
                    && let Some(bytes) = &mut bytes
                {
                    bytes[list..room].fill(0);
                }
                // SAFETY: the frames came from `alloc`, and the rest was just checked.
                unsafe {
                    pool.deliver(
                        to,
                        IncomingPacket { bytes: bytes.as_deref(), ..packet },
                        &bases,
                        room,
                    )
                };
            }
            None if self.profile.has(Behaviour::FreesByBlock) => {
                self.held.extend((self.used..).zip(bases))
            }
            None => {
                for base in bases {
                    pool.free(base);
                }
            }
        }
        self.used += pieces;
        self.interrupt(pool);
        taker.is_some() || to.is_none()
    }
}
