//! Single-producer, single-consumer rings in the layout that the kernel uses.
//!
//! - `spsc.rs` has the two ends of a ring, [`Producer`] and [`Consumer`]. Start there.
//! - `memory.rs` maps a ring's indices and slots.
//! - `socket.rs` has a descriptor with its RX and TX rings.
//!
//! Nothing here knows what a slot means, or who owns the frame that it names.

#![allow(unsafe_code)]

mod memory;
mod socket;
mod spsc;

pub(crate) use memory::RingMemory;
pub(crate) use socket::{RawSocket, SimulatedKernel};
pub(crate) use spsc::{Consumer, Producer};

// `spsc.rs` takes this and `RingMemory` from its parent, so that `tests/loom` can supply its own.
use crate::sys::abi::Plain;
