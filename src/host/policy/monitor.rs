//! Keeping one copy of a network namespace's policy current, for all its sockets.

#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::net::UdpSocket;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Duration, Instant};
use std::{io, mem};

use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use nix::sys::eventfd::{EfdFlags, EventFd};

use super::announcements::Announcements;
use super::cgroup_sources::CgroupKey;
use super::membership::{CgroupName, Memberships};
use super::memory::RememberingPolicy;
use super::sources::{PolicySources, Reader};
use super::verdict::{CheckedSocket, PolicyVerdict};
use crate::lock::Lock;

/// How many views are kept with no socket, for binds that come when the rules can no longer be read.
const MOST_IDLE_VIEWS: usize = 32;
/// A copy that nobody has refreshed for this long may lack changes that the kernel does not announce.
const MOST_AGE: Duration = Duration::from_secs(2);

/// The policy of one network namespace. It has no thread. Its owner calls [`refresh`](Self::refresh)
/// when the [`descriptor`](Self::descriptor) is readable, and at least once a second.
///
/// Every call that reads must be made in that namespace.
#[derive(Debug)]
pub(crate) struct Policies {
    announcements: Announcements,
    memberships: Memberships,
    /// Has the announcements and `changed_by_view`.
    events: Epoll,
    /// Tells the owner of a change that [`view`](Self::view) has taken in before it could.
    changed_by_view: EventFd,
    /// Set from before announcements are taken until every view has their changes.
    is_reading_changes: AtomicBool,
    generation: AtomicU64,
    /// Held for the whole of a read.
    reading: Lock<ReadingState>,
    /// Held only for moments, and after `reading`.
    index: Lock<ViewIndex>,
}

#[derive(Debug)]
struct ReadingState {
    sources: PolicySources,
    /// Policies that were replaced during a check. Freeing many rules takes too long to leave it to
    /// the thread that checks.
    retired: Vec<Arc<RememberingPolicy>>,
    /// The generation when `refresh` last returned.
    reported_generation: u64,
}

/// Finds a view without reading anything.
#[derive(Debug)]
struct ViewIndex {
    cgroups: BTreeMap<CgroupName, CgroupKey>,
    /// The one that was last asked for comes last.
    views: Vec<PolicyView>,
    refreshed_at: Instant,
}

/// The latest policy for sockets with the same interfaces and the same cgroup.
#[derive(Clone, Debug)]
pub(crate) struct PolicyView(Arc<ViewState>);

#[derive(Debug)]
struct ViewState {
    /// Their indices, in order.
    interfaces: Vec<u32>,
    cgroup: CgroupKey,
    latest: Lock<Arc<RememberingPolicy>>,
}

impl Policies {
    /// For this thread's network namespace. It reads nothing yet.
    pub(crate) fn new() -> io::Result<Self> {
        let announcements = Announcements::subscribe()?;
        let changed_by_view = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?;
        let events = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        let readable = EpollEvent::new(EpollFlags::EPOLLIN, 0);
        events.add(&changed_by_view, readable)?;
        for descriptor in announcements.descriptors().into_iter().flatten() {
            events.add(descriptor, readable)?;
        }
        let sources = PolicySources::new(announcements.supported())?;
        let reading = ReadingState { sources, retired: Vec::new(), reported_generation: 0 };
        let index =
            ViewIndex { cgroups: BTreeMap::new(), views: Vec::new(), refreshed_at: Instant::now() };
        Ok(Self {
            announcements,
            memberships: Memberships::new()?,
            events,
            changed_by_view,
            is_reading_changes: AtomicBool::new(false),
            generation: AtomicU64::new(0),
            reading: Lock::new(reading),
            index: Lock::new(index),
        })
    }

    /// It is readable while a change waits for [`refresh`](Self::refresh).
    pub(crate) fn descriptor(&self) -> BorrowedFd<'_> {
        self.events.0.as_fd()
    }

    /// The view for a socket with a fast path on the interfaces with these indices. The socket is given
    /// unless this thread has made it. Every change so far is read first, which can be slow.
    pub(crate) fn view(
        &self,
        made_elsewhere: Option<&UdpSocket>,
        interfaces: &[u32],
    ) -> io::Result<PolicyView> {
        let interfaces = in_order(interfaces);
        let own_path = self.memberships.of_thread()?;
        let socket_id = match made_elsewhere {
            Some(socket) => self.memberships.of_socket(socket)?,
            None => None,
        };

        let mut reading = self.reading.lock();
        let cgroups = &mut reading.sources.cgroups;
        let own_cgroup = cgroups.add_by_path(own_path.as_deref())?;
        let mut cgroup = own_cgroup.clone();
        // The thread's cgroup stands in for one that cannot be found.
        if let Some(id) = socket_id
            && let Some(of_socket) = cgroups.add_by_id(id)?
        {
            cgroup = of_socket;
        }
        reading.sources.add_interfaces(&interfaces)?;
        if self.update_views(&mut reading, Reader::Binder) {
            let _ = self.changed_by_view.write(1);
        }

        let policy = reading.sources.policy(&interfaces, &cgroup);
        let mut index = self.index.lock();
        if let CgroupKey::Found(id) = own_cgroup {
            index.cgroups.insert(CgroupName::Id(id), own_cgroup.clone());
        }
        index.cgroups.insert(CgroupName::Path(own_path), own_cgroup);
        if let Some(id) = socket_id {
            index.cgroups.insert(CgroupName::Id(id), cgroup.clone());
        }
        if let Some(view) = index.find(&interfaces, &cgroup) {
            return Ok(view);
        }
        let latest = Lock::new(Arc::new(RememberingPolicy::new(policy)));
        let view = PolicyView(Arc::new(ViewState { interfaces, cgroup, latest }));
        index.views.push(view.clone());
        Ok(view)
    }

    /// As [`view`](Self::view), but it reads no rule and waits for no read. `None` if there is no such
    /// view yet, or it may be out of date.
    pub(crate) fn view_quickly(
        &self,
        made_elsewhere: Option<&UdpSocket>,
        interfaces: &[u32],
    ) -> Option<PolicyView> {
        // In this order, since the flag is set before an announcement stops waiting.
        if self.announcements.are_waiting() || self.is_reading_changes.load(Ordering::SeqCst) {
            return None;
        }
        let name = self.memberships.quickly(made_elsewhere)?;
        let interfaces = in_order(interfaces);
        let mut index = self.index.lock();
        if index.refreshed_at.elapsed() > MOST_AGE {
            return None;
        }
        let cgroup = index.cgroups.get(&name)?.clone();
        index.find(&interfaces, &cgroup)
    }

    /// Reads what has changed or may have. It says whether the [`generation`](Self::generation) has grown
    /// since the last call, which a call of [`view`](Self::view) may have caused.
    pub(crate) fn refresh(&self) -> bool {
        let mut reading = self.reading.lock();
        let _ = self.changed_by_view.read();
        self.forget_unused(&mut reading);
        self.update_views(&mut reading, Reader::Follower);
        let generation = self.generation();
        mem::replace(&mut reading.reported_generation, generation) != generation
    }

    /// It grows once a view has another policy. So load it before the checks that it is to stand for.
    pub(crate) fn generation(&self) -> u64 {
        self.generation.load(Ordering::Acquire)
    }

    /// For a thread that gives up its capabilities. An open directory would lead out of a `chroot`.
    pub(crate) fn close_directories(&self) {
        self.reading.lock().sources.close_directories();
    }

    /// Reads the sources, and says whether any view has another policy now.
    fn update_views(&self, reading: &mut ReadingState, reader: Reader) -> bool {
        let mut outdated = self.announcements.refused();
        // A routine refresh leaves the flag alone, so that binds stay quick meanwhile.
        if self.announcements.are_waiting() {
            self.is_reading_changes.store(true, Ordering::SeqCst);
            outdated.add(self.announcements.take());
        }
        reading.sources.refresh(outdated, reader);

        let views = self.index.lock().views.clone();
        let mut has_changed = false;
        for PolicyView(view) in &views {
            let policy = reading.sources.policy(&view.interfaces, &view.cgroup);
            let mut latest = view.latest.lock();
            if !latest.policy.is_same_as(&policy) {
                let new = Arc::new(RememberingPolicy::new(policy));
                reading.retired.push(mem::replace(&mut *latest, new));
                has_changed = true;
            }
        }
        if has_changed {
            self.generation.fetch_add(1, Ordering::Release);
        }
        self.index.lock().refreshed_at = Instant::now();
        self.is_reading_changes.store(false, Ordering::SeqCst);
        reading.retired.retain(|policy| Arc::strong_count(policy) > 1);
        has_changed
    }

    /// Forgets the oldest views that no socket has, and the sources that only they needed.
    fn forget_unused(&self, reading: &mut ReadingState) {
        let mut index = self.index.lock();
        let idle_count = index.views.iter().filter(|view| view.is_idle()).count();
        let excess = idle_count.saturating_sub(MOST_IDLE_VIEWS);
        let forgotten: Vec<_> =
            index.views.extract_if(.., |view| view.is_idle()).take(excess).collect();
        let views = index.views.clone();
        let has_cgroup = |cgroup: &CgroupKey| views.iter().any(|view| view.0.cgroup == *cgroup);
        index.cgroups.retain(|_, cgroup| has_cgroup(cgroup));
        // Freeing their rules takes a while.
        drop(index);
        drop(forgotten);
        reading.sources.cgroups.retain(has_cgroup);
        reading.sources.retain_interfaces(|set| views.iter().any(|view| view.0.interfaces == set));
    }
}

impl ViewIndex {
    fn find(&mut self, interfaces: &[u32], cgroup: &CgroupKey) -> Option<PolicyView> {
        let is_wanted =
            |view: &PolicyView| view.0.interfaces == interfaces && view.0.cgroup == *cgroup;
        let position = self.views.iter().rposition(is_wanted)?;
        self.views[position..].rotate_left(1);
        self.views.last().cloned()
    }
}

impl PolicyView {
    pub(crate) fn check(&self, socket: &CheckedSocket) -> PolicyVerdict {
        self.latest().check(socket)
    }

    /// `None` if the verdict is not remembered, and takes over about 200 microseconds to work out.
    pub(crate) fn check_quickly(&self, socket: &CheckedSocket) -> Option<PolicyVerdict> {
        self.latest().check_quickly(socket)
    }

    fn latest(&self) -> Arc<RememberingPolicy> {
        Arc::clone(&self.0.latest.lock())
    }

    /// Whether only the index has it.
    fn is_idle(&self) -> bool {
        Arc::strong_count(&self.0) == 1
    }
}

fn in_order(interfaces: &[u32]) -> Vec<u32> {
    let mut interfaces = interfaces.to_vec();
    interfaces.sort_unstable();
    interfaces.dedup();
    interfaces
}
