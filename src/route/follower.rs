//! The thread that keeps the copy up to date. It follows notifications, and has another thread do the dumps.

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

use super::ask::Asker;
use super::dumper::{Dumped, Dumper, Report};
use super::exceptions::Exceptions;
use super::fib::{Dependency, Doubt};
use super::flow::{Flow, Hop};
use super::host::Host;
use super::neighbours::{self, NextHop};
use super::news::{Feed, News};
use super::reload::Reload;
use super::rules;
use super::schedule::{Schedule, Subject};
use super::tables::{Change, Tables};

/// How often the tables are read again, for what the kernel does not announce, such as a sysctl.
const POLL: Duration = Duration::from_secs(1);
/// The least time between turns, so that a flood of notifications is taken in bulk.
const BREATH: Duration = Duration::from_millis(1);
/// The same after an ICMP message, since anyone can send those.
const ICMP_BREATH: Duration = Duration::from_millis(10);
/// How long the copy may lack a change of an address or a rule before the kernel is asked instead.
/// Reading the host again is usually quicker, and asking slows every flow down.
const GRACE: Duration = Duration::from_millis(10);
/// A larger table is dumped only when there is a reason to.
const SMALL_TABLE: usize = 10_000;
const MOST_SOLICITATIONS: usize = 64;

/// What readers ask of the thread.
#[derive(Debug)]
pub(super) struct Requests {
    /// Written after a change to the other fields, to end the thread's `ppoll`.
    pub(super) wakeup: Arc<EventFd>,
    pub(super) stop: AtomicBool,
    /// Each is dropped once the copy has everything that happened before it was put here.
    pub(super) refreshes: Mutex<Vec<mpsc::Sender<()>>>,
    pub(super) to_solicit: ArrayQueue<(Flow, Hop)>,
    /// Whether the thread has been woken for those.
    pub(super) is_soliciting: AtomicBool,
    /// Written when links, addresses, rules or the local table have changed.
    pub(super) subscribers: Mutex<Vec<Weak<EventFd>>>,
}

pub(super) struct Follower {
    pub(super) tables: WriteHandle<Tables, Change>,
    pub(super) requests: Arc<Requests>,
    pub(super) exceptions: Exceptions,
    feed: Feed,
    asker: Asker,
    dumper: Dumper,
    schedule: Schedule,
    /// The dump that is under way, and what has been announced since it was asked for.
    running: Option<(Subject, News)>,
    /// The newest, which may not be published yet.
    host: Arc<Host>,
    /// When the first change was announced that `host` or the rules lack.
    host_behind_since: Option<Instant>,
    /// While a refresh is under way, those who wait for it.
    refreshing: Option<Vec<mpsc::Sender<()>>>,
    last_poll: Instant,
    /// Since the last poll.
    solicited: HashSet<NextHop>,
    must_tell_subscribers: bool,
}

impl Follower {
    /// Reads the tables of this thread's network namespace.
    pub(super) fn new() -> io::Result<Self> {
        let wakeup = Arc::new(EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?);
        let requests = Requests {
            wakeup: Arc::clone(&wakeup),
            stop: false.into(),
            refreshes: Mutex::default(),
            to_solicit: ArrayQueue::new(MOST_SOLICITATIONS),
            is_soliciting: false.into(),
            subscribers: Mutex::default(),
        };
        let mut follower = Self {
            tables: left_right::new().0,
            requests: Arc::new(requests),
            exceptions: Exceptions::new()?,
            feed: Feed::new()?,
            asker: Asker::new()?,
            dumper: Dumper::new(wakeup)?,
            schedule: Schedule::new(Instant::now()),
            running: None,
            host: Arc::default(),
            host_behind_since: None,
            refreshing: None,
            last_poll: Instant::now(),
            solicited: HashSet::default(),
            must_tell_subscribers: false,
        };
        for family in 0..2 {
            follower.tables.append(Change::Doubt(family, Doubt::Incomplete));
        }
        follower.publish();
        follower.begin_refresh(Vec::new());
        follower.turn()?;
        while follower.refreshing.is_some() {
            follower.wait();
            follower.turn()?;
        }
        Ok(follower)
    }

    fn published(&self) -> ReadGuard<'_, Tables> {
        self.tables.enter().expect("this is the writer")
    }

    pub(super) fn run(mut self) {
        loop {
            self.wait();
            if self.requests.stop.load(Ordering::Acquire) {
                return;
            }
            let has_heard = self.exceptions.listen();
            // A dump that has failed is in the schedule again.
            let _ = self.turn();
            if self.refreshing.is_none() {
                thread::sleep(if has_heard { ICMP_BREATH } else { BREATH });
            }
        }
    }

    fn wait(&self) {
        let mut until = self.last_poll + POLL;
        if let (None, Some(due)) = (&self.running, self.schedule.next_due()) {
            until = until.min(due);
        }
        if let (false, Some(since)) = (self.published().is_host_in_doubt, self.host_behind_since) {
            until = until.min(since + GRACE);
        }
        if self.exceptions.has_questions() {
            until = until.min(Instant::now() + BREATH);
        }
        let mut fds = vec![
            PollFd::new(self.feed.as_fd(), PollFlags::POLLIN),
            PollFd::new(self.requests.wakeup.as_fd(), PollFlags::POLLIN),
        ];
        for socket in self.exceptions.sockets() {
            fds.push(PollFd::new(socket.as_fd(), PollFlags::POLLIN));
        }
        let _ = ppoll(&mut fds, Some(until.saturating_duration_since(Instant::now()).into()), None);
        let _ = self.requests.wakeup.read();
    }

    /// Gives the error of a dump that has failed.
    fn turn(&mut self) -> io::Result<()> {
        // These two come first, so that the notifications cover all that happened before either.
        let report = self.dumper.take_report();
        let waiting = if self.refreshing.is_none() { self.take_refreshes() } else { Vec::new() };
        let news = self.feed.read();
        let is_behind = news.has_more;
        self.follow(news);
        let outcome = report.map_or(Ok(()), |report| self.install(report));

        let is_poll = self.last_poll.elapsed() >= POLL;
        if is_poll {
            self.poll();
        }
        if is_behind {
            self.requests.refreshes.lock().unwrap_or_else(PoisonError::into_inner).extend(waiting);
            let _ = self.requests.wakeup.write(1);
        } else if !waiting.is_empty() {
            self.begin_refresh(waiting);
        }
        let is_in_doubt = self.host_behind_since.is_some_and(|since| since.elapsed() >= GRACE);
        if is_in_doubt != self.published().is_host_in_doubt {
            self.tables.append(Change::HostDoubt(is_in_doubt));
        }
        self.publish();
        self.follow_exceptions(is_poll);
        self.solicit();
        if self.running.is_none() {
            self.start_next_dump();
        }
        outcome
    }

    fn take_refreshes(&self) -> Vec<mpsc::Sender<()>> {
        mem::take(&mut *self.requests.refreshes.lock().unwrap_or_else(PoisonError::into_inner))
    }

    /// What is read again for no reason.
    fn polled_subjects(&self) -> Vec<Subject> {
        let mut subjects = vec![Subject::Host, Subject::Neighbours];
        for (family, fib) in self.published().fibs.iter().enumerate() {
            if fib.len() <= SMALL_TABLE {
                subjects.push(Subject::Routes(family));
            }
        }
        subjects
    }

    fn poll(&mut self) {
        for subject in self.polled_subjects() {
            self.schedule.poll(subject, Instant::now());
        }
        self.last_poll = Instant::now();
        self.solicited.clear();
        self.tables.append(Change::Second);
    }

    /// Catches up at once, whatever it costs.
    fn begin_refresh(&mut self, waiting: Vec<mpsc::Sender<()>>) {
        for subject in self.polled_subjects() {
            self.schedule.outdate(subject);
        }
        self.schedule.outdate(Subject::Exceptions);
        self.schedule.hurry();
        self.refreshing = Some(waiting);
    }

    fn end_refresh(&mut self) {
        self.solicited.clear();
        self.tables.append(Change::Second);
        self.follow_exceptions(true);
        self.refreshing = None;
        // Further requests may have come meanwhile.
        let _ = self.requests.wakeup.write(1);
    }

    fn start_next_dump(&mut self) {
        let mut routes = 0;
        for family in 0..2 {
            let tables = self.tables.enter().expect("this is the writer");
            let fib = &tables.fibs[family];
            routes += fib.len();
            if fib.has_doubts() || fib.is_tangled {
                self.schedule.outdate(Subject::Routes(family));
            }
        }
        // The kernel lists each exception again for every route that has its next hop. They come last.
        let is_affordable =
            |subject: &Subject| *subject != Subject::Exceptions || routes <= SMALL_TABLE / 10;
        let mut next = self.schedule.take_urgent().filter(is_affordable);
        if next.is_none() {
            if self.refreshing.is_some() {
                self.end_refresh();
            }
            next = self.schedule.take_due(Instant::now()).filter(is_affordable);
        }
        if let Some(subject) = next {
            self.dumper.start(subject, &self.host);
            self.running = Some((subject, News::default()));
        }
    }

    fn follow(&mut self, news: News) {
        if let Some((subject, meanwhile)) = &mut self.running {
            meanwhile.keep_for(*subject, &news);
        }
        for route in news.routes {
            self.must_tell_subscribers |= route.table == rules::LOCAL;
            self.tables.append(Change::Route(route));
        }
        for (next_hop, neighbour) in news.neighbours {
            self.tables.append(Change::Neighbour(next_hop, neighbour));
        }
        let mut doubts_host = news.doubts_host;
        if !news.links.is_empty() {
            let mut host = Host::clone(&self.host);
            for body in &news.links {
                doubts_host |= host.update_link(body);
            }
            self.set_host(host);
        }
        if news.outdates_host {
            self.schedule.outdate(Subject::Host);
        }
        if doubts_host {
            self.doubt_host();
        }
        if news.has_missed {
            // The routes that are being dumped could not be brought up to date.
            self.dumper.cancel();
            self.schedule.outdate_at_once(Subject::Host, Instant::now());
            self.schedule.outdate_at_once(Subject::Neighbours, Instant::now());
            for family in 0..2 {
                self.tables.append(Change::Doubt(family, Doubt::Missed));
            }
        }
        // From here on the published copy has the dependencies of the routes that have just come.
        self.publish();
        self.doubt_routes(&news.ended);
    }

    fn doubt_host(&mut self) {
        self.host_behind_since.get_or_insert_with(Instant::now);
        if let Some((_, meanwhile)) = &mut self.running {
            meanwhile.doubts_host = true;
        }
        if self.published().is_host_in_doubt {
            // This makes readers forget what the kernel has answered.
            self.tables.append(Change::HostDoubt(true));
        }
    }

    fn doubt_routes(&mut self, ended: &[Dependency]) {
        for family in 0..2 {
            for dependency in ended {
                if self.published().fibs[family].may_depend_on(dependency) {
                    self.tables.append(Change::Doubt(family, Doubt::Ended(*dependency)));
                }
            }
        }
        self.publish();
    }

    fn set_host(&mut self, host: Host) {
        if host != *self.host {
            self.host = Arc::new(host);
            self.tables.append(Change::Host(Arc::clone(&self.host)));
            self.must_tell_subscribers = true;
        }
    }

    fn install(&mut self, report: Report) -> io::Result<()> {
        let Some((subject, meanwhile)) = self.running.take() else { return Ok(()) };
        let now = Instant::now();
        let dumped = report.result.inspect_err(|_| self.schedule.note_failure(subject, now))?;
        self.schedule.note_dump(subject, report.cost, now);
        match dumped {
            Dumped::Host(mut host, rules) => {
                for body in &meanwhile.links {
                    host.update_link(body);
                }
                self.set_host(host);
                if rules != self.published().rules {
                    self.tables.append(Change::Rules(rules));
                    self.must_tell_subscribers = true;
                }
                if !meanwhile.doubts_host {
                    self.host_behind_since = None;
                }
            }
            Dumped::Neighbours(all) => {
                self.tables.append(Change::Neighbours(all));
                for (next_hop, neighbour) in meanwhile.neighbours {
                    self.tables.append(Change::Neighbour(next_hop, neighbour));
                }
            }
            Dumped::Routes(reload) if !meanwhile.has_missed => {
                self.install_routes(*reload, &meanwhile)
            }
            Dumped::Exceptions(destinations) => self.exceptions.add(destinations),
            Dumped::Routes(_) | Dumped::Cancelled => {}
        }
        Ok(())
    }

    fn install_routes(&mut self, reload: Reload, meanwhile: &News) {
        let family = reload.family;
        let fib = reload.finish(meanwhile);
        // The old routes have followed every notification, so they are better than a dump with gaps.
        if fib.is_whole() || !self.published().fibs[family].is_whole() {
            self.tables.append(Change::Routes(family, Box::new(fib)));
            self.publish();
            // Again, so that the second copy lets go of its old routes too.
            self.tables.publish();
        }
    }

    fn follow_exceptions(&mut self, again: bool) {
        let tables = self.tables.enter().expect("this is the writer");
        let changes = self.exceptions.ask(&self.asker, &tables, again);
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
            let is_another =
                |now: Hop| now.suits(&flow) && (now.interface, now.next_hop) != next_hop;
            let is_passed_over = hop.is_ipv6_gateway_of(&flow)
                && self.asker.ask_about_routed(&flow).is_ok_and(is_another);
            if !is_passed_over {
                self.solicited.insert(next_hop);
                let _ = neighbours::solicit(next_hop);
            }
        }
    }

    fn publish(&mut self) {
        if self.tables.has_pending_operations() {
            // A socket's filter depends on whether the copy can do the work of `rp_filter`.
            let was_whole = self.tables.enter().is_some_and(|tables| tables.fibs[0].is_whole());
            self.tables.publish();
            let is_whole = self.published().fibs[0].is_whole();
            self.must_tell_subscribers |= is_whole != was_whole;
        }
        if mem::take(&mut self.must_tell_subscribers) {
            let mut all = self.requests.subscribers.lock().unwrap_or_else(PoisonError::into_inner);
            all.retain(|event| event.upgrade().inspect(|event| _ = event.write(1)).is_some());
        }
    }
}
