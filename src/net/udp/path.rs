//! One endpoint's fast path on one interface.

use std::sync::Arc;

use super::config::UdpConfig;
use super::namespace::{Lease, Namespace};
use super::stack::{Member, QueueGroup, Stack};
use crate::device::Device;
use crate::error::{Error, ErrorKind, Result};
use crate::ipc::dump;
use crate::program::{self, BanList, UdpProgram, XdpLinks};
use crate::want::{Fallback, FallbackKind};

/// What keeps a program attached. Dropping it may block, so that is done under no lock.
pub(super) type HeldProgram = (XdpLinks, Option<Arc<UdpProgram>>);

/// A stack that an endpoint may join.
#[derive(Debug)]
pub(super) struct Opened {
    pub(super) stack: Lease<Stack>,
    /// Says so if it is on another interface than the one that was named.
    pub(super) instead: Option<Fallback>,
}

#[derive(Debug)]
pub(super) struct Path {
    pub(super) name: String,
    pub(super) joined: Option<Joined>,
    /// Why it has not joined; or else [`Opened::instead`].
    pub(super) note: Option<Fallback>,
    /// Whether the maintenance thread is to try again.
    pub(super) is_awaited: bool,
    /// For the next try, so that the interface is never without a program.
    inherited: XdpLinks,
    /// Its program since it was [given up](Self::give_up). Detaching would reset many NICs.
    kept: Option<Arc<UdpProgram>>,
    /// With the index of the interface that it is for.
    pub(super) dump: Option<(u32, dump::Offer)>,
}

/// An endpoint's place on a stack.
#[derive(Debug)]
pub(super) struct Joined {
    /// Its entry in the table. There is none while it is bound to another interface.
    pub(super) member: Option<Arc<Member>>,
    /// Why the program could not be told of that.
    pub(super) failure: Option<String>,
    /// If it has a ban list: that list in the program, or why the program does not have it.
    pub(super) ban_list: Option<Result<Arc<BanList>, String>>,
    /// For each of its sockets, the queues that it hears, if any.
    pub(super) groups: Vec<Option<Arc<QueueGroup>>>,
    pub(super) stack: Lease<Stack>,
}

/// Datagrams are addressed and routed to a bond or a bridge, and never to its member.
pub(super) fn find(name: &str) -> Result<Device> {
    let mut device = Device::query(name)?;
    while let Some(master) = device.master()? {
        device = master;
    }
    Ok(device)
}

pub(super) fn open(
    namespace: &Namespace,
    name: &str,
    config: &UdpConfig,
    inherited: &XdpLinks,
) -> Result<Opened> {
    let named = Device::query(name)?;
    let device = find(name)?;
    let locate =
        |error: Error| if error.interface().is_some() { error } else { error.on(device.name()) };
    let stack = namespace.open_stack(&device, config, inherited).map_err(locate)?;
    let mut instead = None;
    if named.index() != device.index() {
        let reason = format!("{name} belongs to {}, which is bound instead", device.name());
        instead = Some(Fallback::new(FallbackKind::NamedInterface, reason));
    }
    Ok(Opened { stack, instead })
}

/// Whether `error` says only that another process has the queues, and not that a foreign program is attached.
pub(super) fn is_taken(error: &Error) -> bool {
    let is_ours_or_none =
        |device: Device| device.program_id().is_none() || program::process_on(&device).is_some();
    error.kind() == ErrorKind::Busy
        && (error.queue().is_some()
            || error.interface().is_some_and(|name| Device::query(name).is_ok_and(is_ours_or_none)))
}

impl Path {
    pub(super) fn new(name: &str, inherited: XdpLinks) -> Self {
        Self {
            name: name.to_owned(),
            joined: None,
            note: None,
            is_awaited: false,
            inherited,
            kept: None,
            dump: None,
        }
    }

    pub(super) fn links(&self) -> XdpLinks {
        let in_use = self.joined.as_ref().and_then(|joined| joined.stack.program.as_ref());
        in_use
            .or(self.kept.as_ref())
            .map_or_else(|| self.inherited.clone(), |program| program.links())
    }

    /// Whether dropping it may block.
    pub(super) fn is_slow_to_drop(&self) -> bool {
        self.kept.is_some() || self.dump.is_some() || !self.inherited.descriptors().is_empty()
    }

    #[must_use]
    pub(super) fn take_program(&mut self) -> HeldProgram {
        (std::mem::take(&mut self.inherited), self.kept.take())
    }

    /// Notes why it could not be opened, and may [take its program](Self::take_program) out.
    #[must_use]
    pub(super) fn fail(&mut self, error: &Error) -> Option<HeldProgram> {
        use ErrorKind::{Busy, DeviceGone, NoSuchDevice};
        self.note = Some(Fallback::new(FallbackKind::FastPath, error.to_string()));
        self.is_awaited = true;
        // A link that may be of no use for long would keep other processes off the interface.
        let may_be_of_use = matches!(error.kind(), Busy | NoSuchDevice | DeviceGone);
        if may_be_of_use { None } else { Some(self.take_program()) }
    }

    /// Takes its place on the stack out, but keeps the program attached.
    pub(super) fn give_up(&mut self, reason: &str) -> Option<Joined> {
        self.note = Some(Fallback::new(FallbackKind::FastPath, reason));
        self.is_awaited = false;
        let joined = self.joined.take()?;
        self.kept.clone_from(&joined.stack.program);
        Some(joined)
    }
}

impl Joined {
    /// Leaves the table and the stack, and loses no datagram: later ones go to the kernel. It blocks, and says
    /// whether other endpoints stay.
    pub(super) fn leave(self) -> bool {
        let Self { member, groups, stack, .. } = self;
        if let Some(member) = member {
            let unsteered = Arc::new(Member { is_steered: false, ..Member::clone(&member) });
            // A failure leaves a key behind, whose datagrams are dropped as nobody's.
            let _ = stack.replace(Some(&member), Some(&unsteered));
            // The wait takes milliseconds, and thousands of endpoints may leave an interface that is gone.
            if !stack.is_gone(1) {
                crate::queue::await_packets_in_progress();
            }
            let _ = stack.replace(Some(&unsteered), None);
        }
        drop(groups);
        stack.close_now()
    }
}
