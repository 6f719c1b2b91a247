//! The three ways in which an interface's packets come to a program.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use nix::errno::Errno;

use super::attach::{self, OPERATION, Placed};
use super::chain::Chained;
use super::dispatcher::Dispatcher;
use super::links::Links;
use super::queue_table::QueueTable;
use crate::device::Device;
use crate::error::{Error, Result};
use crate::sys::bpf::{self, XdpOptions};
use crate::want::Want;

/// How a port's program gets on with others.
#[derive(Clone, Debug, Default)]
pub(crate) struct Sharing {
    /// Those of the process that is being taken over.
    pub(crate) inherited: Links,
    /// Set if the program is for these queues alone, and other processes may have the rest. It must
    /// do nothing but pass packets and redirect them to sockets.
    pub(crate) queues: Option<Vec<u32>>,
    /// Whether to start libxdp's chain if there is none.
    pub(crate) starts_chain: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) enum Way {
    #[default]
    Link,
    Table,
    Chain,
}

impl Sharing {
    pub(super) fn way(&self, device: &Device) -> Result<Way> {
        if self.starts_chain && self.inherited.on(device).is_some() {
            let reason = "a chain is wanted, and the process that is taken over has none";
            return Err(Error::invalid(OPERATION, reason, "stop that process first, this once"));
        }
        Ok(match &self.queues {
            _ if self.starts_chain || Dispatcher::on(device).is_some() => Way::Chain,
            Some(_) => Way::Table,
            None => Way::Link,
        })
    }

    /// Whether the program that `device` has, if any, leaves room for ours.
    #[allow(dead_code, reason = "only the UDP socket asks")]
    pub(crate) fn finds_room_on(&self, device: &Device) -> bool {
        device.program_id().is_none()
            || self.inherited.on(device).is_some()
            || self.queues.is_some() && QueueTable::is_on(device)
            || Dispatcher::on(device).is_some()
    }
}

/// Keeps a program on an interface.
#[derive(Debug)]
pub(super) struct Hook {
    holder: Holder,
    /// Until [`activate`](Self::activate), packets may still go to another process's program.
    is_active: bool,
}

#[derive(Debug)]
enum Holder {
    Link(Arc<OwnedFd>),
    Table(QueueTable, Vec<u32>),
    Chain(#[expect(dead_code, reason = "it acts when dropped")] Chained),
}

impl Hook {
    pub(super) fn new(
        (program, options): (BorrowedFd<'_>, XdpOptions),
        device: &Device,
        native: Want,
        (way, sharing): (Way, &Sharing),
    ) -> Result<(Self, Placed)> {
        let (holder, is_active, placed) = match (way, sharing.inherited.on(device)) {
            (Way::Link, Some(link)) => {
                (Holder::Link(Arc::clone(link)), false, attach::in_present_mode(device, native)?)
            }
            (Way::Link, None) => {
                let link = |flags| bpf::link_xdp(program, device.index(), flags);
                let (link, placed) = attach::in_best_mode(device, native, link)?;
                (Holder::Link(Arc::new(link)), true, placed)
            }
            (Way::Table, _) => {
                let (table, placed) =
                    QueueTable::open(device, native, options, &sharing.inherited)?;
                (Holder::Table(table, sharing.queues.clone().unwrap_or_default()), false, placed)
            }
            (Way::Chain, _) => {
                let (chained, placed) =
                    Chained::join(program, options.multi_buffer, device, native)?;
                (Holder::Chain(chained), true, placed)
            }
        };
        Ok((Self { holder, is_active }, placed))
    }

    /// Has packets come to `program`. Having bound the queues is what gives a process that right.
    pub(super) fn activate(&mut self, program: BorrowedFd<'_>) -> Result<()> {
        if !self.is_active {
            self.point_to(program, None).map_err(|errno| match (errno, &self.holder) {
                (Errno::EINVAL, Holder::Table(..)) => {
                    let reason = "the MTU has changed since other processes began to share it";
                    Error::invalid(OPERATION, reason, "stop all of them, and start them again")
                }
                _ => Error::os(OPERATION, errno),
            })?;
        }
        self.is_active = true;
        Ok(())
    }

    /// Changes programs so that each packet meets one or the other.
    pub(super) fn replace(&self, old: BorrowedFd<'_>, new: BorrowedFd<'_>) -> nix::Result<()> {
        match self.is_active.then(|| self.point_to(new, Some(old))) {
            // The interface is gone or has been taken over, and no packet meets either.
            None | Some(Err(Errno::ENOLINK | Errno::EPERM)) => Ok(()),
            Some(result) => result,
        }
    }

    fn point_to(&self, program: BorrowedFd<'_>, old: Option<BorrowedFd<'_>>) -> nix::Result<()> {
        match &self.holder {
            Holder::Link(link) => bpf::update_link(link.as_fd(), program, old),
            Holder::Table(table, queues) => table.enter(queues, program),
            Holder::Chain(_) => Err(Errno::EOPNOTSUPP),
        }
    }

    pub(super) fn links(&self) -> Links {
        match &self.holder {
            Holder::Link(link) => Links::one(link),
            Holder::Table(table, _) => Links::one(table.link()),
            Holder::Chain(_) => Links::default(),
        }
    }
}
