//! The worker loop for futures, and the back end through which their sockets wait on it.

use std::cell::RefCell;
use std::hint;
use std::os::fd::AsFd;
use std::pin::pin;
use std::rc::Rc;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use futures_util::future::LocalBoxFuture;
use futures_util::stream::{FuturesUnordered, StreamExt};

use super::descriptors::{DescriptorTable, Registration};
use super::launch::OPERATION;
use super::wait_table::{Interest, WaitEntry, WaitKey, WaitTable};
use super::worker::{self, IdlePolicy, IdleStep, WorkerContext};
use crate::error::{Error, ErrorKind, Fixed, Result};
use crate::socket::Duplex;
use crate::umem::SingleBuffer;
use crate::wait::{
    Backend, HEALTH_INTERVAL, Role, Runtime, STOPPED, Sleeper, Until, WaitSet, yield_to_others,
};

/// A worker that does not sleep looks at its table of descriptors once in this many turns.
const TURNS_PER_LOOK: u32 = 256;

const NO_EXECUTOR: Fixed = Fixed {
    kind: ErrorKind::InvalidInput,
    operation: "use a socket with the executor",
    reason: "no executor runs here",
    remedy: "call this inside `Executor::block_on` or `Executor::run_async`",
};

thread_local! {
    static CURRENT: RefCell<Option<Rc<Reactor>>> = const { RefCell::new(None) };
}

/// What the futures of one worker share with its loop.
pub(super) struct Reactor {
    pub(super) context: WorkerContext,
    pub(super) waits: WaitTable,
    descriptors: Arc<DescriptorTable>,
    /// Tasks that were spawned and that the worker's loop has not yet picked up.
    pub(super) spawned: RefCell<Vec<LocalBoxFuture<'static, ()>>>,
}

impl Reactor {
    /// That of the worker that runs the caller. There is none while the thread is ending.
    pub(super) fn current() -> Option<Rc<Self>> {
        CURRENT.try_with(|current| current.borrow().clone()).unwrap_or(None)
    }
}

/// Makes a reactor this thread's until it is dropped.
struct Installed {
    reactor: Rc<Reactor>,
    previous: Option<Rc<Reactor>>,
}

impl Drop for Installed {
    fn drop(&mut self) {
        // A task that never started may hold the reactor, which holds the task: an `Rc` cycle. Dropping
        // one task may spawn another, so none is dropped while `spawned` is borrowed.
        loop {
            let Some(task) = self.reactor.spawned.borrow_mut().pop() else { break };
            drop(task);
        }
        CURRENT.set(self.previous.take());
    }
}

/// What a worker needs while none of its tasks is ready.
struct Idler {
    policy: IdlePolicy,
    sleeper: Sleeper,
    /// Holds the waiting sources' sets for one step, so that their file descriptors stay open.
    sources: Vec<(Arc<WaitSet>, Interest)>,
}

impl Idler {
    /// Spins, busy-polls or sleeps once. It says whether the table of descriptors has an event.
    fn step(&mut self, reactor: &Reactor) -> Result<bool> {
        let Reactor { waits, descriptors, .. } = reactor;
        waits.sources(&mut self.sources);
        let awaits_sending =
            self.sources.iter().any(|(_, interest)| *interest == Interest::Sending);
        let mut has_event = false;
        match self.policy.next_step(awaits_sending) {
            IdleStep::Spin => hint::spin_loop(),
            IdleStep::BusyPoll => {
                for (set, interest) in &self.sources {
                    if *interest == Interest::Packets {
                        worker::busy_poll(set);
                    }
                }
            }
            IdleStep::Sleep => {
                for (set, interest) in &self.sources {
                    if *interest == Interest::Packets {
                        self.sleeper.watch_sockets(set);
                    }
                }
                if !descriptors.is_empty() {
                    self.sleeper.watch_other(descriptors.as_fd());
                }
                let limit = waits.time_to_next().unwrap_or(HEALTH_INTERVAL);
                has_event = !self.sleeper.sleep(limit.min(HEALTH_INTERVAL))?.is_empty();
            }
        }
        self.sources.clear();
        Ok(has_event)
    }
}

/// Polls `future` and the tasks that it spawns, until it completes or the drain time is over.
pub(super) fn block_on<T>(context: WorkerContext, future: impl Future<Output = T>) -> Result<T> {
    let descriptors = DescriptorTable::new().map_err(|errno| Error::os(OPERATION, errno))?;
    let reactor = Rc::new(Reactor {
        context,
        waits: WaitTable::new(),
        descriptors,
        spawned: RefCell::default(),
    });
    let previous = CURRENT.replace(Some(Rc::clone(&reactor)));
    let _installed = Installed { reactor: Rc::clone(&reactor), previous };

    let context = &reactor.context;
    let waker = Waker::from(Arc::clone(&context.waker));
    let mut cx = Context::from_waker(&waker);
    let mut future = pin!(future);
    let mut tasks = FuturesUnordered::new();
    let mut idler = Idler {
        policy: IdlePolicy::new(context),
        sleeper: Sleeper::new(Arc::clone(&context.waker)),
        sources: Vec::with_capacity(4),
    };
    let mut turns = 0;

    context.waker.notify();
    loop {
        let mut has_event = false;
        if context.waker.take_notification() {
            if let Poll::Ready(output) = future.as_mut().poll(&mut cx) {
                return Ok(output);
            }
            if context.is_aborting() {
                return Err(STOPPED.error());
            }
            tasks.extend(reactor.spawned.borrow_mut().drain(..));
            while let Poll::Ready(Some(())) = tasks.poll_next_unpin(&mut cx) {}
            idler.policy.note_work();
        } else {
            has_event = idler.step(&reactor)?;
        }
        let is_stopping = context.handle.is_stopping();
        turns = (turns + 1) % TURNS_PER_LOOK;
        if is_stopping {
            reactor.descriptors.wake_all();
        } else if has_event || turns == 0 {
            reactor.descriptors.wake_readable();
        }
        // A packet needs no event, since this reads the RX rings on every turn.
        reactor.waits.wake_due(is_stopping);
    }
}

/// An [`AsyncSocket`](crate::socket::AsyncSocket) that the executor wakes.
///
/// [`Executor::run_async`](super::Executor::run_async) makes one for each socket, and has an example.
pub type AsyncSocket<D = Duplex, F = SingleBuffer> = crate::socket::AsyncSocket<Local, D, F>;

/// The [`Runtime`] of a socket under the executor. The worker that polls the socket wakes it.
#[derive(Debug, Default)]
pub struct Local {
    /// Its latest wait, which may be over.
    key: Option<WaitKey>,
    /// The set whose sockets were last set up for a worker's way of waiting, and that worker's table.
    set_up: Option<(Weak<WaitSet>, u64)>,
    /// For a set that has no AF_XDP socket.
    registration: Option<Registration>,
}

impl Local {
    fn set_up(&mut self, reactor: &Reactor, set: &Arc<WaitSet>) {
        if let Some((known, table)) = &self.set_up
            && known.as_ptr() == Arc::as_ptr(set)
            && *table == reactor.waits.id
        {
            return;
        }
        reactor.context.set_up_waiting(set);
        self.set_up = Some((Arc::downgrade(set), reactor.waits.id));
    }

    fn register(&mut self, reactor: &Reactor, set: &Arc<WaitSet>) -> &mut Registration {
        self.registration.take_if(|known| !known.is_of(&reactor.descriptors, set));
        self.registration.get_or_insert_with(|| Registration::new(&reactor.descriptors, set))
    }

    /// Ends its wait, if that is on the worker that runs the caller.
    pub(crate) fn cancel(&mut self) {
        if self.key.is_some()
            && let Some(reactor) = Reactor::current()
        {
            reactor.waits.cancel(self.key.take());
        }
    }
}

impl Runtime for Local {}

impl Backend for Local {
    fn poll_wait(
        &mut self,
        cx: &mut Context<'_>,
        set: &Arc<WaitSet>,
        until: Until,
    ) -> Poll<Result<()>> {
        let reactor = Reactor::current().ok_or_else(|| NO_EXECUTOR.error())?;
        self.set_up(&reactor, set);
        let limit = until.limit();
        if limit == Some(Duration::ZERO) {
            return yield_to_others(cx);
        }
        let interest = match until {
            Until::Packet(_) => Interest::Packets,
            // A worker that does not coalesce was chosen for its latency.
            Until::Nap(_) if reactor.context.delay.is_zero() => Interest::Packets,
            Until::Retry(_) => Interest::Sending,
            _ => Interest::Stop,
        };
        let mut source = None;
        if set.other.is_none() {
            source = Some((Arc::downgrade(set), interest));
        } else {
            let waited =
                self.register(&reactor, set).wait(cx.waker(), interest == Interest::Packets);
            waited.map_err(|errno| Error::os(OPERATION, errno))?;
            if limit.is_none() {
                return Poll::Pending;
            }
        }
        let entry = WaitEntry {
            source,
            deadline: limit.map(|limit| Instant::now() + limit),
            waker: cx.waker().clone(),
        };
        reactor.waits.replace(&mut self.key, entry);
        Poll::Pending
    }

    fn bind_to_runtime(&mut self, set: &Arc<WaitSet>, _: Role) -> Result<()> {
        let reactor = Reactor::current().ok_or_else(|| NO_EXECUTOR.error())?;
        self.set_up(&reactor, set);
        Ok(())
    }

    fn coalescing_delay() -> Option<Duration> {
        Reactor::current().map(|reactor| reactor.context.delay)
    }

    #[inline]
    fn is_stopping() -> bool {
        CURRENT.with_borrow(|current| {
            current.as_ref().is_some_and(|reactor| reactor.context.handle.is_stopping())
        })
    }
}

impl Drop for Local {
    fn drop(&mut self) {
        self.cancel();
    }
}
