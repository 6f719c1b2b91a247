//! What lives for as long as any socket of a port.

use crate::channel::Server;
use crate::dump;
use crate::program::Attached;

#[derive(Debug)]
pub(crate) struct Kept {
    /// First, since the process that takes over waits for it to close.
    pub(crate) _succession: Option<Server>,
    pub(crate) dump: Option<dump::Offer>,
    pub(crate) program: Option<Attached>,
}
