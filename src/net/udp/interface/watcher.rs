//! The thread that follows the kernel's tables for an interface, and finishes sends that stalled.

use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak, mpsc};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::eventfd::{EfdFlags, EventFd};
use rustix::thread::{CapabilitySet, CapabilitySets, capabilities, set_capabilities};

use super::link::Link;
use crate::error::{Error, Result};
use crate::net::udp::lock::unpoisoned;
use crate::net::udp::netlink::LinkLayer;
use crate::port::Port;
use crate::privilege;
use crate::queue::{Kick, SocketInfo};
use crate::sys::netlink::Notifications;

const OPERATION: &str = "watch the routing tables";
/// How long cached routes and neighbours last. The kernel sends no notification for a new path MTU,
/// nor for every change in a neighbour's state.
const CACHE_LIFE: Duration = Duration::from_secs(1);
/// How often a stalled TX ring is kicked.
const KICK_INTERVAL: Duration = Duration::from_millis(1);
const GROUPS: [u32; 8] = [
    libc::RTNLGRP_LINK,
    libc::RTNLGRP_NEIGH,
    libc::RTNLGRP_IPV4_IFADDR,
    libc::RTNLGRP_IPV6_IFADDR,
    libc::RTNLGRP_IPV4_ROUTE,
    libc::RTNLGRP_IPV6_ROUTE,
    libc::RTNLGRP_IPV4_RULE,
    libc::RTNLGRP_IPV6_RULE,
];

/// Owns the thread. Dropping it stops the thread, and waits for it.
#[derive(Debug)]
pub(crate) struct Watcher {
    requests: Arc<Requests>,
    /// `None` only during the drop.
    thread: Option<JoinHandle<()>>,
    /// The id of the process that started the thread.
    process: u32,
}

/// What the sockets ask of the thread.
#[derive(Debug)]
struct Requests {
    /// Written after each change to the other fields, to end the thread's `ppoll`.
    wakeup: EventFd,
    stop: AtomicBool,
    update_filter: AtomicBool,
    /// Sockets whose TX ring has packets that the last kick did not get out.
    stalled: Mutex<Vec<Weak<SocketInfo>>>,
}

/// What may have changed in the kernel since the thread last looked.
#[derive(Clone, Copy, Default)]
struct Outdated {
    neighbours: bool,
    routes: bool,
    /// Its MAC address, its MTU, or the host's IP addresses.
    link: bool,
}

impl Watcher {
    /// Starts the thread, which inherits the caller's network namespace and stays in it.
    pub(super) fn start(link: Arc<Link>, port: Arc<Mutex<Port>>) -> Result<Self> {
        let events = Notifications::of(&GROUPS).map_err(|e| Error::io(OPERATION, &e))?;
        let wakeup = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK);
        let wakeup = wakeup.map_err(|errno| Error::os(OPERATION, errno))?;
        let requests = Arc::new(Requests {
            wakeup,
            stop: false.into(),
            update_filter: false.into(),
            stalled: Mutex::default(),
        });
        let shared = Arc::clone(&requests);
        let thread = thread::Builder::new().name("xskit-routes".to_owned());
        let (starting, started) = mpsc::channel::<()>();
        let thread = thread.spawn(move || {
            // Before Linux 5.19, using a BPF map can need a capability, and the thread must keep it.
            drop_capabilities_if(|| link.program.statistics().is_ok());
            drop(starting);
            watch(&link, &port, &events, &shared);
        });
        let thread = Some(thread.map_err(|error| Error::io(OPERATION, &error))?);
        // The user may call `drop_capabilities` next, which fails while this thread still has any.
        let _ = started.recv();
        Ok(Self { requests, thread, process: std::process::id() })
    }

    /// Asks for [`Link::update_filter`], and returns at once.
    pub(super) fn update_filter(&self) {
        self.requests.update_filter.store(true, Ordering::Release);
        let _ = self.requests.wakeup.write(1);
    }

    /// Kicks `socket` until its TX ring is empty, so that no later call on it is needed.
    #[cold]
    pub(crate) fn keep_kicking(&self, socket: &Arc<SocketInfo>) {
        let (mut stalled, socket) =
            (unpoisoned(self.requests.stalled.lock()), Arc::downgrade(socket));
        if !stalled.iter().any(|known| known.ptr_eq(&socket)) {
            stalled.push(socket);
            let _ = self.requests.wakeup.write(1);
        }
    }
}

impl Drop for Watcher {
    fn drop(&mut self) {
        let Some(thread) = self.thread.take() else { return };
        // A forked child has no such thread.
        if self.process != std::process::id() {
            return std::mem::forget(thread);
        }
        self.requests.stop.store(true, Ordering::Release);
        let _ = self.requests.wakeup.write(1);
        let _ = thread.join();
    }
}

/// Drops this thread's capabilities for good, if `works_without` says so while they are switched off.
fn drop_capabilities_if(works_without: impl FnOnce() -> bool) {
    let Ok(held) = capabilities(None) else { return };
    let off = CapabilitySets { effective: CapabilitySet::empty(), ..held };
    let works = set_capabilities(None, off).is_ok() && works_without();
    // They come back on first, since emptying the bounding set takes `CAP_SETPCAP`.
    if set_capabilities(None, held).is_ok() && works {
        let _ = privilege::drop_for_this_thread();
    }
}

fn watch(link: &Link, port: &Mutex<Port>, events: &Notifications, requests: &Requests) {
    // The link may have changed before the subscription began.
    let (mut last_expiry, mut link_is_outdated) = (Instant::now(), true);
    while !requests.stop.load(Ordering::Acquire) {
        let mut outdated = read_events(events, link.ifindex);
        if last_expiry.elapsed() >= CACHE_LIFE {
            (outdated.routes, outdated.neighbours, last_expiry) = (true, true, Instant::now());
        }
        outdated.link |= link_is_outdated | requests.update_filter.swap(false, Ordering::Acquire);
        // A failure, such as a lack of descriptors, is tried again at the next turn.
        link_is_outdated = catch_up(link, outdated).is_err();

        let mut stalled = unpoisoned(requests.stalled.lock());
        // A driver takes no more packets while the completion ring is full.
        if let Some(mut port) = port.try_lock().ok().filter(|_| !stalled.is_empty()) {
            port.sockets_mut().iter_mut().for_each(|first| _ = first.try_flush());
        }
        let is_stuck =
            |socket: Arc<SocketInfo>| socket.kick_tx().is_ok_and(|kick| kick != Kick::Done);
        stalled.retain(|socket| socket.upgrade().is_some_and(is_stuck));
        let pause = if stalled.is_empty() {
            CACHE_LIFE.saturating_sub(last_expiry.elapsed())
        } else {
            KICK_INTERVAL
        };
        drop(stalled);
        let mut fds =
            [events.as_fd(), requests.wakeup.as_fd()].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
        let _ = ppoll(&mut fds, Some(pause.into()), None);
        let _ = requests.wakeup.read();
    }
}

fn read_events(events: &Notifications, ifindex: u32) -> Outdated {
    let mut outdated = Outdated::default();
    let lost_none = events.drain(|kind, body| {
        // Both `struct ifinfomsg` and `struct ndmsg` have the interface index at bytes 4 to 8.
        let is_ours = body.get(4..8) == Some(&ifindex.to_ne_bytes());
        match kind {
            libc::RTM_NEWNEIGH | libc::RTM_DELNEIGH => outdated.neighbours |= is_ours,
            libc::RTM_NEWADDR | libc::RTM_DELADDR => outdated.link = true,
            libc::RTM_NEWLINK if is_ours => outdated.link = true,
            _ => outdated.routes = true,
        }
    });
    if lost_none { outdated } else { Outdated { neighbours: true, routes: true, link: true } }
}

/// Brings `link` up to date, and changes the epochs of the caches that senders must empty.
fn catch_up(link: &Link, outdated: Outdated) -> Result<()> {
    let mut snapshot = link.snapshot.load();
    let queried = outdated.link.then(|| LinkLayer::query(link.ifindex)).transpose();
    if let Ok(Some(layer)) = &queried {
        (snapshot.mac, snapshot.mtu) = (layer.mac, layer.mtu);
    }
    snapshot.route_epoch =
        snapshot.route_epoch.wrapping_add((outdated.routes || outdated.link).into());
    snapshot.neighbour_epoch = snapshot.neighbour_epoch.wrapping_add(outdated.neighbours.into());
    link.snapshot.store(snapshot);
    if outdated.link {
        link.update_filter()?;
        // A route that a sender cached during the update had its source checked against the old list
        // of addresses.
        snapshot.route_epoch = snapshot.route_epoch.wrapping_add(1);
        link.snapshot.store(snapshot);
    }
    queried.map(drop)
}
