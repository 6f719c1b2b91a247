//! What a builder has chosen.

use std::time::Duration;

use super::demux::SteerBy;
use super::namespace::Needs;
use super::{generic_mode, path};
use crate::error::Error;
use crate::filter::AddressSet;
use crate::ipc::generations::{DrainBy, Secret};
use crate::port::PortConfig;
use crate::want::Want;

#[derive(Clone, Debug)]
pub(crate) struct UdpConfig {
    pub(super) interfaces: Vec<String>,
    /// By default it is required, unless another process has the queues or generic mode would slow the host.
    pub(super) fast_path: Option<Want>,
    /// For the port that an interface's sockets share. The first socket there opens it with its own.
    pub(super) port: PortConfig,
    pub(super) frames_per_queue: Option<u32>,
    pub(super) queue_depth: Option<u32>,
    pub(super) delay: Duration,
    pub(super) unfinished_checksums: Option<bool>,
    pub(super) is_replaceable: bool,
    pub(super) is_dumpable: bool,
    pub(super) bypasses_firewall: bool,
    pub(super) bans: Option<AddressSet>,
    pub(super) steer_by: SteerBy,
    /// Present if peers are kept.
    pub(super) peer_idle_time: Option<Duration>,
    pub(super) most_peers: usize,
    pub(super) drain_deadline: Duration,
    /// For a socket that inherits none. By default it is random.
    pub(super) secret: Option<Secret>,
}

/// How many sockets a bind gives.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum SocketCount {
    One,
    EachQueue,
    Exactly(usize),
}

impl UdpConfig {
    /// `None` if the socket ends when it is replaced.
    pub(super) fn drain_by(&self) -> Option<DrainBy> {
        if self.steer_by == SteerBy::QuicConnectionId {
            return Some(DrainBy::ConnectionId);
        }
        self.peer_idle_time.map(|_| DrainBy::Peer)
    }

    /// Whether anything but its queue may decide where a datagram goes.
    pub(super) fn needs_demux(&self, count: SocketCount) -> bool {
        let has_own_count = matches!(count, SocketCount::Exactly(2..));
        has_own_count || self.steer_by != SteerBy::Queue || self.peer_idle_time.is_some()
    }

    /// The interfaces that are to have a fast path.
    pub(super) fn fast_interfaces(&self) -> &[String] {
        if self.fast_path == Some(Want::Never) { &[] } else { &self.interfaces }
    }

    pub(super) fn only_prefers_fast_path(&self) -> bool {
        self.fast_path == Some(Want::Preferred)
    }

    /// What the maintenance thread may have to do for a socket that has all its fast paths.
    pub(super) fn needs(&self) -> Needs {
        if self.fast_interfaces().is_empty() {
            Needs::Nothing
        } else if self.only_prefers_fast_path() || self.is_replaceable {
            Needs::OpenInterfaces
        } else {
            Needs::ReadPolicy
        }
    }

    /// Whether a bind goes on through the kernel after `error`. In a take-over it does, so that a third
    /// process which has seized the queues cannot make it fail.
    pub(super) fn tolerates(&self, error: &Error, takes_over: bool) -> bool {
        self.only_prefers_fast_path()
            || generic_mode::is_declined(error)
            || (self.fast_path.is_none() || takes_over) && path::is_taken(error)
    }
}
