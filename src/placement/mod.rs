//! Which core each queue's worker belongs on.
//!
//! A queue's interrupt runs the NIC's driver, so its core decides where a worker is fast:
//!
//! | A worker that | Goes to |
//! |---|---|
//! | receives | another core that shares the L3 cache of the interrupt's |
//! | only sends, or busy-polls | the interrupt's own core |
//! | finds no such core free | wherever the scheduler puts it |
//!
//! The [executor](crate::executor) follows this plan by default, and a [`Port`](crate::Port) puts each
//! queue's UMEM on the node of its worker. Your own threads can follow it too:
//!
//! ```no_run
//! use xskit::{Filter, Port};
//!
//! let port = Port::builder("eth0", Filter::udp_port(7777)).open()?;
//! let places = port.placement()?;
//! std::thread::scope(|scope| {
//!     for (mut socket, place) in port.into_iter().zip(places) {
//!         scope.spawn(move || -> xskit::Result<()> {
//!             place.pin_this_thread()?;
//!             loop {
//!                 println!("{} bytes", socket.recv_one()?.len());
//!             }
//!         });
//!     }
//! });
//! # Ok::<(), xskit::Error>(())
//! ```
//!
//! Planning changes nothing on the host, and uses only cores that the calling thread may run on.

// This file gathers the facts, and `choice` decides.
mod choice;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::fmt;

use self::choice::{Choice, DriverCore, Reason, Request};
use crate::device::{Device, Interrupt, Interrupts, Machine};
use crate::error::{Error, Result};
use crate::queue::SocketInfo;
use crate::sys::affinity::{self, THIS_THREAD};
use crate::sys::netlink::{QueueId, QueueType};

const OPERATION: &str = "place a worker";

/// What a worker does with its queue.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
#[non_exhaustive]
pub enum Work {
    /// It receives, and may also send, while the queue's interrupt runs the driver.
    Receive,
    /// It only sends.
    Send,
    /// It receives by running the driver itself.
    BusyPoll,
}

impl Work {
    fn queue(self, number: u32) -> QueueId {
        let kind = if self == Self::Send { QueueType::Tx } else { QueueType::Rx };
        QueueId { kind, number }
    }
}

/// Where the worker of one socket belongs. Its `Display` also says why.
#[derive(Clone, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub struct Place {
    /// The socket's interface. On a bond it can be a member.
    pub interface: String,
    /// The socket's queue.
    pub queue: u32,
    /// `None` if the queue has none, or it cannot be found.
    pub interrupt: Option<Interrupt>,
    /// Workers are numbered from 0. With fewer cores than sockets, several places have the same.
    pub worker: usize,
    /// `None` leaves the thread to the scheduler.
    pub core: Option<usize>,
    /// The NUMA node of `core`.
    pub node: Option<u32>,
    reason: Reason,
}

impl Place {
    /// Pins the calling thread to [`core`](Self::core), if there is one. Threads that it starts later
    /// inherit that, and so would a later plan.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if the core does not exist, or is outside the
    /// process's cpuset.
    pub fn pin_this_thread(&self) -> Result<()> {
        self.core.map_or(Ok(()), pin_this_thread)
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} queue {}: ", self.interface, self.queue)?;
        match self.core {
            Some(core) => write!(f, "core {core}, ")?,
            None => write!(f, "not pinned, ")?,
        }
        f.write_str(match self.reason {
            Reason::Chosen => "as chosen",
            Reason::OnInterrupt => "which has its interrupt",
            Reason::BesideInterrupt => "in the L3 group of its interrupt",
            Reason::NoInterrupt => "with no interrupt to go by",
            Reason::SharesWorker => "whose worker has other queues too",
            Reason::NoFreeCore => "since no core near its interrupt is free",
            Reason::UnknownInterrupt => "since the core of its interrupt is unknown",
        })?;
        if let Some(Interrupt { number, core: Some(core) }) = self.interrupt {
            write!(f, " (interrupt {number} on core {core})")?;
        }
        Ok(())
    }
}

/// A place for each queue of `device`, as if each had one socket. That fits the sockets of
/// `bind_each_queue` in `net`. For a port, [`Port::placement`](crate::Port::placement) knows better.
///
/// ```no_run
/// use xskit::placement::{self, Work};
///
/// for place in placement::of_device(&xskit::Device::query("eth0")?, Work::Receive)? {
///     println!("{place}");
/// }
/// # Ok::<(), xskit::Error>(())
/// ```
///
/// # Errors
///
/// As for [`Device::features`].
pub fn of_device(device: &Device, work: Work) -> Result<Vec<Place>> {
    device.check_in_reach(OPERATION)?;
    let queues = if work == Work::Send { device.tx_queues() } else { device.rx_queues() };
    let mut survey = Survey::default();
    for queue in 0..queues {
        survey.add_queue(device, queue, work, None);
    }
    survey.plan()
}

/// A place for each of `sockets`, which may be of several ports, so that their workers keep apart.
///
/// ```no_run
/// use xskit::placement::{self, Work};
/// use xskit::{Filter, Port};
///
/// let receivers = Port::builder("eth0", Filter::all()).open_receivers()?;
/// let senders = Port::builder("eth1", Filter::none()).open_senders()?;
/// let receiving = receivers.sockets().iter().map(|socket| (socket.info(), Work::Receive));
/// let sending = senders.sockets().iter().map(|socket| (socket.info(), Work::Send));
/// let places = placement::of_sockets(receiving.chain(sending))?;
/// # Ok::<(), xskit::Error>(())
/// ```
///
/// # Errors
///
/// If the kernel does not tell which cores this thread may use. For a socket of another network
/// namespace than this thread's, the interrupt is just unknown.
pub fn of_sockets<'a>(
    sockets: impl IntoIterator<Item = (&'a SocketInfo, Work)>,
) -> Result<Vec<Place>> {
    Survey::of_sockets(sockets).plan()
}

pub(crate) fn pin_this_thread(core: usize) -> Result<()> {
    affinity::confine(THIS_THREAD, &[core]).map_err(|errno| {
        let reason = format!("core {core} does not exist, or is outside this process's cpuset");
        let remedy = format!("choose among {:?}", affinity::allowed_cores().unwrap_or_default());
        Error::invalid(OPERATION, reason, remedy).errno(errno)
    })
}

/// The facts of some sockets, or of queues that are yet to get theirs.
#[derive(Default)]
pub(crate) struct Survey {
    /// Each NIC is read once.
    nics: Vec<(Device, Interrupts)>,
    queues: Vec<SurveyedQueue>,
}

struct SurveyedQueue {
    interface: String,
    number: u32,
    interrupt: Option<Interrupt>,
    request: Request,
}

impl Survey {
    pub(crate) fn of_sockets<'a>(
        sockets: impl IntoIterator<Item = (&'a SocketInfo, Work)>,
    ) -> Self {
        let mut survey = Self::default();
        for (socket, work) in sockets {
            let chosen = socket.chosen_core.get().copied();
            if let Some(device) = survey.device_of(socket) {
                survey.add_queue(&device, socket.queue(), work, chosen);
                continue;
            }
            let driver = if socket.is_in_memory() { DriverCore::None } else { DriverCore::Unknown };
            survey.queues.push(SurveyedQueue {
                interface: socket.interface().to_owned(),
                number: socket.queue(),
                interrupt: None,
                request: Request { work, driver, chosen },
            });
        }
        survey
    }

    fn device_of(&self, socket: &SocketInfo) -> Option<Device> {
        match self.nics.iter().find(|(device, _)| socket.is_bound_to(device)) {
            Some((device, _)) => Some(device.clone()),
            None => socket.device(),
        }
    }

    pub(crate) fn add_queue(
        &mut self,
        device: &Device,
        number: u32,
        work: Work,
        chosen: Option<usize>,
    ) {
        let known = self.nics.iter().position(|(known, _)| known.index() == device.index());
        let nic = known.unwrap_or(self.nics.len());
        if known.is_none() {
            self.nics.push((device.clone(), device.interrupts()));
        }
        let (_, interrupts) = &self.nics[nic];
        let interrupt = interrupts.get(&work.queue(number)).copied();
        let driver = match interrupt {
            Some(Interrupt { core: Some(core), .. }) => DriverCore::Known(core),
            _ if device.has_no_interrupts() => DriverCore::None,
            _ => DriverCore::Unknown,
        };
        let interface = device.name().to_owned();
        let request = Request { work, driver, chosen };
        self.queues.push(SurveyedQueue { interface, number, interrupt, request });
    }

    pub(crate) fn plan(self) -> Result<Vec<Place>> {
        let machine = read_machine()?;
        let interrupts = self.nics.iter().flat_map(|(_, interrupts)| interrupts.values());
        let cores: BTreeSet<usize> = interrupts.filter_map(|interrupt| interrupt.core).collect();
        let requests: Vec<_> = self.queues.iter().map(|queue| queue.request).collect();
        let choices = choice::choose(&machine, &cores, &requests);
        Ok(self.into_places(&machine, choices))
    }

    /// Deals the queues out in turn, to a worker on each of `cores`.
    pub(crate) fn deal_to(self, cores: &[usize]) -> Result<Vec<Place>> {
        let workers = cores.iter().enumerate().cycle();
        let choices = workers.map(|(worker, &core)| Choice {
            worker,
            core: Some(core),
            reason: Reason::Chosen,
        });
        Ok(self.into_places(&read_machine()?, choices))
    }

    fn into_places(
        self,
        machine: &Machine,
        choices: impl IntoIterator<Item = Choice>,
    ) -> Vec<Place> {
        let mut places = Vec::new();
        for (queue, Choice { worker, core, reason }) in self.queues.into_iter().zip(choices) {
            let SurveyedQueue { interface, number, interrupt, .. } = queue;
            let node = core.and_then(|core| machine.core(core)?.node);
            places.push(Place { interface, queue: number, interrupt, worker, core, node, reason });
        }
        places
    }
}

fn read_machine() -> Result<Machine> {
    Machine::read().map_err(|errno| Error::os(OPERATION, errno))
}
