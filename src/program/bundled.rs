//! The bundled XDP program, which steers packets to sockets.

use std::borrow::Cow;
use std::iter;
use std::os::fd::AsFd;

use crossbeam_utils::atomic::AtomicCell;
use libbpf_rs::MapHandle;

use super::attach::{AttachMethod, Sharing, XdpLinks};
use super::held_queues::HeldQueues;
use super::load::hints::WantedHints;
use super::load::{self, LoadSettings, ProgramForm};
use super::maps::{FilterStatistics, LoadedFilter};
use super::socket_map::SocketMap;
use crate::device::{Device, ProgramMode, Quirk};
use crate::diagnostics::trace;
use crate::error::{Error, Result};
use crate::filter::{Action, Filter, Match};
use crate::lock::Lock;
use crate::queue::SocketInfo;
use crate::umem::Hint;
use crate::want::{Fallback, Want};

/// The EtherType of LACP.
const SLOW_PROTOCOLS: u16 = 0x8809;

/// The bundled XDP program, attached to one interface, or by a [`Port`](crate::Port) to each member of
/// a bond.
///
/// It is detached when this value is dropped or the process ends, however it ends. A matching
/// packet goes to the socket [registered](Self::register) for its queue, and to the kernel if
/// there is none.
///
/// A [`Port`](crate::Port) attaches one for you; [`Binding`](crate::Binding) shows it done by hand.
///
/// ```no_run
/// use xskit::{Filter, Port};
///
/// let port = Port::builder("eth0", Filter::udp_port(7777)).open()?;
/// let program = port.program().expect("a port that receives has one");
/// program.set_filter(&"udp dst port 7777 or 7778".parse()?)?;
/// println!("{} packets found no socket", program.statistics()?.unclaimed);
/// # Ok::<(), xskit::Error>(())
/// ```
#[derive(Debug)]
pub struct Program {
    loaded: Lock<LoadedFilter>,
    /// A copy of the form in `loaded`, which is locked for the whole of a change.
    form: AtomicCell<ProgramForm>,
    is_native: bool,
    socket_map: SocketMap,
    device: Device,
    settings: LoadSettings,
    /// The fallbacks that do not depend on the filter.
    fallbacks: Vec<Fallback>,
    role: InterfaceRole,
    /// The same program on the bond's other members.
    others: Vec<Program>,
    pub(super) held_queues: HeldQueues,
}

/// What the program's interface is to its port.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum InterfaceRole {
    /// The one that the user named.
    Named,
    /// An added first rule passes LACP to the bond.
    BondMember,
    /// The far end of the veth that brings copies.
    CopyVeth,
}

/// Settings for a [`Program`].
#[derive(Clone, Debug)]
#[must_use]
pub struct ProgramBuilder {
    filter: Filter,
    native: Want,
    settings: LoadSettings,
    /// Only a port sets this, since it [activates](Program::activate) the program once it has its queues.
    pub(crate) sharing: Option<Sharing>,
    pub(crate) role: InterfaceRole,
}

impl ProgramBuilder {
    /// Whether the program runs in the driver. Otherwise it runs in generic mode, later in the
    /// stack, which works on any interface but is slower and has no zero-copy. Preferred by default.
    pub fn native(mut self, want: Want) -> Self {
        self.native = want;
        self
    }

    /// Loads the program as `xdp.frags`, for sockets of a [`MultiBuffer`](crate::umem::MultiBuffer) UMEM.
    pub fn multi_buffer(mut self, on: bool) -> Self {
        self.settings.multi_buffer = on;
        self
    }

    /// Spreads each queue's flows over this many sockets, from 1, the default, to 256. Each needs
    /// [a slot](Program::register_slot).
    ///
    /// The choice is by a hash of the IP addresses and the TCP or UDP ports, the same in both
    /// directions. Other packets go to slot 0.
    pub fn sockets_per_queue(mut self, count: u32) -> Self {
        self.settings.sockets_per_queue = count;
        self
    }

    /// Has each packet come with these [`Hints`](crate::umem::Hints). None by default. The sockets' UMEMs
    /// must [keep them](crate::umem::UmemBuilder::rx_hints).
    ///
    /// Any but [`Hint::Headers`] and [`Hint::Arrival`] makes native mode required. One that the driver is known to lack
    /// is among the [fallbacks](Program::fallbacks), and reads as `None`.
    pub fn hints(mut self, hints: impl IntoIterator<Item = Hint>) -> Self {
        self.settings.hints = WantedHints::new(hints);
        self
    }

    /// Loads the program and attaches it. This needs `CAP_BPF` and `CAP_NET_ADMIN`.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) for a filter past its limits,
    /// [`NoSuchDevice`](crate::ErrorKind::NoSuchDevice),
    /// [`PermissionDenied`](crate::ErrorKind::PermissionDenied), or [`Busy`](crate::ErrorKind::Busy)
    /// if another program is attached. Where native mode is required, also
    /// [`MtuTooLarge`](crate::ErrorKind::MtuTooLarge) and
    /// [`Unsupported`](crate::ErrorKind::Unsupported), which is also the error for hints that the
    /// kernel cannot deliver.
    pub fn attach(&self, interface: &str) -> Result<Program> {
        self.attach_one(interface, self.role)
    }

    /// Attaches it to each of a bond's `members`, of which there is at least one.
    pub(crate) fn attach_to_members(&self, members: &[Device]) -> Result<Program> {
        let mut others = Vec::new();
        for member in members {
            others.push(self.attach_one(member.name(), InterfaceRole::BondMember)?);
        }
        let first = others.remove(0);
        Ok(Program { others, ..first })
    }

    fn attach_one(&self, interface: &str, role: InterfaceRole) -> Result<Program> {
        let located = |error: Error| error.on(interface);
        let filter = filter_to_load(&self.filter, role).map_err(located)?;
        check_sockets_per_queue(self.settings.sockets_per_queue).map_err(located)?;
        filter.check().map_err(located)?;
        crate::sys::closing::finish_here();
        let device = Device::query(interface)?;
        let attach_method = match &self.sharing {
            Some(sharing) => sharing.attach_method(&device).map_err(located)?,
            None => AttachMethod::Link,
        };

        let settings = LoadSettings { attach_method, ..self.settings };
        let (hint_sources, mut fallbacks) =
            settings.hints.check(&device, self.native).map_err(located)?;
        let mut loaded = load::load(&settings, hint_sources, Some(&device)).map_err(located)?;
        let socket_map = SocketMap::duplicate(loaded.sockets.as_fd()).map_err(located)?;
        // The mode is not known yet, so choose a form that suits native mode.
        load_filter(&mut loaded, &device, true, &settings, &filter)?;

        let native = if settings.needs_driver() { Want::Required } else { self.native };
        let sharing = self.sharing.clone().unwrap_or_default();
        let attached_mode =
            loaded.entry.attach(&device, native, attach_method, &sharing).map_err(located)?;
        // In generic mode the driver plays no part, so a compiled program can serve after all.
        if !attached_mode.is_native && loaded.entry.form() == ProgramForm::DriverResets {
            load_filter(&mut loaded, &device, false, &settings, &filter)?;
        }
        fallbacks.extend(attached_mode.fallbacks);
        Ok(Program {
            form: AtomicCell::new(loaded.entry.form()),
            loaded: Lock::new(loaded),
            is_native: attached_mode.is_native,
            socket_map,
            device,
            settings,
            fallbacks,
            role,
            others: Vec::new(),
            held_queues: HeldQueues::default(),
        })
    }
}

impl Program {
    /// Starts from the default settings.
    pub fn builder(filter: Filter) -> ProgramBuilder {
        ProgramBuilder {
            filter,
            native: Want::Preferred,
            settings: LoadSettings::default(),
            sharing: None,
            role: InterfaceRole::Named,
        }
    }

    /// Sends the matching packets of a socket's queue to that socket, until it closes. `socket` is
    /// an [`RxQueue`](crate::RxQueue) or a [`Socket`](crate::Socket).
    ///
    /// # Errors
    ///
    /// [`ErrorKind::InvalidInput`](crate::ErrorKind::InvalidInput) if the socket only sends, is
    /// bound to another interface, is in zero-copy mode while the program is generic, differs
    /// from it about multi-buffer, or has no room for its hints.
    pub fn register(&self, socket: &impl AsRef<SocketInfo>) -> Result<()> {
        self.register_slot(socket, 0)
    }

    /// Like [`register`](Self::register), for one of several
    /// [sockets on a queue](ProgramBuilder::sockets_per_queue). Slots count from 0.
    ///
    /// # Errors
    ///
    /// As for [`register`](Self::register), and for a slot that the program does not have.
    pub fn register_slot(&self, socket: &impl AsRef<SocketInfo>, slot: u32) -> Result<()> {
        const OPERATION: &str = "register a socket";
        if let Some(other) =
            self.others.iter().find(|other| socket.as_ref().is_bound_to(&other.device))
        {
            return other.register_slot(socket, slot);
        }
        let socket = socket.as_ref();
        let invalid =
            |reason: &str, remedy| Err(socket.locate(Error::invalid(OPERATION, reason, remedy)));
        if !socket.is_bound_to(&self.device) {
            let reason = format!("the program is attached to {}", self.device.name());
            return invalid(&reason, "attach a program to the socket's own interface");
        }
        let LoadSettings { multi_buffer, sockets_per_queue, .. } = self.settings;
        if socket.region.layout.multi_buffer != multi_buffer {
            return invalid(
                "only one of it and the program is multi-buffer",
                "set `ProgramBuilder::multi_buffer` to match the Umem",
            );
        }
        let keeps_hints = socket.region.rx_format().is_some_and(|format| format.is_hints());
        if !self.settings.hints.is_empty() && !keeps_hints {
            return invalid(
                "the program writes hints, and the socket's Umem has no room for them",
                "build it with `UmemBuilder::rx_hints(true)`",
            );
        }
        if slot >= sockets_per_queue {
            let reason = format!("the slot is {slot}, and each queue has {sockets_per_queue}");
            return invalid(&reason, "raise `ProgramBuilder::sockets_per_queue`");
        }
        let key = socket.queue() * sockets_per_queue + slot;
        let mode = if self.is_native { ProgramMode::Native } else { ProgramMode::Generic };
        self.socket_map.insert_under(key, socket, Some((&self.device, mode)))
    }

    /// The program's map, for another process to register its sockets in. A socket's key is its
    /// queue times [`sockets_per_queue`](ProgramBuilder::sockets_per_queue), plus its slot. Each of a
    /// bond's members has a map of its own, and this is the first one's.
    pub fn socket_map(&self) -> &SocketMap {
        &self.socket_map
    }

    /// Whether the program runs in the driver.
    pub fn is_native(&self) -> bool {
        self.is_native
    }

    /// The preferred features that the program does without now.
    pub fn fallbacks(&self) -> Vec<Fallback> {
        let mut fallbacks = self.fallbacks.clone();
        fallbacks.extend(self.form().fallback());
        fallbacks
    }

    /// This program, and then those on a bond's other members.
    fn with_others(&self) -> impl Iterator<Item = &Self> {
        iter::once(self).chain(&self.others)
    }

    /// On a bond it is `Compiled` only if that is so on every member.
    pub(crate) fn form(&self) -> ProgramForm {
        for program in self.with_others() {
            let form = program.form.load();
            if form != ProgramForm::Compiled {
                return form;
            }
        }
        ProgramForm::Compiled
    }

    /// Has packets come to this program, if they still go to the program of another process.
    pub(crate) fn activate(&self) -> Result<()> {
        for program in self.with_others() {
            let mut loaded = program.loaded.lock();
            loaded.entry.activate().map_err(|error| error.on(program.device.name()))?;
        }
        Ok(())
    }

    /// The maps that hold its filter, for another program to read.
    pub(super) fn rule_maps(&self) -> libbpf_rs::Result<Vec<MapHandle>> {
        self.loaded.lock().rule_maps()
    }

    pub(crate) fn links(&self) -> XdpLinks {
        self.with_others().map(|program| program.loaded.lock().entry.links()).collect()
    }

    /// Replaces the filter while traffic flows. Each packet meets either the old rules or the new
    /// ones, and from the return on only the new. It takes some milliseconds, so keep it off the
    /// threads that move packets.
    ///
    /// It needs no capability. But without the capabilities for [attaching](ProgramBuilder::attach) it cannot
    /// load a program compiled for the filter, and the slower general one serves. That is among the
    /// [fallbacks](Self::fallbacks).
    ///
    /// A list of prefixes that both filters have is not loaded again, nor is a
    /// [live set](crate::filter::AddressSet). To change single addresses or ports, use such a set.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) for a filter past its limits,
    /// [`NoSuchDevice`](crate::ErrorKind::NoSuchDevice) for a redirect to an unknown interface, or
    /// [`ResourceLimit`](crate::ErrorKind::ResourceLimit). The old filter then stays. A bond's
    /// members change one after the other, and an error leaves it on those not yet changed.
    pub fn set_filter(&self, filter: &Filter) -> Result<()> {
        // Held to the end, so that two calls change a bond's members in the same order.
        let mut loaded = self.loaded.lock();
        let interface = self.device.name();
        let own = filter_to_load(filter, self.role).map_err(|error| error.on(interface))?;
        load_filter(&mut loaded, &self.device, self.is_native, &self.settings, &own)?;
        let form = loaded.entry.form();
        let old_form = self.form.swap(form);
        trace::fallbacks(interface, old_form.fallback().as_slice(), form.fallback().as_slice());
        for other in &self.others {
            other.set_filter(filter)?;
        }
        Ok(())
    }

    /// Counts the packets of each rule and each action.
    ///
    /// # Errors
    ///
    /// If the kernel refuses the lookup.
    pub fn statistics(&self) -> Result<FilterStatistics> {
        let own = self.loaded.lock().statistics();
        let mut total = own.map_err(|error| error.on(self.device.name()))?;
        if self.role == InterfaceRole::BondMember {
            // The rule for LACP is not the user's.
            total.rules.remove(0);
        }
        for other in &self.others {
            total.add(&other.statistics()?);
        }
        Ok(total)
    }
}

/// The user's `filter` as an interface is to run it. On a bond's member it must pass LACP, and it also
/// runs while the bond does not use that member.
fn filter_to_load(filter: &Filter, role: InterfaceRole) -> Result<Cow<'_, Filter>> {
    let sends =
        filter.actions().any(|action| matches!(action, Action::Reflect | Action::Redirect(_)));
    if sends && role == InterfaceRole::CopyVeth {
        return Err(Error::invalid(
            "filter copies",
            "a copy cannot be reflected or redirected",
            "use `Action::Socket` for the packets to copy, and `Action::Pass` for the others",
        ));
    }
    if role != InterfaceRole::BondMember {
        return Ok(Cow::Borrowed(filter));
    }
    if sends {
        return Err(Error::invalid(
            "filter a bond's member",
            "reflecting or redirecting would also act on a member that the bond does not use",
            "open the bond in generic mode, or send those packets through a socket",
        ));
    }
    let lacp = Match::ether_type(SLOW_PROTOCOLS);
    Ok(Cow::Owned(filter.clone().with_first_rule(lacp, Action::Pass)))
}

pub(crate) fn check_sockets_per_queue(count: u32) -> Result<()> {
    if (1..=load::MAX_SOCKETS_PER_QUEUE).contains(&count) {
        return Ok(());
    }
    Err(Error::invalid("spread flows", format!("sockets_per_queue is {count}"), "choose 1 to 256"))
}

/// Puts `filter` into the program on `device`, in the best form that the program can have.
fn load_filter(
    loaded: &mut LoadedFilter,
    device: &Device,
    is_native: bool,
    settings: &LoadSettings,
    filter: &Filter,
) -> Result<()> {
    // An error about the interface of a redirect names that interface already.
    let located = |error: Error| match error.interface() {
        Some(_) => error,
        None => error.on(device.name()),
    };
    filter.check().map_err(located)?;
    let actions = filter
        .resolve_actions(settings.sockets_per_queue, |name| index_beside(device, name))
        .map_err(located)?;
    loaded.set(filter, &actions, best_form(device, is_native, settings)).map_err(located)
}

/// `Compiled`, or why the program on `device` cannot be swapped for a compiled one.
fn best_form(device: &Device, is_native: bool, settings: &LoadSettings) -> ProgramForm {
    // With a table of programs, the driver never sees a swap.
    let driver_sees_swap = settings.attach_method == AttachMethod::Link && is_native;
    let name_leads_to_device = || index_beside(device, device.name()).ok() == Some(device.index());
    if settings.attach_method == AttachMethod::Chain {
        ProgramForm::Chained
    } else if driver_sees_swap && !device.has(Quirk::SwapsInPlace) {
        ProgramForm::DriverResets
    } else if settings.needs_driver() && !name_leads_to_device() {
        // The kernel would tie the program to whichever device has that index here.
        ProgramForm::OtherNamespace
    } else {
        ProgramForm::Compiled
    }
}

/// The index of the interface `name`, which must be in the network namespace of `device`.
fn index_beside(device: &Device, name: &str) -> Result<u32> {
    let other = Device::query(name)?;
    if other.namespace() == device.namespace() {
        return Ok(other.index());
    }
    let reason = format!("it redirects to {name}, which is in another network namespace");
    Err(Error::invalid("load a filter", reason, "call this in the program's own namespace"))
}
