//! Single-producer, single-consumer rings in the layout that the kernel uses.

#![allow(unsafe_code)]

mod memory;
mod spsc;

pub(crate) use memory::RingMemory;
pub(crate) use spsc::{Consumer, Producer};

use crate::sys::abi::Plain;
