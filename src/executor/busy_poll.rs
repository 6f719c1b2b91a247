//! Finding out whether busy polling works.

use std::sync::{Arc, Weak};
use std::time::Duration;

use nix::errno::Errno;

use super::deferral::Deferrals;
use crate::queue::SocketInfo;
use crate::want::{Fallback, FallbackKind};

/// With interrupts deferred, the kernel polls the driver itself if no worker has for this long.
const DEFERRAL: Duration = Duration::from_micros(200);

/// A socket that was asked to busy-poll.
#[derive(Debug)]
pub(super) struct BusyPolled {
    /// Weak, so that a `Handle` that outlives the run keeps no socket open.
    socket: Weak<SocketInfo>,
    name: String,
    status: Status,
}

#[derive(Debug)]
enum Status {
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
        Self {
            socket: Arc::downgrade(socket),
            name: format!("{} queue {}", socket.interface(), socket.queue()),
            status: socket
                .prefer_busy_poll(budget)
                .map_or_else(Status::Refused, |()| Status::NoNapiId),
        }
    }

    pub(super) fn is_of(&self, socket: &Arc<SocketInfo>) -> bool {
        self.socket.as_ptr() == Arc::as_ptr(socket)
    }

    /// Looks for a NAPI id again. Interrupts are deferred only once there is one: with nothing
    /// polling the driver, deferring them would only add latency.
    pub(super) fn update(&mut self, deferrals: Option<&mut Deferrals>) {
        if let Status::NoNapiId = self.status
            && let Some(socket) = self.socket.upgrade().filter(|socket| socket.has_napi_id())
        {
            let not_deferred = deferrals.and_then(|deferrals| deferrals.apply(&socket, DEFERRAL));
            self.status = Status::InEffect { not_deferred };
        }
    }

    pub(super) fn is_in_effect(&self) -> bool {
        matches!(self.status, Status::InEffect { .. })
    }

    pub(super) fn fallback(&self) -> Option<Fallback> {
        let name = &self.name;
        let reason = match &self.status {
            Status::Refused(Errno::EPERM) => format!("on {name} it needs CAP_NET_ADMIN"),
            Status::Refused(errno) => format!("the kernel refused the options on {name} ({errno})"),
            Status::NoNapiId => format!(
                "{name} has no NAPI id, so the worker only spins; the driver may lack one in this \
                 mode, or give it with the first packet"
            ),
            Status::InEffect { not_deferred } => return not_deferred.clone(),
        };
        let kind = match self.status {
            Status::Refused(Errno::EPERM) => FallbackKind::BusyPollingPermission,
            Status::NoNapiId => FallbackKind::NapiId,
            _ => FallbackKind::BusyPolling,
        };
        Some(Fallback::new(kind, reason))
    }
}
