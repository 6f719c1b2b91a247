//! Busy polling: finding out whether it works, and deferring interrupts for as long as a run lasts.

use std::collections::HashMap;
use std::io;
use std::sync::{Arc, Weak};
use std::time::Duration;

use nix::errno::Errno;

use crate::device::{Device, DeviceFiles};
use crate::queue::SocketInfo;
use crate::want::{Fallback, FallbackKind};

/// With interrupts deferred, the kernel polls the driver itself if no worker has for this long.
const DEFERRAL: Duration = Duration::from_micros(200);
/// After this many empty polls in a row, a deferred interrupt is unmasked again.
const EMPTY_POLLS: u128 = 2;

/// A socket that was asked to busy-poll.
#[derive(Debug)]
pub(super) struct BusyPolled {
    /// Weak, so that a `Handle` that outlives the run keeps no socket open.
    socket: Weak<SocketInfo>,
    name: String,
    status: PollStatus,
}

#[derive(Debug)]
enum PollStatus {
    /// The kernel refused the socket options.
    Refused(Errno),
    /// It accepted them, but polls nothing until the socket has a NAPI id.
    NoNapiId,
    InEffect {
        not_deferred: Option<Fallback>,
    },
}

impl BusyPolled {
    pub(super) fn start(socket: &Arc<SocketInfo>, batch_size: usize) -> Self {
        let budget = batch_size.clamp(1, u16::MAX.into()) as u16;
        let status = match socket.prefer_busy_poll(budget) {
            Ok(()) => PollStatus::NoNapiId,
            Err(errno) => PollStatus::Refused(errno),
        };
        let name = format!("{} queue {}", socket.interface(), socket.queue());
        Self { socket: Arc::downgrade(socket), name, status }
    }

    pub(super) fn is_of(&self, socket: &Arc<SocketInfo>) -> bool {
        self.socket.as_ptr() == Arc::as_ptr(socket)
    }

    /// Looks for a NAPI id again. Interrupts are deferred only once there is one: with nothing
    /// polling the driver, deferring them would only add latency.
    pub(super) fn update(&mut self, deferrals: Option<&mut Deferrals>) {
        if let PollStatus::NoNapiId = self.status
            && let Some(socket) = self.socket.upgrade()
            && socket.has_napi_id()
        {
            let not_deferred = deferrals.and_then(|deferrals| deferrals.apply(&socket, DEFERRAL));
            self.status = PollStatus::InEffect { not_deferred };
        }
    }

    pub(super) fn is_in_effect(&self) -> bool {
        matches!(self.status, PollStatus::InEffect { .. })
    }

    pub(super) fn fallback(&self) -> Option<Fallback> {
        let name = &self.name;
        let reason = match &self.status {
            PollStatus::Refused(Errno::EPERM) => format!("on {name} it needs CAP_NET_ADMIN"),
            PollStatus::Refused(errno) => {
                format!("the kernel refused the options on {name} ({errno})")
            }
            PollStatus::NoNapiId => format!(
                "{name} has no NAPI id, so the worker only spins; the driver may lack one in this \
                 mode, or give it with the first packet"
            ),
            PollStatus::InEffect { not_deferred } => return not_deferred.clone(),
        };
        let kind = match self.status {
            PollStatus::Refused(Errno::EPERM) => FallbackKind::BusyPollingPermission,
            PollStatus::NoNapiId => FallbackKind::NapiId,
            _ => FallbackKind::BusyPolling,
        };
        Some(Fallback::new(kind, reason))
    }
}

/// The interfaces whose interrupts are deferred, by index. Dropping it restores their settings.
#[derive(Debug, Default)]
pub(super) struct Deferrals(HashMap<u32, SavedSettings>);

/// An interface's settings as they were, which are written back on drop.
#[derive(Debug)]
struct SavedSettings {
    files: DeviceFiles,
    settings: Vec<(&'static str, String)>,
}

impl Deferrals {
    /// Has a timer poll the driver of `socket` every `interval` in place of its interrupt. If that
    /// cannot be done, it says why.
    pub(super) fn apply(&mut self, socket: &SocketInfo, interval: Duration) -> Option<Fallback> {
        let error = self.write(socket, interval).err()?;
        let name = socket.interface();
        let queue = socket.queue();
        let reason = format!("the settings of {name} queue {queue} cannot be changed: {error}");
        Some(Fallback::new(FallbackKind::InterruptDeferral, reason))
    }

    fn write(&mut self, socket: &SocketInfo, interval: Duration) -> io::Result<()> {
        if self.0.contains_key(&socket.ifindex()) {
            return Ok(());
        }
        let device = Device::query(socket.interface())?;
        if !socket.is_bound_to(&device) {
            return Err(io::Error::other("the executor runs in another network namespace"));
        }
        let mut saved = SavedSettings { files: DeviceFiles::open(&device)?, settings: Vec::new() };
        let wanted =
            [("napi_defer_hard_irqs", EMPTY_POLLS), ("gro_flush_timeout", interval.as_nanos())];
        for (name, value) in wanted {
            saved.settings.push((name, saved.files.read(name)?));
            saved.files.write(name, &value.to_string())?;
        }
        self.0.insert(socket.ifindex(), saved);
        Ok(())
    }
}

impl Drop for SavedSettings {
    fn drop(&mut self) {
        for (name, value) in &self.settings {
            // A deleted interface has nothing to restore.
            let _ = self.files.write(name, value);
        }
    }
}
