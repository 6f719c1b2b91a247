//! A producer and a consumer on two threads.

use std::rc::Rc;

use loom::thread;

use crate::memory::{RingMemory, Tracked};
use crate::spsc::{Consumer, Producer};

fn ring(size: u32, first_index: u32) -> (Producer<Tracked>, Consumer<Tracked>) {
    let (one, other) = RingMemory::pair(size, first_index);
    // SAFETY: the ring is new, and gets one end of each kind.
    unsafe { (Producer::new(one), Consumer::new(other)) }
}

/// Tries every schedule with up to three preemptions, or `LOOM_MAX_PREEMPTIONS`. Waiting in a loop
/// makes the unbounded search slow.
fn explore(test: impl Fn() + Send + Sync + 'static) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound.get_or_insert(3);
    model.check(test);
}

/// Repeats `step`, which is told the count so far and says how many it added, up to `total`.
fn until(total: usize, mut step: impl FnMut(usize) -> usize) {
    let mut count = 0;
    while count < total {
        match step(count) {
            0 => thread::yield_now(),
            added => count += added,
        }
    }
}

/// Writes consecutive numbers to `slots`, from `first` on.
fn number(slots: &[Tracked], first: usize) {
    for (index, slot) in slots.iter().enumerate() {
        slot.set((first + index) as u32);
    }
}

/// Sends `total` numbers, more than the ring holds, so that slots are reused.
fn stream(size: u32, first_index: u32, total: usize, write_burst: usize, read_burst: usize) {
    explore(move || {
        let (mut producer, mut consumer) = ring(size, first_index);
        let writer = thread::spawn(move || {
            until(total, |sent| {
                producer.produce(write_burst.min(total - sent), |before, slots| {
                    number(slots, sent + before + 1);
                })
            });
            producer.position()
        });
        let mut seen = Vec::new();
        until(total, |received| {
            if consumer.ready(1) == 1 {
                assert!(consumer.peek(0).is_some_and(|slot| slot.get() as usize == received + 1));
            }
            consumer.consume(read_burst, |before, slots| {
                assert_eq!(received + before, seen.len());
                seen.extend(slots.iter().map(Tracked::get));
            })
        });
        let end = first_index.wrapping_add(total as u32);
        assert_eq!(writer.join().unwrap(), end);
        assert_eq!(consumer.position(), end);
        assert_eq!(consumer.size(), size);
        assert_eq!(seen, Vec::from_iter(1..=total as u32));
        assert_eq!(consumer.ready(1), 0);
    });
}

#[test]
fn a_single_slot_is_reused() {
    stream(1, 0, 3, 1, 1);
}

#[test]
fn runs_split_where_the_ring_ends_and_the_index_wraps() {
    stream(2, u32::MAX, 4, 2, 2);
}

#[test]
fn unequal_bursts_keep_their_order() {
    stream(4, u32::MAX - 1, 5, 3, 4);
}

/// As with the fill and RX rings: the frame is written on both sides, and only the rings order that.
#[test]
fn a_frames_contents_travel_with_its_address() {
    explore(|| {
        let frames = Rc::new([Tracked::default(), Tracked::default()]);
        let (mut fill, mut kernel_fill) = ring(2, u32::MAX);
        let (mut kernel_rx, mut rx) = ring(1, u32::MAX);
        let kernel_frames = Rc::clone(&frames);
        let kernel = thread::spawn(move || {
            until(2, |_| {
                let mut index = 0;
                if kernel_fill.consume(kernel_rx.free(1), |_, slots| index = slots[0].get()) == 0 {
                    return 0;
                }
                let frame = &kernel_frames[index as usize];
                frame.set(frame.get() + 1);
                kernel_rx.produce(1, |_, slots| slots[0].set(index))
            });
        });
        for (index, frame) in (0..).zip(&*frames) {
            frame.set(10 + 10 * index);
            assert_eq!(fill.produce(1, |_, slots| slots[0].set(index)), 1);
        }
        let mut seen = Vec::new();
        until(2, |_| rx.consume(1, |_, slots| seen.push(frames[slots[0].get() as usize].get())));
        assert_eq!(seen, [11, 21]);
        kernel.join().unwrap();
    });
}

/// As the kernel does with a multi-buffer packet: it shows a group half taken, then rereads it.
#[test]
fn a_group_that_is_half_taken_keeps_its_slots() {
    explore(|| {
        let (mut producer, mut consumer) = ring(4, u32::MAX - 2);
        // Two groups of two. An odd slot continues.
        producer.produce(4, |before, slots| number(slots, before + 1));
        let reader = thread::spawn(move || {
            for _ in 0..3 {
                consumer.consume(1, |_, _| {});
            }
        });
        let mut free = || producer.free_by_groups(4, |slot| slot.get() % 2 == 1);
        assert!([0, 2].contains(&free()));
        reader.join().unwrap();
        assert_eq!(free(), 2);
    });
}
