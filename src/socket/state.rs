//! The `Socket` type: the queues that it holds, and making, splitting and joining one.

use std::marker::PhantomData;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::thread;
use std::time::{Duration, Instant};

use super::direction::{Direction, Duplex, RecvOnly, SendOnly};
use super::port_resources::PortResources;
use super::refill::Refill;
use super::shareable::Shareable;
use super::waiting::WaitState;
use crate::bind::{self, Directions, SocketOptions};
use crate::error::{Error, Result};
use crate::placement::Work;
use crate::queue::{CompQueue, FillQueue, Queues, RxQueue, SocketInfo, SocketQueues, TxQueue};
use crate::umem::{Batch, Framing, SingleBuffer, Umem};
use crate::wait::{Coalescer, DEFAULT_DELAY};

/// An AF_XDP socket that refills, reaps and kicks by itself.
///
/// Most programs get theirs from a [`Port`](crate::Port). Methods that start with `try_` never
/// block; the others wait, for ever or for the given time. `D` says whether the socket receives,
/// sends or does both.
///
/// A socket serves one queue of a NIC, so this gives each a thread:
///
/// ```no_run
/// use xskit::{Filter, Port, Socket, packet::udp};
///
/// fn echo(mut socket: Socket) -> xskit::Result<()> {
///     let mut batch = socket.batch(64);
///     loop {
///         socket.recv(&mut batch)?;
///         batch.retain_mut(|packet| udp::reflect(packet).is_ok());
///         socket.send_all(&mut batch)?;
///     }
/// }
///
/// let port = Port::builder("eth0", Filter::udp_port(7777)).open()?;
/// std::thread::scope(|scope| {
///     for socket in port {
///         scope.spawn(|| echo(socket).unwrap_or_else(|error| eprintln!("{error}")));
///     }
/// });
/// # Ok::<(), xskit::Error>(())
/// ```
///
/// Dropping a socket blocks for some milliseconds, while the kernel closes it. Its unread packets
/// return to the pool at once. The frames in its fill and TX rings return at the UMEM's next bind or
/// [census](crate::Umem::census), once the kernel has let go of them. [Flush](Self::flush) first, since
/// what is still in the TX ring may never be sent.
//
// There is no `Drop`; the fields do the work, in this order:
// 1. `RxQueue` frees the unread packets. If other sockets share the fill ring, it first takes the socket
//    out of its XSKMAPs. A lone socket is taken out by the kernel, in step 5.
// 2. `Refill` tops up the fill ring, if other sockets still use it.
// 3. `TxQueue` leaves its unsent packets to the kicks of those sockets.
// 4. With `SocketInfo`, a socket that joined closes, unless it has unsent packets.
// 5. With the last socket goes the `DeviceQueue`. Its first socket closes only now, and its `Account` notes
//    which frames the kernel still has.
// 6. With the last socket of a port go the `PortResources`, which detaches the program.
#[derive(Debug)]
pub struct Socket<D: Direction = Duplex, F: Framing = SingleBuffer> {
    /// Carries the packet of a one-packet call, and is empty between calls. It is dropped first, so
    /// that a closing device queue can tell whether anyone else still has the UMEM.
    pub(super) single: Option<Batch<F>>,
    /// Present if `D` receives.
    pub(super) inbound: Option<Inbound<F>>,
    /// Present if `D` sends.
    pub(super) tx: Option<TxQueue<F>>,
    pub(super) completions: Shareable<CompQueue<F>>,
    pub(super) waits: WaitState,
    pub(crate) info: Arc<SocketInfo>,
    /// Whether the last batch came from `alloc`, so that the next will want its completions.
    pub(super) allocated_since_send: bool,
    /// Present if the socket is one of a port's.
    pub(super) port_resources: Option<Arc<PortResources>>,
    direction: PhantomData<D>,
}

/// The receiving side of a socket.
#[derive(Debug)]
pub(super) struct Inbound<F: Framing> {
    /// Dropped before `refill`, which then replaces the frames of the unread packets too.
    pub(super) rx: RxQueue<F>,
    pub(super) refill: Refill<F>,
    /// Counts receives that found nothing. Each time that it wraps around, the socket asks whether
    /// its device still exists, so that even a program that never sleeps learns of a deletion.
    pub(super) empty_polls: u16,
}

impl<F: Framing> Inbound<F> {
    fn new(fill: FillQueue<F>, rx: RxQueue<F>) -> Result<Self> {
        check_same_socket(&fill.info, &rx.info)?;
        Ok(Self { rx, refill: Refill::new(fill), empty_polls: 0 })
    }
}

fn check_same_socket(one: &SocketInfo, other: &SocketInfo) -> Result<()> {
    one.region.check_process()?;
    if std::ptr::eq(one, other) {
        return Ok(());
    }
    let reason = "the queues come from different binds";
    let remedy = "pass the queues of one bind";
    Err(one.locate(Error::invalid("make a Socket", reason, remedy)))
}

impl<F: Framing> Socket<Duplex, F> {
    /// Takes charge of the queues from [`Binding::rx_tx`](crate::Binding::rx_tx).
    ///
    /// # Errors
    ///
    /// [`ErrorKind::InvalidInput`](crate::ErrorKind::InvalidInput) if they are not of one socket.
    pub fn new((fill, comp, rx, tx): Queues<F>) -> Result<Self> {
        check_same_socket(&rx.info, &tx.info)?;
        check_same_socket(&rx.info, &comp.info)?;
        let info = Arc::clone(&rx.info);
        Ok(Self::assemble(Some(Inbound::new(fill, rx)?), Some(tx), Shareable::Own(comp), info))
    }

    /// Splits the socket, so that one thread can receive while another sends.
    ///
    /// The halves share the completion queue through a lock that each tries once for a batch, and
    /// that neither ever waits for.
    ///
    /// ```
    /// # use xskit::{Socket, SocketOptions, Umem, testing::MemoryKernel};
    /// # let umem = Umem::builder().frames(64).build()?;
    /// # let (mut kernel, queues) = MemoryKernel::new(&umem, &SocketOptions::new())?;
    /// # let mut socket = Socket::new(queues)?;
    /// # kernel.deliver(b"ping");
    /// let (mut receiver, mut sender) = socket.split();
    /// let frame = receiver.recv_one()?;
    /// std::thread::spawn(move || sender.send_one(&frame)).join().unwrap()?;
    /// # Ok::<(), xskit::Error>(())
    /// ```
    pub fn split(mut self) -> (Socket<RecvOnly, F>, Socket<SendOnly, F>) {
        // Both halves can reap, or an idle sender would keep frames that the receiver needs.
        let completions = self.completions.share();
        let mut receiver =
            Socket::assemble(self.inbound, None, completions, Arc::clone(&self.info));
        let mut sender = Socket::assemble(None, self.tx, self.completions, self.info);
        sender.waits.set = Arc::clone(&self.waits.set);
        receiver.waits.set = self.waits.set;
        receiver.waits.coalescer = self.waits.coalescer;
        receiver.port_resources.clone_from(&self.port_resources);
        sender.port_resources = self.port_resources;
        (receiver, sender)
    }
}

impl<F: Framing> Socket<RecvOnly, F> {
    /// Takes charge of the queues from [`Binding::rx`](crate::Binding::rx).
    ///
    /// # Errors
    ///
    /// [`ErrorKind::InvalidInput`](crate::ErrorKind::InvalidInput) if they are not of one socket.
    pub fn receiver((fill, rx): (FillQueue<F>, RxQueue<F>)) -> Result<Self> {
        let info = Arc::clone(&rx.info);
        Ok(Self::assemble(Some(Inbound::new(fill, rx)?), None, Shareable::None, info))
    }
}

impl<F: Framing> Socket<SendOnly, F> {
    /// Takes charge of the queues from [`Binding::tx`](crate::Binding::tx).
    ///
    /// # Errors
    ///
    /// [`ErrorKind::InvalidInput`](crate::ErrorKind::InvalidInput) if they are not of one socket.
    pub fn sender((comp, tx): (CompQueue<F>, TxQueue<F>)) -> Result<Self> {
        check_same_socket(&comp.info, &tx.info)?;
        let info = Arc::clone(&tx.info);
        Ok(Self::assemble(None, Some(tx), Shareable::Own(comp), info))
    }
}

impl<D: Direction, F: Framing> Socket<D, F> {
    fn assemble(
        inbound: Option<Inbound<F>>,
        tx: Option<TxQueue<F>>,
        completions: Shareable<CompQueue<F>>,
        info: Arc<SocketInfo>,
    ) -> Self {
        let single = Some(Umem::from_region(Arc::clone(&info.region)).batch_for_one());
        let mut socket = Self {
            inbound,
            tx,
            completions,
            waits: WaitState::new(&info),
            info,
            allocated_since_send: false,
            single,
            port_resources: None,
            direction: PhantomData,
        };
        socket.coalesce(DEFAULT_DELAY);
        socket
    }

    /// Binds another socket like this one to the same device queue. Both then share the fill and
    /// completion queues through a lock that each tries once for a batch.
    ///
    /// A [`Port`](crate::PortBuilder::sockets_per_queue) does this for you, and spreads flows over
    /// them. Of `options`, the sizes of the RX and TX rings and those for sending apply.
    ///
    /// Either may be dropped first, also under traffic. Packets that one leaves in its TX ring are
    /// sent by the other's next calls.
    ///
    /// ```no_run
    /// use xskit::{Binding, Filter, Program, Socket, SocketOptions, Umem};
    ///
    /// // The NIC steers the port to one queue: `ethtool -N eth0 flow-type udp4 dst-port 7777 action 3`.
    /// let program = Program::builder(Filter::udp_port(7777)).sockets_per_queue(2).attach("eth0")?;
    /// let mut first = Socket::new(Binding::new("eth0", 3).rx_tx(&Umem::builder().build()?)?)?;
    /// let second = first.join(&SocketOptions::new())?;
    /// program.register_slot(&first, 0)?;
    /// program.register_slot(&second, 1)?;
    /// # Ok::<(), xskit::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// As for [`Binding::rx_tx`](crate::Binding::rx_tx).
    pub fn join(&mut self, options: &SocketOptions) -> Result<Self> {
        let directions = match (&self.inbound, &self.tx) {
            (Some(_), Some(_)) => Directions::Both,
            (Some(_), None) => Directions::Rx,
            (None, _) => Directions::Tx,
        };
        let SocketQueues { info, rx, tx, .. } = bind::join(&self.info, options, directions)?;
        let mut inbound = None;
        if let Some(own) = &mut self.inbound
            && let Some(rx) = rx
        {
            inbound = Some(Inbound { rx, refill: own.refill.share(), empty_polls: 0 });
        }
        let mut joined = Self::assemble(inbound, tx, self.completions.share(), info);
        if let Some(port_resources) = &self.port_resources {
            joined.hold(Arc::clone(port_resources));
        }
        Ok(joined)
    }

    /// Lets packets wait for up to `delay` before a receiving call wakes, so that one wake-up serves
    /// many. It holds for the blocking calls, and for a tokio socket made of this one afterwards. The
    /// executor sets [its own](crate::executor::Executor::coalesce). The default is 200 µs. Less than
    /// 50 µs switches it off, and more than 100 ms counts as that.
    ///
    /// | Packets lately came | A call that finds none |
    /// |---|---|
    /// | less than twice in `delay` | sleeps until the next comes, which adds no delay |
    /// | more often | sleeps for `delay`, or until a quarter of the RX ring should be full |
    /// | so fast that this takes under 50 µs | does not sleep |
    ///
    /// Clients that wait for their answers are seldom held up, since the socket stays awake if sleeping
    /// halves the rate. A sudden burst is not foreseen, so give the [RX ring](SocketOptions::rx_ring) room
    /// for what can come in `delay`.
    ///
    /// ```
    /// # use xskit::{Socket, SocketOptions, Umem, testing::MemoryKernel};
    /// # let umem = Umem::builder().frames(64).build()?;
    /// # let (mut kernel, queues) = MemoryKernel::new(&umem, &SocketOptions::new())?;
    /// # let mut socket = Socket::new(queues)?;
    /// # kernel.deliver(b"ping");
    /// socket.coalesce(std::time::Duration::from_micros(500));
    /// let mut batch = socket.batch(256);
    /// socket.recv(&mut batch)?;
    /// # Ok::<(), xskit::Error>(())
    /// ```
    pub fn coalesce(&mut self, delay: Duration) {
        if self.receives() {
            let room = self.info.rx_room();
            let position = self.info.rx_position();
            self.waits.coalescer = Coalescer::new(delay, room, position, Instant::now());
        }
    }

    pub(super) fn coalescing_delay(&self) -> Duration {
        self.waits.coalescer.as_ref().map_or(Duration::ZERO, Coalescer::delay)
    }

    pub(crate) fn hold(&mut self, port_resources: Arc<PortResources>) {
        port_resources.add(&self.info);
        self.port_resources = Some(port_resources);
    }

    /// Has blocking calls fail with [`ErrorKind::Stopped`](crate::ErrorKind::Stopped) once `flag`
    /// is set.
    pub(crate) fn abort_on(&mut self, flag: Arc<AtomicBool>) {
        self.waits.abort = Some(flag);
    }

    pub(crate) fn port_resources(&self) -> Option<Arc<PortResources>> {
        self.port_resources.clone()
    }

    pub(crate) fn receives(&self) -> bool {
        self.inbound.is_some()
    }

    /// What its worker does, unless that busy-polls.
    pub(crate) fn work(&self) -> Work {
        if self.receives() { Work::Receive } else { Work::Send }
    }

    /// The socket's packet memory.
    pub fn umem(&self) -> Umem<F> {
        Umem::from_region(Arc::clone(&self.info.region))
    }

    /// An empty batch for this socket; see [`Umem::batch`].
    pub fn batch(&self, capacity: usize) -> Batch<F> {
        self.umem().batch(capacity)
    }

    /// Facts and counters of the socket.
    pub fn info(&self) -> &SocketInfo {
        &self.info
    }
}

impl<D: Direction, F: Framing> AsRef<SocketInfo> for Socket<D, F> {
    fn as_ref(&self) -> &SocketInfo {
        &self.info
    }
}

impl<D: Direction, F: Framing> AsFd for Socket<D, F> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.info.as_fd()
    }
}

/// Drops each socket on a thread of its own. A close waits for an RCU grace period, and closes that
/// overlap share one.
pub(crate) fn close_together<T: Send>(mut sockets: Vec<T>) {
    let last = sockets.pop();
    thread::scope(|scope| {
        for socket in sockets {
            // If no thread can be had, the closure is dropped here, and the socket with it.
            let _ = thread::Builder::new().spawn_scoped(scope, || drop(socket));
        }
        drop(last);
    });
}
