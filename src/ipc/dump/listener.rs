//! The side of the process that listens.

use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::{AsFd, AsRawFd};
use std::time::{Duration, Instant};

use super::connection::{Connection, Copied, Stage};
use super::offer::topic;
use crate::device::Device;
use crate::error::{Error, ErrorKind, Result};
use crate::ipc::channel::{Fault, Name, PATIENCE, Peer};
use crate::sys::poll;

const OPERATION: &str = "dump packets";
/// How often it looks for processes that have started since.
const LOOK_INTERVAL: Duration = Duration::from_millis(250);
const MOST_CONNECTIONS: usize = 256;
/// Anyone can make offers and stay silent. Those have places of their own: in all, and for each user.
const MOST_UNPROVEN: usize = 64;
const MOST_UNPROVEN_OF_USER: usize = 4;
/// How long a silent offer keeps its place when others want it.
const PROOF_WAIT: Duration = Duration::from_secs(1);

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
    /// The offers that are connected, or have failed.
    tried: BTreeSet<Name>,
    /// The offers that have to wait for a place, each with its user if that is known.
    deferred: BTreeMap<Name, Option<u32>>,
    next_look: Instant,
    /// The copies that were lost on connections that have ended.
    lost_earlier: u64,
}

/// A process that a [`Listener`] hears.
#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
#[non_exhaustive]
pub struct Process {
    /// 0 if it is in a PID namespace that this one cannot see into.
    pub id: u32,
    /// The id of its user. A process of another user is heard only if it shows that it had `CAP_NET_RAW`.
    pub user: u32,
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
        let start = Instant::now();
        let mut listener = Self {
            device: Device::query(interface)?,
            connections: Vec::new(),
            tried: BTreeSet::new(),
            deferred: BTreeMap::new(),
            next_look: start,
            lost_earlier: 0,
        };
        // The first error counts, but only if no process can be heard.
        let mut outcome = listener.look();
        while listener.is_starting(start.elapsed()) {
            let is_wanted = |connection: &Connection| connection.stage != Stage::Copying;
            let step = listener.step(LOOK_INTERVAL, is_wanted, &mut |_| {});
            outcome = outcome.and(step.map(drop));
        }
        if listener.processes().is_empty() {
            outcome?;
            if let Some(silent) = listener.connections.iter().find(|other| !other.is_unproven()) {
                listener.explain(&Fault::Silent, silent.peer.process)?;
            }
            let reason = "no process there offers its packets";
            let remedy = "have yours call `dumpable(true)` on the builder of its port or UDP socket; \
                          tcpdump shows what goes through the kernel";
            return Err(Error::invalid(OPERATION, reason, remedy).on(interface));
        }
        Ok(listener)
    }

    /// Whether `connect` should go on waiting for processes to start copying.
    fn is_starting(&self, waited: Duration) -> bool {
        let mut awaits_stranger = !self.deferred.is_empty();
        for connection in &self.connections {
            if connection.is_unproven() {
                awaits_stranger = true;
            } else if connection.stage != Stage::Copying {
                return waited < PATIENCE;
            }
        }
        let patience = if self.processes().is_empty() { PATIENCE } else { PROOF_WAIT };
        awaits_stranger && waited < patience
    }

    /// A process that has merely ended is no error.
    fn explain(&self, fault: &Fault, process: u32) -> Result<()> {
        match fault {
            Fault::Gone => Ok(()),
            _ => Err(fault.explain(OPERATION, process).on(self.device.name())),
        }
    }

    /// Connects to the offers that are new.
    fn look(&mut self) -> Result<()> {
        self.next_look = Instant::now() + LOOK_INTERVAL;
        let names = Name::all(&topic(self.device.index()));
        let names = names.map_err(|error| Error::io(OPERATION, &error).on(self.device.name()))?;
        self.tried.retain(|name| names.contains(name));
        self.deferred.retain(|name, _| names.contains(name));
        let mut outcome = Ok(());
        for name in names {
            if !self.tried.contains(&name) {
                outcome = outcome.and(self.try_offer(name));
            }
        }
        outcome
    }

    fn try_offer(&mut self, name: Name) -> Result<()> {
        if let Some(&Some(user)) = self.deferred.get(&name)
            && !self.make_room_for_unproven(user)
        {
            return Ok(());
        }
        self.deferred.remove(&name);
        let connection = match Peer::connect(&name) {
            Ok(peer) => Connection::new(peer),
            // Its queue of connections is full, which any user can bring about.
            Err(Fault::Busy) => {
                self.deferred.insert(name, None);
                return Ok(());
            }
            Err(fault) => {
                let process = name.process;
                self.tried.insert(name);
                return self.explain(&fault, process);
            }
        };
        if connection.is_unproven() && !self.make_room_for_unproven(connection.peer.user) {
            self.deferred.insert(name, Some(connection.peer.user));
            return Ok(());
        }
        self.tried.insert(name);
        let proven = self.connections.iter().filter(|other| !other.is_unproven()).count();
        if proven >= MOST_CONNECTIONS {
            let reason = format!("more than {MOST_CONNECTIONS} sockets offer their packets");
            let remedy = "make fewer dumpable";
            return Err(Error::new(ErrorKind::ResourceLimit, OPERATION, reason, remedy));
        }
        self.connections.push(connection);
        Ok(())
    }

    /// Says whether another offer of `user` has a place. One that has been silent for long gives way.
    fn make_room_for_unproven(&mut self, user: u32) -> bool {
        let mut all = Vec::new();
        let mut of_user = Vec::new();
        for (index, connection) in self.connections.iter().enumerate() {
            if connection.is_unproven() {
                all.push(index);
                if connection.peer.user == user {
                    of_user.push(index);
                }
            }
        }
        let oldest = if of_user.len() >= MOST_UNPROVEN_OF_USER {
            of_user[0]
        } else if all.len() >= MOST_UNPROVEN {
            all[0]
        } else {
            return true;
        };
        let connection = &self.connections[oldest];
        let gives_way = connection.opened.elapsed() >= PROOF_WAIT
            && !connection.peer.has_spoken(Duration::ZERO);
        if gives_way {
            self.connections.remove(oldest);
        }
        gives_way
    }

    /// Waits for up to `timeout`, shows `each` some copies, and says how many. That can be none before the
    /// time is up. It must be called in the network namespace of [`connect`](Self::connect).
    ///
    /// # Errors
    ///
    /// If a process refuses it, or sends what makes no sense. It does without that one from then on, so the
    /// call can be repeated.
    pub fn recv(&mut self, timeout: Duration, mut each: impl FnMut(Copied<'_>)) -> Result<usize> {
        self.step(timeout, |_| true, &mut each)
    }

    /// Has the processes stop copying, and shows `each` the copies that are still on their way. Every packet
    /// up to this call has then been shown, or counts as [lost](Self::lost).
    ///
    /// # Errors
    ///
    /// If a process sends what makes no sense, or has not finished within `timeout`. The others are still
    /// heard out.
    pub fn finish(&mut self, timeout: Duration, mut each: impl FnMut(Copied<'_>)) -> Result<()> {
        self.connections.retain(|connection| connection.stage != Stage::Connected);
        for connection in &self.connections {
            connection.peer.stop_sending();
        }
        let mut outcome = Ok(());
        while let Some(last) = self.connections.len().checked_sub(1) {
            let start = Instant::now();
            let fault = loop {
                let Some(left) = timeout.checked_sub(start.elapsed()) else { break Fault::Silent };
                if let Err(fault) = self.connections[last].read(left, &mut each) {
                    break fault;
                }
            };
            outcome = outcome.and(self.disconnect(last, &fault));
        }
        outcome
    }

    /// Waits for the connections that are wanted, and reads once from each that has spoken.
    fn step(
        &mut self,
        timeout: Duration,
        is_wanted: impl Fn(&Connection) -> bool,
        each: &mut impl FnMut(Copied<'_>),
    ) -> Result<usize> {
        if self.next_look <= Instant::now() {
            self.look()?;
        }
        let mut fds = Vec::new();
        for connection in &self.connections {
            // `poll` passes over a negative descriptor.
            let fd = if is_wanted(connection) { connection.peer.as_fd().as_raw_fd() } else { -1 };
            fds.push(libc::pollfd { fd, events: libc::POLLIN, revents: 0 });
        }
        poll::many(&mut fds, timeout.min(LOOK_INTERVAL))
            .map_err(|errno| Error::os(OPERATION, errno))?;

        let mut count = 0;
        let mut outcome = Ok(());
        // From the back, so that removing one moves none that is still to come.
        for index in (0..fds.len()).rev() {
            if fds[index].revents == 0 {
                continue;
            }
            let was_unproven = self.connections[index].is_unproven();
            match self.connections[index].read(Duration::ZERO, each) {
                // Its place is free for the user's next offer.
                Ok(_) if was_unproven => self.next_look = Instant::now(),
                Ok(copies) => count += copies,
                Err(fault) => outcome = outcome.and(self.disconnect(index, &fault)),
            }
        }
        outcome.map(|()| count)
    }

    fn disconnect(&mut self, index: usize, fault: &Fault) -> Result<()> {
        let connection = self.connections.remove(index);
        self.lost_earlier = self.lost_earlier.saturating_add(connection.lost);
        self.explain(fault, connection.peer.process)
    }

    /// The processes that it hears now.
    pub fn processes(&self) -> Vec<Process> {
        let mut heard = BTreeSet::new();
        for Connection { peer, stage, .. } in &self.connections {
            if *stage == Stage::Copying {
                heard.insert(Process { id: peer.process, user: peer.user });
            }
        }
        heard.into_iter().collect()
    }

    /// How many copies it has missed by falling behind, as far as it has been told.
    pub fn lost(&self) -> u64 {
        let mut lost = self.lost_earlier;
        for connection in &self.connections {
            lost = lost.saturating_add(connection.lost);
        }
        lost
    }
}
