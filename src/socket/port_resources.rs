//! What lives for as long as any socket of a port.

use std::sync::{Arc, OnceLock};

use crate::ipc::SocketList;
use crate::ipc::channel::Server;
use crate::ipc::dump;
use crate::program::{Attached, Copier, GiveBack};
use crate::queue::SocketInfo;
use crate::tuning::NapiLeases;

#[derive(Debug)]
pub(crate) struct PortResources {
    /// First, since the process that takes over waits for it to close.
    pub(crate) take_over: Option<(Server, SocketList)>,
    pub(crate) dump: Option<dump::Offer>,
    pub(crate) give_back: Option<GiveBack>,
    /// Set once the port is open, if it gets copies.
    pub(crate) copier: OnceLock<Copier>,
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
        if let Some(copier) = self.copier.get() {
            copier.add(socket);
        }
    }
}
