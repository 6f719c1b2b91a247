//! Rigs for tests and benchmarks. Needs the `testing` feature.
//!
//! [`MemoryKernel`] puts the real queue types on in-memory rings, and needs no privileges. With a
//! [`Profile`] it plays a NIC's driver in zero-copy mode.
//! [`VethPair`] gives the real kernel on a private link, and [`Generator`] loads it; these need root.

mod generator;
mod link;
mod namespace;
#[cfg(test)]
mod quirks;
mod veth;

pub use generator::Generator;
pub use link::Link;
pub use namespace::{Entered, Namespace};
pub use veth::{VethBuilder, VethPair};

pub use crate::bind::{MemoryKernel, Profile};
