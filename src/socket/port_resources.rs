//! What lives for as long as any socket of a port.

use std::sync::Arc;

use crate::ipc::SocketList;
use crate::ipc::channel::Server;
use crate::ipc::dump;
use crate::program::Attached;
use crate::queue::SocketInfo;
use crate::tuning::NapiLeases;

#[derive(Debug)]
pub(crate) struct PortResources {
    /// First, since the process that takes over waits for it to close.
    pub(crate) take_over: Option<(Server, SocketList)>,
    pub(crate) dump: Option<dump::Offer>,
    /// Before the program, whose detaching ends a veth's NAPI instances.
    pub(crate) deferral: Option<NapiLeases>,
    pub(crate) _program: Option<Attached>,
}

impl PortResources {
    pub(super) fn add(&self, socket: &Arc<SocketInfo>) {
        if let Some((_, sockets)) = &self.take_over {
            sockets.add(socket);
        }
        if let Some(dump) = &self.dump {
            dump.add(socket);
        }
    }
}
