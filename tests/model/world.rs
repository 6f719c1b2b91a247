//! Everything that a program has, and the check that its frames add up.

use std::collections::BTreeSet;
use std::mem;

use bytes::Bytes;
use xskit::{ErrorKind, Frame};

use crate::batches::ModelledBatch;
use crate::ledger::Ledger;
use crate::link::Link;
use crate::packet::{Expected, Tags};
use crate::program::{BATCHES, HeldOp, KernelOp, LINKS, Op, Program, Rings, umem_of};

/// Cases that the programs must reach for the test to mean much.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum Event {
    ArrivedAfterClosing,
    ArrivedWhileClosing,
    CallbackPanicked,
    ClosedWithUnread,
    CompletedOutOfOrder,
    CompletionReused,
    ForeignUmemRefused,
    FoundByElimination,
    IndexWrapped,
    PoolRanDry,
    ReleasedBesideOthers,
    ReserveKept,
    SentFromOddAddress,
}

impl Event {
    pub const ALL: [Self; 13] = [
        Self::ArrivedAfterClosing,
        Self::ArrivedWhileClosing,
        Self::CallbackPanicked,
        Self::ClosedWithUnread,
        Self::CompletedOutOfOrder,
        Self::CompletionReused,
        Self::ForeignUmemRefused,
        Self::FoundByElimination,
        Self::IndexWrapped,
        Self::PoolRanDry,
        Self::ReleasedBesideOthers,
        Self::ReserveKept,
        Self::SentFromOddAddress,
    ];
}

pub type Events = BTreeSet<Event>;

/// A packet outside any batch.
pub struct Held<T> {
    pub real: T,
    pub umem: usize,
    pub expected: Expected,
}

pub struct World {
    pub ledgers: [Ledger; 2],
    pub batches: [ModelledBatch; BATCHES],
    pub links: [Option<Link>; LINKS],
    pub frames: Vec<Held<Frame>>,
    bytes: Vec<Held<Bytes>>,
    pub tags: Tags,
    pub events: Events,
}

/// Checks that a call failed for the first of `reasons` that holds, or succeeded if none does.
#[track_caller]
pub fn succeeds_unless<T>(result: xskit::Result<T>, reasons: &[(bool, ErrorKind)]) -> Option<T> {
    let refusal = reasons.iter().find(|(holds, _)| *holds).map(|&(_, kind)| kind);
    assert_eq!(result.as_ref().err().map(xskit::Error::kind), refusal);
    result.ok()
}

impl World {
    pub fn new(program: &Program) -> Self {
        let ledgers = program.shapes.map(Ledger::new);
        let batches = std::array::from_fn(|slot| {
            ModelledBatch::new(&ledgers, umem_of(slot, BATCHES), program.capacities[slot])
        });
        let mut world = Self {
            ledgers,
            batches,
            links: Default::default(),
            frames: Vec::new(),
            bytes: Vec::new(),
            tags: Tags::default(),
            events: Events::new(),
        };
        for (slot, rings) in program.links.into_iter().enumerate() {
            world.reopen(slot, rings);
        }
        world
    }

    pub fn apply(&mut self, op: Op) {
        match op {
            Op::Batch(batch, op) => self.on_batch(batch, op),
            Op::Queue(link, batch, op) => self.on_queue(link, batch, op),
            Op::Held(index, op) => self.on_held(index, op),
            Op::Reopen(link, rings) => self.reopen(link, rings),
            Op::Kernel(slot, op) => {
                if let Some(link) = &mut self.links[slot] {
                    let ledger = &self.ledgers[umem_of(slot, LINKS)];
                    link.run_kernel(op, ledger, &mut self.tags, &mut self.events);
                }
            }
            Op::Close(slot, part) => {
                if let Some(link) = &mut self.links[slot] {
                    link.close(part, &mut self.events);
                }
            }
        }
        self.eliminate();
    }

    /// Drops the kernel of a closed link, which releases the frames that it had.
    fn release(&mut self, slot: usize) {
        let umem = umem_of(slot, LINKS);
        if let Some(Link { lost, .. }) = self.links[slot].take() {
            if lost.count > 0 && self.with_user(umem) + self.with_kernel(umem) > 0 {
                self.events.insert(Event::ReleasedBesideOthers);
            }
            self.ledgers[umem].unnamed.extend(lost.unnamed);
        }
        self.eliminate();
    }

    /// Unnamed frames come back when the pool has all others.
    fn eliminate(&mut self) {
        for umem in 0..self.ledgers.len() {
            let pool = self.pool(umem);
            let ledger = &mut self.ledgers[umem];
            if !ledger.unnamed.is_empty() && pool + ledger.unnamed.len() == ledger.shape.frames {
                ledger.unnamed.clear();
                self.events.insert(Event::FoundByElimination);
            }
        }
    }

    fn reopen(&mut self, slot: usize, rings: Rings) {
        if !self.links[slot].as_ref().is_some_and(Link::is_open) {
            self.release(slot);
            let umem = umem_of(slot, LINKS);
            self.links[slot] = Link::open(&self.ledgers[umem], rings, self.pool(umem));
        }
    }

    fn on_held(&mut self, index: usize, op: HeldOp) {
        if self.frames.is_empty() {
            return;
        }
        let Held { mut real, umem, mut expected } = self.frames.remove(index % self.frames.len());
        match op {
            HeldOp::Drop => drop(real),
            HeldOp::Forget => {
                mem::forget(real);
                self.ledgers[umem].forget([expected]);
            }
            HeldOp::Edit(edit) => {
                let frame_size = self.ledgers[umem].shape.frame_size;
                expected.edit(&mut real.packet_mut(), edit, frame_size, &mut self.tags);
                self.frames.push(Held { real, umem, expected });
            }
            HeldOp::IntoBatch(slot) => {
                let batch = &mut self.batches[slot];
                let refusal = if batch.umem != umem {
                    Some(ErrorKind::ForeignUmem)
                } else if batch.room() == 0 {
                    Some(ErrorKind::BatchFull)
                } else {
                    None
                };
                let result = batch.real.push_frame(real);
                assert_eq!(result.as_ref().err().map(|refused| refused.error().kind()), refusal);
                match result {
                    Ok(()) => batch.packets.push(expected),
                    Err(refused) => {
                        self.frames.push(Held { real: refused.into_inner(), umem, expected });
                    }
                }
            }
            HeldOp::IntoBytes => {
                // The clone alone must keep the frame.
                let first = Bytes::from(real);
                self.bytes.push(Held { real: first.clone(), umem, expected });
            }
            HeldOp::DropBytes => {
                self.bytes.pop();
                self.frames.push(Held { real, umem, expected });
            }
        }
    }

    fn links(&self, umem: usize) -> impl Iterator<Item = &Link> {
        let slots = (0..LINKS).filter(move |&slot| umem_of(slot, LINKS) == umem);
        slots.filter_map(|slot| self.links[slot].as_ref())
    }

    fn open_links(&self, umem: usize) -> impl Iterator<Item = &Link> {
        self.links(umem).filter(|link| link.is_open())
    }

    fn lost(&self, umem: usize) -> usize {
        self.links(umem).map(|link| link.lost.count).sum::<usize>()
            + self.ledgers[umem].unnamed.len()
    }

    fn with_kernel(&self, umem: usize) -> usize {
        self.open_links(umem).map(Link::frames_with_kernel).sum()
    }

    fn with_user(&self, umem: usize) -> usize {
        let batches = self.batches.iter().filter(|batch| batch.umem == umem);
        batches.map(|batch| batch.packets.len() + batch.reserve).sum::<usize>()
            + self.frames.iter().filter(|held| held.umem == umem).count()
            + self.bytes.iter().filter(|held| held.umem == umem).count()
            + self.ledgers[umem].forgotten.len()
            + self.ledgers[umem].forgotten_in_reserve
    }

    /// How many frames the pool should have, by the model's account alone.
    pub fn pool(&self, umem: usize) -> usize {
        let ledger = &self.ledgers[umem];
        let out = self.with_user(umem) + self.with_kernel(umem) + self.lost(umem);
        ledger.shape.frames.checked_sub(out).expect("more frames are in use than exist")
    }

    pub fn check(&self) {
        for link in self.links.iter().flatten() {
            link.check();
        }
        for (umem, ledger) in self.ledgers.iter().enumerate() {
            let mut places = vec![None; ledger.shape.frames];
            let mut claim = |frame: usize, place: &'static str| {
                if let Some(other) = places[frame].replace(place) {
                    panic!("frame {frame} of UMEM {umem} is both {other} and {place}");
                }
            };
            for &frame in &ledger.forgotten {
                claim(frame, "forgotten");
            }
            let lost = self.links(umem).flat_map(|link| &link.lost.sent);
            for &frame in lost.chain(&ledger.unnamed) {
                claim(frame, "lost");
            }
            for frame in self.open_links(umem).flat_map(Link::known_frames) {
                claim(frame, "sent");
            }
            let mut visit = |view: &[u8], expected: &Expected, place| {
                ledger.verify(view, expected);
                claim(expected.frame, place);
            };
            for batch in self.batches.iter().filter(|batch| batch.umem == umem) {
                assert_eq!(batch.real.len(), batch.packets.len());
                for (view, expected) in batch.real.iter().zip(&batch.packets) {
                    visit(view, expected, "in a batch");
                }
            }
            for held in self.frames.iter().filter(|held| held.umem == umem) {
                visit(&held.real, &held.expected, "in a Frame");
            }
            for held in self.bytes.iter().filter(|held| held.umem == umem) {
                visit(&held.real, &held.expected, "in a Bytes");
            }

            let census = ledger.umem.census();
            assert_eq!(
                (census.pool, census.user, census.kernel, census.lost),
                (self.pool(umem), self.with_user(umem), self.with_kernel(umem), self.lost(umem))
            );
        }
    }

    /// Lets go of everything, then empties each pool to see what it really holds.
    pub fn finish(mut self) -> Events {
        for slot in 0..LINKS {
            while self.links[slot].as_ref().is_some_and(Link::is_open) {
                self.apply(Op::Close(slot, slot));
                self.check();
            }
        }
        self.frames.clear();
        self.bytes.clear();
        self.empty_pools();
        // Late arrivals land in lost frames, and would spoil any that was also in the pool.
        for slot in 0..LINKS {
            self.apply(Op::Kernel(slot, KernelOp::Deliver { count: 32, len: 8 }));
            self.apply(Op::Kernel(slot, KernelOp::Transmit { max: usize::MAX }));
        }
        self.check();
        // With the kernels gone, each pool must give every frame that was not forgotten, once.
        for slot in 0..LINKS {
            self.release(slot);
        }
        self.empty_pools();
        self.check();
        self.events
    }

    /// Drops every batch, and then has one for each UMEM take all of its free frames.
    fn empty_pools(&mut self) {
        self.batches = std::array::from_fn(|slot| {
            ModelledBatch::new(&self.ledgers, umem_of(slot, BATCHES), usize::MAX)
        });
        self.eliminate();
        self.check();
        for (umem, slot) in [(0, 0), (1, BATCHES - 1)] {
            let left = self.pool(umem);
            let batch = &mut self.batches[slot];
            let ledger = &self.ledgers[umem];
            assert_eq!(batch.real.alloc(usize::MAX, 8).unwrap(), left);
            batch.admit_allocated(8, true, ledger, &mut self.tags);
        }
    }
}
