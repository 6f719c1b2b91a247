//! The settings of a port, and opening it.

use std::sync::Arc;
use std::time::Duration;

use super::opened::Port;
use crate::bind::{self, Binding, SocketOptions};
use crate::device::{Device, ProgramMode};
use crate::error::{Error, ErrorKind, Result};
use crate::filter::Filter;
use crate::program::{
    Attached, CustomProgramBuilder, Fallbacks, Program, SocketMap, check_sockets_per_queue,
};
use crate::socket::{Direction, Duplex, RecvOnly, SendOnly, Socket};
use crate::umem::{Framing, Hint, MultiBuffer, SingleBuffer, Umem, UmemBuilder};
use crate::want::{Fallback, FallbackKind, Want};

const OPERATION: &str = "open a port";
/// Attaching resets many NICs, and a copper link takes seconds to negotiate.
const CARRIER_WAIT: Duration = Duration::from_secs(10);

/// What brings packets to a port's sockets.
#[derive(Clone, Debug)]
enum Steering {
    Bundled(Filter),
    Custom(CustomProgramBuilder),
    /// A program that someone else attaches.
    Map(Arc<SocketMap>),
}

/// Settings for a [`Port`].
///
/// ```no_run
/// use xskit::{Filter, Port, Umem, Want};
///
/// let port = Port::builder("eth0", Filter::udp_port(7777))
///     .zero_copy(Want::Required)
///     .umem(Umem::builder().frames(16_384))
///     .open()?;
/// # Ok::<(), xskit::Error>(())
/// ```
#[derive(Debug)]
#[must_use]
pub struct PortBuilder<F: Framing = SingleBuffer> {
    interface: String,
    steering: Steering,
    native: Want,
    /// Takes precedence over the one in `options`, whichever was set first.
    zero_copy: Option<Want>,
    queues: Option<Vec<u32>>,
    umem: UmemBuilder,
    options: SocketOptions,
    sockets_per_queue: u32,
    /// Slots of each queue that are left for sockets that join later.
    pub(crate) spare_slots: u32,
    hints: Vec<Hint>,
    shared_umem: Option<Umem<F>>,
}

impl Port {
    /// Starts from the default settings. The sockets get the packets that match `filter`.
    pub fn builder(interface: &str, filter: Filter) -> PortBuilder {
        PortBuilder::new(interface, Steering::Bundled(filter))
    }

    /// Like [`builder`](Self::builder), with an XDP program of your own instead of a filter.
    ///
    /// Each socket goes into the program's `XSKMAP` under the number of its queue. With several
    /// [sockets for each](PortBuilder::sockets_per_queue), the key is the queue times their count,
    /// plus the socket's place among them.
    ///
    /// ```no_run
    /// use xskit::{CustomProgramBuilder, Port};
    ///
    /// let port = Port::with_program("eth0", CustomProgramBuilder::from_file("steer.bpf.o")).open()?;
    /// # Ok::<(), xskit::Error>(())
    /// ```
    pub fn with_program(interface: &str, program: CustomProgramBuilder) -> PortBuilder {
        let native = program.native;
        PortBuilder::new(interface, Steering::Custom(program)).native(native)
    }

    /// Like [`with_program`](Self::with_program), for a program that another loader or process
    /// attaches. Attach it first, so that the sockets get the mode that goes with it.
    ///
    /// ```no_run
    /// use xskit::{Port, SocketMap};
    ///
    /// let port = Port::with_socket_map("eth0", SocketMap::from_pinned("/sys/fs/bpf/sockets")?).open()?;
    /// # Ok::<(), xskit::Error>(())
    /// ```
    pub fn with_socket_map(interface: &str, map: SocketMap) -> PortBuilder {
        PortBuilder::new(interface, Steering::Map(Arc::new(map)))
    }
}

impl PortBuilder {
    fn new(interface: &str, steering: Steering) -> Self {
        Self {
            interface: interface.to_owned(),
            steering,
            native: Want::Preferred,
            zero_copy: None,
            queues: None,
            umem: UmemBuilder::default(),
            options: SocketOptions::default(),
            sockets_per_queue: 1,
            spare_slots: 0,
            hints: Vec::new(),
            shared_umem: None,
        }
    }

    /// Lets packets span several frames, as jumbo frames must. This one switch sets both the
    /// sockets' flag and the program's. It undoes an earlier [`shared_umem`](Self::shared_umem).
    pub fn multi_buffer(self) -> PortBuilder<MultiBuffer> {
        self.with_shared_umem(None)
    }
}

impl<F: Framing> Clone for PortBuilder<F> {
    fn clone(&self) -> Self {
        self.with_shared_umem(self.shared_umem.clone())
    }
}

impl<F: Framing> PortBuilder<F> {
    fn with_shared_umem<G: Framing>(&self, shared_umem: Option<Umem<G>>) -> PortBuilder<G> {
        PortBuilder {
            interface: self.interface.clone(),
            steering: self.steering.clone(),
            zero_copy: self.zero_copy,
            native: self.native,
            queues: self.queues.clone(),
            umem: self.umem.clone(),
            options: self.options.clone(),
            sockets_per_queue: self.sockets_per_queue,
            spare_slots: self.spare_slots,
            hints: self.hints.clone(),
            shared_umem,
        }
    }

    /// Puts every socket on `umem` instead of giving each queue its own, so that packets pass
    /// between queues, and between ports on the same UMEM, without copying. Allow about 4096 frames
    /// for each queue. A multi-buffer UMEM makes the port multi-buffer.
    pub fn shared_umem<G: Framing>(self, umem: &Umem<G>) -> PortBuilder<G> {
        self.with_shared_umem(Some(umem.clone()))
    }

    /// Binds this many sockets to each queue, and has the bundled program
    /// [spread its flows](crate::ProgramBuilder::sockets_per_queue) over them. The default is 1.
    pub fn sockets_per_queue(mut self, count: u32) -> Self {
        self.sockets_per_queue = count;
        self
    }

    /// Has each packet come with these hints; see
    /// [`ProgramBuilder::hints`](crate::ProgramBuilder::hints). The port's own UMEMs then keep them.
    /// A [shared one](Self::shared_umem) must have been [built to](UmemBuilder::rx_hints).
    ///
    /// Only the bundled program writes hints.
    pub fn hints(mut self, hints: impl IntoIterator<Item = Hint>) -> Self {
        self.hints = hints.into_iter().collect();
        self
    }

    /// Whether the program runs in the driver; see
    /// [`ProgramBuilder::native`](crate::ProgramBuilder::native). Preferred by default.
    pub fn native(mut self, want: Want) -> Self {
        self.native = want;
        self
    }

    /// Whether the NIC reads and writes the UMEM itself. Preferred by default. This takes precedence
    /// over the [same setting](SocketOptions::zero_copy) in [`options`](Self::options).
    pub fn zero_copy(mut self, want: Want) -> Self {
        self.zero_copy = Some(want);
        self
    }

    /// Opens only these queues. Matching packets on the others go to the kernel, and
    /// [`FilterStatistics::unclaimed`](crate::FilterStatistics::unclaimed) counts them.
    ///
    /// In zero-copy mode a queue's UMEM sees all of that queue's traffic, whatever the filter. To
    /// keep other traffic out of this process, have the NIC steer yours to queues of its own
    /// (`ethtool -X` and `-N`), and open just those.
    pub fn queues(mut self, queues: impl IntoIterator<Item = u32>) -> Self {
        let mut queues: Vec<u32> = queues.into_iter().collect();
        queues.sort_unstable();
        queues.dedup();
        self.queues = Some(queues);
        self
    }

    /// The settings of each queue's UMEM.
    pub fn umem(mut self, umem: UmemBuilder) -> Self {
        self.umem = umem;
        self
    }

    /// The settings of each socket.
    pub fn options(mut self, options: SocketOptions) -> Self {
        self.options = options;
        self
    }

    /// Attaches the program and binds sockets that receive and send. That resets many NICs, so
    /// on one that is switched on it waits up to ten seconds for the link.
    ///
    /// # Errors
    ///
    /// Those of [`UmemBuilder::build`], [`ProgramBuilder::attach`](crate::ProgramBuilder::attach)
    /// and [`Binding::rx_tx`]. Nothing stays attached or bound.
    pub fn open(&self) -> Result<Port<Duplex, F>> {
        self.open_receiving(|binding, umem| Socket::new(binding.rx_tx(umem)?))
    }

    /// Like [`open`](Self::open), with sockets that only receive.
    ///
    /// # Errors
    ///
    /// As for [`open`](Self::open).
    pub fn open_receivers(&self) -> Result<Port<RecvOnly, F>> {
        self.open_receiving(|binding, umem| Socket::receiver(binding.rx(umem)?))
    }

    /// Binds sockets that only send, on the transmit queues. The filter, or your program, is not used.
    ///
    /// Many drivers send in zero-copy mode only under a native program, so in that mode one that
    /// passes everything is attached, unless the interface already has one. So it is if native mode
    /// is required.
    ///
    /// # Errors
    ///
    /// As for [`open`](Self::open).
    pub fn open_senders(&self) -> Result<Port<SendOnly, F>> {
        let (device, _) = self.check()?;
        let sockets = self
            .bind(&device, device.tx_queues(), |binding, umem| Socket::sender(binding.tx(umem)?))?;
        let mut fallbacks = Vec::new();
        let zero_copy = sockets.iter().any(|socket| socket.info().is_zero_copy());
        let mut program = None;
        if (zero_copy || self.native == Want::Required) && device.program_id().is_none() {
            match Program::builder(Filter::none())
                .multi_buffer(F::MULTI)
                .native(Want::Required)
                .attach(&self.interface)
            {
                Ok(attached) => program = Some(Attached::Bundled(Arc::new(attached))),
                Err(error) if self.native == Want::Required => return Err(error),
                Err(error) => {
                    fallbacks.push(Fallback::new(FallbackKind::NativeXdp, error.reason()))
                }
            }
        }
        let is_native = program.is_some();
        finish(&device, sockets, program, is_native, fallbacks)
    }

    fn open_receiving<D: Direction>(
        &self,
        bind: impl Fn(&Binding, &Umem<F>) -> Result<Socket<D, F>>,
    ) -> Result<Port<D, F>> {
        let (device, native) = self.check()?;
        // The program comes first, since the sockets' mode depends on where it runs.
        let program = self.attach(&device, native)?;
        let sockets = self.bind(&device, device.rx_queues(), bind)?;
        for (socket, slot) in sockets.iter().zip((0..self.sockets_per_queue).cycle()) {
            let key = socket.info().queue() * self.sockets_per_queue + slot;
            match (&program, &self.steering) {
                (Some(Attached::Bundled(program)), _) => program.register_slot(socket, slot)?,
                (Some(Attached::Custom(program)), _) => program.socket_map().insert(key, socket)?,
                (None, Steering::Map(map)) => map.insert(key, socket)?,
                (None, _) => unreachable!("only a port over a map attaches no program"),
            }
        }
        let found_native = device.program_mode() == Some(ProgramMode::Native);
        let is_native = program.as_ref().map_or(found_native, Attached::is_native);
        let fallbacks = program.iter().flat_map(Attached::fallbacks).cloned().collect();
        finish(&device, sockets, program, is_native, fallbacks)
    }

    fn attach(&self, device: &Device, native: Want) -> Result<Option<Attached>> {
        let refuse =
            |reason, remedy| Err(Error::invalid(OPERATION, reason, remedy).on(&self.interface));
        Ok(match &self.steering {
            Steering::Bundled(filter) => {
                let program = Program::builder(filter.clone())
                    .native(native)
                    .multi_buffer(F::MULTI)
                    .sockets_per_queue(self.sockets_per_queue + self.spare_slots)
                    .hints(self.hints.iter().copied())
                    .attach(&self.interface)?;
                Some(Attached::Bundled(Arc::new(program)))
            }
            _ if !self.hints.is_empty() => {
                return refuse(
                    "only the bundled program writes hints",
                    "have yours write a struct, and name it to `UmemBuilder::rx_metadata`",
                );
            }
            Steering::Custom(program) => {
                let program = program.clone().native(native).attach(&self.interface)?;
                Some(Attached::Custom(Arc::new(program)))
            }
            Steering::Map(_) => match (native, device.program_mode()) {
                (Want::Required, mode) if mode != Some(ProgramMode::Native) => {
                    return refuse(
                        "native mode is required, and no program is attached in it",
                        "attach yours to the driver first",
                    );
                }
                _ => None,
            },
        })
    }

    fn socket_options(&self) -> SocketOptions {
        let mut options =
            self.zero_copy.into_iter().fold(self.options.clone(), SocketOptions::zero_copy);
        options.sharers = self.sockets_per_queue;
        options.forbids_native = self.native == Want::Never;
        options
    }

    /// Checks the settings, and gives the interface and how much its program should want native mode.
    fn check(&self) -> Result<(Device, Want)> {
        let invalid =
            |reason, remedy| Err(Error::invalid(OPERATION, reason, remedy).on(&self.interface));
        self.umem.validate().map_err(|error| error.on(&self.interface))?;
        self.options.validate().map_err(|error| error.on(&self.interface))?;
        let Some(native) = bind::native_for(&self.socket_options(), self.native) else {
            return invalid(
                "zero-copy is required, but generic mode has none",
                "drop one of the two",
            );
        };
        if self.queues.as_ref().is_some_and(Vec::is_empty) {
            return invalid("the list of queues is empty", "name at least one, or leave it unset");
        }
        check_sockets_per_queue(self.sockets_per_queue)
            .map_err(|error| error.on(&self.interface))?;
        Ok((Device::query(&self.interface)?, native))
    }

    fn bind<D: Direction>(
        &self,
        device: &Device,
        device_queues: u32,
        bind: impl Fn(&Binding, &Umem<F>) -> Result<Socket<D, F>>,
    ) -> Result<Vec<Socket<D, F>>> {
        let queues = self.queues.clone().unwrap_or_else(|| (0..device_queues).collect());
        let mut own_umem = self.umem.clone().near(device.numa_node());
        if !self.hints.is_empty() {
            own_umem = own_umem.rx_hints(true);
        }
        let options = self.socket_options();
        let mut sockets = Vec::new();
        for &queue in &queues {
            let umem =
                self.shared_umem.clone().map_or_else(|| own_umem.build_one_of(queues.len()), Ok);
            let umem = umem.map_err(|error| error.on_queue(&self.interface, queue))?;
            let first = sockets.len();
            sockets
                .push(bind(&Binding::new(&self.interface, queue).options(options.clone()), &umem)?);
            for _ in 1..self.sockets_per_queue {
                let joined = sockets[first].join(&options)?;
                sockets.push(joined);
            }
        }
        Ok(sockets)
    }
}

/// Gathers the sockets' fallbacks, and waits for the link. `device` is the interface as it was before
/// anything was attached or bound.
fn finish<D: Direction, F: Framing>(
    device: &Device,
    mut sockets: Vec<Socket<D, F>>,
    program: Option<Attached>,
    is_native: bool,
    mut fallbacks: Vec<Fallback>,
) -> Result<Port<D, F>> {
    for socket in &mut sockets {
        for fallback in [socket.info().fallbacks(), socket.umem().fallbacks()].concat() {
            if !fallbacks.contains(&fallback) {
                fallbacks.push(fallback);
            }
        }
        program.iter().for_each(|program| socket.keep(program.clone()));
    }
    // A NIC that is up but had no carrier may be recovering from an earlier program's detach, so it is
    // waited for too. A veth without carrier just has its peer down.
    if device.has_carrier() || (device.is_up() && !device.quirks().is_pair) {
        match device.wait_for_carrier(CARRIER_WAIT) {
            Err(error) if error.kind() == ErrorKind::TimedOut => {
                fallbacks.push(Fallback::new(FallbackKind::Link, error.reason()));
            }
            result => result?,
        }
    }
    Ok(Port { sockets, program, is_native, fallbacks: Fallbacks::new(&fallbacks) })
}
