//! Rigs for tests and benchmarks. Needs the `testing` feature.
//!
//! [`MemoryKernel`] puts the real queue types on in-memory rings, and needs no privileges. With a
//! [`Profile`] it plays a NIC's driver in zero-copy mode.
//! [`VethPair`] gives the real kernel on a private link, and [`Generator`] loads it; these need root.
//! [`Traffic`] describes packets for either, and with the feature `criterion-0_8`, `bench` measures your code
//! on them.

// `simulator` has the in-memory kernel, and `quirks` tests the library against its profiles. `veth` makes
// a pair of `link`s, each in a `namespace`, and `generator` sends on one.

#[cfg(feature = "criterion-0_8")]
pub mod bench;
#[cfg(feature = "pcap")]
pub mod capture;
mod generator;
mod link;
mod namespace;
mod napi;
#[cfg(test)]
mod quirks;
mod simulator;
mod traffic;
#[cfg(test)]
mod unit;
mod veth;

pub use generator::Generator;
pub use link::Link;
pub use namespace::{Entered, Namespace};
pub use napi::NapiThreads;
#[cfg(test)]
pub(crate) use simulator::Model;
pub use simulator::{MemoryKernel, Profile};
pub use traffic::{Traffic, TrafficBuilder, TrafficCursor};
#[cfg(test)]
pub(crate) use unit::on_veth;
#[cfg(all(test, feature = "udp"))]
pub(crate) use unit::skip;
pub use veth::{VethBuilder, VethPair};
