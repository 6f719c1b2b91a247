//! How the NIC's driver is run during a run: by busy polling, in a kernel thread, or from a timer.

use std::sync::{Arc, Weak};
use std::time::Duration;

use nix::errno::Errno;

use super::builder::{Executor, Wait};
use super::handle::RunState;
use crate::queue::SocketInfo;
use crate::tuning::{DEFAULT_DEFERRAL, NapiLeases, NapiMode, ThreadCores};
use crate::want::{Fallback, FallbackKind};

/// With interrupts deferred, the kernel polls the driver itself if no busy poller has for this long.
const BUSY_POLL_DEFERRAL: Duration = Duration::from_micros(200);

/// A socket whose driver is to be run in another way than by an interrupt for each burst.
#[derive(Clone, Debug)]
pub(super) struct PolledSocket {
    /// Weak, so that a `Handle` that outlives the run keeps no socket open.
    socket: Weak<SocketInfo>,
    name: String,
    status: PollStatus,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum PollStatus {
    /// The kernel refused the socket options.
    Refused(Errno),
    /// It accepted them, but polls nothing until the socket has a NAPI id.
    NoNapiId,
    /// The kernel runs the driver when an interrupt or a timer says so.
    NotPolled,
    InEffect,
}

impl PolledSocket {
    pub(super) fn start(socket: &Arc<SocketInfo>, wait: Wait, batch_size: usize) -> Self {
        let mut status = PollStatus::NotPolled;
        if wait == Wait::BusyPoll {
            status = match prefer_busy_poll(socket, batch_size) {
                Ok(()) => PollStatus::NoNapiId,
                Err(errno) => PollStatus::Refused(errno),
            };
        }
        let name = format!("{} queue {}", socket.interface(), socket.queue());
        Self { socket: Arc::downgrade(socket), name, status }
    }

    pub(super) fn is_of(&self, socket: &Arc<SocketInfo>) -> bool {
        self.socket.as_ptr() == Arc::as_ptr(socket)
    }

    pub(super) fn is_in_effect(&self) -> bool {
        self.status == PollStatus::InEffect
    }

    pub(super) fn fallback(&self) -> Option<Fallback> {
        let name = &self.name;
        let (kind, reason) = match self.status {
            PollStatus::Refused(Errno::EPERM) => {
                (FallbackKind::BusyPollingPermission, format!("on {name} it needs CAP_NET_ADMIN"))
            }
            PollStatus::Refused(errno) => (
                FallbackKind::BusyPolling,
                format!("the kernel refused the options on {name} ({errno})"),
            ),
            PollStatus::NoNapiId => {
                let reason = format!(
                    "{name} has no NAPI id, so the worker only spins; the driver may lack one in this \
                     mode, or give it with the first packet"
                );
                (FallbackKind::NapiId, reason)
            }
            PollStatus::NotPolled | PollStatus::InEffect => return None,
        };
        Some(Fallback::new(kind, reason))
    }
}

fn prefer_busy_poll(socket: &SocketInfo, batch_size: usize) -> nix::Result<()> {
    socket.prefer_busy_poll(batch_size.clamp(1, u16::MAX.into()) as u16)
}

/// Asks for busy polling, and says whether it works from now on. A worker that only spins must not be on
/// its interrupt's core.
pub(super) fn works_at_once(socket: &SocketInfo, batch_size: usize) -> bool {
    prefer_busy_poll(socket, batch_size).is_ok() && socket.napi_id().is_some()
}

/// The supervisor's part. Dropping it restores the interfaces' settings.
pub(super) struct DriverControl {
    wait: Wait,
    /// `None` if the run changes no setting.
    leases: Option<NapiLeases>,
}

impl DriverControl {
    /// `workers` are the cores that workers are pinned to.
    pub(super) fn new(executor: &Executor, workers: Vec<usize>) -> Self {
        let deferred = |default| NapiMode::Deferred(executor.deferral_timeout.unwrap_or(default));
        let mode = match (executor.wait, executor.defer_interrupts) {
            (Wait::ThreadedBusyPoll, _) => Some(NapiMode::Threaded(ThreadCores::beside(workers))),
            (Wait::BusyPoll, true) => Some(deferred(BUSY_POLL_DEFERRAL)),
            (Wait::Coalesce, true) => Some(deferred(DEFAULT_DEFERRAL)),
            _ => None,
        };
        Self { wait: executor.wait, leases: mode.map(NapiLeases::new) }
    }

    /// Sees whether busy polling has begun to work, and changes the interfaces' settings.
    pub(super) fn follow(&mut self, run: &RunState) {
        // A copy, since changing a setting can take long, and a stop needs the lock.
        let mut polled = run.lock().polled.clone();
        let mut to_cover = Vec::new();
        for PolledSocket { socket, status, .. } in &mut polled {
            let Some(socket) = socket.upgrade() else { continue };
            if *status == PollStatus::NoNapiId && socket.napi_id().is_some() {
                *status = PollStatus::InEffect;
            }
            // With nothing polling the driver, a busy poller's deferral would only add latency.
            if matches!(status, PollStatus::NotPolled | PollStatus::InEffect) {
                to_cover.push(socket);
            }
        }
        let mut fallbacks = Vec::new();
        if let Some(leases) = &mut self.leases {
            fallbacks = leases.cover(&Vec::from_iter(to_cover.iter().map(Arc::as_ref)));
        }
        if self.wait == Wait::ThreadedBusyPoll {
            let status =
                if fallbacks.is_empty() { PollStatus::InEffect } else { PollStatus::NotPolled };
            for socket in &mut polled {
                socket.status = status;
            }
        }

        let mut state = run.lock();
        // Workers only add to the list.
        state.polled[..polled.len()].clone_from_slice(&polled);
        state.napi_fallbacks = fallbacks;
    }
}
