//! The kernel's side of the four rings, played in memory.
//!
//! `pool` is what the kernel does for any driver, `driver` what a NIC's driver does in zero-copy mode,
//! and `profile` how one driver differs from the next.

#![allow(unsafe_code)]

mod driver;
mod kernel;
mod open;
mod pool;
mod profile;

pub use kernel::MemoryKernel;
pub(super) use open::join;
#[cfg(test)]
pub(crate) use profile::Habit;
pub use profile::Profile;
