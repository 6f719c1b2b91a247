//! Choosing among the next hops of a route, where the kernel's choice is certain.
//!
//! A route's next hops are a `group`. The kernel chooses one by the `hash` of a flow, but kernels differ
//! in the details. So `verify` has the kernel route some sample flows, and makes a `chooser` of the
//! ways of choosing that fit every answer. The kernel is asked about all other flows.

mod chooser;
mod group;
mod hash;
mod verify;

pub(super) use chooser::HopChoosers;
pub(super) use group::NextHopGroup;
pub(super) use hash::HashSettings;
pub(super) use verify::verify_groups;
