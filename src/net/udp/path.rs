//! One socket's fast path on one interface.

use std::time::{Duration, Instant};

use super::interface::{Interface, InterfaceOptions, Slot};
use crate::device::{Device, Quirk};
use crate::error::{Error, ErrorKind, Result};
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
    /// Why it is not in use; or else [`Opened::instead`].
    pub(super) note: Option<Fallback>,
    /// When to try next, if that can help.
    pub(super) next_try: Option<Instant>,
    pause: Duration,
}

/// Datagrams are addressed and routed to a bond or a bridge, and never to its member.
pub(super) fn find(name: &str) -> Result<Device> {
    let mut device = Device::query(name)?;
    while let Some(master) = device.master()? {
        device = master;
    }
    Ok(device)
}

pub(super) fn open(name: &str, options: &InterfaceOptions) -> Result<Opened> {
    let (named, device) = (Device::query(name)?, find(name)?);
    let claimed =
        Interface::get(&device, options).and_then(|it| it.claim_slot(options.queue_depth));
    let locate =
        |error: Error| if error.interface().is_some() { error } else { error.on(device.name()) };
    let (slot, sockets) = claimed.map_err(locate)?;
    let instead = (named.index() != device.index()).then(|| {
        let reason = format!("{name} belongs to {}, which is bound instead", device.name());
        Fallback::new(FallbackKind::NamedInterface, reason)
    });
    Ok(Opened { sockets, slot, leaves_checksums: device.has(Quirk::LeavesChecksums), instead })
}

impl Path {
    pub(super) fn new(name: &str) -> Self {
        Self { name: name.to_owned(), slot: None, note: None, next_try: None, pause: FIRST_PAUSE }
    }

    /// Notes why it could not be opened. Only what others hold, or what is missing, may come by itself.
    pub(super) fn fail(&mut self, error: &Error) {
        use ErrorKind::*;
        let may_mend = matches!(error.kind(), Busy | NoSuchDevice | DeviceGone);
        self.note = Some(Fallback::new(FallbackKind::FastPath, error.to_string()));
        self.next_try = may_mend.then(|| Instant::now() + self.pause / 2);
        self.pause = (2 * self.pause).min(LONGEST_PAUSE);
    }

    /// Gives up the slot of an interface that is gone.
    pub(super) fn lose(&mut self, tries_again: bool) -> Option<Slot> {
        let reason = format!("{} was deleted, or moved to another network namespace", self.name);
        self.note = Some(Fallback::new(FallbackKind::FastPath, reason));
        (self.next_try, self.pause) = (tries_again.then(Instant::now), FIRST_PAUSE);
        self.slot.take()
    }
}
