//! XDP programs, which steer packets to sockets: the bundled one, and the user's own.

mod attach;
mod attached;
mod bundled;
mod chain;
mod classifier;
mod custom;
mod dispatcher;
mod dry_run;
mod entry;
mod form;
mod hints;
mod hook;
mod libbpf;
mod links;
mod load;
mod queue_table;
mod reading;
mod rules;
mod running;
mod socket_map;

#[allow(unused_imports, reason = "only the UDP socket asks")]
pub(crate) use attach::process_on;
pub(crate) use attached::Attached;
pub(crate) use bundled::check_sockets_per_queue;
pub use bundled::{Program, ProgramBuilder};
pub use classifier::Classifier;
pub use custom::{CustomProgram, CustomProgramBuilder};
pub use dry_run::{DryRun, Verdict};
pub(crate) use form::Fallbacks;
#[allow(unused_imports, reason = "only the UDP socket asks")]
pub(crate) use hints::tag_function;
pub(crate) use hook::Sharing;
pub(crate) use links::Links;
pub use rules::FilterStatistics;
pub use running::RunningFilter;
pub use socket_map::SocketMap;
