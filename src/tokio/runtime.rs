//! The back end that waits through tokio.

use std::io;
use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use ::tokio::io::unix::AsyncFd;
use ::tokio::runtime::Handle;
use ::tokio::task::coop;
use ::tokio::time::{self, Sleep};

use super::watched_fd::{EpollSet, WatchedFd};
use crate::error::{Error, Result};
use crate::wait::{Backend, Budget, Nap, Role, Runtime, Until, WaitSet, yield_to_others};

const OPERATION: &str = "use a socket with tokio";

/// A batch this large means that packets come faster than the task wakes.
const BUSY_BATCH: usize = 4;
/// How long a busy socket keeps yielding before it sleeps. Under load a wake-up costs the kernel more
/// than that.
const LINGER: Duration = Duration::from_micros(20);
/// A busy socket leaves its epoll set only after this many packets, since coming back takes a lock that
/// the whole machine shares.
const LONG_RUN: usize = 256;

/// The [`Runtime`] of a socket that tokio wakes.
//
// An `AsyncSocket` is bound to one runtime for good, and uses its timers. A UDP socket registers with whichever
// runtime first polls it, and with the next once that has shut down; it needs no timers of tokio's.
#[derive(Debug, Default)]
pub struct Tokio {
    /// The set that `sockets` was made for.
    set: Weak<WaitSet>,
    /// Readable for a packet, and if it is an `EpollSet` for its fine timer too.
    sockets: Option<AsyncFd<WatchedFd>>,
    others: Option<AsyncFd<WatchedFd>>,
    /// Present once it is bound to a runtime for good.
    timer: Option<CoarseTimer>,
    linger: Linger,
}

fn failed(error: io::Error) -> Error {
    Error::io(OPERATION, &error)
}

fn check_in_runtime() -> Result<()> {
    if Handle::try_current().is_ok() {
        return Ok(());
    }
    let remedy = "call this from a task, or after `Runtime::enter`";
    Err(Error::invalid(OPERATION, "this thread is in no tokio runtime", remedy))
}

/// Ready if the descriptor has had an event. An error means that its runtime has shut down.
fn poll_event(descriptor: &AsyncFd<WatchedFd>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
    let mut readiness = ready!(descriptor.poll_read_ready(cx))?;
    // It is cleared before the source looks again, so whatever comes later makes a new edge.
    readiness.clear_ready();
    Poll::Ready(Ok(()))
}

impl Tokio {
    fn is_bound_to_runtime(&self) -> bool {
        self.timer.is_some()
    }

    /// Ready after an event on the set's other descriptors.
    fn poll_others(&mut self, cx: &mut Context<'_>, set: &WaitSet) -> Poll<Result<()>> {
        let Some(others) = set.others() else { return Poll::Pending };
        let registered = match &self.others {
            Some(registered) => registered,
            None => {
                check_in_runtime()?;
                let copy = others.try_clone_to_owned().map_err(failed)?;
                self.others.insert(WatchedFd::Others(copy).register().map_err(failed)?)
            }
        };
        if ready!(poll_event(registered, cx)).is_err() {
            self.others = None;
        }
        set.note_event();
        Poll::Ready(Ok(()))
    }

    /// Ready after an event on the sockets or the fine timer.
    fn poll_sockets(&mut self, cx: &mut Context<'_>, set: &Arc<WaitSet>) -> Poll<Result<()>> {
        if self.set.as_ptr() != Arc::as_ptr(set) {
            self.set = Arc::downgrade(set);
            self.sockets = None;
        }
        let registered = match &self.sockets {
            Some(registered) => registered,
            None => {
                check_in_runtime()?;
                let epoll_set = EpollSet::new().map_err(failed)?;
                self.sockets.insert(WatchedFd::EpollSet(epoll_set).register().map_err(failed)?)
            }
        };
        if let Err(error) = ready!(poll_event(registered, cx)) {
            if self.is_bound_to_runtime() {
                let remedy = "take the socket to a running one with `into_inner`";
                return Poll::Ready(Err(Error::invalid(OPERATION, error.to_string(), remedy)));
            }
            self.sockets = None;
        }
        self.linger.since_event = 0;
        Poll::Ready(Ok(()))
    }

    /// Chooses what makes the next event: packets, the fine timer, both or neither.
    fn arm(&mut self, set: &WaitSet, wants_packets: bool, time: Option<Duration>) -> Result<()> {
        let Some(registered) = &mut self.sockets else { return Ok(()) };
        let WatchedFd::EpollSet(epoll_set) = registered.get_mut() else { return Ok(()) };
        let mut armed = epoll_set.watch(&set.sockets, wants_packets);
        if armed.is_ok()
            && let Some(time) = time
        {
            armed = epoll_set.fire_within(time);
        }
        if armed.is_err() {
            // It may hold only some of the sockets, so the next wait makes a new one.
            self.sockets = None;
        }
        armed.map_err(failed)
    }
}

impl Runtime for Tokio {}

impl Backend for Tokio {
    /// | `until` | An `AsyncSocket` waits on | A UDP socket waits on |
    /// |---|---|---|
    /// | `Packet` | its socket, and tokio's timer | its sockets, the others, and the fine timer |
    /// | `Nap` | the fine timer | the others, and the fine timer |
    /// | `Retry` | tokio's timer | the fine timer |
    fn poll_wait(
        &mut self,
        cx: &mut Context<'_>,
        set: &Arc<WaitSet>,
        until: Until,
    ) -> Poll<Result<()>> {
        if self.poll_others(cx, set)?.is_ready() {
            return Poll::Ready(Ok(()));
        }
        if self.linger.goes_on(until) {
            if self.linger.since_event >= LONG_RUN {
                self.arm(set, false, None)?;
            }
            return yield_to_others(cx);
        }

        // The fine timer has no slack to allow for.
        let time = if let Until::Nap(Nap::For(time)) = until { Some(time) } else { until.limit() };
        // tokio's timers cost no system call, so they serve wherever a millisecond does not matter.
        let is_coarse = self.is_bound_to_runtime() && !matches!(until, Until::Nap(_));
        let needs_only_timer = is_coarse && !until.wants_packets();
        if !needs_only_timer {
            if self.poll_sockets(cx, set)?.is_ready() {
                return Poll::Ready(Ok(()));
            }
            // Adding a socket that is already readable raises an event, so arming last loses none.
            let fine_time = time.filter(|time| !is_coarse && !time.is_zero());
            self.arm(set, until.wants_packets(), fine_time)?;
        }
        match (time, &mut self.timer) {
            (Some(Duration::ZERO), _) => yield_to_others(cx),
            (Some(time), Some(timer)) if is_coarse => timer.poll(cx, time).map(Ok),
            _ => Poll::Pending,
        }
    }

    fn bind_to_runtime(&mut self, set: &Arc<WaitSet>, role: Role) -> Result<()> {
        check_in_runtime()?;
        self.timer = Some(CoarseTimer::new());
        let socket = &set.sockets[0];
        let descriptor = match role {
            Role::Sender => return Ok(()),
            // An epoll set takes two descriptors, and hundreds of sockets may have joined one queue.
            Role::Receiver if !socket.is_first() => WatchedFd::Socket(Arc::clone(socket)),
            Role::Receiver | Role::CoalescingReceiver => {
                WatchedFd::EpollSet(EpollSet::new().map_err(failed)?)
            }
        };
        self.sockets = Some(descriptor.register().map_err(failed)?);
        self.set = Arc::downgrade(set);
        Ok(())
    }

    #[inline]
    fn note_received(&mut self, packets: usize) {
        self.linger.note_received(packets);
    }

    /// tokio keeps a budget for each task.
    #[inline(always)]
    fn in_turn<T>(
        _: &Budget,
        cx: &mut Context<'_>,
        call: impl FnOnce(&mut Context<'_>) -> Poll<T>,
    ) -> Poll<T> {
        let budget = ready!(coop::poll_proceed(cx));
        let output = ready!(call(cx));
        budget.made_progress();
        Poll::Ready(output)
    }
}

/// Keeps a busy socket's task awake for a moment after its RX ring runs empty.
#[derive(Debug, Default)]
struct Linger {
    /// Set by a batch of [`BUSY_BATCH`], and cleared once the RX ring has been empty for [`LINGER`].
    is_busy: bool,
    /// When a busy socket first found its RX ring empty. By the real clock, since tokio's can be paused.
    empty_since: Option<Instant>,
    /// Packets received since tokio last reported an event.
    since_event: usize,
}

impl Linger {
    #[inline]
    fn note_received(&mut self, packets: usize) {
        if packets >= BUSY_BATCH {
            self.is_busy = true;
        }
        self.empty_since = None;
        self.since_event = self.since_event.saturating_add(packets);
    }

    /// Whether to yield in place of a wait. A source that naps makes that choice itself.
    fn goes_on(&mut self, until: Until) -> bool {
        if self.is_busy {
            let empty_since = self.empty_since.get_or_insert_with(Instant::now);
            self.is_busy = until.wants_packets() && empty_since.elapsed() < LINGER;
        }
        self.is_busy
    }
}

/// One of tokio's timers, which count in milliseconds.
#[derive(Debug)]
struct CoarseTimer {
    sleep: Pin<Box<Sleep>>,
    /// Whether the last poll of `sleep` was pending, so that its deadline still counts.
    is_set: bool,
}

impl CoarseTimer {
    fn new() -> Self {
        Self { sleep: Box::pin(time::sleep(Duration::ZERO)), is_set: false }
    }

    /// Ready at the latest `limit` from now. A timer that is set for sooner stays as it is, so that a
    /// socket with steady traffic seldom moves it.
    fn poll(&mut self, cx: &mut Context<'_>, limit: Duration) -> Poll<()> {
        let deadline = time::Instant::now() + limit;
        if !self.is_set || deadline < self.sleep.deadline() {
            self.sleep.as_mut().reset(deadline);
        }
        let poll = self.sleep.as_mut().poll(cx);
        self.is_set = poll.is_pending();
        poll
    }
}
