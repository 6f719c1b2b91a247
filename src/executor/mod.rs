//! Pinned workers that drive sockets to completion, with closures or with futures.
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

mod batches;
mod builder;
mod busy_poll;
mod context;
mod cores;
pub(crate) mod current;
mod deferral;
mod failure;
mod handle;
mod idle;
mod launch;
mod local_socket;
mod reactor;
mod run;
mod supervisor;
mod task;
mod timer;
mod timer_table;
mod wait;
mod waker;
mod watches;

pub use builder::Executor;
pub use handle::{Handle, Report, Worker, WorkerStatistics};
pub use local_socket::{AsyncSocket, Local};
pub use task::{JoinHandle, spawn_local, yield_now};
pub use timer::sleep;
pub use wait::Wait;
