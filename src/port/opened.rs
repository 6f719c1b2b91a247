//! A port that is open.

use std::fmt;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use crate::diagnostics::counters::{CounterSource, Counters, Counts};
use crate::error::Result;
use crate::placement::{self, Place};
#[cfg(feature = "udp")]
use crate::program::UdpProgram;
use crate::program::{Attached, CustomProgram, FilterStatistics, Program};
use crate::socket::{Direction, Duplex, Socket};
use crate::umem::{Framing, SingleBuffer};
use crate::want::{Fallback, FallbackKind};

/// How packets get from the driver to a socket, from slowest to fastest.
#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
#[non_exhaustive]
pub enum Mode {
    /// There is no AF_XDP, and the kernel's own stack carries everything. Only a UDP socket that does
    /// not require its fast path can be in this mode.
    Kernel,
    /// The program runs in the network stack, and packets are copied. Works on any interface.
    Generic,
    /// The program runs in the driver, and packets are copied.
    Native,
    /// The program runs in the driver, and the NIC reads and writes the UMEM itself.
    ZeroCopy,
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Kernel => "kernel",
            Self::Generic => "generic",
            Self::Native => "native",
            Self::ZeroCopy => "zero-copy",
        })
    }
}

/// An interface opened for AF_XDP: the XDP program, and for every queue a [`Umem`](crate::Umem) and a
/// [`Socket`]. A NIC spreads flows over its queues, so each socket must be read.
///
/// Iterating over the port yields the sockets. The program stays attached while any of them lives.
///
/// ```no_run
/// use xskit::{Filter, Port};
///
/// let port = Port::builder("eth0", Filter::udp_port(7777)).open()?;
/// println!("{} mode", port.mode());
/// for fallback in port.fallbacks() {
///     println!("{fallback}");
/// }
/// std::thread::scope(|scope| {
///     for mut socket in port {
///         scope.spawn(move || loop {
///             match socket.recv_one() {
///                 Ok(packet) => println!("{} bytes on queue {}", packet.len(), socket.info().queue()),
///                 Err(error) => break eprintln!("{error}"),
///             }
///         });
///     }
/// });
/// # Ok::<(), xskit::Error>(())
/// ```
#[derive(Debug)]
pub struct Port<D: Direction = Duplex, F: Framing = SingleBuffer> {
    pub(crate) sockets: Vec<Socket<D, F>>,
    program: Option<Attached>,
    /// Whether the program that feeds the sockets runs in the driver, whoever attached it.
    is_native: bool,
    program_counts: Arc<ProgramCounts>,
}

impl<D: Direction, F: Framing> Port<D, F> {
    pub(super) fn new(
        sockets: Vec<Socket<D, F>>,
        program: Option<Attached>,
        is_native: bool,
        mut fallbacks: Vec<Fallback>,
    ) -> Self {
        fallbacks.retain(|fallback| fallback.kind() != FallbackKind::CompiledFilter);
        let bundled = program.as_ref().and_then(Attached::bundled);
        let program_counts = Arc::new(ProgramCounts {
            program: bundled.map(Arc::downgrade).unwrap_or_default(),
            fallbacks,
            last: Mutex::default(),
        });
        Self { sockets, program, is_native, program_counts }
    }

    /// The sockets, in the order of their queues. On a bond's members, one member after the other.
    pub fn sockets(&self) -> &[Socket<D, F>] {
        &self.sockets
    }

    /// The sockets, in the order of their queues. On a bond's members, one member after the other.
    pub fn sockets_mut(&mut self) -> &mut [Socket<D, F>] {
        &mut self.sockets
    }

    /// The slowest mode that any of the sockets got. Copy-mode sending involves no program, and
    /// without one counts as generic.
    pub fn mode(&self) -> Mode {
        if self.sockets.iter().all(|socket| socket.info().is_zero_copy()) {
            Mode::ZeroCopy
        } else if self.is_native {
            Mode::Native
        } else {
            Mode::Generic
        }
    }

    /// Where the worker of each socket [belongs](crate::placement), by the cores that have the interrupts
    /// now. The executor asks this itself.
    ///
    /// # Errors
    ///
    /// As for [`placement::of_sockets`].
    pub fn placement(&self) -> Result<Vec<Place>> {
        placement::of_sockets(self.sockets.iter().map(|socket| (socket.info(), socket.work())))
    }

    /// The preferred features that the port does without, and why.
    pub fn fallbacks(&self) -> Vec<Fallback> {
        self.program_counts.fallbacks()
    }

    /// A handle on the counters of all its sockets and of its filter, for any thread. Packets, bytes and
    /// wake-ups count from the first call on, which costs a few instructions for each packet.
    pub fn counters(&self) -> Counters {
        let of_program = Counters::of(Arc::<ProgramCounts>::clone(&self.program_counts));
        let of_sockets = self.sockets.iter().map(|socket| socket.info().counters());
        let resources = self.sockets.first().and_then(Socket::port_resources);
        let of_copier = resources.and_then(|resources| Some(resources.copier.get()?.counters()));
        of_sockets.chain([of_program]).chain(of_copier).collect()
    }

    /// The bundled program. A port from [`builder`](Port::builder) has it, unless it
    /// [just sends](crate::PortBuilder::open_senders).
    pub fn program(&self) -> Option<&Arc<Program>> {
        self.program.as_ref()?.bundled()
    }

    /// The program of a port from [`with_program`](Port::with_program).
    pub fn custom_program(&self) -> Option<&Arc<CustomProgram>> {
        match &self.program {
            Some(Attached::Custom(program)) => Some(program),
            _ => None,
        }
    }

    #[cfg(feature = "udp")]
    pub(crate) fn udp_program(&self) -> Option<&Arc<UdpProgram>> {
        match &self.program {
            Some(Attached::Udp(program)) => Some(program),
            _ => None,
        }
    }
}

impl<D: Direction, F: Framing> IntoIterator for Port<D, F> {
    type Item = Socket<D, F>;
    type IntoIter = std::vec::IntoIter<Socket<D, F>>;

    fn into_iter(self) -> Self::IntoIter {
        self.sockets.into_iter()
    }
}

/// What a port counts besides its sockets. A handle on the counters does not keep the program attached.
#[derive(Debug)]
struct ProgramCounts {
    program: Weak<Program>,
    /// The port's, apart from the one that comes and goes with the filter.
    fallbacks: Vec<Fallback>,
    /// From the last read that found the program.
    last: Mutex<FilterStatistics>,
}

impl CounterSource for ProgramCounts {
    fn add_to(&self, counts: &mut Counts) {
        let mut last = self.last.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(program) = self.program.upgrade()
            && let Ok(now) = program.statistics()
        {
            *last = now;
        }
        counts.drops.filtered += last.drop;
        counts.rx_via_kernel += last.unclaimed;
    }

    fn fallbacks(&self) -> Vec<Fallback> {
        let mut fallbacks = self.fallbacks.clone();
        if let Some(program) = self.program.upgrade() {
            fallbacks.extend(program.form().fallback());
        }
        fallbacks
    }
}
