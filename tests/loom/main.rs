//! The library's own ring, pool and list of waiters, run under loom.
//!
//! Those files reach shared memory only through names in their parent module. This one supplies
//! versions that loom tracks, so the library needs no `cfg` for it: `memory.rs` for the ring,
//! `sync.rs` for the pool, and `waiter_tests.rs` for the waiters.

#![expect(unsafe_code, reason = "the ring and loom's cells are unsafe to use")]

#[path = "../../src/umem/pool.rs"]
mod pool;
#[path = "../../src/ring/spsc.rs"]
#[expect(dead_code, reason = "`consume_mut` has the orderings of `consume`")]
mod spsc;
#[path = "../../src/net/udp/waiters.rs"]
#[expect(dead_code, reason = "the rest serves the watchdog and the `poll_` calls")]
mod waiters;

mod memory;
mod pool_tests;
mod ring_tests;
mod sync;
mod waiter_tests;

use memory::{Plain, RingMemory};
use sync::{ArrayQueue, AtomicU32, AtomicUsize};
use waiter_tests::Call;
