//! Sockets for tokio. Needs the `tokio` feature.
//!
//! ```no_run
//! use xskit::{Device, Filter, Port, packet::udp, tokio::AsyncSocket};
//!
//! # async fn serve() -> xskit::Result<()> {
//! let mut tasks = tokio::task::JoinSet::<xskit::Result<()>>::new();
//! let filter = Filter::udp_to(Device::query("eth0")?.addresses()?, 7777);
//! for socket in Port::builder("eth0", filter).open()? {
//!     let mut socket = AsyncSocket::new(socket)?;
//!     tasks.spawn(async move {
//!         let mut batch = socket.batch(64);
//!         loop {
//!             socket.recv(&mut batch).await?;
//!             batch.retain_mut(|packet| udp::reflect(packet).is_ok());
//!             socket.send_all(&mut batch).await?;
//!         }
//!     });
//! }
//! while let Some(ended) = tasks.join_next().await {
//!     ended.expect("a task panicked")?;
//! }
//! # Ok(()) }
//! ```

mod gate;
pub(crate) mod lazy;
mod register;

use std::pin::Pin;
use std::slice;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use ::tokio::io::unix::AsyncFd;
use ::tokio::runtime::Handle;
use ::tokio::task::coop;
use ::tokio::time::{Instant, Sleep, sleep};

use self::gate::Gate;
use self::register::{Descriptor, OPERATION, current_runtime};
use crate::async_socket::{Driver, Napping, Registration, Runtime, Side, Until};
use crate::error::{Error, Result};
use crate::queue::SocketInfo;
use crate::socket::{Duplex, Nap};
use crate::umem::SingleBuffer;

/// A batch this large means that packets come faster than the task wakes.
const BUSY_BATCH: usize = 4;
/// How long a busy socket keeps yielding before it sleeps. Under load a wake-up costs the kernel
/// more than that.
const LINGER: Duration = Duration::from_micros(20);
/// A busy socket leaves its gate only after this many packets, since coming back takes a lock that the
/// whole machine shares.
const LONG_RUN: usize = 256;

/// An [`AsyncSocket`](crate::AsyncSocket) that tokio wakes. It is `Send + 'static`, works on both
/// runtime flavours, and keeps to tokio's cooperative budget.
///
/// # Examples
///
/// The [module's example](self) serves a whole interface. This one receives with a time limit, on
/// in-memory rings:
///
/// ```
/// use std::time::Duration;
/// use tokio::time::timeout;
/// use xskit::{Socket, SocketOptions, Umem, testing::MemoryKernel, tokio::AsyncSocket};
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> xskit::Result<()> {
/// let umem = Umem::builder().frames(64).build()?;
/// let (mut kernel, queues) = MemoryKernel::new(&umem, &SocketOptions::new())?;
/// let mut socket = AsyncSocket::new(Socket::new(queues)?)?;
///
/// assert!(timeout(Duration::from_millis(1), socket.recv_one()).await.is_err());
/// kernel.deliver(b"late");
/// assert_eq!(&socket.recv_one().await?[..], b"late");
/// # Ok(()) }
/// ```
pub type AsyncSocket<D = Duplex, F = SingleBuffer> = crate::async_socket::AsyncSocket<Tokio, D, F>;

/// The [`Runtime`] of a tokio socket.
#[derive(Debug)]
pub struct Tokio {
    /// Registered for reading only, and `None` if the socket only sends. Writability is of no use:
    /// the kernel reports it whenever the TX ring is half empty, whether packets are leaving or
    /// not.
    async_fd: Option<AsyncFd<Descriptor>>,
    socket: Arc<SocketInfo>,
    /// By [`Side`].
    timers: [Timer; 2],
    runtime: Handle,
    /// Set by a batch of [`BUSY_BATCH`], and cleared once the RX ring has been empty for [`LINGER`].
    is_busy: bool,
    /// When a busy socket first found its RX ring empty. By the real clock, since tokio's can be
    /// paused.
    empty_since: Option<std::time::Instant>,
    /// Packets received since tokio last reported an event.
    since_event: usize,
}

#[derive(Debug)]
struct Timer {
    sleep: Pin<Box<Sleep>>,
    /// Whether the last poll of `sleep` was pending, so that its deadline still counts.
    is_set: bool,
}

impl Tokio {
    fn new(
        runtime: Handle,
        socket: Arc<SocketInfo>,
        async_fd: Option<AsyncFd<Descriptor>>,
    ) -> Self {
        let timers = {
            let _inside = runtime.enter();
            [(); 2].map(|()| Timer { sleep: Box::pin(sleep(Duration::ZERO)), is_set: false })
        };
        Self {
            async_fd,
            socket,
            timers,
            runtime,
            is_busy: false,
            empty_since: None,
            since_event: 0,
        }
    }

    fn watch(&mut self, until: Until) -> Result<()> {
        let Some(gate) = self.async_fd.as_mut().and_then(|it| it.get_mut().gate()) else {
            return Ok(());
        };
        let watched = gate.watch(slice::from_ref(&self.socket), until);
        watched.map_err(|errno| self.socket.locate(Error::os(OPERATION, errno)))
    }

    /// Yields to the other tasks, and comes back without an event.
    fn spin(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        if self.since_event >= LONG_RUN {
            self.watch(Until::Nap(Nap::Spin))?;
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    }

    /// Ready after an event on the gate. `until` says what is to cause one.
    fn poll_event(&mut self, cx: &mut Context<'_>, until: Until) -> Poll<Result<()>> {
        let Some(async_fd) = &mut self.async_fd else { return Poll::Pending };
        // Cleared before the caller looks at the ring again, so a later packet makes a new edge.
        let event = async_fd.poll_read_ready(cx).map_ok(|mut readiness| readiness.clear_ready());
        if event.is_pending() {
            self.watch(until)?;
            return Poll::Pending;
        }
        async_fd.get_mut().gate().into_iter().for_each(Gate::note_event);
        self.since_event = 0;
        event.map_err(|error| {
            let remedy = "take the socket to a running one with `into_inner`";
            self.socket.locate(Error::invalid(OPERATION, error.to_string(), remedy))
        })
    }
}

fn register_descriptor(info: &Arc<SocketInfo>, coalesces: bool) -> Result<AsyncFd<Descriptor>> {
    // A gate takes two descriptors, and a process may have hundreds of sockets that joined a queue.
    let gate = (coalesces || info.is_first()).then(Gate::new).transpose();
    let gate = gate.map_err(|errno| info.locate(Error::os(OPERATION, errno)))?;
    let descriptor = gate.map_or_else(|| Descriptor::Socket(Arc::clone(info)), Descriptor::Gate);
    descriptor.register().map_err(|error| info.locate(Error::io(OPERATION, &error)))
}

impl Runtime for Tokio {}

impl Driver for Tokio {
    fn register(&Registration { info, receives, coalesces }: &Registration<'_>) -> Result<Self> {
        info.region.check_process()?;
        let runtime = current_runtime().map_err(|error| info.locate(error))?;
        let async_fd = receives.then(|| register_descriptor(info, coalesces)).transpose()?;
        Ok(Self::new(runtime, Arc::clone(info), async_fd))
    }

    #[inline]
    fn poll_proceed(&mut self, cx: &mut Context<'_>, _: Side) -> Poll<Result<()>> {
        coop::poll_proceed(cx).map(|budget| {
            budget.made_progress();
            Ok(())
        })
    }

    fn poll_readable(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        self.is_busy = self.is_busy
            && self.empty_since.get_or_insert_with(std::time::Instant::now).elapsed() < LINGER;
        if self.is_busy { self.spin(cx) } else { self.poll_event(cx, Until::Packet(None)) }
    }

    fn poll_nap(&mut self, cx: &mut Context<'_>, Napping(nap): Napping) -> Poll<Result<()>> {
        // The socket now chooses when to spin.
        self.is_busy = false;
        match nap {
            Nap::For(_) => self.poll_event(cx, Until::Nap(nap)),
            Nap::Spin => self.spin(cx),
        }
    }

    fn delay(&self) -> Option<Duration> {
        None
    }

    fn poll_timer(&mut self, cx: &mut Context<'_>, side: Side, pause: Duration) -> Poll<()> {
        let timer = &mut self.timers[side as usize];
        let deadline = Instant::now() + pause;
        if !timer.is_set || deadline < timer.sleep.deadline() {
            timer.sleep.as_mut().reset(deadline);
        }
        let poll = timer.sleep.as_mut().poll(cx);
        timer.is_set = poll.is_pending();
        poll
    }

    #[inline]
    fn note_received(&mut self, packets: usize) {
        self.is_busy |= packets >= BUSY_BATCH;
        self.empty_since = None;
        self.since_event = self.since_event.saturating_add(packets);
    }

    fn for_sending_half(&self) -> Self {
        Self::new(self.runtime.clone(), Arc::clone(&self.socket), None)
    }
}
