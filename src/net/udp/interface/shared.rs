//! Opening an interface once for the process, and giving each UDP socket a slot on it.
//!
//! Each UDP socket joins every queue with an AF_XDP socket of its own, and the XDP program steers to
//! its slot by UDP port. So a socket that is not read fills only its own RX rings.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use super::opening::{MAX_SOCKETS, OPERATION, longest_packet};
use super::rings;
use super::steering::{Steering, SteeringTarget};
use super::tags::hidden_tags;
use crate::device::{Device, Quirk};
use crate::error::{Error, ErrorKind, Result};
use crate::host::route::RouteReader;
use crate::lock::Lock;
use crate::net::udp::config::UdpConfig;
use crate::net::udp::settings::Listening;
use crate::port::{Mode, Port, PortConfig};
use crate::program::{Program, XdpLinks};
use crate::queue::SocketInfo;
use crate::retry;
use crate::socket::{Socket, close_together};
use crate::sys::xsk::{self, QueueAddress, QueueState};
use crate::umem::Umem;
use crate::want::{Fallback, FallbackKind};

/// How long a bind waits for the interface's earlier port, if that is closing.
const CLOSE_WAIT: Duration = Duration::from_secs(10);

/// The open interfaces, by network namespace and interface index, each with its [`Interface::open`].
type Registry = BTreeMap<(Option<u64>, u32), (Weak<Interface>, Weak<()>)>;
static OPEN: Lock<Registry> = Lock::new(BTreeMap::new());

/// An open interface. It closes with its last [`Slot`].
#[derive(Debug)]
pub(crate) struct Interface {
    pub(crate) steering: Steering,
    pub(crate) mode: Mode,
    /// What its first socket chose.
    config: PortConfig,
    fallbacks: Vec<Fallback>,
    /// The devices whose offloads may hide VLAN tags from the program, now or later.
    may_hide_tags: Vec<Device>,
    /// How many of a queue's receive frames its sockets may hold, together.
    rx_budget: u32,
    /// What further sockets join. Its own get no packets, and keep each queue's fill and completion rings.
    port: Lock<Port>,
    /// That of the first queue, which tells of a fork.
    umem: Umem,
    /// By slot, the most frames of each queue that its socket can hold. The sum is at most `rx_budget`.
    reserved: Lock<BTreeMap<u8, u32>>,
    /// Last, so that it outlasts the port.
    open: Arc<()>,
}

/// One UDP socket's slot in the socket map, the same on every queue. Dropping it frees the slot.
#[derive(Debug)]
pub(crate) struct Slot {
    pub(crate) interface: Arc<Interface>,
    /// From 1 to [`MAX_SOCKETS`].
    number: u8,
}

impl Interface {
    /// The interface if this process has it open, or else a new one with `wanted`.
    pub(crate) fn get(
        device: &Device,
        wanted: &UdpConfig,
        inherited: &XdpLinks,
    ) -> Result<Arc<Self>> {
        let mut all = OPEN.lock();
        let key = (device.namespace(), device.index());
        if let Some((interface, open)) = all.get(&key) {
            if let Some(interface) = interface.upgrade()
                && !interface.is_gone()
            {
                wanted.check_beside(&interface.config)?;
                wanted.check_mode(interface.mode)?;
                return Ok(interface);
            }
            // If it left the namespace and is back, its sockets' threads are letting go of it.
            retry::until(CLOSE_WAIT, || open.strong_count() == 0, |&is_closed| is_closed);
        }
        all.retain(|_, (_, open)| open.strong_count() > 0);
        let interface = Arc::new(Self::open(device, wanted, inherited)?);
        all.insert(key, (Arc::downgrade(&interface), Arc::downgrade(&interface.open)));
        Ok(interface)
    }

    /// Whether [`get`](Self::get) has a chance. Trying in vain could reset the NIC.
    pub(crate) fn may_be_free(device: &Device, wanted: &UdpConfig, inherited: &XdpLinks) -> bool {
        let key = (device.namespace(), device.index());
        let is_ours = OPEN.lock().get(&key).is_some_and(|(_, open)| open.strong_count() > 0);
        let is_free = |device: &Device| {
            let state = |queue| xsk::probe_queue(&QueueAddress::here(device.index(), queue));
            let queues =
                wanted.port.queues.clone().unwrap_or_else(|| (0..device.rx_queues()).collect());
            (wanted.port.foreign_map().is_some() || wanted.sharing(inherited).finds_room_on(device))
                && queues.into_iter().all(|queue| state(queue) != QueueState::Bound)
        };
        is_ours || is_free(device) && device.bindable_members().iter().flatten().all(is_free)
    }

    fn open(device: &Device, wanted: &UdpConfig, inherited: &XdpLinks) -> Result<Self> {
        if !device.is_ethernet() {
            let remedy = "name the NIC; datagrams on other interfaces are delivered too";
            return Err(Error::invalid(OPERATION, "it is not an Ethernet interface", remedy));
        }
        let (port, fallbacks) = wanted.open_port(device, inherited)?;
        let target = match wanted.port.foreign_map() {
            Some(map) => SteeringTarget::Map(Arc::clone(map), Lock::default()),
            None => SteeringTarget::Program(Arc::clone(port.program().expect("it has no map"))),
        };
        let room = longest_packet(device, port.mode());
        let steering = Steering::new(device.index(), target, room, RouteReader::new()?);
        let is_on_members = port.sockets()[0].info().ifindex() != device.index();
        let mut may_hide_tags = match port.program() {
            Some(program) if program.passes_stripped_tags() => Vec::new(),
            _ if is_on_members => device.bindable_members()?,
            _ => vec![device.clone()],
        };
        *steering.hidden_tags.lock() = hidden_tags(&may_hide_tags);
        // Looking at a veth's other end takes capabilities that the watcher's thread gives up.
        if may_hide_tags.iter().any(|device| device.has(Quirk::IsPair)) {
            may_hide_tags.clear();
        }
        Ok(Self {
            steering,
            may_hide_tags,
            mode: port.mode(),
            config: wanted.port.clone(),
            fallbacks: fallbacks
                .into_iter()
                .filter(|fallback| fallback.kind() != FallbackKind::CompiledFilter)
                .collect(),
            rx_budget: port.sockets().iter().map(rings::rx_budget).min().unwrap_or(0),
            umem: port.sockets()[0].umem(),
            port: Lock::new(port),
            reserved: Lock::default(),
            open: Arc::default(),
        })
    }

    /// Whether it was deleted or has left the namespace. Asking also wakes a driver that went to sleep
    /// for lack of frames.
    pub(crate) fn is_gone(&self) -> bool {
        self.port.lock().sockets().iter().any(|first| first.info().check_device().is_err())
    }

    /// Has the filter follow the host's settings. A failure is tried again at the next call.
    pub(crate) fn follow_host(&self) {
        if !self.may_hide_tags.is_empty() {
            let hidden = hidden_tags(&self.may_hide_tags);
            *self.steering.hidden_tags.lock() = hidden;
        }
        let _ = self.steering.update(false);
    }

    pub(crate) fn program(&self) -> Option<&Arc<Program>> {
        self.steering.program()
    }

    pub(crate) fn fallbacks(&self) -> Vec<Fallback> {
        let of_program = self.program().into_iter().flat_map(|program| program.fallbacks());
        let form = of_program.filter(|fallback| fallback.kind() == FallbackKind::CompiledFilter);
        let mut all: Vec<_> = self.fallbacks.iter().cloned().chain(form).collect();
        all.extend(self.steering.obstacle().map(|why| Fallback::new(FallbackKind::FastPath, why)));
        all.extend(self.steering.routes.lock().fallbacks());
        all
    }

    /// Gives a UDP socket a free slot, and an AF_XDP socket on each queue with an RX ring of `depth`.
    /// They get no packets until [`Slot::register`].
    pub(crate) fn claim_slot(self: Arc<Self>, depth: Option<u32>) -> Result<(Slot, Vec<Socket>)> {
        let mut reserved = self.reserved.lock();
        let (options, held) = rings::of_joining(self.rx_budget, depth);
        let left = self.rx_budget - reserved.values().sum::<u32>();
        let slot = (1..=MAX_SOCKETS).find(|slot| !reserved.contains_key(slot));
        let Some(slot) = slot.filter(|_| held <= left) else {
            let reason = format!(
                "it has {} sockets of at most {MAX_SOCKETS}, and {left} frames left on each queue, \
                 where this one needs {held}",
                reserved.len()
            );
            let remedy = "lower `queue_depth`, or raise the first socket's `frames_per_queue`";
            return Err(Error::new(ErrorKind::ResourceLimit, OPERATION, reason, remedy));
        };
        let mut port = self.port.lock();
        let joined = port.sockets_mut().iter_mut().map(|first| first.join(&options));
        let sockets = joined.collect::<Result<Vec<_>>>()?;
        reserved.insert(slot, held);
        drop((port, reserved));
        Ok((Slot { interface: self, number: slot }, sockets))
    }
}

impl Drop for Interface {
    fn drop(&mut self) {
        if !self.umem.region.is_inherited() {
            close_together(std::mem::take(&mut self.port.lock().sockets));
        }
    }
}

impl Slot {
    /// Has the datagrams for `listener` go to this slot. While that is empty, the kernel gets them.
    pub(crate) fn steer(&self, listener: Listening) -> Result<()> {
        let steering = &self.interface.steering;
        // The caller may just have added the address that it binds to.
        let routes = steering.routes.lock().clone();
        routes.refresh();
        self.assign(listener);
        steering.update(true)
    }

    /// Puts `sockets` in the slot. [`steer`](Self::steer) goes first: the filter may still have the rule of
    /// the slot's previous socket, which would send that socket's datagrams to these.
    pub(crate) fn register(&self, sockets: &[Arc<SocketInfo>]) -> Result<()> {
        self.interface.steering.register(self.number, sockets)
    }

    /// Takes its `sockets` out, and returns when no further packet can reach them.
    pub(crate) fn close(&self, sockets: Vec<Arc<SocketInfo>>) {
        self.interface.steering.unregister();
        SocketInfo::withdraw(&sockets);
    }

    /// Whether other sockets have the interface open too.
    pub(crate) fn has_others(&self) -> bool {
        self.interface.reserved.lock().len() > 1
    }

    /// It holds from the filter's next update on.
    pub(crate) fn assign(&self, listener: Listening) {
        self.interface.steering.assign(self.number, listener);
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        // A forked child has only the forking thread, so a lock that another held never opens there.
        if !self.interface.umem.region.is_inherited() {
            self.interface.steering.forget(self.number);
            self.interface.reserved.lock().remove(&self.number);
        }
    }
}
