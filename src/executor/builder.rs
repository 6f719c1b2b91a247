//! `Executor`, and its settings.

use std::time::Duration;

use super::handle::Handle;
use super::wait::Wait;

/// Settings for a set of workers, and the calls that run them.
///
/// Each call returns when the work is done or [stopped](Handle::stop). An error or a panic in one
/// worker stops the others and reaches the caller.
///
/// # Examples
///
/// ```no_run
/// use xskit::executor::{Executor, Wait};
/// use xskit::{Device, Filter, Port, packet::udp};
///
/// let filter = Filter::udp_to(Device::query("eth0")?.addresses()?, 7777);
/// let port = Port::builder("eth0", filter).open()?;
/// // Two workers share the sockets of all the queues.
/// Executor::new().cores([2, 3]).wait(Wait::Sleep).batch_size(32).run(port, |_worker| {
///     |batch, socket| {
///         batch.retain_mut(|packet| udp::reflect(packet).is_ok());
///         socket.send_all(batch)
///     }
/// })?;
/// # Ok::<(), xskit::Error>(())
/// ```
#[derive(Debug)]
#[must_use]
pub struct Executor {
    pub(super) wait: Wait,
    /// For [`Wait::Coalesce`].
    pub(super) delay: Duration,
    /// `None` leaves the choice until the sockets, and so their NIC, are known.
    pub(super) cores: Option<Vec<usize>>,
    pub(super) batch_size: usize,
    pub(super) drain: Duration,
    pub(super) defer_interrupts: bool,
    pub(super) handle: Handle,
}

impl Default for Executor {
    fn default() -> Self {
        Self {
            wait: Wait::default(),
            delay: Duration::from_micros(200),
            cores: None,
            batch_size: 64,
            drain: Duration::from_secs(1),
            defer_interrupts: false,
            handle: Handle::new(),
        }
    }
}

impl Executor {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// What a worker does when it has nothing to do. The default is [`Wait::Coalesce`]. For the
    /// lowest latency choose [`Wait::Adaptive`].
    pub fn wait(mut self, wait: Wait) -> Self {
        self.wait = wait;
        self
    }

    /// Chooses [`Wait::Coalesce`], with the longest that a packet should wait for its worker. The
    /// default is 200 µs.
    pub fn coalesce(mut self, delay: Duration) -> Self {
        self.delay = delay;
        self.wait(Wait::Coalesce)
    }

    /// The cores to pin workers to. Sockets are dealt out to them in turn, so with fewer cores than
    /// sockets a worker serves several, a batch at a time.
    ///
    /// The default is the cores that this thread may use, starting with those on the NIC's NUMA node.
    pub fn cores(mut self, cores: impl IntoIterator<Item = usize>) -> Self {
        self.cores = Some(cores.into_iter().collect());
        self
    }

    /// The most packets in each batch of [`run`](Self::run), and the budget of each busy poll. The
    /// default is 64.
    pub fn batch_size(mut self, packets: usize) -> Self {
        self.batch_size = packets;
        self
    }

    /// How long workers may go on after a stop, to handle the packets that were waiting and finish
    /// sending. The default is one second.
    pub fn drain(mut self, limit: Duration) -> Self {
        self.drain = limit;
        self
    }

    /// Keeps the NIC's interrupts masked while packets keep coming. Off by default.
    ///
    /// With [`Wait::BusyPoll`] the workers then poll the driver, once that is seen to work. With
    /// [`Wait::Coalesce`] the kernel does, every 50 µs, which adds as much to the delay. With any other
    /// way to wait this does nothing.
    ///
    /// It sets the interface's `napi_defer_hard_irqs` and `gro_flush_timeout`, for all of its queues.
    /// They are restored when the run ends, also by a panic, but not if the process is killed.
    pub fn defer_interrupts(mut self, on: bool) -> Self {
        self.defer_interrupts = on;
        self
    }

    /// A handle for stopping and watching the run from anywhere.
    pub fn handle(&self) -> Handle {
        self.handle.clone()
    }
}
