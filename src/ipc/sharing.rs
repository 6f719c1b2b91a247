//! The conversation in which a process joins an interface that is shared by queue.
//!
//! Every process that has the interface's table of programs offers it. It sends each client one
//! message, with the three [`TableDescriptors`] in the order of their fields.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;

use super::channel::{self, Answer, Capability, Fault, Others, Peer, Server};
use crate::device::Device;
use crate::error::{Error, ErrorKind, Result};

const MOST_CLIENTS: usize = 16;

/// What a process needs to enter its own programs in the table, and to keep the table attached.
pub(crate) struct TableDescriptors<Fd> {
    /// The interface's XDP link.
    pub(crate) link: Fd,
    /// The program for the link, which looks a packet's queue up in the table.
    pub(crate) root: Fd,
    /// The table itself, a `PROG_ARRAY`.
    pub(crate) programs: Fd,
}

fn topic(device: &Device) -> String {
    format!("queues/{}", device.index())
}

/// Whether any process claims to have a table for `device`.
#[cfg(feature = "udp")]
pub(crate) fn is_offered(device: &Device) -> bool {
    channel::Name::all(&topic(device)).is_ok_and(|names| !names.is_empty())
}

/// Sends the `descriptors` of `table` to each process that asks, for as long as the server lives.
pub(crate) fn offer<T: Send + Sync + 'static>(
    device: &Device,
    table: Arc<T>,
    descriptors: fn(&T) -> TableDescriptors<BorrowedFd<'_>>,
) -> io::Result<Server> {
    let serve = move |peer: &Peer| {
        let TableDescriptors { link, root, programs } = descriptors(&table);
        let _ = peer.send_descriptors(&[link, root, programs]);
    };
    Server::start(&topic(device), MOST_CLIENTS, Capability::NetAdmin, serve)
}

/// The first table that `check` accepts, or `None` if no process offers one.
///
/// Any user's process is heard, so `check` must make sure that the link is that of `device`. Whoever
/// can send that link decides about the device's packets already.
pub(crate) fn ask<T>(
    device: &Device,
    operation: &'static str,
    check: impl Fn(TableDescriptors<OwnedFd>) -> Option<T>,
) -> Result<Option<T>> {
    let hear = |peer: Peer, deadline| {
        let descriptors = peer.expect_descriptors(3, deadline)?;
        let [link, root, programs] = descriptors.try_into().map_err(|_| Fault::Garbled)?;
        check(TableDescriptors { link, root, programs }).ok_or(Fault::Garbled)
    };
    match channel::ask(&topic(device), Others::Any, hear) {
        Ok(Answer::Given(table)) => Ok(Some(table)),
        Ok(Answer::Nobody) => Ok(None),
        Ok(Answer::Refused(fault, process)) => {
            let refusal = fault.explain(operation, process);
            let reason = format!("it is shared by queue, and {}", refusal.reason());
            Err(Error::new(ErrorKind::Busy, operation, reason, refusal.remedy()))
        }
        Err(error) => Err(Error::io(operation, &error)),
    }
}
