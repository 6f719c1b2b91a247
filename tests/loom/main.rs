//! The library's own ring and pool source, run under loom.
//!
//! Both files reach shared memory only through names in their parent module. This one supplies
//! versions that loom tracks, so the library needs no `cfg` for it: `memory.rs` for the ring, and
//! `sync.rs` for the pool. The tests are in `ring_tests.rs` and `pool_tests.rs`.

#![expect(unsafe_code, reason = "the ring and loom's cells are unsafe to use")]

#[path = "../../src/umem/pool.rs"]
mod pool;
#[path = "../../src/ring/spsc.rs"]
#[expect(dead_code, reason = "`consume_mut` has the orderings of `consume`")]
mod spsc;

mod memory;
mod pool_tests;
mod ring_tests;
mod sync;

use memory::{Plain, RingMemory};
use sync::{ArrayQueue, AtomicU32, AtomicUsize};
