//! The side of the process that listens.

use std::collections::BTreeSet;
use std::os::fd::{AsFd, AsRawFd};
use std::time::{Duration, Instant, SystemTime};

use super::offer::topic;
use crate::channel::{Fault, Kind, Name, PATIENCE, Peer};
use crate::device::Device;
use crate::error::{Error, ErrorKind, Result};
use crate::queue::Record;
use crate::sys::xsk;

const OPERATION: &str = "dump packets";
/// How often it looks for processes that have started since.
const LOOK_INTERVAL: Duration = Duration::from_millis(250);
const MOST_CONNECTIONS: usize = 256;

/// Gets copies of what the [dumpable](crate::PortBuilder::dumpable) processes of an interface receive and
/// send, also of those that start later. If it falls behind, it [loses](Self::lost) copies.
///
/// ```no_run
/// let mut listener = xskit::dump::Listener::connect("eth0")?;
/// loop {
///     listener.recv(std::time::Duration::from_secs(1), |packet| {
///         println!("{} bytes on queue {}", packet.len, packet.queue);
///     })?;
/// }
/// # Ok::<(), xskit::Error>(())
/// ```
#[derive(Debug)]
pub struct Listener {
    device: Device,
    connections: Vec<Connection>,
    /// Those that are connected, or have failed.
    tried: BTreeSet<Name>,
    next_look: Instant,
    lost: u64,
}

#[derive(Debug)]
struct Connection {
    peer: Peer,
    /// `None` until its first message, before which it may not be copying.
    lost: Option<u64>,
}

/// A process that a [`Listener`] hears.
#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
#[non_exhaustive]
pub struct Process {
    /// 0 if it is in a PID namespace that this one cannot see into.
    pub id: u32,
    /// The id of its user. Root hears every user's processes, and any of them could send made-up packets.
    pub user: u32,
}

/// A copy of one packet.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Copied<'a> {
    /// When the process took its batch from the RX ring, or put it in the TX ring.
    pub time: SystemTime,
    /// The queue of the interface, or of the bond's member.
    pub queue: u32,
    /// Whether the process sent it.
    pub is_outgoing: bool,
    /// The packet's length.
    pub len: usize,
    /// Its bytes from the Ethernet header on, up to 16,367.
    pub bytes: &'a [u8],
}

impl Listener {
    /// Every packet from the return on is copied or counted as lost.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::NoSuchDevice`]. If it can hear no process: [`ErrorKind::InvalidInput`] if none is
    /// dumpable, [`ErrorKind::PermissionDenied`] for another user's, and [`ErrorKind::Busy`] for one that
    /// has four listeners.
    pub fn connect(interface: &str) -> Result<Self> {
        let (device, (connections, tried)) = (Device::query(interface)?, Default::default());
        let mut this = Self { device, connections, tried, next_look: Instant::now(), lost: 0 };
        let mut outcome = this.look();
        let deadline = Instant::now() + PATIENCE;
        for at in (0..this.connections.len()).rev() {
            outcome = outcome.and(
                this.read(at, deadline.saturating_duration_since(Instant::now()), &mut |_| {})
                    .map(drop),
            );
        }
        if this.connections.is_empty() {
            outcome?;
            let reason = "no process there offers its packets";
            let remedy = "have yours call `dumpable(true)` on the builder of its port or UDP socket; \
                          tcpdump shows what goes through the kernel";
            return Err(Error::invalid(OPERATION, reason, remedy).on(interface));
        }
        Ok(this)
    }

    fn explain(&self, fault: &Fault, process: u32) -> Result<()> {
        match fault {
            Fault::Gone => Ok(()),
            _ => Err(fault.explain(OPERATION, process).on(self.device.name())),
        }
    }

    fn look(&mut self) -> Result<()> {
        self.next_look = Instant::now() + LOOK_INTERVAL;
        let names = Name::all(&topic(self.device.index()));
        let names = names.map_err(|error| Error::io(OPERATION, &error).on(self.device.name()))?;
        self.tried.retain(|name| names.contains(name));
        let mut outcome = Ok(());
        for name in names {
            if self.connections.len() == MOST_CONNECTIONS && !self.tried.contains(&name) {
                self.tried.insert(name);
                let reason = format!("more than {MOST_CONNECTIONS} sockets offer their packets");
                outcome = Err(Error::new(
                    ErrorKind::ResourceLimit,
                    OPERATION,
                    reason,
                    "make fewer dumpable",
                ));
            } else if self.tried.insert(name.clone()) {
                match Peer::connect(&name) {
                    Ok(peer) => self.connections.push(Connection { peer, lost: None }),
                    Err(fault) => outcome = outcome.and(self.explain(&fault, name.process)),
                }
            }
        }
        outcome
    }

    /// Waits for up to `timeout`, shows `each` some copies, and says how many. That can be none before the
    /// time is up. It must be called in the network namespace of [`connect`](Self::connect).
    ///
    /// # Errors
    ///
    /// If a process refuses it, or sends what makes no sense. It does without that one from then on, so the
    /// call can be repeated.
    pub fn recv(&mut self, timeout: Duration, mut each: impl FnMut(Copied<'_>)) -> Result<usize> {
        if self.next_look <= Instant::now() {
            self.look()?;
        }
        let readable = |it: &Connection| libc::pollfd {
            fd: it.peer.as_fd().as_raw_fd(),
            events: libc::POLLIN,
            revents: 0,
        };
        let mut fds: Vec<_> = self.connections.iter().map(readable).collect();
        xsk::poll_many(&mut fds, timeout.min(LOOK_INTERVAL))
            .map_err(|errno| Error::os(OPERATION, errno))?;
        let ready = (0..fds.len()).rev().filter(|&at| fds[at].revents != 0);
        ready.map(|at| self.read(at, Duration::ZERO, &mut each)).sum()
    }

    /// Reads one message. After a failure, the connections from `at` on have moved.
    fn read(
        &mut self,
        at: usize,
        timeout: Duration,
        each: &mut impl FnMut(Copied<'_>),
    ) -> Result<usize> {
        let connection = &mut self.connections[at];
        let read = connection.peer.expect(Kind::Copies, timeout).and_then(|body| {
            let (lost, mut records) = body.split_first_chunk().ok_or(Fault::Garbled)?;
            let lost = u64::from_le_bytes(*lost);
            let more = lost.checked_sub(connection.lost.replace(lost).unwrap_or(0));
            self.lost = self.lost.saturating_add(more.ok_or(Fault::Garbled)?);
            let mut count = 0;
            while !records.is_empty() {
                let (record, bytes) = Record::read(&mut records).ok_or(Fault::Garbled)?;
                let Record { time, len, queue, is_outgoing, .. } = record;
                let time = SystemTime::UNIX_EPOCH + time;
                each(Copied { time, queue: queue.into(), is_outgoing, len: len as usize, bytes });
                count += 1;
            }
            Ok(count)
        });
        read.or_else(|fault| {
            let process = self.connections.remove(at).peer.process;
            self.explain(&fault, process).map(|()| 0)
        })
    }

    /// The processes that it hears now.
    pub fn processes(&self) -> Vec<Process> {
        let heard = self.connections.iter().filter(|it| it.lost.is_some());
        let each = heard.map(|it| Process { id: it.peer.process, user: it.peer.user });
        each.collect::<BTreeSet<_>>().into_iter().collect()
    }

    /// How many copies it has missed by falling behind, as far as it has been told.
    pub fn lost(&self) -> u64 {
        self.lost
    }
}
