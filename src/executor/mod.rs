//! Workers, each on [its own core](crate::placement), that drive sockets to completion, with closures or with futures.
//!
//! ```no_run
//! use xskit::executor::{Executor, Wait};
//! use xskit::{Device, Filter, Port, packet::udp};
//!
//! let filter = Filter::udp_to(Device::query("eth0")?.addresses()?, 7777);
//! let port = Port::builder("eth0", filter).open()?;
//! Executor::new().wait(Wait::BusyPoll).run(port, |_worker| {
//!     |batch, socket| {
//!         batch.retain_mut(|packet| udp::reflect(packet).is_ok());
//!         socket.send_all(batch)
//!     }
//! })?;
//! # Ok::<(), xskit::Error>(())
//! ```

// `builder` has the four ways to run. `launch` starts the workers and supervises them. A worker runs the
// loop of `batches` for closures, or that of `reactor` for futures, whose waits are in `wait_table`.
// `ports` lets a closure send on every port of its run.
mod batches;
mod builder;
mod busy_poll;
mod descriptors;
mod handle;
mod launch;
mod ports;
mod reactor;
mod task;
mod wait_table;
mod worker;

pub use builder::{Executor, Wait};
pub use handle::Handle;
pub use ports::Ports;
pub use reactor::{AsyncSocket, Local};
pub use task::{JoinHandle, sleep, spawn_local, yield_now};
pub use worker::Worker;
