//! One socket's fast path on one interface.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use super::config::UdpConfig;
use super::interface::{Interface, Slot};
use crate::device::{Device, Quirk};
use crate::error::{Error, ErrorKind, Result};
use crate::ipc::dump;
use crate::program::{self, Program, XdpLinks};
use crate::queue::SocketInfo;
use crate::socket::Socket;
use crate::want::{Fallback, FallbackKind};

/// After a try that failed although the interface looked free. It doubles each time.
const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(600);

/// A place on an interface, whose sockets get no packets yet.
#[derive(Debug)]
pub(super) struct Opened {
    /// One on each queue. First, so that they close before the slot is free.
    pub(super) sockets: Vec<Socket>,
    pub(super) slot: Slot,
    pub(super) leaves_checksums: bool,
    /// Says so if it is on another interface than the one that was named.
    pub(super) instead: Option<Fallback>,
}

#[derive(Debug)]
pub(super) struct Path {
    pub(super) name: String,
    /// `Some` while it is in use.
    pub(super) slot: Option<Slot>,
    /// The lanes have them.
    pub(super) sockets: Vec<Weak<SocketInfo>>,
    /// Why it is not in use; or else [`Opened::instead`].
    pub(super) note: Option<Fallback>,
    /// When to try next, if that can help.
    pub(super) next_try: Option<Instant>,
    pause: Duration,
    /// For the next try, so that the interface is never without a program.
    pub(super) inherited: XdpLinks,
    /// Its program since it was [given up](Self::give_up). Detaching would reset many NICs.
    pub(super) kept: Option<Arc<Program>>,
    /// With the index of the interface that it is for.
    pub(super) dump: Option<(u32, dump::Offer)>,
}

/// Datagrams are addressed and routed to a bond or a bridge, and never to its member.
pub(super) fn find(name: &str) -> Result<Device> {
    let mut device = Device::query(name)?;
    while let Some(master) = device.master()? {
        device = master;
    }
    Ok(device)
}

pub(super) fn open(name: &str, config: &UdpConfig, inherited: &XdpLinks) -> Result<Opened> {
    let named = Device::query(name)?;
    let device = find(name)?;
    let claimed = Interface::get(&device, config, inherited)
        .and_then(|interface| interface.claim_slot(config.queue_depth));
    let locate =
        |error: Error| if error.interface().is_some() { error } else { error.on(device.name()) };
    let (slot, sockets) = claimed.map_err(locate)?;
    let instead = (named.index() != device.index()).then(|| {
        let reason = format!("{name} belongs to {}, which is bound instead", device.name());
        Fallback::new(FallbackKind::NamedInterface, reason)
    });
    Ok(Opened { sockets, slot, leaves_checksums: device.has(Quirk::LeavesChecksums), instead })
}

/// Whether `error` says only that another process has the queues, and not that a foreign program is attached.
pub(super) fn is_taken(error: &Error) -> bool {
    let is_ours_or_none =
        |it: Device| it.program_id().is_none() || program::process_on(&it).is_some();
    error.kind() == ErrorKind::Busy
        && (error.queue().is_some()
            || error.interface().is_some_and(|it| Device::query(it).is_ok_and(is_ours_or_none)))
}

impl Path {
    pub(super) fn new(name: &str, inherited: XdpLinks) -> Self {
        let (slot, sockets, note, next_try, kept, dump) = Default::default();
        Self {
            name: name.to_owned(),
            slot,
            sockets,
            note,
            next_try,
            pause: FIRST_PAUSE,
            inherited,
            kept,
            dump,
        }
    }

    pub(super) fn sockets(&self) -> Vec<Arc<SocketInfo>> {
        self.sockets.iter().filter_map(Weak::upgrade).collect()
    }

    pub(super) fn links(&self) -> XdpLinks {
        let in_use = self.slot.as_ref().and_then(|slot| slot.interface.program());
        in_use
            .or(self.kept.as_ref())
            .map_or_else(|| self.inherited.clone(), |program| program.links())
    }

    pub(super) fn begin(&mut self, slot: Slot, note: Option<Fallback>) {
        (self.slot, self.note, self.next_try, self.pause) = (Some(slot), note, None, FIRST_PAUSE);
        self.forget_program();
    }

    pub(super) fn forget_program(&mut self) {
        (self.inherited, self.kept) = Default::default();
    }

    /// Notes why it could not be opened. Only what others hold, or what is missing, may come by itself.
    pub(super) fn fail(&mut self, error: &Error) {
        use ErrorKind::*;
        let may_mend = matches!(error.kind(), Busy | NoSuchDevice | DeviceGone);
        self.note = Some(Fallback::new(FallbackKind::FastPath, error.to_string()));
        self.next_try = may_mend.then(|| Instant::now() + self.pause / 2);
        self.pause = (2 * self.pause).min(LONGEST_PAUSE);
        // A link that is of no use would keep other processes off the interface.
        if !may_mend {
            self.forget_program();
        }
    }

    /// Takes the slot out, but keeps the program attached.
    pub(super) fn give_up(&mut self, reason: &str) -> Option<Slot> {
        (self.note, self.next_try) = (Some(Fallback::new(FallbackKind::FastPath, reason)), None);
        let slot = self.slot.take()?;
        self.kept = slot.interface.program().cloned();
        Some(slot)
    }

    pub(super) fn try_soon(&mut self) {
        (self.next_try, self.pause) = (Some(Instant::now()), FIRST_PAUSE);
    }
}
