//! Putting a loaded program on an interface, and keeping it there.
//!
//! Start with [`Attachment`]. It uses one of three methods:
//!
//! - A BPF link, if the program has the interface to itself. `links` passes links on in a take-over.
//! - `queue_table`, if processes share the interface by queue.
//! - `chain`, if the program runs under a `dispatcher` of `libxdp`'s.
//!
//! For each of them, `mode` chooses between native and generic mode, and explains a refusal.

pub(super) mod chain;
pub(super) mod dispatcher;
mod libxdp;
mod links;
mod mode;
mod queue_table;

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use nix::errno::Errno;

use self::chain::ChainMembership;
use self::dispatcher::Dispatcher;
pub(crate) use self::links::XdpLinks;
pub(super) use self::mode::AttachedMode;
#[cfg(feature = "udp")]
pub(crate) use self::mode::explain_refusal;
use self::queue_table::QueueTable;
use super::maps::READ_COUNTERS;
use crate::device::Device;
use crate::error::{Error, ErrorKind, Result};
use crate::ipc::channel::{Announcement, Name};
use crate::sys::bpf::{self, XdpOptions};
use crate::sys::bpf_program::Loaded;
use crate::want::Want;

pub(crate) const OPERATION: &str = "attach the XDP program";

/// How a port's program shares its interface with the programs of other processes.
#[derive(Clone, Debug, Default)]
pub(crate) struct Sharing {
    /// The links of the process that is being taken over.
    pub(crate) inherited: XdpLinks,
    /// Set if the program is for these queues alone, and other processes may have the rest. The
    /// program must then do nothing but pass packets and redirect them to sockets.
    pub(crate) queues: Option<Vec<u32>>,
    /// Whether to start libxdp's chain if there is none.
    pub(crate) starts_chain: bool,
}

/// How an interface's packets come to a program.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum AttachMethod {
    Link,
    QueueTable,
    Chain,
}

impl Sharing {
    pub(super) fn attach_method(&self, device: &Device) -> Result<AttachMethod> {
        if self.starts_chain && self.inherited.on(device).is_some() {
            let reason = "a chain is wanted, and the process that is taken over has none";
            return Err(Error::invalid(OPERATION, reason, "stop that process first, this once"));
        }
        if self.starts_chain || Dispatcher::on(device).is_some() {
            Ok(AttachMethod::Chain)
        } else if self.queues.is_some() {
            Ok(AttachMethod::QueueTable)
        } else {
            Ok(AttachMethod::Link)
        }
    }

    /// Whether the program that `device` has, if any, leaves room for ours.
    #[cfg(feature = "udp")]
    pub(crate) fn finds_room_on(&self, device: &Device) -> bool {
        device.program_id().is_none()
            || self.inherited.on(device).is_some()
            || (self.queues.is_some() && crate::ipc::sharing::is_offered(device))
            || Dispatcher::on(device).is_some()
    }
}

/// Keeps a program on an interface until it is dropped.
#[derive(Debug)]
pub(super) struct Attachment {
    point: AttachPoint,
    /// Until [`activate`](Self::activate), packets may still go to another process's program.
    is_active: bool,
}

/// What holds the program, for each [`AttachMethod`].
#[derive(Debug)]
enum AttachPoint {
    Link(Arc<OwnedFd>),
    QueueTable { table: QueueTable, queues: Vec<u32> },
    Chain(#[expect(dead_code, reason = "it acts when dropped")] ChainMembership),
}

impl Attachment {
    /// `options` are those that `program` was loaded with.
    pub(super) fn new(
        program: BorrowedFd<'_>,
        options: XdpOptions,
        device: &Device,
        native: Want,
        method: AttachMethod,
        sharing: &Sharing,
    ) -> Result<(Self, AttachedMode)> {
        match method {
            AttachMethod::Link => Self::by_link(program, device, native, &sharing.inherited),
            AttachMethod::QueueTable => {
                let (table, attached_mode) =
                    QueueTable::open(device, native, options, &sharing.inherited)?;
                let queues = sharing.queues.clone().unwrap_or_default();
                let point = AttachPoint::QueueTable { table, queues };
                Ok((Self { point, is_active: false }, attached_mode))
            }
            AttachMethod::Chain => {
                let (membership, attached_mode) =
                    ChainMembership::join(program, options.multi_buffer, device, native)?;
                Ok((Self { point: AttachPoint::Chain(membership), is_active: true }, attached_mode))
            }
        }
    }

    /// Uses the link that was `inherited` for `device`, or else makes one.
    pub(super) fn by_link(
        program: BorrowedFd<'_>,
        device: &Device,
        native: Want,
        inherited: &XdpLinks,
    ) -> Result<(Self, AttachedMode)> {
        if let Some(link) = inherited.on(device) {
            let attached_mode = mode::keep_present_mode(device, native)?;
            let point = AttachPoint::Link(Arc::clone(link));
            return Ok((Self { point, is_active: false }, attached_mode));
        }
        let create_link = |flags| bpf::link_xdp(program, device.index(), flags);
        let (link, attached_mode) = mode::attach_in_best_mode(device, native, create_link)?;
        Ok((Self { point: AttachPoint::Link(Arc::new(link)), is_active: true }, attached_mode))
    }

    /// Has packets come to `program`. Having bound the queues is what gives a process that right.
    pub(super) fn activate(&mut self, program: BorrowedFd<'_>) -> Result<()> {
        if self.is_active {
            return Ok(());
        }
        match self.point_to(program, None) {
            Ok(()) => {
                self.is_active = true;
                Ok(())
            }
            Err(Errno::EINVAL) if matches!(self.point, AttachPoint::QueueTable { .. }) => {
                let reason = "the MTU has changed since other processes began to share it";
                Err(Error::invalid(OPERATION, reason, "stop all of them, and start them again"))
            }
            Err(errno) => Err(Error::os(OPERATION, errno)),
        }
    }

    /// Changes programs so that each packet meets one or the other.
    pub(super) fn replace(&self, old: BorrowedFd<'_>, new: BorrowedFd<'_>) -> nix::Result<()> {
        if !self.is_active {
            return Ok(());
        }
        match self.point_to(new, Some(old)) {
            // The interface is gone or has been taken over, and no packet meets either program.
            Err(Errno::ENOLINK | Errno::EPERM) => Ok(()),
            result => result,
        }
    }

    fn point_to(&self, program: BorrowedFd<'_>, old: Option<BorrowedFd<'_>>) -> nix::Result<()> {
        match &self.point {
            AttachPoint::Link(link) => bpf::update_link(link.as_fd(), program, old),
            AttachPoint::QueueTable { table, queues } => table.insert(queues, program),
            AttachPoint::Chain(_) => Err(Errno::EOPNOTSUPP),
        }
    }

    pub(super) fn links(&self) -> XdpLinks {
        match &self.point {
            AttachPoint::Link(link) => XdpLinks::one(link),
            AttachPoint::QueueTable { table, .. } => XdpLinks::one(table.link()),
            AttachPoint::Chain(_) => XdpLinks::default(),
        }
    }
}

fn topic(device: &Device) -> String {
    format!("program/{}", device.index())
}

/// Tells other processes that the program on `device` is xskit's. A sandbox may forbid that.
pub(super) fn announce(device: &Device) -> Option<Announcement> {
    Announcement::new(&topic(device)).ok()
}

/// A process that has [announced](announce) a program of xskit's on `device`.
pub(crate) fn process_on(device: &Device) -> Option<u32> {
    let names = Name::all(&topic(device)).ok()?;
    Some(names.first()?.process)
}

/// The programs that see the packets of `device`, whoever attached them. For a dispatcher or a table of
/// programs, that is the programs inside it.
pub(crate) fn programs_on(device: &Device) -> Result<Vec<Loaded>> {
    let Some(id) = device.program_id() else { return Ok(Vec::new()) };
    let attached = match Loaded::by_id(id) {
        Ok(program) => program,
        // It was detached after `device` was queried.
        Err(Errno::ENOENT) => return Ok(Vec::new()),
        Err(Errno::EPERM) => {
            let reason = "it needs CAP_SYS_ADMIN";
            let remedy = "run as root";
            return Err(Error::new(ErrorKind::PermissionDenied, READ_COUNTERS, reason, remedy));
        }
        Err(errno) => return Err(Error::os(READ_COUNTERS, errno)),
    };
    if let Some(dispatcher) = Dispatcher::on(device) {
        let (_, members) = dispatcher.read(device)?;
        return Ok(members.into_iter().map(|member| member.program).collect());
    }
    if queue_table::is_root(&attached) {
        return Ok(queue_table::programs_under(&attached));
    }
    Ok(vec![attached])
}
