//! Facts about a network interface.
//!
//! [`Device::query`] reads them, and [`Device::pitfalls`] says what may get in the way.

// Start with `facts`, which has `Device`.
//
// - `query`, `features`, `stacking`, `sysfs`: reading the facts from the kernel
// - `interrupts`, `topology`: each queue's interrupt; the machine's cores, caches and nodes
// - `napi_thread`: the kernel thread of a NAPI instance
// - `drivers`: the table of what cannot be asked of a driver
// - `pitfalls`, `offloads`: settings that get in the way, and their remedies
// - `membership`, `tags`: guards that change a setting and undo the change
// - `namespaces`: reaching a veth's other end, for `tags`
// - `monitor`: the one thread that hears of changes of links

mod drivers;
mod facts;
mod features;
mod interrupts;
mod membership;
mod monitor;
mod namespaces;
mod napi_thread;
mod offloads;
mod pitfalls;
mod query;
mod stacking;
mod sysfs;
mod tags;
mod topology;

pub(crate) use drivers::Quirk;
pub use facts::{Device, ProgramMode};
#[cfg(feature = "testing")]
pub(crate) use facts::{Facts, LiveFacts};
pub use features::Features;
pub use interrupts::Interrupt;
pub(crate) use interrupts::Interrupts;
pub use membership::Membership;
pub(crate) use monitor::{LinkMonitor, Subscription};
pub(crate) use napi_thread::napi_thread;
pub use offloads::Offload;
pub(crate) use pitfalls::{LINK_OVERHEAD, STANDARD_MTU};
pub use pitfalls::{Pitfall, PitfallKind};
pub(crate) use stacking::Stacking;
pub(crate) use sysfs::DeviceFiles;
pub use tags::KeptTags;
pub(crate) use topology::{Core, Machine, parse_list};
