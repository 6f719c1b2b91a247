//! The thread that steps in where no call does. It never does anything slow, and sleeps while nothing moves.
//!
//! - It empties a ring that nobody has read for a tick, so that one socket's backlog costs no other a datagram.
//! - It wakes the calls whose leader does not come back.
//! - It kicks a TX ring that has stalled, and wakes senders that have paused.
//! - It tells a socket of an ICMP error.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Weak};
use std::task::Waker;
use std::time::{Duration, Instant};

use nix::sys::eventfd::{EfdFlags, EventFd};

use super::Namespace;
use crate::lock::{Call, Lock};
use crate::net::udp::endpoint::Endpoint;
use crate::net::udp::kernel::Kernel;
use crate::sys::epoll::{Epoll, Trigger};
use crate::sys::poll;
use crate::sys::thread::ThreadControl;

const TICK: Duration = Duration::from_millis(1);
/// The endpoints with followers are checked once in this many ticks.
const TICKS_PER_CHECK: u32 = 4;
/// After this many ticks in which nothing has moved, it sleeps until something does. They include a check.
const QUIET_TICKS: u32 = TICKS_PER_CHECK + 1;
const FOREVER: Duration = Duration::from_secs(3600);

/// Has the watchdog tick.
#[derive(Debug)]
pub(crate) struct Alarm {
    event: EventFd,
    /// Whether it will tick without being woken.
    is_ticking: AtomicBool,
}

impl Alarm {
    /// It costs a system call only if the watchdog is asleep. A reader rings it too, since each packet would
    /// otherwise wake the watchdog inside its `poll`, only to be gone by then.
    #[inline]
    pub(crate) fn ring(&self) {
        if !self.is_ticking.load(SeqCst) && !self.is_ticking.swap(true, SeqCst) {
            self.wake();
        }
    }

    pub(crate) fn wake(&self) {
        let _ = self.event.write(1);
    }
}

/// What the watchdog's thread shares with the sockets. An event's key is that of its endpoint.
#[derive(Debug)]
pub(crate) struct Watchdog {
    pub(crate) alarm: Arc<Alarm>,
    errors: Epoll,
    /// The endpoints on which a call sleeps that is no leader, each with the number of its kernel sockets.
    followed: Lock<Vec<(Weak<Endpoint>, usize)>>,
    followed_sockets: Epoll,
    timers: Lock<Vec<(Instant, Waker)>>,
}

impl Watchdog {
    pub(super) fn new() -> nix::Result<Self> {
        let event = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?;
        Ok(Self {
            alarm: Arc::new(Alarm { event, is_ticking: AtomicBool::new(true) }),
            errors: Epoll::new()?,
            followed: Lock::new(Vec::with_capacity(16)),
            followed_sockets: Epoll::new()?,
            timers: Lock::new(Vec::with_capacity(64)),
        })
    }

    pub(crate) fn watch_for_errors(&self, kernel: &Kernel, key: usize) -> nix::Result<()> {
        for socket in &kernel.sockets {
            self.errors.add(socket, Trigger::Error, key)?;
        }
        Ok(())
    }

    /// For an endpoint on which a call has gone to sleep as a follower.
    pub(crate) fn watch_followers(&self, endpoint: &Arc<Endpoint>, kernel: &Kernel) {
        if endpoint.has_followers.load(SeqCst) {
            return;
        }
        let mut followed = self.followed.lock();
        if !endpoint.has_followers.swap(true, SeqCst) {
            followed.push((Arc::downgrade(endpoint), kernel.sockets.len()));
            for socket in &kernel.sockets {
                // This fails only for lack of memory. The rings are watched all the same.
                let _ = self.followed_sockets.add(socket, Trigger::Readable, endpoint.key);
            }
        }
        self.alarm.ring();
    }

    /// For an endpoint that closes. Someone else may keep its sockets open.
    pub(crate) fn forget(&self, kernel: &Kernel) {
        for socket in &kernel.sockets {
            let _ = self.followed_sockets.delete(socket);
        }
    }

    /// A timer that takes no descriptor, and needs no runtime.
    pub(crate) fn wake_at(&self, deadline: Instant, waker: &Waker) {
        let waker = waker.clone();
        let mut timers = self.timers.lock();
        let is_known =
            timers.last().is_some_and(|(time, known)| *time == deadline && known.will_wake(&waker));
        if is_known {
            return;
        }
        if timers.first().is_none_or(|&(earliest, _)| deadline < earliest) {
            timers.push((deadline, waker));
            let last = timers.len() - 1;
            timers.swap(0, last);
            self.alarm.wake();
        } else {
            timers.push((deadline, waker));
        }
    }

    /// Wakes those that are due, and gives the next deadline. That timer is kept first.
    fn wake_timers(&self) -> Option<Instant> {
        let mut timers = self.timers.lock();
        let now = Instant::now();
        for (_, waker) in timers.extract_if(.., |(deadline, _)| *deadline <= now) {
            Call::Wake(waker).run_unlocked();
        }
        let earliest = (0..timers.len()).min_by_key(|&index| timers[index].0)?;
        timers.swap(0, earliest);
        Some(timers[0].0)
    }

    /// It says whether any of those endpoints has something to receive. `readable` is only room.
    fn check_followers(&self, readable: &mut Vec<usize>) -> bool {
        let mut followed = self.followed.lock();
        if followed.is_empty() {
            return false;
        }
        // Sockets that stay readable are given in turn, round and round.
        let sockets: usize = followed.iter().map(|(_, sockets)| sockets).sum();
        readable.clear();
        while readable.len() < sockets {
            let (keys, may_have_more) = self.followed_sockets.take_events();
            readable.extend(keys);
            if !may_have_more {
                break;
            }
        }
        readable.sort_unstable();
        let mut is_busy = false;
        followed.retain(|(endpoint, _)| {
            let Some(endpoint) = endpoint.upgrade() else { return false };
            // It is cleared first, so that a call which follows from now on says so again.
            endpoint.has_followers.store(false, SeqCst);
            let is_readable = readable.binary_search(&endpoint.key).is_ok();
            let Some(is_ready) = endpoint.wake_stuck_followers(is_readable) else {
                endpoint.with_kernel(|kernel| self.forget(kernel));
                return false;
            };
            endpoint.has_followers.store(true, SeqCst);
            is_busy |= is_ready;
            true
        });
        is_busy
    }
}

fn for_reading(descriptor: BorrowedFd<'_>) -> libc::pollfd {
    libc::pollfd { fd: descriptor.as_raw_fd(), events: libc::POLLIN, revents: 0 }
}

/// It holds a stack only for a tick, so that one can close, also in a forked child.
pub(super) fn run(namespace: &Namespace, control: &ThreadControl) {
    let watchdog = &namespace.watchdog;
    let Alarm { event, is_ticking } = &*watchdog.alarm;
    let mut stacks = Vec::new();
    let mut descriptors = Vec::new();
    let mut readable = Vec::with_capacity(64);
    let mut last_tick = Instant::now();
    let mut ticks = 0_u32;
    let mut quiet_ticks = 0;
    while !control.must_stop() {
        if last_tick.elapsed() >= TICK {
            namespace.open_stacks(&mut stacks);
            let mut is_busy = false;
            for stack in stacks.drain(..) {
                is_busy |= stack.tick(last_tick);
            }
            ticks = ticks.wrapping_add(1);
            if ticks.is_multiple_of(TICKS_PER_CHECK) || quiet_ticks >= QUIET_TICKS {
                is_busy |= watchdog.check_followers(&mut readable);
            }
            last_tick = Instant::now();
            let was_rung = quiet_ticks >= QUIET_TICKS && is_ticking.load(SeqCst);
            quiet_ticks = if is_busy || was_rung { 0 } else { quiet_ticks + 1 };
            // One more tick follows, which sees whatever was done without ringing.
            is_ticking.store(quiet_ticks < QUIET_TICKS, SeqCst);
        }

        descriptors.clear();
        descriptors.extend([event.as_fd(), watchdog.errors.as_fd()].map(for_reading));
        let mut limit = TICK.saturating_sub(last_tick.elapsed());
        let sleeps = quiet_ticks > QUIET_TICKS;
        if sleeps {
            limit = FOREVER;
            descriptors.push(for_reading(watchdog.followed_sockets.as_fd()));
            namespace.open_stacks(&mut stacks);
            for stack in stacks.drain(..) {
                descriptors.extend(stack.sockets().map(|socket| for_reading(socket.as_fd())));
            }
        }
        if let Some(deadline) = watchdog.wake_timers() {
            limit = limit.min(deadline.saturating_duration_since(Instant::now()));
        }
        if poll::many(&mut descriptors, limit).is_err() {
            // The process may have fewer descriptors than that now.
            std::thread::sleep(limit.min(TICK));
            descriptors[1].revents = libc::POLLIN;
        }
        if sleeps {
            is_ticking.store(true, SeqCst);
            quiet_ticks = 0;
        }
        if descriptors[0].revents != 0 {
            let _ = event.read();
        }
        if descriptors[1].revents != 0 {
            for endpoint in
                watchdog.errors.take_events().0.filter_map(|key| namespace.endpoint(key))
            {
                endpoint.note_error();
            }
        }
    }
}
