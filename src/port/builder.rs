//! The settings of a port.

use std::sync::Arc;

use super::opened::Port;
use crate::bind::SocketOptions;
use crate::filter::Filter;
use crate::program::{CustomProgramBuilder, Sharing, SocketMap};
use crate::umem::{Framing, Hint, MultiBuffer, SingleBuffer, Umem, UmemBuilder};
use crate::want::Want;

/// What brings packets to a port's sockets.
#[derive(Clone, Debug)]
pub(crate) enum Steering {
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
    pub(super) interface: String,
    pub(super) steering: Steering,
    pub(super) native: Want,
    /// Takes precedence over the one in `options`, whichever was set first.
    pub(super) zero_copy: Option<Want>,
    pub(super) queues: Option<Vec<u32>>,
    pub(super) umem: UmemBuilder,
    pub(super) options: SocketOptions,
    pub(super) sockets_per_queue: u32,
    /// Slots of each queue that are left for sockets that join later.
    pub(crate) spare_slots: u32,
    /// If set, the argument of [`ProgramBuilder::for_host`](crate::ProgramBuilder::for_host).
    pub(crate) for_host: Option<bool>,
    pub(super) hints: Vec<Hint>,
    pub(crate) sharing: Sharing,
    pub(super) is_replaceable: bool,
    pub(super) takes_over: bool,
    /// The user besides this process's own whose offer is taken.
    pub(super) other_user: Option<u32>,
    pub(super) is_dumpable: bool,
    pub(super) shared_umem: Option<Umem<F>>,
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
    pub(crate) fn new(interface: &str, steering: Steering) -> Self {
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
            for_host: None,
            hints: Vec::new(),
            sharing: Sharing::default(),
            is_replaceable: false,
            takes_over: false,
            other_user: None,
            is_dumpable: false,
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
            for_host: self.for_host,
            hints: self.hints.clone(),
            sharing: self.sharing.clone(),
            is_replaceable: self.is_replaceable,
            takes_over: self.takes_over,
            other_user: self.other_user,
            is_dumpable: self.is_dumpable,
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

    /// Lets a process of the same user, or of root with `CAP_NET_ADMIN`, [take over](Self::take_over) a port that receives.
    /// Off by default.
    ///
    /// Its sockets then give what they hold, and fail with [`Stopped`](crate::ErrorKind::Stopped), which
    /// ends an executor's run normally. Flush and drop them at once, and each on its own thread if there are
    /// many: packets are lost until all are closed.
    pub fn replaceable(mut self, on: bool) -> Self {
        self.is_replaceable = on;
        self
    }

    /// If a [replaceable](Self::replaceable) port of the same user has the interface, and the same first
    /// queue, opening [takes its place](crate::manual::how_to::restarts#a-port). The interface is never
    /// without a program. Off by default.
    pub fn take_over(mut self, on: bool) -> Self {
        self.takes_over = on;
        self
    }

    /// Switches [`take_over`](Self::take_over) on, and also accepts a port of the user with this id. The
    /// caller must be root, with `CAP_NET_ADMIN`.
    ///
    /// Name only a user whom you trust: the old process can keep the link that attaches the program.
    pub fn take_over_from(mut self, user: u32) -> Self {
        self.takes_over = true;
        self.other_user = Some(user);
        self
    }

    /// Lets processes of the same user, or of root with `CAP_NET_RAW`, see the port's packets with `xskit dump`. That costs
    /// nothing until one does. Off by default.
    pub fn dumpable(mut self, on: bool) -> Self {
        self.is_dumpable = on;
        self
    }

    /// Has the bundled program start [libxdp's chain](crate::manual::how_to::sharing#in-libxdps-chain), so
    /// that programs such as `xdp-filter` can be loaded later. A chain that is there already is always
    /// joined. Both need `CAP_SYS_ADMIN`.
    pub fn start_chain(mut self, on: bool) -> Self {
        self.sharing.starts_chain = on;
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
}
