//! The thread that keeps the copy up to date.

use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError, Weak, mpsc};
use std::time::{Duration, Instant};
use std::{io, mem, thread};

use crossbeam_queue::ArrayQueue;
use foldhash::HashSet;
use left_right::{ReadGuard, WriteHandle};
use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::eventfd::{EfdFlags, EventFd};

use super::exceptions::Exceptions;
use super::fib::{Dependency, RouteChange};
use super::neighbours::{self, NextHop};
use super::parse::{self, word};
use super::reload::{Pace, Reload};
use super::rules;
use super::tables::{Change, Doubt, Tables};
use crate::sys::netlink::{Message, Notifications, attribute, attribute_u32};

/// How often the tables are read again, for what the kernel does not announce, such as a sysctl.
const POLL: Duration = Duration::from_secs(1);
/// The least time between turns, so that a flood of notifications is taken in bulk.
const BREATH: Duration = Duration::from_millis(1);
/// The same after an ICMP message, since anyone can send those.
const ICMP_BREATH: Duration = Duration::from_millis(10);
/// A larger table is dumped only when there is a reason to.
const SMALL_TABLE: usize = 10_000;
/// Dumps take at most one in this many of the thread's time: when there is a reason, and when polling.
const SHARE: u32 = 10;
const POLL_SHARE: u32 = 100;
const RTNLGRP_NEXTHOP: u32 = 32;
const RTM_NEWNEXTHOP: u16 = 104;
const RTM_DELNEXTHOP: u16 = 105;
const GROUPS: [u32; 11] = [
    libc::RTNLGRP_LINK,
    libc::RTNLGRP_NEIGH,
    libc::RTNLGRP_IPV4_IFADDR,
    libc::RTNLGRP_IPV6_IFADDR,
    libc::RTNLGRP_IPV4_ROUTE,
    libc::RTNLGRP_IPV6_ROUTE,
    libc::RTNLGRP_IPV4_RULE,
    libc::RTNLGRP_IPV6_RULE,
    libc::RTNLGRP_IPV4_NETCONF,
    libc::RTNLGRP_IPV6_NETCONF,
    RTNLGRP_NEXTHOP,
];

/// What readers ask of the thread.
#[derive(Debug)]
pub(super) struct Requests {
    /// Written after a change to the other fields, to end the thread's `ppoll`.
    pub(super) wakeup: EventFd,
    pub(super) stop: AtomicBool,
    /// Each is dropped once the copy has everything that happened before it was put here.
    pub(super) refreshes: Mutex<Vec<mpsc::Sender<()>>>,
    pub(super) to_solicit: ArrayQueue<NextHop>,
    /// Whether the thread has been woken for those.
    pub(super) is_soliciting: AtomicBool,
    /// Written when links, addresses, rules or the local table have changed.
    pub(super) subscribers: Mutex<Vec<Weak<EventFd>>>,
}

/// Which tables are to be dumped.
#[derive(Clone, Copy, Default)]
struct Outdated {
    host: bool,
    neighbours: bool,
    routes: bool,
}

pub(super) struct Follower {
    pub(super) tables: WriteHandle<Tables, Change>,
    pub(super) requests: Arc<Requests>,
    pub(super) exceptions: Exceptions,
    events: Notifications,
    outdated: Outdated,
    /// Of the dumps of the host, the neighbours and the routes.
    paces: [Pace; 3],
    reload: Option<Reload>,
    last_poll: Instant,
    /// Since the last poll.
    solicited: HashSet<NextHop>,
    has_news: bool,
}

impl Follower {
    /// Reads the tables of this thread's network namespace.
    pub(super) fn new() -> io::Result<Self> {
        let events = Notifications::of(&GROUPS)?;
        // Room for some thousands of routes, which a routing daemon adds in milliseconds.
        events.enlarge(8 << 20);
        let requests = Requests {
            wakeup: EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?,
            stop: false.into(),
            refreshes: Mutex::default(),
            to_solicit: ArrayQueue::new(64),
            is_soliciting: false.into(),
            subscribers: Mutex::default(),
        };
        let mut follower = Self {
            tables: left_right::new().0,
            requests: Arc::new(requests),
            exceptions: Exceptions::new()?,
            events,
            outdated: Outdated::default(),
            paces: [Pace::after(Instant::now()); 3],
            reload: None,
            last_poll: Instant::now(),
            solicited: HashSet::default(),
            has_news: false,
        };
        follower.refresh()?;
        Ok(follower)
    }

    fn published(&self) -> ReadGuard<'_, Tables> {
        self.tables.enter().expect("this is the writer")
    }

    pub(super) fn run(mut self) {
        while !self.requests.stop.load(Ordering::Acquire) {
            let refreshes = &self.requests.refreshes;
            let waiting = mem::take(&mut *refreshes.lock().unwrap_or_else(PoisonError::into_inner));
            let has_heard = self.exceptions.listen();
            // A failure, such as a lack of descriptors, is tried again at a later turn.
            let result = if waiting.is_empty() { self.turn(false) } else { self.refresh() };
            drop(waiting);
            if self.reload.is_none() || result.is_err() {
                thread::sleep(if has_heard { ICMP_BREATH } else { BREATH });
                self.wait(result.is_err());
            }
        }
    }

    fn wait(&self, has_failed: bool) {
        let Outdated { host, neighbours, routes } = self.outdated;
        let pause = match () {
            () if has_failed => POLL / 10,
            () if self.exceptions.has_questions() => Duration::ZERO,
            () if host || neighbours || routes => 2 * BREATH,
            () => POLL.saturating_sub(self.last_poll.elapsed()),
        };
        let fds = [self.events.as_fd(), self.requests.wakeup.as_fd()].into_iter();
        let fds = fds.chain(self.exceptions.sockets().map(AsFd::as_fd));
        let mut fds: Vec<_> = fds.map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
        let _ = ppoll(&mut fds, Some(pause.into()), None);
        let _ = self.requests.wakeup.read();
    }

    /// Catches up at once, whatever it costs.
    fn refresh(&mut self) -> io::Result<()> {
        // The second dump, if there is one, began after this call did.
        for _ in 0..1 + usize::from(self.reload.is_some()) {
            self.turn(true)?;
            while self.reload.is_some() {
                self.turn(false)?;
            }
        }
        if self.published().fib.len() <= SMALL_TABLE / 10 {
            self.exceptions.dump()?;
        }
        self.follow_exceptions(true);
        Ok(())
    }

    fn turn(&mut self, is_urgent: bool) -> io::Result<()> {
        self.read_notifications();
        let is_poll = is_urgent || self.last_poll.elapsed() >= POLL;
        if is_poll {
            let [host, neighbours, routes] =
                self.paces.map(|it| is_urgent || it.allows(POLL_SHARE));
            let is_small = self.published().fib.len() <= SMALL_TABLE;
            self.outdated.host |= host;
            self.outdated.neighbours |= neighbours;
            self.outdated.routes |= routes && is_small;
            self.last_poll = Instant::now();
            self.solicited.clear();
            self.tables.append(Change::Second);
        }
        let dumped = self.dump_outdated(is_urgent).and(self.advance_reload());
        self.publish();
        let is_tangled = self.published().fib.is_tangled;
        self.outdated.routes |= is_tangled && self.reload.is_none();
        self.follow_exceptions(is_poll);
        self.requests.is_soliciting.store(false, Ordering::SeqCst);
        for next_hop in std::iter::from_fn(|| self.requests.to_solicit.pop()).take(64) {
            if self.solicited.insert(next_hop) {
                let _ = neighbours::solicit(next_hop);
            }
        }
        dumped
    }

    fn follow_exceptions(&mut self, again: bool) {
        let changes = self.exceptions.ask(&self.tables.enter().expect("this is the writer"), again);
        self.tables.extend(changes);
        self.publish();
    }

    fn publish(&mut self) {
        if self.tables.has_pending_operations() || self.has_news {
            self.tables.publish();
        }
        if mem::take(&mut self.has_news) {
            let mut all = self.requests.subscribers.lock().unwrap_or_else(PoisonError::into_inner);
            all.retain(|event| event.upgrade().inspect(|event| _ = event.write(1)).is_some());
        }
    }

    fn read_notifications(&mut self) {
        let (mut changes, mut ended) = (Vec::new(), Vec::new());
        let missed_none = self.events.drain(|message| match message.kind {
            libc::RTM_NEWROUTE | libc::RTM_DELROUTE => {
                changes.extend(RouteChange::parse(message).map(Change::Route));
            }
            libc::RTM_NEWNEIGH | libc::RTM_DELNEIGH => {
                changes
                    .extend(neighbours::parse(message).map(|(at, it)| Change::Neighbour(at, it)));
            }
            kind => {
                self.outdated.host |= !matches!(kind, RTM_NEWNEXTHOP | RTM_DELNEXTHOP);
                ended.extend(ended_by(message).into_iter().flatten().flatten());
            }
        });
        let has_new_routes = changes.iter().any(|change| matches!(change, Change::Route(_)));
        for change in changes {
            if let Change::Route(route) = change {
                self.has_news |= route.table == rules::LOCAL;
                self.reload.iter_mut().for_each(|reload| reload.changes.push(route));
            }
            self.tables.append(change);
        }
        // The published copy lacks the dependencies of routes that have only just come.
        if !has_new_routes && self.reload.is_none() {
            ended.retain(|dependency| self.published().fib.may_depend_on(dependency));
        }
        for doubt in
            ended.into_iter().map(Doubt::Ended).chain((!missed_none).then_some(Doubt::Everything))
        {
            self.reload.iter_mut().for_each(|reload| doubt.add_to(&mut reload.doubts));
            self.tables.append(Change::Doubt(doubt));
            self.outdated.routes = true;
        }
        self.outdated.host |= !missed_none;
        self.outdated.neighbours |= !missed_none;
    }

    fn dump_outdated(&mut self, is_urgent: bool) -> io::Result<()> {
        let [host, neighbours, routes] = self.paces.map(|pace| is_urgent || pace.allows(SHARE));
        if self.outdated.host && host {
            let started = Instant::now();
            let old = Arc::clone(&self.published().host);
            let host = old.read_again()?;
            let rules = rules::read(&host)?;
            if host != *old || rules != self.published().rules {
                self.tables.append(Change::Host(Arc::new(host), rules));
                self.has_news = true;
            }
            (self.outdated.host, self.paces[0]) = (false, Pace::after(started));
        }
        if self.outdated.neighbours && neighbours {
            let started = Instant::now();
            self.tables.append(Change::Neighbours(neighbours::read()?));
            (self.outdated.neighbours, self.paces[1]) = (false, Pace::after(started));
        }
        if self.outdated.routes && routes && self.reload.is_none() {
            (self.reload, self.outdated.routes) = (Some(Reload::start()?), false);
        }
        Ok(())
    }

    fn advance_reload(&mut self) -> io::Result<()> {
        let Some(mut reload) = self.reload.take() else { return Ok(()) };
        if reload.advance().inspect_err(|_| self.outdated.routes = true)? {
            self.paces[2] = Pace::after(reload.started);
            // Twice, so that the second copy lets go of its old routes too.
            self.tables.append(reload.finish()).publish().publish();
        } else {
            self.reload = Some(reload);
        }
        Ok(())
    }
}

/// What a notification tells the end of, such that routes may have gone with it.
fn ended_by(Message { kind, body, .. }: Message<'_>) -> Option<[Option<Dependency>; 2]> {
    const NHA_ID: u16 = 1;
    // The headers of links and addresses both have the index as their second word.
    let (link, list) = (word(body, 1).map(Dependency::Link), body.get(8..)?);
    Some(match kind {
        libc::RTM_NEWLINK if word(body, 2)? & libc::IFF_UP as u32 != 0 => return None,
        libc::RTM_NEWLINK | libc::RTM_DELLINK => [link, None],
        libc::RTM_DELADDR => {
            let own = attribute(list, libc::IFA_LOCAL).or(attribute(list, libc::IFA_ADDRESS));
            let own = parse::address(own?)?;
            // A link loses its IPv4 routes with its last IPv4 address.
            [link.filter(|_| own.is_ipv4()), Some(Dependency::Source(own))]
        }
        RTM_DELNEXTHOP => [attribute_u32(list, NHA_ID).map(Dependency::NextHop), None],
        _ => return None,
    })
}
