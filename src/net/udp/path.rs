//! One endpoint's fast path on one interface, and getting it back.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::config::UdpConfig;
use super::namespace::{Lease, Namespace};
use super::stack::{Member, QueueGroup, Stack};
use crate::device::Device;
use crate::error::{Error, ErrorKind, Result};
use crate::ipc::dump;
use crate::program::{self, UdpProgram, XdpLinks};
use crate::want::{Fallback, FallbackKind};

/// After a try that failed although the interface looked free. It doubles each time, since a try can reset the NIC.
const FIRST_PAUSE: Duration = Duration::from_millis(500);
const LONGEST_PAUSE: Duration = Duration::from_secs(600);
/// For a lack of memory, descriptors or queues, whose end nothing announces.
const LONGEST_PAUSE_FOR_RESOURCES: Duration = Duration::from_secs(8);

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
    /// For each of its sockets, the queues that it hears, if any.
    pub(super) groups: Vec<Option<Arc<QueueGroup>>>,
    pub(super) stack: Lease<Stack>,
}

/// The tries to open an interface that have failed lately. One stands for every socket with the same settings.
#[derive(Default)]
pub(super) struct Retries(Vec<Retry>);

struct Retry {
    config: UdpConfig,
    /// A change of these may have removed the cause.
    facts: (u32, u32, u32, Option<u32>),
    next: Instant,
    pause: Duration,
    /// Whether a socket has asked about it in this look.
    is_used: bool,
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

impl Retries {
    /// Opens the interface `name` if that is due and has a chance.
    pub(super) fn open(
        &mut self,
        namespace: &Namespace,
        name: &str,
        config: &UdpConfig,
        inherited: &XdpLinks,
    ) -> Option<Result<Opened>> {
        let is_like =
            |retry: &Retry| retry.config.interfaces == [name] && retry.config.opens_like(config);
        let index = self.0.iter().position(is_like).unwrap_or_else(|| {
            let config = UdpConfig { interfaces: vec![name.to_owned()], ..config.clone() };
            self.0.push(Retry {
                config,
                facts: Default::default(),
                next: Instant::now(),
                pause: FIRST_PAUSE,
                is_used: false,
            });
            self.0.len() - 1
        });
        let retry = &mut self.0[index];
        if std::mem::replace(&mut retry.is_used, true) {
            return None;
        }
        let device = find(name).ok()?;
        let facts = (device.index(), device.mtu(), device.rx_queues(), device.program_id());
        if std::mem::replace(&mut retry.facts, facts) != facts {
            retry.next = Instant::now();
            retry.pause = FIRST_PAUSE;
        }
        let is_due = retry.next <= Instant::now();
        if !is_due
            || !(namespace.has_stack_on(device.index()) || config.finds_room_on(&device, inherited))
        {
            return None;
        }
        let opened = open(namespace, name, config, inherited);
        match opened.as_ref().map_err(Error::kind) {
            Ok(_) => drop(self.0.swap_remove(index)),
            Err(kind) => {
                let is_of_resources = matches!(kind, ErrorKind::ResourceLimit | ErrorKind::Busy);
                retry.next = Instant::now() + retry.pause;
                retry.pause = (2 * retry.pause).min(if is_of_resources {
                    LONGEST_PAUSE_FOR_RESOURCES
                } else {
                    LONGEST_PAUSE
                });
            }
        }
        Some(opened)
    }

    /// Ends a look.
    pub(super) fn forget_unused(&mut self) {
        self.0.retain_mut(|retry| std::mem::take(&mut retry.is_used));
    }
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

    /// Takes out what keeps a program attached. Dropping that may block.
    #[must_use]
    pub(super) fn take_program(&mut self) -> (XdpLinks, Option<Arc<UdpProgram>>) {
        (std::mem::take(&mut self.inherited), self.kept.take())
    }

    /// Notes why it could not be opened.
    pub(super) fn fail(&mut self, error: &Error) {
        use ErrorKind::{Busy, DeviceGone, NoSuchDevice};
        self.note = Some(Fallback::new(FallbackKind::FastPath, error.to_string()));
        self.is_awaited = true;
        // A link that may be of no use for long would keep other processes off the interface.
        if !matches!(error.kind(), Busy | NoSuchDevice | DeviceGone) {
            drop(self.take_program());
        }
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
            crate::queue::await_packets_in_progress();
            let _ = stack.replace(Some(&unsteered), None);
        }
        drop(groups);
        stack.close_now()
    }
}
