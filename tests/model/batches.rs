//! The operations on a batch.

use std::mem;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use xskit::ErrorKind::{BatchFull, ForeignUmem, InvalidLength, OutOfFrames};
use xskit::{Batch, Packet};

use crate::ledger::Ledger;
use crate::packet::{Expected, Tags};
use crate::program::BatchOp;
use crate::world::{Event, Held, World, succeeds_unless};

/// A batch, and what should be in it.
pub struct ModelledBatch {
    pub real: Batch,
    pub umem: usize,
    pub packets: Vec<Expected>,
    /// Free frames that `push` has kept back.
    pub reserve: usize,
}

impl ModelledBatch {
    pub fn new(ledgers: &[Ledger], umem: usize, capacity: usize) -> Self {
        Self { real: ledgers[umem].umem.batch(capacity), umem, packets: Vec::new(), reserve: 0 }
    }

    pub fn room(&self) -> usize {
        self.real.capacity() - self.packets.len()
    }

    /// Takes note of the packets that an allocation added, and tags them.
    pub fn admit_allocated(&mut self, len: usize, zeroed: bool, ledger: &Ledger, tags: &mut Tags) {
        for mut packet in self.real.iter_mut().skip(self.packets.len()) {
            let bytes = if zeroed { vec![0; len] } else { packet[..len].to_vec() };
            let mut expected = ledger.admit(&packet, bytes);
            expected.retag(&mut packet, tags);
            self.packets.push(expected);
        }
    }

    /// Gives up the first `count` packets, and with them the reserve.
    pub fn take_front(&mut self, count: usize) -> Vec<Expected> {
        self.reserve = 0;
        self.packets.drain(..count).collect()
    }
}

/// Whether the callback says yes at call number `call`.
fn chosen(mask: u64, call: usize) -> bool {
    mask >> call & 1 == 1
}

struct OnPurpose;

fn callback(mask: u64, panic_at: Option<usize>) -> impl FnMut(&mut Packet<'_>) -> bool {
    let mut calls = 0..;
    move |_| match calls.next().unwrap() {
        // Unlike `panic!`, this prints nothing.
        call if Some(call) == panic_at => resume_unwind(Box::new(OnPurpose)),
        call => chosen(mask, call),
    }
}

/// Gives `None` if the callback panicked, and passes any other panic on.
fn surviving<T>(call: impl FnOnce() -> T) -> Option<T> {
    match catch_unwind(AssertUnwindSafe(call)) {
        Ok(value) => Some(value),
        Err(panic) if panic.is::<OnPurpose>() => None,
        Err(panic) => resume_unwind(panic),
    }
}

impl World {
    pub fn on_batch(&mut self, slot: usize, op: BatchOp) {
        let umem = self.batches[slot].umem;
        let pool = self.pool(umem);
        let batch = &mut self.batches[slot];
        let ledger = &mut self.ledgers[umem];
        match op {
            BatchOp::Push { len } => {
                let bytes = self.tags.fresh(len);
                let reasons = [
                    (!ledger.fits(len), InvalidLength),
                    (batch.room() == 0, BatchFull),
                    (pool + batch.reserve == 0, OutOfFrames),
                ];
                if succeeds_unless(batch.real.push(&bytes), &reasons).is_none() {
                    return;
                }
                batch.packets.push(ledger.admit(batch.real.iter().last().unwrap(), bytes));
                if batch.reserve == 0 {
                    // The length of the chain that it took is the pool's choice.
                    batch.reserve = pool - ledger.umem.census().pool;
                    assert!((1..=64).contains(&batch.reserve));
                }
                batch.reserve -= 1;
                if batch.reserve > 0 {
                    self.events.insert(Event::ReserveKept);
                }
            }
            BatchOp::Alloc { count, len, zeroed } => {
                let alloc = if zeroed { Batch::alloc } else { Batch::alloc_unzeroed };
                let result = alloc(&mut batch.real, count, len);
                let Some(added) = succeeds_unless(result, &[(!ledger.fits(len), InvalidLength)])
                else {
                    return;
                };
                let wanted = count.min(batch.room());
                assert_eq!(added, wanted.min(pool + batch.reserve));
                batch.reserve = 0;
                batch.admit_allocated(len, zeroed, ledger, &mut self.tags);
                if added < wanted {
                    self.events.insert(Event::PoolRanDry);
                }
            }
            BatchOp::Edit { index, edit } => {
                if let Some(expected) = batch.packets.get_mut(index) {
                    let mut packet = batch.real.get_mut(index).unwrap();
                    expected.edit(&mut packet, edit, ledger.shape.frame_size, &mut self.tags);
                }
            }
            BatchOp::Truncate { len } => {
                batch.real.truncate(len);
                batch.packets.truncate(len);
                batch.reserve = 0;
            }
            BatchOp::Pop => match (batch.real.pop(), batch.packets.pop()) {
                (Some(real), Some(expected)) => self.frames.push(Held { real, umem, expected }),
                (real, expected) => assert!(real.is_none() && expected.is_none()),
            },
            BatchOp::Drain { hold, forget_rest } => {
                let mut packets = batch.take_front(batch.packets.len()).into_iter();
                let mut drain = batch.real.drain();
                assert_eq!(drain.len(), packets.len());
                for (real, expected) in drain.by_ref().zip(&mut packets).take(hold) {
                    self.frames.push(Held { real, umem, expected });
                }
                if forget_rest {
                    mem::forget(drain);
                    ledger.forget(packets);
                }
            }
            BatchOp::Replace { capacity, forget } => {
                let old = mem::replace(batch, ModelledBatch::new(&self.ledgers, umem, capacity));
                if forget {
                    mem::forget(old.real);
                    self.ledgers[umem].forget(old.packets);
                    self.ledgers[umem].forgotten_in_reserve += old.reserve;
                }
            }
            BatchOp::Retain { mask, panic_at } => self.retain(slot, mask, panic_at),
            BatchOp::MoveIf { to, mask, panic_at } => self.move_if(slot, to, mask, panic_at),
            BatchOp::AppendTo { to } => {
                let Ok([from, to]) = self.batches.get_disjoint_mut([slot, to]) else { return };
                let result = to.real.append(&mut from.real);
                if let Some(moved) = succeeds_unless(result, &[(from.umem != to.umem, ForeignUmem)])
                {
                    assert_eq!(moved, to.room().min(from.packets.len()));
                    to.packets.extend(from.take_front(moved));
                }
            }
        }
    }

    fn retain(&mut self, slot: usize, mask: u64, panic_at: Option<usize>) {
        let batch = &mut self.batches[slot];
        let panicked = surviving(|| batch.real.retain_mut(callback(mask, panic_at))).is_none();
        assert_eq!(panicked, panic_at.is_some_and(|call| call < batch.packets.len()));
        if panicked {
            // Every packet stays, in an order that is not promised.
            let ledger = &self.ledgers[batch.umem];
            let order: Vec<usize> = batch.real.iter().map(|view| ledger.locate(view).0).collect();
            batch.packets.sort_by_key(|packet| order.iter().position(|&at| at == packet.frame));
            self.events.insert(Event::CallbackPanicked);
        } else {
            let mut calls = 0..;
            batch.packets.retain(|_| chosen(mask, calls.next().unwrap()));
            batch.reserve = 0;
        }
    }

    fn move_if(&mut self, from: usize, to: usize, mask: u64, panic_at: Option<usize>) {
        let Ok([from, to]) = self.batches.get_disjoint_mut([from, to]) else { return };
        let outcome = surviving(|| from.real.move_if(&mut to.real, callback(mask, panic_at)))
            .map(|result| result.map_err(|error| error.kind()));
        if from.umem != to.umem {
            assert_eq!(outcome, Some(Err(ForeignUmem)));
            return;
        }
        let mut moved = 0;
        let mut panicked = false;
        for (call, packet) in mem::take(&mut from.packets).into_iter().enumerate() {
            let is_asked = !panicked && to.room() > 0;
            if is_asked && Some(call) == panic_at {
                panicked = true;
            }
            if is_asked && !panicked && chosen(mask, call) {
                to.packets.push(packet);
                moved += 1;
            } else {
                from.packets.push(packet);
            }
        }
        let expected = if panicked { None } else { Some(Ok(moved)) };
        assert_eq!(outcome, expected);
    }
}
