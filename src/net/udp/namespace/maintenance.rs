//! The thread that has the sockets follow the host, so that no call needs a timer. It may be busy for seconds.

use std::io;
use std::os::fd::AsFd;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, PoisonError};
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::eventfd::{EfdFlags, EventFd};
use rustix::thread::{CapabilitySet, CapabilitySets, capabilities, set_capabilities};

use super::Namespace;
use crate::net::udp::retries::Retries;
use crate::sys::capabilities::keep_only;
use crate::sys::thread::{BackgroundThread, ThreadControl};

/// How often it looks unasked. The kernel does not announce a socket's options, a free interface, or a
/// rule of legacy iptables, and each is to be followed within a second.
const INTERVAL: Duration = Duration::from_millis(500);
/// The least time between two looks for changes of the host's policy, which come in bursts.
const POLICY_PAUSE: Duration = Duration::from_millis(20);
/// The most sockets whose options are read again in one look. The others read their own at their next call.
const MOST_READINGS: usize = 256;
/// Sockets stop joining after this time, and go on in the next look. Those that have joined must follow the host.
const MOST_FOR_REGAINING: Duration = Duration::from_millis(100);
/// What reading the host's policy takes.
const FOR_POLICY: CapabilitySet = CapabilitySet::NET_ADMIN.union(CapabilitySet::BPF);

/// What a socket may need the thread to do.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Needs {
    Nothing,
    ReadPolicy,
    /// That can take any capability.
    OpenInterfaces,
}

impl Needs {
    /// Those of the caller's capabilities that it takes, and all that the caller has.
    fn capabilities(self) -> (CapabilitySet, CapabilitySet) {
        let held = capabilities(None).map_or(CapabilitySet::empty(), |sets| sets.effective);
        match self {
            Self::Nothing => (CapabilitySet::empty(), held),
            Self::ReadPolicy => (held & FOR_POLICY, held),
            Self::OpenInterfaces => (held, held),
        }
    }
}

impl Namespace {
    fn maintenance_capabilities(&self) -> CapabilitySet {
        CapabilitySet::from_bits_retain(self.maintenance_capabilities.load(Relaxed))
    }

    /// Whether the thread can do what a socket of the caller `needs`, as far as the caller could have it do so.
    pub(crate) fn is_maintained_for(&self, needs: Needs) -> bool {
        let (wanted, held) = needs.capabilities();
        let has = self.maintenance_capabilities();
        has.contains(wanted) || !held.contains(has)
    }

    /// Makes sure of that. No thread can gain a capability, so a new one takes the place of one that lacks any.
    pub(crate) fn maintain_for(self: Arc<Self>, needs: Needs) -> io::Result<()> {
        let mut thread = self.maintenance.lock().unwrap_or_else(PoisonError::into_inner);
        if thread.is_some() && self.is_maintained_for(needs) {
            return Ok(());
        }
        let (wanted, held) = needs.capabilities();
        let wanted = wanted | self.maintenance_capabilities();
        let signal = Arc::new(EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?);
        let wake = {
            let signal = Arc::clone(&signal);
            move || _ = signal.write(1)
        };
        let prepare = {
            let namespace = Arc::clone(&self);
            move || {
                let kept = if wanted != held && keep_only(wanted).is_ok() { wanted } else { held };
                namespace.maintenance_capabilities.store(kept.bits(), Relaxed);
            }
        };
        let namespace = Arc::clone(&self);
        let work = move |control: &ThreadControl| run(&namespace, &signal, control);
        let earlier =
            thread.replace(BackgroundThread::spawn_privileged("xskit-udp", wake, prepare, work)?);
        drop(thread);
        drop(earlier);
        Ok(())
    }

    /// Whether the thread's capabilities let it write the programs' maps. Before Linux 5.19 that can take
    /// `CAP_SYS_ADMIN` too.
    pub(crate) fn can_maintain_maps(&self) -> bool {
        let mut stacks = Vec::new();
        self.open_stacks(&mut stacks);
        let mut programs = stacks.iter().filter_map(|stack| stack.program.as_ref());
        works_with(self.maintenance_capabilities(), || {
            programs.all(|program| program.can_use_maps())
        })
    }

    /// `number` counts the looks.
    fn look(&self, number: usize, retries: &mut Retries) {
        let mut stacks = Vec::new();
        self.open_stacks(&mut stacks);
        if let Some(policies) = self.policies().filter(|_| !stacks.is_empty()) {
            policies.refresh();
        }
        let mut gone = Vec::new();
        for stack in stacks {
            if stack.is_gone(usize::MAX) {
                gone.push(Arc::downgrade(&stack));
            } else {
                stack.follow_host(false);
                drop(stack.find_strangers(self, None));
                if let Some(program) = &stack.program {
                    program.trim_ban_lists();
                }
            }
        }
        let endpoints: Vec<_> =
            self.endpoints.lock().iter().map(|(_, endpoint)| endpoint.clone()).collect();
        let each = || endpoints.iter().filter_map(|endpoint| endpoint.upgrade());
        let lent = each().filter(|endpoint| endpoint.was_lent()).count();
        let stride = lent / MOST_READINGS + 1;
        for (index, endpoint) in each().filter(|endpoint| endpoint.was_lent()).enumerate() {
            endpoint.read_options_again((index + number).is_multiple_of(stride));
        }
        for endpoint in each() {
            endpoint.maintain(&gone);
        }
        // Opening can take seconds, so it comes last.
        let deadline = Instant::now() + MOST_FOR_REGAINING;
        for endpoint in each() {
            if endpoint.regain(retries) && deadline < Instant::now() {
                return self.announce_news();
            }
        }
        retries.forget_unused();
    }
}

/// What `trial` says while this thread has only the capabilities in `kept` switched on.
fn works_with(kept: CapabilitySet, trial: impl FnOnce() -> bool) -> bool {
    let Ok(held) = capabilities(None) else { return false };
    let fewer = CapabilitySets { effective: held.effective & kept, ..held };
    let works = set_capabilities(None, fewer).is_ok() && trial();
    set_capabilities(None, held).is_ok() && works
}

fn run(namespace: &Namespace, signal: &EventFd, control: &ThreadControl) {
    let mut retries = Retries::default();
    let mut looks = 0;
    let mut last = Instant::now();
    // No news brings a look before this, so that looking takes at most half of the time.
    let mut earliest = last;
    let mut next = last + INTERVAL;
    let mut hears_policy = true;
    while !control.must_stop() {
        let mut descriptors = vec![signal.as_fd(), namespace.news.as_fd()];
        if let Some(policies) = namespace.policies().filter(|_| hears_policy) {
            descriptors.push(policies.descriptor());
        }
        let mut descriptors: Vec<_> =
            descriptors.into_iter().map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
        let limit = next.saturating_duration_since(Instant::now());
        if ppoll(&mut descriptors, Some(limit.into()), None).is_err() {
            std::thread::sleep(POLICY_PAUSE);
        }
        let _ = signal.read();
        if namespace.news.read().is_ok() {
            next = next.min(earliest);
        }
        if descriptors.get(2).is_some_and(|policy| policy.any() == Some(true)) {
            next = next.min(last + POLICY_PAUSE);
            hears_policy = false;
        }
        let must_drop_capabilities = control.must_drop_capabilities();
        if must_drop_capabilities {
            // A change that is not read now would count against the fast path for good.
            if let Some(policies) = namespace.policies() {
                policies.refresh();
                policies.close_directories();
            }
            namespace.maintenance_capabilities.store(0, Relaxed);
            control.drop_capabilities();
            next = next.min(earliest);
        }
        let start = Instant::now();
        if next <= start && !control.must_stop() {
            namespace.look(looks, &mut retries);
            looks += 1;
            last = Instant::now();
            earliest = last + (last - start).min(POLICY_PAUSE);
            next = last + INTERVAL;
            hears_policy = namespace.has_stacks();
        }
    }
}
