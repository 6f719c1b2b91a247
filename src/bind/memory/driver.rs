//! A NIC and its driver in zero-copy mode: their own two rings, and the NAPI poll that serves them.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::SeqCst;

use super::pool::{Arrival, Pool};
use super::profile::{Completes, Habit, Profile, Refills, Sleeps};
use crate::device::LINK_OVERHEAD;
use crate::ring::RingMemory;
use crate::sys::abi::{self, Desc, TxMetadata, XDP_TX_METADATA};

/// Intel's NICs may not send a shorter packet.
const SHORTEST: usize = 17;

/// A packet in the NIC's TX ring.
#[derive(Debug)]
struct Queued {
    /// `None` if nothing of the UMEM will be on the wire. It is a copy, since a driver that miscounts
    /// can complete the frames before they are sent.
    bytes: Option<Vec<u8>>,
    slots: usize,
    /// How many completions the driver counts for it.
    completions: u32,
    ends_batch: bool,
}

#[derive(Debug)]
pub(super) struct Driver {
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
    queued: VecDeque<Queued>,
    sent: usize,
    /// The index of the next completion slot to write an address to.
    reserved: u32,
}

impl Driver {
    /// # Safety
    ///
    /// Nothing else produces into `comp`, which is new, and whose consumer expects a driver.
    pub(super) unsafe fn new(
        profile: Profile,
        need_wakeup: bool,
        fill: RingMemory<u64>,
        comp: RingMemory<u64>,
    ) -> Self {
        let (faults, posted, held, queued) = Default::default();
        let reserved = comp.produced();
        Self {
            profile,
            faults,
            need_wakeup,
            fill,
            comp,
            posted,
            used: 0,
            held,
            queued,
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
    pub(super) fn update_refusal(&self, pool: &Pool) {
        let Profile { without_program, without_carrier, has_carrier, .. } = self.profile;
        let for_program = without_program.filter(|_| !pool.stand_in.has_program.load(SeqCst));
        let refusal = without_carrier.filter(|_| !has_carrier).or(for_program);
        pool.stand_in.refusal.store(refusal.map_or(0, |errno| errno as i32), SeqCst);
    }

    /// Runs the poll if a kick, or the last poll, has asked for one.
    pub(super) fn poll_if_scheduled(&mut self, pool: &mut Pool) {
        if pool.stand_in.is_scheduled.swap(false, SeqCst) {
            self.poll(pool, true);
        }
    }

    pub(super) fn interrupt(&mut self, pool: &mut Pool) {
        let is_kicked = pool.stand_in.is_scheduled.swap(false, SeqCst);
        self.poll(pool, is_kicked);
    }

    /// How many completions it has published, modulo 2^32.
    pub(super) fn completed(&self) -> u32 {
        self.comp.produced()
    }

    fn poll(&mut self, pool: &mut Pool, is_kicked: bool) {
        pool.update_members();
        let mut is_busy = self.clean();
        // A flag goes up before the last look at its ring, or both sides could sleep.
        self.flag_tx(pool, false);
        let can_send = self.profile.has_carrier && pool.stand_in.refusal.load(SeqCst) == 0;
        if can_send && (is_kicked || !self.profile.has(Habit::SendsOnlyWhenKicked)) {
            is_busy |= self.take_packets(pool);
        }
        let is_asleep = self.refill(pool);
        is_busy |= is_asleep && !self.need_wakeup && self.profile.sleeps != Sleeps::UnlessBusy;
        let is_awake = is_busy && self.profile.sleeps == Sleeps::UnlessBusy;
        self.flag_tx(pool, is_awake);
        self.fill.set_needs_wakeup(self.need_wakeup && is_asleep && !is_awake);
        pool.stand_in.is_scheduled.fetch_or(is_busy, SeqCst);
    }

    fn flag_tx(&self, pool: &Pool, is_awake: bool) {
        let is_sending = self.profile.has(Habit::AwakeWhileSending) && !self.queued.is_empty();
        pool.tx_rings().for_each(|ring| ring.set_needs_wakeup(!is_awake && !is_sending));
    }

    /// Completes what it can. It says whether its budget left some.
    fn clean(&mut self) -> bool {
        let is_idle = self.sent == self.queued.len();
        let done = match self.profile.completes {
            Completes::OnceAllAreSent if !is_idle => 0,
            Completes::Every(count) if !is_idle => self.sent - self.sent % count,
            Completes::InBatches => {
                self.queued.range(..self.sent).rposition(|it| it.ends_batch).map_or(0, |at| at + 1)
            }
            _ => self.sent,
        };
        let cleaned = done.min(self.profile.budgets.1);
        self.sent -= cleaned;
        let count = self.queued.drain(..cleaned).map(|it| it.completions).sum();
        // SAFETY: as promised to `new`.
        unsafe { self.comp.submit(count) };
        cleaned < done
    }

    fn free_slots(&self) -> usize {
        let used: usize = self.queued.iter().map(|it| it.slots).sum();
        self.profile.rings.tx as usize - 1 - used
    }

    /// Moves packets from the sockets' TX rings to the NIC's, and says whether its budget ran out.
    fn take_packets(&mut self, pool: &mut Pool) -> bool {
        let (mut free, mut taken, mut descs) = (self.free_slots(), 0, Vec::new());
        let is_careless = self.profile.has(Habit::TakesBeforeLooking);
        while taken < self.profile.budgets.0 {
            let room = self.comp.size() - self.reserved.wrapping_sub(self.comp.consumed());
            if !pool.take_packet(free.max(is_careless.into()).min(room as usize), &mut descs) {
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
            self.queued.push_back(Queued {
                bytes,
                slots,
                completions: slots as u32,
                ends_batch: false,
            });
            (free, taken) = (free - slots, taken + slots);
        }
        if let Some(last) = self.queued.back_mut() {
            last.ends_batch = true;
        }
        let first_ring = pool.tx_rings().next().map_or(0, RingMemory::size) as usize;
        // It copies a descriptor to the array before it finds that the completion ring is full.
        let looks_on = free > 0
            && taken < self.profile.budgets.0
            && pool.tx_rings().any(|it| it.occupied() > 0);
        let used = taken + usize::from(looks_on);
        if self.profile.has(Habit::TakesBatches) && !pool.is_singular() && used > first_ring {
            self.fault("it overran the kernel's array of TX descriptors");
        }
        taken >= self.profile.budgets.0
    }

    /// What the NIC will send for `descs`, whose completion slots are not yet written.
    fn read(&mut self, pool: &Pool, descs: &[Desc]) -> Option<Vec<u8>> {
        if pool.region.layout.has_tx_metadata() {
            let place =
                Desc { addr: descs[0].addr - size_of::<TxMetadata>() as u64, len: 8, options: 0 };
            // SAFETY: a `TxQueue` leaves room for a request before each packet, in the same frame.
            let flags = u64::from_ne_bytes(unsafe { pool.bytes(&place) }.try_into().ok()?);
            if descs[0].options & XDP_TX_METADATA == 0 {
                if flags != 0 && self.profile.has(Habit::ReadsAnyRequest) {
                    self.fault("it took the bytes before a packet for a request");
                }
            } else if flags & u64::from(abi::XDP_TXMD_CHECKSUM) != 0 {
                self.fault("it left a requested checksum unfinished");
            }
        }
        // SAFETY: a frame cannot complete before its slot is written.
        let bytes =
            descs.iter().map(|desc| unsafe { pool.bytes(desc) }).collect::<Vec<_>>().concat();
        if bytes.len() < SHORTEST && self.profile.has(Habit::PadsNothing) {
            self.fault("it dropped a very short packet");
            return None;
        }
        Some(bytes)
    }

    /// Puts up to `count` packets of another interface in the NIC's TX ring, and says how many.
    pub(super) fn redirect(&mut self, count: usize) -> usize {
        let (count, completions) =
            (count.min(self.free_slots()), self.profile.has(Habit::CountsRedirects).into());
        let foreign = || Queued { bytes: None, slots: 1, completions, ends_batch: true };
        self.queued.extend((0..count).map(|_| foreign()));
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
        self.queued.range(..self.sent).filter(|it| it.bytes.is_some()).count()
    }

    /// Whether the NIC has a reason to interrupt for its TX ring.
    pub(super) fn has_sent(&self) -> bool {
        self.sent > 0
    }

    /// Posts frames to the NIC's RX ring, and says whether it now needs to be woken for more.
    fn refill(&mut self, pool: &mut Pool) -> bool {
        let (size, block) = (self.profile.rings.rx as usize, self.profile.block);
        let empty = size - self.posted.len();
        let is_due = match self.profile.refills {
            Refills::At(least) => empty >= least,
            Refills::OverOneIn(parts) => empty > size / parts,
            Refills::Never => false,
        };
        let (wanted, before) = (if is_due { empty - empty % block } else { 0 }, self.posted.len());
        for _ in 0..wanted / block {
            let end = self.used + self.posted.len() + block;
            let due = self.held.partition_point(|(slot, _)| slot + size < end);
            self.held.drain(..due).for_each(|(_, base)| pool.free(base));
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

    /// Receives a packet for member `to` of the pool, or for the kernel's stack. It says whether the
    /// packet got there.
    pub(super) fn receive(
        &mut self,
        pool: &mut Pool,
        to: Option<usize>,
        packet: Arrival<'_>,
    ) -> bool {
        let (layout, copies) = (pool.region.layout, matches!(self.profile.refills, Refills::Never));
        let unit = if self.profile.has(Habit::RoundsRoom) { 1024 } else { 128 };
        let keeps_tail = layout.multi_buffer && !self.profile.has(Habit::FillsTail);
        let tail = if keeps_tail { abi::FRAGMENT_LIST as usize } else { 0 };
        let room = (layout.max_packet_len().saturating_sub(tail) / unit * unit).max(1);
        let pieces = packet.len.div_ceil(room);
        if !self.profile.has_carrier || packet.len > self.profile.mtu as usize + LINK_OVERHEAD {
            return false;
        }
        if pieces > if layout.multi_buffer { self.profile.max_pieces } else { 1 } {
            if packet.len <= layout.max_packet_len() && unit > 128 {
                self.fault("it cut or dropped a packet that fits a frame");
            }
            return false;
        }
        let has_program = pool.stand_in.has_program.load(SeqCst);
        let taker = to.filter(|&to| has_program && pool.has_room(to, pieces));
        let bases: Vec<_> = match copies {
            true if taker.is_none() => return to.is_none(),
            true if pool.available(pieces) == pieces => {
                (0..pieces).filter_map(|_| pool.alloc()).collect()
            }
            // A NIC with no frame drops the packet, and does not interrupt.
            _ if self.posted.len() < pieces => return false,
            _ => self.posted.drain(..pieces).collect(),
        };
        match taker {
            Some(to) => {
                let mut bytes = packet.bytes.map(<[u8]>::to_vec);
                let list = layout.max_packet_len().saturating_sub(abi::FRAGMENT_LIST as usize);
                if let Some(bytes) = bytes.as_mut().filter(|_| pieces > 1 && list < room) {
                    bytes[list..room].fill(0);
                }
                // SAFETY: the frames came from `alloc`, and the rest was just checked.
                unsafe {
                    pool.deliver(to, Arrival { bytes: bytes.as_deref(), ..packet }, &bases, room)
                };
            }
            None if self.profile.has(Habit::FreesByBlock) => {
                self.held.extend((self.used..).zip(bases))
            }
            None => bases.into_iter().for_each(|base| pool.free(base)),
        }
        self.used += pieces;
        self.interrupt(pool);
        taker.is_some() || to.is_none()
    }
}
