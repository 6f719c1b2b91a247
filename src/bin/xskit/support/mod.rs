//! What several commands share. Nothing here knows of a command.
//!
//! | File | Job |
//! |---|---|
//! | `args` | flags, and their parsers |
//! | `port`, `intake`, `host` | opening an interface; choosing what to take from it; what the host needs there |
//! | `framing` | what differs under `--multi-buffer` |
//! | `receive` | a run of rxdrop or l2fwd, from opening to the summary |
//! | `traffic`, `generator` | the packets of txpush and bench; sending them |
//! | `limit` | `--count` and `--pps` |
//! | `interrupt` | Ctrl-C, and waits that do not outlast it |
//! | `backlog`, `recording` | packets between a socket's thread and a file's; writing them |
//! | `report`, `error` | what is printed, and the exit code |

pub mod args;
pub mod backlog;
pub mod error;
pub mod framing;
pub mod generator;
pub mod host;
pub mod intake;
pub mod interrupt;
pub mod limit;
pub mod port;
pub mod receive;
pub mod recording;
pub mod report;
pub mod traffic;
