//! Facts about a network interface.

mod dma;
mod drivers;
mod facts;
mod features;
mod membership;
mod model;
mod namespaces;
mod offloads;
mod pitfalls;
mod stacking;
mod sysfs;
mod tags;

pub(crate) use drivers::Quirk;
pub use facts::{Device, ProgramMode};
pub use features::Features;
pub use membership::Membership;
#[cfg(feature = "testing")]
pub(crate) use model::Model;
pub use offloads::Offload;
pub use pitfalls::Pitfall;
pub(crate) use pitfalls::{LINK_OVERHEAD, STANDARD_MTU};
pub(crate) use stacking::Stacking;
pub(crate) use sysfs::DeviceFiles;
pub use tags::KeptTags;
