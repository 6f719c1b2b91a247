//! The back end that waits through tokio.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use ::tokio::io::unix::AsyncFd;
use ::tokio::runtime::{Handle, Id};
use ::tokio::task::coop;
use ::tokio::time::{self, Sleep};

use super::watched_fd::{EpollSet, WatchedFd};
use crate::error::{Error, Result};
use crate::queue::SocketInfo;
use crate::sys::epoll::Epoll;
use crate::wait::{
    Backend, Budget, Descriptor, HEALTH_INTERVAL, Nap, Role, Runtime, Until, WaitSet,
    yield_to_others,
};

const OPERATION: &str = "use a socket with tokio";

/// A batch this large means that packets come faster than the task wakes.
const BUSY_BATCH: usize = 4;
/// How long a busy socket keeps yielding before it sleeps. Under load a wake-up costs the kernel more
/// than that.
const LINGER: Duration = Duration::from_micros(20);
/// A busy socket leaves its epoll set only after this many packets, since coming back takes a lock that
/// the whole machine shares.
const LONG_RUN: usize = 256;
/// A kernel socket that has not napped for this long gives its epoll set up, which takes two descriptors.
const NAPS_ARE_OVER: Duration = Duration::from_millis(100);

/// The [`Runtime`] of a socket that tokio wakes.
//
// An `AsyncSocket` is bound to one runtime for good, and uses its timers. A UDP socket's rings and its kernel
// socket move to whichever runtime polls them, and need no timers of tokio's.
#[derive(Debug, Default)]
pub struct Tokio {
    /// That of `epoll_set`, or else the one descriptor of the `WaitSet`. With the runtime that it is in.
    registered: Option<(AsyncFd<WatchedFd>, Id)>,
    epoll_set: Option<EpollSet>,
    /// When a kernel socket last napped, for as long as it has an epoll set.
    last_nap: Option<Instant>,
    /// Present once it is bound to a runtime for good.
    timer: Option<CoarseTimer>,
    linger: Linger,
}

fn failed(error: io::Error) -> Error {
    Error::io(OPERATION, &error)
}

fn no_runtime() -> Error {
    let remedy = "call this from a task, or after `Runtime::enter`";
    Error::invalid(OPERATION, "this thread is in no tokio runtime", remedy)
}

impl Tokio {
    /// For a set of AF_XDP sockets. It takes now every descriptor that its waits will need.
    #[cfg(feature = "udp")]
    pub(crate) fn for_rings() -> io::Result<Self> {
        Ok(Self { epoll_set: Some(EpollSet::new()?), ..Self::default() })
    }

    fn is_bound_to_runtime(&self) -> bool {
        self.timer.is_some()
    }

    /// Registers with the runtime of the caller, unless it is there already.
    fn register(&mut self, set: &WaitSet) -> Result<()> {
        let current = Handle::try_current().ok().map(|handle| handle.id());
        match (&self.registered, current) {
            (Some((_, known)), Some(current)) if *known != current => self.registered = None,
            (Some(_), _) => return Ok(()),
            (None, _) => {}
        }
        let runtime = current.ok_or_else(no_runtime)?;
        let descriptor: Arc<dyn Descriptor> = match (&self.epoll_set, &set.other) {
            (Some(epoll_set), _) => Arc::<Epoll>::clone(&epoll_set.epoll),
            (None, Some(other)) => Arc::clone(other),
            (None, None) => Arc::<SocketInfo>::clone(&set.sockets[0]),
        };
        self.registered = Some((WatchedFd(descriptor).register().map_err(failed)?, runtime));
        Ok(())
    }

    /// Ready after an event on the set or the fine timer.
    fn poll_event(&mut self, cx: &mut Context<'_>, set: &WaitSet) -> Poll<Result<()>> {
        if !self.is_bound_to_runtime() {
            self.register(set)?;
        }
        let Some((descriptor, _)) = &self.registered else { return Poll::Pending };
        match ready!(descriptor.poll_read_ready(cx)) {
            // It is cleared before the source looks again, so whatever comes later makes a new edge.
            Ok(mut readiness) => readiness.clear_ready(),
            Err(error) if self.is_bound_to_runtime() => {
                let remedy = "take the socket to a running one with `into_inner`";
                return Poll::Ready(Err(Error::invalid(OPERATION, error.to_string(), remedy)));
            }
            // Its runtime has shut down.
            Err(_) => self.registered = None,
        }
        self.linger.since_event = 0;
        set.note_event();
        Poll::Ready(Ok(()))
    }

    /// Chooses what makes the next event: packets, the fine timer, both or neither.
    fn arm(&mut self, set: &WaitSet, wants_packets: bool, time: Option<Duration>) -> Result<()> {
        let Some(epoll_set) = &mut self.epoll_set else { return Ok(()) };
        epoll_set.watch(set, wants_packets).map_err(failed)?;
        if let Some(time) = time {
            epoll_set.fire_within(time).map_err(failed)?;
        }
        Ok(())
    }

    /// Gives an AF_XDP socket the epoll set whose timer a nap needs, if it has none and can have one.
    fn can_nap(&mut self, set: &WaitSet) -> bool {
        if self.epoll_set.is_some() {
            return true;
        }
        let current = Handle::try_current().ok().map(|handle| handle.id());
        if let Some((_, runtime)) = self.registered
            && current == Some(runtime)
            && let Ok(mut epoll_set) = EpollSet::new()
            && epoll_set.watch(set, true).is_ok()
            && let Ok(registered) = WatchedFd(Arc::<Epoll>::clone(&epoll_set.epoll)).register()
        {
            self.registered = Some((registered, runtime));
            self.epoll_set = Some(epoll_set);
        }
        self.epoll_set.is_some()
    }

    /// A kernel socket is registered by itself, as tokio's own would be, and has an epoll set only while it
    /// naps now and then. This gives the wait that can be carried out.
    fn fit_to_naps(&mut self, until: Until) -> Until {
        if let Until::Nap(_) = until {
            if self.epoll_set.is_none() {
                let Ok(epoll_set) = EpollSet::new() else { return Until::Packet(None) };
                self.registered = None;
                self.epoll_set = Some(epoll_set);
            }
            self.last_nap = Some(Instant::now());
            return until;
        }
        if let Some(last_nap) = self.last_nap {
            if until.wants_packets() && last_nap.elapsed() < NAPS_ARE_OVER {
                return Until::Packet(Some(NAPS_ARE_OVER));
            }
            *self = Self::default();
        }
        until
    }
}

impl Runtime for Tokio {}

impl Backend for Tokio {
    /// | `until` | An `AsyncSocket` waits on | A UDP socket's rings or kernel socket wait on |
    /// |---|---|---|
    /// | `Packet` | its socket, and tokio's timer | the set, and the fine timer |
    /// | `Nap` | the fine timer | the fine timer |
    /// | `Retry` | tokio's timer | |
    fn poll_wait(
        &mut self,
        cx: &mut Context<'_>,
        set: &Arc<WaitSet>,
        mut until: Until,
    ) -> Poll<Result<()>> {
        if set.other.is_some() {
            until = self.fit_to_naps(until);
            if !matches!(until, Until::Packet(_) | Until::Nap(_)) {
                self.registered = None;
                return Poll::Pending;
            }
        } else if matches!(until, Until::Nap(_)) && !self.can_nap(set) {
            until = Until::Packet(Some(HEALTH_INTERVAL));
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
            if self.poll_event(cx, set)?.is_ready() {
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
        if Handle::try_current().is_err() {
            return Err(no_runtime());
        }
        self.timer = Some(CoarseTimer::new());
        self.registered = None;
        self.epoll_set = match role {
            Role::Sender => return Ok(()),
            // An epoll set takes two descriptors, and hundreds of sockets may have joined one queue. Each
            // of those gets one at its first nap.
            Role::Receiver if !set.sockets[0].is_first() => None,
            Role::Receiver => Some(EpollSet::new().map_err(failed)?),
        };
        self.register(set)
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
