//! The bundled XDP program, which steers packets to sockets.

use std::borrow::Cow;
use std::iter;
use std::os::fd::AsFd;

use crossbeam_utils::atomic::AtomicCell;

use super::form::{Fallbacks, Form};
use super::hook::{Sharing, Way};
use super::links::Links;
use super::rules::{FilterStatistics, Rules};
use super::socket_map::SocketMap;
use super::{hints, load};
use crate::device::{Device, ProgramMode, Quirk};
use crate::error::{Error, ErrorKind, Result};
use crate::filter::{Action, Filter, Match};
use crate::lock::{Guard, Lock};
use crate::queue::SocketInfo;
use crate::trace;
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
    rules: Lock<Rules>,
    /// A copy of the one in `rules`, which are locked for the whole of a change.
    form: AtomicCell<Form>,
    is_native: bool,
    socket_map: SocketMap,
    device: Device,
    settings: load::Settings,
    fallbacks: Fallbacks,
    /// Whether it stands in for its interface's bond. A first rule then leaves LACP to that.
    is_for_bond: bool,
    /// The same program on the bond's other members.
    others: Vec<Program>,
}

/// Settings for a [`Program`].
#[derive(Clone, Debug)]
#[must_use]
pub struct ProgramBuilder {
    filter: Filter,
    native: Want,
    settings: load::Settings,
    /// Only a port has it, since that [activates](Program::activate) the program once it has its queues.
    pub(crate) sharing: Option<Sharing>,
}

impl ProgramBuilder {
    /// Whether the program runs in the driver. Otherwise it runs in generic mode, later in the
    /// stack, which works on any interface but is slower and has no zero-copy. Preferred by default.
    pub fn native(mut self, want: Want) -> Self {
        self.native = want;
        self
    }

    /// Loads the program as `xdp.frags`, for sockets of a [`MultiBuffer`](crate::MultiBuffer) UMEM.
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

    /// Has each packet come with these [`Hints`](crate::Hints). None by default. The sockets' UMEMs
    /// must [keep them](crate::UmemBuilder::rx_hints).
    ///
    /// Any but [`Hint::Headers`] and [`Hint::Arrival`] makes native mode required. One that the driver is known to lack
    /// is among the [fallbacks](Program::fallbacks), and reads as `None`.
    pub fn hints(mut self, hints: impl IntoIterator<Item = Hint>) -> Self {
        self.settings.hints = hints::Wanted::new(hints);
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
        self.attach_one(interface, false)
    }

    /// Attaches it to each of a bond's `members`, of which there is at least one.
    pub(crate) fn attach_to_members(&self, members: &[Device]) -> Result<Program> {
        let each = members.iter().map(|member| self.attach_one(member.name(), true));
        let mut others = each.collect::<Result<Vec<_>>>()?;
        let first = others.remove(0);
        Ok(Program { others, ..first })
    }

    /// For a program that must take no packet which the host's own stack would ignore or could take
    /// better: one from a VLAN, where the driver tells of it, or one in several buffers.
    pub(crate) fn for_host(mut self, has_long_packets: bool) -> Self {
        (self.settings.untagged_only, self.settings.sees_fragments) = (true, has_long_packets);
        self
    }

    fn attach_one(&self, interface: &str, is_for_bond: bool) -> Result<Program> {
        let located = |error: Error| error.on(interface);
        let filter = &*fit_for(&self.filter, is_for_bond).map_err(located)?;
        check_sockets_per_queue(self.settings.sockets_per_queue)
            .and_then(|()| filter.check())
            .map_err(located)?;
        let device = Device::query(interface)?;
        let way =
            self.sharing.as_ref().map_or(Ok(Way::Link), |it| it.way(&device)).map_err(located)?;
        let attach =
            |tag_function| self.attach_with(&device, filter, is_for_bond, way, tag_function);
        let may_ask_driver =
            self.settings.untagged_only && self.native != Want::Never && way == Way::Link;
        if let Some(function) = may_ask_driver.then(|| hints::tag_function(&device)).flatten() {
            match attach(Some(function)) {
                Err(error) if error.kind() != ErrorKind::Busy => {}
                result => return result,
            }
        }
        attach(None)
    }

    fn attach_with(
        &self,
        device: &Device,
        filter: &Filter,
        is_for_bond: bool,
        way: Way,
        tag_function: Option<u32>,
    ) -> Result<Program> {
        let settings =
            load::Settings { untagged_only: tag_function.is_some(), way, ..self.settings };
        let device = device.clone();
        let located = |error: Error| error.on(device.name());
        let (mut functions, mut fallbacks) =
            settings.hints.check(&device, self.native).map_err(located)?;
        functions.untagged_only = tag_function;
        let mut rules = load::load(&settings, functions, Some(&device)).map_err(located)?;
        let socket_map = SocketMap::duplicate(rules.sockets.as_fd()).map_err(located)?;
        set_filter(&mut rules, &device, true, &settings, filter)?;
        let native = if settings.needs_driver() { Want::Required } else { self.native };
        let sharing = self.sharing.clone().unwrap_or_default();
        let placed = rules.entry.attach(&device, native, (way, &sharing)).map_err(located)?;
        // Only now is it sure that the driver plays no part.
        if !placed.native && rules.entry.form() == Form::DriverResets {
            set_filter(&mut rules, &device, false, &settings, filter)?;
        }
        fallbacks.extend(placed.fallbacks);
        Ok(Program {
            form: rules.entry.form().into(),
            rules: Lock::new(rules),
            is_native: placed.native,
            socket_map,
            device,
            settings,
            fallbacks: Fallbacks::new(&fallbacks),
            is_for_bond,
            others: Vec::new(),
        })
    }
}

impl Program {
    /// Starts from the default settings.
    pub fn builder(filter: Filter) -> ProgramBuilder {
        ProgramBuilder {
            filter,
            native: Want::Preferred,
            settings: load::Settings::default(),
            sharing: None,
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
        if let Some(other) = self.others.iter().find(|it| socket.as_ref().is_bound_to(&it.device)) {
            return other.register_slot(socket, slot);
        }
        let socket = socket.as_ref();
        let invalid =
            |reason: &str, remedy| Err(socket.locate(Error::invalid(OPERATION, reason, remedy)));
        if !socket.is_bound_to(&self.device) {
            let reason = format!("the program is attached to {}", self.device.name());
            return invalid(&reason, "attach a program to the socket's own interface");
        }
        let load::Settings { multi_buffer, sockets_per_queue, .. } = self.settings;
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
    pub fn fallbacks(&self) -> &[Fallback] {
        self.fallbacks.of(self.form())
    }

    pub(crate) fn form(&self) -> Form {
        let mut forms = iter::once(self).chain(&self.others).map(|each| each.form.load());
        forms.find(|&form| form != Form::Compiled).unwrap_or_default()
    }

    /// Whether a packet goes to the kernel if the NIC has stripped its tag.
    #[allow(dead_code, reason = "only the UDP socket asks")]
    pub(crate) fn passes_stripped_tags(&self) -> bool {
        self.settings.untagged_only && self.others.iter().all(Self::passes_stripped_tags)
    }

    /// Has packets come to it, if they still go to the program of another process.
    pub(crate) fn activate(&self) -> Result<()> {
        self.rules().entry.activate().map_err(|error| error.on(self.device.name()))?;
        self.others.iter().try_for_each(Self::activate)
    }

    pub(crate) fn links(&self) -> Links {
        iter::once(self).chain(&self.others).map(|each| each.rules().entry.links()).collect()
    }

    fn rules(&self) -> Guard<'_, Rules> {
        self.rules.lock()
    }

    /// Replaces the filter while traffic flows. Each packet meets either the old rules or the new
    /// ones, and from the return on only the new. It takes some milliseconds, so keep it off the
    /// threads that move packets.
    ///
    /// It needs no capability. But without those for [attaching](ProgramBuilder::attach) it cannot
    /// load a program compiled for the filter, and the slower general one serves. That is among the
    /// [fallbacks](Self::fallbacks).
    ///
    /// A list of prefixes that both filters have is not loaded again.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) for a filter past its limits,
    /// [`NoSuchDevice`](crate::ErrorKind::NoSuchDevice) for a redirect to an unknown interface, or
    /// [`ResourceLimit`](crate::ErrorKind::ResourceLimit). The old filter then stays. A bond's
    /// members change one after the other, and an error leaves it on those not yet changed.
    pub fn set_filter(&self, filter: &Filter) -> Result<()> {
        let mut rules = self.rules();
        let own =
            fit_for(filter, self.is_for_bond).map_err(|error| error.on(self.device.name()))?;
        set_filter(&mut rules, &self.device, self.is_native, &self.settings, &own)?;
        let [before, now] = [self.form.swap(rules.entry.form()), rules.entry.form()]
            .map(|it| self.fallbacks.of(it));
        trace::fallbacks(self.device.name(), before, now);
        self.others.iter().try_for_each(|other| other.set_filter(filter))
    }

    /// Counts the packets of each rule and each action.
    ///
    /// # Errors
    ///
    /// If the kernel refuses the lookup.
    pub fn statistics(&self) -> Result<FilterStatistics> {
        let mut all = self.rules().statistics().map_err(|error| error.on(self.device.name()))?;
        if self.is_for_bond {
            all.rules.remove(0);
        }
        self.others.iter().try_fold(all, |all, other| Ok(all.plus(&other.statistics()?)))
    }
}

/// On a bond's member the filter must pass LACP. It also runs while the bond does not use the member.
fn fit_for(filter: &Filter, is_for_bond: bool) -> Result<Cow<'_, Filter>> {
    if !is_for_bond {
        return Ok(Cow::Borrowed(filter));
    }
    if filter.actions().any(|action| matches!(action, Action::Reflect | Action::Redirect(_))) {
        return Err(Error::invalid(
            "filter a bond's member",
            "reflecting or redirecting would also act on a member that the bond does not use",
            "open the bond in generic mode, or send those packets through a socket",
        ));
    }
    Ok(Cow::Owned(filter.clone().after(Match::ether_type(SLOW_PROTOCOLS), Action::Pass)))
}

pub(crate) fn check_sockets_per_queue(count: u32) -> Result<()> {
    if (1..=load::MAX_SOCKETS_PER_QUEUE).contains(&count) {
        return Ok(());
    }
    Err(Error::invalid("spread flows", format!("sockets_per_queue is {count}"), "choose 1 to 256"))
}

fn set_filter(
    rules: &mut Rules,
    device: &Device,
    is_native: bool,
    settings: &load::Settings,
    filter: &Filter,
) -> Result<()> {
    let ifindex = |name: &str| {
        let target = Device::query(name)?;
        if target.namespace() == device.namespace() {
            return Ok(target.index());
        }
        let reason = format!("it redirects to {name}, which is in another network namespace");
        Err(Error::invalid("load a filter", reason, "call this in the program's own namespace"))
    };
    let locate = |error: Error| match error.interface() {
        Some(_) => error,
        None => error.on(device.name()),
    };
    let verdicts =
        filter.check().and_then(|()| filter.verdicts(settings.sockets_per_queue, ifindex));
    let may_compile = if settings.way == Way::Chain {
        Err(Form::Chained)
    } else if settings.way == Way::Link && is_native && !device.has(Quirk::SwapsInPlace) {
        Err(Form::DriverResets)
    } else if settings.needs_driver() && ifindex(device.name()).ok() != Some(device.index()) {
        // The kernel would tie the program to whichever device has that index here.
        Err(Form::OtherNamespace)
    } else {
        Ok(())
    };
    verdicts.and_then(|verdicts| rules.set(filter, &verdicts, may_compile)).map_err(locate)
}
