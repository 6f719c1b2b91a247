//! The worker loop for futures.

use std::cell::{Cell, RefCell};
use std::mem;
use std::os::fd::AsFd;
use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use futures_util::future::LocalBoxFuture;
use futures_util::stream::{FuturesUnordered, StreamExt};
use slab::Slab;

use super::context::WorkerContext;
use super::idle::Idler;
use super::timer_table::TimerTable;
use super::watches::Watches;
use crate::error::Result;
use crate::queue::SocketInfo;
use crate::socket::{HEALTH_INTERVAL, STOPPED};

thread_local! {
    static CURRENT: RefCell<Option<Rc<Reactor>>> = const { RefCell::new(None) };
}

/// What the futures of one worker wait for.
pub(super) struct Reactor {
    pub(super) context: WorkerContext,
    /// One for each async socket on this worker.
    pub(super) readers: RefCell<Slab<Reader>>,
    pub(super) timers: TimerTable,
    pub(super) watches: Watches,
    /// Set by a task that waits for room to send, and taken after each round of polls.
    pub(super) awaits_sending: Cell<bool>,
    /// Tasks that were spawned and that the worker's loop has not yet picked up.
    pub(super) spawned: RefCell<Vec<LocalBoxFuture<'static, ()>>>,
}

/// A socket, and the task that waits for its packets, if one does.
pub(super) struct Reader {
    pub(super) socket: Arc<SocketInfo>,
    pub(super) waker: Option<Waker>,
    /// Whether that task waits for a timer, and wants to hear only of a stop.
    pub(super) naps: bool,
}

impl Reactor {
    pub(super) fn current() -> Option<Rc<Self>> {
        CURRENT.with_borrow(Clone::clone)
    }

    #[inline]
    pub(super) fn is_current(&self) -> bool {
        CURRENT.with_borrow(|current| {
            current.as_deref().is_some_and(|current| std::ptr::eq(current, self))
        })
    }

    /// Reads the rings themselves, so that a busy worker makes no system call to find packets.
    fn wake_readers(&self) {
        let stopping = self.context.handle.is_stopping();
        let keys = 0..self.readers.borrow().capacity();
        for key in keys {
            let mut readers = self.readers.borrow_mut();
            let Some(Reader { socket, waker, naps }) = readers.get_mut(key) else { continue };
            // If the kick fails, the task is woken, meets the same error and returns it.
            let due = |_: &mut Waker| {
                stopping || !*naps && (socket.is_readable() || socket.kick_fill().is_err())
            };
            if let Some(waker) = waker.take_if(due) {
                // A waker may use or drop a socket.
                drop(readers);
                waker.wake();
            }
        }
    }
}

/// Makes a reactor this thread's until it is dropped.
struct Installed {
    reactor: Rc<Reactor>,
    previous: Option<Rc<Reactor>>,
}

impl Drop for Installed {
    fn drop(&mut self) {
        // A task that never started may hold the reactor, which holds it: an `Rc` cycle. They are
        // dropped with `spawned` unborrowed, since dropping one may spawn another.
        while let Some(task) = { self.reactor.spawned.borrow_mut().pop() } {
            drop(task);
        }
        CURRENT.set(self.previous.take());
    }
}

/// Polls `future` and the tasks that it spawns, until it completes or the drain time is over.
pub(super) fn block_on<T>(context: WorkerContext, future: impl Future<Output = T>) -> Result<T> {
    let reactor = Rc::new(Reactor {
        context,
        readers: RefCell::default(),
        timers: TimerTable::default(),
        watches: Watches::default(),
        awaits_sending: Cell::default(),
        spawned: RefCell::default(),
    });
    let _installed = Installed {
        previous: CURRENT.replace(Some(Rc::clone(&reactor))),
        reactor: Rc::clone(&reactor),
    };
    let context = &reactor.context;
    let waker = Waker::from(Arc::clone(&context.waker));
    let mut cx = Context::from_waker(&waker);
    let (mut future, mut tasks) = (pin!(future), FuturesUnordered::new());
    let (mut idler, mut lists) = (Idler::new(context, 1), Vec::new());

    context.waker.notify();
    loop {
        if context.waker.take_notification() {
            if let Poll::Ready(output) = future.as_mut().poll(&mut cx) {
                return Ok(output);
            }
            if context.is_aborting() {
                return Err(STOPPED.error());
            }
            tasks.extend(reactor.spawned.borrow_mut().drain(..));
            while let Poll::Ready(Some(())) = tasks.poll_next_unpin(&mut cx) {}
            idler.note_work();
            idler.awaits_sending = reactor.awaits_sending.take();
        } else {
            let readers = reactor.readers.borrow();
            let waiting =
                readers.iter().filter(|(_, reader)| reader.waker.is_some() && !reader.naps);
            reactor.watches.lists(&mut lists);
            let watched = lists.iter().filter(|(_, naps)| !naps).flat_map(|(it, _)| &it.sockets);
            let sockets = waiting.map(|(_, reader)| &reader.socket).chain(watched);
            let limit = || {
                let next = [reactor.timers.time_to_next(), reactor.watches.time_to_next()];
                next.into_iter().flatten().fold(HEALTH_INTERVAL, Ord::min)
            };
            let others = lists.iter().map(|(list, _)| list.others.0.as_fd());
            idler.wait(sockets.map(|socket| &**socket), others, limit)?;
            lists.clear();
        }
        reactor.timers.wake_due();
        reactor.wake_readers();
        reactor.watches.wake_due(mem::take(&mut idler.has_event), context.handle.is_stopping());
    }
}
