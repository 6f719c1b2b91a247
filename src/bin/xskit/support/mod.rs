//! What several commands share. Nothing here knows of a command.

pub mod args;
pub mod backlog;
pub mod counter;
pub mod detached;
pub mod error;
pub mod escape;
pub mod filter;
pub mod framing;
pub mod host;
pub mod intake;
pub mod interrupt;
pub mod pace;
pub mod port;
pub mod receive;
pub mod recording;
pub mod report;
pub mod retry;
pub mod span;
pub mod status;
pub mod watch;
