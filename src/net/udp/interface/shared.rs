//! Opening an interface once for the process, and giving each UDP socket a slot on it.
//!
//! Each UDP socket joins every queue with an AF_XDP socket of its own, and the XDP program steers to
//! its slot by UDP port. So a socket that is not read fills only its own RX rings.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, Weak};

use super::link::Link;
use super::rings;
use super::watcher::Watcher;
use crate::device::Device;
use crate::error::{Error, ErrorKind, Result};
use crate::filter::Filter;
use crate::net::udp::lock::unpoisoned;
use crate::net::udp::settings::Settings;
use crate::port::{Mode, Port};
use crate::socket::Socket;
use crate::umem::Umem;
use crate::want::{Fallback, Want};

pub(crate) const OPERATION: &str = "bind a UDP socket";

/// Each queue has 64 keys in the socket map, and the first is for the `Port`'s own socket.
const MAX_SOCKETS: u8 = 63;

/// The open interfaces, by network namespace and interface index.
type Registry = BTreeMap<(Option<u64>, u32), Weak<Interface>>;
static OPEN: Mutex<Registry> = Mutex::new(BTreeMap::new());

/// What the first socket on an interface chooses for all of them.
#[derive(Clone, Debug)]
pub(crate) struct InterfaceOptions {
    pub(crate) native: Want,
    pub(crate) zero_copy: Want,
    /// `None` is the UMEM's default.
    pub(crate) frames_per_queue: Option<u32>,
}

/// An open interface. It closes with its last [`Slot`].
#[derive(Debug)]
pub(crate) struct Interface {
    /// First, so that the thread has ended before the port closes.
    pub(crate) watcher: Watcher,
    pub(crate) link: Arc<Link>,
    /// A single UMEM for all queues, so that a datagram can be answered in place whichever queue it came on.
    pub(crate) umem: Umem,
    pub(crate) mode: Mode,
    pub(crate) fallbacks: Vec<Fallback>,
    /// How many of a queue's receive frames its sockets may hold, together.
    rx_budget: u32,
    /// What further sockets join. Its own get no packets, and keep each queue's fill and completion rings.
    port: Arc<Mutex<Port>>,
    /// By slot, the most frames of each queue that its socket can hold. The sum is at most `rx_budget`.
    reserved: Mutex<BTreeMap<u8, u32>>,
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
    pub(crate) fn get(device: &Device, wanted: &InterfaceOptions) -> Result<Arc<Self>> {
        let (mut open, key) = (unpoisoned(OPEN.lock()), (device.namespace(), device.index()));
        open.retain(|_, interface| interface.strong_count() > 0);
        if let Some(interface) = open.get(&key).and_then(Weak::upgrade) {
            return interface.check_mode(wanted).map(|()| interface);
        }
        let interface = Arc::new(Self::open(device, wanted)?);
        open.insert(key, Arc::downgrade(&interface));
        Ok(interface)
    }

    fn open(device: &Device, wanted: &InterfaceOptions) -> Result<Self> {
        let mut port = Port::builder(device.name(), Filter::none())
            .native(wanted.native)
            .zero_copy(wanted.zero_copy);
        port.spare_slots = MAX_SOCKETS.into();
        let port = port.open_sized(|port, queues| {
            let umem = Umem::builder().near(device.numa_node());
            let per_queue =
                wanted.frames_per_queue.map_or_else(|| umem.default_frames(queues), Ok)?;
            let umem = umem.frames(per_queue.saturating_mul(queues as u32)).build()?;
            Ok(port.options(rings::of_first(per_queue, &umem)).shared_umem(&umem))
        });
        // The remedy has settings of a `Port` too, which a UDP socket lacks.
        let port = port.map_err(|error| error.without_remedy(", or use multi-buffer"))?;
        let program = port.program().expect("a port that receives has a program");
        let link = Arc::new(Link::new(device, Arc::clone(program)));
        let (umem, mode) = (port.sockets()[0].umem(), port.mode());
        let fallbacks = port.fallbacks().to_vec();
        let rx_budget = port.sockets().iter().map(rings::rx_budget).min().unwrap_or(0);
        let port = Arc::new(Mutex::new(port));
        Ok(Self {
            watcher: Watcher::start(Arc::clone(&link), Arc::clone(&port))?,
            link,
            umem,
            mode,
            fallbacks,
            rx_budget,
            port,
            reserved: Mutex::default(),
        })
    }

    /// Fails if the mode lacks what `wanted` requires, or has what it forbids.
    fn check_mode(&self, wanted: &InterfaceOptions) -> Result<()> {
        let allows = |want, has| want != if has { Want::Never } else { Want::Required };
        if allows(wanted.native, self.mode >= Mode::Native)
            && allows(wanted.zero_copy, self.mode == Mode::ZeroCopy)
        {
            return Ok(());
        }
        let reason = format!("other sockets of this process have it open in {} mode", self.mode);
        Err(Error::invalid(OPERATION, reason, "give all of them the same settings"))
    }

    /// Gives a UDP socket a free slot, and an AF_XDP socket on each queue with an RX ring of `depth`.
    pub(crate) fn claim_slot(
        self: Arc<Self>,
        settings: Settings,
        depth: Option<u32>,
    ) -> Result<(Slot, Vec<Socket>)> {
        let mut reserved = unpoisoned(self.reserved.lock());
        let (options, held) = rings::of_joining(self.rx_budget, depth);
        options.validate()?;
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
        let mut port = unpoisoned(self.port.lock());
        let joined = port.sockets_mut().iter_mut().map(|first| first.join(&options));
        let sockets = joined.collect::<Result<Vec<_>>>()?;
        reserved.insert(slot, held);
        drop((port, reserved));

        // From here on, an error frees the slot again.
        let claimed = Slot { interface: self, number: slot };
        let link = &claimed.interface.link;
        // The filter goes first. It may still have the rule of the slot's previous socket, which
        // would send that socket's datagrams to the new one.
        link.read_addresses()?;
        link.assign(slot, settings);
        link.install()?;
        sockets.iter().try_for_each(|socket| link.program.register_slot(socket, slot.into()))?;
        Ok((claimed, sockets))
    }
}

impl Slot {
    /// Has the filter follow `settings`: before it returns if `waits`, and else soon, through the
    /// watcher's thread. That also keeps trying after a failure.
    pub(crate) fn steer(&self, settings: Settings, waits: bool) {
        let Interface { link, watcher, umem, .. } = &*self.interface;
        // A forked child would put its stale copy of the rules into the parent's program.
        if !umem.region.is_inherited() {
            link.assign(self.number, settings);
            if !waits || link.install().is_err() {
                watcher.update_filter();
            }
        }
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        // A forked child has only the forking thread, so a lock that another held never opens there.
        if !self.interface.umem.region.is_inherited() {
            self.interface.link.forget(self.number);
            unpoisoned(self.interface.reserved.lock()).remove(&self.number);
        }
    }
}
