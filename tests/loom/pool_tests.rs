//! Threads that give and take frames at once.

use std::iter;
use std::rc::Rc;

use loom::thread;

use crate::memory::Tracked;
use crate::pool::Pool;

/// A pool and its frames, each of which counts how often it was taken.
struct Frames {
    pool: Pool,
    uses: Vec<Tracked>,
}

impl Frames {
    fn new(frames: u32, longest_chain: u32) -> Rc<Self> {
        let uses = (0..frames).map(|_| Tracked::default()).collect();
        Rc::new(Self { pool: Pool::new(frames, longest_chain), uses })
    }

    /// Takes up to `wanted` frames and writes to each, which loom refuses if it has two owners.
    fn take(&self, wanted: usize) -> Vec<u32> {
        let taken = self.pool.take_up_to(wanted);
        for &frame in &taken {
            let uses = &self.uses[frame as usize];
            uses.set(uses.get() + 1);
        }
        taken
    }

    fn borrow_briefly(&self, wanted: usize) -> usize {
        let taken = self.take(wanted);
        self.pool.put(taken.iter().copied());
        taken.len()
    }

    /// Checks that the pool has just the frames not in `held`, and that no write was lost.
    fn assert_whole(&self, mut held: Vec<u32>, uses: usize) {
        assert_eq!(self.uses.iter().map(Tracked::get).sum::<u32>() as usize, uses);
        assert_eq!(self.pool.free() + held.len(), self.uses.len());
        held.extend(self.take(usize::MAX));
        held.sort_unstable();
        assert_eq!(held, Vec::from_iter(0..self.uses.len() as u32));
        assert_eq!(self.pool.free(), 0);
    }
}

#[test]
fn two_threads_split_and_relink_chains() {
    loom::model(|| {
        let frames = Frames::new(3, 2);
        let theirs = Rc::clone(&frames);
        let other = thread::spawn(move || theirs.borrow_briefly(1));
        let uses = frames.borrow_briefly(2) + other.join().unwrap();
        frames.assert_whole(Vec::new(), uses);
    });
}

#[test]
fn a_chain_is_linked_before_another_thread_follows_it() {
    loom::model(|| {
        let frames = Frames::new(3, 3);
        let all = frames.take(3);
        let theirs = Rc::clone(&frames);
        let giver = thread::spawn(move || {
            for uses in &theirs.uses {
                uses.set(0);
            }
            // In a new order, so that a stale link leads to the wrong frame.
            theirs.pool.put([all[1], all[2], all[0]].into_iter());
        });
        let held = frames.take(2);
        assert!(frames.pool.free() <= 3, "the count went below zero");
        giver.join().unwrap();
        let uses = held.len();
        frames.assert_whole(held, uses);
    });
}

#[test]
fn the_queue_has_room_when_every_frame_returns_alone() {
    loom::model(|| {
        let frames = Frames::new(2, 2);
        let [first, second] = frames.take(2)[..] else { panic!("a new pool is full") };
        let theirs = Rc::clone(&frames);
        let other = thread::spawn(move || theirs.pool.put(iter::once(first)));
        frames.pool.put(iter::once(second));
        let uses = 2 + frames.borrow_briefly(1);
        other.join().unwrap();
        frames.assert_whole(Vec::new(), uses);
    });
}
