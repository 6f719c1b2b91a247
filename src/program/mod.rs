//! XDP programs, which steer packets to sockets: the bundled one, and the user's own.

mod attach;
mod attached;
mod bundled;
mod custom;
mod dry_run;
mod entry;
mod form;
mod hints;
mod libbpf;
mod load;
mod rules;
mod socket_map;

pub(crate) use attached::Attached;
pub(crate) use bundled::check_sockets_per_queue;
pub use bundled::{Program, ProgramBuilder};
pub use custom::{CustomProgram, CustomProgramBuilder};
pub use dry_run::{DryRun, Verdict};
pub(crate) use form::Fallbacks;
pub use rules::FilterStatistics;
pub use socket_map::SocketMap;
