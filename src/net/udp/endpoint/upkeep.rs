//! What the maintenance thread and the watchdog do to an endpoint.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::{iter, ptr};

use rustix::net::netdevice::name_to_index;

use super::{Endpoint, Phase};
use crate::error::Result;
use crate::net::udp::admission::{Clearance, made_elsewhere};
use crate::net::udp::path::Opened;
use crate::net::udp::retries::Retries;
use crate::net::udp::settings::Reuse;
use crate::net::udp::stack::Stack;

impl Endpoint {
    /// For a socket whose descriptor someone else may use. Unless that is done `now`, its next call does it.
    pub(crate) fn read_options_again(&self, now: bool) {
        if now {
            // A failure is tried again at the next look.
            let _ = self.change(|_, _| Ok(()));
        } else {
            self.is_behind.store(true, Relaxed);
        }
    }

    /// Follows the host's policy, lets go of the stacks that are `gone`, and gives memory back.
    pub(crate) fn maintain(&self, gone: &[Weak<Stack>]) {
        self.follow_policy();
        for socket in &self.sockets {
            socket.inbox.lock().trim();
        }
        let mut state = self.state();
        let mut lost = Vec::new();
        let mut programs = Vec::new();
        let is_replaced = matches!(state.phase, Phase::Draining | Phase::Replaced);
        let receives_for_all = matches!(state.phase, Phase::Serving | Phase::HandingOver);
        for path in &mut state.paths {
            if path.joined.as_ref().is_some_and(|joined| {
                gone.iter().any(|stack| ptr::eq(stack.as_ptr(), &*joined.stack))
            }) {
                lost.extend(path.give_up(&format!(
                    "{} was deleted, or moved to another network namespace",
                    path.name
                )));
                path.is_awaited = self.config.only_prefers_fast_path();
                programs.push(path.take_program());
            } else if is_replaced {
                // Leaving libxdp's chain takes this thread's capabilities.
                programs.push(path.take_program());
            }
        }
        if !lost.is_empty() || state.joined().any(|joined| joined.failure.is_some()) {
            self.apply(&mut state);
        } else if state.settings.listener.reuse != Reuse::None {
            self.publish(&mut state);
        }
        let is_dead = !lost.is_empty()
            && state.paths.iter().all(|path| path.joined.is_none() && !path.is_awaited);
        drop(state);
        drop(programs);
        if let Some(demux) = &self.demux {
            demux.maintain(receives_for_all);
        }
        for joined in lost {
            joined.leave();
        }
        for socket in self.sockets.iter().filter(|_| is_dead) {
            socket.receiver.lock().lose_interface(&socket.inbox);
        }
    }

    fn follow_policy(&self) {
        let Some(policies) = self.namespace.policies() else { return };
        let generation = policies.generation();
        let state = self.state();
        let Some(Clearance { view, checked, .. }) = &state.clearance else { return };
        if checked.as_ref().is_some_and(|&(known, _)| known == generation) {
            return;
        }
        let view = view.clone();
        let subject = state.settings.subject(self.config.bypasses_firewall);
        let interfaces = state.joined().count();
        // A check can take long, and a call must not wait for it.
        drop(state);
        let verdict = view.check(&subject);
        let mut state = self.state();
        if state.settings.subject(self.config.bypasses_firewall) != subject
            || state.joined().count() != interfaces
        {
            return self.namespace.announce_news();
        }
        let settings = &state.settings;
        let is_as_before = verdict.cleared == settings.listener.cleared
            && verdict.is_bypassing == settings.is_bypassing;
        state.clearance = Some(Clearance { view, checked: Some((generation, subject)), verdict });
        if is_as_before {
            self.publish(&mut state);
        } else {
            self.apply(&mut state);
        }
    }

    /// Joins the stacks that it lacks, where it can, and says whether it has joined any. The caller is in the
    /// sockets' network namespace.
    pub(crate) fn regain(&self, retries: &mut Retries) -> bool {
        let mut has_joined = false;
        for (index, name) in self.config.fast_interfaces().iter().enumerate() {
            let state = self.state();
            let is_awaited = state.wants_queues() && state.paths[index].is_awaited;
            let Some(kernel) = state.kernel.as_ref().filter(|_| is_awaited) else { continue };
            let named = name_to_index(kernel.first(), name).ok();
            let inherited = state.paths[index].links();
            drop(state);
            let mut join = |opened| {
                let is_done = self.join_late(index, opened);
                has_joined |= is_done;
                is_done
            };
            match named.and_then(|named| self.namespace.join_stack(named, &self.config)) {
                Some(stack) => _ = join(Ok(Opened { stack, instead: None })),
                None => retries.open(&self.namespace, name, &self.config, &inherited, join),
            }
        }
        has_joined
    }

    /// Says whether the path with this index is in use now.
    fn join_late(&self, index: usize, opened: Result<Opened>) -> bool {
        let mut clearance = None;
        let opened = opened.and_then(|opened| {
            clearance = Some(self.read_policy_with(opened.stack.index())?);
            Ok(opened)
        });
        let _ = self.join(iter::once((index, opened)), clearance, false);
        self.state().paths.get(index).is_some_and(|path| path.joined.is_some())
    }

    /// Comes before a further interface is put to use, so that no datagram passes unchecked.
    fn read_policy_with(&self, further: u32) -> Result<Clearance> {
        let state = self.state();
        let interfaces: Vec<_> =
            state.joined().map(|joined| joined.stack.index()).chain([further]).collect();
        let subject = state.settings.subject(self.config.bypasses_firewall);
        let kernel = state.kernel.as_ref().filter(|kernel| !kernel.is_made_here).map(Arc::clone);
        drop(state);
        let made_elsewhere = kernel.as_deref().and_then(made_elsewhere);
        match Clearance::at_once(&self.namespace, made_elsewhere, &interfaces, subject.clone()) {
            Some(clearance) => Ok(clearance),
            None => Clearance::read(&self.namespace, made_elsewhere, &interfaces, subject),
        }
    }

    /// For an error that has come to a kernel socket. The next receive or send is to report it.
    pub(crate) fn note_error(&self) {
        self.with_kernel(|kernel| kernel.may_have_error.store(true, Relaxed));
        for socket in &self.sockets {
            let mut inbox = socket.inbox.lock();
            inbox.must_read_kernel = true;
            inbox.waiters.wake_leader();
        }
    }

    /// Wakes the calls that wait on a socket from which nothing is taken, though there is something. It says
    /// whether there is, or gives `None` if no call relies on a leader any more.
    pub(crate) fn wake_stuck_followers(&self, is_kernel_readable: bool) -> Option<bool> {
        let mut has_followers =
            self.siblings.as_ref().is_some_and(|siblings| siblings.lock().has_followers());
        let mut is_ready = is_kernel_readable;
        let mut are_all_stuck = true;
        for socket in &self.sockets {
            let mut inbox = socket.inbox.lock();
            has_followers |= inbox.waiters.has_followers();
            is_ready |= inbox.is_ready();
            are_all_stuck &= inbox.wake_if_stuck(is_kernel_readable);
        }
        // A leader that has been woken loses its place to the next socket that waits.
        if let Some(siblings) = self.siblings.as_ref().filter(|_| are_all_stuck) {
            siblings.lock().wake_leader();
        }
        has_followers.then_some(is_ready)
    }
}
