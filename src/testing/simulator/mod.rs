//! The kernel's side of the four rings, played in memory.
//!
//! Start with `kernel`, which has what a test can make happen.
//!
//! - `open`: binding a socket, with the choices that a real bind makes
//! - `pool`: what the kernel does with the rings, whichever the driver
//! - `driver`: what a NIC's driver does in zero-copy mode
//! - `profile`: how one driver differs from the next
//! - `model`: a `Device` for an interface that does not exist
//! - `syscalls`: what a socket would ask of the kernel

#![allow(unsafe_code)]

mod driver;
mod kernel;
mod model;
mod open;
mod pool;
mod profile;
mod syscalls;

pub use kernel::MemoryKernel;
#[cfg(test)]
pub(crate) use model::Model;
#[cfg(test)]
pub(crate) use profile::Behaviour;
pub use profile::Profile;
#[cfg(feature = "criterion-0_8")]
pub(crate) use syscalls::KernelPlayer;
