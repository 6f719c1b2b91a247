//! `Executor`: its settings, and the four ways to run it.

use std::time::Duration;

use futures_util::stream::{FuturesUnordered, TryStreamExt};

use super::batches;
use super::handle::Handle;
use super::launch::{self, RunKind, unless_stopped};
use super::ports::{Forwarder, Ports, Senders};
use super::reactor::{self, AsyncSocket};
use super::worker::Worker;
use crate::error::Result;
use crate::port::Port;
use crate::socket::{Direction, Duplex, Receives, Socket};
use crate::umem::{Batch, Framing};
use crate::wait::DEFAULT_DELAY;

/// How a worker waits for packets.
#[derive(Clone, Copy, Debug, Default, Eq, Hash, PartialEq)]
#[non_exhaustive]
pub enum Wait {
    /// Reads the rings in a loop with no system call, while the kernel works on another core. The
    /// highest rate, for two cores a queue. The worker is [placed](crate::placement) beside its interrupt.
    Spin,
    /// Runs the driver's receive loop on the worker's own core, so that one core does it all. Needs
    /// `CAP_NET_ADMIN` and a driver that has it;
    /// [`Handle::is_busy_polling`](super::Handle::is_busy_polling) tells. Otherwise it spins.
    BusyPoll,
    /// Spins, while a kernel thread runs the driver's receive loop without pause on another core, so that
    /// no interrupt or system call delays a packet. Needs Linux 6.19 and root;
    /// [`Handle::is_busy_polling`](super::Handle::is_busy_polling) tells. Otherwise it just spins.
    ThreadedBusyPoll,
    /// Blocks in the kernel. An idle worker costs nothing, and each burst pays for a wake-up.
    Sleep,
    /// Spins for 50 µs after the last packet, and then sleeps.
    Adaptive,
    /// Lets packets wait for up to [a delay](super::Executor::coalesce), so that one wake-up serves
    /// many; see [`Socket::coalesce`](crate::Socket::coalesce). The least CPU for each packet.
    #[default]
    Coalesce,
}

/// Settings for a set of workers, and the calls that run them.
///
/// Each call returns when the work is done or [stopped](Handle::stop). An error or a panic in one
/// worker stops the others and reaches the caller. To count packets, take the port's
/// [counters](crate::Port::counters) before the run.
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
    /// `None` for the default of the way to wait.
    pub(super) deferral_timeout: Option<Duration>,
    pub(super) handle: Handle,
}

impl Default for Executor {
    fn default() -> Self {
        Self {
            wait: Wait::default(),
            delay: DEFAULT_DELAY,
            cores: None,
            batch_size: 64,
            drain: Duration::from_secs(1),
            defer_interrupts: false,
            deferral_timeout: None,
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
    /// By default each worker is [placed by its queue's interrupt](crate::placement), on a core that this
    /// thread may use. To have a port's memory follow your choice, give it to
    /// [`PortBuilder::cores`](crate::PortBuilder::cores) instead.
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
    /// [`Wait::Coalesce`] the kernel does, from a [timer](Self::deferral_timeout), which adds to the delay.
    /// With any other way to wait this does nothing.
    ///
    /// It sets `napi_defer_hard_irqs` and `gro_flush_timeout`: for the sockets' own queues from Linux 6.13,
    /// and otherwise for the whole interface. That needs root. They are restored when the run ends. If the
    /// process is killed, [the journal](crate::manual::tool::tune#the-journal) has the earlier values, and
    /// the next port on the interface restores them.
    pub fn defer_interrupts(mut self, on: bool) -> Self {
        self.defer_interrupts = on;
        self
    }

    /// Switches [`defer_interrupts`](Self::defer_interrupts) on, with the time after which the kernel polls
    /// the driver, from 1 µs to 100 ms. The default is 20 µs, and with [`Wait::BusyPoll`] 200 µs.
    pub fn deferral_timeout(mut self, timeout: Duration) -> Self {
        self.deferral_timeout = Some(timeout);
        self.defer_interrupts(true)
    }

    /// A handle for stopping and watching the run from anywhere.
    pub fn handle(&self) -> Handle {
        self.handle.clone()
    }

    /// Calls a handler with each batch that `sockets` receive, until stopped.
    ///
    /// `make_handler` is called once on each worker's own thread, so what the handler captures is
    /// that worker's state. Packets that it leaves in the batch are dropped. If it blocks in a call
    /// on the socket, a stop ends that call after the [drain](Self::drain) time.
    ///
    /// # Errors
    ///
    /// The first error of a handler or a socket, among them
    /// [`DeviceGone`](crate::ErrorKind::DeviceGone) within a second; or
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) for no sockets, or a core that cannot be
    /// used.
    ///
    /// # Examples
    ///
    /// ```
    /// use xskit::{Socket, SocketOptions, Umem, executor::Executor, testing::MemoryKernel};
    ///
    /// // A `Port` goes where this has one socket on in-memory rings.
    /// let umem = Umem::builder().frames(64).build()?;
    /// let (mut kernel, queues) = MemoryKernel::new(&umem, &SocketOptions::new())?;
    /// kernel.deliver(b"one");
    /// kernel.deliver(b"two");
    ///
    /// let socket = Socket::new(queues)?;
    /// let counters = socket.info().counters();
    /// let executor = Executor::new();
    /// let handle = &executor.handle();
    /// executor.run([socket], |_worker| {
    ///     // Each worker has its own count.
    ///     let mut packets = 0;
    ///     move |batch, _socket| {
    ///         packets += batch.len();
    ///         if packets == 2 {
    ///             handle.stop();
    ///         }
    ///         Ok(())
    ///     }
    /// })?;
    /// assert_eq!(counters.read().rx_packets, 2);
    /// # Ok::<(), xskit::Error>(())
    /// ```
    pub fn run<D: Receives, F: Framing, H>(
        self,
        sockets: impl IntoIterator<Item = Socket<D, F>>,
        make_handler: impl Fn(&Worker) -> H + Sync,
    ) -> Result<()>
    where
        H: FnMut(&mut Batch<F>, &mut Socket<D, F>) -> Result<()>,
    {
        launch::on_workers(&self, sockets, RunKind::Batches, |context, sockets| {
            batches::serve(&context, sockets, &mut make_handler(&context.worker))
        })
    }

    /// Like [`run`](Self::run), for a forwarder: the handler can send on each of `ports`, which are numbered
    /// from 0 in the order given.
    ///
    /// The ports may differ in their numbers of queues. Packets pass between ports that
    /// [share a UMEM](crate::PortBuilder::shared_umem) without being copied. The run ends when any of its ports
    /// is [taken over](crate::PortBuilder::replaceable).
    ///
    /// # Errors
    ///
    /// As for [`run`](Self::run).
    ///
    /// # Examples
    ///
    /// ```no_run
    /// use xskit::{Filter, Port, executor::Executor};
    ///
    /// let left = Port::builder("eth1", Filter::all()).open()?;
    /// let right = Port::builder("eth2", Filter::all()).open()?;
    /// Executor::new().run_ports([left, right], |_worker| {
    ///     |batch, ports| {
    ///         let other = 1 - ports.arrival();
    ///         ports.send_all(other, batch)
    ///     }
    /// })?;
    /// # Ok::<(), xskit::Error>(())
    /// ```
    pub fn run_ports<F: Framing, H>(
        self,
        ports: impl IntoIterator<Item = Port<Duplex, F>>,
        make_handler: impl Fn(&Worker) -> H + Sync,
    ) -> Result<()>
    where
        H: FnMut(&mut Batch<F>, &mut Ports<'_, F>) -> Result<()>,
    {
        let (receivers, senders) = Senders::split_off(ports, self.batch_size);
        let result = launch::on_workers(&self, receivers, RunKind::Batches, |context, sockets| {
            let handler = make_handler(&context.worker);
            let mut forwarder = Forwarder::new(&context, &senders, &sockets, handler);
            let served = batches::serve(&context, sockets, &mut forwarder);
            forwarder.finish_sending(self.drain);
            served
        });
        senders.close();
        result
    }

    /// Runs one future for each socket on the workers, until all have finished. The futures need not
    /// be `Send`, and can use [`spawn_local`](super::spawn_local) and [`sleep`](super::sleep).
    ///
    /// After a stop, a receive fails with [`Stopped`](crate::ErrorKind::Stopped), which counts as
    /// finishing. Futures still running after the [drain](Self::drain) time are dropped.
    ///
    /// A socket that its future drops early finishes sending and closes, while the others go on. The
    /// packets of its queue then go to the kernel.
    ///
    /// # Errors
    ///
    /// The first error of a future, or as for [`run`](Self::run).
    ///
    /// # Examples
    ///
    /// ```no_run
    /// use xskit::{Filter, Port, executor::Executor};
    ///
    /// let port = Port::builder("eth0", Filter::udp_port(7777)).open()?;
    /// Executor::new().run_async(port, async |mut socket| {
    ///     loop {
    ///         let frame = socket.recv_one().await?;
    ///         println!("{} bytes on queue {}", frame.len(), socket.info().queue());
    ///     }
    /// })?;
    /// # Ok::<(), xskit::Error>(())
    /// ```
    pub fn run_async<D: Direction, F: Framing>(
        self,
        sockets: impl IntoIterator<Item = Socket<D, F>>,
        serve: impl AsyncFn(AsyncSocket<D, F>) -> Result<()> + Sync,
    ) -> Result<()> {
        launch::on_workers(&self, sockets, RunKind::Futures, |context, sockets| {
            let serve_one = async |socket| {
                let socket = AsyncSocket::new(socket)?;
                let result = serve(socket).await;
                self.handle.0.wake_supervisor();
                unless_stopped(result)
            };
            // Unordered, so that an error ends the run while the earlier sockets' futures still go on.
            let futures: FuturesUnordered<_> = sockets.into_iter().map(&serve_one).collect();
            reactor::block_on(context, futures.try_collect())?
        })
    }

    /// Runs `future` on the calling thread, which is not pinned, and returns its output. Inside,
    /// [`AsyncSocket::new`], [`spawn_local`](super::spawn_local) and [`sleep`](super::sleep) work.
    ///
    /// ```
    /// use std::time::Duration;
    /// use xskit::executor::{Executor, sleep, spawn_local};
    ///
    /// let answer = Executor::new().block_on(async {
    ///     spawn_local(async { sleep(Duration::from_millis(1)).await; 42 }).await
    /// })?;
    /// assert_eq!(answer, 42);
    /// # Ok::<(), xskit::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`Stopped`](crate::ErrorKind::Stopped) if the future outlasts a stop by the
    /// [drain](Self::drain) time.
    pub fn block_on<T>(self, future: impl Future<Output = T>) -> Result<T> {
        launch::on_this_thread(&self, |context| reactor::block_on(context, future))
    }
}
