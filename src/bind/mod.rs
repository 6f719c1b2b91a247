//! Set-up: everything that runs once to make a socket and bind it.

// Start with `binding`, which checks a request. `mode` then chooses between zero-copy and copy mode, and
// `attempt` makes the system calls. What they build is in `crate::queue`.
//
// - `options`: a socket's settings
// - `sizes`: the sizes of its rings, with every default worked out
// - `sending`: its TX budget and offloads
// - `unbound`: a socket that another process opened
// - `diagnose`: errors with a cause and a remedy
// - `precheck`: whether a bind is sure to fail, for a port that has yet to attach its program

mod attempt;
mod binding;
mod diagnose;
mod mode;
mod options;
mod precheck;
mod sending;
mod sizes;
mod unbound;

pub use binding::Binding;
pub(crate) use binding::join;
pub(crate) use diagnose::{check_queue, over_memlock_limit};
pub(crate) use mode::{check_zero_copy_is_safe, native_for};
pub(crate) use options::Directions;
pub use options::SocketOptions;
pub(crate) use precheck::{Precheck, SocketSupport};
pub(crate) use sizes::frames_for_zero_copy;
pub use unbound::UnboundSocket;

/// The steps of a bind that the simulator takes too, so that it makes the same choices.
#[cfg(feature = "testing")]
pub(crate) mod steps {
    pub(crate) use super::attempt::{prefill, undo_prefill};
    pub(crate) use super::diagnose::{check_mtu, explain_zero_copy_bind};
    pub(crate) use super::mode::{ModeRequest, bind_in_best_mode};
    pub(crate) use super::sending::{COPY_MODE_PIECES, TxSetup};
    pub(crate) use super::sizes::RingSizes;
}
