//! Set-up: everything that runs once to make a socket and bind it.
//!
//! `binding` checks the request, `mode` chooses between zero-copy and copy mode, and `attempt` makes
//! the system calls. What they build is in `queue`.

mod attempt;
mod binding;
mod diagnose;
#[cfg(feature = "testing")]
mod memory;
mod mode;
mod options;
mod sending;
mod sizes;
mod unbound;

pub use binding::Binding;
pub(crate) use binding::join;
#[cfg(all(test, feature = "testing"))]
pub(crate) use memory::Habit;
#[cfg(feature = "testing")]
pub use memory::{MemoryKernel, Profile};
pub(crate) use mode::native_for;
pub(crate) use options::Directions;
pub use options::SocketOptions;
pub use unbound::UnboundSocket;
