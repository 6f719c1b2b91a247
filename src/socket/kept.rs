//! What lives for as long as any socket of a port.

use std::sync::Arc;

use crate::channel::Server;
use crate::dump;
use crate::program::Attached;
use crate::queue::{Roster, SocketInfo};

#[derive(Debug)]
pub(crate) struct Kept {
    /// First, since the process that takes over waits for it to close.
    pub(crate) succession: Option<(Server, Roster)>,
    pub(crate) dump: Option<dump::Offer>,
    pub(crate) _program: Option<Attached>,
}

impl Kept {
    pub(super) fn add(&self, socket: &Arc<SocketInfo>) {
        self.succession.iter().for_each(|(_, roster)| roster.add(socket));
        self.dump.iter().for_each(|dump| dump.add(socket));
    }
}
