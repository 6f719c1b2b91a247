//! The monitor of links: a thread that calls its subscribers when a link of its network namespace may
//! have changed. It starts with the first subscriber and ends with the last.
//!
//! A subscriber is told nothing but "look again", and asks the kernel for what it needs. So a missed
//! notification does no harm. Two other listeners need more than that, and keep sockets of their own:
//!
//! - The copy of the routing tables applies the changes of links, addresses and routes in the order
//!   in which the kernel made them, and only a single socket keeps that order.
//! - The copy of the host's policy must know, when a socket is bound or capabilities are dropped, that
//!   no change is still on its way. It can tell only by emptying the socket itself.

use std::io;
use std::os::fd::AsFd;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;

use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::eventfd::{EfdFlags, EventFd};

use crate::lock::Lock;
use crate::sys::netlink::Notifications;
use crate::sys::process::PerNamespace;
use crate::sys::thread::{BackgroundThread, ThreadControl};

/// How often the subscribers are called with no notification, and so how soon one that is no longer
/// needed can say so.
const INTERVAL_MILLIS: u16 = 250;

/// Only subscribers keep it alive. So it is usually dropped on its own thread, and closing a socket
/// never waits for that thread.
pub(crate) struct LinkMonitor {
    subscribers: Arc<Lock<Vec<Subscriber>>>,
    wakeup: Arc<EventFd>,
    thread: BackgroundThread,
}

/// Whether a subscriber wants further calls.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Subscription {
    Keep,
    End,
}

struct Subscriber {
    look: Box<dyn FnMut() -> Subscription + Send>,
    _monitor: Arc<LinkMonitor>,
}

impl LinkMonitor {
    /// The monitor that follows the bonds of this thread's network namespace. It has no capabilities.
    pub(crate) fn for_bonds() -> io::Result<Arc<Self>> {
        static MONITORS: PerNamespace<LinkMonitor> = PerNamespace::new();
        let monitor = MONITORS.get_or_start(Self::start)?;
        monitor.thread.ask_to_drop_capabilities();
        Ok(monitor)
    }

    /// The monitor that emits `tracing` events for this thread's network namespace. The user's code then
    /// runs on its thread and may block, which must not hold up a bond's failover.
    pub(crate) fn for_tracing() -> io::Result<Arc<Self>> {
        static MONITORS: PerNamespace<LinkMonitor> = PerNamespace::new();
        MONITORS.get_or_start(Self::start)
    }

    fn start() -> io::Result<Self> {
        let notifications = Notifications::of(&[libc::RTNLGRP_LINK])?;
        let wakeup = Arc::new(EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?);
        let subscribers = Arc::new(Lock::new(Vec::new()));
        let wake = {
            let wakeup = Arc::clone(&wakeup);
            move || _ = wakeup.write(1)
        };
        let work = {
            let wakeup = Arc::clone(&wakeup);
            let subscribers = Arc::clone(&subscribers);
            move |control: &ThreadControl| run(control, &notifications, &wakeup, &subscribers)
        };
        // It needs no capabilities. But glibc aborts a `setuid` that fails in any thread, and merely
        // switching `tracing` on must not bring that about.
        let thread = BackgroundThread::spawn_privileged("xskit-links", wake, || {}, work)?;
        Ok(Self { subscribers, wakeup, thread })
    }

    /// Calls `look` now, and then on the monitor's thread until it ends its subscription.
    ///
    /// There it runs under the monitor's lock, so it must not subscribe, or run the user's code. It may
    /// emit `tracing` events: the lock puts them off until every subscriber has had its call.
    pub(crate) fn subscribe(
        self: Arc<Self>,
        mut look: impl FnMut() -> Subscription + Send + 'static,
    ) {
        if look() == Subscription::End {
            return;
        }
        let subscriber = Subscriber { look: Box::new(look), _monitor: Arc::clone(&self) };
        self.subscribers.lock().push(subscriber);
        // The thread may have taken a notification since the look above.
        let _ = self.wakeup.write(1);
    }
}

fn run(
    control: &ThreadControl,
    notifications: &Notifications,
    wakeup: &EventFd,
    subscribers: &Lock<Vec<Subscriber>>,
) {
    while !control.must_stop() {
        let mut fds = [
            PollFd::new(notifications.as_fd(), PollFlags::POLLIN),
            PollFd::new(wakeup.as_fd(), PollFlags::POLLIN),
        ];
        let _ = poll(&mut fds, INTERVAL_MILLIS);
        let _ = wakeup.read();
        notifications.discard();
        if control.must_drop_capabilities() {
            control.drop_capabilities();
        }
        // The user's `tracing` subscriber runs as the lock is released. If it panics, the links must
        // still be followed.
        let _ = panic::catch_unwind(AssertUnwindSafe(|| {
            subscribers.lock().retain_mut(|subscriber| (subscriber.look)() == Subscription::Keep);
        }));
    }
}
