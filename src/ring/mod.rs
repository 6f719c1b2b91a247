//! Single-producer, single-consumer rings in the layout that the kernel uses.

#![allow(unsafe_code)]

mod memory;
mod socket;
mod spsc;
mod stand_in;

pub(crate) use memory::RingMemory;
pub(crate) use socket::RawSocket;
pub(crate) use spsc::{Consumer, Producer};
pub(crate) use stand_in::StandIn;

use crate::sys::abi::Plain;
