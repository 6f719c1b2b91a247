//! The thread that keeps the copy up to date. It follows notifications, and has another thread do the dumps.

use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak, mpsc};
use std::time::{Duration, Instant};
use std::{io, mem, thread};

use crossbeam_queue::ArrayQueue;
use foldhash::HashSet;
use left_right::{ReadGuard, WriteHandle};
use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::eventfd::{EfdFlags, EventFd};

use super::ask::RouteSocket;
use super::config::HostConfig;
use super::dumper::{DumpOutcome, Dumped, Dumper};
use super::exceptions::ExceptionTracker;
use super::fib::{Dependency, Doubt, Fib};
use super::flow::{Flow, Hop};
use super::neighbours::{self, NextHop};
use super::notifications::{Announcements, RouteNotifications};
use super::route_dump::RouteDump;
use super::rules::LOCAL_TABLE;
use super::schedule::{DumpKind, DumpSchedule};
use super::tables::{RoutingTables, TableChange};
use crate::host::ip_version::IpVersion;
use crate::sys::thread::ThreadControl;

/// How often the tables are read again, for what the kernel does not announce, such as a sysctl.
const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// The least time between updates, so that a flood of notifications is taken in bulk.
const PAUSE: Duration = Duration::from_millis(1);
/// The pause after an ICMP message is longer, since anyone can send those.
const ICMP_PAUSE: Duration = Duration::from_millis(10);
/// How long the copy may lack a change of an address or a rule before the kernel is asked instead.
/// Reading the host again is usually quicker, and asking slows every flow down.
const DOUBT_DELAY: Duration = Duration::from_millis(10);
/// A table with more prefixes is not polled.
const SMALL_TABLE: usize = 10_000;
/// With more prefixes than this the exceptions are not dumped, since the kernel lists each exception
/// again for every route that has its next hop.
const MOST_PREFIXES_FOR_EXCEPTIONS: usize = 1000;
const MOST_SOLICITATIONS: usize = 64;

/// It is dropped once the copy has everything that happened before the refresh was asked for.
type RefreshWaiter = mpsc::Sender<()>;

/// What readers ask of the thread.
#[derive(Debug)]
pub(super) struct FollowerRequests {
    /// Written after a change to the other fields, to end the thread's `ppoll`.
    wakeup: Arc<EventFd>,
    refreshes: Mutex<Vec<RefreshWaiter>>,
    /// Next hops that the kernel is to resolve or confirm, each with the flow that needs it.
    pub(super) to_solicit: ArrayQueue<(Flow, Hop)>,
    /// Whether the thread has been woken for `to_solicit`.
    pub(super) is_soliciting: AtomicBool,
    /// Written when links, addresses, rules or the local table have changed.
    pub(super) subscribers: Mutex<Vec<Weak<EventFd>>>,
}

impl FollowerRequests {
    pub(super) fn wake(&self) {
        let _ = self.wakeup.write(1);
    }

    pub(super) fn refreshes(&self) -> MutexGuard<'_, Vec<RefreshWaiter>> {
        self.refreshes.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn tell_subscribers(&self) {
        let mut subscribers = self.subscribers.lock().unwrap_or_else(PoisonError::into_inner);
        subscribers.retain(|subscriber| subscriber.strong_count() > 0);
        for event in subscribers.iter().filter_map(Weak::upgrade) {
            let _ = event.write(1);
        }
    }
}

/// The one writer of the copy. Start at [`update`](Self::update).
pub(super) struct Follower {
    pub(super) tables: WriteHandle<RoutingTables, TableChange>,
    pub(super) requests: Arc<FollowerRequests>,
    pub(super) exceptions: ExceptionTracker,
    notifications: RouteNotifications,
    kernel: RouteSocket,
    dumper: Dumper,
    schedule: DumpSchedule,
    /// The dump that is under way, and what has been announced since it was asked for.
    running_dump: Option<(DumpKind, Announcements)>,
    /// The newest configuration, which may not be published yet.
    host: Arc<HostConfig>,
    /// When the first change was announced that `host` or the rules lack.
    host_behind_since: Option<Instant>,
    /// While a refresh is under way, those who wait for it.
    refreshing: Option<Vec<RefreshWaiter>>,
    last_poll: Instant,
    /// The next hops that have been solicited since the last poll.
    solicited: HashSet<NextHop>,
    must_tell_subscribers: bool,
}

impl Follower {
    /// Reads the tables of this thread's network namespace.
    pub(super) fn new() -> io::Result<Self> {
        let wakeup = Arc::new(EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?);
        let requests = FollowerRequests {
            wakeup: Arc::clone(&wakeup),
            refreshes: Mutex::default(),
            to_solicit: ArrayQueue::new(MOST_SOLICITATIONS),
            is_soliciting: false.into(),
            subscribers: Mutex::default(),
        };
        let (tables, _) = left_right::new::<RoutingTables, _>();
        let dumper = Dumper::new(wakeup, tables.factory())?;
        let mut follower = Self {
            tables,
            requests: Arc::new(requests),
            exceptions: ExceptionTracker::new()?,
            notifications: RouteNotifications::new()?,
            kernel: RouteSocket::new()?,
            dumper,
            schedule: DumpSchedule::new(Instant::now()),
            running_dump: None,
            host: Arc::default(),
            host_behind_since: None,
            refreshing: None,
            last_poll: Instant::now(),
            solicited: HashSet::default(),
            must_tell_subscribers: false,
        };
        for version in IpVersion::BOTH {
            follower.tables.append(TableChange::Doubt(version, Doubt::Incomplete));
        }
        follower.publish();
        follower.begin_refresh(Vec::new());
        follower.update()?;
        while follower.refreshing.is_some() {
            follower.wait();
            follower.update()?;
        }
        Ok(follower)
    }

    /// The copy that readers see.
    fn published(&self) -> ReadGuard<'_, RoutingTables> {
        self.tables.enter().expect("this is the writer")
    }

    pub(super) fn run(mut self, control: &ThreadControl) {
        loop {
            self.wait();
            if control.must_stop() {
                return;
            }
            let has_heard = self.exceptions.read_icmp();
            // A dump that has failed is in the schedule again.
            let _ = self.update();
            if self.refreshing.is_none() {
                thread::sleep(if has_heard { ICMP_PAUSE } else { PAUSE });
            }
        }
    }

    /// Sleeps until something is announced, asked for or due.
    fn wait(&self) {
        let mut until = self.last_poll + POLL_INTERVAL;
        if self.running_dump.is_none()
            && let Some(due) = self.schedule.next_due()
        {
            until = until.min(due);
        }
        if !self.published().is_host_in_doubt
            && let Some(since) = self.host_behind_since
        {
            until = until.min(since + DOUBT_DELAY);
        }
        if self.exceptions.has_unconfirmed() {
            until = until.min(Instant::now() + PAUSE);
        }
        let mut fds = vec![
            PollFd::new(self.notifications.as_fd(), PollFlags::POLLIN),
            PollFd::new(self.requests.wakeup.as_fd(), PollFlags::POLLIN),
        ];
        for socket in self.exceptions.sockets() {
            fds.push(PollFd::new(socket.as_fd(), PollFlags::POLLIN));
        }
        let timeout = until.saturating_duration_since(Instant::now());
        let _ = ppoll(&mut fds, Some(timeout.into()), None);
        let _ = self.requests.wakeup.read();
    }

    /// Takes in all that has happened, publishes it, and starts the next dump. An error is that of a dump
    /// that has failed.
    fn update(&mut self) -> io::Result<()> {
        // These two come first, so that the notifications cover all that happened before either.
        let finished_dump = self.dumper.take_outcome();
        let mut waiting = Vec::new();
        if self.refreshing.is_none() {
            waiting = mem::take(&mut *self.requests.refreshes());
        }
        let announced = self.notifications.read();
        let is_behind = announced.has_more;
        self.follow(announced);
        let dump_result = match finished_dump {
            Some(outcome) => self.install(outcome),
            None => Ok(()),
        };

        let is_poll = self.last_poll.elapsed() >= POLL_INTERVAL;
        if is_poll {
            self.poll();
        }
        if is_behind {
            // A refresh can begin only once every older notification has been read.
            self.requests.refreshes().extend(waiting);
            self.requests.wake();
        } else if !waiting.is_empty() {
            self.begin_refresh(waiting);
        }
        let is_in_doubt =
            self.host_behind_since.is_some_and(|since| since.elapsed() >= DOUBT_DELAY);
        if is_in_doubt != self.published().is_host_in_doubt {
            self.tables.append(TableChange::HostDoubt(is_in_doubt));
        }
        self.publish();
        self.follow_exceptions(is_poll);
        self.solicit();
        if self.running_dump.is_none() {
            self.start_next_dump();
        }
        dump_result
    }

    /// The tables that are read again in case they have changed unannounced.
    fn polled_kinds(&self) -> Vec<DumpKind> {
        let mut kinds = vec![DumpKind::Host, DumpKind::Neighbours];
        for version in IpVersion::BOTH {
            if self.published().fibs[version].len() <= SMALL_TABLE {
                kinds.push(DumpKind::Routes(version));
            }
        }
        if self.published().fibs.iter().any(Fib::has_groups) {
            kinds.push(DumpKind::HopChoices);
        }
        kinds
    }

    fn poll(&mut self) {
        for kind in self.polled_kinds() {
            self.schedule.poll(kind, Instant::now());
        }
        self.last_poll = Instant::now();
        self.solicited.clear();
        self.tables.append(TableChange::NextSecond);
    }

    /// Catches up at once, whatever it costs.
    fn begin_refresh(&mut self, waiting: Vec<RefreshWaiter>) {
        for kind in self.polled_kinds() {
            self.schedule.outdate(kind);
        }
        self.schedule.outdate(DumpKind::Exceptions);
        self.schedule.hurry();
        self.refreshing = Some(waiting);
    }

    fn end_refresh(&mut self) {
        self.solicited.clear();
        self.tables.append(TableChange::NextSecond);
        self.follow_exceptions(true);
        self.refreshing = None;
        // Further requests may have come meanwhile.
        self.requests.wake();
    }

    fn start_next_dump(&mut self) {
        for version in IpVersion::BOTH {
            if self.published().fibs[version].needs_dump() {
                self.schedule.outdate(DumpKind::Routes(version));
            }
        }
        if self.published().has_unverified_group() {
            self.schedule.outdate(DumpKind::HopChoices);
        }
        let prefixes: usize = self.published().fibs.iter().map(Fib::len).sum();
        // The exceptions come last in the schedule, so leaving them out holds no other dump up.
        let is_affordable = |kind: &DumpKind| {
            *kind != DumpKind::Exceptions || prefixes <= MOST_PREFIXES_FOR_EXCEPTIONS
        };
        let mut next = self.schedule.take_urgent().filter(is_affordable);
        if next.is_none() {
            if self.refreshing.is_some() {
                self.end_refresh();
            }
            next = self.schedule.take_due(Instant::now()).filter(is_affordable);
        }
        if let Some(kind) = next {
            self.dumper.start(kind, &self.host);
            self.running_dump = Some((kind, Announcements::default()));
        }
    }

    fn follow(&mut self, announced: Announcements) {
        if let Some((kind, meanwhile)) = &mut self.running_dump {
            meanwhile.keep_for(*kind, &announced);
        }
        for route in &announced.routes {
            if route.table == LOCAL_TABLE {
                self.must_tell_subscribers = true;
            }
            self.tables.append(TableChange::Route(route.clone()));
        }
        if !announced.routes.is_empty() {
            self.tables.append(TableChange::EndOfRoutes);
        }
        for (next_hop, neighbour) in &announced.neighbours {
            self.tables.append(TableChange::Neighbour(*next_hop, neighbour.clone()));
        }
        let mut doubts_host = announced.doubts_host;
        if announced.has_links() {
            let mut host = HostConfig::clone(&self.host);
            for link in announced.links() {
                if host.update_link(link) {
                    doubts_host = true;
                }
            }
            self.set_host(host);
        }
        if announced.outdates_host {
            self.schedule.outdate(DumpKind::Host);
        }
        if doubts_host {
            self.doubt_host();
        }
        if announced.has_missed {
            // The routes that are being dumped could not be brought up to date.
            self.dumper.cancel();
            self.schedule.outdate_at_once(DumpKind::Host, Instant::now());
            self.schedule.outdate_at_once(DumpKind::Neighbours, Instant::now());
            for version in IpVersion::BOTH {
                self.tables.append(TableChange::Doubt(version, Doubt::Missed));
            }
        }
        // From here on the published copy has the dependencies of the routes that have just come.
        self.publish();
        self.doubt_routes(&announced.ended);
    }

    fn doubt_host(&mut self) {
        self.host_behind_since.get_or_insert_with(Instant::now);
        if let Some((_, meanwhile)) = &mut self.running_dump {
            meanwhile.doubts_host = true;
        }
        if self.published().is_host_in_doubt {
            // This makes readers forget what the kernel has answered.
            self.tables.append(TableChange::HostDoubt(true));
        }
    }

    fn doubt_routes(&mut self, ended: &[Dependency]) {
        for version in IpVersion::BOTH {
            for dependency in ended {
                if self.published().fibs[version].may_depend_on(dependency) {
                    self.tables.append(TableChange::Doubt(version, Doubt::Ended(*dependency)));
                }
            }
        }
        self.publish();
    }

    fn set_host(&mut self, host: HostConfig) {
        if host != *self.host {
            self.host = Arc::new(host);
            self.tables.append(TableChange::Host(Arc::clone(&self.host)));
            self.must_tell_subscribers = true;
        }
    }

    /// Puts a finished dump into the copy, together with what was announced while it ran.
    fn install(&mut self, outcome: DumpOutcome) -> io::Result<()> {
        let Some((kind, meanwhile)) = self.running_dump.take() else { return Ok(()) };
        let now = Instant::now();
        let dumped = match outcome.result {
            Ok(dumped) => dumped,
            Err(error) => {
                self.schedule.note_failure(kind, now);
                return Err(error);
            }
        };
        self.schedule.note_dump(kind, outcome.cost, now);
        match dumped {
            Dumped::Host(mut host, rules) => {
                for link in meanwhile.links() {
                    host.update_link(link);
                }
                self.set_host(host);
                if rules != self.published().rules {
                    self.tables.append(TableChange::Rules(rules));
                    self.must_tell_subscribers = true;
                }
                if !meanwhile.doubts_host {
                    self.host_behind_since = None;
                }
            }
            Dumped::Neighbours(all) => {
                self.tables.append(TableChange::Neighbours(all));
                for (next_hop, neighbour) in meanwhile.neighbours {
                    self.tables.append(TableChange::Neighbour(next_hop, neighbour));
                }
            }
            Dumped::Routes(dump) if !meanwhile.has_missed => self.install_routes(*dump, &meanwhile),
            Dumped::HopChoices(choosers) => {
                if choosers != *self.published().hop_choosers {
                    self.tables.append(TableChange::HopChoosers(Arc::new(choosers)));
                }
            }
            Dumped::Exceptions(destinations) => self.exceptions.add(destinations),
            Dumped::Routes(_) | Dumped::Cancelled => {}
        }
        Ok(())
    }

    fn install_routes(&mut self, dump: RouteDump, meanwhile: &Announcements) {
        let version = dump.version;
        let fib = dump.finish(meanwhile);
        // The old routes have followed every notification, so they are better than a dump with gaps.
        if fib.is_complete() || !self.published().fibs[version].is_complete() {
            self.tables.append(TableChange::Routes(version, Box::new(fib)));
            self.publish();
            // Again, so that the second copy lets go of its old routes too.
            self.tables.publish();
        }
    }

    fn follow_exceptions(&mut self, recheck: bool) {
        let tables = self.tables.enter().expect("this is the writer");
        let changes = self.exceptions.ask(&self.kernel, &tables, recheck);
        drop(tables);
        self.tables.extend(changes);
        self.publish();
    }

    fn solicit(&mut self) {
        self.requests.is_soliciting.store(false, Ordering::SeqCst);
        for _ in 0..MOST_SOLICITATIONS {
            let Some((flow, hop)) = self.requests.to_solicit.pop() else { break };
            let next_hop = (hop.interface, hop.next_hop);
            if self.solicited.contains(&next_hop) {
                continue;
            }
            // The gateway may just have failed. Soliciting it would make it `INCOMPLETE`, which the
            // kernel takes for reachable, and every socket of the host would go back to it.
            if hop.is_ipv6_gateway_of(&flow)
                && let Ok(current) = self.kernel.ask_about_routed(&flow)
                && current.suits(&flow)
                && (current.interface, current.next_hop) != next_hop
            {
                continue;
            }
            self.solicited.insert(next_hop);
            let _ = neighbours::solicit(next_hop);
        }
    }

    /// Lets readers see the changes that have been appended.
    fn publish(&mut self) {
        if self.tables.has_pending_operations() {
            let was_complete = self.has_all_ipv4_routes();
            self.tables.publish();
            // A socket's filter depends on whether the copy can do the work of `rp_filter`.
            if self.has_all_ipv4_routes() != was_complete {
                self.must_tell_subscribers = true;
            }
        }
        if self.must_tell_subscribers {
            self.must_tell_subscribers = false;
            self.requests.tell_subscribers();
        }
    }

    fn has_all_ipv4_routes(&self) -> bool {
        self.tables.enter().is_some_and(|tables| tables.fibs[IpVersion::V4].is_complete())
    }
}
