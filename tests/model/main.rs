//! Random programs on the public API, after each step of which every frame is in exactly one place.
//!
//! The model keeps its own account, and knows a frame by the address of the bytes that it is shown.
//!
//! - `program.rs` generates the programs, and `world.rs` runs and checks one. Start with those.
//! - `batches.rs`, `packet.rs` and `queues.rs` make each call, and say what it must do.
//! - `ledger.rs` models a UMEM, and `link.rs` a socket's rings with the kernel behind them.
//! - `drivers.rs` stands apart: looser programs against each driver's profile.

mod batches;
mod drivers;
mod ledger;
mod link;
mod packet;
mod program;
mod queues;
mod world;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::thread;

use proptest::test_runner::{Config, RngSeed, TestRunner};

use world::{Event, World};

#[test]
fn every_frame_is_in_exactly_one_place() {
    let config = Config {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        cases: 200,
        ..Config::default()
    };
    let events = RefCell::new(BTreeMap::<Event, usize>::new());
    let outcome = TestRunner::new(config).run(&program::programs(), |program| {
        let mut world = World::new(&program);
        for (op, on_another_thread) in program.steps {
            if on_another_thread {
                thread::scope(|scope| {
                    scope.spawn(|| world.apply(op));
                });
            } else {
                world.apply(op);
            }
            world.check();
        }
        for event in world.finish() {
            *events.borrow_mut().entry(event).or_default() += 1;
        }
        Ok(())
    });
    if let Err(failure) = outcome {
        panic!("{failure}");
    }

    // A change to the generator must not leave the hard cases out unnoticed.
    let events = events.into_inner();
    println!("programs with each event: {events:?}");
    for event in Event::ALL {
        assert!(events.get(&event).is_some_and(|&programs| programs >= 10), "{event:?} is rare");
    }
}
